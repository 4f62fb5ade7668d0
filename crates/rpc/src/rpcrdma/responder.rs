//! The answering end of an RPC-over-RDMA connection.
//!
//! A Call waits in `arrived` as the Send that brought it, which is small. One that has Read chunks
//! is offered to the server by its head, and takes a large buffer only once it has been granted the
//! memory. Further Calls are offered only while few bytes are opened and unserved. A Reply's
//! buffers and its grant belong to the connection until the peer acknowledges its Send, and no Call
//! is served while many bytes are in that state. So the credits bound only the Sends.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use flitfs_rdma::{self as rdma, Completion, Connection, Key};
use flitfs_runtime::Pool;
use flitfs_xdr::Message;
use tracing::debug;

use super::assembly::{Assembly, ReadPlan};
use super::credits::{CreditPool, CreditShare, Credits};
use super::header::{Body, ChunkLists, Header, HeaderError, VERSION};
use super::negotiation::{ConnectionParams, INLINE_BYTES_MAX};
use super::placement::Placement;
use super::reverse::ReverseRequester;
use crate::Error;
use crate::error::RdmaErrorCode;
use crate::memory_grant::MemoryGrant;
use crate::message::reply_xid;
use crate::transport::{
    CallHead, CallOutcome, FetchedCall, PeerProgress, Responder, ResponderEvent,
};

pub(crate) struct RdmaResponder {
    connection: Connection,
    params: ConnectionParams,
    credit_share: CreditShare,
    /// The grant in the last Reply.
    credits: u32,
    arrived: VecDeque<Bytes>,
    /// The Calls whose RDMA Reads are posted, in that order, each with the value of `sends_posted`
    /// at that time.
    pulling: VecDeque<(PendingRead, u64)>,
    /// Inline and pulled Calls in one queue, so that a stream of one kind cannot starve the other.
    opened: VecDeque<ResponderEvent<ReplyContext>>,
    /// The bytes of the buffers in `pulling` and `opened`.
    opened_bytes: usize,
    /// Calls taken from `arrived` and not yet answered.
    unanswered: usize,
    unacknowledged_bytes: usize,
    /// The memory grant of each unacknowledged Send, in the order of posting.
    grants: VecDeque<MemoryGrant>,
    /// Sends that follow a Write of one packet wait here for the end of the batch. That puts the
    /// Writes next to each other, and a software provider sends packets of equal length in one GSO
    /// batch.
    held: Vec<PendingSend>,
    path_mtu: Option<usize>,
    calls_pulled: u64,
    sends_posted: u64,
    sends_acknowledged: u64,
    reverse: ReverseRequester,
    /// Callbacks that have ended.
    answers: VecDeque<CallOutcome>,
}

struct PendingSend {
    id: u64,
    send: Bytes,
    invalidate: Option<Key>,
    grant: MemoryGrant,
}

/// What a set of RDMA Reads is for.
enum PendingRead {
    /// The start of a position-zero chunk.
    Head(ReplyContext, Box<ReadPlan>),
    /// The rest of a Call, with its memory grant and the length of its buffer.
    Rest(ReplyContext, MemoryGrant, usize),
}

/// What a Call's header says about its Reply.
#[derive(Debug)]
pub(crate) struct ReplyContext {
    xid: u32,
    /// The Call's chunk lists, without the Read list.
    lists: ChunkLists,
    invalidate: Option<Key>,
    /// The Read list of a long Call, until its rest is fetched or skipped.
    plan: Option<Box<ReadPlan>>,
}

impl RdmaResponder {
    /// The settings that a listener needs for its connections to be served.
    pub(crate) fn config() -> rdma::Config {
        rdma::Config {
            receive_bytes: INLINE_BYTES_MAX,
            receive_depth: OUTSTANDING_MAX + Credits::REVERSE as usize,
            ..rdma::Config::default()
        }
    }

    pub(crate) fn new(connection: Connection, credit_pool: &Arc<CreditPool>) -> Self {
        let credit_share = credit_pool.join();
        Self {
            credits: credit_share.grant(),
            credit_share,
            params: ConnectionParams::of(&connection),
            held: Vec::new(),
            path_mtu: connection.path_mtu(),
            connection,
            arrived: VecDeque::new(),
            pulling: VecDeque::new(),
            opened: VecDeque::new(),
            opened_bytes: 0,
            unanswered: 0,
            unacknowledged_bytes: 0,
            grants: VecDeque::new(),
            calls_pulled: 0,
            sends_posted: 0,
            sends_acknowledged: 0,
            reverse: ReverseRequester::new(),
            answers: VecDeque::new(),
        }
    }

