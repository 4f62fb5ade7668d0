//! The UDP system calls that no safe crate offers: batches, with control messages.

#![allow(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::{array, mem, ptr};

use flitfs_runtime::{canonical, to_ipv6};
use libc::{c_int, cmsghdr, iovec, mmsghdr, msghdr, sockaddr_in, sockaddr_in6};
use socket2::Socket;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::addr::Path;

/// A GSO batch: datagrams of one length, except for the last, that the kernel takes as one.
pub(super) struct Transmit<'a> {
    pub(super) path: &'a Path,
    pub(super) parts: &'a [IoSlice<'a>],
    /// None for a single datagram.
    pub(super) segment_bytes: Option<u16>,
}

/// Describes a received GRO batch (datagrams of one length, except for the last), or an entry of
/// the error queue.
#[derive(Clone, Copy)]
pub(super) struct RecvMeta {
    pub(super) peer: SocketAddr,
    pub(super) local_ip: Option<IpAddr>,
    pub(super) len: usize,
    pub(super) segment_bytes: usize,
    pub(super) errno: Option<i32>,
}

pub(super) fn set_option(
    fd: BorrowedFd<'_>,
    level: c_int,
    name: c_int,
    value: c_int,
) -> io::Result<()> {
    let fd = fd.as_raw_fd();
    let len = size_of::<c_int>() as libc::socklen_t;
    // SAFETY: the kernel reads `len` bytes of `value`, and the callers' options are plain integers.
    check(unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), len) }).map(drop)
}

pub(super) fn get_option(fd: BorrowedFd<'_>, level: c_int, name: c_int) -> io::Result<c_int> {
    let (mut value, mut len): (c_int, _) = (0, size_of::<c_int>() as libc::socklen_t);
    let fd = fd.as_raw_fd();
    let pointer = (&raw mut value).cast();
    // SAFETY: the kernel writes at most `len` bytes to `value`.
    check(unsafe { libc::getsockopt(fd, level, name, pointer, &raw mut len) })?;
    Ok(value)
}

/// Registers `socket` with the current runtime. Tokio's own UDP socket would also watch for
/// writability.
pub(super) fn watch(socket: Arc<Socket>, interest: Interest) -> io::Result<AsyncFd<Arc<Socket>>> {
    // SAFETY: a `Socket` names one descriptor all its life, and keeps it open.
    Ok(unsafe { AsyncFd::register_with_interest(socket, interest) }?)
}

/// Sets the program whose result is the index, in a `SO_REUSEPORT` group, of a packet's socket.
pub(super) fn steer(fd: BorrowedFd<'_>, program: &mut [libc::sock_filter]) -> io::Result<()> {
    let program = libc::sock_fprog {
        len: program.len() as u16,
        filter: program.as_mut_ptr(),
    };
    let name = libc::SO_ATTACH_REUSEPORT_CBPF;
    let len = size_of_val(&program) as libc::socklen_t;
    // SAFETY: the kernel copies the descriptor and the instructions, which outlive the call.
    let result = unsafe {
        libc::setsockopt(
            fd.as_raw_fd(),
            libc::SOL_SOCKET,
            name,
            (&raw const program).cast(),
            len,
        )
    };
    check(result).map(drop)
}

/// Sends some of the first `batches`, and returns how many.
pub(super) fn send<'a>(
    fd: BorrowedFd<'_>,
    is_ipv6: bool,
    batches: impl Iterator<Item = Transmit<'a>>,
) -> io::Result<usize> {
    let mut slots = [const { MessageStorage::EMPTY }; GSO_BATCHES_MAX];
    let mut headers = [EMPTY_HEADER; GSO_BATCHES_MAX];
    let mut count = 0;
    for ((batch, slot), header) in batches.zip(&mut slots).zip(&mut headers) {
        let name_len = slot.set_name(batch.path.destination, is_ipv6);
        // The ICRC covers the source address, so it is not left to the routing table.
        let mut control_len = slot.put_source(batch.path.source.ip(), is_ipv6);
        if let Some(size) = batch.segment_bytes {
            control_len = slot.put_control(control_len, libc::SOL_UDP, libc::UDP_SEGMENT, size);
        }
        let parts = batch.parts.as_ptr().cast_mut().cast();
        header.msg_hdr = slot.header(parts, batch.parts.len(), name_len, control_len);
        count += 1;
    }
    // SAFETY: the first `count` headers point into `slots` and at the batches' parts, which the
    // kernel only reads. An `IoSlice` is laid out as an `iovec`.
    check(unsafe { libc::sendmmsg(fd.as_raw_fd(), headers.as_mut_ptr(), count, 0) })
}

