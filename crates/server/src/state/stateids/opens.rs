//! The stateids of opens, and of the locks that are taken through them (RFC 8881 §9).

use std::sync::Arc;

use flitfs_nfs::v4::Stateid;

use super::{Entry, Io, Kind, Number, Share, StateidLookup, StateidTable};
use crate::export::{FileId, OpenFile};
use crate::state::client::{Client, ClientId};
use crate::state::locks::LockOwner;
use crate::state::{Error, Result};

/// One open owner's open of a file, which sums up all its OPENs of that file.
pub(super) struct Open {
    pub(super) owner: Arc<[u8]>,
    pub(super) share: Share,
    pub(super) reader: Option<Grant>,
    pub(super) writer: Option<Grant>,
    /// The lock stateids that were made under this open.
    pub(super) lockers: foldhash::HashSet<Number>,
}

/// An open file, and the user who passed the permission check for it. Any user of a client can
/// present its stateids, but everyone except the opener is checked against the file's mode.
#[derive(Clone)]
pub(crate) struct Grant {
    pub(crate) file: Arc<OpenFile>,
    pub(crate) opener: Option<u32>,
}

impl Grant {
    /// Closes the file, unless a stateid or a running call shares it and so will close it later.
    pub(crate) async fn close(self) {
        if let Some(file) = Arc::into_inner(self.file) {
            file.close().await;
        }
    }

    pub(in crate::state) async fn close_all(grants: [Option<Self>; 2]) {
        for grant in grants.into_iter().flatten() {
            grant.close().await;
        }
    }
}

/// An OPEN that has found its file.
pub(crate) struct Opening<'a> {
    pub(crate) client: &'a Arc<Client>,
    pub(crate) owner: &'a [u8],
    pub(crate) file: FileId,
    pub(crate) share: Share,
}

/// The files that a change to an open has replaced or dropped. The caller must close them.
type Displaced = [Option<Grant>; 2];

impl StateidTable {
    /// Reserves a share until [`Self::unreserve`].
    pub(in crate::state) fn reserve(&mut self, opening: &Opening) -> Result {
        let file = self.files.entry(opening.file).or_default();
        if !file.shares.allow(opening.share) {
            return Err(Error::ShareDenied);
        }
        let mut delegates = file.delegations.keys();
        if opening.share.breaks_delegations() && delegates.any(|&id| id != opening.client.id) {
            return Err(Error::Delegated);
        }
        file.reservations += 1;
        file.shares.add(opening.share);
        Ok(())
    }

    pub(in crate::state) fn unreserve(&mut self, opening: &Opening) {
        if let Some(file) = self.files.get_mut(&opening.file) {
            file.shares.subtract(opening.share);
            file.reservations -= 1;
            self.forget_if_unused(&opening.file);
        }
    }

    /// Adds to what the owner has open (§9.9). The caller must have reserved the share and checked
    /// the limits.
    pub(in crate::state) fn open(
        &mut self,
        opening: &Opening,
        grant: &Grant,
    ) -> Result<(Stateid, Displaced)> {
        if opening.client.lease.has_ended() {
            return Err(Error::Expired);
        }
        let key = (opening.file, opening.owner.into());
        let holder = self.clients.get(&opening.client.id);
        let known = holder.and_then(|holder| holder.opens.get(&key)).copied();
        let number = known.unwrap_or_else(|| {
            let open = Open {
                owner: key.1,
                share: Share::default(),
                reader: None,
                writer: None,
                lockers: Default::default(),
            };
            self.add(opening.client, opening.file, Kind::Open(open))
        });
        let access = opening.share.access();
        self.change_open(number, |open| {
            open.share = open.share.union(opening.share);
            let mut displaced = [None, None];
            if access.read {
                displaced[0] = open.reader.replace(grant.clone());
            }
            if access.write {
                displaced[1] = open.writer.replace(grant.clone());
            }
            displaced
        })
    }

    /// Narrows an open to `share`. If `reading` is given, it replaces the file that the open reads
    /// through.
    pub(in crate::state) fn downgrade(
        &mut self,
        at: StateidLookup,
        share: Share,
        reading: Option<&Grant>,
    ) -> Result<(Stateid, Displaced)> {
        let (number, open) = self.find_open(at)?;
        if open.share.union(share) != open.share {
            return Err(Error::NotHeld);
        }
        let access = share.access();
        self.change_open(number, |open| {
            open.share = share;
            let reader = match reading {
                Some(grant) => open.reader.replace(grant.clone()),
                None => open.reader.take_if(|_| !access.read),
            };
            [reader, open.writer.take_if(|_| !access.write)]
        })
    }

    /// Ends an open. As in Linux nfsd, this also ends the locks that were taken through it.
    pub(in crate::state) fn close(&mut self, at: StateidLookup) -> Result<Vec<Entry>> {
        let (number, open) = self.find_open(at)?;
        let numbers: Vec<_> = open.lockers.iter().copied().chain([number]).collect();
        Ok(numbers
            .into_iter()
            .map(|number| self.remove(number))
            .collect())
    }

