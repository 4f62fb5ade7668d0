//! The half of a queue pair that sends requests and repeats them until they are answered.
//!
//! Three packet numbers, `unacknowledged <= next <= send_max`, describe it. Recovery is go-back-N:
//! a NAK, a gap in a Read response or a timeout moves `next` back to `unacknowledged`.
//!
//! A timeout more often means a late peer than a lost packet, so it repeats just one packet. If the
//! peer then acknowledges packets that were not repeated, nothing was lost and the timeout is
//! undone. Only a NAK or a gap, which prove a loss, shrink the window for good. The requester gives
//! up after the peer timeout, and not after seven retries as hardware does.

mod responses;
mod tid;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;

use self::tid::TidRdma;
use super::Attributes;
use super::send_queue::SendQueue;
use crate::counters::Counters;
use crate::error::Status;
use crate::ib::message::Outbound;
use crate::ib::packet::{Packet, RnrTimer, SendExtension};
use crate::ib::recovery::{ACK_REQUESTS_PER_WINDOW, CongestionWindow, RttEstimator, WINDOW_MAX};
use crate::ib::tid::{TidAllocator, opfn};
use crate::work::{Atomic, Completion, Work};

pub(super) struct Requester {
    attributes: Attributes,
    pub(super) queue: SendQueue,
    /// The oldest packet that the peer has not acknowledged or answered.
    unacknowledged: u64,
    /// The packet to send next.
    next: u64,
    /// The first packet never sent.
    send_max: u64,
    reads_outstanding: u8,
    /// The packet after the last that asked for an acknowledgement.
    ack_requested: u64,

    window: CongestionWindow,
    /// How many packets the peer has room for.
    peer_window: u64,
    /// How many packets we have room for, which bounds Read responses.
    receive_window: u64,

    timer: Timer,
    rtt: RttEstimator,
    /// The packet being timed, and when it left.
    timed: Option<(u64, Instant)>,
    /// We went back and have seen no progress since, so further signs of loss refer to the same
    /// loss.
    is_recovering: bool,
    /// The window before a timeout that may yet prove needless.
    before_timeout: Option<CongestionWindow>,
    /// The sum of the timeouts since the last progress. Time that this process spent stopped does
    /// not count against the peer.
    waited: Duration,
    rnr_retries: u8,
    counters: Counters,

    /// We would use TID RDMA, and have not asked the peer yet.
    may_negotiate: bool,
    /// The allocator for TID RDMA READ, held here until the peer has answered our OPFN request.
    allocator: Option<TidAllocator>,
    tid: Option<Box<TidRdma>>,
}

#[derive(Clone, Copy)]
enum Timer {
    Off,
    Retransmit(Instant),
    ReceiverNotReady(Instant),
}

impl Requester {
    pub(super) fn new(attributes: Attributes) -> Self {
        Self {
            attributes,
            queue: SendQueue::new(attributes.mtu),
            unacknowledged: 0,
            next: 0,
            send_max: 0,
            reads_outstanding: 0,
            ack_requested: 0,
            window: CongestionWindow::new(),
            peer_window: if attributes.credits_are_window {
                PEER_WINDOW_INITIAL
            } else {
                PEER_WINDOW_ASSUMED
            },
            receive_window: WINDOW_MAX,
            timer: Timer::Off,
            rtt: RttEstimator::new(),
            timed: None,
            is_recovering: false,
            before_timeout: None,
            waited: Duration::ZERO,
            rnr_retries: 0,
            counters: Counters::default(),
            may_negotiate: false,
            allocator: None,
            tid: None,
        }
    }

    pub(super) fn set_receive_window(&mut self, packets: u64) {
        self.receive_window = packets;
    }

    pub(super) fn post(&mut self, work: Work) -> Result<(), Status> {
        let id = work.id();
        let segment_bytes = self.tid.as_ref().map(|tid| tid.params.segment_bytes);
        let message = match work {
            Work::Send {
                data, invalidate, ..
            } => Outbound::send(data, invalidate.map(SendExtension::Invalidate)),
            Work::SendImmediate {
                data, immediate, ..
            } => Outbound::send(data, Some(SendExtension::Immediate(immediate))),
            Work::WriteImmediate {
                data,
                to,
                immediate,
                ..
            } => Outbound::write(data, to, Some(immediate)),
            Work::Write { data, to } => return self.queue.push_write(data, to, segment_bytes),
            Work::Read { .. } | Work::Atomic { .. } if self.attributes.initiator_depth == 0 => {
                Err(Status::ReadsNotOffered)
            }
            Work::Read { id, into, parts } => {
                // A response comes in one burst, which nothing can slow down. Two bursts should fit
                // in our window.
                let burst = (self.receive_window / 2).clamp(1, READ_PACKETS_MAX);
                return self.queue.push_read(id, into, &parts, burst, segment_bytes);
            }
            Work::Atomic { target, .. }
                if target.len < Atomic::BYTES || target.addr == opfn::ADDR =>
            {
                Err(Status::LocalLength)
            }
            Work::Atomic { target, atomic, .. } => {
                self.queue.push_atomic(id, target, atomic);
                return Ok(());
            }
            Work::Revoke { .. } => unreachable!("revoking sends nothing"),
        };
        message.map(|message| self.queue.push_message(id, message))
    }

