//! What clients hold on this server, whichever protocol they speak: opens, share reservations,
//! byte-range locks and delegations, with the leases and the grace period that bound them
//! (RFC 8881 §8 to §10).
//!
//! | Part | Keeps | While its lock is held |
//! |---|---|---|
//! | `leased`, `ended` | the clients | nothing but memory is touched |
//! | `stateids` | opens, lock stateids, delegations | nothing but memory is touched |
//! | `locks` | each file's byte-range locks | the back end is awaited, for that file alone |
//! | `recovery` | who may reclaim | the disk is written, by a thread of its own |
//!
//! A READ takes only `stateids`, and only for reading. State is released in two steps: it is taken
//! out of its table, and then the back end is asked to unlock and close. `stateids` may be locked
//! under a file's locks or under `recovery`; no others nest.
//!
//! A stalled export holds up only what concerns its own files. Whatever must wait for a client, or
//! touches all of a client's files, is a task of the `reaper`, which also ends leases. It reaches
//! clients through their [`ClientProtocol`].

mod changes;
mod client;
mod client_locks;
mod clock;
mod courtesy;
mod delegations;
mod error;
mod lease;
pub(crate) mod limits;
mod locking;
mod locks;
mod name;
mod opens;
mod pause;
mod reaper;
mod reclaim;
mod recovery;
mod release;
mod shortage;
mod stateids;
mod task;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use flitfs_fs::ClientRecords;
use parking_lot::{RwLock, RwLockReadGuard};
use tokio::sync::mpsc;

use self::client::ClientId;
#[cfg(test)]
pub(crate) use self::client::Unreachable;
pub(crate) use self::client::{Client, ClientProtocol, RunningChange};
use self::clock::Clock;
pub(crate) use self::error::{Error, Result};
pub(crate) use self::limits::Limit;
use self::locks::Locks;
pub(crate) use self::locks::{Conflict, LockOwner, LockRequest};
pub(crate) use self::name::{Name, NameKey, ServerOwner, principal};
pub(crate) use self::pause::Pause;
use self::pause::Pauses;
pub(crate) use self::reclaim::ReclaimLevel;
use self::recovery::Recovery;
use self::stateids::StateidTable;
pub(crate) use self::stateids::{Grant, Io, NoDelegation, Opening, Share, StateidLookup};
use self::task::Task;
use crate::random::random;

pub(crate) struct State {
    /// Stays the same across restarts for as long as the recovery records do.
    pub(crate) server_id: [u8; 16],
    pub(crate) recovery: Recovery,
    lease: Duration,
    clock: Clock,
    pauses: Pauses,
    leased: RwLock<foldhash::HashMap<ClientId, Arc<Client>>>,
    /// The clients that have ended, and whose state is not yet all freed.
    ended: RwLock<foldhash::HashMap<ClientId, Arc<Client>>>,
    stateids: Arc<RwLock<StateidTable>>,
    locks: Locks,
    /// Each task stands for a client, a delegation, a waiter or a watch, and those are bounded.
    tasks: mpsc::UnboundedSender<Task>,
    inbox: tokio::sync::Mutex<mpsc::UnboundedReceiver<Task>>,
    is_stopping: AtomicBool,
    /// Random, for the IDs that must not be guessed.
    pub(crate) secret: [u8; 16],
}

impl State {
    /// Without `records` this is a server that no client has met before. It reads them, and so may
    /// wait for the disk.
    pub(crate) fn new(lease: Duration, records: Option<Arc<ClientRecords>>) -> io::Result<Self> {
        let (tasks, inbox) = mpsc::unbounded_channel();
        let stateids = Arc::new(RwLock::new(StateidTable::new(random()?)));
        let lock_tasks = tasks.clone();
        // Sending fails only once the server has stopped.
        let locks = Locks::new(move |event| _ = lock_tasks.send(Task::Lock(event)));
        let now = Instant::now();
        Ok(Self {
            server_id: match &records {
                Some(records) => records.server_id(),
                None => random()?,
            },
            recovery: Recovery::open(records, stateids.clone(), lease, now)?,
            lease,
            clock: Clock::new(2 * reaper::tick(lease), now),
            pauses: Pauses::default(),
            leased: RwLock::default(),
            ended: RwLock::default(),
            stateids,
            locks,
            tasks,
            inbox: inbox.into(),
            is_stopping: false.into(),
            secret: random()?,
        })
    }

    pub(crate) fn lease(&self) -> Duration {
        self.lease
    }

    /// From now on `client` must renew its lease in order to keep its state.
    pub(crate) fn start_lease(&self, client: &Arc<Client>) {
        client.lease.renew();
        let mut leased = self.leased.write();
        if !client.lease.has_ended() {
            leased.insert(client.id, client.clone());
        }
    }

    /// Says that the server has stopped reading calls of `host`. Once that has lasted for a tick,
    /// time stands still for the leases of its clients and for the recalls to them.
    pub(crate) fn pause(&self, host: IpAddr) -> Pause {
        self.pauses.begin(host, self.now())
    }

    pub(crate) fn stateids(&self) -> RwLockReadGuard<'_, StateidTable> {
        self.stateids.read()
    }

    /// The time that leases go by.
    pub(crate) fn now(&self) -> Instant {
        self.clock.at(Instant::now())
    }

    fn leased_clients(&self) -> Vec<Arc<Client>> {
        self.leased.read().values().cloned().collect()
    }

    fn post(&self, task: Task) {
        // The receiver is our own, so this cannot fail.
        _ = self.tasks.send(task);
    }
}

#[cfg(test)]
mod tests;
