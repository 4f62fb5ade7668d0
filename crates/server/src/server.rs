//! A running server and the sockets that it listens on.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use flitfs_fs::FileSystem;
use flitfs_rpc::Transport;
use flitfs_rpc::rdma::{self, Fabric, Provider};
use flitfs_rpc::server as rpc;
use ipnet::IpNet;

use crate::loader::{ExportsLoader, Monitor};
use crate::metrics::Metrics;
use crate::policy::Clients;
use crate::service::Nfs;
use crate::v4::State;
use crate::{Exports, Pulse, StartError, User};

/// A running server. Dropping it ends its connections and its threads, after waiting up to a second
/// for clients to return their delegations. [`Server::shutdown`] answers the calls in flight first.
#[must_use = "the server stops when it is dropped"]
pub struct Server {
    /// Set if it follows mounts.
    monitor: Option<Monitor>,
    running: Box<dyn Shutdown>,
    pulse: Arc<Pulse>,
    metrics: Option<Arc<Metrics>>,
    /// Set if it serves an exports file.
    loader: Option<Arc<Mutex<ExportsLoader>>>,
    addresses: Vec<IpAddr>,
    ports: Ports,
    pub(crate) serves_tcp: bool,
    providers: Vec<Provider>,
    skipped: Vec<StartError>,
    squash_user: User,
}

/// The ports that a server is bound to. They are the same on each of its addresses.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Ports {
    /// The TCP port of NFS and MOUNT.
    pub tcp: u16,
    /// The RDMA service port, if RDMA is served.
    pub rdma: Option<u16>,
    /// The UDP port, if RoCE is served.
    pub udp: Option<u16>,
    /// The UDP port of Omni-Path, if that is served.
    pub opa: Option<u16>,
}

impl Server {
    /// The ports that it listens on.
    pub fn ports(&self) -> Ports {
        self.ports
    }

    /// The addresses that it listens on; at least one.
    pub fn addresses(&self) -> &[IpAddr] {
        &self.addresses
    }

    /// Whether a host of `network` could connect to one of its [addresses](Self::addresses).
    pub fn is_reachable_from(&self, network: &IpNet) -> bool {
        (self.addresses.iter()).any(|&address| can_connect(network, address))
    }

