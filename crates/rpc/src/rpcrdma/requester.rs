//! The calling end of an RPC-over-RDMA connection.
//!
//! A call's memory is exposed from just before its Send until its Reply arrives. Then every key is
//! revoked, and only after that is the Reply read, so the server cannot change what the caller sees
//! (RFC 8166 §8.1.3). Nothing here outlives the connection: after a reconnect the client sends the
//! same messages to a new requester, which has new keys, new inline thresholds and one credit.

use std::collections::HashMap;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use flitfs_rdma::{self as rdma, Completion, Connection, Counters, Segment};
use flitfs_runtime::{Buffer, Pool};
use flitfs_xdr::{Message, Part, padded, padding};
use smallvec::{SmallVec, smallvec};
use tracing::debug;

use super::credits::Credits;
use super::header::{Body, Chunk, ChunkLists, Header, ReadSegment};
use super::negotiation::{ConnectionParams, INLINE_BYTES_MAX, Padding};
use super::reverse;
use crate::Error;
use crate::diagnostics::{Delivery, Layout, Negotiated};
use crate::error::RdmaErrorCode;
use crate::message::reply_xid;
use crate::transport::{CallOutcome, RawReply, ReplySize, Requester, RequesterEvent};

pub(crate) struct RdmaRequester {
    connection: Connection,
    params: ConnectionParams,
    pads: bool,
    path_mtu: Option<usize>,
    credits: Credits,
    calls: HashMap<u32, OutstandingCall>,
    /// How many replies to callbacks have Sends that have not completed.
    reverse_sends: usize,
}

struct OutstandingCall {
    offered: ChunkLists,
    /// Set once the server has answered.
    revoking: Option<Revoking>,
}

/// An answered call whose keys are being revoked.
struct Revoking {
    header: Header,
    inline: Bytes,
    send_bytes: usize,
    keys_left: usize,
    /// The buffers of the Write chunks and then of the Reply chunk. Revocations finish in the order
    /// in which they were posted.
    buffers: SmallVec<[Buffer; 1]>,
}

impl RdmaRequester {
    /// The settings that a connection needs in order to carry calls.
    pub(crate) fn config() -> rdma::Config {
        rdma::Config {
            receive_bytes: INLINE_BYTES_MAX,
            receive_depth: (Credits::REQUESTED + Credits::REVERSE) as usize,
            expose_bytes: crate::MESSAGE_BYTES_MAX,
            ..rdma::Config::default()
        }
    }

    pub(crate) fn new(connection: Connection, padding: Padding) -> Self {
        let params = ConnectionParams::of(&connection);
        Self {
            path_mtu: connection.path_mtu(),
            connection,
            params,
            pads: padding == Padding::Always || !params.has_private_data,
            credits: Credits::INITIAL,
            calls: HashMap::new(),
            reverse_sends: 0,
        }
    }

    pub(crate) async fn close(self) {
        self.connection.close().await;
    }

    /// Offers chunks for as much of the largest possible Reply as would not fit inline.
    fn offer_reply_chunks(&mut self, size: &ReplySize) -> Result<ChunkLists, Error> {
        let mut lists = ChunkLists::default();
        let threshold = self.params.receive_bytes;
        let bulk_bytes: usize = size.bulk_bytes.iter().map(|&len| padded(len)).sum();
        let inline_bytes = lists.header_bytes() + size.reduced_bytes + bulk_bytes;
        // Also offer a chunk if the data fits one packet but the whole Reply does not. Inline, each
        // Reply would be a full packet and a short one, and GSO batches only packets of equal
        // length.
        let spills = |mtu| bulk_bytes <= mtu && mtu < inline_bytes;
        if inline_bytes > threshold || self.path_mtu.is_some_and(spills) {
            for &len in &size.bulk_bytes {
                let chunk = self.offer(if self.pads { padded(len) } else { len })?;
                lists.writes.0.push(chunk);
            }
        }
        if lists.header_bytes() + size.reduced_bytes > threshold {
            // Linux nfsd drops the connection unless the whole Reply would fit, including what it
            // puts in Write chunks.
            lists.reply = Some(self.offer(size.reduced_bytes + bulk_bytes)?);
        }
        Ok(lists)
    }

    fn offer(&mut self, len: usize) -> Result<Chunk, Error> {
        Ok(Chunk(smallvec![self.connection.expose_deferred(len)?]))
    }