    /// The open file behind a stateid of any kind, if that allows `io` (§9.1.2).
    pub(crate) fn grant(&self, at: StateidLookup, io: Io) -> Result<Grant> {
        let open = match &self.find(at)?.1.kind {
            Kind::Open(open) => open,
            Kind::Locks { open, .. } => self.open_at(*open)?,
            Kind::Delegation(delegation) if io == Io::Read => return Ok(delegation.grant.clone()),
            Kind::Delegation(_) | Kind::Revoked => return Err(Error::OpenMode),
        };
        match (io, &open.reader, &open.writer) {
            (Io::Read, Some(grant), _) | (Io::Write, _, Some(grant)) => Ok(grant.clone()),
            // A client reads through a write-only open in order to write part of a page. Nobody has
            // passed the check for reading, so there is no opener.
            (Io::Read, None, Some(grant)) => {
                self.check_unopened(&at.file, io)?;
                Ok(Grant {
                    file: grant.file.clone(),
                    opener: None,
                })
            }
            _ => Err(Error::OpenMode),
        }
    }

    /// Checks that no share reservation forbids I/O that has no open of its own.
    pub(crate) fn check_unopened(&self, file: &FileId, io: Io) -> Result {
        let share = io.share();
        let is_allowed = self
            .files
            .get(file)
            .is_none_or(|file| file.shares.allow(share));
        if !is_allowed {
            return Err(Error::Locked);
        }
        Ok(())
    }

    /// The clients whose opens of `file` collide with `share`.
    pub(in crate::state) fn share_blockers(&self, file: &FileId, share: Share) -> Vec<Arc<Client>> {
        let numbers = self
            .files
            .get(file)
            .into_iter()
            .flat_map(|file| &file.numbers);
        numbers
            .filter(|(_, number)| {
                self.open_at(*number)
                    .is_ok_and(|open| open.share.collides_with(share))
            })
            .map(|(_, number)| self.entries[number].client.clone())
            .collect()
    }

    /// Any open file that keeps `file` alive.
    pub(crate) fn any_open(&self, file: &FileId) -> Option<Arc<OpenFile>> {
        let number = self.files.get(file)?.pins.first()?;
        self.entries[number].pin().cloned()
    }

    /// Ends `client`'s opens of a file that is gone, except those with lock stateids or that deny
    /// something. An open file can vanish only in a back end that does not keep files open.
    #[must_use]
    pub(in crate::state) fn close_lost(&mut self, client: ClientId, file: &FileId) -> Vec<Entry> {
        let is_lost = |number: &Number| {
            let is_plain = |open: &Open| open.lockers.is_empty() && !open.share.denies();
            self.entries[number].pin().is_none() && self.open_at(*number).is_ok_and(is_plain)
        };
        let numbers: Vec<_> = self.numbers_of(client, file).filter(is_lost).collect();
        numbers
            .into_iter()
            .map(|number| self.remove(number))
            .collect()
    }

    /// A handle on `file` that `user` of `client` has opened for writing.
    pub(crate) fn writer(&self, client: ClientId, file: &FileId, user: u32) -> Option<Grant> {
        let opens = self.numbers_of(client, file);
        let mut writers = opens.filter_map(|number| self.open_at(number).ok()?.writer.as_ref());
        writers.find(|grant| grant.opener == Some(user)).cloned()
    }

    /// Checks that the lock owner `name` can get a stateid under the open that `at` names.
    pub(in crate::state) fn check_new_lock_owner(
        &self,
        at: StateidLookup,
        name: &Arc<[u8]>,
    ) -> Result<LockOwner> {
        let client = &self.entries[&self.find_open(at)?.0].client;
        if self.lock_number(at, name).is_none() {
            self.check_room(client)?;
        }
        Ok(LockOwner::new(client, name.clone()))
    }

    /// The owner of a lock stateid.
    pub(in crate::state) fn lock_owner(&self, at: StateidLookup) -> Result<LockOwner> {
        self.find(at)?.1.lock_owner().ok_or(Error::BadStateid)
    }

    /// Counts a change to the locks of `owner`, and returns its stateid. If the owner has none yet,
    /// `at` must name an open, under which it gets one.
    pub(in crate::state) fn locks_changed(
        &mut self,
        at: StateidLookup,
        owner: &LockOwner,
    ) -> Result<Stateid> {
        if let Some(number) = self.lock_number(at, &owner.name) {
            return self.advance(number);
        }
        let open = super::number(at.stateid);
        let kind = Kind::Locks {
            open,
            owner: owner.name.clone(),
        };
        let number = self.add(&owner.client, at.file, kind);
        if let Some(Kind::Open(open)) = self.entries.get_mut(&open).map(|entry| &mut entry.kind) {
            open.lockers.insert(number);
        }
        self.advance(number)
    }

    fn lock_number(&self, at: StateidLookup, name: &Arc<[u8]>) -> Option<Number> {
        let lockers = &self.clients.get(&at.client)?.lockers;
        lockers.get(&(at.file, name.clone())).copied()
    }

    fn change_open<T>(
        &mut self,
        number: Number,
        change: impl FnOnce(&mut Open) -> T,
    ) -> Result<(Stateid, T)> {
        let mut entry = self.detach(number);
        let Kind::Open(open) = &mut entry.kind else {
            unreachable!("it was found as an open");
        };
        let results = change(open);
        self.attach(number, entry);
        Ok((self.advance(number)?, results))
    }

    fn find_open(&self, at: StateidLookup) -> Result<(Number, &Open)> {
        let number = self.find(at)?.0;
        Ok((number, self.open_at(number)?))
    }

    fn open_at(&self, number: Number) -> Result<&Open> {
        match &self.entries[&number].kind {
            Kind::Open(open) => Ok(open),
            _ => Err(Error::BadStateid),
        }
    }
}
