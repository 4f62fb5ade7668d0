//! The half of a queue pair that carries out the peer's requests, once each and in order.
//!
//! Only the expected PSN is executed. An earlier one is a duplicate: it is acknowledged again, or,
//! if it is a Read, answered again from memory. A later one draws one NAK and is discarded.
//! Acknowledgements are cumulative, so only the latest is kept until the link asks for it.

use std::collections::VecDeque;

use bytes::Bytes;

use super::Attributes;
use crate::error::Status;
use crate::ib::Psn;
use crate::ib::packet::{Aeth, Credits, Operation, Packet, Position, RnrTimer, Syndrome};
use crate::memory::MemoryTable;
use crate::pool::{Buffer, Pool};
use crate::work::{Completion, Key, Segment};

pub(super) struct Responder {
    attributes: Attributes,
    pool: Pool,
    expected: Psn,
    msn: u32,
    /// The message whose first packet has come and whose last has not.
    inbound: Option<Inbound>,
    /// Receives are only counted; a buffer is taken when a message starts.
    receives_posted: usize,
    /// The latest Reads, kept so that they can be answered again.
    reads: VecDeque<Read>,
    acknowledgement: Option<(Psn, Syndrome)>,
    /// A NAK has named the expected PSN, so later packets are discarded in silence.
    nak_sent: bool,
    credits: Credits,
}

enum Inbound {
    Send { buffer: Buffer, len: usize },
    Write { rest: Segment },
}

struct Read {
    first: Psn,
    packets: u64,
    response: Option<Response>,
}

/// What remains to be sent of a Read response.
struct Response {
    psn: Psn,
    rest: Segment,
    started: bool,
    is_repeat: bool,
}

impl Responder {
    pub(super) fn new(attributes: Attributes, pool: Pool) -> Self {
        Self {
            attributes,
            pool,
            expected: attributes.receive_psn,
            msn: 0,
            inbound: None,
            receives_posted: attributes.receive_depth,
            reads: VecDeque::new(),
            acknowledgement: None,
            nak_sent: false,
            credits: Credits::NONE,
        }
    }

    pub(super) fn set_receive_window(&mut self, packets: u64) {
        if self.attributes.credits_are_window {
            self.credits = Credits::within(packets);
        }
    }

