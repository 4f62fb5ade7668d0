//! The recovery records and the grace period, by the rules in the parent module.
//!
//! The table's lock is held while the disk is written, so the methods that take it run on the
//! writer thread. Calls read a [`GraceSummary`] of the table instead.

mod format;

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use flitfs_fs::{ClientRecords, FileId};
use parking_lot::Mutex;

use self::format::RecoveryRecord;
use super::late::{ReclaimConflicts, ReclaimDelays};
use crate::state::client::{Client, ClientId};
use crate::state::{ClientName, Error, ReclaimLevel, Result};

/// Storage for records that outlives the server.
pub(super) trait RecordStore: Send + Sync {
    fn load(&self) -> io::Result<Vec<Vec<u8>>>;
    fn insert(&self, record: &[u8]) -> io::Result<()>;
    fn remove(&self, record: &[u8]) -> io::Result<()>;
}

impl RecordStore for std::sync::Arc<ClientRecords> {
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

pub(super) struct RecoveryRecords {
    /// Without a store, nobody can reclaim.
    store: Option<Box<dyn RecordStore>>,
    lease: Duration,
    /// This lock is held while the store is written.
    table: Mutex<RecordTable>,
    /// The table's [`GraceSummary`], packed.
    summary: AtomicU32,
    /// Whether there was a reclaim since the last sweep.
    was_reclaimed: AtomicBool,
    delays: Mutex<ReclaimDelays>,
    conflicts: Mutex<ReclaimConflicts>,
}

struct RecordTable {
    /// The records from before the restart whose clients have not finished reclaiming.
    awaited: HashMap<ClientName, RecoveryRecord>,
    /// Whether the awaited clients are late, so that requests no longer wait for them.
    are_late: bool,
    /// The late clients whose records had to be removed from the disk.
    unrecorded: HashMap<ClientName, RecoveryRecord>,
    /// The records of the clients that have finished reclaiming.
    present: HashMap<ClientName, (ClientId, RecoveryRecord)>,
    started: Instant,
    grace: Duration,
}

/// What calls need to know of the table. It fits in one word, so that they see all of it change at
/// once.
struct GraceSummary {
    /// The highest level among the clients that requests wait for.
    blocking: u8,
    /// The highest level among the courtesy and late clients. A request does not wait for these,
    /// but removes their records.
    yielding: u8,
    has_late: bool,
}

impl RecoveryRecords {
    pub(super) fn open(
        store: Option<Box<dyn RecordStore>>,
        lease: Duration,
        now: Instant,
    ) -> io::Result<Self> {
        let awaited = match &store {
            Some(store) => load(store.as_ref())?,
            None => HashMap::new(),
        };
        // Clients go by the lease that they were given until they hear of the restart.
        let leases = awaited.values().map(|record| record.lease);
        let grace = leases.fold(lease, Duration::max);
        if !awaited.is_empty() {
            let count = awaited.len();
            let seconds = grace.as_secs();
            tracing::info!("{count} client(s) have up to {seconds} s to reclaim their state");
        }
        let table = RecordTable {
            awaited,
            are_late: false,
            unrecorded: HashMap::new(),
            present: HashMap::new(),
            started: now,
            grace,
        };
        Ok(Self {
            store,
            lease,
            summary: table.summary().pack().into(),
            table: Mutex::new(table),
            was_reclaimed: false.into(),
            delays: Mutex::default(),
            conflicts: Mutex::default(),
        })
    }

    pub(super) fn is_in_grace(&self) -> bool {
        let summary = self.summary();
        summary.blocking != 0 || summary.yielding != 0 || summary.has_late
    }

    pub(super) fn awaited(&self) -> Vec<ClientName> {
        self.table.lock().awaited.keys().cloned().collect()
    }

    /// Whether the client of this name may still reclaim.
    pub(super) fn awaits(&self, name: &ClientName) -> bool {
        let table = self.table.lock();
        [name, &name.without_server()]
            .into_iter()
            .any(|name| table.awaited.contains_key(name) || table.unrecorded.contains_key(name))
    }

    /// Whether a [`Self::sweep`] at `now` would leave the client of this name unable to reclaim.
    pub(super) fn is_out_of_time(&self, name: &ClientName, now: Instant) -> bool {
        if !self.awaits(name) {
            return true;
        }
        let table = self.table.lock();
        let mut delays = self.delays.lock();
        delays.forget_older(table.grace, now);
        now >= table.deadline(self.was_reclaimed.load(SeqCst)) && !delays.includes(name)
    }

