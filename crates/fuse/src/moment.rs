//! Points in time, in half the room that an `Instant` takes.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// A point in time, as nanoseconds since the first. The default is before every other.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct Moment(u64);

impl Moment {
    pub(crate) fn now() -> Self {
        static FIRST: LazyLock<Instant> = LazyLock::new(Instant::now);
        Self(FIRST.elapsed().as_nanos() as u64)
    }

    pub(crate) fn elapsed(self) -> Duration {
        Duration::from_nanos(Self::now().0 - self.0)
    }
}
