//! Asks the kernel which local user is at the other end of a connection.
//!
//! The tables in `/proc/net` list every socket of this network namespace. Unlike `sock_diag` they
//! need no kernel module. Each doubt about what they show counts against the peer:
//!
//! - A socket that was closed lingers with user 0 and inode 0, and proves nothing.
//! - A UDP socket need be neither connected nor bound to one address, and several can share a port,
//!   so the answer is everyone who could have sent the datagram.
//! - A sender can give any local address as its own, and close before it is looked for. Only the
//!   socket that gets the answers is sure to be the peer's, so that one is judged too.
//! - An IPv6 wildcard socket may or may not carry IPv4. It is a suspect, but no proof.
//! - In a user namespace, everyone from outside it appears as the overflow user.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use flitfs_rpc::server::Origin;

/// Whether `peer` is on this machine: the route to it then starts at its own address.
pub(super) fn is_local(mut peer: SocketAddr) -> bool {
    let wildcard: IpAddr = match peer {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    peer.set_port(DISCARD_PORT);
    // Connecting a UDP socket sends nothing.
    let source = || {
        let socket = UdpSocket::bind((wildcard, 0))?;
        socket.connect(peer)?;
        socket.local_addr()
    };
    peer.ip().is_loopback() || source().is_ok_and(|source| source.ip() == peer.ip())
}

/// The users who could be the local peer of `origin`, or `None` if that cannot be known.
pub(super) fn find(origin: Origin) -> Option<Vec<u32>> {
    match origin {
        Origin::Tcp { local, peer } => find_one(Protocol::Tcp, local, peer),
        Origin::Udp {
            local,
            peer,
            answered,
        } => {
            let mut owners = find_one(Protocol::Udp, local, peer)?;
            if answered != peer {
                owners.extend(find_one(Protocol::Udp, local, answered)?);
            }
            Some(owners)
        }
        _ => None,
    }
}

fn find_one(protocol: Protocol, local: SocketAddr, peer: SocketAddr) -> Option<Vec<u32>> {
    let read = || {
        let tables = protocol
            .tables()
            .map(|path| fs::read_to_string(path).unwrap_or_default());
        owners(
            &tables.concat(),
            protocol,
            canonical(local),
            canonical(peer),
        )
    };
    // A table is not read in one step, and can skip a row while other sockets come and go.
    let owners = (0..READS_MAX).find_map(|_| read())?;
    let stranger = overflow_uid();
    owners
        .iter()
        .all(|&uid| Some(uid) != stranger)
        .then_some(owners)
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    fn tables(self) -> [&'static str; 2] {
        match self {
            Self::Tcp => ["/proc/net/tcp", "/proc/net/tcp6"],
            Self::Udp => ["/proc/net/udp", "/proc/net/udp6"],
        }
    }
}

fn owners(
    table: &str,
    protocol: Protocol,
    local: SocketAddr,
    peer: SocketAddr,
) -> Option<Vec<u32>> {
    let suspects: Vec<_> = table
        .lines()
        .filter_map(Socket::parse)
        .filter(|socket| socket.inode != 0)
        .filter(|socket| match protocol {
            Protocol::Tcp => (socket.bound, socket.remote) == (peer, local),
            // Even a connected socket can send anywhere, so its remote address says nothing.
            Protocol::Udp => socket.may_send_from(peer),
        })
        .collect();
    let proven = suspects
        .iter()
        .any(|socket| socket.bound.is_ipv4() == peer.is_ipv4());
    proven.then(|| suspects.iter().map(|socket| socket.uid).collect())
}

/// One row of a table.
struct Socket {
    bound: SocketAddr,
    remote: SocketAddr,
    uid: u32,
    inode: u64,
}

impl Socket {
    fn parse(row: &str) -> Option<Self> {
        let mut columns = row.split_ascii_whitespace();
        Some(Self {
            bound: parse_address(columns.nth(1)?)?,
            remote: parse_address(columns.next()?)?,
            uid: columns.nth(4)?.parse().ok()?,
            inode: columns.nth(1)?.parse().ok()?,
        })
    }

    fn may_send_from(&self, source: SocketAddr) -> bool {
        let ip = self.bound.ip();
        let wildcard = ip.is_unspecified() && (ip.is_ipv6() || source.is_ipv4());
        self.bound.port() == source.port() && (wildcard || ip == source.ip())
    }
}

/// Reads `ADDRESS:PORT` in hexadecimal, where the address is printed as words of this machine.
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

/// Drops what the tables do not show: IPv4 mapping, scope and flow label.
fn canonical(addr: SocketAddr) -> SocketAddr {
    SocketAddr::new(addr.ip().to_canonical(), addr.port())
}

/// The ID that stands for the users whom this user namespace cannot name, if there are any.
fn overflow_uid() -> Option<u32> {
    // Only a kernel without user namespaces has no map.
    let map = fs::read_to_string("/proc/self/uid_map").ok()?;
    let configured = fs::read_to_string("/proc/sys/kernel/overflowuid").unwrap_or_default();
    (!maps_every_user(&map)).then(|| configured.trim().parse().unwrap_or(OVERFLOW_UID_DEFAULT))
}

fn maps_every_user(map: &str) -> bool {
    let counts = map
        .lines()
        .filter_map(|range| range.split_ascii_whitespace().nth(2));
    counts
        .filter_map(|count| count.parse::<u64>().ok())
        .sum::<u64>()
        == u64::from(u32::MAX)
}

const READS_MAX: usize = 3;
const DISCARD_PORT: u16 = 9;
const OVERFLOW_UID_DEFAULT: u32 = 65534;

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use super::*;

    const LOOPBACK: &str = "0100007F";
    const ANY: &str = "00000000";
    const ANY6: &str = "00000000000000000000000000000000";
    const MAPPED: &str = "0000000000000000FFFF00000100007F";

    /// A socket on port 4096 that is connected to 127.0.0.1:2049.
    fn row(bound: &str, uid: u32, inode: u64) -> String {
        format!("7: {bound}:1000 {LOOPBACK}:0801 01 0:0 00:0 00000000 {uid} 0 {inode} 1 0\n")
    }

    fn owners_of(protocol: Protocol, peer: &str, rows: &[String]) -> Option<Vec<u32>> {
        let local = "127.0.0.1:2049".parse().unwrap();
        owners(&rows.concat(), protocol, local, peer.parse().unwrap())
    }

    #[test]
    fn tcp_needs_an_exact_and_live_match() {
        let tcp = |peer, row| owners_of(Protocol::Tcp, peer, &[row]);
        assert_eq!(tcp("127.0.0.1:4096", row(LOOPBACK, 7, 1)), Some(vec![7]));
        assert_eq!(tcp("127.0.0.1:4096", row(MAPPED, 7, 1)), Some(vec![7]));
        assert_eq!(tcp("127.0.0.1:4096", row(LOOPBACK, 0, 0)), None);
        assert_eq!(tcp("127.0.0.1:4096", row(ANY, 0, 1)), None);
        assert_eq!(tcp("127.0.0.1:4097", row(LOOPBACK, 0, 1)), None);
        assert_eq!(tcp("127.0.0.2:4096", row(LOOPBACK, 0, 1)), None);
    }

    #[test]
    fn udp_names_everyone_who_could_have_sent() {
        let rows = [row(ANY, 0, 1), row(LOOPBACK, 7, 2), row(ANY6, 8, 3)];
        let udp = |peer| owners_of(Protocol::Udp, peer, &rows);
        assert_eq!(udp("127.0.0.1:4096"), Some(vec![0, 7, 8]));
        assert_eq!(udp("127.0.0.2:4096"), Some(vec![0, 8]));
        assert_eq!(udp("[::1]:4096"), Some(vec![8]));
        assert_eq!(udp("127.0.0.1:4097"), None);
    }

    #[test]
    fn an_ipv6_wildcard_does_not_vouch_for_an_ipv4_sender() {
        let udp = |row| owners_of(Protocol::Udp, "127.0.0.1:4096", &[row]);
        assert_eq!(udp(row(ANY6, 0, 1)), None);
        assert_eq!(udp(row(MAPPED, 0, 1)), Some(vec![0]));
    }

    #[test]
    fn only_a_whole_map_names_every_user() {
        assert!(maps_every_user("         0          0 4294967295\n"));
        assert!(!maps_every_user("0 1000 1\n1 100000 65536\n"));
        assert!(!maps_every_user(""));
    }
}
