//! Why a connection could not be made, or ended.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;
use std::{fmt, io};

use crate::device::Unavailable;
use crate::provider::Provider;

/// Why a connection could not be made, or ended.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// This process can use no RDMA device.
    #[error(transparent)]
    NoVerbs(#[from] Unavailable),
    /// No RDMA device has the address to listen on, or is on the route to the server.
    #[error("no RDMA device is on the network of {ip}")]
    NoDeviceFor {
        /// The address.
        ip: IpAddr,
    },
    /// The process may not pin the memory that a connection needs.
    #[error(
        "RDMA needs {} KiB of locked memory, but the limit is {} KiB; raise it with `ulimit -l` \
         (memlock in limits.conf, LimitMEMLOCK= for systemd, --ulimit memlock= for Docker)",
        .needed.div_ceil(1024), .limit / 1024
    )]
    LockedMemory {
        /// The limit, in bytes.
        limit: usize,
        /// What the process would have pinned in all.
        needed: usize,
    },
    /// The RDMA device was unplugged, or its driver unloaded.
    #[error("the RDMA device was removed")]
    DeviceRemoved,
    /// [`Config::unreliable`](crate::Config::unreliable) is set, but the provider has no UC.
    #[error("the {provider} provider has no unreliable connections (UC); roce and opa do")]
    NoUnreliable {
        /// The provider.
        provider: Provider,
    },
    /// A [`QueuePair`](crate::QueuePair) was given a value that is out of range.
    #[error("a queue pair cannot use that {0}")]
    BadParameter(&'static str),
    /// A listener's UDP port belongs to another socket.
    #[error("UDP port {} is taken, by another server or by the kernel's own RoCE driver", .addr.port())]
    UdpPortTaken {
        /// The address that could not be bound.
        addr: SocketAddr,
    },
    /// An Omni-Path listener's UDP port belongs to another socket.
    #[error("UDP port {} is taken", .addr.port())]
    OpaPortTaken {
        /// The address that could not be bound.
        addr: SocketAddr,
    },
    /// The server is not flitfs and so answers only to UDP port 4791, which another socket has.
    #[error(
        "the server did not answer as flitfs does, and any other RoCE server answers only to UDP \
         {addr}, which is taken (by another flitfs, or by the kernel's own RoCE driver)"
    )]
    ReplyPortTaken {
        /// The address that could not be bound.
        addr: SocketAddr,
    },
    /// The peer's host says that nothing listens on the UDP port.
    #[error("nothing listens for RoCE on UDP {addr}")]
    Refused {
        /// The peer's UDP address.
        addr: SocketAddr,
    },
    /// The peer's host says that nothing listens on Omni-Path's UDP port.
    #[error("nothing listens for Omni-Path on UDP {addr}")]
    OpaRefused {
        /// The peer's UDP address.
        addr: SocketAddr,
    },
    /// The peer's host says that nothing listens on the TCP port.
    #[error("nothing listens for iWARP on TCP {addr}")]
    TcpRefused {
        /// The peer's TCP address.
        addr: SocketAddr,
    },
    /// What listens on the TCP port hangs up on an MPA request, or answers with something else.
    #[error("what listens on TCP {addr} does not answer as iWARP does")]
    NotIwarp {
        /// The peer's TCP address.
        addr: SocketAddr,
    },
    /// The peer's MPA reply demands more RDMA Reads at once than we can hold.
    #[error("the peer insists on {wanted} RDMA Reads at once, but only {max} are possible")]
    TooManyReads {
        /// The peer's ORD.
        wanted: u16,
        /// Our IRD.
        max: u16,
    },
    /// The peer's MPA reply asks for a ready-to-receive message, but names no kind.
    #[error("the peer takes no kind of ready-to-receive message")]
    NoReadyToReceive,
    /// A flitfs server says that our request failed its ICRC, and its answer fails ours.
    #[error("packets are rewritten on the way, as by NAT, which breaks RoCE's checksum (the ICRC)")]
    Rewritten,
    /// No answer came to a connection request.
    #[error("no answer to a connection request in {after:.1?}")]
    ConnectTimeout {
        /// How long we waited.
        after: Duration,
    },
    /// The peer answered a connection request with a rejection.
    #[error("connection rejected: {0}")]
    Rejected(RejectReason),
    /// Private data does not fit in the message that would carry it.
    #[error("{len} bytes of private data, but only {max} fit")]
    PrivateDataTooLong {
        /// The length given.
        len: usize,
        /// The most that fits.
        max: usize,
    },
    /// The peer closed the connection, or no longer knows it.
    #[error("the peer closed the connection")]
    Disconnected,
    /// The peer stopped answering.
    #[error("the peer stopped answering")]
    PeerVanished,
    /// Packets of the connection's size do not fit a link on the way.
    #[error("the path to the peer has too small an MTU for this connection's packets")]
    PathMtuTooSmall,
    /// A transfer failed, which ends the connection.
    #[error("{0}")]
    Failed(Status),
    /// A region is too long for a segment's 32-bit length.
    #[error("cannot expose {len} bytes as one region")]
    RegionTooLong {
        /// The length given.
        len: usize,
    },
    /// The connection's table of exposed regions is full.
    #[error("more than {max} regions are exposed on one connection")]
    TooManyRegions {
        /// The table's size.
        max: usize,
    },
    /// The runtime that drove the socket has shut down.
    #[error("the event loop that served the connection has stopped")]
    LoopStopped,
    /// A system call failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// How a transfer failed.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Status {
    /// Posted work does not fit the buffer or the segment that it names.
    #[error("posted work does not fit its buffer or segment")]
    LocalLength,
    /// An RDMA Read was posted, but the peer takes none.
    #[error("the peer does not allow RDMA Reads")]
    ReadsNotOffered,
    /// Immediate data or an atomic was asked of iWARP or of an RDMA device.
    #[error("the iwarp and verbs providers have no immediate data or atomics; roce and opa do")]
    Unsupported,
    /// Work that only RC can carry was posted to an unreliable connection.
    #[error("an unreliable connection has no RDMA Reads, atomics or Sends with Invalidate")]
    NeedsReliable,
    /// The peer's Send was longer than [`Config::receive_bytes`](crate::Config::receive_bytes).
    #[error("the peer sent a message longer than the receive buffer")]
    ReceiveTooLong,
    /// The peer used a wrong key, or exceeded a region's bounds or rights.
    #[error("the peer tried to reach memory that is not exposed to it")]
    LocalAccess,
    /// The peer's packets were of a wrong kind or length, or in a wrong order.
    #[error("the peer sent an invalid request")]
    InvalidRequest,
    /// An iWARP frame was damaged in a way that TCP's checksum missed.
    #[error("data from the peer was damaged on the way (its CRC is wrong)")]
    BadCrc,
    /// The peer's response does not fit our request.
    #[error("the peer's response does not fit the request")]
    BadResponse,
    /// The peer found our request invalid.
    #[error("the peer refused a request as invalid (a message may exceed its receive buffer)")]
    RemoteInvalidRequest,
    /// The peer refused our key, range or kind of access.
    #[error("the peer refused access to its memory")]
    RemoteAccess,
    /// The peer could not carry out a valid request.
    #[error("the peer failed to carry out a request")]
    RemoteOperation,
    /// Every retransmission went unacknowledged.
    #[error("the peer stopped acknowledging packets")]
    RetryExceeded,
    /// The peer had no receive buffer, however often we were allowed to try.
    #[error("the peer had no receive buffer ready")]
    RnrRetryExceeded,
    /// A device reported a status that has no variant of its own: an `ibv_wc_status`.
    #[error("the RDMA device failed a request with completion status {0}")]
    Device(u32),
    /// The work was still queued when the connection ended.
    #[error("the connection ended before the work was done")]
    Flushed,
}

