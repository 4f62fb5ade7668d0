//! Taking, testing and releasing locks.
//!
//! A lock is also a point at which caches agree (RFC 8881 §10.3.2). What was written goes to the
//! server before an unlock, and what was cached is dropped after a lock.

use std::ops::Range;
use std::sync::Arc;

use flitfs_client::mount::LockConflict;
use flitfs_client::{Cause, LockKind, Version};
use fuser::{FileHandle, LockType};
use rustix::io::Errno;

use super::{FileSystem, Open, is_errno, run_to_completion};
use crate::Result;
use crate::file::Locker;
use crate::interrupt::Interrupt;

pub(crate) struct LockRequest {
    pub(crate) fh: FileHandle,
    pub(crate) locker: Locker,
    pub(crate) range: Range<u64>,
    pub(crate) lock_type: LockType,
}

impl FileSystem {
    /// With `wait`, waits for the lock until that is interrupted.
    pub(crate) async fn setlk(
        self: Arc<Self>,
        request: LockRequest,
        wait: Option<Interrupt>,
    ) -> Result<()> {
        let open = self.opens.get(request.fh)?;
        let Some(kind) = request.kind() else {
            return run_to_completion(async move {
                self.commit_with_mappings(&open).await;
                open.file.locks.unlock(request.locker, request.range).await
            })
            .await;
        };
        self.check_has_locks()?;
        match kind {
            LockKind::Exclusive => open.file.prepare_change().await,
            // This may replace an exclusive lock, and so let others read.
            LockKind::Shared => self.commit_with_mappings(&open).await,
        }
        match acquire(&open, request, kind, wait).await {
            // The kernel allows an exclusive flock(2) on a file that the user may only read. NFS
            // does not, and Linux's client gives this error.
            Err(cause) if !open.can_write && kind == LockKind::Exclusive && is_refusal(&cause) => {
                return Err(Errno::BADF.into());
            }
            acquired => acquired?,
        }
        if !open.file.is_delegated() {
            // The cache is dropped whatever the change attribute says. The last holder may have
            // written a moment ago, and a server's clock can be too coarse to show that.
            open.file.drop_readahead();
            self.refresh(&open).await?;
            self.drop_outdated_pages(open.id).await?;
        }
        Ok(())
    }

    pub(crate) async fn getlk(
        self: Arc<Self>,
        request: LockRequest,
    ) -> Result<Option<LockConflict>> {
        self.check_has_locks()?;
        let kind = request.kind().ok_or(Errno::INVAL)?;
        let open = self.opens.get(request.fh)?;
        let locks = &open.file.locks;
        let owner = locks
            .owner(request.locker, request.fh, &open.server_open)
            .await;
        let test = || owner.test_lock(request.range.clone(), kind);
        locks.despite_releases(test, Option::is_some).await
    }

    fn check_has_locks(&self) -> Result<()> {
        if self.mount.version() == Version::V3 {
            return Err(Cause::NoLocks);
        }
        Ok(())
    }
}

impl LockRequest {
    fn kind(&self) -> Option<LockKind> {
        match self.lock_type {
            LockType::Read => Some(LockKind::Shared),
            LockType::Write => Some(LockKind::Exclusive),
            LockType::Unlock => None,
        }
    }
}

async fn acquire(
    open: &Open,
    request: LockRequest,
    kind: LockKind,
    wait: Option<Interrupt>,
) -> Result<()> {
    let locks = &open.file.locks;
    let owner = locks
        .owner(request.locker, request.fh, &open.server_open)
        .await;
    let range = request.range;
    if let Some(interrupt) = wait {
        if !locks.wait_for(&owner, range, kind, &interrupt).await? {
            return Err(Errno::INTR.into());
        }
    } else {
        let try_lock = || owner.try_lock(range.clone(), kind);
        if !locks.despite_releases(try_lock, |granted| !granted).await? {
            return Err(Errno::AGAIN.into());
        }
    }
    Ok(())
}

fn is_refusal(cause: &Cause) -> bool {
    is_errno(cause, Errno::ACCESS) || is_errno(cause, Errno::ROFS)
}