    /// The hosts and networks in `exports` that it is not [reachable from](Self::is_reachable_from).
    pub fn unreachable_clients<'a>(&self, exports: &'a Exports) -> Vec<&'a str> {
        let is_unreachable = |clients: &Clients| match clients {
            Clients::Host(addresses) => !addresses
                .iter()
                .any(|&it| self.is_reachable_from(&it.into())),
            Clients::Network(network) => !self.is_reachable_from(network),
            _ => false,
        };
        let rules = exports.rules().filter(|rule| is_unreachable(&rule.clients));
        Vec::from_iter(BTreeSet::from_iter(rules.map(|rule| &*rule.name)))
    }

    /// The kinds of RDMA that it serves.
    pub fn providers(&self) -> &[Provider] {
        &self.providers
    }

    /// Why each transport that was not asked for by name, and is not served, could not be.
    pub fn skipped(&self) -> &[StartError] {
        &self.skipped
    }

    /// The user that squashed callers become, unless an exports file names another.
    pub fn squash_user(&self) -> User {
        self.squash_user
    }

    /// Its counters, if it was [built](crate::Builder::metrics) to have any.
    pub fn metrics(&self) -> Option<Arc<Metrics>> {
        self.metrics.clone()
    }

    /// A way to check that its event loops turn.
    pub fn pulse(&self) -> Arc<Pulse> {
        self.pulse.clone()
    }

    /// Serves `exports` in place of those that it was [started](crate::Builder::start_exports) with.
    ///
    /// Every call that begins after this returns is judged by them, on the connections that are
    /// open too. An entry that does not parse, or a file that could not be read, keeps its previous
    /// rules. Whatever else cannot be served is logged and left out.
    pub fn reload(&self, exports: &Exports) -> Result<(), StartError> {
        lock(self.loader.as_ref().ok_or(StartError::TwoPolicies)?).reload(exports);
        Ok(())
    }

    /// What it serves now of its exports file, and what it leaves out. `None` if it has no such file.
    pub fn exports(&self) -> Option<Exports> {
        Some(lock(self.loader.as_ref()?).exports().clone())
    }

    pub(crate) fn following_exports(mut self, loader: ExportsLoader) -> Result<Self, StartError> {
        let loader = Arc::new(Mutex::new(loader));
        self.loader = Some(loader.clone());
        let refresh = move |have_mounts_changed| lock(&loader).refresh(have_mounts_changed);
        Ok(self.with_monitor(Monitor::start(refresh)?))
    }

    pub(crate) fn with_monitor(mut self, monitor: Monitor) -> Self {
        self.monitor = Some(monitor);
        self
    }

    /// Stops listening, finishes the calls in flight, delivers their replies and disconnects.
    ///
    /// This blocks: for up to 20 seconds for the replies, and until every running call has returned.
    pub fn shutdown(self) {
        self.running.shutdown();
    }

    pub(crate) fn start<F: FileSystem>(
        service: &Arc<Nfs<F>>,
        listen: &Listen,
        squash_user: User,
    ) -> Result<Self, StartError> {
        // The port that the kernel chose on the first address may be taken on the next.
        for _ in 1..BIND_ATTEMPTS_MAX {
            match Self::bind(service, listen, squash_user) {
                Err(error) if listen.is_bad_luck(&error) => {}
                Ok(server) if server.skipped.iter().any(|error| listen.is_bad_luck(error)) => {}
                result => return result,
            }
        }
        Self::bind(service, listen, squash_user)
    }

    fn bind<F: FileSystem>(
        service: &Arc<Nfs<F>>,
        listen: &Listen,
        squash_user: User,
    ) -> Result<Self, StartError> {
        let mut rpc = rpc::Server::new(service.clone())?;
        let addresses = listen.addresses();
        let mut ports = Ports {
            tcp: listen.tcp_port,
            rdma: None,
            udp: None,
            opa: None,
        };
        for &ip in &addresses {
            let addr = SocketAddr::new(ip, ports.tcp);
            let bound = rpc
                .listen_tcp(addr)
                .map_err(|source| StartError::Tcp { addr, source })?;
            ports.tcp = bound.port();
        }

        let (mut providers, mut skipped) = (Vec::new(), Vec::new());
        let wanted = |&provider: &Provider| listen.includes(Transport::Rdma(provider));
        for provider in PROVIDERS.into_iter().filter(wanted) {
            let (is_served, errors) =
                listen.bind_provider(&mut rpc, provider, &addresses, &mut ports);
            skipped.extend(
                errors
                    .into_iter()
                    .map(|error| blame_device(error, &providers, ports)),
            );
            providers.extend(is_served.then_some(provider));
        }
        if listen.transports.is_some() && !skipped.is_empty() {
            return Err(skipped.swap_remove(0));
        }
        Ok(Self {
            pulse: Arc::new(rpc.pulse()),
            metrics: service.metrics(),
            running: Box::new(Running::new(rpc, service.state())),
            addresses,
            ports,
            providers,
            skipped,
            loader: None,
            monitor: None,
            serves_tcp: listen.includes(Transport::Tcp),
            squash_user,
        })
    }
}

/// The event loops, and the state that is to be put in order as they stop.
struct Running<F: FileSystem> {
    rpc: Option<rpc::Server<Nfs<F>>>,
    state: Arc<State<F>>,
}

impl<F: FileSystem> Running<F> {
    fn new(rpc: rpc::Server<Nfs<F>>, state: Arc<State<F>>) -> Self {
        rpc.spawn(state.clone().run());
        let rpc = Some(rpc);
        Self { rpc, state }
    }
}

trait Shutdown: Send + Sync {
    fn shutdown(self: Box<Self>);
}

impl<F: FileSystem> Shutdown for Running<F> {
    fn shutdown(mut self: Box<Self>) {
        if let Some(rpc) = self.rpc.take() {
            self.state.stop(|| rpc.shutdown());
        }
    }
}

impl<F: FileSystem> Drop for Running<F> {
    fn drop(&mut self) {
        if let Some(rpc) = self.rpc.take() {
            self.state.stop(|| drop(rpc));
        }
    }
}

fn lock(loader: &Mutex<ExportsLoader>) -> MutexGuard<'_, ExportsLoader> {
    loader.lock().unwrap_or_else(PoisonError::into_inner)
}

fn can_connect(from: &IpNet, to: IpAddr) -> bool {
    let is_same_family = from.addr().is_ipv4() == to.is_ipv4();
    if to.is_loopback() {
        from.contains(&to) || is_same_family && from.addr().is_loopback()
    } else {
        // `::` takes IPv4 as well.
        is_same_family || to == Ipv6Addr::UNSPECIFIED
    }
}

/// Names the cause if software iWARP lost its port to our own verbs listener.
fn blame_device(error: StartError, served: &[Provider], ports: Ports) -> StartError {
    if let StartError::Rdma {
        provider: Provider::Iwarp,
        ..
    } = error
        && error.kind() == Some(ErrorKind::AddrInUse)
        && served.contains(&Provider::Verbs)
        && let Some(port) = ports.rdma
        && let Some(device) =
            (rdma::devices().into_iter().flatten()).find(|device| device.fabric == Fabric::Iwarp)
    {
        let device = device.name;
        return StartError::IwarpOnDevice { device, port };
    }
    error
}

