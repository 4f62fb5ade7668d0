//! The accepting side.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;

use super::Fabric;
use super::connect::{check_not_loopback, check_private_data, no_device_for};
use super::driver::{self, Peer};
use super::ffi::{CmEventKind, CmId, EventChannel, Offer};
use super::link::Link;
use crate::config::Config;
use crate::connection::Connection;
use crate::error::Error;
use crate::listener::{Acceptor, Listener, Origin, Pending, Request};
use crate::pool::Pool;

pub(crate) fn listen(
    addr: SocketAddr,
    config: &Config,
    loops: &[Handle],
) -> Result<Listener, Error> {
    let _entered = loops[0].enter();
    let first = Port::open(addr, config)?;
    let port = first
        .id
        .local_addr()
        .map_or(addr.port(), |bound| bound.port());
    let mut ports = vec![first];
    // Soft-iWARP rejects an IPv4 client of an IPv6 listener.
    if addr.ip() == Ipv6Addr::UNSPECIFIED {
        ports.push(Port::open((Ipv4Addr::UNSPECIFIED, port).into(), config)?);
    }
    let event_loop = |(index, runtime): (usize, &Handle)| {
        Arc::new(Loop {
            runtime: runtime.clone(),
            index,
            pool: Pool::default(),
            config: config.clone(),
        })
    };
    let requests = Requests {
        ports,
        loops: loops.iter().enumerate().map(event_loop).collect(),
    };
    Ok(Listener::new(
        requests,
        SocketAddr::new(addr.ip(), port),
        None,
    ))
}

struct Requests {
    ports: Vec<Port>,
    loops: Vec<Arc<Loop>>,
}

/// A listener on one address.
struct Port {
    events: AsyncFd<Arc<EventChannel>>,
    id: CmId,
}

/// What the connections on one event loop share. Its load is the number of references to it.
struct Loop {
    runtime: Handle,
    /// It chooses the completion vector, and so the processor that takes the interrupts.
    index: usize,
    pool: Pool,
    config: Config,
}

impl Port {
    fn open(addr: SocketAddr, config: &Config) -> Result<Self, Error> {
        let mut id = CmId::new()?;
        check_not_loopback(addr.ip())?;
        Link::check_limit(config)?;
        (id.listen(addr, BACKLOG)).map_err(|error| no_device_for(addr.ip(), error))?;
        let events = id.watch()?;
        Ok(Self { events, id })
    }

    fn poll_request(&mut self, cx: &mut Context<'_>) -> Poll<Result<(CmId, Offer), Error>> {
        loop {
            let mut ready =
                ready!(self.events.poll_read_ready(cx)).map_err(|_| Error::LoopStopped)?;
            let event = self.id.event().unwrap_or_else(|error| {
                tracing::debug!("cannot take a connection request: {error}");
                None
            });
            match event.map(|event| (event.kind, event.offer)) {
                None => ready.clear_ready(),
                Some((CmEventKind::Request(id), offer)) => return Poll::Ready(Ok((id, offer))),
                Some((CmEventKind::DeviceRemoved, _)) => {
                    return Poll::Ready(Err(Error::DeviceRemoved));
                }
                Some(_) => {}
            }
        }
    }
}

impl Acceptor for Requests {
    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<Result<Request, Error>> {
        for index in 0..self.ports.len() {
            while let Poll::Ready((id, offer)) = self.ports[index].poll_request(cx)? {
                if let Some(request) = self.request(id, offer) {
                    return Poll::Ready(Ok(request));
                }
            }
        }
        Poll::Pending
    }
}

impl Requests {
    fn request(&self, id: CmId, offer: Offer) -> Option<Request> {
        let mut peer_addr = id.peer_addr()?;
        // A request can claim any address, but only the one in its path gets our answers.
        if id.fabric().ok()? == Fabric::Roce {
            peer_addr.set_ip(id.peer_gid()?);
        }
        let idlest = self
            .loops
            .iter()
            .min_by_key(|seat| Arc::strong_count(seat))?;
        Some(Request {
            peer_addr,
            origin: Origin::Device,
            private_data: offer.private_data.clone(),
            runtime: idlest.runtime.clone(),
            pending: Box::new(Unanswered {
                id,
                offer,
                peer_addr,
                seat: idlest.clone(),
            }),
        })
    }
}

struct Unanswered {
    id: CmId,
    offer: Offer,
    peer_addr: SocketAddr,
    seat: Arc<Loop>,
}

impl Pending for Unanswered {
    fn accept(self: Box<Self>, private_data: &[u8]) -> Result<Connection, Error> {
        check_private_data(private_data, REPLY_DATA_BYTES_MAX)?;
        let Self {
            id,
            offer,
            peer_addr,
            seat,
        } = *self;
        let mut link = Link::new(id, &seat.config, &seat.pool, seat.index)?;
        let limits = link.pair.limits();
        let answer = Offer {
            private_data: private_data.to_vec(),
            initiator_depth: offer.initiator_depth.min(limits.initiator_depth),
            responder_resources: offer.responder_resources.min(limits.responder_resources),
            rnr_retry: seat.config.rnr_retry,
        };
        link.may_read = answer.initiator_depth > 0;
        link.pair.id().accept(&answer)?;
        let peer = Peer {
            addr: peer_addr,
            private_data: offer.private_data,
            has_confirmed: false,
        };
        let _entered = seat.runtime.enter();
        driver::start(link, peer, &seat.config, seat.clone())
    }
}

const BACKLOG: i32 = 1024;
/// InfiniBand's room, which is the least of any fabric.
const REPLY_DATA_BYTES_MAX: usize = 196;
