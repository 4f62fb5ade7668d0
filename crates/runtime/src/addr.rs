//! IPv4 addresses in and out of their IPv6-mapped form.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

/// Turns an IPv4-mapped address into plain IPv4. Any other keeps its scope and flow label.
pub fn canonical(addr: SocketAddr) -> SocketAddr {
    match addr.ip().to_canonical() {
        ip @ IpAddr::V4(_) => SocketAddr::new(ip, addr.port()),
        IpAddr::V6(_) => addr,
    }
}

/// Turns an IPv4 address into its IPv6-mapped form.
pub fn to_ipv6(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}
