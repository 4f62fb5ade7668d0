//! Runs the operations that carry an owner's sequence number, each once and in order (RFC 7530
//! §9.1.7 to §9.1.11).

use std::hash::BuildHasher;
use std::sync::Arc;

use flitfs_nfs::v4::{
    Claim, Close, CreateHow, Lock, Locker, Opcode, Open, OpenConfirm, OpenDowngrade, OpenOk,
    Stateid, Status, Unlock,
};
use flitfs_xdr::Decoder;
use foldhash::quality::FixedState;
use tokio::sync::MutexGuard;

use super::owners::{LastReply, Order, Owner, OwnerSequence, owner_id};
use crate::metrics::Event;
use crate::state::{OwnerId, OwnerKind};
use crate::v4::{Compound, OpReply};

/// What sequencing needs to know of an operation's arguments.
pub(super) struct SequencedRequest<'a> {
    opcode: Opcode,
    owner: NamedOwner,
    seqid: u32,
    /// The lock owner that a LOCK introduces, and its sequence number.
    new_lock_owner: Option<(OwnerId, u32)>,
    /// Whether this is an OPEN or a LOCK that is no reclaim.
    takes_new_state: bool,
    /// The operation's arguments, as they were sent.
    bytes: &'a [u8],
    /// The part of the call that follows the operation.
    rest: Decoder<'a>,
}

/// How an operation names the owner whose sequence number it carries.
enum NamedOwner {
    ByName(OwnerId),
    ByStateid(OwnerKind, Stateid),
}

impl<'a> SequencedRequest<'a> {
    /// Returns `None` for an operation that has no sequence number.
    pub(super) fn peek(opcode: Opcode, arguments: &Decoder<'a>) -> OpReply<Option<Self>> {
        let by_open = |stateid| NamedOwner::ByStateid(OwnerKind::Open, stateid);
        let by_locks = |stateid| NamedOwner::ByStateid(OwnerKind::Lock, stateid);
        let mut rest = arguments.clone();
        let mut new_lock_owner = None;
        let mut takes_new_state = false;
        let (owner, seqid) = match opcode {
            Opcode::OPEN => {
                let call: Open = rest.decode()?;
                check_open_arguments(&call)?;
                takes_new_state = !matches!(call.claim, Claim::Previous(_));
                let owner = owner_id(OwnerKind::Open, call.owner)?;
                (NamedOwner::ByName(owner), call.seqid)
            }
            Opcode::OPEN_CONFIRM => {
                let call: OpenConfirm = rest.decode()?;
                (by_open(call.stateid), call.seqid)
            }
            Opcode::OPEN_DOWNGRADE => {
                let call: OpenDowngrade = rest.decode()?;
                check_access(call.access)?;
                (by_open(call.stateid), call.seqid)
            }
            Opcode::CLOSE => {
                let call: Close = rest.decode()?;
                (by_open(call.stateid), call.seqid)
            }
            Opcode::LOCK => {
                let call: Lock = rest.decode()?;
                takes_new_state = !call.reclaim;
                match call.locker {
                    Locker::Existing { stateid, seqid } => (by_locks(stateid), seqid),
                    Locker::New {
                        open_seqid,
                        open_stateid,
                        lock_seqid,
                        owner,
                    } => {
                        new_lock_owner = Some((owner_id(OwnerKind::Lock, owner)?, lock_seqid));
                        (by_open(open_stateid), open_seqid)
                    }
                }
            }
            Opcode::LOCKU => {
                let call: Unlock = rest.decode()?;
                (by_locks(call.stateid), call.seqid)
            }
            _ => return Ok(None),
        };
        let bytes = arguments.rest();
        Ok(Some(Self {
            opcode,
            owner,
            seqid,
            new_lock_owner,
            takes_new_state,
            bytes: &bytes[..bytes.len() - rest.rest().len()],
            rest,
        }))
    }
}

