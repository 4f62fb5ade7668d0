//! The answering end of an RPC-over-RDMA connection.
//!
//! A Call waits in `arrived` as the Send that brought it, which is small. It takes a large buffer
//! only when its Read chunks are pulled, and that starts only while few bytes are opened and
//! unserved. A Reply's buffers belong to the connection until the peer acknowledges its Send, and
//! no Call is served while many bytes are in that state. So memory is bounded by those two budgets,
//! not by the credits.

use std::collections::VecDeque;
use std::task::{Context, Poll};

use bytes::Bytes;
use flitfs_rdma::{self as rdma, Completion, Connection, Key, Pool};
use flitfs_xdr::Message;
use tracing::debug;

use super::assembly::{Assembly, Base};
use super::credits::Credits;
use super::header::{Body, ChunkLists, Complaint, Header, HeaderError, VERSION};
use super::placement::Placement;
use super::reverse::ReverseRequester;
use super::terms::{INLINE_BYTES_MAX, Terms};
use crate::Error;
use crate::link::{Answer, Awaited, Incoming, Responder};
use crate::message::reply_xid;

pub(crate) struct RdmaResponder {
    connection: Connection,
    terms: Terms,
    arrived: VecDeque<Bytes>,
    /// Calls whose RDMA Reads are posted, in that order, each with `sends_posted` as it was then.
    pulling: VecDeque<(Ticket, u64)>,
    /// Inline and pulled Calls in one line, so that a stream of one kind cannot starve the other.
    whole: VecDeque<(Bytes, Ticket)>,
    /// Of the Calls in `pulling` and `whole`.
    opened_bytes: usize,
    /// Calls taken from `arrived` and not yet answered.
    unanswered: usize,
    unacknowledged_bytes: usize,
    /// Sends that follow a Write of one packet wait here for the end of the batch. A provider in
    /// software sends a run of equally long packets for the price of one.
    held: Vec<Posting>,
    path_mtu: Option<usize>,
    calls_pulled: u64,
    sends_posted: u64,
    sends_acknowledged: u64,
    reverse: ReverseRequester,
    /// Callbacks that have ended.
    answers: VecDeque<Answer>,
}

/// The ID, the bytes and the key to invalidate of a Send.
type Posting = (u64, Bytes, Option<Key>);

/// What a Call's header says about its Reply.
#[derive(Debug)]
pub(crate) struct Ticket {
    xid: u32,
    /// Without the Read list.
    lists: ChunkLists,
    invalidate: Option<Key>,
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

