//! The requester's side of TID RDMA WRITE data: it sends each segment that the responder grants.
//!
//! As in RC, `unacknowledged <= next <= send_max` describe it, a window bounds it, and a NAK moves
//! `next` back. A timeout repeats nothing. It halts the sender, which asks by RESYNC where the
//! responder stands, and both number what is left from 0 in the next generation. So a peer that was
//! only late costs no data.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::WRITES_MAX;
use super::fence::CompletionFence;
use super::flow::Generation;
use super::list::TidList;
use super::opfn::TidParams;
use crate::counters::Counters;
use crate::error::Status;
use crate::ib::packet::{FlowStart, Packet, Syndrome, TidKind};
use crate::ib::recovery::{ACK_REQUESTS_PER_WINDOW, CongestionWindow, RttEstimator};
use crate::ib::{Mtu, Psn, Qpn};
use crate::work::Completion;

pub(crate) struct WriteSender {
    params: TidParams,
    peer_qp: Qpn,
    mtu: Mtu,
    /// Granted and not yet acknowledged, all in the one generation.
    segments: VecDeque<GrantedSegment>,
    generation: Generation,
    /// Writes that have been asked for and not wholly granted. From then on the fence counts them.
    requested: u64,
    fence: CompletionFence,

    unacknowledged: u64,
    next: u64,
    send_max: u64,
    /// The number after the last segment's.
    end: u64,
    /// The packet after the last that asked for an acknowledgement.
    ack_requested: u64,
    window: CongestionWindow,
    /// We went back and have seen no progress since.
    is_recovering: bool,

    resync: Option<Resync>,
    deadline: Option<Instant>,
    rtt: RttEstimator,
    /// The packet being timed, and when it left.
    timed: Option<(u64, Instant)>,
    /// The sum of the timeouts since the last progress.
    waited: Duration,
    pub(crate) counters: Counters,
}

struct GrantedSegment {
    /// The segment's number in the ordinary sequence.
    number: u64,
    /// The numbers of its data packets.
    numbers: Range<u64>,
    data: Bytes,
    ends_write: bool,
    list: TidList,
    flow_qp: Qpn,
}

#[derive(Clone, Copy, Eq, PartialEq)]
enum Resync {
    Due,
    Sent,
}

impl WriteSender {
    pub(crate) fn new(params: TidParams, peer_qp: Qpn, mtu: Mtu, rtt: RttEstimator) -> Self {
        Self {
            params,
            peer_qp,
            mtu,
            segments: VecDeque::new(),
            generation: Generation::default(),
            requested: 0,
            fence: CompletionFence::default(),
            unacknowledged: 0,
            next: 0,
            send_max: 0,
            end: 0,
            ack_requested: 0,
            window: CongestionWindow::new(),
            is_recovering: false,
            resync: None,
            deadline: None,
            // A needless timeout halts all data, so the margin stays wide even on a lossy link.
            rtt: rtt.without_losses(),
            timed: None,
            waited: Duration::ZERO,
            counters: Counters::default(),
        }
    }

    /// Whether every Write that was asked for has been acknowledged.
    pub(crate) fn is_idle(&self) -> bool {
        self.requested + self.fence.writes() == 0
    }

    /// Counts a new Write, if there is room for one.
    pub(crate) fn begin(&mut self) -> bool {
        let has_room = self.requested + self.fence.writes() < WRITES_MAX;
        self.requested += u64::from(has_room);
        has_room
    }

    /// Passes on a Send's completion, once the Writes before it have been acknowledged.
    pub(crate) fn complete(&mut self, completion: Completion, done: &mut VecDeque<Completion>) {
        self.fence.complete(completion, done);
    }

    /// Whether a RESP that names `start` is still valid. A RESYNC makes earlier ones wrong, and the
    /// responder sends them again after it.
    pub(crate) fn is_current(&self, start: FlowStart) -> bool {
        self.resync.is_none() && start.psn.ahead_of(self.generation.psn(self.end)) >= 0
    }

    /// Takes a current RESP, for the next segment: its ordinary `number`, its `data`, and whether
    /// it ends its Write.
    pub(crate) fn grant(
        &mut self,
        (number, data, ends_write): (u64, Bytes, bool),
        start: FlowStart,
        list: &[u8],
        now: Instant,
        done: &mut VecDeque<Completion>,
    ) -> Result<(), Status> {
        let list = TidList::parse(list, data.len() as u32, self.mtu).ok_or(Status::BadResponse)?;
        if start.psn != self.generation.psn(self.end) {
            // The responder leaves a generation unasked only when it has all of its data.
            let next = Generation::starting(start.psn, self.end);
            self.generation = next
                .filter(|_| self.send_max == self.end)
                .ok_or(Status::BadResponse)?;
            self.advance(self.end, now, done);
        }
        let numbers = self.end..self.end + list.packets();
        if !self.generation.reaches(numbers.end) {
            return Err(Status::BadResponse);
        }
        self.end = numbers.end;
        let flow_qp = start.qp;
        self.segments.push_back(GrantedSegment {
            number,
            numbers,
            data,
            ends_write,
            list,
            flow_qp,
        });
        if ends_write {
            self.requested -= 1;
            self.fence.add_write();
        }
        Ok(())
    }

