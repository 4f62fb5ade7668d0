//! Calls from the server to a client, on the connection that the client made (RFC 8167).

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::task::{Context, Poll};

use flitfs_xdr::{Encode, Message};
use tokio::sync::{mpsc, oneshot};

use crate::reply::Reply;
use crate::transport::{CallOutcome, Responder};
use crate::{CallHeader, Credential, Error, Procedure, Transport, TransportSecurity};

/// The reverse direction of one connection. Two are equal if their connection is the same.
///
/// Use it only once the client has said, in the protocol above, that it takes calls.
#[derive(Clone, Debug)]
pub struct Backchannel(Arc<CallbackQueue>);

#[derive(Debug)]
struct CallbackQueue {
    requests: mpsc::Sender<Callback>,
    transport: Transport,
    security: TransportSecurity,
    message_bytes_max: usize,
    free_slots: AtomicUsize,
}

impl Backchannel {
    /// A backchannel without a connection, for UDP and for calling a [`Service`](super::Service)
    /// without a server.
    pub fn disconnected() -> Self {
        Self(Arc::new(CallbackQueue {
            requests: mpsc::channel(1).0,
            transport: Transport::Udp,
            security: TransportSecurity::None,
            message_bytes_max: 0,
            free_slots: usize::MAX.into(),
        }))
    }

    /// Calls a procedure of the client's, from any thread or runtime.
    ///
    /// It waits until the client answers or the connection ends, and is never sent twice.
    /// Dropping the future abandons the reply.
    pub fn call<A: Encode + ?Sized>(
        &self,
        procedure: Procedure,
        credential: &Credential,
        arguments: &A,
    ) -> impl Future<Output = Result<Reply, Error>> + Send + use<A> {
        // One counter for all connections, since a client may answer an old call on a new one.
        static NEXT_XID: AtomicU32 = AtomicU32::new(1);
        let xid = NEXT_XID.fetch_add(1, Ordering::Relaxed);
        let mut message = CallHeader {
            xid,
            procedure,
            credential: credential.clone(),
        }
        .to_message();
        message.put(arguments);
        let queue = self.0.clone();
        async move {
            if message.len() > queue.message_bytes_max {
                return Err(Error::TooLong {
                    bytes: message.len(),
                    max: queue.message_bytes_max,
                });
            }
            let (caller, reply) = oneshot::channel();
            let request = Callback {
                xid,
                message,
                caller,
            };
            queue
                .requests
                .send(request)
                .await
                .map_err(|_| Error::Disconnected)?;
            reply.await.map_err(|_| Error::Disconnected)?
        }
    }

    /// What carries the connection.
    pub fn transport(&self) -> Transport {
        self.0.transport
    }

    /// What protects the connection.
    pub fn security(&self) -> TransportSecurity {
        self.0.security
    }

    /// The longest call, with its RPC header.
    pub fn message_bytes_max(&self) -> usize {
        self.0.message_bytes_max
    }

    /// Tells the connection how many more calls its client may begin, where the protocol above
    /// limits that, as an NFSv4.1 session does. The connection then keeps any one account from
    /// using them all.
    pub fn set_free_slots(&self, count: usize) {
        self.0.free_slots.store(count, Ordering::Relaxed);
    }

    pub(super) fn free_slots(&self) -> usize {
        self.0.free_slots.load(Ordering::Relaxed)
    }

    /// Whether the connection has ended, or the client has closed its direction of it.
    pub fn is_closed(&self) -> bool {
        self.0.requests.is_closed()
    }

    /// Completes when the backchannel [is closed](Self::is_closed).
    pub async fn closed(&self) {
        self.0.requests.closed().await;
    }
}

impl PartialEq for Backchannel {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Backchannel {}

#[derive(Debug)]
struct Callback {
    xid: u32,
    message: Message,
    caller: oneshot::Sender<Result<Reply, Error>>,
}

/// The connection's end of a [`Backchannel`].
pub(super) struct ReverseCalls {
    requests: mpsc::Receiver<Callback>,
    /// An abandoned call stays here, since it holds its credit until it is answered.
    sent: HashMap<u32, oneshot::Sender<Result<Reply, Error>>>,
}

impl ReverseCalls {
    pub(super) fn new(
        responder: &impl Responder,
        transport: Transport,
        security: TransportSecurity,
    ) -> (Self, Backchannel) {
        let (sender, requests) = mpsc::channel(REQUESTS_QUEUED_MAX);
        let queue = CallbackQueue {
            requests: sender,
            transport,
            security,
            message_bytes_max: responder.reverse_bytes_max(),
            free_slots: usize::MAX.into(),
        };
        (
            Self {
                requests,
                sent: HashMap::new(),
            },
            Backchannel(Arc::new(queue)),
        )
    }

    /// Hands the responder as many waiting calls as it has credits for.
    pub(super) fn send(
        &mut self,
        cx: &mut Context<'_>,
        responder: &mut impl Responder,
    ) -> Result<(), Error> {
        while self.sent.len() < responder.reverse_window()
            && let Poll::Ready(Some(request)) = self.requests.poll_recv(cx)
        {
            if !request.caller.is_closed() {
                responder.send_callback(request.xid, &request.message)?;
                self.sent.insert(request.xid, request.caller);
            }
        }
        Ok(())
    }

    /// Fails the calls under way and all later ones, since no answer can arrive.
    pub(super) fn close(&mut self) {
        self.requests.close();
        while self.requests.try_recv().is_ok() {}
        self.sent.clear();
    }

    pub(super) fn deliver(&mut self, CallOutcome { xid, reply }: CallOutcome) {
        if let Some(caller) = self.sent.remove(&xid) {
            // The caller may have stopped waiting.
            let _ = caller.send(reply.and_then(|raw| Reply::new(raw, false)));
        }
    }
}

/// How many callbacks may queue for a credit. Further callers wait to join the queue.
const REQUESTS_QUEUED_MAX: usize = 16;
