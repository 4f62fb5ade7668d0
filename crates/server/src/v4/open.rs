//! OPEN, OPEN_DOWNGRADE and CLOSE (RFC 8881 §18.16, §18.18, §18.2).
//!
//! OPEN finds or creates its file, passes the permission check, and reserves its share. Only then
//! does it truncate, so that a refusal loses no data. `DELAY` promises that nothing was done, so an
//! OPEN that has created its file waits for whatever is in its way.

use std::sync::Arc;
use std::time::Duration;

use flitfs_fs::{NewFile, SetAttributes};
use flitfs_nfs::v4::{
    Attributes, Bitmap, ChangeInfo, Claim, Close, CreateHow, Open, OpenDowngrade, OpenOk, Stateid,
    Status,
};

use super::convert::owner_name;
use super::{Compound, Reply, convert, filehandle};
use crate::export::{FileId, Object};
use crate::state::{self, Client, Grant, Io, Opening, ReclaimLevel, Share, StateidLookup};

/// The file that an OPEN names, and how its directory changed.
struct Found {
    id: FileId,
    change: ChangeInfo,
    is_new: bool,
    must_truncate: bool,
    /// The attributes that the OPEN has set, or will set by truncating.
    set: Bitmap,
}

/// An open that has been entered in the stateid table.
struct Opened {
    file: Object,
    grant: Grant,
    stateid: Stateid,
}

