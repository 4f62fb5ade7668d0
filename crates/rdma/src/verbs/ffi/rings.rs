//! A connection's own registered memory: a slot for each Receive, and a ring for bytes to send.
//!
//! Short messages are copied in and out. That costs less than finding a registration for them, and
//! leaves the caller holding nothing that is pinned.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::{io, ptr, slice};

use bytes::Bytes;

use super::abi::ibv_sge;
use super::{MrAccess, ProtectionDomain, QueueSizes, Registration};
use crate::verbs::budget::Charge;

pub(super) struct Rings {
    registration: Registration,
    /// Reached only through `start`, as the device may be using other parts of it.
    _memory: Vec<u8>,
    start: usize,
    slot_bytes: usize,
    slots: usize,
    outbound: Ring,
}

impl Rings {
    pub(super) fn new(
        domain: &Arc<ProtectionDomain>,
        sizes: &QueueSizes,
        charge: Charge,
    ) -> io::Result<Self> {
        // A forked child may lack the registered pages, so they are shared with nothing else.
        let page = rustix::param::page_size();
        let mut memory = vec![0; sizes.ring_bytes().next_multiple_of(page) + page];
        let start = memory.as_mut_ptr().expose_provenance();
        let start = start.next_multiple_of(page);
        let addresses = start..start + sizes.ring_bytes();
        Ok(Self {
            registration: Registration::new(domain, addresses, MrAccess::Local, charge)?,
            _memory: memory,
            start,
            slot_bytes: sizes.receive_bytes,
            slots: sizes.receive_depth,
            outbound: Ring::new(sizes.outbound_bytes),
        })
    }

    /// The slot of the Receive with the given serial number.
    pub(super) fn slot(&self, serial: u64) -> ibv_sge {
        let index = (serial % self.slots as u64) as usize;
        let start = self.start + self.outbound.capacity + index * self.slot_bytes;
        self.registration.sge(&(start..start + self.slot_bytes))
    }

    /// # Safety
    ///
    /// The Receive must have completed, and its slot not have been posted again.
    pub(super) unsafe fn copy_out(&self, serial: u64, len: usize) -> Bytes {
        let slot = ptr::with_exposed_provenance(self.slot(serial).addr as usize);
        // SAFETY: it lies in our memory, and the caller vouches that the device has left it.
        Bytes::copy_from_slice(unsafe { slice::from_raw_parts(slot, len.min(self.slot_bytes)) })
    }

    /// Stages `data` to be sent, if there is room.
    pub(super) fn copy_in(&mut self, data: &[u8]) -> Option<ibv_sge> {
        let offset = self.outbound.allocate(data.len())?;
        let start = self.start + offset;
        let room = ptr::with_exposed_provenance_mut(start);
        // SAFETY: it lies in our memory, and no unreleased copy overlaps it.
        unsafe { ptr::copy_nonoverlapping(data.as_ptr(), room, data.len()) };
        Some(self.registration.sge(&(start..start + data.len())))
    }

    /// Frees the oldest staged copy.
    ///
    /// # Safety
    ///
    /// The device must have finished with it.
    pub(super) unsafe fn release(&mut self) {
        self.outbound.used.pop_front();
    }

    /// An empty scatter/gather element with a valid key.
    pub(super) fn empty_sge(&self) -> ibv_sge {
        self.registration.sge(&(self.start..self.start))
    }
}

/// Hands out contiguous ranges of offsets, which come back in the same order.
struct Ring {
    capacity: usize,
    used: VecDeque<Range<usize>>,
}

impl Ring {
    fn new(capacity: usize) -> Self {
        let used = VecDeque::new();
        Self { capacity, used }
    }

    fn allocate(&mut self, len: usize) -> Option<usize> {
        let len = len.max(1).next_multiple_of(CACHE_LINE_BYTES);
        let room = match self.used.front().zip(self.used.back()) {
            None => 0..self.capacity,
            Some((oldest, newest)) if newest.start < oldest.start => newest.end..oldest.start,
            Some((_, newest)) if newest.end + len <= self.capacity => newest.end..self.capacity,
            Some((oldest, _)) => 0..oldest.start,
        };
        (len <= room.len()).then(|| {
            self.used.push_back(room.start..room.start + len);
            room.start
        })
    }
}

const CACHE_LINE_BYTES: usize = 64;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_in_use_never_overlap_and_an_empty_ring_takes_all_that_fits() {
        let mut ring = Ring::new(4096);
        let mut random = fastrand::Rng::with_seed(1);
        let mut live = VecDeque::<Range<usize>>::new();
        for _ in 0..20_000 {
            let len = 4096 >> random.usize(0..8);
            let len = random.usize(..=len);
            match ring.allocate(len) {
                Some(start) => {
                    let end = start + len;
                    assert!(end <= 4096);
                    assert!(live.iter().all(|old| old.end <= start || end <= old.start));
                    live.push_back(start..end);
                }
                None => {
                    live.pop_front().expect("an empty ring refused");
                    ring.used.pop_front();
                }
            }
        }
    }
}
