//! The reliable connection (RC) service: one queue pair, made of a requester and a responder.
//!
//! Each direction has its own sequence of PSNs. The [requester] cuts posted work into
//! packets and repeats them until they are acknowledged; the [responder] carries out
//! the peer's packets strictly in order. An error in either half ends both.
//!
//! On Omni-Path each half also has its side of [TID RDMA](super::tid).

mod requester;
mod responder;
mod response_window;
mod send_queue;
#[cfg(test)]
pub(super) mod tests;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;
use flitfs_runtime::Pool;

use self::requester::Requester;
pub(crate) use self::requester::{PEER_WINDOW_ASSUMED, PEER_WINDOW_INITIAL};
use self::responder::Responder;
use self::response_window::ResponseWindow;
use super::packet::{Operation, Packet, Service};
use super::tid::{Role, TidPool, opfn};
use super::{Mtu, Psn, Qpn};
use crate::counters::Counters;
use crate::error::{Error, Status};
use crate::memory::MemoryTable;
use crate::work::{Completion, Memory, Segment, Work};

/// What the two ends agreed on, and this end's own limits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Attributes {
    pub(crate) peer_qp: Qpn,
    pub(crate) mtu: Mtu,
    pub(crate) send_psn: Psn,
    pub(crate) receive_psn: Psn,
    /// How many RDMA Read requests and atomics we may have outstanding.
    pub(crate) initiator_depth: u8,
    /// How many RDMA Read requests and atomics the peer may have outstanding.
    pub(crate) responder_resources: u8,
    /// How often we may repeat a Send that the peer was not ready for; 7 is for ever.
    pub(crate) rnr_retry: u8,
    pub(crate) peer_timeout: Duration,
    pub(crate) receive_bytes: usize,
    pub(crate) receive_depth: usize,
    /// Both ends use the credit field of an ACK to say how many packets they have room for.
    pub(crate) credits_are_window: bool,
    /// Read responses are limited by a [`ResponseWindow`], because the peer may ask for more than
    /// the path can hold. This is never set at both ends: each could then wait for an ACK that the
    /// other holds behind its own responses.
    pub(crate) paces_responses: bool,
}

/// Work that an error cut short.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct FailedWork {
    /// None for an RDMA Write.
    pub(crate) id: Option<u64>,
    pub(crate) status: Status,
}

pub(crate) struct QueuePair {
    requester: Requester,
    responder: Responder,
    response_window: Option<ResponseWindow>,
    memory: MemoryTable,
    completions: VecDeque<Completion>,
    failures: VecDeque<FailedWork>,
    error: Option<Status>,
    /// Request packets sent while the responder had an acknowledgement waiting.
    requests_before_ack: u32,
    mtu: Mtu,
    /// Packets that were for neither half.
    stray_packets: u64,
    packets_received: u64,
    longest_payload_received: usize,
}

impl QueuePair {
    pub(crate) fn new(attributes: Attributes, pool: Pool) -> Self {
        Self {
            requester: Requester::new(attributes),
            responder: Responder::new(attributes, pool),
            response_window: attributes.paces_responses.then(ResponseWindow::default),
            memory: MemoryTable::default(),
            completions: VecDeque::new(),
            failures: VecDeque::new(),
            error: None,
            requests_before_ack: 0,
            mtu: attributes.mtu,
            stray_packets: 0,
            packets_received: 0,
            longest_payload_received: 0,
        }
    }

    /// Takes part in Omni-Path feature negotiation, as queue pair `qpn` of those that share `pool`.
    /// It declines TID RDMA unless the link `supports_tid`, which only 9B does.
    pub(crate) fn enable_opfn(&mut self, pool: &TidPool, qpn: Qpn, supports_tid: bool) {
        let supports_tid = supports_tid && opfn::supports_mtu(self.mtu);
        self.responder
            .enable_opfn(supports_tid.then(|| pool.allocator(qpn, Role::Responder)));
        if supports_tid {
            self.requester
                .enable_tid(pool.allocator(qpn, Role::Requester));
        }
    }

    /// Says how many packets the link can hold for us until we next read it.
    pub(crate) fn set_receive_window(&mut self, packets: u64) {
        self.requester.set_receive_window(packets);
        self.responder.set_receive_window(packets);
    }

    pub(crate) fn expose(&mut self, memory: Memory) -> Result<Segment, Error> {
        self.memory.expose(memory)
    }

    pub(crate) fn post(&mut self, work: Work) {
        // Revoking works even after an error, because the caller may still take a message that the
        // region served.
        if let Work::Revoke { id, key } = work {
            let buffer = self.memory.revoke(key);
            return self
                .completions
                .push_back(Completion::Revoked { id, buffer });
        }
        let id = work.id();
        let outcome = match self.error {
            Some(_) => Err(Status::Flushed),
            None => self.requester.post(work),
        };
        if let Err(status) = outcome {
            self.fail(status, Status::Flushed);
            self.failures.push_back(FailedWork { id, status });
        }
    }

