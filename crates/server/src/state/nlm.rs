//! Byte-range locks that are taken without an open, and named by their owners alone, as NLM's are.

use flitfs_fs::{ByteRange, Lock, LockKind};

use super::{Error, LockConflict, LockOwner, LockRequest, ReclaimLevel, Result, State};
use crate::export::FileId;

impl State {
    /// Takes a lock, or returns what is in the way. If the request `waits`, the lock is taken for
    /// an owner who has yet to accept it, and [`Self::undo_grant`] can undo it.
    pub(crate) async fn lock_for(
        &self,
        owner: &LockOwner,
        request: &LockRequest<'_>,
    ) -> Result<Option<LockConflict>> {
        let client = &owner.client;
        let level = ReclaimLevel::MAY_HAVE_LOCKS;
        if !request.is_reclaim {
            self.recovery.check_reclaim_complete(client)?;
            self.recovery.enforce_grace(level).await?;
        }
        let conflict = loop {
            match self.try_lock_for(owner, request).await {
                Ok(conflict) => break conflict,
                Err(error) => self.relieve_shortage(client, error).await?,
            }
        };
        // Whoever ended the client may have looked for its locks before this one was taken.
        if client.lease.has_ended() {
            self.release_file(client, request.file.id).await;
            return Err(Error::Expired);
        }
        if conflict.is_none() {
            self.recovery.raise_record(client, level).await;
        }
        Ok(conflict)
    }

    async fn try_lock_for(
        &self,
        owner: &LockOwner,
        request: &LockRequest<'_>,
    ) -> Result<Option<LockConflict>> {
        let (file, wanted) = (request.file.id, request.wanted);
        let level = ReclaimLevel::MAY_HAVE_LOCKS;
        let mut locks = self.acquire_and_evict(file, owner, wanted).await?;
        if request.is_reclaim {
            // A client reclaims again whenever it is notified again, even after the grace period.
            if locks.holds(owner, wanted) {
                return Ok(None);
            }
            let recovery = &self.recovery;
            recovery.check_reclaim(&owner.client, file, level).await?;
        }
        if locks.is_empty() {
            self.check_descriptor_share(&owner.client)?;
        }
        // The holder of a delegation grants itself shared locks, which the table does not show.
        if wanted.kind == LockKind::Exclusive {
            locks.bar_delegations();
            if self.recall(&file) {
                return Err(Error::Delegated);
            }
        }
        let conflict = if request.waits {
            locks.grant(owner, request).await?
        } else {
            locks.lock(owner, request).await?
        };
        if conflict.is_none() && !request.is_reclaim {
            self.recovery.note_conflict(file, level);
        }
        Ok(conflict)
    }

    /// Leaves `owner` with the locks that it had before it was granted `lock`. This does nothing if
    /// the owner has locked or unlocked any of the file since.
    pub(crate) async fn undo_grant(&self, owner: &LockOwner, file: FileId, lock: Lock) {
        let mut locks = self.locks.acquire(file).await;
        if let Err(error) = locks.undo_grant(owner, lock).await {
            tracing::warn!("cannot release a lock that its client has declined: {error:?}");
        }
    }

    pub(crate) async fn unlock_for(
        &self,
        owner: &LockOwner,
        file: FileId,
        range: ByteRange,
    ) -> Result {
        loop {
            let unlocked = self.locks.acquire(file).await.unlock(owner, range).await;
            let Err(error) = unlocked else {
                return Ok(());
            };
            self.relieve_shortage(&owner.client, error).await?;
        }
    }

    /// Whether `owner` has any lock on `file`.
    pub(crate) async fn has_lock(&self, owner: &LockOwner, file: FileId) -> bool {
        self.locks.acquire(file).await.has_lock(owner)
    }

    /// Whether `owner` has all of `lock`.
    pub(crate) async fn holds_lock(&self, owner: &LockOwner, file: FileId, lock: Lock) -> bool {
        self.locks.acquire(file).await.holds(owner, lock)
    }

    /// Whether a lock of `holder` keeps any other owner from having `wanted`.
    pub(crate) async fn is_in_the_way(
        &self,
        holder: &LockOwner,
        file: FileId,
        wanted: Lock,
    ) -> bool {
        self.locks.acquire(file).await.is_in_the_way(holder, wanted)
    }
}
