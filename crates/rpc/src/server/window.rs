//! Keeps one account from using up a peer's window: the calls that it may have outstanding.
//!
//! A peer has only so many RDMA credits or session slots, and a call that has begun holds one until
//! it ends. If a stalled disk had them all, the peer could send nothing else, and no reply could
//! grant it more. So the last eighth of an account's calls wait here before they begin. They have
//! done nothing, so the client can be told to retry them if the account stalls.

use std::collections::VecDeque;

use super::calls::ReadyCall;

/// One connection's calls that are suspended or wait to begin, for each account that has any.
pub(super) struct Window<T> {
    queues: Vec<AccountCalls<T>>,
    running_calls: usize,
    waiting_calls: usize,
}

struct AccountCalls<T> {
    account: u64,
    running: usize,
    waiting: VecDeque<ReadyCall<T>>,
    /// Whether a call has ended, or the wait has begun, since the last check.
    has_moved: bool,
    /// While this is set, calls do not wait, but are told to retry later.
    is_stalled: bool,
}

/// What is left of the peer's window.
pub(super) struct FreeSlots<F> {
    /// How many more calls the peer could send if none of those that have begun ever ended.
    pub(super) free: usize,
    /// The host's calls that have outlived their connections. The host will send them again.
    pub(super) orphans: usize,
    /// Tells whether an account is stalled.
    pub(super) is_stalled: F,
}

impl<T> Window<T> {
    pub(super) fn new() -> Self {
        Self {
            queues: Vec::new(),
            running_calls: 0,
            waiting_calls: 0,
        }
    }

    /// Returns the call if it may begin, or else keeps it.
    pub(super) fn admit(
        &mut self,
        call: ReadyCall<T>,
        free_slots: &FreeSlots<impl Fn(u64) -> bool>,
    ) -> Option<ReadyCall<T>> {
        let is_limited = |&account: &u64| !free_slots.admits(account, self.running_calls);
        let Some(account) = call.demand.account.filter(is_limited) else {
            return Some(call);
        };
        if free_slots.admits(account, self.find(account).map_or(0, |queue| queue.running)) {
            return Some(call);
        }
        let queue = self.queue(account);
        queue.has_moved |= queue.waiting.is_empty() && !queue.is_stalled;
        queue.waiting.push_back(call);
        self.waiting_calls += 1;
        None
    }

    /// A waiting call that may now begin, or that must be retried later.
    pub(super) fn pop(
        &mut self,
        free_slots: &FreeSlots<impl Fn(u64) -> bool>,
    ) -> Option<ReadyCall<T>> {
        self.queues.iter_mut().find_map(|queue| {
            let may_begin =
                !queue.waiting.is_empty() && free_slots.admits(queue.account, queue.running);
            let mut call = queue
                .waiting
                .pop_front_if(|_| may_begin || queue.is_stalled)?;
            call.must_retry_later = !may_begin;
            self.waiting_calls -= 1;
            Some(call)
        })
    }

    pub(super) fn call_suspended(&mut self, account: u64) {
        let queue = self.queue(account);
        queue.running += 1;
        queue.is_stalled = false;
        self.running_calls += 1;
    }

    pub(super) fn call_ended(&mut self, account: u64) {
        let queue = self.queue(account);
        queue.running -= 1;
        queue.has_moved = true;
        queue.is_stalled = false;
        self.running_calls -= 1;
    }

    /// Marks the accounts that are stalled and whose calls have got no further since the last
    /// check.
    pub(super) fn mark_stalled(&mut self, is_stalled: impl Fn(u64) -> bool) {
        for queue in &mut self.queues {
            let is_stuck = !queue.has_moved && (queue.is_stalled || !queue.waiting.is_empty());
            queue.is_stalled = is_stuck && is_stalled(queue.account);
            queue.has_moved = false;
        }
    }

    /// How many calls are suspended, over all accounts.
    pub(super) fn running_calls(&self) -> usize {
        self.running_calls
    }

    pub(super) fn waiting_calls(&self) -> usize {
        self.waiting_calls
    }

    fn find(&self, account: u64) -> Option<&AccountCalls<T>> {
        self.queues.iter().find(|queue| queue.account == account)
    }

    fn queue(&mut self, account: u64) -> &mut AccountCalls<T> {
        if let Some(at) = self
            .queues
            .iter()
            .position(|queue| queue.account == account)
        {
            return &mut self.queues[at];
        }
        self.queues
            .retain(|queue| queue.running > 0 || !queue.waiting.is_empty());
        self.queues.push_mut(AccountCalls {
            account,
            running: 0,
            waiting: VecDeque::new(),
            has_moved: false,
            is_stalled: false,
        })
    }
}

impl<F: Fn(u64) -> bool> FreeSlots<F> {
    /// Whether an account that has `running` calls may begin another. An account that is not
    /// stalled may always have one call.
    fn admits(&self, account: u64, running: usize) -> bool {
        let fits = |free: usize| running < WEIGHT * free.saturating_sub(1);
        fits(self.free.saturating_sub(self.orphans))
            || (running == 0 || fits(self.free)) && !(self.is_stalled)(account)
    }
}

/// An account may have this many times as many calls as it leaves free: 56 of 64, or 7 of 8.
const WEIGHT: usize = 7;
