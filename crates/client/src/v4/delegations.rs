//! The client's record of its delegations (RFC 8881 §10.4). It makes no calls: a delegation that is
//! to be returned goes into a queue, which the lease works off.
//!
//! A delegation is trusted only while a recall would reach us in time. When that is in doubt, all
//! are returned, which costs less than finding out what became of each.
//!
//! The reply to an OPEN may be overtaken by the recall of its delegation, by the return of the same
//! delegation from an earlier OPEN, or by the loss of the backchannel. So a [`Checkpoint`] is taken
//! before the OPEN is sent, and the delegation is checked against what has happened since.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use flitfs_nfs::v4::Stateid;
use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::{Notify, OnceCell};

use crate::credential::Credential;
use crate::model::Handle;

#[derive(Debug, Default)]
pub(super) struct Delegations {
    table: Mutex<DelegationTable>,
    has_queued: Notify,
    /// The [`boot_time`], in nanoseconds, until which the server is sure to honour our lease.
    trusted_until: AtomicU64,
    /// Whether the last SEQUENCE reported a broken backchannel or revoked state.
    has_bad_status: AtomicBool,
}

#[derive(Debug, Default)]
struct DelegationTable {
    /// Every delegation that has not been returned yet.
    records: HashMap<StateidOther, Arc<DelegationRecord>>,
    to_return: VecDeque<Arc<DelegationRecord>>,
    /// The delegations that were returned last, the newest first.
    returned: VecDeque<StateidOther>,
    now: Checkpoint,
}

/// The part of a stateid that stays the same.
type StateidOther = [u8; 12];

/// How many delegations had been returned at some time, and how often all had been given up.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Checkpoint {
    returns: u64,
    losses: u64,
}

/// A delegation as the server granted it.
#[derive(Debug)]
pub(super) struct Grant {
    pub(super) file: Handle,
    pub(super) stateid: Stateid,
    pub(super) epoch: u64,
    /// The user who opened the file, if that is known.
    pub(super) credential: Option<Credential>,
}

#[derive(Debug)]
pub(super) struct DelegationRecord {
    pub(super) grant: Grant,
    /// Set once the server has answered DELEGRETURN.
    pub(super) returned: OnceCell<()>,
    /// A server may grant the same delegation to several OPENs.
    holders: AtomicUsize,
    is_given_up: AtomicBool,
}

impl Delegations {
    /// The checkpoint for an OPEN that asks for a delegation, or `None` if it should not ask.
    pub(super) fn checkpoint(&self) -> Option<Checkpoint> {
        let table = self.table.lock();
        let may_ask = table.records.len() < HELD_MAX && !self.has_bad_status.load(SeqCst);
        may_ask.then_some(table.now)
    }

    /// Adds a holder to a delegation from an OPEN that was sent after `checkpoint`. If it may be
    /// void already, it is returned instead.
    pub(super) fn hold(
        &self,
        grant: Grant,
        checkpoint: Checkpoint,
    ) -> Option<Arc<DelegationRecord>> {
        let mut table = self.table.lock();
        let returns = (table.now.returns - checkpoint.returns) as usize;
        let mut returned_since = table.returned.iter().take(returns);
        let may_be_void = table.now.losses != checkpoint.losses
            || returns > table.returned.len()
            || returned_since.any(|other| *other == grant.stateid.other);
        let record = table.record(grant);
        if may_be_void || !self.is_held(&record) {
            self.queue(&mut table, &record);
            return None;
        }
        record.holders.fetch_add(1, SeqCst);
        Some(record)
    }

    pub(super) fn is_held(&self, record: &DelegationRecord) -> bool {
        // A late renewal gives everything up before it moves the time, so the time is read first.
        nanoseconds(boot_time()) < self.trusted_until.load(SeqCst)
            && !record.is_given_up.load(SeqCst)
    }

    /// Removes a holder. After the last, the delegation is returned.
    pub(super) fn release(&self, record: &Arc<DelegationRecord>) {
        let mut table = self.table.lock();
        if record.holders.fetch_sub(1, SeqCst) == 1 {
            self.queue(&mut table, record);
        }
    }

    /// Has a delegation returned, whoever holds it.
    pub(super) fn give_up(&self, record: &Arc<DelegationRecord>) {
        self.queue(&mut self.table.lock(), record);
    }

