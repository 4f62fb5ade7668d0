//! What OPFN and TID RDMA add to the requester.
//!
//! To the ordinary sequence a TID RDMA WRITE is like a Read: one request, and a response for each
//! of its PSNs. The data follows on its own. Further TID RDMA WRITEs and one-packet Sends go ahead
//! of it, so that the next segments are granted before the link runs dry; both ends hold such a
//! Send's completion back. Any other request waits until the data has been acknowledged.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::{Requester, Timer};
use crate::error::Status;
use crate::ib::Mtu;
use crate::ib::packet::{FlowStart, Operation, Packet, Position, Tid, TidKind};
use crate::ib::rc::send_queue::{Wqe, WqeKind};
use crate::ib::tid::opfn::{self, TidParams};
use crate::ib::tid::{ReadRequester, TidAllocator, WriteSender};
use crate::work::{Atomic, Completion, Key, Segment};

/// The requester's TID RDMA state, once the peer has agreed to it.
pub(super) struct TidRdma {
    pub(super) params: TidParams,
    pub(super) writes: WriteSender,
    pub(super) reads: ReadRequester,
}

impl TidRdma {
    /// As [`Wqe::packet`], but `None` while the request has to wait.
    pub(super) fn packet(
        &mut self,
        request: &Wqe,
        number: u64,
        is_new: bool,
        mtu: Mtu,
    ) -> Option<(Operation, Bytes)> {
        let first = request.numbers.start;
        let must_not_pass = is_new && !self.writes.is_idle();
        match request.kind {
            WqeKind::TidWrite { to, .. } => {
                let rest = to.skip((number - first) as u32 * self.params.segment_bytes);
                let operation = self.params.control(TidKind::WriteRequest(rest));
                (!is_new || self.writes.begin()).then_some((operation, Bytes::new()))
            }
            WqeKind::Read {
                from, is_tid: true, ..
            } if !must_not_pass => self.reads.request(from, first, number),
            _ => request.packet(number, mtu).filter(|(operation, _)| {
                !must_not_pass || matches!(operation, Operation::Send(Position::Only, _))
            }),
        }
    }
}

impl Requester {
    /// Lets the requester ask for TID RDMA, once the peer shows that it supports OPFN.
    pub(crate) fn enable_tid(&mut self, allocator: TidAllocator) {
        if self.attributes.initiator_depth > 0 {
            self.allocator = Some(allocator);
            self.may_negotiate = true;
        }
    }

    pub(crate) fn handle_opfn_offer(&mut self) {
        if std::mem::take(&mut self.may_negotiate) {
            let target = Segment {
                key: Key(0),
                len: Atomic::BYTES,
                addr: opfn::ADDR,
            };
            let atomic = Atomic::CompareSwap {
                compare: opfn::PARAMETERS,
                swap: 0,
            };
            self.queue.push_atomic(None, target, atomic);
        }
    }

    pub(super) fn handle_opfn_reply(&mut self, parameters: u64) {
        let peer_qp = self.attributes.peer_qp;
        let mtu = self.attributes.mtu;
        if let (Some(allocator), Some(params)) =
            (self.allocator.take(), TidParams::agree(parameters, mtu))
        {
            self.tid = Some(Box::new(TidRdma {
                params,
                writes: WriteSender::new(params, peer_qp, mtu, self.rtt),
                reads: ReadRequester::new(params, allocator, mtu),
            }));
        }
    }

    pub(super) fn handle_tid(
        &mut self,
        header: Tid,
        packet: &Packet<&[u8]>,
        now: Instant,
        done: &mut VecDeque<Completion>,
    ) -> Result<(), Status> {
        match (header.kind, &self.tid) {
            (TidKind::WriteResponse(aeth, start), Some(tid)) if tid.writes.is_current(start) => {
                self.note_credits(aeth.syndrome);
                return self.handle_grant(start, packet, now, done);
            }
            (TidKind::ReadResponse(_, psn), Some(_))
                if let Some(number) = self.outstanding(psn) =>
            {
                return self.handle_read_or_atomic_response(number, packet, now, done);
            }
            (
                TidKind::Ack {
                    aeth, last_good, ..
                },
                Some(_),
            ) => {
                self.note_credits(aeth.syndrome);
                let ack = (packet.psn, aeth.syndrome, last_good);
                if let Some(tid) = &mut self.tid
                    && tid.writes.handle_ack(ack, self.peer_window, now, done)?
                {
                    self.note_data_progress(now);
                }
            }
            _ => self.counters.drops += 1,
        }
        Ok(())
    }

    fn handle_grant(
        &mut self,
        start: FlowStart,
        packet: &Packet<&[u8]>,
        now: Instant,
        done: &mut VecDeque<Completion>,
    ) -> Result<(), Status> {
        let number = self.outstanding(packet.psn);
        number.inspect(|&number| self.acknowledge(number, now, done));
        let (Some(number), Some(tid)) =
            (number.filter(|&n| n == self.unacknowledged), &mut self.tid)
        else {
            self.counters.drops += 1;
            return Ok(());
        };
        let (data, ends_write) = self.queue.tid_segment(number, tid.params.segment_bytes)?;
        tid.writes
            .grant((number, data, ends_write), start, packet.payload, now, done)?;
        if ends_write {
            self.queue.pop();
        }
        self.advance(number + 1, now);
        Ok(())
    }

    /// Restarts the retransmission timer. Ordinary responses wait for TID RDMA data, so they are
    /// not overdue while that data moves.
    fn note_data_progress(&mut self, now: Instant) {
        self.waited = Duration::ZERO;
        if let Timer::Retransmit(deadline) = &mut self.timer {
            *deadline = now + self.rtt.timeout();
        }
    }

    /// Frees the TID resources of our Reads for other connections, because the Reads will not be
    /// answered soon.
    ///
    /// Do not call this while the peer holds segments for a later Write of ours: those would wait
    /// for the Reads, and so for our pool, and two pools could wait for each other.
    pub(super) fn release_reads(&mut self) {
        if let Some(tid) = &mut self.tid {
            tid.reads.release();
            self.before_timeout = None;
        }
    }
}
