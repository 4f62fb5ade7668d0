//! How the server stops: in order if it can, and soon in any case.

use std::time::Duration;

use anyhow::{Result, bail};
use flitfs_server::Server;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;
use tokio::time::sleep;

/// SIGTERM and Ctrl-C, caught from when this is made.
pub(super) struct Stop([Signal; 2]);

impl Stop {
    pub(super) fn catch() -> Result<Self> {
        let kinds = [SignalKind::terminate(), SignalKind::interrupt()];
        Ok(Self([signal(kinds[0])?, signal(kinds[1])?]))
    }

    pub(super) async fn signalled(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }

    /// Has `server` finish its calls and close its back end, unless a further signal comes or a
    /// call hangs. The process is to exit after this.
    pub(super) async fn finish(mut self, server: Server) -> Result<()> {
        let (done, is_done) = oneshot::channel();
        std::thread::Builder::new().spawn(move || {
            server.shutdown();
            let _ = done.send(());
        })?;
        let insisted = async {
            self.signalled().await;
            sleep(ECHO_WAIT).await;
        };
        tokio::select! {
            done = is_done => Ok(done?),
            () = insisted => bail!("stopped at the second signal; {CONSEQUENCE}"),
            () = sleep(PATIENCE) => bail!("calls were still running after {PATIENCE:?}; {CONSEQUENCE}"),
        }
    }
}

const CONSEQUENCE: &str = "clients will send their unanswered calls again";
/// `timeout` and its like signal both the process and its group, which is no reason to fail.
const ECHO_WAIT: Duration = Duration::from_millis(200);
/// More than the server waits for replies, and less than Kubernetes waits for the server.
const PATIENCE: Duration = Duration::from_secs(25);
