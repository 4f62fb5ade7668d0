//! One client: its name, its lease, and how to reach it.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use flitfs_nfs::v3::Handle;
use flitfs_nfs::v4::Stateid;
use flitfs_rpc::{Credential, Transport};
use flitfs_runtime::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::SetOnce;

use super::changes::Changes;
use super::lease::Lease;
use super::locks::ClientLocks;
use super::recovery::RecoveryStatus;

/// One run of a client. It can hold state at once, but loses it by silence only after
/// [`State::start_lease`](super::State::start_lease).
pub(crate) struct Client {
    pub(crate) id: ClientId,
    pub(crate) name: Name,
    /// The address from which it first called.
    pub(crate) host: IpAddr,
    pub(crate) lease: Lease,
    pub(super) protocol: Arc<dyn ClientProtocol>,
    pub(super) recovery: RecoveryStatus,
    pub(super) locks: ClientLocks,
    pub(super) changes: Changes,
    /// Set once it has ended and all its state is freed.
    pub(super) released: SetOnce<()>,
    /// Since when all its opens have been refused for want of descriptors.
    pub(super) refused_since: Mutex<Option<Instant>>,
    has_revoked: AtomicBool,
}

/// Tells one run of a client from all others.
pub(crate) type ClientId = u64;

/// What the state needs from the protocol that a client speaks. No lock is held during a call.
pub(crate) trait ClientProtocol: Send + Sync {
    /// Asks for a delegation back, if that `is_wanted` when the callback's turn comes. Returns
    /// whether the client is known to have heard.
    fn recall<'a>(
        &'a self,
        client: &'a Client,
        stateid: Stateid,
        file: Handle,
        is_wanted: &'a (dyn Fn() -> bool + Sync),
    ) -> BoxFuture<'a, bool>;

    /// Tells a lock owner that the lock which it waits for may be free.
    fn notify_lock<'a>(
        &'a self,
        client: &'a Client,
        owner: &'a [u8],
        file: Handle,
    ) -> BoxFuture<'a, ()>;

    /// The peer's address on each of the client's open connections.
    fn addresses(&self, client: &Client) -> Vec<IpAddr>;

    /// Forgets a client that has ended.
    fn ended(&self, client: &Client);
}

/// What a client is known by across restarts, its own and ours.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub(crate) struct Name {
    pub(crate) server: ServerOwner,
    pub(crate) owner: Arc<[u8]>,
    pub(crate) principal: Option<u32>,
}

/// To Linux clients, TCP and RDMA are two server owners in one scope (RFC 8881 §2.10.5), each with
/// client IDs of its own.
///
/// Linux sends the calls of all mounts that share a client ID and a server owner over the transport
/// of the first (`nfs41_walk_client_list`). A TCP mount of a `secure` export would then be refused
/// after an RDMA mount of any other. The split does not depend on the exports or the options,
/// since those can change under a mount.
///
/// Other clients see one owner, so they can change their transport and still reclaim.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(crate) enum ServerOwner {
    Main,
    Rdma,
    /// Stored records of format 1 do not say which.
    Unknown,
}

impl ServerOwner {
    /// The one that is shown to a client that calls itself `client_owner`.
    pub(crate) fn shown_to(client_owner: &[u8], transport: Transport) -> Self {
        if transport != Transport::Tcp && client_owner.starts_with(LINUX_PREFIX) {
            Self::Rdma
        } else {
            Self::Main
        }
    }
}

/// The part of a [`Name`] that no two confirmed clients share.
pub(crate) type NameKey = (ServerOwner, Arc<[u8]>);

impl Name {
    pub(crate) fn key(&self) -> NameKey {
        (self.server, self.owner.clone())
    }

    /// The name as a record of format 1 has it.
    pub(crate) fn without_server(&self) -> Self {
        Self {
            server: ServerOwner::Unknown,
            ..self.clone()
        }
    }

    /// Whether the same machine may be another client of the other server owner.
    pub(crate) fn may_have_namesake(&self) -> bool {
        self.owner.starts_with(LINUX_PREFIX)
    }
}

/// The user that a call claims to be from, before any squashing.
pub(crate) fn principal(credential: &Credential) -> Option<u32> {
    match credential {
        Credential::Sys(claim) => Some(claim.uid),
        _ => None,
    }
}

impl Client {
    pub(crate) fn new(
        id: ClientId,
        name: Name,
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
            changes: Changes::default(),
            released: SetOnce::new(),
            refused_since: Mutex::default(),
            has_revoked: false.into(),
        }
    }

    /// Whether its first address, or that of an open connection, is among these canonical ones.
    pub(super) fn calls_from_any(&self, hosts: &HashSet<IpAddr>) -> bool {
        if hosts.is_empty() {
            return false;
        }
        let is_among = |host: &IpAddr| hosts.contains(&host.to_canonical());
        is_among(&self.host) || self.protocol.addresses(self).iter().any(is_among)
    }

    /// Whether it has lost a delegation and not yet acknowledged that.
    pub(crate) fn has_revoked(&self) -> bool {
        self.has_revoked.load(SeqCst)
    }

    pub(super) fn set_has_revoked(&self, has_revoked: bool) {
        self.has_revoked.store(has_revoked, SeqCst);
    }
}

/// How each name of Linux's begins, also with `nfs4_unique_id` (`nfs4_init_uniform_client_string`).
const LINUX_PREFIX: &[u8] = b"Linux NFSv4.";

/// A protocol whose clients cannot be reached.
#[cfg(test)]
pub(crate) struct Unreachable;

#[cfg(test)]
impl ClientProtocol for Unreachable {
    fn recall<'a>(
        &'a self,
        _: &'a Client,
        _: Stateid,
        _: Handle,
        _: &'a (dyn Fn() -> bool + Sync),
    ) -> BoxFuture<'a, bool> {
        Box::pin(async { false })
    }

    fn notify_lock<'a>(&'a self, _: &'a Client, _: &'a [u8], _: Handle) -> BoxFuture<'a, ()> {
        Box::pin(async {})
    }

    fn addresses(&self, _: &Client) -> Vec<IpAddr> {
        Vec::new()
    }

    fn ended(&self, _: &Client) {}
}
