//! Byte-range locks (RFC 5661 §9.1 to §9.6).
//!
//! Each lock is kept twice: here, to name its owner to whoever it denies, and by the back end, so
//! that it holds against local processes. One mutex per file keeps the two in step. The back end
//! has one holder for each file, with the locks of all owners merged: a local file can be watched
//! for opens only while the server has it open just once.
//!
//! A denied client polls, Linux as seldom as every 30 s once it expects CB_NOTIFY_LOCK. So one that
//! waits for another client is told when that lets go. Nothing tells us when a local process does,
//! so one that waits for that is told to ask again after a moment.

mod ranges;

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use flitfs_fs::{ByteRange, Lock, Result, Watch};
use flitfs_nfs::v4::{ClientId, Handle};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use self::ranges::Ranges;
use super::clients::Client;
use super::limits::{self, Limit};
use super::lock;
use super::steward::Job;
use crate::export::LockHolder;
use crate::v4::Reply;

/// What the locks of all files share.
pub(super) struct Locking {
    ranges: AtomicUsize,
    client_holders: Limit,
    waiters: Arc<Semaphore>,
    jobs: mpsc::UnboundedSender<Job>,
}

/// What one client has locked.
#[derive(Default)]
pub(super) struct LockCounts {
    ranges: AtomicUsize,
    /// Owners that have a range, each counted for each file.
    holders: AtomicUsize,
}

impl LockCounts {
    pub(super) fn any(&self) -> bool {
        self.ranges.load(Relaxed) > 0
    }
}

#[derive(Default)]
pub(super) struct FileLocks(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// By the number of their stateid. An owner without a range is left out.
    held: BTreeMap<u64, Held>,
    holder: LockHolder,
    /// Tells when a local process opens the file. It lasts while a courtesy client has a lock.
    watch: Option<Watch>,
    waiters: VecDeque<Waiter>,
}

struct Held {
    client: Arc<Client>,
    owner: Owner,
    ranges: Ranges,
}

#[derive(Clone, Eq, PartialEq)]
pub(super) struct Owner {
    pub(super) client: ClientId,
    pub(super) name: Arc<[u8]>,
}

/// An owner that was denied a lock and means to ask again.
pub(super) struct Waiter {
    pub(super) owner: Owner,
    pub(super) file: Handle,
    wanted: Lock,
    _permit: OwnedSemaphorePermit,
}

/// A lock that is in the way, and its owner unless that is a local process.
pub(super) struct Conflict(pub(super) Lock, pub(super) Option<Owner>);

/// One owner's locks on one file, which last until this is dropped.
pub(super) struct Locker {
    locking: Arc<Locking>,
    file: Arc<FileLocks>,
    number: u64,
    client: Arc<Client>,
    owner: Owner,
}

impl Locking {
    pub(super) fn new(jobs: mpsc::UnboundedSender<Job>) -> Self {
        Self {
            ranges: 0.into(),
            client_holders: Limit::client_lock_holders(),
            waiters: Arc::new(Semaphore::new(WAITERS_MAX)),
            jobs,
        }
    }

    fn notify(&self, waiter: Waiter, after: Duration) {
        // It fails only once the server has stopped.
        let _ = self.jobs.send(Job::Notify(waiter, after));
    }
}

impl FileLocks {
    /// LOCKT. `test` asks the back end, through the file's holder if the owner has a lock.
    pub(super) fn test(
        &self,
        owner: &Owner,
        wanted: Lock,
        test: impl FnOnce(Option<&LockHolder>) -> Result<Option<Lock>>,
    ) -> Result<Option<Conflict>> {
        let table = lock(&self.0);
        if let Some(conflict) = table.conflict(owner, wanted) {
            return Ok(Some(conflict));
        }
        let has_lock = table.held.values().any(|held| held.owner == *owner);
        Ok(test(has_lock.then_some(&table.holder))?.map(|lock| Conflict(lock, None)))
    }

    /// The clients whose locks keep `owner` from having `wanted`.
    pub(super) fn blockers(&self, owner: &Owner, wanted: Lock) -> Vec<Arc<Client>> {
        self.clients(|held| held.blocks(owner, wanted))
    }

    pub(super) fn courtesy_clients(&self) -> Vec<Arc<Client>> {
        self.clients(|held| held.client.is_courtesy())
    }

