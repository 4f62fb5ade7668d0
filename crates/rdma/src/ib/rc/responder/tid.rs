//! What OPFN and TID RDMA add to the responder.
//!
//! While a TID RDMA WRITE lacks data, only another one or a one-packet Send is carried out, and
//! only if nothing is wrong with it. Anything else is asked for again, by a NAK that waits like
//! every ordinary acknowledgement until the data is in place. So the peer sees what it would have
//! seen of a plain Write: an ACK covers all data before it, and no error overtakes any data.

use std::collections::VecDeque;
use std::time::Instant;

use bytes::Bytes;

use super::Responder;
use crate::error::Status;
use crate::ib::packet::{Operation, Packet, Position, Syndrome, Tid, TidKind};
use crate::ib::tid::opfn::{self, TidParams};
use crate::ib::tid::{TidAllocator, WriteReceiver};
use crate::memory::MemoryTable;
use crate::work::{Completion, Segment};

impl Responder {
    /// Lets the responder answer OPFN requests. With an `allocator`, it also agrees to TID RDMA.
    pub(crate) fn enable_opfn(&mut self, allocator: Option<TidAllocator>) {
        self.offers_opfn = true;
        self.writes =
            allocator.map(|allocator| Box::new(WriteReceiver::new(allocator, self.attributes.mtu)));
    }

    /// Returns the answer to an OPFN request, which replaces what an earlier one settled.
    pub(super) fn negotiate(&mut self, request: u64) -> u64 {
        self.params =
            TidParams::agree(request, self.attributes.mtu).filter(|_| self.writes.is_some());
        self.params
            .map_or(opfn::refusal(request), |_| opfn::PARAMETERS)
    }

    pub(super) fn awaits_data(&self) -> bool {
        self.writes.as_ref().is_some_and(|writes| !writes.is_idle())
    }

    /// Carries out the expected request ahead of the data before it, if that is allowed and the
    /// request is valid. Returns whether it did.
    pub(super) fn run_ahead(
        &mut self,
        packet: &Packet<&[u8]>,
        memory: &mut MemoryTable,
        done: &mut VecDeque<Completion>,
    ) -> bool {
        let may = match packet.operation {
            Operation::Send(Position::Only, _) => !self.inbound.lacks_receive_for(packet.operation),
            Operation::Tid(tid) => matches!(tid.kind, TidKind::WriteRequest(_)),
            _ => false,
        };
        may && self.execute(packet, memory, done).is_ok()
    }

    /// Returns how many PSNs the request takes.
    pub(super) fn accept_write(
        &mut self,
        target: Segment,
        memory: &MemoryTable,
    ) -> Result<u64, Status> {
        match (&mut self.writes, self.params) {
            (Some(writes), Some(params)) if self.inbound.is_idle() => {
                writes.accept(self.expected, target, params, memory)
            }
            _ => Err(Status::InvalidRequest),
        }
    }

    /// Takes data or a RESYNC, which are not in the ordinary sequence.
    pub(super) fn handle_flow(
        &mut self,
        tid: Tid,
        packet: &Packet<&[u8]>,
        memory: &mut MemoryTable,
        done: &mut VecDeque<Completion>,
    ) -> Result<(), Status> {
        match &mut self.writes {
            None => self.counters.drops += 1,
            Some(writes) if tid.kind == TidKind::Resync => writes.handle_resync(packet.psn),
            Some(writes) => return writes.handle_data(tid, packet, memory, done),
        }
        Ok(())
    }

    /// The next RESP, TID ACK or RNR NAK of a TID RDMA WRITE. It must not overtake the response to
    /// a Read.
    pub(crate) fn poll_tid(&mut self, now: Instant) -> Option<Packet<Bytes>> {
        let aeth = self.aeth(Syndrome::Ack(self.credits));
        let (psn, operation, payload) = self.writes.as_mut()?.poll_transmit(aeth, now)?;
        Some(self.packet(psn, operation, payload))
    }

    pub(crate) fn handle_timeout(&mut self, now: Instant) -> Result<(), Status> {
        let peer_timeout = self.attributes.peer_timeout;
        self.writes
            .as_mut()
            .map_or(Ok(()), |writes| writes.handle_timeout(peer_timeout, now))
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        self.writes.as_ref()?.poll_timeout()
    }
}
