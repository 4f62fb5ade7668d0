//! The bytes that one owner has locked, kept so that they can be reclaimed.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::LockKind;

/// Ranges that do not overlap, each as its start, its end and its kind.
#[derive(Clone, Debug, Default)]
pub(super) struct Ranges(BTreeMap<u64, (u64, LockKind)>);

impl Ranges {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Range<u64>, LockKind)> {
        let ranges = self.0.iter();
        ranges.map(|(&start, &(end, kind))| (start..end, kind))
    }

    /// Locks `range` or, with no kind, unlocks it, whatever it was before.
    pub(super) fn set(&mut self, range: Range<u64>, kind: Option<LockKind>) {
        self.cut_at(range.start);
        self.cut_at(range.end);
        self.0.extract_if(range.clone(), |_, _| true).for_each(drop);
        if let Some(kind) = kind {
            self.0.insert(range.start, (range.end, kind));
            self.join_at(range.end);
            self.join_at(range.start);
        }
    }

    fn cut_at(&mut self, offset: u64) {
        if let Some((_, (end, kind))) = self.0.range_mut(..offset).next_back()
            && *end > offset
        {
            let tail = (std::mem::replace(end, offset), *kind);
            self.0.insert(offset, tail);
        }
    }

    fn join_at(&mut self, offset: u64) {
        if let Some(&(end, kind)) = self.0.get(&offset)
            && let Some((_, before)) = self.0.range_mut(..offset).next_back()
            && *before == (offset, kind)
        {
            before.0 = end;
            self.0.remove(&offset);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_agree_with_a_lock_for_each_byte() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut ranges, mut bytes) = (Ranges::default(), [None; 24]);
        for _ in 0..2000 {
            let start = random.usize(..bytes.len());
            let end = random.usize(start + 1..=bytes.len());
            let kind = [None, Some(LockKind::Shared), Some(LockKind::Exclusive)][random.usize(..3)];
            ranges.set(start as u64..end as u64, kind);
            bytes[start..end].fill(kind);

            let mut end = 0;
            let runs = bytes.chunk_by(PartialEq::eq).filter_map(|run| {
                end += run.len() as u64;
                Some((end - run.len() as u64..end, run[0]?))
            });
            assert!(ranges.iter().eq(runs), "{ranges:?} against {bytes:?}");
        }
    }
}
