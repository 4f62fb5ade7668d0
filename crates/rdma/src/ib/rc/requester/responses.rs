//! What each kind of packet from the responder means to the requester.

use std::collections::VecDeque;
use std::time::Instant;

use super::Requester;
use crate::error::Status;
use crate::ib::Psn;
use crate::ib::packet::{Operation, Packet, Syndrome};
use crate::ib::rc::send_queue::Wqe;
use crate::work::Completion;

impl Requester {
    pub(crate) fn handle_response(
        &mut self,
        packet: &Packet<&[u8]>,
        now: Instant,
        done: &mut VecDeque<Completion>,
    ) -> Result<(), Status> {
        if let Operation::Tid(header) = packet.operation {
            return self.handle_tid(header, packet, now, done);
        }
        match (self.outstanding(packet.psn), packet.operation) {
            (Some(number), Operation::Acknowledge(aeth)) => {
                return self.handle_acknowledgement(number, aeth.syndrome, now, done);
            }
            (Some(number), _) => {
                return self.handle_read_or_atomic_response(number, packet, now, done);
            }
            (None, Operation::Acknowledge(_)) => {}
            (None, _) => self.counters.drops += 1,
        }
        Ok(())
    }

    /// The number of a packet that has been sent, and neither acknowledged nor answered.
    pub(super) fn outstanding(&self, psn: Psn) -> Option<u64> {
        let ahead = psn.ahead_of(self.attributes.send_psn + self.unacknowledged);
        let number = self.unacknowledged + u64::try_from(ahead).ok()?;
        (number < self.send_max).then_some(number)
    }

    fn handle_acknowledgement(
        &mut self,
        number: u64,
        syndrome: Syndrome,
        now: Instant,
        done: &mut VecDeque<Completion>,
    ) -> Result<(), Status> {
        self.note_credits(syndrome);
        // A NAK acknowledges everything before the packet that it names.
        let end = number + u64::from(matches!(syndrome, Syndrome::Ack(_)));
        let lacks_tids = matches!(syndrome, Syndrome::ReceiverNotReady(_))
            && self.queue.find(number).is_some_and(Wqe::is_tid_write);
        // Except for a NAK for lack of TIDs, the responder acknowledges only once the earlier TID
        // RDMA data is in place.
        if let Some(tid) = self.tid.as_mut().filter(|_| !lacks_tids) {
            tid.writes.acknowledge(end, now, done);
        }
        self.acknowledge(end, now, done);
        match syndrome {
            Syndrome::ReceiverNotReady(timer) => self.handle_not_ready(lacks_tids, timer, now)?,
            Syndrome::SequenceError => self.handle_loss(),
            _ => {}
        }
        syndrome.fatal().map_or(Ok(()), Err)
    }

    pub(super) fn note_credits(&mut self, syndrome: Syndrome) {
        if let Syndrome::Ack(credits) = syndrome
            && let Some(count) = credits.count()
            && self.attributes.credits_are_window
        {
            self.peer_window = count;
        }
    }

    /// A Read response is placed by its PSN alone: after a retry, responders differ on its opcode.
    pub(super) fn handle_read_or_atomic_response(
        &mut self,
        number: u64,
        packet: &Packet<&[u8]>,
        now: Instant,
        done: &mut VecDeque<Completion>,
    ) -> Result<(), Status> {
        self.acknowledge(number, now, done);
        let is_expected = self.unacknowledged == number
            && match (packet.operation, &self.tid) {
                (Operation::Tid(header), Some(tid)) => tid.reads.expects(number, header, packet)?,
                _ => true,
            };
        if !is_expected {
            self.counters.drops += 1;
            return Ok(());
        }
        if let Operation::AtomicAcknowledge(_, original) = packet.operation {
            match self.queue.finish_atomic()? {
                Some(id) => done.push_back(Completion::Atomic { id, original }),
                None => self.handle_opfn_reply(original),
            }
            self.reads_outstanding -= 1;
        } else if self.queue.place(number, packet.payload, done)? {
            let was_tid = self
                .tid
                .as_mut()
                .is_some_and(|tid| tid.reads.finish(number));
            self.counters.tid_read_segments += u64::from(was_tid);
            self.reads_outstanding -= 1;
        }
        self.advance(number + 1, now);
        Ok(())
    }
}
