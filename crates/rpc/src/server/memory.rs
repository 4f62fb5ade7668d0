//! Decides when a call has the memory that it needs.
//!
//! A call takes memory for itself and for its reply in one step, before a buffer of its size is
//! allocated. It comes from the connection's allowance if that has room, which takes no lock, and
//! otherwise from the connection's share of the call's account. A call that gets neither waits
//! behind the connection's other calls of that account, and holds up no other. If the account
//! stalls they are put off instead, since on TCP a long call is in the way of all that follow it.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use flitfs_runtime::{Account, Budget, Pool, Reserving, Share};
use flitfs_xdr::{Bulk, Message};
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Limits;
use super::service::{Demand, Service};
use crate::grant::{Allowance, Grant};
use crate::link::Offer;

/// A server's memory for calls.
pub(super) struct Accounts {
    budget: Budget,
    accounts: Mutex<BTreeMap<Option<u64>, Account>>,
    /// A connection keeps its allowance until its calls have ended. Without a limit, a peer could
    /// leave one behind on a stalled disk each time that it connects.
    allowances: Arc<Semaphore>,
}

impl Accounts {
    pub(super) fn new(limits: &Limits) -> Self {
        let allowances = limits.connections.min(Semaphore::MAX_PERMITS);
        Self {
            budget: Budget::new(limits.memory),
            accounts: Mutex::default(),
            allowances: Arc::new(Semaphore::new(allowances)),
        }
    }

    /// The right to an allowance, if any is left.
    pub(super) fn allowance(&self) -> Option<OwnedSemaphorePermit> {
        self.allowances.clone().try_acquire_owned().ok()
    }

    fn share(&self, key: Option<u64>) -> Share {
        let mut accounts = self.accounts.lock();
        let account = accounts.entry(key).or_insert_with(|| self.budget.account());
        account.share()
    }
}

/// One connection's part of that memory, and its calls that wait for some.
pub(super) struct Memory<'a, T> {
    accounts: &'a Accounts,
    allowance: Allowance,
    shares: BTreeMap<Option<u64>, Share>,
    /// One for each account that has waiting calls.
    queues: Vec<Queue<T>>,
    waiting_calls: usize,
    waiting_bytes: usize,
}

struct Queue<T> {
    account: Option<u64>,
    /// For the first of `calls`.
    reserving: Reserving,
    calls: VecDeque<Claim<T>>,
    /// Whether it is new, or a call has had its turn, since the last check.
    has_moved: bool,
    /// While this is set, calls are put off, and `reserving` only tells when there is room again.
    is_stalled: bool,
}

/// A call, and what it needs.
pub(super) struct Claim<T> {
    pub(super) offer: Offer<T>,
    pub(super) demand: Demand,
}

impl<'a, T> Memory<'a, T> {
    pub(super) fn new(accounts: &'a Accounts, has_allowance: bool) -> Self {
        Self {
            accounts,
            allowance: Allowance::new(if has_allowance { ALLOWANCE_BYTES } else { 0 }),
            shares: BTreeMap::new(),
            queues: Vec::new(),
            waiting_calls: 0,
            waiting_bytes: 0,
        }
    }

    /// Returns the call with its memory, or else keeps it for [`Self::poll_granted`].
    pub(super) fn reserve(
        &mut self,
        claim: Claim<T>,
        service: &impl Service,
    ) -> Option<(Claim<T>, Grant)> {
        let bytes = claim.bytes();
        if let Some(grant) = self.allowance.try_take(bytes) {
            return Some((claim, grant));
        }
        let exists = |&key: &u64| self.shares.contains_key(&Some(key)) || service.has_account(key);
        let account = claim.demand.account.filter(exists);
        let new_share = || self.accounts.share(account);
        let share = self.shares.entry(account).or_insert_with(new_share);
        let head_bytes = claim.offer.head.len();
        if let Some(queue) = self.queues.iter_mut().find(|it| it.account == account) {
            queue.calls.push_back(claim);
        } else if let Some(reservation) = share.try_reserve(bytes) {
            return Some((claim, Grant::Budget(reservation)));
        } else {
            self.queues.push(Queue {
                account,
                reserving: share.reserve(bytes),
                calls: [claim].into(),
                has_moved: true,
                is_stalled: false,
            });
        }
        self.waiting_calls += 1;
        self.waiting_bytes += head_bytes;
        None
    }

