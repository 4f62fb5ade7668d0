//! Holding a read delegation, and DELEGRETURN (RFC 8881 §10.4).
//!
//! The holder keeps its file open on the server, so there is no cached open to send before the
//! return. No delegation is reclaimed after a restart.

use std::convert::Infallible;
use std::sync::Arc;

use flitfs_nfs::v4::{self, Status};
use tracing::debug;

use super::Lease;
use crate::Cause;
use crate::task::Tasks;
use crate::v4::compound::Compound;
use crate::v4::delegations::{Checkpoint, DelegationRecord, Delegations, Grant};

/// One holder's share in a read delegation.
pub(crate) struct HeldDelegation {
    lease: Arc<Lease>,
    record: Arc<DelegationRecord>,
}

impl HeldDelegation {
    pub(crate) fn is_held(&self) -> bool {
        let is_held = self.lease.delegations().is_held(&self.record);
        if !is_held {
            self.lease.delegations().give_up(&self.record);
        }
        is_held
    }

    pub(crate) async fn give_back(self) {
        // The queue takes over if this future is dropped, or its call times out.
        self.lease.delegations().give_up(&self.record);
        if let Err(cause) = self.lease.return_delegation(&self.record).await {
            debug!("cannot return a delegation: {cause}");
        }
    }
}

impl Drop for HeldDelegation {
    fn drop(&mut self) {
        self.lease.delegations().release(&self.record);
    }
}

impl Lease {
    pub(super) fn delegations(&self) -> &Delegations {
        &self.backchannel.delegations
    }

    /// Takes a read delegation from an OPEN that was sent after `checkpoint`.
    pub(super) fn hold(
        self: &Arc<Self>,
        grant: Grant,
        checkpoint: Checkpoint,
    ) -> Option<HeldDelegation> {
        let record = self.delegations().hold(grant, checkpoint)?;
        let lease = self.clone();
        Some(HeldDelegation { lease, record })
    }

    /// Returns the delegations that are given up, as they come.
    pub(super) async fn return_queued_delegations(self: &Arc<Self>) -> Infallible {
        let mut returns = Tasks::new();
        loop {
            while returns.reap(RETURNS_MAX).await.is_some() {}
            let record = self.delegations().next_to_return().await;
            returns.spawn(self.clone().return_through_outage(record));
        }
    }

    pub(super) async fn return_through_outage(self: Arc<Self>, record: Arc<DelegationRecord>) {
        let returned = self.retry_through_outage(|| self.return_delegation(&record));
        if let Err(cause) = returned.await {
            debug!("cannot return a delegation: {cause}");
            self.delegations().note_returned(&record);
        }
    }

    /// Returns a delegation, or waits for the task that is doing so.
    async fn return_delegation(self: &Arc<Self>, record: &DelegationRecord) -> Result<(), Cause> {
        let send = || async {
            self.send_delegreturn(&record.grant).await?;
            self.delegations().note_returned(record);
            Ok(())
        };
        record.returned.get_or_try_init(send).await.copied()
    }

    async fn send_delegreturn(self: &Arc<Self>, grant: &Grant) -> Result<(), Cause> {
        if self.session().await?.epoch != grant.epoch {
            return Ok(());
        }
        let mut call = Compound::at(grant.file).then_once(&v4::DelegReturn(grant.stateid));
        call.credential.clone_from(&grant.credential);
        match self.call(call).await?.status {
            None => debug!("returned a delegation"),
            Some(Status::BAD_STATEID | Status::STALE_STATEID) => {}
            // The delegation is revoked, or its file is gone.
            Some(_) => self.free_stateid(grant.stateid).await?,
        }
        Ok(())
    }
}

/// How many DELEGRETURN calls are under way at most, which leaves slots for other calls.
const RETURNS_MAX: usize = 16;