/// Where a server is to listen.
#[derive(Clone)]
pub(crate) struct Listen {
    /// Loopback if empty.
    pub(crate) addresses: Vec<IpAddr>,
    /// `None` for whichever can be had, but for Omni-Path.
    pub(crate) transports: Option<Vec<Transport>>,
    pub(crate) tcp_port: u16,
    pub(crate) rdma_port: u16,
    pub(crate) udp_port: u16,
    pub(crate) opa: rdma::OpaConfig,
    /// Whether any peer is let in for its address alone.
    pub(crate) allows_addresses: bool,
}

impl Listen {
    pub(crate) fn includes(&self, transport: Transport) -> bool {
        match &self.transports {
            Some(named) => named.contains(&transport),
            None => transport != Transport::Rdma(Provider::Opa),
        }
    }

    fn addresses(&self) -> Vec<IpAddr> {
        if !self.addresses.is_empty() {
            return self.addresses.clone();
        }
        let mut loopback = vec![Ipv4Addr::LOCALHOST.into()];
        // Containers often have no IPv6 at all.
        if TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).is_ok() {
            loopback.push(Ipv6Addr::LOCALHOST.into());
        }
        loopback
    }

    /// Returns whether `provider` is served at all, and why not wherever it is not.
    fn bind_provider<F: FileSystem>(
        &self,
        rpc: &mut rpc::Server<Nfs<F>>,
        provider: Provider,
        addresses: &[IpAddr],
        ports: &mut Ports,
    ) -> (bool, Vec<StartError>) {
        if provider == Provider::Verbs
            && let Err(error) = self.check_verbs()
        {
            return (false, vec![error]);
        }
        let (mut is_served, mut errors) = (false, Vec::new());
        for &ip in addresses {
            match self.bind_rdma(rpc, provider, ip, ports) {
                Ok(()) => is_served = true,
                Err(error) => errors.push(error),
            }
            // Clients are told of the first address, so the rest are no use without it. A device
            // is another matter, as it can have only some of the addresses.
            if !errors.is_empty() && provider != Provider::Verbs {
                break;
            }
        }
        (is_served, errors)
    }

    fn check_verbs(&self) -> Result<(), StartError> {
        rdma::devices().map_err(StartError::NoVerbs)?;
        (self.allows_addresses.then_some(())).ok_or(StartError::VerbsAllowsNobody)
    }

    /// Listens for one kind of RDMA, on those of `ports` that are settled, and settles the rest.
    fn bind_rdma<F: FileSystem>(
        &self,
        rpc: &mut rpc::Server<Nfs<F>>,
        provider: Provider,
        ip: IpAddr,
        ports: &mut Ports,
    ) -> Result<(), StartError> {
        let addr = SocketAddr::new(ip, ports.rdma.unwrap_or(self.rdma_port));
        let mut opa = self.opa;
        opa.udp_port = ports.opa.unwrap_or(opa.udp_port);
        let bound = rpc.listen_rdma(provider, addr, ports.udp.unwrap_or(self.udp_port), opa);
        let bound = bound.map_err(|source| StartError::Rdma {
            provider,
            ip,
            source,
        })?;
        ports.rdma = Some(bound.addr.port());
        match provider {
            Provider::Roce => ports.udp = bound.udp_port,
            Provider::Opa => ports.opa = bound.udp_port,
            _ => {}
        }
        Ok(())
    }

    /// Whether `error` is about a port that the caller left to chance.
    fn is_bad_luck(&self, error: &StartError) -> bool {
        let port = match error {
            StartError::Tcp { .. } => self.tcp_port,
            StartError::Rdma {
                provider: Provider::Roce,
                ..
            } => self.udp_port,
            StartError::Rdma {
                provider: Provider::Opa,
                ..
            } => self.opa.udp_port,
            _ => self.rdma_port,
        };
        port == 0 && error.kind() == Some(ErrorKind::AddrInUse)
    }
}

impl Default for Listen {
    fn default() -> Self {
        Self {
            addresses: Vec::new(),
            transports: None,
            tcp_port: NFS_TCP_PORT,
            rdma_port: NFS_RDMA_PORT,
            udp_port: rdma::Config::default().udp_port,
            opa: rdma::OpaConfig::default(),
            allows_addresses: false,
        }
    }
}

/// In the order of binding, hardware first. They share one service port, and those over UDP, for
/// which any is free, come last.
const PROVIDERS: [Provider; 4] = [
    Provider::Verbs,
    Provider::Iwarp,
    Provider::Roce,
    Provider::Opa,
];
const NFS_TCP_PORT: u16 = 2049;
/// RFC 8267 §9.
const NFS_RDMA_PORT: u16 = 20049;
const BIND_ATTEMPTS_MAX: usize = 8;
