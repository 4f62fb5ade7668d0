//! The kernel's connection manager. Each identifier has an event channel to itself.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, mem, slice};

use rustix::event::{PollFd, PollFlags};
use socket2::{SockAddr, SockAddrStorage};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::abi::*;
use super::device::DeviceContext;
use super::device_use::DeviceUse;
use super::library::Library;
use super::{DeviceLimits, check, created, devices, took_event};
use crate::device::{Fabric, Unavailable};
use crate::error::Error;

/// Readable when its [`CmId`] has an event.
pub(in crate::verbs) struct EventChannel {
    library: &'static Library,
    raw: NonNull<rdma_event_channel>,
}

// SAFETY: librdmacm is thread-safe.
unsafe impl Send for EventChannel {}
// SAFETY: as above.
unsafe impl Sync for EventChannel {}

impl EventChannel {
    fn new(library: &'static Library) -> io::Result<Arc<Self>> {
        // SAFETY: it has no preconditions.
        let raw = created(unsafe { (library.cm.rdma_create_event_channel)() })?;
        let channel = Self { library, raw };
        // SAFETY: the descriptor is open while the channel lives.
        rustix::io::ioctl_fionbio(unsafe { BorrowedFd::borrow_raw(channel.as_raw_fd()) }, true)?;
        Ok(Arc::new(channel))
    }
}

impl AsRawFd for EventChannel {
    fn as_raw_fd(&self) -> RawFd {
        // SAFETY: we own the channel.
        unsafe { self.raw.as_ref().fd }
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: its identifier held a reference to it, and so is gone.
        unsafe { (self.library.cm.rdma_destroy_event_channel)(self.raw.as_ptr()) }
    }
}

/// What a socket is to TCP: a listener, or one end of a connection.
pub(in crate::verbs) struct CmId {
    pub(super) raw: NonNull<rdma_cm_id>,
    channel: Arc<EventChannel>,
    /// The identifier came with a request that is not answered yet. Dropping it rejects the
    /// request.
    needs_answer: bool,
}

// SAFETY: librdmacm is thread-safe, and changes the structure only in calls that take `&mut self`.
unsafe impl Send for CmId {}
// SAFETY: as above.
unsafe impl Sync for CmId {}

/// The parameters that each end announces when it connects or accepts: an `rdma_conn_param`.
#[derive(Clone, Debug, Default)]
pub(in crate::verbs) struct ConnParam {
    pub(in crate::verbs) private_data: Vec<u8>,
    /// How many RDMA Reads we may have outstanding. Both depths are from our point of view, even in
    /// an event.
    pub(in crate::verbs) initiator_depth: u8,
    pub(in crate::verbs) responder_resources: u8,
    pub(in crate::verbs) rnr_retry: u8,
}

pub(in crate::verbs) struct CmEvent {
    pub(in crate::verbs) kind: CmEventKind,
    /// A negative error number, or an InfiniBand reason for a rejection.
    pub(in crate::verbs) status: c_int,
    pub(in crate::verbs) param: ConnParam,
}

pub(in crate::verbs) enum CmEventKind {
    /// The address has been resolved, or the route to it.
    Resolved,
    Unresolved,
    /// A connection request. An error means that it could not be given a channel of its own, and
    /// was rejected.
    Request(io::Result<CmId>),
    Established,
    Rejected,
    Unreachable,
    Disconnected,
    DeviceRemoved,
    /// The interface has another hardware address, as after a bond fails over.
    AddressChanged,
    /// An event that needs no action.
    Other,
}

