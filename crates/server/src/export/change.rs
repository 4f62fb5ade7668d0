//! Tells whether a change to a file was the only one between two readings of its attributes.
//!
//! NFSv3's weak cache consistency data and NFSv4's `change_info4` give a client the attributes from
//! before and after its change. The client then keeps its cache, so any other change in between
//! would stay hidden from it. We cannot lock a file as the kernel does. Instead we notice when
//! another change may have overlapped, and then do not report the pair as atomic.
//!
//! - Other calls announce their changes here, on a counter that the file shares with few others.
//! - Local processes announce nothing, but they move ctime. If ctime is within a clock tick of the
//!   start of our change, any local change was so close to ours that ctime could not have told the
//!   two apart anyway.

use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use flitfs_fs::Timestamp;
use foldhash::fast::FixedState;

/// Counts the changes to files, in a fixed number of hash buckets.
pub(super) struct ChangeTracker {
    /// The high 32 bits of a counter say how many changes ever began, and the low 32 bits how many
    /// are running.
    counters: Box<[AtomicU64]>,
    /// The seed is fixed so that a simulated run repeats exactly: replies depend on which files
    /// share a counter.
    hasher: FixedState,
}

/// A change that is under way until this is dropped.
pub(crate) struct Change<'a> {
    counter: &'a AtomicU64,
    /// The value of the counter just before this change began.
    counter_before: u64,
    began: Timestamp,
}

impl ChangeTracker {
    pub(super) fn new() -> Self {
        Self {
            counters: (0..COUNTERS).map(|_| AtomicU64::new(0)).collect(),
            hasher: FixedState::default(),
        }
    }

    pub(super) fn begin(&self, id: impl Hash) -> Change<'_> {
        let counter = &self.counters[self.hasher.hash_one(id) as usize % COUNTERS];
        Change {
            counter,
            counter_before: counter.fetch_add(BEGUN + RUNNING, SeqCst),
            began: Timestamp::now(),
        }
    }
}

impl Change<'_> {
    /// Whether no other change was running when this one began.
    pub(crate) fn is_first(&self) -> bool {
        self.counter_before.is_multiple_of(BEGUN)
    }

    /// Whether this has been the only change so far, given the file's present `ctime`.
    pub(crate) fn is_alone(&self, ctime: Timestamp) -> bool {
        self.is_first()
            && self.counter.load(SeqCst) == self.counter_before.wrapping_add(BEGUN + RUNNING)
            && nanoseconds(ctime) <= nanoseconds(self.began) + TICK_NANOSECONDS
    }
}

impl Drop for Change<'_> {
    fn drop(&mut self) {
        self.counter.fetch_sub(RUNNING, SeqCst);
    }
}

pub(super) fn nanoseconds(time: Timestamp) -> i128 {
    i128::from(time.seconds) * 1_000_000_000 + i128::from(time.nanoseconds)
}

const COUNTERS: usize = 1024;
const BEGUN: u64 = 1 << 32;
const RUNNING: u64 = 1;
/// The longest clock tick that Linux can be built with.
const TICK_NANOSECONDS: i128 = 10_000_000;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_that_overlap_are_not_alone_and_later_ones_are() {
        let changes = ChangeTracker::new();
        let id = 1;
        let outer = changes.begin(id);
        assert!(outer.is_alone(outer.began));
        assert!(!changes.begin(id).is_alone(outer.began));
        assert!(!outer.is_alone(outer.began));
        drop(outer);
        let later = changes.begin(id);
        assert!(later.is_alone(later.began));
    }

    #[test]
    fn a_late_ctime_may_be_another_process_at_work() {
        let changes = ChangeTracker::new();
        let change = changes.begin(1);
        let late = Timestamp {
            seconds: change.began.seconds + 1,
            ..change.began
        };
        assert!(!change.is_alone(late));
    }
}
