//! Tells the administrator who was refused and how to let them in, without flooding the log.

use std::fmt::Display;
use std::net::IpAddr;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

/// A log of refusals that takes at most [`LINES_MAX`] lines in each [`WINDOW`], none of them twice.
/// No one host gets them all.
#[derive(Default)]
pub(crate) struct RefusalLog(Mutex<Window>);

impl RefusalLog {
    pub(crate) fn log(&self, client: IpAddr, why: impl Display) {
        let mut window = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let line = window.admit(Instant::now(), client, || {
            format!("refused {client}: {why}")
        });
        drop(window);
        if let Some(line) = line {
            tracing::warn!("{line}");
        }
    }
}

#[derive(Default)]
struct Window {
    end: Option<Instant>,
    lines: Vec<(IpAddr, String)>,
    unlogged: u64,
}

impl Window {
    /// The line to log now, if any.
    fn admit(
        &mut self,
        now: Instant,
        client: IpAddr,
        line: impl FnOnce() -> String,
    ) -> Option<String> {
        if self.end.is_none_or(|end| now >= end) {
            self.end = Some(now + WINDOW);
            self.lines.clear();
        }
        let own = || self.lines.iter().filter(|(host, _)| *host == client);
        let line = (self.lines.len() < LINES_MAX && own().count() < HOST_LINES_MAX).then(line);
        let Some(line) = line.filter(|line| own().all(|(_, logged)| logged != line)) else {
            self.unlogged += 1;
            return None;
        };
        self.lines.push((client, line.clone()));
        Some(match std::mem::take(&mut self.unlogged) {
            0 => line,
            count => format!("{line} ({count} earlier refusals not logged)"),
        })
    }
}

const WINDOW: Duration = Duration::from_secs(10);
const LINES_MAX: usize = 10;
const HOST_LINES_MAX: usize = 5;

#[cfg(test)]
mod tests {
    use super::*;

    fn host(n: u8) -> IpAddr {
        [192, 0, 2, n].into()
    }

    #[test]
    fn a_flood_is_cut_off_and_then_counted() {
        let (mut window, now) = (Window::default(), Instant::now());
        let logged = (0..100).filter_map(|n| window.admit(now, host(n), || n.to_string()));
        assert_eq!(logged.count(), LINES_MAX);
        let line = window.admit(now + WINDOW, host(1), || "next".into());
        assert_eq!(line.unwrap(), "next (90 earlier refusals not logged)");
    }

    #[test]
    fn one_client_that_repeats_itself_leaves_room_for_others() {
        let (mut window, now) = (Window::default(), Instant::now());
        let logged = (0..100).filter_map(|_| window.admit(now, host(1), || "same".into()));
        assert_eq!(logged.count(), 1);
        assert!(window.admit(now, host(1), || "other".into()).is_some());
    }

    #[test]
    fn so_does_one_that_is_refused_in_ever_new_words() {
        let (mut window, now) = (Window::default(), Instant::now());
        let logged = (0..100).filter_map(|port| window.admit(now, host(1), || port.to_string()));
        assert_eq!(logged.count(), HOST_LINES_MAX);
        assert!(window.admit(now, host(2), || "other".into()).is_some());
    }
}
