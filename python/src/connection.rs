//! Ending connections. A server keeps the state of an NFSv4 client that did not disconnect until
//! its lease expires, and after a restart holds its grace period open for that client.

use std::sync::Arc;
use std::time::{Duration, Instant};

use flitfs_client::Client;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::runtime::{ProcessLocal, Runtime, Task};

/// A shared client. [`disconnect_unused`] spares it for as long as anything holds a clone.
pub(crate) type Connection = Arc<ProcessLocal<Client>>;

pub(crate) fn register(_: Python<'_>, runtime: &'static Runtime, client: Client) -> Connection {
    let connection = Arc::new(ProcessLocal::new(runtime, client));
    CONNECTIONS.lock().push(connection.clone());
    connection
}

/// Ends the connections that no client, file or call uses.
#[pyfunction]
pub(crate) fn disconnect_unused(py: Python<'_>) {
    let unused = Vec::from_iter(
        CONNECTIONS
            .lock()
            .extract_if(.., |it| Arc::strong_count(it) == 1),
    );
    py.detach(|| close(&unused));
}

/// Ends all connections once the interpreter has finished. Python's `atexit` comes too early: files
/// that were left open are flushed after it.
#[allow(unsafe_code)]
pub(crate) fn disconnect_at_exit(_: Python<'_>) {
    extern "C" fn disconnect() {
        close(&CONNECTIONS.lock());
    }
    // SAFETY: The GIL is held, and the function uses nothing of Python.
    unsafe { pyo3::ffi::Py_AtExit(Some(disconnect)) };
}

fn close(connections: &[Connection]) {
    let start = |connection: &Connection| {
        let client = connection.get().ok()?.clone();
        Some(
            connection
                .runtime
                .spawn(async move { client.close().await }),
        )
    };
    let tasks: Vec<Task<()>> = connections.iter().filter_map(start).collect();
    let deadline = Instant::now() + CLOSE_TIMEOUT;
    for mut task in tasks {
        // If the server does not answer, it drops this client's state when the lease expires.
        let _ = task.outcome_by(deadline);
    }
}

/// Locked only under the GIL or at exit, and so never during a fork.
static CONNECTIONS: Mutex<Vec<Connection>> = Mutex::new(Vec::new());

const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
