//! How the server stops: in order if it can, and soon in any case.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use flitfs_server::{Server, Stalls};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::signals::Signals;

/// The signals that stop the server, caught from when this is made.
pub(super) struct Shutdown {
    signals: Signals,
    is_signalled: bool,
}

/// The server, for the threads that reload and stop it. Stopping takes it out.
pub(super) type ServerSlot = Arc<Mutex<Option<Server>>>;

impl Shutdown {
    /// SIGHUP is one of them, unless there is an exports file for it to reload.
    pub(super) fn catch(can_reload: bool) -> Result<Self> {
        let signals = if can_reload {
            Signals::without_hangup()?
        } else {
            Signals::new()?
        };
        Ok(Self {
            signals,
            is_signalled: false,
        })
    }

    /// Completes once the first has come.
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

/// `timeout` and its like signal both the process and its group, which is no reason to fail.
const REPEATED_SIGNAL_GRACE: Duration = Duration::from_millis(200);
const START_TIMEOUT: Duration = Duration::from_secs(5);
/// More than the server waits for replies, and less than Kubernetes waits for the server.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(25);
