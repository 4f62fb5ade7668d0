//! RDMA Reads under way: ours, which await the peer's responses, and the peer's, which await our
//! responses.
//!
//! Responses come in the order of their requests (RFC 5040 §5.5), so each is checked against the
//! oldest request alone. Its sink STag is not in the memory table, so the peer cannot use it for a
//! Write.

use std::collections::VecDeque;

use flitfs_runtime::Buffer;

use crate::error::Status;
use crate::iwarp::cause::TerminateCause;
use crate::iwarp::negotiation::IRD;
use crate::iwarp::rdmap::ReadRequest;
use crate::memory::AccessViolation;
use crate::random;
use crate::work::{Completion, Key, Segment, check_parts};

pub(super) struct OutstandingReads {
    ord: usize,
    /// Our Read Requests, oldest first. A sink's address is an offset in its buffer, and moves on
    /// as it fills.
    ours: VecDeque<ReadPart>,
    /// How many of them have been sent.
    outstanding: usize,
    /// The ID and buffer of each posted Read. Each serves a run of consecutive parts.
    posted: VecDeque<(u64, Buffer)>,
    /// The peer's Read Requests, each until the last segment of the response is framed.
    pub(super) theirs: VecDeque<ReadRequest>,
}

struct ReadPart {
    request: ReadRequest,
    ends_read: bool,
}

impl OutstandingReads {
    pub(super) fn new(ord: u16) -> Self {
        Self {
            ord: ord.into(),
            ours: VecDeque::new(),
            outstanding: 0,
            posted: VecDeque::new(),
            theirs: VecDeque::new(),
        }
    }

    /// Queues a Read, and returns how many requests it takes.
    pub(super) fn post(
        &mut self,
        id: u64,
        into: Buffer,
        parts: &[(usize, Segment)],
    ) -> Result<usize, Status> {
        if self.ord == 0 {
            return Err(Status::ReadsNotOffered);
        }
        check_parts(&into, parts)?;
        // An empty request, which needs no key, keeps the completion in order.
        let parts = if parts.is_empty() {
            &[(0, Segment::EMPTY)]
        } else {
            parts
        };
        for (index, &(offset, source)) in parts.iter().enumerate() {
            self.push(offset, source, index + 1 == parts.len());
        }
        self.posted.push_back((id, into));
        Ok(parts.len())
    }

    /// Queues the request of a ready-to-receive message, which has no completion.
    pub(super) fn post_rtr(&mut self) {
        self.push(0, Segment::EMPTY, false);
    }

    fn push(&mut self, offset: usize, source: Segment, ends_read: bool) {
        let sink = Segment {
            key: Key(random::u32().max(1)),
            len: source.len,
            addr: offset as u64,
        };
        let request = ReadRequest { sink, source };
        self.ours.push_back(ReadPart { request, ends_read });
    }

    /// Whether the peer can hold another request. A peer that agreed to a Read as RTR can hold that
    /// one, even with an IRD of 0.
    pub(super) fn may_request(&self) -> bool {
        self.outstanding < self.ord.max(1)
    }

    pub(super) fn next_request(&mut self) -> ReadRequest {
        self.outstanding += 1;
        self.ours[self.outstanding - 1].request
    }

    pub(super) fn is_done(&self) -> bool {
        self.ours.is_empty()
    }

    /// Places one segment of a response. The last segment of a posted Read completes that Read.
    pub(super) fn place(
        &mut self,
        to: Segment,
        payload: &[u8],
        is_last: bool,
    ) -> Result<Option<Completion>, TerminateCause> {
        let oldest = self.ours.front_mut().filter(|_| self.outstanding > 0);
        let sink = &mut oldest
            .ok_or(TerminateCause::StrayResponse(AccessViolation::Key))?
            .request
            .sink;
        if to.len > 0 && to.key != sink.key {
            return Err(TerminateCause::StrayResponse(AccessViolation::Key));
        }
        if (to.len > 0 && to != sink.take(to.len)) || (is_last && to.len != sink.len) {
            return Err(TerminateCause::StrayResponse(AccessViolation::Bounds));
        }
        if let Some((_, buffer)) = self.posted.front_mut() {
            buffer[sink.addr as usize..][..payload.len()].copy_from_slice(payload);
        }
        *sink = sink.skip(to.len);
        let Some(part) = self.ours.pop_front_if(|_| is_last) else {
            return Ok(None);
        };
        self.outstanding -= 1;
        let read = self.posted.pop_front_if(|_| part.ends_read);
        Ok(read.map(|(id, buffer)| Completion::Read { id, buffer }))
    }

    /// Queues a Read Request of the peer's, unless it exceeds our IRD.
    pub(super) fn handle_request(&mut self, request: ReadRequest) -> Result<(), TerminateCause> {
        if self.theirs.len() >= IRD.into() {
            return Err(TerminateCause::NoBuffer);
        }
        self.theirs.push_back(request);
        Ok(())
    }
}
