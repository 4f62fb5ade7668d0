//! The responder's resources for Reads and atomics: the responses that it has yet to send, and what
//! it needs to repeat the latest ones.
//!
//! A repeated Read is answered from memory once more. A repeated atomic is never executed: it gets
//! the result that was saved.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::error::Status;
use crate::ib::packet::{Aeth, Operation, Position};
use crate::ib::tid::TidReadResponse;
use crate::ib::{Mtu, Psn};
use crate::memory::MemoryTable;
use crate::work::Segment;

pub(super) struct ResponderResources {
    mtu: Mtu,
    /// How many Reads and atomics the peer may have outstanding.
    depth: usize,
    requests: VecDeque<SavedRequest>,
}

struct SavedRequest {
    first: Psn,
    packets: u64,
    /// An atomic's result.
    atomic_result: Option<u64>,
    response: Option<PendingResponse>,
}

/// What remains to be sent of a response.
struct PendingResponse {
    psn: Psn,
    source: ResponseSource,
    is_repeat: bool,
}

pub(super) enum ResponseSource {
    Read { rest: Segment, started: bool },
    Tid(TidReadResponse),
    Atomic(u64),
}

impl ResponseSource {
    pub(super) fn read(rest: Segment) -> Self {
        let started = false;
        Self::Read { rest, started }
    }

    fn packets(&self, mtu: Mtu) -> u64 {
        match self {
            Self::Tid(response) => response.packets(),
            _ => mtu.packets(self.memory().len as usize),
        }
    }

    pub(super) fn memory(&self) -> Segment {
        match *self {
            Self::Read { rest, .. } | Self::Tid(TidReadResponse { rest, .. }) => rest,
            Self::Atomic(_) => Segment::EMPTY,
        }
    }
}

impl ResponderResources {
    pub(super) fn new(mtu: Mtu, depth: usize) -> Self {
        Self {
            mtu,
            depth,
            requests: VecDeque::new(),
        }
    }

    /// Fails if the peer has more requests outstanding than it may.
    pub(super) fn make_room(&mut self) -> Result<(), Status> {
        if self.requests.len() == self.depth {
            // A peer within its limit has all of the oldest response by now.
            let answered =
                |old: &mut SavedRequest| old.response.as_ref().is_none_or(|r| r.is_repeat);
            self.requests
                .pop_front_if(answered)
                .ok_or(Status::InvalidRequest)?;
        }
        Ok(())
    }

    /// Queues a response. Call `make_room` first. Returns how many PSNs the response takes.
    pub(super) fn push(&mut self, psn: Psn, source: ResponseSource) -> u64 {
        let packets = source.packets(self.mtu);
        self.requests.push_back(SavedRequest {
            first: psn,
            packets,
            atomic_result: match source {
                ResponseSource::Atomic(original) => Some(original),
                _ => None,
            },
            response: Some(PendingResponse {
                psn,
                source,
                is_repeat: false,
            }),
        });
        packets
    }

    /// Answers a Read again, from `psn` on, if we remember it.
    pub(super) fn repeat_read(&mut self, psn: Psn, source: ResponseSource) {
        let packets = source.packets(self.mtu);
        let covers = |request: &&mut SavedRequest| {
            request.atomic_result.is_none()
                && u64::try_from(psn.ahead_of(request.first))
                    .is_ok_and(|skipped| skipped + packets <= request.packets)
        };
        if let Some(request) = self.requests.iter_mut().rfind(covers) {
            request.repeat(psn, source);
        }
    }

    pub(super) fn repeat_atomic(&mut self, psn: Psn) {
        if let Some(request) = self
            .requests
            .iter_mut()
            .rfind(|request| request.first == psn)
            && let Some(original) = request.atomic_result
        {
            request.repeat(psn, ResponseSource::Atomic(original));
        }
    }

    /// Makes sure that the memory of the next response is still exposed. The error is that
    /// response's PSN.
    pub(super) fn check(&mut self, memory: &MemoryTable) -> Result<(), Psn> {
        for request in &mut self.requests {
            match &request.response {
                None => {}
                Some(response) if memory.readable(response.source.memory()).is_ok() => break,
                // A duplicate can be so late that its region is rightly gone.
                Some(response) if response.is_repeat => request.response = None,
                Some(response) => return Err(response.psn),
            }
        }
        Ok(())
    }

    pub(super) fn has_pending_response(&self) -> bool {
        self.requests
            .iter()
            .any(|request| request.response.is_some())
    }

    /// The next packet of the oldest response that is owed.
    pub(super) fn poll(
        &mut self,
        aeth: Aeth,
        memory: &MemoryTable,
    ) -> Option<(Psn, Operation, Bytes)> {
        let mut slots = self
            .requests
            .iter_mut()
            .map(|request| &mut request.response);
        let slot = slots.find(|slot| slot.is_some())?;
        let response = slot.as_mut()?;
        let ordinary = response.psn;
        let (psn, operation, part) = match &mut response.source {
            ResponseSource::Read { rest, started } => {
                let part = rest.take(self.mtu.bytes() as u32);
                let position = Position::new(!*started, part.len == rest.len);
                *rest = rest.skip(part.len);
                *started = true;
                let aeth = (position != Position::Middle).then_some(aeth);
                (ordinary, Operation::ReadResponse(position, aeth), part)
            }
            ResponseSource::Tid(response) => response.next(aeth, ordinary)?,
            ResponseSource::Atomic(original) => (
                ordinary,
                Operation::AtomicAcknowledge(aeth, *original),
                Segment::EMPTY,
            ),
        };
        response.psn = ordinary + 1;
        slot.take_if(|response| response.source.memory().len == 0);
        Some((psn, operation, memory.readable(part).ok()?))
    }

    pub(super) fn clear(&mut self) {
        self.requests.clear();
    }
}

impl SavedRequest {
    fn repeat(&mut self, psn: Psn, source: ResponseSource) {
        self.response = Some(PendingResponse {
            psn,
            source,
            is_repeat: true,
        });
    }
}
