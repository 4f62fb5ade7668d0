//! Keeps each connection's [`Verdict`] until the exports change.
//!
//! A call takes only its own connection's lock. A reload empties every pass, so the next call of
//! each connection is judged afresh, and no idle connection keeps an old export's directory busy.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Instant;

use flitfs_rpc::server::Peer;

use super::{RETRY_INTERVAL, Verdict, port_of};
use crate::export::Table;
use crate::policy::System;

pub(crate) struct Gate<F> {
    current: Mutex<Current<F>>,
    replaced: Condvar,
    /// Whether RDMA counts as a privileged port.
    trusts_rdma: bool,
}

struct Current<F> {
    table: Arc<Table<F>>,
    passes: Vec<Weak<Pass<F>>>,
}

/// One connection's standing.
pub(crate) struct Pass<F> {
    pub(crate) peer: Peer,
    held: Mutex<Option<Held<F>>>,
    /// Held while the peer is judged, so that its calls share one lookup.
    judging: Mutex<()>,
}

/// A verdict, and until when it holds.
type Held<F> = (Arc<Verdict<F>>, Option<Instant>);

impl<F> Gate<F> {
    pub(crate) fn new(table: Table<F>, trusts_rdma: bool) -> Self {
        let (table, passes) = (Arc::new(table), Vec::new());
        Self {
            current: Mutex::new(Current { table, passes }),
            replaced: Condvar::new(),
            trusts_rdma,
        }
    }

    pub(crate) fn issue(&self, peer: Peer) -> Arc<Pass<F>> {
        let pass = Arc::new(Pass {
            peer,
            held: Mutex::default(),
            judging: Mutex::default(),
        });
        let passes = &mut lock(&self.current).passes;
        if passes.len() == passes.capacity() {
            passes.retain(|pass| pass.strong_count() > 0);
            passes.reserve(passes.len());
        }
        passes.push(Arc::downgrade(&pass));
        pass
    }

    /// The verdict on `pass`. This may wait for the name services, unless [`Pass::verdict`] has one.
    pub(crate) fn judge(&self, pass: &Pass<F>) -> Arc<Verdict<F>> {
        let _judging = lock(&pass.judging);
        loop {
            if let Some(verdict) = pass.verdict() {
                return verdict;
            }
            let table = self.await_table();
            let port = port_of(&pass.peer, self.trusts_rdma);
            let fresh = Arc::new(Verdict::new(table, &pass.peer, port, &System));
            let current = lock(&self.current);
            if Arc::ptr_eq(&current.table, &fresh.view.table) {
                let mut held = lock(&pass.held);
                *held = Some(match held.take() {
                    // A name service that is down takes nothing from a client that is at work.
                    Some((old, _)) if fresh.is_unsure && !old.is_unsure => {
                        (old, Some(Instant::now() + RETRY_INTERVAL))
                    }
                    _ => (fresh.clone(), fresh.expires),
                });
            }
        }
    }

    fn await_table(&self) -> Arc<Table<F>> {
        let is_interim = |current: &mut Current<F>| current.table.is_interim;
        let waited = self.replaced.wait_while(lock(&self.current), is_interim);
        waited.unwrap_or_else(PoisonError::into_inner).table.clone()
    }

    /// Puts `table` in force for every call that has not yet begun.
    pub(crate) fn replace(&self, table: Table<F>) {
        let mut current = lock(&self.current);
        let old = std::mem::replace(&mut current.table, Arc::new(table));
        for pass in current.passes.iter().filter_map(Weak::upgrade) {
            *lock(&pass.held) = None;
        }
        self.replaced.notify_all();
        // Closing a back end takes time.
        drop(current);
        drop(old);
    }
}

impl<F> Pass<F> {
    /// The verdict, unless it is out of date.
    pub(crate) fn verdict(&self) -> Option<Arc<Verdict<F>>> {
        let held = lock(&self.held);
        let (verdict, until) = held.as_ref()?;
        (until.is_none_or(|until| Instant::now() < until)).then(|| verdict.clone())
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
