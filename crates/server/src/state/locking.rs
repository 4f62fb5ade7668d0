//! Byte-range locks that are named by stateids (RFC 8881 §9.1 to §9.6).
//!
//! A lock stateid is made, changed and freed only while its file's [`FileLocks`] is held, so it
//! always agrees with the locks of its owner.

use std::sync::Arc;

use flitfs_fs::{ByteRange, Lock};
use flitfs_nfs::v4::Stateid;

use super::courtesy::Eviction;
use super::locks::FileLocks;
use super::{
    Client, Conflict, Error, LockOwner, LockRequest, ReclaimLevel, Result, State, StateidLookup,
};
use crate::export::{FileId, Object, RequestContext};

impl State {
    /// LOCK. Without a `new_owner`, `at` is the lock stateid of the owner. With one, it is the
    /// stateid of an open. Returns the owner's lock stateid, or the lock that is in the way.
    pub(crate) async fn lock(
        &self,
        client: &Arc<Client>,
        at: StateidLookup,
        new_owner: Option<Arc<[u8]>>,
        request: &LockRequest<'_>,
    ) -> Result<Result<Stateid, Conflict>> {
        loop {
            match self.try_lock(at, new_owner.as_ref(), request).await {
                Ok(Ok(stateid)) => {
                    self.recovery.raise(client, ReclaimLevel::Locks).await;
                    return Ok(Ok(stateid));
                }
                Ok(conflict) => return Ok(conflict),
                Err(error) => self.make_room(client, error).await?,
            }
        }
    }

    async fn try_lock(
        &self,
        at: StateidLookup,
        new_owner: Option<&Arc<[u8]>>,
        request: &LockRequest<'_>,
    ) -> Result<Result<Stateid, Conflict>> {
        let find_owner = || match new_owner {
            Some(name) => self.stateids().check_new_lock_owner(at, name),
            None => self.stateids().lock_owner(at),
        };
        let owner = find_owner()?;
        let mut locks = self.clear_way(at.file, &owner, request.wanted).await?;
        // The stateid may have been closed or freed meanwhile.
        find_owner()?;
        if locks.is_empty() {
            self.check_descriptor_share(&owner.client)?;
        }
        let recovery = &self.recovery;
        let level = ReclaimLevel::MAY_HAVE_LOCKS;
        if request.is_reclaim {
            recovery
                .check_reclaim(&owner.client, at.file, level)
                .await?;
        }
        if let Some(conflict) = locks.lock(&owner, request).await? {
            return Ok(Err(conflict));
        }
        if !request.is_reclaim {
            recovery.note_conflict(at.file, level);
        }
        Ok(Ok(self.stateids.write().locks_changed(at, &owner)?))
    }

    /// LOCKT. Returns a lock that would keep `owner` from having `wanted`.
    pub(crate) async fn test_lock(
        &self,
        request: &RequestContext<'_>,
        file: &Object,
        owner: &LockOwner,
        wanted: Lock,
    ) -> Result<Option<Conflict>> {
        let locks = self.clear_way(file.id, owner, wanted).await?;
        Ok(locks.test(request, file, owner, wanted).await?)
    }

    /// LOCKU. This can meet a limit too, because it may cut a range in two.
    pub(crate) async fn unlock(
        &self,
        client: &Client,
        at: StateidLookup,
        range: ByteRange,
    ) -> Result<Stateid> {
        loop {
            let mut locks = self.locks.of(at.file).await;
            let owner = self.stateids().lock_owner(at)?;
            let Err(error) = locks.unlock(&owner, range).await else {
                return self.stateids.write().locks_changed(at, &owner);
            };
            drop(locks);
            self.make_room(client, error).await?;
        }
    }

    /// FREE_STATEID. Frees the stateid of a lock owner that has no locks, or of a revoked
    /// delegation.
    pub(crate) async fn free_stateid(&self, client: &Arc<Client>, stateid: Stateid) -> Result {
        let lock_owner = self.stateids().check_free(client.id, stateid)?;
        let Some((file, owner)) = lock_owner else {
            self.stateids.write().free(client.id, stateid)?;
            self.recovery.settle(client).await;
            return Ok(());
        };
        let locks = self.locks.of(file).await;
        if locks.has_lock(&owner) {
            return Err(Error::LocksHeld);
        }
        self.stateids.write().free(client.id, stateid)
    }

    /// Acquires the locks of `file`, after evicting the courtesy clients that keep `owner` from
    /// having `wanted`. Evicts nobody if a client with a lease is in the way too.
    async fn clear_way(
        &self,
        file: FileId,
        owner: &LockOwner,
        wanted: Lock,
    ) -> Result<FileLocks<'_>> {
        loop {
            let locks = self.locks.of(file).await;
            let blockers = locks.blockers(owner, wanted);
            let is_in_vain = blockers.iter().any(|client| !client.lease.may_be_evicted());
            if blockers.is_empty() || is_in_vain {
                return Ok(locks);
            }
            drop(locks);
            self.evict_from(&owner.client, file, &blockers, Eviction::Lock)
                .await?;
        }
    }
}
