//! Counts, failures and histograms of durations.

use std::array;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use flitfs_rpc::server::Striped;

/// How often one procedure or operation ran, how often it failed, and how long it took.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Timing {
    /// A histogram of the durations. Each bucket counts the runs that took at most its entry in
    /// [`Self::BOUNDS`], and longer than the entry before. The last bucket counts the rest.
    pub buckets: [u64; BUCKETS],
    /// How many runs were refused, or ended with a status other than success.
    pub errors: u64,
    /// The sum of all durations.
    pub total: Duration,
}

impl Timing {
    /// The upper bounds of the buckets: from 4 µs to 4 s, each four times the one before.
    pub const BOUNDS: [Duration; BUCKETS - 1] = {
        let mut bounds = [Duration::ZERO; BUCKETS - 1];
        let mut index = 0;
        while index < bounds.len() {
            bounds[index] = Duration::from_micros(4 << (2 * index));
            index += 1;
        }
        bounds
    };

    /// How many runs there were.
    pub fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }
}

/// The counters behind the [`Timing`] of each of `N` procedures or operations.
#[derive(Debug, Default)]
pub(super) struct Timings<const N: usize>(Striped<Rows<N>>);

impl<const N: usize> Timings<N> {
    pub(super) fn record(&self, index: usize, took: Duration, has_failed: bool) {
        let row = &self.0.local().0[index];
        let bucket = Timing::BOUNDS.partition_point(|&bound| bound < took);
        row.buckets[bucket].fetch_add(1, Relaxed);
        row.nanoseconds.fetch_add(took.as_nanos() as u64, Relaxed);
        if has_failed {
            row.errors.fetch_add(1, Relaxed);
        }
    }

    pub(super) fn read(&self) -> impl Iterator<Item = Timing> {
        (0..N).map(|index| Timing {
            errors: self.0.sum(|rows| &rows.0[index].errors),
            buckets: array::from_fn(|bucket| self.0.sum(|rows| &rows.0[index].buckets[bucket])),
            total: Duration::from_nanos(self.0.sum(|rows| &rows.0[index].nanoseconds)),
        })
    }
}

#[derive(Debug)]
struct Rows<const N: usize>([Row; N]);

impl<const N: usize> Default for Rows<N> {
    fn default() -> Self {
        Self(array::from_fn(|_| Row::default()))
    }
}

#[derive(Debug, Default)]
struct Row {
    nanoseconds: AtomicU64,
    errors: AtomicU64,
    buckets: [AtomicU64; BUCKETS],
}

const BUCKETS: usize = 12;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bound_is_in_its_bucket_and_every_thread_counts() {
        let timings = Timings::<2>::default();
        std::thread::scope(|scope| {
            for nanoseconds in [0, 4_000, 4_001, 4_194_304_000, 4_194_304_001] {
                let timings = &timings;
                let took = Duration::from_nanos(nanoseconds);
                scope.spawn(move || timings.record(1, took, nanoseconds == 0));
            }
        });
        let [unused, used] = Vec::from_iter(timings.read()).try_into().unwrap();
        assert_eq!(used.buckets, [2, 1, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1]);
        assert_eq!((used.errors, used.total.as_nanos()), (1, 8_388_616_002));
        assert_eq!(unused.count(), 0);
    }
}
