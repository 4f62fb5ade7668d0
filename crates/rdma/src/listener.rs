//! Accepting connections.

use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::task::{Context, Poll};
use std::time::Duration;

use flitfs_runtime::RateLimitedLog;
use tokio::runtime::Handle;

use crate::connection::Connection;
use crate::error::Error;

/// Receives connection requests. Connections that it accepted outlive it.
pub struct Listener {
    acceptor: Box<dyn Acceptor>,
    local_addr: SocketAddr,
    udp_port: Option<u16>,
}

impl Listener {
    pub(crate) fn new(
        acceptor: impl Acceptor + 'static,
        local_addr: SocketAddr,
        udp_port: Option<u16>,
    ) -> Self {
        Self {
            acceptor: Box::new(acceptor),
            local_addr,
            udp_port,
        }
    }

    /// The address and service port.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    /// The UDP port, for a provider that has one.
    pub fn udp_port(&self) -> Option<u16> {
        self.udp_port
    }

    /// Waits for the next request. An error means that the listener's loops are gone.
    ///
    /// If its device is removed, a verbs listener binds again during this call, once a device is
    /// back.
    pub async fn accept(&mut self) -> Result<Request, Error> {
        poll_fn(|cx| self.acceptor.poll_accept(cx)).await
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.local_addr)
    }
}

/// A peer's connection request. Dropping it rejects the peer.
pub struct Request {
    pub(crate) pending: Box<dyn PendingRequest>,
    pub(crate) peer_addr: SocketAddr,
    pub(crate) origin: Origin,
    pub(crate) private_data: Vec<u8>,
    pub(crate) runtime: Handle,
}

impl Request {
    /// The address that the request came from, whatever address the request itself claims.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer_addr
    }

    /// The sockets that carry the connection.
    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// What the peer passed when it connected. Zeros may follow it.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// The loop that the connection's packets arrive on. The connection is cheapest to use from
    /// that loop.
    pub fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// Accepts. Work may be posted at once; it leaves when the peer has confirmed.
    pub fn accept(self, private_data: &[u8]) -> Result<Connection, Error> {
        self.pending.accept(private_data)
    }

    /// Tells the peer that it is refused.
    pub fn reject(self) {}

    /// Like [`Self::reject`], but over RoCE and Omni-Path the peer learns that there is no room.
    pub fn reject_for_lack_of_room(mut self) {
        self.pending.reject_with_no_resources();
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Request({})", self.peer_addr)
    }
}

/// The sockets under a connection, by which the kernel can tell who owns a local peer.
///
/// An IPv4 address is never given in its IPv6-mapped form.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Origin {
    /// An RDMA device, which shows no owner.
    Device,
    /// A TCP connection.
    Tcp {
        /// Our end.
        local: SocketAddr,
        /// The peer's end.
        peer: SocketAddr,
    },
    /// UDP sockets.
    Udp {
        /// Where the request arrived.
        local: SocketAddr,
        /// Where it came from.
        peer: SocketAddr,
        /// Where the answers go, which for a standard RoCE peer is another socket.
        answered: SocketAddr,
    },
}

/// Warns of a request that was lost before the listener's owner saw it, at most once in 10 seconds.
pub(crate) fn log_failed_accept(cause: impl fmt::Display) {
    static LOG: RateLimitedLog = RateLimitedLog::new(Duration::from_secs(10));
    LOG.warn(format_args!("cannot accept an RDMA connection: {cause}"));
}

/// A provider's side of a [`Listener`].
pub(crate) trait Acceptor: Send + Sync {
    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<Result<Request, Error>>;
}

/// A provider's side of a [`Request`]. Dropping it rejects the request.
pub(crate) trait PendingRequest: Send + Sync {
    fn accept(self: Box<Self>, private_data: &[u8]) -> Result<Connection, Error>;
    fn reject_with_no_resources(&mut self) {}
}
