//! Takes connections from listeners, and sees each through to its end.

use std::future::poll_fn;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use flitfs_rdma::capture::{Flow, Opener};
use flitfs_rdma::{self as rdma, Origin, Pool, Provider, TcpListener, canonical};
use tokio::net::TcpStream;
use tracing::{debug, warn};

use super::connection::Connection;
use super::limits::Limits;
use super::loops::Spread;
use super::seats::{NoSeat, Seat, Seats};
use super::service::{Peer, Service};
use super::threads::spawn_worker;
use crate::link::Responder;
use crate::rpcrdma::{RdmaResponder, private_data};
use crate::tcp::TcpLink;
use crate::{Error, Transport};

/// What all of a server's listeners and connections share.
pub(super) struct Acceptor<S> {
    service: Arc<S>,
    pub(super) seats: Arc<Seats>,
    stall: Duration,
    tcp_pool: Pool,
    /// When replies may be sent straight from files again. After that failed, the client calls
    /// again, and must then get the short read or the error that only a read into memory shows.
    files_from: Mutex<Instant>,
    next_warning: Mutex<Instant>,
}

impl<S: Service> Acceptor<S> {
    pub(super) fn new(service: Arc<S>, limits: Limits) -> Self {
        Self {
            service,
            seats: Seats::new(limits),
            stall: limits.stall,
            tcp_pool: Pool::default(),
            files_from: Mutex::new(Instant::now()),
            next_warning: Mutex::new(Instant::now()),
        }
    }

    pub(super) async fn accept_tcp(self: Arc<Self>, mut listener: TcpListener, spread: Spread) {
        loop {
            let stream = match poll_fn(|cx| listener.poll_accept(cx)).await {
                Ok(stream) => stream,
                Err(error) => {
                    self.warn(format_args!("cannot accept a TCP connection: {error}"));
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            let Some(seat) = self.seat(Transport::Tcp) else {
                continue;
            };
            let (acceptor, event_loop) = (self.clone(), spread.idlest());
            let load = event_loop.clone();
            event_loop.spawn(async move {
                let _load = load;
                if let Err(error) = acceptor.serve_tcp(stream, seat).await {
                    debug!("a TCP connection ended before it was served: {error}");
                }
            });
        }
    }

    async fn serve_tcp(&self, stream: std::net::TcpStream, seat: Seat) -> io::Result<()> {
        let (local, addr) = (
            canonical(stream.local_addr()?),
            canonical(stream.peer_addr()?),
        );
        let peer = Peer {
            transport: Transport::Tcp,
            addr,
            origin: Origin::Tcp { local, peer: addr },
        };
        if let Some(session) = self.admit(peer).await {
            let capture = Flow::open(local, addr, Opener::Peer);
            let link = TcpLink::new(TcpStream::from_std(stream)?, self.tcp_pool.clone(), capture)?;
            self.serve(peer, session, link, seat).await;
        }
        Ok(())
    }

    pub(super) async fn accept_rdma(
        self: Arc<Self>,
        provider: Provider,
        mut listener: rdma::Listener,
    ) {
        while let Ok(request) = listener.accept().await {
            let Some(seat) = self.seat(Transport::Rdma(provider)) else {
                request.reject_for_lack_of_room();
                continue;
            };
            let (acceptor, peer) = (self.clone(), request.peer_addr());
            request.runtime().clone().spawn(async move {
                match acceptor.serve_rdma(provider, request, seat).await {
                    Ok(()) => {}
                    Err(error @ rdma::Error::LockedMemory { .. }) => {
                        acceptor.warn(format_args!("refused a connection: {error}"));
                    }
                    Err(rdma::Error::Disconnected) => debug!("{peer} left before it was accepted"),
                    Err(error) => {
                        acceptor.warn(format_args!(
                            "cannot accept {peer} over {provider}: {error}"
                        ));
                    }
                }
            });
        }
    }

    async fn serve_rdma(
        &self,
        provider: Provider,
        request: rdma::Request,
        seat: Seat,
    ) -> Result<(), rdma::Error> {
        let peer = Peer {
            transport: Transport::Rdma(provider),
            addr: request.peer_addr(),
            origin: request.origin(),
        };
        if let Some(session) = self.admit(peer).await {
            let link = RdmaResponder::new(request.accept(&private_data(true))?);
            self.serve(peer, session, link, seat).await;
        }
        Ok(())
    }

    fn seat(&self, transport: Transport) -> Option<Seat> {
        match self.seats.take(transport) {
            Ok(seat) => return Some(seat),
            Err(NoSeat::Closed) => {}
            Err(cause) => self.warn(format_args!("refused a connection: {cause}")),
        }
        None
    }

    async fn admit(&self, peer: Peer) -> Option<S::Session> {
        let service = self.service.clone();
        spawn_worker(move || service.admit(&peer)).await.ok()?
    }

    async fn serve(&self, peer: Peer, session: S::Session, link: impl Responder, mut seat: Seat) {
        debug!("{} connected over {}", peer.addr, peer.transport);
        let files_from = *self.files_from.lock().expect("no panic under this lock");
        let connection = Connection::new(
            link,
            peer.transport,
            self.service.clone(),
            session,
            files_from,
            self.stall,
        );
        let end = connection.serve(&mut seat).await;
        match end {
            Error::FileFailed(_) => {
                *self.files_from.lock().expect("no panic under this lock") =
                    Instant::now() + FILES_PAUSE;
            }
            Error::Stalled | Error::TooLong { .. } | Error::CreditsExceeded => {
                self.warn(format_args!("dropped {}: {end}", peer.addr));
            }
            _ => {}
        }
        debug!("{} disconnected: {end}", peer.addr);
    }

    /// Warns at a rate that no flood of connections can raise.
    fn warn(&self, text: std::fmt::Arguments<'_>) {
        let mut next = self.next_warning.lock().expect("no panic under this lock");
        if Instant::now() >= *next {
            *next = Instant::now() + WARNING_PAUSE;
            warn!("{text}");
        }
    }
}

/// A failed `accept` is mostly out of descriptors, and would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const FILES_PAUSE: Duration = Duration::from_secs(60);
const WARNING_PAUSE: Duration = Duration::from_secs(10);