    pub(super) fn post_receive(&mut self) {
        self.receives_posted += 1;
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
            0 if self.lacks_receive_for(packet) => {
                self.nak(self.expected, Syndrome::ReceiverNotReady(RNR_TIMER));
            }
            0 => {
                return self
                    .execute(packet, memory, done)
                    .map_err(|status| self.refuse(packet.psn, status));
            }
        }
        Ok(())
    }

    fn lacks_receive_for(&self, packet: &Packet<&[u8]>) -> bool {
        self.receives_posted == 0
            && matches!(packet.operation, Operation::Send(position, _) if position.starts())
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
        match packet.operation {
            Operation::Send(position, invalidate) => {
                done.extend(self.receive(position, invalidate, packet.payload, memory)?);
            }
            Operation::Write(position, target) => {
                self.write(position, target, packet.payload, memory)?
            }
            Operation::ReadRequest(source) => return self.start_read(source, memory),
            _ => return Err(Status::InvalidRequest),
        }
        self.expected = self.expected + 1;
        self.msn = self.msn.wrapping_add(self.inbound.is_none().into());
        if must_acknowledge {
            self.ack();
        }
        Ok(())
    }

    fn receive(
        &mut self,
        position: Position,
        invalidate: Option<Key>,
        payload: &[u8],
        memory: &mut MemoryTable,
    ) -> Result<Option<Completion>, Status> {
        self.check_length(position, payload)?;
        let capacity = self.attributes.receive_bytes;
        let (mut buffer, start) = match (self.inbound.take(), position) {
            (None, Position::Only) => (self.pool.take(capacity.min(payload.len())), 0),
            (None, Position::First) => (self.pool.take(capacity), 0),
            (Some(Inbound::Send { buffer, len }), Position::Middle | Position::Last) => {
                (buffer, len)
            }
            _ => return Err(Status::InvalidRequest),
        };
        let len = start + payload.len();
        buffer
            .get_mut(start..len)
            .ok_or(Status::ReceiveTooLong)?
            .copy_from_slice(payload);
        if !position.ends() {
            self.inbound = Some(Inbound::Send { buffer, len });
            return Ok(None);
        }
        if let Some(key) = invalidate {
            memory.invalidate(key)?;
        }
        self.receives_posted -= 1;
        buffer.truncate(len);
        Ok(Some(Completion::Received {
            data: buffer.freeze(),
            invalidated: invalidate,
        }))
    }

    fn write(
        &mut self,
        position: Position,
        target: Option<Segment>,
        payload: &[u8],
        memory: &mut MemoryTable,
    ) -> Result<(), Status> {
        self.check_length(position, payload)?;
        let ((None, Some(rest)) | (Some(Inbound::Write { rest }), None)) =
            (self.inbound.take(), target)
        else {
            return Err(Status::InvalidRequest);
        };
        let len = payload.len() as u32;
        if len > rest.len || position.ends() != (len == rest.len) {
            return Err(Status::InvalidRequest);
        }
        // All that remains is checked each time: the region may have been revoked meanwhile.
        memory.write(rest, payload)?;
        if !position.ends() {
            self.inbound = Some(Inbound::Write {
                rest: rest.skip(len),
            });
        }
        Ok(())
    }

    fn check_length(&self, position: Position, payload: &[u8]) -> Result<(), Status> {
        let mtu = self.attributes.mtu.bytes();
        let least = match position {
            Position::First | Position::Middle => mtu,
            Position::Last => 1,
            Position::Only => 0,
        };
        (least..=mtu)
            .contains(&payload.len())
            .then_some(())
            .ok_or(Status::InvalidRequest)
    }

    fn start_read(&mut self, source: Segment, memory: &MemoryTable) -> Result<(), Status> {
        if self.reads.len() == self.attributes.responder_resources.into() {
            // A peer within its limit has all of the oldest response by now.
            let answered = |read: &mut Read| read.response.as_ref().is_none_or(|r| r.is_repeat);
            self.reads
                .pop_front_if(answered)
                .ok_or(Status::InvalidRequest)?;
        }
        if self.inbound.is_some() {
            return Err(Status::InvalidRequest);
        }
        memory.readable(source)?;
        let (first, packets) = (
            self.expected,
            self.attributes.mtu.packets(source.len as usize),
        );
        let response = Some(Response {
            psn: first,
            rest: source,
            started: false,
            is_repeat: false,
        });
        self.reads.push_back(Read {
            first,
            packets,
            response,
        });
        self.expected = first + packets;
        self.msn = self.msn.wrapping_add(1);
        Ok(())
    }

    fn handle_duplicate(&mut self, packet: &Packet<&[u8]>) {
        let Operation::ReadRequest(rest) = packet.operation else {
            // An acknowledgement that is already waiting covers this packet too.
            if self.acknowledgement.is_none() {
                self.ack();
            }
            return;
        };
        let (psn, packets) = (packet.psn, self.attributes.mtu.packets(rest.len as usize));
        let covers = |read: &&mut Read| {
            u64::try_from(psn.ahead_of(read.first))
                .is_ok_and(|skipped| skipped + packets <= read.packets)
        };
        if let Some(read) = self.reads.iter_mut().rfind(covers) {
            read.response = Some(Response {
                psn,
                rest,
                started: false,
                is_repeat: true,
            });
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
        for read in &mut self.reads {
            match &read.response {
                None => {}
                Some(response) if memory.readable(response.rest).is_ok() => break,
                // A duplicate can be so late that its region is rightly gone.
                Some(Response {
                    is_repeat: true, ..
                }) => read.response = None,
                &Some(Response { psn, .. }) => return Err(self.refuse(psn, Status::LocalAccess)),
            }
        }
        Ok(())
    }

    pub(super) fn is_reading(&self) -> bool {
        self.reads.iter().any(|read| read.response.is_some())
    }

    pub(super) fn poll_read_response(&mut self, memory: &MemoryTable) -> Option<Packet<Bytes>> {
        let slot = self
            .reads
            .iter_mut()
            .map(|read| &mut read.response)
            .find(|r| r.is_some())?;
        let response = slot.take()?;
        let part = response.rest.take(self.attributes.mtu.bytes() as u32);
        let position = Position::new(!response.started, part.len == response.rest.len);
        if !position.ends() {
            let (psn, rest) = (response.psn + 1, response.rest.skip(part.len));
            *slot = Some(Response {
                psn,
                rest,
                started: true,
                ..response
            });
        }
        let aeth = (position != Position::Middle).then(|| self.aeth(Syndrome::Ack(self.credits)));
        Some(self.packet(
            response.psn,
            Operation::ReadResponse(position, aeth),
            memory.readable(part).ok()?,
        ))
    }

    pub(super) fn has_acknowledgement(&self) -> bool {
        self.acknowledgement.is_some()
    }

    pub(super) fn poll_acknowledgement(&mut self) -> Option<Packet<Bytes>> {
        let (psn, mut syndrome) = self.acknowledgement.take()?;
        if let Syndrome::Ack(credits) = &mut syndrome {
            *credits = self.credits;
        }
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
        Packet {
            dest_qp: self.attributes.peer_qp,
            psn,
            ack_request: false,
            operation,
            payload,
        }
    }

    /// Abandons all but the last acknowledgement, which may say why.
    pub(super) fn stop(&mut self) {
        self.inbound = None;
        self.reads.clear();
    }
}

/// 2.56 ms.
const RNR_TIMER: RnrTimer = RnrTimer(16);
