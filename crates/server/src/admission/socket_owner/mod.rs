//! Asks the kernel which local user is at the other end of a connection.
//!
//! Only the sockets of this network namespace are visible. Every doubt counts against the peer:
//!
//! - A closed socket lingers with user 0 and inode 0, so it is ignored.
//! - A UDP socket need not be connected or bound to one address, and several can share a port. So
//!   the answer lists every user who could have sent the datagram.
//! - A sender can use any local address as its source, and close its socket before we look. Only
//!   the socket that receives our answers is sure to be the peer's, so its owner is checked too.
//! - An IPv6 wildcard socket may or may not carry IPv4. Its owner counts as a possible sender of an
//!   IPv4 datagram, but an IPv4 socket must be found as well.
//! - Inside a user namespace, all users from outside it appear as the overflow user, so that ID
//!   identifies nobody.

mod proc_net;
mod sock_diag;

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use flitfs_rpc::server::Origin;

/// Whether `peer` is on this machine. If so, the route to it has the peer's own address as its
/// source.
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
        Origin::Tcp { local, peer } => find_one(SocketProtocol::Tcp, local, peer),
        Origin::Udp {
            local,
            peer,
            answered,
        } => {
            let mut owners = find_one(SocketProtocol::Udp, local, peer)?;
            if answered != peer {
                owners.extend(find_one(SocketProtocol::Udp, local, answered)?);
            }
            Some(owners)
        }
        _ => None,
    }
}

