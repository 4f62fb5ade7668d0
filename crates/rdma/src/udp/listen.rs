//! The passive side: one endpoint for each event loop, and the queue of their requests.

use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll, ready};

use flitfs_runtime::{Reservation, Spin, canonical, descriptors};
use tokio::runtime;
use tokio::sync::mpsc;

use super::channel::UdpChannel;
use super::driver::{self, Driver};
use super::endpoint::{HALF_OPEN_MAX, ListenState, QueuedRequest, SharedEndpoint};
use super::framing::Framing;
use super::socket::Socket;
use crate::config::Config;
use crate::error::Error;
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
    // Each UDP port has its own space of service ports, so any service port is free.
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
        if let Some(pool) = &config.pool {
            endpoint.lock().pool = pool.child();
        }
        let state = ListenState::new(addr.port(), config.clone(), index, sender.clone());
        endpoint.lock().listener = Some(state);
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