    pub(crate) fn new(connection: Connection) -> Self {
        Self {
            terms: Terms::of(&connection),
            held: Vec::new(),
            path_mtu: connection.path_mtu(),
            connection,
            arrived: VecDeque::new(),
            pulling: VecDeque::new(),
            whole: VecDeque::new(),
            opened_bytes: 0,
            unanswered: 0,
            unacknowledged_bytes: 0,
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
                    let (ticket, _) = self.pulling.pop_front().expect("a Read was posted");
                    self.whole.push_back((buffer.freeze(), ticket));
                    self.calls_pulled += 1;
                }
                Completion::Sent { id: bytes } => {
                    self.unacknowledged_bytes -= bytes as usize;
                    self.sends_acknowledged += 1;
                }
                Completion::Revoked { .. } => unreachable!("a responder exposes nothing"),
                // RPC-over-RDMA has no use for immediate data.
                _ => {
                    return Err(
                        flitfs_rdma::Error::Failed(flitfs_rdma::Status::InvalidRequest).into(),
                    );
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

    /// The next Call that is whole. On the way, starts to pull those that are not.
    fn next_call(&mut self) -> Result<Option<(Bytes, Ticket)>, Error> {
        while self.opened_bytes < OPENED_BYTES_MAX
            && !self.is_congested()
            && let Some(send) = self.arrived.pop_front()
        {
            if let Some((call, ticket)) = self.open(&send)? {
                self.opened_bytes += call.len();
                self.whole.push_back((call, ticket));
            }
        }
        let call = self.whole.pop_front();
        self.opened_bytes -= call.as_ref().map_or(0, |(call, _)| call.len());
        Ok(call)
    }

    /// Acts on a Send, and returns its Call if all of it was inline.
    fn open(&mut self, send: &Bytes) -> Result<Option<(Bytes, Ticket)>, Error> {
        let (Header { xid, body, .. }, inline) = match Header::parse(send) {
            Ok(parsed) => parsed,
            Err(error) => return self.refuse_header(error).map(|()| None),
        };
        let (base, mut lists) = match body {
            // A client may answer on this connection a callback that came on its last one.
            Body::Message(_) if reply_xid(&inline).is_some() => return Ok(None),
            Body::Message(lists) => (Base::Inline(&inline), lists),
            Body::NoMessage(lists) => (Base::PositionZero, lists),
            Body::Error(_) => return Ok(None),
        };
        self.unanswered += 1;
        let invalidate = only_key(&lists).filter(|_| self.terms.may_invalidate);
        let reads = std::mem::take(&mut lists.reads.0);
        let ticket = Ticket {
            xid,
            lists,
            invalidate,
        };
        if matches!(base, Base::Inline(_)) && reads.is_empty() {
            return Ok(Some((inline, ticket)));
        }
        match Assembly::plan(base, reads, self.connection.pool()) {
            Ok(Assembly { buffer, reads }) if reads.is_empty() => {
                return Ok(Some((buffer.freeze(), ticket)));
            }
            Ok(Assembly { buffer, reads }) => {
                self.opened_bytes += buffer.len();
                self.pulling.push_back((ticket, self.sends_posted));
                self.connection.read(0, buffer, reads);
            }
            Err(complaint) => self.refuse_call(xid, complaint)?,
        }
        Ok(None)
    }

    fn refuse_header(&mut self, error: HeaderError) -> Result<(), Error> {
        debug!(peer = %self.connection.peer_addr(), "{error}");
        match error {
            HeaderError::Version { xid, version } => self.complain(
                xid,
                version,
                Complaint::Version {
                    low: VERSION,
                    high: VERSION,
                },
            ),
            HeaderError::Malformed { xid, .. } => self.complain(xid, VERSION, Complaint::Chunk),
            HeaderError::Runt | HeaderError::Retired => Ok(()),
        }
    }

    fn refuse_call(&mut self, xid: u32, complaint: Complaint) -> Result<(), Error> {
        debug!(peer = %self.connection.peer_addr(), xid, "unusable chunks");
        self.unanswered -= 1;
        self.complain(xid, VERSION, complaint)
    }

    /// An RDMA_ERROR repeats the version of the Call that it answers (RFC 8166 §4.5).
    fn complain(&mut self, xid: u32, version: u32, complaint: Complaint) -> Result<(), Error> {
        let send = header(xid, Body::Error(complaint)).to_message_as(version);
        self.post_send(send, 0, None)
    }

    fn post_send(
        &mut self,
        send: Message,
        written_bytes: usize,
        invalidate: Option<Key>,
    ) -> Result<(), Error> {
        // The ID is the memory that the completion frees. A short Send still costs a queue entry.
        let bytes = written_bytes + send.len().max(INLINE_BYTES_MAX);
        self.unacknowledged_bytes += bytes;
        self.sends_posted += 1;
        let (id, send) = (bytes as u64, send.into_bytes()?);
        match (1..=self.path_mtu.unwrap_or(0)).contains(&written_bytes) {
            true => self.held.push((id, send, invalidate)),
            false => self.connection.send(id, send, invalidate),
        }
        Ok(())
    }
}

impl Responder for RdmaResponder {
    type Ticket = Ticket;

    const TAKES_FILES: bool = false;
    const HALF_CLOSES: bool = false;
    const CREDITS: Option<usize> = Some(Credits::GRANTED as usize);

    fn pool(&self) -> &Pool {
        self.connection.pool()
    }

    fn poll_incoming(&mut self, cx: &mut Context<'_>) -> Poll<Result<Incoming<Ticket>, Error>> {
        loop {
            if let Some(answer) = self.answers.pop_front() {
                return Poll::Ready(Ok(Incoming::Answer(answer)));
            }
            match self.next_call()? {
                Some((call, ticket)) if call.starts_with(&ticket.xid.to_be_bytes()) => {
                    return Poll::Ready(Ok(Incoming::Call(call, ticket)));
                }
                // The two XIDs must agree (RFC 8166 §4.5.2).
                Some((_, ticket)) => self.refuse_call(ticket.xid, Complaint::Chunk)?,
                None if self.drive(cx)? => {}
                None => return Poll::Pending,
            }
        }
    }

    fn reply(&mut self, ticket: Ticket, reply: &Message) -> Result<(), Error> {
        let placement = match Placement::plan(reply, ticket.lists, self.terms.send_bytes) {
            Ok(placement) => placement,
            Err(complaint) => return self.refuse_call(ticket.xid, complaint),
        };
        let mut written_bytes = 0;
        for (bytes, segment) in placement.writes {
            written_bytes += bytes.len();
            self.connection.write(bytes, segment);
        }
        let mut send = header(ticket.xid, placement.body).to_message();
        send.put_fixed(&placement.inline);
        self.unanswered -= 1;
        self.post_send(send, written_bytes, ticket.invalidate)
    }

    fn flush(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        for (id, send, invalidate) in self.held.drain(..) {
            self.connection.send(id, send, invalidate);
        }
        if self.drive(cx)? {
            cx.waker().wake_by_ref();
        }
        Ok(())
    }

    fn is_congested(&self) -> bool {
        self.unacknowledged_bytes >= self.connection.pipeline_bytes()
    }

    fn awaited(&self) -> Awaited {
        // Reads and Sends share a queue, so each may be waiting behind those of the other kind.
        let (pulled, acknowledged) = (self.calls_pulled, self.sends_acknowledged);
        Awaited {
            calls: (self.pulling.front()).map(|&(_, earlier)| pulled + acknowledged.min(earlier)),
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
        self.terms.send_bytes - Header::BYTES_MIN
    }

    fn call_back(&mut self, xid: u32, call: &Message) -> Result<(), Error> {
        let send = self.reverse.call(xid, call);
        self.post_send(send, 0, None)
    }
}

fn header(xid: u32, body: Body) -> Header {
    Header {
        xid,
        credits: Credits::GRANTED,
        body,
    }
}

/// The key that a Reply may invalidate. With several, one might be shared between calls, as that
/// of the Linux client's padding segment is, and we cannot tell which (RFC 8797 §4.1).
fn only_key(lists: &ChunkLists) -> Option<Key> {
    let mut keys = lists.segments().map(|segment| segment.key);
    keys.next().filter(|&first| keys.all(|key| key == first))
}

/// The grant, and some leeway for a requester whose count includes calls that it gave up on.
const OUTSTANDING_MAX: usize = Credits::GRANTED as usize + 16;
/// Enough to keep the link busy while one large Call is served.
const OPENED_BYTES_MAX: usize = 4 << 20;
