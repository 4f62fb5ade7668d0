//! What each stateid stands for (RFC 8881 §8.2).
//!
//! Each stateid has an [`StateidEntry`], which is also indexed by its client and by its file. Only
//! [`StateidTable::attach`] and [`StateidTable::detach`] update those indexes, so an entry is
//! changed by taking it out and putting it back.
//!
//! Nothing here does I/O or reads a clock. An entry that is removed goes to the caller, who
//! releases it after unlocking the table.

mod delegations;
mod inventory;
mod opens;
mod owners;
mod shares;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use flitfs_nfs::v4::Stateid;
use siphasher::sip::SipHasher24;

pub(crate) use self::delegations::NoDelegation;
use self::delegations::RecentRecalls;
pub(super) use self::delegations::{Delegation, Recall};
use self::opens::OpenState;
pub(crate) use self::opens::{AuthorizedFile, OpenRequest};
use self::owners::OwnerIndex;
pub(crate) use self::owners::{OwnerId, OwnerKind};
use self::shares::ShareCounts;
pub(crate) use self::shares::{IoKind, Share};
use super::client::{Client, ClientId};
use super::locks::LockOwner;
use super::{Error, ReclaimLevel, Result, limits};
use crate::export::{FileId, OpenFile};

pub(crate) struct StateidTable {
    /// The first bytes of every stateid, which differ for each run of the server.
    boot_id: [u8; 4],
    secret: SipHasher24,
    numbers_made: u64,
    entries: foldhash::HashMap<StateidNumber, StateidEntry>,
    clients: foldhash::HashMap<ClientId, ClientStateids>,
    files: foldhash::HashMap<FileId, FileStateids>,
    /// Every delegation that is not yet returned or freed, and when it was recalled.
    delegations: foldhash::HashMap<StateidNumber, Option<Instant>>,
    recent_recalls: RecentRecalls,
}

/// The last bytes of a stateid. They must not be guessed, because in NFSv4.0 a stateid is enough to
/// act as its client. The upper half is that of the client's ID, which cannot be guessed either,
/// and the lower half is random.
type StateidNumber = u64;

/// What one stateid stands for.
pub(super) struct StateidEntry {
    client: Arc<Client>,
    file: FileId,
    seqid: u32,
    kind: StateidKind,
}

enum StateidKind {
    Open(OpenState),
    /// The byte-range locks of one owner, taken through the open with this number.
    Locks {
        open: StateidNumber,
        owner: Arc<[u8]>,
    },
    Delegation(Delegation),
    /// A revoked delegation, which is kept until the client acknowledges the loss.
    Revoked,
}

impl StateidEntry {
    /// The lock owner, if this is a lock stateid.
    pub(super) fn lock_owner(&self) -> Option<LockOwner> {
        let StateidKind::Locks { owner, .. } = &self.kind else {
            return None;
        };
        Some(LockOwner::new(&self.client, owner.clone()))
    }

    /// Closes the entry's files, and ends its watch if it is a delegation.
    pub(super) async fn close(self) {
        match self.kind {
            StateidKind::Open(open) => AuthorizedFile::close_all([open.reader, open.writer]).await,
            StateidKind::Delegation(delegation) => delegation.close().await,
            StateidKind::Locks { .. } | StateidKind::Revoked => {}
        }
    }

    /// An open file of this entry that keeps the file alive even after its last name is removed.
    fn pin(&self) -> Option<&Arc<OpenFile>> {
        let candidates = match &self.kind {
            StateidKind::Open(open) => [open.reader.as_ref(), open.writer.as_ref()],
            StateidKind::Delegation(delegation) => [Some(&delegation.authorized), None],
            StateidKind::Locks { .. } | StateidKind::Revoked => return None,
        };
        candidates
            .into_iter()
            .flatten()
            .map(|authorized| &authorized.file)
            .find(|file| file.is_held())
    }
}

/// The index of one client's entries.
#[derive(Default)]
struct ClientStateids {
    numbers: foldhash::HashSet<StateidNumber>,
    opens: OwnerIndex,
    lock_stateids: OwnerIndex,
    denying_opens: usize,
    delegations: usize,
    revoked: usize,
    /// How many of the entries have an [`StateidEntry::pin`].
    pins: usize,
}

