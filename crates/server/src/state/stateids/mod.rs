//! What each stateid stands for (RFC 8881 §8.2).
//!
//! Each stateid has an [`Entry`], which is also indexed by its client and by its file. Only
//! [`StateidTable::attach`] and [`StateidTable::detach`] update those indexes, so an entry is
//! changed by taking it out and putting it back.
//!
//! Nothing here does I/O or reads a clock. An entry that is removed goes to the caller, who
//! releases it after unlocking the table.

mod delegations;
mod opens;
mod shares;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use flitfs_nfs::v4::Stateid;

use self::delegations::Contention;
pub(crate) use self::delegations::NoDelegation;
pub(super) use self::delegations::{Delegation, Recall};
use self::opens::Open;
pub(crate) use self::opens::{Grant, Opening};
use self::shares::Shares;
pub(crate) use self::shares::{Io, Share};
use super::client::{Client, ClientId};
use super::locks::LockOwner;
use super::{Error, ReclaimLevel, Result, limits};
use crate::export::{FileId, OpenFile};

pub(crate) struct StateidTable {
    /// The first bytes of every stateid, which differ for each run of the server.
    boot: [u8; 4],
    last: Number,
    entries: foldhash::HashMap<Number, Entry>,
    clients: foldhash::HashMap<ClientId, ClientEntries>,
    files: foldhash::HashMap<FileId, File>,
    /// Every delegation that is not yet returned or freed, and when it was recalled.
    delegations: foldhash::HashMap<Number, Option<Instant>>,
    contention: Contention,
}

/// The last bytes of a stateid. A number is never used twice, and is valid only in the sessions of
/// its own client.
type Number = u64;

/// What one stateid stands for.
pub(super) struct Entry {
    client: Arc<Client>,
    file: FileId,
    seqid: u32,
    kind: Kind,
}

enum Kind {
    Open(Open),
    /// The byte-range locks of one owner, taken through the open with this number.
    Locks {
        open: Number,
        owner: Arc<[u8]>,
    },
    Delegation(Delegation),
    /// A revoked delegation, which is kept until the client acknowledges the loss.
    Revoked,
}

impl Entry {
    /// The lock owner, if this is a lock stateid.
    pub(super) fn lock_owner(&self) -> Option<LockOwner> {
        let Kind::Locks { owner, .. } = &self.kind else {
            return None;
        };
        Some(LockOwner::new(&self.client, owner.clone()))
    }

    /// Closes the entry's files, and ends its watch if it is a delegation.
    pub(super) async fn close(self) {
        match self.kind {
            Kind::Open(open) => Grant::close_all([open.reader, open.writer]).await,
            Kind::Delegation(delegation) => delegation.close().await,
            Kind::Locks { .. } | Kind::Revoked => {}
        }
    }

    /// An open file of this entry that keeps the file alive even after its last name is removed.
    fn pin(&self) -> Option<&Arc<OpenFile>> {
        let grants = match &self.kind {
            Kind::Open(open) => [open.reader.as_ref(), open.writer.as_ref()],
            Kind::Delegation(delegation) => [Some(&delegation.grant), None],
            Kind::Locks { .. } | Kind::Revoked => return None,
        };
        let mut files = grants.into_iter().flatten().map(|grant| &grant.file);
        files.find(|file| file.is_held())
    }
}

/// The index of one client's entries.
#[derive(Default)]
struct ClientEntries {
    numbers: foldhash::HashSet<Number>,
    /// The open stateids, by file and open owner.
    opens: HashMap<(FileId, Arc<[u8]>), Number>,
    /// The lock stateids, by file and lock owner.
    lockers: HashMap<(FileId, Arc<[u8]>), Number>,
    denying_opens: usize,
    delegations: usize,
    revoked: usize,
    /// How many of the entries have an [`Entry::pin`].
    pins: usize,
}

/// The index of one file's entries.
#[derive(Default)]
struct File {
    /// How many opens have reserved a share, and are not yet in the table.
    reservations: usize,
    shares: Shares,
    /// The entries that have an [`Entry::pin`].
    pins: BTreeSet<Number>,
    delegations: foldhash::HashMap<ClientId, Number>,
    /// Every entry, by its client.
    numbers: BTreeSet<(ClientId, Number)>,
}

impl StateidTable {
    pub(super) fn new(boot: [u8; 4]) -> Self {
        Self {
            boot,
            last: 0,
            entries: Default::default(),
            clients: Default::default(),
            files: Default::default(),
            delegations: Default::default(),
            contention: Contention::new(),
        }
    }

