//! Serves calls that come as datagrams.
//!
//! There are no connections, so each call is admitted by itself. Calls are few and short, which
//! bounds their memory without the server's budget. What cannot be answered is dropped, and the
//! client calls again.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::Bytes;
use flitfs_rdma::Origin;
use flitfs_runtime::{Pool, canonical};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;

use super::backchannel::Backchannel;
use super::dispatch::Dispatcher;
use super::service::{Peer, Service};
use crate::Transport;

/// Binds a socket on the current runtime.
pub(super) fn bind(addr: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(addr), Type::DGRAM.nonblocking(), None)?;
    if addr.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&addr.into())?;
    UdpSocket::from_std(socket.into())
}

pub(super) async fn serve(service: Arc<impl Service>, socket: UdpSocket, local: SocketAddr) {
    let port = Port {
        service,
        socket,
        local: canonical(local),
        pool: Pool::default(),
        backchannel: Backchannel::disconnected(),
    };
    let mut calls = FuturesUnordered::new();
    // The extra byte shows that a datagram was cut short.
    let mut buffer = vec![0; CALL_BYTES_MAX + 1];
    loop {
        tokio::select! {
            biased;
            Some(_) = calls.next() => {}
            received = port.socket.recv_from(&mut buffer), if calls.len() < CALLS_MAX => {
                if let Ok((len @ ..=CALL_BYTES_MAX, source)) = received {
                    calls.push(port.answer(Bytes::copy_from_slice(&buffer[..len]), source));
                }
            }
        }
    }
}

struct Port<S> {
    service: Arc<S>,
    socket: UdpSocket,
    local: SocketAddr,
    pool: Pool,
    backchannel: Backchannel,
}

impl<S: Service> Port<S> {
    async fn answer(&self, call: Bytes, source: SocketAddr) -> Option<()> {
        let addr = canonical(source);
        let peer = Peer {
            transport: Transport::Udp,
            addr,
            origin: Origin::Udp {
                local: self.local,
                peer: addr,
                answered: addr,
            },
        };
        let dispatcher = Dispatcher {
            service: &*self.service,
            session: self.service.admit(&peer).await?,
            transport: peer.transport,
            pool: self.pool.clone(),
            backchannel: self.backchannel.clone(),
        };
        let reply = dispatcher.run(&call, false, false).await.ok()?;
        // With a longer reply, a forged source address would make the port an amplifier.
        if reply.len() <= call.len() {
            let reply = reply.into_bytes().ok()?;
            self.socket.send_to(&reply, source).await.ok()?;
        }
        Some(())
    }
}

/// The longest call: enough for the programs that use UDP, none of which carries a file's data.
const CALL_BYTES_MAX: usize = 8 * 1024;
/// How many calls of one listener may be suspended. Further datagrams wait in the socket.
const CALLS_MAX: usize = 64;
