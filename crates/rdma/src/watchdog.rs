//! Notices a peer that keeps us waiting.

use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};

/// Gives up on a wait that gets no further, after between its patience and a third more.
///
/// It reads no clock while there is progress, and wakes nobody while there is no wait. It counts
/// looks rather than time, so a pause of our own process is not held against the peer.
#[derive(Debug)]
pub struct Watchdog {
    period: Duration,
    timer: Option<Pin<Box<Sleep>>>,
    progress: Option<u64>,
    /// How often the timer has rung since `progress` changed.
    strikes: u32,
}

impl Watchdog {
    /// One that waits for at least `patience`.
    pub fn new(patience: Duration) -> Self {
        Self {
            period: (patience / STRIKES_MAX).min(PERIOD_MAX),
            timer: None,
            progress: None,
            strikes: 0,
        }
    }

    /// Call it before each sleep, with any count that grows as the peer does its part, or with
    /// `None` if nothing is awaited. `cx` is woken when another look is due.
    pub fn has_stalled(&mut self, cx: &mut Context<'_>, progress: Option<u64>) -> bool {
        if self.progress != progress {
            (self.progress, self.strikes) = (progress, 0);
        }
        if progress.is_none() {
            return false;
        }
        let timer = (self.timer).get_or_insert_with(|| Box::pin(sleep(self.period)));
        while self.strikes <= STRIKES_MAX && timer.as_mut().poll(cx).is_ready() {
            timer.as_mut().reset(Instant::now() + self.period);
            self.strikes += 1;
        }
        self.strikes > STRIKES_MAX
    }
}

const STRIKES_MAX: u32 = 3;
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
            let mut looks = 0;
            let stall = poll_fn(|cx| {
                looks += 1;
                match watchdog.has_stalled(cx, progress) {
                    true => Poll::Ready(()),
                    false => Poll::Pending,
                }
            });
            let has_stalled = timeout(Duration::from_secs(seconds), stall).await.is_ok();
            (has_stalled, looks)
        };
        for progress in 0..10 {
            assert!(!watch(Some(progress), 29).await.0);
        }
        // The first look, the timer's last ring, and the end of the test's own wait.
        assert_eq!(watch(None, 3600).await, (false, 3));
        assert!(!watch(Some(9), 29).await.0);
        assert!(watch(Some(9), 11).await.0);
    }
}
