//! The sockets that a server listens on.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::Arc;

use flitfs_nfs::listeners::Listener;
use flitfs_rpc::Transport;
use flitfs_rpc::rdma::{self, Fabric, Provider};
use flitfs_rpc::server::{self as rpc, Limits};
use flitfs_xdr::{Encode, Message};

use crate::StartError;
use crate::service::NfsService;

/// Where a server is to listen, and with how much memory for its calls.
#[derive(Clone)]
pub(crate) struct ListenConfig {
    /// The addresses to bind. If there are none, the loopback addresses are bound.
    pub(crate) addresses: Vec<IpAddr>,
    /// `None` means every available transport except Omni-Path.
    pub(crate) transports: Option<Vec<Transport>>,
    pub(crate) tcp_port: u16,
    pub(crate) rdma_port: u16,
    pub(crate) udp_port: u16,
    pub(crate) opa: rdma::OpaConfig,
    /// Whether any peer is admitted by its address alone. Verbs needs that, because a device does
    /// not tell which local user owns a connection.
    pub(crate) allows_addresses: bool,
    pub(crate) memory: usize,
}

/// The event loops with their bound sockets, and what was bound.
pub(crate) struct Listeners {
    pub(crate) rpc: rpc::Server,
    pub(crate) addresses: Vec<IpAddr>,
    pub(crate) ports: Ports,
    pub(crate) providers: Vec<Provider>,
    pub(crate) skipped: Vec<StartError>,
}

impl Listeners {
    /// The RDMA listeners, as a client with a key is told of them.
    pub(crate) fn describe_rdma(&self) -> Message {
        let describe = |provider: &Provider| {
            let udp_port = match provider {
                Provider::Roce => self.ports.udp,
                Provider::Opa => self.ports.opa,
                _ => None,
            };
            Some(Listener {
                provider: provider.name().as_bytes(),
                port: self.ports.rdma?.into(),
                udp_port: udp_port.map(u32::from),
            })
        };
        Vec::from_iter(self.providers.iter().filter_map(describe)).to_message()
    }
}

/// The ports that a server is bound to. They are the same on each of its addresses.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Ports {
    /// The TCP port of NFS, MOUNT and the lock service.
    pub tcp: u16,
    /// The UDP port of MOUNT and the lock service. It has the number of the TCP port, unless that
    /// was taken.
    pub mount_udp: u16,
    /// The RDMA service port, if RDMA is served.
    pub rdma: Option<u16>,
    /// The UDP port, if RoCE is served.
    pub udp: Option<u16>,
    /// The UDP port of Omni-Path, if that is served.
    pub opa: Option<u16>,
}

impl ListenConfig {
    pub(crate) fn check(&self) -> Result<(), StartError> {
        let bytes = self.memory;
        let bytes_min = Limits::MEMORY_MIN;
        if bytes < bytes_min {
            return Err(StartError::TooLittleMemory { bytes, bytes_min });
        }
        if let Some(named) = &self.transports
            && named.contains(&Transport::Udp)
        {
            return Err(StartError::Udp);
        }
        Ok(())
    }

    pub(crate) fn bind(&self, service: &Arc<NfsService>) -> Result<Listeners, StartError> {
        // A port that the kernel chose on the first address may be taken on the next, so try again
        // if that happens.
        for _ in 1..BIND_ATTEMPTS_MAX {
            match self.bind_once(service) {
                Err(error) if self.is_ephemeral_port_clash(&error) => {}
                Ok(bound)
                    if bound
                        .skipped
                        .iter()
                        .any(|error| self.is_ephemeral_port_clash(error)) => {}
                result => return result,
            }
        }
        self.bind_once(service)
    }

    fn bind_once(&self, service: &Arc<NfsService>) -> Result<Listeners, StartError> {
        let mut limits = Limits::default();
        limits.memory = self.memory;
        let rpc = rpc::Server::with_limits(limits)?;
        let addresses = self.addresses();
        let mut ports = Ports {
            tcp: self.tcp_port,
            mount_udp: 0,
            rdma: None,
            udp: None,
            opa: None,
        };
        for &ip in &addresses {
            let addr = SocketAddr::new(ip, ports.tcp);
            let bound = rpc
                .listen_tcp(service.clone(), addr)
                .map_err(|source| StartError::Tcp { addr, source })?;
            ports.tcp = bound.local_addr().port();
        }

        let mut providers = Vec::new();
        let mut skipped = Vec::new();
        let wanted = |&provider: &Provider| self.includes(Transport::Rdma(provider));
        for provider in PROVIDERS.into_iter().filter(wanted) {
            let (is_served, errors) =
                self.bind_provider(&rpc, service, provider, &addresses, &mut ports);
            skipped.extend(
                errors
                    .into_iter()
                    .map(|error| explain_iwarp_conflict(error, &providers, ports)),
            );
            providers.extend(is_served.then_some(provider));
        }
        if self.transports.is_some() && !skipped.is_empty() {
            return Err(skipped.swap_remove(0));
        }
        // This comes after RDMA, which may have been given this very UDP port.
        ports.mount_udp = bind_udp(&rpc, service, &addresses, ports.tcp)?;
        Ok(Listeners {
            rpc,
            addresses,
            ports,
            providers,
            skipped,
        })
    }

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

