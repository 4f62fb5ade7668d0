//! Accepts connections, admits them, and serves each until it ends.

use std::future::poll_fn;
use std::io;
use std::num::NonZeroUsize;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flitfs_capture::{Flow, Opener};
use flitfs_rdma::{self as rdma, Origin, Provider};
use flitfs_runtime::{LoopBalancer, Pool, RateLimitedLog, TcpListener, canonical};
use flitfs_tls::PeerIdentity;
use parking_lot::Mutex;
use tracing::debug;

use super::backchannel::ReverseCalls;
use super::connection::{Connection, STOPPING_WORK_TIMEOUT};
use super::connection_limit::{CloseReason, ConnectionLimit, ConnectionPermit, PermitError};
use super::dispatch::Dispatcher;
use super::eviction_queue::EvictionQueue;
use super::limits::Limits;
use super::memory::{Accounts, ConnectionMemory};
use super::orphans::Orphans;
use super::service::{Peer, Service};
use crate::rpcrdma::{CreditPool, RdmaResponder, private_data};
use crate::tcp::TcpEndpoint;
use crate::transport::Responder;
use crate::{Error, Transport, TransportSecurity};

/// What listeners and their connections share.
pub(super) struct Resources {
    pub(super) limits: Limits,
    pub(super) connection_limit: Arc<ConnectionLimit>,
    accounts: Accounts,
    orphans: Orphans,
    handshakes: EvictionQueue,
    credit_pool: Arc<CreditPool>,
    /// The buffers of TCP, and the long buffers of the software RDMA providers.
    pub(super) pool: Pool,
    /// When `sendfile` may be used again after a failure. The client retransmits the failed call,
    /// and must then get the short read or the error that only a read into memory can report.
    no_sendfile_until: Mutex<Option<Instant>>,
    warnings: RateLimitedLog,
}

impl Resources {
    pub(super) fn new(limits: Limits) -> Self {
        Self::with_connection_limit(
            limits,
            ConnectionLimit::new(limits.connections, limits.descriptors),
        )
    }

    /// Separate resources for a listener whose peers must take nothing from the other listeners'
    /// peers. Calls that do not fit their connection's allowance are served one at a time.
    fn isolated(&self, connections_max: NonZeroUsize) -> Self {
        let limits = Limits {
            connections: connections_max.get(),
            memory: 0,
            ..self.limits
        };
        Self::with_connection_limit(limits, ConnectionLimit::evicting(connections_max))
    }

    fn with_connection_limit(limits: Limits, connection_limit: Arc<ConnectionLimit>) -> Self {
        Self {
            limits,
            connection_limit,
            orphans: Orphans::default(),
            handshakes: EvictionQueue::new(limits.handshakes(), limits.handshake),
            accounts: Accounts::new(&limits),
            credit_pool: CreditPool::new(limits.memory / 8),
            pool: Pool::default(),
            no_sendfile_until: Mutex::default(),
            warnings: RateLimitedLog::new(WARNING_INTERVAL),
        }
    }
}

/// What one listener's connections share.
pub(super) struct Acceptor<S> {
    service: Arc<S>,
    resources: Arc<Resources>,
}

/// A connection whose peer has asked for TLS, with the call that has `xid`.
struct TlsRequest<R> {
    xid: u32,
    responder: R,
    permit: ConnectionPermit,
}

impl<S: Service> Acceptor<S> {
    pub(super) fn new(service: Arc<S>, resources: Arc<Resources>) -> Arc<Self> {
        let resources = match service.connections_max() {
            Some(connections_max) => Arc::new(resources.isolated(connections_max)),
            None => resources,
        };
        Arc::new(Self { service, resources })
    }