impl CmId {
    pub(in crate::verbs) fn new() -> Result<Self, Error> {
        let library = Library::load()?;
        // librdmacm keeps the devices open, and a child would share their queues with its parent.
        static USER: OnceLock<u32> = OnceLock::new();
        if USER.get().is_some_and(|&pid| pid != std::process::id()) {
            return Err(Unavailable::Forked.into());
        }
        let channel = EventChannel::new(library).map_err(diagnose)?;
        USER.get_or_init(std::process::id);
        let create = library.cm.rdma_create_id;
        let mut raw = ptr::null_mut();
        // SAFETY: the channel outlives the identifier, which holds it.
        check(unsafe { create(channel.raw.as_ptr(), &mut raw, ptr::null_mut(), RDMA_PS_TCP) })?;
        Ok(Self {
            raw: created(raw)?,
            channel,
            needs_answer: false,
        })
    }

    /// Has librdmacm open every device now, which it would otherwise do while connecting.
    pub(in crate::verbs) fn open_devices(&self) -> io::Result<()> {
        let cm = &self.library().cm;
        // SAFETY: the count is optional, and the list is freed once. The devices stay open.
        unsafe {
            let devices = created((cm.rdma_get_devices)(ptr::null_mut()))?;
            (cm.rdma_free_devices)(devices.as_ptr());
        }
        Ok(())
    }

    /// Registers its channel with the current runtime.
    pub(in crate::verbs) fn watch(&self) -> io::Result<AsyncFd<Arc<EventChannel>>> {
        // SAFETY: a channel names one descriptor all its life, and keeps it open.
        Ok(unsafe { AsyncFd::register_with_interest(self.channel.clone(), Interest::READABLE) }?)
    }

    /// Listens on `addr`. A listener on an IPv6 address takes no IPv4 clients.
    pub(in crate::verbs) fn listen(&mut self, addr: SocketAddr, backlog: c_int) -> io::Result<()> {
        let cm = &self.library().cm;
        let id = self.raw.as_ptr();
        let mut enabled = 1 as c_int;
        if addr.is_ipv6() {
            let value = (&raw mut enabled).cast();
            let len = size_of_val(&enabled);
            // SAFETY: the option is valid for its length, and is not kept.
            check(unsafe {
                (cm.rdma_set_option)(id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, value, len)
            })?;
        }
        self.bind(addr)?;
        // SAFETY: we own the identifier.
        check(unsafe { (cm.rdma_listen)(id, backlog) })
    }

    pub(super) fn bind(&mut self, addr: SocketAddr) -> io::Result<()> {
        let bind = self.library().cm.rdma_bind_addr;
        let addr = SockAddr::from(addr);
        // SAFETY: the address is not kept.
        check(unsafe { bind(self.raw.as_ptr(), addr.as_ptr().cast()) })
    }

    /// Starts to find the device that leads to `addr`.
    pub(in crate::verbs) fn resolve_addr(
        &mut self,
        addr: SocketAddr,
        timeout: Duration,
    ) -> io::Result<()> {
        let resolve = self.library().cm.rdma_resolve_addr;
        let addr = SockAddr::from(addr);
        // SAFETY: the source is optional, and the address is not kept.
        check(unsafe {
            resolve(
                self.raw.as_ptr(),
                ptr::null(),
                addr.as_ptr().cast(),
                millis(timeout),
            )
        })
    }

    pub(in crate::verbs) fn resolve_route(&mut self, timeout: Duration) -> io::Result<()> {
        // SAFETY: we own the identifier.
        check(unsafe { (self.library().cm.rdma_resolve_route)(self.raw.as_ptr(), millis(timeout)) })
    }

    /// Sends a request. Soft-iWARP waits in here for its TCP connection.
    pub(in crate::verbs) fn connect(&mut self, param: &ConnParam) -> io::Result<()> {
        // SAFETY: the private data outlives the call, which copies it.
        check(unsafe {
            (self.library().cm.rdma_connect)(self.raw.as_ptr(), &mut to_raw_param(param))
        })
    }

    pub(in crate::verbs) fn accept(&mut self, param: &ConnParam) -> io::Result<()> {
        // SAFETY: as in `connect`.
        check(unsafe {
            (self.library().cm.rdma_accept)(self.raw.as_ptr(), &mut to_raw_param(param))
        })?;
        self.needs_answer = false;
        Ok(())
    }

