//! Serves calls that come as datagrams.
//!
//! There are no connections, so each call is admitted by itself. Calls are few and short, which
//! bounds their memory without the server's budget. What cannot be answered is dropped, and the
//! client calls again.
//!
//! Calls that can stall together share a [`Stage`], and each stage may have only a part of the
//! calls in flight. So neither a stalled account nor a name service that hangs silences the port.

mod socket;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use flitfs_rdma::Origin;
use flitfs_runtime::Pool;
use flitfs_xdr::Encode;
use futures_util::future::poll_immediate;
use futures_util::stream::{FuturesUnordered, StreamExt};
use parking_lot::Mutex;

use self::socket::Endpoints;
pub(super) use self::socket::Socket;
use super::backchannel::Backchannel;
use super::dispatch::Dispatcher;
use super::service::{Peer, Service};
use crate::{Refusal, ReplyHeader, Transport, TransportSecurity};

pub(super) async fn serve(service: Arc<impl Service>, socket: Socket) {
    let port = Port {
        service,
        socket,
        pool: Pool::default(),
        backchannel: Backchannel::disconnected(),
        suspended: Mutex::default(),
    };
    let mut calls = FuturesUnordered::new();
    // The extra byte shows that a datagram was cut short.
    let mut buffer = vec![0; CALL_BYTES_MAX + 1];
    loop {
        tokio::select! {
            biased;
            Some(_) = calls.next() => {}
            received = port.socket.receive(&mut buffer), if calls.len() < CALLS_MAX => {
                if let Ok((len @ ..=CALL_BYTES_MAX, endpoints)) = received {
                    calls.push(port.answer(Bytes::copy_from_slice(&buffer[..len]), endpoints));
                }
            }
        }
    }
}

struct Port<S> {
    service: Arc<S>,
    socket: Socket,
    pool: Pool,
    backchannel: Backchannel,
    suspended: Mutex<HashMap<CallId, Stage>>,
}

/// The sender and the XID, which a retransmission repeats.
type CallId = (SocketAddr, [u8; 4]);

/// What a call may be waiting for.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Stage {
    Admission,
    Account(Option<u64>),
}

impl<S: Service> Port<S> {
    async fn answer(&self, call: Bytes, endpoints: Endpoints) -> Option<()> {
        let Endpoints { local, peer: addr } = endpoints;
        let id = (addr, *call.first_chunk()?);
        let peer = Peer {
            transport: Transport::Udp,
            addr,
            origin: Origin::Udp {
                local,
                peer: addr,
                answered: addr,
            },
            security: TransportSecurity::None,
        };
        let dispatcher = Dispatcher {
            service: &*self.service,
            session: self.admission(id, self.service.admit(&peer)).await??,
            peer,
            pool: self.pool.clone(),
            backchannel: self.backchannel.clone(),
        };
        let mut incoming = dispatcher.authenticate(call.clone()).ok()?;
        let account = dispatcher.demand(&incoming).account;
        let account = account.filter(|&account| self.service.has_account(account));
        let running = dispatcher.run(&mut incoming, false, false);
        let reply = self.in_stage(id, Stage::Account(account), running).await?;
        let mut reply = reply.ok().filter(|reply| !reply.is_empty())?;
        if reply.len() > REPLY_BYTES_MAX {
            let xid = u32::from_be_bytes(id.1);
            let status = Err(Refusal::SystemError);
            reply = ReplyHeader { xid, status }.to_message();
        }
        // With a longer reply, a forged source address would make the port an amplifier.
        if reply.len() > call.len() {
            let asking = self.service.is_known_host(&dispatcher.session);
            self.admission(id, asking).await.filter(|&known| known)?;
        }
        let reply = reply.into_bytes().ok()?;
        self.socket.send(&reply, endpoints).await.ok()
    }

    /// Runs a step of admission. It has no effects, so it is given up only once it has to wait.
    async fn admission<T>(&self, id: CallId, step: impl Future<Output = T>) -> Option<T> {
        let mut step = pin!(step);
        match poll_immediate(&mut step).await {
            Some(outcome) => Some(outcome),
            None => self.in_stage(id, Stage::Admission, step).await,
        }
    }

    /// Runs `work`, unless `stage` is full or the call is a retransmission of one that is running.
    async fn in_stage<T>(
        &self,
        id: CallId,
        stage: Stage,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        {
            let mut suspended = self.suspended.lock();
            let in_stage = suspended.values().filter(|&&other| other == stage).count();
            if in_stage == STAGE_CALLS_MAX || suspended.contains_key(&id) {
                return None;
            }
            suspended.insert(id, stage);
        }
        let outcome = work.await;
        self.suspended.lock().remove(&id);
        Some(outcome)
    }
}

/// The longest call: enough for the programs that use UDP, none of which carries a file's data.
const CALL_BYTES_MAX: usize = 8 * 1024;
/// The longest reply, which is the most that libtirpc's clients receive. It also bounds how much an
/// export to all hosts can amplify forged calls.
const REPLY_BYTES_MAX: usize = 8800;
/// How many calls of one listener may be suspended. Further datagrams wait in the socket.
const CALLS_MAX: usize = 512;
/// How many of those may be in one stage. Further datagrams for that stage are dropped.
const STAGE_CALLS_MAX: usize = 64;
