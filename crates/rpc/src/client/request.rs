//! What passes between a client's callers and its driver.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use flitfs_xdr::Message;
use tokio::sync::{mpsc, oneshot, watch};

use super::call_auth::CallAuth;
use super::outage::OutageLog;
use crate::reply::Reply;
use crate::transport::{ReplySize, Requester};
use crate::{Error, Procedure};

/// A call without its header, which is built anew for each transmission.
pub(super) struct OutgoingCall {
    pub(super) xid: u32,
    pub(super) procedure: Procedure,
    pub(super) auth: CallAuth,
    pub(super) arguments: Message,
    pub(super) reply_size: ReplySize,
}

/// A call, and the caller who waits for it.
pub(super) struct Request {
    pub(super) call: OutgoingCall,
    pub(super) caller: oneshot::Sender<Result<Reply, Error>>,
}

impl Request {
    pub(super) fn end(self, result: Result<Reply, Error>) {
        // The caller may have stopped waiting.
        let _ = self.caller.send(result);
    }
}

/// The callers' end of the queue of requests.
#[derive(Debug)]
pub(super) struct RequestSender {
    pub(super) requests: mpsc::Sender<Request>,
    pub(super) status: Arc<ConnectionStatus>,
}

impl RequestSender {
    #[expect(
        clippy::manual_async_fn,
        reason = "an `async fn` would hold `call` twice, in the future of every caller"
    )]
    pub(super) fn call(&self, call: OutgoingCall) -> impl Future<Output = Result<Reply, Error>> {
        async move {
            let place = self.requests.reserve().await.map_err(|_| Error::Closed)?;
            let (caller, reply) = oneshot::channel();
            place.send(Request { call, caller });
            reply.await.map_err(|_| Error::Closed)?
        }
    }

    pub(super) fn new_xid(&self) -> u32 {
        self.status.new_xid()
    }

    /// How many connections have been made.
    pub(super) fn connection_count(&self) -> u64 {
        *self.status.connections.borrow()
    }

    pub(super) fn is_hard(&self) -> bool {
        self.status.hard.get().is_some()
    }
}

/// What the driver lets callers see of the connection.
#[derive(Debug)]
pub(super) struct ConnectionStatus {
    pub(super) connections: watch::Sender<u64>,
    pub(super) is_connected: watch::Sender<bool>,
    pub(super) credits: AtomicUsize,
    pub(super) is_server_away: AtomicBool,
    /// Set once the client is hard.
    pub(super) hard: OnceLock<Arc<OutageLog>>,
    next_xid: AtomicU32,
}

impl ConnectionStatus {
    pub(super) fn new(requester: &impl Requester, first_xid: u32) -> Self {
        Self {
            connections: watch::Sender::new(1),
            is_connected: watch::Sender::new(true),
            credits: requester.credits().into(),
            is_server_away: AtomicBool::new(false),
            hard: OnceLock::new(),
            next_xid: first_xid.into(),
        }
    }

    pub(super) fn new_xid(&self) -> u32 {
        self.next_xid.fetch_add(1, Ordering::Relaxed)
    }
}
