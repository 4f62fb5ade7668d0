//! A piece of blocking work, and the future of its result.

use std::panic::{self, AssertUnwindSafe};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::{fmt, thread};

use parking_lot::Mutex;

/// The result of work that runs outside the event loop. If the work panics, so does this future.
///
/// The work runs even if this future is dropped.
pub struct Job<T>(Arc<Mutex<Outcome<T>>>);

struct Outcome<T> {
    result: Option<thread::Result<T>>,
    waker: Option<Waker>,
}

/// The closure behind a [`Job`]. Whoever runs it must wake the waker that it returns.
pub(crate) type Work = Box<dyn FnOnce() -> Option<Waker> + Send>;

impl<T: Send + 'static> Job<T> {
    pub(crate) fn new(work: impl FnOnce() -> T + Send + 'static) -> (Self, Work) {
        let outcome = Arc::new(Mutex::new(Outcome {
            result: None,
            waker: None,
        }));
        let job = Self(outcome.clone());
        let work = move || {
            let result = panic::catch_unwind(AssertUnwindSafe(work));
            let mut outcome = outcome.lock();
            outcome.result = Some(result);
            outcome.waker.take()
        };
        (job, Box::new(work))
    }
}

impl<T> Future for Job<T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let mut outcome = self.0.lock();
        match outcome.result.take() {
            Some(Ok(value)) => Poll::Ready(value),
            Some(Err(panic)) => panic::resume_unwind(panic),
            None => {
                outcome.waker = Some(cx.waker().clone());
                Poll::Pending
            }
        }
    }
}

impl<T> fmt::Debug for Job<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").finish_non_exhaustive()
    }
}

/// Does `work` on this thread.
pub(crate) fn finish(work: Work) {
    if let Some(waker) = work() {
        waker.wake();
    }
}
