//! Learns which of a connection's kinds of call are too slow for the event loop.
//!
//! Linux cannot say in advance whether a buffered write, or any I/O on some file systems, will
//! wait. So calls run on the loop until one takes long, and then on workers until several in a row
//! were quick.

use std::time::Duration;

pub(super) struct Pace {
    /// By kind: the quick runs still needed before it returns to the loop.
    probation: [u8; KINDS],
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            probation: [0; KINDS],
        }
    }
}

impl Pace {
    pub(super) fn is_quick(&self, kind: u32) -> bool {
        self.probation[kind as usize % KINDS] == 0
    }

    pub(super) fn record(&mut self, kind: u32, took: Duration) {
        let runs = &mut self.probation[kind as usize % KINDS];
        *runs = if took >= SLOW {
            PROBATION_RUNS
        } else {
            runs.saturating_sub(1)
        };
    }
}

const KINDS: usize = 128;
/// Well above what a cached 1 MiB transfer takes, even when its thread is preempted once.
const SLOW: Duration = Duration::from_millis(5);
const PROBATION_RUNS: u8 = 16;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_procedure_leaves_the_loop_until_it_proves_quick() {
        let mut pace = Pace::default();
        pace.record(7, SLOW);
        assert!(pace.is_quick(1));
        for _ in 0..PROBATION_RUNS {
            assert!(!pace.is_quick(7));
            pace.record(7, SLOW / 10);
        }
        assert!(pace.is_quick(7));
    }
}
