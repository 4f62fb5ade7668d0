//! The change attribute (RFC 8881 §5.8.1.4): a number that a file never has again once it changes.
//!
//! ctime alone will not do, because it stands still for a clock tick. But once a ctime is some
//! seconds old, no later change can share it. So:
//!
//! - A file whose ctime is old has an even number, made from that ctime alone.
//! - A file that we changed, or whose ctime is recent, is allocated an odd number that was never
//!   used before. It keeps that number until we change it again or its ctime moves.
//! - A local process that has just written may write again within the tick, and leave no trace. So
//!   a number that was allocated during the tick of a local change is provisional: it is replaced
//!   once, when the tick is over. Our own changes get no provisional number, or each client would
//!   lose its cache of all that it wrote.
//!
//! Odd numbers are remembered in a table of fixed size. Forgetting one, through eviction or a
//! restart, costs clients their cache of that file. But it never brings back a number that stood
//! for other contents, because the even number is never given out while the file can still change
//! within its tick.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use flitfs_fs::Timestamp;
use foldhash::fast::RandomState;
use parking_lot::{Mutex, MutexGuard};

use super::change::nanoseconds;

/// Computes change attributes, and remembers the odd ones.
pub(super) struct ChangeAttributes {
    shards: [Mutex<Shard>; SHARDS],
    hasher: RandomState,
    /// What the next odd number is made from: a count that is kept at or above the time in
    /// nanoseconds.
    next_odd: AtomicU64,
}

/// Records, keyed by the hash of a file's id. When `recent` is full, it replaces `older`.
#[derive(Default)]
struct Shard {
    recent: HashMap<u64, Record, RandomState>,
    older: HashMap<u64, Record, RandomState>,
}

#[derive(Clone, Copy)]
enum Record {
    /// We changed the file at this time, and nobody has asked for its change attribute since.
    Changed { at: u64 },
    /// The file was given the odd `number` while it had this `ctime`.
    Allocated {
        ctime: u64,
        number: u64,
        is_provisional: bool,
    },
}

impl ChangeAttributes {
    pub(super) fn new() -> Self {
        Self {
            shards: std::array::from_fn(|_| Mutex::default()),
            hasher: RandomState::default(),
            next_odd: AtomicU64::new(0),
        }
    }

    /// Records that we have changed the file, when the time is `now`.
    pub(super) fn note_change(&self, id: impl Hash, now: Timestamp) {
        let at = nanoseconds(now) as u64;
        let (key, mut shard) = self.shard(id);
        shard.insert(key, Record::Changed { at });
    }

    /// The change attribute of a file that has `ctime`, when the time is `now`.
    pub(super) fn get(&self, id: impl Hash, ctime: Timestamp, now: Timestamp) -> u64 {
        // A ctime without a fraction may come from a file system that keeps only whole seconds.
        let tick = match ctime.nanoseconds {
            0 => SETTLING_NANOSECONDS,
            _ => TICK_NANOSECONDS,
        };
        let ctime = nanoseconds(ctime);
        let now = nanoseconds(now);
        // A back end that keeps no times leaves them at zero.
        let is_old = ctime != 0 && ctime + SETTLING_NANOSECONDS < now;
        let is_in_tick = now <= ctime + tick;
        let ctime = ctime as u64;
        let now = now as u64;
        let (key, mut shard) = self.shard(id);
        let known = shard.recent.get(&key).or_else(|| shard.older.get(&key));
        let (number, is_provisional) = match known.copied() {
            Some(Record::Allocated {
                ctime: known_ctime,
                number,
                is_provisional,
            }) if known_ctime == ctime && (is_in_tick || !is_provisional) => {
                (number, is_provisional)
            }
            Some(Record::Changed { at }) => {
                let is_ours = ctime <= at && now <= at + TICK_NANOSECONDS as u64;
                (self.allocate(now), is_in_tick && !is_ours)
            }
            _ if is_old => return ctime << 1,
            _ => (self.allocate(now), is_in_tick),
        };
        shard.insert(
            key,
            Record::Allocated {
                ctime,
                number,
                is_provisional,
            },
        );
        number
    }

