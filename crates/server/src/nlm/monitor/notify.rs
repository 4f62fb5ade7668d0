//! Telling the clients that had locks before a restart to reclaim them.
//!
//! The server does this itself even beside `rpc.statd`, whose `sm-notify` would also tell the
//! servers that this machine has mounted, and so cost it its own locks.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use flitfs_nfs::nlm::Netobj;
use flitfs_nfs::nsm;
use flitfs_rpc::Error;
use tokio::time::{Instant, sleep};

use crate::nlm::Nlm;
use crate::nlm::hosts::Host;

impl Nlm {
    /// Sends SM_NOTIFY until it is answered. That goes on after the grace period, so that a client
    /// which was out of reach at least learns that its locks are lost.
    pub(in crate::nlm) async fn notify(&self, host: Arc<Host>) {
        let deadline = Instant::now() + RETRY_PERIOD;
        let mut delay = DELAY_FIRST;
        while let Err(error) = self.notify_once(&host).await {
            if delay == DELAY_FIRST {
                let address = host.client.host;
                tracing::warn!("cannot yet tell {address} to reclaim its locks: {error}");
            }
            if Instant::now() >= deadline {
                return;
            }
            sleep(delay).await;
            let delay_max = if self.state.recovery.is_in_grace() {
                DELAY_IN_GRACE_MAX
            } else {
                DELAY_MAX
            };
            delay = delay_max.min(delay * 2);
        }
        // Linux leaves its state out of a reclaim.
        if let Some(state) = self.ask_state(&host).await {
            _ = host.nsm_state.compare_exchange(0, state, SeqCst, SeqCst);
        }
    }

    async fn notify_once(&self, host: &Host) -> Result<(), Error> {
        // Clients monitor a server under its address, or under a name that they resolve to it.
        let name = host.route.server.ip().to_string();
        let notice = nsm::Notify {
            host: Netobj(name.as_bytes()),
            state: self.state.nsm_state,
        };
        let monitor = self.remote.find::<nsm::Notify>(host.route).await?;
        monitor.call(&notice).await?;
        Ok(())
    }
}

/// For how long a client is tried, as by `sm-notify`.
const RETRY_PERIOD: Duration = Duration::from_secs(15 * 60);
const DELAY_FIRST: Duration = Duration::from_millis(250);
const DELAY_IN_GRACE_MAX: Duration = Duration::from_secs(2);
const DELAY_MAX: Duration = Duration::from_secs(60);
