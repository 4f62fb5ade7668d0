//! One client: its name, its lease, and how to call it back.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use flitfs_nfs::v3::Handle;
use flitfs_nfs::v4::Stateid;
use flitfs_rpc::{Transport, TransportSecurity};
use flitfs_runtime::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::changes::RunningChanges;
use super::client_locks::ClientLocks;
use super::lease::Lease;
use super::name::ClientName;
use super::reclaim::RecoveryStatus;
use super::{Error, Result};
use crate::export::FileId;

/// One instance of a client, which lasts until it restarts or is evicted. It can hold state at
/// once, but silence costs it that state only after
/// [`State::start_lease`](super::State::start_lease).
pub(crate) struct Client {
    pub(crate) id: ClientId,
    pub(crate) name: ClientName,
    /// The address from which the client first called.
    pub(crate) host: IpAddr,
    pub(crate) lease: Lease,
    pub(super) protocol: Arc<dyn ClientProtocol>,
    pub(super) recovery: RecoveryStatus,
    pub(super) locks: ClientLocks,
    pub(super) changes: RunningChanges,
    /// Set once the client has ended and all its state is freed.
    pub(super) released: SetOnce<()>,
    /// The time since which all its opens have been refused for want of descriptors.
    pub(super) refused_since: Mutex<Option<Instant>>,
    has_revoked: AtomicBool,
}

/// Identifies one instance of a client. A client that restarts gets a new ID.
pub(crate) type ClientId = u64;

/// What the state needs from the protocol that a client speaks. No lock is held during a call.
pub(crate) trait ClientProtocol: Send + Sync {
    /// Recalls a delegation, if `is_wanted` still returns true when the callback's turn comes.
    /// Returns whether the client is known to have received the recall. A protocol without
    /// delegations is never asked.
    fn recall<'a>(
        &'a self,
        _client: &'a Client,
        _stateid: Stateid,
        _file: Handle,
        _is_wanted: &'a (dyn Fn() -> bool + Sync),
    ) -> BoxFuture<'a, bool> {
        Box::pin(async { false })
    }

    /// Tells a lock owner that the lock which it waits for may be free. Otherwise the owner polls.
    fn notify_lock<'a>(
        &'a self,
        _client: &'a Client,
        _owner: &'a [u8],
        _file: Handle,
    ) -> BoxFuture<'a, ()> {
        Box::pin(async {})
    }

    /// Whether the client says when it has finished reclaiming. If it does not, it counts as
    /// finished when its time to reclaim is over.
    fn sends_reclaim_complete(&self, _: &Client) -> bool {
        true
    }

    /// Whether the client is kept although its lease has run out and it holds nothing.
    fn is_kept_idle(&self, _: &Client) -> bool {
        false
    }

    /// The peer's address on each of the client's open connections.
    fn addresses(&self, client: &Client) -> Vec<IpAddr>;

    /// What an administrator is told about the client.
    fn describe(&self, client: &Client) -> ClientDescription;

    /// Forgets a client that has ended.
    fn ended(&self, client: &Client);
}

pub(crate) struct ClientDescription {
    /// The client's name for itself.
    pub(crate) name: Vec<u8>,
    /// The NFS version, such as `4.2`.
    pub(crate) version: &'static str,
    /// What carries each open connection, and what protects it.
    pub(crate) connections: Vec<(Transport, TransportSecurity)>,
}

impl Client {
    pub(crate) fn new(
        id: ClientId,
        name: ClientName,
        host: IpAddr,
        protocol: Arc<dyn ClientProtocol>,
    ) -> Self {
        Self {
            id,
            name,
            host,
            lease: Lease::default(),
            protocol,
            recovery: RecoveryStatus::default(),
            locks: ClientLocks::default(),
            changes: RunningChanges::default(),
            released: SetOnce::new(),
            refused_since: Mutex::default(),
            has_revoked: false.into(),
        }
    }

    pub(crate) fn describe(&self) -> ClientDescription {
        self.protocol.describe(self)
    }

    /// Waits until the client has ended, and all its state is freed.
    pub(crate) async fn wait_until_released(&self) {
        self.released.wait().await;
    }

    /// Whether the client's first address, or that of an open connection, is in `hosts`. The
    /// addresses in `hosts` must be canonical.
    pub(super) fn calls_from_any(&self, hosts: &HashSet<IpAddr>) -> bool {
        if hosts.is_empty() {
            return false;
        }
        let is_among = |host: &IpAddr| hosts.contains(&host.to_canonical());
        is_among(&self.host) || self.protocol.addresses(self).iter().any(is_among)
    }

    /// Lets a new client that is known to have no record take state at once.
    pub(crate) fn skip_reclaims(&self) {
        _ = self.recovery.complete();
    }

    /// Whether a delegation of this client was revoked, and it has not yet acknowledged that.
    pub(crate) fn has_revoked(&self) -> bool {
        self.has_revoked.load(SeqCst)
    }

    pub(super) fn set_has_revoked(&self, has_revoked: bool) {
        self.has_revoked.store(has_revoked, SeqCst);
    }

    /// Counts a change in the export of `file`. Fails if the client has ended.
    pub(crate) fn begin_change(self: &Arc<Self>, file: &FileId) -> Result<RunningChange> {
        let export = file.export();
        self.changes.begin(export);
        let change = RunningChange {
            client: self.clone(),
            export,
        };
        // The check comes after the count. So either the thread that ends the client sees this
        // change, or we see that the client has ended.
        if self.lease.has_ended() {
            return Err(Error::Expired);
        }
        Ok(change)
    }
}

/// Counts as a running change of its client until it is dropped.
pub(crate) struct RunningChange {
    client: Arc<Client>,
    export: u32,
}

impl Drop for RunningChange {
    fn drop(&mut self) {
        self.client.changes.finish(self.export);
        if self.client.lease.has_ended() {
            self.client.changes.wake_waiters();
        }
    }
}

/// A protocol whose clients cannot be reached.
#[cfg(test)]
pub(crate) struct Unreachable;

#[cfg(test)]
impl ClientProtocol for Unreachable {
    fn addresses(&self, _: &Client) -> Vec<IpAddr> {
        Vec::new()
    }

    fn describe(&self, _: &Client) -> ClientDescription {
        unreachable!("no test of the state asks for its status")
    }

    fn ended(&self, _: &Client) {}
}
