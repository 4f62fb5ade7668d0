//! One session, and one call through it.
//!
//! The server and we must agree on each slot's sequence number, which is certain only once a call
//! has been answered. So a call that has its slot goes on to its end even if its caller does not
//! wait, and a call that ends without an answer breaks the session. A new session then takes its
//! place.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use flitfs_nfs::v4::{self, Channel, SessionId, Status};
use flitfs_rpc::PAYLOAD_BYTES_MAX;
use flitfs_rpc::client::{Reply, ReplySize};
use flitfs_xdr::{self as xdr, Decode, Decoder, Message};

use super::compound::PROCEDURE;
use super::slots::{SLOTS_MAX, Slot, Slots};
use crate::Cause;
use crate::connection::{Backoff, Connection, decode};
use crate::credential::Credential;

#[derive(Debug)]
pub(crate) struct Session {
    pub(super) id: SessionId,
    /// The number of the client ID that the session belongs to. It goes up whenever the server has
    /// lost all of our state.
    pub(super) epoch: u64,
    /// The limits of the fore channel.
    pub(super) channel: Channel,
    pub(super) has_backchannel: bool,
    /// The number of the connection to which the backchannel was last bound.
    pub(super) bound_to: AtomicU64,
    pub(super) slots: Arc<Slots>,
    is_broken: AtomicBool,
}

/// What became of a call.
pub(super) enum SequenceOutcome {
    /// The server answered, with these status flags if SEQUENCE succeeded.
    Answered(Reply, Option<u32>),
    /// The call must be made again: in another session, if this one is now broken.
    Again { may_have_run: bool },
}

impl Session {
    /// The limits that we ask for, for a session over this many `connections`.
    pub(super) fn channel(transport: flitfs_rpc::Transport, connections: usize) -> Channel {
        // Small changes wait for the server's disk, and the more of them there are, the more share
        // a flush. Over RDMA, slots beyond the credits would be of no use.
        let slots = match transport {
            flitfs_rpc::Transport::Rdma(_) => {
                SLOTS_PER_RDMA_CONNECTION.saturating_mul(connections as u32)
            }
            flitfs_rpc::Transport::Tcp | flitfs_rpc::Transport::Udp => SLOTS_MAX,
        };
        Channel {
            header_pad_bytes: 0,
            request_bytes_max: (PAYLOAD_BYTES_MAX + HEADERS_BYTES_MAX) as u32,
            response_bytes_max: (PAYLOAD_BYTES_MAX + HEADERS_BYTES_MAX) as u32,
            cached_bytes_max: HEADERS_BYTES_MAX as u32,
            // Linux's limit, and enough to look up 16 names.
            operations_max: 50,
            slots: SLOTS_MAX.min(slots),
            rdma_ird: None,
        }
    }

    pub(super) fn new(
        granted: &v4::CreateSessionOk,
        slots_asked: u32,
        epoch: u64,
        connection_number: u64,
    ) -> Self {
        Self {
            id: granted.session,
            epoch,
            channel: granted.fore,
            has_backchannel: granted.flags & v4::CreateSession::CONN_BACK_CHAN != 0,
            bound_to: AtomicU64::new(connection_number),
            slots: Slots::new(granted.fore.slots, slots_asked),
            is_broken: AtomicBool::new(false),
        }
    }

    pub(super) fn is_broken(&self) -> bool {
        self.is_broken.load(Ordering::SeqCst)
    }

    pub(super) fn mark_broken(&self) {
        self.is_broken.store(true, Ordering::SeqCst);
    }

    /// The SEQUENCE for a call in `slot`.
    pub(super) fn sequence(&self, slot: &Slot, cache_this: bool) -> v4::Sequence {
        v4::Sequence {
            session: self.id,
            sequence: slot.sequence,
            slot: slot.id,
            highest_slot: slot.highest_busy,
            cache_this,
        }
    }

    /// Sends `call`, whose SEQUENCE names `slot`. The future must not be dropped.
    pub(super) async fn exchange(
        &self,
        connection: &Connection,
        credential: &Credential,
        slot: Slot,
        call: Message,
        size: ReplySize,
    ) -> Result<SequenceOutcome, Cause> {
        let exchanged = self
            .try_exchange(connection, credential, &slot, &call, size)
            .await;
        exchanged.inspect_err(|_| self.mark_broken())
    }

