//! The responder's side of TID RDMA WRITE: it grants segments as it gets resources, and places
//! their data strictly in order.
//!
//! A request is accepted whole, so that RC can go on to the next. When the pool has nothing for a
//! segment, an RNR NAK tells the requester that we are alive, and we keep our place in the queue.
//! The RESP leaves when our turn comes, whether or not the request has been repeated by then.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::fence::CompletionFence;
use super::flow::{Flow, MapBlocked};
use super::opfn::TidParams;
use super::pool::TidAllocator;
use super::{PAGE_BYTES, WRITES_MAX};
use crate::counters::Counters;
use crate::error::Status;
use crate::ib::packet::{Aeth, Operation, Packet, RnrTimer, Syndrome, Tid, TidKind};
use crate::ib::{Mtu, Psn, Qpn};
use crate::memory::MemoryTable;
use crate::work::{Completion, Segment};

pub(crate) struct WriteReceiver {
    /// The parameters in force at the latest request. Each Write keeps the segment size that it
    /// began with.
    params: Option<TidParams>,
    /// The Writes that still have segments to grant.
    requests: VecDeque<PendingWrite>,
    flow: Flow<Grant>,
    fence: CompletionFence,

    /// The next data packet.
    expected: u64,
    /// Segments that start before this packet have had their RESP.
    responded: u64,
    /// The flow PSN before the expected one, as the last generation ended.
    last_good: Psn,
    acknowledgement: Option<TidAck>,
    /// A NAK has named the expected packet, so later ones are discarded without another.
    nak_sent: bool,
    /// Something has arrived since the last RNR NAK, so a shortage is worth another NAK.
    may_report_shortage: bool,

    /// When we next check whether data has arrived.
    check: Option<Instant>,
    /// How many checks in a row found that no data had arrived.
    silent_checks: u32,
    pub(crate) counters: Counters,
}

struct PendingWrite {
    /// The ordinary PSN of the next segment to grant.
    psn: Psn,
    rest: Segment,
    segment_bytes: u32,
}

struct Grant {
    psn: Psn,
    target: Segment,
    ends_write: bool,
}

struct TidAck {
    psn: Psn,
    /// None for an ACK.
    nak: Option<Syndrome>,
    is_resync: bool,
    segment: Psn,
    flow_qp: Qpn,
}

impl WriteReceiver {
    pub(crate) fn new(allocator: TidAllocator, mtu: Mtu) -> Self {
        Self {
            params: None,
            requests: VecDeque::new(),
            flow: Flow::new(allocator, mtu),
            fence: CompletionFence::default(),
            expected: 0,
            responded: 0,
            last_good: Psn::wide(0),
            acknowledgement: None,
            nak_sent: false,
            may_report_shortage: false,
            check: None,
            silent_checks: 0,
            counters: Counters::default(),
        }
    }

    /// Whether every Write that was accepted is in place.
    pub(crate) fn is_idle(&self) -> bool {
        self.fence.writes() == 0
    }

    /// Accepts a WRITE REQ. Returns how many ordinary PSNs it takes.
    pub(crate) fn accept(
        &mut self,
        psn: Psn,
        target: Segment,
        params: TidParams,
        memory: &MemoryTable,
    ) -> Result<u64, Status> {
        if target.len == 0
            || !target.len.is_multiple_of(PAGE_BYTES)
            || self.fence.writes() == WRITES_MAX
        {
            return Err(Status::InvalidRequest);
        }
        memory.check_write(target)?;
        let segment_bytes = params.segment_bytes;
        self.requests.push_back(PendingWrite {
            psn,
            rest: target,
            segment_bytes,
        });
        self.fence.add_write();
        self.params = Some(params);
        self.may_report_shortage = true;
        Ok(target.len.div_ceil(segment_bytes).into())
    }

    /// Passes on a message, once the Writes before it are in place.
    pub(crate) fn complete(&mut self, completion: Completion, done: &mut VecDeque<Completion>) {
        self.fence.complete(completion, done);
    }

    /// The requester went back to ordinary PSN `psn`, so it may have missed every RESP from there
    /// on.
    pub(crate) fn repeat(&mut self, psn: Psn) {
        let mut segments = self.flow.segments.iter();
        if let Some(segment) = segments.find(|segment| segment.item.psn.ahead_of(psn) >= 0) {
            self.responded = self.responded.min(segment.numbers.start);
        }
        self.may_report_shortage = true;
    }

    pub(crate) fn handle_data(
        &mut self,
        tid: Tid,
        packet: &Packet<&[u8]>,
        memory: &mut MemoryTable,
        done: &mut VecDeque<Completion>,
    ) -> Result<(), Status> {
        let number = self
            .flow
            .generation
            .number(packet.psn)
            .filter(|_| tid.qp == self.flow.qp());
        let is_expected = number == Some(self.expected);
        let Some(segment) = self.flow.segments.front().filter(|_| is_expected) else {
            self.counters.drops += 1;
            if number > Some(self.expected) && !self.nak_sent {
                self.nak_sent = true;
                self.acknowledge(
                    self.flow.generation.psn(self.expected),
                    Some(Syndrome::SequenceError),
                );
            }
            return Ok(());
        };
        let ends_segment = self.expected + 1 == segment.numbers.end;
        let ends_write = segment.item.ends_write;
        let placed = match segment.list.locate(self.expected - segment.numbers.start) {
            Some(placement) if placement.fits(tid.kdeth, packet.payload) => {
                let rest = segment.item.target.skip(placement.range.start as u32);
                memory
                    .write_checked(rest, packet.payload)
                    .map_err(Status::from)
            }
            _ => Err(Status::InvalidRequest),
        };
        placed
            .inspect_err(|&status| self.acknowledge(packet.psn, Some(Syndrome::nak_for(status))))?;

        // A NAK that has not left yet is out of date, but the peer may be waiting for an
        // acknowledgement.
        if packet.ack_request || ends_segment || self.acknowledgement.is_some() {
            self.acknowledge(packet.psn, None);
        }
        self.expected += 1;
        self.nak_sent = false;
        self.silent_checks = 0;
        if ends_segment {
            self.finish_segment(packet.psn);
            if ends_write {
                done.extend(self.fence.finish_write());
            }
        }
        Ok(())
    }

