//! The operations on state, and how the others use a stateid.

mod delegate;
mod lock;
mod open;
mod session;

use std::sync::Arc;

use flitfs_fs::{Error, FileSystem};
use flitfs_nfs::v4::{FreeStateid, OPAQUE_BYTES_MAX, Stateid, Status, TestStateid, Verdict};

use super::clients::Client;
use super::courtesy::Eviction;
use super::holdings::{Cited, Grant, Share};
use super::ledger::Stake;
use super::limits::SharedBy;
use super::{State, read, write};
use crate::export::{FileId, Object};
use crate::v4::filehandle::Place;
use crate::v4::{Compound, Failure, Reply, convert};

/// What a stateid is to allow.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(in crate::v4) enum Io {
    Read,
    Write,
}

impl<'a, F: FileSystem> Compound<'a, F> {
    /// A file that is open outlives its names.
    pub(in crate::v4) fn resolve(&self, id: FileId) -> Reply<Object<F>> {
        let open = read(&self.state().holdings).any_open(&id);
        if let Some(open) = open {
            return Ok(self.actor.resolve_through(&open)?);
        }
        let file = self.actor.resolve(id);
        // Linux asks for the attributes ahead of CLOSE, which it would now never reach.
        if let (Err(Error::Stale), Ok(client)) = (&file, self.client()) {
            let freed = write(&self.state().holdings).close_lost(client.id, &id);
            drop(freed);
        }
        Ok(file?)
    }

    /// Resolves the file at `place` for I/O under `stateid`.
    pub(in crate::v4) fn regular_file(
        &self,
        place: &Place,
        stateid: Stateid,
        io: Io,
    ) -> Reply<Object<F>> {
        if !matches!(stateid, Stateid::ANONYMOUS | Stateid::READ_BYPASS) {
            let at = self.cite_at(place, stateid)?;
            let grant = || read(&self.state().holdings).grant(at, io);
            return match self.despite_expired_shares(&place.id, io.share(), grant)? {
                Ok(grant) => self.resolve_grant(&grant),
                // The type of the file is the more useful complaint.
                Err(status) => self.regular(place.id).and(Err(status.into())),
            };
        }
        let file = self.regular(place.id)?;
        if (stateid, io) != (Stateid::READ_BYPASS, Io::Read) {
            let state = self.state();
            if state.ledger.is_in_grace() {
                self.ensure_worker()?;
                state.ledger.make_way_for(io.yields_to())?;
            }
            let check = || read(&state.holdings).check_unopened(&place.id, io);
            self.despite_expired_shares(&place.id, io.share(), check)??;
        }
        Ok(file)
    }

    /// Runs `attempt`, and again without the courtesy clients whose opens of `file` made it fail
    /// by colliding with `share`. The outer error asks for a worker.
    fn despite_expired_shares<T>(
        &self,
        file: &FileId,
        share: Share,
        attempt: impl Fn() -> Result<T, Status>,
    ) -> Reply<Result<T, Status>> {
        match attempt() {
            Err(Status::LOCKED | Status::SHARE_DENIED) => {
                self.ensure_worker()?;
                let blockers = read(&self.state().holdings).share_blockers(file, share);
                self.state().evict(&blockers, Eviction::Share);
                Ok(attempt())
            }
            outcome => Ok(outcome),
        }
    }

    /// Repeats `attempt` while it fails on a limit that evicting a courtesy client can relieve.
    fn with_room<T>(&self, attempt: impl Fn() -> Reply<T>) -> Reply<T> {
        loop {
            let outcome = attempt();
            let Err(Failure::Full(limit)) = outcome else {
                return outcome;
            };
            let counts = |client: &Client, host| match limit.shared_by {
                SharedBy::AllClients => true,
                SharedBy::ClientsOfOneHost => host == self.actor.client(),
                SharedBy::ClientsWithLocks => client.locks.any(),
                SharedBy::OneClient => false,
            };
            if !self.state().evict_for_room(counts) {
                return outcome;
            }
        }
    }

