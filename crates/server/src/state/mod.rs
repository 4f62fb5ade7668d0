//! What clients hold on this server, whichever protocol they speak: opens, share reservations,
//! byte-range locks and delegations, with the leases and the grace period that bound them (RFC 8881
//! §8 to §10).
//!
//! # Layers
//!
//! Each module uses only those in the rows below it, and those before it in its own row.
//!
//! | Layer | Modules |
//! |---|---|
//! | Work in the background | `reaper` |
//! | What front ends ask for | `opens`, `locking`, `nlm`, `inventory` |
//! | Taking state back | `task`, `release`, `courtesy`, `delegations`, `shortage` |
//! | The tables | `locks`, `stateids`, `recovery` |
//! | One client | `name`, `lease`, `reclaim`, `changes`, `client_locks`, `client` |
//! | Basics | `limits`, `error`, `clock`, `pause` |
//!
//! The top three layers add methods to [`State`], which owns the tables. A front end is called back
//! only through its [`ClientProtocol`].
//!
//! # Locking
//!
//! Locks nest only in this order:
//!
//! 1. The mutex of one file in `locks`. It is held while the back end is awaited for that file, and
//!    while `recovery` checks a reclaim of it.
//! 2. The table of records in `recovery`. A thread of its own holds it while it writes to the disk.
//! 3. The `stateids` table. Only memory is touched under it. A READ takes no other table's lock,
//!    and takes this one only for reading.
//!
//! The other locks, such as `leased` and `ended`, are held for a moment, and nothing is waited for
//! under them. A front end may hold its own table of clients while it takes `stateids` or one of
//! these, so no lock is held during a call to a [`ClientProtocol`].
//!
//! A stalled export must hold up only the calls for its own files. So state is released in two
//! steps: it is taken out of `stateids`, and then, with that table unlocked, the back end is asked
//! to unlock and close. Work that waits for a client, or touches all of a client's files, is left
//! to the `reaper`.

mod changes;
mod client;
mod client_locks;
mod clock;
mod courtesy;
mod delegations;
mod error;
mod inventory;
mod lease;
pub(crate) mod limits;
mod locking;
mod locks;
mod name;
mod nlm;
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

#[cfg(test)]
pub(crate) use self::client::Unreachable;
pub(crate) use self::client::{Client, ClientDescription, ClientId, ClientProtocol, RunningChange};
use self::clock::Clock;
pub(crate) use self::error::{Error, Result};
pub(crate) use self::inventory::StateItem;
pub(crate) use self::limits::Limit;
use self::locks::LockTable;
pub(crate) use self::locks::{LockConflict, LockOwner, LockRequest};
pub(crate) use self::name::{ClientName, ClientNameKey, NlmRoute, PrincipalId, ServerOwner};
pub(crate) use self::pause::Pause;
use self::pause::Pauses;
pub(crate) use self::reclaim::ReclaimLevel;
use self::recovery::Recovery;
use self::stateids::StateidTable;
pub(crate) use self::stateids::{
    AuthorizedFile, IoKind, NoDelegation, OpenRequest, OwnerId, OwnerKind, Share, StateidLookup,
    may_be_stateid_of,
};
use self::task::ReaperTask;
use crate::random::random;

/// The state of all clients of one server.
pub(crate) struct State {
    /// The server's identity, which stays the same across restarts for as long as the recovery
    /// records do.
    pub(crate) server_id: [u8; 16],
    pub(crate) recovery: Recovery,
    /// The number by which NSM tells this run of the server from earlier ones.
    pub(crate) nsm_state: i32,
    /// The NLM clients that had records when the server started.
    pub(crate) nlm_clients_before_restart: Vec<ClientName>,
    lease: Duration,
    clock: Clock,
    pauses: Pauses,
    /// The clients whose leases have started and not ended.
    leased: RwLock<foldhash::HashMap<ClientId, Arc<Client>>>,
    /// The clients whose leases had run out at the last sweep. Only these can be evicted for a
    /// shortage, so a refused request need not look at the others.
    courtesy: RwLock<Vec<Arc<Client>>>,
    /// The clients that have ended, and whose state is not yet all freed.
    ended: RwLock<foldhash::HashMap<ClientId, Arc<Client>>>,
    stateids: Arc<RwLock<StateidTable>>,
    locks: LockTable,
    /// The reaper's queue. It needs no bound, because each task stands for a client, a delegation,
    /// a waiter or a watch, and those are bounded.
    tasks: mpsc::UnboundedSender<ReaperTask>,
    task_receiver: tokio::sync::Mutex<mpsc::UnboundedReceiver<ReaperTask>>,
    is_stopping: AtomicBool,
    /// A random key, for making IDs that must not be guessed.
    pub(crate) secret: [u8; 16],
}

impl State {
    /// Reads the `records`, and so may wait for the disk. Without them, the server takes a new
    /// identity, and no client can reclaim.
    pub(crate) fn new(lease: Duration, records: Option<Arc<ClientRecords>>) -> io::Result<Self> {
        let (tasks, task_receiver) = mpsc::unbounded_channel();
        let stateids = Arc::new(RwLock::new(StateidTable::new(random()?)));
        let lock_tasks = tasks.clone();
        // Sending fails only once the server has stopped.
        let locks = LockTable::new(move |event| _ = lock_tasks.send(ReaperTask::Lock(event)));
        let now = Instant::now();
        let recovery = Recovery::open(records.clone(), stateids.clone(), lease, now)?;
        let nlm_clients_before_restart = recovery.awaited_nlm_clients();
        Ok(Self {
            server_id: match &records {
                Some(records) => records.server_id(),
                None => random()?,
            },
            recovery,
            nsm_state: match &records {
                Some(records) if !nlm_clients_before_restart.is_empty() => {
                    records.advance_nsm_state()?
                }
                // Nobody will be notified, so the number need not differ from the last.
                _ => 1,
            },
            nlm_clients_before_restart,
            lease,
            clock: Clock::new(2 * reaper::tick(lease), now),
            pauses: Pauses::default(),
            leased: RwLock::default(),
            courtesy: RwLock::default(),
            ended: RwLock::default(),
            stateids,
            locks,
            tasks,
            task_receiver: task_receiver.into(),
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

    /// Notes that the server has stopped reading the calls of `host`. Once the pause has lasted for
    /// a tick, time stands still for the leases of that host's clients and for the recalls to them.
    pub(crate) fn pause(&self, host: IpAddr) -> Pause {
        self.pauses.begin(host, self.now())
    }

    pub(crate) fn stateids(&self) -> RwLockReadGuard<'_, StateidTable> {
        self.stateids.read()
    }

    /// The current time on the [`Clock`] that leases go by.
    pub(crate) fn now(&self) -> Instant {
        self.clock.time_at(Instant::now())
    }

    pub(crate) fn leased_clients(&self) -> Vec<Arc<Client>> {
        self.leased.read().values().cloned().collect()
    }

    fn post(&self, task: ReaperTask) {
        // `self` owns the receiver, so this cannot fail.
        _ = self.tasks.send(task);
    }
}

#[cfg(test)]
mod tests;
