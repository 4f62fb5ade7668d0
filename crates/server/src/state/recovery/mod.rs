//! Who may reclaim after a restart, and what must wait for them (RFC 8881 §8.4.2, §8.4.3).
//!
//! A client that holds state has a record on disk, which gives its [`ReclaimLevel`]. A server
//! awaits the clients whose records it finds when it starts, and the grace period lasts as long as
//! any are awaited. Only requests that could collide with their reclaims have to wait.
//!
//! Two rules keep a reclaim from succeeding after somebody else could have had the lock:
//!
//! - A record is written before the state that it covers is reported to the client.
//! - A record is removed before its client's state is taken away, and before a grace period that
//!   its client missed is over.
//!
//! A courtesy client may reclaim too, but nobody waits for it. The first request that could collide
//! with its reclaims removes its record.
//!
//! Linux reclaims one file after another, so one stalled export keeps it from reclaiming in all the
//! others. A client's time to reclaim therefore starts again whenever the server holds it up. But
//! other clients wait for two grace periods at most, and a client that is still awaited then is
//! *late*. A request that could collide with a late client's reclaims removes its record from the
//! disk, because the next server could not tell which reclaims are safe. This server remembers the
//! collisions, and still grants the reclaims that have none (§8.4.2.1).
//!
//! When a client gives state up, its record is lowered too. That is done lazily, since it only
//! spares the next server a wait.
//!
//! One thread writes the records, in the order of the requests. A call that changes no record reads
//! only atomics, and so does not wait even if the disk has stalled.

mod late;
mod records;

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flitfs_fs::ClientRecords;
use flitfs_runtime::{Job, Workers};
use parking_lot::RwLock;

use self::records::{RecordStore, RecoveryRecords};
use super::stateids::StateidTable;
use super::{Client, ClientName, Error, ReclaimLevel, Result};
use crate::export::FileId;

/// The async front of [`RecoveryRecords`], which hands whatever may touch the disk to the writer
/// thread.
pub(crate) struct Recovery {
    records: Arc<RecoveryRecords>,
    /// The writer reads this to learn what a client holds at the moment that its record is written.
    stateids: Arc<RwLock<StateidTable>>,
    writer: Workers,
}

impl Recovery {
    /// Reads the records, on the calling thread.
    pub(super) fn open(
        store: Option<Arc<ClientRecords>>,
        stateids: Arc<RwLock<StateidTable>>,
        lease: Duration,
        now: Instant,
    ) -> io::Result<Self> {
        let store = store.map(|store| Box::new(store) as Box<dyn RecordStore>);
        Ok(Self {
            records: Arc::new(RecoveryRecords::open(store, lease, now)?),
            stateids,
            writer: Workers::new("flitfs-records", 1),
        })
    }

    /// This blocks while the records are being written, so it is only for the server's start.
    pub(super) fn awaited_nlm_clients(&self) -> Vec<ClientName> {
        let mut names = self.records.awaited();
        names.retain(|name| name.nlm_route().is_some());
        names
    }

    pub(crate) fn is_in_grace(&self) -> bool {
        self.records.is_in_grace()
    }

    /// Fails with [`Error::Grace`] while the server waits for a client of at least this level.
    /// Otherwise removes the records of courtesy and late clients of such a level, so that the
    /// request may go ahead.
    pub(crate) async fn enforce_grace(&self, level: ReclaimLevel) -> Result {
        if self.records.check_grace(level)? {
            self.run(move |records| records.enforce_grace(level))
                .await?;
        }
        Ok(())
    }

    /// A client may take new state only once it has finished reclaiming (§18.51.3).
    pub(crate) fn check_reclaim_complete(&self, client: &Client) -> Result {
        if !client.recovery.is_complete() {
            return Err(Error::Grace);
        }
        Ok(())
    }

    /// Checks that `client` may reclaim state of this level on `file`. A reclaim may wait for a
    /// long time, so callers check again once they have shut out the requests that could collide
    /// with it.
    pub(crate) fn check_reclaim(
        &self,
        client: &Arc<Client>,
        file: FileId,
        level: ReclaimLevel,
    ) -> Job<Result> {
        let client = client.clone();
        self.run(move |records| records.check_reclaim(&client, &file.in_back_end(), level))
    }

    /// Notes a new lock or share reservation on `file`, with which reclaims of at least this level
    /// could collide. Call this while still holding the file's mutex or the reservation, so that no
    /// reclaim slips in between.
    pub(crate) fn note_conflict(&self, file: FileId, level: ReclaimLevel) {
        self.records.note_conflict(file.in_back_end(), level);
    }

    /// Notes that the server keeps `client` waiting, which may hold its reclaims up.
    pub(crate) fn note_delay(&self, client: &Client, now: Instant) {
        self.records.note_delay(client, now);
    }

