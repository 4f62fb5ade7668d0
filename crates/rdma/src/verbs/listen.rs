//! The accepting side.
//!
//! A listener on a single address is tied to the device and the hardware address that it had when
//! it was bound. The kernel tells it when either is gone, and it gets no requests from then on. The
//! listener is then destroyed, and binding is retried until it succeeds. A wildcard listener needs
//! none of this.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use flitfs_runtime::{LoopBalancer, Pool};
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;
use tokio::time::{Sleep, sleep};
use tracing::{debug, info, warn};

use super::connect::{check_not_loopback, check_private_data, no_device_for};
use super::domain::new_pool;
use super::driver::{self, PeerInfo};
use super::ffi::{CmEventKind, CmId, ConnParam, EventChannel};
use super::resources::DeviceResources;
use crate::config::Config;
use crate::connection::Connection;
use crate::device::Fabric;
use crate::error::Error;
use crate::listener::{Acceptor, Listener, Origin, PendingRequest, Request, log_failed_accept};

pub(crate) fn listen(
    addr: SocketAddr,
    config: &Config,
    loops: &[Handle],
) -> Result<Listener, Error> {
    let _entered = loops[0].enter();
    let first = AddressListener::open(addr, config)?;
    let port = first.addr.port();
    let mut listeners = vec![first];
    // Soft-iWARP rejects an IPv4 client of an IPv6 listener.
    if addr.ip() == Ipv6Addr::UNSPECIFIED {
        listeners.push(AddressListener::open(
            (Ipv4Addr::UNSPECIFIED, port).into(),
            config,
        )?);
    }
    let event_loop = |(index, runtime): (usize, &Handle)| VerbsLoop {
        runtime: runtime.clone(),
        index,
        pool: new_pool(),
        config: config.clone(),
    };
    let requests = VerbsAcceptor {
        listeners,
        loops: loops.iter().enumerate().map(event_loop).collect(),
    };
    Ok(Listener::new(
        requests,
        SocketAddr::new(addr.ip(), port),
        None,
    ))
}

struct VerbsAcceptor {
    listeners: Vec<AddressListener>,
    loops: LoopBalancer<VerbsLoop>,
}

/// A listener on one address.
struct AddressListener {
    addr: SocketAddr,
    state: BindState,
}

enum BindState {
    Listening {
        events: AsyncFd<Arc<EventChannel>>,
        id: CmId,
    },
    /// The listener holds no resource of the device, and tries to bind again when the timer fires.
    Unbound {
        timer: Pin<Box<Sleep>>,
        pause: Duration,
    },
}

/// An event loop, and what the verbs connections on it share.
struct VerbsLoop {
    runtime: Handle,
    /// Chooses the completion vector, and so the processor that takes the interrupts.
    index: usize,
    pool: Pool,
    config: Config,
}

impl AddressListener {
    fn open(mut addr: SocketAddr, config: &Config) -> Result<Self, Error> {
        let id = CmId::new()?;
        check_not_loopback(addr.ip())?;
        DeviceResources::check_limit(config)?;
        let state = BindState::listen(id, &mut addr)?;
        Ok(Self { addr, state })
    }

    fn poll_request(&mut self, cx: &mut Context<'_>) -> Poll<Result<(CmId, ConnParam), Error>> {
        loop {
            let (events, id) = match &mut self.state {
                BindState::Listening { events, id } => (events, id),
                BindState::Unbound { timer, pause } => {
                    ready!(timer.as_mut().poll(cx));
                    let next_pause = REBIND_PAUSE_MAX.min(*pause * 2);
                    self.rebind(next_pause);
                    continue;
                }
            };
            let mut ready = ready!(events.poll_read_ready(cx)).map_err(|_| Error::LoopStopped)?;
            let event = id.event().unwrap_or_else(|error| {
                log_failed_accept(error);
                None
            });
            let Some(event) = event else {
                ready.clear_ready();
                continue;
            };
            match event.kind {
                CmEventKind::Request(Ok(id)) => return Poll::Ready(Ok((id, event.param))),
                CmEventKind::Request(Err(error)) => log_failed_accept(error),
                CmEventKind::DeviceRemoved => self.unbind("its RDMA device was removed"),
                CmEventKind::AddressChanged => self.unbind("its hardware address has changed"),
                _ => {}
            }
        }
    }

