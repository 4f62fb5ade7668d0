//! The files in recent use, kept pinned so that finding one again costs no system call.

use std::sync::Arc;
use std::time::{Duration, Instant};

use flitfs_runtime::Share;
use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};

use super::disk::Disk;
use super::inode::{FileKey, Inode};
use super::quota;

/// Dropping a cached inode may close the last descriptor of a deleted file, which is slow, so
/// inodes are dropped only after the lock is released.
pub(super) struct InodeCache {
    slots: RwLock<HashMap<FileKey, CachedInode>>,
    /// Inodes that were evicted while a connection was using their descriptor for `sendfile`. They
    /// are kept here so that the event loop does not hold the last reference and close the file.
    in_sendfile: Mutex<Vec<Arc<Inode>>>,
    descriptors: Share,
}

#[derive(Clone)]
pub(super) struct CachedInode {
    pub(super) inode: Arc<Inode>,
    /// When the file was last seen to be in the export. Use renews this, so it also orders slots
    /// for eviction.
    pub(super) verified: Instant,
}

impl InodeCache {
    pub(super) fn new() -> Self {
        Self {
            slots: RwLock::default(),
            in_sendfile: Mutex::default(),
            descriptors: quota::cache_share(),
        }
    }

    /// Whether no file has been used lately.
    pub(super) fn is_empty(&self) -> bool {
        self.slots.read().is_empty() && self.in_sendfile.lock().is_empty()
    }

    pub(super) fn get(&self, key: FileKey) -> Option<CachedInode> {
        self.slots.read().get(&key).cloned()
    }

    /// Adds a file that was just found in the export, if there is room. Returns the inode to use,
    /// which may be one that was cached earlier.
    pub(super) fn insert(&self, inode: Arc<Inode>) -> Arc<Inode> {
        // Prefer the cached inode, which may have the file open. The exception is a file with hard
        // links in the lower layer of an overlay: a write changes only the link that was pinned, so
        // the latest must be used.
        let is_kept = |old: &Inode| old.id == inode.id && old.counts_links;
        if let Some(CachedInode { inode: old, .. }) = self.get(inode.key) {
            if is_kept(&old) {
                self.renew(inode.key);
                return old;
            }
            // The access checks carry over, because a local file system cannot reuse the id while
            // the old inode pins the file.
            if old.id == inode.id
                && !inode.volume.kind.is_remote()
                && inode.volume.is_same_device(&old.volume)
            {
                inode.access.take_over(&old.access);
            }
        }
        if !self.make_room(&inode) {
            self.remove(inode.key);
            return inode;
        }
        let slot = CachedInode {
            inode: inode.clone(),
            verified: Instant::now(),
        };
        let mut slots = self.slots.write();
        if let Some(rival) = slots.get(&inode.key).filter(|it| is_kept(&it.inode)) {
            return rival.inode.clone();
        }
        let _replaced = slots.insert(inode.key, slot);
        drop(slots);
        inode
    }

    /// Records that the cached file is still in the export.
    pub(super) fn renew(&self, key: FileKey) {
        if let Some(slot) = self.slots.write().get_mut(&key) {
            slot.verified = Instant::now();
        }
    }

    pub(super) fn remove(&self, key: FileKey) {
        let removed = self.slots.write().remove(&key);
        if let Some(slot) = removed.filter(|slot| slot.inode.may_be_in_sendfile()) {
            self.in_sendfile.lock().push(slot.inode);
        }
    }

    /// Evicts idle files, so that a deleted file frees its space and a mount can be unmounted.
    pub(super) fn sweep(&self) {
        let now = Instant::now();
        let is_idle = |slot: &CachedInode| now.duration_since(slot.verified) > IDLE_TIME_MAX;
        self.evict(None, |slot| {
            is_idle(slot) && !slot.inode.may_be_in_sendfile()
        });
        let returned: Vec<_> = self
            .in_sendfile
            .lock()
            .extract_if(.., |inode| !inode.may_be_in_sendfile())
            .collect();
        close(None, returned);
    }

    /// Evicts every file that is not in use. The caller is a job on `disk`.
    pub(super) fn empty(&self, disk: &Disk) {
        self.evict(Some(disk), CachedInode::is_unused);
    }

    /// Reserves the descriptors of `inode`, and returns whether it can be cached.
    fn make_room(&self, inode: &Inode) -> bool {
        let try_reserve = || {
            let reserve = || {
                let reserved = self.descriptors.try_reserve(inode.descriptors());
                reserved.map(|reserved| inode.reservation().get_or_init(|| reserved))
            };
            let has_slot = self.slots.read().len() < FILES_MAX;
            has_slot && inode.reservation().get().or_else(reserve).is_some()
        };
        try_reserve() || {
            self.evict_oldest(&inode.volume.disk);
            try_reserve()
        }
    }

    /// Evicting an eighth at once spreads the cost of finding the oldest.
    fn evict_oldest(&self, disk: &Disk) {
        let mut times: Vec<_> = self
            .slots
            .read()
            .values()
            .filter_map(|slot| slot.is_unused().then_some(slot.verified))
            .collect();
        if !times.is_empty() {
            let eighth = times.len() / 8;
            let (_, &mut limit, _) = times.select_nth_unstable(eighth);
            self.evict(Some(disk), |slot| {
                slot.is_unused() && slot.verified <= limit
            });
        }
    }

    fn evict(&self, own_disk: Option<&Disk>, condition: impl Fn(&CachedInode) -> bool) {
        let evicted = self
            .slots
            .write()
            .extract_if(|_, slot| condition(slot))
            .map(|(_, slot)| slot.inode)
            .collect();
        close(own_disk, evicted);
    }
}

impl CachedInode {
    /// Evicting a file that a call is using would free no descriptor.
    fn is_unused(&self) -> bool {
        Arc::strong_count(&self.inode) == 1 && !self.inode.may_be_in_sendfile()
    }
}

/// This thread closes the files that are on `own_disk`. Any other disk may hang, so its files go to
/// its own threads.
fn close(own_disk: Option<&Disk>, inodes: Vec<Arc<Inode>>) {
    let mut by_disk = HashMap::<_, Vec<_>>::default();
    for inode in inodes {
        let disk = Arc::as_ptr(&inode.volume.disk);
        by_disk.entry(disk).or_default().push(inode);
    }
    for inodes in by_disk.into_values() {
        let disk = inodes[0].volume.disk.clone();
        if own_disk.is_none_or(|own| !std::ptr::eq(own, &*disk)) {
            drop(disk.closer.close(inodes));
        }
    }
}

/// The most files that are cached, and the most that have unstable writes.
pub(super) const FILES_MAX: usize = 4096;
/// How long a descriptor is kept after its last use.
pub(super) const IDLE_TIME_MAX: Duration = Duration::from_secs(2);