    /// Notes that the server is not reading the calls of some host.
    pub(super) fn note_pause(&self, now: Instant) {
        self.records.note_pause(now);
    }

    /// RECLAIM_COMPLETE.
    pub(crate) async fn complete(&self, client: &Arc<Client>) -> Result {
        if !self.is_in_grace() {
            client.recovery.complete()?;
            // The client keeps what it reclaimed before the grace period ran out, so its record
            // must cover that.
            self.raise_record(client, held_level(&self.stateids, client))
                .await;
            return Ok(());
        }
        let client = client.clone();
        let stateids = self.stateids.clone();
        self.run(move |records| records.complete(&client, || held_level(&stateids, &client)))
            .await
    }

    /// Lets a client that will send no RECLAIM_COMPLETE take new state at once, unless it has a
    /// record from before the restart.
    pub(crate) async fn complete_unless_awaited(&self, client: &Arc<Client>) {
        let name = client.name.clone();
        if !self.is_in_grace() || !self.run(move |records| records.awaits(&name)).await {
            // This fails only if the client is complete already.
            _ = self.complete(client).await;
        }
    }

    /// Makes sure that state which `client` was just granted is covered by its record.
    pub(crate) async fn raise_record(&self, client: &Arc<Client>, level: ReclaimLevel) {
        if client.recovery.must_raise(level) {
            self.sync_record(client).await;
        }
    }

    /// Lowers the record of a client that has held less than it says ever since the last review.
    pub(super) async fn review_record(&self, client: &Arc<Client>) {
        if client
            .recovery
            .may_lower(held_level(&self.stateids, client))
        {
            self.sync_record(client).await;
        }
    }

    /// Makes the record of `client` say exactly what it holds. The job runs even if it is dropped.
    pub(super) fn sync_record(&self, client: &Arc<Client>) -> Job<()> {
        let client = client.clone();
        let stateids = self.stateids.clone();
        self.run(move |records| records.sync_record(&client, || held_level(&stateids, &client)))
    }

    /// Removes the record of `client` until the next [`Self::sync_record`].
    pub(super) fn suspend_record(&self, client: &Arc<Client>) -> Job<()> {
        let client = client.clone();
        self.run(move |records| records.sync_record(&client, || ReclaimLevel::Nothing))
    }

    /// Starts to remove the record of a client that has ended.
    pub(super) fn remove_record(&self, client: &Arc<Client>) {
        if !self.is_in_grace() && !client.recovery.may_be_recorded() {
            _ = client.recovery.removed.set(());
            return;
        }
        let client = client.clone();
        drop(self.run(move |records| {
            records.remove(&client);
            _ = client.recovery.removed.set(());
        }));
    }

    /// Waits until `client` has ended and [`Self::remove_record`] has taken its record off the
    /// disk.
    pub(crate) async fn wait_until_removed(&self, client: &Client) {
        client.recovery.removed.wait().await;
    }

    /// Ends the grace period if it is over. The `unfinished` clients will send no RECLAIM_COMPLETE,
    /// so each is completed when its time is over, and keeps what it has reclaimed.
    pub(super) async fn sweep(&self, now: Instant, unfinished: Vec<Arc<Client>>) {
        if !self.is_in_grace() && unfinished.is_empty() {
            return;
        }
        let stateids = self.stateids.clone();
        let sweep = move |records: &RecoveryRecords| {
            for client in unfinished {
                if records.is_out_of_time(&client.name, now) {
                    _ = records.complete(&client, || held_level(&stateids, &client));
                }
            }
            records.sweep(now);
        };
        self.run(sweep).await;
    }

    /// Blocks until all records are written, or for `timeout`. Returns whether they are written.
    pub(super) fn flush(&self, timeout: Duration) -> bool {
        self.writer.wait_until_idle(timeout)
    }

    /// Simulates a state directory that does not answer, until the sender is dropped.
    #[cfg(test)]
    pub(super) fn stall(&self) -> std::sync::mpsc::Sender<()> {
        let (sender, receiver) = std::sync::mpsc::channel();
        drop(self.run(move |_| receiver.recv()));
        sender
    }

    fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&RecoveryRecords) -> T + Send + 'static,
    ) -> Job<T> {
        let records = self.records.clone();
        self.writer.run(move || work(&records))
    }
}

/// The level of the state that `client` holds now.
fn held_level(stateids: &RwLock<StateidTable>, client: &Client) -> ReclaimLevel {
    let level = stateids.read().reclaim_level(client.id);
    if !client.locks.holds_any() || client.has_revoked() {
        return level;
    }
    // An NLM client is awaited for the whole grace period, and readers need not wait that long.
    if client.name.nlm_route().is_some() {
        return level.max(ReclaimLevel::MAY_HAVE_LOCKS);
    }
    ReclaimLevel::Locks
}
