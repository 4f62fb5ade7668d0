//! SEQUENCE, which every COMPOUND of a session starts with (RFC 8881 §18.46).

use std::net::IpAddr;
use std::sync::Arc;

use flitfs_nfs::v4::{Sequence, SequenceOk, Status};
use flitfs_rpc::server::Call;
use flitfs_xdr::Message;

use super::slots::{RequestFingerprint, SlotLookup};
use super::{SEQUENCE_BYTES, Session, Sessions};
use crate::state::{Client, PrincipalId};

/// What SEQUENCE found out about its COMPOUND.
pub(in crate::v4) enum SequenceOutcome {
    /// The call is a retry, and these were its whole results.
    Replay(Box<Message>),
    /// The call is a retry, and its results were not cached.
    Uncached,
    /// The call is new, and runs in this slot.
    New(SlotGuard),
}

/// Holds the slot of a running COMPOUND, and counts as a running call of its client.
///
/// If SEQUENCE fails or the call panics, this is dropped unfinished, and leaves the slot as it was.
pub(in crate::v4) struct SlotGuard {
    pub(in crate::v4) session: Arc<Session>,
    number: u32,
    fingerprint: RequestFingerprint,
    cache_this: bool,
    is_finished: bool,
}

impl Sessions {
    pub(in crate::v4) fn sequence(
        &self,
        request: &Sequence,
        call: &Call,
        host: IpAddr,
        operations: u32,
    ) -> Result<(SequenceOutcome, SequenceOk), Status> {
        // This lock is held until the slot is taken, so that whoever ends the session sees that a
        // call is running.
        let clients = self.clients.read();
        let session = clients.session(&request.session)?;
        session.protection.check_user(call.principal)?;
        // The lease is renewed before the check, so that a client which passes it cannot then be
        // evicted.
        session.client.lease.renew();
        if session.client.lease.has_ended() {
            return Err(Status::BADSESSION);
        }
        let limits = session.limits.fore;
        if call.message_bytes > limits.request_bytes_max as usize {
            return Err(Status::REQ_TOO_BIG);
        }
        if operations > limits.operations_max {
            return Err(Status::TOO_MANY_OPS);
        }
        if request.cache_this && limits.cached_bytes_max < SEQUENCE_BYTES {
            return Err(Status::REP_TOO_BIG_TO_CACHE);
        }
        let fingerprint = RequestFingerprint {
            principal: PrincipalId::of(call.principal),
            operations,
        };
        let (lookup, is_backchannel_down) =
            session.begin(request, &fingerprint, call.backchannel, host)?;
        drop(clients);
        let results = SequenceOk {
            session: request.session,
            sequence: request.sequence,
            slot: request.slot,
            highest_slot: limits.slots - 1,
            target_highest_slot: limits.slots - 1,
            flags: self.status_flags(&session.client, is_backchannel_down),
        };
        let sequence_outcome = match lookup {
            SlotLookup::Retry(Some(reply)) => SequenceOutcome::Replay(reply),
            SlotLookup::Retry(None) => SequenceOutcome::Uncached,
            SlotLookup::New => {
                session.client.lease.begin_call();
                SequenceOutcome::New(SlotGuard {
                    session,
                    number: request.slot,
                    fingerprint,
                    cache_this: request.cache_this,
                    is_finished: false,
                })
            }
        };
        Ok((sequence_outcome, results))
    }

    fn status_flags(&self, client: &Client, is_backchannel_down: bool) -> u32 {
        let mut flags = 0;
        if is_backchannel_down {
            flags |= SequenceOk::CB_PATH_DOWN_SESSION;
            if !self.has_backchannel(client) {
                flags |= SequenceOk::CB_PATH_DOWN;
            }
        }
        if client.has_revoked() {
            flags |= SequenceOk::RECALLABLE_STATE_REVOKED;
        }
        flags
    }
}

impl SlotGuard {
    pub(in crate::v4) fn client(&self) -> &Arc<Client> {
        &self.session.client
    }

    /// The longest reply that this call may have, with its RPC header.
    pub(in crate::v4) fn reply_bytes_max(&self) -> usize {
        let limits = self.session.limits.fore;
        if self.cache_this {
            limits.cached_bytes_max as usize
        } else {
            limits.response_bytes_max as usize
        }
    }

    pub(in crate::v4) fn check_reply(&self, bytes: usize) -> Result<(), Status> {
        if bytes > self.session.limits.fore.response_bytes_max as usize {
            return Err(Status::REP_TOO_BIG);
        }
        if bytes > self.reply_bytes_max() {
            return Err(Status::REP_TOO_BIG_TO_CACHE);
        }
        Ok(())
    }

    /// Ends the COMPOUND. If the reply is to be cached, `results` is called for a copy that shares
    /// no memory with it.
    pub(in crate::v4) fn finish(mut self, results: impl FnOnce() -> Option<Message>) {
        let cached = if self.cache_this { results() } else { None };
        let cached = cached.filter(|cached| cached.len() <= self.reply_bytes_max());
        self.session
            .finish(self.number, self.fingerprint.clone(), cached.map(Box::new));
        self.is_finished = true;
    }
}

impl Drop for SlotGuard {
    fn drop(&mut self) {
        self.client().lease.end_call();
        if !self.is_finished {
            self.session.abandon(self.number);
        }
    }
}