    /// Allocates an odd number. It is made from the clock, so that no earlier run of the server has
    /// used it either.
    fn allocate(&self, now: u64) -> u64 {
        self.next_odd.fetch_max(now, Relaxed);
        self.next_odd.fetch_add(1, Relaxed) << 1 | 1
    }

    fn shard(&self, id: impl Hash) -> (u64, MutexGuard<'_, Shard>) {
        let key = self.hasher.hash_one(id);
        (key, self.shards[key as usize % SHARDS].lock())
    }
}

impl Shard {
    fn insert(&mut self, key: u64, record: Record) {
        self.recent.insert(key, record);
        if self.recent.len() >= SHARD_FILES {
            self.older = std::mem::take(&mut self.recent);
        }
    }
}

const SHARDS: usize = 16;
const SHARD_FILES: usize = 3500;
/// The age at which a ctime counts as old. It exceeds the coarsest granularity of ctime, which is
/// FAT's two seconds.
const SETTLING_NANOSECONDS: i128 = 3_000_000_000;
/// How long a ctime with a fraction of a second may stand still: ten of Linux's longest ticks, as
/// the kernel's clock can fall behind on a busy host.
const TICK_NANOSECONDS: i128 = 100_000_000;

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn at(seconds: i64) -> Timestamp {
        Timestamp {
            seconds: 1_800_000_000 + seconds,
            nanoseconds: 0,
        }
    }

    #[test]
    fn the_change_attribute_moves_with_each_change_in_one_tick_and_only_then() {
        let table = ChangeAttributes::new();
        let id = 1;
        let mut seen = HashSet::new();
        for _ in 0..100 {
            table.note_change(id, at(0));
            let number = table.get(id, at(0), at(0));
            assert!(seen.insert(number));
            table.note_change(2, at(0));
            assert_eq!(table.get(id, at(0), at(60)), number);
        }
        for local_change in 1..4 {
            assert!(seen.insert(table.get(id, at(local_change), at(6))));
        }
    }

    #[test]
    fn a_number_given_out_in_the_tick_of_a_local_write_is_replaced_once() {
        let millis = |millis: u32| Timestamp {
            nanoseconds: millis * 1_000_000,
            ..at(0)
        };
        // The second file system keeps whole seconds.
        for (ctime, in_tick, after_tick) in
            [(millis(4), millis(7), millis(500)), (at(0), at(1), at(4))]
        {
            for earlier_change in [None, Some(at(-1))] {
                let table = ChangeAttributes::new();
                let id = 1;
                if let Some(time) = earlier_change {
                    table.note_change(id, time);
                }
                let first = table.get(id, ctime, ctime);
                assert_eq!(table.get(id, ctime, in_tick), first);
                let second = table.get(id, ctime, after_tick);
                assert_ne!(second, first);
                assert_eq!(table.get(id, ctime, at(60)), second);

                let seen_late = table.get(2, ctime, after_tick);
                assert_eq!(table.get(2, ctime, at(60)), seen_late);
            }
        }
    }

    #[test]
    fn a_restart_brings_no_number_back_and_leaves_quiet_files_alone() {
        let before = ChangeAttributes::new();
        let id = 1;
        let quiet = before.get(2, at(-60), at(0));
        let mut seen = HashSet::from([before.get(id, at(0), at(0))]);
        before.note_change(id, at(0));
        assert!(seen.insert(before.get(id, at(0), at(0))));
        for restart in [1, 60] {
            let after = ChangeAttributes::new();
            assert!(seen.insert(after.get(id, at(0), at(restart))));
            assert_eq!(after.get(2, at(-60), at(restart)), quiet);
        }
    }

    #[test]
    fn memory_is_bounded_and_forgetting_brings_no_number_back() {
        let table = ChangeAttributes::new();
        let id = 0u64;
        let first = table.get(id, at(0), at(0));
        table.note_change(id, at(0));
        let capacity = 2 * SHARDS * SHARD_FILES;
        (1..capacity as u64 * 3 / 2).for_each(|other| table.note_change(other, at(0)));
        let len = |shard: MutexGuard<Shard>| shard.recent.len() + shard.older.len();
        let shards = table.shards.iter();
        assert!(shards.map(|shard| len(shard.lock())).sum::<usize>() <= capacity);
        assert_ne!(table.get(id, at(0), at(60)), first);
        assert_ne!(table.get(id, at(0), at(0)), first);
    }
}
