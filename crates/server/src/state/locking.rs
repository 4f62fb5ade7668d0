//! Byte-range locks that are named by stateids (RFC 8881 §9.1 to §9.6).
//!
//! A lock stateid is made, changed and freed only while its file's [`FileLocksGuard`] is held, so
//! it always agrees with the locks of its owner.

use std::sync::Arc;

use flitfs_fs::{ByteRange, Lock};
use flitfs_nfs::v4::Stateid;

use super::courtesy::EvictionReason;
use super::locks::FileLocksGuard;
use super::{
    Client, Error, LockConflict, LockOwner, LockRequest, OwnerId, ReclaimLevel, Result, State,
    StateidLookup,
};
use crate::export::{FileId, Object, RequestContext};

impl State {
    /// LOCK. Without a `new_owner`, `lookup` is the lock stateid of the owner. With one, it is the
    /// stateid of an open. Returns the owner's lock stateid, or the lock that is in the way.
    pub(crate) async fn lock(
        &self,
        client: &Arc<Client>,
        lookup: StateidLookup,
        new_owner: Option<Arc<[u8]>>,
        request: &LockRequest<'_>,
    ) -> Result<Result<Stateid, LockConflict>> {
        loop {
            match self.try_lock(lookup, new_owner.as_ref(), request).await {
                Ok(Ok(stateid)) => {
                    self.recovery
                        .raise_record(client, ReclaimLevel::Locks)
                        .await;
                    return Ok(Ok(stateid));
                }
                Ok(conflict) => return Ok(conflict),
                Err(error) => self.relieve_shortage(client, error).await?,
            }
        }
    }

    async fn try_lock(
        &self,
        lookup: StateidLookup,
        new_owner: Option<&Arc<[u8]>>,
        request: &LockRequest<'_>,
    ) -> Result<Result<Stateid, LockConflict>> {
        let find_owner = || match new_owner {
            Some(name) => self.stateids().check_new_lock_owner(lookup, name),
            None => self.stateids().lock_owner(lookup),
        };
        let owner = find_owner()?;
        let mut locks = self
            .acquire_and_evict(lookup.file, &owner, request.wanted)
            .await?;
        // The stateid may have been closed or freed meanwhile.
        find_owner()?;
        if locks.is_empty() {
            self.check_descriptor_share(&owner.client)?;
        }
        let recovery = &self.recovery;
        let level = ReclaimLevel::MAY_HAVE_LOCKS;
        if request.is_reclaim {
            recovery
                .check_reclaim(&owner.client, lookup.file, level)
                .await?;
        }
        if let Some(conflict) = locks.lock(&owner, request).await? {
            return Ok(Err(conflict));
        }
        if !request.is_reclaim {
            recovery.note_conflict(lookup.file, level);
        }
        Ok(Ok(self.stateids.write().locks_changed(lookup, &owner)?))
    }

    /// LOCKT. Returns a lock that would keep `owner` from having `wanted`.
    pub(crate) async fn test_lock(
        &self,
        request: &RequestContext<'_>,
        file: &Object,
        owner: &LockOwner,
        wanted: Lock,
    ) -> Result<Option<LockConflict>> {
        let locks = self.acquire_and_evict(file.id, owner, wanted).await?;
        Ok(locks.test(request, file, owner, wanted).await?)
    }

    /// LOCKU. This can meet a limit too, because it may cut a range in two.
    pub(crate) async fn unlock(
        &self,
        client: &Client,
        lookup: StateidLookup,
        range: ByteRange,
    ) -> Result<Stateid> {
        loop {
            let mut locks = self.locks.acquire(lookup.file).await;
            let owner = self.stateids().lock_owner(lookup)?;
            let Err(error) = locks.unlock(&owner, range).await else {
                return self.stateids.write().locks_changed(lookup, &owner);
            };
            drop(locks);
            self.relieve_shortage(client, error).await?;
        }
    }

    /// FREE_STATEID. Frees the stateid of a lock owner that has no locks, or of a revoked
    /// delegation.
    pub(crate) async fn free_stateid(&self, client: &Arc<Client>, stateid: Stateid) -> Result {
        let lock_owner = self.stateids().check_free(client.id, stateid)?;
        let Some((file, owner)) = lock_owner else {
            self.stateids.write().free(client.id, stateid)?;
            self.recovery.sync_record(client).await;
            return Ok(());
        };
        let locks = self.locks.acquire(file).await;
        if locks.has_lock(&owner) {
            return Err(Error::LocksHeld);
        }
        self.stateids.write().free(client.id, stateid)
    }

    /// RELEASE_LOCKOWNER. Frees all the stateids of `owner`, or none if it has a lock anywhere.
    pub(crate) async fn release_lock_owner(&self, client: &Arc<Client>, owner: &OwnerId) -> Result {
        let stateids: Vec<_> = self.stateids().stateids_of(owner).collect();
        for &stateid in &stateids {
            let found = self.stateids().check_free(client.id, stateid);
            if let Ok(Some((file, owner))) = found
                && self.locks.acquire(file).await.has_lock(&owner)
            {
                return Err(Error::LocksHeld);
            }
        }
        for stateid in stateids {
            match self.free_stateid(client, stateid).await {
                // A CLOSE has freed it meanwhile.
                Err(Error::BadStateid) => {}
                freed => freed?,
            }
        }
        Ok(())
    }

    /// Acquires the locks of `file`, after evicting the courtesy clients that keep `owner` from
    /// having `wanted`. Evicts nobody if a client with a lease is in the way too.
    pub(super) async fn acquire_and_evict(
        &self,
        file: FileId,
        owner: &LockOwner,
        wanted: Lock,
    ) -> Result<FileLocksGuard<'_>> {
        loop {
            let locks = self.locks.acquire(file).await;
            let blockers = locks.blockers(owner, wanted);
            let must_fail = blockers.iter().any(|client| !client.lease.may_be_evicted());
            if blockers.is_empty() || must_fail {
                return Ok(locks);
            }
            drop(locks);
            self.evict_blockers(&owner.client, file, &blockers, EvictionReason::Lock)
                .await?;
        }
    }
}