    /// Has a delegation returned that may be unknown so far. Returns false if there is no room to
    /// record it.
    pub(super) fn recall(&self, grant: Grant) -> bool {
        let mut table = self.table.lock();
        if table.records.len() >= RECORDS_MAX && !table.records.contains_key(&grant.stateid.other) {
            return false;
        }
        let record = table.record(grant);
        // Somebody is waiting for this one, so it goes ahead of those that were merely dropped.
        if !record.is_given_up.swap(true, SeqCst) {
            table.to_return.push_front(record);
            self.has_queued.notify_one();
        }
        true
    }

    /// Has every delegation returned, including those whose OPEN is still under way.
    pub(super) fn give_up_all(&self) {
        let mut table = self.table.lock();
        table.now.losses += 1;
        for record in table.all() {
            self.queue(&mut table, &record);
        }
    }

    /// Takes note of a SEQUENCE that was sent at the [`boot_time`] `sent`, and so has renewed the
    /// lease for one `period` from then.
    pub(super) fn note_renewal(&self, sent: Duration, period: Duration, has_bad_status: bool) {
        self.has_bad_status.store(has_bad_status, SeqCst);
        let has_lapsed = nanoseconds(boot_time()) >= self.trusted_until.load(SeqCst);
        if has_bad_status || has_lapsed {
            self.give_up_all();
        }
        self.trusted_until
            .fetch_max(trust_end(sent, period), SeqCst);
    }

    /// Takes note of the server's lease time, which may be shorter than was assumed so far.
    pub(super) fn shorten_trust(&self, period: Duration) {
        self.trusted_until
            .fetch_min(trust_end(boot_time(), period), SeqCst);
    }

    /// Waits for a delegation that is to be returned.
    pub(super) async fn next_to_return(&self) -> Arc<DelegationRecord> {
        loop {
            if let Some(record) = self.table.lock().to_return.pop_front() {
                return record;
            }
            self.has_queued.notified().await;
        }
    }

    /// Every delegation that has not been returned yet.
    pub(super) fn all(&self) -> Vec<Arc<DelegationRecord>> {
        self.table.lock().all()
    }

    /// Forgets a delegation that the server no longer has.
    pub(super) fn note_returned(&self, record: &DelegationRecord) {
        let other = record.grant.stateid.other;
        let mut table = self.table.lock();
        table.records.remove(&other);
        table.returned.truncate(RETURNED_MAX - 1);
        table.returned.push_front(other);
        table.now.returns += 1;
    }

    fn queue(&self, table: &mut DelegationTable, record: &Arc<DelegationRecord>) {
        if !record.is_given_up.swap(true, SeqCst) {
            table.to_return.push_back(record.clone());
            self.has_queued.notify_one();
        }
    }
}

impl DelegationTable {
    fn record(&mut self, grant: Grant) -> Arc<DelegationRecord> {
        let record = self.records.entry(grant.stateid.other).or_insert_with(|| {
            Arc::new(DelegationRecord {
                grant,
                returned: OnceCell::new(),
                holders: AtomicUsize::new(0),
                is_given_up: AtomicBool::new(false),
            })
        });
        record.clone()
    }

    fn all(&self) -> Vec<Arc<DelegationRecord>> {
        self.records.values().cloned().collect()
    }
}

/// The time since boot. Unlike an `Instant`, it goes on while the machine sleeps.
pub(super) fn boot_time() -> Duration {
    let time = clock_gettime(ClockId::Boottime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn trust_end(renewed: Duration, period: Duration) -> u64 {
    nanoseconds(renewed + TRUST_MAX.min(period * 3 / 4))
}

fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos() as u64
}

/// With this many delegations, the client asks for no more.
const HELD_MAX: usize = 16_384;
/// Leaves room for the OPENs under way, and for recalls of delegations that we never heard of.
pub(super) const RECORDS_MAX: usize = HELD_MAX + 1024;
const RETURNED_MAX: usize = 1024;
/// However long the lease, a server in user space can hold up a local writer only for Linux's
/// `lease-break-time`, which is 45 s.
const TRUST_MAX: Duration = Duration::from_secs(30);

#[cfg(test)]
mod tests;
