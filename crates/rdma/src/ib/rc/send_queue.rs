//! Posted work, as work queue entries (WQEs): one for each request that the responder sees.
//!
//! Packets are numbered from 0 in 64 bits, which never wrap; the requester maps numbers to PSNs.
//! A Read takes one number for each packet of its response, and a TID RDMA WRITE one for each
//! segment.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use flitfs_runtime::Buffer;

use crate::error::Status;
use crate::ib::Mtu;
use crate::ib::message::Outbound;
use crate::ib::packet::Operation;
use crate::ib::tid;
use crate::work::{Atomic, Completion, Segment, check_parts, message_len};

pub(super) struct SendQueue {
    mtu: Mtu,
    requests: VecDeque<Wqe>,
    /// The buffers of posted Reads, oldest first. Each serves a run of Read requests.
    destinations: VecDeque<Buffer>,
    /// The number after the last request's.
    end: u64,
}

pub(super) struct Wqe {
    pub(super) numbers: Range<u64>,
    pub(super) kind: WqeKind,
}

pub(super) enum WqeKind {
    /// A plain Write has no `id`.
    Message {
        id: Option<u64>,
        message: Outbound,
    },
    TidWrite {
        data: Bytes,
        to: Segment,
    },
    /// An OPFN request has no `id`.
    Atomic {
        id: Option<u64>,
        target: Segment,
        atomic: Atomic,
    },
    /// One piece of a posted Read. The last has the `id`.
    Read {
        id: Option<u64>,
        from: Segment,
        offset: usize,
        is_tid: bool,
    },
}

impl SendQueue {
    pub(super) fn new(mtu: Mtu) -> Self {
        Self {
            mtu,
            requests: VecDeque::new(),
            destinations: VecDeque::new(),
            end: 0,
        }
    }

    pub(super) fn push_message(&mut self, id: Option<u64>, message: Outbound) {
        self.push(message.packets(self.mtu), WqeKind::Message { id, message });
    }

    /// With a `segment_bytes`, a Write that qualifies goes as TID RDMA.
    pub(super) fn push_write(
        &mut self,
        data: Bytes,
        to: Segment,
        segment_bytes: Option<u32>,
    ) -> Result<(), Status> {
        let to = to.take(message_len(&data, to.len)?);
        match segment_bytes.filter(|_| tid::qualifies(to.addr, to.len)) {
            Some(bytes) => self.push(
                to.len.div_ceil(bytes).into(),
                WqeKind::TidWrite { data, to },
            ),
            None => self.push_message(None, Outbound::write(data, to, None)?),
        }
        Ok(())
    }

    pub(super) fn push_atomic(&mut self, id: Option<u64>, target: Segment, atomic: Atomic) {
        self.push(1, WqeKind::Atomic { id, target, atomic });
    }

    /// Queues requests for `parts` whose responses are each at most `burst` packets. With a
    /// `segment_bytes`, parts that qualify go as TID RDMA.
    pub(super) fn push_read(
        &mut self,
        id: u64,
        into: Buffer,
        parts: &[(usize, Segment)],
        burst: u64,
        segment_bytes: Option<u32>,
    ) -> Result<(), Status> {
        check_parts(&into, parts)?;
        if parts.iter().all(|(_, part)| part.len == 0) {
            // An empty request, which needs no key, keeps the completion in order.
            self.push(
                1,
                WqeKind::Read {
                    id: None,
                    from: Segment::EMPTY,
                    offset: 0,
                    is_tid: false,
                },
            );
        }
        let burst_bytes = burst as u32 * self.mtu.bytes() as u32;
        for &(start, part) in parts {
            let addr = into[start..].as_ptr().addr() as u64;
            let segment_bytes = segment_bytes.filter(|_| tid::qualifies(addr, part.len));
            let step = burst_bytes.min(segment_bytes.unwrap_or(u32::MAX));
            for done in (0..part.len).step_by(step as usize) {
                let from = part.skip(done).take(step);
                self.push(
                    self.mtu.packets(from.len as usize),
                    WqeKind::Read {
                        id: None,
                        from,
                        offset: start + done as usize,
                        is_tid: segment_bytes.is_some(),
                    },
                );
            }
        }
        if let Some(Wqe {
            kind: WqeKind::Read { id: last, .. },
            ..
        }) = self.requests.back_mut()
        {
            *last = Some(id);
        }
        self.destinations.push_back(into);
        Ok(())
    }

    fn push(&mut self, packets: u64, kind: WqeKind) {
        let numbers = self.end..self.end + packets;
        self.end = numbers.end;
        self.requests.push_back(Wqe { numbers, kind });
    }

    pub(super) fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub(super) fn end(&self) -> u64 {
        self.end
    }

    /// The request that packet `number` belongs to.
    pub(super) fn find(&self, number: u64) -> Option<&Wqe> {
        self.requests
            .get(self.requests.partition_point(|r| r.numbers.end <= number))
    }

