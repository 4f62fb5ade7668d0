//! A reliable queue pair, and everything that the device may touch on its behalf.

use std::ffi::c_uint;
use std::mem::{self, ManuallyDrop};
use std::sync::Arc;
use std::{io, ptr};

use bytes::Bytes;
use tokio::io::unix::AsyncFd;

use super::abi::*;
use super::completion_queue::{CompletionQueue, completion_error};
use super::rings::Rings;
use super::send_queue::SendQueue;
use super::windows::Windows;
use super::{
    CmId, CompletionChannel, DeviceLimits, ProtectionDomain, QueueSizes, RegisteredRange, check,
};
use crate::device::Fabric;
use crate::error::Error;
use crate::verbs::budget::Charge;
use crate::work::{Key, Segment};

pub(in crate::verbs) struct QueuePair {
    limits: DeviceLimits,
    sizes: QueueSizes,
    inline_bytes: usize,
    post_send: Post<ibv_send_wr>,
    post_recv: Post<ibv_recv_wr>,
    receive_chain: Vec<(ibv_recv_wr, ibv_sge)>,
    batch: Vec<ibv_wc>,
    receives_posted: u64,
    receives_completed: u64,
    windows: Windows,
    in_flight: ManuallyDrop<InFlight>,
    completions: CompletionQueue,
    id: CmId,
}

// SAFETY: both libraries are thread-safe, and the pointers are to things that we own.
unsafe impl Send for QueuePair {}

/// Memory that the device may touch until the queue pair is destroyed.
struct InFlight {
    requests: SendQueue<PostedRequest>,
    rings: Rings,
}

struct PostedRequest {
    _range: Option<RegisteredRange>,
    /// Whether its bytes are in the ring.
    is_staged: bool,
    outcome: OnCompletion,
}

#[derive(Clone, Copy)]
enum OnCompletion {
    Silent,
    Sent(u64),
    Unbound(Key),
}

/// The bytes of a Send or an RDMA Write.
pub(in crate::verbs) enum Payload<'a> {
    Copy(&'a [u8]),
    InPlace(RegisteredRange),
}

pub(in crate::verbs) enum QpEvent {
    Received {
        data: Bytes,
        invalidated: Option<Key>,
    },
    Sent {
        id: u64,
    },
}

impl QueuePair {
    /// Makes the queue pair of `id`, and posts all its Receives. `charge` pays for the rings.
    pub(in crate::verbs) fn new(
        mut id: CmId,
        domain: &Arc<ProtectionDomain>,
        limits: DeviceLimits,
        mut sizes: QueueSizes,
        vector: usize,
        charge: Charge,
    ) -> io::Result<Self> {
        sizes.send_depth = sizes.send_depth.min(limits.queue_depth);
        let ops = domain.context.ops();
        let (post_send, post_recv) = ops
            .post_send
            .zip(ops.post_recv)
            .ok_or(io::ErrorKind::Unsupported)?;
        let rings = Rings::new(domain, &sizes, charge)?;
        let entries = sizes.send_depth + sizes.receive_depth;
        let completions = CompletionQueue::new(domain.clone(), entries, vector)?;
        let inline_bytes = create(&mut id, domain, &sizes, &completions)?;
        let requests = SendQueue::new();
        let mut qp = Self {
            limits,
            sizes,
            inline_bytes,
            post_send,
            post_recv,
            receive_chain: Vec::new(),
            batch: (0..BATCH_ENTRIES).map(|_| ibv_wc::default()).collect(),
            receives_posted: 0,
            receives_completed: 0,
            windows: Windows::new(domain.clone()),
            in_flight: ManuallyDrop::new(InFlight { requests, rings }),
            completions,
            id,
        };
        qp.post_receives(sizes.receive_depth)?;
        Ok(qp)
    }

    pub(in crate::verbs) fn id(&mut self) -> &mut CmId {
        &mut self.id
    }

    pub(in crate::verbs) fn limits(&self) -> &DeviceLimits {
        &self.limits
    }

    pub(in crate::verbs) fn sizes(&self) -> &QueueSizes {
        &self.sizes
    }

