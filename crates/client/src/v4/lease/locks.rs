//! Byte-range locks (RFC 8881 §9).
//!
//! A server never blocks a call for a lock. We ask again and again, and at once when it calls back
//! to say that one may be free.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use flitfs_nfs::v4::{self, Locker, Stateid, Status};
use tracing::debug;

use super::STATE_LOST_REPEATEDLY;
use super::open::{OpenOwner, OpenRef, ServerOpen, TRIES_MAX, latest};
use crate::connection::Backoff;
use crate::model::Handle;
use crate::v4::Mount;
use crate::v4::compound::Compound;
use crate::v4::session::Session;
use crate::{Cause, LockKind};

impl Mount {
    pub(crate) async fn lock(
        &self,
        file: OpenRef<'_>,
        range: Range<u64>,
        kind: LockKind,
        waits: bool,
    ) -> Result<bool, Cause> {
        let request = LockRequest {
            range,
            kind,
            waits,
            reclaims: false,
        };
        let mut backoff = Backoff::default();
        loop {
            let may_be_free = self.lease.backchannel.lock_may_be_free.notified();
            let owner = file.open.owner(&self.lease).clone();
            let attempt = owner.lock(*file.handle, request.clone());
            let is_held = self.connection().run_to_completion(attempt).await?;
            if is_held || !waits {
                return Ok(is_held);
            }
            tokio::select! {
                () = may_be_free => {}
                _ = backoff.pause(Duration::MAX) => {}
            }
        }
    }

    pub(crate) async fn unlock(&self, file: OpenRef<'_>, range: Range<u64>) -> Result<(), Cause> {
        let owner = file.open.owner(&self.lease).clone();
        self.connection()
            .run_to_completion(async move {
                let _guard = owner.operation_lock.lock().await;
                owner.release(range).await?;
                if owner.state().check_locks().is_ok() {
                    return Ok(());
                }
                // Some may have survived, and the caller cannot know which.
                owner.release(0..u64::MAX).await?;
                owner.state().has_lost_locks = false;
                Err(Cause::LockLost)
            })
            .await
    }
}

#[derive(Clone)]
pub(in crate::v4) struct LockRequest {
    range: Range<u64>,
    kind: LockKind,
    waits: bool,
    reclaims: bool,
}

impl OpenOwner {
    async fn lock(self: Arc<Self>, file: Handle, request: LockRequest) -> Result<bool, Cause> {
        let _guard = self.operation_lock.lock().await;
        self.repeat_unanswered().await?;
        self.take(file, request).await
    }

    /// A LOCK that got no answer may have been granted, under a stateid that only the same request
    /// will tell us. The caller has the turn.
    async fn repeat_unanswered(&self) -> Result<(), Cause> {
        let (Some(request), Some(open)) = ({
            let mut state = self.state();
            (state.unanswered.take(), state.open)
        }) else {
            return Ok(());
        };
        let waits = false;
        match self.take(open.file, LockRequest { waits, ..request }).await {
            Err(cause) if self.state().unanswered.is_some() => Err(cause),
            _ => Ok(()),
        }
    }

    async fn take(&self, file: Handle, request: LockRequest) -> Result<bool, Cause> {
        let access = match request.kind {
            LockKind::Shared => v4::Open::READ,
            LockKind::Exclusive => v4::Open::WRITE,
        };
        for _ in 0..TRIES_MAX {
            let (open, locks) = {
                let state = self.state();
                state.check_locks()?;
                (state.open, state.locks)
            };
            let Some(open) = open.filter(|open| open.access & access != 0) else {
                self.open(file, access).await?;
                continue;
            };
            let answer = self
                .lease
                .call(self.lock_call(&open, locks, &request))
                .await;
            let note = |_: &Cause| self.state().unanswered = Some(request.clone());
            let answer = answer.inspect_err(note)?;
            if answer.status == Some(Status::DENIED) {
                return self.state().check_locks().map(|()| false);
            }
            if answer.rejects_stateid() {
                self.forget(locks.unwrap_or(open.stateid), &answer).await?;
                continue;
            }
            let stateid = answer.results()?.take::<v4::Lock>()?;
            let mut state = self.state();
            if answer.epoch >= state.epoch {
                state.locks = Some(latest(stateid));
                state.ranges.set(request.range, Some(request.kind));
                return state.check_locks().map(|()| true);
            }
        }
        Err(STATE_LOST_REPEATEDLY)
    }

