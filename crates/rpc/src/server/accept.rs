//! Takes connections from listeners, and sees each through to its end.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use flitfs_rdma::capture::{Flow, Opener};
use flitfs_rdma::{self as rdma, Origin, Pool, Provider, canonical};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tracing::{debug, warn};

use super::connection::Connection;
use super::loops::Spread;
use super::service::{Peer, Service};
use super::threads::spawn_worker;
use crate::link::Responder;
use crate::rpcrdma::{RdmaResponder, private_data};
use crate::tcp::TcpLink;
use crate::{Error, Transport};

/// What all of a server's listeners and connections share.
pub(super) struct Acceptor<S> {
    service: Arc<S>,
    seats: Arc<Semaphore>,
    tcp_pool: Pool,
    /// When replies may be sent straight from files again. After that failed, the client calls
    /// again, and must then get the short read or the error that only a read into memory shows.
    files_from: Mutex<Instant>,
    next_warning: Mutex<Instant>,
}

impl<S: Service> Acceptor<S> {
    pub(super) fn new(service: Arc<S>) -> Self {
        Self {
            service,
            seats: Arc::new(Semaphore::new(CONNECTIONS_MAX)),
            tcp_pool: Pool::default(),
            files_from: Mutex::new(Instant::now()),
            next_warning: Mutex::new(Instant::now()),
        }
    }

    pub(super) async fn accept_tcp(self: Arc<Self>, listener: TcpListener, spread: Spread) {
        loop {
            let stream = match listener
                .accept()
                .await
                .and_then(|(stream, _)| stream.into_std())
            {
                Ok(stream) => stream,
                Err(error) => {
                    self.warn(format_args!("cannot accept a TCP connection: {error}"));
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            let Some(seat) = self.seat() else { continue };
            let (acceptor, event_loop) = (self.clone(), spread.idlest());
            let held = (seat, event_loop.clone());
            event_loop.spawn(async move {
                let _held = held;
                if let Err(error) = acceptor.serve_tcp(stream).await {
                    debug!("a TCP connection ended before it was served: {error}");
                }
            });
        }
    }

    async fn serve_tcp(&self, stream: std::net::TcpStream) -> io::Result<()> {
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
            self.serve(peer, session, link).await;
        }
        Ok(())
    }

    pub(super) async fn accept_rdma(
        self: Arc<Self>,
        provider: Provider,
        mut listener: rdma::Listener,
    ) {
        while let Ok(request) = listener.accept().await {
            let Some(seat) = self.seat() else { continue };
            let acceptor = self.clone();
            request.runtime().clone().spawn(async move {
                let _held = seat;
                match acceptor.serve_rdma(provider, request).await {
                    Ok(()) => {}
                    Err(error @ rdma::Error::LockedMemory { .. }) => {
                        acceptor.warn(format_args!("refused a connection: {error}"));
                    }
                    Err(error) => debug!("an RDMA connection ended before it was served: {error}"),
                }
            });
        }
    }

    async fn serve_rdma(
        &self,
        provider: Provider,
        request: rdma::Request,
    ) -> Result<(), rdma::Error> {
        let peer = Peer {
            transport: Transport::Rdma(provider),
            addr: request.peer_addr(),
            origin: request.origin(),
        };
        if let Some(session) = self.admit(peer).await {
            let link = RdmaResponder::new(request.accept(&private_data(true))?);
            self.serve(peer, session, link).await;
        }
        Ok(())
    }

    fn seat(&self) -> Option<OwnedSemaphorePermit> {
        let seat = self.seats.clone().try_acquire_owned().ok();
        if seat.is_none() {
            self.warn(format_args!(
                "refused a connection: {CONNECTIONS_MAX} are open already"
            ));
        }
        seat
    }

    async fn admit(&self, peer: Peer) -> Option<S::Session> {
        let service = self.service.clone();
        spawn_worker(move || service.admit(&peer)).await.ok()?
    }

    async fn serve(&self, peer: Peer, session: S::Session, link: impl Responder) {
        debug!("{} connected over {}", peer.addr, peer.transport);
        let files_from = *self.files_from.lock().expect("no panic under this lock");
        let mut connection = Connection::new(link, self.service.clone(), session, files_from);
        let end = connection.serve().await;
        if let Error::FileFailed(_) = end {
            *self.files_from.lock().expect("no panic under this lock") =
                Instant::now() + FILES_PAUSE;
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

const CONNECTIONS_MAX: usize = 4096;
/// A failed `accept` is mostly out of descriptors, and would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
const FILES_PAUSE: Duration = Duration::from_secs(60);
const WARNING_PAUSE: Duration = Duration::from_secs(10);