    /// Whether the send queue takes another request. Ask before chaining each.
    pub(in crate::verbs) fn has_room(&self) -> bool {
        self.outstanding() < self.sizes.send_depth
    }

    pub(in crate::verbs) fn outstanding(&self) -> usize {
        self.in_flight.requests.len()
    }

    pub(in crate::verbs) fn is_reading(&self) -> bool {
        self.in_flight.requests.is_reading()
    }

    /// Chains a Send, unless the ring has no room for its copy.
    pub(in crate::verbs) fn send(
        &mut self,
        id: u64,
        payload: Payload<'_>,
        invalidate: Option<Key>,
    ) -> bool {
        let request = match invalidate.filter(|_| self.limits.sends_invalidation) {
            // Soft-iWARP's driver looks for the key where an RDMA Write has it.
            Some(Key(key)) => ibv_send_wr {
                opcode: IBV_WR_SEND_WITH_INV,
                invalidate_rkey: key,
                rkey: key,
                ..ibv_send_wr::default()
            },
            None => ibv_send_wr {
                opcode: IBV_WR_SEND,
                ..ibv_send_wr::default()
            },
        };
        self.transmit(request, payload, OnCompletion::Sent(id))
    }

    /// Chains an RDMA Write to the start of `to`, unless the ring has no room for its copy.
    pub(in crate::verbs) fn write(&mut self, payload: Payload<'_>, to: Segment) -> bool {
        self.transmit(rdma(IBV_WR_RDMA_WRITE, to), payload, OnCompletion::Silent)
    }

    /// Chains an RDMA Read from the start of `from`. Without a range it reads nothing.
    pub(in crate::verbs) fn read(&mut self, into: Option<RegisteredRange>, from: Segment) {
        assert!(into.as_ref().is_none_or(|range| range.dma.is_writable()));
        let sge = into
            .as_ref()
            .map_or_else(|| self.in_flight.rings.empty_sge(), RegisteredRange::sge);
        let mut request = rdma(IBV_WR_RDMA_READ, from);
        request.num_sge = 1;
        // The caller waits for the end of its buffer, whatever is chained behind it.
        if into
            .as_ref()
            .is_some_and(|range| range.addresses.end == range.dma.addresses().end)
        {
            request.send_flags = IBV_SEND_SIGNALED;
        }
        self.push(request, sge, into, OnCompletion::Silent);
    }

    /// Sets a window aside for `range`, which it holds until the window is closed.
    pub(in crate::verbs) fn open_window(&mut self, range: RegisteredRange) -> io::Result<Key> {
        self.windows.open(range)
    }

    /// Chains the request that makes an open window's key work.
    pub(in crate::verbs) fn bind_window(&mut self, key: Key) {
        let request = self.windows.bind_request(key);
        self.push(request, ibv_sge::default(), None, OnCompletion::Silent);
    }

    /// Closes a window if the peer has invalidated it, and returns whether it has.
    pub(in crate::verbs) fn close_window(&mut self, key: Key) -> bool {
        self.windows.close(key)
    }

    /// Chains the request that invalidates a window's key. The window closes when that completes.
    pub(in crate::verbs) fn unbind_window(&mut self, key: Key) {
        let request = ibv_send_wr {
            opcode: IBV_WR_LOCAL_INV,
            invalidate_rkey: key.0,
            ..ibv_send_wr::default()
        };
        self.push(
            request,
            ibv_sge::default(),
            None,
            OnCompletion::Unbound(key),
        );
    }

    fn transmit(
        &mut self,
        mut request: ibv_send_wr,
        payload: Payload<'_>,
        outcome: OnCompletion,
    ) -> bool {
        let (sge, range) = match payload {
            Payload::InPlace(range) => (range.sge(), Some(range)),
            Payload::Copy(data) => match self.in_flight.rings.copy_in(data) {
                Some(sge) => (sge, None),
                None => return false,
            },
        };
        let is_iwarp = self.limits.fabric == Fabric::Iwarp;
        // Soft-iWARP takes no inline Send with Invalidate.
        let may_inline = !(is_iwarp && request.opcode == IBV_WR_SEND_WITH_INV);
        // To some devices an element of length 0 is one of 2 GiB.
        request.num_sge = (sge.length > 0).into();
        if may_inline && sge.length as usize <= self.inline_bytes {
            request.send_flags = IBV_SEND_INLINE;
        } else if is_iwarp {
            // Soft-iWARP lends TCP the very pages of an unsignalled request, and TCP may still
            // need them after a later request has completed.
            request.send_flags = IBV_SEND_SIGNALED;
        }
        self.push(request, sge, range, outcome);
        true
    }

