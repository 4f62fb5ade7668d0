//! The time and the randomness that the simulated thread sees.

use std::cell::Cell;
use std::time::Duration;

thread_local! {
    static NOW: Cell<Option<Duration>> = const { Cell::new(None) };
    static ENTROPY: Cell<u64> = const { Cell::new(0) };
}

pub(super) fn start(seed: u64) {
    NOW.set(Some(Duration::ZERO));
    ENTROPY.set(seed);
    fastrand::seed(seed);
}

pub(super) fn is_virtual() -> bool {
    NOW.get().is_some()
}

/// The time since the run began. Reading it never moves it, so logging changes nothing.
pub(crate) fn now() -> Duration {
    NOW.get().expect("this thread is simulated")
}

pub(crate) fn advance_to(time: Duration) {
    NOW.set(Some(now().max(time)));
}

pub(super) fn fill_with_entropy(bytes: &mut [u8]) {
    let mut rng = fastrand::Rng::with_seed(ENTROPY.get());
    rng.fill(bytes);
    ENTROPY.set(rng.get_seed());
}
