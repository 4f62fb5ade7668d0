//! SHARE and UNSHARE. A reservation is an open in the table that NFSv4 uses, so the two conflict.

use flitfs_nfs::nlm::{self, Status};
use flitfs_nfs::v4::Stateid;

use super::hosts::{Host, ShareKey};
use super::{NlmHandler, convert};
use crate::state::{self, OpenRequest, ReclaimLevel, Share, StateidLookup};

impl NlmHandler<'_> {
    pub(super) async fn share(&self, call: nlm::Share<'_>) -> Result<(), Status> {
        // A client that wants only a file's attributes asks for no access. That is in nobody's way,
        // and like an open on Windows it denies nothing.
        if call.access == 0 {
            return self.unshare(nlm::Unshare(call)).await;
        }
        let wanted = Share::new(call.access, call.deny).ok_or(Status::FAILED)?;
        let (host, file) = self.identify(call.caller, call.file)?;
        let key = (file, call.owner.0.into());
        let old = host.shares.lock().get(&key).map(|&(share, _)| share);
        if old == Some(wanted) {
            return Ok(());
        }
        // The new reservation replaces the owner's old one, which must not be in its way.
        self.release_share(&host, &key).await;
        let outcome = self.reserve(&host, &key, wanted, call.reclaim).await;
        if let (Err(_), Some(old)) = (outcome, old) {
            _ = self.reserve(&host, &key, old, call.reclaim).await;
        }
        outcome
    }

    pub(super) async fn unshare(&self, nlm::Unshare(call): nlm::Unshare<'_>) -> Result<(), Status> {
        let (host, file) = self.identify(call.caller, call.file)?;
        self.release_share(&host, &(file, call.owner.0.into()))
            .await;
        Ok(())
    }

    async fn reserve(
        &self,
        host: &Host,
        key: &ShareKey,
        share: Share,
        is_reclaim: bool,
    ) -> Result<(), Status> {
        let opening = OpenRequest {
            client: &host.client,
            owner: &key.1,
            file: key.0,
            share,
        };
        let opened = convert::outwait_delegations(|| self.open(&opening, is_reclaim)).await;
        let stateid = opened.map_err(|error| convert::status(self.request, error))?;
        host.shares.lock().insert(key.clone(), (share, stateid));
        Ok(())
    }

    async fn open(&self, opening: &OpenRequest<'_>, is_reclaim: bool) -> state::Result<Stateid> {
        let (state, request) = (&self.nlm.state, self.request);
        let OpenRequest { client, share, .. } = *opening;
        state.check_open_limits(client, true).await?;
        let file = request.resolve(opening.file).await?;
        let opened = state.open_file(request, client, &file, share.access(), true);
        let authorized = opened.await?;
        let committed = async {
            let reservation = state.reserve_share(opening).await?;
            self.check_grace(opening, is_reclaim).await?;
            reservation.commit(&authorized).await
        };
        let committed = committed.await;
        authorized.close().await;
        let stateid = committed?;
        state
            .recovery
            .raise_record(client, reclaim_level(share))
            .await;
        Ok(stateid)
    }

    /// Applies the rules of the grace period, while the share is reserved.
    async fn check_grace(&self, opening: &OpenRequest<'_>, is_reclaim: bool) -> state::Result {
        let recovery = &self.nlm.state.recovery;
        let OpenRequest {
            client,
            file,
            share,
            ..
        } = *opening;
        if is_reclaim {
            return recovery
                .check_reclaim(client, file, reclaim_level(share))
                .await;
        }
        recovery.check_reclaim_complete(client)?;
        if share.denies() {
            recovery.enforce_grace(ReclaimLevel::Opens).await?;
            recovery.note_conflict(file, ReclaimLevel::Opens);
            Ok(())
        } else if share.access().write {
            recovery.enforce_grace(ReclaimLevel::Delegations).await
        } else {
            recovery.enforce_grace(ReclaimLevel::Locks).await
        }
    }

    async fn release_share(&self, host: &Host, key: &ShareKey) {
        let Some((_, stateid)) = host.shares.lock().remove(key) else {
            return;
        };
        let lookup = StateidLookup {
            client: host.client.id,
            file: key.0,
            stateid,
        };
        // This fails only if the host has ended, which closes the open too.
        _ = self.nlm.state.close(lookup).await;
    }
}

fn reclaim_level(share: Share) -> ReclaimLevel {
    if share.denies() {
        ReclaimLevel::Locks
    } else {
        ReclaimLevel::Opens
    }
}