/// Fills `buffer`, in `N` equal parts, with what has arrived. `flags` may ask for the error queue.
pub(super) fn receive<const N: usize>(
    fd: BorrowedFd<'_>,
    buffer: &mut [u8],
    flags: c_int,
) -> io::Result<[Option<RecvMeta>; N]> {
    let mut slots = [const { MessageStorage::EMPTY }; N];
    let mut headers = [EMPTY_HEADER; N];
    let part_len = buffer.len() / N;
    let mut rest = buffer.chunks_exact_mut(part_len);
    let mut parts: [_; N] = array::from_fn(|_| IoSliceMut::new(rest.next().unwrap_or_default()));
    for ((part, slot), header) in parts.iter_mut().zip(&mut slots).zip(&mut headers) {
        header.msg_hdr = slot.header(
            ptr::from_mut(part).cast(),
            1,
            size_of::<sockaddr_in6>(),
            CONTROL_BYTES,
        );
    }
    let fd = fd.as_raw_fd();
    let pointer = headers.as_mut_ptr();
    // SAFETY: each header points at its own slot and its own part of `buffer`, with their lengths.
    // An `IoSliceMut` is laid out as an `iovec`.
    let count =
        check(unsafe { libc::recvmmsg(fd, pointer, N as u32, flags as _, ptr::null_mut()) })?;
    Ok(array::from_fn(|n| {
        (n < count).then(|| slots[n].meta(&headers[n]))
    }))
}

/// What a message header points at, apart from the data.
struct MessageStorage {
    /// A `sockaddr_in6`, or the shorter `sockaddr_in`.
    name: [u8; size_of::<sockaddr_in6>()],
    control: [u8; CONTROL_BYTES],
}

impl MessageStorage {
    const EMPTY: Self = Self {
        name: [0; _],
        control: [0; _],
    };

    fn header(
        &mut self,
        parts: *mut iovec,
        count: usize,
        name_len: usize,
        control_len: usize,
    ) -> msghdr {
        let mut header = EMPTY_HEADER.msg_hdr;
        header.msg_name = self.name.as_mut_ptr().cast();
        header.msg_namelen = name_len as _;
        header.msg_iov = parts;
        header.msg_iovlen = count as _;
        header.msg_control = self.control.as_mut_ptr().cast();
        header.msg_controllen = control_len as _;
        header
    }

    fn set_name(&mut self, addr: SocketAddr, is_ipv6: bool) -> usize {
        let port = addr.port().to_be();
        let sin6_scope_id = match addr {
            SocketAddr::V4(addr) if !is_ipv6 => {
                let sin_family = libc::AF_INET as _;
                let sin_addr = in_addr(*addr.ip());
                return write(
                    &mut self.name,
                    sockaddr_in {
                        sin_family,
                        sin_port: port,
                        sin_addr,
                        sin_zero: [0; 8],
                    },
                );
            }
            SocketAddr::V4(_) => 0,
            SocketAddr::V6(addr) => addr.scope_id(),
        };
        let sin6_family = libc::AF_INET6 as _;
        let sin6_addr = in6_addr(addr.ip());
        write(
            &mut self.name,
            sockaddr_in6 {
                sin6_family,
                sin6_port: port,
                sin6_flowinfo: 0,
                sin6_addr,
                sin6_scope_id,
            },
        )
    }

    fn name(&self) -> SocketAddr {
        let v4: sockaddr_in = read(&self.name);
        let v6: sockaddr_in6 = read(&self.name);
        let port = u16::from_be(v4.sin_port);
        match c_int::from(v4.sin_family) {
            libc::AF_INET => (v4.sin_addr.s_addr.to_ne_bytes(), port).into(),
            _ => canonical(
                SocketAddrV6::new(v6.sin6_addr.s6_addr.into(), port, 0, v6.sin6_scope_id).into(),
            ),
        }
    }

    fn put_source(&mut self, ip: IpAddr, is_ipv6: bool) -> usize {
        match ip {
            IpAddr::V4(ip) if !is_ipv6 => {
                let info = libc::in_pktinfo {
                    ipi_ifindex: 0,
                    ipi_spec_dst: in_addr(ip),
                    ipi_addr: in_addr(ip),
                };
                self.put_control(0, libc::SOL_IP, libc::IP_PKTINFO, info)
            }
            _ => {
                let info = libc::in6_pktinfo {
                    ipi6_addr: in6_addr(ip),
                    ipi6_ifindex: 0,
                };
                self.put_control(0, libc::SOL_IPV6, libc::IPV6_PKTINFO, info)
            }
        }
    }

