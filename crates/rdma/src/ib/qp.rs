//! A queue pair of either service.

use std::time::Instant;

use bytes::Bytes;
use flitfs_runtime::Pool;

use super::packet::{Packet, Service};
use super::rc::Attributes;
use super::{rc, uc};
use crate::counters::Counters;
use crate::error::{Error, Status};
use crate::work::{Completion, Memory, Segment, Work};

pub(crate) enum QueuePair {
    Reliable(Box<rc::QueuePair>),
    Unreliable(Box<uc::QueuePair>),
}

/// Evaluates an expression on the queue pair inside, whichever its service.
macro_rules! either {
    ($self:ident, $qp:ident => $expression:expr) => {
        match $self {
            Self::Reliable($qp) => $expression,
            Self::Unreliable($qp) => $expression,
        }
    };
}

impl QueuePair {
    pub(crate) fn new(service: Service, attributes: Attributes, pool: Pool) -> Self {
        match service {
            Service::Reliable => Self::Reliable(rc::QueuePair::new(attributes, pool).into()),
            Service::Unreliable => Self::Unreliable(uc::QueuePair::new(attributes, pool).into()),
        }
    }

    pub(crate) fn is_reliable(&self) -> bool {
        matches!(self, Self::Reliable(_))
    }

    pub(crate) fn set_receive_window(&mut self, packets: u64) {
        either!(self, qp => qp.set_receive_window(packets));
    }

    pub(crate) fn expose(&mut self, memory: Memory) -> Result<Segment, Error> {
        either!(self, qp => qp.expose(memory))
    }

    pub(crate) fn post(&mut self, work: Work) {
        either!(self, qp => qp.post(work));
    }

    pub(crate) fn handle_packet(&mut self, packet: &Packet<&[u8]>, now: Instant) {
        either!(self, qp => qp.handle_packet(packet, now));
    }

    pub(crate) fn handle_timeout(&mut self, now: Instant) {
        either!(self, qp => qp.handle_timeout(now));
    }

    pub(crate) fn flush(&mut self) {
        either!(self, qp => qp.flush());
    }

    pub(crate) fn poll_transmit(&mut self, now: Instant) -> Option<Packet<Bytes>> {
        either!(self, qp => qp.poll_transmit(now))
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        either!(self, qp => qp.poll_timeout())
    }

    /// The next successful completion. Failed work is only logged.
    pub(crate) fn poll_completion(&mut self) -> Option<Completion> {
        match self {
            Self::Reliable(qp) => std::iter::from_fn(|| qp.poll_completion()).find_map(|outcome| {
                let log = |f: &rc::FailedWork| tracing::trace!(f.id, %f.status, "work failed");
                outcome.inspect_err(log).ok()
            }),
            Self::Unreliable(qp) => qp.poll_completion(),
        }
    }

    pub(crate) fn has_completions(&self) -> bool {
        either!(self, qp => qp.has_completions())
    }

    pub(crate) fn is_drained(&self) -> bool {
        either!(self, qp => qp.is_drained())
    }

    pub(crate) fn counters(&self) -> Counters {
        either!(self, qp => qp.counters())
    }

    pub(crate) fn error(&self) -> Option<Status> {
        either!(self, qp => qp.error())
    }
}
