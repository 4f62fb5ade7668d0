//! Asks the kernel about the sockets on one port, as `ss` does (sock_diag(7)).

use std::io::{self, ErrorKind, Read};
use std::net::{IpAddr, SocketAddr};

use bytes::BufMut;
use socket2::{Domain, Type};

use super::{SocketInfo, SocketProtocol};

/// Returns the sockets that could be `peer`, and perhaps others. An error means that the kernel
/// cannot be asked.
pub(super) fn sockets(
    protocol: SocketProtocol,
    local: SocketAddr,
    peer: SocketAddr,
) -> io::Result<Vec<SocketInfo>> {
    let netlink = socket2::Socket::new(
        Domain::from(libc::AF_NETLINK),
        Type::DGRAM,
        Some(libc::NETLINK_SOCK_DIAG.into()),
    )?;
    let mut query = Query {
        protocol,
        family: if peer.is_ipv4() {
            libc::AF_INET
        } else {
            libc::AF_INET6
        },
        bound: peer,
        remote: local,
        is_dump: false,
    };
    match protocol {
        // Try an exact lookup first. It finds nothing if the socket is bound to a device, or if the
        // kernel module is missing, and then a dump follows.
        SocketProtocol::Tcp => match query.ask(&netlink) {
            Ok(found) if found.iter().any(|socket| socket.remote == local) => return Ok(found),
            _ => {}
        },
        SocketProtocol::Udp => query.remote.set_port(0),
    }
    query.is_dump = true;
    let mut found = Vec::new();
    for family in [libc::AF_INET, libc::AF_INET6] {
        found.extend(Query { family, ..query }.ask(&netlink)?);
    }
    Ok(found)
}

#[derive(Clone, Copy)]
struct Query {
    protocol: SocketProtocol,
    family: i32,
    bound: SocketAddr,
    remote: SocketAddr,
    /// Whether to list all sockets that match the non-zero ports. Otherwise one socket is looked up
    /// by both addresses and both ports.
    is_dump: bool,
}

impl Query {
    fn ask(self, mut netlink: &socket2::Socket) -> io::Result<Vec<SocketInfo>> {
        netlink.send(&self.encode())?;
        let mut found = Vec::new();
        let mut buffer = vec![0; DATAGRAM_BYTES_MAX];
        loop {
            let len = netlink.read(&mut buffer)?;
            let mut datagram = &buffer[..len];
            while !datagram.is_empty() {
                let (kind, body) = next_message(&mut datagram).ok_or(ErrorKind::InvalidData)?;
                if kind != SOCK_DIAG_BY_FAMILY {
                    // NLMSG_DONE and NLMSG_ERROR both start with a negated error number.
                    return match field(body, 0).map(i32::from_ne_bytes) {
                        Some(0) => Ok(found),
                        Some(code) => Err(io::Error::from_raw_os_error(-code)),
                        None => Err(ErrorKind::InvalidData.into()),
                    };
                }
                found.push(parse(body).ok_or(ErrorKind::InvalidData)?);
                if !self.is_dump {
                    return Ok(found);
                }
            }
        }
    }

    /// Encodes the query as an `nlmsghdr` and an `inet_diag_req_v2`.
    fn encode(self) -> Vec<u8> {
        let flags = libc::NLM_F_REQUEST | if self.is_dump { libc::NLM_F_DUMP } else { 0 };
        let protocol = match self.protocol {
            SocketProtocol::Tcp => libc::IPPROTO_TCP,
            SocketProtocol::Udp => libc::IPPROTO_UDP,
        };
        let mut request = Vec::with_capacity(REQUEST_BYTES);
        request.put_u32_ne(REQUEST_BYTES as u32);
        request.put_u16_ne(SOCK_DIAG_BY_FAMILY);
        request.put_u16_ne(flags as u16);
        request.put_bytes(0, 8); // The sequence number and the sender.
        request.put_slice(&[self.family as u8, protocol as u8, 0, 0]);
        request.put_u32_ne(STATES);
        request.put_u16(self.bound.port());
        request.put_u16(self.remote.port());
        for addr in [self.bound, self.remote] {
            match addr.ip() {
                IpAddr::V4(ip) => request.put_u128(u128::from(ip.to_bits()) << 96),
                IpAddr::V6(ip) => request.put_u128(ip.to_bits()),
            }
        }
        request.put_u32_ne(0); // No interface.
        request.put_u64_ne(u64::MAX); // INET_DIAG_NOCOOKIE
        request
    }
}

/// Takes the first message off `datagram`, and returns its type and its body.
fn next_message<'a>(datagram: &mut &'a [u8]) -> Option<(u16, &'a [u8])> {
    let len = u32::from_ne_bytes(field(datagram, 0)?) as usize;
    let kind = u16::from_ne_bytes(field(datagram, 4)?);
    let body = datagram.get(HEADER_BYTES..len)?;
    *datagram = datagram.get(len.next_multiple_of(4)..).unwrap_or_default();
    Some((kind, body))
}

/// Reads an `inet_diag_msg`.
fn parse(body: &[u8]) -> Option<SocketInfo> {
    let is_ipv4 = i32::from(*body.first()?) == libc::AF_INET;
    let address = |port_at, ip_at| {
        let ip = if is_ipv4 {
            IpAddr::from(field::<4>(body, ip_at)?)
        } else {
            IpAddr::from(field::<16>(body, ip_at)?)
        };
        let port = u16::from_be_bytes(field(body, port_at)?);
        Some(SocketAddr::new(ip.to_canonical(), port))
    };
    Some(SocketInfo {
        bound: address(4, 8)?,
        remote: address(6, 24)?,
        uid: u32::from_ne_bytes(field(body, 64)?),
        inode: u32::from_ne_bytes(field(body, 68)?).into(),
    })
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

const SOCK_DIAG_BY_FAMILY: u16 = 20;
/// A bit for each state from TCP_ESTABLISHED to TCP_CLOSING. UDP sockets use two of them.
const STATES: u32 = 0xffe;
const HEADER_BYTES: usize = 16;
const REQUEST_BYTES: usize = HEADER_BYTES + 56;
/// The longest datagram that the kernel sends in a dump.
const DATAGRAM_BYTES_MAX: usize = 32 * 1024;
