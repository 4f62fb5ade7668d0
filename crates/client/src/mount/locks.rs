//! Byte-range locks, and their owners.

use std::future;
use std::io::{self, ErrorKind};
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use super::Protocol;
use super::file::OpenFile;
use crate::model::LockConflict;
use crate::v4::{self, LockOwnerId};
use crate::{Cause, LockKind};

/// One holder of byte-range locks on an open file. Clones are the same owner.
///
/// Locks are advisory, and need NFSv4.1 or 4.2: over NFSv3 each method fails with
/// [`Cause::NoLocks`]. An owner's locks conflict with those of every other owner, and a new lock
/// replaces what the same owner had in its range. `..` is the whole file, however it grows.
///
/// Locks are reclaimed when the server restarts. If one is lost, this owner's further locks and the
/// file's reads, writes and commits fail with [`Cause::LockLost`] until this owner calls
/// [`unlock`](Self::unlock).
#[derive(Clone, Debug)]
pub struct LockOwner(Arc<LockOwnerInner>);

#[derive(Debug)]
struct LockOwnerInner {
    file: OpenFile,
    id: LockOwnerId,
}

impl OpenFile {
    /// The owner that this file and its clones share, as for Linux's open file description locks.
    /// Its locks last until the file is closed.
    pub fn lock_owner(&self) -> LockOwner {
        LockOwner::new(self, LockOwnerId::DEFAULT)
    }

    /// A further owner, whose locks are released in the background when its last clone is dropped.
    ///
    /// POSIX locks belong to a process, whichever descriptor it uses. To provide them, keep one
    /// owner for each pair of process and file, made from the first `OpenFile` that the process
    /// locks. The owner keeps that open, and upgrades it if a lock needs more access.
    pub fn new_lock_owner(&self) -> LockOwner {
        match &*self.mount().0 {
            Protocol::V3(_) => self.lock_owner(),
            Protocol::V4(mount) => LockOwner::new(self, mount.new_lock_owner(self.open_ref().open)),
        }
    }
}

impl LockOwner {
    fn new(file: &OpenFile, id: LockOwnerId) -> Self {
        let file = file.clone();
        Self(Arc::new(LockOwnerInner { file, id }))
    }

    /// Locks a range of bytes, and waits for as long as another owner's lock is in the way.
    ///
    /// If the future is dropped, the lock may be taken all the same.
    pub async fn lock(&self, range: impl RangeBounds<u64>, kind: LockKind) -> Result<(), Cause> {
        let never = future::pending();
        self.lock_until(range, kind, never).await.map(drop)
    }

    /// Like [`Self::lock`], but returns false once `stop` has completed.
    ///
    /// `stop` is polled only between two attempts, so false means that nothing has changed.
    pub async fn lock_until(
        &self,
        range: impl RangeBounds<u64>,
        kind: LockKind,
        stop: impl Future<Output = ()>,
    ) -> Result<bool, Cause> {
        self.acquire(byte_range(range)?, kind, Some(stop)).await
    }

    /// Like [`Self::lock`], but returns false at once if another owner's lock is in the way.
    pub async fn try_lock(
        &self,
        range: impl RangeBounds<u64>,
        kind: LockKind,
    ) -> Result<bool, Cause> {
        let no_wait = None::<future::Ready<()>>;
        self.acquire(byte_range(range)?, kind, no_wait).await
    }

    /// A lock that would be in the way of this one, if there is any, as `F_GETLK` finds it.
    pub async fn test_lock(
        &self,
        range: impl RangeBounds<u64>,
        kind: LockKind,
    ) -> Result<Option<LockConflict>, Cause> {
        let range = byte_range(range)?;
        let file = self.0.file.open_ref();
        self.v4()?.test_lock(file, self.0.id, range, kind).await
    }

    /// Commits the file's finished writes, and then releases this owner's locks in a range of
    /// bytes.
    ///
    /// After [`Cause::WritesLost`] the locks are still held, for the data to be written again.
    /// After [`Cause::LockLost`] this owner holds none at all, and can be used again.
    pub async fn unlock(&self, range: impl RangeBounds<u64>) -> Result<(), Cause> {
        let range = byte_range(range)?;
        let LockOwnerInner { file, id } = &*self.0;
        let committed = file.commit_writes().await;
        if file.open_ref().open.check_locks_of(*id).is_ok() {
            committed?;
        }
        self.v4()?.unlock(file.open_ref(), *id, range).await
    }

    async fn acquire(
        &self,
        range: Range<u64>,
        kind: LockKind,
        wait_until: Option<impl Future<Output = ()>>,
    ) -> Result<bool, Cause> {
        let file = self.0.file.open_ref();
        self.v4()?
            .lock(file, self.0.id, range, kind, wait_until)
            .await
    }

    fn v4(&self) -> Result<&v4::Mount, Cause> {
        match &*self.0.file.mount().0 {
            Protocol::V3(_) => Err(Cause::NoLocks),
            Protocol::V4(mount) => Ok(mount),
        }
    }
}

impl Drop for LockOwnerInner {
    fn drop(&mut self) {
        if self.id != LockOwnerId::DEFAULT {
            self.file.open_ref().open.drop_lock_owner(self.id);
        }
    }
}

/// The bytes of `range`. An end of `u64::MAX` stands for no end.
fn byte_range(range: impl RangeBounds<u64>) -> Result<Range<u64>, Cause> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => u64::MAX,
    };
    if start >= end {
        return Err(io::Error::new(ErrorKind::InvalidInput, "the lock's range is empty").into());
    }
    Ok(start..end)
}
