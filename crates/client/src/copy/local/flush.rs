//! Putting many files on stable storage with one call.
//!
//! An `fsync` of a short file costs a journal commit and a flush of the disk's cache. One `syncfs`
//! does both for all the files that wait. But it also writes what other programs have left in the
//! page cache, and not every file system passes it on to its storage. So it is used only on a few
//! that are known to, only in a copy of many files, and not for a while after it was slow.

use std::fs::File;
use std::mem;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::{self, Mode, OFlags};
use tokio::sync::{Semaphore, oneshot};

use crate::task::blocking;

/// How the files of one file system get to stable storage.
#[derive(Clone, Default)]
pub(super) enum Flush {
    /// By an `fsync` of each.
    #[default]
    Each,
    /// Never: the file system is in memory.
    Needless,
    Together(Arc<Flusher>),
}

pub(super) struct Flusher {
    /// A directory that was opened before any file was written. `syncfs` on it reports each failure
    /// to write since then.
    dir: File,
    /// An unnamed file, for finding out whether the file system still takes changes.
    witness: File,
    /// The `fsync` calls that may be under way before files start to wait for `syncfs`.
    fsyncs: Semaphore,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    requests: u64,
    /// Each is told whether the next `syncfs` has succeeded.
    waiting: Vec<oneshot::Sender<bool>>,
    is_running: bool,
    /// After a failure, only `fsync` can tell which files it concerns.
    has_failed: bool,
    paused_until: Option<Instant>,
}

impl Flush {
    /// The way for the file system of `dir`. This blocks.
    pub(super) fn of(dir: &File) -> Self {
        match fs::fstatfs(dir).map(|it| it.f_type as u32) {
            Ok(TMPFS) => Self::Needless,
            Ok(EXT4 | XFS | BTRFS) if *SYNCFS_REPORTS_ERRORS => {
                Flusher::new(dir).map_or(Self::Each, |flusher| Self::Together(Arc::new(flusher)))
            }
            _ => Self::Each,
        }
    }

    /// Puts a file on stable storage. `fsync` does that for the file alone.
    pub(super) async fn run<E>(&self, fsync: impl Future<Output = Result<(), E>>) -> Result<(), E> {
        match self {
            Self::Each => fsync.await,
            Self::Needless => Ok(()),
            Self::Together(flusher) => {
                let permit = flusher.fsyncs.try_acquire();
                if let Some(synced) = flusher.join(permit.is_err())
                    && synced.await == Ok(true)
                {
                    return Ok(());
                }
                fsync.await
            }
        }
    }
}

impl Flusher {
    fn new(dir: &File) -> rustix::io::Result<Self> {
        let open = |flags| fs::openat(dir, ".", flags | OFlags::CLOEXEC, Mode::empty());
        Ok(Self {
            dir: open(OFlags::DIRECTORY)?.into(),
            witness: open(OFlags::TMPFILE | OFlags::WRONLY)?.into(),
            fsyncs: Semaphore::new(FSYNCS_MAX),
            state: Mutex::default(),
        })
    }

    /// Returns whether all of the file system is on stable storage. This blocks.
    fn sync(&self) -> bool {
        // Without a journal, ext4's `syncfs` writes some blocks after it has flushed the disk's
        // cache. The `fsync` flushes that again.
        let is_synced = fs::syncfs(&self.dir).is_ok() && self.dir.sync_all().is_ok();
        // On Linux 6.12, both succeed if the journal's commit has failed before they could wait for
        // it. But the next change fails, and after that so does each `fsync`.
        let takes_changes = [1, 0].iter().all(|&len| self.witness.set_len(len).is_ok());
        is_synced && takes_changes
    }

    /// Joins the files that wait for the next `syncfs`, if that is worth it. It `is_busy` if many
    /// files are being flushed.
    fn join(self: &Arc<Self>, is_busy: bool) -> Option<oneshot::Receiver<bool>> {
        let mut state = self.state.lock();
        state.requests += 1;
        let is_paused = state.paused_until.is_some_and(|it| Instant::now() < it);
        if state.requests < REQUESTS_MIN
            || state.has_failed
            || is_paused
            || !is_busy && !state.is_running
        {
            return None;
        }
        let (sender, synced) = oneshot::channel();
        state.waiting.push(sender);
        if !mem::replace(&mut state.is_running, true) {
            tokio::spawn(self.clone().sync_while_files_wait());
        }
        Some(synced)
    }

    async fn sync_while_files_wait(self: Arc<Self>) {
        loop {
            tokio::task::yield_now().await;
            let waiting = {
                let mut state = self.state.lock();
                state.is_running = !state.waiting.is_empty();
                mem::take(&mut state.waiting)
            };
            if waiting.is_empty() {
                return;
            }
            let this = self.clone();
            let started = Instant::now();
            let is_synced = blocking(move || this.sync()).await;
            let elapsed = started.elapsed();
            let mut state = self.state.lock();
            state.has_failed |= !is_synced;
            if elapsed > SYNCFS_TIME_MAX {
                state.paused_until = Some(Instant::now() + elapsed * PAUSE_FACTOR);
            }
            for file in waiting {
                _ = file.send(!state.has_failed);
            }
        }
    }
}

/// Before Linux 5.8, `syncfs` succeeded even if data could not be written.
static SYNCFS_REPORTS_ERRORS: LazyLock<bool> = LazyLock::new(|| {
    let uname = rustix::system::uname();
    let release = uname.release().to_string_lossy();
    let numbers = release.split(|it: char| !it.is_ascii_digit()).take(2);
    numbers.map(|it| it.parse().unwrap_or(0u32)).ge([5, 8])
});

const FSYNCS_MAX: usize = 8;
const REQUESTS_MIN: u64 = 128;
/// A `syncfs` that takes longer has mostly written other data than the files that waited for it.
const SYNCFS_TIME_MAX: Duration = Duration::from_secs(2);
const PAUSE_FACTOR: u32 = 8;

// The magic numbers of statfs(2).
const TMPFS: u32 = 0x0102_1994;
const EXT4: u32 = 0xef53;
const XFS: u32 = 0x5846_5342;
const BTRFS: u32 = 0x9123_683e;
