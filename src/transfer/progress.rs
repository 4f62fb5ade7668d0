//! The progress bar, and the summary after it.
//!
//! The bar stays empty until the whole source has been counted. The speed and the time left go by
//! the last few seconds, so they follow a server that slows down or stops.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::fmt::Display;
use std::future;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flitfs_client::{Client, Progress};
use indicatif::{HumanBytes, HumanCount, ProgressBar, ProgressStyle};
use parking_lot::Mutex;

/// Clones share the bar.
#[derive(Clone)]
pub(super) struct Bar {
    bar: ProgressBar,
    started: Instant,
    progress: Arc<Mutex<Progress>>,
}

impl Bar {
    pub(super) fn new(is_shown: bool) -> anyhow::Result<Self> {
        let bar = if is_shown {
            ProgressBar::new(STEPS)
        } else {
            ProgressBar::hidden()
        };
        Ok(Self {
            bar: bar.with_style(ProgressStyle::with_template("{bar:12} {wide_msg}")?),
            started: Instant::now(),
            progress: Arc::default(),
        })
    }

    pub(super) fn update(&self, progress: Progress) {
        *self.progress.lock() = progress;
    }

    /// Prints a message above the bar.
    pub(super) fn report(&self, message: &impl Display) {
        self.bar.suspend(|| crate::report(message));
    }

    pub(super) fn clear(&self) {
        self.bar.finish_and_clear();
    }

    /// Redraws the bar, also while the copy is stalled, and reports each reconnect of `clients`.
    pub(super) async fn keep_drawing(&self, clients: &[Client]) -> Infallible {
        if self.bar.is_hidden() {
            return future::pending().await;
        }
        let mut recent = Recent::default();
        let mut connects = Vec::from_iter(clients.iter().map(Client::connects));
        loop {
            let progress = *self.progress.lock();
            recent.add(self.started.elapsed(), progress);
            tokio::time::sleep(REDRAW_PERIOD).await;
            for (client, known) in clients.iter().zip(&mut connects) {
                if *known != client.connects() && !client.is_server_away() {
                    *known = client.connects();
                    let url = client.url(client.export());
                    self.report(&format_args!("{url}: reconnected"));
                }
            }
            let is_away = clients.iter().any(Client::is_server_away);
            self.bar.set_position(steps_done(&progress));
            self.bar.set_message(recent.describe(is_away));
        }
    }

    pub(super) fn summary(&self, is_dry_run: bool) -> String {
        summary(&self.progress.lock(), self.started.elapsed(), is_dry_run)
    }
}

/// The progress at several times in the last few seconds, oldest first.
#[derive(Default)]
struct Recent(VecDeque<(Duration, Progress)>);

impl Recent {
    fn add(&mut self, at: Duration, progress: Progress) {
        self.0.push_back((at, progress));
        let is_old = |(then, _): &mut (Duration, _)| at - *then > RECENT;
        while self.0.pop_front_if(is_old).is_some() {}
    }

    fn describe(&self, is_server_away: bool) -> String {
        let Some(((then, old), (now, new))) = self.0.front().zip(self.0.back()) else {
            return String::new();
        };
        let mut text = HumanBytes(bytes_done(new)).to_string();
        if new.is_total_known {
            text += &format!(" of {}", HumanBytes(new.bytes_total.max(bytes_done(new))));
        } else if new.bytes_total > bytes_done(new) {
            text += &format!(" of over {}", HumanBytes(new.bytes_total));
        }
        if is_server_away {
            return text + ", the server does not answer; reconnecting";
        }
        let seconds = (*now - *then).as_secs_f64();
        if seconds > 0.0 {
            let speed = new.bytes.saturating_sub(old.bytes) as f64 / seconds;
            text += &format!(", {}/s", HumanBytes(speed as u64));
        }
        let advance = work_done(new) - work_done(old);
        if new.is_total_known && advance > 0.0 {
            let left = (work_total(new) - work_done(new)).max(0.0) / advance * seconds;
            text += &format!(", {} left", clock(left.ceil() as u64));
        }
        if new.files_total > 1 {
            text += &format!(", {}", files(new.files + new.files_kept));
        }
        text
    }
}

fn steps_done(progress: &Progress) -> u64 {
    if !progress.is_total_known {
        return 0;
    }
    let share = work_done(progress) / work_total(progress);
    (share.min(1.0) * STEPS as f64) as u64
}

fn bytes_done(progress: &Progress) -> u64 {
    progress.bytes.saturating_add(progress.bytes_kept)
}

fn work_done(progress: &Progress) -> f64 {
    bytes_done(progress) as f64 + (progress.files + progress.files_kept) as f64 * FILE_COST_BYTES
}

fn work_total(progress: &Progress) -> f64 {
    progress.bytes_total as f64 + progress.files_total as f64 * FILE_COST_BYTES
}

fn summary(done: &Progress, elapsed: Duration, is_dry_run: bool) -> String {
    let amount = format!("{}, {}", files(done.files), HumanBytes(done.bytes));
    let mut text = if is_dry_run {
        format!("would copy {amount}")
    } else {
        let seconds = elapsed.as_secs_f64();
        let speed = HumanBytes((done.bytes as f64 / seconds) as u64);
        format!("copied {amount}, in {seconds:.1} s at {speed}/s")
    };
    let deleted = if is_dry_run { "to delete" } else { "deleted" };
    for (count, what) in [
        (done.files_kept, "already in place"),
        (done.deleted, deleted),
        (done.owners_lost, "with another owner or group"),
    ] {
        if count > 0 {
            text += &format!("; {} {what}", HumanCount(count));
        }
    }
    text
}

fn files(count: u64) -> String {
    let plural = if count == 1 { "" } else { "s" };
    format!("{} file{plural}", HumanCount(count))
}

fn clock(seconds: u64) -> String {
    match (seconds / 3600, seconds / 60 % 60, seconds % 60) {
        (0, minutes, seconds) => format!("{minutes}:{seconds:02}"),
        (hours, minutes, seconds) => format!("{hours}:{minutes:02}:{seconds:02}"),
    }
}

const STEPS: u64 = 1000;
const REDRAW_PERIOD: Duration = Duration::from_millis(200);
const RECENT: Duration = Duration::from_secs(5);
/// Making a file takes about as long as moving this much data.
const FILE_COST_BYTES: f64 = 65536.0;

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn the_bar_shows_only_what_is_known_and_its_speed_follows_a_stall() {
        let mut recent = Recent::default();
        let mut progress = Progress::default();
        progress.bytes_total = 20 * MIB;
        for second in 0..=10 {
            progress.bytes = second * MIB;
            recent.add(Duration::from_secs(second), progress);
        }
        assert_eq!(
            recent.describe(false),
            "10.00 MiB of over 20.00 MiB, 1.00 MiB/s"
        );
        assert_eq!(steps_done(&progress), 0);

        progress.bytes_total = 100 * MIB;
        progress.is_total_known = true;
        recent.add(Duration::from_secs(10), progress);
        assert_eq!(
            recent.describe(false),
            "10.00 MiB of 100.00 MiB, 1.00 MiB/s, 1:30 left"
        );
        assert_eq!(steps_done(&progress), STEPS / 10);
        assert!(
            recent
                .describe(true)
                .ends_with("MiB, the server does not answer; reconnecting")
        );

        for second in 11..=16 {
            recent.add(Duration::from_secs(second), progress);
        }
        assert_eq!(recent.describe(false), "10.00 MiB of 100.00 MiB, 0 B/s");
    }
}
