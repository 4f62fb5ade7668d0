//! A completion queue, and the channel that wakes its owner.

use std::ffi::c_uint;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::abi::*;
use super::{ProtectionDomain, check, created, took_event};
use crate::error::{Error, Status};

/// Readable once an armed completion queue has got a new entry.
pub(in crate::verbs) struct CompletionChannel {
    raw: NonNull<ibv_comp_channel>,
    /// It keeps the device open.
    domain: Arc<ProtectionDomain>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for CompletionChannel {}
// SAFETY: as above.
unsafe impl Sync for CompletionChannel {}

impl CompletionChannel {
    fn new(domain: Arc<ProtectionDomain>) -> io::Result<Self> {
        let context = domain.context;
        // SAFETY: the device is open.
        let raw = unsafe { (context.library.verbs.ibv_create_comp_channel)(context.raw.as_ptr()) };
        let raw = created(raw)?;
        let channel = Self { raw, domain };
        // SAFETY: the descriptor is open while the channel lives.
        rustix::io::ioctl_fionbio(unsafe { BorrowedFd::borrow_raw(channel.as_raw_fd()) }, true)?;
        Ok(channel)
    }
}

impl AsRawFd for CompletionChannel {
    fn as_raw_fd(&self) -> RawFd {
        // SAFETY: we own the channel, and the descriptor never changes.
        unsafe { (*self.raw.as_ptr()).fd }
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: its queue held a reference to it, and so is gone.
        unsafe { (self.domain.context.library.verbs.ibv_destroy_comp_channel)(self.raw.as_ptr()) };
    }
}

pub(super) struct CompletionQueue {
    pub(super) raw: NonNull<ibv_cq>,
    channel: Arc<CompletionChannel>,
    poll: PollCq,
    notify: ReqNotifyCq,
}

impl CompletionQueue {
    /// Interrupts are spread by `vector`, which may be any number.
    pub(super) fn new(
        domain: Arc<ProtectionDomain>,
        depth: usize,
        vector: usize,
    ) -> io::Result<Self> {
        let context = domain.context;
        let ops = context.ops();
        let (poll, notify) = ops
            .poll_cq
            .zip(ops.req_notify_cq)
            .ok_or(io::ErrorKind::Unsupported)?;
        let channel = Arc::new(CompletionChannel::new(domain)?);
        // SAFETY: the device is open, and the channel outlives the queue, which holds it.
        let raw = created(unsafe {
            (context.library.verbs.ibv_create_cq)(
                context.raw.as_ptr(),
                depth as _,
                ptr::null_mut(),
                channel.raw.as_ptr(),
                (vector % context.completion_vectors()) as _,
            )
        })?;
        Ok(Self {
            raw,
            channel,
            poll,
            notify,
        })
    }

    /// Fills the start of `batch`, and returns that part.
    pub(super) fn poll<'a>(&mut self, batch: &'a mut [ibv_wc]) -> io::Result<&'a [ibv_wc]> {
        // SAFETY: there is room for that many entries.
        let count = unsafe { (self.poll)(self.raw.as_ptr(), batch.len() as _, batch.as_mut_ptr()) };
        let count = usize::try_from(count).map_err(|_| rustix::io::Errno::IO)?;
        Ok(&batch[..count])
    }

    /// Asks for one notification, about the next entry. Entries that are already in the queue cause
    /// none.
    pub(super) fn arm(&mut self) -> io::Result<()> {
        // SAFETY: we own the queue.
        check(unsafe { (self.notify)(self.raw.as_ptr(), 0) })
    }

    pub(super) fn watch(&self) -> io::Result<AsyncFd<Arc<CompletionChannel>>> {
        // SAFETY: a channel names one descriptor all its life, and keeps it open.
        Ok(unsafe { AsyncFd::register_with_interest(self.channel.clone(), Interest::READABLE) }?)
    }

    /// Takes and acknowledges every notification in the channel.
    pub(super) fn take_notifications(&mut self) -> io::Result<()> {
        let verbs = &self.channel.domain.context.library.verbs;
        let mut queue = ptr::null_mut();
        let mut unused = ptr::null_mut();
        // SAFETY: the channel is this queue's alone, so every event is ours.
        unsafe {
            while took_event((verbs.ibv_get_cq_event)(
                self.channel.raw.as_ptr(),
                &mut queue,
                &mut unused,
            ))? {
                (verbs.ibv_ack_cq_events)(queue, 1);
            }
        }
        Ok(())
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: every event is acknowledged, and its queue pair owns it and goes first.
        unsafe { (self.channel.domain.context.library.verbs.ibv_destroy_cq)(self.raw.as_ptr()) };
    }
}

/// What the status of a failed completion means.
pub(super) fn completion_error(status: c_uint, is_receive: bool) -> Error {
    Error::Failed(match status {
        IBV_WC_RETRY_EXC_ERR => return Error::PeerVanished,
        IBV_WC_LOC_LEN_ERR if is_receive => Status::ReceiveTooLong,
        IBV_WC_LOC_LEN_ERR => Status::LocalLength,
        IBV_WC_BAD_RESP_ERR => Status::BadResponse,
        IBV_WC_LOC_ACCESS_ERR => Status::LocalAccess,
        IBV_WC_REM_INV_REQ_ERR if is_receive => Status::InvalidRequest,
        IBV_WC_REM_INV_REQ_ERR => Status::RemoteInvalidRequest,
        IBV_WC_REM_ACCESS_ERR if is_receive => Status::LocalAccess,
        IBV_WC_REM_ACCESS_ERR => Status::RemoteAccess,
        IBV_WC_REM_OP_ERR => Status::RemoteOperation,
        IBV_WC_RNR_RETRY_EXC_ERR => Status::RnrRetryExceeded,
        status => Status::Device(status),
    })
}
