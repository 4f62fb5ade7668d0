//! The locks of one owner on one file, which split and merge as POSIX has it.

use std::collections::BTreeMap;

use flitfs_fs::{ByteRange, Lock, LockKind};

/// Locks by their first byte. None overlap, and no two of a kind touch.
#[derive(Default)]
pub(super) struct Ranges(BTreeMap<u64, Lock>);

impl Ranges {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Lock> {
        self.0.values().copied()
    }

    /// The parts of our locks that lie in `bounds`.
    pub(super) fn within(&self, bounds: ByteRange) -> impl Iterator<Item = Lock> {
        self.overlapping(bounds).map(move |mut held| {
            held.range.first = held.range.first.max(bounds.first);
            held.range.last = held.range.last.min(bounds.last);
            held
        })
    }

    /// A lock of ours that keeps another owner from having `wanted`.
    pub(super) fn conflict(&self, wanted: Lock) -> Option<Lock> {
        let mut held = self.overlapping(wanted.range);
        held.find(|held| held.kind == LockKind::Exclusive || wanted.kind == LockKind::Exclusive)
    }

    /// Whether clearing `range` would leave one lock more.
    pub(super) fn would_split(&self, range: ByteRange) -> bool {
        let held = self.overlapping(range).next();
        held.is_some_and(|held| held.range.first < range.first && held.range.last > range.last)
    }

    pub(super) fn set(&mut self, Lock { mut range, kind }: Lock) {
        let with_neighbours = ByteRange {
            first: range.first.saturating_sub(1),
            last: range.last.saturating_add(1),
        };
        let touching = self.overlapping(with_neighbours);
        for held in touching.filter(|held| held.kind == kind) {
            range.first = range.first.min(held.range.first);
            range.last = range.last.max(held.range.last);
        }
        self.clear(range);
        self.insert(range.first, range.last, kind);
    }

    pub(super) fn clear(&mut self, range: ByteRange) {
        for held in self.overlapping(range).collect::<Vec<_>>() {
            self.0.remove(&held.range.first);
            if held.range.first < range.first {
                self.insert(held.range.first, range.first - 1, held.kind);
            }
            if held.range.last > range.last {
                self.insert(range.last + 1, held.range.last, held.kind);
            }
        }
    }

    fn insert(&mut self, first: u64, last: u64, kind: LockKind) {
        let range = ByteRange { first, last };
        self.0.insert(first, Lock { range, kind });
    }

    /// From the last to the first.
    fn overlapping(&self, range: ByteRange) -> impl Iterator<Item = Lock> {
        let before_end = self.0.range(..=range.last).rev().map(|(_, &held)| held);
        before_end.take_while(move |held| held.range.last >= range.first)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_agree_with_a_byte_by_byte_model_at_both_ends_of_a_file() {
        let mut rng = fastrand::Rng::with_seed(4);
        for base in [0, u64::MAX - 15] {
            let (mut ranges, mut model) = (Ranges::default(), [None; 16]);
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
                    let (before, splits) = (ranges.len(), ranges.would_split(range));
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