    fn push(
        &mut self,
        request: ibv_send_wr,
        sge: ibv_sge,
        range: Option<RegisteredRange>,
        outcome: OnCompletion,
    ) {
        assert!(self.has_room());
        let carries_data = [IBV_WR_SEND, IBV_WR_SEND_WITH_INV, IBV_WR_RDMA_WRITE];
        let held = PostedRequest {
            is_staged: range.is_none() && carries_data.contains(&request.opcode),
            _range: range,
            outcome,
        };
        self.in_flight.requests.push(request, sge, held);
    }

    /// Hands the chain to the device.
    pub(in crate::verbs) fn post_chain(&mut self) -> io::Result<()> {
        self.in_flight
            .requests
            .post(|first| post(&self.id, self.post_send, first))
    }

    /// Posts again up to `count` Receives that have completed.
    pub(in crate::verbs) fn post_receives(&mut self, count: usize) -> io::Result<()> {
        let end = self.receives_completed + self.sizes.receive_depth as u64;
        for serial in (self.receives_posted..end).take(count) {
            let request = ibv_recv_wr {
                wr_id: RECEIVE_ID,
                num_sge: 1,
                ..ibv_recv_wr::default()
            };
            self.receive_chain
                .push((request, self.in_flight.rings.slot(serial)));
            self.receives_posted += 1;
        }
        let mut next = ptr::null_mut();
        for (request, sge) in self.receive_chain.iter_mut().rev() {
            request.next = next;
            request.sg_list = sge;
            next = request;
        }
        let result = post(&self.id, self.post_recv, next);
        self.receive_chain.clear();
        result
    }

    /// Takes all completions, and returns whether there were any. An error is final.
    pub(in crate::verbs) fn poll(
        &mut self,
        mut deliver: impl FnMut(QpEvent),
    ) -> Result<bool, Error> {
        let mut batch = mem::take(&mut self.batch);
        let result = self.poll_into(&mut batch, &mut deliver);
        self.batch = batch;
        result
    }

    fn poll_into(
        &mut self,
        batch: &mut [ibv_wc],
        deliver: &mut impl FnMut(QpEvent),
    ) -> Result<bool, Error> {
        let mut any = false;
        let mut failure = None;
        loop {
            let entries = self.completions.poll(batch)?;
            for entry in entries {
                match entry.status {
                    IBV_WC_SUCCESS if failure.is_some() && !is_receive(entry) => {}
                    IBV_WC_SUCCESS => self.complete(entry, deliver),
                    // The cause may be in one queue, and come after what the other has flushed.
                    IBV_WC_WR_FLUSH_ERR => failure = failure.or(Some(Error::Disconnected)),
                    _ if !matches!(failure, None | Some(Error::Disconnected)) => {}
                    status => failure = Some(completion_error(status, is_receive(entry))),
                }
            }
            any |= !entries.is_empty();
            if entries.len() < BATCH_ENTRIES {
                return failure.map_or(Ok(any), Err);
            }
        }
    }

