//! The byte-range locks of one owner on one file.
//!
//! As in POSIX, a new lock replaces whatever its owner held of the same bytes, and locks of one
//! kind that touch become one.

use std::ops::RangeInclusive;

use flitfs_fs::{ByteRange, Lock, LockKind};
use rangemap::RangeInclusiveMap;

/// The ranges are inclusive, because a lock to the end of the file ends at `u64::MAX`.
#[derive(Default)]
pub(super) struct LockRanges(RangeInclusiveMap<u64, LockKind>);

impl LockRanges {
    /// The number of separate locks, which is what the limits on locked ranges count.
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Lock> {
        self.0.iter().map(to_lock)
    }

    /// The parts of these locks that lie in `bounds`.
    pub(super) fn within(&self, bounds: ByteRange) -> impl Iterator<Item = Lock> {
        self.overlapping(bounds).map(move |mut held| {
            held.range.first = held.range.first.max(bounds.first);
            held.range.last = held.range.last.min(bounds.last);
            held
        })
    }

    /// The last of these locks that keeps another owner from having `wanted`.
    pub(super) fn conflict(&self, wanted: Lock) -> Option<Lock> {
        self.overlapping(wanted.range)
            .rfind(|held| held.kind == LockKind::Exclusive || wanted.kind == LockKind::Exclusive)
    }

    /// Whether one of these locks is of the same kind as `lock`, and has all its bytes.
    pub(super) fn contains(&self, lock: Lock) -> bool {
        self.within(lock.range).next() == Some(lock)
    }

    /// Whether clearing `range` would cut one lock in two.
    pub(super) fn would_split(&self, range: ByteRange) -> bool {
        let held = self.overlapping(range).next();
        held.is_some_and(|held| held.range.first < range.first && held.range.last > range.last)
    }

    pub(super) fn set(&mut self, Lock { range, kind }: Lock) {
        self.0.insert(range.first..=range.last, kind);
    }

    pub(super) fn clear(&mut self, range: ByteRange) {
        self.0.remove(range.first..=range.last);
    }

    fn overlapping(&self, range: ByteRange) -> impl DoubleEndedIterator<Item = Lock> {
        self.0.overlapping(range.first..=range.last).map(to_lock)
    }
}

fn to_lock((bytes, &kind): (&RangeInclusive<u64>, &LockKind)) -> Lock {
    let range = ByteRange {
        first: *bytes.start(),
        last: *bytes.end(),
    };
    Lock { range, kind }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_agree_with_a_byte_by_byte_model_at_both_ends_of_a_file() {
        let mut rng = fastrand::Rng::with_seed(4);
        for base in [0, u64::MAX - 15] {
            let mut ranges = LockRanges::default();
            let mut model = [None; 16];
            for _ in 0..2000 {
                let first = rng.usize(..16);
                let last = rng.usize(first..16);
                let range = ByteRange {
                    first: base + first as u64,
                    last: base + last as u64,
                };
                let kind =
                    [None, Some(LockKind::Shared), Some(LockKind::Exclusive)][rng.usize(..3)];
                if let Some(kind) = kind {
                    let mut held = model[first..=last].iter().flatten();
                    let collides = held.any(|&held| [held, kind].contains(&LockKind::Exclusive));
                    assert_eq!(ranges.conflict(Lock { range, kind }).is_some(), collides);
                    ranges.set(Lock { range, kind });
                } else {
                    let before = ranges.len();
                    let splits = ranges.would_split(range);
                    ranges.clear(range);
                    assert_eq!(ranges.len() > before, splits);
                }
                model[first..=last].fill(kind);

                let mut bytes = [None; 16];
                for Lock { range, kind } in ranges.iter() {
                    let covered = (range.first - base) as usize..=(range.last - base) as usize;
                    bytes[covered].fill(Some(kind));
                }
                assert_eq!(bytes, model);
                let runs = model.chunk_by(PartialEq::eq).filter(|run| run[0].is_some());
                assert_eq!(ranges.len(), runs.count());
            }
        }
    }
}
