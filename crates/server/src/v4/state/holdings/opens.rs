//! Opens, and the lock owners that hang from them (RFC 5661 §9).

use std::sync::Arc;

use flitfs_fs::FileSystem;
use flitfs_nfs::v4::{ClientId, Stateid, Status};

use super::{Cited, Entry, Holdings, Kind, Number, Share};
use crate::export::{FileId, OpenFile};
use crate::v4::Reply;
use crate::v4::state::Io;
use crate::v4::state::clients::Client;
use crate::v4::state::locks::{FileLocks, Locker, Locking};

/// All that one owner has opened a file for.
pub(super) struct Open<F: FileSystem> {
    pub(super) owner: Arc<[u8]>,
    pub(super) share: Share,
    pub(super) reader: Option<Grant<F>>,
    pub(super) writer: Option<Grant<F>>,
    pub(super) lockers: foldhash::HashSet<Number>,
}

/// An open file, and the user who passed the permission check for it. Any user of a client can
/// cite its stateids, but all others are judged by the file's mode.
pub(in crate::v4::state) struct Grant<F: FileSystem> {
    pub(in crate::v4::state) file: Arc<OpenFile<F>>,
    pub(in crate::v4::state) opener: Option<u32>,
}

impl<F: FileSystem> Clone for Grant<F> {
    fn clone(&self) -> Self {
        Self {
            file: self.file.clone(),
            opener: self.opener,
        }
    }
}

/// An OPEN that has found its file.
pub(in crate::v4::state) struct Opening<'a> {
    pub(in crate::v4::state) client: &'a Arc<Client>,
    pub(in crate::v4::state) owner: &'a [u8],
    pub(in crate::v4::state) file: FileId,
    pub(in crate::v4::state) share: Share,
}

/// The grants that a change displaced.
type Displaced<F> = [Option<Grant<F>>; 2];

impl<F: FileSystem> Holdings<F> {
    /// Claims a share until [`Self::unreserve`]. `DELAY` means that delegations are in the way.
    pub(in crate::v4::state) fn reserve(&mut self, opening: &Opening) -> Result<(), Status> {
        let file = self.files.entry(opening.file).or_default();
        if !file.shares.allow(opening.share) {
            return Err(Status::SHARE_DENIED);
        }
        let mut holders = file.delegations.keys();
        if opening.share.breaks_delegations() && holders.any(|&id| id != opening.client.id) {
            return Err(Status::DELAY);
        }
        file.users += 1;
        file.shares.add(opening.share);
        Ok(())
    }

    pub(in crate::v4::state) fn unreserve(&mut self, opening: &Opening) {
        if let Some(file) = self.files.get_mut(&opening.file) {
            file.shares.subtract(opening.share);
            self.leave(&opening.file);
        }
    }

    /// Adds to what the owner has open (§9.9). The share must be reserved.
    pub(in crate::v4::state) fn open(
        &mut self,
        opening: &Opening,
        grant: &Grant<F>,
    ) -> Reply<(Stateid, Displaced<F>)> {
        self.check_room(opening.client)?;
        let key = (opening.file, opening.owner.into());
        let holder = self.holders.get(&opening.client.id);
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
        Ok(self.change_open(number, |open| {
            open.share = open.share.union(opening.share);
            [
                (access.read.then(|| open.reader.replace(grant.clone()))).flatten(),
                (access.write.then(|| open.writer.replace(grant.clone()))).flatten(),
            ]
        })?)
    }

