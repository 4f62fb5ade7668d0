//! Keeps each connection's [`Verdict`] until the exports change.
//!
//! A call takes only its own connection's lock. A reload empties every pass, so the next call of
//! each connection is judged afresh, and no idle connection keeps an old export's directory busy.
//!
//! A verdict that rests on addresses alone is made at once. The kernel and the name services are
//! asked on separate threads, so a name service that hangs holds up only those who need it.

use std::cell::Cell;
use std::sync::{Arc, Weak};
use std::time::Instant;

use flitfs_rpc::server::Peer;
use flitfs_runtime::Workers;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Cause, RETRY_INTERVAL, Verdict, check_local_user, port_of};
use crate::export::{Port, Table};
use crate::policy::{Deferred, System};

pub(crate) struct Gate {
    current: Mutex<Current>,
    replaced: Notify,
    /// Whether RDMA counts as a privileged port.
    trusts_rdma: bool,
    owner_lookups: Workers,
    name_lookups: Workers,
}

struct Current {
    table: Arc<Table>,
    passes: Vec<Weak<Pass>>,
}

/// One connection's standing.
pub(crate) struct Pass {
    pub(crate) peer: Peer,
    port: Port,
    held: Mutex<Option<Held>>,
    /// Held while the peer is judged, so that its calls share one lookup.
    judging: tokio::sync::Mutex<()>,
}

/// A verdict, and until when it holds.
type Held = (Arc<Verdict>, Option<Instant>);

impl Gate {
    pub(crate) fn new(table: Table, trusts_rdma: bool) -> Self {
        let (table, passes) = (Arc::new(table), Vec::new());
        Self {
            current: Mutex::new(Current { table, passes }),
            replaced: Notify::new(),
            trusts_rdma,
            owner_lookups: Workers::new("flitfs-owners", OWNER_THREADS_MAX),
            name_lookups: Workers::new("flitfs-names", NAME_THREADS_MAX),
        }
    }

    pub(crate) fn issue(&self, peer: Peer) -> Arc<Pass> {
        let pass = Arc::new(Pass {
            peer,
            port: port_of(&peer, self.trusts_rdma),
            held: Mutex::default(),
            judging: tokio::sync::Mutex::default(),
        });
        let passes = &mut self.current.lock().passes;
        if passes.len() == passes.capacity() {
            passes.retain(|pass| pass.strong_count() > 0);
            passes.reserve(passes.len());
        }
        passes.push(Arc::downgrade(&pass));
        pass
    }

    /// The verdict on `pass`. One that has expired stands until the name services have answered.
    pub(crate) async fn judge(&self, pass: &Arc<Pass>) -> Arc<Verdict> {
        let _judging = pass.judging.lock().await;
        loop {
            if let Some(verdict) = self.standing_verdict(pass) {
                return verdict;
            }
            let fresh = Arc::new(self.first_verdict(self.table(), pass).await);
            let current = self.current.lock();
            if Arc::ptr_eq(&current.table, &fresh.view.table) {
                *pass.held.lock() = Some((fresh.clone(), fresh.expires));
            }
        }
    }

    /// Waits for as long as the export with `tag`, or with `None` any export, is being opened again.
    /// Returns the verdict that holds by then.
    pub(crate) async fn await_reopening(
        &self,
        pass: &Arc<Pass>,
        mut verdict: Arc<Verdict>,
        tag: Option<u32>,
    ) -> Arc<Verdict> {
        while verdict.view.table.is_reopening(tag) {
            let replaced = self.replaced.notified();
            if Arc::ptr_eq(&self.table(), &verdict.view.table) {
                replaced.await;
            }
            verdict = self.judge(pass).await;
        }
        verdict
    }

    /// The table that is in force.
    pub(crate) fn table(&self) -> Arc<Table> {
        self.current.lock().table.clone()
    }

    /// Puts `table` in force for every call that has not yet begun.
    pub(crate) fn replace(&self, table: Table) {
        let mut current = self.current.lock();
        let old = std::mem::replace(&mut current.table, Arc::new(table));
        for pass in current.passes.iter().filter_map(Weak::upgrade) {
            *pass.held.lock() = None;
        }
        drop((current, old));
        self.replaced.notify_waiters();
    }

    /// The verdict that `pass` holds. If that has expired, this starts to renew it.
    fn standing_verdict(&self, pass: &Arc<Pass>) -> Option<Arc<Verdict>> {
        let mut held = pass.held.lock();
        let (verdict, until) = held.as_mut()?;
        if until.take_if(|until| Instant::now() >= *until).is_some() {
            let (pass, old) = (pass.clone(), verdict.clone());
            drop(self.name_lookups.run(move || pass.renew(&old)));
        }
        Some(verdict.clone())
    }

    /// Judges with what is known, and looks up only what that turns out to lack.
    async fn first_verdict(&self, table: Arc<Table>, pass: &Arc<Pass>) -> Verdict {
        let (peer, port) = (pass.peer, pass.port);
        let attempt = |user: Option<Result<(), Cause>>| {
            let (names, lacks_user) = (Deferred::default(), Cell::new(false));
            let check_user = || {
                lacks_user.set(user.is_none());
                user.unwrap_or(Err(Cause::UnknownUser))
            };
            let verdict = Verdict::new(table.clone(), peer.addr.ip(), port, &names, &check_user);
            (verdict, names.was_asked(), lacks_user.get())
        };
        match attempt(None) {
            (verdict, false, false) => verdict,
            (_, false, true) => {
                let user = self.owner_lookups.run(move || check_local_user(&peer));
                match attempt(Some(user.await)) {
                    (verdict, false, _) => verdict,
                    _ => self.look_up(table, pass).await,
                }
            }
            _ => self.look_up(table, pass).await,
        }
    }

    async fn look_up(&self, table: Arc<Table>, pass: &Arc<Pass>) -> Verdict {
        let pass = pass.clone();
        self.name_lookups.run(move || pass.look_up(table)).await
    }
}

impl Pass {
    /// The verdict, unless it is out of date.
    pub(crate) fn verdict(&self) -> Option<Arc<Verdict>> {
        let held = self.held.lock();
        let (verdict, until) = held.as_ref()?;
        let is_current = until.is_none_or(|until| Instant::now() < until);
        is_current.then(|| verdict.clone())
    }

    /// This waits for the name services.
    fn look_up(&self, table: Arc<Table>) -> Verdict {
        let check_user = || check_local_user(&self.peer);
        Verdict::new(table, self.peer.addr.ip(), self.port, &System, &check_user)
    }

    /// Replaces `old` with what the name services say now, unless a reload has done away with it.
    fn renew(&self, old: &Arc<Verdict>) {
        let fresh = self.look_up(old.view.table.clone());
        let mut held = self.held.lock();
        let Some((verdict, until)) = held.as_mut().filter(|(it, _)| Arc::ptr_eq(it, old)) else {
            return;
        };
        if fresh.is_unsure && !old.is_unsure {
            // A name service that is down takes nothing from a client that is at work.
            *until = Some(Instant::now() + RETRY_INTERVAL);
        } else {
            (*until, *verdict) = (fresh.expires, Arc::new(fresh));
        }
    }
}

const OWNER_THREADS_MAX: usize = 4;
const NAME_THREADS_MAX: usize = 64;
