//! Byte-range locks (RFC 8881 §9).
//!
//! A server never blocks a LOCK call. To wait for a lock, the client polls with growing pauses, and
//! tries again at once when CB_NOTIFY_LOCK says that a lock may be free.
//!
//! An open can have several lock owners. On the wire, the name of each is that of the open owner
//! followed by its [`LockOwnerId`].

use std::collections::btree_map::Entry;
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use flitfs_nfs::v4::{self, Locker, Stateid, Status};
use tracing::debug;

use super::STATE_LOST_REPEATEDLY;
use super::open::{LazyOpen, OpenOwner, OpenRef};
use super::open_state::{LockOwnerId, LockRequest, LockState, ServerOpen, latest};
use crate::connection::Backoff;
use crate::model::{Handle, LockConflict};
use crate::v4::Mount;
use crate::v4::compound::Compound;
use crate::v4::session::Session;
use crate::{Cause, LockKind};

impl Mount {
    pub(crate) fn new_lock_owner(&self, open: &LazyOpen) -> LockOwnerId {
        let id = LockOwnerId(self.lease.next_owner.fetch_add(1, Ordering::Relaxed) + 1);
        let mut state = self.open_owner(open).state();
        state.lock_owners.insert(id, LockState::default());
        id
    }

    /// Returns whether the lock was granted. Without `wait_until`, there is only one attempt.
    pub(crate) async fn lock(
        &self,
        file: OpenRef<'_>,
        owner: LockOwnerId,
        range: Range<u64>,
        kind: LockKind,
        wait_until: Option<impl Future<Output = ()>>,
    ) -> Result<bool, Cause> {
        let request = LockRequest {
            owner,
            range,
            kind,
            waits: wait_until.is_some(),
            reclaims: false,
        };
        let mut wait_until = pin!(wait_until);
        let mut backoff = Backoff::default();
        loop {
            let may_be_free = self.lease.backchannel.lock_may_be_free.notified();
            let open_owner = self.open_owner(file.open).clone();
            let attempt = open_owner.try_lock(*file.handle, request.clone());
            let is_held = self.lease.change_state(attempt).await?;
            let Some(stop) = wait_until.as_mut().as_pin_mut().filter(|_| !is_held) else {
                return Ok(is_held);
            };
            tokio::select! {
                biased;
                () = stop => return Ok(false),
                () = may_be_free => {}
                _ = backoff.pause(Duration::MAX) => {}
            }
        }
    }

    pub(crate) async fn unlock(
        &self,
        file: OpenRef<'_>,
        owner: LockOwnerId,
        range: Range<u64>,
    ) -> Result<(), Cause> {
        let unlock = self.open_owner(file.open).clone().unlock(owner, range);
        self.lease.change_state(unlock).await
    }

    pub(crate) async fn test_lock(
        &self,
        file: OpenRef<'_>,
        owner: LockOwnerId,
        range: Range<u64>,
        kind: LockKind,
    ) -> Result<Option<LockConflict>, Cause> {
        let name = self.open_owner(file.open).lock_owner_name(owner);
        let call = Compound::at(*file.handle).then(&v4::LockTest {
            kind: kind_to_wire(kind, false),
            range: range_to_wire(&range),
            owner: v4::StateOwner {
                client: 0,
                owner: &name,
            },
        });
        let answer = self.call(call.expecting(DENIAL_BYTES_MAX)).await?;
        let mut results = answer.results()?;
        let tested = results.take::<v4::LockTest>();
        if answer.status != Some(Status::DENIED) {
            return tested.map(|()| None);
        }
        let v4::LockDenied { range, kind, .. } = results.take_failure()?;
        Ok(Some(LockConflict {
            range: range.offset..range.offset.saturating_add(range.length),
            kind: match kind {
                v4::LockKind::Read | v4::LockKind::ReadBlocking => LockKind::Shared,
                v4::LockKind::Write | v4::LockKind::WriteBlocking => LockKind::Exclusive,
            },
        }))
    }
}

impl LazyOpen {
    /// Fails if this lock owner has lost a lock.
    pub(crate) fn check_locks_of(&self, owner: LockOwnerId) -> Result<(), Cause> {
        match self.owner.get() {
            Some(open_owner) => open_owner.state().locks(owner).check(),
            None => Ok(()),
        }
    }

