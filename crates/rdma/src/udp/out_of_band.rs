//! Connecting RoCE queue pairs without connection management, as `ibv_rc_pingpong` does.

use std::net::SocketAddr;
use std::time::Instant;
use std::{fmt, io};

use flitfs_runtime::{Spin, canonical};
use tokio::runtime;

use super::Framing;
use super::channel::UdpChannel;
use super::driver::{self, Driver};
use super::socket::{self, Socket};
use crate::addr::Path;
use crate::config::Config;
use crate::connection::Connection;
use crate::error::Error;
use crate::ib::cm::READ_DEPTH;
use crate::ib::cm::message::{ConnectionParams, Guid};
use crate::ib::{Mtu, Psn, Qpn};
use crate::random;

/// A software RoCE queue pair that has no peer yet, on a UDP socket of its own.
///
/// The two owners exchange their [`Parameters`] as they see fit, and each then connects.
///
/// ```
/// use flitfs_rdma::{Completion, Config, QueuePair};
///
/// # tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
/// let bind = || QueuePair::bind(([127, 0, 0, 1], 0).into(), &Config::default());
/// let (a, b) = (bind()?, bind()?);
/// let (of_a, of_b) = (a.parameters(), b.parameters());
/// let (mut a, mut b) = (a.connect(of_b, 1024)?, b.connect(of_a, 1024)?);
/// a.send(1, "hello".into(), None);
/// let Completion::Received { data, .. } = b.completion().await? else { unreachable!() };
/// assert_eq!(data, "hello");
/// # Ok::<_, flitfs_rdma::Error>(()) })?;
/// # Ok::<_, flitfs_rdma::Error>(())
/// ```
pub struct QueuePair {
    socket: Socket,
    config: Config,
    qpn: Qpn,
    psn: Psn,
}

/// What a peer must know of a queue pair to connect to it.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Parameters {
    /// Where it receives packets: its GID as an IP address, and its UDP port.
    pub addr: SocketAddr,
    /// Its 24-bit number.
    pub qpn: u32,
    /// The 24-bit PSN of the first packet that it will send.
    pub psn: u32,
    /// How many RDMA Reads and atomics it serves at a time.
    pub responder_resources: u8,
}

impl QueuePair {
    /// Binds the UDP address `addr`. Any peer but flitfs sends only to port 4791.
    pub fn bind(addr: SocketAddr, config: &Config) -> Result<Self, Error> {
        let addr = canonical(addr);
        if addr.ip().is_unspecified() {
            return Err(Error::BadParameter("address, which must not be a wildcard"));
        }
        let mut sockets =
            Socket::bind(Framing::Roce, addr, 1).map_err(|error| match error.kind() {
                io::ErrorKind::AddrInUse => Framing::Roce.port_taken(addr),
                _ => error.into(),
            })?;
        let socket = sockets.remove(0);
        Ok(Self {
            qpn: socket.new_qpn(|_| true),
            psn: Psn::new(random::u32()),
            socket,
            config: config.clone(),
        })
    }

    /// What to tell the peer.
    pub fn parameters(&self) -> Parameters {
        Parameters {
            addr: self.socket.local_addr(),
            qpn: self.qpn.value(),
            psn: self.psn.value(),
            responder_resources: READ_DEPTH,
        }
    }

    /// Connects, with the path MTU that the peer uses too: a power of two from 256 to 4096.
    ///
    /// Nothing is sent, so this does not show that the peer is there, and neither end is told when
    /// the other closes. The current runtime must have I/O and timers enabled, and keep running.
    pub fn connect(self, peer: Parameters, mtu: usize) -> Result<Connection, Error> {
        let params = self.connection_params(peer)?;
        let mtu = Mtu::within(mtu).filter(|within| within.bytes() == mtu);
        let mtu = mtu.ok_or(Error::BadParameter("path MTU"))?;
        let (route, mtu_max) = socket::route(Framing::Roce, peer.addr)?;
        if Some(mtu) > mtu_max {
            return Err(Error::PathMtuTooSmall);
        }
        let source = self.socket.local_addr();
        let path = Path { source, ..route };
        let endpoint = driver::register(self.socket, &runtime::Handle::current())?;
        let link = Framing::Roce.initial_link_address(&self.config);
        endpoint
            .lock()
            .insert_as(self.qpn, path, link, mtu, &self.config)
            .cm
            .establish_out_of_band(self.psn, params, Instant::now());
        tokio::spawn(Driver::single(&endpoint, Spin::ADAPTIVE).run());
        let channel = UdpChannel {
            endpoint,
            qpn: self.qpn,
            peer_addr: path.destination,
        };
        Ok(channel.into_connection())
    }

    fn connection_params(&self, peer: Parameters) -> Result<ConnectionParams, Error> {
        let qpn = Qpn::new(peer.qpn);
        let psn = Psn::new(peer.psn);
        let addr = canonical(peer.addr);
        if addr.is_ipv4() != self.socket.local_addr().is_ipv4()
            || addr.ip().is_unspecified()
            || addr.port() == 0
        {
            return Err(Error::BadParameter("address for its peer"));
        }
        if qpn.value() != peer.qpn || !qpn.is_ordinary() {
            return Err(Error::BadParameter("queue pair number"));
        }
        if psn.value() != peer.psn {
            return Err(Error::BadParameter("PSN"));
        }
        Ok(ConnectionParams {
            // Nothing says that the peer is flitfs.
            guid: Guid(0),
            qpn,
            psn,
            responder_resources: peer.responder_resources,
            initiator_depth: READ_DEPTH,
            rnr_retry: self.config.rnr_retry.min(7),
            private_data: Vec::new(),
        })
    }
}

impl fmt::Debug for QueuePair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QueuePair({})", self.socket.local_addr())
    }
}
