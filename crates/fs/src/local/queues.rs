//! Choosing the queue for a call to a mount inside the export, before its file has been found.
//!
//! Such a mount may hang. If its disk is not known yet, the call goes to a queue that is kept for
//! that one volume or mount point, where it holds up no other.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use super::cache::IDLE_TIME_MAX;
use super::disk::{Disk, Queue};
use super::volume::Volume;

#[derive(Default)]
pub(super) struct Queues(Mutex<QueueTables>);

#[derive(Default)]
struct QueueTables {
    /// By volume id, with whether the volume is remote.
    disks: HashMap<u64, (Weak<Disk>, bool)>,
    /// By volume id or by the digest of a mount point, with the time of the last use.
    provisional: HashMap<u64, (Queue, Instant)>,
}

impl Queues {
    pub(super) fn add(&self, volume: &Volume) {
        let known = (Arc::downgrade(&volume.disk), volume.kind.is_remote());
        self.0.lock().disks.insert(volume.id, known);
    }

    /// The queue for reads on a volume, and whether the volume may be remote.
    pub(super) fn of_volume(&self, id: u64) -> (Queue, bool) {
        let known = self.0.lock().disks.get(&id).cloned();
        let known =
            known.and_then(|(disk, is_remote)| Some((disk.upgrade()?.reads.clone(), is_remote)));
        known.unwrap_or_else(|| (self.provisional(id), true))
    }

    /// The provisional queue for `digest`, which is a volume id or the digest of a mount point.
    pub(super) fn provisional(&self, digest: u64) -> Queue {
        let mut tables = self.0.lock();
        let now = Instant::now();
        let new = || (Queue::new("flitfs-mount"), now);
        let (queue, used) = tables.provisional.entry(digest).or_insert_with(new);
        *used = now;
        queue.clone()
    }

    /// Forgets the disks and queues that are out of use.
    pub(super) fn sweep(&self) {
        let tables = &mut *self.0.lock();
        tables.disks.retain(|_, (disk, _)| disk.strong_count() > 0);
        tables
            .provisional
            .retain(|_, (queue, used)| queue.is_in_use() || used.elapsed() < IDLE_TIME_MAX);
    }
}