/// The index of one file's entries.
#[derive(Default)]
struct FileStateids {
    /// How many opens have reserved a share, and are not yet in the table.
    reservations: usize,
    shares: ShareCounts,
    /// The entries that have an [`StateidEntry::pin`].
    pins: BTreeSet<StateidNumber>,
    delegations: foldhash::HashMap<ClientId, StateidNumber>,
    /// Every entry, by its client.
    numbers: BTreeSet<(ClientId, StateidNumber)>,
}

impl StateidTable {
    pub(super) fn new(random: [u8; 20]) -> Self {
        let [secret @ .., _, _, _, _] = random;
        let [.., a, b, c, d] = random;
        Self {
            boot_id: [a, b, c, d],
            secret: SipHasher24::new_with_key(&secret),
            numbers_made: 0,
            entries: Default::default(),
            clients: Default::default(),
            files: Default::default(),
            delegations: Default::default(),
            recent_recalls: RecentRecalls::new(),
        }
    }

    pub(crate) fn holds_any(&self, client: ClientId) -> bool {
        self.clients.contains_key(&client)
    }

    /// Whether `stateid` starts as all those of this run of the server do.
    pub(crate) fn is_from_this_run(&self, stateid: Stateid) -> bool {
        stateid.other.starts_with(&self.boot_id)
    }

