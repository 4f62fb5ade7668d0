//! The lease reaper, which does what no call asks for. It sends callbacks, and ends leases, the
//! grace period and overdue delegations.
//!
//! Three loops run side by side, so that none holds up another:
//!
//! - The sweep of leases does no I/O.
//! - The upkeep of recovery records waits only for the state directory.
//! - The task loop spawns each [`ReaperTask`], which waits only for its own client or file.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio::time::sleep;

use super::courtesy::EvictionReason;
use super::lease::LeaseTransition;
use super::locks::LockEvent;
use super::stateids::Recall;
use super::task::ReaperTask;
use super::{Client, LockOwner, State};

impl State {
    /// Runs for as long as the server does.
    pub(crate) async fn run(self: Arc<Self>) {
        tokio::join!(self.run_tasks(), self.run_sweeps(), self.maintain_records());
    }

    /// Recalls all delegations and waits a moment for them, then calls `stop_serving`. Only the
    /// clients that still hold something keep their records, so the next server waits for no
    /// others.
    ///
    /// This blocks the thread for a few seconds at most, apart from the time in `stop_serving`.
    pub(crate) fn stop(&self, stop_serving: impl FnOnce()) {
        self.is_stopping.store(true, SeqCst);
        let mut delegated = self.stateids().delegated_files();
        let deadline = Instant::now() + STOP_WAIT;
        loop {
            delegated.retain(|(file, _)| self.recall(file));
            if delegated.is_empty() || Instant::now() >= deadline {
                break;
            }
            std::thread::sleep(STOP_POLL);
        }
        stop_serving();
        for client in self.leased_clients() {
            drop(self.recovery.sync_record(&client));
        }
        if !self.recovery.flush(FLUSH_WAIT) {
            tracing::warn!(
                "the state directory does not answer; the next start may wait for idle clients"
            );
        }
        self.is_stopping.store(false, SeqCst);
    }

    async fn run_tasks(self: &Arc<Self>) {
        let mut task_receiver = self.task_receiver.lock().await;
        let mut running = JoinSet::new();
        while let Some(task) = task_receiver.recv().await {
            while running.try_join_next().is_some() {}
            running.spawn(self.clone().run_task(task));
        }
    }

    async fn run_task(self: Arc<Self>, task: ReaperTask) {
        match task {
            ReaperTask::BreakDelegations(file) => _ = self.recall(&file),
            ReaperTask::SendRecall(recall) => self.send_recall(recall).await,
            ReaperTask::CloseRevoked(delegation) => delegation.close().await,
            ReaperTask::Lock(LockEvent::LocalOpen(file)) => self.evict_for_local_open(file).await,
            ReaperTask::Lock(LockEvent::NotifyWaiter(waiter, delay)) => {
                sleep(delay).await;
                let LockOwner { client, name } = &waiter.owner;
                client.protocol.notify_lock(client, name, waiter.file).await;
            }
            ReaperTask::BeginCourtesy(client) => self.begin_courtesy(&client).await,
            ReaperTask::EndCourtesy(client) => self.end_courtesy(&client).await,
            ReaperTask::ReleaseClient(client) => self.release_client(&client).await,
        }
    }

    /// Sends a recall again and again, until the client has heard it or the delegation is gone.
    async fn send_recall(&self, recall: Recall) {
        let client = &*recall.client;
        let stateid = recall.stateid;
        let is_held =
            || !client.lease.has_ended() && self.stateids().test(client.id, stateid).is_ok();
        let protocol = &client.protocol;
        let mut backoff = RETRY_FIRST;
        while is_held() {
            let sent = protocol.recall(client, stateid, recall.handle, &is_held);
            if sent.await {
                return;
            }
            sleep(backoff).await;
            backoff = (backoff * 2).min(tick(self.lease));
        }
    }

    async fn run_sweeps(&self) {
        let mut last = self.now();
        loop {
            sleep(tick(self.lease)).await;
            let now = self.clock.tick(Instant::now());
            self.sweep(now, now.duration_since(last));
            last = now;
        }
    }

