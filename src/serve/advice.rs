//! What to do about the server's errors and refusals, in terms of the options of `flitfs serve`.

use std::io::ErrorKind;

use anyhow::anyhow;
use flitfs_server::fs::StateError;
use flitfs_server::{Advice, Provider, StartError};

/// What the log advises when a client of `flitfs serve DIR` is refused.
pub(super) static FOR_DIRECTORY: Advice = Advice {
    read_only: "to allow changes, add --rw",
    foreign_owner: "to make every caller the serving user, add --all-squash",
    root_squashed: "see --squash-to and --no-root-squash",
    cannot_mount: "the served directory itself is \"/\"",
    unlisted_host: |host| format!("that host is not allowed; to let it in, add --allow {host}"),
    local_user: |host| format!("to let in every user of this machine, add --allow {host}"),
    unprivileged_port: "run the client as root, or drop --secure",
    rdma_to_secure: "--secure demands a privileged port, and RDMA has none; \
                     mount over TCP, drop --secure, or add --trust-rdma",
    rdma_to_secure_export: "mount over TCP, drop --secure, or add --trust-rdma",
    foreign_handle: "mount again, or serve with the earlier --state-dir",
    tcp_is_off: "use RDMA, or add tcp to --transport",
    unusable_state_dir: NAME_ANOTHER_STATE_DIR,
    unknown_key: |key| format!("to let it in, add --allow-key {key}"),
    no_keytab: "add --keytab",
    no_certificate: "add --tls-cert and --tls-key",
    no_authority: "add --tls-ca",
    rdma_with_keys: "use flitfs's own client, with --clear-rdma",
};

/// What the log advises when a client of `flitfs serve --exports FILE` is refused.
pub(super) static FOR_EXPORTS_FILE: Advice = Advice {
    unlisted_host: |_| {
        "no export names that host; to let it in, add it to the exports file and send SIGHUP".into()
    },
    rdma_to_secure: "every export of that host is secure, and RDMA has no privileged ports; \
                     mount over TCP, export as insecure, or add --trust-rdma",
    rdma_to_secure_export: "mount over TCP, export it as insecure, or add --trust-rdma",
    foreign_handle: FOR_DIRECTORY.foreign_handle,
    tcp_is_off: FOR_DIRECTORY.tcp_is_off,
    unusable_state_dir: NAME_ANOTHER_STATE_DIR,
    unknown_key: FOR_DIRECTORY.unknown_key,
    no_keytab: FOR_DIRECTORY.no_keytab,
    no_certificate: FOR_DIRECTORY.no_certificate,
    no_authority: FOR_DIRECTORY.no_authority,
    rdma_with_keys: FOR_DIRECTORY.rdma_with_keys,
    ..*Advice::EXPORTS_FILE
};

/// Adds the advice to the error.
pub(super) fn explain(error: StartError) -> anyhow::Error {
    anyhow!(describe(&error))
}

/// Adds the advice to an error about the state directory.
pub(super) fn explain_state(error: StateError) -> anyhow::Error {
    match state_advice(&error) {
        Some(advice) => anyhow!("{error}; {advice}"),
        None => error.into(),
    }
}

/// The error, its causes and the advice, in one line.
pub(super) fn describe(error: &StartError) -> String {
    let causes: Vec<_> = anyhow::Chain::new(error).map(ToString::to_string).collect();
    let advice = advice(error)
        .map(|advice| format!("; {advice}"))
        .unwrap_or_default();
    causes.join(": ") + &advice
}

fn state_advice(error: &StateError) -> Option<&'static str> {
    Some(match error {
        StateError::Unusable { .. } | StateError::IsExport => NAME_ANOTHER_STATE_DIR,
        StateError::ForeignFile { .. } => "name a new or empty directory with --state-dir",
        StateError::Locked { .. } => {
            "stop it, drop --rw, or give this one its own with --state-dir"
        }
        StateError::InUse { .. } => "stop it, or give this one its own with --state-dir",
        _ => return None,
    })
}

fn advice(error: &StartError) -> Option<&'static str> {
    Some(match (error, error.kind()) {
        (StartError::ClientRecords(cause), _) => state_advice(cause.get_ref()?.downcast_ref()?)?,
        (StartError::NobodyAllowed { .. }, _) => "name the clients with --allow HOST|CIDR",
        (StartError::KeysNotRequired, _) => {
            "--clear-rdma needs --allow-key, or --listen without --allow"
        }
        (StartError::KeyUser(_), _) => "give it to --allow-key only once",
        (StartError::TlsNeedsTcp, _) => {
            "serve tcp; RDMA beside it needs --clear-rdma with keys, or none in --xprtsec"
        }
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

const NAME_ANOTHER_STATE_DIR: &str = "name another with --state-dir";
