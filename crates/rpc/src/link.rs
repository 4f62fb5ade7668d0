//! What a transport does for the client and for the server. A link lasts as long as one connection.

use std::task::{Context, Poll};

use bytes::Bytes;
use flitfs_rdma::{Counters, Pool, Spin};
use flitfs_xdr::Message;
use smallvec::SmallVec;

use crate::rpcrdma::{Delivery, Layout, Negotiated};
use crate::{Error, ReplyHeader};

/// The calling end of a connection.
pub(crate) trait Requester: Send {
    /// How to wait for a reply. An RDMA provider does its own polling.
    const SPIN: Spin = Spin::NEVER;

    fn pool(&self) -> &Pool;

    fn negotiated(&self) -> Option<Negotiated> {
        None
    }

    /// How many calls the server lets us have outstanding.
    fn credits(&self) -> usize;

    /// How many calls may be outstanding just now.
    fn window(&self) -> usize {
        self.credits()
    }

    /// Queues a call, which leaves no later than when `poll_incoming` next finds nothing to return.
    fn send(&mut self, xid: u32, call: &Message, reply: &ReplySize) -> Result<(), Error>;

    /// Polls for the end of a call, or for a callback and its XID. An error ends the connection.
    fn poll_incoming(&mut self, cx: &mut Context<'_>) -> Poll<Result<Incoming<u32>, Error>>;

    /// The longest callback, and the longest reply to one.
    fn reverse_bytes_max(&self) -> usize;

    /// Queues the reply to a callback.
    fn answer_callback(&mut self, xid: u32, reply: &Message) -> Result<(), Error>;
}

/// What either end can receive, since both can call.
#[derive(Debug)]
pub(crate) enum Incoming<T> {
    /// A whole call, and what the transport needs in order to answer it.
    Call(Bytes, T),
    Answer(Answer),
}

/// How one call ended.
#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) xid: u32,
    pub(crate) reply: Result<RawReply, Error>,
}

/// A reply as it arrived: the stream, and the bulk items that were placed apart from it.
#[derive(Debug)]
pub(crate) struct RawReply {
    pub(crate) stream: Bytes,
    pub(crate) placed: SmallVec<[Bytes; 1]>,
    pub(crate) delivery: Option<Delivery>,
}

impl RawReply {
    /// A reply that came in one piece.
    pub(crate) fn whole(stream: Bytes) -> Self {
        Self {
            stream,
            placed: SmallVec::new(),
            delivery: None,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.stream.len() + self.placed.iter().map(Bytes::len).sum::<usize>()
    }
}

/// The most that a call's results can take, so that RDMA can offer memory for them.
#[derive(Clone, Debug)]
pub struct ReplySize {
    /// Of the whole reply without its bulk items.
    pub(crate) reduced_bytes: usize,
    pub(crate) bulk_bytes: SmallVec<[usize; 1]>,
    pub(crate) layout: Layout,
}

impl ReplySize {
    /// Results of at most `bytes`, not counting the items named by [`with_bulk`](Self::with_bulk).
    pub fn new(bytes: usize) -> Self {
        Self {
            reduced_bytes: ReplyHeader::BYTES_MAX + bytes,
            bulk_bytes: SmallVec::new(),
            layout: Layout::Plain,
        }
    }

    /// Adds the next bulk item of the results, of at most `bytes`, to be placed directly.
    #[must_use]
    pub fn with_bulk(mut self, bytes: usize) -> Self {
        self.bulk_bytes.push(bytes);
        self
    }

    /// The most that the reply can take without its bulk items.
    pub fn reduced_bytes(&self) -> usize {
        self.reduced_bytes
    }

    /// The most that its bulk items can take.
    pub fn bulk_bytes(&self) -> usize {
        self.bulk_bytes.iter().sum()
    }

    /// Has the call use chunks that its sizes do not demand, in order to try them.
    #[must_use]
    pub fn with_layout(mut self, layout: Layout) -> Self {
        self.layout = layout;
        self
    }
}

/// For each direction in which a responder waits for its peer, a count that grows with progress.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Awaited {
    pub(crate) calls: Option<u64>,
    pub(crate) replies: Option<u64>,
}

/// The answering end of a connection.
pub(crate) trait Responder: Send + Sized {
    /// What the transport needs in order to answer a call.
    type Ticket: Send + 'static;

    /// Whether bulk items are best left in their files.
    const TAKES_FILES: bool;

    /// Whether replies can still be sent after `poll_incoming` has found the peer disconnected.
    const HALF_CLOSES: bool;

    /// How many calls the peer is granted, if the transport has credits.
    const CREDITS: Option<usize> = None;

    /// How to wait for the next call. An RDMA provider does its own polling.
    const SPIN: Spin = Spin::NEVER;

    fn pool(&self) -> &Pool;

    /// Polls for a whole call, or for the end of a callback. An error ends the connection.
    fn poll_incoming(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Incoming<Self::Ticket>, Error>>;

    /// Queues a reply.
    fn reply(&mut self, ticket: Self::Ticket, reply: &Message) -> Result<(), Error>;

    /// Sends what it can of the queued replies, and arranges a wake-up for the rest.
    fn flush(&mut self, cx: &mut Context<'_>) -> Result<(), Error>;

    /// Whether so much is queued that no further call should be served yet.
    fn is_congested(&self) -> bool;

    /// What the peer has yet to do its part for.
    fn awaited(&self) -> Awaited;

    /// How many credits the calls hold that have arrived and are not answered.
    fn credits_used(&self) -> usize {
        0
    }

    /// What the RDMA provider has counted, if it does. This may take a lock.
    fn counters(&self) -> Option<Counters> {
        None
    }

    /// Disconnects once the peer has the replies that were sent, waiting only briefly for it.
    fn close(self) -> impl Future<Output = ()> + Send;

    /// Disconnects, and frees what the peer has not taken.
    fn abort(self) {}

    /// How many callbacks may be outstanding.
    fn reverse_window(&self) -> usize;

    /// The longest callback.
    fn reverse_bytes_max(&self) -> usize;

    /// Queues a callback.
    fn call_back(&mut self, xid: u32, call: &Message) -> Result<(), Error>;
}
