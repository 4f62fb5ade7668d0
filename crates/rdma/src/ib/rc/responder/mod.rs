//! The half of a queue pair that carries out the peer's requests, once each and in order.
//!
//! Only the expected PSN is executed. An earlier one is a duplicate: it is acknowledged again, or,
//! if it is a Read or an atomic, answered again. A later one causes one NAK and is discarded.
//! Acknowledgements are cumulative, so only the latest is kept until the link asks for it.

mod resources;
mod tid;

use std::collections::VecDeque;

use bytes::Bytes;
use flitfs_runtime::Pool;

use self::resources::{ResponderResources, ResponseSource};
use super::Attributes;
use crate::counters::Counters;
use crate::error::Status;
use crate::ib::Psn;
use crate::ib::message::Inbound;
use crate::ib::packet::{Aeth, Credits, Operation, Packet, RnrTimer, Syndrome, Tid, TidKind};
use crate::ib::tid::opfn::{self, TidParams};
use crate::ib::tid::{TidReadResponse, WriteReceiver};
use crate::memory::MemoryTable;
use crate::work::{Atomic, Completion};

pub(super) struct Responder {
    attributes: Attributes,
    expected: Psn,
    msn: u32,
    pub(super) inbound: Inbound,
    resources: ResponderResources,
    acknowledgement: Option<(Psn, Syndrome)>,
    /// A NAK has named the expected PSN, so later packets are discarded without another.
    nak_sent: bool,
    credits: Credits,
    counters: Counters,

    pub(super) offers_opfn: bool,
    /// What the peer's OPFN request settled.
    params: Option<TidParams>,
    /// `Some` if we would agree to TID RDMA.
    writes: Option<Box<WriteReceiver>>,
}

impl Responder {
    pub(super) fn new(attributes: Attributes, pool: Pool) -> Self {
        let Attributes {
            mtu,
            receive_bytes,
            receive_depth,
            ..
        } = attributes;
        Self {
            attributes,
            expected: attributes.receive_psn,
            msn: 0,
            inbound: Inbound::new(mtu, receive_bytes, receive_depth, pool),
            resources: ResponderResources::new(mtu, attributes.responder_resources.into()),
            acknowledgement: None,
            nak_sent: false,
            credits: Credits::NONE,
            counters: Counters::default(),
            offers_opfn: false,
            params: None,
            writes: None,
        }
    }

    pub(super) fn set_receive_window(&mut self, packets: u64) {
        if self.attributes.credits_are_window {
            self.credits = Credits::within(packets);
        }
    }

    pub(super) fn handle_request(
        &mut self,
        packet: &Packet<&[u8]>,
        memory: &mut MemoryTable,
        done: &mut VecDeque<Completion>,
    ) -> Result<(), Status> {
        if let Operation::Tid(tid) = packet.operation
            && matches!(tid.kind, TidKind::WriteData { .. } | TidKind::Resync)
        {
            return self.handle_flow(tid, packet, memory, done);
        }
        match packet.psn.ahead_of(self.expected) {
            ..0 => self.handle_duplicate(packet),
            1.. if self.nak_sent => {}
            1.. => self.nak(self.expected, Syndrome::SequenceError),
            0 if self.awaits_data() => {
                if self.run_ahead(packet, memory, done) {
                    return Ok(());
                } else {
                    self.nak(self.expected, Syndrome::SequenceError)
                }
            }
            0 if self.inbound.lacks_receive_for(packet.operation) => {
                self.nak(self.expected, Syndrome::ReceiverNotReady(RNR_TIMER));
            }
            0 => {
                return self
                    .execute(packet, memory, done)
                    .map_err(|status| self.refuse(packet.psn, status));
            }
        }
        self.counters.drops += 1;
        Ok(())
    }

    fn execute(
        &mut self,
        packet: &Packet<&[u8]>,
        memory: &mut MemoryTable,
        done: &mut VecDeque<Completion>,
    ) -> Result<(), Status> {
        // A NAK that has not left yet is out of date, but the peer may be waiting for an
        // acknowledgement.
        let must_acknowledge = self.acknowledgement.take().is_some() || packet.ack_request;
        self.nak_sent = false;
        let (packets, is_finished) = match packet.operation {
            Operation::Send(..) | Operation::Write(..) => {
                let completion = self
                    .inbound
                    .accept(packet.operation, packet.payload, memory)?;
                match (completion, &mut self.writes) {
                    (Some(completion), Some(writes)) => writes.complete(completion, done),
                    (completion, _) => done.extend(completion),
                }
                if must_acknowledge {
                    self.acknowledgement = Some((self.expected, Syndrome::Ack(self.credits)));
                }
                (1, self.inbound.is_idle())
            }
            Operation::Tid(Tid {
                kind: TidKind::WriteRequest(target),
                ..
            }) => (self.accept_write(target, memory)?, true),
            _ => (self.execute_read_or_atomic(packet, memory)?, true),
        };
        self.expected = self.expected + packets;
        self.msn = self.msn.wrapping_add(is_finished.into());
        Ok(())
    }

