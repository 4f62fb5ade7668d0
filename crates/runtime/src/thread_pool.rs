//! The threads and the queue behind [`Workers`](crate::Workers), and the record of how their brief
//! jobs have fared on the event loops.
//!
//! Threads are woken one at a time: each wakes the next if it leaves a job in the queue. So no job
//! waits for one that is stuck, and yet a burst of short jobs is done by the first few threads.

use std::collections::VecDeque;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::job::{self, Work};
use crate::simulation;

pub(crate) struct ThreadPool {
    pub(crate) name: &'static str,
    threads_max: usize,
    state: Mutex<PoolState>,
    has_work: Condvar,
    is_idle: Condvar,
}

#[derive(Default)]
struct PoolState {
    queue: VecDeque<Work>,
    threads: usize,
    /// The threads that are in a job.
    busy: usize,
    /// Whether a thread has been woken or started, and has yet to look at the queue.
    is_thread_coming: bool,
    /// Brief jobs that are waiting for an event loop or running on one.
    brief: usize,
    /// The brief jobs that are stuck, and whose loops have moved to another thread.
    stuck: usize,
    /// Until this time, brief jobs go to the pool's threads too.
    slow_until: Option<Instant>,
}

impl ThreadPool {
    pub(crate) fn new(name: &'static str, threads_max: usize) -> Arc<Self> {
        Arc::new(Self {
            name,
            threads_max,
            state: Mutex::default(),
            has_work: Condvar::new(),
            is_idle: Condvar::new(),
        })
    }

    pub(crate) fn wait_until_idle(&self, timeout: Duration) -> bool {
        let mut state = self.state.lock();
        let is_at_work = |state: &mut PoolState| !state.is_idle();
        self.is_idle.wait_while_for(&mut state, is_at_work, timeout);
        state.is_idle()
    }

    pub(crate) fn submit(self: &Arc<Self>, work: Work) {
        if let Some(lag) = simulation::lag() {
            tokio::spawn(async move {
                tokio::time::sleep(lag()).await;
                job::finish(work);
            });
            return;
        }
        let mut state = self.state.lock();
        state.queue.push_back(work);
        self.call_thread(&mut state);
    }

    /// Sees that a thread is on its way to the queue, unless all that there may be are busy.
    fn call_thread(self: &Arc<Self>, state: &mut MutexGuard<'_, PoolState>) {
        if state.is_thread_coming || state.queue.is_empty() {
            return;
        }
        if self.has_work.notify_one() {
            state.is_thread_coming = true;
        } else if state.threads < self.threads_max {
            self.start_thread(state);
        }
    }

    fn start_thread(self: &Arc<Self>, state: &mut MutexGuard<'_, PoolState>) {
        state.threads += 1;
        state.is_thread_coming = true;
        let pool = self.clone();
        let thread = thread::Builder::new().name(self.name.to_owned());
        if let Err(error) = MutexGuard::unlocked(state, || thread.spawn(move || pool.work())) {
            state.threads -= 1;
            // A job that came meanwhile has called no thread.
            state.is_thread_coming = self.has_work.notify_one();
            // Without any thread, the jobs would wait for ever.
            if state.threads == 0 {
                tracing::warn!("cannot start a thread, so other calls wait for this one: {error}");
                self.empty_queue(state, |_| ());
            }
        }
    }

    fn work(self: Arc<Self>) {
        let mut state = self.state.lock();
        state.is_thread_coming = false;
        loop {
            self.empty_queue(&mut state, |state| self.call_thread(state));
            let is_unneeded = self.has_work.wait_for(&mut state, IDLE_TIME).timed_out();
            state.is_thread_coming = false;
            if is_unneeded && state.queue.is_empty() {
                state.threads -= 1;
                return;
            }
        }
    }

    fn empty_queue(
        &self,
        state: &mut MutexGuard<'_, PoolState>,
        before_job: impl Fn(&mut MutexGuard<'_, PoolState>),
    ) {
        while let Some(work) = state.queue.pop_front() {
            state.busy += 1;
            before_job(state);
            MutexGuard::unlocked(state, || job::finish(work));
            state.busy -= 1;
        }
        if state.is_idle() {
            self.is_idle.notify_all();
        }
    }
}

/// What an event loop reports of the brief jobs that it has taken.
impl ThreadPool {
    pub(crate) fn brief_job_queued(&self) {
        self.state.lock().brief += 1;
    }

    /// Whether a loop should run a brief job itself.
    pub(crate) fn is_quick(&self, now: Instant) -> bool {
        let state = self.state.lock();
        state.stuck == 0 && state.slow_until.is_none_or(|until| now >= until)
    }

    pub(crate) fn brief_job_declined(self: &Arc<Self>, work: Work) {
        self.submit(work);
        self.brief_job_ended(false, None);
    }

    pub(crate) fn brief_job_stuck(&self) {
        self.state.lock().stuck += 1;
    }

    pub(crate) fn brief_job_ended(&self, was_stuck: bool, slow_until: Option<Instant>) {
        let mut state = self.state.lock();
        state.brief -= 1;
        state.stuck -= usize::from(was_stuck);
        state.slow_until = state.slow_until.max(slow_until);
        if state.is_idle() {
            self.is_idle.notify_all();
        }
    }
}

impl PoolState {
    fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.busy == 0 && self.brief == 0
    }
}

const IDLE_TIME: Duration = Duration::from_secs(10);
