//! The time that leases, recalls and the grace period go by.
//!
//! While the server is stopped or its machine is paused, no client can renew its lease. So this
//! clock stands still once the lease reaper's tick is overdue.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

pub(super) struct Clock {
    /// The most that the clock advances from one tick to the next.
    step_max: Duration,
    last: Mutex<Tick>,
}

/// The real time of a tick, and the time that the clock showed then.
struct Tick {
    real: Instant,
    shown: Instant,
}

impl Clock {
    pub(super) fn new(step_max: Duration, real: Instant) -> Self {
        let last = Mutex::new(Tick { real, shown: real });
        Self { step_max, last }
    }

    /// The time that the clock shows at the `real` time.
    pub(super) fn time_at(&self, real: Instant) -> Instant {
        let last = self.last.lock();
        last.shown + real.duration_since(last.real).min(self.step_max)
    }

    /// Like [`Self::time_at`], but also records a tick, from which the clock may advance another
    /// step.
    pub(super) fn tick(&self, real: Instant) -> Instant {
        let shown = self.time_at(real);
        *self.last.lock() = Tick { real, shown };
        shown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_hour_in_which_the_server_was_stopped_counts_as_one_step() {
        let start = Instant::now();
        let after = |seconds| start + Duration::from_secs(seconds);
        let clock = Clock::new(Duration::from_secs(2), start);
        assert_eq!(clock.tick(after(1)), after(1));
        assert_eq!(clock.time_at(after(3600)), after(3));
        assert_eq!(clock.tick(after(3601)), after(3));
        assert_eq!(clock.tick(after(3602)), after(4));
    }
}
