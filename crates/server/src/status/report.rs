//! What a server reports about itself.

use std::net::IpAddr;
use std::path::PathBuf;

use flitfs_fs::{Access, Lock};
use flitfs_rpc::Transport;

/// A server's exports and clients at one moment.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// The exports that are served, by path.
    pub exports: Vec<ExportStatus>,
    /// The directories that are left out, for some or all of their clients.
    pub left_out: Vec<LeftOut>,
    /// The errors of the exports file that concern no directory of `left_out`.
    pub errors: Vec<String>,
    /// Whether the server is waiting for clients to reclaim what they held before it started.
    pub is_in_grace: bool,
    /// The clients that are connected or known, by address.
    pub clients: Vec<ClientStatus>,
}

/// An export that is served.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExportStatus {
    /// The path by which clients name it.
    pub path: PathBuf,
    /// Each set of hosts with its options, as exports(5) would have it, in the order of matching.
    pub clients: Vec<String>,
    /// Whether a call has waited 5 seconds for its file system.
    pub is_stalled: bool,
}

/// A directory that was meant to be an export.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LeftOut {
    /// The path by which clients would name it.
    pub path: PathBuf,
    /// Why it is not served, in the words of the log.
    pub causes: Vec<String>,
}

/// One NFSv4 client, or all the NFSv3 mounts of one host.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ClientStatus {
    /// What [`Admin::evict`](crate::Admin::evict) knows it by. An NFSv3 client that has never asked
    /// for a lock has none, and nothing to lose.
    pub id: Option<String>,
    /// The address from which it first called.
    pub address: IpAddr,
    /// Its name for itself, which may be any bytes. It is empty if `id` is `None`.
    pub name: Vec<u8>,
    /// The NFS version: `3`, `4.0`, `4.1` or `4.2`.
    pub version: &'static str,
    /// The transport of each of its open connections, without repeats.
    pub transports: Vec<Transport>,
    /// Who it has proved to be: a Kerberos principal or a key. It may be any bytes. An NFSv4 client
    /// has the principal that established it, which for Linux is the machine's.
    pub principal: Option<Vec<u8>>,
    /// How each of its open connections is protected, without repeats: `none`, `tls`, `mtls` or `key`.
    pub security: Vec<&'static str>,
    /// Whether its lease has run out, so that it keeps its state only until somebody wants it.
    pub is_expired: bool,
    /// What it holds, by file.
    pub held: Vec<Held>,
}

/// Something that a client holds on a file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Held {
    /// The export through which the client reaches the file. `None` if that has been withdrawn.
    pub export: Option<PathBuf>,
    /// A path of the file, which begins with `export`. `None` if the file has been removed, its
    /// file system is stalled, or its back end [knows no paths](flitfs_fs::FileSystem::paths).
    pub path: Option<PathBuf>,
    /// What is held.
    pub kind: HeldKind,
}

/// The kinds of thing that a client can hold.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum HeldKind {
    /// An open, or a share reservation of NFSv3.
    Open {
        /// What the client may do.
        access: Access,
        /// What it denies to all others.
        deny: Access,
    },
    /// A byte-range lock. `None` stands for all of the client's locks on a file whose file system
    /// is stalled in the middle of a change to them.
    Lock(Option<Lock>),
    /// A read delegation.
    Delegation {
        /// Whether the server has asked for it back.
        is_recalled: bool,
    },
}
