//! IPv4 addresses in and out of their IPv6-mapped form.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

/// `addr` as a [`Request`](crate::Request) gives it: IPv4 is never in its IPv6-mapped form.
pub fn canonical(addr: SocketAddr) -> SocketAddr {
    match addr.ip().to_canonical() {
        ip @ IpAddr::V4(_) => SocketAddr::new(ip, addr.port()),
        IpAddr::V6(_) => addr,
    }
}

pub(crate) fn to_ipv6(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

/// The two UDP addresses of a packet. IPv4 addresses are never in their IPv6-mapped form.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Path {
    pub(crate) source: SocketAddr,
    pub(crate) destination: SocketAddr,
}

impl Path {
    pub(crate) fn reversed(self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
        }
    }

    /// The way back to the sender. Only flitfs listens where it sends from: any other RoCE end
    /// picks a source port at will, and listens on the port that it sends to.
    pub(crate) fn back(self, is_flitfs: bool) -> Self {
        let mut back = self.reversed();
        if !is_flitfs {
            back.destination.set_port(back.source.port());
        }
        back
    }
}
