//! What each stateid stands for (RFC 5661 §8.2).
//!
//! All bookkeeping is in [`Holdings::attach`] and [`Holdings::detach`], so an entry is changed by
//! taking it out and putting it back. Nothing here does I/O or reads a clock: an entry that is
//! removed goes to the caller, who drops it after unlocking the table.

mod delegations;
mod opens;
mod shares;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use flitfs_fs::FileSystem;
use flitfs_nfs::v4::{ClientId, Stateid, Status};

use self::delegations::Contention;
pub(super) use self::delegations::{Delegation, Recall};
use self::opens::Open;
pub(super) use self::opens::{Grant, Opening};
pub(super) use self::shares::Share;
use self::shares::Shares;
use super::clients::Client;
use super::ledger::Stake;
use super::limits;
use super::locks::{FileLocks, Locker};
use crate::export::{FileId, OpenFile};
use crate::v4::Reply;

pub(super) struct Holdings<F: FileSystem> {
    /// Starts each stateid, and differs for each run of the server.
    boot: [u8; 4],
    last: Number,
    entries: foldhash::HashMap<Number, Entry<F>>,
    holders: foldhash::HashMap<ClientId, Holder>,
    files: foldhash::HashMap<FileId, File>,
    /// Every delegation that is not yet returned or freed, and when it was recalled.
    delegations: foldhash::HashMap<Number, Option<Instant>>,
    contention: Contention,
}

/// The rest of a stateid. It is never used twice, and is valid only in its own client's sessions.
type Number = u64;

pub(super) struct Entry<F: FileSystem> {
    client: Arc<Client>,
    file: FileId,
    /// 0 until the client has been told of it.
    seqid: u32,
    kind: Kind<F>,
}

enum Kind<F: FileSystem> {
    Open(Open<F>),
    Locks {
        open: Number,
        locker: Arc<Locker>,
    },
    Delegation(Delegation<F>),
    /// A delegation that was taken away, until the client acknowledges that.
    Revoked,
}

impl<F: FileSystem> Entry<F> {
    /// What keeps its file alive without a name, if anything does.
    fn pin(&self) -> Option<&Arc<OpenFile<F>>> {
        let grants = match &self.kind {
            Kind::Open(open) => [open.reader.as_ref(), open.writer.as_ref()],
            Kind::Delegation(delegation) => [Some(&delegation.grant), None],
            Kind::Locks { .. } | Kind::Revoked => return None,
        };
        let mut files = grants.into_iter().flatten().map(|grant| &grant.file);
        files.find(|file| file.is_held())
    }
}

/// One client's entries.
#[derive(Default)]
struct Holder {
    numbers: foldhash::HashSet<Number>,
    opens: HashMap<(FileId, Arc<[u8]>), Number>,
    lockers: HashMap<(FileId, Arc<[u8]>), Number>,
    denying_opens: usize,
    delegations: usize,
    revoked: usize,
    /// How many of them have an [`Entry::pin`].
    pins: usize,
}

/// One file's entries.
#[derive(Default)]
struct File {
    /// Entries, and opens that are under way.
    users: usize,
    shares: Shares,
    opens: BTreeSet<(ClientId, Number)>,
    /// The entries that have an [`Entry::pin`].
    pins: BTreeSet<Number>,
    delegations: foldhash::HashMap<ClientId, Number>,
    locks: Arc<FileLocks>,
}

impl<F: FileSystem> Holdings<F> {
    pub(super) fn new(boot: [u8; 4]) -> Self {
        Self {
            boot,
            last: 0,
            entries: Default::default(),
            holders: Default::default(),
            files: Default::default(),
            delegations: Default::default(),
            contention: Contention::new(),
        }
    }

    pub(super) fn holds_any(&self, client: ClientId) -> bool {
        self.holders.contains_key(&client)
    }

    /// Whether the back end keeps any file open for `client`.
    pub(super) fn has_pins(&self, client: ClientId) -> bool {
        self.holders.get(&client).is_some_and(|it| it.pins > 0)
    }

    /// The file of each of `client`'s lock owners.
    pub(super) fn locked_files(&self, client: ClientId) -> impl Iterator<Item = &FileId> {
        let holder = self.holders.get(&client).into_iter();
        holder.flat_map(|it| it.lockers.keys().map(|(file, _)| file))
    }

    /// What `client` would be allowed to reclaim after a restart.
    pub(super) fn stake(&self, client: ClientId) -> Stake {
        match self.holders.get(&client) {
            None => Stake::Nothing,
            // It may think that it holds more than it does (§8.4.3).
            Some(it) if it.revoked > 0 => Stake::Nothing,
            Some(it) if it.denying_opens + it.lockers.len() > 0 => Stake::Locks,
            Some(it) if it.delegations > 0 => Stake::Delegations,
            Some(_) => Stake::Opens,
        }
    }

    /// TEST_STATEID.
    pub(super) fn test(&self, client: ClientId, stateid: Stateid) -> Result<(), Status> {
        self.find_anywhere(client, stateid).map(|_| ())
    }

    /// The first half of FREE_STATEID: the locks that must be none, if it is a lock owner's.
    pub(super) fn check_free(
        &self,
        client: ClientId,
        stateid: Stateid,
    ) -> Result<Option<Arc<Locker>>, Status> {
        match self.find_anywhere(client, stateid) {
            Err(Status::DELEG_REVOKED) => Ok(None),
            found => match &found?.1.kind {
                Kind::Locks { locker, .. } => Ok(Some(locker.clone())),
                _ => Err(Status::LOCKS_HELD),
            },
        }
    }

