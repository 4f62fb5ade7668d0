//! The advice that the log gives with each refusal. No decision depends on it.

use std::net::IpAddr;

use flitfs_rpc::tls::PublicKey;

/// What the log tells the administrator to do when a client is refused, or an export is left
/// out.
///
/// By default the advice names the settings of this library, or the options of the exports file. A
/// program with settings of its own can name those instead, through
/// [`Builder::advice`](crate::Builder::advice):
///
/// ```
/// use flitfs_server::{Advice, Server};
///
/// static ADVICE: Advice = Advice {
///     read_only: "set `writable` in share.toml",
///     unlisted_host: |host| format!("that host is not allowed; add {host} to share.toml"),
///     ..*Advice::BUILDER
/// };
/// let builder = Server::builder().advice(&ADVICE);
/// ```
///
/// Each text follows the reason for the refusal, unless it is said to be a whole message.
#[derive(Debug)]
pub struct Advice {
    /// For an attempt to change a read-only export.
    pub read_only: &'static str,
    /// For a caller who may not create files, because the server cannot make them theirs.
    pub foreign_owner: &'static str,
    /// For a client's root who lacks permission because of squashing.
    pub root_squashed: &'static str,
    /// For a path that MOUNT cannot find among the host's exports.
    pub cannot_mount: &'static str,
    /// The whole message for a host that is not allowed, given its address.
    pub unlisted_host: fn(IpAddr) -> String,
    /// For another user of this machine, given the address that they connect from.
    pub local_user: fn(IpAddr) -> String,
    /// For a client that reaches a `secure` export from an unprivileged port.
    pub unprivileged_port: &'static str,
    /// The whole message for a connection over RDMA, if all exports of the host are `secure`.
    pub rdma_to_secure: &'static str,
    /// For a call over RDMA to a `secure` export, from a host that has other exports too.
    pub rdma_to_secure_export: &'static str,
    /// For a file handle that this server did not give out.
    pub foreign_handle: &'static str,
    /// For an NFS call over TCP, when only MOUNT is served there.
    pub tcp_is_off: &'static str,
    /// For a directory of an exports file that is left out, because its state cannot be kept in the
    /// state directory.
    pub unusable_state_dir: &'static str,
    /// For a client whose key is not allowed, given that key.
    pub unknown_key: fn(PublicKey) -> String,
    /// For a client that tries Kerberos, or an export that demands it, if there is no keytab.
    pub no_keytab: &'static str,
    /// For a client that tries TLS, or an export that demands it, if there is no certificate.
    pub no_certificate: &'static str,
    /// For an export that demands `mtls`, if there is no authority to verify clients with.
    pub no_authority: &'static str,
    /// For an RDMA connection to a server that admits only keys.
    pub rdma_with_keys: &'static str,
}

impl Advice {
    /// The default for [`Builder::start`](crate::Builder::start) and
    /// [`start_directory`](crate::Builder::start_directory), which names the builder's methods.
    pub const BUILDER: &Self = &BUILDER;

    /// The default for [`Builder::start_with`](crate::Builder::start_with), which names the methods
    /// of [`Export`](crate::Export) and [`Options`](crate::Options).
    pub const LIBRARY: &Self = &LIBRARY;

    /// The default for [`Builder::start_exports`](crate::Builder::start_exports), which names the
    /// options of exports(5).
    pub const EXPORTS_FILE: &Self = &EXPORTS_FILE;
}

/// Compares by address, because function pointers have no reliable equality.
impl PartialEq for Advice {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Advice {}

static BUILDER: Advice = Advice {
    read_only: "see Builder::writable",
    foreign_owner: "see Builder::acts_as_caller and Builder::squash",
    root_squashed: "see Builder::squash and Builder::squash_to",
    cannot_mount: "the served file system itself is \"/\"",
    unlisted_host: |host| {
        format!("that host is not allowed; to let it in, give Builder::allow {host}")
    },
    local_user: |host| format!("to let in every user of this machine, give Builder::allow {host}"),
    unprivileged_port: "run the client as root, or see Builder::secure",
    rdma_to_secure: "the server demands a privileged port, and RDMA has none; \
                     mount over TCP, or see Builder::secure and Builder::trust_rdma",
    rdma_to_secure_export: "mount over TCP, or see Builder::secure and Builder::trust_rdma",
    ..LIBRARY
};

static LIBRARY: Advice = Advice {
    read_only: "see Options::writable",
    foreign_owner: "see Export::acts_as_caller and Options::squash",
    root_squashed: "see Options::squash and Options::squash_to",
    cannot_mount: "a host may mount only the exports that name it",
    unlisted_host: |host| {
        format!("no export names that host; to let it in, give Export::client {host}")
    },
    local_user: |host| format!("to let in every user of this machine, give Export::client {host}"),
    unprivileged_port: "run the client as root, or see Options::secure",
    rdma_to_secure: "every export of that host is secure, and RDMA has no privileged ports; \
                     mount over TCP, or see Options::secure and Builder::trust_rdma",
    rdma_to_secure_export: "mount over TCP, or see Options::secure and Builder::trust_rdma",
    foreign_handle: "mount again, or serve with the earlier Builder::key",
    tcp_is_off: "use RDMA, or see Builder::transports",
    unusable_state_dir: "give SharedState::open another",
    unknown_key: |key| format!("to let it in, give Builder::allow_key {key}"),
    no_keytab: "see Builder::keytab",
    no_certificate: "see Builder::tls",
    no_authority: "give tls::Server::with_certificates one",
    rdma_with_keys: "the client must set Options::clear_rdma",
};

static EXPORTS_FILE: Advice = Advice {
    read_only: "to allow changes, say rw",
    foreign_owner: "to make every caller the serving user, say all_squash, anonuid and anongid",
    root_squashed: "see anonuid and no_root_squash",
    cannot_mount: "the exports file says what that host may mount",
    unlisted_host: |_| {
        "no export names that host; to let it in, add it to the exports file and reload".to_owned()
    },
    local_user: |host| {
        format!(
            "a server that listens on loopback alone takes * to mean root and the serving user; \
             to let in every user of this machine, export to {host}"
        )
    },
    unprivileged_port: "run the client as root, or export as insecure",
    rdma_to_secure: "every export of that host is secure, and RDMA has no privileged ports; \
                     mount over TCP, export as insecure, or see Builder::trust_rdma",
    rdma_to_secure_export: "mount over TCP, export it as insecure, or see Builder::trust_rdma",
    foreign_handle: "mount again, or serve with the earlier SharedState",
    ..LIBRARY
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_default_advice_names_a_flag_or_a_signal() {
        let host = IpAddr::from([192, 0, 2, 1]);
        for advice in [Advice::BUILDER, Advice::LIBRARY, Advice::EXPORTS_FILE] {
            let for_host = [advice.unlisted_host, advice.local_user].map(|text| text(host));
            let all = format!("{advice:?} {for_host:?}");
            assert!(!all.contains("--") && !all.contains("SIG"), "{all}");
        }
    }
}
