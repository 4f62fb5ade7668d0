//! Limiting the rate of a copy.

use std::num::NonZeroU64;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

/// Spaces out the pieces of a copy. Time in which nothing was moved is not made up for later.
pub(super) struct Throttle {
    bytes_per_second: NonZeroU64,
    /// When the pieces that were let through so far are paid for.
    paid_until: Mutex<Instant>,
}

impl Throttle {
    pub(super) fn new(bytes_per_second: NonZeroU64) -> Self {
        Self {
            bytes_per_second,
            paid_until: Mutex::new(Instant::now()),
        }
    }

    /// The longest piece that keeps the traffic even.
    pub(super) fn piece_bytes_max(&self) -> usize {
        let bytes = (self.bytes_per_second.get() / PIECES_PER_SECOND).min(1 << 30);
        (bytes as usize).next_power_of_two().max(PIECE_BYTES_MIN)
    }

    /// Waits until `len` more bytes may be moved.
    pub(super) async fn wait(&self, len: usize) {
        let cost = Duration::from_secs_f64(len as f64 / self.bytes_per_second.get() as f64);
        let now = Instant::now();
        let until = {
            let mut paid_until = self.paid_until.lock();
            *paid_until = now.checked_sub(SLACK).unwrap_or(now).max(*paid_until) + cost;
            *paid_until
        };
        if until > now {
            sleep_until(until).await;
        }
    }
}

const PIECES_PER_SECOND: u64 = 16;
const PIECE_BYTES_MIN: usize = 4096;
/// Timers are late, and a file waits for the disk now and then. This much of that is made up for.
const SLACK: Duration = Duration::from_millis(100);

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_rate_holds_also_after_a_pause() {
        let throttle = Throttle::new(NonZeroU64::new(1000).unwrap());
        for pause in [0, 60] {
            tokio::time::advance(Duration::from_secs(pause)).await;
            let started = Instant::now();
            for _ in 0..20 {
                throttle.wait(500).await;
            }
            assert!((9900..10_010).contains(&started.elapsed().as_millis()));
        }
    }
}