    /// Releases what is locked in `range`. The caller has the turn.
    pub(in crate::v4) async fn release(&self, range: Range<u64>) -> Result<(), Cause> {
        self.repeat_unanswered().await?;
        for _ in 0..TRIES_MAX {
            let held = {
                let state = self.state();
                let may_hold_any = !state.ranges.is_empty() || state.has_lost_locks;
                state.open.zip(state.locks).filter(|_| may_hold_any)
            };
            let Some((open, stateid)) = held else {
                return Ok(());
            };
            let call = Compound::at(open.file).change(&v4::Unlock {
                kind: v4::LockKind::Write,
                seqid: 0,
                stateid,
                range: to_wire(&range),
            });
            let answer = self.lease.call(call).await?;
            if answer.rejects_stateid() {
                self.forget(stateid, &answer).await?;
                continue;
            }
            answer.check()?;
            let mut state = self.state();
            if answer.epoch >= state.epoch {
                state.ranges.set(range, None);
                return Ok(());
            }
        }
        Err(STATE_LOST_REPEATEDLY)
    }

    /// Reclaims the locks of an open that has just been. Returns `None` if the session breaks first.
    pub(in crate::v4) async fn reclaim_locks(
        &self,
        session: &Arc<Session>,
    ) -> Result<Option<()>, Cause> {
        let (Some(open), ranges) = ({
            let state = self.state();
            (state.open, state.ranges.clone())
        }) else {
            return Ok(Some(()));
        };
        let mut locks = None;
        for (range, kind) in ranges.iter() {
            let request = LockRequest {
                range,
                kind,
                waits: false,
                reclaims: true,
            };
            let mut call = self.lock_call(&open, locks, &request);
            let Some(answer) = self.lease.call_in(session, &mut call).await? else {
                return Ok(None);
            };
            match answer.results()?.take::<v4::Lock>() {
                Ok(stateid) => locks = Some(latest(stateid)),
                Err(cause) => {
                    debug!("cannot reclaim a lock: {cause}");
                    self.state().lose_locks();
                    break;
                }
            }
        }
        self.state().locks = locks;
        Ok(Some(()))
    }

    fn lock_call(
        &self,
        open: &ServerOpen,
        locks: Option<Stateid>,
        request: &LockRequest,
    ) -> Compound {
        let lock = v4::Lock {
            kind: match (request.kind, request.waits) {
                (LockKind::Shared, false) => v4::LockKind::Read,
                (LockKind::Shared, true) => v4::LockKind::ReadBlocking,
                (LockKind::Exclusive, false) => v4::LockKind::Write,
                (LockKind::Exclusive, true) => v4::LockKind::WriteBlocking,
            },
            reclaim: request.reclaims,
            range: to_wire(&request.range),
            locker: match locks {
                Some(stateid) => Locker::Existing { stateid, seqid: 0 },
                None => Locker::New {
                    open_seqid: 0,
                    open_stateid: open.stateid,
                    lock_seqid: 0,
                    owner: self.name(),
                },
            },
        };
        // A denial names the other owner.
        let call = Compound::at(open.file).change(&lock);
        call.expecting(v4::OPAQUE_BYTES_MAX)
    }
}

fn to_wire(range: &Range<u64>) -> v4::LockRange {
    v4::LockRange {
        offset: range.start,
        length: match range.end {
            u64::MAX => u64::MAX,
            end => end - range.start,
        },
    }
}