    /// Stops the queue pair and tells the peer. It fails, harmlessly, if there is no connection.
    pub(super) fn disconnect(&mut self) {
        // SAFETY: we own the identifier.
        unsafe { (self.library().cm.rdma_disconnect)(self.raw.as_ptr()) };
    }

    /// The next event, if there is one.
    pub(in crate::verbs) fn event(&mut self) -> io::Result<Option<CmEvent>> {
        let cm = &self.library().cm;
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is this identifier's alone, and we have that exclusively.
        if !took_event(unsafe { (cm.rdma_get_cm_event)(self.channel.raw.as_ptr(), &mut raw) })? {
            return Ok(None);
        }
        // SAFETY: the event and its private data live until they are acknowledged.
        let (id, code, status, param) = unsafe {
            let event = &*raw;
            let copy = (
                event.id,
                event.event,
                event.status,
                from_raw_param(&event.conn),
            );
            (cm.rdma_ack_cm_event)(raw);
            copy
        };
        let kind = match code {
            RDMA_CM_EVENT_ADDR_RESOLVED | RDMA_CM_EVENT_ROUTE_RESOLVED => CmEventKind::Resolved,
            RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR => CmEventKind::Unresolved,
            RDMA_CM_EVENT_CONNECT_REQUEST => CmEventKind::Request(self.adopt(id)),
            RDMA_CM_EVENT_ESTABLISHED => CmEventKind::Established,
            RDMA_CM_EVENT_REJECTED => CmEventKind::Rejected,
            RDMA_CM_EVENT_UNREACHABLE | RDMA_CM_EVENT_CONNECT_ERROR => CmEventKind::Unreachable,
            RDMA_CM_EVENT_DISCONNECTED => CmEventKind::Disconnected,
            RDMA_CM_EVENT_DEVICE_REMOVAL => {
                if let Ok(context) = self.context() {
                    DeviceUse::of(context).mark_removed();
                }
                CmEventKind::DeviceRemoved
            }
            RDMA_CM_EVENT_ADDR_CHANGE => CmEventKind::AddressChanged,
            _ => CmEventKind::Other,
        };
        Ok(Some(CmEvent {
            kind,
            status,
            param,
        }))
    }

