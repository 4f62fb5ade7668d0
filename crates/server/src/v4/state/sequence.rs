//! SEQUENCE, which every COMPOUND of a session starts with (RFC 5661 §18.46).

use std::sync::Arc;

use flitfs_fs::FileSystem;
use flitfs_nfs::v4::{Sequence, SequenceOk, Status};
use flitfs_rpc::server::Call;
use flitfs_xdr::Message;

use super::clients::{self, Client};
use super::session::{SEQUENCE_BYTES, Session};
use super::slots::{Outline, Seen};
use super::{State, read};

/// What is to become of a COMPOUND.
pub(in crate::v4) enum Sequenced {
    /// It has run, and these were its whole results.
    Replay(Box<Message>),
    /// It has run, and its results were not kept.
    Uncached,
    /// It is to run.
    Fresh(Slot),
}

/// The slot of a running COMPOUND. If this is dropped unfinished, the COMPOUND may run again.
pub(in crate::v4) struct Slot {
    pub(super) session: Arc<Session>,
    number: u32,
    outline: Outline,
    cache_this: bool,
    is_finished: bool,
}

impl<F: FileSystem> State<F> {
    pub(super) fn sequence(
        &self,
        request: &Sequence,
        call: &Call,
        operations: u32,
    ) -> Result<(Sequenced, SequenceOk), Status> {
        // Held until the slot is taken, so that whoever ends the session sees that a call is running.
        let clients = read(&self.clients);
        let session = clients.session(&request.session)?;
        let limits = session.terms.fore;
        if call.message_bytes > limits.request_bytes_max as usize {
            return Err(Status::REQ_TOO_BIG);
        }
        if operations > limits.operations_max {
            return Err(Status::TOO_MANY_OPS);
        }
        if request.cache_this && limits.cached_bytes_max < SEQUENCE_BYTES {
            return Err(Status::REP_TOO_BIG_TO_CACHE);
        }
        let outline = Outline {
            principal: clients::principal(call.credential),
            operations,
        };
        let (seen, is_cut_off) = session.begin(request, outline, call.backchannel)?;
        drop(clients);
        session.client.renew();
        let results = SequenceOk {
            session: request.session,
            sequence: request.sequence,
            slot: request.slot,
            highest_slot: limits.slots - 1,
            target_highest_slot: limits.slots - 1,
            flags: self.status_flags(&session.client, is_cut_off),
        };
        let sequenced = match seen {
            Seen::Answered(Some(reply)) => Sequenced::Replay(reply),
            Seen::Answered(None) => Sequenced::Uncached,
            Seen::Never => Sequenced::Fresh(Slot {
                session,
                number: request.slot,
                outline,
                cache_this: request.cache_this,
                is_finished: false,
            }),
        };
        Ok((sequenced, results))
    }

    fn status_flags(&self, client: &Client, is_cut_off: bool) -> u32 {
        let mut flags = 0;
        if is_cut_off {
            flags |= SequenceOk::CB_PATH_DOWN_SESSION;
            if self.route(client.id).is_none() {
                flags |= SequenceOk::CB_PATH_DOWN;
            }
        }
        if client.has_revoked() {
            flags |= SequenceOk::RECALLABLE_STATE_REVOKED;
        }
        flags
    }
}

impl Slot {
    /// The longest reply, with its RPC header.
    pub(in crate::v4) fn reply_bytes_max(&self) -> usize {
        let limits = self.session.terms.fore;
        match self.cache_this {
            true => limits.cached_bytes_max as usize,
            false => limits.response_bytes_max as usize,
        }
    }

    pub(in crate::v4) fn check_reply(&self, bytes: usize) -> Result<(), Status> {
        if bytes > self.session.terms.fore.response_bytes_max as usize {
            return Err(Status::REP_TOO_BIG);
        }
        if bytes > self.reply_bytes_max() {
            return Err(Status::REP_TOO_BIG_TO_CACHE);
        }
        Ok(())
    }

    /// Ends the COMPOUND. `results` gives them in memory of their own, if they are to be kept.
    pub(in crate::v4) fn finish(mut self, results: impl FnOnce() -> Option<Message>) {
        let kept = self.cache_this.then(results).flatten();
        let kept = kept.filter(|kept| kept.len() <= self.reply_bytes_max());
        (self.session).finish(self.number, self.outline, kept.map(Box::new));
        self.session.client.renew();
        self.is_finished = true;
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if !self.is_finished {
            self.session.abandon(self.number);
        }
    }
}
