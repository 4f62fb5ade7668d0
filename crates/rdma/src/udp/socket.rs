//! UDP sockets set up for batches of datagrams (GSO and GRO).

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use flitfs_runtime::{Buffer, Pool, canonical};
use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_UDP};
use socket2::{Domain, Type};

use super::Framing;
use super::steering::{self, Addressee};
use super::sys::{self, RecvMeta, Transmit};
use crate::addr::Path;
use crate::ib::{Mtu, Qpn};
use crate::random;

/// One socket of a group that shares a port. The group closes as a whole, because the kernel
/// renumbers its sockets when one leaves.
#[derive(Clone)]
pub(super) struct Socket {
    group: Arc<[Arc<socket2::Socket>]>,
    index: usize,
    local: SocketAddr,
    framing: Framing,
}

/// Room for one batch of received datagrams. Pages that no packet has reached cost nothing.
pub(super) struct ReceiveBuffer {
    /// Page-aligned, which on some processors doubles the speed of the kernel's copy.
    bytes: Buffer,
    metas: [Option<RecvMeta>; GRO_BATCHES_MAX],
}

/// An ICMP error about one of our packets, or the same news from our own kernel when it refuses to
/// send. `addressee` is known if enough of the packet is quoted.
#[derive(Clone, Copy, Debug)]
pub(super) struct IcmpError {
    pub(super) destination: SocketAddr,
    pub(super) errno: i32,
    pub(super) addressee: Option<Addressee>,
}

impl Socket {
    /// Binds `count` sockets to one address, which no other socket may have.
    pub(super) fn bind(
        framing: Framing,
        mut addr: SocketAddr,
        count: usize,
    ) -> io::Result<Vec<Self>> {
        // The first socket binds without SO_REUSEPORT, or it would join the group of any other
        // server that the same user runs.
        let mut group = vec![open(addr)?];
        group[0].bind(&addr.into())?;
        addr = group[0].local_addr()?.as_socket().unwrap_or(addr);
        if count > 1 {
            group[0].set_reuse_port(true)?;
            for _ in 1..count {
                let socket = open(addr)?;
                socket.set_reuse_port(true)?;
                socket.bind(&addr.into())?;
                group.push(socket);
            }
            sys::steer(
                group[0].as_fd(),
                &mut steering::program(framing, count as u32),
            )?;
        }
        let group: Arc<[_]> = group.into_iter().map(Arc::new).collect();
        Ok((0..count)
            .map(|index| Self {
                group: group.clone(),
                index,
                local: addr,
                framing,
            })
            .collect())
    }

    pub(super) fn descriptor(&self) -> &Arc<socket2::Socket> {
        &self.group[self.index]
    }

    pub(super) fn framing(&self) -> Framing {
        self.framing
    }

    pub(super) fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// An unpredictable queue pair number whose packets the kernel hands to this socket.
    pub(super) fn new_qpn(&self, is_free: impl Fn(Qpn) -> bool) -> Qpn {
        loop {
            let qpn = Qpn::new(random::u32());
            let is_ours = qpn.value() as usize % self.group.len() == self.index;
            if qpn.is_ordinary() && is_ours && is_free(qpn) {
                return qpn;
            }
        }
    }

    /// The size of the receive buffer. The kernel counts each packet's overhead against it too.
    pub(super) fn receive_buffer_bytes(&self) -> io::Result<usize> {
        self.descriptor().recv_buffer_size()
    }

    pub(super) fn send<'a>(
        &self,
        batches: impl Iterator<Item = Transmit<'a>>,
    ) -> io::Result<usize> {
        sys::send(self.as_fd(), self.local.is_ipv6(), batches)
    }

    pub(super) fn receive(&self, receive_buffer: &mut ReceiveBuffer) -> io::Result<()> {
        receive_buffer.metas = sys::receive(self.as_fd(), &mut receive_buffer.bytes, 0)?;
        Ok(())
    }

    /// The next ICMP error.
    pub(super) fn next_icmp_error(&self) -> Option<IcmpError> {
        let mut quoted = [0; sys::QUOTED_BYTES];
        let [meta] = sys::receive(self.as_fd(), &mut quoted, libc::MSG_ERRQUEUE).ok()?;
        let RecvMeta {
            peer, len, errno, ..
        } = meta?;
        Some(IcmpError {
            destination: peer,
            errno: errno?,
            addressee: Addressee::of(self.framing, quoted.get(..len)?),
        })
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor().as_fd()
    }
}

