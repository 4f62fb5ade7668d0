//! The thread that runs the connections, waiting for it, and what a `fork` does to it.
//!
//! A forked child has its parent's memory and sockets, but not this thread. Whatever the child
//! inherits may be locked or half-changed, and dropping it would tell the server or the shared
//! epoll instance that the parent has gone. So the child starts a thread of its own, and leaks the
//! rest.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{future, mem, process, thread};

use parking_lot::Mutex;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use tokio::runtime::{Builder, Handle};
use tokio::task::AbortHandle;

use crate::warnings::Warnings;

/// The runtime of one process. It is never shut down.
pub(crate) struct Runtime {
    pid: u32,
    handle: Handle,
    pub(crate) warnings: Warnings,
}

impl Runtime {
    /// This process's runtime, which the first call starts.
    pub(crate) fn current(_: Python<'_>) -> PyResult<&'static Self> {
        // Locked only under the GIL, and so never during a fork.
        static CURRENT: Mutex<Option<&Runtime>> = Mutex::new(None);
        let mut current = CURRENT.lock();
        if let Some(runtime) = current.filter(|runtime| runtime.is_ours()) {
            return Ok(runtime);
        }
        let warnings = Warnings::new();
        let collect_warnings = warnings.collector();
        let runtime = Builder::new_current_thread()
            .enable_all()
            .on_thread_start(warnings.collector())
            .build()?;
        let pid = process::id();
        let handle = runtime.handle().clone();
        thread::Builder::new()
            .name("flitfs".into())
            .spawn(move || {
                collect_warnings();
                runtime.block_on(future::pending::<()>())
            })?;
        Ok(current.insert(Box::leak(Box::new(Self {
            pid,
            handle,
            warnings,
        }))))
    }

    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Task<T> {
        let (sender, outcome) = mpsc::sync_channel(1);
        let task = self
            .handle
            .spawn(async move { drop(sender.send(work.await)) });
        Task {
            outcome: Mutex::new(outcome),
            abort: task.abort_handle(),
        }
    }

    /// Does `work` without the GIL.
    pub(crate) fn block<T: Send>(
        &'static self,
        py: Python<'_>,
        work: impl FnOnce(&mut Waiter) -> PyResult<T> + Send,
    ) -> PyResult<T> {
        py.detach(|| {
            let _inside = self.handle.enter();
            work(&mut Waiter {
                runtime: self,
                next_check: Instant::now() + SIGNAL_INTERVAL,
            })
        })
    }

    fn is_ours(&self) -> bool {
        self.pid == process::id()
    }
}

/// Work under way on the runtime. Dropping it cancels the work.
pub(crate) struct Task<T> {
    /// The mutex is there to make the receiver `Sync`, and is never locked.
    outcome: Mutex<mpsc::Receiver<T>>,
    abort: AbortHandle,
}

impl<T> Task<T> {
    /// What the work returned, if it ends by `deadline`.
    pub(crate) fn outcome_by(&mut self, deadline: Instant) -> Result<T, RecvTimeoutError> {
        let outcome = self.outcome.get_mut();
        outcome.recv_timeout(deadline.saturating_duration_since(Instant::now()))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.abort.abort();
    }
}

/// A Python thread that has let go of the GIL.
pub(crate) struct Waiter {
    pub(crate) runtime: &'static Runtime,
    next_check: Instant,
}

impl Waiter {
    /// Waits for `task`. If a Python signal handler raises an exception, returns that and leaves
    /// the task running.
    pub(crate) fn wait<T>(&mut self, task: &mut Task<T>) -> PyResult<T> {
        loop {
            if Instant::now() >= self.next_check {
                Python::try_attach(|py| py.check_signals()).transpose()?;
                self.next_check = Instant::now() + SIGNAL_INTERVAL;
            }
            match task.outcome_by(self.next_check) {
                Ok(outcome) => return Ok(outcome),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    return Err(PyRuntimeError::new_err("the NFS client panicked"));
                }
            }
        }
    }

    /// Does `work` on the runtime, and cancels it if a signal handler raises an exception.
    pub(crate) fn run<T: Send + 'static>(
        &mut self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> PyResult<T> {
        self.wait(&mut self.runtime.spawn(work))
    }
}

/// A value that only the process that made it can use or drop.
pub(crate) struct ProcessLocal<T> {
    pub(crate) runtime: &'static Runtime,
    /// `None` once it is dropped.
    value: Option<T>,
}

impl<T> ProcessLocal<T> {
    pub(crate) fn new(runtime: &'static Runtime, value: T) -> Self {
        let value = Some(value);
        Self { runtime, value }
    }

    pub(crate) fn get(&self) -> PyResult<&T> {
        let value = self.value.as_ref().filter(|_| self.runtime.is_ours());
        value.ok_or_else(inherited)
    }

    pub(crate) fn get_mut(&mut self) -> PyResult<&mut T> {
        let value = self.value.as_mut().filter(|_| self.runtime.is_ours());
        value.ok_or_else(inherited)
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.runtime.is_ours() {
            // Dropping a file spawns the task that closes it, which needs the runtime.
            let _inside = self.runtime.handle.enter();
            self.value = None;
        } else {
            mem::forget(self.value.take());
        }
    }
}

fn inherited() -> PyErr {
    PyRuntimeError::new_err("the connection belongs to the parent of this process")
}

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);