    /// Narrows an open to `share`, and gives it a file for `reading` if that is a narrower one.
    pub(in crate::v4::state) fn downgrade(
        &mut self,
        at: Cited,
        share: Share,
        reading: Option<&Grant<F>>,
    ) -> Result<(Stateid, Displaced<F>), Status> {
        let (number, open) = self.find_open(at)?;
        if open.share.union(share) != open.share {
            return Err(Status::INVAL);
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

    /// Ends an open, and like Linux nfsd the locks that were taken through it.
    pub(in crate::v4::state) fn close(&mut self, at: Cited) -> Result<Vec<Entry<F>>, Status> {
        let (number, open) = self.find_open(at)?;
        let numbers: Vec<_> = open.lockers.iter().copied().chain([number]).collect();
        Ok(numbers.into_iter().map(|it| self.remove(it)).collect())
    }

    /// The open file behind a stateid of any kind, if that allows `io` (§9.1.2).
    pub(in crate::v4::state) fn grant(&self, at: Cited, io: Io) -> Result<Grant<F>, Status> {
        let open = match &self.find(at)?.1.kind {
            Kind::Open(open) => open,
            Kind::Locks { open, .. } => self.open_at(*open)?,
            Kind::Delegation(it) if io == Io::Read => return Ok(it.grant.clone()),
            Kind::Delegation(_) | Kind::Revoked => return Err(Status::OPENMODE),
        };
        match (io, &open.reader, &open.writer) {
            (Io::Read, Some(grant), _) | (Io::Write, _, Some(grant)) => Ok(grant.clone()),
            // A client reads in order to write part of a page, but that takes permission.
            (Io::Read, None, Some(grant)) => {
                self.check_unopened(&at.file, io)?;
                let (file, opener) = (grant.file.clone(), None);
                Ok(Grant { file, opener })
            }
            _ => Err(Status::OPENMODE),
        }
    }

    /// Checks I/O that no open covers against the opens that there are.
    pub(in crate::v4::state) fn check_unopened(&self, file: &FileId, io: Io) -> Result<(), Status> {
        let share = io.share();
        let is_allowed = self.files.get(file).is_none_or(|it| it.shares.allow(share));
        is_allowed.then_some(()).ok_or(Status::LOCKED)
    }

    /// The clients whose opens of `file` collide with `share`.
    pub(in crate::v4::state) fn share_blockers(
        &self,
        file: &FileId,
        share: Share,
    ) -> Vec<Arc<Client>> {
        let opens = self.files.get(file).into_iter().flat_map(|it| &it.opens);
        opens
            .filter(|(_, number)| {
                self.open_at(*number)
                    .is_ok_and(|it| it.share.collides_with(share))
            })
            .map(|(_, number)| self.entries[number].client.clone())
            .collect()
    }

    /// Any descriptor that keeps `file` alive.
    pub(in crate::v4::state) fn any_open(&self, file: &FileId) -> Option<Arc<OpenFile<F>>> {
        let number = self.files.get(file)?.pins.first()?;
        self.entries[number].pin().cloned()
    }

    /// Ends `client`'s opens of a file that is gone, but for those that keep others out of it.
    #[must_use]
    pub(in crate::v4::state) fn close_lost(
        &mut self,
        client: ClientId,
        file: &FileId,
    ) -> Vec<Entry<F>> {
        let is_lost = |number: &Number| {
            let is_plain = |open: &Open<F>| open.lockers.is_empty() && !open.share.denies();
            self.entries[number].pin().is_none() && self.open_at(*number).is_ok_and(is_plain)
        };
        let numbers: Vec<_> = self.opens_of(client, file).filter(is_lost).collect();
        numbers.into_iter().map(|it| self.remove(it)).collect()
    }

    /// What `user` of `client` has open for writing.
    pub(in crate::v4::state) fn writer(
        &self,
        client: ClientId,
        file: &FileId,
        user: u32,
    ) -> Option<Grant<F>> {
        let opens = self.opens_of(client, file);
        let mut writers = opens.filter_map(|it| self.open_at(it).ok()?.writer.as_ref());
        writers.find(|grant| grant.opener == Some(user)).cloned()
    }

    /// The lock owner `name` for the open that is cited, which is made if there is none.
    pub(in crate::v4::state) fn new_locker(
        &mut self,
        at: Cited,
        name: &[u8],
        locking: &Arc<Locking>,
    ) -> Reply<Arc<Locker>> {
        let open = self.find_open(at)?.0;
        let client = self.entries[&open].client.clone();
        let key = (at.file, name.into());
        if let Some(number) = self.holders[&at.client].lockers.get(&key) {
            return Ok(self.locker_at(*number)?);
        }
        self.check_room(&client)?;
        let locks = self.files[&at.file].locks.clone();
        // The number that `add` is about to give it.
        let locker = Arc::new(Locker::new(locking, locks, self.last + 1, &client, key.1));
        let number = self.add(&client, at.file, Kind::Locks { open, locker });
        if let Some(Kind::Open(open)) = self.entries.get_mut(&open).map(|it| &mut it.kind) {
            open.lockers.insert(number);
        }
        Ok(self.locker_at(number)?)
    }

    pub(in crate::v4::state) fn locker(&self, at: Cited) -> Result<Arc<Locker>, Status> {
        self.locker_at(self.find(at)?.0)
    }

    /// Counts a change to an owner's locks. It fails if the file was closed meanwhile.
    pub(in crate::v4::state) fn relocked(&mut self, locker: &Locker) -> Result<Stateid, Status> {
        self.advance(locker.number())
    }

    /// Forgets an owner whose first LOCK failed, unless another call is using it.
    pub(in crate::v4::state) fn forget_unused(&mut self, locker: &Arc<Locker>) -> Option<Entry<F>> {
        let is_unused = self.entries.get(&locker.number())?.seqid == 0;
        (is_unused && Arc::strong_count(locker) == 2).then(|| self.remove(locker.number()))
    }

    pub(in crate::v4::state) fn locks(&self, file: &FileId) -> Arc<FileLocks> {
        let file = self.files.get(file);
        file.map(|file| file.locks.clone()).unwrap_or_default()
    }

    fn opens_of(&self, client: ClientId, file: &FileId) -> impl Iterator<Item = Number> {
        let file = self.files.get(file).into_iter();
        let opens = file.flat_map(move |it| it.opens.range((client, 0)..=(client, Number::MAX)));
        opens.map(|&(_, number)| number)
    }

    fn change_open<T>(
        &mut self,
        number: Number,
        change: impl FnOnce(&mut Open<F>) -> T,
    ) -> Result<(Stateid, T), Status> {
        let mut entry = self.detach(number);
        let Kind::Open(open) = &mut entry.kind else {
            unreachable!("it was found as an open");
        };
        let results = change(open);
        self.attach(number, entry);
        Ok((self.advance(number)?, results))
    }

    fn find_open(&self, at: Cited) -> Result<(Number, &Open<F>), Status> {
        let number = self.find(at)?.0;
        Ok((number, self.open_at(number)?))
    }

    fn open_at(&self, number: Number) -> Result<&Open<F>, Status> {
        match &self.entries[&number].kind {
            Kind::Open(open) => Ok(open),
            _ => Err(Status::BAD_STATEID),
        }
    }

    fn locker_at(&self, number: Number) -> Result<Arc<Locker>, Status> {
        match &self.entries[&number].kind {
            Kind::Locks { locker, .. } => Ok(locker.clone()),
            _ => Err(Status::BAD_STATEID),
        }
    }
}