    /// `room` is how many packets the peer can take.
    pub(crate) fn poll_transmit(&mut self, room: u64, now: Instant) -> Option<Packet<Bytes>> {
        if let Some(resync) = self.resync {
            return (resync == Resync::Due).then(|| self.resync_packet(now));
        }
        let number = self.next;
        let after = self.next + 1;
        let segment = self
            .segments
            .iter()
            .find(|segment| number < segment.numbers.end)?;
        let window = self.window.packets().min(room);
        let window_end = self.unacknowledged + window;
        let awaits_ack = self.ack_requested > self.unacknowledged;
        if after > window_end && awaits_ack {
            return None;
        }
        let placement = segment.list.locate(number - segment.numbers.start)?;
        let ends_segment = after == segment.numbers.end;
        let is_last = ends_segment && segment.ends_write;
        let kind = TidKind::WriteData { is_last };
        let operation = self
            .params
            .operation(Some(segment.flow_qp), placement.kdeth, kind);
        let psn = self.generation.psn(number);
        let payload = segment.data.slice(placement.range);
        // A socket buffer may hold less than a segment, so an ACK cannot always wait for its end.
        let ack_request = ends_segment
            || (after >= window_end && !awaits_ack)
            || after - self.ack_requested >= window / ACK_REQUESTS_PER_WINDOW;
        if ack_request {
            self.ack_requested = after;
        }
        if number < self.send_max {
            self.counters.retransmits += 1;
        } else if ack_request {
            self.timed.get_or_insert((number, now));
        }
        self.next = after;
        self.send_max = self.send_max.max(after);
        self.deadline
            .get_or_insert_with(|| now + self.rtt.timeout());
        Some(Packet {
            ack_request,
            ..Packet::new(self.peer_qp, psn, operation, payload)
        })
    }

    fn resync_packet(&mut self, now: Instant) -> Packet<Bytes> {
        self.resync = Some(Resync::Sent);
        self.deadline = Some(now + self.rtt.timeout());
        let operation = self.params.control(TidKind::Resync);
        Packet {
            ack_request: true,
            ..Packet::new(self.peer_qp, self.resync_psn(), operation, Bytes::new())
        }
    }

    fn resync_psn(&self) -> Psn {
        self.generation.next(0).resync_psn()
    }

    /// Takes a TID ACK of `psn`. Returns whether it showed progress. `room` is as for
    /// `poll_transmit`.
    pub(crate) fn handle_ack(
        &mut self,
        (psn, syndrome, last_good): (Psn, Syndrome, Psn),
        room: u64,
        now: Instant,
        done: &mut VecDeque<Completion>,
    ) -> Result<bool, Status> {
        let is_resync = self.resync.is_some() && psn == self.resync_psn();
        let missing = match syndrome {
            Syndrome::Ack(_) if is_resync => last_good + 1,
            Syndrome::Ack(_) if self.generation.number(psn).is_some() => psn + 1,
            Syndrome::SequenceError => psn,
            _ => return syndrome.fatal().map_or(Ok(false), Err),
        };
        let ahead = missing.ahead_of(self.generation.psn(self.unacknowledged));
        let number = match u64::try_from(ahead) {
            Ok(ahead) if self.unacknowledged + ahead <= self.send_max => {
                self.unacknowledged + ahead
            }
            _ => return Ok(false),
        };
        if is_resync {
            self.generation = self.generation.next(number);
            self.resync = None;
            self.deadline = None;
            self.is_recovering = false;
            self.rtt.reset();
        }
        self.advance(number, now, done);
        let shows_loss = is_resync || syndrome == Syndrome::SequenceError;
        if shows_loss && number < self.send_max && !self.is_recovering {
            self.window.shrink(room);
            self.next = number;
            self.ack_requested = number;
            self.timed = None;
            self.is_recovering = true;
        }
        Ok(ahead > 0 || is_resync)
    }

    /// The responder has the data of every segment before ordinary number `number`.
    pub(crate) fn acknowledge(
        &mut self,
        number: u64,
        now: Instant,
        done: &mut VecDeque<Completion>,
    ) {
        if let Some(last) = self
            .segments
            .iter()
            .rfind(|segment| segment.number < number)
        {
            self.advance(last.numbers.end.min(self.send_max), now, done);
        }
    }

    fn advance(&mut self, number: u64, now: Instant, done: &mut VecDeque<Completion>) {
        if number <= self.unacknowledged {
            return;
        }
        if let Some((_, sent)) = self.timed.take_if(|(timed, _)| *timed < number) {
            self.rtt.sample(now - sent);
        }
        self.window.grow(number - self.unacknowledged);
        self.unacknowledged = number;
        self.next = self.next.max(number);
        self.is_recovering = false;
        self.waited = Duration::ZERO;
        let is_waiting = number < self.send_max || self.resync.is_some();
        self.deadline = is_waiting.then(|| now + self.rtt.timeout());
        while let Some(segment) = self
            .segments
            .pop_front_if(|oldest| oldest.numbers.end <= number)
        {
            self.counters.tid_write_segments += 1;
            if segment.ends_write {
                done.extend(self.fence.finish_write());
            }
        }
    }

    pub(crate) fn handle_timeout(
        &mut self,
        peer_timeout: Duration,
        now: Instant,
    ) -> Result<(), Status> {
        if self.deadline.take_if(|deadline| *deadline <= now).is_some() {
            self.waited += self.rtt.timeout();
            if self.waited >= peer_timeout {
                return Err(Status::RetryExceeded);
            }
            self.rtt.back_off();
            self.timed = None;
            self.counters.tid_resyncs += u64::from(self.resync.replace(Resync::Due).is_none());
        }
        Ok(())
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        self.deadline
    }

    /// Gives up, and returns the IDs of the Writes that were wholly granted and of the Sends behind
    /// them. A Write has none.
    pub(crate) fn stop(&mut self) -> Vec<Option<u64>> {
        self.requested = 0;
        self.resync = None;
        self.deadline = None;
        self.segments.clear();
        let mut ids = Vec::new();
        while self.fence.writes() > 0 {
            ids.push(None);
            ids.extend(
                self.fence
                    .finish_write()
                    .map(|completion| match completion {
                        Completion::Sent { id } => Some(id),
                        _ => None,
                    }),
            );
        }
        ids
    }
}