    /// Takes all completions, which also sends what is posted. Returns whether there were any.
    fn drive(&mut self, cx: &mut Context<'_>) -> Result<bool, Error> {
        let mut any = false;
        while let Poll::Ready(completion) = self.connection.poll_completion(cx)? {
            any = true;
            match completion {
                Completion::Received { data, .. } => self.take_send(data)?,
                Completion::Read { buffer, .. } => {
                    let (pull, _) = self.pulling.pop_front().expect("a Read was posted");
                    self.opened_bytes -= buffer.len();
                    self.finish_pull(pull, buffer.freeze());
                    self.calls_pulled += 1;
                }
                Completion::Sent { id: bytes } => {
                    self.unacknowledged_bytes -= bytes as usize;
                    self.grants.pop_front();
                    self.sends_acknowledged += 1;
                }
                Completion::Revoked { .. } => unreachable!("a responder exposes nothing"),
                // RPC-over-RDMA has no use for immediate data.
                _ => {
                    return Err(rdma::Error::Failed(rdma::Status::InvalidRequest).into());
                }
            }
        }
        Ok(any)
    }

    fn take_send(&mut self, send: Bytes) -> Result<(), Error> {
        if let Some(answer) = self.reverse.take(&send) {
            self.answers.push_back(answer);
        } else if self.credits_used() >= OUTSTANDING_MAX {
            return Err(Error::CreditsExceeded);
        } else if send.len() >= Header::BYTES_MIN {
            // Nothing in a shorter message can be trusted, not even its XID (RFC 8166 §4.5).
            self.arrived.push_back(send);
        }
        Ok(())
    }

    /// The next Call. A Call with Read chunks goes first, so that its RDMA Reads run while the
    /// others are served.
    fn next_call(&mut self) -> Result<Option<ResponderEvent<ReplyContext>>, Error> {
        while self.opened_bytes < OPENED_BYTES_MAX
            && !self.is_congested()
            && let Some(send) = self.arrived.pop_front()
        {
            match self.open(&send)? {
                Some(call_head) if call_head.buffer_bytes.is_some() => {
                    return Ok(Some(ResponderEvent::Head(call_head)));
                }
                Some(call_head) => self.push_opened(ResponderEvent::Head(call_head)),
                None => {}
            }
        }
        let call = self.opened.pop_front();
        self.opened_bytes -= call.as_ref().map_or(0, arrived_bytes);
        Ok(call)
    }

    fn push_opened(&mut self, call: ResponderEvent<ReplyContext>) {
        self.opened_bytes += arrived_bytes(&call);
        self.opened.push_back(call);
    }

    /// Parses a Send, and returns its Call's head if that was inline.
    fn open(&mut self, send: &Bytes) -> Result<Option<CallHead<ReplyContext>>, Error> {
        let (Header { xid, body, .. }, inline) = match Header::parse(send) {
            Ok(parsed) => parsed,
            Err(error) => return self.refuse_header(error).map(|()| None),
        };
        let (inline, mut lists) = match body {
            // A client may answer on this connection a callback that came on its last one.
            Body::Message(_) if reply_xid(&inline).is_some() => return Ok(None),
            Body::Message(lists) => (Some(inline), lists),
            Body::NoMessage(lists) => (None, lists),
            Body::Error(_) => return Ok(None),
        };
        self.unanswered += 1;
        let invalidate = only_key(&lists).filter(|_| self.params.may_invalidate);
        let reads = std::mem::take(&mut lists.reads.0);
        let reply_context = ReplyContext {
            xid,
            lists,
            invalidate,
            plan: None,
        };
        if reads.is_empty()
            && let Some(head) = inline
        {
            return Ok(Some(CallHead {
                head,
                buffer_bytes: None,
                reply_context,
            }));
        }
        let plan = match ReadPlan::new(inline, reads) {
            Ok(plan) => Box::new(plan),
            Err(code) => return self.refuse_call(xid, code).map(|()| None),
        };
        let Some(head) = plan.assemble_head(self.connection.pool()) else {
            return Ok(Some(call_head(reply_context, plan)));
        };
        self.start_pull(PendingRead::Head(reply_context, plan), head);
        Ok(None)
    }

