//! The byte-range locks of one file, and those who wait for them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use flitfs_fs::{self as fs, ByteRange, Lock, LockKind, Watch};
use flitfs_nfs::v3::Handle;
use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit};

use super::ranges::LockRanges;
use super::{LockConflict, LockEvent, LockOwner, LockRequest, LockedFileRef};
use crate::export::{LockHolder, Object, RequestContext};
use crate::state::client::ClientId;
use crate::state::{Client, Result, limits};

/// Exclusive access to the locks of one file.
pub(in crate::state) struct FileLocksGuard<'a> {
    /// This must be dropped before `file_ref`, which takes the mutex to see whether any locks are
    /// left.
    table: OwnedMutexGuard<FileLocks>,
    file_ref: LockedFileRef<'a>,
}

#[derive(Default)]
pub(super) struct FileLocks {
    /// The locks of each owner. An owner without any is left out.
    held: BTreeMap<OwnerKey, OwnerLocks>,
    /// Reports when a local process opens the file. It lasts while a courtesy client has a lock.
    watch: Option<Watch>,
    /// Holds the locks of all owners in the back end.
    holder: LockHolder,
    waiters: VecDeque<LockWaiter>,
}

type OwnerKey = (ClientId, Arc<[u8]>);

struct OwnerLocks {
    owner: LockOwner,
    ranges: LockRanges,
    /// The last change to `ranges`, if it can be undone.
    grant: Option<Box<Grant>>,
}

/// A lock that was taken for an owner who may no longer want it.
struct Grant {
    lock: Lock,
    /// What the owner had of those bytes before.
    replaced: Vec<Lock>,
}

/// An owner that was denied a lock and means to ask again.
pub(in crate::state) struct LockWaiter {
    pub(in crate::state) owner: LockOwner,
    pub(in crate::state) file: Handle,
    wanted: Lock,
    _permit: OwnedSemaphorePermit,
}

impl<'a> FileLocksGuard<'a> {
    pub(super) fn new(table: OwnedMutexGuard<FileLocks>, file_ref: LockedFileRef<'a>) -> Self {
        Self { table, file_ref }
    }

    pub(in crate::state) fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    pub(in crate::state) fn has_lock(&self, owner: &LockOwner) -> bool {
        self.table.held.contains_key(&key(owner))
    }

    /// The locks of all the owners of `client`.
    pub(in crate::state) fn held_by(&self, client: ClientId) -> impl Iterator<Item = Lock> {
        let held = self.table.held.values();
        held.filter(move |held| held.owner.client.id == client)
            .flat_map(|held| held.ranges.iter())
    }

    pub(in crate::state) fn holds(&self, owner: &LockOwner, lock: Lock) -> bool {
        let held = self.table.held.get(&key(owner));
        held.is_some_and(|held| held.ranges.contains(lock))
    }

    pub(in crate::state) fn is_in_the_way(&self, holder: &LockOwner, wanted: Lock) -> bool {
        let held = self.table.held.get(&key(holder));
        held.is_some_and(|held| held.ranges.conflict(wanted).is_some())
    }

    /// Keeps the file from being delegated for as long as it has locks.
    pub(in crate::state) fn bar_delegations(&self) {
        let mut files = self.file_ref.locks.files.lock();
        let file = files.get_mut(&self.file_ref.id);
        file.expect("it has a reference").bars_delegations = true;
    }

    /// The clients whose locks keep `owner` from having `wanted`.
    pub(in crate::state) fn blockers(&self, owner: &LockOwner, wanted: Lock) -> Vec<Arc<Client>> {
        self.clients(|held| held.blocks(owner, wanted))
    }

    /// The clients that have a lock and may be evicted.
    pub(in crate::state) fn courtesy_clients(&self) -> Vec<Arc<Client>> {
        self.clients(|held| held.owner.client.lease.may_be_evicted())
    }

