//! The options of `flitfs serve` for keys, certificates and Kerberos.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use flitfs_server::gss::Keytab;
use flitfs_server::tls::{self, PublicKey};
use flitfs_server::{Builder, Flavor, User, XprtSec};

use crate::{key, parse};

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Security options")]
pub(super) struct SecurityArgs {
    /// Let in the holder of this key, as that user or else as nobody, and nobody without a key; may be repeated
    #[arg(long, value_name = "KEY[=UID:GID]", value_parser = allowed_key, conflicts_with_all = WITHOUT_KEYS)]
    pub(super) allow_key: Vec<(PublicKey, User)>,
    /// With keys, also serve RDMA, unencrypted; whoever can read the fabric can then act as a client
    #[arg(long, conflicts_with_all = WITHOUT_KEYS)]
    pub(super) clear_rdma: bool,
    /// Serve TLS with the certificate in this PEM file; SIGHUP reloads it
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub(super) tls_cert: Option<PathBuf>,
    /// The private key of that certificate
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Verify clients' certificates against the authorities in this PEM file
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_ca: Option<PathBuf>,
    /// Accept only these kinds of connection [default: mtls with --tls-ca, tls with only --tls-cert, otherwise none]
    #[arg(long, value_name = "none|tls|mtls:...", value_delimiter = ':', value_parser = xprtsec, conflicts_with = "exports")]
    xprtsec: Vec<XprtSec>,
    /// Serve Kerberos with the keys of nfs/HOST in this file [default with --exports: /etc/krb5.keytab, if it has any]
    #[arg(long, value_name = "FILE")]
    pub(super) keytab: Option<PathBuf>,
    /// Accept only these flavors [default: krb5p:krb5i:krb5 with --keytab, otherwise sys:none]
    #[arg(long, value_name = "FLAVOR:...", value_delimiter = ':', value_parser = flavor, conflicts_with = "exports")]
    sec: Vec<Flavor>,
}

impl SecurityArgs {
    /// Reads the files that the options name. Also returns the certificate, for reloading it.
    pub(super) fn apply(
        &self,
        mut builder: Builder,
        requires_keys: bool,
        has_exports_file: bool,
    ) -> Result<(Builder, Option<tls::Server>)> {
        builder = builder.clear_rdma(self.clear_rdma);
        if requires_keys {
            builder = builder.require_keys(key::own_key()?);
        }
        for &(key, user) in &self.allow_key {
            builder = builder.allow_key(key, user);
        }
        let tls = self.certificate().context("cannot serve TLS")?;
        if let Some(tls) = &tls {
            builder = builder.tls(tls.clone());
        }
        if let Some(keytab) = self.keytab(has_exports_file && !requires_keys)? {
            builder = builder.keytab(keytab);
        }
        if !self.sec.is_empty() {
            builder = builder.flavors(self.sec.iter().copied());
        }
        if !self.xprtsec.is_empty() {
            builder = builder.xprtsec(self.xprtsec.iter().copied());
        }
        Ok((builder, tls))
    }

    /// Fails if clients of `directory` could get at the server's own secrets.
    pub(super) fn check_unserved(&self, directory: &Path) -> Result<()> {
        for secret in self.tls_key.iter().chain(&self.keytab) {
            if let (Ok(real), Ok(directory)) = (secret.canonicalize(), directory.canonicalize()) {
                ensure!(
                    !real.starts_with(directory),
                    "{secret:?} is in the directory to be served, where clients could read it; move it"
                );
            }
        }
        Ok(())
    }

    fn certificate(&self) -> Result<Option<tls::Server>> {
        let (Some(chain), Some(key)) = (&self.tls_cert, &self.tls_key) else {
            return Ok(None);
        };
        let authorities = self.tls_ca.as_deref();
        Ok(Some(tls::Server::with_certificates(
            chain,
            key,
            authorities,
        )?))
    }

    /// In nfsd's place, the server uses the machine's keytab as nfsd does.
    fn keytab(&self, replaces_nfsd: bool) -> Result<Option<Keytab>> {
        let Some(path) = &self.keytab else {
            let system = Path::new(SYSTEM_KEYTAB);
            let system = (replaces_nfsd && system.exists()).then(|| Keytab::open(system, SERVICE));
            // Many a machine has a keytab only for logins.
            let explain = |error: &_| tracing::debug!("not using {SYSTEM_KEYTAB}: {error}");
            return Ok(system.and_then(|keytab| keytab.inspect_err(explain).ok()));
        };
        let keytab = Keytab::open(path, SERVICE);
        Ok(Some(keytab.with_context(|| {
            format!("cannot serve Kerberos as nfs/HOST with {path:?}")
        })?))
    }
}

fn allowed_key(text: &str) -> Result<(PublicKey, User)> {
    Ok(match text.split_once('=') {
        Some((key, user)) => (
            key.parse()?,
            parse::user(user.trim()).map_err(anyhow::Error::msg)?,
        ),
        None => (text.parse()?, User::NOBODY),
    })
}

fn flavor(name: &str) -> Result<Flavor, &'static str> {
    Flavor::named(name).ok_or("expected krb5p, krb5i, krb5, sys or none")
}

fn xprtsec(name: &str) -> Result<XprtSec, &'static str> {
    XprtSec::named(name).ok_or("expected none, tls or mtls")
}

/// The arguments for other ways of knowing who calls, which a server with keys has no use for.
const WITHOUT_KEYS: [&str; 5] = ["tls_cert", "keytab", "sec", "xprtsec", "secure"];
const SERVICE: &str = "nfs";
const SYSTEM_KEYTAB: &str = "/etc/krb5.keytab";
