//! OPEN, OPEN_DOWNGRADE and CLOSE (RFC 5661 §18.16, §18.18, §18.2).
//!
//! OPEN finds or makes its file, passes the permission check, and claims its share. Only then does
//! it truncate, so that a refusal loses nothing.

use std::sync::Arc;

use flitfs_fs::{Access, Error, FileSystem, NewFile, SetAttributes};
use flitfs_nfs::v4::{
    Attributes, Bitmap, ChangeInfo, Claim, Close, CreateHow, Open, OpenDowngrade, OpenOk, Stateid,
    Status,
};

use super::{Io, owner_name};
use crate::export::{FileId, Object};
use crate::v4::state::clients::Client;
use crate::v4::state::holdings::{Grant, Opening, Share};
use crate::v4::state::ledger::Stake;
use crate::v4::state::{State, read, write};
use crate::v4::{Compound, Failure, Reply, convert, filehandle};

/// The file that an OPEN means, and what became of its directory.
struct Found {
    id: FileId,
    change: ChangeInfo,
    is_new: bool,
    must_truncate: bool,
    set: Bitmap,
}

/// A share that is claimed for an OPEN that may yet fail.
struct Reservation<'a, F: FileSystem>(&'a State<F>, &'a Opening<'a>);

impl<F: FileSystem> Drop for Reservation<'_, F> {
    fn drop(&mut self) {
        write(&self.0.holdings).unreserve(self.1);
    }
}

