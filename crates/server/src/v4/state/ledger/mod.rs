//! Who may reclaim after a restart, and what must wait for them (RFC 5661 §8.4.2, §8.4.3).
//!
//! A client that holds state has a record on disk, which says how much is at [`Stake`]. The
//! records that a server finds when it starts are the clients that it awaits, and the grace period
//! lasts as long as there are any. Only requests that could collide with their reclaims wait.
//!
//! Two rules keep a reclaim from succeeding after somebody else could have had the lock:
//!
//! - A record is written before the state that it covers is reported to the client.
//! - A record is removed before its client's state is taken away, and before a grace period that
//!   its client missed is over.
//!
//! A courtesy client may reclaim too, but nobody waits for it: the first request that could collide
//! with its reclaim removes its record.
//!
//! Giving state up lowers a record too, but lazily, as that only spares the next server a wait.

mod record;

use std::collections::HashMap;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};
use std::time::{Duration, Instant};

use flitfs_fs::ClientRecords;
use flitfs_nfs::v4::{ClientId, Status};

use self::record::Record;
use super::clients::{Client, Name};
use super::lock;

/// The most that a client holds. Each kind may come with those before it. The numbers are on disk.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Stake {
    Nothing = 0,
    /// Opens that deny nothing. Only a share reservation can collide with them.
    Opens = 1,
    /// Delegations, under which it may have taken read locks by itself. Reading cannot collide.
    Delegations = 2,
    /// Byte-range locks or share reservations.
    Locks = 3,
}

/// Where records outlive the server.
pub(super) trait Store: Send + Sync {
    fn load(&self) -> io::Result<Vec<Vec<u8>>>;
    fn insert(&self, record: &[u8]) -> io::Result<()>;
    fn remove(&self, record: &[u8]) -> io::Result<()>;
}

impl Store for std::sync::Arc<ClientRecords> {
    fn load(&self) -> io::Result<Vec<Vec<u8>>> {
        ClientRecords::load(self)
    }

    fn insert(&self, record: &[u8]) -> io::Result<()> {
        ClientRecords::insert(self, record)
    }

    fn remove(&self, record: &[u8]) -> io::Result<()> {
        ClientRecords::remove(self, record)
    }
}

/// What the ledger knows of a client, where calls can read it without waiting for the disk.
#[derive(Default)]
pub(super) struct Standing {
    /// Whether it has sent RECLAIM_COMPLETE.
    is_complete: AtomicBool,
    /// The stake in its record.
    recorded: AtomicU8,
    /// The highest stake that it took since its record was last reviewed.
    recent: AtomicU8,
}

pub(super) struct Ledger {
    /// Without one, nobody can reclaim.
    store: Option<Box<dyn Store>>,
    lease: Duration,
    /// Held while the store is written.
    book: Mutex<Book>,
    /// The highest stake among the awaited clients whose leases had not run out.
    awaited: AtomicU8,
    /// The highest stake among the other awaited clients.
    awaited_courtesy: AtomicU8,
    /// Whether there was a reclaim since the last sweep.
    was_reclaimed: AtomicBool,
}

struct Book {
    awaited: HashMap<Name, Record>,
    /// The records of clients that are here.
    present: HashMap<Name, (ClientId, Record)>,
    started: Instant,
    grace: Duration,
}

impl Ledger {
    pub(super) fn open(
        store: Option<Box<dyn Store>>,
        lease: Duration,
        now: Instant,
    ) -> io::Result<Self> {
        let awaited = store.as_deref().map_or(Ok(HashMap::new()), load)?;
        // Clients go by the lease that they were given until they hear of the restart.
        let leases = awaited.values().map(|record| record.lease);
        let grace = leases.fold(lease, Duration::max);
        if !awaited.is_empty() {
            let (count, seconds) = (awaited.len(), grace.as_secs());
            tracing::info!("{count} NFSv4 client(s) have up to {seconds} s to reclaim their state");
        }
        Ok(Self {
            store,
            lease,
            awaited: highest(&awaited, false).into(),
            awaited_courtesy: highest(&awaited, true).into(),
            was_reclaimed: false.into(),
            book: Mutex::new(Book {
                awaited,
                present: HashMap::new(),
                started: now,
                grace,
            }),
        })
    }

