//! The table of NLM clients, which the protocol calls hosts.
//!
//! A host is known by its route, as it is to Linux's lockd, and also by its name. The route matters
//! because Linux numbers its processes anew for each address and transport of a server. The name
//! tells apart the machines behind one address.
//!
//! A host is added by its first call. `state` ends it when it has been idle for a lease.

use std::collections::HashMap;
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::atomic::AtomicI32;
use std::sync::{Arc, Weak};

use flitfs_nfs::nlm::{Netobj, Status};
use flitfs_nfs::v3::Handle;
use flitfs_nfs::v4::Stateid;
use flitfs_runtime::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::caller::is_privileged;
use super::reordering::RecentReleases;
use super::restart_report::PendingReport;
use super::{Nlm, NlmHandler, convert};
use crate::export::FileId;
use crate::state::{
    Client, ClientDescription, ClientId, ClientName, ClientProtocol, Limit, NlmRoute, PrincipalId,
    ServerOwner, Share, limits,
};

#[derive(Default)]
pub(super) struct Hosts {
    table: Mutex<HostTable>,
    /// Notified when a host is added or removed.
    pub(super) changed: Notify,
}

#[derive(Default)]
struct HostTable {
    by_name: HashMap<ClientName, Arc<Host>>,
    added: u64,
}

pub(super) struct Host {
    pub(super) client: Arc<Client>,
    pub(super) route: NlmRoute,
    /// The NSM state in which the host took its locks, or 0 if that is not known.
    pub(super) nsm_state: AtomicI32,
    /// The last other state that a LOCK has claimed, and that was therefore checked.
    pub(super) checked_state: tokio::sync::Mutex<i32>,
    pub(super) restart_report: Mutex<PendingReport>,
    /// Whether the host has called from a port that only its root user can have. This is `None`
    /// for a host from before the restart that has yet to call.
    pub(super) is_privileged: Mutex<Option<bool>>,
    /// The host's share reservations. Each is an open, and so counts against the limit on those.
    pub(super) shares: Mutex<HashMap<ShareKey, (Share, Stateid)>>,
    pub(super) releases: Mutex<RecentReleases>,
}

/// The file and the owner of a share reservation.
pub(super) type ShareKey = (FileId, Box<[u8]>);

/// Keeps a host from being ended as idle.
pub(super) struct BusyHost(Arc<Host>);

impl Hosts {
    pub(super) fn get(&self, name: &ClientName) -> Option<Arc<Host>> {
        self.table.lock().by_name.get(name).cloned()
    }

    pub(super) fn all(&self) -> Vec<Arc<Host>> {
        self.matching(|_| true)
    }

    pub(super) fn matching(&self, matches: impl Fn(&Host) -> bool) -> Vec<Arc<Host>> {
        let table = self.table.lock();
        let hosts = table.by_name.values().filter(|host| matches(host));
        hosts.cloned().collect()
    }
}

impl HostTable {
    fn check_limits(&self, address: IpAddr) -> Result<(), Limit> {
        let at_address = self.by_name.values();
        let at_address = at_address.filter(|host| host.client.host == address);
        limits::HOST_NLM_CLIENTS.check(at_address.count())?;
        limits::NLM_CLIENTS.check(self.by_name.len())
    }
}

impl Nlm {
    /// Adds a host that had a record before the restart.
    pub(super) fn add_awaited_host(&self, name: ClientName) -> Arc<Host> {
        self.add_host(&mut self.hosts.table.lock(), name)
    }

    fn add_host(&self, table: &mut HostTable, name: ClientName) -> Arc<Host> {
        let route = name.nlm_route().expect("it is the name of an NLM client");
        // NFSv4's client IDs are random, so they will not meet these.
        table.added += 1;
        let id: ClientId = table.added;
        let protocol = Arc::new(NlmProtocol(self.this.clone()));
        let host = Arc::new(Host {
            client: Arc::new(Client::new(id, name.clone(), route.client.ip(), protocol)),
            route,
            nsm_state: 0.into(),
            checked_state: 0.into(),
            restart_report: Mutex::default(),
            is_privileged: Mutex::default(),
            shares: Mutex::default(),
            releases: Mutex::default(),
        });
        table.by_name.insert(name, host.clone());
        self.state.start_lease(&host.client);
        self.hosts.changed.notify_one();
        host
    }

