//! Decides when a call has the memory that it needs.
//!
//! A call takes memory for itself and for its reply in one step, before a buffer of its size is
//! allocated. The memory comes from the connection's allowance if that has room, which takes no
//! lock, and otherwise from the connection's share of the call's account. A call that gets neither
//! waits behind the connection's other calls of that account, and holds up no other. If the account
//! stalls, its waiting calls are told to retry later, since on TCP a long call blocks all that
//! follow it.
//!
//! A long call that Kerberos has wrapped shows its account only once it is whole. It is received
//! into memory of no account, and then asks for its memory again.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use flitfs_runtime::{Account, Budget, Pool, Reserving, Share};
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Limits;
use super::calls::ReadyCall;
use super::service::Demand;
use crate::memory_grant::{Allowance, MemoryGrant};
use crate::transport::CallHead;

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

/// One connection's part of the server's memory, and its calls that wait for some.
pub(super) struct ConnectionMemory<'a, T> {
    accounts: &'a Accounts,
    allowance: Allowance,
    shares: BTreeMap<Option<u64>, Share>,
    /// One for each account that has waiting calls.
    queues: Vec<MemoryQueue<T>>,
    waiting_calls: usize,
    waiting_bytes: usize,
}

struct MemoryQueue<T> {
    account: Option<u64>,
    /// The pending reservation for the first of `calls`.
    reserving: Reserving,
    calls: VecDeque<MemoryRequest<T>>,
    /// Whether the queue was made, or a call has left it, since the last check.
    has_moved: bool,
    /// While this is set, calls are told to retry later, and `reserving` only tells when there is
    /// room again.
    is_stalled: bool,
}

/// A call that needs memory.
pub(super) enum MemoryRequest<T> {
    /// The head of a long call, the length of the buffer for all of it, and what else it needs.
    Long(CallHead<T>, usize, Demand),
    /// A call that has been received and authenticated. The grant that it has, if any, is replaced.
    Whole(ReadyCall<T>),
}

impl<'a, T> ConnectionMemory<'a, T> {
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
        mut request: MemoryRequest<T>,
        has_account: impl Fn(u64) -> bool,
    ) -> Option<(MemoryRequest<T>, MemoryGrant)> {
        let bytes = request.bytes();
        if let Some(grant) = self.allowance.try_take(bytes) {
            return Some((request, grant));
        }
        let exists = |&key: &u64| self.shares.contains_key(&Some(key)) || has_account(key);
        let account = request.demand().account.filter(exists);
        // A wrapped call was fetched with memory of no account. It must not wait for more of that.
        if let (None, MemoryRequest::Whole(call)) = (account, &mut request)
            && !matches!(call.grant, MemoryGrant::None)
        {
            let grant = std::mem::replace(&mut call.grant, MemoryGrant::None);
            return Some((request, grant));
        }
        let new_share = || self.accounts.share(account);
        let share = self.shares.entry(account).or_insert_with(new_share);
        let received_bytes = request.received_bytes();
        if let Some(queue) = self
            .queues
            .iter_mut()
            .find(|queue| queue.account == account)
        {
            queue.calls.push_back(request);
        } else if let Some(reservation) = share.try_reserve(bytes) {
            return Some((request, MemoryGrant::Budget(reservation)));
        } else {
            self.queues.push(MemoryQueue {
                account,
                reserving: share.reserve(bytes),
                calls: [request].into(),
                has_moved: true,
                is_stalled: false,
            });
        }
        self.waiting_calls += 1;
        self.waiting_bytes += received_bytes;
        None
    }

    /// Polls for a waiting call whose turn has come. A call that is returned without a grant must
    /// be retried later.
    pub(super) fn poll_granted(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<(MemoryRequest<T>, Option<MemoryGrant>)> {
        let (request, grant) = ready!(self.poll_queues(cx));
        self.waiting_calls -= 1;
        self.waiting_bytes -= request.received_bytes();
        Poll::Ready((request, grant))
    }

    fn poll_queues(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<(MemoryRequest<T>, Option<MemoryGrant>)> {
        if self.queues.is_empty() {
            return Poll::Pending;
        }
        // A stalled queue outlives its calls, until there is room again.
        self.queues.retain_mut(|queue| {
            !queue.calls.is_empty() || queue.reserving.poll_unpin(cx).is_pending()
        });
        for (at, queue) in self.queues.iter_mut().enumerate() {
            if queue.is_stalled {
                match queue.calls.pop_front() {
                    Some(request) => return Poll::Ready((request, None)),
                    None => continue,
                }
            }
            let Poll::Ready(reservation) = queue.reserving.poll_unpin(cx) else {
                continue;
            };
            let request = queue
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
            return Poll::Ready((request, Some(MemoryGrant::Budget(reservation))));
        }
        Poll::Pending
    }

    /// Marks the accounts that are stalled and whose calls have got no further since the last
    /// check.
    pub(super) fn mark_stalled(&mut self, is_stalled: impl Fn(u64) -> bool) {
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

    /// The bytes of the waiting calls that have been received.
    pub(super) fn waiting_bytes(&self) -> usize {
        self.waiting_bytes
    }
}

impl<T> MemoryRequest<T> {
    fn bytes(&self) -> usize {
        match self {
            Self::Long(_, buffer_bytes, demand) => running_bytes(*buffer_bytes, *demand),
            Self::Whole(call) => running_bytes(call.message_bytes, call.demand),
        }
    }

    fn demand(&self) -> Demand {
        match self {
            Self::Long(.., demand) => *demand,
            Self::Whole(call) => call.demand,
        }
    }

    fn received_bytes(&self) -> usize {
        match self {
            Self::Long(call, ..) => call.head.len(),
            Self::Whole(call) => call.message_bytes,
        }
    }
}

/// The memory of a call that runs, and has arrived in a buffer of `buffer_bytes`.
pub(super) fn running_bytes(buffer_bytes: usize, demand: Demand) -> usize {
    OVERHEAD_BYTES + Pool::capacity_for(buffer_bytes) + Pool::capacity_for(demand.reply_bytes)
}

/// Enough for a batch of small calls.
const ALLOWANCE_BYTES: usize = 64 * 1024;
/// The memory of a call's future and of its entries in the queues.
const OVERHEAD_BYTES: usize = 3 * 1024;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::server::authenticator::Incoming;

    #[test]
    fn a_call_that_holds_memory_of_no_account_never_waits_for_more_of_it() {
        let accounts = Accounts::new(&Limits::default());
        let mut memory = ConnectionMemory::new(&accounts, false);
        let mut reserve = |grant| {
            let call = ReadyCall {
                incoming: Incoming::StartTls { xid: 0 },
                message_bytes: 1 << 20,
                demand: Demand {
                    account: Some(1),
                    ..Demand::UNKNOWN
                },
                reply_context: (),
                grant,
                must_retry_later: false,
            };
            let granted = memory.reserve(MemoryRequest::Whole(call), |_| false);
            granted.map(|(_, grant)| grant)
        };
        let all = Vec::from_iter(std::iter::from_fn(|| reserve(MemoryGrant::None)));
        assert!(all.len() > 1);
        assert!(all.into_iter().all(|grant| reserve(grant).is_some()));
    }
}