    pub(super) async fn accept_tcp(
        self: Arc<Self>,
        mut listener: TcpListener,
        balancer: LoopBalancer,
    ) {
        loop {
            let stream = match poll_fn(|cx| listener.poll_accept(cx)).await {
                Ok(stream) => stream,
                Err(error) => {
                    self.warn(format_args!("cannot accept a TCP connection: {error}"));
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            let Some(permit) = self.permit(Transport::Tcp) else {
                continue;
            };
            let acceptor = self.clone();
            let event_loop = balancer.least_loaded();
            let load = event_loop.clone();
            event_loop.spawn(async move {
                let _load = load;
                if let Err(error) = acceptor.serve_tcp(stream, permit).await {
                    debug!("a TCP connection ended before it was served: {error}");
                }
            });
            // Yield, so that the task of an evicted connection can run and close its descriptor.
            if self.service.connections_max().is_some() {
                tokio::task::yield_now().await;
            }
        }
    }

    async fn serve_tcp(
        &self,
        stream: std::net::TcpStream,
        mut permit: ConnectionPermit,
    ) -> io::Result<()> {
        let local = canonical(stream.local_addr()?);
        let addr = canonical(stream.peer_addr()?);
        let mut peer = Peer {
            transport: Transport::Tcp,
            addr,
            origin: Origin::Tcp { local, peer: addr },
            security: TransportSecurity::None,
        };
        let Some(mut session) = self.admit(&peer, &mut permit).await else {
            return Ok(());
        };
        let capture = Flow::open(local, addr, Opener::Peer);
        let mut responder = TcpEndpoint::new(stream, self.resources.pool.clone(), capture)?;
        // This runs a second time if the peer asks for TLS.
        while let Some(mut request) = self.serve(peer, session, responder, permit).await {
            match Box::pin(self.accept_tls(&mut request)).await {
                Ok(security) => peer.security = security,
                Err(Error::Stopped) => break,
                Err(error) => {
                    self.service.authentication_failed(&peer, &error);
                    break;
                }
            }
            TlsRequest {
                responder,
                permit,
                ..
            } = request;
            match self.admit(&peer, &mut permit).await {
                Some(admitted) => session = admitted,
                None => break,
            }
        }
        Ok(())
    }

    async fn accept_tls(
        &self,
        request: &mut TlsRequest<TcpEndpoint>,
    ) -> Result<TransportSecurity, Error> {
        let tls = self.service.authenticator().tls.as_ref();
        let session = tls.ok_or(Error::TlsDeclined)?.start()?;
        let slot = self.resources.handshakes.add();
        let identity = tokio::select! {
            biased;
            identity = request.responder.accept_tls(request.xid, session) => identity?,
            () = slot.evicted() => return Err(Error::HandshakeAborted),
            _ = request.permit.close_requested() => return Err(Error::Stopped),
        };
        Ok(match identity {
            PeerIdentity::Anonymous => TransportSecurity::Tls,
            PeerIdentity::Certified => TransportSecurity::MutualTls,
            PeerIdentity::Key(key) => TransportSecurity::Key(key),
        })
    }

    pub(super) async fn accept_rdma(
        self: Arc<Self>,
        provider: Provider,
        mut listener: rdma::Listener,
    ) {
        while let Ok(request) = listener.accept().await {
            let Some(permit) = self.permit(Transport::Rdma(provider)) else {
                request.reject_for_lack_of_room();
                continue;
            };
            let acceptor = self.clone();
            let peer = request.peer_addr();
            request.runtime().clone().spawn(async move {
                match acceptor.serve_rdma(provider, request, permit).await {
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
        mut permit: ConnectionPermit,
    ) -> Result<(), rdma::Error> {
        let peer = Peer {
            transport: Transport::Rdma(provider),
            addr: request.peer_addr(),
            origin: request.origin(),
            security: TransportSecurity::None,
        };
        if let Some(session) = self.admit(&peer, &mut permit).await {
            let connection = request.accept(&private_data(true))?;
            let responder = RdmaResponder::new(connection, &self.resources.credit_pool);
            self.serve(peer, session, responder, permit).await;
        }
        Ok(())
    }

    fn permit(&self, transport: Transport) -> Option<ConnectionPermit> {
        match self.resources.connection_limit.take(transport) {
            Ok(permit) => return Some(permit),
            Err(PermitError::Closed) => {}
            Err(cause) => self.warn(format_args!("refused a connection: {cause}")),
        }
        None
    }

    async fn admit(&self, peer: &Peer, permit: &mut ConnectionPermit) -> Option<S::Session> {
        let mut admitting = pin!(self.service.admit(peer));
        tokio::select! {
            biased;
            session = &mut admitting => session,
            reason = permit.close_requested() => match reason {
                CloseReason::Stopping => tokio::time::timeout(STOPPING_WORK_TIMEOUT, admitting).await.ok()?,
                CloseReason::Evicted => None,
            },
        }
    }

    /// Serves a connection until it ends, or until its peer asks for TLS.
    async fn serve<R: Responder>(
        &self,
        peer: Peer,
        session: S::Session,
        responder: R,
        mut permit: ConnectionPermit,
    ) -> Option<TlsRequest<R>> {
        debug!("{} connected over {}", peer.addr, peer.transport);
        let (reverse_calls, backchannel) =
            ReverseCalls::new(&responder, peer.transport, peer.security);
        let dispatcher = Dispatcher {
            service: &*self.service,
            session,
            peer,
            pool: responder.pool().clone(),
            backchannel,
        };
        let resources = &*self.resources;
        let allowance = resources.accounts.allowance();
        let memory = ConnectionMemory::new(&resources.accounts, allowance.is_some());
        let no_sendfile_until = *resources.no_sendfile_until.lock();
        let stall = resources.limits.stall;
        let orphans = resources.orphans.of(peer.addr.ip());
        let connection = Connection::new(
            responder,
            &dispatcher,
            reverse_calls,
            memory,
            &orphans,
            no_sendfile_until,
            stall,
        );
        let (end, calls, responder) = connection.serve(&mut permit).await;
        if let (&Error::TlsRequested(xid), Some(responder)) = (&end, responder) {
            return Some(TlsRequest {
                xid,
                responder,
                permit,
            });
        }
        drop(permit);
        match end {
            Error::FileFailed(_) => {
                *resources.no_sendfile_until.lock() = Some(Instant::now() + SENDFILE_PAUSE)
            }
            Error::Stalled | Error::TooLong { .. } | Error::CreditsExceeded => {
                self.warn(format_args!("dropped {}: {end}", peer.addr));
            }
            _ => {}
        }
        debug!("{} disconnected: {end}", peer.addr);
        calls.finish(&orphans).await;
        None
    }

    /// Warns at a rate that no flood of connections can raise.
    fn warn(&self, text: std::fmt::Arguments<'_>) {
        self.resources.warnings.warn(text);
    }
}

/// The pause after a failed `accept`, which mostly lacks descriptors and would fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// How long new connections do without `sendfile` after it has failed.
const SENDFILE_PAUSE: Duration = Duration::from_secs(60);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);