    /// A lock that is in the way of `wanted`, here or in the back end.
    pub(in crate::state) async fn test(
        &self,
        request_context: &RequestContext<'_>,
        file: &Object,
        owner: &LockOwner,
        wanted: Lock,
    ) -> fs::Result<Option<LockConflict>> {
        if let Some(conflict) = self.table.conflict(owner, wanted) {
            return Ok(Some(conflict));
        }
        let own = self.has_lock(owner).then_some(&self.table.holder);
        let local = request_context.test_lock(file, own, wanted).await?;
        Ok(local.map(|lock| LockConflict { lock, owner: None }))
    }

    /// Takes a lock, or returns what is in the way.
    pub(in crate::state) async fn lock(
        &mut self,
        owner: &LockOwner,
        request: &LockRequest<'_>,
    ) -> Result<Option<LockConflict>> {
        let wanted = request.wanted;
        let waiters = &mut self.table.waiters;
        waiters.retain(|waiter| waiter.owner != *owner || waiter.wanted != wanted);
        let conflict = match self.table.conflict(owner, wanted) {
            Some(conflict) => Some(conflict),
            None => self.lock_in_back_end(owner, request).await?,
        };
        if let Some(conflict) = &conflict
            && request.waits
        {
            let file = request.request_context.handle(&self.file_ref.id);
            self.add_waiter(owner, file, wanted, conflict);
        }
        Ok(conflict)
    }

    /// Like [`Self::lock`], but remembers what [`Self::undo_grant`] needs.
    pub(in crate::state) async fn grant(
        &mut self,
        owner: &LockOwner,
        request: &LockRequest<'_>,
    ) -> Result<Option<LockConflict>> {
        let lock = request.wanted;
        let held = self.table.held.get(&key(owner)).into_iter();
        let replaced = held.flat_map(|held| held.ranges.within(lock.range));
        let replaced = Vec::from_iter(replaced.take(REPLACED_MAX + 1));
        let conflict = self.lock(owner, request).await?;
        if conflict.is_none()
            && replaced.len() <= REPLACED_MAX
            && let Some(held) = self.table.held.get_mut(&key(owner))
        {
            held.grant = Some(Box::new(Grant { lock, replaced }));
        }
        Ok(conflict)
    }

    /// Undoes the grant of `lock`, except that a lock which it has made shared stays so.
    pub(in crate::state) async fn undo_grant(&mut self, owner: &LockOwner, lock: Lock) -> Result {
        let held = self.table.held.get_mut(&key(owner));
        let Some(grant) = held.and_then(|held| held.grant.take_if(|grant| grant.lock == lock))
        else {
            return Ok(());
        };
        let mut gained = LockRanges::default();
        gained.set(lock);
        for old in grant.replaced {
            gained.clear(old.range);
            if (old.kind, lock.kind) == (LockKind::Shared, LockKind::Exclusive) {
                self.table.holder.downgrade(old.range).await?;
                self.update_ranges(owner, |ranges| ranges.set(old)).await;
            }
        }
        for Lock { range, .. } in Vec::from_iter(gained.iter()) {
            self.unlock(owner, range).await?;
        }
        Ok(())
    }

    pub(in crate::state) async fn unlock(&mut self, owner: &LockOwner, range: ByteRange) -> Result {
        if let Some(held) = self.table.held.get(&key(owner)) {
            if held.ranges.would_split(range) {
                self.check_limits(owner)?;
            }
            self.table.unlock_unshared(owner, range).await?;
            self.update_ranges(owner, |ranges| ranges.clear(range))
                .await;
        }
        Ok(())
    }

    /// Frees all the locks of `owner`, even if the back end fails to.
    pub(in crate::state) async fn release_owner(&mut self, owner: &LockOwner) {
        if self.has_lock(owner) {
            if let Err(error) = self.table.unlock_unshared(owner, WHOLE_FILE).await {
                tracing::warn!("cannot release a lock, which keeps local processes out: {error}");
            }
            self.update_ranges(owner, |ranges| *ranges = LockRanges::default())
                .await;
        }
    }

