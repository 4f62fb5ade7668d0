//! Distinguishes the time in which this process was suspended from the time that it spent waiting.
//!
//! The monotonic clock goes on while a process is stopped, as by Ctrl-Z or a debugger. The server's
//! reply may then be waiting in the socket, so that time must not count against the server.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::connect::Connector;
use crate::Error;

/// Finds a suspension from the gap between two checks that were due at most one period apart.
pub(super) struct SuspensionDetector {
    period: Duration,
    last_check: Instant,
}

impl SuspensionDetector {
    pub(super) fn new(period: Duration) -> Self {
        let last_check = Instant::now();
        Self { period, last_check }
    }

    /// When the next check is due.
    pub(super) fn next_check(&self) -> Instant {
        self.last_check + self.period
    }

    /// How long the process was suspended since the last check, if it was.
    pub(super) fn check(&mut self) -> Option<Duration> {
        let due = self.next_check();
        let now = Instant::now();
        self.last_check = now;
        Some(now - due).filter(|&delay| delay > self.period)
    }
}

/// Connects, and tries again after a failure if the process was suspended meanwhile. Either end's
/// timers may then have ended the handshake.
pub(super) async fn connect<C: Connector>(connector: &mut C) -> Result<C::Requester, Error> {
    loop {
        let mut detector = SuspensionDetector::new(CHECK_PERIOD);
        let mut running = pin!(connector.connect());
        let mut was_suspended = false;
        let result = loop {
            let finished = timeout(CHECK_PERIOD, &mut running).await;
            was_suspended |= detector.check().is_some();
            if let Ok(result) = finished {
                break result;
            }
        };
        if result.is_ok() || !was_suspended {
            return result;
        }
    }
}

/// Long enough that a busy machine does not pass for a suspended one.
const CHECK_PERIOD: Duration = Duration::from_millis(400);
