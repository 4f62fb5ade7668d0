//! The segments that one half of a queue pair is ready to receive, and their flow PSNs.
//!
//! A flow PSN is a generation of 20 bits and a sequence of 11. A generation ends when its last
//! segment does, or at a RESYNC, and whatever arrives for it later is ignored. The flow goes back
//! to the pool with that last segment. No segment is added once the sequence has run out, so even
//! a connection that is always busy has to queue again.

use std::collections::VecDeque;
use std::ops::Range;

use super::list::TidList;
use super::opfn;
use super::pool::{Resource, TidAllocator};
use crate::ib::packet::FlowStart;
use crate::ib::{Mtu, Psn, Qpn};

/// One flow and its mapped segments. `T` is what the caller keeps with each segment.
pub(super) struct Flow<T> {
    allocator: TidAllocator,
    mtu: Mtu,
    index: Option<u16>,
    pub(super) generation: Generation,
    pub(super) segments: VecDeque<MappedSegment<T>>,
    /// The number after the last segment's.
    end: u64,
}

pub(super) struct MappedSegment<T> {
    /// The numbers of its data packets.
    pub(super) numbers: Range<u64>,
    pub(super) list: TidList,
    pub(super) item: T,
}

/// Why a segment cannot be mapped yet.
pub(super) enum MapBlocked {
    /// This flow's own segments must finish first.
    Own,
    /// The pool is short. We are in its queue, which has this length.
    Pool(usize),
}

/// Turns data packets' numbers, which count from 0 and never wrap, into flow PSNs and back.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(super) struct Generation {
    number: u32,
    /// The packet with sequence 0.
    origin: u64,
}

impl<T> Flow<T> {
    pub(super) fn new(allocator: TidAllocator, mtu: Mtu) -> Self {
        Self {
            allocator,
            mtu,
            index: None,
            generation: Generation::default(),
            segments: VecDeque::new(),
            end: 0,
        }
    }

    /// Adds a segment of `len` bytes, unless there are `limit` already.
    pub(super) fn map(&mut self, len: u32, limit: usize, item: T) -> Result<(), MapBlocked> {
        let numbers = self.end..self.end + self.mtu.packets(len as usize);
        if self.segments.len() >= limit || !self.generation.reaches(numbers.end) {
            return Err(MapBlocked::Own);
        }
        if self.index.is_none() {
            self.index = self
                .allocator
                .take(Resource::Flows, 1)
                .map_err(MapBlocked::Pool)?
                .pop();
        }
        let entries = self
            .allocator
            .take(Resource::Entries, TidList::entries_for(len));
        let list = TidList::new(&entries.map_err(MapBlocked::Pool)?, len, self.mtu);
        self.end = numbers.end;
        self.segments.push_back(MappedSegment {
            numbers,
            list,
            item,
        });
        Ok(())
    }

    pub(super) fn unmap_oldest(&mut self) {
        if let Some(oldest) = self.segments.pop_front() {
            self.allocator
                .give_back(Resource::Entries, oldest.list.numbers());
            if self.segments.is_empty() {
                self.generation = self.generation.next(self.end);
            }
        }
        // Keep the flow while we are queued for entries, which are of no use without it.
        if self.segments.is_empty() && !self.allocator.is_waiting() {
            self.allocator.give_back(Resource::Flows, self.index.take());
        }
    }

    /// Gives everything back, and any place in a queue.
    pub(super) fn clear(&mut self) {
        self.allocator.stop_waiting();
        while self.index.is_some() {
            self.unmap_oldest();
        }
    }

    pub(super) fn qp(&self) -> Qpn {
        opfn::flow_qp(self.index.unwrap_or_default())
    }

    /// How to address packet `number`.
    pub(super) fn start(&self, number: u64) -> FlowStart {
        FlowStart {
            qp: self.qp(),
            psn: self.generation.psn(number),
        }
    }
}

impl<T> Drop for Flow<T> {
    fn drop(&mut self) {
        self.clear();
    }
}

impl Generation {
    /// The generation in which packet `origin` has the flow PSN `first`, if that starts a
    /// generation.
    pub(super) fn starting(first: Psn, origin: u64) -> Option<Self> {
        let number = first.value() / SEQUENCES;
        first
            .value()
            .is_multiple_of(SEQUENCES)
            .then_some(Self { number, origin })
    }

    /// The next generation, which starts with packet `origin`.
    pub(super) fn next(self, origin: u64) -> Self {
        let number = (self.number + 1) % GENERATION_RESERVED;
        Self { number, origin }
    }

    pub(super) fn psn(self, number: u64) -> Psn {
        Psn::wide(self.number * SEQUENCES) + (number - self.origin)
    }

    /// The number of the packet with `psn`. `None` for a PSN of another generation.
    pub(super) fn number(self, psn: Psn) -> Option<u64> {
        let sequence = psn.value() % SEQUENCES;
        (psn.value() / SEQUENCES == self.number && sequence != SEQUENCE_RESYNC)
            .then(|| self.origin + u64::from(sequence))
    }

    /// Whether it has a PSN for every packet before `end`.
    pub(super) fn reaches(self, end: u64) -> bool {
        end - self.origin <= SEQUENCE_RESYNC.into()
    }

    /// The PSN of the RESYNC that asks for this generation.
    pub(super) fn resync_psn(self) -> Psn {
        self.psn(self.origin).previous()
    }
}

const SEQUENCES: u32 = 1 << 11;
const SEQUENCE_RESYNC: u32 = SEQUENCES - 1;
const GENERATION_RESERVED: u32 = 0xF_FFFF;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_generation_and_the_last_sequence_are_not_for_data() {
        let last = Generation::starting(Psn::wide(0xF_FFFE << 11), 10).unwrap();
        assert_eq!(last.number(last.psn(2056)), Some(2056));
        assert_eq!(last.number(last.psn(2057)), None);
        assert!(last.reaches(2057) && !last.reaches(2058));
        let first = last.next(50);
        assert_eq!(
            (first.psn(51).value(), first.resync_psn().value()),
            (1, 0x7FFF_FFFF)
        );
        assert_eq!(first.number(last.psn(51)), None);
    }
}
