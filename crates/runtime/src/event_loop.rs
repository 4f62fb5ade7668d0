//! Event loops that replace their thread if it gets stuck in a system call.
//!
//! Linux cannot say in advance whether a buffered write or a lookup will wait. Nearly all do not,
//! and handing each to another thread would cost more than the system call. So a loop's own thread
//! makes them, as *brief jobs*, between two turns of the loop:
//!
//! 1. A task queues a job and is suspended. That ends the turn.
//! 2. The thread leaves tokio, and stores the runtime where another thread can take it.
//! 3. It runs the jobs, takes the runtime back, and wakes their tasks.
//!
//! A monitor looks at the loops every two milliseconds while they run jobs. If it sees the same job
//! twice, it starts a new thread for that loop. No task's stack is on the old thread, so every
//! other call goes on, even on the same connection. The old thread ends when its job returns.
//!
//! Only the monitor starts threads for a loop, so each new thread has the credentials of the first.
//! Linux lets only a thread with the opener's credentials write to an RDMA device
//! (`ib_safe_file_access`).

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};
use std::{fmt, io, mem};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::runtime::{Builder, Handle, Runtime};

use crate::job::{self, Job, Work};
use crate::thread_pool::ThreadPool;
use crate::{Reservation, descriptors, simulation, sys};

/// Single-threaded tokio runtimes. Dropping them drops their tasks, and waits for no job.
pub struct EventLoops {
    handles: Vec<Handle>,
    loops: Vec<Arc<EventLoop>>,
    monitor: Arc<Monitor>,
    monitor_thread: Option<JoinHandle<()>>,
}

impl EventLoops {
    /// Starts `count` loops.
    pub fn start(count: usize) -> io::Result<Self> {
        let mut this = Self {
            handles: Vec::new(),
            loops: Vec::new(),
            monitor: Arc::default(),
            monitor_thread: None,
        };
        if simulation::lag().is_some() {
            this.handles.push(Handle::current());
            return Ok(this);
        }
        for index in 0..count {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            this.handles.push(runtime.handle().clone());
            let event_loop = Arc::new(EventLoop {
                index,
                state: Mutex::default(),
                ended: Condvar::new(),
                monitor: this.monitor.clone(),
                _descriptors: descriptors().charge(RUNTIME_DESCRIPTORS),
            });
            event_loop.state.lock().runtime = Some(runtime);
            event_loop.start_thread()?;
            this.loops.push(event_loop);
        }
        let monitor = this.monitor.clone();
        let loops = this.loops.clone();
        let thread = thread::Builder::new().name("flitfs-monitor".to_owned());
        let thread = thread.spawn(move || monitor.run(&loops))?;
        this.monitor.thread.get_or_init(|| thread.thread().clone());
        this.monitor_thread = Some(thread);
        Ok(this)
    }

    /// One handle for each loop, for spawning tasks on it.
    pub fn handles(&self) -> &[Handle] {
        &self.handles
    }
}

impl Drop for EventLoops {
    fn drop(&mut self) {
        for event_loop in &self.loops {
            let mut state = event_loop.state.lock();
            state.is_stopping = true;
            state.end_turn();
        }
        for event_loop in &self.loops {
            let is_running = |state: &mut LoopState| !state.has_ended;
            let mut state = event_loop.state.lock();
            event_loop.ended.wait_while(&mut state, is_running);
        }
        self.monitor.is_stopped.store(true, SeqCst);
        if let Some(thread) = self.monitor_thread.take() {
            thread.thread().unpark();
            _ = thread.join();
        }
    }
}

impl fmt::Debug for EventLoops {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventLoops").finish_non_exhaustive()
    }
}

/// Whether the caller is a task of one of the [`EventLoops`], and so must not wait.
pub fn is_event_loop() -> bool {
    CURRENT.with_borrow(Option::is_some)
}

/// Whether the caller is a job that has borrowed the thread of an event loop.
pub fn is_in_brief_job() -> bool {
    IS_LOOP_THREAD.get() && !is_event_loop()
}

