//! Notices a peer that keeps us waiting.

use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

/// Reports a wait that has made no progress for its timeout, or for up to a third longer.
///
/// It reads no clock while there is progress, and wakes nobody while nothing is awaited. It counts
/// the ticks of a timer rather than elapsed time, so if our own process is suspended, that time is
/// not held against the peer.
#[derive(Debug)]
pub struct Watchdog {
    period: Duration,
    timer: Option<Pin<Box<Sleep>>>,
    progress: Option<u64>,
    /// How often the timer has fired since `progress` changed.
    ticks: u32,
}

impl Watchdog {
    /// A watchdog that waits for at least `timeout`.
    pub fn new(timeout: Duration) -> Self {
        Self {
            period: (timeout / TICKS_MAX).min(PERIOD_MAX),
            timer: None,
            progress: None,
            ticks: 0,
        }
    }

    /// Call this before each sleep, with any count that grows as the peer does its part, or with
    /// `None` if nothing is awaited. `cx` is woken when the next check is due.
    pub fn has_stalled(&mut self, cx: &mut Context<'_>, progress: Option<u64>) -> bool {
        if self.progress != progress {
            self.progress = progress;
            self.ticks = 0;
        }
        if progress.is_none() {
            return false;
        }
        let timer = self
            .timer
            .get_or_insert_with(|| Box::pin(sleep(self.period)));
        while self.ticks <= TICKS_MAX && timer.as_mut().poll(cx).is_ready() {
            timer.as_mut().reset(Instant::now() + self.period);
            self.ticks += 1;
        }
        self.ticks > TICKS_MAX
    }
}

const TICKS_MAX: u32 = 3;
/// Keeps a caller's "for ever" from overflowing an `Instant`.
const PERIOD_MAX: Duration = Duration::from_secs(1 << 30);

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::task::Poll;

    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_wait_without_progress_is_a_stall_and_no_wait_means_no_wake_ups() {
        let mut watchdog = Watchdog::new(Duration::from_secs(30));
        let mut watch = async |progress, seconds| {
            let mut checks = 0;
            let stall = poll_fn(|cx| {
                checks += 1;
                if watchdog.has_stalled(cx, progress) {
                    Poll::Ready(())
                } else {
                    Poll::Pending
                }
            });
            let has_stalled = timeout(Duration::from_secs(seconds), stall).await.is_ok();
            (has_stalled, checks)
        };
        for progress in 0..10 {
            assert!(!watch(Some(progress), 29).await.0);
        }
        // The first check, the timer's last tick, and the end of the test's own wait.
        assert_eq!(watch(None, 3600).await, (false, 3));
        assert!(!watch(Some(9), 29).await.0);
        assert!(watch(Some(9), 11).await.0);
    }
}
