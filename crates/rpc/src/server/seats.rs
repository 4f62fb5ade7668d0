//! Counts a server's connections, and tells them when it stops.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use flitfs_rdma::Provider;
use tokio::sync::oneshot;

use super::Limits;
use crate::Transport;

pub(super) struct Seats {
    limits: Limits,
    taken: Mutex<Taken>,
    emptied: Condvar,
}

#[derive(Default)]
struct Taken {
    /// Dropping one tells its connection to finish. Each has its own, as it is polled every batch.
    notices: HashMap<u64, oneshot::Sender<()>>,
    next_number: u64,
    connections: usize,
    descriptors: usize,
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

impl Seats {
    pub(super) fn new(limits: Limits) -> Arc<Self> {
        Arc::new(Self {
            limits,
            taken: Mutex::default(),
            emptied: Condvar::new(),
        })
    }

    pub(super) fn take(self: &Arc<Self>, transport: Transport) -> Result<Seat, NoSeat> {
        let descriptors = match transport {
            Transport::Rdma(Provider::Roce | Provider::Opa) => 0,
            // One for the connection manager's events, and one for completions.
            Transport::Rdma(Provider::Verbs) => 2,
            _ => 1,
        };
        let mut taken = self.lock();
        if taken.is_closed {
            return Err(NoSeat::Closed);
        } else if taken.connections >= self.limits.connections {
            return Err(NoSeat::Connections(self.limits.connections));
        } else if taken.descriptors + descriptors > self.limits.descriptors {
            return Err(NoSeat::Descriptors(self.limits.descriptors));
        }
        let ((sender, notice), number) = (oneshot::channel(), taken.next_number);
        taken.notices.insert(number, sender);
        taken.next_number += 1;
        taken.connections += 1;
        taken.descriptors += descriptors;
        Ok(Seat {
            seats: self.clone(),
            number,
            descriptors,
            notice,
        })
    }

    /// Gives every connection notice, and waits until all have ended or their time is up.
    pub(super) fn clear(&self) {
        let mut taken = self.lock();
        taken.is_closed = true;
        taken.notices.clear();
        let are_left = |taken: &mut Taken| taken.connections > 0;
        drop((self.emptied).wait_timeout_while(taken, self.limits.drain, are_left));
    }

    fn lock(&self) -> MutexGuard<'_, Taken> {
        self.taken.lock().expect("no panic under this lock")
    }
}

/// One connection's place, until it is dropped.
pub(super) struct Seat {
    seats: Arc<Seats>,
    number: u64,
    descriptors: usize,
    notice: oneshot::Receiver<()>,
}

impl Seat {
    /// Completes when the server is stopping. It must not be awaited again after that.
    pub(super) async fn notice(&mut self) {
        let _ = (&mut self.notice).await;
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut taken = self.seats.lock();
        taken.notices.remove(&self.number);
        taken.connections -= 1;
        taken.descriptors -= self.descriptors;
        if taken.connections == 0 {
            self.seats.emptied.notify_all();
        }
    }
}