    /// Releases a lock owner's locks and its stateid, in the background.
    pub(crate) fn drop_lock_owner(&self, owner: LockOwnerId) {
        let Some(open_owner) = self.owner.get().cloned() else {
            return;
        };
        if let Entry::Occupied(locks) = open_owner.state().lock_owners.entry(owner)
            && !locks.get().has_tried
        {
            locks.remove();
            return;
        }
        let runtime = open_owner.lease.connection.runtime.clone();
        runtime.spawn(async move {
            let removed = open_owner
                .lease
                .retry_through_outage(|| open_owner.remove_lock_owner(owner));
            if let Err(cause) = removed.await {
                debug!("the server may hold a lock until its file is closed: {cause}");
            }
        });
    }
}

impl OpenOwner {
    async fn try_lock(self: Arc<Self>, file: Handle, request: LockRequest) -> Result<bool, Cause> {
        let _guard = self.operation_lock.lock().await;
        // The caller may have dropped both this future and the lock owner while it waited.
        match self.state().lock_owners.get_mut(&request.owner) {
            Some(locks) => locks.has_tried = true,
            None => return Ok(false),
        }
        self.repeat_unanswered(request.owner).await?;
        self.acquire(file, request).await
    }

    async fn unlock(self: Arc<Self>, owner: LockOwnerId, range: Range<u64>) -> Result<(), Cause> {
        let _guard = self.operation_lock.lock().await;
        if !self.state().lock_owners.contains_key(&owner) {
            return Ok(());
        }
        self.release(owner, range).await?;
        if !self.state().locks(owner).has_lost_locks {
            return Ok(());
        }
        // Some locks may have survived, and the caller cannot know which, so all are released.
        self.release(owner, 0..u64::MAX).await?;
        self.state().locks(owner).has_lost_locks = false;
        Err(Cause::LockLost)
    }

    async fn remove_lock_owner(&self, owner: LockOwnerId) -> Result<(), Cause> {
        let _guard = self.operation_lock.lock().await;
        self.lease.connection.check_alive()?;
        let released = self.release(owner, 0..u64::MAX).await;
        // Nobody is left to unlock for this owner, so its losses must not fail the file's I/O.
        self.state().locks(owner).has_lost_locks = false;
        released?;
        let removed = self.state().lock_owners.remove(&owner);
        match removed.and_then(|locks| locks.stateid) {
            Some(stateid) => self.lease.free_stateid(stateid).await,
            None => Ok(()),
        }
    }

    /// A LOCK that got no reply may have been granted, under a stateid that the client can learn
    /// only by repeating the request. The caller holds `operation_lock`.
    async fn repeat_unanswered(&self, owner: LockOwnerId) -> Result<(), Cause> {
        let unanswered = {
            let mut state = self.state();
            state.locks(owner).unanswered.take().zip(state.open)
        };
        let Some((mut request, open)) = unanswered else {
            return Ok(());
        };
        request.waits = false;
        match self.acquire(open.file, request).await {
            Err(cause) if self.state().locks(owner).unanswered.is_some() => Err(cause),
            _ => Ok(()),
        }
    }

    /// Sends LOCK, after OPEN if the lock needs more access. The caller holds `operation_lock`.
    async fn acquire(&self, file: Handle, request: LockRequest) -> Result<bool, Cause> {
        let owner = request.owner;
        let access = match request.kind {
            LockKind::Shared => v4::Open::READ,
            LockKind::Exclusive => v4::Open::WRITE,
        };
        for () in self.lease.tries() {
            let (open, lock_stateid) = {
                let mut state = self.state();
                state.locks(owner).check()?;
                (state.open, state.locks(owner).stateid)
            };
            let Some(open) = open.filter(|open| open.access & access != 0) else {
                self.open(file, access).await?;
                continue;
            };
            let call = self.lock_call(&open, lock_stateid, &request);
            let answer = match self.lease.call(call).await {
                Ok(answer) => answer,
                Err(cause) => {
                    self.state().locks(owner).unanswered = Some(request);
                    return Err(cause);
                }
            };
            if answer.status == Some(Status::DENIED) {
                return self.state().locks(owner).check().map(|()| false);
            }
            if answer.rejects_stateid() {
                let rejected = lock_stateid.unwrap_or(open.stateid);
                self.forget(rejected, &answer).await?;
                continue;
            }
            let stateid = answer.results()?.take::<v4::Lock>()?;
            let mut state = self.state();
            if answer.epoch >= state.epoch {
                let locks = state.locks(owner);
                locks.stateid = Some(latest(stateid));
                locks.ranges.insert(request.range, request.kind);
                return locks.check().map(|()| true);
            }
        }
        Err(STATE_LOST_REPEATEDLY)
    }

