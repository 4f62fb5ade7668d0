//! The C library's functions that this binary defines for itself.
//!
//! A socket's descriptor is an eventfd, on which `fcntl` and `ioctl` work and a socket call that is
//! missing here fails with `ENOTSOCK`. Each function trusts its pointers as its manual page does.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::io::Read;
use std::net::SocketAddrV4;
use std::os::fd::RawFd;
use std::time::Duration;
use std::{ptr, slice};

use libc::{
    c_int, c_long, c_uint, c_void, epoll_event, iovec, mmsghdr, msghdr, sockaddr_in, socklen_t,
    timespec,
};
use rustix::io::Errno;

use super::udp::GsoBatch;
use super::{HOST, Id, KERNEL, Kernel, Kind, clock, with};

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(which: libc::clockid_t, time: &mut timespec) -> c_int {
    if !clock::is_virtual() {
        // SAFETY: the caller's own arguments.
        return unsafe { libc::syscall(libc::SYS_clock_gettime, which, time) } as c_int;
    }
    let now = CLOCK_START + clock::now();
    time.tv_sec = now.as_secs() as _;
    time.tv_nsec = now.subsec_nanos() as _;
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(bytes: *mut u8, len: usize, flags: c_uint) -> isize {
    if !clock::is_virtual() || len == 0 {
        // SAFETY: the caller's own arguments.
        return unsafe { libc::syscall(libc::SYS_getrandom, bytes, len, flags) } as isize;
    }
    // SAFETY: there is room for `len` bytes.
    clock::fill_with_entropy(unsafe { slice::from_raw_parts_mut(bytes, len) });
    len as isize
}

/// The server's records of its clients are real files, and no real power is cut.
#[unsafe(no_mangle)]
extern "C" fn fsync(_: RawFd) -> c_int {
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_ctl(
    epoll: RawFd,
    op: c_int,
    fd: RawFd,
    event: *mut epoll_event,
) -> c_int {
    let Some(id) = socket_of(fd) else {
        // SAFETY: the caller's own arguments.
        return unsafe { libc::syscall(libc::SYS_epoll_ctl, epoll, op, fd, event) } as c_int;
    };
    // SAFETY: all but a removal come with an event.
    let token = (op != libc::EPOLL_CTL_DEL).then(|| unsafe { (*event).u64 });
    with(|kernel| {
        kernel.socket(id).token = token;
        kernel.notify(id);
    });
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn epoll_wait(
    _: RawFd,
    events: *mut epoll_event,
    max: c_int,
    ms: c_int,
) -> c_int {
    let timeout = u64::try_from(ms).ok().map(Duration::from_millis);
    let ready = with(|kernel| kernel.poll(max as usize, timeout));
    // SAFETY: there is room for `max` events.
    unsafe { events.copy_from(ready.as_ptr(), ready.len()) };
    ready.len() as c_int
}

#[unsafe(no_mangle)]
extern "C" fn socket(domain: c_int, kind: c_int, _: c_int) -> RawFd {
    let kind = match (domain, kind & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)) {
        (libc::AF_INET, libc::SOCK_DGRAM) => Kind::Udp(Default::default()),
        (libc::AF_INET, libc::SOCK_STREAM) => Kind::Stream(Default::default()),
        _ => return fail(Errno::AFNOSUPPORT),
    };
    with(|kernel| {
        let id = kernel.open(HOST.get(), kind);
        new_descriptor(kernel, id)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn close(fd: RawFd) -> c_int {
    if let Some(id) = socket_of(fd) {
        with(|kernel| {
            kernel.descriptors.remove(&fd);
            kernel.close(id);
        });
    }
    // SAFETY: the caller owns the descriptor.
    unsafe { libc::syscall(libc::SYS_close, c_long::from(fd)) as c_int }
}

#[unsafe(no_mangle)]
extern "C" fn bind(fd: RawFd, addr: &sockaddr_in, _: socklen_t) -> c_int {
    on(fd, |kernel, id| kernel.bind(id, from_c(addr)).map(|()| 0))
}

#[unsafe(no_mangle)]
extern "C" fn connect(fd: RawFd, addr: &sockaddr_in, _: socklen_t) -> c_int {
    on(fd, |kernel, id| {
        kernel.connect(id, from_c(addr)).map(|()| 0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn listen(fd: RawFd, _: c_int) -> c_int {
    on(fd, |kernel, id| {
        kernel.socket(id).kind = Kind::Listener(VecDeque::new());
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn accept4(fd: RawFd, peer: &mut sockaddr_in, len: &mut socklen_t, _: c_int) -> RawFd {
    on(fd, |kernel, id| {
        let accepted = kernel.accept(id)?;
        (*peer, *len) = to_c(kernel.socket(accepted).peer.unwrap());
        Ok(new_descriptor(kernel, accepted) as usize)
    })
}

#[unsafe(no_mangle)]
extern "C" fn getsockname(fd: RawFd, addr: &mut sockaddr_in, len: &mut socklen_t) -> c_int {
    on(fd, |kernel, id| {
        (*addr, *len) = to_c(kernel.socket(id).local);
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn getpeername(fd: RawFd, addr: &mut sockaddr_in, len: &mut socklen_t) -> c_int {
    on(fd, |kernel, id| {
        (*addr, *len) = to_c(kernel.socket(id).peer.ok_or(Errno::NOTCONN)?);
        Ok(0)
    })
}

/// Every option that matters here starts with an integer.
#[unsafe(no_mangle)]
extern "C" fn setsockopt(
    fd: RawFd,
    level: c_int,
    name: c_int,
    value: &c_int,
    _: socklen_t,
) -> c_int {
    on(fd, |kernel, id| {
        match (level, name, *value as u64) {
            (libc::SOL_SOCKET, libc::SO_LINGER, on) => kernel.stream(id).resets_on_close = on != 0,
            (libc::SOL_TCP, libc::TCP_USER_TIMEOUT, ms) => {
                kernel.stream(id).user_timeout = (ms > 0).then(|| Duration::from_millis(ms));
            }
            (libc::SOL_TCP, libc::TCP_KEEPIDLE, seconds) => {
                kernel.keep_alive(id, Duration::from_secs(seconds));
            }
            _ => {}
        }
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn getsockopt(
    fd: RawFd,
    level: c_int,
    name: c_int,
    value: &mut c_int,
    _: &mut socklen_t,
) -> c_int {
    on(fd, |kernel, id| {
        *value = match (level, name) {
            (libc::SOL_SOCKET, libc::SO_ERROR) => kernel
                .socket(id)
                .error
                .take()
                .map_or(0, Errno::raw_os_error),
            (libc::SOL_SOCKET, libc::SO_RCVBUF) => kernel.network.buffer_bytes as c_int,
            (libc::SOL_IP, libc::IP_MTU) => kernel.network.mtu as c_int,
            (libc::SOL_TCP, libc::TCP_MAXSEG) => kernel.network.mtu as c_int - TCP_HEADERS_BYTES,
            _ => panic!("socket option {name} of level {level} is not simulated"),
        };
        Ok(0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn shutdown(fd: RawFd, _: c_int) -> c_int {
    on(fd, |kernel, id| kernel.finish(id).map(|()| 0))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn recv(fd: RawFd, bytes: *mut u8, len: usize, _: c_int) -> isize {
    // SAFETY: there is room for `len` bytes.
    let room = unsafe { slice::from_raw_parts_mut(bytes, len) };
    on(fd, |kernel, id| {
        if !kernel.is_udp(id) {
            return kernel.receive(id, room);
        }
        Ok(kernel
            .receive_batch(id)?
            .bytes
            .as_slice()
            .read(room)
            .unwrap())
    }) as isize
}

#[unsafe(no_mangle)]
unsafe extern "C" fn recvmsg(fd: RawFd, header: &mut msghdr, _: c_int) -> isize {
    on(fd, |kernel, id| {
        let batch = kernel.receive_batch(id)?;
        // SAFETY: the header is the caller's.
        Ok(unsafe { scatter(header, batch.from, &batch.bytes, &packet_info(batch.to)) })
    }) as isize
}

#[unsafe(no_mangle)]
unsafe extern "C" fn send(fd: RawFd, bytes: *const u8, len: usize, _: c_int) -> isize {
    // SAFETY: there are `len` bytes.
    send_to(
        fd,
        None,
        unsafe { slice::from_raw_parts(bytes, len) }.to_vec(),
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sendmsg(fd: RawFd, header: &msghdr, _: c_int) -> isize {
    // SAFETY: the header is the caller's.
    unsafe { send_to(fd, destination(header), gather(header)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sendmmsg(fd: RawFd, headers: *mut mmsghdr, count: c_uint, _: c_int) -> c_int {
    // SAFETY: there are `count` headers.
    let headers = unsafe { slice::from_raw_parts_mut(headers, count as usize) };
    on_each(fd, headers, |kernel, id, header| {
        // SAFETY: the header is the caller's.
        let (bytes, to) = unsafe { (gather(header), destination(header).unwrap()) };
        // SAFETY: as above.
        let segment_bytes = unsafe { segment_bytes(header) }.unwrap_or(bytes.len());
        let len = bytes.len();
        let from = kernel.socket(id).local;
        let batch = GsoBatch {
            from,
            to,
            bytes,
            segment_bytes,
        };
        kernel.send_batch(id, batch).map(|()| len)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn recvmmsg(
    fd: RawFd,
    headers: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    _: *mut timespec,
) -> c_int {
    // SAFETY: there are `count` headers.
    let headers = unsafe { slice::from_raw_parts_mut(headers, count as usize) };
    on_each(fd, headers, |kernel, id, header| {
        let mut control = Vec::new();
        let (batch, peer);
        if flags & libc::MSG_ERRQUEUE != 0 {
            batch = kernel.receive_icmp_error(id)?;
            peer = batch.to;
            put_control(
                &mut control,
                libc::SOL_IP,
                libc::IP_RECVERR,
                &libc::ECONNREFUSED.to_ne_bytes(),
            );
        } else {
            batch = kernel.receive_batch(id)?;
            peer = batch.from;
            control = packet_info(batch.to);
            if batch.bytes.len() > batch.segment_bytes {
                let size = (batch.segment_bytes as c_int).to_ne_bytes();
                put_control(&mut control, libc::SOL_UDP, libc::UDP_GRO, &size);
            }
        }
        // SAFETY: the header is the caller's.
        Ok(unsafe { scatter(header, peer, &batch.bytes, &control) })
    })
}

fn send_to(fd: RawFd, to: Option<SocketAddrV4>, bytes: Vec<u8>) -> isize {
    on(fd, |kernel, id| match kernel.is_udp(id) {
        true => kernel.send_datagram(id, to, bytes),
        false => kernel.send(id, bytes),
    }) as isize
}

fn socket_of(fd: RawFd) -> Option<Id> {
    let find = |kernel: &Option<Kernel>| kernel.as_ref()?.descriptors.get(&fd).copied();
    // A thread also closes descriptors as it ends, when its kernel may be gone.
    KERNEL.try_with(|kernel| find(&kernel.borrow())).ok()?
}

fn new_descriptor(kernel: &mut Kernel, id: Id) -> RawFd {
    // SAFETY: it takes no pointer.
    let fd = unsafe { libc::eventfd(0, libc::EFD_NONBLOCK | libc::EFD_CLOEXEC) };
    assert!(fd >= 0, "out of descriptors");
    kernel.descriptors.insert(fd, id);
    fd
}

fn on(fd: RawFd, call: impl FnOnce(&mut Kernel, Id) -> Result<usize, Errno>) -> c_int {
    let id = socket_of(fd).ok_or(Errno::NOTSOCK);
    let result = id.and_then(|id| with(|kernel| call(kernel, id)));
    result.map_or_else(fail, |value| value as c_int)
}

/// Makes `call` for each header up to the first failure, which counts only if it comes at once.
fn on_each(
    fd: RawFd,
    headers: &mut [mmsghdr],
    mut call: impl FnMut(&mut Kernel, Id, &mut msghdr) -> Result<usize, Errno>,
) -> c_int {
    on(fd, |kernel, id| {
        for (done, header) in headers.iter_mut().enumerate() {
            match call(kernel, id, &mut header.msg_hdr) {
                Ok(len) => header.msg_len = len as c_uint,
                Err(error) if done == 0 => return Err(error),
                Err(_) => return Ok(done),
            }
        }
        Ok(headers.len())
    })
}

fn fail(error: Errno) -> c_int {
    // SAFETY: every thread has an `errno`.
    unsafe { *libc::__errno_location() = error.raw_os_error() };
    -1
}

fn from_c(addr: &sockaddr_in) -> SocketAddrV4 {
    let ip = addr.sin_addr.s_addr.to_ne_bytes();
    SocketAddrV4::new(ip.into(), u16::from_be(addr.sin_port))
}

fn to_c(addr: SocketAddrV4) -> (sockaddr_in, socklen_t) {
    let s_addr = u32::from_ne_bytes(addr.ip().octets());
    let addr = sockaddr_in {
        sin_family: libc::AF_INET as _,
        sin_port: addr.port().to_be(),
        sin_addr: libc::in_addr { s_addr },
        sin_zero: [0; 8],
    };
    (addr, size_of::<sockaddr_in>() as socklen_t)
}

/// # Safety
///
/// `header` is valid for `sendmsg`.
unsafe fn gather(header: &msghdr) -> Vec<u8> {
    // SAFETY: it points at that many parts, and they at their bytes.
    unsafe {
        let parts = slice::from_raw_parts(header.msg_iov, header.msg_iovlen as _);
        let bytes = |part: &iovec| slice::from_raw_parts(part.iov_base.cast::<u8>(), part.iov_len);
        parts.iter().map(bytes).collect::<Vec<_>>().concat()
    }
}

/// # Safety
///
/// `header` is valid for `sendmsg`.
unsafe fn segment_bytes(header: &msghdr) -> Option<usize> {
    // SAFETY: the macros stay within the control messages, and this kind holds a `u16`.
    unsafe {
        let mut next = libc::CMSG_FIRSTHDR(header);
        while !next.is_null() {
            let message = next.read_unaligned();
            if (message.cmsg_level, message.cmsg_type) == (libc::SOL_UDP, libc::UDP_SEGMENT) {
                return Some(libc::CMSG_DATA(next).cast::<u16>().read_unaligned().into());
            }
            next = libc::CMSG_NXTHDR(header, next);
        }
    }
    None
}

/// # Safety
///
/// `header` is valid for `sendmsg`, and names an IPv4 address or none.
unsafe fn destination(header: &msghdr) -> Option<SocketAddrV4> {
    let name = header.msg_name.cast::<sockaddr_in>();
    // SAFETY: as the caller promises.
    (!name.is_null()).then(|| from_c(&unsafe { name.read_unaligned() }))
}

/// The control message that tells which address a datagram was sent to.
fn packet_info(to: SocketAddrV4) -> Vec<u8> {
    let info = [[0; 4], to.ip().octets(), to.ip().octets()];
    let mut control = Vec::new();
    put_control(
        &mut control,
        libc::SOL_IP,
        libc::IP_PKTINFO,
        info.as_flattened(),
    );
    control
}

fn put_control(control: &mut Vec<u8>, level: c_int, kind: c_int, data: &[u8]) {
    control.extend((size_of::<libc::cmsghdr>() + data.len()).to_ne_bytes());
    control.extend([level, kind].map(c_int::to_ne_bytes).as_flattened());
    control.extend(data);
    control.resize(control.len().next_multiple_of(size_of::<usize>()), 0);
}

/// Returns how many of `bytes` there was room for.
///
/// # Safety
///
/// `header` is valid for `recvmsg`, with one part and room for an IPv4 address.
unsafe fn scatter(header: &mut msghdr, peer: SocketAddrV4, bytes: &[u8], control: &[u8]) -> usize {
    assert!(header.msg_iovlen == 1 && control.len() <= header.msg_controllen as _);
    let (addr, addr_len) = to_c(peer);
    header.msg_namelen = addr_len;
    header.msg_controllen = control.len() as _;
    let copy = |from: &[u8], to: *mut c_void| {
        // SAFETY: there is room, as checked above and below.
        unsafe { ptr::copy_nonoverlapping(from.as_ptr(), to.cast(), from.len()) }
    };
    // SAFETY: as the caller promises.
    let part = unsafe {
        header.msg_name.cast::<sockaddr_in>().write_unaligned(addr);
        *header.msg_iov
    };
    let bytes = &bytes[..bytes.len().min(part.iov_len)];
    copy(bytes, part.iov_base);
    copy(control, header.msg_control);
    bytes.len()
}

/// What every clock shows when a run begins.
const CLOCK_START: Duration = Duration::from_secs(1_800_000_000);
/// The headers of IPv4 and TCP, with timestamps.
const TCP_HEADERS_BYTES: c_int = 52;
