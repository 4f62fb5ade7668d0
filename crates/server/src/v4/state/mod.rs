//! What NFSv4 clients hold on this server, and the operations that change it (RFC 5661 §2.4,
//! §2.10, §8 to §10).
//!
//! | Part | Keeps | While its lock is held |
//! |---|---|---|
//! | `clients` | client IDs, leases, sessions | nothing but memory is touched |
//! | `session` | one session's slots and connections | the same |
//! | `holdings` | stateids: opens, lock owners, delegations | the same |
//! | `locks` | one file's byte-range locks | `fcntl` runs |
//! | `ledger` | who may reclaim | the disk is written |
//! | `eviction` | nothing; see `courtesy` | any of the others is taken |
//!
//! A READ takes only the first three, and the two that are global only for reading. Whatever owns
//! a descriptor is handed out of its table and dropped afterwards, as a close can take long.
//! A `session` is locked under `clients`, and `holdings` under `clients` or `ledger`; no others nest
//! but under `eviction`.
//!
//! No call ever waits for a client. Whatever must is a job for the `steward`, which also ends leases.

mod callback;
mod clients;
mod clock;
mod courtesy;
mod holdings;
mod ledger;
mod limits;
mod locks;
mod ops;
mod sequence;
mod session;
mod slots;
mod steward;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use flitfs_fs::{ClientRecords, Error, FileSystem};
use flitfs_nfs::v4::Status;
use tokio::sync::mpsc;

use self::clients::{Client, Clients};
use self::clock::Clock;
use self::holdings::Holdings;
use self::ledger::{Ledger, Stake, Store};
pub(super) use self::limits::Limit;
use self::locks::Locking;
pub(super) use self::ops::Io;
pub(super) use self::sequence::{Sequenced, Slot};
use self::steward::Job;
use crate::StartError;
use crate::builder::random;
use crate::export::{FileId, Recalls};

pub(crate) struct State<F: FileSystem> {
    /// The server's scope (§2.10.4), and its main [owner](clients::ServerOwner).
    server_id: [u8; 16],
    rdma_owner: Vec<u8>,
    lease: Duration,
    clock: Clock,
    clients: RwLock<Clients>,
    holdings: RwLock<Holdings<F>>,
    locking: Arc<Locking>,
    ledger: Ledger,
    /// Held while a courtesy client is taken in or evicted.
    eviction: Mutex<()>,
    /// Each job stands for a delegation, a waiter or a watch, and those are bounded.
    jobs: mpsc::UnboundedSender<Job>,
    inbox: tokio::sync::Mutex<mpsc::UnboundedReceiver<Job>>,
    is_stopping: AtomicBool,
}

impl<F: FileSystem> State<F> {
    /// Without `records` this is a server that no client has met before.
    pub(crate) fn new(
        lease: Duration,
        records: Option<Arc<ClientRecords>>,
    ) -> Result<Self, StartError> {
        let (jobs, inbox) = mpsc::unbounded_channel();
        let server_id = (records.as_ref()).map_or_else(random, |it| Ok(it.server_id()))?;
        let store = records.map(|records| Box::new(records) as Box<dyn Store>);
        let now = Instant::now();
        Ok(Self {
            server_id,
            rdma_owner: [&server_id[..], b"rdma"].concat(),
            lease,
            clock: Clock::new(2 * steward::tick(lease), now),
            clients: RwLock::new(Clients::new(random()?)),
            holdings: RwLock::new(Holdings::new(random()?)),
            locking: Arc::new(Locking::new(jobs.clone())),
            ledger: Ledger::open(store, lease, now).map_err(StartError::ClientRecords)?,
            eviction: Mutex::default(),
            jobs,
            inbox: inbox.into(),
            is_stopping: false.into(),
        })
    }

    pub(super) fn lease(&self) -> Duration {
        self.lease
    }

    /// Holds REMOVE and RENAME back while a client may still be relying on a delegation.
    pub(super) fn check_may_unlink(&self) -> Result<(), Status> {
        self.ledger.make_way_for(Stake::Delegations)
    }

    /// Recalls the delegations of `file`, and tells whether there are any.
    fn recall(&self, file: &FileId) -> bool {
        if !read(&self.holdings).is_delegated(file) {
            return false;
        }
        let now = self.now();
        let recalls = write(&self.holdings).recall(file, now);
        // A server that stops wants nothing, so courtesy clients keep their records.
        if !recalls.is_empty() && !self.is_stopping.load(SeqCst) {
            let expired = read(&self.holdings).courtesy_delegates(file);
            if !expired.is_empty() {
                self.post(Job::Evict(expired));
            }
        }
        (recalls.into_iter()).for_each(|recall| self.post(Job::Recall(recall)));
        true
    }

    fn now(&self) -> Instant {
        self.clock.at(Instant::now())
    }

    fn post(&self, job: Job) {
        // The receiver is our own, so this cannot fail.
        let _ = self.jobs.send(job);
    }

    fn stake(&self, client: &Client) -> Stake {
        read(&self.holdings).stake(client.id)
    }

    /// Puts on record that `client` was just granted something. This may wait for the disk.
    fn record(&self, client: &Client, stake: Stake) {
        self.ledger.raise(client, stake, || self.stake(client));
    }

    /// Frees all that a client held, once it has left the table. This may wait for the disk.
    fn retire(&self, client: &Client) {
        self.ledger.strike(client);
        let freed = write(&self.holdings).release_client(client.id);
        drop(freed);
    }
}

impl<F: FileSystem> Recalls for State<F> {
    fn before_change(&self, files: &[FileId]) -> Result<(), Error> {
        match files.iter().filter(|file| self.recall(file)).count() {
            0 => Ok(()),
            _ => Err(Error::TryLater),
        }
    }
}

// One call's panic must not fail every later call.

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn read<T>(lock: &RwLock<T>) -> RwLockReadGuard<'_, T> {
    lock.read().unwrap_or_else(PoisonError::into_inner)
}

fn write<T>(lock: &RwLock<T>) -> RwLockWriteGuard<'_, T> {
    lock.write().unwrap_or_else(PoisonError::into_inner)
}