    fn clients(&self, matches: impl Fn(&Held) -> bool) -> Vec<Arc<Client>> {
        let table = lock(&self.0);
        let held = table.held.values().filter(|held| matches(held));
        held.map(|held| held.client.clone()).collect()
    }

    /// Has [`Job::Opened`] posted when a local process opens the file, if a courtesy client has a
    /// lock on it. Returns false if one may have it open already.
    ///
    /// Those who wait for such a lock are told to ask again.
    pub(super) fn watch_opens(self: &Arc<Self>, locking: &Locking) -> bool {
        let mut table = lock(&self.0);
        if !table.has_courtesy_client() {
            return true;
        }
        table.wake(locking);
        if table.watch.is_none() {
            let (file, jobs) = (Arc::downgrade(self), locking.jobs.clone());
            let on_open = move || _ = jobs.send(Job::Opened(file));
            table.watch = table.holder.watch_opens(on_open);
        }
        table.watch.is_some()
    }

    /// Lets a local process that is opening the file go on.
    pub(super) fn unwatch(&self) {
        lock(&self.0).watch = None;
    }

    pub(super) fn unwatch_if_needless(&self) {
        lock(&self.0).unwatch_if_needless();
    }
}

impl Held {
    fn blocks(&self, owner: &Owner, wanted: Lock) -> bool {
        self.owner != *owner && self.ranges.conflict(wanted).is_some()
    }
}

impl Table {
    fn conflict(&self, owner: &Owner, wanted: Lock) -> Option<Conflict> {
        let mut others = self.held.values().filter(|held| held.owner != *owner);
        others.find_map(|it| {
            Some(Conflict(
                it.ranges.conflict(wanted)?,
                Some(it.owner.clone()),
            ))
        })
    }

    fn has_courtesy_client(&self) -> bool {
        self.held.values().any(|held| held.client.is_courtesy())
    }

    fn unwatch_if_needless(&mut self) {
        if self.watch.is_some() && !self.has_courtesy_client() {
            self.watch = None;
        }
    }

    /// Unlocks in the back end what the owner `number` has of `range` and no other owner shares.
    fn release(&self, number: u64, range: ByteRange) -> Result<()> {
        if self.held.len() == 1 {
            return self.holder.unlock(range);
        }
        for own in self.held[&number].ranges.within(range) {
            let mut unshared = Ranges::default();
            unshared.set(own);
            let others = self.held.iter().filter(|&(&other, _)| other != number);
            for shared in others.flat_map(|(_, held)| held.ranges.within(own.range)) {
                unshared.clear(shared.range);
            }
            for lock in unshared.iter() {
                self.holder.unlock(lock.range)?;
            }
        }
        Ok(())
    }

    /// Tells the waiters that have nobody in their way but courtesy clients to ask again.
    fn wake(&mut self, locking: &Locking) {
        for waiter in std::mem::take(&mut self.waiters) {
            let mut live = self.held.values().filter(|it| !it.client.is_courtesy());
            if live.any(|held| held.blocks(&waiter.owner, waiter.wanted)) {
                self.waiters.push_back(waiter);
            } else {
                locking.notify(waiter, Duration::ZERO);
            }
        }
    }
}

impl Locker {
    pub(super) fn new(
        locking: &Arc<Locking>,
        file: Arc<FileLocks>,
        number: u64,
        client: &Arc<Client>,
        name: Arc<[u8]>,
    ) -> Self {
        Self {
            locking: locking.clone(),
            file,
            number,
            client: client.clone(),
            owner: Owner {
                client: client.id,
                name,
            },
        }
    }

    pub(super) fn number(&self) -> u64 {
        self.number
    }

    pub(super) fn name(&self) -> &Arc<[u8]> {
        &self.owner.name
    }

    pub(super) fn blockers(&self, wanted: Lock) -> Vec<Arc<Client>> {
        self.file.blockers(&self.owner, wanted)
    }

    pub(super) fn holds_any(&self) -> bool {
        lock(&self.file.0).held.contains_key(&self.number)
    }