    pub(crate) fn holds_any(&self, client: ClientId) -> bool {
        self.clients.contains_key(&client)
    }

    pub(super) fn holds(&self, client: ClientId, file: &FileId) -> bool {
        self.numbers_of(client, file).next().is_some()
    }

    /// The number of `client`'s stateids for which the back end keeps a file open.
    pub(super) fn pins(&self, client: ClientId) -> usize {
        self.clients.get(&client).map_or(0, |holder| holder.pins)
    }

    /// The file of each of `client`'s stateids.
    pub(super) fn files_of(&self, client: ClientId) -> impl Iterator<Item = FileId> {
        let holder = self.clients.get(&client);
        let numbers = holder.into_iter().flat_map(|holder| &holder.numbers);
        numbers.map(|number| self.entries[number].file)
    }

    /// What `client` would be allowed to reclaim after a restart.
    pub(super) fn reclaim_level(&self, client: ClientId) -> ReclaimLevel {
        match self.clients.get(&client) {
            None => ReclaimLevel::Nothing,
            // The client may believe that it still has what was revoked (§8.4.3).
            Some(holder) if holder.revoked > 0 => ReclaimLevel::Nothing,
            Some(holder) if holder.denying_opens + holder.lockers.len() > 0 => ReclaimLevel::Locks,
            Some(holder) if holder.delegations > 0 => ReclaimLevel::Delegations,
            Some(_) => ReclaimLevel::Opens,
        }
    }

    /// TEST_STATEID.
    pub(crate) fn test(&self, client: ClientId, stateid: Stateid) -> Result {
        self.find_anywhere(client, stateid).map(|_| ())
    }

    /// Checks that `stateid` is of a kind that can be freed. For a lock stateid, returns its file
    /// and its owner, who must have no lock left there. For a revoked delegation, returns `None`.
    pub(super) fn check_free(
        &self,
        client: ClientId,
        stateid: Stateid,
    ) -> Result<Option<(FileId, LockOwner)>> {
        let entry = match self.find_anywhere(client, stateid) {
            Err(Error::Revoked) => return Ok(None),
            found => found?.1,
        };
        let owner = entry.lock_owner().ok_or(Error::LocksHeld)?;
        Ok(Some((entry.file, owner)))
    }

    /// Removes a stateid that holds nothing.
    pub(super) fn free(&mut self, client: ClientId, stateid: Stateid) -> Result {
        self.check_free(client, stateid)?;
        self.remove(number(stateid));
        Ok(())
    }

    /// Removes all the entries that `client` has for `file`.
    #[must_use]
    pub(super) fn remove_all(&mut self, client: ClientId, file: &FileId) -> Vec<Entry> {
        let numbers: Vec<_> = self.numbers_of(client, file).collect();
        numbers
            .into_iter()
            .map(|number| self.remove(number))
            .collect()
    }

    /// Validates a stateid as §8.2.4 says, except for which file it belongs to.
    fn find_anywhere(&self, client: ClientId, stateid: Stateid) -> Result<(Number, &Entry)> {
        let number = number(stateid);
        let entry = self.entries.get(&number).ok_or(Error::BadStateid)?;
        if !stateid.other.starts_with(&self.boot) || entry.client.id != client {
            return Err(Error::BadStateid);
        }
        if matches!(entry.kind, Kind::Revoked) {
            return Err(Error::Revoked);
        }
        // A seqid of zero means the current one.
        if stateid.seqid == 0 {
            return Ok((number, entry));
        }
        match stateid.seqid.wrapping_sub(entry.seqid).cast_signed() {
            0 => Ok((number, entry)),
            ..0 => Err(Error::OldStateid),
            1.. => Err(Error::BadStateid),
        }
    }

    fn find(&self, at: StateidLookup) -> Result<(Number, &Entry)> {
        let (number, entry) = self.find_anywhere(at.client, at.stateid)?;
        if entry.file != at.file {
            return Err(Error::BadStateid);
        }
        Ok((number, entry))
    }

    fn stateid(&self, number: Number, seqid: u32) -> Stateid {
        let mut other = [0; 12];
        other[..4].copy_from_slice(&self.boot);
        other[4..].copy_from_slice(&number.to_be_bytes());
        Stateid { seqid, other }
    }

