//! How operations use a stateid, and TEST_STATEID and FREE_STATEID (RFC 8881 §8.2).

use std::sync::Arc;

use flitfs_fs::Error;
use flitfs_nfs::v4::{ClientId, FreeStateid, NfsStat, Stateid, Status, TestStateid};

use super::compound::Filehandle;
use super::{Compound, OpFailure, OpReply, convert};
use crate::export::{FileId, Object};
use crate::state::{self, AuthorizedFile, IoKind, ReclaimLevel, StateidLookup};

impl Compound<'_> {
    /// Resolves a file. One that a client has open is found through that open, so it outlives its
    /// names.
    pub(super) async fn resolve(&self, id: FileId) -> OpReply<Object> {
        let open = self.state().stateids().any_open_file(&id);
        if let Some(open) = open {
            return Ok(self.request.resolve_through(&open).await?);
        }
        let file = self.request.resolve(id).await;
        // Linux puts a GETATTR ahead of CLOSE. That fails from now on, so the CLOSE would never
        // run.
        if let Err(Error::Stale) = file {
            for client in self.possible_callers(&id) {
                Box::pin(self.state().close_stale(client, id)).await;
            }
            return Err(Error::Stale.into());
        }
        Ok(file?)
    }

    /// Resolves a regular file for I/O under `stateid`.
    pub(super) async fn resolve_for_io(
        &self,
        filehandle: &Filehandle,
        stateid: Stateid,
        io: IoKind,
    ) -> OpReply<Object> {
        if matches!(stateid, Stateid::ANONYMOUS | Stateid::READ_BYPASS) {
            let bypasses = stateid == Stateid::READ_BYPASS && io == IoKind::Read;
            return Box::pin(self.resolve_without_open(filehandle.id, io, bypasses)).await;
        }
        let lookup = self.stateid_lookup_for(filehandle, stateid)?;
        let authorized = self.state().stateids().file_for_io(lookup, io);
        let authorized = match authorized {
            Ok(authorized) => authorized,
            Err(error) => Box::pin(self.retry_file_for_io(lookup, io, error)).await?,
        };
        self.resolve_authorized(&authorized).await
    }

    /// Handles a failed look-up. If a share reservation was in the way, evicts the courtesy clients
    /// that have one, and looks again.
    async fn retry_file_for_io(
        &self,
        lookup: StateidLookup,
        io: IoKind,
        error: state::Error,
    ) -> OpReply<AuthorizedFile> {
        // If the file is not a regular one, that is the more useful error.
        self.resolve_regular(lookup.file).await?;
        if error != state::Error::Locked {
            return Err(error.into());
        }
        let state = self.state();
        let client = self.client()?;
        state
            .evict_share_blockers(Some(client), lookup.file, io.share())
            .await?;
        Ok(state.stateids().file_for_io(lookup, io)?)
    }

    /// Resolves a file for I/O that no open covers.
    async fn resolve_without_open(
        &self,
        id: FileId,
        io: IoKind,
        bypasses_shares: bool,
    ) -> OpReply<Object> {
        let state = self.state();
        let file = self.resolve_regular(id).await?;
        if !bypasses_shares {
            state.recovery.enforce_grace(io.conflicting_level()).await?;
            if state.stateids().check_shares(&id, io).is_err() {
                let client = self.client().ok().map(Arc::as_ref);
                state.evict_share_blockers(client, id, io.share()).await?;
                state.stateids().check_shares(&id, io)?;
            }
        }
        Ok(file)
    }

    /// Resolves the current file for COMMIT, which has no stateid to show that it is open.
    pub(super) async fn resolve_for_commit(&self) -> OpReply<Object> {
        let id = self.current()?.id;
        let user = self.request.uid(&id);
        let opened_by = |client| self.state().stateids().file_for_commit(client, &id, user);
        match self.possible_callers(&id).into_iter().find_map(opened_by) {
            Some(authorized) => self.resolve_authorized(&authorized).await,
            None => self.resolve_regular(id).await,
        }
    }

    /// The clients whose opens of `file` an operation without a stateid may count as its own. In
    /// NFSv4.0 such an operation names no client, so it goes by the caller's host.
    fn possible_callers(&self, file: &FileId) -> Vec<ClientId> {
        match self.client() {
            Ok(client) => vec![client.id],
            Err(_) => self.holders_on_host(file),
        }
    }

    /// Holds REMOVE and RENAME back while a client may still be relying on a delegation.
    pub(super) async fn check_may_unlink(&self) -> OpReply {
        let recovery = &self.state().recovery;
        Ok(recovery.enforce_grace(ReclaimLevel::Delegations).await?)
    }

    pub(super) fn test_stateid(&mut self, call: TestStateid) -> OpReply<Vec<NfsStat>> {
        let client = self.client()?.id;
        let test = |stateid| {
            let tested = self.state().stateids().test(client, stateid);
            NfsStat(tested.map_err(|error| OpFailure::from(error).status()))
        };
        Ok(call.0.into_iter().map(test).collect())
    }

    pub(super) async fn free_stateid(&mut self, FreeStateid(stateid): FreeStateid) -> OpReply {
        let stateid = substitute_current(self.current.as_ref(), stateid)?;
        Ok(self.state().free_stateid(self.client()?, stateid).await?)
    }

    pub(super) async fn resolve_regular(&self, id: FileId) -> OpReply<Object> {
        let file = self.resolve(id).await?;
        convert::ensure_regular(&file.attributes)?;
        Ok(file)
    }

    pub(super) async fn resolve_authorized(&self, authorized: &AuthorizedFile) -> OpReply<Object> {
        let file = if self.is_opener(authorized) {
            self.request.resolve_open(&authorized.file).await
        } else {
            self.request.resolve_through(&authorized.file).await
        };
        Ok(file?)
    }

    pub(super) fn is_opener(&self, authorized: &AuthorizedFile) -> bool {
        authorized.opener == Some(self.request.uid(&authorized.file.id))
    }

    /// The look-up of `stateid` for the current file.
    pub(super) fn stateid_lookup(&self, stateid: Stateid) -> Result<StateidLookup, Status> {
        self.stateid_lookup_for(self.current()?, stateid)
    }

    /// Like [`Self::stateid_lookup`], but the current stateid keeps its seqid. CLOSE and
    /// OPEN_DOWNGRADE must not undo an OPEN that they did not see.
    pub(super) fn exact_stateid_lookup(&self, stateid: Stateid) -> Result<StateidLookup, Status> {
        match self.current()?.stateid {
            Some(current) if stateid == Stateid::CURRENT => self.stateid_lookup(current),
            _ => self.stateid_lookup(stateid),
        }
    }

    pub(super) fn stateid_lookup_for(
        &self,
        filehandle: &Filehandle,
        stateid: Stateid,
    ) -> Result<StateidLookup, Status> {
        let client = match self.minor_version {
            0 => self.client_named_by(stateid)?,
            _ => self.client()?.id,
        };
        Ok(StateidLookup {
            client,
            file: filehandle.id,
            stateid: substitute_current(Some(filehandle), stateid)?,
        })
    }

    /// Makes `stateid` the current one, and returns it.
    pub(super) fn set_current_stateid(&mut self, stateid: Stateid) -> OpReply<Stateid> {
        self.current_mut()?.stateid = Some(stateid);
        Ok(stateid)
    }
}

/// Replaces the special value [`Stateid::CURRENT`] with the current stateid (RFC 8881 §8.2.3).
fn substitute_current(
    filehandle: Option<&Filehandle>,
    stateid: Stateid,
) -> Result<Stateid, Status> {
    if stateid != Stateid::CURRENT {
        return Ok(stateid);
    }
    let current = filehandle
        .and_then(|filehandle| filehandle.stateid)
        .ok_or(Status::BAD_STATEID)?;
    Ok(Stateid {
        seqid: 0,
        ..current
    })
}
