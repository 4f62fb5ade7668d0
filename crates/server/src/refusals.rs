//! Tells the administrator who was refused and how to let them in, without flooding the log.

use std::fmt::Display;
use std::net::IpAddr;
use std::time::Duration;

use flitfs_runtime::RateLimitedLog;

/// Logs at most [`LINES_MAX`] refusals in each [`INTERVAL`], none of them twice. One host gets at
/// most [`HOST_LINES_MAX`] of those lines, so that it cannot hide the refusals of others.
pub(crate) struct RefusalLog(RateLimitedLog);

impl RefusalLog {
    pub(crate) fn log(&self, client: IpAddr, why: impl Display) {
        self.0
            .warn_about(client, format_args!("refused {client}: {why}"));
    }
}

impl Default for RefusalLog {
    fn default() -> Self {
        let log = RateLimitedLog::new(INTERVAL).with_burst(LINES_MAX, HOST_LINES_MAX);
        Self(log.with_dropped_count("refusals"))
    }
}

const INTERVAL: Duration = Duration::from_secs(10);
const LINES_MAX: usize = 10;
const HOST_LINES_MAX: usize = 5;