    /// Polls for a waiting call whose turn has come, or without a grant for one that is to be put off.
    pub(super) fn poll_granted(&mut self, cx: &mut Context<'_>) -> Poll<(Claim<T>, Option<Grant>)> {
        let (claim, grant) = ready!(self.poll_queues(cx));
        self.waiting_calls -= 1;
        self.waiting_bytes -= claim.offer.head.len();
        Poll::Ready((claim, grant))
    }

    fn poll_queues(&mut self, cx: &mut Context<'_>) -> Poll<(Claim<T>, Option<Grant>)> {
        if self.queues.is_empty() {
            return Poll::Pending;
        }
        self.queues
            .retain_mut(|it| !it.calls.is_empty() || it.reserving.poll_unpin(cx).is_pending());
        for (at, queue) in self.queues.iter_mut().enumerate() {
            if queue.is_stalled {
                match queue.calls.pop_front() {
                    Some(claim) => return Poll::Ready((claim, None)),
                    None => continue,
                }
            }
            let Poll::Ready(reservation) = queue.reserving.poll_unpin(cx) else {
                continue;
            };
            let claim = queue
                .calls
                .pop_front()
                .expect("only a stalled queue is empty");
            queue.has_moved = true;
            match queue.calls.front() {
                Some(next) => {
                    queue.reserving = self.shares[&queue.account].reserve(next.bytes());
                    // The other accounts go first next time.
                    self.queues.rotate_left(at + 1);
                }
                None => _ = self.queues.remove(at),
            }
            return Poll::Ready((claim, Some(Grant::Budget(reservation))));
        }
        Poll::Pending
    }

    /// Marks the accounts that are stalled and whose calls have got no further since the last check.
    pub(super) fn check(&mut self, is_stalled: impl Fn(u64) -> bool) {
        self.queues.retain_mut(|queue| {
            let is_stuck =
                !mem::take(&mut queue.has_moved) && queue.account.is_some_and(&is_stalled);
            queue.is_stalled |= is_stuck;
            is_stuck || !queue.calls.is_empty()
        });
    }

    pub(super) fn waiting_calls(&self) -> usize {
        self.waiting_calls
    }

    /// What has arrived of the waiting calls.
    pub(super) fn waiting_bytes(&self) -> usize {
        self.waiting_bytes
    }
}

impl<T> Claim<T> {
    fn bytes(&self) -> usize {
        let buffer_bytes = self.offer.buffer_bytes.unwrap_or(self.offer.head.len());
        running_bytes(buffer_bytes, self.demand)
    }
}

/// The memory of a call that runs, and has arrived in a buffer of `buffer_bytes`.
pub(super) fn running_bytes(buffer_bytes: usize, demand: Demand) -> usize {
    OVERHEAD_BYTES + Pool::capacity_for(buffer_bytes) + Pool::capacity_for(demand.reply_bytes)
}

/// The memory of a reply on its way. The data of a short read may lie in a buffer of the size that
/// was asked for.
pub(super) fn reply_bytes(reply: &Message, demand: Demand) -> usize {
    let is_buffer = |bulk: &Bulk| matches!(bulk, Bulk::Memory(bytes) if !bytes.is_empty());
    if reply.bulks().any(is_buffer) {
        reply.reduced().len() + Pool::capacity_for(demand.reply_bytes)
    } else {
        reply.reduced().len()
    }
}

/// Enough for a batch of small calls.
const ALLOWANCE_BYTES: usize = 64 * 1024;
/// For a call's future and its place in the queues.
const OVERHEAD_BYTES: usize = 3 * 1024;
