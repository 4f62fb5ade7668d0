//! Keeps each connection's [`Verdict`] until the exports change.
//!
//! A call takes only its own connection's lock. A reload empties every pass, so the next call of
//! each connection is judged afresh, and no idle connection keeps an old export's directory busy.
//!
//! A verdict that rests on addresses alone is made at once. The kernel and the name services are
//! asked on separate threads, so a name service that hangs holds up only those who need it.

use std::cell::Cell;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use flitfs_rpc::server::Peer;
use flitfs_runtime::Workers;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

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

    /// The verdict on `pass`.
    pub(crate) async fn judge(&self, pass: &Arc<Pass>) -> Arc<Verdict> {
        let _judging = pass.judging.lock().await;
        self.renew_if_expired(pass).await;
        loop {
            if let Some((verdict, _)) = &*pass.held.lock() {
                return verdict.clone();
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

    /// Looks at the same table, mostly without touching anything that connections share.
    pub(crate) fn with_table<T>(&self, pass: &Pass, look: impl FnOnce(&Table) -> T) -> T {
        if let Some((verdict, _)) = &*pass.held.lock() {
            return look(&verdict.view.table);
        }
        look(&self.table())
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

    /// An expired verdict may be days old, so calls wait for the new one. If the name services are
    /// slow, it stands until they have answered.
    async fn renew_if_expired(&self, pass: &Arc<Pass>) {
        let held = pass.held.lock().clone();
        let Some((old, _)) = held.filter(|(_, until)| has_passed(*until)) else {
            return;
        };
        let own = pass.clone();
        let renewal = self.name_lookups.run(move || own.renew(&old));
        if timeout(RENEWAL_WAIT, renewal).await.is_err()
            && let Some((_, until)) = &mut *pass.held.lock()
            && has_passed(*until)
        {
            *until = None;
        }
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
        (!has_passed(*until)).then(|| verdict.clone())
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

fn has_passed(until: Option<Instant>) -> bool {
    until.is_some_and(|until| Instant::now() >= until)
}

const RENEWAL_WAIT: Duration = Duration::from_secs(3);
const OWNER_THREADS_MAX: usize = 4;
const NAME_THREADS_MAX: usize = 64;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::tests::{addr, export, gate, roce};
    use crate::policy::tests::rule;

    #[tokio::test]
    async fn an_expired_verdict_admits_no_further_call() {
        let [member, former] = ["192.0.2.1:5000", "192.0.2.2:5000"].map(addr);
        let gate = gate(vec![export("/a", rule(member.ip().into(), true))]);
        let admitted = gate.judge(&gate.issue(roce(member))).await;
        assert!(admitted.denial.is_none());
        let pass = gate.issue(roce(former));
        *pass.held.lock() = Some((admitted, Some(Instant::now())));
        assert!(gate.judge(&pass).await.denial.is_some());
    }
}