impl Compound<'_> {
    pub(super) async fn open(&mut self, call: Open<'_>) -> Reply<OpenOk<'static>> {
        let client = self.client()?;
        let share = share(call.access, call.deny)?;
        let owner = owner_name(call.owner.owner)?;
        let place = self.current()?.id;
        self.admit(client, &call, share).await?;
        let (found, file) = self.find_regular(place, &call).await?;
        let opening = Opening {
            client,
            owner,
            file: found.id,
            share,
        };
        let Opened {
            file,
            grant,
            stateid,
        } = match file {
            Some(file) => self.open_found(&call.claim, &opening, &found, file).await?,
            None => self.open_new(&call.claim, &opening, &found).await?,
        };
        let (delegation, level) = self.offer_delegation(&call, &opening, &file, grant).await;
        let level = level.max(reclaim_level(share));
        self.state().recovery.raise(client, level).await;

        self.current = Some(found.id.into());
        Ok(OpenOk {
            stateid: self.announce(stateid)?,
            change: found.change,
            flags: OpenOk::LOCKTYPE_POSIX | OpenOk::MAY_NOTIFY_LOCK,
            set: found.set,
            delegation,
        })
    }

    pub(super) async fn open_downgrade(&mut self, call: OpenDowngrade) -> Reply<Stateid> {
        let at = self.exact_lookup(call.stateid)?;
        let share = share(call.access, call.deny)?;
        let reading = self.reopen_for_reading(at, share).await;
        let stateid = self.state().downgrade(at, share, reading).await?;
        self.announce(stateid)
    }

    /// Opens the file again, read-only, for a downgrade that gives up writing. A file that stayed
    /// open for writing could be neither executed nor delegated.
    async fn reopen_for_reading(&self, at: StateidLookup, share: Share) -> Option<Grant> {
        let old = self.state().stateids().grant(at, Io::Read).ok()?;
        if share.access().write || !self.is_opener(&old) {
            return None;
        }
        let file = self.resolve_grant(&old).await.ok()?;
        let reopened = Grant::open(self.request, &file, share.access(), true).await;
        reopened.ok()
    }

    pub(super) async fn close(&mut self, call: Close) -> Reply<Stateid> {
        self.state().close(self.exact_lookup(call.stateid)?).await?;
        self.announce(Stateid::INVALID)
    }

    /// Makes every check that is possible before the file is created.
    async fn admit(&self, client: &Arc<Client>, call: &Open<'_>, share: Share) -> Reply {
        let state = self.state();
        let recovery = &state.recovery;
        match call.claim {
            Claim::Null(_) => {}
            _ if call.create.is_some() => return Err(Status::INVAL.into()),
            // Delegations do not outlive a restart of their client (§10.2.1).
            Claim::DelegatePrevious(_) | Claim::DelegatePreviousFh => {
                return Err(Status::NOTSUPP.into());
            }
            _ => {}
        }
        if let Claim::Previous(_) = call.claim {
            let file = self.current()?.id;
            recovery
                .check_reclaim(client, file, reclaim_level(share))
                .await?;
        } else {
            recovery.check_complete(client)?;
            let collides_from = if share.denies() {
                ReclaimLevel::Opens
            } else {
                ReclaimLevel::Locks
            };
            recovery.make_way_for(collides_from).await?;
        }
        // A client may have to open a file before it can return a recalled delegation, so such an
        // open is exempt from the client's share of descriptors.
        let is_delegated = matches!(
            call.claim,
            Claim::DelegateCurrent(..) | Claim::DelegateCurrentFh(_)
        );
        Ok(state.check_room_for_open(client, !is_delegated).await?)
    }

    /// Finds or creates the file, and resolves it unless it is new.
    ///
    /// If the name is replaced just after its lookup, the file that was found is gone. The client
    /// has no handle of that file, and would take `STALE` to mean the directory. So the lookup is
    /// repeated.
    async fn find_regular(&self, place: FileId, call: &Open<'_>) -> Reply<(Found, Option<Object>)> {
        let mut gone = None;
        loop {
            let found = self.find(place, call).await?;
            if found.is_new {
                return Ok((found, None));
            }
            let file = self.regular(found.id).await;
            if !is(&file, Status::STALE) || found.id == place || gone == Some(found.id) {
                return Ok((found, Some(file?)));
            }
            if gone.replace(found.id).is_some() {
                return Err(Status::DELAY.into());
            }
        }
    }

    async fn find(&self, place: FileId, call: &Open<'_>) -> Reply<Found> {
        let (Claim::Null(name) | Claim::DelegateCurrent(_, name)) = call.claim else {
            return Ok(Found::existing(place, 0));
        };
        let name = convert::name(name)?;
        let none = Attributes::default();
        let (new, asked) = match &call.create {
            None => return self.find_existing(place, name).await,
            Some(CreateHow::Unchecked(asked)) => {
                return self.find_or_create(place, name, asked).await;
            }
            Some(CreateHow::Guarded(asked)) => (NewFile::Regular, asked),
            Some(CreateHow::Exclusive(verifier)) => (NewFile::Exclusive(*verifier), &none),
            Some(CreateHow::Exclusive41(verifier, asked)) => (NewFile::Exclusive(*verifier), asked),
        };
        self.create_file(place, name, new, asked).await
    }

    async fn find_existing(&self, dir: FileId, name: &[u8]) -> Reply<Found> {
        let dir = self.resolve(dir).await?;
        filehandle::ensure_no_symlink(&dir.attributes)?;
        let change = self.request.change_attribute(&dir.id, &dir.attributes);
        let entry = self.request.lookup(&dir, name).await?;
        Ok(Found::existing(entry.id, change))
    }

    async fn find_or_create(
        &self,
        dir: FileId,
        name: &[u8],
        asked: &Attributes<'_>,
    ) -> Reply<Found> {
        convert::set_attributes(asked)?;
        let mut existing = self.find_existing(dir, name).await;
        if is(&existing, Status::NOENT) {
            let created = self.create_file(dir, name, NewFile::Regular, asked).await;
            if !is(&created, Status::EXIST) {
                return created;
            }
            // Somebody else created the file just now, and may have removed it again.
            existing = self.find_existing(dir, name).await;
            if is(&existing, Status::NOENT) {
                return Err(Status::DELAY.into());
            }
        }
        Ok(existing?.truncated_if(asked.size == Some(0)))
    }

    async fn create_file(
        &self,
        dir: FileId,
        name: &[u8],
        new: NewFile<'_>,
        asked: &Attributes<'_>,
    ) -> Reply<Found> {
        convert::set_attributes(asked)?;
        let verifier_is_in = match new {
            NewFile::Regular => Bitmap::EMPTY,
            _ if !convert::EXCLUSIVE.contains(asked.mask()) => return Err(Status::INVAL.into()),
            _ => Bitmap::TIME_ACCESS | Bitmap::TIME_MODIFY,
        };
        let change = self.begin_change(dir).await?;
        let dir = &change.object;
        filehandle::ensure_no_symlink(&dir.attributes)?;
        let state = self.state();
        let client = self.client()?;
        state.prepare_open(self.request, client, dir).await?;
        let entry = self.make(dir, name, new, asked).await?;
        Ok(Found {
            id: entry.id,
            change: self.end_change(change).await,
            is_new: true,
            must_truncate: false,
            set: convert::applied(asked, &entry.attributes) | verifier_is_in,
        })
    }

    /// Opens a file that this call has created. It is too late to answer `DELAY`, so this waits
    /// instead.
    async fn open_new(
        &self,
        claim: &Claim<'_>,
        opening: &Opening<'_>,
        found: &Found,
    ) -> Reply<Opened> {
        let (file, grant) = outwait_delay(opening.client, || async {
            let file = self.regular(found.id).await?;
            let grant = self.open_file(claim, opening, &file, true).await?;
            Ok((file, grant))
        })
        .await?;
        // The file stays open between tries, because closing it would give up the descriptors that
        // were reserved for it.
        let claiming = || self.claim_share(claim, opening, found, &grant);
        let claimed = outwait_delay(opening.client, claiming).await;
        Opened::new(file, grant, claimed).await
    }

    async fn open_found(
        &self,
        claim: &Claim<'_>,
        opening: &Opening<'_>,
        found: &Found,
        file: Object,
    ) -> Reply<Opened> {
        let grant = self.open_file(claim, opening, &file, false).await?;
        let claimed = self.claim_share(claim, opening, found, &grant).await;
        Opened::new(file, grant, claimed).await
    }

    async fn open_file(
        &self,
        claim: &Claim<'_>,
        opening: &Opening<'_>,
        file: &Object,
        is_new: bool,
    ) -> Reply<Grant> {
        let state = self.state();
        let client = opening.client;
        let access = opening.share.access();
        let was_open = match *claim {
            Claim::Previous(_) => true,
            Claim::DelegateCurrent(stateid, _) | Claim::DelegateCurrentFh(stateid) => {
                let at = self.stateid_lookup_at(&file.id.into(), stateid)?;
                let grant = state.stateids().delegation(at)?.clone();
                if self.is_opener(&grant) && !access.write {
                    return Ok(grant);
                }
                true
            }
            _ if access.write && !is_new => {
                state.recovery.make_way_for(Io::Write.yields_to()).await?;
                false
            }
            _ => false,
        };
        if access.write {
            state.recall_own_delegation(client.id, &file.id);
        }
        let owner_override = is_new || was_open;
        let opened = state.open_file(self.request, client, file, access, owner_override);
        Ok(opened.await?)
    }

    /// Puts the open in the table, and truncates its file once nothing can refuse it.
    async fn claim_share(
        &self,
        claim: &Claim<'_>,
        opening: &Opening<'_>,
        found: &Found,
        grant: &Grant,
    ) -> Reply<Stateid> {
        let reservation = match (self.state().reserve_share(opening).await, claim) {
            (Err(state::Error::ShareDenied), Claim::Previous(_)) => {
                return Err(Status::RECLAIM_CONFLICT.into());
            }
            (reserved, _) => reserved?,
        };
        let recovery = &self.state().recovery;
        if let Claim::Previous(_) = claim {
            let level = reclaim_level(opening.share);
            recovery
                .check_reclaim(opening.client, found.id, level)
                .await?;
        } else if opening.share.denies() {
            recovery.note_conflict(found.id, ReclaimLevel::Opens);
        }
        if found.must_truncate {
            self.truncate(grant, opening).await?;
        }
        Ok(reservation.commit(grant).await?)
    }

    async fn truncate(&self, grant: &Grant, opening: &Opening<'_>) -> Reply {
        if !opening.share.access().write {
            return Err(Status::INVAL.into());
        }
        let _change = self.request.begin_change(&opening.file);
        let empty = SetAttributes {
            size: Some(0),
            ..SetAttributes::default()
        };
        let file = self.resolve_grant(grant).await?;
        Ok(self.request.set_attributes(&file, empty).await?)
    }
}

