//! What all the tasks of one copy share: its options, limits, progress and stop flag.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::Arc;

use flitfs_runtime::Pool;
use parking_lot::{Mutex, MutexGuard};
use rustix::process::{Resource, getrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};

use super::permissions::Refusals;
use super::progress::{Change, ChangeKind, Progress};
use super::rules::Rules;
use super::throttle::Throttle;
use super::times::Rounding;
use super::{partial, side};
use crate::{Error, Result};

/// The caller's callbacks.
#[derive(Default)]
pub(super) struct Observers {
    pub(super) progress: Option<Box<dyn FnMut(Progress) + Send>>,
    pub(super) failure: Option<Box<dyn FnMut(Error) + Send>>,
    pub(super) changes: Option<mpsc::Sender<Change>>,
}

pub(super) struct Job {
    pub(super) rules: Rules,
    /// The most bytes that both sides can move in one call.
    pub(super) piece_bytes: usize,
    pub(super) pool: Pool,
    pub(super) refusals: Refusals,
    pub(super) rounding: Rounding,
    throttle: Option<Throttle>,
    bytes: Arc<Semaphore>,
    files: Arc<Semaphore>,
    removals: Arc<Semaphore>,
    walkers: Arc<Semaphore>,
    changes: Option<mpsc::Sender<Change>>,
    stop: watch::Sender<bool>,
    reporter: Mutex<Reporter>,
}

#[derive(Default)]
struct Reporter {
    observers: Observers,
    progress: Progress,
    /// The number of failures that were passed to the observer.
    reported: u64,
    /// The failure that stopped the copy.
    fatal: Option<Error>,
    /// Whether the caller has given up the copy.
    is_cancelled: bool,
}

/// The copy was stopped. Whatever stopped it has recorded the reason.
pub(super) struct Stopped;

impl Job {
    pub(super) fn new(
        rules: Rules,
        piece_bytes: usize,
        pool: Pool,
        mut observers: Observers,
    ) -> Self {
        let throttle = rules.bytes_per_second_max.map(Throttle::new);
        let even_bytes = throttle.as_ref().map(Throttle::piece_bytes_max);
        // Each file in flight may hold two descriptors, and the rest of the process needs some too.
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let files = (descriptors / 8).clamp(64, SHORT_FILES_IN_FLIGHT_MAX) as usize;
        Self {
            piece_bytes: piece_bytes.min(even_bytes.unwrap_or(usize::MAX)),
            pool,
            refusals: Refusals::default(),
            rounding: Rounding::new(!rules.is_dry_run),
            rules,
            throttle,
            bytes: Arc::new(Semaphore::new(BYTES_IN_FLIGHT_MAX)),
            files: Arc::new(Semaphore::new(files)),
            removals: Arc::new(Semaphore::new(REMOVALS_MAX)),
            walkers: Arc::new(Semaphore::new(WALKERS_MAX)),
            changes: observers.changes.take(),
            stop: watch::Sender::new(false),
            reporter: Mutex::new(Reporter {
                observers,
                ..Reporter::default()
            }),
        }
    }

    /// A new name for a file that is to become `name`.
    pub(super) fn temporary_name(&self, name: &OsStr) -> OsString {
        if self.rules.is_sync {
            partial::temporary_name(name, None)
        } else {
            side::temporary_name()
        }
    }

    /// Waits until `len` more bytes may be in flight.
    pub(super) async fn reserve_bytes(&self, len: usize) -> OwnedSemaphorePermit {
        acquire(&self.bytes, len.max(PIECE_CHARGE_BYTES_MIN)).await
    }

    /// Waits until `len` more bytes may be moved under the limit on the rate, if there is one.
    pub(super) async fn throttle(&self, len: usize) {
        if let Some(throttle) = &self.throttle {
            Box::pin(throttle.wait(len)).await;
        }
    }

    /// Waits until one more file of this size may be in flight.
    pub(super) async fn reserve_file(&self, size: u64) -> OwnedSemaphorePermit {
        let is_short = size < self.piece_bytes as u64;
        acquire(&self.files, if is_short { 1 } else { LONG_FILE_CHARGE }).await
    }

    /// Takes a permit to remove one more file concurrently, if one is free.
    pub(super) fn try_reserve_removal(&self) -> Option<OwnedSemaphorePermit> {
        self.removals.clone().try_acquire_owned().ok()
    }

    /// Takes a permit to walk one more directory concurrently with its parent, if one is free.
    pub(super) fn try_reserve_walker(&self) -> Option<OwnedSemaphorePermit> {
        self.walkers.clone().try_acquire_owned().ok()
    }

    /// Stops the copy for good.
    pub(super) fn cancel(&self) {
        self.reporter().is_cancelled = true;
        self.stop();
    }

    fn stop(&self) {
        self.stop.send_replace(true);
    }

