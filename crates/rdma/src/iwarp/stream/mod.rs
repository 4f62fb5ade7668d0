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

use self::reads::Reads;
use self::receiver::Receiver;
use self::sender::Sender;
use super::fpdu;
use super::outbox::Outbox;
use super::terminate::{self, Cause};
use super::terms::{Rtr, Terms};
use crate::config::Config;
use crate::error::{Error, Status};
use crate::memory::MemoryTable;
use crate::work::{Completion, Memory, Segment, Work};

pub(super) struct Stream {
    sender: Sender,
    receiver: Receiver,
    shared: Shared,
    /// A responder sends no FPDU until it has received one (RFC 5044 §7.1.2).
    may_send: bool,
    /// We sent a Write as ready-to-receive message, and have had no FPDU yet.
    may_nudge: bool,
    error: Option<Status>,
}

/// What both directions work on.
struct Shared {
    memory: MemoryTable,
    reads: Reads,
    completions: VecDeque<Completion>,
}

impl Stream {
    pub(super) fn new(terms: Terms, config: &Config, pool: Pool) -> Self {
        let mut reads = Reads::new(terms.ord);
        Self {
            sender: Sender::new(terms, &mut reads),
            receiver: Receiver::new(terms, config, pool),
            shared: Shared {
                memory: MemoryTable::default(),
                reads,
                completions: VecDeque::new(),
            },
            may_send: terms.is_initiator,
            may_nudge: terms.is_initiator && terms.rtr == Some(Rtr::Write),
            error: None,
        }
    }

    pub(super) fn expose(&mut self, memory: Memory) -> Result<Segment, Error> {
        match memory {
            Memory::Atomic(_) => Err(Error::Failed(Status::Unsupported)),
            _ => self.shared.memory.expose(memory),
        }
    }

    pub(super) fn post(&mut self, work: Work) {
        let posted = match work {
            // Even after an error: the caller may have yet to take the message that a region served.
            Work::Revoke { id, key } => {
                let buffer = self.shared.memory.revoke(key);
                let revoked = Completion::Revoked { id, buffer };
                return self.shared.completions.push_back(revoked);
            }
            _ if self.error.is_some() => return,
            Work::Send {
                id,
                data,
                invalidate,
            } => self.sender.post_send(id, data, invalidate),
            Work::Write { data, to } => self.sender.post_write(data, to),
            Work::Read { id, into, parts } => self
                .shared
                .reads
                .post(id, into, &parts)
                .map(|requests| self.sender.post_read_requests(requests)),
            Work::SendImmediate { .. } | Work::WriteImmediate { .. } | Work::Atomic { .. } => {
                Err(Status::Unsupported)
            }
        };
        if let Err(status) = posted {
            self.terminate(Cause::Local(status), &[]);
        }
    }

    /// Repeats the ready-to-receive message, unless the peer has spoken. Returns whether it did.
    ///
    /// Linux's siw sends its MPA reply before it starts to watch its socket, and overlooks what
    /// arrives in between until more follows. An empty Write is more, and means nothing.
    pub(super) fn nudge(&mut self) -> bool {
        if self.may_nudge {
            let data = Bytes::new();
            let to = Segment::EMPTY;
            self.post(Work::Write { data, to });
        }
        self.may_nudge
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
        self.may_nudge = false;
        let (segment, is_intact) = fpdu::parse(fpdu);
        if !is_intact {
            return self.terminate(Cause::Crc, segment);
        }
        match self.receiver.handle_segment(segment, &mut self.shared) {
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
    pub(super) fn poll_transmit(&mut self, outbox: &mut Outbox) {
        while self.may_send && !outbox.is_full() {
            match self.sender.push_segment(&mut self.shared, outbox) {
                Ok(true) => {}
                Ok(false) => return,
                Err(denied) => self.terminate(Cause::ReadDenied(denied), &[]),
            }
        }
    }

    /// Completes the Sends of the batch, all of which TCP has taken.
    pub(super) fn handle_sent(&mut self) {
        let sent = self.sender.take_sent().map(|id| Completion::Sent { id });
        self.shared.completions.extend(sent);
    }

    /// Taking a received message posts a new receive.
    pub(super) fn poll_completion(&mut self) -> Option<Completion> {
        let completion = self.shared.completions.pop_front()?;
        if let Completion::Received { .. } = completion {
            self.receiver.post_receive();
        }
        Some(completion)
    }

    pub(super) fn has_completions(&self) -> bool {
        !self.shared.completions.is_empty()
    }

    /// Whether a batch would get anything.
    pub(super) fn wants_to_send(&self) -> bool {
        self.may_send && self.sender.has_segment(&self.shared.reads)
    }

    /// Whether all posted work is done, as far as it ever can be.
    pub(super) fn is_drained(&self) -> bool {
        !self.may_send || (!self.wants_to_send() && self.shared.reads.is_done())
    }

    /// What ended the stream.
    pub(super) fn error(&self) -> Option<Status> {
        self.error
    }

    /// Ends the stream, and tells the peer why.
    pub(super) fn terminate(&mut self, cause: Cause, segment: &[u8]) {
        tracing::debug!("terminating an iWARP stream: {cause:?}");
        self.stop(cause.status());
        self.sender.post_terminate(cause.body(segment));
    }

    /// Drops all work. Exposed memory stays until it is revoked.
    pub(super) fn stop(&mut self, status: Status) {
        self.error.get_or_insert(status);
        self.sender.stop();
        self.shared.reads = Reads::new(0);
    }
}

/// The control field and all the headers that a Terminate can quote.
const LOGGED_BYTES_MAX: usize = 52;
