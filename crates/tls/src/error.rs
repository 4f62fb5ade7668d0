//! Why a session failed, or could not be set up.

use std::io;
use std::path::{Path, PathBuf};

use rustls::{AlertDescription as Alert, CertificateError, OtherError, PeerIncompatible};

use crate::key::PublicKey;

/// Why a session failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The server's key is none that the client trusts.
    #[error("the server shows the key {0}, which is not trusted")]
    UntrustedKey(PublicKey),
    /// One end uses keys, and the other certificates.
    #[error("one end uses keys, and the other certificates")]
    KeysAndCertificates,
    /// The peer finds no way to agree on a session with certificates.
    #[error("the peer refuses the handshake; it may use keys, and not certificates")]
    HandshakeRefused,
    /// The peer's certificate is for other hosts than the one that was asked for.
    #[error("the certificate is not for {expected}; {}", describe_names(.presented))]
    WrongName {
        /// The host that was asked for.
        expected: String,
        /// The certificate's alternative names.
        presented: Vec<String>,
    },
    /// No trusted authority has signed the peer's certificate.
    #[error("the certificate is signed by no authority that is trusted")]
    UnknownIssuer,
    /// The peer shows the certificate of an authority, and not of a trusted one.
    #[error("the certificate is that of an authority, which is not trusted itself")]
    Authority,
    /// The peer's certificate is not valid at this time.
    #[error("the certificate has expired or is not valid yet; renew it, or set this host's clock")]
    Expired,
    /// The peer's certificate is of X.509 version 1.
    #[error("the certificate is of X.509 version 1; issue it again with a subjectAltName")]
    Version1,
    /// The peer does not accept what this end has shown. The text is the name of its alert.
    #[error("the peer rejects our key or certificate ({0})")]
    Rejected(String),
    /// As many records were sent as one key may protect, and the peer may be unable to change keys.
    #[error("the connection's key is used up")]
    KeyExhausted,
    /// Any other failure, in rustls's words.
    #[error("{0}")]
    Other(String),
}

impl Error {
    /// Wraps this error for rustls to hand back.
    pub(crate) fn into_rustls(self) -> rustls::Error {
        CertificateError::Other(OtherError(std::sync::Arc::new(self))).into()
    }

    pub(crate) fn from_rustls(error: rustls::Error) -> Self {
        use CertificateError::*;
        use rustls::Error::{AlertReceived, InvalidCertificate};

        match error {
            InvalidCertificate(Other(OtherError(inner))) => {
                if let Some(own) = inner.downcast_ref::<Self>() {
                    return own.clone();
                }
                match inner.downcast_ref() {
                    Some(webpki::Error::UnsupportedCertVersion) => Self::Version1,
                    Some(webpki::Error::CaUsedAsEndEntity) => Self::Authority,
                    _ => Self::Other(format!("the certificate is not valid: {inner}")),
                }
            }
            InvalidCertificate(NotValidForNameContext {
                expected,
                presented,
            }) => Self::WrongName {
                expected: expected.to_str().into(),
                presented: presented.iter().map(|name| bare_name(name)).collect(),
            },
            InvalidCertificate(UnknownIssuer | BadSignature) => Self::UnknownIssuer,
            InvalidCertificate(ExpiredContext { .. } | NotValidYetContext { .. }) => Self::Expired,
            rustls::Error::PeerIncompatible(
                PeerIncompatible::IncorrectCertificateTypeExtension
                | PeerIncompatible::UnsolicitedCertificateTypeExtension,
            ) => Self::KeysAndCertificates,
            AlertReceived(
                alert @ (Alert::BadCertificate
                | Alert::CertificateExpired
                | Alert::CertificateRequired
                | Alert::CertificateUnknown
                | Alert::DecryptError
                | Alert::UnknownCA
                | Alert::UnsupportedCertificate),
            ) => Self::Rejected(format!("{alert:?}")),
            error => Self::Other(error.to_string()),
        }
    }
}

/// webpki writes a name as `DnsName("host")` or `IpAddress(192.0.2.1)`.
fn bare_name(name: &str) -> String {
    let inner = name.split_once('(').map_or(name, |(_, inner)| inner);
    inner.trim_matches(['"', ')']).into()
}

fn describe_names(names: &[String]) -> String {
    if names.is_empty() {
        return "it has no subjectAltName".into();
    }
    let names = names.join(", ").replace(char::is_control, "?");
    format!("its names are {names}")
}

/// A file of keys or certificates that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{path:?}: {cause}")]
pub struct FileError {
    /// The file.
    pub path: PathBuf,
    /// What is wrong with it.
    pub cause: io::Error,
}

impl FileError {
    /// A function for `map_err`.
    pub(crate) fn at(path: &Path) -> impl Fn(io::Error) -> Self {
        |cause| Self {
            path: path.into(),
            cause,
        }
    }

    pub(crate) fn invalid(path: &Path, why: impl ToString) -> Self {
        Self::at(path)(io::Error::new(io::ErrorKind::InvalidData, why.to_string()))
    }
}
