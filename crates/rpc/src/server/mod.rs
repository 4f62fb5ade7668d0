//! Answering calls.
//!
//! A [`Server`] runs one event loop per core, and a connection stays on its loop for life.

mod accept;
mod backchannel;
mod connection;
mod limits;
mod loops;
mod pace;
mod pulse;
mod seats;
mod service;
mod striped;
mod threads;
mod traffic;

use std::net::SocketAddr;
use std::sync::Arc;
use std::{fmt, io};

use flitfs_rdma::{self as rdma, Provider, TcpListener};
use tokio::task::JoinSet;

use crate::rpcrdma::RdmaResponder;
use accept::Acceptor;
pub use backchannel::Backchannel;
pub use flitfs_rdma::Origin;
pub use limits::Limits;
use loops::Loops;
pub use pulse::Pulse;
pub use service::{Call, Fault, Peer, Service};
pub use striped::Striped;
pub use threads::{confine_to_this_thread, spawn_worker};
pub use traffic::{Totals, Traffic};

/// Serves a [`Service`] on threads of its own. Dropping it cuts its connections off, and waits
/// for the calls that are running.
pub struct Server<S> {
    listeners: JoinSet<()>,
    loops: Loops,
    acceptor: Arc<Acceptor<S>>,
}

impl<S: Service> Server<S> {
    /// Starts the event loops. Nothing is served until there is a listener.
    pub fn new(service: Arc<S>) -> io::Result<Self> {
        Self::with_limits(service, Limits::default())
    }

    /// Like [`Self::new`], with other limits than the defaults.
    pub fn with_limits(service: Arc<S>, limits: Limits) -> io::Result<Self> {
        Ok(Self {
            listeners: JoinSet::new(),
            loops: Loops::start()?,
            acceptor: Arc::new(Acceptor::new(service, limits)),
        })
    }

    /// Listens on TCP and returns the bound address. `[::]` takes IPv4 as well.
    pub fn listen_tcp(&mut self, addr: SocketAddr) -> io::Result<SocketAddr> {
        let spread = self.loops.spread();
        let event_loop = spread.idlest();
        let _entered = event_loop.enter();
        let listener = TcpListener::bind(addr)?;
        let bound = listener.local_addr()?;
        let accepting = self.acceptor.clone().accept_tcp(listener, spread.clone());
        self.listeners.spawn_on(accepting, &event_loop);
        Ok(bound)
    }

    /// Listens on an RDMA service port, for software RoCE on `udp_port`, and for Omni-Path as
    /// `opa` says. Any port may be 0.
    pub fn listen_rdma(
        &mut self,
        provider: Provider,
        addr: SocketAddr,
        udp_port: u16,
        opa: rdma::OpaConfig,
    ) -> Result<RdmaAddr, rdma::Error> {
        let config = rdma::Config {
            udp_port,
            opa,
            ..RdmaResponder::config()
        };
        let spread = self.loops.spread();
        let listener = rdma::Listener::bind(provider, addr, &config, &spread.handles())?;
        let bound = RdmaAddr {
            addr: listener.local_addr(),
            udp_port: listener.udp_port(),
        };
        let accepting = self.acceptor.clone().accept_rdma(provider, listener);
        self.listeners.spawn_on(accepting, &spread.idlest());
        Ok(bound)
    }

    /// Runs a task of the service's own on one of the event loops, until the server ends.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.loops.spread().idlest().spawn(task);
    }

    /// A way to check that the event loops turn.
    pub fn pulse(&self) -> Pulse {
        Pulse::new(self.loops.spread().handles())
    }

    /// Stops listening, answers the calls that have arrived, and disconnects in order. That blocks
    /// for up to [`Limits::drain`], and then for as long as dropping does.
    pub fn shutdown(mut self) {
        self.listeners.abort_all();
        self.acceptor.seats.clear();
    }
}

impl<S> fmt::Debug for Server<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").finish_non_exhaustive()
    }
}

/// Where an RDMA listener is bound.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct RdmaAddr {
    /// The address and service port.
    pub addr: SocketAddr,
    /// The UDP port, for a provider that has one.
    pub udp_port: Option<u16>,
}
