//! What happens without a call: callbacks, and the ends of leases, grace and delegations.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use flitfs_fs::FileSystem;
use flitfs_nfs::v4::{StateOwner, callback};
use flitfs_rpc::server::spawn_worker;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::clients::Client;
use super::courtesy::Eviction;
use super::holdings::Recall;
use super::ledger::Stake;
use super::locks::{FileLocks, Waiter};
use super::{State, read, write};
use crate::export::FileId;

pub(super) enum Job {
    /// A delegated file has changed, or somebody is waiting to change it.
    Broken(FileId),
    Recall(Recall),
    /// The courtesy clients whose delegation of a file is recalled.
    Evict(Vec<Arc<Client>>),
    /// A local process is waiting to open a file that courtesy clients have locked.
    Opened(Weak<FileLocks>),
    /// After this long.
    Notify(Waiter, Duration),
}

impl<F: FileSystem> State<F> {
    /// Runs for as long as the server does.
    pub(crate) async fn run(self: Arc<Self>) {
        tokio::join!(self.do_jobs(), self.keep_sweeping());
    }

    /// Asks for all delegations back and waits a moment, then calls `stop_serving`, and leaves on
    /// record only the clients that still hold something. The next server need wait for no other.
    pub(crate) fn stop(&self, stop_serving: impl FnOnce()) {
        self.is_stopping.store(true, SeqCst);
        let delegated = read(&self.holdings).delegated();
        let deadline = Instant::now() + STOP_WAIT;
        while delegated.iter().filter(|file| self.recall(file)).count() > 0
            && Instant::now() < deadline
        {
            std::thread::sleep(STOP_POLL);
        }
        stop_serving();
        let clients = read(&self.clients).confirmed();
        for client in clients {
            self.ledger.settle(&client, || self.stake(&client));
        }
        self.is_stopping.store(false, SeqCst);
    }

    async fn do_jobs(self: &Arc<Self>) {
        let mut inbox = self.inbox.lock().await;
        let mut tasks = JoinSet::new();
        while let Some(job) = inbox.recv().await {
            while tasks.try_join_next().is_some() {}
            match job {
                Job::Broken(file) => _ = self.recall(&file),
                Job::Recall(recall) => _ = tasks.spawn(self.clone().deliver(recall)),
                Job::Evict(clients) => {
                    let state = self.clone();
                    let evict = move || state.evict(&clients, Eviction::Delegation);
                    tasks.spawn(async { _ = spawn_worker(evict).await });
                }
                Job::Opened(file) => {
                    let state = self.clone();
                    let release = move || file.upgrade().inspect(|it| state.yield_to_opener(it));
                    tasks.spawn(async { _ = spawn_worker(release).await });
                }
                Job::Notify(waiter, after) => _ = tasks.spawn(self.clone().notify(waiter, after)),
            }
        }
    }

    /// Tries until the client agrees or the delegation is gone.
    async fn deliver(self: Arc<Self>, recall: Recall) {
        let call = callback::Recall {
            stateid: recall.stateid,
            truncate: false,
            file: recall.handle,
        };
        let is_held = || (read(&self.holdings).test(recall.client, call.stateid)).is_ok();
        let mut pause = RETRY_FIRST;
        while is_held() && !self.call_back(recall.client, &call, &is_held).await {
            sleep(pause).await;
            pause = (pause * 2).min(tick(self.lease));
        }
    }

    async fn notify(self: Arc<Self>, waiter: Waiter, after: Duration) {
        sleep(after).await;
        let client = waiter.owner.client;
        let call = callback::NotifyLock {
            file: waiter.file,
            owner: StateOwner {
                client,
                owner: &waiter.owner.name,
            },
        };
        // The second try is for a slot that was in doubt. If that fails too, the client polls.
        let attempt = || self.call_back(client, &call, || true);
        let _ = attempt().await || attempt().await;
    }

    async fn keep_sweeping(self: &Arc<Self>) {
        for sweeps in 1u64.. {
            sleep(tick(self.lease)).await;
            let state = self.clone();
            let reviews = sweeps.is_multiple_of(SWEEPS_PER_REVIEW);
            // A panic has been reported, and the next sweep may fare better.
            let _ = spawn_worker(move || state.sweep(reviews)).await;
        }
    }

    fn sweep(&self, reviews: bool) {
        let now = self.clock.tick(Instant::now());
        let holds_state = |id| read(&self.holdings).holds_any(id);
        let swept = write(&self.clients).sweep(now, self.lease, holds_state);
        for client in swept.dropped {
            if holds_state(client.id) {
                let name = client.name.owner.escape_ascii();
                tracing::warn!("client \"{name}\" has been silent for a day; its files are closed");
            }
            self.retire(&client);
        }
        for client in swept.returned {
            self.end_courtesy(&client);
        }
        for client in swept.expired {
            self.begin_courtesy(&client);
        }
        self.make_room_for_delegations();
        self.revoke_overdue(now);
        self.ledger.sweep(now);
        if reviews {
            let clients = read(&self.clients).confirmed();
            for client in clients {
                self.ledger.review(&client, || self.stake(&client));
            }
        }
    }

    fn revoke_overdue(&self, now: Instant) {
        let overdue = read(&self.holdings).overdue(now, self.lease);
        for (client, number) in overdue {
            if !client.has_revoked() {
                let name = client.name.owner.escape_ascii();
                tracing::warn!("client \"{name}\" did not return a delegation, and loses it");
            }
            self.ledger.settle(&client, || Stake::Nothing);
            let revoked = write(&self.holdings).revoke(number);
            // The client may have returned it, or opened a file, since its record went.
            self.ledger.settle(&client, || self.stake(&client));
            drop(revoked);
        }
    }
}

/// The time from one sweep to the next.
pub(super) fn tick(lease: Duration) -> Duration {
    TICK_MAX.min(lease / 8)
}

const TICK_MAX: Duration = Duration::from_secs(1);
const SWEEPS_PER_REVIEW: u64 = 4;
const RETRY_FIRST: Duration = Duration::from_millis(10);
const STOP_WAIT: Duration = Duration::from_secs(1);
const STOP_POLL: Duration = Duration::from_millis(5);