    /// The clients that first called from `host`, and have a stateid for `file`.
    pub(crate) fn holders_at(&self, host: IpAddr, file: &FileId) -> Vec<ClientId> {
        let file = self.files.get(file).into_iter();
        let mut holders: Vec<_> = file
            .flat_map(|file| &file.numbers)
            .filter(|(_, number)| self.entries[number].client.host == host)
            .map(|&(client, _)| client)
            .collect();
        holders.dedup();
        holders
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
            Some(holder) if holder.denying_opens > 0 || !holder.lock_stateids.is_empty() => {
                ReclaimLevel::Locks
            }
            Some(holder) if holder.delegations > 0 => ReclaimLevel::Delegations,
            Some(_) => ReclaimLevel::Opens,
        }
    }

    /// TEST_STATEID.
    pub(crate) fn test(&self, client: ClientId, stateid: Stateid) -> Result {
        self.find_in_any_file(client, stateid).map(|_| ())
    }

    /// Checks that `stateid` is of a kind that can be freed. For a lock stateid, returns its file
    /// and its owner, who must have no lock left there. For a revoked delegation, returns `None`.
    pub(super) fn check_free(
        &self,
        client: ClientId,
        stateid: Stateid,
    ) -> Result<Option<(FileId, LockOwner)>> {
        let entry = match self.find_in_any_file(client, stateid) {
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
    pub(super) fn remove_all(&mut self, client: ClientId, file: &FileId) -> Vec<StateidEntry> {
        let numbers: Vec<_> = self.numbers_of(client, file).collect();
        numbers
            .into_iter()
            .map(|number| self.remove(number))
            .collect()
    }

    /// Validates a stateid as §8.2.4 says, except for which file it belongs to.
    fn find_in_any_file(
        &self,
        client: ClientId,
        stateid: Stateid,
    ) -> Result<(StateidNumber, &StateidEntry)> {
        let number = number(stateid);
        let entry = self.entries.get(&number).ok_or(Error::BadStateid)?;
        if !self.is_from_this_run(stateid) || entry.client.id != client {
            return Err(Error::BadStateid);
        }
        if matches!(entry.kind, StateidKind::Revoked) {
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

    fn find(&self, lookup: StateidLookup) -> Result<(StateidNumber, &StateidEntry)> {
        let (number, entry) = self.find_in_any_file(lookup.client, lookup.stateid)?;
        if entry.file != lookup.file {
            return Err(Error::BadStateid);
        }
        Ok((number, entry))
    }

    fn stateid(&self, number: StateidNumber, seqid: u32) -> Stateid {
        let mut other = [0; 12];
        other[..4].copy_from_slice(&self.boot_id);
        other[4..].copy_from_slice(&number.to_be_bytes());
        Stateid { seqid, other }
    }

    /// Counts a change to an entry, and returns its new stateid.
    fn increment_seqid(&mut self, number: StateidNumber) -> Result<Stateid> {
        let entry = self.entries.get_mut(&number).ok_or(Error::BadStateid)?;
        entry.seqid = entry.seqid.checked_add(1).unwrap_or(1);
        let seqid = entry.seqid;
        Ok(self.stateid(number, seqid))
    }

    /// Checks that `client` may have one more stateid.
    pub(super) fn check_limits(&self, client: &Client) -> Result {
        if client.lease.has_ended() {
            return Err(Error::Expired);
        }
        let holder = self.clients.get(&client.id);
        limits::CLIENT_STATEIDS.check(holder.map_or(0, |holder| holder.numbers.len()))?;
        Ok(limits::STATEIDS.check(self.entries.len())?)
    }

    fn add(&mut self, client: &Arc<Client>, file: FileId, kind: StateidKind) -> StateidNumber {
        let number = self.new_number(client.id);
        let entry = StateidEntry {
            client: client.clone(),
            file,
            seqid: 0,
            kind,
        };
        self.attach(number, entry);
        number
    }

    fn new_number(&mut self, client: ClientId) -> StateidNumber {
        loop {
            self.numbers_made += 1;
            let random = self.secret.hash(&self.numbers_made.to_be_bytes());
            let number = (client & CLIENT_BITS) | (random & !CLIENT_BITS);
            if !self.entries.contains_key(&number) {
                return number;
            }
        }
    }

    fn remove(&mut self, number: StateidNumber) -> StateidEntry {
        let entry = self.detach(number);
        if let StateidKind::Locks { open, .. } = entry.kind
            && let Some(open) = self.open_mut(open)
        {
            open.lock_stateids.remove(&number);
        }
        self.delegations.remove(&number);
        entry
    }

    fn attach(&mut self, number: StateidNumber, entry: StateidEntry) {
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
            StateidKind::Open(open) => {
                holder.opens.insert(&open.owner, id, number);
                holder.denying_opens += usize::from(open.share.denies());
                file.shares.add(open.share);
            }
            StateidKind::Locks { owner, .. } => {
                holder.lock_stateids.insert(owner, id, number);
            }
            StateidKind::Delegation(_) => {
                holder.delegations += 1;
                file.delegations.insert(client, number);
            }
            StateidKind::Revoked => {
                holder.revoked += 1;
                entry.client.set_has_revoked(true);
            }
        }
        self.entries.insert(number, entry);
    }

    fn detach(&mut self, number: StateidNumber) -> StateidEntry {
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
            StateidKind::Open(open) => {
                holder.opens.remove(&open.owner, &id);
                holder.denying_opens -= usize::from(open.share.denies());
                file.shares.subtract(open.share);
            }
            StateidKind::Locks { owner, .. } => {
                holder.lock_stateids.remove(owner, &id);
            }
            StateidKind::Delegation(_) => {
                holder.delegations -= 1;
                file.delegations.remove(&client);
            }
            StateidKind::Revoked => {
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

    fn numbers_of(&self, client: ClientId, file: &FileId) -> impl Iterator<Item = StateidNumber> {
        let file = self.files.get(file).into_iter();
        let own = file.flat_map(move |file| {
            file.numbers
                .range((client, 0)..=(client, StateidNumber::MAX))
        });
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

/// Whether `stateid` has the part of `client`'s ID that all its stateids have. This can be asked
/// after the stateid has left the table.
pub(crate) fn may_be_stateid_of(client: ClientId, stateid: Stateid) -> bool {
    number(stateid) & CLIENT_BITS == client & CLIENT_BITS
}

fn number(stateid: Stateid) -> StateidNumber {
    let [_, _, _, _, number @ ..] = stateid.other;
    StateidNumber::from_be_bytes(number)
}

/// The bits of a [`StateidNumber`] that come from its client's ID.
const CLIENT_BITS: u64 = u64::MAX << 32;
