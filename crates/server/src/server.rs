//! A running server.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use flitfs_rpc::Flavor;
use flitfs_rpc::rdma::Provider;
use flitfs_rpc::server as rpc;
use flitfs_rpc::tls::PublicKey;
use ipnet::IpNet;
use parking_lot::Mutex;
use tracing::warn;

use crate::listen::{ListenConfig, Ports};
use crate::loader::{
    DirectoryLoader, ExportsLoader, InstanceOpener, MountMonitor, SetLoader, TableInstaller,
};
use crate::metrics::Metrics;
use crate::policy::{Advice, Clients, XprtSec};
use crate::service::NfsService;
use crate::{Export, Exports, HealthCheck, Stalls, StartError, User};

/// A running server. Dropping it ends its connections and its threads, after waiting up to a second
/// for clients to return their delegations. [`Server::shutdown`] answers the calls in flight first.
#[must_use = "the server stops when it is dropped"]
pub struct Server {
    // These four fields must be dropped in this order. The first three hold the back ends, and the
    // fourth waits for those to close.
    _mount_monitor: Option<MountMonitor>,
    event_loops: EventLoops,
    loader: Arc<Mutex<Loader>>,
    wait_for_back_ends: WaitForBackEnds,

    health_check: Arc<HealthCheck>,
    metrics: Option<Arc<Metrics>>,
    addresses: Vec<IpAddr>,
    ports: Ports,
    providers: Vec<Provider>,
    skipped: Vec<StartError>,
    squash_user: User,
}

/// Where a server's exports come from.
pub(crate) enum Loader {
    Set(SetLoader),
    Directory(DirectoryLoader),
    File(Box<ExportsLoader>),
}

impl Server {
    /// The ports that the server listens on.
    pub fn ports(&self) -> Ports {
        self.ports
    }

    /// The addresses that the server listens on. There is at least one.
    pub fn addresses(&self) -> &[IpAddr] {
        &self.addresses
    }

    /// Whether a host of `network` could connect to one of the server's
    /// [addresses](Self::addresses).
    pub fn is_reachable_from(&self, network: &IpNet) -> bool {
        self.addresses
            .iter()
            .any(|&address| can_connect(network, address))
    }

