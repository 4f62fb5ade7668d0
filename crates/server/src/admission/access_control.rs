//! Caches each connection's [`Admission`] until the exports change or a lookup expires.
//!
//! A call takes only its own connection's lock. A reload clears the cache of every connection. So
//! the next call on each is evaluated against the new table, and no idle connection keeps the
//! directory of an old export busy.
//!
//! An admission that depends only on addresses is computed at once. Lookups of socket owners and of
//! names run on two separate thread pools, so a name service that hangs delays only the peers that
//! need it.
//!
//! UDP has no connections. A sender whose admission took a name service is remembered as if it had
//! one, so that not each of its datagrams waits for the same lookups.

use std::cell::Cell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use flitfs_rpc::Transport;
use flitfs_rpc::server::Peer;
use flitfs_runtime::Workers;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::{Admission, DenialReason, RETRY_INTERVAL, check_local_user, port_of};
use crate::export::{ExportTable, Port};
use crate::policy::{DryRunResolver, SystemResolver};

/// Holds the export table that is in force, and evaluates peers against it.
pub(crate) struct AccessControl {
    current: Mutex<CurrentTable>,
    /// Notified each time the table is replaced.
    replaced: Notify,
    /// The senders of datagrams that are remembered.
    senders: Mutex<HashMap<SocketAddr, Arc<PeerAccess>>>,
    /// Whether RDMA counts as a privileged port.
    trusts_rdma: bool,
    admits_by_keys: bool,
    owner_lookups: Workers,
    name_lookups: Workers,
}

struct CurrentTable {
    table: Arc<ExportTable>,
    /// The connections whose cached admissions a reload must clear.
    peers: Vec<Weak<PeerAccess>>,
}

/// One connection's peer, and its cached admission.
pub(crate) struct PeerAccess {
    pub(crate) peer: Peer,
    /// Whether the peer has made an NFSv3 call on this connection.
    speaks_v3: AtomicBool,
    port: Port,
    admits_by_keys: bool,
    cached: Mutex<Option<CachedAdmission>>,
    /// Held while the peer is evaluated, so that its concurrent calls share one lookup.
    evaluating: tokio::sync::Mutex<()>,
}

#[derive(Clone)]
struct CachedAdmission {
    admission: Arc<Admission>,
    /// This starts as the admission's own expiry, and is extended while a name service is down.
    expires: Option<Instant>,
}

impl AccessControl {
    pub(crate) fn new(table: ExportTable, trusts_rdma: bool, admits_by_keys: bool) -> Self {
        let table = Arc::new(table);
        let peers = Vec::new();
        Self {
            current: Mutex::new(CurrentTable { table, peers }),
            replaced: Notify::new(),
            senders: Mutex::default(),
            trusts_rdma,
            admits_by_keys,
            owner_lookups: Workers::new("flitfs-owners", OWNER_THREADS_MAX),
            name_lookups: Workers::new("flitfs-names", NAME_THREADS_MAX),
        }
    }

    /// Evaluates a new connection, or the sender of a datagram.
    pub(crate) async fn admit(&self, peer: Peer) -> (Arc<PeerAccess>, Arc<Admission>) {
        let remembered = self.senders.lock().get(&peer.addr).cloned();
        let remembered = remembered.filter(|peer_access| peer_access.peer == peer);
        let peer_access = remembered.unwrap_or_else(|| self.register(peer));
        let admission = self.evaluate(&peer_access).await;
        // The next datagram from the same local port may be another user's.
        if peer.transport == Transport::Udp
            && admission.expires.is_some()
            && !admission.depends_on_user
        {
            let mut senders = self.senders.lock();
            if senders.len() == SENDERS_MAX {
                senders.clear();
            }
            senders.insert(peer.addr, peer_access.clone());
        }
        (peer_access, admission)
    }