    /// Carries out a Read or an atomic. Returns how many PSNs it takes.
    fn execute_read_or_atomic(
        &mut self,
        request: &Packet<&[u8]>,
        memory: &mut MemoryTable,
    ) -> Result<u64, Status> {
        self.resources.make_room()?;
        let source = match request.operation {
            _ if !self.inbound.is_idle() => None,
            Operation::Atomic(_, opfn::ADDR, Atomic::CompareSwap { compare, .. })
                if self.offers_opfn =>
            {
                Some(ResponseSource::Atomic(self.negotiate(compare)))
            }
            Operation::Atomic(key, addr, atomic) if addr.is_multiple_of(Atomic::BYTES.into()) => {
                Some(ResponseSource::Atomic(memory.apply(key, addr, atomic)?))
            }
            _ => self.read_source(request),
        };
        let source = source.ok_or(Status::InvalidRequest)?;
        memory.readable(source.memory())?;
        self.counters.tid_read_segments += u64::from(matches!(source, ResponseSource::Tid(_)));
        Ok(self.resources.push(self.expected, source))
    }

    /// The source of the response, if `request` is a valid Read.
    fn read_source(&self, request: &Packet<&[u8]>) -> Option<ResponseSource> {
        match request.operation {
            Operation::ReadRequest(source) => Some(ResponseSource::read(source)),
            Operation::Tid(tid) => {
                TidReadResponse::new(self.params?, tid, request.payload, self.attributes.mtu)
                    .map(ResponseSource::Tid)
            }
            _ => None,
        }
    }

    fn handle_duplicate(&mut self, packet: &Packet<&[u8]>) {
        if let Some(writes) = &mut self.writes {
            writes.repeat(packet.psn);
        }
        match (self.read_source(packet), packet.operation) {
            (Some(source), _) => self.resources.repeat_read(packet.psn, source),
            (None, Operation::Atomic(..)) => self.resources.repeat_atomic(packet.psn),
            // An acknowledgement that is already waiting covers this packet too.
            _ if self.acknowledgement.is_some() => {}
            _ => {
                self.acknowledgement = Some((self.expected.previous(), Syndrome::Ack(self.credits)))
            }
        }
    }

    fn nak(&mut self, psn: Psn, syndrome: Syndrome) {
        self.acknowledgement = Some((psn, syndrome));
        self.nak_sent = true;
    }

    fn refuse(&mut self, psn: Psn, status: Status) -> Status {
        self.nak(psn, Syndrome::nak_for(status));
        status
    }

    /// Makes sure that the memory of the next Read response is still exposed.
    pub(super) fn check_reads(&mut self, memory: &MemoryTable) -> Result<(), Status> {
        self.resources
            .check(memory)
            .map_err(|psn| self.refuse(psn, Status::LocalAccess))
    }

    pub(super) fn is_responding(&self) -> bool {
        self.resources.has_pending_response()
    }

    pub(super) fn poll_response(&mut self, memory: &MemoryTable) -> Option<Packet<Bytes>> {
        let aeth = self.aeth(Syndrome::Ack(self.credits));
        let (psn, operation, payload) = self.resources.poll(aeth, memory)?;
        Some(self.packet(psn, operation, payload))
    }

    pub(super) fn has_acknowledgement(&self) -> bool {
        self.acknowledgement.is_some() && !self.awaits_data()
    }

    pub(super) fn poll_acknowledgement(&mut self) -> Option<Packet<Bytes>> {
        if self.awaits_data() {
            return None;
        }
        let (psn, mut syndrome) = self.acknowledgement.take()?;
        if let Syndrome::Ack(credits) = &mut syndrome {
            *credits = self.credits;
        }
        self.counters.rnr_naks_sent += u64::from(matches!(syndrome, Syndrome::ReceiverNotReady(_)));
        Some(self.packet(
            psn,
            Operation::Acknowledge(self.aeth(syndrome)),
            Bytes::new(),
        ))
    }

    fn aeth(&self, syndrome: Syndrome) -> Aeth {
        Aeth {
            syndrome,
            msn: self.msn,
        }
    }

    fn packet(&self, psn: Psn, operation: Operation, payload: Bytes) -> Packet<Bytes> {
        Packet::new(self.attributes.peer_qp, psn, operation, payload)
    }

    pub(super) fn counters(&self) -> Counters {
        self.counters.plus(
            self.writes
                .as_ref()
                .map(|writes| writes.counters)
                .unwrap_or_default(),
        )
    }

    /// Drops everything but the pending acknowledgement, which may tell the peer why.
    pub(super) fn stop(&mut self) {
        self.inbound.abandon();
        self.resources.clear();
        if self.awaits_data() {
            // Anything but a fatal NAK would acknowledge data that will never arrive.
            self.acknowledgement
                .take_if(|(_, syndrome)| syndrome.fatal().is_none());
        }
        if let Some(writes) = &mut self.writes {
            writes.stop();
        }
    }
}

/// 2.56 ms.
const RNR_TIMER: RnrTimer = RnrTimer(16);