    /// The hosts and networks in `exports` that [cannot reach](Self::is_reachable_from) the server.
    pub fn unreachable_clients<'a>(&self, exports: &'a Exports) -> Vec<&'a str> {
        let is_unreachable = |clients: &Clients| match clients {
            Clients::Host(addresses) => !addresses
                .iter()
                .any(|&ip| self.is_reachable_from(&ip.into())),
            Clients::Network(network) => !self.is_reachable_from(network),
            _ => false,
        };
        let rules = exports.rules().filter(|rule| is_unreachable(&rule.clients));
        Vec::from_iter(BTreeSet::from_iter(rules.map(|rule| &*rule.name)))
    }

    /// The kinds of RDMA that are served.
    pub fn providers(&self) -> &[Provider] {
        &self.providers
    }

    /// Why each default transport that is not served could not be started. This is empty if the
    /// transports were [named](crate::Builder::transports), since a failure then stops the start.
    pub fn skipped(&self) -> &[StartError] {
        &self.skipped
    }

    /// The user that squashed callers become, unless an export names another.
    pub fn squash_user(&self) -> User {
        self.squash_user
    }

    /// The flavor that the export at `path` prefers for its first clients, and the least that it
    /// demands of their connections.
    pub fn preferred_security(&self, path: &Path) -> Option<(Flavor, XprtSec)> {
        let table = self.service().table();
        let export = table
            .exports
            .iter()
            .find(|export| export.paths[0] == path)?;
        export.rules.first()?.options.preferred()
    }

    /// Whether any export takes a caller's word for who they are.
    pub fn trusts_callers(&self) -> bool {
        let table = self.service().table();
        let mut rules = table.exports.iter().flat_map(|export| &export.rules);
        self.public_key().is_none()
            && rules.any(|rule| rule.options.of_flavor(Flavor::Sys).is_some())
    }

    /// The key that the server shows, if it [requires keys](crate::Builder::require_keys).
    pub fn public_key(&self) -> Option<PublicKey> {
        self.service().security().tls.as_ref()?.key()
    }

    /// The server's counters, if [`Builder::metrics`](crate::Builder::metrics) turned them on.
    pub fn metrics(&self) -> Option<Arc<Metrics>> {
        self.metrics.clone()
    }

    /// A health check, which tells whether the server's event loops still respond.
    pub fn pulse(&self) -> Arc<HealthCheck> {
        self.health_check.clone()
    }

    /// A handle that tells which exports are stalled. It can be used after the server has stopped.
    pub fn stalls(&self) -> Arc<Stalls> {
        self.wait_for_back_ends.0.stalls.clone()
    }

    /// Replaces the exports that the server was [started with](crate::Builder::start_with). If this
    /// fails, nothing changes.
    ///
    /// The new exports apply to every call that begins after this returns, also on open
    /// connections. An export with the same path, file system (the same `Arc`) and key as an
    /// earlier one keeps its handles, and its clients keep their opens and locks. The file system
    /// of a withdrawn export is dropped when its last call has ended.
    pub fn set_exports(&self, exports: impl IntoIterator<Item = Export>) -> Result<(), StartError> {
        let exports = exports.into_iter().collect();
        match &mut *self.loader.lock() {
            Loader::Set(loader) => loader.load(exports, Advice::LIBRARY),
            _ => Err(StartError::TwoPolicies),
        }
    }

    /// Replaces the exports file that the server was [started with](crate::Builder::start_exports).
    ///
    /// The new exports apply to every call that begins after this returns, also on open
    /// connections. An entry that does not parse, or a file that could not be read, keeps its
    /// previous rules. Anything else that cannot be served is logged and left out. An export whose
    /// file system does not answer delays the reload by a few seconds at most, and stays in service
    /// if it was served before.
    pub fn reload(&self, exports: &Exports) -> Result<(), StartError> {
        let Loader::File(loader) = &mut *self.loader.lock() else {
            return Err(StartError::TwoPolicies);
        };
        loader.reload(exports);
        Ok(())
    }

    /// Which parts of the exports file are served now, and which are left out. `None` if the server
    /// has no exports file.
    pub fn exports(&self) -> Option<Exports> {
        match &*self.loader.lock() {
            Loader::File(loader) => Some(loader.exports().clone()),
            _ => None,
        }
    }

    /// Stops listening, finishes the calls in flight, delivers their replies and disconnects.
    ///
    /// This blocks for up to 20 seconds while calls finish and replies are sent. It logs each
    /// export on which calls remain unanswered.
    pub fn shutdown(mut self) {
        let stalls = self.stalls();
        self.event_loops.stop(|rpc| {
            rpc.drain();
            stalls.note_unanswered();
        });
        for path in stalls.paths() {
            warn!("stopping with calls unanswered on {path:?}, which is stalled");
        }
    }

    pub(crate) fn rpc(&self) -> &rpc::Server {
        let rpc = self.event_loops.rpc.as_ref();
        rpc.expect("it runs until it is dropped")
    }

    pub(crate) fn service(&self) -> &Arc<NfsService> {
        &self.event_loops.service
    }

    pub(crate) fn start(
        loader: Loader,
        listen: &ListenConfig,
        squash_user: User,
    ) -> Result<Self, StartError> {
        // This is declared first so that it is dropped last: a failed start must also wait for the
        // back ends to close.
        let wait_for_back_ends = WaitForBackEnds(loader.installer().instance_opener.clone());
        // A parameter would be dropped after that guard, so move the loader into a local.
        let loader = loader;
        let service = loader.installer().service.clone();
        let listeners = listen.bind(&service)?;
        _ = service.rdma_listeners.set(listeners.describe_rdma());
        let metrics = service.metrics();
        listeners.rpc.spawn(service.state().run());
        listeners
            .rpc
            .spawn(service.clone().run_lock_manager(listeners.ports.mount_udp));
        listeners
            .rpc
            .spawn(wait_for_back_ends.0.stalls.clone().run(metrics.clone()));
        let follows_mounts = !matches!(loader, Loader::Set(_));
        let loader = Arc::new(Mutex::new(loader));
        let mount_monitor = if follows_mounts {
            let loader = loader.clone();
            let refresh = move |have_mounts_changed| loader.lock().refresh(have_mounts_changed);
            Some(MountMonitor::start(refresh)?)
        } else {
            None
        };
        Ok(Self {
            _mount_monitor: mount_monitor,
            health_check: Arc::new(listeners.rpc.health_check()),
            event_loops: EventLoops {
                rpc: Some(listeners.rpc),
                service,
            },
            loader,
            wait_for_back_ends,
            metrics,
            addresses: listeners.addresses,
            ports: listeners.ports,
            providers: listeners.providers,
            skipped: listeners.skipped,
            squash_user,
        })
    }
}

impl Loader {
    fn installer(&self) -> &TableInstaller {
        match self {
            Self::Set(loader) => &loader.installer,
            Self::Directory(loader) => &loader.installer,
            Self::File(loader) => &loader.installer,
        }
    }

    fn refresh(&mut self, have_mounts_changed: bool) {
        match self {
            Self::Set(_) => {}
            Self::Directory(loader) => loader.refresh(),
            Self::File(loader) => loader.refresh(have_mounts_changed),
        }
    }
}

/// The event loops, and the NFSv4 state that must be wound up while they stop.
struct EventLoops {
    rpc: Option<rpc::Server>,
    service: Arc<NfsService>,
}

impl EventLoops {
    fn stop(&mut self, stop_serving: impl FnOnce(rpc::Server)) {
        if let Some(rpc) = self.rpc.take() {
            self.service.state().stop(|| stop_serving(rpc));
        }
    }
}

impl Drop for EventLoops {
    fn drop(&mut self) {
        self.stop(drop);
    }
}

/// When dropped, waits for the back ends to close, so that another server can lock their state
/// directories.
struct WaitForBackEnds(InstanceOpener);

impl Drop for WaitForBackEnds {
    fn drop(&mut self) {
        let has_stalls = !self.0.stalls.paths().is_empty();
        let wait = if has_stalls {
            CLOSE_WAIT_STALLED
        } else {
            CLOSE_WAIT
        };
        if !self.0.await_closing(wait) {
            warn!("an export has not closed after {wait:?}, and is left to do so");
        }
    }
}

fn can_connect(from: &IpNet, to: IpAddr) -> bool {
    let is_same_family = from.addr().is_ipv4() == to.is_ipv4();
    if to.is_loopback() {
        from.contains(&to) || is_same_family && from.addr().is_loopback()
    } else {
        // `::` accepts IPv4 too.
        is_same_family || to == Ipv6Addr::UNSPECIFIED
    }
}

const CLOSE_WAIT: Duration = Duration::from_secs(5);
const CLOSE_WAIT_STALLED: Duration = Duration::from_secs(1);