    /// Takes `wanted`, through `take` in the back end, or returns what is in the way.
    /// With `waiting`, the file's handle, the owner is then told when to ask again.
    pub(super) fn lock(
        &self,
        wanted: Lock,
        waiting: Option<Handle>,
        take: impl FnOnce(&mut LockHolder, &mut dyn Iterator<Item = Lock>) -> Result<Option<Lock>>,
    ) -> Reply<Option<Conflict>> {
        let mut table = lock(&self.file.0);
        (table.waiters).retain(|it| it.owner != self.owner || it.wanted != wanted);
        let conflict = match table.conflict(&self.owner, wanted) {
            Some(conflict) => conflict,
            None => {
                self.check_room()?;
                if !table.held.contains_key(&self.number) {
                    let holders = self.client.locks.holders.load(Relaxed);
                    self.locking.client_holders.check(holders)?;
                }
                let Table { held, holder, .. } = &mut *table;
                let local = take(holder, &mut held.values().flat_map(|it| it.ranges.iter()));
                self.change(&mut table, |ranges| {
                    if let Ok(None) = local {
                        ranges.set(wanted);
                    }
                });
                let Some(local) = local? else {
                    // It may have replaced an exclusive lock.
                    table.wake(&self.locking);
                    return Ok(None);
                };
                Conflict(local, None)
            }
        };
        if let Some(file) = waiting {
            self.wait(&mut table, file, wanted, &conflict);
        }
        Ok(Some(conflict))
    }

    /// Past the limits an owner is not told, and falls back on polling.
    fn wait(&self, table: &mut Table, file: Handle, wanted: Lock, conflict: &Conflict) {
        if table.waiters.len() == FILE_WAITERS_MAX {
            table.waiters.pop_front();
        }
        let Ok(permit) = self.locking.waiters.clone().try_acquire_owned() else {
            return;
        };
        let waiter = Waiter {
            owner: self.owner.clone(),
            file,
            wanted,
            _permit: permit,
        };
        match conflict {
            Conflict(_, Some(_)) => table.waiters.push_back(waiter),
            Conflict(_, None) => self.locking.notify(waiter, LOCAL_RETRY),
        }
    }

    pub(super) fn unlock(&self, range: ByteRange) -> Reply {
        let mut table = lock(&self.file.0);
        if let Some(held) = table.held.get(&self.number) {
            if held.ranges.would_split(range) {
                self.check_room()?;
            }
            table.release(self.number, range)?;
            self.change(&mut table, |ranges| ranges.clear(range));
            table.wake(&self.locking);
        }
        Ok(())
    }

    fn check_room(&self) -> Result<(), Limit> {
        limits::CLIENT_RANGES.check(self.client.locks.ranges.load(Relaxed))?;
        limits::RANGES.check(self.locking.ranges.load(Relaxed))
    }

    /// Changes what the owner has, and the counts to match.
    fn change(&self, table: &mut Table, change: impl FnOnce(&mut Ranges)) {
        let mut held = table.held.remove(&self.number).unwrap_or_else(|| Held {
            client: self.client.clone(),
            owner: self.owner.clone(),
            ranges: Ranges::default(),
        });
        let before = held.ranges.len();
        change(&mut held.ranges);
        let (after, counts) = (held.ranges.len(), &self.client.locks);
        for ranges in [&self.locking.ranges, &counts.ranges] {
            ranges.fetch_add(after.wrapping_sub(before), Relaxed);
        }
        (counts.holders).fetch_add(after.min(1).wrapping_sub(before.min(1)), Relaxed);
        if after > 0 {
            table.held.insert(self.number, held);
        }
        if table.held.is_empty() {
            table.holder = LockHolder::default();
        }
        table.unwatch_if_needless();
    }
}

impl Drop for Locker {
    fn drop(&mut self) {
        let mut table = lock(&self.file.0);
        if table.held.contains_key(&self.number) {
            if let Err(error) = table.release(self.number, WHOLE_FILE) {
                tracing::warn!("cannot release a lock, which keeps local processes out: {error}");
            }
            self.change(&mut table, |ranges| *ranges = Ranges::default());
            table.wake(&self.locking);
        }
    }
}

const WHOLE_FILE: ByteRange = ByteRange {
    first: 0,
    last: u64::MAX,
};
const WAITERS_MAX: usize = 4096;
const FILE_WAITERS_MAX: usize = 512;
const LOCAL_RETRY: Duration = Duration::from_millis(100);
