//! A UDP socket that replies from the address that was called.
//!
//! On a wildcard address the kernel would choose a reply's source by its route. A client that has
//! connected its socket to another of this machine's addresses, as Linux does, would never get it.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;

use flitfs_runtime::{canonical, to_ipv6};
use nix::libc::{in_addr, in_pktinfo, in6_addr, in6_pktinfo};
use nix::sys::socket::{
    self, ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, sockopt,
};
use socket2::{Domain, Type};
use tokio::io::Interest;
use tokio::net::UdpSocket;

pub(in crate::server) struct Socket {
    socket: UdpSocket,
    bound: SocketAddr,
}

/// The two ends of a datagram. An IPv4 address is never in its IPv6-mapped form.
#[derive(Clone, Copy)]
pub(super) struct Endpoints {
    pub(super) local: SocketAddr,
    pub(super) peer: SocketAddr,
}

impl Socket {
    /// Binds a socket on the current runtime.
    pub(in crate::server) fn bind(addr: SocketAddr) -> io::Result<Self> {
        let socket =
            socket2::Socket::new(Domain::for_address(addr), Type::DGRAM.nonblocking(), None)?;
        if addr.is_ipv6() {
            socket.set_only_v6(false)?;
            socket::setsockopt(&socket, sockopt::Ipv6RecvPacketInfo, &true)?;
        } else {
            socket::setsockopt(&socket, sockopt::Ipv4PacketInfo, &true)?;
        }
        socket.bind(&addr.into())?;
        let socket = UdpSocket::from_std(socket.into())?;
        let bound = socket.local_addr()?;
        Ok(Self { socket, bound })
    }

    pub(in crate::server) fn local_addr(&self) -> SocketAddr {
        self.bound
    }

    /// Receives a datagram, or as much of it as fits, and returns that length.
    pub(super) async fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, Endpoints)> {
        let receive = || {
            let mut parts = [IoSliceMut::new(buffer)];
            let mut control = nix::cmsg_space!(in6_pktinfo);
            let fd = self.socket.as_raw_fd();
            let message = socket::recvmsg(fd, &mut parts, Some(&mut control), MsgFlags::empty())?;
            let called = message.cmsgs()?.find_map(called_address);
            let peer = message.address.and_then(socket_addr);
            let (called, peer) = called.zip(peer).ok_or(io::ErrorKind::InvalidData)?;
            let endpoints = Endpoints {
                local: canonical(SocketAddr::new(called, self.bound.port())),
                peer: canonical(peer),
            };
            Ok((message.bytes, endpoints))
        };
        self.socket.async_io(Interest::READABLE, receive).await
    }

    pub(super) async fn send(&self, datagram: &[u8], endpoints: Endpoints) -> io::Result<()> {
        let Endpoints { local, mut peer } = endpoints;
        let source = match local.ip() {
            IpAddr::V4(ip) if self.bound.is_ipv4() => ControlMessage::Ipv4PacketInfo(&in_pktinfo {
                ipi_ifindex: 0,
                ipi_spec_dst: in_addr {
                    s_addr: ip.to_bits().to_be(),
                },
                ipi_addr: in_addr { s_addr: 0 },
            }),
            ip => {
                peer.set_ip(to_ipv6(peer.ip()).into());
                ControlMessage::Ipv6PacketInfo(&in6_pktinfo {
                    ipi6_ifindex: 0,
                    ipi6_addr: in6_addr {
                        s6_addr: to_ipv6(ip).octets(),
                    },
                })
            }
        };
        let peer = SockaddrStorage::from(peer);
        let send = || {
            let parts = [IoSlice::new(datagram)];
            let fd = self.socket.as_raw_fd();
            socket::sendmsg(fd, &parts, &[source], MsgFlags::empty(), Some(&peer))?;
            Ok(())
        };
        self.socket.async_io(Interest::WRITABLE, send).await
    }
}

fn called_address(control: ControlMessageOwned) -> Option<IpAddr> {
    match control {
        ControlMessageOwned::Ipv4PacketInfo(info) => {
            Some(info.ipi_spec_dst.s_addr.to_ne_bytes().into())
        }
        ControlMessageOwned::Ipv6PacketInfo(info) => {
            Some(Ipv6Addr::from(info.ipi6_addr.s6_addr).into())
        }
        _ => None,
    }
}

fn socket_addr(storage: SockaddrStorage) -> Option<SocketAddr> {
    let v4 = storage.as_sockaddr_in().map(|&addr| addr.into());
    v4.or_else(|| storage.as_sockaddr_in6().map(|&addr| addr.into()))
}
