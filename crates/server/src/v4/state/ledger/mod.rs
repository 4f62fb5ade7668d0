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
    /// The highest stake among the awaited clients.
    awaited: AtomicU8,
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
            awaited: highest(&awaited).into(),
            was_reclaimed: false.into(),
            book: Mutex::new(Book {
                awaited,
                present: HashMap::new(),
                started: now,
                grace,
            }),
        })
    }

    /// Holds a request back while a client with at least this much at stake may still reclaim.
    pub(super) fn make_way_for(&self, stake: Stake) -> Result<(), Status> {
        match self.awaited.load(SeqCst) >= stake as u8 {
            true => Err(Status::GRACE),
            false => Ok(()),
        }
    }

    /// A client may take new state only once it has finished reclaiming (§18.51.3).
    pub(super) fn check_complete(&self, client: &Client) -> Result<(), Status> {
        let is_complete = client.standing.is_complete.load(SeqCst);
        is_complete.then_some(()).ok_or(Status::GRACE)
    }

    /// Checks that `client` may reclaim something that takes this much of a stake.
    pub(super) fn check_reclaim(&self, client: &Client, stake: Stake) -> Result<(), Status> {
        match lock(&self.book).awaited.get(&client.name) {
            None => Err(Status::NO_GRACE),
            Some(record) if record.stake < stake => Err(Status::RECLAIM_BAD),
            Some(_) => {
                self.was_reclaimed.store(true, SeqCst);
                Ok(())
            }
        }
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
        if self.make_way_for(Stake::Opens).is_ok() {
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
        let (name, stake, lease) = (&client.name, held(), self.lease);
        let new = (stake != Stake::Nothing).then_some(Record { stake, lease });
        let old = book.present.remove(name).map(|(_, record)| record);
        if let Some(record) = new {
            book.present.insert(name.clone(), (client.id, record));
        }
        if new != old {
            if let (Some(store), Some(record)) = (&self.store, new)
                && let Err(error) = store.insert(&record.encode(name))
            {
                tracing::warn!("a client will lose its locks if the server restarts: {error}");
            }
            self.erase(name, old);
        }
        client.standing.recorded.store(stake as u8, SeqCst);
    }

    fn erase(&self, name: &Name, record: Option<Record>) {
        if let (Some(store), Some(record)) = (&self.store, record)
            && let Err(error) = store.remove(&record.encode(name))
        {
            tracing::error!("cannot remove a client's record from the state directory: {error}");
        }
    }

    fn publish(&self, book: &Book) {
        let stake = highest(&book.awaited);
        if self.awaited.swap(stake, SeqCst) != 0 && stake == 0 {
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

fn highest(records: &HashMap<Name, Record>) -> u8 {
    let stakes = records.values().map(|record| record.stake as u8);
    stakes.max().unwrap_or(0)
}

#[cfg(test)]
mod tests;
