//! Finishing a change that has begun. [`Error::TryLater`] says that nothing was done, so from the
//! first effect on it is no longer an answer.

use std::time::Duration;

use crate::{Error, Result};

/// Runs `step`, which must bear repeating, until it no longer asks to be tried later.
pub(super) fn finish<T>(mut step: impl FnMut() -> Result<T>) -> Result<T> {
    for attempt in 0..ATTEMPTS_MAX {
        match step() {
            Err(Error::TryLater) => std::thread::sleep(FIRST_PAUSE * 4_u32.pow(attempt)),
            outcome => return outcome,
        }
    }
    step().map_err(too_late)
}

/// The error of a step that came after an effect, and will not be repeated.
pub(super) fn too_late(error: impl Into<Error>) -> Error {
    match error.into() {
        Error::TryLater => {
            tracing::warn!("a change was left half done for want of memory or descriptors");
            Error::Io
        }
        error => error,
    }
}

/// The pauses add up to a third of a second.
pub(super) const ATTEMPTS_MAX: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(1);
