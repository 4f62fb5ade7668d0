//! What a file may hold, given what its only writer was told.

use std::ops::Range;

use bytes::Bytes;

#[derive(Default)]
pub(crate) struct Contents {
    /// Oldest first.
    writes: Vec<Write>,
}

struct Write {
    offset: usize,
    data: Bytes,
    outcome: WriteOutcome,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WriteOutcome {
    /// The write succeeded. Reads must see it while the disk's count of losses is still `losses`.
    Unsynced { losses: u64 },
    /// A sync has succeeded since.
    Durable,
    /// The write failed, or was reported lost. Any part of it may be in the file.
    Doubtful,
    /// The write has had no answer, and may yet land on top of later writes.
    Unanswered,
}

impl Contents {
    pub(crate) fn note(&mut self, offset: usize, data: Bytes) {
        let outcome = WriteOutcome::Unanswered;
        self.writes.push(Write {
            offset,
            data,
            outcome,
        });
    }

    pub(crate) fn answer(&mut self, number: usize, outcome: WriteOutcome) {
        self.writes[number].outcome = outcome;
    }

    pub(crate) fn writes(&self) -> usize {
        self.writes.len()
    }

    /// The most bytes that the file can have.
    pub(crate) fn len_max(&self) -> usize {
        self.writes.iter().map(Write::end).max().unwrap_or(0)
    }

    /// Gives the unsynced among the first `count` writes the `outcome` that a sync has reported.
    pub(crate) fn settle(&mut self, count: usize, outcome: WriteOutcome) {
        for write in &mut self.writes[..count] {
            if let WriteOutcome::Unsynced { .. } = write.outcome {
                write.outcome = outcome;
            }
        }
    }

    /// Checks the bytes `found` by a read of `range`. `losses` is the disk's count at that time, or
    /// `None` if the bytes come from the medium and not through the cache.
    pub(crate) fn check(
        &self,
        range: Range<usize>,
        found: &[u8],
        losses: Option<u64>,
    ) -> Result<(), String> {
        let is_sure = |write: &Write| match write.outcome {
            WriteOutcome::Unsynced { losses: then } => Some(then) == losses,
            outcome => outcome == WriteOutcome::Durable,
        };
        let end = range.start + found.len();
        let sure = self.writes.iter().filter(|write| is_sure(write));
        let ends = [sure.map(Write::end).max().unwrap_or(0), self.len_max()];
        let [end_min, end_max] = ends.map(|end| end.clamp(range.start, range.end));
        if !(end_min..=end_max).contains(&end) {
            return Err(format!("it ends at {end}, not in {end_min}..={end_max}"));
        }

        let edges = self.writes.iter().flat_map(|it| [it.offset, it.end()]);
        let mut edges: Vec<_> = edges.filter(|at| (range.start..end).contains(at)).collect();
        edges.extend([range.start, end]);
        edges.sort();
        edges.dedup();
        for &[from, to] in edges.array_windows() {
            let mut allowed = Vec::new();
            let mut is_covered = false;
            for write in self.writes.iter().rev() {
                if (write.offset..write.end()).contains(&from)
                    && (!is_covered || write.outcome == WriteOutcome::Unanswered)
                {
                    allowed.push(&write.data[from - write.offset..to - write.offset]);
                    is_covered |= is_sure(write);
                }
            }
            let hole = vec![0; to - from];
            allowed.extend((!is_covered).then_some(&hole[..]));
            if let Some(at) = mismatch(&found[from - range.start..to - range.start], &allowed) {
                return Err(format!("byte {} is wrong", from + at));
            }
        }
        Ok(())
    }
}

impl Write {
    fn end(&self) -> usize {
        self.offset + self.data.len()
    }
}

/// The first byte of `found` that none of the `allowed` versions has.
fn mismatch(found: &[u8], allowed: &[&[u8]]) -> Option<usize> {
    if allowed.contains(&found) {
        return None;
    }
    let half = found.len() / 2;
    if half == 0 {
        return Some(0);
    }
    let (left, right): (Vec<_>, Vec<_>) = allowed.iter().map(|it| it.split_at(half)).unzip();
    mismatch(&found[..half], &left).or_else(|| Some(half + mismatch(&found[half..], &right)?))
}
