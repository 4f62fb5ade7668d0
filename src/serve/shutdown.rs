//! How the server stops: gracefully if it can, and within a bounded time in any case.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use flitfs_server::{Server, Stalls};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::signals::Signals;

/// Runs the server's start and shutdown so that a stop signal can cut either short.
pub(super) struct Shutdown {
    signals: Signals,
    is_signalled: bool,
}

/// Holds the server for the threads that reload and stop it. It is empty once the shutdown has
/// begun.
pub(super) type ServerSlot = Arc<Mutex<Option<Server>>>;

impl Shutdown {
    pub(super) fn new(signals: Signals) -> Self {
        Self {
            signals,
            is_signalled: false,
        }
    }

    /// Waits for the first stop signal. Returns at once if that has already arrived.
    pub(super) async fn signalled(&mut self) {
        if !self.is_signalled {
            self.signals.next().await;
            self.is_signalled = true;
        }
    }

    /// Runs `start`, and gives it up if it does not end soon after a signal.
    pub(super) async fn start<T: Send + 'static>(
        &mut self,
        start: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let given_up = async {
            self.signalled().await;
            sleep(START_TIMEOUT).await;
        };
        tokio::select! {
            started = run_detached(start) => started?,
            () = given_up => bail!("stopped while waiting for a file system or a name service"),
        }
    }

    /// Has `server` finish its calls and close its back ends, unless a further signal comes or a
    /// call hangs. The process is to exit after this.
    pub(super) async fn finish(mut self, server: ServerSlot, stalls: &Stalls) -> Result<()> {
        let shutdown = run_detached(move || server.lock().take().map(Server::shutdown));
        let second_signal = async {
            self.signals.next().await;
            sleep(REPEATED_SIGNAL_GRACE).await;
        };
        let cause = tokio::select! {
            done = shutdown => {
                done?;
                if stalls.paths().is_empty() {
                    return Ok(());
                }
                "stopped with calls unanswered".to_owned()
            }
            () = second_signal => "stopped at the second signal".to_owned(),
            () = sleep(SHUTDOWN_TIMEOUT) => format!("calls were still running after {SHUTDOWN_TIMEOUT:?}"),
        };
        let stalled = stalls.paths().into_iter();
        let stalled = String::from_iter(stalled.map(|path| format!("; {path:?} is stalled")));
        bail!("{cause}{stalled}; clients will send their unanswered calls again")
    }
}

/// Runs `work` on a thread that nobody joins, so that signals are handled even if it never ends.
pub(super) async fn run_detached<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let (done, is_done) = oneshot::channel();
    thread::Builder::new().spawn(move || _ = done.send(work()))?;
    Ok(is_done.await?)
}

/// How long the shutdown may go on after a second signal. timeout(1) and its like signal both the
/// process and its group, and that repeat should not make a quick shutdown fail.
const REPEATED_SIGNAL_GRACE: Duration = Duration::from_millis(200);
/// How long the start may go on after a stop signal.
const START_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than the server waits for its calls to finish, and shorter than the 30 s after which
/// Kubernetes kills it.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(25);
