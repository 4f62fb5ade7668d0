//! What all the tasks of one copy share: its options, limits, progress and stop flag.

use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use flitfs_runtime::Pool;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use super::permissions::Refusals;
use super::{partial, side};
use crate::{Error, NestedExports, Result};

/// How far a copy has come.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
#[non_exhaustive]
pub struct Progress {
    /// The bytes written so far.
    pub bytes: u64,
    /// The bytes to be written of all files met so far. It grows as a tree is walked.
    pub bytes_found: u64,
    /// The files and symlinks that are complete.
    pub files: u64,
    /// The bytes that a sync found in place, in whole and in partial files. [`Self::bytes`] and
    /// [`Self::bytes_found`] do not include them.
    pub bytes_kept: u64,
    /// The files and symlinks that a sync found in place. [`Self::files`] does not include them.
    pub files_kept: u64,
}

/// The caller's callbacks.
#[derive(Default)]
pub(super) struct Observers {
    pub(super) progress: Option<Box<dyn FnMut(Progress) + Send>>,
    pub(super) failure: Option<Box<dyn FnMut(Error) + Send>>,
}

pub(super) struct Job {
    pub(super) follow_symlinks: bool,
    pub(super) is_sync: bool,
    pub(super) force: bool,
    /// The most bytes that both sides can move in one call.
    pub(super) piece_bytes: usize,
    pub(super) pool: Pool,
    pub(super) source_exports: NestedExports,
    pub(super) dest_exports: NestedExports,
    pub(super) refusals: Refusals,
    bytes: Arc<Semaphore>,
    files: Arc<Semaphore>,
    walkers: Arc<Semaphore>,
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
}

/// The copy was stopped. Whatever stopped it has recorded the reason.
pub(super) struct Stopped;

impl Job {
    pub(super) fn new(
        follow_symlinks: bool,
        is_sync: bool,
        force: bool,
        piece_bytes: usize,
        pool: Pool,
        observers: Observers,
    ) -> Self {
        Self {
            follow_symlinks,
            is_sync,
            force,
            piece_bytes,
            pool,
            source_exports: NestedExports::new(follow_symlinks),
            dest_exports: NestedExports::new(false),
            refusals: Refusals::default(),
            bytes: Arc::new(Semaphore::new(BYTES_IN_FLIGHT_MAX)),
            files: Arc::new(Semaphore::new(FILES_IN_FLIGHT_MAX)),
            walkers: Arc::new(Semaphore::new(WALKERS_MAX)),
            stop: watch::Sender::new(false),
            reporter: Mutex::new(Reporter {
                observers,
                ..Reporter::default()
            }),
        }
    }

    /// A new name for a file that is to become `name`.
    pub(super) fn temporary_name(&self, name: &OsStr) -> OsString {
        if self.is_sync {
            partial::temporary_name(name, None)
        } else {
            side::temporary_name()
        }
    }

    /// Waits until `len` more bytes may be in flight.
    pub(super) async fn reserve_bytes(&self, len: usize) -> OwnedSemaphorePermit {
        acquire(&self.bytes, len.max(PIECE_CHARGE_BYTES_MIN)).await
    }

    /// Waits until one more file may be in flight.
    pub(super) async fn reserve_file(&self) -> OwnedSemaphorePermit {
        acquire(&self.files, 1).await
    }

    /// Takes a permit to walk one more directory concurrently with its parent, if one is free.
    pub(super) fn try_reserve_walker(&self) -> Option<OwnedSemaphorePermit> {
        self.walkers.clone().try_acquire_owned().ok()
    }

    pub(super) fn stop(&self) {
        self.stop.send_replace(true);
    }

    /// Does `work`, but drops it as soon as the copy stops.
    pub(super) async fn unless_stopped<T>(
        &self,
        work: impl Future<Output = T>,
    ) -> Result<T, Stopped> {
        let mut stop = self.stop.subscribe();
        tokio::select! {
            biased;
            _ = stop.wait_for(|&stop| stop) => Err(Stopped),
            done = work => Ok(done),
        }
    }

    pub(super) fn advance(&self, change: impl FnOnce(&mut Progress)) {
        let reporter = &mut *self.reporter();
        change(&mut reporter.progress);
        if let Some(observer) = &mut reporter.observers.progress {
            observer(reporter.progress);
        }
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
const FILES_IN_FLIGHT_MAX: usize = 64;
const WALKERS_MAX: usize = 16;
/// A small piece counts as this many bytes, which bounds the number of calls in flight.
const PIECE_CHARGE_BYTES_MIN: usize = 128 << 10;
const _: () = assert!(flitfs_rpc::PAYLOAD_BYTES_MAX <= BYTES_IN_FLIGHT_MAX);
