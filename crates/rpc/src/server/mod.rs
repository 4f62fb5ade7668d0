//! Answering calls.
//!
//! A [`Server`] runs one event loop per core, and a connection stays on its loop for life. Each of
//! its listeners has a [`Service`], and all share its [`Limits`].

mod accept;
mod authenticator;
mod backchannel;
mod calls;
mod connection;
mod connection_limit;
mod dispatch;
mod eviction_queue;
mod health;
mod kerberos;
mod limits;
mod memory;
mod orphans;
mod sequence_window;
mod service;
mod striped;
mod traffic;
mod udp;
mod window;

use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::{fmt, io, thread};

use accept::{Acceptor, Resources};
pub use authenticator::Authenticator;
pub use backchannel::Backchannel;
pub use eviction_queue::{EvictionQueue, EvictionSlot};
pub use flitfs_rdma::Origin;
use flitfs_rdma::{self as rdma, Provider};
use flitfs_runtime::{EventLoops, LoopBalancer, TcpListener};
pub use health::HealthCheck;
pub use kerberos::{Kerberos, UserLookup};
pub use limits::Limits;
use parking_lot::Mutex;
pub use service::{Call, Demand, Peer, Program, Service};
pub use striped::Striped;
use tokio::runtime::Handle;
use tokio::task::{AbortHandle, JoinHandle};
pub use traffic::{Totals, Traffic};

use crate::rpcrdma::RdmaResponder;

/// Serves calls on threads of its own. Dropping it cuts its connections off and drops the calls
/// that are suspended, without waiting for any blocking work.
pub struct Server {
    listeners: Mutex<Vec<AbortHandle>>,
    loops: EventLoops,
    balancer: LoopBalancer,
    resources: Arc<Resources>,
}

impl Server {
    /// Starts the event loops. Nothing is served until there is a listener.
    pub fn new() -> io::Result<Self> {
        Self::with_limits(Limits::default())
    }

    /// Like [`Self::new`], with other limits than the defaults.
    pub fn with_limits(limits: Limits) -> io::Result<Self> {
        let loops = EventLoops::start(thread::available_parallelism()?.get())?;
        Ok(Self {
            listeners: Mutex::default(),
            balancer: loops.handles().iter().cloned().collect(),
            loops,
            resources: Arc::new(Resources::new(limits)),
        })
    }

    /// Serves `service` on TCP. `[::]` takes IPv4 as well.
    pub fn listen_tcp(&self, service: Arc<impl Service>, addr: SocketAddr) -> io::Result<Listener> {
        let event_loop = self.balancer.least_loaded();
        let _entered = event_loop.enter();
        let listener = TcpListener::bind(addr)?;
        let bound = listener.local_addr()?;
        let acceptor = Acceptor::new(service, self.resources.clone());
        let accepting = acceptor.accept_tcp(listener, self.balancer.clone());
        Ok(self.start_listener(&event_loop, bound, accepting))
    }

    /// Serves `service` on UDP. `[::]` takes IPv4 as well. A reply that is longer than its call is
    /// sent only to a [known host](Service::is_known_host).
    pub fn listen_udp(&self, service: Arc<impl Service>, addr: SocketAddr) -> io::Result<Listener> {
        let event_loop = self.balancer.least_loaded();
        let _entered = event_loop.enter();
        let socket = udp::Socket::bind(addr)?;
        let bound = socket.local_addr();
        Ok(self.start_listener(&event_loop, bound, udp::serve(service, socket)))
    }

    /// Serves `service` on an RDMA service port, for software RoCE on `udp_port`, and for Omni-Path
    /// as `opa` says. Any port may be 0.
    pub fn listen_rdma(
        &self,
        service: Arc<impl Service>,
        provider: Provider,
        addr: SocketAddr,
        udp_port: u16,
        opa: rdma::OpaConfig,
    ) -> Result<RdmaAddr, rdma::Error> {
        let config = rdma::Config {
            udp_port,
            opa,
            pool: Some(self.resources.pool.clone()),
            ..RdmaResponder::config()
        };
        let listener = rdma::Listener::bind(provider, addr, &config, self.loops.handles())?;
        let bound = RdmaAddr {
            addr: listener.local_addr(),
            udp_port: listener.udp_port(),
        };
        let acceptor = Acceptor::new(service, self.resources.clone());
        let accepting = acceptor.accept_rdma(provider, listener);
        self.start_listener(&self.balancer.least_loaded(), bound.addr, accepting);
        Ok(bound)
    }

    /// Runs a task of a service's own on one of the event loops, until the server ends.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.balancer.least_loaded().spawn(task);
    }

    /// A health check of the event loops.
    pub fn health_check(&self) -> HealthCheck {
        HealthCheck::new(self.loops.handles().to_vec())
    }

    /// Stops listening, answers the calls that have arrived, and disconnects in order.
    ///
    /// That blocks for up to [`Limits::drain`]. A connection is given up once none of its calls has
    /// ended for about five seconds.
    pub fn shutdown(self) {
        self.drain();
    }

    /// Like [`Self::shutdown`], but the calls that were given up on still run when this returns.
    pub fn drain(&self) {
        self.listeners.lock().iter().for_each(AbortHandle::abort);
        self.resources
            .connection_limit
            .clear(self.resources.limits.drain);
    }

    fn start_listener(
        &self,
        event_loop: &Handle,
        addr: SocketAddr,
        listening: impl Future<Output = ()> + Send + 'static,
    ) -> Listener {
        let task = event_loop.spawn(listening);
        let mut listeners = self.listeners.lock();
        listeners.retain(|listener| !listener.is_finished());
        listeners.push(task.abort_handle());
        Listener {
            addr,
            task,
            event_loop: event_loop.clone(),
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Server").finish_non_exhaustive()
    }
}

/// A TCP or UDP port of a [`Server`]. If this is dropped, the port is served until the server ends.
#[derive(Debug)]
pub struct Listener {
    addr: SocketAddr,
    task: JoinHandle<()>,
    event_loop: Handle,
}

impl Listener {
    /// The bound address.
    pub fn local_addr(&self) -> SocketAddr {
        self.addr
    }

    /// Stops listening, and blocks until the port is free. Open connections stay, but calls
    /// over UDP are dropped with their socket.
    pub fn close(self) {
        self.task.abort();
        let (sender, ended) = mpsc::channel::<()>();
        self.event_loop.spawn(async move {
            _ = self.task.await;
            drop(sender);
        });
        _ = ended.recv();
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
