//! The client's errors as Python's.

use std::ffi::OsStr;
use std::fmt::Display;

use flitfs_client::{Cause, Error};
use flitfs_rpc::{self as rpc, tls};
use pyo3::PyErr;
use pyo3::exceptions::PyOSError;

/// The subclass of `OSError` for a failure at the URL `filename`.
pub(crate) fn at_url(filename: &OsStr, error: &Error) -> PyErr {
    let number = error.errno();
    let text = with_advice(error.cause(), error.cause());
    // Python shows the number itself.
    let text = text.trim_end_matches(&format!(" (os error {number})"));
    PyOSError::new_err((number, text.to_owned(), filename.to_owned()))
}

/// Like [`at_url`], where only the error knows which of several files is at fault.
pub(crate) fn from_error(error: &Error) -> PyErr {
    PyOSError::new_err((error.errno(), with_advice(error, error.cause())))
}

fn with_advice(message: impl Display, cause: &Cause) -> String {
    match advice(cause) {
        Some(advice) => format!("{message}; {advice}"),
        None => message.to_string(),
    }
}

/// What to do about `cause`, in terms of the options of `NFSFileSystem`.
fn advice(cause: &Cause) -> Option<&'static str> {
    Some(match cause {
        Cause::Unreachable(..) => {
            "check that the server runs and listens on that address, and name any other port as \
             nfs://HOST:PORT/"
        }
        Cause::NotAdmitted { privileged: true }
        | Cause::ExportRefused {
            privileged: true, ..
        } => "check that it admits this host and user",
        Cause::NotAdmitted { .. } | Cause::ExportRefused { .. } => {
            "check that it admits this host and user; if it does, it wants a privileged source \
             port: run as root, or have the export marked `insecure`"
        }
        Cause::NoRdma(..) => {
            "check rdma_port and udp_port (or opa_port), or use transport='tcp' (`flitfs probe` \
             tells more)"
        }
        Cause::LongCallUnanswered => {
            "check every link's MTU, or use transport='tcp' (`flitfs probe` tells more)"
        }
        Cause::OtherServer => {
            "give this one's rdma_port and udp_port (or opa_port), or use transport='tcp'"
        }
        Cause::VersionRefused(_) => {
            "enable it there, leave out nfs_version, or, if it serves only RDMA, use an RDMA \
             transport"
        }
        Cause::NoMountService => "enable NFS version 3 on the server, or give mount_port",
        Cause::NeedsPrivilegedPort => "run as root, or have the export marked `insecure`",
        Cause::SecureExport => {
            "use transport='tcp', or have the export marked `insecure` or RDMA trusted"
        }
        Cause::ReadOnly => "the server must allow writing",
        Cause::Denied(0) => {
            "check the owner and mode on the server, which usually squashes root to nobody"
        }
        Cause::Denied(_) => {
            "check the owner and mode on the server, or the options uid and gid; with a key or \
             Kerberos, the server decides who you are"
        }
        Cause::WrongSecurity { .. } => "give sec, or tls_ca (and for mtls, tls_cert and tls_key)",
        Cause::NeedsKey => "leave out tls_ca and sec",
        Cause::KeyRefused(_) => "ask its owner to give that key to `flitfs serve --allow-key`",
        Cause::UnknownServerKey(_) => {
            "if `flitfs key` prints the same for the user who runs the server, give it as server_key"
        }
        Cause::ServerKeyChanged { shown: Some(_), .. } => {
            "if its owner confirms the new key, give it as server_key"
        }
        Cause::ServerKeyChanged { shown: None, .. } => {
            "if it no longer uses keys, remove that file"
        }
        Cause::RdmaLacksTls { has_keys: true } => {
            "use transport='tcp', or, if nobody else can read the fabric, clear_rdma=True"
        }
        Cause::RdmaLacksTls { has_keys: false } => "use transport='tcp'",
        Cause::NoClearRdma(_) => "use transport='tcp', or have it served with --clear-rdma",
        Cause::Rpc(error) => match error.root_cause() {
            rpc::Error::Kerberos(error) | rpc::Error::TicketRejected(error) => {
                error.kind().cure()?
            }
            rpc::Error::Tls(tls::Error::WrongName { .. }) => "use one of those names in the URL",
            rpc::Error::Tls(tls::Error::UnknownIssuer) => {
                "give tls_ca the authority that has signed it"
            }
            _ => return None,
        },
        _ => return None,
    })
}
