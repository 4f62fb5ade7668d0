//! Byte-range locks, by file and owner. Stateids are unknown here.
//!
//! Each lock is kept twice. This table knows its owner, so that a client which is denied can be
//! told who is in the way. The back end holds it too, so that it keeps local processes out. One
//! mutex for each file keeps the two in step. The back end has one holder for each file, with the
//! locks of all owners merged, because a local file can be watched for opens only while the server
//! has it open just once.
//!
//! A client that is denied a lock polls for it. Linux polls as seldom as every 30 s once it expects
//! to be notified. So a client that waits for another client is notified when that one unlocks.
//! Nothing tells the server when a local process unlocks, so a client that waits for one is told to
//! ask again after a moment.

mod file;
mod ranges;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use flitfs_fs::Lock;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::file::FileLocks;
pub(super) use self::file::{FileLocksGuard, LockWaiter};
use super::Client;
use crate::export::{FileId, OpenFile, RequestContext};

/// The locks of all files.
pub(super) struct LockTable {
    files: Mutex<foldhash::HashMap<FileId, LockedFile>>,
    /// How many ranges are locked, by all clients in all files.
    ranges: AtomicUsize,
    /// Bounds the number of waiters in all files.
    waiters: Arc<Semaphore>,
    on_event: Arc<dyn Fn(LockEvent) + Send + Sync>,
}

/// Work that the lock table leaves to the layers above it.
pub(super) enum LockEvent {
    /// A local process is waiting to open a file that courtesy clients have locked.
    LocalOpen(FileId),
    /// After this delay, the waiter should be told to ask for its lock again.
    NotifyWaiter(LockWaiter, Duration),
}

/// A file that has locks, or whose mutex is in use.
#[derive(Default)]
struct LockedFile {
    table: Arc<tokio::sync::Mutex<FileLocks>>,
    /// How many callers hold the mutex or wait for it.
    references: usize,
    /// Whether somebody without an open has asked for an exclusive lock. An open for writing keeps
    /// the file from being delegated, and this does the same until the file has no locks.
    bars_delegations: bool,
}

/// Whom a lock belongs to, such as a process on a client.
#[derive(Clone)]
pub(crate) struct LockOwner {
    pub(crate) client: Arc<Client>,
    pub(crate) name: Arc<[u8]>,
}

/// A caller's request for a lock.
pub(crate) struct LockRequest<'a> {
    pub(crate) request_context: &'a RequestContext<'a>,
    /// The file, opened for the access that the lock needs. It need not outlive the request.
    pub(crate) file: &'a OpenFile,
    pub(crate) wanted: Lock,
    /// Whether the owner is to be told when to ask again, if it is denied.
    pub(crate) waits: bool,
    pub(crate) is_reclaim: bool,
}

/// A lock that is in the way of a request.
pub(crate) struct LockConflict {
    pub(crate) lock: Lock,
    /// `None` if a local process holds the lock.
    pub(crate) owner: Option<LockOwner>,
}

impl LockTable {
    /// `on_event` may be called with a file's mutex held, so it must not block.
    pub(super) fn new(on_event: impl Fn(LockEvent) + Send + Sync + 'static) -> Self {
        Self {
            files: Mutex::default(),
            ranges: 0.into(),
            waiters: Arc::new(Semaphore::new(WAITERS_MAX)),
            on_event: Arc::new(on_event),
        }
    }

    /// Takes the mutex of a file's locks.
    pub(super) async fn acquire(&self, id: FileId) -> FileLocksGuard<'_> {
        let table = {
            let mut files = self.files.lock();
            let file = files.entry(id).or_default();
            file.references += 1;
            file.table.clone()
        };
        let file_ref = LockedFileRef { locks: self, id };
        FileLocksGuard::new(table.lock_owned().await, file_ref)
    }

    pub(super) fn bars_delegations(&self, id: &FileId) -> bool {
        let files = self.files.lock();
        files.get(id).is_some_and(|file| file.bars_delegations)
    }

    fn post(&self, event: LockEvent) {
        (self.on_event)(event);
    }
}

/// Counts as one of [`LockedFile::references`] until it is dropped. The last one forgets a file
/// that has no locks.
struct LockedFileRef<'a> {
    locks: &'a LockTable,
    id: FileId,
}

impl Drop for LockedFileRef<'_> {
    fn drop(&mut self) {
        let mut files = self.locks.files.lock();
        let file = files.get_mut(&self.id).expect("it has a reference");
        file.references -= 1;
        if file.references == 0 && file.table.try_lock().is_ok_and(|table| table.is_empty()) {
            files.remove(&self.id);
        }
    }
}

impl LockOwner {
    pub(crate) fn new(client: &Arc<Client>, name: Arc<[u8]>) -> Self {
        let client = client.clone();
        Self { client, name }
    }
}

impl PartialEq for LockOwner {
    fn eq(&self, other: &Self) -> bool {
        self.client.id == other.client.id && self.name == other.name
    }
}

const WAITERS_MAX: usize = 4096;
