//! One try at a lock, whether in a call or for a client that is waiting.

use flitfs_fs::Lock;
use flitfs_nfs::nlm::Status;

use super::convert;
use crate::export::{FileId, RequestContext};
use crate::state::{self, LockConflict, LockOwner, LockRequest, State};

/// A lock that an owner has asked for.
#[derive(Clone, PartialEq)]
pub(super) struct WantedLock {
    pub(super) owner: LockOwner,
    pub(super) file: FileId,
    pub(super) lock: Lock,
}

/// Why a lock is tried for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Attempt {
    /// By a call.
    Once,
    /// For a client that is waiting, and may have given up. After a denial, the lock table says
    /// when to try again.
    Grant,
    /// By a client that had the lock before the restart.
    Reclaim,
}

impl WantedLock {
    /// Takes the lock, or returns what is in the way.
    pub(super) async fn try_take(
        &self,
        state: &State,
        request: &RequestContext<'_>,
        attempt: Attempt,
    ) -> Result<Option<LockConflict>, Status> {
        let outcome = convert::outwait_delegations(|| self.take(state, request, attempt)).await;
        outcome.map_err(|error| convert::status(request, error))
    }

    async fn take(
        &self,
        state: &State,
        request_context: &RequestContext<'_>,
        attempt: Attempt,
    ) -> state::Result<Option<LockConflict>> {
        let file = request_context.resolve(self.file).await?;
        let opened = request_context.open_for_lock(&file, self.lock.kind).await?;
        let request = LockRequest {
            request_context,
            file: &opened,
            wanted: self.lock,
            waits: attempt == Attempt::Grant,
            is_reclaim: attempt == Attempt::Reclaim,
        };
        let outcome = state.lock_for(&self.owner, &request).await;
        opened.close().await;
        outcome
    }
}