    /// Frees the locks of all the owners of `client`, and forgets its waiters.
    pub(in crate::state) async fn release_client(&mut self, client: ClientId) {
        self.table
            .waiters
            .retain(|waiter| waiter.owner.client.id != client);
        let owners = self.table.held.values().map(|held| &held.owner);
        let owners: Vec<_> = owners
            .filter(|owner| owner.client.id == client)
            .cloned()
            .collect();
        for owner in owners {
            self.release_owner(&owner).await;
        }
    }

    /// If a courtesy client has a lock on the file, arranges for [`LockEvent::LocalOpen`] to be
    /// reported when a local process opens it. Returns false if a local process may have it open
    /// already.
    ///
    /// The waiters for a courtesy client's lock are told to ask again.
    pub(in crate::state) async fn watch_opens(&mut self) -> bool {
        if !self.table.has_courtesy_client() {
            return true;
        }
        self.notify_waiters();
        if self.table.watch.is_none() {
            let file = self.file_ref.id;
            let on_event = self.file_ref.locks.on_event.clone();
            let on_open = move || on_event(LockEvent::LocalOpen(file));
            self.table.watch = self.table.holder.watch_opens(on_open).await;
        }
        self.table.watch.is_some()
    }

    /// Lets a local process that is opening the file go on.
    pub(in crate::state) fn unwatch(&mut self) {
        self.table.watch = None;
    }

    pub(in crate::state) fn unwatch_if_needless(&mut self) {
        if self.table.watch.is_some() && !self.table.has_courtesy_client() {
            self.unwatch();
        }
    }

    fn clients(&self, matches: impl Fn(&OwnerLocks) -> bool) -> Vec<Arc<Client>> {
        let held = self.table.held.values().filter(|held| matches(held));
        held.map(|held| held.owner.client.clone()).collect()
    }

    /// Takes a lock that no client's lock conflicts with. Returns the lock of a local process if
    /// that is in the way.
    async fn lock_in_back_end(
        &mut self,
        owner: &LockOwner,
        request: &LockRequest<'_>,
    ) -> Result<Option<LockConflict>> {
        self.check_limits(owner)?;
        let LockRequest {
            request_context,
            file,
            wanted,
            ..
        } = *request;
        let FileLocks { held, holder, .. } = &mut *self.table;
        // The iterator is boxed, because otherwise the compiler cannot tell that the future is
        // `Send`.
        let held: Box<dyn Iterator<Item = Lock> + Send> =
            Box::new(held.values().flat_map(|held| held.ranges.iter()));
        let local = request_context.lock(file, holder, wanted, held).await;
        match local {
            Ok(None) => self.update_ranges(owner, |ranges| ranges.set(wanted)).await,
            _ => self.close_if_empty().await,
        }
        Ok(local?.map(|lock| LockConflict { lock, owner: None }))
    }

    /// Arranges for `owner` to be told when to ask again. Beyond the limits on waiters, some are
    /// not told, and fall back on polling.
    fn add_waiter(
        &mut self,
        owner: &LockOwner,
        file: Handle,
        wanted: Lock,
        conflict: &LockConflict,
    ) {
        let locks = self.file_ref.locks;
        let waiters = &mut self.table.waiters;
        if waiters.len() == FILE_WAITERS_MAX {
            waiters.pop_front();
        }
        let Ok(permit) = locks.waiters.clone().try_acquire_owned() else {
            return;
        };
        let waiter = LockWaiter {
            owner: owner.clone(),
            file,
            wanted,
            _permit: permit,
        };
        if conflict.owner.is_some() {
            waiters.push_back(waiter);
        } else {
            locks.post(LockEvent::NotifyWaiter(waiter, LOCAL_RETRY));
        }
    }

    /// Tells the waiters that have nobody in their way but courtesy clients to ask again.
    fn notify_waiters(&mut self) {
        let FileLocks { held, waiters, .. } = &mut *self.table;
        for waiter in std::mem::take(waiters) {
            let mut valid = held
                .values()
                .filter(|held| held.owner.client.lease.is_valid());
            if valid.any(|held| held.blocks(&waiter.owner, waiter.wanted)) {
                waiters.push_back(waiter);
            } else {
                self.file_ref
                    .locks
                    .post(LockEvent::NotifyWaiter(waiter, Duration::ZERO));
            }
        }
    }

