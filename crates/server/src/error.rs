use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use flitfs_rpc::rdma;

use crate::export::TableError;

/// Why a server did not start, or did not take new exports.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The server was to face the network without being told whom to let in.
    #[error("{listen} can be reached from other machines, but none is allowed")]
    NobodyAllowed {
        /// The address that is not a loopback address.
        listen: IpAddr,
    },
    /// Every caller was to become a user for whom the server cannot make files.
    #[error("a server that runs as user {serving} cannot create files for user {squash}")]
    CannotActAs {
        /// The user that the server runs as.
        serving: u32,
        /// The user that callers were to become.
        squash: u32,
    },
    /// An export cannot be served as it is described.
    #[error("cannot export {path:?}")]
    Export {
        /// Its path.
        path: PathBuf,
        /// The cause.
        source: Box<dyn std::error::Error + Send + Sync>,
    },
    /// Exports or an exports file were given along with settings that say who may do what, or to a
    /// server that takes its exports from elsewhere.
    #[error(
        "who may do what is set by only one of a set of exports, an exports file and the server's settings"
    )]
    TwoPolicies,
    /// The memory for buffers would not hold the largest call.
    #[error("{bytes} bytes of memory for buffers are too few; it takes at least {} MiB", .bytes_min.div_ceil(1 << 20))]
    TooLittleMemory {
        /// What was asked for.
        bytes: usize,
        /// The least that works.
        bytes_min: usize,
    },
    /// NFS was to be served over UDP.
    #[error("NFS is not served over UDP")]
    Udp,
    /// This process can use no RDMA device.
    #[error("cannot serve verbs")]
    NoVerbs(#[source] rdma::Error),
    /// A TCP address could not be bound.
    #[error("cannot listen on TCP {addr}")]
    Tcp {
        /// The address.
        addr: SocketAddr,
        /// The cause.
        source: io::Error,
    },
    /// An RDMA listener could not be set up.
    #[error("cannot serve {provider} on {ip}")]
    Rdma {
        /// The kind of RDMA.
        provider: rdma::Provider,
        /// The address.
        ip: IpAddr,
        /// The cause.
        source: rdma::Error,
    },
    /// Verbs was to be served, but could have admitted nobody.
    #[error(
        "cannot serve verbs: a device does not tell who owns a local peer, so it admits only allowed addresses"
    )]
    VerbsAllowsNobody,
    /// Software iWARP's TCP port went to the server's own verbs listener.
    #[error(
        "cannot serve iwarp in software: RDMA device {device:?} holds TCP port {port}, and speaks iWARP there"
    )]
    IwarpOnDevice {
        /// The device's name.
        device: String,
        /// The RDMA service port.
        port: u16,
    },
    /// The [`ClientRecords`](flitfs_fs::ClientRecords) failed.
    #[error("cannot read from the state directory which clients may reclaim their locks")]
    ClientRecords(#[source] io::Error),
    /// The system had no threads, descriptors or random bytes to give.
    #[error("cannot start the server")]
    System(#[from] io::Error),
}

impl StartError {
    /// The kind of system error behind this one, if there is any.
    pub fn kind(&self) -> Option<io::ErrorKind> {
        match self {
            Self::Rdma {
                source: rdma::Error::UdpPortTaken { .. } | rdma::Error::OpaPortTaken { .. },
                ..
            } => Some(io::ErrorKind::AddrInUse),
            Self::Rdma {
                source: rdma::Error::Io(source),
                ..
            }
            | Self::Tcp { source, .. }
            | Self::ClientRecords(source)
            | Self::System(source) => Some(source.kind()),
            _ => None,
        }
    }
}

impl From<TableError> for StartError {
    fn from(error: TableError) -> Self {
        let (path, source) = (error.path.clone(), error.into());
        Self::Export { path, source }
    }
}