    /// Fails while requests must wait for a client of at least this level. Otherwise returns
    /// whether courtesy or late clients of such a level have records, which [`Self::enforce_grace`]
    /// must remove.
    pub(super) fn check_grace(&self, level: ReclaimLevel) -> Result<bool> {
        let summary = self.summary();
        if summary.blocking >= level as u8 {
            return Err(Error::Grace);
        }
        Ok(summary.yielding >= level as u8)
    }

    pub(super) fn enforce_grace(&self, level: ReclaimLevel) -> Result {
        let mut table = self.table.lock();
        if self.check_grace(level)? {
            let table = &mut *table;
            for (name, record) in table.awaited.extract_if(|_, record| record.level >= level) {
                self.erase(&name, Some(record));
                if table.are_late {
                    table.unrecorded.insert(name, record);
                }
            }
            self.publish(table);
        }
        Ok(())
    }

    pub(super) fn note_conflict(&self, file: FileId, level: ReclaimLevel) {
        if self.summary().has_late {
            self.conflicts.lock().insert(file, level);
        }
    }

    pub(super) fn note_delay(&self, client: &Client, now: Instant) {
        if !client.recovery.is_complete() && self.is_in_grace() {
            self.delays.lock().note_client(&client.name, now);
        }
    }

    pub(super) fn note_pause(&self, now: Instant) {
        self.delays.lock().note_host(now);
    }

    /// Checks that `client` may reclaim state of this level on `file`.
    pub(super) fn check_reclaim(
        &self,
        client: &Client,
        file: &FileId,
        level: ReclaimLevel,
    ) -> Result {
        let mut table = self.table.lock();
        // A record of format 1 goes to the first client of its name that reclaims.
        let format_1 = client.name.without_server();
        let find = |name| table.awaited.get(name).or(table.unrecorded.get(name));
        let (name, old) = [&client.name, &format_1]
            .into_iter()
            .find_map(|name| Some((name, *find(name)?)))
            .filter(|_| !client.recovery.is_complete())
            .ok_or(Error::NoGrace)?;
        // The error is not `NO_GRACE`, after which Linux would give up its other files too.
        if old.level < level || self.conflicts.lock().collides(file, level) {
            return Err(Error::ReclaimBad);
        }
        if table.unrecorded.contains_key(name) {
            // Any open or I/O may have collided with a share reservation, and those collisions are
            // not noted.
            if level >= ReclaimLevel::Locks {
                return Err(Error::ReclaimBad);
            }
            return Ok(());
        }
        // From here on others must wait for this client, even after another restart.
        let new = RecoveryRecord {
            is_courtesy: false,
            ..old
        };
        if (&client.name, new) != (name, old) {
            self.insert(&client.name, Some(new));
            self.erase(name, table.awaited.remove(name));
            table.awaited.insert(client.name.clone(), new);
            self.publish(&table);
        }
        self.was_reclaimed.store(true, SeqCst);
        Ok(())
    }

    /// RECLAIM_COMPLETE. `held` returns the level of the state that the client holds.
    pub(super) fn complete(&self, client: &Client, held: impl FnOnce() -> ReclaimLevel) -> Result {
        client.recovery.complete()?;
        let mut table = self.table.lock();
        if let Some((name, record)) = table.awaited.remove_entry(&client.name) {
            table.present.insert(name, (client.id, record));
        }
        table.unrecorded.remove(&client.name);
        self.rewrite(&mut table, client, held);
        // A record of format 1 stays only if the same machine may yet reclaim with it over the
        // other transport.
        if !client.name.is_linux() {
            let format_1 = client.name.without_server();
            self.erase(&format_1, table.awaited.remove(&format_1));
            table.unrecorded.remove(&format_1);
        }
        self.publish(&table);
        Ok(())
    }

    /// Makes the record of `client` say exactly the level that `held` returns.
    pub(super) fn sync_record(&self, client: &Client, held: impl FnOnce() -> ReclaimLevel) {
        if client.recovery.is_complete() {
            self.rewrite(&mut self.table.lock(), client, held);
        }
    }

    /// Takes away the right to reclaim from a client that is gone.
    pub(super) fn remove(&self, client: &Client) {
        let mut table = self.table.lock();
        // A new instance of the client may have written a record under the same name by now.
        if matches!(table.present.get(&client.name), Some((id, _)) if *id == client.id) {
            let record = table.present.remove(&client.name).map(|(_, record)| record);
            self.erase(&client.name, record);
        }
        self.erase(&client.name, table.awaited.remove(&client.name));
        table.unrecorded.remove(&client.name);
        self.publish(&table);
    }