    /// Ages every lease by `elapsed`, the time from the last sweep until `now`.
    pub(super) fn sweep(&self, now: Instant, elapsed: Duration) {
        let paused_hosts = self.pauses.longer_than(tick(self.lease), now);
        if !paused_hosts.is_empty() {
            self.recovery.note_pause(now);
        }
        let mut paused = HashSet::new();
        for client in self.leased_clients() {
            if is_held_up(&client) {
                self.recovery.note_delay(&client, now);
            }
            if client.calls_from_any(&paused_hosts) {
                paused.insert(client.id);
                self.sweep_lease(client, Duration::ZERO);
            } else {
                self.sweep_lease(client, elapsed);
            }
        }
        if !paused.is_empty() {
            self.stateids.write().prolong_recalls(&paused, elapsed);
        }
        self.list_courtesy_clients();
        self.evict_for_delegations();
    }

    fn sweep_lease(&self, client: Arc<Client>, elapsed: Duration) {
        // An NLM client has no lease. It is only forgotten once it has been idle for as long.
        if client.name.nlm_route().is_some()
            && (self.holds_any(&client) || !client.recovery.is_complete())
        {
            client.lease.renew();
        }
        let is_connected = || !client.protocol.addresses(&client).is_empty();
        match client.lease.sweep(elapsed, self.lease, is_connected) {
            LeaseTransition::Unchanged if !client.lease.is_expired() => {}
            LeaseTransition::Returned => self.post(ReaperTask::EndCourtesy(client)),
            _ if !self.holds_any(&client) => {
                if !client.protocol.is_kept_idle(&client) && client.lease.end_if_expired() {
                    self.begin_release(&client);
                }
            }
            LeaseTransition::Unchanged => {}
            LeaseTransition::Expired => self.post(ReaperTask::BeginCourtesy(client)),
            LeaseTransition::Abandoned => _ = self.evict(&client, EvictionReason::Abandoned),
        }
    }

    fn holds_any(&self, client: &Client) -> bool {
        self.stateids().holds_any(client.id) || client.locks.holds_any()
    }

    async fn maintain_records(&self) {
        for round in 1u64.. {
            sleep(tick(self.lease)).await;
            let now = self.now();
            self.revoke_overdue(now).await;
            let mut unfinished = self.leased_clients();
            unfinished.retain(|client| {
                !client.recovery.is_complete() && !client.protocol.sends_reclaim_complete(client)
            });
            self.recovery.sweep(now, unfinished).await;
            if round.is_multiple_of(TICKS_PER_REVIEW) {
                for client in self.leased_clients() {
                    self.recovery.review_record(&client).await;
                }
            }
        }
    }
}

/// Whether the server may be keeping `client` from reclaiming.
///
/// A client that sends no RECLAIM_COMPLETE goes on with its other work, which must not prolong its
/// grace period for ever. NLM's front end notes by itself the reclaims that it holds up.
fn is_held_up(client: &Client) -> bool {
    if client.protocol.sends_reclaim_complete(client) {
        return client.lease.has_running_calls();
    }
    client.name.nlm_route().is_none() && client.lease.has_stalled_call()
}

/// The time from one sweep to the next.
pub(super) fn tick(lease: Duration) -> Duration {
    TICK_MAX.min(lease / 8)
}

const TICK_MAX: Duration = Duration::from_secs(1);
/// How often records are checked for covering more than their clients hold.
const TICKS_PER_REVIEW: u64 = 4;
/// The wait before a recall is first sent again. It doubles, up to a tick.
const RETRY_FIRST: Duration = Duration::from_millis(10);
/// How long a stopping server waits for delegations to be returned.
const STOP_WAIT: Duration = Duration::from_secs(1);
const STOP_POLL: Duration = Duration::from_millis(5);
/// How long a stopping server waits for the records to be written.
const FLUSH_WAIT: Duration = Duration::from_secs(3);
