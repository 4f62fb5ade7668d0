//! Tells whether a change to a file was the only one between two readings of its attributes.
//!
//! A client that is given the attributes from before and after its change keeps its cache, so any
//! other change in between would stay hidden from it. We cannot lock a file as the kernel does;
//! instead we notice when we might be wrong, and then leave the earlier attributes out.
//!
//! - Other calls announce their changes here, on a counter that the file shares with few others.
//! - Local processes announce nothing, but they move ctime. If that is within a clock tick of our
//!   start, any such change was as close to ours as those that ctime cannot tell apart anyway.

use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use flitfs_fs::Timestamp;
use foldhash::fast::FixedState;

/// The changes under way in an export.
pub(super) struct ChangeTracker {
    /// Each holds how many changes ever began, above how many are running.
    counters: Box<[AtomicU64]>,
    /// Replies show which files share a counter, so a simulated run could not repeat otherwise.
    hasher: FixedState,
}

/// A change that is under way until this is dropped.
pub(crate) struct Change<'a> {
    counter: &'a AtomicU64,
    /// The counter just before this change began.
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
/// The longest tick that Linux can be built with.
const TICK_NANOSECONDS: i128 = 10_000_000;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_that_overlap_are_not_alone_and_later_ones_are() {
        let (changes, id) = (ChangeTracker::new(), 1);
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