impl<'a> Compound<'a> {
    /// Runs the operation if it is the next of its owner, or repeats its reply if it is the last.
    pub(super) async fn run_in_sequence(&mut self, request: SequencedRequest<'a>) -> OpReply {
        let digest =
            FixedState::default().hash_one((request.opcode, request.bytes, self.current()?.id));
        let owner = self.identify_owner(&request.owner)?;
        let mut sequence = self.await_turn(&owner).await?;
        match sequence.order(request.seqid, digest) {
            Order::Next => {}
            Order::Retransmission(reply) => return self.replay(reply, request.rest),
            // An owner that was never confirmed starts afresh.
            Order::Wrong if request.opcode == Opcode::OPEN && !sequence.is_confirmed => {}
            Order::Wrong => return Err(Status::BAD_SEQID.into()),
        }
        let lock_owner = match &request.new_lock_owner {
            Some((id, _)) if id.client != owner.id.client => return Err(Status::BAD_STATEID.into()),
            Some((id, seqid)) => Some((self.find_or_add_owner(id.clone()), *seqid)),
            None => None,
        };
        let lock_sequence = match &lock_owner {
            Some((owner, seqid)) => Some((self.await_turn(owner).await?, *seqid)),
            None => None,
        };

        let start = self.out.position();
        let outcome = self.run_next_of(&owner, &mut sequence, &request).await;
        let failure = outcome.as_ref().err();
        let status = failure.map(|failure| super::status(request.opcode, failure));
        if status.is_some_and(|status| LEAVE_SEQID.contains(&status)) {
            return outcome;
        }
        let is_final = super::is_final(&outcome);
        self.must_cache_reply |= is_final;
        let file = self.current()?.id;
        let reply = is_final.then(|| LastReply {
            digest,
            results: outcome.clone().map(|()| self.out.since(start)),
            file,
            // libnfs does not count a LOCK against the open owner.
            shares_seqid: lock_sequence.is_some(),
        });
        let now = self.state().now();
        sequence.advance(request.seqid, reply, now);
        if let Some((mut sequence, seqid)) = lock_sequence {
            sequence.advance(seqid, None, now);
        }
        outcome
    }

    /// Finds the owner, and makes its client the caller.
    fn identify_owner(&mut self, named: &NamedOwner) -> OpReply<Arc<Owner>> {
        let (kind, stateid) = match *named {
            NamedOwner::ByName(ref id) => {
                self.identify_client(id.client)?;
                return Ok(self.find_or_add_owner(id.clone()));
            }
            NamedOwner::ByStateid(kind, stateid) => (kind, stateid),
        };
        let id = self.state().stateids().owner_of(stateid);
        let id = id.or_else(|| Some(self.v4.minor0.owners.lock().closer_of(stateid)?.id.clone()));
        let Some(id) = id.filter(|id| id.kind == kind) else {
            return Err(self.unknown_stateid(stateid).into());
        };
        match self.identify_client(id.client) {
            Ok(_) => Ok(self.find_or_add_owner(id)),
            // The stateid is of a later minor version.
            Err(Status::STALE_CLIENTID) => Err(Status::BAD_STATEID.into()),
            Err(status) => Err(status.into()),
        }
    }

    fn find_or_add_owner(&self, id: OwnerId) -> Arc<Owner> {
        // The sweep comes first, because it spares an owner that a request has found.
        self.sweep_owners();
        let now = self.state().now();
        self.v4.minor0.owners.lock().find_or_add(id, now)
    }

    /// Forgets idle owners if that is due. The opens that they never confirmed are closed in the
    /// background, because they may be on a stalled export.
    pub(super) fn sweep_owners(&self) {
        let state = &self.v4.state;
        let abandoned = self.v4.minor0.owners.lock().sweep(state, state.now());
        for open in abandoned {
            let state = state.clone();
            tokio::spawn(async move { state.close(open).await });
        }
    }

