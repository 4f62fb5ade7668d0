//! Shares a fixed amount of something, such as memory or descriptors, among those who want it.
//!
//! The rule is the dynamic threshold by which network switches share their buffers: an account may
//! hold as much as stays free. A lone account gets half and two get a third each, and however many
//! accounts stall at their limits, some is left for the next. The same rule divides an account
//! among its shares. An account that holds nothing may always take one reservation, so that nobody
//! waits for a stalled neighbour. A [`Threshold`] lets an account hold more.
//!
//! A user reserves all that it needs in one step. No user then waits while it holds part of the
//! budget, so there is no deadlock.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;

/// An amount to be shared. Clones are the same budget, as with [`Account`] and [`Share`].
#[derive(Clone, Debug)]
pub struct Budget(Arc<Mutex<BudgetState>>);

/// One of the parties that must not harm each other, such as an export.
#[derive(Clone, Debug)]
pub struct Account(Arc<Holder>);

/// One user of an [`Account`], such as a connection.
#[derive(Clone, Debug)]
pub struct Share(Arc<Holder>);

/// How much an account may hold: `weight` times what stays free beyond `reserved`.
#[derive(Clone, Copy, Debug)]
pub struct Threshold {
    /// A lone account gets `weight` parts of the budget, and leaves one part free.
    pub weight: usize,
    /// What the account must leave to other accounts, even if they hold nothing.
    pub reserved: usize,
}

/// A part of a budget, until this is dropped.
#[derive(Debug)]
#[must_use]
pub struct Reservation {
    holder: Arc<Holder>,
    amount: usize,
}

/// A [`Reservation`] that is waiting for its turn. Dropping it gives the turn up.
#[derive(Debug)]
#[must_use]
pub struct Reserving(oneshot::Receiver<Reservation>);

impl Budget {
    /// A budget of `capacity` units.
    pub fn new(capacity: usize) -> Self {
        Self(Arc::new(Mutex::new(BudgetState {
            capacity,
            used: 0,
            queues: Vec::new(),
        })))
    }

    /// Opens an account that may hold as much as stays free.
    pub fn account(&self) -> Account {
        self.account_with(Threshold {
            weight: 1,
            reserved: 0,
        })
    }

    /// Opens an account that may hold up to `threshold`.
    pub fn account_with(&self, threshold: Threshold) -> Account {
        Account(Holder::new(self, None, threshold))
    }

    /// Accounts for an amount that is in use already, even if that exceeds the budget.
    pub fn charge(&self, amount: usize) -> Reservation {
        self.0.lock().take(&self.account().0, amount)
    }

    /// How much there is in all.
    pub fn capacity(&self) -> usize {
        self.0.lock().capacity
    }

    /// How much is reserved.
    pub fn used(&self) -> usize {
        self.0.lock().used
    }
}

impl Account {
    /// Adds a user to the account.
    pub fn share(&self) -> Share {
        let account = &self.0;
        Share(Holder::new(
            &account.budget,
            Some(account.clone()),
            account.threshold,
        ))
    }

    /// Reserves `amount` if that is possible now.
    pub fn try_reserve(&self, amount: usize) -> Option<Reservation> {
        self.0.try_reserve(amount)
    }

    /// Reserves `amount` as soon as that is possible, in the order of asking.
    pub fn reserve(&self, amount: usize) -> Reserving {
        self.0.reserve(amount)
    }

    /// How much the account and its shares hold.
    pub fn used(&self) -> usize {
        self.0.used()
    }
}

impl Share {
    /// Reserves `amount` if that is possible now.
    pub fn try_reserve(&self, amount: usize) -> Option<Reservation> {
        self.0.try_reserve(amount)
    }

    /// Reserves `amount` as soon as that is possible. Later requests overtake this one only while
    /// this share is at its own limit.
    pub fn reserve(&self, amount: usize) -> Reserving {
        self.0.reserve(amount)
    }

    /// How much the share holds.
    pub fn used(&self) -> usize {
        self.0.used()
    }
}

impl Reservation {
    /// How much is reserved.
    pub fn amount(&self) -> usize {
        self.amount
    }

    /// Releases all but `amount`.
    pub fn shrink_to(&mut self, amount: usize) {
        let freed = self.amount.saturating_sub(amount);
        if freed == 0 {
            return;
        }
        self.amount = amount;
        let mut state = self.holder.budget.0.lock();
        state.used -= freed;
        for holder in self.holder.and_account() {
            holder.used.store(holder.used() - freed, Relaxed);
        }
        serve_waiters(state);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}

impl Future for Reserving {
    type Output = Reservation;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Reservation> {
        let granted = Pin::new(&mut self.0).poll(cx);
        granted.map(|granted| granted.expect("a waiter keeps its budget alive"))
    }
}

/// An account or a share.
#[derive(Debug)]
struct Holder {
    budget: Budget,
    /// The account that a share belongs to; `None` for an account.
    account: Option<Arc<Holder>>,
    /// The account's threshold.
    threshold: Threshold,
    /// Changes only under the budget's lock.
    used: AtomicUsize,
}

impl Holder {
    fn new(budget: &Budget, account: Option<Arc<Self>>, threshold: Threshold) -> Arc<Self> {
        Arc::new(Self {
            budget: budget.clone(),
            account,
            threshold,
            used: AtomicUsize::new(0),
        })
    }

    fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    fn account(self: &Arc<Self>) -> &Arc<Self> {
        self.account.as_ref().unwrap_or(self)
    }

    fn and_account(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.account.as_deref())
    }

    fn try_reserve(self: &Arc<Self>, amount: usize) -> Option<Reservation> {
        let mut state = self.budget.0.lock();
        let is_behind = state.queue_of(self).is_some_and(|queue| queue.is_held_up);
        let fits = !is_behind && state.obstacle(self, amount).is_none();
        fits.then(|| state.take(self, amount))
    }

    fn reserve(self: &Arc<Self>, amount: usize) -> Reserving {
        let (sender, receiver) = oneshot::channel();
        let mut state = self.budget.0.lock();
        if state.queue_of(self).is_none() {
            state.queues.push(Queue {
                account: self.account().clone(),
                waiters: VecDeque::new(),
                is_held_up: false,
            });
        }
        let waiters = &mut state.queue_of(self).expect("it was just added").waiters;
        // Before the queue grows, remove cancelled waiters: they pile up behind a waiter that a
        // stalled disk holds up.
        if waiters.len() == waiters.capacity() {
            waiters.retain(|waiter| !waiter.sender.is_closed());
            waiters.reserve(waiters.len());
        }
        waiters.push_back(Waiter {
            holder: self.clone(),
            amount,
            sender,
        });
        serve_waiters(state);
        Reserving(receiver)
    }
}

#[derive(Debug)]
struct BudgetState {
    capacity: usize,
    used: usize,
    /// One for each account that has waiters.
    queues: Vec<Queue>,
}

#[derive(Debug)]
struct Queue {
    account: Arc<Holder>,
    waiters: VecDeque<Waiter>,
    /// Whether a waiter is blocked by the account's limit. New requests must then queue behind it.
    is_held_up: bool,
}

#[derive(Debug)]
struct Waiter {
    holder: Arc<Holder>,
    amount: usize,
    sender: oneshot::Sender<Reservation>,
}

/// Whose limit a reservation would exceed.
#[derive(Clone, Copy)]
enum Obstacle {
    Account,
    Share,
}

impl BudgetState {
    fn queue_of(&mut self, holder: &Arc<Holder>) -> Option<&mut Queue> {
        let is_holders = |queue: &&mut Queue| Arc::ptr_eq(&queue.account, holder.account());
        self.queues.iter_mut().find(is_holders)
    }

    fn obstacle(&self, holder: &Arc<Holder>, amount: usize) -> Option<Obstacle> {
        let Threshold { weight, reserved } = holder.threshold;
        let free = self.capacity.saturating_sub(self.used + amount + reserved);
        let account_used = holder.account().used();
        let Some(margin) = free
            .saturating_mul(weight)
            .checked_sub(account_used + amount)
        else {
            return (account_used > 0).then_some(Obstacle::Account);
        };
        // Whatever the account takes also lowers its limit, so only a part of the margin is room.
        let is_greedy = holder.used() > 0 && (holder.used() + amount) * (weight + 1) > margin;
        (holder.account.is_some() && is_greedy).then_some(Obstacle::Share)
    }

    fn take(&mut self, holder: &Arc<Holder>, amount: usize) -> Reservation {
        self.used += amount;
        for holder in holder.and_account() {
            holder.used.store(holder.used() + amount, Relaxed);
        }
        let holder = holder.clone();
        Reservation { holder, amount }
    }
}

/// Gives every waiter whose turn has come its reservation.
fn serve_waiters(mut state: MutexGuard<'_, BudgetState>) {
    if state.queues.is_empty() {
        return;
    }
    let mut queues = std::mem::take(&mut state.queues);
    let mut granted = Vec::new();
    for queue in &mut queues {
        queue.is_held_up = false;
        let mut at = 0;
        while let Some(waiter) = queue.waiters.get(at).filter(|_| !queue.is_held_up) {
            let obstacle = state.obstacle(&waiter.holder, waiter.amount);
            match obstacle.filter(|_| !waiter.sender.is_closed()) {
                Some(Obstacle::Account) => queue.is_held_up = true,
                Some(Obstacle::Share) => at += 1,
                None => {
                    let waiter = queue.waiters.remove(at).expect("it was just seen");
                    if !waiter.sender.is_closed() {
                        granted.push((waiter.sender, state.take(&waiter.holder, waiter.amount)));
                    }
                }
            }
        }
    }
    queues.retain(|queue| !queue.waiters.is_empty());
    state.queues = queues;
    // Unlock first: if a waiter has gone, its reservation is dropped, and the drop takes the lock.
    drop(state);
    for (sender, reservation) in granted {
        _ = sender.send(reservation);
    }
}