/// Like [`Workers::run_brief`](crate::Workers::run_brief), for work that has no pool to go to. Each
/// such job that blocks costs a thread, so a caller should have only one such job at a time.
/// Outside an event loop it runs at once.
pub fn run_between_turns<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Job<T> {
    let (job, work) = Job::new(work);
    if let Err(work) = enqueue(work, None) {
        job::finish(work);
    }
    job
}

/// Queues a brief job on the caller's event loop. Outside an event loop, it returns the work as the
/// error.
pub(crate) fn enqueue(work: Work, pool: Option<&Arc<ThreadPool>>) -> Result<(), Work> {
    CURRENT.with_borrow(|current| {
        let Some(event_loop) = current else {
            return Err(work);
        };
        let pool = pool.inspect(|pool| pool.brief_job_queued()).cloned();
        let mut state = event_loop.state.lock();
        state.queue.push_back((work, pool));
        state.end_turn();
        Ok(())
    })
}

thread_local! {
    /// The loop whose tasks this thread is running. It is unset during a brief job.
    static CURRENT: RefCell<Option<Arc<EventLoop>>> = const { RefCell::new(None) };
    static IS_LOOP_THREAD: Cell<bool> = const { Cell::new(false) };
}

struct EventLoop {
    index: usize,
    state: Mutex<LoopState>,
    ended: Condvar,
    monitor: Arc<Monitor>,
    _descriptors: Reservation,
}

#[derive(Default)]
struct LoopState {
    /// The loop's runtime, which is stored here between turns.
    runtime: Option<Runtime>,
    /// Waking this ends the current turn.
    turn: Option<Waker>,
    queue: VecDeque<(Work, Option<Arc<ThreadPool>>)>,
    /// The tasks whose jobs have ended. Waking them from inside a turn takes no system call.
    finished: Vec<Waker>,
    /// Incremented when a job begins, and when it ends or its thread is replaced, so it is odd
    /// during a job.
    steps: u64,
    /// The pool of the job that is running.
    pool: Option<Arc<ThreadPool>>,
    is_stopping: bool,
    has_ended: bool,
}

impl LoopState {
    fn end_turn(&mut self) {
        if let Some(turn) = self.turn.take() {
            turn.wake();
        }
    }
}

impl EventLoop {
    fn start_thread(self: &Arc<Self>) -> io::Result<()> {
        let event_loop = self.clone();
        let thread = thread::Builder::new().name(format!("flitfs-loop-{}", self.index));
        thread.spawn(move || event_loop.drive()).map(drop)
    }

    /// Alternates between turns of the runtime and brief jobs, until the loop stops or this thread
    /// is replaced.
    fn drive(self: Arc<Self>) {
        IS_LOOP_THREAD.set(true);
        let mut finished = Vec::new();
        let mut state = self.state.lock();
        while !state.is_stopping {
            let runtime = state.runtime.take().expect("no other thread is in a turn");
            mem::swap(&mut finished, &mut state.finished);
            MutexGuard::unlocked(&mut state, || {
                CURRENT.set(Some(self.clone()));
                runtime.block_on(poll_fn(|cx| self.poll_turn(cx, &mut finished)));
                CURRENT.set(None);
            });
            state.runtime = Some(runtime);
            if !self.run_jobs(&mut state) {
                return;
            }
        }
        // Dropping the tasks may queue further jobs, which close their files.
        let runtime = state.runtime.take();
        MutexGuard::unlocked(&mut state, || {
            CURRENT.set(Some(self.clone()));
            drop(runtime);
            CURRENT.set(None);
        });
        if self.run_jobs(&mut state) {
            state.has_ended = true;
            self.ended.notify_all();
        }
    }

    fn poll_turn(&self, cx: &mut Context<'_>, finished: &mut Vec<Waker>) -> Poll<()> {
        finished.drain(..).for_each(Waker::wake);
        let mut state = self.state.lock();
        if state.is_stopping || !state.queue.is_empty() {
            return Poll::Ready(());
        }
        state.turn = Some(cx.waker().clone());
        Poll::Pending
    }

