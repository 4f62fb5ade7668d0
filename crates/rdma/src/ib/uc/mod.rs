//! The unreliable connection (UC) service: Sends and RDMA Writes that are never repeated.
//!
//! [Messages](super::message) are cut up and put together as in RC. The sender is done with one
//! when its last packet has left. The receiver answers every fault in the same way: it abandons the
//! message in progress, keeps the receive that it would have used, and discards packets until one
//! starts a message, whatever its PSN. What an abandoned Write has placed stays.
//!
//! InfiniBand's links neither repeat packets nor overflow, but UDP does both. So a packet whose PSN
//! was passed a moment ago is discarded, and two flitfs ends use [flow control](flow_control).

mod flow_control;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Instant;

use bytes::Bytes;
use flitfs_runtime::Pool;

use self::flow_control::FlowControl;
use super::Psn;
use super::message::{Inbound, Outbound};
use super::packet::{Aeth, Credits, Operation, Packet, SendExtension, Service, Syndrome};
use super::rc::Attributes;
use crate::counters::Counters;
use crate::error::{Error, Status};
use crate::memory::MemoryTable;
use crate::work::{Completion, Memory, Segment, Work};

pub(crate) struct QueuePair {
    attributes: Attributes,
    /// Posted messages, with the IDs of those that have a completion.
    outbound: VecDeque<(Option<u64>, Outbound)>,
    /// How many packets of the oldest message have been sent.
    progress: u64,
    /// How many packets have left in all.
    sent: u64,
    flow_control: Option<FlowControl>,

    inbound: Inbound,
    /// The PSN of the newest packet that has come.
    newest: Option<Psn>,
    credits: Credits,
    owes_credits: bool,

    memory: MemoryTable,
    completions: VecDeque<Completion>,
    counters: Counters,
    error: Option<Status>,
}

impl QueuePair {
    pub(crate) fn new(attributes: Attributes, pool: Pool) -> Self {
        let Attributes {
            mtu,
            receive_bytes,
            receive_depth,
            peer_timeout,
            ..
        } = attributes;
        Self {
            attributes,
            outbound: VecDeque::new(),
            progress: 0,
            sent: 0,
            flow_control: attributes
                .credits_are_window
                .then(|| FlowControl::new(peer_timeout)),
            inbound: Inbound::new(mtu, receive_bytes, receive_depth, pool),
            newest: None,
            credits: Credits::NONE,
            owes_credits: false,
            memory: MemoryTable::default(),
            completions: VecDeque::new(),
            counters: Counters::default(),
            error: None,
        }
    }

    /// Says how many packets the link can hold for us until we next read it.
    pub(crate) fn set_receive_window(&mut self, packets: u64) {
        self.credits = Credits::within(packets);
    }

    pub(crate) fn expose(&mut self, memory: Memory) -> Result<Segment, Error> {
        self.memory.expose(memory)
    }

    pub(crate) fn post(&mut self, work: Work) {
        let (id, message) = match work {
            Work::Revoke { id, key } => {
                let buffer = self.memory.revoke(key);
                return self
                    .completions
                    .push_back(Completion::Revoked { id, buffer });
            }
            _ if self.error.is_some() => return,
            Work::Send {
                id,
                data,
                invalidate: None,
            } => (Some(id), Outbound::send(data, None)),
            Work::SendImmediate {
                id,
                data,
                immediate,
            } => {
                let extension = SendExtension::Immediate(immediate);
                (Some(id), Outbound::send(data, Some(extension)))
            }
            Work::Write { data, to } => (None, Outbound::write(data, to, None)),
            Work::WriteImmediate {
                id,
                data,
                to,
                immediate,
            } => (Some(id), Outbound::write(data, to, Some(immediate))),
            Work::Send { .. } | Work::Read { .. } | Work::Atomic { .. } => {
                (None, Err(Status::NeedsReliable))
            }
        };
        match message {
            Ok(message) => self.outbound.push_back((id, message)),
            Err(status) => self.fail(status),
        }
    }

    pub(crate) fn handle_packet(&mut self, packet: &Packet<&[u8]>, now: Instant) {
        let is_used = match packet.service {
            _ if self.error.is_some() => return,
            Service::Unreliable => self.handle_request(packet).is_some(),
            Service::Reliable => self.handle_credits(packet, now).is_some(),
        };
        self.counters.drops += u64::from(!is_used);
    }

