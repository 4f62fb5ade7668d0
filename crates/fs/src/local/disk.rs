//! The threads and descriptors of each file system, which all exports on it share.
//!
//! A frozen file system stops changes and nothing else, so reads have a queue of their own. Closing
//! has a third queue, or descriptors would pile up behind the calls that wait.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::{Arc, Weak};

use flitfs_runtime::{Account, Job, Reservation, Workers, descriptors, is_event_loop};
use parking_lot::{Mutex, RwLock};
use rustix::process::geteuid;
use rustix::thread::capabilities;

use super::group_commit::GroupCommit;

pub(super) struct Disk {
    pub(super) reads: Queue,
    pub(super) changes: Queue,
    pub(super) closer: Closer,
    pub(super) group_commit: GroupCommit,
    /// Flushes the files that clients have left without a commit.
    pub(super) write_back: Workers,
    /// The descriptors of the files that calls hold, and that no cache had room for.
    pub(super) uncached: Account,
    /// Orders overlapping flushes of a file: see [`durability`](super::durability).
    pub(super) flush_locks: [RwLock<()>; FLUSH_LOCKS],
}

/// Threads, and the descriptors that their jobs use.
#[derive(Clone)]
pub(super) struct Queue {
    pub(super) workers: Workers,
    descriptors: Account,
}

/// The threads that close files.
#[derive(Clone)]
pub(super) struct Closer {
    workers: Workers,
    is_remote: bool,
}

/// A value whose drop closes a file. If it is dropped on an event loop, a job does the closing.
///
/// Closing can block: FUSE flushes a file at every close, and the last close of a deleted file
/// waits for the journal.
pub(super) struct DeferredClose<T: Send + 'static> {
    value: Option<T>,
    closer: Closer,
}

impl Disk {
    /// The `Disk` of the file system with this device number.
    pub(super) fn of(device: (u32, u32), is_remote: bool) -> Arc<Self> {
        /// A worker keeps the credentials of the thread that started it. So exports share workers
        /// only if they were opened with the same user and capabilities.
        type FileKey = ((u32, u32), u32, Option<u64>);
        static DISKS: Mutex<BTreeMap<FileKey, Weak<Disk>>> = Mutex::new(BTreeMap::new());

        let effective = capabilities(None).ok().map(|sets| sets.effective.bits());
        let key = (device, geteuid().as_raw(), effective);
        let mut disks = DISKS.lock();
        if let Some(disk) = disks.get(&key).and_then(Weak::upgrade) {
            return disk;
        }
        let disk = Arc::new(Self {
            reads: Queue::new("flitfs-read"),
            changes: Queue::new("flitfs-write"),
            closer: Closer {
                workers: Workers::new("flitfs-close", THREADS_MAX),
                is_remote,
            },
            group_commit: GroupCommit::new(),
            write_back: Workers::new("flitfs-flush", 1),
            uncached: descriptors().account(),
            flush_locks: std::array::from_fn(|_| RwLock::default()),
        });
        disks.retain(|_, disk| disk.strong_count() > 0);
        disks.insert(key, Arc::downgrade(&disk));
        disk
    }

    pub(super) fn deferred<T: Send + 'static>(&self, value: T) -> DeferredClose<T> {
        DeferredClose {
            value: Some(value),
            closer: self.closer.clone(),
        }
    }
}

impl Closer {
    /// Drops `value` in a job, which runs even if it is not awaited.
    pub(super) fn close(&self, value: impl Send + 'static) -> Job<()> {
        if self.is_remote {
            self.workers.run(|| drop(value))
        } else {
            self.workers.run_brief(|| drop(value))
        }
    }
}

impl Queue {
    pub(super) fn new(name: &'static str) -> Self {
        Self {
            workers: Workers::new(name, THREADS_MAX),
            descriptors: descriptors().account(),
        }
    }

    /// Waits for the descriptors of one job.
    pub(super) async fn reserve(&self) -> Reservation {
        match self.descriptors.try_reserve(JOB_DESCRIPTORS) {
            Some(reserved) => reserved,
            None => self.descriptors.reserve(JOB_DESCRIPTORS).await,
        }
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.descriptors.used() > 0
    }
}

impl<T: Send + 'static> Deref for DeferredClose<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("only a drop takes it")
    }
}

impl<T: Send + 'static> Drop for DeferredClose<T> {
    fn drop(&mut self) {
        if is_event_loop() {
            drop(self.closer.close(self.value.take()));
        }
    }
}

/// Enough for 3,000 calls a second on a disk that takes 20 ms for each.
const THREADS_MAX: usize = 64;
/// The most descriptors that a job opens at once, as for a rename between two directories.
const JOB_DESCRIPTORS: usize = 8;
pub(super) const FLUSH_LOCKS: usize = 256;
