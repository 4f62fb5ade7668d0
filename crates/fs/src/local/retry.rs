//! Finishing a change that has begun. [`Error::TryLater`] promises that nothing was done, so it
//! must not be returned once a call has had an effect.

use std::mem;
use std::time::Duration;

use crate::{Error, Result};

/// Runs `step`, which must be idempotent, until it returns anything but `TryLater`. Giving up would
/// leave the change half done, so a shortage that lasts stalls the call as a disk would.
pub(super) fn finish<T>(mut step: impl FnMut() -> Result<T>) -> Result<T> {
    let mut pause = PAUSE_MIN;
    loop {
        match step() {
            Err(Error::TryLater) => std::thread::sleep(pause),
            outcome => return outcome,
        }
        pause = PAUSE_MAX.min(pause * 2);
    }
}

/// Runs the steps of one change. The first may fail with `TryLater`, because nothing has been done
/// yet. Each later step is [repeated](finish) instead.
#[derive(Default)]
pub(super) struct Steps {
    has_begun: bool,
}

impl Steps {
    pub(super) fn run<E: Into<Error>>(
        &mut self,
        mut step: impl FnMut() -> Result<(), E>,
    ) -> Result<()> {
        let mut step = || step().map_err(E::into);
        if mem::replace(&mut self.has_begun, true) {
            finish(step)
        } else {
            step()
        }
    }
}

/// Converts the error of a flush, never to `TryLater`. Linux may have dropped the data that it
/// failed to write, so a retry that succeeded would prove nothing.
pub(super) fn without_try_later(error: impl Into<Error>) -> Error {
    match error.into() {
        Error::TryLater => Error::Io,
        error => error,
    }
}

const PAUSE_MIN: Duration = Duration::from_millis(1);
const PAUSE_MAX: Duration = Duration::from_millis(100);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_repeated_for_as_long_as_the_shortage_lasts() {
        let mut outcomes = [Err(Error::TryLater); 10].into_iter();
        assert_eq!(finish(|| outcomes.next().unwrap_or(Ok(()))), Ok(()));
    }

    #[test]
    fn only_the_first_step_of_a_change_can_fail_with_try_later() {
        let busy_once = || {
            let mut outcome = Some(Err(Error::TryLater));
            move || outcome.take().unwrap_or(Ok(()))
        };
        assert_eq!(Steps::default().run(busy_once()), Err(Error::TryLater));
        let mut steps = Steps::default();
        assert_eq!(steps.run(|| Ok::<_, Error>(())), Ok(()));
        assert_eq!(steps.run(busy_once()), Ok(()));
    }
}
