//! Ending connections. A server that is not told keeps an NFSv4 client until its lease runs out,
//! and after a restart makes everyone wait for it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use flitfs_client::Client;
use pyo3::prelude::*;

use crate::runtime::{ProcessLocal, Runtime, Task};

/// Whoever holds one keeps [`disconnect_unused`] from ending it.
pub(crate) type Connection = Arc<ProcessLocal<Client>>;

pub(crate) fn register(_: Python<'_>, runtime: &'static Runtime, client: Client) -> Connection {
    let connection = Arc::new(ProcessLocal::new(runtime, client));
    all().push(connection.clone());
    connection
}

/// Ends the connections that no client, file or call uses.
#[pyfunction]
pub(crate) fn disconnect_unused(py: Python<'_>) {
    let unused = Vec::from_iter(all().extract_if(.., |it| Arc::strong_count(it) == 1));
    py.detach(|| close(&unused));
}

/// Ends all connections once the interpreter has finished. Python's `atexit` comes too early: files
/// that were left open are flushed after it.
#[allow(unsafe_code)]
pub(crate) fn disconnect_at_exit(_: Python<'_>) {
    extern "C" fn disconnect() {
        close(&all());
    }
    // SAFETY: The GIL is held, and the function uses nothing of Python.
    unsafe { pyo3::ffi::Py_AtExit(Some(disconnect)) };
}

fn close(connections: &[Connection]) {
    let start = |connection: &Connection| {
        let client = connection.get().ok()?.clone();
        Some((connection.runtime).spawn(async move { client.close().await }))
    };
    let tasks: Vec<Task<()>> = connections.iter().filter_map(start).collect();
    let deadline = Instant::now() + CLOSE_TIMEOUT;
    for mut task in tasks {
        // A server that does not answer has its leases for this.
        let _ = task.outcome_by(deadline);
    }
}

/// It is locked only under the GIL or at exit, and so never during a fork.
fn all() -> MutexGuard<'static, Vec<Connection>> {
    static ALL: Mutex<Vec<Connection>> = Mutex::new(Vec::new());
    ALL.lock().unwrap_or_else(PoisonError::into_inner)
}

const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
