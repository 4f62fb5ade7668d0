//! What the server holds for one of our files: an open, and perhaps locks.
//!
//! Each file has an open owner and a lock owner of its own, so none shares a stateid with another.
//! It is opened when a call first needs that. Whatever changes the server's state is done in the
//! owner's `turn`, and to its end, so that our state misses nothing.
//!
//! No delegation is wanted. Nothing is cached, so it would gain us nothing, and a client that was
//! stopped or killed while it held one would keep every writer waiting.
//!
//! Recovery cannot wait for a turn, since whoever has it may be waiting for recovery. It moves the
//! record to the new epoch instead, and an answer that was given in an older one is then not
//! recorded: its call is made again.

use std::fmt;
use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::Duration;

use flitfs_nfs::v4::{self, Claim, Delegation, Stateid, Status};
use tracing::{debug, warn};

use super::locks::LockRequest;
use super::{Lease, STATE_LOST_REPEATEDLY};
use crate::Cause;
use crate::connection::Backoff;
use crate::model::Handle;
use crate::task::lock;
use crate::v4::compound::{self, Compound, CompoundReply};
use crate::v4::ranges::Ranges;
use crate::v4::session::Session;

/// A file's state on the server, which is given back when this is dropped.
#[derive(Default)]
pub(crate) struct LazyOpen {
    owner: OnceLock<Arc<OpenOwner>>,
    has_been_read: AtomicBool,
}

/// The file that a call is about.
#[derive(Clone, Copy)]
pub(crate) struct OpenRef<'a> {
    pub(crate) handle: &'a Handle,
    pub(crate) open: &'a LazyOpen,
}

impl LazyOpen {
    pub(crate) fn check_locks(&self) -> Result<(), Cause> {
        let owner = self.owner.get();
        owner.map_or(Ok(()), |owner| owner.state().check_locks())
    }

    /// Whether this is the first use of the file. A short one is read in one call, with no open.
    pub(in crate::v4) fn is_first_read(&self) -> bool {
        self.owner.get().is_none() && !self.has_been_read.swap(true, Ordering::Relaxed)
    }

    pub(in crate::v4) fn owner(&self, lease: &Arc<Lease>) -> &Arc<OpenOwner> {
        self.owner.get_or_init(|| {
            let id = lease.next_owner.fetch_add(1, Ordering::Relaxed);
            let owner = Arc::new(OpenOwner {
                name: id.to_be_bytes(),
                lease: lease.clone(),
                operation_lock: tokio::sync::Mutex::default(),
                state: Mutex::default(),
            });
            lock(&lease.owners).insert(id, Arc::downgrade(&owner));
            owner
        })
    }
}

impl Drop for LazyOpen {
    fn drop(&mut self) {
        if let Some(owner) = self.owner.take() {
            let runtime = owner.lease.connection.runtime.clone();
            runtime.spawn(owner.close());
        }
    }
}

impl fmt::Debug for LazyOpen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LazyOpen").finish_non_exhaustive()
    }
}

pub(in crate::v4) struct OpenOwner {
    name: [u8; 8],
    pub(in crate::v4) lease: Arc<Lease>,
    pub(in crate::v4) operation_lock: tokio::sync::Mutex<()>,
    state: Mutex<OpenState>,
}

/// What the server holds for an owner. Stateids have sequence number 0, for their latest.
#[derive(Default)]
pub(in crate::v4) struct OpenState {
    pub(in crate::v4) epoch: u64,
    /// Whether all of this is from an earlier epoch.
    needs_reclaim: bool,
    pub(in crate::v4) open: Option<ServerOpen>,
    /// The access for which OPEN was denied. Each READ or WRITE is then judged by itself, which
    /// lets a file's owner through as version 3 does.
    refused: u32,
    pub(in crate::v4) locks: Option<Stateid>,
    pub(in crate::v4) ranges: Ranges,
    pub(in crate::v4) has_lost_locks: bool,
    /// A LOCK that the server may or may not have granted.
    pub(in crate::v4) unanswered: Option<LockRequest>,
}

#[derive(Clone, Copy)]
pub(in crate::v4) struct ServerOpen {
    pub(in crate::v4) file: Handle,
    pub(in crate::v4) stateid: Stateid,
    pub(in crate::v4) access: u32,
}

impl OpenState {
    pub(in crate::v4) fn check_locks(&self) -> Result<(), Cause> {
        match self.has_lost_locks {
            true => Err(Cause::LockLost),
            false => Ok(()),
        }
    }