fn find_one(protocol: SocketProtocol, local: SocketAddr, peer: SocketAddr) -> Option<Vec<u32>> {
    let local = canonical(local);
    let peer = canonical(peer);
    let owners_among = |sockets: Vec<SocketInfo>| owners(&sockets, protocol, local, peer);
    let owners = match sock_diag::sockets(protocol, local, peer) {
        Ok(sockets) => owners_among(sockets),
        Err(_) => (0..proc_net::READS_MAX).find_map(|_| owners_among(proc_net::sockets(protocol))),
    }?;
    let overflow = overflow_uid();
    owners
        .iter()
        .all(|&uid| Some(uid) != overflow)
        .then_some(owners)
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum SocketProtocol {
    Tcp,
    Udp,
}

/// The owners of those `sockets` that could be `peer`. `None` unless one of them has the peer's
/// address family.
fn owners(
    sockets: &[SocketInfo],
    protocol: SocketProtocol,
    local: SocketAddr,
    peer: SocketAddr,
) -> Option<Vec<u32>> {
    let candidates: Vec<_> = sockets
        .iter()
        .filter(|socket| socket.inode != 0)
        .filter(|socket| match protocol {
            SocketProtocol::Tcp => (socket.bound, socket.remote) == (peer, local),
            // Even a connected socket can send anywhere, so its remote address says nothing.
            SocketProtocol::Udp => socket.may_send_from(peer),
        })
        .collect();
    let proven = candidates
        .iter()
        .any(|socket| socket.bound.is_ipv4() == peer.is_ipv4());
    proven.then(|| candidates.iter().map(|socket| socket.uid).collect())
}

/// What the kernel shows of a socket.
#[derive(Debug, Eq, PartialEq)]
struct SocketInfo {
    bound: SocketAddr,
    remote: SocketAddr,
    uid: u32,
    inode: u64,
}

impl SocketInfo {
    fn may_send_from(&self, source: SocketAddr) -> bool {
        let ip = self.bound.ip();
        let wildcard = ip.is_unspecified() && (ip.is_ipv6() || source.is_ipv4());
        self.bound.port() == source.port() && (wildcard || ip == source.ip())
    }
}

/// Removes what a [`SocketInfo`] does not have: the IPv4 mapping, the scope and the flow label.
fn canonical(addr: SocketAddr) -> SocketAddr {
    SocketAddr::new(addr.ip().to_canonical(), addr.port())
}

/// The ID that the kernel shows for users whom this user namespace does not map. `None` if it maps
/// every user.
pub(super) fn overflow_uid() -> Option<u32> {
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

const DISCARD_PORT: u16 = 9;
const OVERFLOW_UID_DEFAULT: u32 = 65534;

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    const LOOPBACK: &str = "127.0.0.1";
    const ANY: &str = "0.0.0.0";
    const ANY6: &str = "::";

    /// A socket on port 4096 that is connected to 127.0.0.1:2049.
    fn row(bound: &str, uid: u32, inode: u64) -> SocketInfo {
        SocketInfo {
            bound: SocketAddr::new(bound.parse().unwrap(), 4096),
            remote: (Ipv4Addr::LOCALHOST, 2049).into(),
            uid,
            inode,
        }
    }

    fn owners_of(protocol: SocketProtocol, peer: &str, rows: &[SocketInfo]) -> Option<Vec<u32>> {
        let local = "127.0.0.1:2049".parse().unwrap();
        owners(rows, protocol, local, peer.parse().unwrap())
    }

    /// Checks that both ways to ask the kernel name this user, and find the same socket.
    fn assert_is_ours(protocol: SocketProtocol, local: SocketAddr, peer: SocketAddr) {
        let local = canonical(local);
        let peer = canonical(peer);
        let asked = sock_diag::sockets(protocol, local, peer).unwrap();
        assert!(
            asked
                .iter()
                .all(|socket| socket.bound.port() == peer.port())
        );
        let uid = rustix::process::geteuid().as_raw();
        assert!(
            owners(&asked, protocol, local, peer)
                .unwrap()
                .contains(&uid)
        );
        let is_listed = |_| {
            proc_net::sockets(protocol)
                .iter()
                .any(|socket| asked.contains(socket))
        };
        assert!((0..100).any(is_listed));
    }

    #[test]
    fn the_kernel_names_the_owner_of_a_socket_of_any_family_until_it_is_closed() {
        for (ours, theirs) in [
            (LOOPBACK, LOOPBACK),
            (LOOPBACK, "::ffff:127.0.0.1"),
            ("::1", "::1"),
        ] {
            let listener = TcpListener::bind((ours, 0)).unwrap();
            let local = listener.local_addr().unwrap();
            let stream = TcpStream::connect((theirs, local.port())).unwrap();
            let (_accepted, peer) = listener.accept().unwrap();
            assert_is_ours(SocketProtocol::Tcp, local, peer);
            drop(stream);
            assert_eq!(find(Origin::Tcp { local, peer }), None);

            let socket = UdpSocket::bind((theirs, 0)).unwrap();
            assert_is_ours(SocketProtocol::Udp, local, socket.local_addr().unwrap());
        }
    }

    #[test]
    fn a_tcp_owner_needs_an_open_socket_with_the_exact_addresses() {
        let tcp = |peer, row| owners_of(SocketProtocol::Tcp, peer, &[row]);
        assert_eq!(tcp("127.0.0.1:4096", row(LOOPBACK, 7, 1)), Some(vec![7]));
        assert_eq!(tcp("127.0.0.1:4096", row(LOOPBACK, 0, 0)), None);
        assert_eq!(tcp("127.0.0.1:4096", row(ANY, 0, 1)), None);
        assert_eq!(tcp("127.0.0.1:4097", row(LOOPBACK, 0, 1)), None);
        assert_eq!(tcp("127.0.0.2:4096", row(LOOPBACK, 0, 1)), None);
    }

    #[test]
    fn udp_owners_are_all_users_who_could_have_sent() {
        let rows = [row(ANY, 0, 1), row(LOOPBACK, 7, 2), row(ANY6, 8, 3)];
        let udp = |peer| owners_of(SocketProtocol::Udp, peer, &rows);
        assert_eq!(udp("127.0.0.1:4096"), Some(vec![0, 7, 8]));
        assert_eq!(udp("127.0.0.2:4096"), Some(vec![0, 8]));
        assert_eq!(udp("[::1]:4096"), Some(vec![8]));
        assert_eq!(udp("127.0.0.1:4097"), None);
    }

    #[test]
    fn an_ipv6_wildcard_does_not_vouch_for_an_ipv4_sender() {
        let udp = |row| owners_of(SocketProtocol::Udp, "127.0.0.1:4096", &[row]);
        assert_eq!(udp(row(ANY6, 0, 1)), None);
        assert_eq!(udp(row(LOOPBACK, 0, 1)), Some(vec![0]));
    }

    #[test]
    fn only_a_complete_uid_map_maps_every_user() {
        assert!(maps_every_user("         0          0 4294967295\n"));
        assert!(!maps_every_user("0 1000 1\n1 100000 65536\n"));
        assert!(!maps_every_user(""));
    }
}
