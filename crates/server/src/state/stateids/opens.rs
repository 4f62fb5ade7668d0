//! The stateids of opens, and of the locks that are taken through them (RFC 8881 §9).

use std::sync::Arc;

use flitfs_nfs::v4::Stateid;

use super::{IoKind, Share, StateidEntry, StateidKind, StateidLookup, StateidNumber, StateidTable};
use crate::export::{FileId, OpenFile};
use crate::state::client::{Client, ClientId};
use crate::state::locks::LockOwner;
use crate::state::{Error, Result};

/// One open owner's open of a file, which sums up all its OPENs of that file.
pub(super) struct OpenState {
    pub(super) owner: Arc<[u8]>,
    pub(super) share: Share,
    /// The union of the accesses of the OPENs that asked only to read or only to write.
    sole_accesses: Share,
    pub(super) reader: Option<AuthorizedFile>,
    pub(super) writer: Option<AuthorizedFile>,
    /// The lock stateids that were made under this open.
    pub(super) lock_stateids: foldhash::HashSet<StateidNumber>,
    /// Whether an NFSv4.0 client has yet to send OPEN_CONFIRM.
    pub(super) awaits_confirmation: bool,
}

/// An open file, and the user who passed the permission check for it. Any user of a client can
/// present its stateids, but everyone except the opener is checked against the file's mode.
#[derive(Clone)]
pub(crate) struct AuthorizedFile {
    pub(crate) file: Arc<OpenFile>,
    pub(crate) opener: Option<u32>,
}

impl AuthorizedFile {
    /// Closes the file, unless a stateid or a running call shares it and so will close it later.
    pub(crate) async fn close(self) {
        if let Some(file) = Arc::into_inner(self.file) {
            file.close().await;
        }
    }

    pub(in crate::state) async fn close_all(files: [Option<Self>; 2]) {
        for authorized in files.into_iter().flatten() {
            authorized.close().await;
        }
    }
}

/// An OPEN that has found its file.
pub(crate) struct OpenRequest<'a> {
    pub(crate) client: &'a Arc<Client>,
    pub(crate) owner: &'a [u8],
    pub(crate) file: FileId,
    pub(crate) share: Share,
}

/// The files that a change to an open has replaced or dropped. The caller must close them.
type DisplacedFiles = [Option<AuthorizedFile>; 2];

impl StateidTable {
    /// Reserves a share until [`Self::unreserve`].
    pub(in crate::state) fn reserve(&mut self, opening: &OpenRequest) -> Result {
        let file = self.files.entry(opening.file).or_default();
        if !file.shares.allow(opening.share) {
            return Err(Error::ShareDenied);
        }
        let mut delegation_holders = file.delegations.keys();
        if opening.share.breaks_delegations()
            && delegation_holders.any(|&id| id != opening.client.id)
        {
            return Err(Error::Delegated);
        }
        file.reservations += 1;
        file.shares.add(opening.share);
        Ok(())
    }

    pub(in crate::state) fn unreserve(&mut self, opening: &OpenRequest) {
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
        opening: &OpenRequest,
        authorized: &AuthorizedFile,
    ) -> Result<(Stateid, DisplacedFiles)> {
        if opening.client.lease.has_ended() {
            return Err(Error::Expired);
        }
        let holder = self.clients.get(&opening.client.id);
        let known = holder.and_then(|holder| holder.opens.get(opening.owner, &opening.file));
        let number = known.unwrap_or_else(|| {
            let open = OpenState {
                owner: opening.owner.into(),
                share: Share::default(),
                sole_accesses: Share::default(),
                reader: None,
                writer: None,
                lock_stateids: Default::default(),
                awaits_confirmation: false,
            };
            self.add(opening.client, opening.file, StateidKind::Open(open))
        });
        let access = opening.share.access();
        self.change_open(number, |open| {
            open.share = open.share.union(opening.share);
            if let Some(sole) = opening.share.sole_access() {
                open.sole_accesses = open.sole_accesses.union(sole);
            }
            let mut displaced = [None, None];
            if access.read {
                displaced[0] = open.reader.replace(authorized.clone());
            }
            if access.write {
                displaced[1] = open.writer.replace(authorized.clone());
            }
            displaced
        })
    }