    fn start_pull(&mut self, pull: PendingRead, Assembly { buffer, reads }: Assembly) {
        if reads.is_empty() {
            return self.finish_pull(pull, buffer.freeze());
        }
        self.opened_bytes += buffer.len();
        self.pulling.push_back((pull, self.sends_posted));
        self.connection.read(0, buffer, reads);
    }

    fn finish_pull(&mut self, pull: PendingRead, message: Bytes) {
        self.push_opened(match pull {
            PendingRead::Head(reply_context, mut plan) => {
                plan.set_head(message);
                ResponderEvent::Head(call_head(reply_context, plan))
            }
            PendingRead::Rest(reply_context, grant, buffer_bytes) => {
                ResponderEvent::Whole(FetchedCall {
                    message,
                    buffer_bytes,
                    reply_context,
                    grant,
                })
            }
        });
    }

    fn refuse_header(&mut self, error: HeaderError) -> Result<(), Error> {
        debug!(peer = %self.connection.peer_addr(), "{error}");
        match error {
            HeaderError::Version { xid, version } => self.send_error(
                xid,
                version,
                RdmaErrorCode::Version {
                    low: VERSION,
                    high: VERSION,
                },
            ),
            HeaderError::Malformed { xid, .. } => {
                self.send_error(xid, VERSION, RdmaErrorCode::Chunk)
            }
            HeaderError::Runt | HeaderError::Retired => Ok(()),
        }
    }

    fn refuse_call(&mut self, xid: u32, code: RdmaErrorCode) -> Result<(), Error> {
        debug!(peer = %self.connection.peer_addr(), xid, "unusable chunks");
        self.unanswered -= 1;
        self.send_error(xid, VERSION, code)
    }

    /// An RDMA_ERROR repeats the version of the Call that it answers (RFC 8166 §4.5).
    fn send_error(&mut self, xid: u32, version: u32, code: RdmaErrorCode) -> Result<(), Error> {
        let send = self.header(xid, Body::Error(code)).to_message_as(version);
        self.post_send(send, 0, None, MemoryGrant::None)
    }

    fn header(&mut self, xid: u32, body: Body) -> Header {
        self.credits = self.credit_share.grant();
        Header {
            xid,
            credits: self.credits,
            body,
        }
    }

    fn post_send(
        &mut self,
        send: Message,
        written_bytes: usize,
        invalidate: Option<Key>,
        grant: MemoryGrant,
    ) -> Result<(), Error> {
        // The Send's ID is the number of bytes that its completion frees. A short Send counts as a
        // full one, since it still costs a queue entry.
        let bytes = written_bytes + send.len().max(INLINE_BYTES_MAX);
        self.unacknowledged_bytes += bytes;
        self.sends_posted += 1;
        let pending = PendingSend {
            id: bytes as u64,
            send: send.into_bytes()?,
            invalidate,
            grant,
        };
        if (1..=self.path_mtu.unwrap_or(0)).contains(&written_bytes) {
            self.held.push(pending);
        } else {
            pending.post(&mut self.connection, &mut self.grants);
        }
        Ok(())
    }
}

impl PendingSend {
    fn post(self, connection: &mut Connection, grants: &mut VecDeque<MemoryGrant>) {
        grants.push_back(self.grant);
        connection.send(self.id, self.send, self.invalidate);
    }
}

impl Responder for RdmaResponder {
    type ReplyContext = ReplyContext;

    const HALF_CLOSES: bool = false;

    fn credits(&self) -> Option<usize> {
        Some(self.credits as usize)
    }

    fn pool(&self) -> &Pool {
        self.connection.pool()
    }