    pub(super) fn poll_transmit(&mut self, now: Instant) -> Option<Packet<Bytes>> {
        self.poll_request(now).or_else(|| {
            self.tid
                .as_mut()?
                .writes
                .poll_transmit(self.peer_window, now)
        })
    }

    fn poll_request(&mut self, now: Instant) -> Option<Packet<Bytes>> {
        if self.is_peer_not_ready() {
            return None;
        }
        let number = self.next;
        let is_new = self.next == self.send_max;
        let request = self.queue.find(number)?;
        let is_read = request.has_response() && !request.is_tid_write();
        let after = if request.has_response() {
            request.numbers.end
        } else {
            number + 1
        };
        let room = if is_read {
            self.receive_window
        } else {
            self.peer_window
        };
        let window = self.window.packets().min(room);
        let window_end = self.unacknowledged + window;
        // Some responders acknowledge only when asked, so a full window stops us only once we have
        // asked for an ACK.
        let awaits_ack = self.ack_requested > self.unacknowledged;
        if after > window_end && awaits_ack {
            return None;
        }
        if is_read && is_new && self.reads_outstanding == self.attributes.initiator_depth {
            return None;
        }
        let (operation, payload) = match &mut self.tid {
            Some(tid) => tid.packet(request, number, is_new, self.attributes.mtu)?,
            None => request.packet(number, self.attributes.mtu)?,
        };

        self.reads_outstanding += u8::from(is_read && is_new);
        let ack_request = request.has_response()
            || request.completes_with(number)
            || after == self.queue.end()
            || (after >= window_end && !awaits_ack)
            || after - self.ack_requested >= window / ACK_REQUESTS_PER_WINDOW;
        if ack_request {
            self.ack_requested = after;
            // Time the packet only if its ACK gives a true sample. After a timeout, the ACK may be
            // for either copy (after a NAK, the first copy was discarded). Behind a TID RDMA WRITE,
            // the ACK waits for the data.
            if (is_new || self.before_timeout.is_none()) && self.has_no_tid_writes() {
                self.timed.get_or_insert((after - 1, now));
            }
        }
        if let Timer::Off = self.timer {
            self.timer = Timer::Retransmit(now + self.rtt.timeout());
        }
        self.counters.retransmits += u64::from(!is_new);
        self.next = after;
        self.send_max = self.send_max.max(after);
        let dest_qp = self.attributes.peer_qp;
        let psn = self.attributes.send_psn + number;
        Some(Packet {
            ack_request,
            ..Packet::new(dest_qp, psn, operation, payload)
        })
    }

    /// The peer has carried out every request before `number`.
    fn acknowledge(&mut self, number: u64, now: Instant, done: &mut VecDeque<Completion>) {
        let retired = self.queue.retire(number, |completion| match &mut self.tid {
            Some(tid) => tid.writes.complete(completion, done),
            None => done.push_back(completion),
        });
        match retired {
            None => self.advance(number, now),
            Some(read) => {
                self.advance(read, now);
                // The peer is past a response that we do not have.
                if self.unacknowledged < number {
                    self.handle_loss();
                }
            }
        }
    }

    fn advance(&mut self, number: u64, now: Instant) {
        if number <= self.unacknowledged {
            return;
        }
        if number > self.next {
            self.next = number;
            if let Some(window) = self.before_timeout.take() {
                self.window = window;
                self.next = self.send_max;
            }
        } else if self.next == self.send_max {
            self.before_timeout = None;
        }
        if let Some((_, sent)) = self.timed.take_if(|(timed, _)| *timed < number) {
            self.rtt.sample(now - sent);
        }
        self.rtt.note_progress();
        self.window.grow(number - self.unacknowledged);
        self.unacknowledged = number;
        self.is_recovering = false;
        self.waited = Duration::ZERO;
        self.rnr_retries = 0;
        self.timer = if number < self.send_max {
            Timer::Retransmit(now + self.rtt.timeout())
        } else {
            Timer::Off
        };
    }

