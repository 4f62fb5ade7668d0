//! The half of a queue pair that carries out the peer's requests, once each and in order.
//!
//! Only the expected PSN is executed. An earlier one is a duplicate: it is acknowledged again, or,
//! if it is a Read or an atomic, answered again. A later one draws one NAK and is discarded.
//! Acknowledgements are cumulative, so only the latest is kept until the link asks for it.

use std::collections::VecDeque;

use bytes::Bytes;

use super::Attributes;
use super::answers::{Answers, Source};
use crate::counters::Counters;
use crate::error::Status;
use crate::ib::Psn;
use crate::ib::message::Inbound;
use crate::ib::packet::{Aeth, Credits, Operation, Packet, RnrTimer, Syndrome};
use crate::memory::MemoryTable;
use crate::pool::Pool;
use crate::work::{Atomic, Completion};

pub(super) struct Responder {
    attributes: Attributes,
    expected: Psn,
    msn: u32,
    pub(super) inbound: Inbound,
    answers: Answers,
    acknowledgement: Option<(Psn, Syndrome)>,
    /// A NAK has named the expected PSN, so later packets are discarded in silence.
    nak_sent: bool,
    credits: Credits,
    pub(super) counters: Counters,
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
            answers: Answers::new(mtu, attributes.responder_resources.into()),
            acknowledgement: None,
            nak_sent: false,
            credits: Credits::NONE,
            counters: Counters::default(),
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
        match packet.psn.ahead_of(self.expected) {
            ..0 => self.handle_duplicate(packet),
            1.. if self.nak_sent => {}
            1.. => self.nak(self.expected, Syndrome::SequenceError),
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
        // A NAK that has not left yet is out of date, but the peer may be waiting to hear.
        let must_acknowledge = self.acknowledgement.take().is_some() || packet.ack_request;
        self.nak_sent = false;
        if !matches!(packet.operation, Operation::Send(..) | Operation::Write(..)) {
            return self.answer(packet.operation, memory);
        }
        done.extend(
            self.inbound
                .accept(packet.operation, packet.payload, memory)?,
        );
        self.expected = self.expected + 1;
        self.msn = self.msn.wrapping_add(self.inbound.is_idle().into());
        if must_acknowledge {
            self.ack();
        }
        Ok(())
    }

    /// Carries out a request that has a response of its own.
    fn answer(&mut self, request: Operation, memory: &mut MemoryTable) -> Result<(), Status> {
        self.answers.make_room()?;
        let source = match request {
            _ if !self.inbound.is_idle() => return Err(Status::InvalidRequest),
            Operation::ReadRequest(source) => {
                memory.readable(source).map(|_| Source::read(source))?
            }
            Operation::Atomic(key, addr, atomic) if addr.is_multiple_of(Atomic::BYTES.into()) => {
                Source::Atomic(memory.apply(key, addr, atomic)?)
            }
            _ => return Err(Status::InvalidRequest),
        };
        self.expected = self.expected + self.answers.push(self.expected, source);
        self.msn = self.msn.wrapping_add(1);
        Ok(())
    }

    fn handle_duplicate(&mut self, packet: &Packet<&[u8]>) {
        match packet.operation {
            Operation::ReadRequest(rest) => {
                self.answers.repeat_read(packet.psn, Source::read(rest))
            }
            Operation::Atomic(..) => self.answers.repeat_atomic(packet.psn),
            // An acknowledgement that is already waiting covers this packet too.
            _ if self.acknowledgement.is_some() => {}
            _ => self.ack(),
        }
    }

    fn ack(&mut self) {
        self.acknowledgement = Some((self.expected.previous(), Syndrome::Ack(self.credits)));
    }

    fn nak(&mut self, psn: Psn, syndrome: Syndrome) {
        (self.acknowledgement, self.nak_sent) = (Some((psn, syndrome)), true);
    }

    fn refuse(&mut self, psn: Psn, status: Status) -> Status {
        match status {
            Status::LocalAccess => self.nak(psn, Syndrome::AccessError),
            _ => self.nak(psn, Syndrome::InvalidRequest),
        }
        status
    }

    /// Makes sure that the memory of the next Read response is still exposed.
    pub(super) fn check_reads(&mut self, memory: &MemoryTable) -> Result<(), Status> {
        (self.answers.check(memory)).map_err(|psn| self.refuse(psn, Status::LocalAccess))
    }

    pub(super) fn is_answering(&self) -> bool {
        self.answers.is_owing()
    }

    pub(super) fn poll_answer(&mut self, memory: &MemoryTable) -> Option<Packet<Bytes>> {
        let aeth = self.aeth(Syndrome::Ack(self.credits));
        let (psn, operation, payload) = self.answers.poll(aeth, memory)?;
        Some(self.packet(psn, operation, payload))
    }

    pub(super) fn has_acknowledgement(&self) -> bool {
        self.acknowledgement.is_some()
    }

    pub(super) fn poll_acknowledgement(&mut self) -> Option<Packet<Bytes>> {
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

    /// Abandons all but the last acknowledgement, which may say why.
    pub(super) fn stop(&mut self) {
        self.inbound.abandon();
        self.answers.clear();
    }
}

/// 2.56 ms.
const RNR_TIMER: RnrTimer = RnrTimer(16);
