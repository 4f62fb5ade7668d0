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
