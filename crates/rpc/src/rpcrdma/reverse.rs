//! The reverse direction: Calls from the server, and their Replies (RFC 8167).
//!
//! The transport header does not give the direction, and the two directions choose their XIDs
//! independently, so only the type word of the RPC message tells them apart. Reverse messages are
//! always inline, and have credits of their own that never touch the forward grant.

use bytes::Bytes;
use flitfs_xdr::Message;
use smallvec::SmallVec;

use super::credits::Credits;
use super::header::{Body, ChunkLists, Header};
use crate::Error;
use crate::error::RdmaErrorCode;
use crate::message::{call_xid, reply_xid};
use crate::transport::{CallOutcome, RawReply};

/// The server's record of the reverse Calls that are outstanding.
pub(super) struct ReverseRequester {
    credits: Credits,
    pending: SmallVec<[u32; Credits::REVERSE as usize]>,
}

impl ReverseRequester {
    pub(super) fn new() -> Self {
        Self {
            credits: Credits::INITIAL,
            pending: SmallVec::new(),
        }
    }

    pub(super) fn window(&self) -> usize {
        self.credits.calls()
    }

    /// The Send that carries `call`.
    pub(super) fn call(&mut self, xid: u32, call: &Message) -> Message {
        self.pending.push(xid);
        inline(xid, call)
    }

    /// Ends the Call that `send` answers, if it answers one.
    pub(super) fn take(&mut self, send: &Bytes) -> Option<CallOutcome> {
        let is_named = |xid: &u32| send.starts_with(&xid.to_be_bytes());
        let index = self.pending.iter().position(is_named)?;
        let (Header { xid, credits, body }, stream) = Header::parse(send).ok()?;
        let reply = match body {
            Body::Message(_) if reply_xid(&stream) == Some(xid) => {
                self.credits = Credits::granted(credits.min(Credits::REVERSE));
                Ok(RawReply::whole(stream))
            }
            Body::Error(code) => Err(Error::RpcOverRdma(code)),
            _ => return None,
        };
        self.pending.swap_remove(index);
        Some(CallOutcome { xid, reply })
    }
}

/// Classifies a Send from the server: `None` if it is not a reverse Call, and otherwise whether the
/// Call can be served or must be refused.
pub(super) fn classify(header: &Header, inline: &Bytes) -> Option<Result<(), RdmaErrorCode>> {
    match &header.body {
        // Chunks are optional in this direction (RFC 8167 §5.3).
        Body::Message(lists) if call_xid(inline) == Some(header.xid) => {
            if *lists == ChunkLists::default() {
                Some(Ok(()))
            } else {
                Some(Err(RdmaErrorCode::Chunk))
            }
        }
        // No Reply has a Read list.
        Body::NoMessage(lists) if !lists.reads.0.is_empty() => Some(Err(RdmaErrorCode::Chunk)),
        _ => None,
    }
}

/// The Send of a reverse Call or Reply.
pub(super) fn inline(xid: u32, message: &Message) -> Message {
    let mut send = header(xid, Body::Message(ChunkLists::default()));
    send.put(message);
    send
}

/// The Send that ends a reverse Call without a Reply.
pub(super) fn refusal(xid: u32, code: RdmaErrorCode) -> Message {
    header(xid, Body::Error(code))
}

fn header(xid: u32, body: Body) -> Message {
    Header {
        xid,
        credits: Credits::REVERSE,
        body,
    }
    .to_message()
}
