//! How the log words the cure for a refusal. No decision depends on it.

/// The cures, in the terms in which the administrator gave the rules.
#[derive(Debug, Eq, PartialEq)]
pub(crate) struct Advice {
    pub(crate) read_only: &'static str,
    /// For a caller to whom a new file could not belong.
    pub(crate) foreign_owner: &'static str,
    pub(crate) root_squashed: &'static str,
    pub(crate) cannot_mount: &'static str,
    /// The whole message for a host that no rule names, with `{}` for its address.
    pub(crate) unlisted_host: &'static str,
    /// For another user of this machine. The address follows.
    pub(crate) local_user: &'static str,
    pub(crate) unprivileged_port: &'static str,
    /// The whole message for a host that has only `secure` exports, and uses RDMA.
    pub(crate) rdma_to_secure: &'static str,
    /// For a call over RDMA to a `secure` export, from a host that has other exports too.
    pub(crate) rdma_to_secure_export: &'static str,
    /// For a handle that this server did not give out.
    pub(crate) foreign_handle: &'static str,
    /// For an NFS call over TCP, where only MOUNT is served there.
    pub(crate) tcp_is_off: &'static str,
}

impl Advice {
    pub(crate) const COMMAND_LINE: &Self = &Self {
        read_only: "to allow changes, add --rw",
        foreign_owner: "to make every caller the serving user, add --all-squash",
        root_squashed: "see --squash-to and --no-root-squash",
        cannot_mount: "the served directory itself is \"/\"",
        unlisted_host: "that host is not allowed; to let it in, add --allow {}",
        local_user: "to let in every user of this machine, add --allow",
        unprivileged_port: "run the client as root, or drop --secure",
        rdma_to_secure: "--secure demands a privileged port, and RDMA has none; \
                         mount over TCP, drop --secure, or add --trust-rdma",
        rdma_to_secure_export: "mount over TCP, drop --secure, or add --trust-rdma",
        foreign_handle: "mount again, or serve with the earlier --state-dir",
        tcp_is_off: "use RDMA, or add tcp to --transport",
    };

    pub(crate) const EXPORTS_FILE: &Self = &Self {
        read_only: "to allow changes, say rw",
        foreign_owner: "to make every caller the serving user, say all_squash, anonuid and anongid",
        root_squashed: "see anonuid and no_root_squash",
        cannot_mount: "the exports file says what that host may mount",
        unlisted_host: "no export names that host; \
                        to let it in, add it to the exports file and send SIGHUP",
        local_user: "a server that listens on loopback alone takes * to mean root and the \
                     serving user; to let in every user of this machine, export to",
        unprivileged_port: "run the client as root, or export as insecure",
        rdma_to_secure: "every export of that host is secure, and RDMA has no privileged ports; \
                         mount over TCP, export as insecure, or add --trust-rdma",
        rdma_to_secure_export: "mount over TCP, export it as insecure, or add --trust-rdma",
        foreign_handle: "mount again, or serve with the earlier --state-dir",
        tcp_is_off: "use RDMA, or add tcp to --transport",
    };

    pub(crate) const LIBRARY: &Self = &Self {
        read_only: "see Options::writable",
        foreign_owner: "see Export::acts_as_caller and Options::squash",
        root_squashed: "see Options::squash and Options::squash_to",
        cannot_mount: "a host may mount only the exports that name it",
        unlisted_host: "no export names that host; to let it in, give Export::client {}",
        local_user: "to let in every user of this machine, give Export::client",
        unprivileged_port: "run the client as root, or see Options::secure",
        rdma_to_secure: "every export of that host is secure, and RDMA has no privileged ports; \
                         mount over TCP, or see Options::secure and Builder::trust_rdma",
        rdma_to_secure_export: "mount over TCP, or see Options::secure and Builder::trust_rdma",
        foreign_handle: "mount again, or serve with the earlier Builder::key",
        tcp_is_off: "use RDMA, or see Builder::transports",
    };
}
