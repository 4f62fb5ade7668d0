//! Counts a server's connections, and tells them when it stops.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use flitfs_rdma::Provider;
use flitfs_runtime::{Account, Reservation, descriptors};
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use crate::Transport;

pub(super) struct Seats {
    connections_max: usize,
    descriptors_max: usize,
    /// Whether a newcomer takes the place of the oldest connection when all are taken.
    evicts: bool,
    descriptors: Account,
    taken: Mutex<Taken>,
    emptied: Condvar,
}

#[derive(Default)]
struct Taken {
    /// Oldest first. Each connection has its own, as it is polled every batch.
    notices: BTreeMap<u64, oneshot::Sender<Notice>>,
    next_number: u64,
    connections: usize,
    is_closed: bool,
}

/// Why there is no seat.
#[derive(Debug, thiserror::Error)]
pub(super) enum NoSeat {
    #[error("{0} are open already")]
    Connections(usize),
    #[error("connections hold all {0} descriptors that they may; raise `ulimit -n`")]
    Descriptors(usize),
    #[error("the server is stopping")]
    Closed,
}

/// Why a connection has to give its seat up.
#[derive(Clone, Copy)]
pub(super) enum Notice {
    Stopping,
    Evicted,
}

impl Seats {
    pub(super) fn new(connections_max: usize, descriptors_max: usize) -> Arc<Self> {
        Self::with(connections_max, descriptors_max, false)
    }

    pub(super) fn evicting(connections_max: NonZeroUsize) -> Arc<Self> {
        Self::with(connections_max.get(), usize::MAX, true)
    }

    fn with(connections_max: usize, descriptors_max: usize, evicts: bool) -> Arc<Self> {
        Arc::new(Self {
            connections_max,
            descriptors_max,
            evicts,
            descriptors: descriptors().account(),
            taken: Mutex::default(),
            emptied: Condvar::new(),
        })
    }

    pub(super) fn take(self: &Arc<Self>, transport: Transport) -> Result<Seat, NoSeat> {
        let count = match transport {
            Transport::Rdma(Provider::Roce | Provider::Opa) => 0,
            // One for the connection manager's events, and one for completions.
            Transport::Rdma(Provider::Verbs) => 2,
            _ => 1,
        };
        let mut taken = self.taken.lock();
        if taken.is_closed {
            return Err(NoSeat::Closed);
        }
        let descriptors = self.reserve_descriptors(count);
        if !self.evicts && taken.connections >= self.connections_max {
            return Err(NoSeat::Connections(self.connections_max));
        }
        if self.evicts
            && (taken.notices.len() >= self.connections_max || descriptors.is_err())
            && let Some((_, oldest)) = taken.notices.pop_first()
        {
            _ = oldest.send(Notice::Evicted);
        }
        let _descriptors = descriptors?;
        let ((sender, receiver), number) = (oneshot::channel(), taken.next_number);
        taken.notices.insert(number, sender);
        taken.next_number += 1;
        taken.connections += 1;
        Ok(Seat {
            seats: self.clone(),
            number,
            _descriptors,
            receiver,
        })
    }

    fn reserve_descriptors(&self, count: usize) -> Result<Option<Reservation>, NoSeat> {
        if count == 0 {
            return Ok(None);
        }
        let used = self.descriptors.used();
        let reservation = self.descriptors.try_reserve(count);
        let allowed = reservation.filter(|_| used + count <= self.descriptors_max);
        allowed.map(Some).ok_or(NoSeat::Descriptors(used))
    }

    /// Gives every connection notice, and waits until all have ended or `timeout` has passed.
    pub(super) fn clear(&self, timeout: Duration) {
        let mut taken = self.taken.lock();
        taken.is_closed = true;
        taken.notices.clear();
        let are_left = |taken: &mut Taken| taken.connections > 0;
        self.emptied.wait_while_for(&mut taken, are_left, timeout);
    }
}

/// One connection's place, until it is dropped.
pub(super) struct Seat {
    seats: Arc<Seats>,
    number: u64,
    _descriptors: Option<Reservation>,
    receiver: oneshot::Receiver<Notice>,
}

impl Seat {
    /// Completes when the connection is to end. After an eviction it must not be awaited again.
    pub(super) async fn notice(&mut self) -> Notice {
        if self.receiver.is_terminated() {
            return Notice::Stopping;
        }
        (&mut self.receiver).await.unwrap_or(Notice::Stopping)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut taken = self.seats.taken.lock();
        taken.notices.remove(&self.number);
        taken.connections -= 1;
        if taken.connections == 0 {
            self.seats.emptied.notify_all();
        }
    }
}
