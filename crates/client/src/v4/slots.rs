//! The slots of a session (RFC 8881 §2.10.6).
//!
//! A call holds a slot from before it is sent until it is answered. A semaphore has one permit for
//! each slot that the server wants used. A caller takes a permit, and then the lowest free slot.
//! When the server lowers its target, permits that are in use cannot be removed at once, so they
//! are counted as excess and dropped as they come back.

use std::sync::Arc;

use flitfs_nfs::v4;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

#[derive(Debug)]
pub(super) struct Slots {
    permits: Semaphore,
    table: Mutex<SlotTable>,
}

#[derive(Debug)]
struct SlotTable {
    busy: SlotSet,
    /// Each slot's last sequence number that the server took. There is one for each slot that we
    /// asked for.
    sequences: Box<[u32]>,
    /// How many slots the server has, and how many of them it wants used.
    granted: u32,
    target: u32,
    /// How many of the permits in use are to be dropped when they come back.
    excess_permits: usize,
}

/// One call's use of a slot.
pub(super) struct Slot {
    slots: Arc<Slots>,
    pub(super) id: u32,
    pub(super) sequence: u32,
    pub(super) highest_busy: u32,
}

impl Slots {
    pub(super) fn new(granted: u32, asked: u32) -> Arc<Self> {
        let asked = asked.clamp(1, SLOTS_MAX);
        let granted = granted.clamp(1, asked);
        Arc::new(Self {
            permits: Semaphore::new(granted as usize),
            table: Mutex::new(SlotTable {
                busy: SlotSet::default(),
                sequences: vec![0; asked as usize].into(),
                granted,
                target: granted,
                excess_permits: 0,
            }),
        })
    }

    pub(super) async fn take(self: &Arc<Self>) -> Slot {
        let permit = self.permits.acquire().await;
        permit.expect("the semaphore is never closed").forget();
        let mut table = self.table.lock();
        let id = table.busy.insert_lowest();
        Slot {
            slots: self.clone(),
            id,
            sequence: table.sequences[id as usize].wrapping_add(1),
            highest_busy: table.busy.highest(),
        }
    }

    /// Uses no slot above `highest` from now on.
    pub(super) fn set_target(&self, highest: u32) {
        self.retarget(&mut self.table.lock(), highest);
    }

    fn retarget(&self, table: &mut SlotTable, highest: u32) {
        let target = highest.saturating_add(1).min(table.granted);
        if target < table.target {
            let excess = (table.target - target) as usize;
            table.excess_permits += excess - self.permits.forget_permits(excess);
        } else {
            self.return_permits(table, (target - table.target) as usize);
        }
        table.target = target;
    }

    fn return_permits(&self, table: &mut SlotTable, permits: usize) {
        let dropped = permits.min(table.excess_permits);
        table.excess_permits -= dropped;
        self.permits.add_permits(permits - dropped);
    }
}

impl Slot {
    /// Takes note that the server has used up the sequence number, and of its new slot limits.
    pub(super) fn advance(&self, reply: Option<&v4::SequenceOk>) {
        let table = &mut *self.slots.table.lock();
        table.sequences[self.id as usize] = self.sequence;
        if let Some(reply) = reply {
            let granted = reply
                .highest_slot
                .saturating_add(1)
                .min(table.sequences.len() as u32);
            // Slots that the server has taken away start afresh if it gives them back.
            for id in (granted..table.granted).filter(|id| !table.busy.contains(*id)) {
                table.sequences[id as usize] = 0;
            }
            table.granted = granted;
            self.slots.retarget(table, reply.target_highest_slot);
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let table = &mut *self.slots.table.lock();
        table.busy.remove(self.id);
        self.slots.return_permits(table, 1);
    }
}

/// A bit for each slot.
#[derive(Debug, Default)]
struct SlotSet([u64; (SLOTS_MAX / u64::BITS) as usize]);

impl SlotSet {
    fn insert_lowest(&mut self) -> u32 {
        let word = self.0.iter().position(|&word| word != u64::MAX);
        let word = word.expect("there is a free slot for each permit");
        let bit = self.0[word].trailing_ones();
        self.0[word] |= 1 << bit;
        word as u32 * u64::BITS + bit
    }

    fn highest(&self) -> u32 {
        let word = self.0.iter().rposition(|&word| word != 0);
        word.map_or(0, |word| word as u32 * u64::BITS + self.0[word].ilog2())
    }

    fn contains(&self, id: u32) -> bool {
        self.0[(id / u64::BITS) as usize] & (1 << (id % u64::BITS)) != 0
    }

    fn remove(&mut self, id: u32) {
        self.0[(id / u64::BITS) as usize] &= !(1 << (id % u64::BITS));
    }
}

pub(super) const SLOTS_MAX: u32 = 256;

#[cfg(test)]
mod tests {
    use super::*;

    fn reply(highest_slot: u32, target_highest_slot: u32) -> v4::SequenceOk {
        v4::SequenceOk {
            session: [0; 16],
            sequence: 0,
            slot: 0,
            highest_slot,
            target_highest_slot,
            flags: 0,
        }
    }

    async fn take_all(slots: &Arc<Slots>) -> Vec<Slot> {
        let mut taken = Vec::new();
        while slots.permits.available_permits() > 0 {
            taken.push(slots.take().await);
        }
        taken
    }

    #[tokio::test]
    async fn the_slots_in_use_follow_the_servers_target() {
        let slots = Slots::new(8, 200);
        let mut taken = take_all(&slots).await;
        assert_eq!(taken.len(), 8);
        taken[0].advance(Some(&reply(7, 1)));
        taken.truncate(2);
        assert!(take_all(&slots).await.is_empty());
        drop(taken);

        let taken = take_all(&slots).await;
        let numbers: Vec<_> = taken.iter().map(|slot| (slot.id, slot.sequence)).collect();
        assert_eq!(numbers, [(0, 2), (1, 1)]);
        taken[0].advance(Some(&reply(u32::MAX, u32::MAX)));
        let rest = take_all(&slots).await;
        assert!(rest.iter().map(|slot| slot.id).eq(2..200));
        assert!(rest.iter().all(|slot| slot.highest_busy == slot.id));
    }

    #[tokio::test]
    async fn a_slot_that_was_taken_away_starts_afresh() {
        let slots = Slots::new(2, 2);
        take_all(&slots).await[1].advance(None);
        slots.take().await.advance(Some(&reply(0, 5)));
        assert_eq!(take_all(&slots).await.len(), 1);
        slots.take().await.advance(Some(&reply(1, 1)));
        assert_eq!(take_all(&slots).await[1].sequence, 1);
    }
}