    /// Counts a change to an entry, and returns its new stateid.
    fn advance(&mut self, number: Number) -> Result<Stateid> {
        let entry = self.entries.get_mut(&number).ok_or(Error::BadStateid)?;
        entry.seqid = entry.seqid.checked_add(1).unwrap_or(1);
        let seqid = entry.seqid;
        Ok(self.stateid(number, seqid))
    }

    /// Checks that `client` may have one more stateid.
    pub(super) fn check_room(&self, client: &Client) -> Result {
        if client.lease.has_ended() {
            return Err(Error::Expired);
        }
        let holder = self.clients.get(&client.id);
        limits::CLIENT_STATEIDS.check(holder.map_or(0, |holder| holder.numbers.len()))?;
        Ok(limits::STATEIDS.check(self.entries.len())?)
    }

    fn add(&mut self, client: &Arc<Client>, file: FileId, kind: Kind) -> Number {
        self.last += 1;
        let entry = Entry {
            client: client.clone(),
            file,
            seqid: 0,
            kind,
        };
        self.attach(self.last, entry);
        self.last
    }

    fn remove(&mut self, number: Number) -> Entry {
        let entry = self.detach(number);
        if let Kind::Locks { open, .. } = entry.kind
            && let Some(Kind::Open(open)) = self.entries.get_mut(&open).map(|entry| &mut entry.kind)
        {
            open.lockers.remove(&number);
        }
        self.delegations.remove(&number);
        entry
    }

    fn attach(&mut self, number: Number, entry: Entry) {
        let client = entry.client.id;
        let id = entry.file;
        let holder = self.clients.entry(client).or_default();
        let file = self.files.entry(id).or_default();
        holder.numbers.insert(number);
        file.numbers.insert((client, number));
        if entry.pin().is_some() {
            file.pins.insert(number);
            holder.pins += 1;
        }
        match &entry.kind {
            Kind::Open(open) => {
                holder.opens.insert((id, open.owner.clone()), number);
                holder.denying_opens += usize::from(open.share.denies());
                file.shares.add(open.share);
            }
            Kind::Locks { owner, .. } => {
                holder.lockers.insert((id, owner.clone()), number);
            }
            Kind::Delegation(_) => {
                holder.delegations += 1;
                file.delegations.insert(client, number);
            }
            Kind::Revoked => {
                holder.revoked += 1;
                entry.client.set_has_revoked(true);
            }
        }
        self.entries.insert(number, entry);
    }

    fn detach(&mut self, number: Number) -> Entry {
        let entry = self.entries.remove(&number).expect("it was just found");
        let client = entry.client.id;
        let id = entry.file;
        let holder = self.clients.get_mut(&client).expect("it was attached");
        let file = self.files.get_mut(&id).expect("it was attached");
        holder.numbers.remove(&number);
        file.numbers.remove(&(client, number));
        if file.pins.remove(&number) {
            holder.pins -= 1;
        }
        match &entry.kind {
            Kind::Open(open) => {
                holder.opens.remove(&(id, open.owner.clone()));
                holder.denying_opens -= usize::from(open.share.denies());
                file.shares.subtract(open.share);
            }
            Kind::Locks { owner, .. } => {
                holder.lockers.remove(&(id, owner.clone()));
            }
            Kind::Delegation(_) => {
                holder.delegations -= 1;
                file.delegations.remove(&client);
            }
            Kind::Revoked => {
                holder.revoked -= 1;
                entry.client.set_has_revoked(holder.revoked > 0);
            }
        }
        if holder.numbers.is_empty() {
            self.clients.remove(&client);
        }
        self.forget_if_unused(&id);
        entry
    }

    fn forget_if_unused(&mut self, id: &FileId) {
        let file = &self.files[id];
        if file.numbers.is_empty() && file.reservations == 0 {
            self.files.remove(id);
        }
    }

    fn numbers_of(&self, client: ClientId, file: &FileId) -> impl Iterator<Item = Number> {
        let file = self.files.get(file).into_iter();
        let own =
            file.flat_map(move |file| file.numbers.range((client, 0)..=(client, Number::MAX)));
        own.map(|&(_, number)| number)
    }
}

/// A stateid to look up, with the client and the file that it must belong to.
#[derive(Clone, Copy)]
pub(crate) struct StateidLookup {
    pub(crate) client: ClientId,
    pub(crate) file: FileId,
    pub(crate) stateid: Stateid,
}

fn number(stateid: Stateid) -> Number {
    let [_, _, _, _, number @ ..] = stateid.other;
    Number::from_be_bytes(number)
}
