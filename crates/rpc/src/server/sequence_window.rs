//! Notices a Kerberos call that comes twice (RFC 2203 §5.3.3.1).

/// The sequence numbers that a context has used, among the [`Self::SIZE`] highest.
pub(super) struct SequenceWindow {
    highest: u32,
    /// A bit for each number in the window, at that number modulo the size.
    seen: [u64; Self::SIZE as usize / 64],
}

impl SequenceWindow {
    /// Far more than the calls that a client has in flight, even on 16 connections.
    pub(super) const SIZE: u32 = 8192;

    pub(super) fn new() -> Self {
        Self {
            highest: 0,
            seen: [0; _],
        }
    }

    /// Takes note of `sequence`, and returns whether it is certain to be new.
    pub(super) fn admit(&mut self, sequence: u32) -> bool {
        if self.highest.saturating_sub(sequence) >= Self::SIZE {
            return false;
        }
        for entering in (self.highest..sequence).take(Self::SIZE as usize) {
            let (word, bit) = Self::place(entering + 1);
            self.seen[word] &= !bit;
        }
        self.highest = self.highest.max(sequence);
        let (word, bit) = Self::place(sequence);
        let is_new = self.seen[word] & bit == 0;
        self.seen[word] |= bit;
        is_new
    }

    fn place(sequence: u32) -> (usize, u64) {
        ((sequence % Self::SIZE / 64) as usize, 1 << (sequence % 64))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_number_is_admitted_once_and_only_within_the_window() {
        const SIZE: u32 = SequenceWindow::SIZE;
        let mut random = fastrand::Rng::with_seed(1);
        let mut window = SequenceWindow::new();
        let mut used = BTreeSet::new();
        for _ in 0..20_000 {
            let highest: u32 = used.last().copied().unwrap_or(0);
            let sequence = match random.u8(..200) {
                0 => highest + random.u32(..3 * SIZE),
                1..50 => (highest + random.u32(..8)).saturating_sub(SIZE + 3),
                _ => (highest + random.u32(..40)).saturating_sub(30),
            };
            let is_new = sequence + SIZE > highest && used.insert(sequence);
            assert_eq!(window.admit(sequence), is_new, "{sequence} after {highest}");
        }
    }
}
