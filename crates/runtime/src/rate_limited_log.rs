//! Warnings that a peer can cause at will, and that therefore must not flood the log.

use std::fmt::Display;
use std::mem;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Logs a limited number of warnings in each interval, none of them twice, and drops the rest.
#[derive(Debug)]
pub struct RateLimitedLog {
    interval: Duration,
    lines_max: usize,
    host_lines_max: usize,
    /// What a count of dropped lines calls them. With `None`, no count is shown.
    noun: Option<&'static str>,
    history: Mutex<History>,
}

#[derive(Debug)]
struct History {
    interval_end: Option<Instant>,
    /// The lines logged in this interval, each with the host that caused it.
    lines: Vec<(Option<IpAddr>, String)>,
    /// How many lines were dropped since the last one was logged.
    dropped: u64,
}

impl RateLimitedLog {
    /// A log that takes one line in each `interval`.
    pub const fn new(interval: Duration) -> Self {
        Self {
            interval,
            lines_max: 1,
            host_lines_max: 1,
            noun: None,
            history: Mutex::new(History {
                interval_end: None,
                lines: Vec::new(),
                dropped: 0,
            }),
        }
    }

    /// Takes up to `lines_max` lines in each interval, at most `host_lines_max` of them about one
    /// host.
    pub const fn with_burst(mut self, lines_max: usize, host_lines_max: usize) -> Self {
        self.lines_max = lines_max;
        self.host_lines_max = host_lines_max;
        self
    }

    /// Ends the first line after a gap with "(3 earlier `noun` not logged)".
    pub const fn with_dropped_count(mut self, noun: &'static str) -> Self {
        self.noun = Some(noun);
        self
    }

    /// Logs `line` as a warning, if the limit allows.
    pub fn warn(&self, line: impl Display) {
        self.log(None, line);
    }

    /// Like [`Self::warn`], but the line also counts against `host`'s share of the burst.
    pub fn warn_about(&self, host: IpAddr, line: impl Display) {
        self.log(Some(host), line);
    }

    fn log(&self, host: Option<IpAddr>, line: impl Display) {
        if let Some(line) = self.admit(Instant::now(), host, line) {
            tracing::warn!("{line}");
        }
    }

    /// The text to log, or `None` if the line is dropped. A line over the limit is not formatted.
    fn admit(&self, now: Instant, host: Option<IpAddr>, line: impl Display) -> Option<String> {
        let history = &mut *self.history.lock();
        if history.interval_end.is_none_or(|end| now >= end) {
            history.interval_end = Some(now + self.interval);
            history.lines.clear();
        }
        let host_lines = || history.lines.iter().filter(|(other, _)| *other == host);
        let has_room =
            history.lines.len() < self.lines_max && host_lines().count() < self.host_lines_max;
        let is_new = |line: &String| host_lines().all(|(_, logged)| logged != line);
        let Some(line) = has_room.then(|| line.to_string()).filter(is_new) else {
            history.dropped += 1;
            return None;
        };
        history.lines.push((host, line.clone()));
        Some(match (self.noun, mem::take(&mut history.dropped)) {
            (Some(noun), count @ 1..) => format!("{line} ({count} earlier {noun} not logged)"),
            _ => line,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Duration = Duration::from_secs(10);

    fn host(n: u8) -> Option<IpAddr> {
        Some([192, 0, 2, n].into())
    }

    fn log_with_burst() -> RateLimitedLog {
        RateLimitedLog::new(INTERVAL).with_burst(10, 5)
    }

    #[test]
    fn by_default_one_line_is_logged_in_each_interval() {
        let log = RateLimitedLog::new(INTERVAL);
        let now = Instant::now();
        assert_eq!(log.admit(now, None, "first").unwrap(), "first");
        assert_eq!(log.admit(now + INTERVAL / 2, None, "second"), None);
        assert_eq!(log.admit(now + INTERVAL, None, "third").unwrap(), "third");
    }

    #[test]
    fn a_flood_of_lines_is_cut_off_and_then_counted() {
        let log = log_with_burst().with_dropped_count("refusals");
        let now = Instant::now();
        let logged = (0..100).filter_map(|n| log.admit(now, host(n), n));
        assert_eq!(logged.count(), 10);
        let line = log.admit(now + INTERVAL, host(1), "next");
        assert_eq!(line.unwrap(), "next (90 earlier refusals not logged)");
    }

    #[test]
    fn a_repeated_line_is_logged_once_and_leaves_room_for_others() {
        let log = log_with_burst();
        let now = Instant::now();
        let logged = (0..100).filter_map(|_| log.admit(now, host(1), "same"));
        assert_eq!(logged.count(), 1);
        assert!(log.admit(now, host(1), "other").is_some());
    }

    #[test]
    fn a_host_that_causes_many_different_lines_leaves_room_for_other_hosts() {
        let log = log_with_burst();
        let now = Instant::now();
        let logged = (0..100).filter_map(|port| log.admit(now, host(1), port));
        assert_eq!(logged.count(), 5);
        assert!(log.admit(now, host(2), "other").is_some());
    }
}