    /// Waits for the owner's running request. A retransmission gives up when its connection ends,
    /// so that those of a stalled request do not pile up.
    async fn await_turn<'o>(&self, owner: &'o Owner) -> OpReply<MutexGuard<'o, OwnerSequence>> {
        tokio::select! {
            biased;
            sequence = owner.sequence.lock() => Ok(sequence),
            () = self.call.backchannel.closed() => Err(Status::DELAY.into()),
        }
    }

    fn replay(&mut self, reply: &LastReply, rest: Decoder<'a>) -> OpReply {
        self.request.common.count(Event::ReplyCacheHit);
        self.arguments = rest;
        self.current = Some(reply.file.into());
        self.put_results(&reply.results.clone()?)
    }

    async fn run_next_of(
        &mut self,
        owner: &Arc<Owner>,
        sequence: &mut OwnerSequence,
        request: &SequencedRequest<'a>,
    ) -> OpReply {
        if request.takes_new_state {
            self.note_end_of_reclaims().await?;
        }
        match (request.opcode, &request.owner, sequence.is_confirmed) {
            (Opcode::OPEN, ..) => self.open_for(sequence).await,
            (Opcode::OPEN_CONFIRM, _, false) => self.open_confirm(sequence),
            (Opcode::OPEN_CONFIRM, _, true) | (_, _, false) => Err(Status::BAD_STATEID.into()),
            (Opcode::CLOSE, &NamedOwner::ByStateid(_, stateid), _) => {
                // This comes first, so that a retransmission finds the owner at every moment.
                let owners = &self.v4.minor0.owners;
                owners.lock().note_close(owner, sequence, stateid);
                self.dispatch(Opcode::CLOSE).await
            }
            (opcode, ..) => self.dispatch(opcode).await,
        }
    }

    /// NFSv4.0 has no RECLAIM_COMPLETE, so a client that may reclaim is awaited, and gets no new
    /// lock or share reservation, until its time for that is over. But Linux holds all other calls
    /// back while it reclaims (`nfs4_begin_drain_session`), so its first request for new state says
    /// that it has finished.
    async fn note_end_of_reclaims(&self) -> OpReply {
        let client = self.client()?;
        let recovery = &self.state().recovery;
        if client.name.is_linux() && recovery.check_reclaim_complete(client).is_err() {
            // This fails only if another call has just done the same.
            _ = recovery.complete(client).await;
        }
        Ok(())
    }

    /// OPEN. An owner that is not confirmed must confirm this open, and loses its earlier one.
    async fn open_for(&mut self, sequence: &mut OwnerSequence) -> OpReply {
        self.prepare_change()?;
        let call: Open = self.arguments()?;
        let is_reclaim = matches!(call.claim, Claim::Previous(_));
        if let Some(abandoned) = sequence.unconfirmed_open.take() {
            // This fails only if the open is gone already.
            _ = self.state().close(abandoned).await;
        }
        let mut results = self.open(call).await?;
        results.flags &= !OpenOk::MAY_NOTIFY_LOCK;
        // A reclaim needs no confirmation (§9.1.11).
        sequence.is_confirmed |= is_reclaim;
        if !sequence.is_confirmed {
            let open = self.stateid_lookup(results.stateid)?;
            self.state().require_confirmation(open)?;
            sequence.unconfirmed_open = Some(open);
            results.flags |= OpenOk::CONFIRM;
        }
        self.put_results(&results)
    }

    /// §16.18.
    fn open_confirm(&mut self, sequence: &mut OwnerSequence) -> OpReply {
        self.prepare_change()?;
        let call: OpenConfirm = self.arguments()?;
        let open = self.stateid_lookup(call.stateid)?;
        let stateid = self.state().confirm_open(open)?;
        sequence.is_confirmed = true;
        sequence.unconfirmed_open = None;
        self.put_results(&stateid)
    }
}

/// Refuses the forms of OPEN that came with NFSv4.1.
fn check_open_arguments(call: &Open) -> Result<(), Status> {
    let is_by_handle = matches!(
        call.claim,
        Claim::Fh | Claim::DelegateCurrentFh(_) | Claim::DelegatePreviousFh
    );
    if is_by_handle || matches!(call.create, Some(CreateHow::Exclusive41(..))) {
        return Err(Status::BADXDR);
    }
    check_access(call.access)
}

/// Refuses the bits with which NFSv4.1 asks for a delegation.
fn check_access(access: u32) -> Result<(), Status> {
    if access > Open::BOTH {
        return Err(Status::BADXDR);
    }
    Ok(())
}

/// The failures that do not use a sequence number up (§9.1.7).
const LEAVE_SEQID: [Status; 8] = [
    Status::STALE_CLIENTID,
    Status::STALE_STATEID,
    Status::BAD_STATEID,
    Status::BAD_SEQID,
    Status::BADXDR,
    Status::RESOURCE,
    Status::NOFILEHANDLE,
    Status::MOVED,
];
