//! Opening, reclaiming and closing files (RFC 8881 §9).
//!
//! Each open file has an open owner of its own, so no two share a stateid. OPEN is sent when a call
//! first needs a stateid. Every call that changes the server's state for an owner holds the owner's
//! `operation_lock`, and runs to completion, so that the [`OpenState`] misses no change.
//!
//! Recovery cannot take `operation_lock`, because its holder may be waiting for recovery. It moves
//! the `OpenState` to the new epoch instead. A reply from an older epoch is then not recorded, and
//! its call is made again.
//!
//! The client asks for no delegation. It caches nothing, so it would gain nothing, and a client
//! that was stopped or killed while it held a delegation would keep every writer waiting.

use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use flitfs_nfs::v4::{self, Claim, Delegation, Stateid, Status};
use parking_lot::{Mutex, MutexGuard};
use tracing::debug;

use super::open_state::{LockOwnerId, OpenState, ServerOpen, latest};
use super::{Lease, STATE_LOST_REPEATEDLY, TRIES_MAX};
use crate::Cause;
use crate::connection::Backoff;
use crate::credential::Credential;
use crate::model::Handle;
use crate::v4::Mount;
use crate::v4::compound::{self, Compound, CompoundReply};
use crate::v4::session::Session;

/// The NFSv4 state of an open file. It is empty until a call needs a stateid, and so always over
/// NFSv3. Dropping it closes the file in the background.
#[derive(Default)]
pub(crate) struct LazyOpen {
    pub(super) owner: OnceLock<Arc<OpenOwner>>,
    has_been_read: AtomicBool,
}

/// The open file that a call is about.
#[derive(Clone, Copy)]
pub(crate) struct OpenRef<'a> {
    pub(crate) handle: &'a Handle,
    pub(crate) open: &'a LazyOpen,
}

impl LazyOpen {
    /// Fails if a lock that was taken under this open has been lost.
    pub(crate) fn check_locks(&self) -> Result<(), Cause> {
        let owner = self.owner.get();
        owner.map_or(Ok(()), |owner| owner.state().check_locks())
    }

    /// Whether this READ is the first use of the file. It then goes with the anonymous stateid, so
    /// that a short file is read in one call, with no OPEN or CLOSE.
    pub(in crate::v4) fn is_first_read(&self) -> bool {
        self.owner.get().is_none() && !self.has_been_read.swap(true, Ordering::Relaxed)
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

impl Mount {
    /// The owner of `open`. The first use makes it, with this mount's credential.
    pub(in crate::v4) fn open_owner<'o>(&self, open: &'o LazyOpen) -> &'o Arc<OpenOwner> {
        open.owner.get_or_init(|| {
            let id = self.lease.next_owner.fetch_add(1, Ordering::Relaxed);
            let owner = Arc::new(OpenOwner {
                name: id.to_be_bytes(),
                lease: Arc::clone(&self.lease),
                credential: self.credential.clone(),
                operation_lock: tokio::sync::Mutex::default(),
                state: Mutex::new(OpenState::new()),
            });
            self.lease.owners.lock().insert(id, Arc::downgrade(&owner));
            owner
        })
    }
}

/// An open owner, which has at most one file open.
pub(in crate::v4) struct OpenOwner {
    pub(super) name: [u8; 8],
    pub(in crate::v4) lease: Arc<Lease>,
    /// The user who opens, locks, reclaims and closes the file.
    credential: Credential,
    /// Serializes OPEN, LOCK, LOCKU and CLOSE.
    pub(in crate::v4) operation_lock: tokio::sync::Mutex<()>,
    state: Mutex<OpenState>,
}

