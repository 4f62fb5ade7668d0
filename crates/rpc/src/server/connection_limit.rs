//! Limits a server's connections, and tells them when they must close.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use flitfs_rdma::Provider;
use flitfs_runtime::{Account, Reservation, descriptors};
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use crate::Transport;

pub(super) struct ConnectionLimit {
    connections_max: usize,
    descriptors_max: usize,
    /// Whether a new connection evicts the oldest when the limit is reached.
    evicts: bool,
    descriptors: Account,
    open: Mutex<OpenConnections>,
    emptied: Condvar,
}

#[derive(Default)]
struct OpenConnections {
    /// Tells each connection to close, the oldest first. Each has a channel of its own because it
    /// polls that in every batch.
    close_senders: BTreeMap<u64, oneshot::Sender<CloseReason>>,
    next_number: u64,
    connections: usize,
    is_closed: bool,
}

/// Why a connection gets no permit.
#[derive(Debug, thiserror::Error)]
pub(super) enum PermitError {
    #[error("{0} are open already")]
    Connections(usize),
    #[error("connections hold all {0} descriptors that they may; raise `ulimit -n`")]
    Descriptors(usize),
    #[error("the server is stopping")]
    Closed,
}

/// Why a connection must close.
#[derive(Clone, Copy)]
pub(super) enum CloseReason {
    Stopping,
    Evicted,
}

impl ConnectionLimit {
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
            open: Mutex::default(),
            emptied: Condvar::new(),
        })
    }

    pub(super) fn take(
        self: &Arc<Self>,
        transport: Transport,
    ) -> Result<ConnectionPermit, PermitError> {
        // Count the connection's descriptors. Connections over UDP share their listener's socket.
        let count = match transport {
            Transport::Rdma(Provider::Roce | Provider::Opa) => 0,
            // One for the connection manager's events, and one for completions.
            Transport::Rdma(Provider::Verbs) => 2,
            _ => 1,
        };
        let mut open = self.open.lock();
        if open.is_closed {
            return Err(PermitError::Closed);
        }
        let descriptors = self.reserve_descriptors(count);
        if !self.evicts && open.connections >= self.connections_max {
            return Err(PermitError::Connections(self.connections_max));
        }
        if self.evicts
            && (open.close_senders.len() >= self.connections_max || descriptors.is_err())
            && let Some((_, oldest)) = open.close_senders.pop_first()
        {
            _ = oldest.send(CloseReason::Evicted);
        }
        let _descriptors = descriptors?;
        let (sender, receiver) = oneshot::channel();
        let number = open.next_number;
        open.close_senders.insert(number, sender);
        open.next_number += 1;
        open.connections += 1;
        Ok(ConnectionPermit {
            connection_limit: self.clone(),
            number,
            _descriptors,
            receiver,
        })
    }

    fn reserve_descriptors(&self, count: usize) -> Result<Option<Reservation>, PermitError> {
        if count == 0 {
            return Ok(None);
        }
        let used = self.descriptors.used();
        let reservation = self.descriptors.try_reserve(count);
        let allowed = reservation.filter(|_| used + count <= self.descriptors_max);
        allowed.map(Some).ok_or(PermitError::Descriptors(used))
    }

    /// Tells every connection to close, and waits until all have ended or `timeout` has passed.
    pub(super) fn clear(&self, timeout: Duration) {
        let mut open = self.open.lock();
        open.is_closed = true;
        open.close_senders.clear();
        let are_left = |open: &mut OpenConnections| open.connections > 0;
        self.emptied.wait_while_for(&mut open, are_left, timeout);
    }
}

/// Counts one connection against the limit, until it is dropped.
pub(super) struct ConnectionPermit {
    connection_limit: Arc<ConnectionLimit>,
    number: u64,
    _descriptors: Option<Reservation>,
    receiver: oneshot::Receiver<CloseReason>,
}

impl ConnectionPermit {
    /// Completes when the connection is to end. After an eviction it must not be awaited again.
    pub(super) async fn close_requested(&mut self) -> CloseReason {
        if self.receiver.is_terminated() {
            return CloseReason::Stopping;
        }
        (&mut self.receiver).await.unwrap_or(CloseReason::Stopping)
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        let mut open = self.connection_limit.open.lock();
        open.close_senders.remove(&self.number);
        open.connections -= 1;
        if open.connections == 0 {
            self.connection_limit.emptied.notify_all();
        }
    }
}
