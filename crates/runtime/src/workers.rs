//! A pool of threads for the system calls that wait on one disk or service.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::event_loop;
use crate::job::Job;
use crate::thread_pool::ThreadPool;

/// Threads that start when they are needed and end when they are idle. Clones share them.
///
/// Whatever can stall by itself, such as a file system, should have a pool of its own. Jobs begin
/// in the order in which they are submitted. A new thread has the credentials of the thread that
/// submitted the job.
#[derive(Clone)]
pub struct Workers(Arc<ThreadPool>);

impl Workers {
    /// A pool of at most `threads_max` threads, each called `name`.
    pub fn new(name: &'static str, threads_max: usize) -> Self {
        Self(ThreadPool::new(name, threads_max))
    }

    /// Runs `work` on one of the threads.
    pub fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Job<T> {
        let (job, work) = Job::new(work);
        self.0.submit(work);
        job
    }

    /// Runs `work`, which can wait but seldom does, without handing it to another thread.
    ///
    /// The thread of the calling event loop runs `work` between two turns of the loop, and is
    /// replaced if it gets stuck. For a while after a brief job has slept, and outside an event
    /// loop, this is the same as [`Self::run`]. `work` must not change its thread's credentials.
    pub fn run_brief<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Job<T> {
        let (job, work) = Job::new(work);
        if let Err(work) = event_loop::enqueue(work, Some(&self.0)) {
            self.0.submit(work);
        }
        job
    }

    /// A [brief job](Self::run_brief) that nobody waits for, such as closing a file.
    pub fn defer(&self, work: impl FnOnce() + Send + 'static) {
        drop(self.run_brief(work));
    }

    /// Blocks until every job has ended, or for `timeout`. Returns whether all have ended.
    pub fn wait_until_idle(&self, timeout: Duration) -> bool {
        self.0.wait_until_idle(timeout)
    }
}

impl fmt::Debug for Workers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Workers").field(&self.0.name).finish()
    }
}