    pub(in crate::state) fn require_confirmation(&mut self, lookup: StateidLookup) -> Result {
        let number = self.find_open(lookup)?.0;
        if let Some(open) = self.open_mut(number) {
            open.awaits_confirmation = true;
        }
        Ok(())
    }

    pub(in crate::state) fn confirm_open(&mut self, lookup: StateidLookup) -> Result<Stateid> {
        let number = self.find_open(lookup)?.0;
        let (stateid, ()) = self.change_open(number, |open| open.awaits_confirmation = false)?;
        Ok(stateid)
    }

    /// Checks that the access of `share` is what some of the owner's OPENs asked for, as NFSv4.0
    /// demands of a downgrade (RFC 7530 §16.19.4).
    pub(crate) fn check_opened_for(&self, lookup: StateidLookup, share: Share) -> Result {
        let asked = self.find_open(lookup)?.1.sole_accesses;
        match share.sole_access() {
            Some(sole) if asked.union(sole) != asked => Err(Error::NotHeld),
            _ => Ok(()),
        }
    }

    /// Narrows an open to `share`. If `reading` is given, it replaces the file that the open reads
    /// through.
    pub(in crate::state) fn downgrade(
        &mut self,
        lookup: StateidLookup,
        share: Share,
        reading: Option<&AuthorizedFile>,
    ) -> Result<(Stateid, DisplacedFiles)> {
        let (number, open) = self.find_open(lookup)?;
        if open.share.union(share) != open.share {
            return Err(Error::NotHeld);
        }
        let access = share.access();
        self.change_open(number, |open| {
            open.share = share;
            open.sole_accesses = share.sole_access().unwrap_or(open.sole_accesses);
            let reader = match reading {
                Some(authorized) => open.reader.replace(authorized.clone()),
                None => open.reader.take_if(|_| !access.read),
            };
            [reader, open.writer.take_if(|_| !access.write)]
        })
    }

    /// Ends an open. As in Linux nfsd, this also ends the locks that were taken through it.
    pub(in crate::state) fn close(&mut self, lookup: StateidLookup) -> Result<Vec<StateidEntry>> {
        let (number, open) = self.find_open(lookup)?;
        let numbers: Vec<_> = open.lock_stateids.iter().copied().chain([number]).collect();
        Ok(numbers
            .into_iter()
            .map(|number| self.remove(number))
            .collect())
    }

    /// The open file behind a stateid of any kind, if that allows `io` (§9.1.2).
    pub(crate) fn file_for_io(&self, lookup: StateidLookup, io: IoKind) -> Result<AuthorizedFile> {
        let open = match &self.find(lookup)?.1.kind {
            StateidKind::Open(open) => open,
            StateidKind::Locks { open, .. } => self.open_by_number(*open)?,
            StateidKind::Delegation(delegation) if io == IoKind::Read => {
                return Ok(delegation.authorized.clone());
            }
            StateidKind::Delegation(_) | StateidKind::Revoked => return Err(Error::OpenMode),
        };
        match (io, &open.reader, &open.writer) {
            (IoKind::Read, Some(authorized), _) | (IoKind::Write, _, Some(authorized)) => {
                Ok(authorized.clone())
            }
            // A client reads through a write-only open in order to write part of a page. Nobody has
            // passed the check for reading, so there is no opener.
            (IoKind::Read, None, Some(authorized)) => {
                self.check_shares(&lookup.file, io)?;
                Ok(AuthorizedFile {
                    file: authorized.file.clone(),
                    opener: None,
                })
            }
            _ => Err(Error::OpenMode),
        }
    }