    /// Binds `provider` on each address. Returns whether it is served on any, and the errors.
    fn bind_provider(
        &self,
        rpc: &rpc::Server,
        service: &Arc<NfsService>,
        provider: Provider,
        addresses: &[IpAddr],
        ports: &mut Ports,
    ) -> (bool, Vec<StartError>) {
        if provider == Provider::Verbs
            && let Err(error) = self.check_verbs()
        {
            return (false, vec![error]);
        }
        let mut is_served = false;
        let mut errors = Vec::new();
        for &ip in addresses {
            match self.bind_rdma(rpc, service, provider, ip, ports) {
                Ok(()) => is_served = true,
                Err(error) => errors.push(error),
            }
            // Clients are told the first address, so stop at the first failure. Verbs is the
            // exception, because a device may have only some of the addresses.
            if !errors.is_empty() && provider != Provider::Verbs {
                break;
            }
        }
        (is_served, errors)
    }

    fn check_verbs(&self) -> Result<(), StartError> {
        rdma::devices().map_err(StartError::NoVerbs)?;
        if !self.allows_addresses {
            return Err(StartError::VerbsAllowsNobody);
        }
        Ok(())
    }

    /// Listens for one kind of RDMA on one address. It reuses the `ports` that are already bound,
    /// and records the ones that it binds.
    fn bind_rdma(
        &self,
        rpc: &rpc::Server,
        service: &Arc<NfsService>,
        provider: Provider,
        ip: IpAddr,
        ports: &mut Ports,
    ) -> Result<(), StartError> {
        let addr = SocketAddr::new(ip, ports.rdma.unwrap_or(self.rdma_port));
        let mut opa = self.opa;
        opa.udp_port = ports.opa.unwrap_or(opa.udp_port);
        let bound = rpc.listen_rdma(
            service.clone(),
            provider,
            addr,
            ports.udp.unwrap_or(self.udp_port),
            opa,
        );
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

    /// Whether `error` says that a port is in use although the caller asked for any free one.
    fn is_ephemeral_port_clash(&self, error: &StartError) -> bool {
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

impl Default for ListenConfig {
    fn default() -> Self {
        Self {
            addresses: Vec::new(),
            transports: None,
            tcp_port: NFS_TCP_PORT,
            rdma_port: NFS_RDMA_PORT,
            udp_port: rdma::Config::default().udp_port,
            opa: rdma::OpaConfig::default(),
            allows_addresses: false,
            memory: Limits::default().memory,
        }
    }
}

/// Listens on one UDP port of every address, and returns it. Clients ask rpcbind for this port, so
/// any will do if the `preferred` one is taken.
fn bind_udp(
    rpc: &rpc::Server,
    service: &Arc<NfsService>,
    addresses: &[IpAddr],
    preferred: u16,
) -> io::Result<u16> {
    let bind_all = |mut port| {
        let mut listeners = Vec::new();
        for &ip in addresses {
            match rpc.listen_udp(service.clone(), SocketAddr::new(ip, port)) {
                Ok(listener) => {
                    port = listener.local_addr().port();
                    listeners.push(listener);
                }
                Err(error) => {
                    listeners.into_iter().for_each(rpc::Listener::close);
                    return Err(error);
                }
            }
        }
        Ok(port)
    };
    (1..BIND_ATTEMPTS_MAX).fold(bind_all(preferred), |bound, _| {
        bound.or_else(|_| bind_all(0))
    })
}

/// Replaces `error` with a clearer one if our own verbs listener holds the port of software iWARP.
fn explain_iwarp_conflict(error: StartError, served: &[Provider], ports: Ports) -> StartError {
    if let StartError::Rdma {
        provider: Provider::Iwarp,
        ..
    } = error
        && error.kind() == Some(ErrorKind::AddrInUse)
        && served.contains(&Provider::Verbs)
        && let Some(port) = ports.rdma
        && let Some(device) = rdma::devices()
            .into_iter()
            .flatten()
            .find(|device| device.fabric == Fabric::Iwarp)
    {
        let device = device.name;
        return StartError::IwarpOnDevice { device, port };
    }
    error
}

/// The order of binding, with hardware first. All providers share one service port. Those that run
/// over UDP can use any service port, so they come last.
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
