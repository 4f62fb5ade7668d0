//! Waiting for what another thread, another process or the kernel does.

use std::iter;
use std::panic::Location;
use std::thread;
use std::time::{Duration, Instant};

/// Far longer than any step of a test takes on a busy machine, so it only turns a hang into a failure.
///
/// It is shorter than the server's default lease of 90 s, whose expiry would end many a wait.
pub const TIMEOUT: Duration = Duration::from_secs(80);

/// Repeats `attempt` until it returns a value, and fails the test after [`TIMEOUT`].
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    for pause in pauses() {
        if let Some(value) = attempt() {
            return value;
        }
        thread::sleep(pause);
    }
    panic!("still waiting after {TIMEOUT:?}");
}

/// Blocks until `condition` holds, and fails the test after [`TIMEOUT`].
#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    eventually(|| condition().then_some(()));
}

/// Like [`wait_until`], but lets the runtime's other tasks run meanwhile.
#[track_caller]
pub fn until(mut condition: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    let caller = Location::caller();
    async move {
        for pause in pauses() {
            if condition().await {
                return;
            }
            tokio::time::sleep(pause).await;
        }
        panic!("still waiting at {caller} after {TIMEOUT:?}");
    }
}

/// Pauses that double from 1 ms to 16 ms, until [`TIMEOUT`] has passed.
fn pauses() -> impl Iterator<Item = Duration> {
    let deadline = Instant::now() + TIMEOUT;
    let millis = [1, 2, 4, 8].into_iter().chain(iter::repeat(16));
    millis
        .map(Duration::from_millis)
        .take_while(move |_| Instant::now() < deadline)
}
