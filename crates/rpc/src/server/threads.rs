//! Where a server's work runs: on threads of its own, or, in a simulation, all on one.

use std::cell::Cell;
use std::panic;
use std::time::Duration;

use tokio::task::{JoinError, JoinHandle, JoinSet};

thread_local!(static LAG: Cell<Option<fn() -> Duration>> = const { Cell::new(None) });

/// Keeps the servers that this thread starts from making threads, so that a run can be repeated.
///
/// Their only event loop is the current runtime. Each job for a worker becomes a task there, which
/// waits as long as `lag` says and then does the job in one piece.
#[doc(hidden)]
pub fn confine_to_this_thread(lag: fn() -> Duration) {
    LAG.set(Some(lag));
}

pub(super) fn is_confined() -> bool {
    LAG.get().is_some()
}

/// Gives `job`, which may wait for a disk, to a worker of the current event loop.
pub fn spawn_worker<T: Send + 'static>(job: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    match LAG.get() {
        None => tokio::task::spawn_blocking(job),
        Some(lag) => tokio::spawn(async move {
            tokio::time::sleep(lag()).await;
            job()
        }),
    }
}

/// Like [`spawn_worker`], for one of a `set`. A job that has begun outlives the set.
pub(super) fn spawn_worker_in<T: Send + 'static>(
    set: &mut JoinSet<T>,
    job: impl FnOnce() -> T + Send + 'static,
) {
    if is_confined() {
        let job = spawn_worker(job);
        let pass_on = |error: JoinError| panic::resume_unwind(error.into_panic());
        set.spawn(async move { job.await.unwrap_or_else(pass_on) });
    } else {
        set.spawn_blocking(job);
    }
}
