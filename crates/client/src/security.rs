//! How the connections to one server prove who is at each end.
//!
//! What the options name is used, or connecting fails. So is a key that the server is known by. Where
//! nothing is named or known, the client starts in clear text with AUTH_SYS, and moves up to keys or
//! to Kerberos if the server asks for that. It never moves down.

use std::io::{self, ErrorKind};

use flitfs_nfs::{v3, v4};
use flitfs_rpc::client::{KerberosConfig, TlsConfig};
use flitfs_rpc::tls::{self, KeyDirectory, PublicKey};
use flitfs_rpc::{self as rpc, Flavor, Procedure};
use tracing::warn;

use crate::{Cause, Options, Url, Version};

/// The security of every connection to one server's NFS service.
#[derive(Clone)]
pub struct Security {
    host: String,
    port: u16,
    tls: Option<tls::Client>,
    keys: Option<Keys>,
    flavor: Flavor,
}

#[derive(Clone)]
struct Keys {
    directory: KeyDirectory,
    own: PublicKey,
    /// The key by which the server was known before.
    known: Option<PublicKey>,
}

impl Security {
    /// Reads the files that `options` name, and looks the server up among the known ones.
    pub(crate) fn new(url: &Url, options: &Options) -> Result<Self, Cause> {
        let mut security = Self {
            host: url.host().into(),
            port: url.port(),
            tls: None,
            keys: None,
            flavor: options.sec.unwrap_or(Flavor::Sys),
        };
        let invalid = |why| Err(io::Error::new(ErrorKind::InvalidInput, why).into());
        let is_kerberos = matches!(security.flavor, Flavor::Kerberos(_));
        if security.flavor == Flavor::None {
            return invalid("the client cannot do without credentials (sec=none)");
        } else if is_kerberos && (options.uid.is_some() || options.gid.is_some()) {
            return invalid(
                "with Kerberos the ticket says who calls, so no user or group can be named",
            );
        } else if options.server_key.is_some() && (is_kerberos || options.tls_ca.is_some()) {
            return invalid("a server with a key uses neither certificates nor Kerberos");
        }
        match (&options.tls_ca, &options.tls_cert, &options.tls_key) {
            (Some(ca), None, None) => {
                security.tls = Some(tls::Client::with_certificates(url.host(), ca, None)?);
            }
            (Some(ca), Some(cert), Some(key)) => {
                let identity = Some((&**cert, &**key));
                security.tls = Some(tls::Client::with_certificates(url.host(), ca, identity)?);
            }
            (None, None, None) => {
                let directory = options.key_directory.as_ref();
                let known = directory.map(|it| it.known_server(url.host(), url.port()));
                let known = known.transpose()?.flatten();
                if known.is_some() && is_kerberos {
                    return invalid("the server is known by a key, and so has no Kerberos");
                } else if known.is_some() || options.server_key.is_some() {
                    security.use_keys(options, known)?;
                }
            }
            _ => return invalid("a client's certificate needs both its key and an authority"),
        }
        Ok(security)
    }

    /// The security with which to try again after connecting has failed for `cause`, if any may help.
    pub(crate) fn stronger(&self, cause: &Cause, options: &Options) -> Result<Option<Self>, Cause> {
        let mut stronger = self.clone();
        let is_open_choice =
            options.sec.is_none() && options.uid.is_none() && options.gid.is_none();
        match cause {
            Cause::NeedsKey if self.tls.is_none() && self.flavor == Flavor::Sys => {
                stronger.use_keys(options, None)?;
            }
            Cause::WrongSecurity { used, accepted }
                if is_open_choice && self.keys.is_none() && !accepted.contains(used) =>
            {
                // An inner export may demand more than the one around it, so this may happen again.
                let is_stronger = |flavor: &&Flavor| match (self.flavor, **flavor) {
                    (Flavor::Kerberos(old), Flavor::Kerberos(new)) => new > old,
                    (_, new) => matches!(new, Flavor::Kerberos(_)),
                };
                match accepted.iter().find(is_stronger) {
                    Some(&flavor) => stronger.flavor = flavor,
                    None => return Ok(None),
                }
            }
            _ => return Ok(None),
        }
        Ok(Some(stronger))
    }

