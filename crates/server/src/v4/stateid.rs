//! How operations use a stateid, and TEST_STATEID and FREE_STATEID (RFC 8881 §8.2).

use flitfs_fs::Error;
use flitfs_nfs::v4::{FreeStateid, NfsStat, Stateid, Status, TestStateid};

use super::compound::Place;
use super::{Compound, Failure, Reply, convert};
use crate::export::{FileId, Object};
use crate::state::{self, Grant, Io, ReclaimLevel, StateidLookup};

impl Compound<'_> {
    /// Resolves a file. One that a client has open is found through that open, so it outlives its
    /// names.
    pub(super) async fn resolve(&self, id: FileId) -> Reply<Object> {
        let open = self.state().stateids().any_open(&id);
        if let Some(open) = open {
            return Ok(self.request.resolve_through(&open).await?);
        }
        let file = self.request.resolve(id).await;
        // Linux puts a GETATTR ahead of CLOSE. That fails from now on, so the CLOSE would never
        // run.
        if let (Err(Error::Stale), Ok(client)) = (&file, self.client()) {
            Box::pin(self.state().close_lost(client.id, id)).await;
            return Err(Error::Stale.into());
        }
        Ok(file?)
    }

    /// Resolves a regular file for I/O under `stateid`.
    pub(super) async fn regular_file(
        &self,
        place: &Place,
        stateid: Stateid,
        io: Io,
    ) -> Reply<Object> {
        if matches!(stateid, Stateid::ANONYMOUS | Stateid::READ_BYPASS) {
            let bypasses = stateid == Stateid::READ_BYPASS && io == Io::Read;
            return Box::pin(self.unopened_file(place.id, io, bypasses)).await;
        }
        let at = self.stateid_lookup_at(place, stateid)?;
        let grant = self.state().stateids().grant(at, io);
        let grant = match grant {
            Ok(grant) => grant,
            Err(error) => Box::pin(self.retry_grant(at, io, error)).await?,
        };
        self.resolve_grant(&grant).await
    }

    /// Handles a failed look-up. If a share reservation was in the way, evicts the courtesy clients
    /// that have one, and looks again.
    async fn retry_grant(&self, at: StateidLookup, io: Io, error: state::Error) -> Reply<Grant> {
        // If the file is not a regular one, that is the more useful error.
        self.regular(at.file).await?;
        if error != state::Error::Locked {
            return Err(error.into());
        }
        let state = self.state();
        let client = self.client()?;
        state.evict_sharers(client, at.file, io.share()).await?;
        Ok(state.stateids().grant(at, io)?)
    }

    /// Resolves a file for I/O that no open covers.
    async fn unopened_file(&self, id: FileId, io: Io, bypasses_shares: bool) -> Reply<Object> {
        let state = self.state();
        let file = self.regular(id).await?;
        if !bypasses_shares {
            state.recovery.make_way_for(io.yields_to()).await?;
            if state.stateids().check_unopened(&id, io).is_err() {
                state.evict_sharers(self.client()?, id, io.share()).await?;
                state.stateids().check_unopened(&id, io)?;
            }
        }
        Ok(file)
    }

    /// Resolves the current file for COMMIT, which has no stateid to show that it is open.
    pub(super) async fn written_file(&self) -> Reply<Object> {
        let client = self.client()?.id;
        let id = self.current()?.id;
        let user = self.request.uid(&id);
        let grant = self.state().stateids().writer(client, &id, user);
        match grant {
            Some(grant) => self.resolve_grant(&grant).await,
            None => self.regular(id).await,
        }
    }

    /// Holds REMOVE and RENAME back while a client may still be relying on a delegation.
    pub(super) async fn check_may_unlink(&self) -> Reply {
        let recovery = &self.state().recovery;
        Ok(recovery.make_way_for(ReclaimLevel::Delegations).await?)
    }

    pub(super) fn test_stateid(&mut self, call: TestStateid) -> Reply<Vec<NfsStat>> {
        let client = self.client()?.id;
        let test = |stateid| {
            let tested = self.state().stateids().test(client, stateid);
            NfsStat(tested.map_err(|error| Failure::from(error).status()))
        };
        Ok(call.0.into_iter().map(test).collect())
    }

    pub(super) async fn free_stateid(&mut self, FreeStateid(stateid): FreeStateid) -> Reply {
        let stateid = actual(self.current.as_ref(), stateid)?;
        Ok(self.state().free_stateid(self.client()?, stateid).await?)
    }

    pub(super) async fn regular(&self, id: FileId) -> Reply<Object> {
        let file = self.resolve(id).await?;
        convert::ensure_regular(&file.attributes)?;
        Ok(file)
    }

    pub(super) async fn resolve_grant(&self, grant: &Grant) -> Reply<Object> {
        let file = if self.is_opener(grant) {
            self.request.resolve_open(&grant.file).await
        } else {
            self.request.resolve_through(&grant.file).await
        };
        Ok(file?)
    }

    pub(super) fn is_opener(&self, grant: &Grant) -> bool {
        grant.opener == Some(self.request.uid(&grant.file.id))
    }

    /// The look-up of `stateid` for the current file.
    pub(super) fn stateid_lookup(&self, stateid: Stateid) -> Result<StateidLookup, Status> {
        self.stateid_lookup_at(self.current()?, stateid)
    }

    /// Like [`Self::stateid_lookup`], but the current stateid keeps its seqid. CLOSE and
    /// OPEN_DOWNGRADE must not undo an OPEN that they did not see.
    pub(super) fn exact_lookup(&self, stateid: Stateid) -> Result<StateidLookup, Status> {
        match self.current()?.stateid {
            Some(current) if stateid == Stateid::CURRENT => self.stateid_lookup(current),
            _ => self.stateid_lookup(stateid),
        }
    }

    pub(super) fn stateid_lookup_at(
        &self,
        place: &Place,
        stateid: Stateid,
    ) -> Result<StateidLookup, Status> {
        Ok(StateidLookup {
            client: self.client()?.id,
            file: place.id,
            stateid: actual(Some(place), stateid)?,
        })
    }

    /// Makes `stateid` the current one, and returns it.
    pub(super) fn announce(&mut self, stateid: Stateid) -> Reply<Stateid> {
        self.current_mut()?.stateid = Some(stateid);
        Ok(stateid)
    }
}

/// Replaces the special value [`Stateid::CURRENT`] with the current stateid (RFC 8881 §8.2.3).
fn actual(place: Option<&Place>, stateid: Stateid) -> Result<Stateid, Status> {
    if stateid != Stateid::CURRENT {
        return Ok(stateid);
    }
    let current = place
        .and_then(|place| place.stateid)
        .ok_or(Status::BAD_STATEID)?;
    Ok(Stateid {
        seqid: 0,
        ..current
    })
}
