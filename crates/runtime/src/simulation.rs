//! Running without threads, so that a simulation can repeat a run.

use std::cell::Cell;
use std::time::Duration;

thread_local!(static LAG: Cell<Option<fn() -> Duration>> = const { Cell::new(None) });

/// Keeps the servers that this thread starts from making threads.
///
/// Their only event loop is the current tokio runtime. Each job for a worker becomes a task there,
/// which waits as long as `lag` says and then does the job in one piece.
#[doc(hidden)]
pub fn confine_to_this_thread(lag: fn() -> Duration) {
    LAG.set(Some(lag));
}

/// The function that gives each job's delay, if this thread is confined.
pub(crate) fn lag() -> Option<fn() -> Duration> {
    LAG.get()
}