    /// What to read or write with. Under the locks' stateid, that fails if they are gone.
    fn stateid(&self, access: u32) -> Result<Option<Stateid>, Cause> {
        self.check_locks()?;
        Ok(match self.open {
            Some(open) if open.access & access != 0 => Some(self.locks.unwrap_or(open.stateid)),
            _ => (self.refused & access != 0).then_some(Stateid::ANONYMOUS),
        })
    }

    pub(in crate::v4) fn lose_locks(&mut self) {
        if !std::mem::take(&mut self.ranges).is_empty() {
            warn!("the server no longer holds a lock of ours");
            self.has_lost_locks = true;
        }
    }

    fn lose_open(&mut self) {
        (self.open, self.locks) = (None, None);
        self.lose_locks();
    }
}

impl OpenOwner {
    pub(in crate::v4) fn state(&self) -> MutexGuard<'_, OpenState> {
        lock(&self.state)
    }

    pub(in crate::v4) fn name(&self) -> v4::StateOwner<'_> {
        v4::StateOwner {
            client: 0,
            owner: &self.name,
        }
    }

    pub(in crate::v4) fn open_arguments<'a>(
        &'a self,
        access: u32,
        claim: Claim<'a>,
    ) -> v4::Open<'a> {
        v4::Open {
            seqid: 0,
            access: access | v4::Open::WANT_NO_DELEG,
            deny: 0,
            owner: self.name(),
            create: None,
            claim,
        }
    }

    /// The stateid for a READ or WRITE. It opens the file if need be.
    pub(in crate::v4) async fn stateid(
        self: &Arc<Self>,
        file: &Handle,
        access: u32,
    ) -> Result<Stateid, Cause> {
        for _ in 0..TRIES_MAX {
            if let Some(stateid) = self.state().stateid(access)? {
                return Ok(stateid);
            }
            let (this, file) = (self.clone(), *file);
            let open = async move {
                let _guard = this.operation_lock.lock().await;
                let is_settled = this.state().stateid(access)?.is_some();
                match is_settled {
                    true => Ok(()),
                    false => this.open(file, access).await,
                }
            };
            match self.lease.connection.run_to_completion(open).await {
                Ok(()) | Err(Cause::Denied(_) | Cause::NotPermitted(_)) => {}
                Err(cause) => return Err(cause),
            }
        }
        Err(STATE_LOST_REPEATEDLY)
    }

    /// Opens the file for `access` too. The caller has the turn.
    pub(in crate::v4) async fn open(&self, file: Handle, access: u32) -> Result<(), Cause> {
        let open = self.open_arguments(access, Claim::Fh);
        let call = Compound::at(file).change(&open).expecting(OPEN_BYTES_MAX);
        let answer = self.lease.call(call).await?;
        let opened = answer.results()?.take::<v4::Open>();
        if let Err(Cause::Denied(_) | Cause::NotPermitted(_)) = opened {
            self.state().refused |= access;
        }
        self.note_open(answer.epoch, file, access, &opened?);
        Ok(())
    }

    pub(in crate::v4) fn note_open(
        &self,
        epoch: u64,
        file: Handle,
        access: u32,
        opened: &v4::OpenOk,
    ) {
        let (mut state, stateid) = (self.state(), latest(opened.stateid));
        if epoch < state.epoch {
            return;
        }
        // Another stateid than before means that the server had dropped the old one.
        if !state.needs_reclaim && state.open.is_some_and(|open| open.stateid != stateid) {
            state.lose_open();
        }
        state.epoch = epoch;
        state.open = Some(ServerOpen {
            file,
            stateid,
            access: access | state.open.map_or(0, |open| open.access),
        });
        if let Delegation::Read { stateid, .. } | Delegation::Write { stateid, .. } =
            opened.delegation
        {
            let lease = self.lease.clone();
            let delegreturn = async move { drop(lease.return_delegation(file, stateid).await) };
            self.lease.connection.runtime.spawn(delegreturn);
        }
    }

    /// Drops a stateid that the server disowned in `answer`, unless it has been replaced.
    pub(in crate::v4) async fn forget(
        &self,
        stateid: Stateid,
        answer: &CompoundReply<'_>,
    ) -> Result<(), Cause> {
        {
            let mut state = self.state();
            if answer.epoch < state.epoch {
                return Ok(());
            } else if state.open.is_some_and(|open| open.stateid == stateid) {
                state.lose_open();
            } else if state.locks.take_if(|locks| *locks == stateid).is_some() {
                state.lose_locks();
            } else {
                return Ok(());
            }
        }
        self.lease.free(stateid).await
    }

    /// Finds out what the server has revoked (RFC 8881 §8.5).
    pub(in crate::v4) async fn test_state(&self) -> Result<(), Cause> {
        let held: Vec<_> = {
            let state = self.state();
            let open = state.open.map(|open| open.stateid);
            state.locks.into_iter().chain(open).collect()
        };
        if held.is_empty() {
            return Ok(());
        }
        let call = Compound::new().then(&v4::TestStateid(held.clone()));
        let answer = self.lease.call(call).await?;
        let verdicts = answer.results()?.take::<v4::TestStateid>()?;
        for (stateid, verdict) in held.into_iter().zip(verdicts) {
            if verdict.0.is_err_and(compound::rejects_stateid) {
                self.forget(stateid, &answer).await?;
            }
        }
        Ok(())
    }

    /// Takes note that the server has forgotten all. Only the same server can be asked for it back.
    pub(in crate::v4) fn begin_epoch(&self, epoch: u64, is_same_server: bool) {
        let mut state = self.state();
        (state.epoch, state.needs_reclaim) = (epoch, true);
        if !is_same_server {
            state.lose_open();
        }
    }

    /// Reclaims the open and its locks. Returns `None` if the session breaks first.
    pub(in crate::v4) async fn reclaim(&self, session: &Arc<Session>) -> Result<Option<()>, Cause> {
        let open = {
            let state = self.state();
            state.open.filter(|_| state.needs_reclaim)
        };
        if let Some(ServerOpen { file, access, .. }) = open {
            let open = self.open_arguments(access, Claim::Previous(v4::DelegationKind::None));
            let mut call = Compound::at(file).change(&open).expecting(OPEN_BYTES_MAX);
            let Some(answer) = self.lease.call_in(session, &mut call).await? else {
                return Ok(None);
            };
            match answer.results()?.take::<v4::Open>() {
                Ok(opened) => self.note_open(answer.epoch, file, access, &opened),
                Err(cause) => {
                    debug!("cannot reclaim an open: {cause}");
                    self.state().lose_open();
                }
            }
            if self.reclaim_locks(session).await?.is_none() {
                return Ok(None);
            }
        }
        self.state().needs_reclaim = false;
        Ok(Some(()))
    }

    /// Outlasts an outage, or the lease would keep the file's locks for as long as we run.
    pub(in crate::v4) async fn close(self: Arc<Self>) {
        let mut backoff = Backoff::default();
        while let Err(cause) = self.try_close().await {
            if cause.kind() != ErrorKind::TimedOut || self.lease.is_ending.load(Ordering::Relaxed) {
                return debug!("the server may still have a file open for us: {cause}");
            }
            backoff.pause(Duration::MAX).await;
        }
    }

    async fn try_close(&self) -> Result<(), Cause> {
        let _guard = self.operation_lock.lock().await;
        for _ in 0..TRIES_MAX {
            self.lease.connection.check_alive()?;
            // A server may refuse to close a file that is locked.
            self.release(0..u64::MAX).await?;
            let Some(ServerOpen { file, stateid, .. }) = self.state().open else {
                return Ok(());
            };
            let close = v4::Close { seqid: 0, stateid };
            let answer = self.lease.call(Compound::at(file).change(&close)).await?;
            if answer.rejects_stateid() {
                self.forget(stateid, &answer).await?;
                continue;
            }
            let mut state = self.state();
            if answer.epoch >= state.epoch {
                state.lose_open();
                return answer.check();
            }
        }
        Err(STATE_LOST_REPEATEDLY)
    }
}

