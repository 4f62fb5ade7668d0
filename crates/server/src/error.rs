//! The error of starting a server.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use flitfs_rpc::rdma;
use flitfs_rpc::tls::PublicKey;

use crate::export::TableError;

/// Why a server did not start, or did not take new exports.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// The server would listen beyond loopback, but no client is allowed.
    #[error("{listen} can be reached from other machines, but none is allowed")]
    NobodyAllowed {
        /// The address that is not a loopback address.
        listen: IpAddr,
    },
    /// Keys were allowed, or RDMA in clear text, on a server that does not require keys.
    #[error("keys count only on a server that requires them")]
    KeysNotRequired,
    /// A server that requires keys was also given a certificate or a keytab.
    #[error("a server that requires keys uses neither certificates nor Kerberos")]
    KeysAndMore,
    /// This key was allowed as two different users, or as the ID -1.
    #[error("the key {0} must stand for exactly one valid user and group")]
    KeyUser(PublicKey),
    /// The transports include RDMA, or lack TCP, although all clients must use TLS.
    #[error("TLS runs only on TCP")]
    TlsNeedsTcp,
    /// No client could satisfy the flavors and kinds of connection that are accepted. The text says
    /// why, and what to do.
    #[error("nobody could use the export: {0}")]
    Unusable(String),
    /// All callers would be squashed to a user for whom the server cannot create files.
    #[error("a server that runs as user {serving} cannot create files for user {squash}")]
    CannotActAs {
        /// The user that the server runs as.
        serving: u32,
        /// The squash user.
        squash: u32,
    },
    /// An export cannot be served as it is described.
    #[error("cannot export {path:?}")]
    Export {
        /// The export's path.
        path: PathBuf,
        /// The cause.
        source: Box<dyn std::error::Error + Send + Sync>,
    },
    /// Access was configured in two ways at once. Either exports or an exports file were combined
    /// with the builder's own access settings, or a running server was given exports of another
    /// kind than it was started with.
    #[error(
        "who may do what is set by only one of a set of exports, \
         an exports file and the server's settings"
    )]
    TwoPolicies,
    /// The memory for buffers would not hold the largest call.
    #[error(
        "{bytes} bytes of memory for buffers are too few; it takes at least {} MiB",
        .bytes_min.div_ceil(1 << 20)
    )]
    TooLittleMemory {
        /// The configured size.
        bytes: usize,
        /// The smallest size that works.
        bytes_min: usize,
    },
    /// UDP was among the transports, but NFS is never served over it.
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
    /// Verbs was requested, but no address is allowed, so it could admit no client.
    #[error(
        "cannot serve verbs: a device does not tell who owns a local peer, \
         so it admits only allowed addresses"
    )]
    VerbsAllowsNobody,
    /// Software iWARP cannot have its TCP port, because the server's own verbs listener holds it.
    #[error(
        "cannot serve iwarp in software: RDMA device {device:?} holds TCP port {port}, \
         and speaks iWARP there"
    )]
    IwarpOnDevice {
        /// The device's name.
        device: String,
        /// The RDMA service port.
        port: u16,
    },
    /// The [`ClientRecords`](flitfs_fs::ClientRecords) could not be read.
    #[error("cannot read from the state directory which clients may reclaim their locks")]
    ClientRecords(#[source] io::Error),
    /// The system could not provide a thread, a descriptor or random bytes.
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
        let path = error.path.clone();
        let source = error.into();
        Self::Export { path, source }
    }
}
