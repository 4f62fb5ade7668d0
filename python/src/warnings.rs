//! The client's warnings as Python's.
//!
//! The client logs them on the runtime's threads, which never take the GIL. They wait in a queue,
//! and the next Python thread that gets the result of a call issues them.

use std::cell::OnceCell;
use std::ffi::CString;
use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, SyncSender};

use parking_lot::Mutex;
use pyo3::create_exception;
use pyo3::exceptions::PyUserWarning;
use pyo3::prelude::*;

create_exception!(
    flitfs,
    NFSWarning,
    PyUserWarning,
    "Something did not go as asked, though the call succeeded."
);

/// The warnings of one runtime that are yet to be issued.
pub(crate) struct Warnings {
    sender: SyncSender<CString>,
    /// Locked only under the GIL, and so never during a fork.
    receiver: Mutex<Receiver<CString>>,
}

impl Warnings {
    pub(crate) fn new() -> Self {
        let (sender, receiver) = mpsc::sync_channel(QUEUE_LEN_MAX);
        let receiver = Mutex::new(receiver);
        Self { sender, receiver }
    }

    /// A function that sends the warnings of the thread that calls it here.
    pub(crate) fn collector(&self) -> impl Fn() + Send + Sync + 'static {
        let sender = self.sender.clone();
        move || QUEUE.with(|queue| _ = queue.set(sender.clone()))
    }

    /// Fails if a filter makes one of the warnings an exception.
    pub(crate) fn issue(&self, py: Python<'_>) -> PyResult<()> {
        let texts = Vec::from_iter(self.receiver.lock().try_iter());
        let category = py.get_type::<NFSWarning>();
        texts
            .iter()
            .try_for_each(|text| PyErr::warn(py, &category, text, 1))
    }
}

/// Has the client's log write its warnings to their thread's queue.
pub(crate) fn capture_log() {
    let log = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .without_time()
        .with_level(false)
        .with_target(false)
        .with_writer(|| QueueWriter);
    // It fails only if the module has been initialised before.
    _ = log.try_init();
}

/// Gets each line of the log in one write.
struct QueueWriter;

impl Write for QueueWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let text = CString::new(line.trim_ascii())?;
        QUEUE.with(|queue| _ = queue.get().map(|queue| queue.try_send(text)));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

thread_local! {
    static QUEUE: OnceCell<SyncSender<CString>> = const { OnceCell::new() };
}

/// Each call copies one file and then empties the queue, so few warnings ever wait.
const QUEUE_LEN_MAX: usize = 1024;
