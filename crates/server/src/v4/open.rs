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
use super::{Compound, OpReply, convert, filehandle};
use crate::export::{FileId, Object};
use crate::state::{
    self, AuthorizedFile, Client, IoKind, OpenRequest, ReclaimLevel, Share, StateidLookup,
};

/// The file that an OPEN names, and how its directory changed.
struct OpenTarget {
    id: FileId,
    change: ChangeInfo,
    is_new: bool,
    must_truncate: bool,
    /// The attributes that the OPEN has set, or will set by truncating.
    set: Bitmap,
}

/// An open that has been entered in the stateid table.
struct CompletedOpen {
    file: Object,
    authorized: AuthorizedFile,
    stateid: Stateid,
}

impl Compound<'_> {
    pub(super) async fn open(&mut self, call: Open<'_>) -> OpReply<OpenOk<'static>> {
        let client = self.client()?;
        let share = share(call.access, call.deny)?;
        let owner = owner_name(call.owner.owner)?;
        let current = self.current()?.id;
        self.check_open(client, &call, share).await?;
        let (target, file) = self.find_regular(current, &call).await?;
        let opening = OpenRequest {
            client,
            owner,
            file: target.id,
            share,
        };
        let CompletedOpen {
            file,
            authorized,
            stateid,
        } = match file {
            Some(file) => {
                self.open_existing(&call.claim, &opening, &target, file)
                    .await?
            }
            None => self.open_new(&call.claim, &opening, &target).await?,
        };
        let (delegation, level) = self
            .offer_delegation(&call, &opening, &file, authorized)
            .await;
        let level = level.max(reclaim_level(share));
        self.state().recovery.raise_record(client, level).await;

        self.current = Some(target.id.into());
        Ok(OpenOk {
            stateid: self.set_current_stateid(stateid)?,
            change: target.change,
            flags: OpenOk::LOCKTYPE_POSIX | OpenOk::MAY_NOTIFY_LOCK,
            set: target.set,
            delegation,
        })
    }

    pub(super) async fn open_downgrade(&mut self, call: OpenDowngrade) -> OpReply<Stateid> {
        let lookup = self.exact_stateid_lookup(call.stateid)?;
        let share = share(call.access, call.deny)?;
        if self.minor_version == 0 {
            self.state().stateids().check_opened_for(lookup, share)?;
        }
        let reading = self.reopen_for_reading(lookup, share).await;
        let stateid = self.state().downgrade(lookup, share, reading).await?;
        self.set_current_stateid(stateid)
    }

    /// Opens the file again, read-only, for a downgrade that gives up writing. A file that stayed
    /// open for writing could be neither executed nor delegated.
    async fn reopen_for_reading(
        &self,
        lookup: StateidLookup,
        share: Share,
    ) -> Option<AuthorizedFile> {
        let old = self
            .state()
            .stateids()
            .file_for_io(lookup, IoKind::Read)
            .ok()?;
        if share.access().write || !self.is_opener(&old) {
            return None;
        }
        let file = self.resolve_authorized(&old).await.ok()?;
        let reopened = AuthorizedFile::open(self.request, &file, share.access(), true).await;
        reopened.ok()
    }

    pub(super) async fn close(&mut self, call: Close) -> OpReply<Stateid> {
        let lookup = self.exact_stateid_lookup(call.stateid)?;
        self.state().close(lookup).await?;
        self.set_current_stateid(Stateid::INVALID)
    }

    /// Makes every check that is possible before the file is created.
    async fn check_open(&self, client: &Arc<Client>, call: &Open<'_>, share: Share) -> OpReply {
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
            // An NFSv4.0 client cannot say that it has finished reclaiming. An open that denies
            // nothing need not wait for that, since any record from before the restart covers it.
            if self.minor_version > 0 || share.denies() {
                recovery.check_reclaim_complete(client)?;
            }
            let collides_from = if share.denies() {
                ReclaimLevel::Opens
            } else {
                ReclaimLevel::Locks
            };
            recovery.enforce_grace(collides_from).await?;
        }
        // A client may have to open a file before it can return a recalled delegation, so such an
        // open is exempt from the client's share of descriptors.
        let is_delegated = matches!(
            call.claim,
            Claim::DelegateCurrent(..) | Claim::DelegateCurrentFh(_)
        );
        Ok(state.check_open_limits(client, !is_delegated).await?)
    }

    /// Finds or creates the file, and resolves it unless it is new.
    ///
    /// If the name is replaced just after its lookup, the file that was found is gone. The client
    /// has no handle of that file, and would take `STALE` to mean the directory. So the lookup is
    /// repeated.
    async fn find_regular(
        &self,
        current: FileId,
        call: &Open<'_>,
    ) -> OpReply<(OpenTarget, Option<Object>)> {
        let mut gone = None;
        loop {
            let target = self.find(current, call).await?;
            if target.is_new {
                return Ok((target, None));
            }
            let file = self.resolve_regular(target.id).await;
            if !has_status(&file, Status::STALE) || target.id == current || gone == Some(target.id)
            {
                return Ok((target, Some(file?)));
            }
            if gone.replace(target.id).is_some() {
                return Err(Status::DELAY.into());
            }
        }
    }

    async fn find(&self, current: FileId, call: &Open<'_>) -> OpReply<OpenTarget> {
        let (Claim::Null(name) | Claim::DelegateCurrent(_, name)) = call.claim else {
            return Ok(OpenTarget::existing(current, 0));
        };
        let name = convert::name(name)?;
        let none = Attributes::default();
        let (new, asked) = match &call.create {
            None => return self.find_existing(current, name).await,
            Some(CreateHow::Unchecked(asked)) => {
                return self.find_or_create(current, name, asked).await;
            }
            Some(CreateHow::Guarded(asked)) => (NewFile::Regular, asked),
            Some(CreateHow::Exclusive(verifier)) => (NewFile::Exclusive(*verifier), &none),
            Some(CreateHow::Exclusive41(verifier, asked)) => (NewFile::Exclusive(*verifier), asked),
        };
        self.create_file(current, name, new, asked).await
    }

    async fn find_existing(&self, dir: FileId, name: &[u8]) -> OpReply<OpenTarget> {
        let dir = self.resolve(dir).await?;
        filehandle::ensure_no_symlink(&dir.attributes)?;
        let change = self.request.change_attribute(&dir.id, &dir.attributes);
        let entry = self.request.lookup(&dir, name).await?;
        Ok(OpenTarget::existing(entry.id, change))
    }

    async fn find_or_create(
        &self,
        dir: FileId,
        name: &[u8],
        asked: &Attributes<'_>,
    ) -> OpReply<OpenTarget> {
        convert::set_attributes(asked)?;
        let mut existing = self.find_existing(dir, name).await;
        if has_status(&existing, Status::NOENT) {
            let created = self.create_file(dir, name, NewFile::Regular, asked).await;
            if !has_status(&created, Status::EXIST) {
                return created;
            }
            // Somebody else created the file just now, and may have removed it again.
            existing = self.find_existing(dir, name).await;
            if has_status(&existing, Status::NOENT) {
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
    ) -> OpReply<OpenTarget> {
        convert::set_attributes(asked)?;
        let verifier_attributes = match new {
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
        let entry = self.create_entry(dir, name, new, asked).await?;
        Ok(OpenTarget {
            id: entry.id,
            change: self.end_change(change).await,
            is_new: true,
            must_truncate: false,
            set: entry.set | verifier_attributes,
        })
    }

    /// Opens a file that this call has created. It is too late to answer `DELAY`, so this waits
    /// instead.
    async fn open_new(
        &self,
        claim: &Claim<'_>,
        opening: &OpenRequest<'_>,
        target: &OpenTarget,
    ) -> OpReply<CompletedOpen> {
        let (file, authorized) = retry_on_delay(opening.client, || async {
            let file = self.resolve_regular(target.id).await?;
            let authorized = self.open_file(claim, opening, &file, true).await?;
            Ok((file, authorized))
        })
        .await?;
        // The file stays open between tries, because closing it would give up the descriptors that
        // were reserved for it.
        let commit = || self.commit_open(claim, opening, target, &authorized);
        let committed = retry_on_delay(opening.client, commit).await;
        CompletedOpen::new(file, authorized, committed).await
    }

    async fn open_existing(
        &self,
        claim: &Claim<'_>,
        opening: &OpenRequest<'_>,
        target: &OpenTarget,
        file: Object,
    ) -> OpReply<CompletedOpen> {
        let authorized = self.open_file(claim, opening, &file, false).await?;
        let committed = self.commit_open(claim, opening, target, &authorized).await;
        CompletedOpen::new(file, authorized, committed).await
    }

    async fn open_file(
        &self,
        claim: &Claim<'_>,
        opening: &OpenRequest<'_>,
        file: &Object,
        is_new: bool,
    ) -> OpReply<AuthorizedFile> {
        let state = self.state();
        let client = opening.client;
        let access = opening.share.access();
        let was_open = match *claim {
            Claim::Previous(_) => true,
            Claim::DelegateCurrent(stateid, _) | Claim::DelegateCurrentFh(stateid) => {
                let lookup = self.stateid_lookup_for(&file.id.into(), stateid)?;
                let authorized = state.stateids().delegation(lookup)?.clone();
                if self.is_opener(&authorized) && !access.write {
                    return Ok(authorized);
                }
                true
            }
            _ if access.write && !is_new => {
                state
                    .recovery
                    .enforce_grace(IoKind::Write.conflicting_level())
                    .await?;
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
    async fn commit_open(
        &self,
        claim: &Claim<'_>,
        opening: &OpenRequest<'_>,
        target: &OpenTarget,
        authorized: &AuthorizedFile,
    ) -> OpReply<Stateid> {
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
                .check_reclaim(opening.client, target.id, level)
                .await?;
        } else if opening.share.denies() {
            recovery.note_conflict(target.id, ReclaimLevel::Opens);
        }
        if target.must_truncate {
            self.truncate(authorized, opening).await?;
        }
        Ok(reservation.commit(authorized).await?)
    }

    async fn truncate(&self, authorized: &AuthorizedFile, opening: &OpenRequest<'_>) -> OpReply {
        if !opening.share.access().write {
            return Err(Status::INVAL.into());
        }
        let _change = self.request.begin_change(&opening.file);
        let empty = SetAttributes {
            size: Some(0),
            ..SetAttributes::default()
        };
        let file = self.resolve_authorized(authorized).await?;
        Ok(self.request.set_attributes(&file, empty).await?)
    }
}

impl OpenTarget {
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

impl CompletedOpen {
    /// Closes the file if the open could not be committed.
    async fn new(
        file: Object,
        authorized: AuthorizedFile,
        committed: OpReply<Stateid>,
    ) -> OpReply<Self> {
        match committed {
            Ok(stateid) => Ok(Self {
                file,
                authorized,
                stateid,
            }),
            Err(failure) => {
                authorized.close().await;
                Err(failure)
            }
        }
    }
}

/// Repeats `step` for as long as it fails with `DELAY`.
async fn retry_on_delay<T, F>(client: &Client, step: impl Fn() -> F) -> OpReply<T>
where
    F: Future<Output = OpReply<T>>,
{
    let mut backoff = RETRY_MIN;
    loop {
        let outcome = step().await;
        if !has_status(&outcome, Status::DELAY) {
            return outcome;
        }
        // The locks of a client that has ended are freed only once this call is over.
        if client.lease.has_ended() {
            return Err(Status::EXPIRED.into());
        }
        tokio::time::sleep(backoff).await;
        backoff = RETRY_MAX.min(backoff * 2);
    }
}

fn has_status<T>(reply: &OpReply<T>, status: Status) -> bool {
    matches!(reply, Err(failure) if failure.status() == status)
}

/// The share that an OPEN's `access` and `deny` ask for. The bits of `access` that ask for a
/// delegation are checked, and then left out.
fn share(access: u32, deny: u32) -> Result<Share, Status> {
    let want_bits = Open::WANT_MASK | Open::WANT_SIGNAL | Open::WANT_PUSH;
    if access & Open::WANT_MASK > Open::WANT_CANCEL {
        return Err(Status::INVAL);
    }
    Share::new(access & !want_bits, deny).ok_or(Status::INVAL)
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
