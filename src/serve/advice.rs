//! What to do about the server's errors, in terms of the options of `flitfs serve`.

use std::io::ErrorKind;

use anyhow::anyhow;
use flitfs_server::{Provider, StartError};

/// Adds the advice to the error.
pub(super) fn explain(error: StartError) -> anyhow::Error {
    anyhow!(describe(&error))
}

/// The error, its causes and the advice, in one line.
pub(super) fn describe(error: &StartError) -> String {
    let causes: Vec<_> = anyhow::Chain::new(error).map(ToString::to_string).collect();
    let advice = advice(error)
        .map(|advice| format!("; {advice}"))
        .unwrap_or_default();
    causes.join(": ") + &advice
}

fn advice(error: &StartError) -> Option<&'static str> {
    Some(match (error, error.kind()) {
        (StartError::NobodyAllowed { .. }, _) => "name the clients with --allow ADDR|CIDR",
        (StartError::VerbsAllowsNobody, _) => {
            "give --listen the device's address, and name the clients with --allow"
        }
        (StartError::TooLittleMemory { .. }, _) => "raise --memory",
        (StartError::CannotActAs { .. }, _) => "drop --squash-to, or serve as that user or as root",
        (_, Some(ErrorKind::AddrNotAvailable)) => "give --listen an address of this machine",
        (StartError::Tcp { .. }, Some(ErrorKind::AddrInUse)) => {
            "stop the server that has the port, or choose another with --port"
        }
        (StartError::Tcp { .. }, Some(ErrorKind::PermissionDenied)) => {
            "choose a --port of 1024 or more, or serve as root"
        }
        (
            StartError::Rdma {
                provider: Provider::Roce,
                ..
            },
            Some(ErrorKind::AddrInUse),
        ) => "free it, or choose another with --udp-port (for flitfs clients only)",
        (
            StartError::Rdma {
                provider: Provider::Roce,
                ..
            },
            Some(ErrorKind::PermissionDenied),
        ) => "choose a --udp-port of 1024 or more, or serve as root",
        (
            StartError::Rdma {
                provider: Provider::Opa,
                ..
            },
            Some(ErrorKind::AddrInUse),
        ) => "free it, or choose another with --opa-port",
        (
            StartError::Rdma {
                provider: Provider::Opa,
                ..
            },
            Some(ErrorKind::PermissionDenied),
        ) => "choose an --opa-port of 1024 or more, or serve as root",
        (StartError::Rdma { .. }, Some(ErrorKind::AddrInUse)) => {
            "stop the server that has the port, or choose another with --rdma-port"
        }
        (StartError::Rdma { .. }, Some(ErrorKind::PermissionDenied)) => {
            "choose an --rdma-port of 1024 or more, or serve as root"
        }
        _ => return None,
    })
}
