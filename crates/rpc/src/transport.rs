//! What a transport does for the client ([`Requester`]) and for the server ([`Responder`]). TCP and
//! RDMA implement both traits. A value of either lasts as long as one connection.
//!
//! A responder delivers a long call in two steps, so that the server can reserve memory before the
//! data arrives. It first reports the call's [head](CallHead). The server then has it
//! [fetch](Responder::fetch) the rest, or [skip](Responder::skip) it.

use std::task::{Context, Poll};

use bytes::Bytes;
use flitfs_rdma::Counters;
use flitfs_runtime::{Pool, Spin, run_between_turns};
use flitfs_xdr::{Bulk, Message, padded};
use smallvec::SmallVec;

use crate::diagnostics::{Delivery, Layout, Negotiated};
use crate::memory_grant::MemoryGrant;
use crate::rpcsec_gss::{self, GssService};
use crate::{Error, ReplyHeader};

/// The calling end of a connection.
pub(crate) trait Requester: Send {
    /// How to wait for a reply. An RDMA provider does its own polling.
    const SPIN: Spin = Spin::NEVER;

    fn pool(&self) -> &Pool;

    fn negotiated(&self) -> Option<Negotiated> {
        None
    }

    /// The RDMA provider's counters, if it keeps any.
    fn counters(&self) -> Option<Counters> {
        None
    }

    /// How many calls the server lets us have outstanding.
    fn credits(&self) -> usize;

    /// How many calls may be outstanding at this moment, which may be fewer than the credits.
    fn window(&self) -> usize {
        self.credits()
    }

    /// Queues a call. It is sent by the time that `poll_event` next returns `Pending`.
    fn send(&mut self, xid: u32, call: &Message, reply: &ReplySize) -> Result<(), Error>;

    /// Polls for the end of a call, or for a callback. An error ends the connection.
    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<RequesterEvent, Error>>;

    /// The longest callback, and the longest reply to one.
    fn reverse_bytes_max(&self) -> usize;

    /// Queues the reply to a callback.
    fn answer_callback(&mut self, xid: u32, reply: &Message) -> Result<(), Error>;
}

/// What a requester receives.
#[derive(Debug)]
pub(crate) enum RequesterEvent {
    /// A callback, and its XID.
    Callback(Bytes, u32),
    Ended(CallOutcome),
}

/// What a responder receives.
#[derive(Debug)]
pub(crate) enum ResponderEvent<T> {
    /// A short call, or the start of a long one.
    Head(CallHead<T>),
    /// A long call whose rest has been fetched.
    Whole(FetchedCall<T>),
    /// A long call whose rest has been skipped. It can be answered from its head.
    Skipped(CallHead<T>),
    /// The end of a callback.
    Ended(CallOutcome),
}

/// A call for which no memory has been reserved yet.
#[derive(Debug)]
pub(crate) struct CallHead<T> {
    /// All of a short call, or the start of a long one.
    pub(crate) head: Bytes,
    /// For a long call, the length of the buffer that [`Responder::fetch`] will take. `None` if
    /// `head` is the whole call.
    pub(crate) buffer_bytes: Option<usize>,
    pub(crate) reply_context: T,
}

/// A long call that has been received in full.
#[derive(Debug)]
pub(crate) struct FetchedCall<T> {
    pub(crate) message: Bytes,
    pub(crate) buffer_bytes: usize,
    pub(crate) reply_context: T,
    pub(crate) grant: MemoryGrant,
}

/// How one call ended.
#[derive(Debug)]
pub(crate) struct CallOutcome {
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
    /// The length of the whole reply without its bulk items.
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

    /// The most that the reply's bulk items can take.
    pub fn bulk_bytes(&self) -> usize {
        self.bulk_bytes.iter().sum()
    }

    /// The size of the same reply under RPCSEC_GSS.
    pub(crate) fn under_gss(mut self, service: GssService) -> Self {
        self.reduced_bytes += rpcsec_gss::OVERHEAD_BYTES_MAX;
        if service.wraps_body() {
            self.reduced_bytes += self.bulk_bytes.drain(..).map(padded).sum::<usize>();
        }
        self
    }

    /// Makes the call use chunks that its sizes do not require, in order to test them.
    #[must_use]
    pub fn with_layout(mut self, layout: Layout) -> Self {
        self.layout = layout;
        self
    }
}

/// For each direction, a count that grows as the peer makes progress, or `None` if the responder is
/// not waiting for the peer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PeerProgress {
    pub(crate) calls: Option<u64>,
    pub(crate) replies: Option<u64>,
}

/// The answering end of a connection.
pub(crate) trait Responder: Send + Sized {
    /// What the transport needs in order to answer a call.
    type ReplyContext: Send + 'static;

    /// Whether replies can still be sent after `poll_event` has found the peer disconnected.
    const HALF_CLOSES: bool;

    /// How to wait for the next call. An RDMA provider does its own polling.
    const SPIN: Spin = Spin::NEVER;

    fn pool(&self) -> &Pool;

    /// Whether the transport can send bulk items straight from their files, with `sendfile`.
    fn takes_files(&self) -> bool {
        false
    }

    /// Polls for what arrives next. An error ends the connection.
    fn poll_event(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<ResponderEvent<Self::ReplyContext>, Error>>;

    /// Called instead of `poll_event` while the server wants no more calls. It fails once the peer
    /// is gone.
    fn pause_receiving(&mut self, _: &mut Context<'_>) -> Result<(), Error> {
        Ok(())
    }

    /// Starts to receive the rest of a long call.
    fn fetch(&mut self, call: CallHead<Self::ReplyContext>, grant: MemoryGrant);

    /// Starts to discard the rest of a long call.
    fn skip(&mut self, call: CallHead<Self::ReplyContext>);

    /// Queues a reply, and keeps `grant` until the reply has been sent.
    fn reply(
        &mut self,
        reply_context: Self::ReplyContext,
        reply: &Message,
        grant: MemoryGrant,
    ) -> Result<(), Error>;

    /// Sends what it can of the queued replies, and arranges a wake-up for the rest.
    fn flush(&mut self, cx: &mut Context<'_>) -> Result<(), Error>;

    /// Whether so much is queued that no further call should be served yet.
    fn is_congested(&self) -> bool;

    /// Whether replies wait for a file to be read, and not for the peer.
    fn is_reading_file(&self) -> bool {
        false
    }

    /// How far the peer has got with sending calls and taking replies, for detecting a stall.
    fn peer_progress(&self) -> PeerProgress;

    /// How many calls the peer is granted, if the transport has credits.
    fn credits(&self) -> Option<usize> {
        None
    }

    /// How many credits are held by calls that have arrived and are not answered.
    fn credits_used(&self) -> usize {
        0
    }

    /// The RDMA provider's counters, if it keeps any. This may take a lock.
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
    fn send_callback(&mut self, xid: u32, call: &Message) -> Result<(), Error>;
}

/// Keeps the files among `bulks` open until the loop's turn has ended, and drops them in a job. A
/// reply may hold the last reference to a file, and closing a file can wait for its disk.
pub(crate) fn close_files<'a>(bulks: impl Iterator<Item = &'a Bulk>) {
    let files = Vec::from_iter(bulks.filter(|it| matches!(it, Bulk::File(_))).cloned());
    if !files.is_empty() {
        run_between_turns(move || drop(files));
    }
}

/// How much of a long call a service sees before memory is set aside for it.
pub(crate) const HEAD_BYTES: usize = 1024;
