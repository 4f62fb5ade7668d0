//! How the server stops: in order if it can, and soon in any case.

use std::time::Duration;

use anyhow::{Result, bail};
use flitfs_server::Server;
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::signals::Signals;

/// The signals that stop the server, caught from when this is made.
pub(super) struct Stop(Signals);

impl Stop {
    /// SIGHUP is one of them, unless there is an exports file for it to reload.
    pub(super) fn catch(can_reload: bool) -> Result<Self> {
        if can_reload {
            Ok(Self(Signals::without_hangup()?))
        } else {
            Ok(Self(Signals::new()?))
        }
    }

    pub(super) async fn signalled(&mut self) {
        self.0.next().await;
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