    fn use_keys(&mut self, options: &Options, known: Option<PublicKey>) -> Result<(), Cause> {
        let no_home =
            || io::Error::new(ErrorKind::NotFound, "there is no home directory for a key");
        let directory = options.key_directory.clone().ok_or_else(no_home)?;
        let key = directory.key()?;
        let own = key.public();
        let trusted = match (options.server_key, known) {
            (Some(named), Some(known)) if known != own => vec![named],
            (Some(named), _) => vec![named, own],
            (None, known) => vec![known.unwrap_or(own)],
        };
        self.tls = Some(tls::Client::with_key(&key, trusted));
        self.keys = Some(Keys {
            directory,
            own,
            known,
        });
        Ok(())
    }

    /// Whether a connection with this security may stand in for one to `url`. A key, a certificate
    /// and a ticket each prove a server under one host name only.
    pub(crate) fn serves_for(&self, url: &Url, options: &Options) -> bool {
        let is_plain = |it: &Self| !it.has_tls() && it.flavor == Flavor::Sys;
        url.host() == self.host
            || is_plain(self) && Self::new(url, options).is_ok_and(|it| is_plain(&it))
    }

    /// Records the key that the server has just proved to hold, unless it is known by that already.
    pub(crate) fn remember_server(&self) {
        if let Some(keys) = &self.keys
            && let Some(shown) = self.server_key().filter(|&shown| Some(shown) != keys.known)
            && let Err(error) = keys.directory.remember_server(&self.host, self.port, shown)
        {
            warn!("cannot remember the server's key: {error}");
        }
    }

    /// The flavor of calls.
    pub fn flavor(&self) -> Flavor {
        self.flavor
    }

    /// Whether TCP connections use TLS, with keys or with certificates.
    pub fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    /// Whether that TLS is with keys.
    pub fn has_keys(&self) -> bool {
        self.keys.is_some()
    }

    /// Whether RDMA may be used. It has no TLS, so beside TLS it needs keys and `clear_rdma`.
    pub(crate) fn allows_rdma(&self, options: &Options) -> bool {
        !self.has_tls() || self.has_keys() && options.clear_rdma
    }

    /// The key that this client shows, if keys are in use.
    pub fn own_key(&self) -> Option<PublicKey> {
        Some(self.keys.as_ref()?.own)
    }

    /// The key that the server has proved to hold, if keys are in use and it has.
    pub fn server_key(&self) -> Option<PublicKey> {
        self.tls.as_ref()?.server_key()
    }

    /// Whether the server decides who calls, whatever a call claims.
    pub fn has_fixed_user(&self) -> bool {
        self.has_keys() || matches!(self.flavor, Flavor::Kerberos(_))
    }

    pub(crate) fn tls_config(&self, options: &Options) -> Option<TlsConfig> {
        let null = Procedure {
            program: v3::PROGRAM,
            version: match options.nfs_version {
                Some(Version::V3) => v3::VERSION,
                _ => v4::VERSION,
            },
            number: 0,
        };
        self.tls.clone().map(|client| TlsConfig { client, null })
    }

    pub(crate) fn kerberos_config(&self) -> Option<KerberosConfig> {
        let Flavor::Kerberos(protection) = self.flavor else {
            return None;
        };
        Some(KerberosConfig {
            service_name: "nfs",
            host: self.host.clone(),
            protection,
        })
    }

    /// The cause to report when a TLS handshake fails with `error`.
    pub(crate) fn handshake_cause(&self, error: rpc::Error) -> Cause {
        let shown = match error {
            rpc::Error::Tls(tls::Error::UntrustedKey(shown)) => Some(shown),
            rpc::Error::Tls(tls::Error::KeysAndCertificates) | rpc::Error::TlsDeclined => None,
            _ => return Cause::Rpc(error),
        };
        match (&self.keys, shown) {
            (Some(keys), _) if keys.known.is_some() => Cause::ServerKeyChanged {
                shown,
                file: keys.directory.known_server_path(&self.host, self.port),
            },
            (_, Some(shown)) => Cause::UnknownServerKey(shown),
            (_, None) => Cause::Rpc(error),
        }
    }
}