impl OpenOwner {
    pub(super) fn state(&self) -> MutexGuard<'_, OpenState> {
        self.state.lock()
    }

    /// Starts a call on `file` with this owner's credential.
    pub(in crate::v4) fn compound_at(&self, file: Handle) -> Compound {
        Compound::at(file).with_credential(&self.credential)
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
            owner: v4::StateOwner {
                client: 0,
                owner: &self.name,
            },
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
            if let Some(stateid) = self.state().io_stateid(access)? {
                return Ok(stateid);
            }
            let open = self.clone().open_unless_open(*file, access);
            match self.lease.connection.run_to_completion(open).await {
                Ok(()) | Err(Cause::Denied(_) | Cause::NotPermitted(_)) => {}
                Err(cause) => return Err(cause),
            }
        }
        Err(STATE_LOST_REPEATEDLY)
    }

    async fn open_unless_open(self: Arc<Self>, file: Handle, access: u32) -> Result<(), Cause> {
        let _guard = self.operation_lock.lock().await;
        if self.state().io_stateid(access)?.is_some() {
            return Ok(());
        }
        self.open(file, access).await
    }

    /// Opens the file, or upgrades the open to include `access`. The caller holds `operation_lock`.
    pub(super) async fn open(&self, file: Handle, access: u32) -> Result<(), Cause> {
        let open = self.open_arguments(access, Claim::Fh);
        let call = self.compound_at(file).then_once(&open);
        let answer = self.lease.call(call.expecting(OPEN_BYTES_MAX)).await?;
        let opened = answer.results()?.take::<v4::Open>();
        if let Err(Cause::Denied(_) | Cause::NotPermitted(_)) = opened {
            self.state().denied_access |= access;
        }
        self.record_open(answer.epoch, file, access, &opened?);
        Ok(())
    }

    /// Records the results of an OPEN, and returns any delegation that came with them.
    pub(in crate::v4) fn record_open(
        &self,
        epoch: u64,
        file: Handle,
        access: u32,
        opened: &v4::OpenOk,
    ) {
        let stateid = latest(opened.stateid);
        let mut state = self.state();
        if epoch < state.epoch {
            return;
        }
        // An upgrade keeps the stateid, so a new one means that the server had dropped the old
        // open.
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

    /// Drops a stateid that the server rejected in `answer`, unless recovery has replaced it since.
    pub(in crate::v4) async fn forget(
        &self,
        stateid: Stateid,
        answer: &CompoundReply<'_>,
    ) -> Result<(), Cause> {
        let was_in_use = {
            let mut state = self.state();
            answer.epoch >= state.epoch && state.lose(stateid)
        };
        if was_in_use {
            self.lease.free_stateid(stateid).await?;
        }
        Ok(())
    }

    /// Finds out which of this owner's stateids the server has revoked (RFC 8881 §8.5).
    pub(super) async fn test_stateids(&self) -> Result<(), Cause> {
        let held = self.state().stateids();
        if held.is_empty() {
            return Ok(());
        }
        let call = Compound::new().then(&v4::TestStateid(held.clone()));
        let call = call.expecting(held.len() * size_of::<u32>());
        let answer = self.lease.call(call).await?;
        let statuses = answer.results()?.take::<v4::TestStateid>()?;
        for (stateid, status) in held.into_iter().zip(statuses) {
            if status.0.is_err_and(compound::rejects_stateid) {
                self.forget(stateid, &answer).await?;
            }
        }
        Ok(())
    }

    /// Records that the server has lost all of the client's state. That can be reclaimed only from
    /// a server with the same scope as before (RFC 8881 §2.10.4).
    pub(super) fn begin_epoch(&self, epoch: u64, is_same_server: bool) {
        let mut state = self.state();
        state.epoch = epoch;
        state.needs_reclaim = true;
        if !is_same_server {
            state.lose_open();
        }
    }

    /// Reclaims the open and its locks. Returns `None` if the session breaks first.
    pub(super) async fn reclaim(&self, session: &Arc<Session>) -> Result<Option<()>, Cause> {
        let open = {
            let state = self.state();
            state.open.filter(|_| state.needs_reclaim)
        };
        if let Some(ServerOpen { file, access, .. }) = open {
            let open = self.open_arguments(access, Claim::Previous(v4::DelegationKind::None));
            let call = self.compound_at(file).then_once(&open);
            let mut call = call.expecting(OPEN_BYTES_MAX);
            let Some(answer) = self.lease.call_in(session, &mut call).await? else {
                return Ok(None);
            };
            match answer.results()?.take::<v4::Open>() {
                Ok(opened) => self.record_open(answer.epoch, file, access, &opened),
                Err(cause) => {
                    debug!("cannot reclaim an open: {cause}");
                    self.state().lose_open();
                }
            }
            for owner in self.lock_owners() {
                if self.reclaim_locks(owner, session).await?.is_none() {
                    return Ok(None);
                }
            }
        }
        self.state().needs_reclaim = false;
        Ok(Some(()))
    }

    /// Releases every lock, and closes the file.
    pub(super) async fn close(self: Arc<Self>) {
        if let Err(cause) = self.retry_through_outage(|| self.try_close()).await {
            debug!("the server may still have a file open for us: {cause}");
        }
    }

    /// Repeats `release` for as long as it times out. If the client gave up instead, its renewals
    /// of the lease would keep the locks alive for as long as it runs.
    pub(super) async fn retry_through_outage<F>(&self, release: impl Fn() -> F) -> Result<(), Cause>
    where
        F: Future<Output = Result<(), Cause>>,
    {
        let mut backoff = Backoff::default();
        while let Err(cause) = release().await {
            if cause.kind() != ErrorKind::TimedOut || self.lease.is_ending.load(Ordering::Relaxed) {
                return Err(cause);
            }
            backoff.pause(Duration::MAX).await;
        }
        Ok(())
    }

    async fn try_close(&self) -> Result<(), Cause> {
        let _guard = self.operation_lock.lock().await;
        for _ in 0..TRIES_MAX {
            self.lease.connection.check_alive()?;
            // A server may refuse to close a file that is locked.
            for owner in self.lock_owners() {
                self.release(owner, 0..u64::MAX).await?;
            }
            let Some(ServerOpen { file, stateid, .. }) = self.state().open else {
                return Ok(());
            };
            let close = v4::Close { seqid: 0, stateid };
            let call = self.compound_at(file).then_once(&close);
            let answer = self.lease.call(call).await?;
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

    fn lock_owners(&self) -> Vec<LockOwnerId> {
        self.state().lock_owners.keys().copied().collect()
    }
}

impl Drop for OpenOwner {
    fn drop(&mut self) {
        let id = u64::from_be_bytes(self.name);
        self.lease.owners.lock().remove(&id);
    }
}

impl Lease {
    /// Returns a delegation that the server granted unasked.
    pub(super) async fn return_delegation(
        self: &Arc<Self>,
        file: Handle,
        stateid: Stateid,
    ) -> Result<(), Cause> {
        let call = Compound::at(file).then_once(&v4::DelegReturn(stateid));
        match self.call(call).await?.status {
            None => debug!("returned a delegation"),
            Some(Status::BAD_STATEID) => {}
            // The delegation is revoked, or its file is gone.
            Some(_) => self.free_stateid(stateid).await?,
        }
        Ok(())
    }

    /// Lets the server forget a stateid that it has revoked, or that has no locks left.
    pub(super) async fn free_stateid(self: &Arc<Self>, stateid: Stateid) -> Result<(), Cause> {
        let call = Compound::new().then_once(&v4::FreeStateid(stateid));
        self.call(call).await.map(drop)
    }
}

/// Room for the results of OPEN with a delegation, whose access control entry holds a name.
pub(in crate::v4) const OPEN_BYTES_MAX: usize = 512;