    /// Writes a control message at `offset`, and returns where the next may start.
    fn put_control<T: Plain>(
        &mut self,
        offset: usize,
        level: c_int,
        kind: c_int,
        value: T,
    ) -> usize {
        let len =
            CONTROL_HEADER_BYTES + write(&mut self.control[offset + CONTROL_HEADER_BYTES..], value);
        let mut header: cmsghdr = read(&[0; CONTROL_HEADER_BYTES]);
        header.cmsg_len = len as _;
        header.cmsg_level = level;
        header.cmsg_type = kind;
        write(&mut self.control[offset..], header);
        offset + len.next_multiple_of(size_of::<usize>())
    }

    #[allow(clippy::unnecessary_cast, reason = "the lengths are `u32` on musl")]
    fn meta(&self, header: &mmsghdr) -> RecvMeta {
        let len = header.msg_len as usize;
        let mut meta = RecvMeta {
            peer: self.name(),
            local_ip: None,
            len,
            segment_bytes: len,
            errno: None,
        };
        let mut offset = 0;
        while offset + CONTROL_HEADER_BYTES <= header.msg_hdr.msg_controllen as usize {
            let message: cmsghdr = read(&self.control[offset..]);
            let data = &self.control[offset + CONTROL_HEADER_BYTES..];
            match (message.cmsg_level, message.cmsg_type) {
                (libc::SOL_UDP, libc::UDP_GRO) => meta.segment_bytes = read::<c_int>(data) as usize,
                (libc::SOL_IP, libc::IP_PKTINFO) => {
                    meta.local_ip = Some(
                        read::<libc::in_pktinfo>(data)
                            .ipi_addr
                            .s_addr
                            .to_ne_bytes()
                            .into(),
                    );
                }
                (libc::SOL_IPV6, libc::IPV6_PKTINFO) => {
                    let ip = IpAddr::from(read::<libc::in6_pktinfo>(data).ipi6_addr.s6_addr);
                    meta.local_ip = Some(ip.to_canonical());
                }
                // `sock_extended_err` starts with the error number.
                (libc::SOL_IP, libc::IP_RECVERR) | (libc::SOL_IPV6, libc::IPV6_RECVERR) => {
                    meta.errno = Some(read(data))
                }
                _ => {}
            }
            offset += (message.cmsg_len as usize).next_multiple_of(size_of::<usize>());
        }
        meta
    }
}

fn in_addr(ip: Ipv4Addr) -> libc::in_addr {
    libc::in_addr {
        s_addr: u32::from_ne_bytes(ip.octets()),
    }
}

fn in6_addr(ip: IpAddr) -> libc::in6_addr {
    libc::in6_addr {
        s6_addr: to_ipv6(ip).octets(),
    }
}

/// An integer, or a C structure of integers without padding. Any bytes are a valid value, and every
/// byte of a value is initialised.
trait Plain: Copy {}
impl Plain for u16 {}
impl Plain for c_int {}
impl Plain for cmsghdr {}
impl Plain for sockaddr_in {}
impl Plain for sockaddr_in6 {}
impl Plain for libc::in_pktinfo {}
impl Plain for libc::in6_pktinfo {}

fn read<T: Plain>(bytes: &[u8]) -> T {
    // SAFETY: the slice is as long as a `T`, and any bytes make a `Plain` value.
    unsafe {
        bytes[..size_of::<T>()]
            .as_ptr()
            .cast::<T>()
            .read_unaligned()
    }
}

fn write<T: Plain>(bytes: &mut [u8], value: T) -> usize {
    // SAFETY: the slice is as long as a `T`, and every byte of a `Plain` value is initialised.
    unsafe {
        bytes[..size_of::<T>()]
            .as_mut_ptr()
            .cast::<T>()
            .write_unaligned(value)
    };
    size_of::<T>()
}

fn check(result: c_int) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

pub(super) const GSO_BATCHES_MAX: usize = 32;
/// How much to read of the packet that an ICMP error quotes: enough to find its connection behind
/// the longest link header.
pub(super) const QUOTED_BYTES: usize = 128;
const CONTROL_HEADER_BYTES: usize = size_of::<cmsghdr>();
/// The most is an IPv6 error (64 bytes) with its packet information (40).
const CONTROL_BYTES: usize = 128;
// SAFETY: the structure holds only integers and pointers, for which zero is valid.
const EMPTY_HEADER: mmsghdr = unsafe { mem::zeroed() };
