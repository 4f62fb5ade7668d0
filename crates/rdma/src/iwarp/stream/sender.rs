//! Cuts posted work, and responses to the peer's Reads, into segments.
//!
//! Messages are never interleaved, which Linux's siw would not accept. Work leaves in the order
//! posted, so a Read that waits for the peer's IRD holds up later work. Only responses may overtake
//! it.

use std::collections::VecDeque;

use bytes::Bytes;

use super::StreamResources;
use super::reads::OutstandingReads;
use crate::error::Status;
use crate::iwarp::batch::FpduBatch;
use crate::iwarp::ddp::{self, DdpBuffer, Header};
use crate::iwarp::fpdu::{self, Framer};
use crate::iwarp::negotiation::{MpaParams, Rtr};
use crate::iwarp::rdmap::{Msns, Opcode, ReadRequest};
use crate::memory::AccessViolation;
use crate::work::{Key, Segment, message_len};

pub(super) struct Sender {
    framer: Framer,
    msns: Msns,
    queue: VecDeque<OutgoingMessage>,
    /// The message whose turn it is. Responses and posted work take turns.
    current: Option<OutgoingMessage>,
    responded_last: bool,
    /// The IDs of the Sends that end in the batch under way.
    framed: Vec<u64>,
}

struct OutgoingMessage {
    opcode: Opcode,
    /// Where the next segment goes.
    buffer: DdpBuffer,
    body: MessageBody,
    id: Option<u64>,
}

enum MessageBody {
    /// What is left to send.
    Data(Bytes),
    /// The next of our Read Requests.
    Request,
    /// What is left of the source of the peer's oldest Read. It is looked up for each segment,
    /// so that revoking it takes effect at once.
    Exposed(Segment),
}

impl Sender {
    pub(super) fn new(params: MpaParams, reads: &mut OutstandingReads) -> Self {
        let mut sender = Self {
            framer: Framer::new(params.sends_markers),
            msns: Msns::FIRST,
            queue: VecDeque::new(),
            current: None,
            responded_last: false,
            framed: Vec::new(),
        };
        let empty = MessageBody::Data(Bytes::new());
        match params.rtr.filter(|_| params.is_initiator) {
            Some(Rtr::Send) => sender.push_untagged(Opcode::Send, None, empty, None),
            Some(Rtr::Write) => {
                sender
                    .queue
                    .push_back(tagged(Opcode::Write, Segment::EMPTY, empty))
            }
            Some(Rtr::Read) => {
                reads.post_rtr();
                sender.post_read_requests(1);
            }
            None => {}
        }
        sender
    }

    pub(super) fn post_send(
        &mut self,
        id: u64,
        data: Bytes,
        invalidate: Option<Key>,
    ) -> Result<(), Status> {
        message_len(&data, u32::MAX)?;
        let opcode = invalidate.map_or(Opcode::Send, |_| Opcode::SendWithInvalidate);
        self.push_untagged(opcode, invalidate, MessageBody::Data(data), Some(id));
        Ok(())
    }

    pub(super) fn post_write(&mut self, data: Bytes, to: Segment) -> Result<(), Status> {
        message_len(&data, to.len)?;
        self.queue
            .push_back(tagged(Opcode::Write, to, MessageBody::Data(data)));
        Ok(())
    }

    pub(super) fn post_read_requests(&mut self, count: usize) {
        for _ in 0..count {
            self.push_untagged(Opcode::ReadRequest, None, MessageBody::Request, None);
        }
    }

    pub(super) fn post_terminate(&mut self, body: Bytes) {
        self.push_untagged(Opcode::Terminate, None, MessageBody::Data(body), None);
    }

    fn push_untagged(
        &mut self,
        opcode: Opcode,
        key: Option<Key>,
        body: MessageBody,
        id: Option<u64>,
    ) {
        let queue = opcode.queue().expect("the message is untagged");
        let buffer = DdpBuffer::Untagged {
            invalidate: key.unwrap_or(Key(0)),
            queue,
            msn: self.msns.take(queue),
            offset: 0,
        };
        self.queue.push_back(OutgoingMessage {
            opcode,
            buffer,
            body,
            id,
        });
    }