    /// Gives up on the clients whose time to reclaim is over.
    pub(super) fn sweep(&self, now: Instant) {
        if !self.is_in_grace() {
            return;
        }
        let table = &mut *self.table.lock();
        let RecordTable { started, grace, .. } = *table;
        let was_reclaimed = self.was_reclaimed.swap(false, SeqCst);
        self.delays.lock().forget_older(grace, now);
        if now < table.deadline(was_reclaimed) {
            return;
        }
        let is_over =
            |name: &ClientName, _: &mut RecoveryRecord| !self.delays.lock().includes(name);
        let mut count = table.unrecorded.extract_if(is_over).count();
        for (name, record) in table.awaited.extract_if(is_over) {
            self.erase(&name, Some(record));
            count += 1;
        }
        if count > 0 {
            tracing::warn!("{count} client(s) did not reclaim their state in time, and lose it");
        }
        if !table.are_late && !table.awaited.is_empty() && now >= started + grace * 2 {
            table.are_late = true;
            let count = table.awaited.len();
            tracing::warn!(
                "the reclaims of {count} client(s) are held up; \
                 from now on they lose the locks that other clients take"
            );
        }
        self.publish(table);
    }

    fn rewrite(
        &self,
        table: &mut RecordTable,
        client: &Client,
        held: impl FnOnce() -> ReclaimLevel,
    ) {
        // From here on a call that raises the level queues a rewrite behind this one, so no state
        // goes unrecorded.
        client.recovery.recorded.store(0, SeqCst);
        // This is set before the check below. So either the thread that ends the client sees it, or
        // we see that the client has ended.
        client.recovery.was_synced.store(true, SeqCst);
        if client.lease.has_ended() {
            return;
        }
        let name = &client.name;
        let level = held();
        let new = (level != ReclaimLevel::Nothing).then_some(RecoveryRecord {
            level,
            lease: self.lease,
            is_courtesy: client.lease.is_courtesy(),
        });
        let old = table.present.remove(name).map(|(_, record)| record);
        if let Some(record) = new {
            table.present.insert(name.clone(), (client.id, record));
        }
        if new != old {
            self.insert(name, new);
            self.erase(name, old);
        }
        client.recovery.recorded.store(level as u8, SeqCst);
    }

    fn insert(&self, name: &ClientName, record: Option<RecoveryRecord>) {
        if let (Some(store), Some(record)) = (&self.store, record)
            && let Err(error) = store.insert(&record.encode(name))
        {
            tracing::warn!("a client will lose its locks if the server restarts: {error}");
        }
    }

    fn erase(&self, name: &ClientName, record: Option<RecoveryRecord>) {
        if let (Some(store), Some(record)) = (&self.store, record)
            && let Err(error) = store.remove(&record.encode(name))
        {
            tracing::error!("cannot remove a client's record from the state directory: {error}");
        }
    }

    /// Shows calls the table's new summary.
    fn publish(&self, table: &RecordTable) {
        let was_in_grace = self.is_in_grace();
        self.summary.store(table.summary().pack(), SeqCst);
        if was_in_grace && !self.is_in_grace() {
            tracing::info!("the grace period is over");
            *self.delays.lock() = ReclaimDelays::default();
            *self.conflicts.lock() = ReclaimConflicts::default();
        }
    }

    fn summary(&self) -> GraceSummary {
        GraceSummary::unpack(self.summary.load(SeqCst))
    }
}

impl RecordTable {
    /// When the grace period ends. While reclaims keep coming, it can last up to twice as long.
    fn deadline(&self, was_reclaimed: bool) -> Instant {
        self.started + self.grace * if was_reclaimed { 2 } else { 1 }
    }

    fn summary(&self) -> GraceSummary {
        let highest = |yields: bool| {
            let records = self.awaited.values();
            let records = records.filter(|record| (self.are_late || record.is_courtesy) == yields);
            records.map(|record| record.level as u8).max().unwrap_or(0)
        };
        GraceSummary {
            blocking: highest(false),
            yielding: highest(true),
            has_late: self.are_late && self.awaited.len() + self.unrecorded.len() > 0,
        }
    }
}

impl GraceSummary {
    fn pack(self) -> u32 {
        u32::from_ne_bytes([self.blocking, self.yielding, self.has_late.into(), 0])
    }

    fn unpack(word: u32) -> Self {
        let [blocking, yielding, has_late, _] = word.to_ne_bytes();
        Self {
            blocking,
            yielding,
            has_late: has_late != 0,
        }
    }
}

/// Reads the records, and removes those that a crash left beside their replacement.
fn load(store: &dyn RecordStore) -> io::Result<HashMap<ClientName, RecoveryRecord>> {
    let mut records = HashMap::new();
    for bytes in store.load()? {
        let Some((name, record)) = RecoveryRecord::decode(&bytes) else {
            // The client of an unreadable record cannot reclaim now, so it must not be able to
            // after the next restart either.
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

#[cfg(test)]
mod tests;