    /// Runs the queued jobs. Returns false if this thread has been replaced.
    fn run_jobs(&self, state: &mut MutexGuard<'_, LoopState>) -> bool {
        let mut sleeps = sys::voluntary_context_switches();
        let mut now = Instant::now();
        while let Some((work, pool)) = state.queue.pop_front() {
            if let Some(pool) = pool.as_ref().filter(|pool| !pool.is_quick(now)) {
                MutexGuard::unlocked(state, || pool.brief_job_declined(work));
                continue;
            }
            state.steps += 1;
            state.pool.clone_from(&pool);
            let steps = state.steps;
            let began = now;
            self.monitor.wake();
            let waker = MutexGuard::unlocked(state, work);
            now = Instant::now();

            let is_replaced = state.steps != steps;
            if let Some(pool) = pool {
                let took = now - began;
                let has_slept = took >= SLEEP_MIN
                    && mem::replace(&mut sleeps, sys::voluntary_context_switches()) != sleeps;
                let penalty = took.min(2 * TICK) * PENALTY_FACTOR;
                pool.brief_job_ended(is_replaced, has_slept.then(|| now + penalty));
            }
            if is_replaced {
                MutexGuard::unlocked(state, || waker.map(Waker::wake));
                return false;
            }
            state.steps += 1;
            state.pool = None;
            state.finished.extend(waker);
        }
        true
    }

    /// Replaces the thread if it is still in the same job as at the last check, whose step count is
    /// `seen`. Returns whether the loop has had any job since then.
    fn check(self: &Arc<Self>, seen: &mut u64) -> bool {
        let mut state = self.state.lock();
        if mem::replace(seen, state.steps) != state.steps {
            return true;
        }
        let is_stuck = state.steps % 2 == 1;
        // If no thread can be had, the next tick tries again.
        if is_stuck && self.start_thread().is_ok() {
            state.steps += 1;
            if let Some(pool) = state.pool.take() {
                pool.brief_job_stuck();
            }
        }
        is_stuck
    }
}

/// Watches for a loop whose thread is stuck in a job. It sleeps while there are no jobs.
#[derive(Default)]
struct Monitor {
    thread: OnceLock<Thread>,
    is_asleep: AtomicBool,
    is_stopped: AtomicBool,
}

impl Monitor {
    fn run(&self, loops: &[Arc<EventLoop>]) {
        let mut seen = vec![0; loops.len()];
        while !self.is_stopped.load(SeqCst) {
            let checks = loops
                .iter()
                .zip(&mut seen)
                .map(|(event_loop, seen)| event_loop.check(seen));
            if checks.filter(|&has_had_jobs| has_had_jobs).count() > 0 {
                self.is_asleep.store(false, SeqCst);
                thread::sleep(TICK);
            } else if self.is_asleep.swap(true, SeqCst) {
                // The flag was set before this check, so a job that the check missed will unpark
                // the thread.
                thread::park();
            }
        }
    }

    fn wake(&self) {
        if self.is_asleep.load(SeqCst)
            && let Some(thread) = self.thread.get()
        {
            thread.unpark();
        }
    }
}

/// The descriptors of a tokio runtime: two for epoll, an eventfd, and a socket for signals.
const RUNTIME_DESCRIPTORS: usize = 4;
/// The monitor's period. A stuck job holds its loop up for one to two ticks.
const TICK: Duration = Duration::from_millis(2);
/// No disk answers sooner than this, so shorter jobs skip the `getrusage` that tells whether they
/// slept.
const SLEEP_MIN: Duration = Duration::from_micros(50);
/// After a job has slept, its pool's jobs stay off the loops this many times as long. So a loop
/// spends at most a twentieth of its time waiting for one disk.
const PENALTY_FACTOR: u32 = 20;
