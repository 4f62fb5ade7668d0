//! Reads the tables in `/proc/net`, which list every socket of this network namespace.
//!
//! This takes time in proportion to the number of sockets. It is the fallback for a kernel that
//! cannot load its `sock_diag` modules, and for a sandbox that forbids netlink.

use std::fs;
use std::net::{IpAddr, SocketAddr};

use super::{SocketInfo, SocketProtocol};

/// How often to read the tables before giving up. A read is not atomic, and can skip a row while
/// other sockets come and go.
pub(super) const READS_MAX: usize = 3;

pub(super) fn sockets(protocol: SocketProtocol) -> Vec<SocketInfo> {
    let paths = match protocol {
        SocketProtocol::Tcp => ["/proc/net/tcp", "/proc/net/tcp6"],
        SocketProtocol::Udp => ["/proc/net/udp", "/proc/net/udp6"],
    };
    let tables = paths.map(|path| fs::read_to_string(path).unwrap_or_default());
    tables.concat().lines().filter_map(parse).collect()
}

fn parse(row: &str) -> Option<SocketInfo> {
    let mut columns = row.split_ascii_whitespace();
    Some(SocketInfo {
        bound: parse_address(columns.nth(1)?)?,
        remote: parse_address(columns.next()?)?,
        uid: columns.nth(4)?.parse().ok()?,
        inode: columns.nth(1)?.parse().ok()?,
    })
}

/// Parses `ADDRESS:PORT` in hexadecimal. The kernel prints the address as 32-bit words in native
/// byte order.
fn parse_address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let word = |index: usize| {
        let digits = words.get(index * 8..)?.get(..8)?;
        u32::from_str_radix(digits, 16).ok().map(u32::to_ne_bytes)
    };
    let ip = match words.len() {
        8 => IpAddr::from(word(0)?),
        _ => {
            let words = [word(0)?, word(1)?, word(2)?, word(3)?];
            IpAddr::from(<[u8; 16]>::try_from(words.as_flattened()).ok()?)
        }
    };
    Some(SocketAddr::new(
        ip.to_canonical(),
        u16::from_str_radix(port, 16).ok()?,
    ))
}