    pub(super) fn is_in_grace(&self) -> bool {
        // Records move only from the first of these to the second, so this order misses none.
        self.awaited_courtesy.load(SeqCst) != 0 || self.awaited.load(SeqCst) != 0
    }

    /// Holds a request back while a client with at least this much at stake may still reclaim.
    /// During the grace period this may wait for the disk.
    pub(super) fn make_way_for(&self, stake: Stake) -> Result<(), Status> {
        let is_awaited = |highest: &AtomicU8| highest.load(SeqCst) >= stake as u8;
        // Records move only from the first of these to the second, so this order misses none.
        let has_courtesy_records = is_awaited(&self.awaited_courtesy);
        if is_awaited(&self.awaited) {
            return Err(Status::GRACE);
        }
        if has_courtesy_records {
            let mut book = lock(&self.book);
            // One of those clients may have begun to reclaim since.
            if is_awaited(&self.awaited) {
                return Err(Status::GRACE);
            }
            let collides = |_: &Name, it: &mut Record| it.is_courtesy && it.stake >= stake;
            for (name, record) in book.awaited.extract_if(collides) {
                self.erase(&name, Some(record));
            }
            self.publish(&book);
        }
        Ok(())
    }

    /// A client may take new state only once it has finished reclaiming (§18.51.3).
    pub(super) fn check_complete(&self, client: &Client) -> Result<(), Status> {
        let is_complete = client.standing.is_complete.load(SeqCst);
        is_complete.then_some(()).ok_or(Status::GRACE)
    }

    /// Checks that `client` may reclaim something that takes this much of a stake. This may wait
    /// for the disk.
    pub(super) fn check_reclaim(&self, client: &Client, stake: Stake) -> Result<(), Status> {
        let mut book = lock(&self.book);
        // A record of format 1 goes to the first client of its name that reclaims.
        let format_1 = client.name.without_server();
        let (name, old) = [&client.name, &format_1]
            .into_iter()
            .find_map(|name| Some((name, *book.awaited.get(name)?)))
            .filter(|_| !client.standing.is_complete.load(SeqCst))
            .ok_or(Status::NO_GRACE)?;
        if old.stake < stake {
            return Err(Status::RECLAIM_BAD);
        }
        // From here on others must wait for it, also after a further restart.
        let new = Record {
            is_courtesy: false,
            ..old
        };
        if (&client.name, new) != (name, old) {
            self.insert(&client.name, Some(new));
            self.erase(name, book.awaited.remove(name));
            book.awaited.insert(client.name.clone(), new);
            self.publish(&book);
        }
        self.was_reclaimed.store(true, SeqCst);
        Ok(())
    }

    /// RECLAIM_COMPLETE. `held` says what the client holds, here and below.
    pub(super) fn complete(
        &self,
        client: &Client,
        held: impl FnOnce() -> Stake,
    ) -> Result<(), Status> {
        if client.standing.is_complete.swap(true, SeqCst) {
            return Err(Status::COMPLETE_ALREADY);
        }
        let mut book = lock(&self.book);
        if let Some((name, record)) = book.awaited.remove_entry(&client.name) {
            book.present.insert(name, (client.id, record));
        }
        self.rewrite(&mut book, client, held);
        // A record of format 1 is left only for a namesake on the other transport to reclaim.
        if !client.name.may_have_namesake() {
            let format_1 = client.name.without_server();
            self.erase(&format_1, book.awaited.remove(&format_1));
        }
        self.publish(&book);
        Ok(())
    }

    /// Makes sure that state which `client` was just granted is covered by its record.
    pub(super) fn raise(&self, client: &Client, stake: Stake, held: impl FnOnce() -> Stake) {
        let standing = &client.standing;
        standing.recent.fetch_max(stake as u8, SeqCst);
        // Until it is complete, the record that it came back to covers all that it can have.
        if standing.is_complete.load(SeqCst) && standing.recorded.load(SeqCst) < stake as u8 {
            self.settle(client, held);
        }
    }

    /// Lowers the record of a client that has held less since the last review.
    pub(super) fn review(&self, client: &Client, held: impl Fn() -> Stake) {
        let standing = &client.standing;
        if !standing.is_complete.load(SeqCst) {
            return;
        }
        let used = standing.recent.swap(0, SeqCst).max(held() as u8);
        if used < standing.recorded.load(SeqCst) {
            self.settle(client, held);
        }
    }