    /// Moves as much of `call` to Read chunks as the threshold demands, and returns what stays
    /// inline.
    fn reduce(&mut self, call: &Message, lists: &mut ChunkLists) -> Result<Option<Message>, Error> {
        let room = self.params.send_bytes.saturating_sub(lists.header_bytes());
        if call.len() <= room {
            return Ok(Some(call.clone()));
        }
        // Servers need take only one Read chunk besides position zero (RFC 8267 §6.4.2).
        if let [Part::Encoded(before), Part::Bulk(bulk), _] =
            *call.parts().collect::<SmallVec<[_; 3]>>()
            && call.reduced().len() + 2 * ReadSegment::BYTES <= room
        {
            self.expose_read_chunk(before.len(), bulk.clone().into_bytes()?, lists)?;
            let padding = padding(bulk.len());
            if self.pads && !padding.is_empty() {
                self.expose_read_chunk(before.len(), Bytes::from_static(padding), lists)?;
            }
            let mut inline = Message::default();
            inline.put_fixed(call.reduced());
            return Ok(Some(inline));
        }
        self.expose_read_chunk(0, call.clone().into_bytes()?, lists)?;
        Ok(None)
    }

    fn expose_read_chunk(
        &mut self,
        position: usize,
        bytes: Bytes,
        lists: &mut ChunkLists,
    ) -> Result<(), Error> {
        let segment = self.connection.expose_readable(bytes)?;
        lists.reads.0.push(ReadSegment {
            position: position as u32,
            segment,
        });
        Ok(())
    }

    /// Handles a received Send. It is dropped unless it is a callback or the Reply to a pending
    /// Call, and only the credit field of such a Reply counts (RFC 8166 §4.5, RFC 8167 §4.1).
    fn take_send(&mut self, send: &Bytes) -> Result<Option<RequesterEvent>, Error> {
        let Ok((header, inline)) = Header::parse(send).inspect_err(|error| debug!("{error}"))
        else {
            return Ok(None);
        };
        match reverse::classify(&header, &inline) {
            Some(Ok(())) => Ok(Some(RequesterEvent::Callback(inline, header.xid))),
            Some(Err(code)) => {
                self.send_reverse(reverse::refusal(header.xid, code))?;
                Ok(None)
            }
            None => Ok(self.take_reply(header, inline, send.len())),
        }
    }

    fn send_reverse(&mut self, send: Message) -> Result<(), Error> {
        self.reverse_sends += 1;
        if self.reverse_sends > REVERSE_SENDS_MAX {
            return Err(Error::CreditsExceeded);
        }
        self.connection.send(REVERSE_SEND, send.into_bytes()?, None);
        Ok(())
    }

    /// If this is the Reply to a pending Call, starts to revoke that Call's keys.
    fn take_reply(
        &mut self,
        header: Header,
        inline: Bytes,
        send_bytes: usize,
    ) -> Option<RequesterEvent> {
        let xid = header.xid;
        // The two directions choose XIDs independently, so a message with a pending XID need not be
        // a Reply.
        let is_reply = match &header.body {
            Body::Message(_) => reply_xid(&inline) == Some(xid),
            Body::NoMessage(lists) => lists.reply.is_some(),
            Body::Error(_) => true,
        };
        let call = self
            .calls
            .get_mut(&xid)
            .filter(|call| is_reply && call.revoking.is_none())?;
        // The grant counts on arrival, because calls may end in another order: a call with no keys
        // to revoke ends first. An RDMA_ERROR does not say its direction, so it grants nothing.
        if !matches!(header.body, Body::Error(_)) {
            self.credits = Credits::granted(header.credits);
        }
        for segment in call.offered.segments() {
            self.connection.revoke(xid.into(), segment.key);
        }
        let keys_left = call.offered.segments().count();
        call.revoking = Some(Revoking {
            header,
            inline,
            send_bytes,
            keys_left,
            buffers: SmallVec::new(),
        });
        self.finish(xid)
    }

    fn take_revoked(&mut self, xid: u32, buffer: Option<Buffer>) -> Option<RequesterEvent> {
        let revoking = self.calls.get_mut(&xid)?.revoking.as_mut()?;
        revoking.keys_left -= 1;
        revoking.buffers.extend(buffer);
        self.finish(xid)
    }

    /// Ends the call if the server can no longer reach its memory.
    fn finish(&mut self, xid: u32) -> Option<RequesterEvent> {
        let call = self.calls.get_mut(&xid)?;
        let revoking = call.revoking.take_if(|revoking| revoking.keys_left == 0)?;
        let reply = revoking.into_reply(&self.calls.remove(&xid)?.offered);
        Some(RequesterEvent::Ended(CallOutcome { xid, reply }))
    }
}

impl Requester for RdmaRequester {
    fn pool(&self) -> &Pool {
        self.connection.pool()
    }

    fn counters(&self) -> Option<Counters> {
        self.connection.counters()
    }

    fn negotiated(&self) -> Option<Negotiated> {
        Some(Negotiated {
            has_private_data: self.params.has_private_data,
            call_inline_bytes: self.params.send_bytes,
            reply_inline_bytes: self.params.receive_bytes,
            remote_invalidation: self.params.may_invalidate,
            path_mtu: self.path_mtu,
        })
    }

    fn credits(&self) -> usize {
        self.credits.calls()
    }

    fn window(&self) -> usize {
        // Under a low locked-memory limit, a call waits until earlier calls free their memory.
        if self.connection.can_expose() {
            self.credits.calls()
        } else {
            0
        }
    }