    /// `None` if the packet is discarded.
    fn handle_request(&mut self, packet: &Packet<&[u8]>) -> Option<()> {
        self.owes_credits |= packet.ack_request && self.flow_control.is_some();
        let step = self.newest.map(|newest| packet.psn.ahead_of(newest));
        if step.is_some_and(|step| (-LATE_PACKETS_MAX..=0).contains(&step)) {
            return None;
        }
        self.newest = Some(packet.psn);
        let (Operation::Send(position, ..) | Operation::Write(position, ..)) = packet.operation
        else {
            return None;
        };
        let lacks_receive = self.inbound.lacks_receive_for(packet.operation);
        if step != Some(1) || position.starts() || lacks_receive {
            self.inbound.abandon();
        }
        if lacks_receive {
            return None;
        }
        let accepted = self
            .inbound
            .accept(packet.operation, packet.payload, &mut self.memory);
        self.completions.extend(accepted.ok()?);
        Some(())
    }

    /// `None` if the packet is discarded.
    fn handle_credits(&mut self, packet: &Packet<&[u8]>, now: Instant) -> Option<()> {
        let Operation::Acknowledge(Aeth {
            syndrome: Syndrome::Ack(credits),
            ..
        }) = packet.operation
        else {
            return None;
        };
        let next = self.attributes.send_psn + self.sent;
        let on_the_way = u64::try_from(next.previous().ahead_of(packet.psn)).ok()?;
        let passed = self.sent.checked_sub(on_the_way)?;
        self.flow_control
            .as_mut()?
            .grant(passed, credits.count()?, now);
        Some(())
    }

    pub(crate) fn handle_timeout(&mut self, now: Instant) {
        match self
            .flow_control
            .as_mut()
            .map(|flow_control| flow_control.handle_timeout(now))
        {
            Some(Err(status)) => self.fail(status),
            // Credits can be requested only in a packet, so post an empty Write.
            Some(Ok(true)) if self.outbound.is_empty() => self.post(Work::Write {
                data: Bytes::new(),
                to: Segment::EMPTY,
            }),
            _ => {}
        }
    }

    /// Moves to the error state, because the connection is over.
    pub(crate) fn flush(&mut self) {
        self.fail(Status::Flushed);
    }

    /// The next packet to send.
    pub(crate) fn poll_transmit(&mut self, now: Instant) -> Option<Packet<Bytes>> {
        self.poll_credits().or_else(|| self.poll_request(now))
    }

    fn poll_credits(&mut self) -> Option<Packet<Bytes>> {
        let psn = self
            .newest
            .filter(|_| std::mem::take(&mut self.owes_credits))?;
        let syndrome = Syndrome::Ack(self.credits);
        let operation = Operation::Acknowledge(Aeth { syndrome, msn: 0 });
        let peer_qp = self.attributes.peer_qp;
        Some(Packet::new(peer_qp, psn, operation, Bytes::new()))
    }

    fn poll_request(&mut self, now: Instant) -> Option<Packet<Bytes>> {
        let (id, message) = self.outbound.front()?;
        if self
            .flow_control
            .as_ref()
            .is_some_and(|flow_control| !flow_control.allows(self.sent))
        {
            return None;
        }
        let mtu = self.attributes.mtu;
        let psn = self.attributes.send_psn + self.sent;
        let (operation, payload) = message.packet(self.progress, mtu);
        // An empty Write carries no data, so it can only be a probe of whether the peer is alive.
        let is_probe = id.is_none() && payload.is_empty();
        self.progress += 1;
        self.sent += 1;
        if self.progress == message.packets(mtu) {
            self.completions
                .extend(id.map(|id| Completion::Sent { id }));
            self.outbound.pop_front();
            self.progress = 0;
        }
        let ack_request = self
            .flow_control
            .as_mut()
            .is_some_and(|f| f.should_request_credits(self.sent, is_probe, now));
        Some(Packet {
            ack_request,
            service: Service::Unreliable,
            ..Packet::new(self.attributes.peer_qp, psn, operation, payload)
        })
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        self.flow_control.as_ref()?.poll_timeout()
    }

    /// Taking a received message posts a new receive.
    pub(crate) fn poll_completion(&mut self) -> Option<Completion> {
        let completion = self.completions.pop_front()?;
        if completion.used_receive() {
            self.inbound.post_receive();
        }
        Some(completion)
    }

    pub(crate) fn has_completions(&self) -> bool {
        !self.completions.is_empty()
    }

    /// Whether everything posted has left.
    pub(crate) fn is_drained(&self) -> bool {
        self.outbound.is_empty()
    }

    pub(crate) fn counters(&self) -> Counters {
        self.counters
    }

    /// What moved the queue pair to the error state. No received packet can do that.
    pub(crate) fn error(&self) -> Option<Status> {
        self.error
    }

    fn fail(&mut self, cause: Status) {
        self.error.get_or_insert(cause);
        self.outbound.clear();
        self.inbound.abandon();
        self.flow_control = None;
        self.owes_credits = false;
    }
}

/// A packet further behind than this is no late copy, and may start a message like any other.
const LATE_PACKETS_MAX: i32 = 1 << 16;