    /// Blocks until there is an event.
    pub(super) fn wait_for_event(&mut self) -> io::Result<CmEvent> {
        loop {
            if let Some(event) = self.event()? {
                return Ok(event);
            }
            // SAFETY: the descriptor is open while the channel lives.
            let channel = unsafe { BorrowedFd::borrow_raw(self.channel.as_raw_fd()) };
            let mut polled = [PollFd::new(&channel, PollFlags::IN)];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, None))?;
        }
    }

    /// Takes over the identifier that came with a request, and moves it off our channel.
    fn adopt(&self, raw: *mut rdma_cm_id) -> io::Result<Self> {
        let mut id = Self {
            raw: created(raw)?,
            channel: self.channel.clone(),
            needs_answer: true,
        };
        let channel = EventChannel::new(self.library())?;
        // SAFETY: its one event is acknowledged, and it holds its new channel from here on.
        check(unsafe { (self.library().cm.rdma_migrate_id)(raw, channel.raw.as_ptr()) })?;
        id.channel = channel;
        Ok(id)
    }

    pub(in crate::verbs) fn local_addr(&self) -> Option<SocketAddr> {
        socket_addr(self.fields().route.src_addr)
    }

    /// In a request, this is what the peer says of itself.
    pub(in crate::verbs) fn peer_addr(&self) -> Option<SocketAddr> {
        socket_addr(self.fields().route.dst_addr)
    }

    /// The GID that our packets go to, which on RoCE is an IP address.
    pub(in crate::verbs) fn peer_gid(&self) -> Option<IpAddr> {
        let route = &self.fields().route;
        // SAFETY: the identifier owns that many records.
        let gid = (route.num_paths > 0).then(|| unsafe { (*route.path_rec).dgid })?;
        Some(Ipv6Addr::from(gid).to_canonical())
    }

    pub(in crate::verbs) fn fabric(&self) -> io::Result<Fabric> {
        self.context()?.fabric(self.fields().port_num)
    }

    /// This takes several commands to the device, so keep the answer.
    pub(in crate::verbs) fn limits(&self) -> io::Result<DeviceLimits> {
        self.context()?.limits(self.fields().port_num)
    }

    pub(super) fn context(&self) -> io::Result<DeviceContext> {
        let raw = NonNull::new(self.fields().verbs).ok_or(rustix::io::Errno::NODEV)?;
        let library = self.library();
        Ok(DeviceContext { library, raw })
    }

    fn fields(&self) -> &rdma_cm_id {
        // SAFETY: we own the identifier, and it changes only in calls that take `&mut self`.
        unsafe { self.raw.as_ref() }
    }

    pub(super) fn library(&self) -> &'static Library {
        self.channel.library
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        let cm = &self.library().cm;
        // SAFETY: every event is acknowledged, and a queue pair owns its identifier and goes first.
        unsafe {
            if self.needs_answer {
                (cm.rdma_reject)(self.raw.as_ptr(), ptr::null(), 0);
            }
            (cm.rdma_destroy_id)(self.raw.as_ptr());
        }
    }
}

/// Finds out why no event channel could be created, because librdmacm has one error number for many
/// causes.
fn diagnose(error: io::Error) -> Error {
    use rustix::io::Errno;
    match (Errno::from_io_error(&error), devices()) {
        (Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM), _) => error.into(),
        (_, Err(unavailable)) => unavailable.into(),
        (_, Ok(_)) => Unavailable::NoConnectionManager.into(),
    }
}

/// The result points into `param`.
fn to_raw_param(param: &ConnParam) -> rdma_conn_param {
    rdma_conn_param {
        private_data: param.private_data.as_ptr().cast(),
        private_data_len: param.private_data.len() as u8,
        responder_resources: param.responder_resources,
        initiator_depth: param.initiator_depth,
        retry_count: RETRIES,
        rnr_retry_count: param.rnr_retry.min(RNR_RETRY_FOR_EVER),
        ..rdma_conn_param::default()
    }
}

/// # Safety
///
/// The private data must be null, or valid for its length.
unsafe fn from_raw_param(raw: &rdma_conn_param) -> ConnParam {
    let data = raw.private_data;
    let len = raw.private_data_len;
    ConnParam {
        private_data: if data.is_null() {
            Vec::new()
        } else {
            // SAFETY: the caller vouches for it.
            unsafe { slice::from_raw_parts(data.cast(), len.into()) }.to_vec()
        },
        initiator_depth: raw.initiator_depth,
        responder_resources: raw.responder_resources,
        rnr_retry: raw.rnr_retry_count,
    }
}

/// An IPv4 address is never in its IPv6-mapped form.
fn socket_addr(storage: libc::sockaddr_storage) -> Option<SocketAddr> {
    // SAFETY: the one type transparently wraps the other, and all of it is initialised.
    let addr = unsafe {
        let storage = mem::transmute::<libc::sockaddr_storage, SockAddrStorage>(storage);
        let len = storage.size_of();
        SockAddr::new(storage, len).as_socket()?
    };
    Some(flitfs_runtime::canonical(addr))
}

fn millis(duration: Duration) -> c_int {
    duration.as_millis().clamp(1, c_int::MAX as u128) as c_int
}

/// The retry count. Seven is the most, but Soft-RoCE takes it to mean for ever.
const RETRIES: u8 = 6;
const RNR_RETRY_FOR_EVER: u8 = 7;
