//! Making short system calls off the event loop, many for each wake-up of a thread.
//!
//! Handing a call to a thread and its result back costs more than most calls on cached files do. So
//! the calls of many files are queued, and a thread makes a batch of them in a row. That would waste
//! time where each call waits, as on a network file system or a cold disk. While calls are slow,
//! each therefore gets a thread to itself.

use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::task::blocking;

#[derive(Clone, Default)]
pub(super) struct Batcher(Arc<Mutex<Queue>>);

#[derive(Default)]
struct Queue {
    /// Each with the number of system calls that it stands for.
    calls: VecDeque<(u32, Call)>,
    /// The tasks that are taking calls from the queue.
    workers: usize,
    /// A moving average of the time that a call takes.
    call_time: Duration,
}

/// Runs on a blocking thread. Its reply is delivered on the event loop, which wakes no thread.
type Call = Box<dyn FnOnce() -> Reply + Send>;
type Reply = Box<dyn FnOnce() + Send>;

impl Batcher {
    /// Does `work` on a blocking thread, even if the future is dropped.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        self.run_many(1, work).await
    }

    /// Like [`Self::run`], for work that is about as long as `count` short calls.
    pub(super) async fn run_many<T: Send + 'static>(
        &self,
        count: u32,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let (sender, outcome) = oneshot::channel();
        self.push(
            count,
            Box::new(move || {
                let outcome = panic::catch_unwind(AssertUnwindSafe(work));
                Box::new(move || drop(sender.send(outcome)))
            }),
        );
        match outcome.await {
            Ok(outcome) => outcome.unwrap_or_else(|payload| panic::resume_unwind(payload)),
            // The runtime is shutting down, and the waiter is about to be dropped too.
            Err(_) => std::future::pending().await,
        }
    }

    fn push(&self, count: u32, call: Call) {
        let mut queue = self.0.lock();
        queue.calls.push_back((count, call));
        if queue.workers < queue.limits().workers {
            queue.workers += 1;
            drop(queue);
            tokio::spawn(self.clone().work());
        }
    }

    async fn work(self) {
        loop {
            // Let the other tasks that are ready add their calls.
            tokio::task::yield_now().await;
            let Some((count, batch)) = self.0.lock().take_batch() else {
                return;
            };
            let (replies, elapsed) = blocking(move || {
                let started = Instant::now();
                let replies = Vec::from_iter(batch.into_iter().map(|call| call()));
                (replies, started.elapsed())
            })
            .await;
            self.0.lock().note(count, elapsed);
            replies.into_iter().for_each(|reply| reply());
        }
    }
}

impl Queue {
    /// The next calls to make, and their count. If there are none, the worker must end.
    fn take_batch(&mut self) -> Option<(u32, Vec<Call>)> {
        let limits = self.limits();
        if self.calls.is_empty() || self.workers > limits.workers {
            self.workers -= 1;
            return None;
        }
        let mut batch = Vec::new();
        let mut total = 0;
        while total < limits.batch_calls
            && let Some((count, call)) = self.calls.pop_front()
        {
            batch.push(call);
            total += count;
        }
        Some((total, batch))
    }

    fn note(&mut self, calls: u32, elapsed: Duration) {
        // One call that was preempted or met a journal commit must not count for too much.
        let call_time = (elapsed / calls).min(4 * SLOW_CALL);
        let weight = calls.min(CALLS_AVERAGED);
        self.call_time =
            (self.call_time * (CALLS_AVERAGED - weight) + call_time * weight) / CALLS_AVERAGED;
    }

    fn limits(&self) -> Limits {
        if self.call_time < SLOW_CALL {
            FAST
        } else {
            SLOW
        }
    }
}

struct Limits {
    workers: usize,
    batch_calls: u32,
}

const FAST: Limits = Limits {
    workers: 2,
    batch_calls: 64,
};
const SLOW: Limits = Limits {
    workers: 64,
    batch_calls: 1,
};
const SLOW_CALL: Duration = Duration::from_micros(250);
const CALLS_AVERAGED: u32 = 16;
