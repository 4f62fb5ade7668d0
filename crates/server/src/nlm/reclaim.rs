//! Reclaims that the server holds up.

use std::pin::pin;
use std::time::Duration;

use flitfs_nfs::nlm::{Netobj, Status};
use flitfs_rpc::Refusal;
use tokio::time::timeout;

use super::NlmHandler;

impl NlmHandler<'_> {
    /// Runs `work`, which takes a lock or a share reservation for the host that calls itself `name`.
    ///
    /// A reclaim that is held up gives its host more time to reclaim. It is never told to try
    /// again, because Linux would give the lock up without telling its process. It gets no reply,
    /// and so is sent again.
    pub(super) async fn acquire(
        &self,
        name: Netobj<'_>,
        is_reclaim: bool,
        work: impl Future<Output = Result<(), Status>>,
    ) -> Result<Result<(), Status>, Refusal> {
        if !is_reclaim {
            return Ok(work.await);
        }
        let mut work = pin!(work);
        loop {
            match timeout(DELAY_MIN, &mut work).await {
                Err(_) => self.note_delay(name),
                Ok(Err(Status::DENIED_GRACE_PERIOD)) => {
                    self.note_delay(name);
                    return Err(Refusal::Dropped);
                }
                Ok(outcome) => return Ok(outcome),
            }
        }
    }

    fn note_delay(&self, name: Netobj<'_>) {
        let state = &self.nlm.state;
        if let Some(host) = self.nlm.hosts.get(&self.host_name(name)) {
            state.recovery.note_delay(&host.client, state.now());
        }
    }
}

/// A reclaim that takes this long counts as held up. It is less than the time between two sweeps of
/// the shortest lease.
const DELAY_MIN: Duration = Duration::from_millis(100);