impl Found {
    fn existing(id: FileId, change: u64) -> Self {
        Self {
            id,
            change: ChangeInfo {
                atomic: true,
                before: change,
                after: change,
            },
            is_new: false,
            must_truncate: false,
            set: Bitmap::EMPTY,
        }
    }

    fn truncated_if(mut self, must_truncate: bool) -> Self {
        if must_truncate {
            self.must_truncate = true;
            self.set = Bitmap::SIZE;
        }
        self
    }
}

impl Opened {
    /// Closes the file if its share could not be claimed.
    async fn new(file: Object, grant: Grant, claimed: Reply<Stateid>) -> Reply<Self> {
        match claimed {
            Ok(stateid) => Ok(Self {
                file,
                grant,
                stateid,
            }),
            Err(failure) => {
                grant.close().await;
                Err(failure)
            }
        }
    }
}

/// Repeats `step` for as long as it fails with `DELAY`.
async fn outwait_delay<T, F>(client: &Client, step: impl Fn() -> F) -> Reply<T>
where
    F: Future<Output = Reply<T>>,
{
    let mut pause = RETRY_MIN;
    loop {
        let outcome = step().await;
        if !is(&outcome, Status::DELAY) {
            return outcome;
        }
        // The locks of a client that has ended are freed only once this call is over.
        if client.lease.has_ended() {
            return Err(Status::EXPIRED.into());
        }
        tokio::time::sleep(pause).await;
        pause = RETRY_MAX.min(pause * 2);
    }
}

fn is<T>(reply: &Reply<T>, status: Status) -> bool {
    matches!(reply, Err(failure) if failure.status() == status)
}

/// The share that an OPEN's `access` and `deny` ask for. The bits of `access` that ask for a
/// delegation are checked, and then left out.
fn share(access: u32, deny: u32) -> Result<Share, Status> {
    let wishes = Open::WANT_MASK | Open::WANT_SIGNAL | Open::WANT_PUSH;
    if access & Open::WANT_MASK > Open::WANT_CANCEL {
        return Err(Status::INVAL);
    }
    Share::new(access & !wishes, deny).ok_or(Status::INVAL)
}

fn reclaim_level(share: Share) -> ReclaimLevel {
    if share.denies() {
        ReclaimLevel::Locks
    } else {
        ReclaimLevel::Opens
    }
}

const RETRY_MIN: Duration = Duration::from_millis(5);
const RETRY_MAX: Duration = Duration::from_secs(1);
