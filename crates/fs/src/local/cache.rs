//! The files in recent use, kept pinned so that finding one again costs no system call.

use std::collections::HashMap;
use std::sync::{Arc, RwLock};
use std::time::{Duration, Instant};

use super::inode::{Inode, Key};
use crate::lock::{read, write};

/// Dropping a slot may close the last descriptor of a deleted file, which is slow, so slots are
/// dropped only after the lock is let go.
pub(super) struct Cache {
    slots: RwLock<HashMap<Key, Slot>>,
    capacity: usize,
}

#[derive(Clone)]
pub(super) struct Slot {
    pub(super) inode: Arc<Inode>,
    /// When the file was last seen to be in the export. Use renews this, so it also orders slots
    /// for eviction.
    pub(super) verified: Instant,
}

impl Cache {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            slots: RwLock::default(),
            capacity,
        }
    }

    pub(super) fn get(&self, key: Key) -> Option<Slot> {
        read(&self.slots).get(&key).cloned()
    }

    /// Adds a file that was just found in the export, and returns the copy of it that is kept.
    pub(super) fn insert(&self, inode: Arc<Inode>) -> Arc<Inode> {
        let verified = Instant::now();
        let mut slots = write(&self.slots);
        // The old copy may have the file open. But if it has hard links in the lower layer of an
        // overlay, a write changes only the one that was pinned, so the latest must win.
        if let Some(slot) = slots.get(&inode.key)
            && slot.inode.id == inode.id
        {
            if slot.inode.counts_links {
                return slot.inode.clone();
            }
            // A local file system cannot give the id to another file while the old copy pins it.
            if !inode.volume.kind.is_remote() && inode.volume.is_same_device(&slot.inode.volume) {
                inode.access.take_over(&slot.inode.access);
            }
        }
        let mut evicted = Vec::new();
        if slots.len() >= self.capacity {
            // Evicting an eighth at once spreads the cost of finding the oldest.
            let mut times: Vec<_> = slots.values().map(|slot| slot.verified).collect();
            let (_, &mut limit, _) = times.select_nth_unstable(self.capacity / 8);
            evicted.extend(slots.extract_if(|_, slot| slot.verified <= limit));
        }
        let slot = Slot {
            inode: inode.clone(),
            verified,
        };
        let _replaced = slots.insert(inode.key, slot);
        drop(slots);
        inode
    }

    /// Records that the cached file is still in the export.
    pub(super) fn renew(&self, key: Key) {
        if let Some(slot) = write(&self.slots).get_mut(&key) {
            slot.verified = Instant::now();
        }
    }

    pub(super) fn remove(&self, key: Key) {
        let _removed = write(&self.slots).remove(&key);
    }

    /// Lets go of idle files, so that a deleted one gives its space back and a mount can go.
    pub(super) fn sweep(&self) {
        let now = Instant::now();
        let _idle: Vec<_> = write(&self.slots)
            .extract_if(|_, slot| now.duration_since(slot.verified) > IDLE_TIME_MAX)
            .collect();
    }
}

/// How long a descriptor is kept after its last use.
pub(super) const IDLE_TIME_MAX: Duration = Duration::from_secs(2);