    /// Registers a new connection.
    pub(crate) fn register(&self, peer: Peer) -> Arc<PeerAccess> {
        let peer_access = Arc::new(PeerAccess {
            peer,
            speaks_v3: false.into(),
            port: port_of(&peer, self.trusts_rdma, self.admits_by_keys),
            admits_by_keys: self.admits_by_keys,
            cached: Mutex::default(),
            evaluating: tokio::sync::Mutex::default(),
        });
        let peers = &mut self.current.lock().peers;
        // Drop the closed connections only when the list is full, and then leave room for as many
        // again, so that the cost for each connection is constant.
        if peers.len() == peers.capacity() {
            peers.retain(|peer_access| peer_access.strong_count() > 0);
            peers.reserve(peers.len());
        }
        peers.push(Arc::downgrade(&peer_access));
        peer_access
    }

    /// Returns the peer's admission, after computing or renewing it if necessary.
    pub(crate) async fn evaluate(&self, peer_access: &Arc<PeerAccess>) -> Arc<Admission> {
        let _evaluating = peer_access.evaluating.lock().await;
        self.renew_if_expired(peer_access).await;
        loop {
            if let Some(cached) = &*peer_access.cached.lock() {
                return cached.admission.clone();
            }
            let fresh = Arc::new(self.compute_admission(self.table(), peer_access).await);
            let current = self.current.lock();
            // If a reload has replaced the table meanwhile, start again.
            if Arc::ptr_eq(&current.table, &fresh.view.table) {
                *peer_access.cached.lock() = Some(CachedAdmission::new(fresh));
            }
        }
    }

    /// Waits while the export with `tag` is being reopened, or any export if `tag` is `None`.
    /// Returns the admission that applies afterwards.
    pub(crate) async fn await_reopening(
        &self,
        peer_access: &Arc<PeerAccess>,
        mut admission: Arc<Admission>,
        tag: Option<u32>,
    ) -> Arc<Admission> {
        while admission.view.table.is_reopening(tag) {
            let replaced = self.replaced.notified();
            if Arc::ptr_eq(&self.table(), &admission.view.table) {
                replaced.await;
            }
            admission = self.evaluate(peer_access).await;
        }
        admission
    }

    /// The peers of the open connections that have carried NFSv3.
    pub(crate) fn v3_peers(&self) -> Vec<Peer> {
        let current = self.current.lock();
        let open = current.peers.iter().filter_map(Weak::upgrade);
        open.filter(|it| it.speaks_v3.load(Relaxed))
            .map(|it| it.peer)
            .collect()
    }

    /// The table that is in force.
    pub(crate) fn table(&self) -> Arc<ExportTable> {
        self.current.lock().table.clone()
    }

    /// Calls `look` with the table that is in force. If the peer has a cached admission, this uses
    /// the table in that, and so takes no lock that connections share.
    pub(crate) fn with_table<T>(
        &self,
        peer_access: &PeerAccess,
        look: impl FnOnce(&ExportTable) -> T,
    ) -> T {
        if let Some(cached) = &*peer_access.cached.lock() {
            return look(&cached.admission.view.table);
        }
        look(&self.table())
    }

    /// Puts `table` in force for every call that has not yet begun.
    pub(crate) fn replace(&self, table: ExportTable) {
        let mut current = self.current.lock();
        let old = std::mem::replace(&mut current.table, Arc::new(table));
        for peer_access in current.peers.iter().filter_map(Weak::upgrade) {
            *peer_access.cached.lock() = None;
        }
        drop((current, old));
        self.senders.lock().clear();
        self.replaced.notify_waiters();
    }

    /// Renews an expired admission. It may be days old, so calls wait for the new one. But if the
    /// name services take longer than [`RENEWAL_WAIT`], the old one stays valid until they answer.
    async fn renew_if_expired(&self, peer_access: &Arc<PeerAccess>) {
        let cached = peer_access.cached.lock().clone();
        let Some(old) = cached.filter(CachedAdmission::has_expired) else {
            return;
        };
        let owned = peer_access.clone();
        let renewal = self.name_lookups.run(move || owned.renew(&old.admission));
        if timeout(RENEWAL_WAIT, renewal).await.is_err()
            && let Some(cached) = &mut *peer_access.cached.lock()
            && cached.has_expired()
        {
            cached.expires = None;
        }
    }