    async fn try_exchange(
        &self,
        connection: &Connection,
        credential: &Credential,
        slot: &Slot,
        call: &Message,
        size: ReplySize,
    ) -> Result<SequenceOutcome, Cause> {
        let mut backoff = Backoff::default();
        let mut may_have_run = false;
        loop {
            let reply = connection
                .send_as(credential, PROCEDURE, call, size.clone())
                .await;
            let reply = reply.map_err(|error| connection.error_cause(error))?;
            may_have_run |= reply.was_retransmitted();
            let ReplyStart { sequence, status } = decode(&reply)?;
            let wait_max = if may_have_run {
                connection.slow_call_timeout()
            } else {
                connection.retry_timeout()
            };
            match (sequence, status) {
                (Some(results), _)
                    if (results.session, results.slot, results.sequence)
                        != (self.id, slot.id, slot.sequence) =>
                {
                    return Err(Cause::Protocol("a SEQUENCE is answered for another"));
                }
                (results, Some(Status::RETRY_UNCACHED_REP)) => {
                    slot.advance(results.as_ref());
                    return Ok(SequenceOutcome::Again { may_have_run: true });
                }
                (Some(results), _) => {
                    slot.advance(Some(&results));
                    return Ok(SequenceOutcome::Answered(reply, Some(results.flags)));
                }
                // The first transmission may still be running, so the retry must have the same slot
                // and sequence number.
                (None, Some(Status::DELAY)) if backoff.pause(wait_max).await => {}
                (None, Some(Status::DELAY)) => {
                    self.mark_broken();
                    return Ok(SequenceOutcome::Answered(reply, None));
                }
                (None, Some(status)) if ENDS_SESSION.contains(&status) => {
                    tracing::debug!("giving up the session: {status}");
                    self.mark_broken();
                    return Ok(SequenceOutcome::Again { may_have_run });
                }
                // A SEQUENCE that fails leaves the slot as it was (RFC 8881 §2.10.6.1.2).
                (None, Some(_)) => return Ok(SequenceOutcome::Answered(reply, None)),
                (None, None) => return Err(Cause::Protocol("a reply lacks its SEQUENCE")),
            }
        }
    }
}

/// The start of a reply.
struct ReplyStart {
    status: Option<Status>,
    /// The results of SEQUENCE, unless it failed.
    sequence: Option<v4::SequenceOk>,
}

impl Decode<'_> for ReplyStart {
    fn decode(decoder: &mut Decoder<'_>) -> Result<Self, xdr::Error> {
        let header: v4::CompoundResults = decoder.decode()?;
        let success = v4::OpResult {
            opcode: v4::Opcode::SEQUENCE,
            status: v4::NfsStat(Ok(())),
        };
        let has_succeeded = header.count > 0 && decoder.decode::<v4::OpResult>()? == success;
        Ok(Self {
            status: header.status.0.err(),
            sequence: if has_succeeded {
                Some(decoder.decode()?)
            } else {
                None
            },
        })
    }
}

/// The errors that mean that the server has lost the session, or no longer agrees with us on its
/// slots.
const ENDS_SESSION: [Status; 9] = [
    Status::BADSESSION,
    Status::DEADSESSION,
    Status::STALE_CLIENTID,
    Status::EXPIRED,
    Status::CONN_NOT_BOUND_TO_SESSION,
    Status::BADSLOT,
    Status::BAD_HIGH_SLOT,
    Status::SEQ_MISORDERED,
    Status::SEQ_FALSE_RETRY,
];

/// As many slots as Linux and flitfs grant RDMA credits.
const SLOTS_PER_RDMA_CONNECTION: u32 = 64;
/// Room for all of a call or reply but its data.
pub(super) const HEADERS_BYTES_MAX: usize = 2048;
/// Our longest call that cannot be split has seven operations. Linux demands this many too.
pub(super) const OPERATIONS_MIN: u32 = 8;