    /// Makes the record of `client` say just what it holds.
    pub(super) fn settle(&self, client: &Client, held: impl FnOnce() -> Stake) {
        if client.standing.is_complete.load(SeqCst) {
            self.rewrite(&mut lock(&self.book), client, held);
        }
    }

    /// Takes away the right to reclaim from a client that is gone.
    pub(super) fn strike(&self, client: &Client) {
        let mut book = lock(&self.book);
        // Its successor may have written a record under the same name by now.
        if matches!(book.present.get(&client.name), Some((id, _)) if *id == client.id) {
            let record = book.present.remove(&client.name).map(|(_, record)| record);
            self.erase(&client.name, record);
        }
        self.erase(&client.name, book.awaited.remove(&client.name));
        self.publish(&book);
    }

    /// Ends the grace period if it is over. Steady reclaims can make it up to twice as long.
    pub(super) fn sweep(&self, now: Instant) {
        if !self.is_in_grace() {
            return;
        }
        let mut book = lock(&self.book);
        let periods = 1 + u32::from(self.was_reclaimed.swap(false, SeqCst));
        if now.duration_since(book.started) < book.grace * periods {
            return;
        }
        let count = book.awaited.len();
        tracing::warn!("{count} NFSv4 client(s) did not reclaim their state in time, and lose it");
        for (name, record) in book.awaited.drain() {
            self.erase(&name, Some(record));
        }
        self.publish(&book);
    }

    fn rewrite(&self, book: &mut Book, client: &Client, held: impl FnOnce() -> Stake) {
        // From here on `raise` waits for us, so `held` misses nothing that it lets through.
        client.standing.recorded.store(0, SeqCst);
        if client.is_gone() {
            return;
        }
        let (name, stake) = (&client.name, held());
        let new = (stake != Stake::Nothing).then_some(Record {
            stake,
            lease: self.lease,
            is_courtesy: client.is_courtesy(),
        });
        let old = book.present.remove(name).map(|(_, record)| record);
        if let Some(record) = new {
            book.present.insert(name.clone(), (client.id, record));
        }
        if new != old {
            self.insert(name, new);
            self.erase(name, old);
        }
        client.standing.recorded.store(stake as u8, SeqCst);
    }

    fn insert(&self, name: &Name, record: Option<Record>) {
        if let (Some(store), Some(record)) = (&self.store, record)
            && let Err(error) = store.insert(&record.encode(name))
        {
            tracing::warn!("a client will lose its locks if the server restarts: {error}");
        }
    }

    fn erase(&self, name: &Name, record: Option<Record>) {
        if let (Some(store), Some(record)) = (&self.store, record)
            && let Err(error) = store.remove(&record.encode(name))
        {
            tracing::error!("cannot remove a client's record from the state directory: {error}");
        }
    }

    fn publish(&self, book: &Book) {
        let was_in_grace = self.is_in_grace();
        self.awaited.store(highest(&book.awaited, false), SeqCst);
        let courtesy = highest(&book.awaited, true);
        self.awaited_courtesy.store(courtesy, SeqCst);
        if was_in_grace && !self.is_in_grace() {
            tracing::info!("the grace period is over");
        }
    }
}

/// Reads the records, and removes those that a crash left beside their replacement.
fn load(store: &dyn Store) -> io::Result<HashMap<Name, Record>> {
    let mut records = HashMap::new();
    for bytes in store.load()? {
        let Some((name, record)) = Record::decode(&bytes) else {
            // Its client cannot reclaim now, so it must not be able to after the next restart.
            store.remove(&bytes)?;
            continue;
        };
        let kept = records.entry(name.clone()).or_insert(record);
        if *kept != record {
            store.remove(&record.min(*kept).encode(&name))?;
            *kept = record.max(*kept);
        }
    }
    Ok(records)
}

fn highest(records: &HashMap<Name, Record>, is_courtesy: bool) -> u8 {
    let records = records.values().filter(|it| it.is_courtesy == is_courtesy);
    records.map(|it| it.stake as u8).max().unwrap_or(0)
}

#[cfg(test)]
mod tests;
