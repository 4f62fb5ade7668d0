//! Answering the server's calls (RFC 8881 §20).
//!
//! This runs on the connection's task and must not wait. So a callback is answered at once, and
//! what it asks for is left as pending work for the lease's task.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use flitfs_nfs::v4::callback::{self, Operation};
use flitfs_nfs::v4::{self, NfsStat, SequenceOk, Status};
use flitfs_rpc::client::Callbacks;
use flitfs_rpc::{Procedure, Refusal};
use flitfs_xdr::{self as xdr, Decode, Decoder, Message};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::debug;

use super::delegations::{Delegations, Grant};
use super::session::Session;

#[derive(Debug, Default)]
pub(super) struct Backchannel {
    slot: Mutex<Option<CallbackSlot>>,
    pub(super) delegations: Delegations,
    /// The status flags of SEQUENCE that the renewal task has yet to act on.
    pending_flags: AtomicU32,
    has_pending_work: Notify,
    /// Wakes every caller that waits for a lock, whichever lock it is.
    pub(super) lock_may_be_free: Notify,
}

/// The one slot of a session's backchannel.
#[derive(Debug)]
struct CallbackSlot {
    session: Arc<Session>,
    sequence: u32,
    /// The cached reply to the callback with that sequence number.
    reply: Option<Message>,
}

/// The limits of callbacks that we ask for.
pub(super) fn channel(message_bytes_max: usize) -> v4::Channel {
    let bytes = message_bytes_max.min(MESSAGE_BYTES_MAX) as u32;
    v4::Channel {
        header_pad_bytes: 0,
        request_bytes_max: bytes,
        response_bytes_max: bytes,
        cached_bytes_max: bytes,
        operations_max: OPERATIONS_MAX,
        slots: 1,
        rdma_ird: None,
    }
}

impl Backchannel {
    /// Answers for this session from now on, and for no other.
    pub(super) fn serve(&self, session: &Arc<Session>) {
        *self.slot.lock() = Some(CallbackSlot {
            session: session.clone(),
            sequence: 0,
            reply: None,
        });
        self.delegations.give_up_all();
    }

    /// Takes note that no callback can come through `session` any more.
    pub(super) fn note_broken(&self, session: &Session) {
        let slot = self.slot.lock();
        if slot
            .as_ref()
            .is_some_and(|slot| slot.session.id == session.id)
        {
            self.delegations.give_up_all();
        }
    }

    /// Takes note of the flags of a SEQUENCE.
    pub(super) fn note_flags(&self, flags: u32) {
        if flags & (PATH_FLAGS | REVOCATION_FLAGS) != 0 {
            self.pending_flags.fetch_or(flags, Ordering::SeqCst);
            self.wake_renewal_task();
        }
    }

    pub(super) fn wake_renewal_task(&self) {
        self.has_pending_work.notify_one();
    }

    pub(super) async fn next_pending_flags(&self) -> u32 {
        self.has_pending_work.notified().await;
        self.pending_flags.swap(0, Ordering::SeqCst)
    }

    fn compound(&self, mut arguments: Decoder<'_>) -> Result<Message, xdr::Error> {
        let header: callback::Compound = arguments.decode()?;
        let mut answer = CallbackReply::default();
        if !(1..=2).contains(&header.minor_version) {
            answer.status = Some(Status::MINOR_VERS_MISMATCH);
        }
        let mut slot = self.slot.lock();
        let mut taken = None;
        while answer.status.is_none() && answer.count < header.count {
            let opcode: u32 = arguments.decode()?;
            if !callback::is_defined(opcode, header.minor_version) {
                answer.push(callback::ILLEGAL, Err(Status::OP_ILLEGAL));
            } else if let Some(CallbackSlot { session, .. }) =
                slot.as_ref().filter(|_| taken.is_some())
            {
                answer.push(opcode, self.run(opcode, &mut arguments, session));
            } else if opcode != callback::Sequence::OPCODE {
                answer.push(opcode, Err(Status::OP_NOT_IN_SESSION));
            } else {
                match admit(slot.as_ref(), &mut arguments, header.count) {
                    Ok(Admitted::Retry(reply)) => return Ok(reply),
                    Ok(Admitted::New(results)) => {
                        answer.push(opcode, Ok(()));
                        answer.results.put(&results);
                        taken = Some(results.sequence);
                    }
                    Err(status) => answer.push(opcode, Err(status)),
                }
            }
        }
        let reply = answer.finish(header.tag);
        if let Some((slot, sequence)) = slot.as_mut().zip(taken) {
            slot.sequence = sequence;
            slot.reply = Some(reply.clone());
        }
        Ok(reply)
    }

