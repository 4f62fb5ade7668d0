//! Opening and closing files (RFC 8881 §9.7 to §9.11).

use std::sync::Arc;

use flitfs_fs::Access;
use flitfs_nfs::v4::Stateid;

use super::client::ClientId;
use super::courtesy::EvictionReason;
use super::release::release_entries;
use super::{AuthorizedFile, Client, Error, OpenRequest, Result, Share, State, StateidLookup};
use crate::export::{FileId, Object, RequestContext};

/// A share reservation for an open that may yet fail. It is given up on drop, unless it was
/// committed.
pub(crate) struct ShareReservation<'a> {
    state: &'a State,
    opening: &'a OpenRequest<'a>,
}

impl State {
    /// Checks that `client` may have one more open. Call this before the OPEN has any effect.
    pub(crate) async fn check_open_limits(
        &self,
        client: &Client,
        needs_descriptor: bool,
    ) -> Result {
        loop {
            let mut room = self.stateids().check_limits(client);
            if room.is_ok() && needs_descriptor {
                room = self.check_descriptor_share(client);
            }
            let Err(error) = room else {
                return Ok(());
            };
            self.relieve_shortage_for_open(client, error).await?;
        }
    }

    /// Reserves the descriptors for opening a new file in `dir`, before that file is created.
    pub(crate) async fn prepare_open(
        &self,
        request: &RequestContext<'_>,
        client: &Client,
        dir: &Object,
    ) -> Result {
        while let Err(error) = request.prepare_open(dir).await {
            self.relieve_shortage_for_open(client, error.into()).await?;
        }
        Ok(())
    }

    /// Opens `file` in its back end, as [`RequestContext::open`] does.
    pub(crate) async fn open_file(
        &self,
        request: &RequestContext<'_>,
        client: &Client,
        file: &Object,
        access: Access,
        owner_override: bool,
    ) -> Result<AuthorizedFile> {
        self.release_ended(client, file.id).await?;
        loop {
            match AuthorizedFile::open(request, file, access, owner_override).await {
                Ok(authorized) => {
                    *client.refused_since.lock() = None;
                    return Ok(authorized);
                }
                Err(error) => self.relieve_shortage_for_open(client, error.into()).await?,
            }
        }
    }

    /// Reserves a share, and recalls the delegations that are in its way.
    pub(crate) async fn reserve_share<'a>(
        &'a self,
        opening: &'a OpenRequest<'a>,
    ) -> Result<ShareReservation<'a>> {
        let file = opening.file;
        let mut reserved = self.stateids.write().reserve(opening);
        if reserved == Err(Error::ShareDenied) {
            self.evict_share_blockers(Some(opening.client), file, opening.share)
                .await?;
            reserved = self.stateids.write().reserve(opening);
        }
        if reserved == Err(Error::Delegated) {
            let delegation_holders = self.stateids().delegation_holders(&file);
            self.evict_blockers(
                opening.client,
                file,
                &delegation_holders,
                EvictionReason::Delegation,
            )
            .await?;
            reserved = self.stateids.write().reserve(opening);
        }
        if reserved == Err(Error::Delegated) {
            self.recall(&file);
        }
        reserved.map(|()| ShareReservation {
            state: self,
            opening,
        })
    }

    /// Evicts the courtesy clients whose opens of `file` collide with `share`. NFSv4.0 I/O with a
    /// special stateid has no `requester`.
    pub(crate) async fn evict_share_blockers(
        &self,
        requester: Option<&Client>,
        file: FileId,
        share: Share,
    ) -> Result {
        let blockers = self.stateids().share_blockers(&file, share);
        let why = EvictionReason::Share;
        if let Some(requester) = requester {
            return self.evict_blockers(requester, file, &blockers, why).await;
        }
        if blockers.iter().all(|client| client.lease.may_be_evicted()) {
            for client in blockers.iter().filter(|client| self.evict(client, why)) {
                self.release_file(client, file).await;
            }
        }
        Ok(())
    }

    /// Makes an open useless for I/O until [`Self::confirm_open`].
    pub(crate) fn require_confirmation(&self, lookup: StateidLookup) -> Result {
        self.stateids.write().require_confirmation(lookup)
    }

    /// OPEN_CONFIRM.
    pub(crate) fn confirm_open(&self, lookup: StateidLookup) -> Result<Stateid> {
        self.stateids.write().confirm_open(lookup)
    }

    /// Narrows an open to `share`. If `reading` is given, it replaces the file that the open reads
    /// through.
    pub(crate) async fn downgrade(
        &self,
        lookup: StateidLookup,
        share: Share,
        reading: Option<AuthorizedFile>,
    ) -> Result<Stateid> {
        let (stateid, displaced) =
            self.stateids
                .write()
                .downgrade(lookup, share, reading.as_ref())?;
        AuthorizedFile::close_all(displaced).await;
        Ok(stateid)
    }

    /// Ends an open, and the locks that were taken through it.
    pub(crate) async fn close(&self, lookup: StateidLookup) -> Result {
        let locks = self.locks.acquire(lookup.file).await;
        let entries = self.stateids.write().close(lookup)?;
        release_entries(locks, entries).await;
        Ok(())
    }

    /// Ends the opens that `client` has of a file that is gone, since the client can no longer
    /// close them.
    pub(crate) async fn close_stale(&self, client: ClientId, file: FileId) {
        let locks = self.locks.acquire(file).await;
        let entries = self.stateids.write().close_stale(client, &file);
        release_entries(locks, entries).await;
    }
}

impl AuthorizedFile {
    /// Opens `file` for the caller, as [`RequestContext::open`] does.
    pub(crate) async fn open(
        request: &RequestContext<'_>,
        file: &Object,
        access: Access,
        owner_override: bool,
    ) -> flitfs_fs::Result<Self> {
        Ok(Self {
            file: Arc::new(request.open(file, access, owner_override).await?),
            opener: Some(request.uid(&file.id)),
        })
    }
}

impl ShareReservation<'_> {
    /// Adds the share to what its owner has open. This fails only if the client has ended.
    pub(crate) async fn commit(self, authorized: &AuthorizedFile) -> Result<Stateid> {
        let (stateid, displaced) = self.state.stateids.write().open(self.opening, authorized)?;
        drop(self);
        AuthorizedFile::close_all(displaced).await;
        Ok(stateid)
    }
}

impl Drop for ShareReservation<'_> {
    fn drop(&mut self) {
        self.state.stateids.write().unreserve(self.opening);
    }
}