    fn check_limits(&self, owner: &LockOwner) -> Result {
        limits::CLIENT_RANGES.check(owner.client.locks.ranges.load(Relaxed))?;
        Ok(limits::RANGES.check(self.file_ref.locks.ranges.load(Relaxed))?)
    }

    /// Changes the ranges of `owner`, and then updates the counts, the watch, the holder and the
    /// waiters.
    async fn update_ranges(&mut self, owner: &LockOwner, change: impl FnOnce(&mut LockRanges)) {
        let client = &owner.client.locks;
        let file = self.file_ref.id;
        let held = self.table.held.entry(key(owner)).or_insert_with(|| {
            client.add_owner(file);
            OwnerLocks {
                owner: owner.clone(),
                ranges: LockRanges::default(),
                grant: None,
            }
        });
        held.grant = None;
        let before = held.ranges.len();
        change(&mut held.ranges);
        let after = held.ranges.len();
        // The addition wraps, so it subtracts if there are fewer ranges than before.
        for ranges in [&self.file_ref.locks.ranges, &client.ranges] {
            ranges.fetch_add(after.wrapping_sub(before), Relaxed);
        }
        if after == 0 {
            self.table.held.remove(&key(owner));
            client.remove_owner(file);
        }
        self.unwatch_if_needless();
        self.close_if_empty().await;
        // Even a new lock can unblock a waiter, since it may have replaced an exclusive one.
        self.notify_waiters();
    }

    async fn close_if_empty(&mut self) {
        if self.is_empty() {
            std::mem::take(&mut self.table.holder).close().await;
        }
    }
}

impl OwnerLocks {
    fn blocks(&self, owner: &LockOwner, wanted: Lock) -> bool {
        self.owner != *owner && self.ranges.conflict(wanted).is_some()
    }
}

impl FileLocks {
    pub(super) fn is_empty(&self) -> bool {
        self.held.is_empty()
    }

    fn conflict(&self, owner: &LockOwner, wanted: Lock) -> Option<LockConflict> {
        let mut others = self.held.values().filter(|held| held.owner != *owner);
        others.find_map(|held| {
            Some(LockConflict {
                lock: held.ranges.conflict(wanted)?,
                owner: Some(held.owner.clone()),
            })
        })
    }

    fn has_courtesy_client(&self) -> bool {
        self.held
            .values()
            .any(|held| held.owner.client.lease.is_courtesy())
    }

    /// Unlocks in the back end those bytes of `range` that only `owner` has locked.
    async fn unlock_unshared(&self, owner: &LockOwner, range: ByteRange) -> fs::Result<()> {
        if self.held.len() == 1 {
            return self.holder.unlock(range).await;
        }
        for lock in self.unshared(owner, range) {
            self.holder.unlock(lock.range).await?;
        }
        Ok(())
    }

    fn unshared(&self, owner: &LockOwner, range: ByteRange) -> Vec<Lock> {
        let mut unshared = LockRanges::default();
        for own in self.held[&key(owner)].ranges.within(range) {
            unshared.set(own);
            let others = self.held.values().filter(|held| held.owner != *owner);
            for shared in others.flat_map(|held| held.ranges.within(own.range)) {
                unshared.clear(shared.range);
            }
        }
        unshared.iter().collect()
    }
}

fn key(owner: &LockOwner) -> OwnerKey {
    (owner.client.id, owner.name.clone())
}

const WHOLE_FILE: ByteRange = ByteRange {
    first: 0,
    last: u64::MAX,
};
/// A grant that replaces more locks than this is not remembered, and so cannot be undone.
const REPLACED_MAX: usize = 16;
const FILE_WAITERS_MAX: usize = 512;
/// How soon a waiter for a local process's lock is told to ask again.
const LOCAL_RETRY: Duration = Duration::from_millis(100);
