//! TEST, LOCK, CANCEL and UNLOCK.

use flitfs_fs::{ByteRange, LockKind};
use flitfs_nfs::nlm::{Cancel, Holder, Lock, Region, Status, Test, Unlock};

use super::NlmHandler;
use super::attempt::{Attempt, WantedLock};
use super::convert;
use super::hosts::Host;
use super::reordering::RangeCall;
use crate::export::FileId;
use crate::state::{self, LockConflict, LockOwner, ReclaimLevel};

impl NlmHandler<'_> {
    /// Returns a lock that is in the way.
    pub(super) async fn test(&self, call: Test<'_>) -> Result<Option<Holder<'static>>, Status> {
        let region = &call.region;
        let lock = convert::lock(region, call.exclusive)?;
        let (host, file) = self.identify(region.caller, region.file)?;
        let owner = convert::lock_owner(&host.client, region);
        let find = || self.find_conflict(&owner, file, lock);
        let conflict = convert::outwait_delegations(find).await;
        let conflict = conflict.map_err(|error| convert::status(self.request, error))?;
        Ok(conflict.map(convert::holder))
    }

    async fn find_conflict(
        &self,
        owner: &LockOwner,
        file: FileId,
        lock: flitfs_fs::Lock,
    ) -> state::Result<Option<LockConflict>> {
        let (state, request) = (&self.nlm.state, self.request);
        let file = request.resolve(file).await?;
        // Only those who could lock the file may learn of its locks.
        let opened = match request.open_for_lock(&file, LockKind::Shared).await {
            Err(flitfs_fs::Error::AccessDenied) if lock.kind == LockKind::Exclusive => {
                request.open_for_lock(&file, lock.kind).await?
            }
            opened => opened?,
        };
        opened.close().await;
        let level = ReclaimLevel::MAY_HAVE_LOCKS;
        state.recovery.enforce_grace(level).await?;
        state.test_lock(request, &file, owner, lock).await
    }

    pub(super) async fn lock(&self, call: Lock<'_>) -> Result<(), Status> {
        let region = &call.region;
        let lock = convert::lock(region, call.exclusive)?;
        let file = self.verify(region.file)?;
        let _first = self.await_earlier_calls(region, file).await;
        let mut host = self.host(region.caller)?;
        self.nlm.note_state(&host, call.state).await;
        if host.client.lease.has_ended() {
            host = self.host(region.caller)?;
            self.nlm.note_state(&host, call.state).await;
        }
        let this_call = self.range_call(region, file, lock.range);
        if !call.reclaim && host.releases.lock().supersede(&this_call) {
            return Err(Status::DENIED_GRACE_PERIOD);
        }
        let owner = convert::lock_owner(&host.client, region);
        self.nlm.blocked.end_granted(&owner, file, lock.range);
        let wanted = WantedLock { owner, file, lock };
        let attempt = if call.reclaim {
            Attempt::Reclaim
        } else if call.block {
            return self.lock_or_block(host, wanted, region).await;
        } else {
            Attempt::Once
        };
        let conflict = wanted.try_take(&self.nlm.state, self.request, attempt);
        conflict.await?.map_or(Ok(()), |_| Err(Status::DENIED))
    }

    pub(super) async fn cancel(&self, call: Cancel<'_>) -> Result<(), Status> {
        let region = &call.region;
        let lock = convert::lock(region, call.exclusive)?;
        let file = self.verify(region.file)?;
        let _first = self.await_earlier_calls(region, file).await;
        let host = self.host(region.caller)?;
        self.note_release(&host, region, file, lock.range);
        let owner = convert::lock_owner(&host.client, region);
        self.nlm.cancel(&owner, file, lock.range).await;
        // The LOCK may have been granted just as its process gave up. Linux then sends UNLOCK,
        // if it is told that it was too late to cancel.
        if self.nlm.state.holds_lock(&owner, file, lock).await {
            return Err(Status::DENIED);
        }
        Ok(())
    }

    /// The file is not resolved, so a lock can be released even after its file has been removed.
    pub(super) async fn unlock(&self, call: Unlock<'_>) -> Result<(), Status> {
        let region = &call.region;
        let range = convert::byte_range(region)?;
        let file = self.verify(region.file)?;
        let _first = self.await_earlier_calls(region, file).await;
        let host = self.host(region.caller)?;
        self.note_release(&host, region, file, range);
        let owner = convert::lock_owner(&host.client, region);
        self.nlm.blocked.end_granted(&owner, file, range);
        let unlocked = self.nlm.state.unlock_for(&owner, file, range).await;
        unlocked.map_err(|error| convert::status(self.request, error))
    }

    /// Waits for the process's earlier calls for `file`, and keeps its later ones waiting until the
    /// result is dropped. Linux sends UNLOCK for a process that is killed during a LOCK. If that
    /// overtook the LOCK, nobody would ever release the lock.
    async fn await_earlier_calls(&self, region: &Region<'_>, file: FileId) -> impl Sized {
        let key = (self.caller.route(), region.svid, file);
        self.nlm.calls.enter(key).await
    }

    fn note_release(&self, host: &Host, region: &Region<'_>, file: FileId, range: ByteRange) {
        let release = self.range_call(region, file, range);
        host.releases.lock().push(release);
    }

    fn range_call(&self, region: &Region<'_>, file: FileId, range: ByteRange) -> RangeCall {
        RangeCall {
            source_port: self.caller.peer().addr.port(),
            xid: self.xid,
            svid: region.svid,
            file,
            range,
        }
    }
}