    /// Runs an operation after CB_SEQUENCE. None of the supported operations has results beyond its
    /// status.
    fn run(&self, opcode: u32, arguments: &mut Decoder, session: &Session) -> Result<(), Status> {
        match opcode {
            callback::Recall::OPCODE => {
                let callback::Recall { stateid, file, .. } = take(arguments)?;
                debug!("the server recalls a delegation");
                let grant = Grant {
                    file,
                    stateid,
                    epoch: session.epoch,
                    credential: None,
                };
                if !self.delegations.recall(grant) {
                    return Err(Status::DELAY);
                }
            }
            // The client cannot tell which of them its caller needs least, so it returns them all.
            callback::RecallAny::OPCODE => {
                take::<callback::RecallAny>(arguments)?;
                self.delegations.give_up_all();
            }
            callback::RecallSlot::OPCODE => {
                let recall: callback::RecallSlot = take(arguments)?;
                session.slots.set_target(recall.target_highest_slot);
            }
            callback::NotifyLock::OPCODE => {
                take::<callback::NotifyLock>(arguments)?;
                debug!("the server says that a lock may be free");
                self.lock_may_be_free.notify_waiters();
            }
            callback::Sequence::OPCODE => return Err(Status::SEQUENCE_POS),
            // The client holds no write delegation of any file (RFC 8881 §20.1.3).
            GETATTR => return Err(Status::BADHANDLE),
            _ => return Err(Status::NOTSUPP),
        }
        Ok(())
    }
}

impl Callbacks for Backchannel {
    fn call(
        &self,
        procedure: Procedure,
        arguments: Decoder<'_>,
        results: &mut Message,
    ) -> Result<(), Refusal> {
        match procedure.number {
            _ if procedure.program != callback::PROGRAM => Err(Refusal::ProgramUnavailable),
            // The program's version is not checked: servers differ on it, as the RFC and its
            // erratum do.
            v4::NULL => Ok(()),
            v4::COMPOUND => {
                let reply = self.compound(arguments);
                results.put(&reply.map_err(|_| Refusal::GarbageArguments)?);
                Ok(())
            }
            _ => Err(Refusal::ProcedureUnavailable),
        }
    }

    fn connection_lost(&self) {
        self.delegations.give_up_all();
    }
}

enum Admitted {
    New(callback::SequenceOk),
    Retry(Message),
}

/// Checks the CB_SEQUENCE of a call with `count` operations (RFC 8881 §20.9.3).
fn admit(
    slot: Option<&CallbackSlot>,
    arguments: &mut Decoder,
    count: u32,
) -> Result<Admitted, Status> {
    let call = take::<callback::Sequence>(arguments)?.slot;
    let slot = slot.filter(|slot| slot.session.id == call.session);
    let slot = slot.ok_or(Status::BADSESSION)?;
    match &slot.reply {
        _ if call.slot != 0 => Err(Status::BADSLOT),
        _ if count > OPERATIONS_MAX => Err(Status::TOO_MANY_OPS),
        Some(reply) if call.sequence == slot.sequence => Ok(Admitted::Retry(reply.clone())),
        _ if call.sequence != slot.sequence.wrapping_add(1) => Err(Status::SEQ_MISORDERED),
        _ => Ok(Admitted::New(callback::SequenceOk {
            session: call.session,
            sequence: call.sequence,
            slot: 0,
            highest_slot: 0,
            target_highest_slot: 0,
        })),
    }
}

fn take<'a, T: Decode<'a>>(arguments: &mut Decoder<'a>) -> Result<T, Status> {
    arguments.decode().map_err(|_| Status::BADXDR)
}

/// The reply to a CB_COMPOUND, so far.
#[derive(Default)]
struct CallbackReply {
    results: Message,
    count: u32,
    status: Option<Status>,
}

impl CallbackReply {
    fn push(&mut self, opcode: u32, status: Result<(), Status>) {
        self.results.put(&opcode).put(&NfsStat(status));
        self.count += 1;
        self.status = status.err();
    }

    fn finish(self, tag: &[u8]) -> Message {
        let mut reply = Message::new();
        reply.put(&v4::CompoundResults {
            status: NfsStat(self.status.map_or(Ok(()), Err)),
            tag,
            count: self.count,
        });
        reply.put(&self.results);
        reply
    }
}

/// The flags that mean that the server cannot call back.
pub(super) const PATH_FLAGS: u32 =
    SequenceOk::CB_PATH_DOWN | SequenceOk::CB_PATH_DOWN_SESSION | SequenceOk::BACKCHANNEL_FAULT;
/// The flags that mean that the server has revoked some state.
pub(super) const REVOCATION_FLAGS: u32 = SequenceOk::EXPIRED_ALL_STATE_REVOKED
    | SequenceOk::EXPIRED_SOME_STATE_REVOKED
    | SequenceOk::ADMIN_STATE_REVOKED
    | SequenceOk::RECALLABLE_STATE_REVOKED;

/// CB_GETATTR.
const GETATTR: u32 = 3;
const MESSAGE_BYTES_MAX: usize = 4096;
const OPERATIONS_MAX: u32 = 8;

#[cfg(test)]
mod tests;
