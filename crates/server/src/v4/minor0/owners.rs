//! The sequence number and the last reply of each open owner and lock owner (RFC 7530 §9.1.7 to
//! §9.1.11).
//!
//! An owner that has a stateid is always remembered. An idle one is forgotten after a lease, or
//! sooner if there are many. That is safe, because an unknown open owner must confirm its first
//! OPEN, and an unknown lock owner's first LOCK is sequenced by an open owner.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use flitfs_nfs::v4::{StateOwner, Stateid, Status};
use flitfs_xdr::Message;

use crate::export::FileId;
use crate::state::{OwnerId, OwnerKind, State, StateidLookup};
use crate::v4::OpReply;
use crate::v4::convert::owner_name;

/// The owners of all clients. Their number is bounded by that of the stateids, plus
/// [`IDLE_MAX`], plus those added between two sweeps.
pub(super) struct OwnerTable {
    owners: HashMap<OwnerId, Arc<Owner>>,
    /// The stateid that each open owner closed last, by which a repeated CLOSE finds its owner.
    closed: HashMap<[u8; 12], Weak<Owner>>,
    /// The number of owners at which the next sweep is due.
    sweep_len: usize,
    swept_at: Instant,
}

pub(super) struct Owner {
    pub(super) id: OwnerId,
    /// This is held while a request of the owner runs, so a retransmission waits for its original.
    pub(super) sequence: tokio::sync::Mutex<OwnerSequence>,
}

pub(super) struct OwnerSequence {
    /// The last sequence number that was used up.
    seqid: Option<u32>,
    reply: Option<LastReply>,
    used_at: Instant,
    /// Whether the client has shown that the owner's first OPEN was no stray retransmission.
    pub(super) is_confirmed: bool,
    /// The open that awaits OPEN_CONFIRM.
    pub(super) unconfirmed_open: Option<StateidLookup>,
    closed: Option<Stateid>,
}

/// What an owner's last request returned.
pub(super) struct LastReply {
    /// Tells that request from another with the same sequence number.
    pub(super) digest: u64,
    pub(super) results: OpReply<Message>,
    /// The current file after the request.
    pub(super) file: FileId,
    /// Whether another request may have the same sequence number.
    pub(super) shares_seqid: bool,
}

/// How a request stands to the last one of its owner.
pub(super) enum Order<'a> {
    Next,
    Retransmission(&'a LastReply),
    Wrong,
}

impl OwnerTable {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            owners: HashMap::new(),
            closed: HashMap::new(),
            sweep_len: GROWTH_MIN,
            swept_at: now,
        }
    }

    pub(super) fn find_or_add(&mut self, id: OwnerId, now: Instant) -> Arc<Owner> {
        let owner = self.owners.entry(id).or_insert_with_key(|id| {
            Arc::new(Owner {
                id: id.clone(),
                sequence: OwnerSequence::new(id.kind, now).into(),
            })
        });
        owner.clone()
    }

    /// The owner whose last CLOSE was of `stateid`.
    pub(super) fn closer_of(&self, stateid: Stateid) -> Option<Arc<Owner>> {
        self.closed.get(&stateid.other)?.upgrade()
    }

    /// Notes that `owner`, whose `sequence` the caller holds, is about to close `stateid`.
    pub(super) fn note_close(
        &mut self,
        owner: &Arc<Owner>,
        sequence: &mut OwnerSequence,
        stateid: Stateid,
    ) {
        if let Some(earlier) = sequence.closed.replace(stateid) {
            self.closed.remove(&earlier.other);
        }
        self.closed.insert(stateid.other, Arc::downgrade(owner));
    }

    /// Forgets idle owners, if a lease has passed or the table has grown since the last sweep.
    /// Returns the opens that were not confirmed within a lease, which the caller must close.
    #[must_use]
    pub(super) fn sweep(&mut self, state: &State, now: Instant) -> Vec<StateidLookup> {
        let is_old = |time| now.duration_since(time) > state.lease();
        let mut abandoned = Vec::new();
        if self.owners.len() < self.sweep_len && !is_old(self.swept_at) {
            return abandoned;
        }
        let mut idle = 0;
        self.owners.retain(|id, owner| {
            // A request gets its reference only under this table's lock.
            let is_unused = Arc::strong_count(owner) == 1;
            let Some(sequence) = is_unused.then(|| owner.sequence.try_lock().ok()).flatten() else {
                return true;
            };
            let has_stateids = state.stateids().stateids_of(id).next().is_some();
            if !is_old(sequence.used_at) {
                idle += usize::from(!has_stateids);
                return has_stateids || idle <= IDLE_MAX;
            }
            abandoned.extend(sequence.unconfirmed_open);
            has_stateids && sequence.is_confirmed
        });
        self.closed.retain(|_, owner| owner.strong_count() > 0);
        // Sweeps of a large table are rarer, so that each new owner pays a fixed share of one.
        self.sweep_len = self.owners.len() + GROWTH_MIN.max(self.owners.len() / 4);
        self.swept_at = now;
        abandoned
    }
}

impl OwnerSequence {
    fn new(kind: OwnerKind, now: Instant) -> Self {
        Self {
            seqid: None,
            reply: None,
            used_at: now,
            is_confirmed: kind == OwnerKind::Lock,
            unconfirmed_open: None,
            closed: None,
        }
    }

    pub(super) fn order(&self, seqid: u32, digest: u64) -> Order<'_> {
        let Some(last) = self.seqid else {
            return Order::Next;
        };
        // RFC 7530 has the number wrap round to 1, and Linux wraps it round to 0.
        if seqid == last.wrapping_add(1) || (last, seqid) == (u32::MAX, 1) {
            return Order::Next;
        }
        match &self.reply {
            _ if seqid != last => Order::Wrong,
            Some(reply) if reply.digest == digest => Order::Retransmission(reply),
            Some(reply) if !reply.shares_seqid => Order::Wrong,
            _ => Order::Next,
        }
    }

    /// Uses `seqid` up. Without a `reply`, a request that repeats the number runs as a new one.
    pub(super) fn advance(&mut self, seqid: u32, reply: Option<LastReply>, now: Instant) {
        self.seqid = Some(seqid);
        self.reply = reply;
        self.used_at = now;
    }
}

pub(super) fn owner_id(kind: OwnerKind, owner: StateOwner) -> Result<OwnerId, Status> {
    Ok(OwnerId {
        client: owner.client,
        kind,
        name: owner_name(owner.owner)?.into(),
    })
}

/// The most owners without a stateid that a sweep keeps. libnfs has a new owner for each open.
const IDLE_MAX: usize = 4096;
/// The fewest new owners that make a sweep due.
const GROWTH_MIN: usize = 4096;