    fn handle_loss(&mut self) {
        if !self.is_recovering {
            self.rtt.note_loss();
            self.window
                .shrink(self.peer_window.max(self.receive_window));
            self.before_timeout = None;
            self.go_back();
        }
    }

    /// Handles an RNR NAK. A TID RDMA WRITE uses up no retry, because the plain Write that was
    /// posted could not fail this way.
    fn handle_not_ready(
        &mut self,
        is_tid_write: bool,
        timer: RnrTimer,
        now: Instant,
    ) -> Result<(), Status> {
        self.counters.rnr_naks_received += 1;
        if self.is_peer_not_ready() {
            return Ok(());
        }
        if !is_tid_write && self.attributes.rnr_retry != RNR_RETRY_FOR_EVER {
            if self.rnr_retries == self.attributes.rnr_retry {
                return Err(Status::RnrRetryExceeded);
            }
            self.rnr_retries += 1;
        }
        self.rtt.reset();
        self.window.restart();
        self.go_back();
        self.before_timeout = None;
        self.waited = Duration::ZERO;
        if !is_tid_write {
            self.release_reads();
        }
        self.timer = Timer::ReceiverNotReady(now + timer.duration());
        Ok(())
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) -> Result<(), Status> {
        if let Some(tid) = &mut self.tid {
            tid.writes
                .handle_timeout(self.attributes.peer_timeout, now)?;
        }
        match self.timer {
            Timer::ReceiverNotReady(deadline) if deadline <= now => {}
            Timer::Retransmit(deadline) if deadline <= now => {
                self.waited += self.rtt.timeout();
                if self.waited >= self.attributes.peer_timeout {
                    return Err(Status::RetryExceeded);
                }
                self.before_timeout.get_or_insert(self.window);
                self.window.restart();
                self.rtt.back_off();
                self.go_back();
                if self.waited >= TID_READ_HOLD_MAX && self.has_no_tid_writes() {
                    self.release_reads();
                }
            }
            _ => return Ok(()),
        }
        self.timer = Timer::Off;
        Ok(())
    }

    fn go_back(&mut self) {
        self.ack_requested = self.unacknowledged;
        self.next = self.unacknowledged;
        self.timed = None;
        self.is_recovering = true;
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        let ordinary = match self.timer {
            Timer::Off => None,
            Timer::Retransmit(deadline) | Timer::ReceiverNotReady(deadline) => Some(deadline),
        };
        let data = self.tid.as_ref().and_then(|tid| tid.writes.poll_timeout());
        ordinary.into_iter().chain(data).min()
    }

    /// Whether every packet before `number` has left since we last went back.
    pub(super) fn has_sent(&self, number: u64) -> bool {
        number <= self.next
    }

    /// Whether every packet before `number` has been acknowledged or answered.
    pub(super) fn has_finished(&self, number: u64) -> bool {
        number <= self.unacknowledged
    }

    pub(super) fn is_peer_not_ready(&self) -> bool {
        matches!(self.timer, Timer::ReceiverNotReady(_))
    }

    /// Whether everything posted has been acknowledged.
    pub(super) fn is_drained(&self) -> bool {
        self.queue.is_empty() && self.has_no_tid_writes()
    }

    fn has_no_tid_writes(&self) -> bool {
        self.tid.as_ref().is_none_or(|tid| tid.writes.is_idle())
    }

    pub(super) fn counters(&self) -> Counters {
        self.counters.plus(
            self.tid
                .as_ref()
                .map(|tid| tid.writes.counters)
                .unwrap_or_default(),
        )
    }

    /// Gives up all work, and yields its IDs in order.
    pub(super) fn stop(&mut self) -> impl Iterator<Item = Option<u64>> {
        self.timer = Timer::Off;
        self.release_reads();
        let granted = self.tid.as_mut().map(|tid| tid.writes.stop());
        granted.into_iter().flatten().chain(self.queue.drain())
    }
}

const RNR_RETRY_FOR_EVER: u8 = 7;
/// How long a silent peer may tie up TID resources that other connections could use.
const TID_READ_HOLD_MAX: Duration = Duration::from_secs(1);
const READ_PACKETS_MAX: u64 = 64;
/// A flitfs peer's window until its first ACK: what the smallest usual socket buffer holds, with
/// room to spare.
pub(crate) const PEER_WINDOW_INITIAL: u64 = 16;
/// The window of a peer that announces none: what Linux's Soft-RoCE allows itself.
pub(crate) const PEER_WINDOW_ASSUMED: u64 = 128;