    fn finish_segment(&mut self, last: Psn) {
        self.flow.unmap_oldest();
        if self.flow.segments.is_empty() {
            self.last_good = last;
            self.check = None;
        }
        self.counters.tid_write_segments += 1;
        self.may_report_shortage = true;
    }

    /// A RESYNC for the generation that we are in already is answered, and changes nothing: it is a
    /// duplicate, or all the data had arrived.
    pub(crate) fn handle_resync(&mut self, psn: Psn) {
        let current = self.flow.generation;
        let next = self.flow.generation.next(self.expected);
        if psn == next.resync_psn() {
            self.last_good = current.psn(self.expected).previous();
            self.flow.generation = next;
            self.nak_sent = false;
        } else if psn != current.resync_psn() {
            self.counters.drops += 1;
            return;
        }
        self.responded = self.expected;
        self.acknowledge(psn, None);
    }

    fn acknowledge(&mut self, psn: Psn, nak: Option<Syndrome>) {
        let oldest = self.flow.segments.front();
        self.acknowledgement = Some(TidAck {
            psn,
            nak,
            is_resync: psn == self.flow.generation.resync_psn(),
            segment: oldest.map_or(Psn::wide(0), |segment| segment.item.psn),
            flow_qp: self.flow.qp(),
        });
    }

    /// The next RESP, TID ACK or RNR NAK. `aeth` is that of an ACK.
    pub(crate) fn poll_transmit(
        &mut self,
        aeth: Aeth,
        now: Instant,
    ) -> Option<(Psn, Operation, Bytes)> {
        let params = self.params?;
        let shortage = self.grant_segments(params.writes_max);
        if !self.flow.segments.is_empty() {
            self.check.get_or_insert_with(|| now + CHECK_INTERVAL);
        }
        // An ACK is shorter than a RESP, so it follows the RESPs and shares their GSO batch. The
        // ACK of a RESYNC goes first, because the requester ignores RESPs until it arrives.
        let is_resync = self
            .acknowledgement
            .as_ref()
            .is_some_and(|ack| ack.is_resync);
        let unanswered = self.responded.max(self.expected);
        if let Some(segment) = self
            .flow
            .segments
            .iter()
            .find(|segment| !is_resync && segment.numbers.start >= unanswered)
        {
            self.responded = segment.numbers.end;
            let kind = TidKind::WriteResponse(aeth, self.flow.start(segment.numbers.start));
            return Some((
                segment.item.psn,
                params.control(kind),
                segment.list.payload(),
            ));
        }
        let with = |syndrome| Aeth { syndrome, ..aeth };
        if let Some(ack) = self.acknowledgement.take() {
            let kind = TidKind::Ack {
                aeth: ack.nak.map_or(aeth, with),
                last_good: if is_resync {
                    self.last_good
                } else {
                    Psn::wide(0)
                },
                segment: ack.segment,
                flow_qp: ack.flow_qp,
            };
            return Some((ack.psn, params.control(kind), Bytes::new()));
        }
        let (psn, queue_len) = shortage.filter(|_| self.may_report_shortage)?;
        self.may_report_shortage = false;
        self.counters.rnr_naks_sent += 1;
        let timer = RnrTimer::at_least(WAIT_PER_CONNECTION * queue_len as u32);
        Some((
            psn,
            Operation::Acknowledge(with(Syndrome::ReceiverNotReady(timer))),
            Bytes::new(),
        ))
    }

    /// If the pool runs short: the PSN of the segment that waits, and the length of its queue.
    fn grant_segments(&mut self, limit: usize) -> Option<(Psn, usize)> {
        loop {
            let request = self.requests.front_mut()?;
            let psn = request.psn;
            let target = request.rest.take(request.segment_bytes);
            let ends_write = target.len == request.rest.len;
            match self.flow.map(
                target.len,
                limit,
                Grant {
                    psn,
                    target,
                    ends_write,
                },
            ) {
                Ok(()) if ends_write => drop(self.requests.pop_front()),
                Ok(()) => {
                    request.psn = psn + 1;
                    request.rest = request.rest.skip(target.len);
                }
                Err(MapBlocked::Own) => return None,
                Err(MapBlocked::Pool(queue_len)) => return Some((psn, queue_len)),
            }
        }
    }

    /// Fails if the peer sends no data for its granted segments. Counting checks leaves out time
    /// that this process spent stopped.
    pub(crate) fn handle_timeout(
        &mut self,
        peer_timeout: Duration,
        now: Instant,
    ) -> Result<(), Status> {
        if self.check.take_if(|check| *check <= now).is_some() {
            if CHECK_INTERVAL * self.silent_checks >= peer_timeout {
                return Err(Status::RetryExceeded);
            }
            self.silent_checks += 1;
            self.check = Some(now + CHECK_INTERVAL);
        }
        Ok(())
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        self.check
    }

    /// Drops everything but the pending acknowledgement, which may tell the peer why.
    pub(crate) fn stop(&mut self) {
        self.requests.clear();
        self.flow.clear();
        self.fence = CompletionFence::default();
        self.check = None;
    }
}

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// A guess at how long each connection in a queue keeps the others waiting.
const WAIT_PER_CONNECTION: Duration = Duration::from_millis(1);