    /// Completes the Sends and Writes before packet `number`, stopping at any other request.
    /// Returns that request's first packet number, if it is before `number`.
    pub(super) fn retire(
        &mut self,
        number: u64,
        mut complete: impl FnMut(Completion),
    ) -> Option<u64> {
        while let Some(request) = self
            .requests
            .pop_front_if(|r| !r.has_response() && r.numbers.end <= number)
        {
            if let WqeKind::Message { id: Some(id), .. } = request.kind {
                complete(Completion::Sent { id });
            }
        }
        let oldest = self.requests.front()?;
        (oldest.has_response() && oldest.numbers.start < number).then_some(oldest.numbers.start)
    }

    /// Places packet `number` of the response to the oldest request. True if that finishes it.
    pub(super) fn place(
        &mut self,
        number: u64,
        payload: &[u8],
        done: &mut VecDeque<Completion>,
    ) -> Result<bool, Status> {
        let (
            Some(Wqe {
                numbers,
                kind: WqeKind::Read {
                    id, from, offset, ..
                },
            }),
            Some(buffer),
        ) = (self.requests.front(), self.destinations.front_mut())
        else {
            return Err(Status::BadResponse);
        };
        let start = (number - numbers.start) as usize * self.mtu.bytes();
        if payload.len() != (from.len as usize - start).min(self.mtu.bytes()) {
            return Err(Status::BadResponse);
        }
        buffer[offset + start..][..payload.len()].copy_from_slice(payload);
        if number + 1 < numbers.end {
            return Ok(false);
        }
        if let Some(id) = *id {
            done.extend(
                self.destinations
                    .pop_front()
                    .map(|buffer| Completion::Read { id, buffer }),
            );
        }
        self.requests.pop_front();
        Ok(true)
    }

    /// Finishes the oldest request, which must be an atomic, and returns its ID.
    pub(super) fn finish_atomic(&mut self) -> Result<Option<u64>, Status> {
        let Some(&WqeKind::Atomic { id, .. }) = self.requests.front().map(|r| &r.kind) else {
            return Err(Status::BadResponse);
        };
        self.requests.pop_front();
        Ok(id)
    }

    /// The data of segment `number` of the oldest request, which must be a TID RDMA WRITE, and
    /// whether it is the last.
    pub(super) fn tid_segment(
        &self,
        number: u64,
        segment_bytes: u32,
    ) -> Result<(Bytes, bool), Status> {
        let Some(Wqe {
            numbers,
            kind: WqeKind::TidWrite { data, .. },
        }) = self.requests.front()
        else {
            return Err(Status::BadResponse);
        };
        let start = (number - numbers.start) as usize * segment_bytes as usize;
        let end = data.len().min(start + segment_bytes as usize);
        Ok((data.slice(start..end), end == data.len()))
    }

    pub(super) fn pop(&mut self) {
        self.requests.pop_front();
    }

    /// Empties the queue, and yields each piece of work's ID. A Write has none.
    pub(super) fn drain(&mut self) -> impl Iterator<Item = Option<u64>> {
        self.destinations.clear();
        self.requests
            .drain(..)
            .filter_map(|request| match request.kind {
                WqeKind::Message { id, .. } => Some(id),
                WqeKind::TidWrite { .. } => Some(None),
                WqeKind::Atomic { id, .. } | WqeKind::Read { id, .. } => id.map(Some),
            })
    }
}

impl Wqe {
    /// Whether an ACK is not enough to finish it.
    pub(super) fn has_response(&self) -> bool {
        !matches!(self.kind, WqeKind::Message { .. })
    }

    pub(super) fn is_tid_write(&self) -> bool {
        matches!(self.kind, WqeKind::TidWrite { .. })
    }

    /// Whether the acknowledgement of packet `number` yields a completion.
    pub(super) fn completes_with(&self, number: u64) -> bool {
        matches!(self.kind, WqeKind::Message { id: Some(_), .. }) && number + 1 == self.numbers.end
    }

    /// The contents of packet `number`; for a Read, the request for the response from there on.
    /// `None` for TID RDMA, whose packets need the negotiated parameters.
    pub(super) fn packet(&self, number: u64, mtu: Mtu) -> Option<(Operation, Bytes)> {
        let index = number - self.numbers.start;
        let operation = match self.kind {
            WqeKind::Message { ref message, .. } => return Some(message.packet(index, mtu)),
            WqeKind::TidWrite { .. } | WqeKind::Read { is_tid: true, .. } => return None,
            WqeKind::Atomic { target, atomic, .. } => {
                Operation::Atomic(target.key, target.addr, atomic)
            }
            WqeKind::Read { from, .. } => {
                Operation::ReadRequest(from.skip(index as u32 * mtu.bytes() as u32))
            }
        };
        Some((operation, Bytes::new()))
    }
}