impl Drop for OpenOwner {
    fn drop(&mut self) {
        lock(&self.lease.owners).remove(&u64::from_be_bytes(self.name));
    }
}

impl Lease {
    /// Gives back a delegation that the server granted unasked.
    pub(in crate::v4) async fn return_delegation(
        self: &Arc<Self>,
        file: Handle,
        stateid: Stateid,
    ) -> Result<(), Cause> {
        let call = Compound::at(file).change(&v4::DelegReturn(stateid));
        match self.call(call).await?.status {
            None => debug!("returned a delegation"),
            Some(Status::BAD_STATEID) => {}
            // It is revoked, or its file is gone.
            Some(_) => self.free(stateid).await?,
        }
        Ok(())
    }

    /// Lets the server forget state that it has revoked.
    async fn free(self: &Arc<Self>, stateid: Stateid) -> Result<(), Cause> {
        let call = Compound::new().change(&v4::FreeStateid(stateid));
        self.call(call).await.map(drop)
    }
}

pub(in crate::v4) fn latest(stateid: Stateid) -> Stateid {
    Stateid {
        seqid: 0,
        ..stateid
    }
}

/// How often one call may find that the server has just lost its state.
pub(in crate::v4) const TRIES_MAX: usize = 8;
/// Room for a delegation, with the name in its access control entry.
pub(in crate::v4) const OPEN_BYTES_MAX: usize = 512;
