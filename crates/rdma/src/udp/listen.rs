//! The passive side: one endpoint for each loop, and the rules for taking up a request.

use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use flitfs_runtime::{RateLimitedLog, Reservation, Spin, canonical, descriptors};
use tokio::runtime;
use tokio::sync::mpsc;

use super::channel::UdpChannel;
use super::driver::{self, Driver};
use super::endpoint::{Endpoint, SharedEndpoint};
use super::framing::{Framing, LinkAddress};
use super::socket::{self, Socket};
use crate::addr::Path;
use crate::config::Config;
use crate::error::{Error, RejectReason};
use crate::ib::cm::message::{CmMessage, ConnectionParams, Route};
use crate::ib::{Mtu, Qpn, packet};
use crate::listener::{Acceptor, Listener, Origin, Request};

pub(crate) fn listen(
    framing: Framing,
    mut addr: SocketAddr,
    config: &Config,
    loops: &[runtime::Handle],
) -> Result<Listener, Error> {
    let mut udp_addr = canonical(addr);
    udp_addr.set_port(framing.udp_port(config));
    let sockets =
        Socket::bind(framing, udp_addr, loops.len()).map_err(|error| match error.kind() {
            io::ErrorKind::AddrInUse => framing.port_taken(udp_addr),
            _ => error.into(),
        })?;
    let udp_port = sockets[0].local_addr().port();
    // Service ports belong to their UDP port, so all are free and any will do.
    if addr.port() == 0 {
        addr.set_port(udp_port);
    }

    let registered = sockets
        .into_iter()
        .zip(loops)
        .map(|(socket, runtime)| driver::register(socket, runtime));
    let endpoints = registered.collect::<io::Result<Vec<_>>>()?;
    let (sender, requests) = mpsc::channel(HALF_OPEN_MAX);
    for (index, (endpoint, runtime)) in endpoints.iter().zip(loops).enumerate() {
        let port = addr.port();
        let config = config.clone();
        let requests = sender.clone();
        if let Some(pool) = &config.pool {
            endpoint.lock().pool = pool.child();
        }
        endpoint.lock().listener = Some(ListenState {
            port,
            config,
            index,
            requests,
            refusals: RateLimitedLog::new(REFUSAL_LOG_INTERVAL),
        });
        runtime.spawn(
            Driver {
                endpoint: endpoint.clone(),
                group: endpoints.clone(),
                spin: Spin::ADAPTIVE,
            }
            .run(),
        );
    }
    Ok(Listener::new(
        UdpAcceptor {
            endpoints,
            loops: loops.to_vec(),
            requests,
            _descriptors: descriptors().charge(loops.len()),
        },
        addr,
        Some(udp_port),
    ))
}

/// What makes an endpoint take requests.
pub(super) struct ListenState {
    port: u16,
    config: Config,
    /// Which of the listener's endpoints this is.
    index: usize,
    requests: mpsc::Sender<QueuedRequest>,
    refusals: RateLimitedLog,
}

impl ListenState {
    /// Logs a refusal that the caller's user may need help with.
    pub(super) fn log_rejection(
        &self,
        path: &Path,
        link: LinkAddress,
        route: &Route,
        reason: RejectReason,
    ) {
        let cause = match reason {
            RejectReason::NO_LISTENER => format!(
                "it asked for RDMA port {}; use port {}",
                route.port.unwrap_or(0),
                self.port
            ),
            RejectReason::BAD_MTU => format!(
                "its packets of {} bytes do not fit this host's link; give both ends the same MTU",
                route.mtu.map_or(0, Mtu::bytes)
            ),
            RejectReason::NO_RESOURCES => "too many connections; try again later".to_owned(),
            _ => return,
        };
        self.log_refusal(path, link, &cause);
    }

    pub(super) fn log_refusal(&self, path: &Path, link: LinkAddress, cause: &str) {
        let peer = path.source.ip();
        self.refusals
            .warn(format_args!("refused {link} from {peer}: {cause}"));
    }
}

