//! Granting read delegations, and getting them back (RFC 8881 §10.4).

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use flitfs_nfs::v4::Stateid;

use super::client::ClientId;
use super::courtesy::EvictionReason;
use super::stateids::Delegation;
use super::task::ReaperTask;
use super::{AuthorizedFile, Client, NoDelegation, Result, State, StateidLookup, limits};
use crate::export::{DelegationRecaller, FileId, Object, RequestContext};

impl State {
    /// Delegates a file that `client` has just opened. `is_unchanged` is awaited once the file is
    /// being watched. It tells whether the file stayed unchanged between its lookup and the start
    /// of the watch.
    pub(crate) async fn delegate(
        &self,
        request: &RequestContext<'_>,
        client: &Arc<Client>,
        file: &Object,
        authorized: AuthorizedFile,
        is_unchanged: impl Future<Output = bool>,
    ) -> Result<Stateid, NoDelegation> {
        if self.recovery.is_in_grace() || !limits::are_descriptors_plentiful() {
            return Err(NoDelegation::Resource);
        }
        // Linux asks for the attributes ahead of DELEGRETURN, so the back end must be able to give
        // them even after the file is removed.
        if !authorized.file.is_held() {
            return Err(NoDelegation::Resource);
        }
        let id = file.id;
        let now = self.now();
        self.stateids().check_delegable(client, &id, now)?;

        let is_broken = Arc::new(AtomicBool::new(false));
        let flag = is_broken.clone();
        let tasks = self.tasks.clone();
        let on_break = move || {
            flag.store(true, SeqCst);
            _ = tasks.send(ReaperTask::BreakDelegations(id));
        };
        let watch = request.watch(file, on_break).await;
        if watch.is_none() || !is_unchanged.await {
            return Err(NoDelegation::Contention);
        }
        let delegation = Delegation {
            handle: request.handle(&id),
            authorized,
            watch,
        };
        // A change that the watch reports from here on will find the delegation in the table.
        let mut stateids = self.stateids.write();
        stateids.check_delegable(client, &id, now)?;
        if is_broken.load(SeqCst)
            || self.is_stopping.load(SeqCst)
            || self.locks.bars_delegations(&id)
        {
            return Err(NoDelegation::Contention);
        }
        Ok(stateids.delegate(client, id, delegation))
    }

    pub(crate) async fn return_delegation(&self, lookup: StateidLookup) -> Result {
        let entry = self.stateids.write().return_delegation(lookup)?;
        entry.close().await;
        Ok(())
    }

    /// Prepares for `client` to open `file` for writing. Its own delegation need not delay the
    /// open, but the file cannot be watched any longer, so that delegation is recalled.
    pub(crate) fn recall_own_delegation(&self, client: ClientId, file: &FileId) {
        let watch = self.stateids.write().unwatch(client, file);
        if watch.is_some() {
            self.recall(file);
        }
    }

    /// Recalls the delegations of `file`. Returns whether there are any.
    pub(super) fn recall(&self, file: &FileId) -> bool {
        if !self.stateids().is_delegated(file) {
            return false;
        }
        let now = self.now();
        let recalls = self.stateids.write().recall(file, now);
        for recall in recalls {
            // Nobody wants the file when the server is merely stopping, so courtesy clients are not
            // evicted then, and keep their records.
            if !self.is_stopping.load(SeqCst) {
                self.evict(&recall.client, EvictionReason::Delegation);
            }
            self.post(ReaperTask::SendRecall(recall));
        }
        true
    }

    /// Recalls some delegations to free their descriptors, starting with those of `client`. Returns
    /// whether there are any.
    pub(super) fn recall_for_descriptors(&self, client: ClientId) -> bool {
        let mut delegated = self.stateids().delegated_files();
        delegated.sort_by_key(|&(_, holder)| holder != client);
        for (file, _) in delegated.iter().take(RECALL_BATCH) {
            self.recall(file);
        }
        !delegated.is_empty()
    }

    /// Revokes the delegations that were recalled more than a lease ago.
    pub(super) async fn revoke_overdue(&self, now: Instant) {
        let overdue = self.stateids().overdue(now, self.lease);
        for (client, number) in overdue {
            if !client.has_revoked() {
                let name = client.name.owner.escape_ascii();
                tracing::warn!("client \"{name}\" did not return a delegation, and loses it");
            }
            if client.lease.has_ended() {
                self.recovery.wait_until_removed(&client).await;
            }
            self.recovery.suspend_record(&client).await;
            let revoked = self.stateids.write().revoke(number);
            if let Some(delegation) = revoked {
                self.post(ReaperTask::CloseRevoked(delegation));
            }
            // The client may have returned the delegation, or opened a file, since its record was
            // removed.
            self.recovery.sync_record(&client).await;
        }
    }
}

impl DelegationRecaller for State {
    fn before_change(&self, files: &[FileId]) -> flitfs_fs::Result<()> {
        let mut is_delegated = false;
        for file in files {
            is_delegated |= self.recall(file);
        }
        if is_delegated {
            return Err(flitfs_fs::Error::TryLater);
        }
        Ok(())
    }
}

/// How many delegations are recalled at a time when descriptors are short.
const RECALL_BATCH: usize = 64;