    /// Computes an admission with as few lookups as possible. A dry run shows which are needed:
    /// none, only the owner of a local socket, or the name services.
    async fn compute_admission(
        &self,
        table: Arc<ExportTable>,
        peer_access: &Arc<PeerAccess>,
    ) -> Admission {
        let peer = peer_access.peer;
        let port = peer_access.port;
        let dry_run = |user: Option<Result<(), DenialReason>>| {
            let resolver = DryRunResolver::default();
            let needs_user = Cell::new(false);
            let check_user = || {
                needs_user.set(user.is_none());
                user.unwrap_or(Err(DenialReason::UnknownUser))
            };
            DryRun {
                admission: Admission::new(table.clone(), &peer, port, &resolver, &check_user),
                needs_names: resolver.was_asked(),
                needs_user: needs_user.get(),
            }
        };
        let mut attempt = dry_run(None);
        if attempt.needs_user && !attempt.needs_names {
            let admits_by_keys = self.admits_by_keys;
            let user = self
                .owner_lookups
                .run(move || check_local_user(&peer, admits_by_keys));
            attempt = dry_run(Some(user.await));
        }
        if attempt.needs_names {
            return self.look_up(table, peer_access).await;
        }
        attempt.admission
    }

    async fn look_up(&self, table: Arc<ExportTable>, peer_access: &Arc<PeerAccess>) -> Admission {
        let peer_access = peer_access.clone();
        self.name_lookups
            .run(move || peer_access.look_up(table))
            .await
    }
}

impl PeerAccess {
    pub(crate) fn note_v3_call(&self) {
        self.speaks_v3.store(true, Relaxed);
    }

    /// The cached admission, unless there is none or it has expired.
    pub(crate) fn admission(&self) -> Option<Arc<Admission>> {
        let cached = self.cached.lock();
        let cached = cached.as_ref().filter(|cached| !cached.has_expired())?;
        Some(cached.admission.clone())
    }

    /// Computes an admission with real lookups. This blocks on the name services.
    fn look_up(&self, table: Arc<ExportTable>) -> Admission {
        let check_user = || check_local_user(&self.peer, self.admits_by_keys);
        Admission::new(table, &self.peer, self.port, &SystemResolver, &check_user)
    }

    /// Replaces `old` with what the name services say now, unless a reload has already cleared it.
    fn renew(&self, old: &Arc<Admission>) {
        let fresh = self.look_up(old.view.table.clone());
        let mut cached = self.cached.lock();
        let is_old = |cached: &&mut CachedAdmission| Arc::ptr_eq(&cached.admission, old);
        let Some(cached) = cached.as_mut().filter(is_old) else {
            return;
        };
        if fresh.has_failed_lookup && !old.has_failed_lookup {
            // An outage of the name service must not take access from an active client, so keep the
            // old admission and try again soon.
            cached.expires = Some(Instant::now() + RETRY_INTERVAL);
        } else {
            *cached = CachedAdmission::new(Arc::new(fresh));
        }
    }
}

impl CachedAdmission {
    fn new(admission: Arc<Admission>) -> Self {
        let expires = admission.expires;
        Self { admission, expires }
    }

    fn has_expired(&self) -> bool {
        self.expires
            .is_some_and(|expires| Instant::now() >= expires)
    }
}

/// An admission that was computed without blocking. It is valid only if it needs no lookup.
struct DryRun {
    admission: Admission,
    needs_names: bool,
    needs_user: bool,
}

const RENEWAL_WAIT: Duration = Duration::from_secs(3);
const SENDERS_MAX: usize = 4096;
const OWNER_THREADS_MAX: usize = 4;
const NAME_THREADS_MAX: usize = 64;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::tests::{access_control, addr, export, roce};
    use crate::policy::tests::rule;

    #[tokio::test]
    async fn an_expired_admission_admits_no_further_call() {
        let [member, former] = ["192.0.2.1:5000", "192.0.2.2:5000"].map(addr);
        let access_control = access_control(vec![export("/a", rule(member.ip().into(), true))]);
        let admitted = access_control
            .evaluate(&access_control.register(roce(member)))
            .await;
        assert!(admitted.denial.is_none());
        let peer_access = access_control.register(roce(former));
        *peer_access.cached.lock() = Some(CachedAdmission {
            admission: admitted,
            expires: Some(Instant::now()),
        });
        assert!(access_control.evaluate(&peer_access).await.denial.is_some());
    }
}
