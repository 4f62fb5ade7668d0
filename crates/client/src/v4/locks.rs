//! Byte-range locks (RFC 8881 §9).
//!
//! A server never blocks a call for a lock. We ask again and again, and at once when it calls back
//! to say that one may be free.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use flitfs_nfs::v4::{self, Locker, Stateid, Status};
use tracing::debug;

use super::Mount;
use super::compound::Compound;
use super::lease::FORGETFUL;
use super::open::{Held, Owner, TRIES_MAX, Target, latest};
use super::session::Session;
use crate::link::Backoff;
use crate::model::Handle;
use crate::{Cause, LockKind};

impl Mount {
    pub(crate) async fn lock(
        &self,
        file: Target<'_>,
        range: Range<u64>,
        kind: LockKind,
        waits: bool,
    ) -> Result<bool, Cause> {
        let request = Request {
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
            let is_held = self.link().see_through(attempt).await?;
            if is_held || !waits {
                return Ok(is_held);
            }
            tokio::select! {
                () = may_be_free => {}
                _ = backoff.pause(Duration::MAX) => {}
            }
        }
    }

    pub(crate) async fn unlock(&self, file: Target<'_>, range: Range<u64>) -> Result<(), Cause> {
        let owner = file.open.owner(&self.lease).clone();
        self.link()
            .see_through(async move {
                let _turn = owner.turn.lock().await;
                owner.release(range).await?;
                if owner.record().check_locks().is_ok() {
                    return Ok(());
                }
                // Some may have survived, and the caller cannot know which.
                owner.release(0..u64::MAX).await?;
                owner.record().has_lost_locks = false;
                Err(Cause::LockLost)
            })
            .await
    }
}

#[derive(Clone)]
pub(super) struct Request {
    range: Range<u64>,
    kind: LockKind,
    waits: bool,
    reclaims: bool,
}

impl Owner {
    async fn lock(self: Arc<Self>, file: Handle, request: Request) -> Result<bool, Cause> {
        let _turn = self.turn.lock().await;
        self.repeat_unanswered().await?;
        self.take(file, request).await
    }

    /// A LOCK that got no answer may have been granted, under a stateid that only the same request
    /// will tell us. The caller has the turn.
    async fn repeat_unanswered(&self) -> Result<(), Cause> {
        let (Some(request), Some(open)) = ({
            let mut record = self.record();
            (record.unanswered.take(), record.open)
        }) else {
            return Ok(());
        };
        let waits = false;
        match self.take(open.file, Request { waits, ..request }).await {
            Err(cause) if self.record().unanswered.is_some() => Err(cause),
            _ => Ok(()),
        }
    }

    async fn take(&self, file: Handle, request: Request) -> Result<bool, Cause> {
        let access = match request.kind {
            LockKind::Shared => v4::Open::READ,
            LockKind::Exclusive => v4::Open::WRITE,
        };
        for _ in 0..TRIES_MAX {
            let (open, locks) = {
                let record = self.record();
                record.check_locks()?;
                (record.open, record.locks)
            };
            let Some(open) = open.filter(|open| open.access & access != 0) else {
                self.open(file, access).await?;
                continue;
            };
            let answer = self.lease.call(self.ask(&open, locks, &request)).await;
            let note = |_: &Cause| self.record().unanswered = Some(request.clone());
            let answer = answer.inspect_err(note)?;
            if answer.status == Some(Status::DENIED) {
                return self.record().check_locks().map(|()| false);
            }
            if answer.disowns_state() {
                self.forget(locks.unwrap_or(open.stateid), &answer).await?;
                continue;
            }
            let stateid = answer.results()?.take::<v4::Lock>()?;
            let mut record = self.record();
            if answer.epoch >= record.epoch {
                record.locks = Some(latest(stateid));
                record.ranges.set(request.range, Some(request.kind));
                return record.check_locks().map(|()| true);
            }
        }
        Err(FORGETFUL)
    }

    /// Releases what is locked in `range`. The caller has the turn.
    pub(super) async fn release(&self, range: Range<u64>) -> Result<(), Cause> {
        self.repeat_unanswered().await?;
        for _ in 0..TRIES_MAX {
            let held = {
                let record = self.record();
                let may_hold_any = !record.ranges.is_empty() || record.has_lost_locks;
                record.open.zip(record.locks).filter(|_| may_hold_any)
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
            if answer.disowns_state() {
                self.forget(stateid, &answer).await?;
                continue;
            }
            answer.check()?;
            let mut record = self.record();
            if answer.epoch >= record.epoch {
                record.ranges.set(range, None);
                return Ok(());
            }
        }
        Err(FORGETFUL)
    }

    /// Reclaims the locks of an open that has just been. Returns `None` if the session breaks first.
    pub(super) async fn reclaim_locks(&self, session: &Arc<Session>) -> Result<Option<()>, Cause> {
        let (Some(open), ranges) = ({
            let record = self.record();
            (record.open, record.ranges.clone())
        }) else {
            return Ok(Some(()));
        };
        let mut locks = None;
        for (range, kind) in ranges.iter() {
            let request = Request {
                range,
                kind,
                waits: false,
                reclaims: true,
            };
            let mut call = self.ask(&open, locks, &request);
            let Some(answer) = self.lease.call_in(session, &mut call).await? else {
                return Ok(None);
            };
            match answer.results()?.take::<v4::Lock>() {
                Ok(stateid) => locks = Some(latest(stateid)),
                Err(cause) => {
                    debug!("cannot reclaim a lock: {cause}");
                    self.record().lose_locks();
                    break;
                }
            }
        }
        self.record().locks = locks;
        Ok(Some(()))
    }

    fn ask(&self, open: &Held, locks: Option<Stateid>, request: &Request) -> Compound {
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
