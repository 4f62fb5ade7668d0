//! Tasks and time limits, and what becomes of work whose future is dropped.

use std::panic;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::task::{JoinError, JoinHandle};

use crate::Cause;

/// What a task returned. A panic goes on in the waiter, so that it cannot pass for success.
pub(crate) async fn outcome<T>(joined: Result<T, JoinError>) -> T {
    match joined.map_err(JoinError::try_into_panic) {
        Ok(value) => value,
        Err(Ok(payload)) => panic::resume_unwind(payload),
        // The runtime is shutting down, and the waiter is about to be dropped too.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Does `work`, which may wait for a disk, off the event loop.
pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    outcome(tokio::task::spawn_blocking(work).await).await
}

/// Awaits `calls`, or fails with a timeout if they take longer than `after`.
///
/// The wait goes in steps, so that a suspension of this process uses up only one step.
pub async fn within<T>(
    after: Duration,
    calls: impl Future<Output = Result<T, Cause>>,
) -> Result<T, Cause> {
    let mut calls = pin!(calls);
    for _ in 0..WAIT_STEPS {
        if let Ok(result) = tokio::time::timeout(after / WAIT_STEPS, &mut calls).await {
            return result;
        }
    }
    Err(Cause::Rpc(flitfs_rpc::Error::TimedOut {
        after,
        cause: None,
    }))
}

/// A suspension of this process costs a wait at most one of this many equal parts.
pub(crate) const WAIT_STEPS: u32 = 8;

/// Work that must not be left half-done. It costs a task only if it is dropped before its end.
pub(crate) struct RunToCompletion<T: 'static> {
    work: Option<Pin<Box<dyn Future<Output = T> + Send>>>,
    /// The runtime on which the work goes on after a drop. Whoever drops the future may be in no
    /// runtime, or in one that is ending.
    runtime: Handle,
}

impl<T> RunToCompletion<T> {
    pub(crate) fn new(runtime: Handle, work: impl Future<Output = T> + Send + 'static) -> Self {
        Self {
            work: Some(Box::pin(work)),
            runtime,
        }
    }
}

impl<T> Future for RunToCompletion<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let work = self.work.as_mut().expect("it is not polled after its end");
        let output = ready!(work.as_mut().poll(cx));
        self.work = None;
        Poll::Ready(output)
    }
}

impl<T> Drop for RunToCompletion<T> {
    fn drop(&mut self) {
        if let Some(work) = self.work.take().filter(|_| !std::thread::panicking()) {
            self.runtime.spawn(async { drop(work.await) });
        }
    }
}

/// A running task, which is cancelled when this is dropped. Its panic goes on in the waiter.
#[derive(Debug)]
pub(crate) struct Task<T>(JoinHandle<T>);

impl<T: Send + 'static> Task<T> {
    pub(crate) fn spawn(work: impl Future<Output = T> + Send + 'static) -> Self {
        Self(tokio::spawn(work))
    }
}

impl<T> Future for Task<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let joined = ready!(Pin::new(&mut self.0).poll(cx));
        pin!(outcome(joined)).poll(cx)
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// A set of running tasks, which are cancelled when it is dropped.
pub(crate) struct Tasks<T>(tokio::task::JoinSet<T>);

impl<T: Send + 'static> Tasks<T> {
    pub(crate) fn new() -> Self {
        Self(tokio::task::JoinSet::new())
    }

    pub(crate) fn spawn(&mut self, task: impl Future<Output = T> + Send + 'static) {
        self.0.spawn(task);
    }

    /// What the next task to end returns, or `None` if there are no tasks.
    pub(crate) async fn next(&mut self) -> Option<T> {
        Some(outcome(self.0.join_next().await?).await)
    }

    /// Like [`Self::next`], but waits only if there are at least `limit` tasks.
    pub(crate) async fn reap(&mut self, limit: usize) -> Option<T> {
        if self.0.len() >= limit {
            return self.next().await;
        }
        Some(outcome(self.0.try_join_next()?).await)
    }
}