impl<F: FileSystem> Compound<'_, F> {
    pub(in crate::v4) fn open(&mut self, call: Open) -> Reply<OpenOk<'static>> {
        let (state, client) = (self.state(), self.client()?);
        let share = Share::new(call.access, call.deny)?;
        let owner = owner_name(call.owner.owner)?;
        let place = self.current()?.id;
        self.admit(&client, &call, share)?;
        let (found, file) = self.find_regular(place, &call)?;
        let opening = Opening {
            client: &client,
            owner,
            file: found.id,
            share,
        };
        let grant = self.open_file(&call.claim, &opening, &file, found.is_new)?;
        let reservation = self.reserve(&call.claim, &opening)?;
        if found.must_truncate {
            self.truncate(&grant, &opening)?;
        }
        let (stateid, displaced) =
            self.with_room(|| write(&state.holdings).open(&opening, &grant))?;
        drop((displaced, reservation));
        let (delegation, stake) = self.offer_delegation(&call, &opening, &file, grant);
        state.record(&client, stake.max(stake_of(share)));

        self.current = Some(found.id.into());
        Ok(OpenOk {
            stateid: self.announce(stateid)?,
            change: found.change,
            flags: OpenOk::LOCKTYPE_POSIX | OpenOk::MAY_NOTIFY_LOCK,
            set: found.set,
            delegation,
        })
    }

    pub(in crate::v4) fn open_downgrade(&mut self, call: OpenDowngrade) -> Reply<Stateid> {
        let at = self.cite_exactly(call.stateid)?;
        let share = Share::new(call.access, call.deny)?;
        // A descriptor for writing would go on keeping the file from being run or delegated.
        let reopen = |old: Grant<F>| {
            let file = self
                .is_opener(&old)
                .then(|| self.resolve_grant(&old).ok())??;
            let new = self.new_grant(&file, share.access(), true).ok()?;
            new.file.is_held().then_some(new)
        };
        let reader = read(&self.state().holdings).grant(at, Io::Read).ok();
        let reading = (reader.filter(|_| !share.access().write)).and_then(reopen);
        let (stateid, displaced) =
            write(&self.state().holdings).downgrade(at, share, reading.as_ref())?;
        drop(displaced);
        self.announce(stateid)
    }

    pub(in crate::v4) fn close(&mut self, call: Close) -> Reply<Stateid> {
        let at = self.cite_exactly(call.stateid)?;
        let freed = write(&self.state().holdings).close(at)?;
        drop(freed);
        self.announce(Stateid::INVALID)
    }

    /// Checks all that can be checked before the file is made.
    fn admit(&self, client: &Client, call: &Open, share: Share) -> Reply {
        let state = self.state();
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
            state.ledger.check_reclaim(client, stake_of(share))?;
        } else {
            state.ledger.check_complete(client)?;
            state.ledger.make_way_for(match share.denies() {
                true => Stake::Opens,
                false => Stake::Locks,
            })?;
        }
        self.with_room(|| read(&state.holdings).check_room(client))
    }

    /// A name that is replaced just after its lookup leads to a file that is gone. The client has
    /// no handle of that one, and would take `STALE` to mean the directory.
    fn find_regular(&self, place: FileId, call: &Open) -> Reply<(Found, Object<F>)> {
        let found = self.find(place, call)?;
        let may_retry = found.id != place && !found.is_new;
        match self.regular(found.id) {
            Err(failure) if may_retry && failure.status() == Status::STALE => {
                let again = self.find(place, call)?;
                if again.id == found.id {
                    return Err(failure);
                }
                let busy = || Err(Status::DELAY.into());
                let file = self.regular(again.id).or_else(on(Status::STALE, busy))?;
                Ok((again, file))
            }
            file => Ok((found, file?)),
        }
    }

    fn find(&self, place: FileId, call: &Open) -> Reply<Found> {
        let (Claim::Null(name) | Claim::DelegateCurrent(_, name)) = call.claim else {
            return Ok(Found::existing(place, 0));
        };
        let name = convert::name(name)?;
        let lookup = || -> Reply<Found> {
            let dir = self.resolve(place)?;
            filehandle::ensure_no_symlink(&dir.attributes)?;
            let change = self.actor.change_attribute(&place, &dir.attributes);
            Ok(Found::existing(self.actor.lookup(&dir, name)?.id, change))
        };
        let create = |new, asked| self.create_file(place, name, new, asked);
        match &call.create {
            None => lookup(),
            Some(CreateHow::Guarded(asked)) => create(NewFile::Regular, asked),
            Some(CreateHow::Exclusive(verifier)) => {
                create(NewFile::Exclusive(*verifier), &Attributes::default())
            }
            Some(CreateHow::Exclusive41(verifier, asked)) => {
                create(NewFile::Exclusive(*verifier), asked)
            }
            Some(CreateHow::Unchecked(asked)) => {
                convert::set_attributes(asked)?;
                let reuse = || lookup().map(|found| found.truncated_if(asked.size == Some(0)));
                (reuse().or_else(on(Status::NOENT, || create(NewFile::Regular, asked))))
                    // Somebody made it just now, and may have removed it again.
                    .or_else(on(Status::EXIST, || {
                        reuse().or_else(on(Status::NOENT, || Err(Status::DELAY.into())))
                    }))
            }
        }
    }

    fn create_file(
        &self,
        dir: FileId,
        name: &[u8],
        new: NewFile,
        asked: &Attributes,
    ) -> Reply<Found> {
        convert::set_attributes(asked)?;
        let verifier_is_in = match new {
            NewFile::Regular => Bitmap::EMPTY,
            _ if !convert::EXCLUSIVE.contains(asked.mask()) => return Err(Status::INVAL.into()),
            _ => Bitmap::TIME_ACCESS | Bitmap::TIME_MODIFY,
        };
        let (entry, change) = self.change(dir, |dir| {
            filehandle::ensure_no_symlink(&dir.attributes)?;
            self.make(dir, name, new, asked)
        })?;
        Ok(Found {
            id: entry.id,
            change,
            is_new: true,
            must_truncate: false,
            set: convert::applied(asked, &entry.attributes) | verifier_is_in,
        })
    }

    fn open_file(
        &self,
        claim: &Claim,
        opening: &Opening,
        file: &Object<F>,
        is_new: bool,
    ) -> Reply<Grant<F>> {
        let (state, access) = (self.state(), opening.share.access());
        let was_open = match *claim {
            Claim::Previous(_) => true,
            Claim::DelegateCurrent(stateid, _) | Claim::DelegateCurrentFh(stateid) => {
                let at = self.cite_at(&file.id.into(), stateid)?;
                let grant = read(&state.holdings).delegation(at)?.grant.clone();
                if self.is_opener(&grant) && !access.write {
                    return Ok(grant);
                }
                true
            }
            _ if access.write && !is_new => {
                state.ledger.make_way_for(Io::Write.yields_to())?;
                false
            }
            _ => false,
        };
        if access.write {
            // A client's own delegation is no reason to delay it, but cannot be watched any longer.
            let watch = write(&state.holdings).unwatch(opening.client.id, &file.id);
            if watch.is_some() {
                state.recall(&file.id);
            }
        }
        let grant = self.new_grant(file, access, is_new || was_open)?;
        // The open works without a descriptor too, so no lock is given up to get one.
        let has_only_descriptors =
            |client: &Client, _| !client.locks.any() && read(&state.holdings).has_pins(client.id);
        if !grant.file.is_held() && state.evict_for_room(has_only_descriptors) {
            return Ok(self.new_grant(file, access, is_new || was_open)?);
        }
        Ok(grant)
    }

    pub(super) fn new_grant(
        &self,
        file: &Object<F>,
        access: Access,
        owner_override: bool,
    ) -> Result<Grant<F>, Error> {
        Ok(Grant {
            file: Arc::new(self.actor.open(file, access, owner_override)?),
            opener: Some(self.actor.uid(&file.id)),
        })
    }

    fn reserve<'r>(&'r self, claim: &Claim, opening: &'r Opening) -> Reply<Reservation<'r, F>> {
        let state = self.state();
        let reserve = || write(&state.holdings).reserve(opening);
        let reserved = self.despite_expired_shares(&opening.file, opening.share, reserve)?;
        if reserved == Err(Status::DELAY) {
            state.recall(&opening.file);
        }
        match (reserved, claim) {
            (Ok(()), _) => Ok(Reservation(state, opening)),
            (Err(Status::SHARE_DENIED), Claim::Previous(_)) => Err(Status::RECLAIM_CONFLICT.into()),
            (Err(status), _) => Err(status.into()),
        }
    }

    fn truncate(&self, grant: &Grant<F>, opening: &Opening) -> Reply {
        if !opening.share.access().write {
            return Err(Status::INVAL.into());
        }
        let _change = self.actor.begin_change(&opening.file);
        let empty = SetAttributes {
            size: Some(0),
            ..SetAttributes::default()
        };
        Ok((self.actor).set_attributes(&self.resolve_grant(grant)?, empty)?)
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
            (self.must_truncate, self.set) = (true, Bitmap::SIZE);
        }
        self
    }
}

/// Recovers from one kind of failure.
fn on<T>(status: Status, recover: impl FnOnce() -> Reply<T>) -> impl FnOnce(Failure) -> Reply<T> {
    move |failure| match failure.status() == status {
        true => recover(),
        false => Err(failure),
    }
}

fn stake_of(share: Share) -> Stake {
    match share.denies() {
        true => Stake::Locks,
        false => Stake::Opens,
    }
}