/// An entry that has no handle yet.
struct QueuedRequest {
    index: usize,
    qpn: Qpn,
    path: Path,
    answered: SocketAddr,
}

impl Endpoint {
    /// Passes a new REQ, which came along `path`, to the listener.
    pub(super) fn handle_connect_request(
        &mut self,
        path: &Path,
        link: LinkAddress,
        message: &CmMessage,
        params: &ConnectionParams,
        route: &Route,
    ) -> Result<(), RejectReason> {
        let listener = self
            .listener
            .as_ref()
            .filter(|listener| route.port == Some(listener.port));
        let listener = listener.ok_or(RejectReason::NO_LISTENER)?;
        let holds_standard_port =
            self.framing.is_standard() && path.source.port() == path.destination.port();
        if params.guid.is_flitfs() && holds_standard_port {
            return Err(RejectReason::PORT_REDIRECT);
        }
        let is_offered = match route.service {
            Some(packet::Service::Unreliable) => listener.config.unreliable,
            other => other.is_some(),
        };
        if !is_offered || !params.qpn.is_ordinary() {
            return Err(RejectReason::BAD_TRANSPORT);
        }
        let half_open = self
            .connections
            .values()
            .filter(|connection| connection.cm.is_connecting())
            .count();
        if half_open >= HALF_OPEN_MAX || self.connections.len() >= CONNECTIONS_MAX {
            return Err(RejectReason::NO_RESOURCES);
        }
        // A REP has no way to ask for a smaller MTU.
        let back = path.reply_path(params.guid.is_flitfs());
        let (_, mtu_max) = socket::route(self.framing, back.destination)
            .map_err(|_| RejectReason::NO_RESOURCES)?;
        let mtu = route
            .mtu
            .filter(|&mtu| Some(mtu) <= mtu_max)
            .ok_or(RejectReason::BAD_MTU)?;

        let index = listener.index;
        let mut config = listener.config.clone();
        config.unreliable = route.service == Some(packet::Service::Unreliable);
        let permit = listener
            .requests
            .clone()
            .try_reserve_owned()
            .map_err(|_| RejectReason::NO_RESOURCES)?;
        let (qpn, connection) = self
            .insert(back, link, mtu, &config)
            .ok_or(RejectReason::NO_RESOURCES)?;
        connection.cm.handle_request(message, params);
        permit.send(QueuedRequest {
            index,
            qpn,
            path: *path,
            answered: back.destination,
        });
        Ok(())
    }
}

struct UdpAcceptor {
    endpoints: Vec<SharedEndpoint>,
    loops: Vec<runtime::Handle>,
    requests: mpsc::Receiver<QueuedRequest>,
    /// For the socket of each endpoint.
    _descriptors: Reservation,
}

impl Acceptor for UdpAcceptor {
    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<Result<Request, Error>> {
        let QueuedRequest {
            index,
            qpn,
            path,
            answered,
        } = ready!(self.requests.poll_recv(cx)).ok_or(Error::LoopStopped)?;
        let channel = UdpChannel {
            endpoint: self.endpoints[index].clone(),
            qpn,
            peer_addr: path.source,
        };
        Poll::Ready(Ok(Request {
            peer_addr: path.source,
            origin: Origin::Udp {
                local: path.destination,
                peer: path.source,
                answered,
            },
            private_data: channel.peer_private_data(),
            runtime: self.loops[index].clone(),
            pending: Box::new(channel),
        }))
    }
}

impl Drop for UdpAcceptor {
    fn drop(&mut self) {
        for endpoint in &self.endpoints {
            let mut endpoint = endpoint.lock();
            endpoint.listener = None;
            endpoint.close_if_unused();
        }
        while let Ok(QueuedRequest { index, qpn, .. }) = self.requests.try_recv() {
            self.endpoints[index].lock().remove(qpn);
        }
    }
}

const REFUSAL_LOG_INTERVAL: Duration = Duration::from_secs(5);
/// Both for each loop.
pub(super) const HALF_OPEN_MAX: usize = 256;
const CONNECTIONS_MAX: usize = 4096;