    pub(crate) fn handle_packet(&mut self, packet: &Packet<&[u8]>, now: Instant) {
        if self.error.is_some() {
            return;
        }
        let is_foreign =
            matches!(packet.operation, Operation::Tid(tid) if !opfn::has_our_job_key(tid.kdeth));
        if is_foreign || packet.service != Service::Reliable {
            self.stray_packets += 1;
            return;
        }
        self.packets_received += 1;
        self.longest_payload_received = self.longest_payload_received.max(packet.payload.len());
        if packet.offers_opfn {
            self.requester.handle_opfn_offer();
        }
        let done = &mut self.completions;
        if packet.operation.is_response() {
            if let Err(status) = self.requester.handle_response(packet, now, done) {
                self.fail(status, status);
            }
        } else if let Err(status) = self
            .responder
            .handle_request(packet, &mut self.memory, done)
        {
            self.fail(status, Status::Flushed);
        }
    }

    pub(crate) fn handle_timeout(&mut self, now: Instant) {
        if let Err(status) = self.requester.handle_timeout(now) {
            self.fail(status, status);
        } else if let Err(status) = self.responder.handle_timeout(now) {
            self.fail(status, Status::Flushed);
        }
    }

    /// Moves to the error state, because the connection is over.
    pub(crate) fn flush(&mut self) {
        self.fail(Status::Flushed, Status::Flushed);
    }

    /// The next packet to send.
    pub(crate) fn poll_transmit(&mut self, now: Instant) -> Option<Packet<Bytes>> {
        let mut packet = self.next_packet(now)?;
        packet.offers_opfn =
            self.responder.offers_opfn && !matches!(packet.operation, Operation::Tid(_));
        Some(packet)
    }

    fn next_packet(&mut self, now: Instant) -> Option<Packet<Bytes>> {
        if let Err(status) = self.responder.check_reads(&self.memory) {
            self.fail(status, Status::Flushed);
        }
        // An ACK that overtook a Read response would tell the peer that the response was lost.
        if self.responder.is_responding() {
            return self.poll_while_responding(now);
        }
        if let Some(packet) = self.responder.poll_tid(now) {
            return Some(packet);
        }
        // An ACK is the shortest packet, and a GSO batch of equal packets can end with a shorter
        // one at no cost. So a few requests go before the ACK.
        let has_ack = self.responder.has_acknowledgement();
        if (!has_ack || self.requests_before_ack < REQUESTS_BEFORE_ACK_MAX)
            && let Some(packet) = self.requester.poll_transmit(now)
        {
            self.requests_before_ack += u32::from(has_ack);
            return Some(packet);
        }
        self.requests_before_ack = 0;
        self.responder.poll_acknowledgement()
    }

    fn poll_while_responding(&mut self, now: Instant) -> Option<Packet<Bytes>> {
        if let Some(response_window) = &mut self.response_window {
            let is_open = response_window.is_open(&self.requester);
            if !is_open || response_window.has_marker_to_send(&self.requester) {
                let request = self.requester.poll_transmit(now);
                if request.is_some() || !is_open {
                    return request;
                }
            }
            response_window.count(&mut self.requester);
        }
        self.responder.poll_response(&self.memory)
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        self.requester
            .poll_timeout()
            .into_iter()
            .chain(self.responder.poll_timeout())
            .min()
    }

    /// The successful completions, and then the failed work. Taking a received message posts a new
    /// receive.
    pub(crate) fn poll_completion(&mut self) -> Option<Result<Completion, FailedWork>> {
        let Some(completion) = self.completions.pop_front() else {
            return self.failures.pop_front().map(Err);
        };
        if completion.used_receive() {
            self.responder.inbound.post_receive();
        }
        Some(Ok(completion))
    }

    pub(crate) fn has_completions(&self) -> bool {
        !self.completions.is_empty()
    }

    /// Whether the peer has begun a Send or a Write, and owes the rest.
    pub(crate) fn is_in_mid_message(&self) -> bool {
        self.error.is_none() && !self.responder.inbound.is_idle()
    }

    /// Whether everything posted has been acknowledged.
    pub(crate) fn is_drained(&self) -> bool {
        self.requester.is_drained()
    }

    pub(crate) fn counters(&self) -> Counters {
        let mut counters = self.requester.counters().plus(self.responder.counters());
        counters.drops += self.stray_packets;
        counters.packets_received = self.packets_received;
        counters.longest_payload_received = self.longest_payload_received;
        counters
    }

    /// What moved the queue pair to the error state.
    pub(crate) fn error(&self) -> Option<Status> {
        self.error
    }

    /// Moves to the error state. Fails the oldest request with the status `oldest`, and flushes the
    /// rest.
    fn fail(&mut self, cause: Status, oldest: Status) {
        self.error.get_or_insert(cause);
        self.responder.stop();
        let mut status = oldest;
        for id in self.requester.stop() {
            self.failures.push_back(FailedWork { id, status });
            status = Status::Flushed;
        }
    }
}

const REQUESTS_BEFORE_ACK_MAX: u32 = 32;