    /// The second half. It fails if a LOCK has begun meanwhile.
    pub(super) fn free(&mut self, client: ClientId, stateid: Stateid) -> Result<Entry<F>, Status> {
        let locker = self.check_free(client, stateid)?;
        // Beside the entry's and this one, only a call that is using it has a reference.
        if locker.is_some_and(|locker| Arc::strong_count(&locker) > 2) {
            return Err(Status::DELAY);
        }
        Ok(self.remove(number(stateid)))
    }

    #[must_use]
    pub(super) fn release_client(&mut self, client: ClientId) -> Vec<Entry<F>> {
        let holder = self.holders.get(&client);
        let numbers: Vec<_> = holder.iter().flat_map(|it| &it.numbers).copied().collect();
        numbers.into_iter().map(|it| self.remove(it)).collect()
    }

    /// §8.2.4.
    fn find_anywhere(
        &self,
        client: ClientId,
        stateid: Stateid,
    ) -> Result<(Number, &Entry<F>), Status> {
        let number = number(stateid);
        let entry = (self.entries.get(&number))
            .filter(|entry| stateid.other.starts_with(&self.boot) && entry.client.id == client)
            .filter(|entry| entry.seqid != 0)
            .ok_or(Status::BAD_STATEID)?;
        match stateid.seqid.wrapping_sub(entry.seqid).cast_signed() {
            _ if matches!(entry.kind, Kind::Revoked) => Err(Status::DELEG_REVOKED),
            _ if stateid.seqid == 0 => Ok((number, entry)),
            0 => Ok((number, entry)),
            ..0 => Err(Status::OLD_STATEID),
            1.. => Err(Status::BAD_STATEID),
        }
    }

    fn find(&self, at: Cited) -> Result<(Number, &Entry<F>), Status> {
        let (number, entry) = self.find_anywhere(at.client, at.stateid)?;
        (entry.file == at.file)
            .then_some((number, entry))
            .ok_or(Status::BAD_STATEID)
    }

    fn stateid(&self, number: Number, seqid: u32) -> Stateid {
        let mut other = [0; 12];
        other[..4].copy_from_slice(&self.boot);
        other[4..].copy_from_slice(&number.to_be_bytes());
        Stateid { seqid, other }
    }

    /// Counts a change to an entry, and returns its stateid as it is now.
    fn advance(&mut self, number: Number) -> Result<Stateid, Status> {
        let entry = self.entries.get_mut(&number).ok_or(Status::BAD_STATEID)?;
        entry.seqid = entry.seqid.checked_add(1).unwrap_or(1);
        let seqid = entry.seqid;
        Ok(self.stateid(number, seqid))
    }

    pub(super) fn check_room(&self, client: &Client) -> Reply {
        if client.is_gone() {
            return Err(Status::EXPIRED.into());
        }
        let holder = self.holders.get(&client.id);
        limits::CLIENT_STATEIDS.check(holder.map_or(0, |it| it.numbers.len()))?;
        Ok(limits::STATEIDS.check(self.entries.len())?)
    }

    fn add(&mut self, client: &Arc<Client>, file: FileId, kind: Kind<F>) -> Number {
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

    fn remove(&mut self, number: Number) -> Entry<F> {
        let entry = self.detach(number);
        if let Kind::Locks { open, .. } = entry.kind
            && let Some(Kind::Open(open)) = self.entries.get_mut(&open).map(|it| &mut it.kind)
        {
            open.lockers.remove(&number);
        }
        self.delegations.remove(&number);
        entry
    }

    fn attach(&mut self, number: Number, entry: Entry<F>) {
        let (client, id) = (entry.client.id, entry.file);
        let holder = self.holders.entry(client).or_default();
        let file = self.files.entry(id).or_default();
        holder.numbers.insert(number);
        file.users += 1;
        file.pins.extend(entry.pin().map(|_| number));
        holder.pins += usize::from(entry.pin().is_some());
        match &entry.kind {
            Kind::Open(open) => {
                holder.opens.insert((id, open.owner.clone()), number);
                holder.denying_opens += usize::from(open.share.denies());
                file.opens.insert((client, number));
                file.shares.add(open.share);
            }
            Kind::Locks { locker, .. } => {
                holder.lockers.insert((id, locker.name().clone()), number);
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

    fn detach(&mut self, number: Number) -> Entry<F> {
        let entry = self.entries.remove(&number).expect("it was just found");
        let (client, id) = (entry.client.id, entry.file);
        let holder = self.holders.get_mut(&client).expect("it was attached");
        let file = self.files.get_mut(&id).expect("it was attached");
        holder.numbers.remove(&number);
        holder.pins -= usize::from(file.pins.remove(&number));
        match &entry.kind {
            Kind::Open(open) => {
                holder.opens.remove(&(id, open.owner.clone()));
                holder.denying_opens -= usize::from(open.share.denies());
                file.opens.remove(&(client, number));
                file.shares.subtract(open.share);
            }
            Kind::Locks { locker, .. } => {
                holder.lockers.remove(&(id, locker.name().clone()));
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
            self.holders.remove(&client);
        }
        self.leave(&id);
        entry
    }

    fn leave(&mut self, id: &FileId) {
        let file = self.files.get_mut(id).expect("it has a user");
        file.users -= 1;
        if file.users == 0 {
            self.files.remove(id);
        }
    }
}

/// A stateid as a call gives it: in a client's session, and for a file.
#[derive(Clone, Copy)]
pub(super) struct Cited {
    pub(super) client: ClientId,
    pub(super) file: FileId,
    pub(super) stateid: Stateid,
}

fn number(stateid: Stateid) -> Number {
    let [_, _, _, _, number @ ..] = stateid.other;
    Number::from_be_bytes(number)
}