    fn find_or_add_host(&self, name: ClientName, address: IpAddr) -> Result<BusyHost, Limit> {
        let mut table = self.hosts.table.lock();
        let known = table.by_name.get(&name).cloned().map(BusyHost::new);
        if let Some(host) = known.filter(|host| !host.client.lease.has_ended()) {
            return Ok(host);
        }
        table.check_limits(address)?;
        let host = self.add_host(&mut table, name);
        host.client.skip_reclaims();
        Ok(BusyHost::new(host))
    }
}

impl NlmHandler<'_> {
    /// Verifies the handle of a call, and then finds the host that calls itself `name`.
    pub(super) fn identify(
        &self,
        name: Netobj<'_>,
        handle: Netobj<'_>,
    ) -> Result<(BusyHost, FileId), Status> {
        let file = self.verify(handle)?;
        Ok((self.host(name)?, file))
    }

    pub(super) fn verify(&self, handle: Netobj<'_>) -> Result<FileId, Status> {
        if self.must_retry_later {
            return Err(Status::DENIED_GRACE_PERIOD);
        }
        let file = self.request.verify(handle.0);
        file.map_err(|error| convert::handle_status(self.request, error))
    }

    /// Finds or adds the calling host.
    pub(super) fn host(&self, name: Netobj<'_>) -> Result<BusyHost, Status> {
        let request = self.request;
        let host = self
            .nlm
            .find_or_add_host(self.host_name(name), request.client());
        let host = host.map_err(|limit| convert::status(request, limit.into()))?;
        *host.is_privileged.lock().get_or_insert(false) |= is_privileged(self.caller.peer());
        Ok(host)
    }

    pub(super) fn host_name(&self, name: Netobj<'_>) -> ClientName {
        ClientName {
            server: ServerOwner::Nlm(self.caller.route()),
            owner: name.0.into(),
            principal: PrincipalId::Anonymous,
        }
    }
}

impl BusyHost {
    pub(super) fn new(host: Arc<Host>) -> Self {
        host.client.lease.begin_call();
        Self(host)
    }
}

impl Deref for BusyHost {
    type Target = Arc<Host>;

    fn deref(&self) -> &Arc<Host> {
        &self.0
    }
}

impl Drop for BusyHost {
    fn drop(&mut self) {
        self.client.lease.end_call();
    }
}

struct NlmProtocol(Weak<Nlm>);

impl ClientProtocol for NlmProtocol {
    fn notify_lock<'a>(
        &'a self,
        client: &'a Client,
        owner: &'a [u8],
        file: Handle,
    ) -> BoxFuture<'a, ()> {
        if let Some(nlm) = self.0.upgrade() {
            nlm.blocked.wake(client.id, owner, file);
        }
        Box::pin(async {})
    }

    fn sends_reclaim_complete(&self, _: &Client) -> bool {
        false
    }

    fn addresses(&self, client: &Client) -> Vec<IpAddr> {
        vec![client.host]
    }

    fn describe(&self, client: &Client) -> ClientDescription {
        ClientDescription {
            name: client.name.owner.to_vec(),
            version: "3",
            connections: Vec::new(),
        }
    }

    fn ended(&self, client: &Client) {
        let Some(nlm) = self.0.upgrade() else {
            return;
        };
        let by_name = &mut nlm.hosts.table.lock().by_name;
        // A call may have replaced the host already.
        if by_name
            .get(&client.name)
            .is_some_and(|host| host.client.id == client.id)
        {
            by_name.remove(&client.name);
        }
        nlm.blocked.end_all(client.id);
        nlm.hosts.changed.notify_one();
    }
}