    fn complete(&mut self, entry: &ibv_wc, deliver: &mut impl FnMut(QpEvent)) {
        let InFlight { requests, rings } = &mut *self.in_flight;
        if is_receive(entry) {
            // Soft-RoCE reports an invalidation with the kernel's value of the flag, which
            // libibverbs reads as IP_CSUM_OK. No reliable connection has that flag otherwise.
            // Missing the invalidation, and so invalidating the window again, crashes Linux 6.12.
            let flags = IBV_WC_WITH_INV | IBV_WC_IP_CSUM_OK;
            let invalidated = (entry.wc_flags & flags != 0).then_some(Key(entry.invalidated_rkey));
            // SAFETY: Receives complete in order, and this completion reports both the invalidation
            // and the Receive.
            let data = unsafe {
                invalidated.inspect(|&key| self.windows.invalidated(key));
                rings.copy_out(self.receives_completed, entry.byte_len as usize)
            };
            self.receives_completed += 1;
            return deliver(QpEvent::Received { data, invalidated });
        }
        while let Some(request) = requests.retire(entry.wr_id) {
            if request.is_staged {
                // SAFETY: copies are staged in the order of their one lane.
                unsafe { rings.release() };
            }
            match request.outcome {
                OnCompletion::Silent => {}
                OnCompletion::Sent(id) => deliver(QpEvent::Sent { id }),
                OnCompletion::Unbound(key) => {
                    // SAFETY: its invalidation has completed.
                    unsafe { self.windows.invalidated(key) };
                    self.windows.close(key);
                }
            }
        }
    }

    /// Registers its completion channel with the current runtime.
    pub(in crate::verbs) fn watch(&self) -> io::Result<AsyncFd<Arc<CompletionChannel>>> {
        self.completions.watch()
    }

    /// Arms the completion queue, so that the next completion makes the channel readable.
    pub(in crate::verbs) fn arm(&mut self) -> io::Result<()> {
        self.completions.arm()
    }

    pub(in crate::verbs) fn take_notifications(&mut self) -> io::Result<()> {
        self.completions.take_notifications()
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.id.disconnect();
        self.windows.clear();
        // SAFETY: we made the queue pair, and the identifier forgets it. Once it is destroyed the
        // device touches nothing in `in_flight`, and nor do we after this.
        unsafe {
            let raw = mem::take(&mut (*self.id.raw.as_ptr()).qp);
            if (self.id.library().verbs.ibv_destroy_qp)(raw) == 0 {
                ManuallyDrop::drop(&mut self.in_flight);
            }
        }
    }
}

/// Gives `id` a queue pair, and returns how many bytes it takes inline.
fn create(
    id: &mut CmId,
    domain: &ProtectionDomain,
    sizes: &QueueSizes,
    completions: &CompletionQueue,
) -> io::Result<usize> {
    let create = id.library().cm.rdma_create_qp;
    let attempt = |inline_bytes| {
        let mut attributes = ibv_qp_init_attr {
            send_cq: completions.raw.as_ptr(),
            recv_cq: completions.raw.as_ptr(),
            max_send_wr: sizes.send_depth as u32,
            max_recv_wr: sizes.receive_depth as u32,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: inline_bytes,
            qp_type: IBV_QPT_RC,
            ..ibv_qp_init_attr::default()
        };
        // SAFETY: the caller keeps the domain and the completion queue for the queue pair's life.
        check(unsafe { create(id.raw.as_ptr(), domain.raw.as_ptr(), &mut attributes) })
            .map(|()| inline_bytes.min(attributes.max_inline_data) as usize)
    };
    // No attribute gives the limit. 256 bytes hold most calls and replies that carry no data.
    attempt(256)
        .or_else(|_| attempt(64))
        .or_else(|_| attempt(0))
}

fn rdma(opcode: c_uint, remote: Segment) -> ibv_send_wr {
    ibv_send_wr {
        opcode,
        remote_addr: remote.addr,
        rkey: remote.key.0,
        ..ibv_send_wr::default()
    }
}

fn post<Wr>(id: &CmId, post: Post<Wr>, first: *mut Wr) -> io::Result<()> {
    if first.is_null() {
        return Ok(());
    }
    // SAFETY: the requests lie in one of the queue pair's chains, and the driver copies them. The
    // memory that they name is in its `in_flight` or `windows`, until they complete.
    check(unsafe { post((*id.raw.as_ptr()).qp, first, &mut ptr::null_mut()) })
}

/// The opcode of a failed completion is undefined, so only the identifier tells.
fn is_receive(entry: &ibv_wc) -> bool {
    entry.wr_id == RECEIVE_ID
}

const RECEIVE_ID: u64 = 0;
const BATCH_ENTRIES: usize = 32;