    fn unbind(&mut self, cause: &str) {
        let addr = self.addr;
        warn!("not listening for verbs on {addr}: {cause}; trying to bind it again");
        self.state = BindState::unbound(REBIND_PAUSE_MIN);
    }

    fn rebind(&mut self, next_pause: Duration) {
        match CmId::new().and_then(|id| BindState::listen(id, &mut self.addr)) {
            Ok(state) => {
                info!("listening for verbs on {} again", self.addr);
                self.state = state;
            }
            Err(error) => {
                debug!("cannot listen for verbs on {} yet: {error}", self.addr);
                self.state = BindState::unbound(next_pause);
            }
        }
    }
}

impl BindState {
    /// Listens on `addr`, and fills in its port if that is 0.
    fn listen(mut id: CmId, addr: &mut SocketAddr) -> Result<Self, Error> {
        id.listen(*addr, BACKLOG)
            .map_err(|error| no_device_for(addr.ip(), error))?;
        if let Some(bound) = id.local_addr() {
            addr.set_port(bound.port());
        }
        let events = id.watch()?;
        Ok(Self::Listening { events, id })
    }

    fn unbound(pause: Duration) -> Self {
        let timer = Box::pin(sleep(pause));
        Self::Unbound { timer, pause }
    }
}

impl Acceptor for VerbsAcceptor {
    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<Result<Request, Error>> {
        for index in 0..self.listeners.len() {
            while let Poll::Ready((id, param)) = self.listeners[index].poll_request(cx)? {
                match self.request(id, param) {
                    Some(request) => return Poll::Ready(Ok(request)),
                    None => log_failed_accept("the device does not tell the peer's address"),
                }
            }
        }
        Poll::Pending
    }
}

impl VerbsAcceptor {
    fn request(&self, id: CmId, param: ConnParam) -> Option<Request> {
        let mut peer_addr = id.peer_addr()?;
        // A request can claim any address, but only the one in its path gets our answers.
        if id.fabric().ok()? == Fabric::Roce {
            peer_addr.set_ip(id.peer_gid()?);
        }
        let event_loop = self.loops.least_loaded();
        Some(Request {
            peer_addr,
            origin: Origin::Device,
            private_data: param.private_data.clone(),
            runtime: event_loop.runtime.clone(),
            pending: Box::new(VerbsRequest {
                id,
                param,
                peer_addr,
                event_loop: event_loop.clone(),
            }),
        })
    }
}

struct VerbsRequest {
    id: CmId,
    param: ConnParam,
    peer_addr: SocketAddr,
    event_loop: Arc<VerbsLoop>,
}

impl PendingRequest for VerbsRequest {
    fn accept(self: Box<Self>, private_data: &[u8]) -> Result<Connection, Error> {
        check_private_data(private_data, REPLY_DATA_BYTES_MAX)?;
        let Self {
            id,
            param,
            peer_addr,
            event_loop,
        } = *self;
        let mut resources =
            DeviceResources::new(id, &event_loop.config, &event_loop.pool, event_loop.index)?;
        let limits = resources.qp.limits();
        let reply = ConnParam {
            private_data: private_data.to_vec(),
            initiator_depth: param.initiator_depth.min(limits.initiator_depth),
            responder_resources: param.responder_resources.min(limits.responder_resources),
            rnr_retry: event_loop.config.rnr_retry,
        };
        resources.may_read = reply.initiator_depth > 0;
        resources.qp.id().accept(&reply)?;
        let peer = PeerInfo {
            addr: peer_addr,
            private_data: param.private_data,
            has_confirmed: false,
        };
        let _entered = event_loop.runtime.enter();
        driver::start(resources, peer, &event_loop.config, event_loop.clone())
    }
}

const BACKLOG: i32 = 1024;
const REBIND_PAUSE_MIN: Duration = Duration::from_millis(50);
const REBIND_PAUSE_MAX: Duration = Duration::from_secs(2);
/// InfiniBand's limit, which is the lowest of any fabric.
const REPLY_DATA_BYTES_MAX: usize = 196;