    /// Checks that no share reservation forbids I/O that has no open of its own.
    pub(crate) fn check_shares(&self, file: &FileId, io: IoKind) -> Result {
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
                self.open_by_number(*number)
                    .is_ok_and(|open| open.share.collides_with(share))
            })
            .map(|(_, number)| self.entries[number].client.clone())
            .collect()
    }

    /// Any open file that keeps `file` alive.
    pub(crate) fn any_open_file(&self, file: &FileId) -> Option<Arc<OpenFile>> {
        let number = self.files.get(file)?.pins.first()?;
        self.entries[number].pin().cloned()
    }

    /// Ends `client`'s opens of a file that is gone, except those with lock stateids or that deny
    /// something. An open file can vanish only in a back end that does not keep files open.
    #[must_use]
    pub(in crate::state) fn close_stale(
        &mut self,
        client: ClientId,
        file: &FileId,
    ) -> Vec<StateidEntry> {
        let is_stale = |number: &StateidNumber| {
            let is_plain = |open: &OpenState| open.lock_stateids.is_empty() && !open.share.denies();
            self.entries[number].pin().is_none() && self.open_by_number(*number).is_ok_and(is_plain)
        };
        let numbers: Vec<_> = self.numbers_of(client, file).filter(is_stale).collect();
        numbers
            .into_iter()
            .map(|number| self.remove(number))
            .collect()
    }

    /// A handle on `file` that `user` of `client` has opened for writing.
    pub(crate) fn file_for_commit(
        &self,
        client: ClientId,
        file: &FileId,
        user: u32,
    ) -> Option<AuthorizedFile> {
        let opens = self.numbers_of(client, file);
        let mut writers =
            opens.filter_map(|number| self.open_by_number(number).ok()?.writer.as_ref());
        writers
            .find(|authorized| authorized.opener == Some(user))
            .cloned()
    }

    /// Checks that the lock owner `name` can get a stateid under the open that `lookup` names.
    pub(in crate::state) fn check_new_lock_owner(
        &self,
        lookup: StateidLookup,
        name: &Arc<[u8]>,
    ) -> Result<LockOwner> {
        let client = &self.entries[&self.find_open(lookup)?.0].client;
        if self.lock_number(lookup, name).is_none() {
            self.check_limits(client)?;
        }
        Ok(LockOwner::new(client, name.clone()))
    }

    /// The owner of a lock stateid.
    pub(in crate::state) fn lock_owner(&self, lookup: StateidLookup) -> Result<LockOwner> {
        self.find(lookup)?.1.lock_owner().ok_or(Error::BadStateid)
    }

    /// Counts a change to the locks of `owner`, and returns its stateid. If the owner has none yet,
    /// `lookup` must name an open, under which it gets one.
    pub(in crate::state) fn locks_changed(
        &mut self,
        lookup: StateidLookup,
        owner: &LockOwner,
    ) -> Result<Stateid> {
        if let Some(number) = self.lock_number(lookup, &owner.name) {
            return self.increment_seqid(number);
        }
        let open = super::number(lookup.stateid);
        let kind = StateidKind::Locks {
            open,
            owner: owner.name.clone(),
        };
        let number = self.add(&owner.client, lookup.file, kind);
        if let Some(open) = self.open_mut(open) {
            open.lock_stateids.insert(number);
        }
        self.increment_seqid(number)
    }

    fn lock_number(&self, lookup: StateidLookup, name: &[u8]) -> Option<StateidNumber> {
        let lock_stateids = &self.clients.get(&lookup.client)?.lock_stateids;
        lock_stateids.get(name, &lookup.file)
    }

    fn change_open<T>(
        &mut self,
        number: StateidNumber,
        change: impl FnOnce(&mut OpenState) -> T,
    ) -> Result<(Stateid, T)> {
        let mut entry = self.detach(number);
        let StateidKind::Open(open) = &mut entry.kind else {
            unreachable!("it was found as an open");
        };
        let results = change(open);
        self.attach(number, entry);
        Ok((self.increment_seqid(number)?, results))
    }

    fn find_open(&self, lookup: StateidLookup) -> Result<(StateidNumber, &OpenState)> {
        let number = self.find(lookup)?.0;
        Ok((number, self.open_by_number(number)?))
    }

    /// An open, for a change that the indexes do not depend on.
    pub(super) fn open_mut(&mut self, number: StateidNumber) -> Option<&mut OpenState> {
        match &mut self.entries.get_mut(&number)?.kind {
            StateidKind::Open(open) => Some(open),
            _ => None,
        }
    }

    fn open_by_number(&self, number: StateidNumber) -> Result<&OpenState> {
        match &self.entries[&number].kind {
            StateidKind::Open(open) => Ok(open),
            _ => Err(Error::BadStateid),
        }
    }
}
