//! The responder's side of setting up a connection.
//!
//! Each new socket goes to the least loaded event loop, where a task waits for its MPA request.
//! Those tasks are bounded in time and in number. At the limit the oldest is dropped, so silent
//! peers cannot keep others out.

use std::collections::VecDeque;
use std::net::{SocketAddr, TcpStream};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use flitfs_capture::Opener;
use flitfs_runtime::{LoopBalancer, TcpListener};
use tokio::runtime::Handle;
use tokio::task::{AbortHandle, JoinHandle, JoinSet};
use tracing::debug;

use super::driver::{self, IwarpLoop};
use super::mpa::{FrameKind, MpaFrame};
use super::negotiation;
use super::socket::Socket;
use super::stream::Stream;
use crate::config::Config;
use crate::connection::Connection;
use crate::error::Error;
use crate::listener::{Acceptor, Listener, Origin, PendingRequest, Request, log_failed_accept};

pub(crate) fn listen(
    addr: SocketAddr,
    config: &Config,
    loops: &[Handle],
) -> Result<Listener, Error> {
    let _context = loops[0].enter();
    let socket = TcpListener::bind(addr)?;
    let local_addr = socket.local_addr()?;
    let backlog = IwarpAcceptor {
        socket,
        loops: loops
            .iter()
            .map(|runtime| IwarpLoop::new(runtime.clone(), config))
            .collect(),
        handshakes: JoinSet::new(),
        by_age: VecDeque::new(),
        pause: None,
    };
    Ok(Listener::new(backlog, local_addr, None))
}

struct IwarpAcceptor {
    socket: TcpListener,
    loops: LoopBalancer<IwarpLoop>,
    handshakes: JoinSet<Option<Request>>,
    by_age: VecDeque<AbortHandle>,
    /// The pause that follows a failed `accept`.
    pause: Option<JoinHandle<()>>,
}

impl Acceptor for IwarpAcceptor {
    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<Result<Request, Error>> {
        loop {
            while let Poll::Ready(Some(ended)) = self.handshakes.poll_join_next(cx) {
                if let Ok(Some(request)) = ended {
                    return Poll::Ready(Ok(request));
                }
            }
            if let Some(pause) = &mut self.pause {
                let ended = ready!(Pin::new(pause).poll(cx));
                self.pause = None;
                ended.map_err(|_| Error::LoopStopped)?;
            }
            match ready!(self.socket.poll_accept(cx)) {
                Ok(tcp) => self.start_handshake(tcp),
                Err(error) => {
                    log_failed_accept(error);
                    let pause = async { tokio::time::sleep(ACCEPT_PAUSE).await };
                    self.pause = Some(self.loops.least_loaded().runtime.spawn(pause));
                }
            }
        }
    }
}

impl IwarpAcceptor {
    fn start_handshake(&mut self, tcp: TcpStream) {
        self.by_age.retain(|handshake| !handshake.is_finished());
        let is_full = self.by_age.len() >= HANDSHAKES_MAX;
        if let Some(oldest) = self.by_age.pop_front_if(|_| is_full) {
            oldest.abort();
        }
        let event_loop = self.loops.least_loaded();
        let handshake = handshake(tcp, event_loop.clone());
        self.by_age
            .push_back(self.handshakes.spawn_on(handshake, &event_loop.runtime));
    }
}

async fn handshake(tcp: TcpStream, event_loop: Arc<IwarpLoop>) -> Option<Request> {
    let tcp = tokio::net::TcpStream::from_std(tcp).ok()?;
    let mut socket = Socket::new(tcp, Opener::Peer, event_loop.config.peer_timeout).ok()?;
    let local = socket.local;
    let peer = socket.peer;
    let frame = socket.receive_frame(FrameKind::Request);
    let Ok(Ok(Some(request))) =
        tokio::time::timeout(event_loop.config.connect_timeout, frame).await
    else {
        debug!("{peer} connected to the iWARP port, but sent no MPA request");
        return None;
    };
    Some(Request {
        peer_addr: peer,
        origin: Origin::Tcp { local, peer },
        private_data: request.private_data.clone(),
        runtime: event_loop.runtime.clone(),
        pending: Box::new(IwarpRequest {
            socket: Some(socket),
            request,
            event_loop,
        }),
    })
}

struct IwarpRequest {
    /// None once accepted.
    socket: Option<Socket>,
    request: MpaFrame,
    event_loop: Arc<IwarpLoop>,
}

impl PendingRequest for IwarpRequest {
    fn accept(mut self: Box<Self>, private_data: &[u8]) -> Result<Connection, Error> {
        let (params, reply) = negotiation::reply(&self.request);
        let reply = reply.with_private_data(private_data)?;
        let mut socket = self.socket.take().expect("a request is accepted once");
        socket.send_frame(&reply)?;
        let stream = Stream::new(
            params,
            &self.event_loop.config,
            self.event_loop.pool.clone(),
        );
        let peer_private_data = std::mem::take(&mut self.request.private_data);
        driver::start(stream, socket, peer_private_data, self.event_loop.clone())
    }
}

impl Drop for IwarpRequest {
    fn drop(&mut self) {
        if let Some(socket) = &mut self.socket {
            let (_, mut reply) = negotiation::reply(&self.request);
            reply.rejects = true;
            // A peer that is gone needs no answer.
            let _ = socket.send_frame(&reply);
        }
    }
}

pub(super) const HANDSHAKES_MAX: usize = 256;
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
