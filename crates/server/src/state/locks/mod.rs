//! Byte-range locks, by file and owner. They depend neither on stateids nor on leases.
//!
//! Each lock is kept twice: here, to name its owner to whoever it denies, and by the back end, so
//! that it holds against local processes. One mutex per file keeps the two in step. The back end
//! has one holder for each file, with the locks of all owners merged: a local file can be watched
//! for opens only while the server has it open just once.
//!
//! A denied client polls, Linux as seldom as every 30 s once it expects to be told. So one that
//! waits for another client is told when that lets go. Nothing tells us when a local process does,
//! so one that waits for that is told to ask again after a moment.

mod ranges;
mod table;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use flitfs_fs::Lock;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::table::Table;
pub(super) use self::table::{FileLocks, Waiter};
use super::Client;
use crate::export::{FileId, OpenFile, RequestContext};

/// The locks of all files.
pub(super) struct Locks {
    files: Mutex<foldhash::HashMap<FileId, File>>,
    ranges: AtomicUsize,
    waiters: Arc<Semaphore>,
    on_event: Arc<dyn Fn(LockEvent) + Send + Sync>,
}

/// Work that the lock table leaves to the layers above it.
pub(super) enum LockEvent {
    /// A local process is waiting to open a file that courtesy clients have locked.
    LocalOpen(FileId),
    /// After this delay, the waiter should be told to ask for its lock again.
    NotifyWaiter(Waiter, Duration),
}

/// A file that has locks, or whose table is in use.
#[derive(Default)]
struct File {
    table: Arc<tokio::sync::Mutex<Table>>,
    /// Those who hold the table's mutex or wait for it.
    users: usize,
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
    /// The file, open for the access that the lock takes. It need not outlive the request.
    pub(crate) file: &'a OpenFile,
    pub(crate) wanted: Lock,
    /// Whether the owner is to be told when to ask again, if it is denied.
    pub(crate) waits: bool,
    pub(crate) is_reclaim: bool,
}

/// A lock that is in the way, and its owner unless that is a local process.
pub(crate) struct Conflict {
    pub(crate) lock: Lock,
    /// `None` if a local process holds the lock.
    pub(crate) owner: Option<LockOwner>,
}

impl Locks {
    /// `on_event` may be called with a file's mutex held, so it must not block.
    pub(super) fn new(on_event: impl Fn(LockEvent) + Send + Sync + 'static) -> Self {
        Self {
            files: Mutex::default(),
            ranges: 0.into(),
            waiters: Arc::new(Semaphore::new(WAITERS_MAX)),
            on_event: Arc::new(on_event),
        }
    }

    /// Waits until nobody else is using the locks of a file.
    pub(super) async fn of(&self, id: FileId) -> FileLocks<'_> {
        let table = {
            let mut files = self.files.lock();
            let file = files.entry(id).or_default();
            file.users += 1;
            file.table.clone()
        };
        let user = User { locks: self, id };
        FileLocks::new(table.lock_owned().await, user)
    }

    fn post(&self, event: LockEvent) {
        (self.on_event)(event);
    }
}

/// Counts as one of [`File::users`] until it is dropped.
struct User<'a> {
    locks: &'a Locks,
    id: FileId,
}

impl Drop for User<'_> {
    fn drop(&mut self) {
        let mut files = self.locks.files.lock();
        let file = files.get_mut(&self.id).expect("it has a user");
        file.users -= 1;
        if file.users == 0 && file.table.try_lock().is_ok_and(|table| table.is_empty()) {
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