    /// Resolves the current file for COMMIT, which has no stateid to show that it is open.
    pub(in crate::v4) fn written_file(&self) -> Reply<Object<F>> {
        let (client, id) = (self.client()?.id, self.current()?.id);
        let grant = read(&self.state().holdings).writer(client, &id, self.actor.uid(&id));
        grant.map_or_else(|| self.regular(id), |grant| self.resolve_grant(&grant))
    }

    pub(in crate::v4) fn test_stateid(&mut self, call: TestStateid) -> Reply<Vec<Verdict>> {
        self.ensure_worker()?;
        let client = self.client()?.id;
        let test = |stateid| Verdict(read(&self.state().holdings).test(client, stateid));
        Ok(call.0.into_iter().map(test).collect())
    }

    pub(in crate::v4) fn free_stateid(&mut self, FreeStateid(stateid): FreeStateid) -> Reply {
        let (state, client) = (self.state(), self.client()?);
        let stateid = actual(self.current.as_ref(), stateid)?;
        let locker = read(&state.holdings).check_free(client.id, stateid)?;
        let was_revoked = locker.is_none();
        if locker.is_some_and(|locker| locker.holds_any()) {
            return Err(Status::LOCKS_HELD.into());
        }
        let freed = write(&state.holdings).free(client.id, stateid)?;
        drop(freed);
        if was_revoked {
            state.ledger.settle(&client, || state.stake(&client));
        }
        Ok(())
    }

    fn state(&self) -> &'a State<F> {
        &self.v4.state
    }

    fn client(&self) -> Result<Arc<Client>, Status> {
        Ok(self.slot()?.session.client.clone())
    }

    fn regular(&self, id: FileId) -> Reply<Object<F>> {
        let file = self.resolve(id)?;
        convert::ensure_regular(&file.attributes)?;
        Ok(file)
    }

    fn resolve_grant(&self, grant: &Grant<F>) -> Reply<Object<F>> {
        let file = match self.is_opener(grant) {
            true => self.actor.resolve_open(&grant.file),
            false => self.actor.resolve_through(&grant.file),
        };
        Ok(file?)
    }

    fn is_opener(&self, grant: &Grant<F>) -> bool {
        grant.opener == Some(self.actor.uid(&grant.file.id))
    }

    /// `stateid`, for the current file.
    fn cite(&self, stateid: Stateid) -> Result<Cited, Status> {
        self.cite_at(self.current()?, stateid)
    }

    /// The same for CLOSE and OPEN_DOWNGRADE, which must not end an OPEN that they did not see.
    fn cite_exactly(&self, stateid: Stateid) -> Result<Cited, Status> {
        let current = self.current()?.stateid;
        self.cite((current.filter(|_| stateid == Stateid::CURRENT)).unwrap_or(stateid))
    }

    fn cite_at(&self, place: &Place, stateid: Stateid) -> Result<Cited, Status> {
        Ok(Cited {
            client: self.slot()?.session.client.id,
            file: place.id,
            stateid: actual(Some(place), stateid)?,
        })
    }

    /// Makes `stateid` the current one, and returns it.
    fn announce(&mut self, stateid: Stateid) -> Reply<Stateid> {
        self.current_mut()?.stateid = Some(stateid);
        Ok(stateid)
    }
}

impl Io {
    pub(super) fn share(self) -> Share {
        match self {
            Self::Read => Share::READ,
            Self::Write => Share::WRITE,
        }
    }

    /// The least stake of an awaited client that it could collide with.
    fn yields_to(self) -> Stake {
        match self {
            Self::Read => Stake::Locks,
            Self::Write => Stake::Delegations,
        }
    }
}

/// Puts the current stateid in the place of the one that stands for it (RFC 5661 §8.2.3).
fn actual(place: Option<&Place>, stateid: Stateid) -> Result<Stateid, Status> {
    if stateid != Stateid::CURRENT {
        return Ok(stateid);
    }
    let current = place.and_then(|it| it.stateid).ok_or(Status::BAD_STATEID)?;
    Ok(Stateid {
        seqid: 0,
        ..current
    })
}

/// Checks the name of a client, an open owner or a lock owner.
fn owner_name(name: &[u8]) -> Result<&[u8], Status> {
    (name.len() <= OPAQUE_BYTES_MAX)
        .then_some(name)
        .ok_or(Status::BADXDR)
}
