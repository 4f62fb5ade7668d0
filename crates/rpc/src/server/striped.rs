//! Counters that many threads add to.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// Several copies of a set of counters, so that event loops seldom write to the same cache line.
#[derive(Debug)]
pub struct Striped<T>(Box<[Stripe<T>]>);

/// Aligned to two cache lines, because some processors fetch them in pairs.
#[derive(Debug, Default)]
#[repr(align(128))]
struct Stripe<T>(T);

impl<T> Striped<T> {
    /// The copy for this thread to add to.
    pub fn local(&self) -> &T {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static INDEX: usize = NEXT.fetch_add(1, Relaxed) % STRIPES);
        &self.0[INDEX.with(|index| *index)].0
    }

    /// The sum of one counter over all copies.
    pub fn sum(&self, counter: impl Fn(&T) -> &AtomicU64) -> u64 {
        let values = self.0.iter().map(|stripe| counter(&stripe.0).load(Relaxed));
        values.fold(0, u64::wrapping_add)
    }
}

impl<T: Default> Default for Striped<T> {
    fn default() -> Self {
        Self((0..STRIPES).map(|_| Stripe::default()).collect())
    }
}

const STRIPES: usize = 32;
