//! LOCK, LOCKT and LOCKU (RFC 5661 §18.10 to §18.12).

use flitfs_fs::{self as fs, Access, ByteRange, FileSystem};
use flitfs_nfs::v4::{
    Lock, LockDenied, LockKind, LockRange, LockTest, Locker, StateOwner, Stateid, Status, Unlock,
};

use super::{Io, owner_name};
use crate::export::FileId;
use crate::v4::state::courtesy::Eviction;
use crate::v4::state::holdings::{Cited, Grant};
use crate::v4::state::ledger::Stake;
use crate::v4::state::locks::{Conflict, Owner};
use crate::v4::state::{read, write};
use crate::v4::{Compound, Failure, Reply};

impl<F: FileSystem> Compound<'_, F> {
    pub(in crate::v4) fn lock(&mut self, call: Lock) -> Reply<Stateid> {
        let (state, client) = (self.state(), self.client()?);
        let wanted = wanted(call.kind, call.range)?;
        let (Locker::Existing { stateid, .. }
        | Locker::New {
            open_stateid: stateid,
            ..
        }) = call.locker;
        let at = self.cite(stateid)?;
        let grant = self.lockable(at, wanted.kind)?;
        if call.reclaim {
            state.ledger.check_reclaim(&client, Stake::Delegations)?;
        } else {
            state.ledger.check_complete(&client)?;
            state.ledger.make_way_for(Stake::Delegations)?;
        }
        let locker = match call.locker {
            Locker::Existing { .. } => read(&state.holdings).locker(at)?,
            Locker::New { owner, .. } => {
                let name = owner_name(owner.owner)?;
                self.with_room(|| write(&state.holdings).new_locker(at, name, &state.locking))?
            }
        };
        state.evict(&locker.blockers(wanted), Eviction::Lock);
        let waits = matches!(call.kind, LockKind::ReadBlocking | LockKind::WriteBlocking);
        let waiting = (waits && !call.reclaim).then(|| self.handle(&at.file));
        let attempt = || {
            locker.lock(wanted, waiting, |holder, held| {
                self.actor.lock(&grant.file, holder, wanted, held)
            })
        };
        let mut outcome = self.with_room(attempt);
        while matches!(outcome, Err(Failure::Status(Status::NOSPC)))
            && self.evict_for_lock_holder(&at.file)
        {
            outcome = self.with_room(attempt);
        }
        let failure = match outcome {
            Ok(None) => {
                let stateid = write(&state.holdings).relocked(&locker)?;
                state.record(&client, Stake::Locks);
                return self.announce(stateid);
            }
            Ok(Some(_)) if call.reclaim => Status::RECLAIM_CONFLICT.into(),
            Ok(Some(conflict)) => self.denied(conflict),
            Err(failure) => failure,
        };
        let unused = write(&state.holdings).forget_unused(&locker);
        drop(unused);
        Err(failure)
    }

    pub(in crate::v4) fn lock_test(&mut self, call: LockTest) -> Reply {
        self.ensure_worker()?;
        let (state, file) = (self.state(), self.regular(self.current()?.id)?);
        let wanted = wanted(call.kind, call.range)?;
        state.ledger.make_way_for(Stake::Delegations)?;
        let owner = Owner {
            client: self.client()?.id,
            name: owner_name(call.owner.owner)?.into(),
        };
        let locks = read(&state.holdings).locks(&file.id);
        state.evict(&locks.blockers(&owner, wanted), Eviction::Lock);
        match locks.test(&owner, wanted, |own| {
            self.actor.test_lock(&file, own, wanted)
        })? {
            None => Ok(()),
            Some(conflict) => Err(self.denied(conflict)),
        }
    }

    pub(in crate::v4) fn unlock(&mut self, call: Unlock) -> Reply<Stateid> {
        let (state, at) = (self.state(), self.cite(call.stateid)?);
        let range = range(call.range)?;
        let locker = read(&state.holdings).locker(at)?;
        self.with_room(|| locker.unlock(range))?;
        let stateid = write(&state.holdings).relocked(&locker)?;
        self.announce(stateid)
    }

    /// Evicts a courtesy client that has locks in the back end of `file`, which can hold no more.
    fn evict_for_lock_holder(&self, file: &FileId) -> bool {
        self.state().evict_for_room(|client, _| {
            let holdings = read(&self.state().holdings);
            let mut locked = holdings.locked_files(client.id);
            locked.any(|other| other.shares_export_with(file))
        })
    }

    /// The open file through which the caller may take a lock of this kind.
    fn lockable(&self, at: Cited, kind: fs::LockKind) -> Reply<Grant<F>> {
        let write = kind == fs::LockKind::Exclusive;
        let io = if write { Io::Write } else { Io::Read };
        let grant = read(&self.state().holdings).grant(at, io)?;
        if grant.opener.is_none() {
            return Err(Status::OPENMODE.into());
        }
        if self.is_opener(&grant) {
            return Ok(grant);
        }
        let access = Access {
            read: !write,
            write,
            execute: false,
        };
        Ok(self.new_grant(&self.resolve_grant(&grant)?, access, true)?)
    }

    fn denied(&self, Conflict(lock, owner): Conflict) -> Failure {
        let ByteRange { first, last } = lock.range;
        // Another client's ID would let the caller act as that client.
        let own = self.client().map_or(0, |client| client.id);
        let denied = LockDenied {
            range: LockRange {
                offset: first,
                length: if last == u64::MAX {
                    last
                } else {
                    last - first + 1
                },
            },
            kind: match lock.kind {
                fs::LockKind::Shared => LockKind::Read,
                fs::LockKind::Exclusive => LockKind::Write,
            },
            owner: StateOwner {
                client: (owner.as_ref().filter(|it| it.client == own)).map_or(0, |_| own),
                owner: (owner.as_ref().map(|it| &*it.name))
                    .filter(|name| name.len() + DENIED_BYTES <= self.room())
                    .unwrap_or_default(),
            },
        };
        Failure::with_body(Status::DENIED, &denied)
    }
}

fn wanted(kind: LockKind, bytes: LockRange) -> Result<fs::Lock, Status> {
    Ok(fs::Lock {
        range: range(bytes)?,
        kind: match kind {
            LockKind::Read | LockKind::ReadBlocking => fs::LockKind::Shared,
            LockKind::Write | LockKind::WriteBlocking => fs::LockKind::Exclusive,
        },
    })
}

fn range(LockRange { offset, length }: LockRange) -> Result<ByteRange, Status> {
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

/// A [`LockDenied`] without its owner's name, but with the most padding that this can need.
const DENIED_BYTES: usize = 35;
