//! LOCK, LOCKT and LOCKU (RFC 8881 §18.10 to §18.12).

use flitfs_fs::{self as fs, Access, ByteRange};
use flitfs_nfs::v4::{
    Lock, LockDenied, LockKind, LockRange, LockTest, Locker, StateOwner, Stateid, Status, Unlock,
};

use super::convert::owner_name;
use super::{Compound, OpFailure, OpReply};
use crate::state::{
    AuthorizedFile, IoKind, LockConflict, LockOwner, LockRequest, ReclaimLevel, StateidLookup,
};

impl Compound<'_> {
    pub(super) async fn lock(&mut self, call: Lock<'_>) -> OpReply<Stateid> {
        let state = self.state();
        let client = self.client()?;
        let wanted = requested_lock(call.kind, call.range)?;
        let (stateid, new_owner) = match call.locker {
            Locker::Existing { stateid, .. } => (stateid, None),
            Locker::New {
                open_stateid,
                owner,
                ..
            } => (open_stateid, Some(owner_name(owner.owner)?.into())),
        };
        let lookup = self.stateid_lookup(stateid)?;
        let authorized = self.file_for_lock(lookup, wanted.kind).await?;
        let recovery = &state.recovery;
        if call.reclaim {
            recovery
                .check_reclaim(client, lookup.file, ReclaimLevel::MAY_HAVE_LOCKS)
                .await?;
        } else {
            recovery.check_reclaim_complete(client)?;
            recovery.enforce_grace(ReclaimLevel::MAY_HAVE_LOCKS).await?;
        }
        let is_blocking = matches!(call.kind, LockKind::ReadBlocking | LockKind::WriteBlocking);
        let request = LockRequest {
            request_context: self.request,
            file: &authorized.file,
            wanted,
            // NFSv4.0 has no way to tell a client that a lock is free.
            waits: is_blocking && !call.reclaim && self.minor_version > 0,
            is_reclaim: call.reclaim,
        };
        let outcome = state.lock(client, lookup, new_owner, &request).await;
        authorized.close().await;
        match outcome? {
            Ok(stateid) => self.set_current_stateid(stateid),
            Err(_) if call.reclaim => Err(Status::RECLAIM_CONFLICT.into()),
            Err(conflict) => Err(self.denied(conflict)),
        }
    }

    pub(super) async fn lock_test(&mut self, call: LockTest<'_>) -> OpReply {
        let state = self.state();
        let file = self.resolve_regular(self.current()?.id).await?;
        let wanted = requested_lock(call.kind, call.range)?;
        state
            .recovery
            .enforce_grace(ReclaimLevel::MAY_HAVE_LOCKS)
            .await?;
        let owner = LockOwner::new(self.client()?, owner_name(call.owner.owner)?.into());
        match state.test_lock(self.request, &file, &owner, wanted).await? {
            None => Ok(()),
            Some(conflict) => Err(self.denied(conflict)),
        }
    }

    pub(super) async fn unlock(&mut self, call: Unlock) -> OpReply<Stateid> {
        let lookup = self.stateid_lookup(call.stateid)?;
        let range = byte_range(call.range)?;
        let stateid = self.state().unlock(self.client()?, lookup, range).await?;
        self.set_current_stateid(stateid)
    }

    /// The open file through which the caller may take a lock of this kind.
    async fn file_for_lock(
        &self,
        lookup: StateidLookup,
        kind: fs::LockKind,
    ) -> OpReply<AuthorizedFile> {
        let write = kind == fs::LockKind::Exclusive;
        let io = if write { IoKind::Write } else { IoKind::Read };
        let authorized = self.state().stateids().file_for_io(lookup, io)?;
        if authorized.opener.is_none() {
            return Err(Status::OPENMODE.into());
        }
        if self.is_opener(&authorized) {
            return Ok(authorized);
        }
        let access = Access {
            read: !write,
            write,
            execute: false,
        };
        let state = self.state();
        let client = self.client()?;
        let file = self.resolve_authorized(&authorized).await?;
        let opened = state.open_file(self.request, client, &file, access, true);
        Ok(opened.await?)
    }

    fn denied(&self, LockConflict { lock, owner }: LockConflict) -> OpFailure {
        let ByteRange { first, last } = lock.range;
        let length = match last {
            u64::MAX => u64::MAX,
            _ => last - first + 1,
        };
        let denied = LockDenied {
            range: LockRange {
                offset: first,
                length,
            },
            kind: match lock.kind {
                fs::LockKind::Shared => LockKind::Read,
                fs::LockKind::Exclusive => LockKind::Write,
            },
            owner: self.shown_owner(owner.as_ref()),
        };
        OpFailure::with_body(Status::DENIED, &denied)
    }

    /// What the caller is told about a lock's `owner`, which is `None` for a local process.
    fn shown_owner<'o>(&self, owner: Option<&'o LockOwner>) -> StateOwner<'o> {
        let (id, name) = owner.map_or((0, &[][..]), |owner| (owner.client.id, &owner.name));
        // Another client's ID would let the caller act as that client.
        let is_own = self.client().is_ok_and(|client| client.id == id);
        let fits = name.len() + DENIED_BYTES <= self.reply_room();
        StateOwner {
            client: if is_own { id } else { 0 },
            owner: if fits { name } else { &[] },
        }
    }
}

fn requested_lock(kind: LockKind, bytes: LockRange) -> Result<fs::Lock, Status> {
    Ok(fs::Lock {
        range: byte_range(bytes)?,
        kind: match kind {
            LockKind::Read | LockKind::ReadBlocking => fs::LockKind::Shared,
            LockKind::Write | LockKind::WriteBlocking => fs::LockKind::Exclusive,
        },
    })
}

fn byte_range(LockRange { offset, length }: LockRange) -> Result<ByteRange, Status> {
    let last = match length {
        0 => None,
        u64::MAX => Some(u64::MAX),
        _ => offset.checked_add(length).map(|end| end - 1),
    };
    Ok(ByteRange {
        first: offset,
        last: last.ok_or(Status::INVAL)?,
    })
}

/// The size of a [`LockDenied`] without its owner's name, but with the most padding that the name
/// can need.
const DENIED_BYTES: usize = 35;