    fn send(&mut self, xid: u32, call: &Message, reply: &ReplySize) -> Result<(), Error> {
        let mut offered = self.offer_reply_chunks(reply)?;
        let inline = if reply.layout == Layout::PositionZero {
            self.expose_read_chunk(0, call.clone().into_bytes()?, &mut offered)?;
            None
        } else {
            self.reduce(call, &mut offered)?
        };
        let body = match &inline {
            Some(_) => Body::Message(offered.clone()),
            None => Body::NoMessage(offered.clone()),
        };
        let mut send = Header {
            xid,
            credits: Credits::REQUESTED,
            body,
        }
        .to_message();
        send.put(&inline.unwrap_or_default());
        self.connection.send(FORWARD_SEND, send.into_bytes()?, None);
        self.calls.insert(
            xid,
            OutstandingCall {
                offered,
                revoking: None,
            },
        );
        Ok(())
    }

    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<RequesterEvent, Error>> {
        loop {
            let event = match ready!(self.connection.poll_completion(cx))? {
                Completion::Received { data, .. } => self.take_send(&data)?,
                Completion::Revoked { id, buffer } => self.take_revoked(id as u32, buffer),
                Completion::Sent { id: REVERSE_SEND } => {
                    self.reverse_sends -= 1;
                    None
                }
                Completion::Sent { .. } | Completion::Read { .. } => None,
                // RPC-over-RDMA has no use for immediate data.
                _ => {
                    let error = rdma::Error::Failed(rdma::Status::InvalidRequest);
                    return Poll::Ready(Err(error.into()));
                }
            };
            if let Some(event) = event {
                return Poll::Ready(Ok(event));
            }
        }
    }

    fn reverse_bytes_max(&self) -> usize {
        self.params.send_bytes.min(self.params.receive_bytes) - Header::BYTES_MIN
    }

    fn answer_callback(&mut self, xid: u32, reply: &Message) -> Result<(), Error> {
        let fits = Header::BYTES_MIN + reply.len() <= self.params.send_bytes;
        let send = if fits {
            reverse::inline(xid, reply)
        } else {
            reverse::refusal(xid, RdmaErrorCode::Chunk)
        };
        self.send_reverse(send)
    }
}

impl Revoking {
    fn into_reply(mut self, offered: &ChunkLists) -> Result<RawReply, Error> {
        let mut delivery = Delivery {
            credits: self.header.credits,
            send_bytes: self.send_bytes,
            ..Delivery::default()
        };
        let (returned, stream) = match self.header.body {
            Body::Error(code) => return Err(code.into()),
            Body::Message(lists) => (lists, self.inline),
            Body::NoMessage(lists) => match (&offered.reply, &lists.reply, self.buffers.pop()) {
                (Some(offered), Some(returned), Some(buffer)) => {
                    let stream = written(offered, returned, buffer)?;
                    delivery.reply_chunk_bytes = stream.len();
                    (lists, stream)
                }
                _ => return Err(Error::ChunkMismatch),
            },
        };
        if reply_xid(&stream) != Some(self.header.xid)
            || !returned.reads.0.is_empty()
            || returned.writes.0.len() > offered.writes.0.len()
        {
            return Err(Error::ChunkMismatch);
        }
        let placed: SmallVec<[Bytes; 1]> = offered
            .writes
            .0
            .iter()
            .zip(&returned.writes.0)
            .zip(self.buffers)
            .map(|((offered, returned), buffer)| written(offered, returned, buffer))
            .collect::<Result<_, _>>()?;
        delivery.write_chunk_bytes = placed.iter().map(Bytes::len).sum();
        Ok(RawReply {
            stream,
            placed,
            delivery: Some(delivery),
        })
    }
}

/// What the server says that it wrote to a chunk of ours, which has one segment.
fn written(offered: &Chunk, returned: &Chunk, mut buffer: Buffer) -> Result<Bytes, Error> {
    // The buffer ends where the server stopped writing. The length that the server returns may
    // count padding beyond that.
    let fits = |ours: &Segment, theirs: &Segment| {
        (ours.key, ours.addr) == (theirs.key, theirs.addr)
            && theirs.len as usize <= padded(buffer.len())
    };
    match (&*offered.0, &*returned.0) {
        (_, unused) if unused.iter().all(|segment| segment.len == 0) => Ok(Bytes::new()),
        ([ours], [theirs]) if fits(ours, theirs) => {
            buffer.truncate(theirs.len as usize);
            Ok(buffer.freeze())
        }
        _ => Err(Error::ChunkMismatch),
    }
}

const FORWARD_SEND: u64 = 0;
const REVERSE_SEND: u64 = 1;
/// The most uncompleted Sends of replies to callbacks. It is far above the grant, since a Send may
/// complete well after the server has acted on it.
const REVERSE_SENDS_MAX: usize = 1024;
