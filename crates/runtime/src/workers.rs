//! A pool of threads for the system calls that wait on one disk or service.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::job::{self, Job, Work};
use crate::{event_loop, simulation};

/// Threads that start when they are needed and end when they are idle. Clones share them.
///
/// Whatever can stall by itself, such as a file system, should have a pool of its own. Jobs begin in
/// the order in which they are given. A new thread has the credentials of the one that gave the job.
#[derive(Clone)]
pub struct Workers(Arc<Shared>);

struct Shared {
    name: &'static str,
    threads_max: usize,
    state: Mutex<State>,
    has_work: Condvar,
    is_idle: Condvar,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Work>,
    threads: usize,
    /// The threads that are in a job.
    busy: usize,
    /// Brief jobs that are waiting for an event loop or running on one.
    brief: usize,
    /// Those of them that their loop has moved on without.
    stuck: usize,
    /// Until then, brief jobs go to the threads too.
    slow_until: Option<Instant>,
}

impl Workers {
    /// A pool of at most `threads_max` threads, each called `name`.
    pub fn new(name: &'static str, threads_max: usize) -> Self {
        Self(Arc::new(Shared {
            name,
            threads_max,
            state: Mutex::default(),
            has_work: Condvar::new(),
            is_idle: Condvar::new(),
        }))
    }

    /// Runs `work` on one of the threads.
    pub fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Job<T> {
        let (job, work) = Job::new(work);
        self.submit(work);
        job
    }

    /// Runs `work`, which can wait but seldom does, without handing it to another thread.
    ///
    /// The thread of the calling event loop does it between two turns, and is replaced if it gets
    /// stuck. For a while after a brief job has slept, and outside an event loop, this is the same
    /// as [`Self::run`]. `work` must not change its thread's credentials.
    pub fn run_brief<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Job<T> {
        let (job, work) = Job::new(work);
        if let Err(work) = event_loop::enqueue(work, Some(self)) {
            self.submit(work);
        }
        job
    }

    /// A [brief job](Self::run_brief) that nobody waits for, such as closing a file.
    pub fn defer(&self, work: impl FnOnce() + Send + 'static) {
        drop(self.run_brief(work));
    }

    /// Blocks until every job has ended, or for `timeout`. Returns whether they have.
    pub fn wait_until_idle(&self, timeout: Duration) -> bool {
        let mut state = self.0.state.lock();
        let is_at_work = |state: &mut State| !state.is_idle();
        let idle = &self.0.is_idle;
        idle.wait_while_for(&mut state, is_at_work, timeout);
        state.is_idle()
    }

    fn submit(&self, work: Work) {
        if let Some(lag) = simulation::lag() {
            tokio::spawn(async move {
                tokio::time::sleep(lag()).await;
                job::finish(work);
            });
            return;
        }
        let mut state = self.0.state.lock();
        state.queue.push_back(work);
        if state.queue.len() + state.busy <= state.threads {
            drop(state);
            self.0.has_work.notify_one();
        } else if state.threads < self.0.threads_max {
            state.threads += 1;
            drop(state);
            self.start_thread();
        }
    }

    fn start_thread(&self) {
        let shared = self.0.clone();
        let thread = thread::Builder::new().name(self.0.name.to_owned());
        if let Err(error) = thread.spawn(move || shared.work()) {
            let mut state = self.0.state.lock();
            state.threads -= 1;
            // Without any thread, the jobs would wait for ever.
            if state.threads == 0 {
                tracing::warn!("cannot start a thread, so other calls wait for this one: {error}");
                self.0.empty_queue(&mut state);
            }
        }
    }
}

impl fmt::Debug for Workers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Workers").field(&self.0.name).finish()
    }
}

/// What an event loop reports of the brief jobs that it has taken.
impl Workers {
    pub(crate) fn brief_job_queued(&self) {
        self.0.state.lock().brief += 1;
    }

    /// Whether a loop should run a brief job itself.
    pub(crate) fn is_quick(&self, now: Instant) -> bool {
        let state = self.0.state.lock();
        state.stuck == 0 && state.slow_until.is_none_or(|until| now >= until)
    }

    pub(crate) fn brief_job_declined(&self, work: Work) {
        self.submit(work);
        self.brief_job_ended(false, None);
    }

    pub(crate) fn brief_job_stuck(&self) {
        self.0.state.lock().stuck += 1;
    }

    pub(crate) fn brief_job_ended(&self, was_stuck: bool, slow_until: Option<Instant>) {
        let mut state = self.0.state.lock();
        state.brief -= 1;
        state.stuck -= usize::from(was_stuck);
        state.slow_until = state.slow_until.max(slow_until);
        if state.is_idle() {
            self.0.is_idle.notify_all();
        }
    }
}

impl Shared {
    fn work(&self) {
        let mut state = self.state.lock();
        loop {
            self.empty_queue(&mut state);
            if self.has_work.wait_for(&mut state, IDLE_TIME).timed_out() && state.queue.is_empty() {
                state.threads -= 1;
                return;
            }
        }
    }

    fn empty_queue(&self, state: &mut MutexGuard<'_, State>) {
        while let Some(work) = state.queue.pop_front() {
            state.busy += 1;
            MutexGuard::unlocked(state, || job::finish(work));
            state.busy -= 1;
        }
        if state.is_idle() {
            self.is_idle.notify_all();
        }
    }
}

impl State {
    fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.busy == 0 && self.brief == 0
    }
}

const IDLE_TIME: Duration = Duration::from_secs(10);
