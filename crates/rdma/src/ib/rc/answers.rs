//! The responses that a responder owes, and what it needs to give the latest ones again.
//!
//! A repeated Read is answered from memory once more. A repeated atomic is never executed: it gets
//! the result that was saved.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::error::Status;
use crate::ib::packet::{Aeth, Operation, Position};
use crate::ib::tid::Stream;
use crate::ib::{Mtu, Psn};
use crate::memory::MemoryTable;
use crate::work::Segment;

pub(super) struct Answers {
    mtu: Mtu,
    /// How many Reads and atomics the peer may have outstanding.
    depth: usize,
    records: VecDeque<Record>,
}

struct Record {
    first: Psn,
    packets: u64,
    /// An atomic's result.
    saved: Option<u64>,
    response: Option<Response>,
}

/// What remains to be sent of a response.
struct Response {
    psn: Psn,
    source: Source,
    is_repeat: bool,
}

pub(super) enum Source {
    Read { rest: Segment, started: bool },
    Tid(Stream),
    Atomic(u64),
}

impl Source {
    pub(super) fn read(rest: Segment) -> Self {
        let started = false;
        Self::Read { rest, started }
    }

    fn packets(&self, mtu: Mtu) -> u64 {
        match self {
            Self::Tid(stream) => stream.packets(),
            _ => mtu.packets(self.memory().len as usize),
        }
    }

    pub(super) fn memory(&self) -> Segment {
        match *self {
            Self::Read { rest, .. } | Self::Tid(Stream { rest, .. }) => rest,
            Self::Atomic(_) => Segment::EMPTY,
        }
    }
}

impl Answers {
    pub(super) fn new(mtu: Mtu, depth: usize) -> Self {
        Self {
            mtu,
            depth,
            records: VecDeque::new(),
        }
    }

    /// Fails if the peer has more requests outstanding than it may.
    pub(super) fn make_room(&mut self) -> Result<(), Status> {
        if self.records.len() == self.depth {
            // A peer within its limit has all of the oldest response by now.
            let answered = |old: &mut Record| old.response.as_ref().is_none_or(|r| r.is_repeat);
            self.records
                .pop_front_if(answered)
                .ok_or(Status::InvalidRequest)?;
        }
        Ok(())
    }

    /// Follows `make_room`. Returns how many PSNs the response takes.
    pub(super) fn push(&mut self, psn: Psn, source: Source) -> u64 {
        let packets = source.packets(self.mtu);
        self.records.push_back(Record {
            first: psn,
            packets,
            saved: match source {
                Source::Atomic(original) => Some(original),
                _ => None,
            },
            response: Some(Response {
                psn,
                source,
                is_repeat: false,
            }),
        });
        packets
    }

    /// Answers a Read again, from `psn` on, if we remember it.
    pub(super) fn repeat_read(&mut self, psn: Psn, source: Source) {
        let packets = source.packets(self.mtu);
        let covers = |record: &&mut Record| {
            record.saved.is_none()
                && u64::try_from(psn.ahead_of(record.first))
                    .is_ok_and(|skipped| skipped + packets <= record.packets)
        };
        if let Some(record) = self.records.iter_mut().rfind(covers) {
            record.repeat(psn, source);
        }
    }

    pub(super) fn repeat_atomic(&mut self, psn: Psn) {
        if let Some(record) = self.records.iter_mut().rfind(|record| record.first == psn)
            && let Some(original) = record.saved
        {
            record.repeat(psn, Source::Atomic(original));
        }
    }

    /// Makes sure that the memory of the next response is still exposed, or names its PSN.
    pub(super) fn check(&mut self, memory: &MemoryTable) -> Result<(), Psn> {
        for record in &mut self.records {
            match &record.response {
                None => {}
                Some(response) if memory.readable(response.source.memory()).is_ok() => break,
                // A duplicate can be so late that its region is rightly gone.
                Some(response) if response.is_repeat => record.response = None,
                Some(response) => return Err(response.psn),
            }
        }
        Ok(())
    }

    pub(super) fn is_owing(&self) -> bool {
        self.records.iter().any(|record| record.response.is_some())
    }

    /// The next packet of the oldest response that is owed.
    pub(super) fn poll(
        &mut self,
        aeth: Aeth,
        memory: &MemoryTable,
    ) -> Option<(Psn, Operation, Bytes)> {
        let mut slots = self.records.iter_mut().map(|record| &mut record.response);
        let slot = slots.find(|slot| slot.is_some())?;
        let response = slot.as_mut()?;
        let ordinary = response.psn;
        let (psn, operation, part) = match &mut response.source {
            Source::Read { rest, started } => {
                let part = rest.take(self.mtu.bytes() as u32);
                let position = Position::new(!*started, part.len == rest.len);
                *rest = rest.skip(part.len);
                *started = true;
                let aeth = (position != Position::Middle).then_some(aeth);
                (ordinary, Operation::ReadResponse(position, aeth), part)
            }
            Source::Tid(stream) => stream.next(aeth, ordinary)?,
            Source::Atomic(original) => (
                ordinary,
                Operation::AtomicAcknowledge(aeth, *original),
                Segment::EMPTY,
            ),
        };
        response.psn = ordinary + 1;
        slot.take_if(|response| response.source.memory().len == 0);
        Some((psn, operation, memory.readable(part).ok()?))
    }

    pub(super) fn clear(&mut self) {
        self.records.clear();
    }
}

impl Record {
    fn repeat(&mut self, psn: Psn, source: Source) {
        self.response = Some(Response {
            psn,
            source,
            is_repeat: true,
        });
    }
}