    /// Releases what `owner` has locked in `range`. The caller holds `operation_lock`.
    pub(super) async fn release(&self, owner: LockOwnerId, range: Range<u64>) -> Result<(), Cause> {
        self.repeat_unanswered(owner).await?;
        for () in self.lease.tries() {
            let held = {
                let mut state = self.state();
                let locks = state.locks(owner);
                let may_hold_any = !locks.ranges.is_empty() || locks.has_lost_locks;
                locks.stateid.filter(|_| may_hold_any).zip(state.open)
            };
            let Some((stateid, open)) = held else {
                return Ok(());
            };
            let call = self.compound_at(open.file).then_once(&v4::Unlock {
                kind: v4::LockKind::Write,
                seqid: 0,
                stateid,
                range: range_to_wire(&range),
            });
            let answer = self.lease.call(call).await?;
            if answer.rejects_stateid() {
                self.forget(stateid, &answer).await?;
                continue;
            }
            answer.check()?;
            let mut state = self.state();
            if answer.epoch >= state.epoch {
                state.locks(owner).ranges.remove(range);
                return Ok(());
            }
        }
        Err(STATE_LOST_REPEATEDLY)
    }

    /// Reclaims the locks of `owner`, once the open has been reclaimed. Returns `None` if the
    /// session breaks first.
    pub(super) async fn reclaim_locks(
        &self,
        owner: LockOwnerId,
        session: &Arc<Session>,
    ) -> Result<Option<()>, Cause> {
        let Some(open) = self.state().open else {
            return Ok(Some(()));
        };
        let ranges = self.state().locks(owner).ranges.clone();
        let mut lock_stateid = None;
        for (range, kind) in ranges {
            let request = LockRequest {
                owner,
                range,
                kind,
                waits: false,
                reclaims: true,
            };
            let mut call = self.lock_call(&open, lock_stateid, &request);
            let Some(answer) = self.lease.call_in(session, &mut call).await? else {
                return Ok(None);
            };
            match answer.results()?.take::<v4::Lock>() {
                Ok(stateid) => lock_stateid = Some(latest(stateid)),
                Err(cause) => {
                    debug!("cannot reclaim a lock: {cause}");
                    self.state().locks(owner).lose_ranges();
                    break;
                }
            }
        }
        self.state().locks(owner).stateid = lock_stateid;
        Ok(Some(()))
    }

    fn lock_call(
        &self,
        open: &ServerOpen,
        lock_stateid: Option<Stateid>,
        request: &LockRequest,
    ) -> Compound {
        let name = self.lock_owner_name(request.owner);
        let lock = v4::Lock {
            kind: kind_to_wire(request.kind, request.waits),
            reclaim: request.reclaims,
            range: range_to_wire(&request.range),
            locker: match lock_stateid {
                Some(stateid) => Locker::Existing { stateid, seqid: 0 },
                None => Locker::New {
                    open_seqid: 0,
                    open_stateid: open.stateid,
                    lock_seqid: 0,
                    owner: v4::StateOwner {
                        client: 0,
                        owner: &name,
                    },
                },
            },
        };
        let call = self.compound_at(open.file).then_once(&lock);
        call.expecting(DENIAL_BYTES_MAX)
    }

    fn lock_owner_name(&self, owner: LockOwnerId) -> Vec<u8> {
        [self.name, owner.0.to_be_bytes()].concat()
    }
}

fn kind_to_wire(kind: LockKind, waits: bool) -> v4::LockKind {
    match (kind, waits) {
        (LockKind::Shared, false) => v4::LockKind::Read,
        (LockKind::Shared, true) => v4::LockKind::ReadBlocking,
        (LockKind::Exclusive, false) => v4::LockKind::Write,
        (LockKind::Exclusive, true) => v4::LockKind::WriteBlocking,
    }
}

fn range_to_wire(range: &Range<u64>) -> v4::LockRange {
    v4::LockRange {
        offset: range.start,
        length: match range.end {
            u64::MAX => u64::MAX,
            end => end - range.start,
        },
    }
}

/// Room for the name of the other lock owner in a denial.
const DENIAL_BYTES_MAX: usize = v4::OPAQUE_BYTES_MAX;