    pub(super) fn stop(&mut self) {
        self.queue.clear();
        self.framed.clear();
        self.current = None;
    }

    pub(super) fn take_sent(&mut self) -> impl Iterator<Item = u64> {
        self.framed.drain(..)
    }

    pub(super) fn has_segment(&self, reads: &OutstandingReads) -> bool {
        self.current.is_some() || !reads.theirs.is_empty() || self.has_work(reads)
    }

    fn has_work(&self, reads: &OutstandingReads) -> bool {
        let is_ready =
            |next: &OutgoingMessage| next.opcode != Opcode::ReadRequest || reads.may_request();
        self.queue.front().is_some_and(is_ready)
    }

    /// Frames the next segment. False if there is none, or if it must wait for the next batch.
    pub(super) fn push_segment(
        &mut self,
        resources: &mut StreamResources,
        batch: &mut FpduBatch,
    ) -> Result<bool, AccessViolation> {
        let Some(mut message) = self.current.take().or_else(|| self.next(&resources.reads)) else {
            return Ok(false);
        };
        let Some(len) = self.next_segment_len(&message, batch) else {
            self.current = Some(message);
            return Ok(false);
        };
        let header = Header {
            is_last: len == message.body.len(),
            control: message.opcode.control(),
            buffer: message.buffer,
        };
        let mut headers = [0; ddp::HEADER_BYTES_MAX + ReadRequest::BYTES];
        let mut out = &mut headers[..];
        header.emit(&mut out);
        let payload = match &mut message.body {
            MessageBody::Data(data) => data.split_to(len),
            MessageBody::Request => {
                resources.reads.next_request().emit(&mut out);
                Bytes::new()
            }
            MessageBody::Exposed(rest) => {
                let part = rest.take(len as u32);
                *rest = rest.skip(part.len);
                resources.reads.theirs.pop_front_if(|_| header.is_last);
                resources.memory.readable(part)?
            }
        };
        let unused = out.len();
        self.framer
            .push(&headers[..headers.len() - unused], payload, batch);
        if header.is_last {
            self.framed.extend(message.id);
        } else {
            message.buffer.advance(len as u32);
            self.current = Some(message);
        }
        Ok(true)
    }

    fn next(&mut self, reads: &OutstandingReads) -> Option<OutgoingMessage> {
        let has_work = self.has_work(reads);
        let request = reads
            .theirs
            .front()
            .filter(|_| !(has_work && self.responded_last));
        self.responded_last = request.is_some();
        match request {
            Some(&ReadRequest { sink, source }) => Some(tagged(
                Opcode::ReadResponse,
                sink,
                MessageBody::Exposed(source),
            )),
            None => self.queue.pop_front_if(|_| has_work),
        }
    }

    /// How much of `message` goes in what is left of the current TCP segment. `None` if it should
    /// start a new batch, as when it would fit whole in the next TCP segment.
    fn next_segment_len(&self, message: &OutgoingMessage, batch: &FpduBatch) -> Option<usize> {
        let header_bytes = message.buffer.header_bytes();
        let capacity = |room| {
            self.framer
                .segment_bytes_max(room)
                .checked_sub(header_bytes)
        };
        let len = message.body.len();
        let here = capacity(batch.room())?;
        let must_be_cut = len > capacity(batch.mss())?;
        (len <= here || (must_be_cut && here > 0))
            .then_some(len.min(here))
            .filter(|len| !batch.would_split(fpdu::trailer(header_bytes + len)))
    }
}

fn tagged(opcode: Opcode, to: Segment, body: MessageBody) -> OutgoingMessage {
    OutgoingMessage {
        opcode,
        buffer: DdpBuffer::Tagged {
            stag: to.key,
            offset: to.addr,
        },
        body,
        id: None,
    }
}

impl MessageBody {
    fn len(&self) -> usize {
        match self {
            Self::Data(data) => data.len(),
            Self::Request => ReadRequest::BYTES,
            Self::Exposed(rest) => rest.len as usize,
        }
    }
}
