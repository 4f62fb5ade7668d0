//! One RDMAP stream in full operation, without I/O: work and FPDUs go in, FPDUs and completions
//! come out.
//!
//! The [sender] cuts messages into segments and the [receiver] carries out the peer's. They share
//! the exposed memory and the [reads] under way. The first fault ends both, and leaves only a
//! Terminate to be sent.

mod reads;
mod receiver;
mod sender;

use std::collections::VecDeque;

use bytes::Bytes;
use flitfs_runtime::Pool;

use self::reads::OutstandingReads;
use self::receiver::Receiver;
use self::sender::Sender;
use super::batch::FpduBatch;
use super::cause::TerminateCause;
use super::fpdu;
use super::negotiation::{MpaParams, Rtr};
use super::terminate;
use crate::config::Config;
use crate::error::{Error, Status};
use crate::memory::MemoryTable;
use crate::work::{Completion, Memory, Segment, Work};

pub(super) struct Stream {
    sender: Sender,
    receiver: Receiver,
    resources: StreamResources,
    /// A responder sends no FPDU until it has received one (RFC 5044 §7.1.2).
    may_send: bool,
    /// We sent a Write as ready-to-receive message, and have had no FPDU yet.
    may_repeat_rtr: bool,
    error: Option<Status>,
}

/// What both directions work on.
struct StreamResources {
    memory: MemoryTable,
    reads: OutstandingReads,
    completions: VecDeque<Completion>,
}

impl Stream {
    pub(super) fn new(params: MpaParams, config: &Config, pool: Pool) -> Self {
        let mut reads = OutstandingReads::new(params.ord);
        Self {
            sender: Sender::new(params, &mut reads),
            receiver: Receiver::new(params, config, pool),
            resources: StreamResources {
                memory: MemoryTable::default(),
                reads,
                completions: VecDeque::new(),
            },
            may_send: params.is_initiator,
            may_repeat_rtr: params.is_initiator && params.rtr == Some(Rtr::Write),
            error: None,
        }
    }

    pub(super) fn expose(&mut self, memory: Memory) -> Result<Segment, Error> {
        match memory {
            Memory::Atomic(_) => Err(Error::Failed(Status::Unsupported)),
            _ => self.resources.memory.expose(memory),
        }
    }

    pub(super) fn post(&mut self, work: Work) {
        let posted = match work {
            // Revoking works even after an error, because the caller may still take a message that
            // the region served.
            Work::Revoke { id, key } => {
                let buffer = self.resources.memory.revoke(key);
                let revoked = Completion::Revoked { id, buffer };
                return self.resources.completions.push_back(revoked);
            }
            _ if self.error.is_some() => return,
            Work::Send {
                id,
                data,
                invalidate,
            } => self.sender.post_send(id, data, invalidate),
            Work::Write { data, to } => self.sender.post_write(data, to),
            Work::Read { id, into, parts } => self
                .resources
                .reads
                .post(id, into, &parts)
                .map(|requests| self.sender.post_read_requests(requests)),
            Work::SendImmediate { .. } | Work::WriteImmediate { .. } | Work::Atomic { .. } => {
                Err(Status::Unsupported)
            }
        };
        if let Err(status) = posted {
            self.terminate(TerminateCause::Local(status), &[]);
        }
    }

    /// Repeats the ready-to-receive message, unless the peer has sent an FPDU. Returns whether it
    /// was repeated.
    ///
    /// Linux's siw sends its MPA reply before it starts to watch its socket, and overlooks what
    /// arrives in between until more data follows. An empty Write supplies that data, and has no
    /// other effect.
    pub(super) fn repeat_rtr(&mut self) -> bool {
        if self.may_repeat_rtr {
            self.post(Work::Write {
                data: Bytes::new(),
                to: Segment::EMPTY,
            });
        }
        self.may_repeat_rtr
    }

    /// Whether a Send would find a receive posted. While it would not, TCP holds the peer back.
    pub(super) fn can_receive(&self) -> bool {
        self.receiver.has_receive_posted() || self.error.is_some()
    }

    pub(super) fn is_in_mid_send(&self) -> bool {
        self.receiver.is_in_mid_send()
    }

    pub(super) fn handle_fpdu(&mut self, fpdu: &[u8]) {
        if self.error.is_some() {
            return;
        }
        self.may_send = true;
        self.may_repeat_rtr = false;
        let (segment, is_intact) = fpdu::parse(fpdu);
        if !is_intact {
            return self.terminate(TerminateCause::Crc, segment);
        }
        match self.receiver.handle_segment(segment, &mut self.resources) {
            Ok(None) => {}
            Ok(Some(body)) => {
                let quoted = &body[..body.len().min(LOGGED_BYTES_MAX)];
                tracing::debug!("the iWARP peer sent a Terminate: {quoted:02x?}");
                self.stop(terminate::status(body));
            }
            Err(cause) => self.terminate(cause, segment),
        }
    }

    /// Adds FPDUs to a batch that has just been started.
    pub(super) fn poll_transmit(&mut self, batch: &mut FpduBatch) {
        while self.may_send && !batch.is_full() {
            match self.sender.push_segment(&mut self.resources, batch) {
                Ok(true) => {}
                Ok(false) => return,
                Err(denied) => self.terminate(TerminateCause::ReadDenied(denied), &[]),
            }
        }
    }

    /// Completes the Sends of the batch, all of which TCP has taken.
    pub(super) fn handle_sent(&mut self) {
        let sent = self.sender.take_sent().map(|id| Completion::Sent { id });
        self.resources.completions.extend(sent);
    }

    /// Taking a received message posts a new receive.
    pub(super) fn poll_completion(&mut self) -> Option<Completion> {
        let completion = self.resources.completions.pop_front()?;
        if let Completion::Received { .. } = completion {
            self.receiver.post_receive();
        }
        Some(completion)
    }

    pub(super) fn has_completions(&self) -> bool {
        !self.resources.completions.is_empty()
    }

    /// Whether `poll_transmit` would add anything to a batch.
    pub(super) fn wants_to_send(&self) -> bool {
        self.may_send && self.sender.has_segment(&self.resources.reads)
    }

    /// Whether all posted work is done, as far as it ever can be.
    pub(super) fn is_drained(&self) -> bool {
        !self.may_send || (!self.wants_to_send() && self.resources.reads.is_done())
    }

    /// What ended the stream.
    pub(super) fn error(&self) -> Option<Status> {
        self.error
    }

    /// Ends the stream, and tells the peer why.
    pub(super) fn terminate(&mut self, cause: TerminateCause, segment: &[u8]) {
        tracing::debug!("terminating an iWARP stream: {cause:?}");
        self.stop(cause.status());
        self.sender.post_terminate(cause.body(segment));
    }

    /// Drops all work. Exposed memory stays until it is revoked.
    pub(super) fn stop(&mut self, status: Status) {
        self.error.get_or_insert(status);
        self.sender.stop();
        self.resources.reads = OutstandingReads::new(0);
    }
}

/// The control field and all the headers that a Terminate can quote.
const LOGGED_BYTES_MAX: usize = 52;