impl ReceiveBuffer {
    pub(super) fn new() -> Self {
        Self {
            bytes: Pool::default().take(GRO_BATCHES_MAX * GRO_BATCH_BYTES),
            metas: [None; _],
        }
    }

    /// Whether more may be waiting.
    pub(super) fn is_full(&self) -> bool {
        self.metas[GRO_BATCHES_MAX - 1].is_some()
    }

    /// The path and the datagrams of each GRO batch. `port` is the local port.
    pub(super) fn batches(
        &self,
        port: u16,
    ) -> impl Iterator<Item = (Path, impl Iterator<Item = &[u8]>)> {
        let metas = self
            .metas
            .iter()
            .flatten()
            .zip(self.bytes.chunks(GRO_BATCH_BYTES));
        metas.filter_map(move |(meta, bytes)| {
            let path = Path {
                source: meta.peer,
                destination: (meta.local_ip?, port).into(),
            };
            Some((path, bytes[..meta.len].chunks(meta.segment_bytes.max(1))))
        })
    }
}

/// What the routing table says of `peer`: the path to it, with source port 0, and its MTU.
pub(super) fn route(framing: Framing, peer: SocketAddr) -> io::Result<(Path, Option<Mtu>)> {
    let peer = canonical(peer);
    let probe = UdpSocket::from(socket2::Socket::new(
        Domain::for_address(peer),
        Type::DGRAM,
        None,
    )?);
    probe.connect(peer)?;
    let link_mtu = if peer.is_ipv4() {
        sys::get_option(probe.as_fd(), SOL_IP, libc::IP_MTU)
    } else {
        sys::get_option(probe.as_fd(), SOL_IPV6, libc::IPV6_MTU)
    }?;
    let mut path = Path {
        source: probe.local_addr()?,
        destination: canonical(probe.peer_addr()?),
    };
    path.source.set_port(0);
    Ok((path, framing.mtu_within(link_mtu as usize)))
}

fn open(addr: SocketAddr) -> io::Result<socket2::Socket> {
    let socket = socket2::Socket::new(Domain::for_address(addr), Type::DGRAM.nonblocking(), None)?;
    let set_option = |level, name, value| sys::set_option(socket.as_fd(), level, name, value);
    // An IPv6 socket needs the IPv4 options too, for mapped addresses.
    set_option(SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)?;
    set_option(SOL_IP, libc::IP_RECVERR, 1)?;
    set_option(SOL_UDP, libc::UDP_GRO, 1)?;
    if addr.is_ipv4() {
        set_option(SOL_IP, libc::IP_PKTINFO, 1)?;
    } else {
        socket.set_only_v6(false)?;
        set_option(SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO)?;
        set_option(SOL_IPV6, libc::IPV6_RECVERR, 1)?;
        set_option(SOL_IPV6, libc::IPV6_RECVPKTINFO, 1)?;
        // Standard peers leave the UDP checksum out.
        set_option(SOL_UDP, libc::UDP_NO_CHECK6_RX, 1)?;
    }
    let bytes = BUFFER_BYTES;
    #[cfg(test)]
    let bytes = bytes.min(BUFFER_BYTES_WANTED.get());
    // Root may exceed the system's limits; anyone else gets as much as they allow.
    for (forced, plain) in [
        (libc::SO_RCVBUFFORCE, libc::SO_RCVBUF),
        (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF),
    ] {
        set_option(SOL_SOCKET, forced, bytes).or_else(|_| set_option(SOL_SOCKET, plain, bytes))?;
    }
    Ok(socket)
}

const BUFFER_BYTES: i32 = 4 << 20;
const GRO_BATCHES_MAX: usize = 8;
const GRO_BATCH_BYTES: usize = 1 << 16;

#[cfg(test)]
thread_local! {
    /// Lets a test stand in for a system with lower limits.
    pub(super) static BUFFER_BYTES_WANTED: std::cell::Cell<i32> = const { std::cell::Cell::new(BUFFER_BYTES) };
}