    fn poll_event(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<ResponderEvent<ReplyContext>, Error>> {
        loop {
            if let Some(answer) = self.answers.pop_front() {
                return Poll::Ready(Ok(ResponderEvent::Ended(answer)));
            }
            match self.next_call()? {
                // The two XIDs must agree (RFC 8166 §4.5.2).
                Some(
                    ResponderEvent::Whole(FetchedCall {
                        message,
                        reply_context,
                        ..
                    })
                    | ResponderEvent::Skipped(CallHead {
                        head: message,
                        reply_context,
                        ..
                    })
                    | ResponderEvent::Head(CallHead {
                        head: message,
                        buffer_bytes: None,
                        reply_context,
                    }),
                ) if !message.starts_with(&reply_context.xid.to_be_bytes()) => {
                    self.refuse_call(reply_context.xid, RdmaErrorCode::Chunk)?;
                }
                Some(call) => return Poll::Ready(Ok(call)),
                None if self.drive(cx)? => {}
                None => return Poll::Pending,
            }
        }
    }

    fn fetch(
        &mut self,
        CallHead {
            mut reply_context, ..
        }: CallHead<ReplyContext>,
        grant: MemoryGrant,
    ) {
        let plan = reply_context.plan.take().expect("the Call is not whole");
        let pull = PendingRead::Rest(reply_context, grant, plan.buffer_bytes());
        self.start_pull(pull, plan.assemble(self.connection.pool()));
    }

    fn skip(&mut self, mut call_head: CallHead<ReplyContext>) {
        call_head.buffer_bytes = None;
        call_head.reply_context.plan = None;
        self.push_opened(ResponderEvent::Skipped(call_head));
    }

    fn reply(
        &mut self,
        reply_context: ReplyContext,
        reply: &Message,
        grant: MemoryGrant,
    ) -> Result<(), Error> {
        let placement = match Placement::plan(reply, reply_context.lists, self.params.send_bytes) {
            Ok(placement) => placement,
            Err(code) => return self.refuse_call(reply_context.xid, code),
        };
        let mut written_bytes = 0;
        for (bytes, segment) in placement.writes {
            written_bytes += bytes.len();
            self.connection.write(bytes, segment);
        }
        let mut send = self.header(reply_context.xid, placement.body).to_message();
        send.put_fixed(&placement.inline);
        self.unanswered -= 1;
        self.post_send(send, written_bytes, reply_context.invalidate, grant)
    }

    fn flush(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        for pending in self.held.drain(..) {
            pending.post(&mut self.connection, &mut self.grants);
        }
        if self.drive(cx)? {
            cx.waker().wake_by_ref();
        }
        Ok(())
    }

    fn is_congested(&self) -> bool {
        self.unacknowledged_bytes >= self.connection.pipeline_bytes()
    }

    fn peer_progress(&self) -> PeerProgress {
        // Reads and Sends share a queue, so each may be waiting behind those of the other kind.
        let pulled = self.calls_pulled;
        let acknowledged = self.sends_acknowledged;
        PeerProgress {
            calls: self
                .pulling
                .front()
                .map(|&(_, earlier)| pulled + acknowledged.min(earlier)),
            replies: (self.unacknowledged_bytes > 0).then_some(pulled + acknowledged),
        }
    }

    fn credits_used(&self) -> usize {
        self.arrived.len() + self.unanswered
    }

    fn counters(&self) -> Option<rdma::Counters> {
        self.connection.counters()
    }

    async fn close(self) {
        self.connection.close().await;
    }

    fn reverse_window(&self) -> usize {
        self.reverse.window()
    }

    fn reverse_bytes_max(&self) -> usize {
        self.params.send_bytes - Header::BYTES_MIN
    }

    fn send_callback(&mut self, xid: u32, call: &Message) -> Result<(), Error> {
        let send = self.reverse.call(xid, call);
        self.post_send(send, 0, None, MemoryGrant::None)
    }
}

fn call_head(mut reply_context: ReplyContext, plan: Box<ReadPlan>) -> CallHead<ReplyContext> {
    let head = plan.head();
    let buffer_bytes = Some(plan.buffer_bytes());
    reply_context.plan = Some(plan);
    CallHead {
        head,
        buffer_bytes,
        reply_context,
    }
}

fn arrived_bytes(call: &ResponderEvent<ReplyContext>) -> usize {
    match call {
        ResponderEvent::Head(call_head) | ResponderEvent::Skipped(call_head) => {
            call_head.head.len()
        }
        ResponderEvent::Whole(call) => call.message.len(),
        ResponderEvent::Ended(_) => 0,
    }
}

/// The key that a Reply may invalidate. A Call with several keys gets none invalidated: one might
/// be shared between calls, as that of the Linux client's padding segment is, and we cannot tell
/// which (RFC 8797 §4.1).
fn only_key(lists: &ChunkLists) -> Option<Key> {
    let mut keys = lists.segments().map(|segment| segment.key);
    keys.next().filter(|&first| keys.all(|key| key == first))
}

/// The largest grant, and some leeway for a requester whose count includes calls that it gave up
/// on.
const OUTSTANDING_MAX: usize = Credits::GRANTED as usize + 16;
/// Enough to keep the link busy while one large Call is served.
const OPENED_BYTES_MAX: usize = 4 << 20;
