//! Who makes a call, as far as the server has established that.

use std::fmt;
use std::sync::Arc;

use flitfs_tls::PublicKey;

use crate::auth::{AUTH_NONE, AUTH_SYS, Credential, SysCredential};
use crate::rpcsec_gss::GssService;

/// Who makes a call.
///
/// This is deliberately exhaustive. Code that decides on access names every kind, so that a new one
/// is not taken for another.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Principal {
    /// The call names nobody (AUTH_NONE).
    Anonymous,
    /// The call claims to be this user's, and only its host vouches for that (AUTH_SYS).
    Sys(SysCredential),
    /// The caller has proved who they are to Kerberos, and protects the call as the service says.
    Kerberos(Arc<KerberosUser>, GssService),
    /// The connection's other end holds this key. What the call itself claims is disregarded.
    Key(PublicKey),
}

impl Principal {
    /// The flavor by which an export admits the caller. A key stands in for AUTH_SYS.
    pub fn flavor(&self) -> Flavor {
        match self {
            Self::Anonymous => Flavor::None,
            Self::Sys(_) | Self::Key(_) => Flavor::Sys,
            Self::Kerberos(_, service) => Flavor::Kerberos(*service),
        }
    }
}

impl From<Credential> for Principal {
    fn from(credential: Credential) -> Self {
        match credential {
            Credential::None => Self::Anonymous,
            Credential::Sys(claim) => Self::Sys(claim),
        }
    }
}

/// A Kerberos principal that has established a context.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct KerberosUser {
    /// The principal's name, such as `alice@EXAMPLE.ORG`.
    pub name: Arc<[u8]>,
    /// The local user that the principal stands for. A machine's principal usually has none.
    pub local: Option<SysCredential>,
}

/// A way to authenticate calls, as `sec=` names it in exports(5) and nfs(5).
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Flavor {
    /// `none`.
    None,
    /// `sys`.
    Sys,
    /// `krb5`, `krb5i` or `krb5p`.
    Kerberos(GssService),
}

impl Flavor {
    /// Every flavor, the strongest first.
    pub const ALL: [Self; 5] = [
        Self::Kerberos(GssService::Privacy),
        Self::Kerberos(GssService::Integrity),
        Self::Kerberos(GssService::None),
        Self::Sys,
        Self::None,
    ];

    /// The flavor's name after `sec=`.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Sys => "sys",
            Self::Kerberos(GssService::None) => "krb5",
            Self::Kerberos(GssService::Integrity) => "krb5i",
            Self::Kerberos(GssService::Privacy) => "krb5p",
        }
    }

    /// The flavor that has this [name](Self::name).
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|flavor| flavor.name() == name)
    }

    /// The number by which MOUNT lists the flavor (RFC 2623 §4.2).
    pub fn number(self) -> u32 {
        match self {
            Self::None => AUTH_NONE,
            Self::Sys => AUTH_SYS,
            Self::Kerberos(GssService::None) => 390_003,
            Self::Kerberos(GssService::Integrity) => 390_004,
            Self::Kerberos(GssService::Privacy) => 390_005,
        }
    }
}

impl fmt::Display for Flavor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// How a connection is protected.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum TransportSecurity {
    /// Not at all.
    None,
    /// By TLS, to a client that has not proved who it is.
    Tls,
    /// By TLS, to a client with a certificate from a trusted authority.
    MutualTls,
    /// By TLS, to a client that holds this key.
    Key(PublicKey),
}

impl TransportSecurity {
    /// The name that `xprtsec=` has for it, or `key`.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Tls => "tls",
            Self::MutualTls => "mtls",
            Self::Key(_) => "key",
        }
    }
}