/// The reason code in a connection manager's rejection.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct RejectReason(pub(crate) u16);

impl RejectReason {
    /// The peer is at a limit.
    pub const NO_RESOURCES: Self = Self(3);
    /// The peer gave up waiting.
    pub const TIMEOUT: Self = Self(4);
    /// Nothing listens on the service port.
    pub const NO_LISTENER: Self = Self(8);
    /// The peer offers no such transport service.
    pub const BAD_TRANSPORT: Self = Self(9);
    /// The peer remembers another connection of the same queue pair.
    pub const STALE: Self = Self(10);
    /// The peer does not have the address that was asked for.
    pub const BAD_GID: Self = Self(12);
    /// The peer wants to be asked again by way of another port.
    pub const PORT_REDIRECT: Self = Self(25);
    /// The peer cannot use the path MTU.
    pub const BAD_MTU: Self = Self(26);
    /// The application refused.
    pub const REFUSED: Self = Self(28);
}

impl fmt::Display for RejectReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match *self {
            Self::NO_RESOURCES => "the peer has no room for another connection",
            Self::TIMEOUT => "the peer gave up waiting",
            Self::NO_LISTENER => "nothing listens on that RDMA port",
            Self::BAD_TRANSPORT => "the peer does not take this kind of connection (RC or UC)",
            Self::STALE => "the peer still remembers an earlier connection",
            Self::BAD_GID => "the peer's RDMA device does not have that address",
            Self::PORT_REDIRECT => "the peer redirects to another port",
            Self::BAD_MTU => "the two ends' links have different MTUs",
            Self::REFUSED => "the server refused this client",
            Self(code) => return write!(f, "reason {code}"),
        })
    }
}