    /// If the copy has stopped because the destination is full, lets it go on, and returns that
    /// failure. None of its tasks may be running.
    pub(super) fn resume_if_full(&self) -> Option<Error> {
        use ErrorKind::{QuotaExceeded, StorageFull};
        let reporter = &mut *self.reporter();
        let is_cancelled = reporter.is_cancelled;
        let is_full = |error: &mut Error| matches!(error.kind(), QuotaExceeded | StorageFull);
        let full = reporter.fatal.take_if(|it| !is_cancelled && is_full(it))?;
        self.stop.send_replace(false);
        Some(full)
    }

    /// Forgets the files and failures that another walk of the source will count again.
    pub(super) fn count_afresh(&self) {
        self.reporter().reported = 0;
        self.advance(|progress| {
            *progress = Progress {
                deleted: progress.deleted,
                bytes_total: progress.bytes_total,
                files_total: progress.files_total,
                is_total_known: progress.is_total_known,
                ..Progress::default()
            }
        });
    }

    pub(super) fn has_deleted(&self) -> bool {
        self.reporter().progress.deleted > 0
    }

    pub(super) fn is_stopped(&self) -> bool {
        *self.stop.borrow()
    }

    /// Does `work`, but drops it as soon as the copy stops.
    pub(super) fn unless_stopped<T>(
        &self,
        work: impl Future<Output = T>,
    ) -> impl Future<Output = Result<T, Stopped>> {
        // An `async fn` would hold the future twice, and so would each of its callers' futures.
        let work = Box::pin(work);
        let mut stop = self.stop.subscribe();
        async move {
            tokio::select! {
                biased;
                _ = stop.wait_for(|&stop| stop) => Err(Stopped),
                done = work => Ok(done),
            }
        }
    }

    /// The `next` item of a listing, which ends when the copy stops.
    pub(super) fn next_unless_stopped<T>(
        &self,
        next: impl Future<Output = Option<T>>,
    ) -> impl Future<Output = Option<T>> {
        let next = self.unless_stopped(next);
        async { next.await.unwrap_or(None) }
    }

    pub(super) fn advance(&self, change: impl FnOnce(&mut Progress)) {
        let reporter = &mut *self.reporter();
        change(&mut reporter.progress);
        if let Some(observer) = &mut reporter.observers.progress {
            observer(reporter.progress);
        }
    }

    /// Tells the caller of a change, if it has asked. A caller that is slow holds up the copy.
    pub(super) async fn itemize(
        &self,
        kind: ChangeKind,
        path: impl FnOnce() -> PathBuf,
        is_dir: bool,
    ) {
        if let Some(changes) = &self.changes {
            let path = path();
            _ = changes.send(Change { kind, path, is_dir }).await;
        }
    }

    /// Stops the copy with this failure.
    pub(super) fn fail(&self, error: Error) {
        self.reporter().fatal.get_or_insert(error);
        self.stop();
    }

    /// Records the result of copying one file. A failure goes to the observer. Without one, or if
    /// later files would fail in the same way, it stops the copy.
    pub(super) fn record(&self, result: Result<()>) {
        let Err(error) = result else { return };
        let reporter = &mut *self.reporter();
        match &mut reporter.observers.failure {
            Some(observer) if !error.cause().is_lasting() => {
                reporter.reported += 1;
                observer(error);
            }
            _ => {
                reporter.fatal.get_or_insert(error);
                self.stop();
            }
        }
    }

    /// The final counts and the number of failures reported, or the failure that stopped the copy.
    pub(super) fn outcome(&self) -> Result<(Progress, u64)> {
        let mut reporter = self.reporter();
        let counts = (reporter.progress, reporter.reported);
        reporter.fatal.take().map_or(Ok(counts), Err)
    }

    fn reporter(&self) -> MutexGuard<'_, Reporter> {
        self.reporter.lock()
    }
}

async fn acquire(semaphore: &Arc<Semaphore>, count: usize) -> OwnedSemaphorePermit {
    let permit = semaphore.clone().acquire_many_owned(count as u32).await;
    permit.expect("the semaphore is never closed")
}

const BYTES_IN_FLIGHT_MAX: usize = 16 << 20;
/// The more short files wait for the disk together, the fewer flushes they take.
const SHORT_FILES_IN_FLIGHT_MAX: u64 = 512;
/// A file that takes several calls counts as this many short ones.
const LONG_FILE_CHARGE: usize = 8;
const REMOVALS_MAX: usize = 64;
const WALKERS_MAX: usize = 32;
/// A small piece counts as this many bytes, which bounds the number of calls in flight.
const PIECE_CHARGE_BYTES_MIN: usize = 128 << 10;
const _: () = assert!(2 * flitfs_rpc::PAYLOAD_BYTES_MAX <= BYTES_IN_FLIGHT_MAX);
