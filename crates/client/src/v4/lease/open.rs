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
//! The client asks for a delegation only if its caller does. It caches nothing itself, and a client
//! that is stopped or killed while it holds a delegation keeps every writer waiting.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use flitfs_nfs::v4::{self, Claim, Delegation, Stateid};
use futures_util::FutureExt;
use parking_lot::{Mutex, MutexGuard};
use tracing::debug;

use super::delegation::HeldDelegation;
use super::open_state::{LockOwnerId, OpenState, ServerOpen, latest};
use super::{Lease, STATE_LOST_REPEATEDLY};
use crate::credential::Credential;
use crate::model::Handle;
use crate::v4::Mount;
use crate::v4::compound::{self, Compound, CompoundReply};
use crate::v4::delegations::{Checkpoint, Grant};
use crate::v4::session::Session;
use crate::{Cause, Metadata};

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

    /// Like [`Self::check_locks`], after a call that relied on the locks.
    ///
    /// A call has one stateid, so the server cannot fail it for the loss of a second owner's locks.
    /// But it then says in SEQUENCE that it has revoked something.
    pub(in crate::v4) async fn check_locks_after(
        &self,
        answer: &CompoundReply<'_>,
    ) -> Result<(), Cause> {
        if answer.reports_revocation {
            return self.confirm_locks().await;
        }
        self.check_locks()
    }

    /// Like [`Self::check_locks`], but asks the server if any locks are held.
    pub(crate) async fn confirm_locks(&self) -> Result<(), Cause> {
        if let Some(owner) = self.owner.get().filter(|it| it.state().has_locks()) {
            // Boxed, since the call is rare and would enlarge the future of every read and write.
            // Hiding its type also keeps callers within the compiler's recursion limit.
            owner.test_stateids().boxed().await?;
        }
        self.check_locks()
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

/// What came with an OPEN.
pub(crate) struct OpenResult {
    /// The user's rights and the file's attributes, unless asking for them failed.
    pub(crate) found: Option<(u32, Metadata)>,
    pub(crate) delegation: Option<HeldDelegation>,
}

impl Mount {
    /// Opens the file for `access`, and asks which of the `rights` the user has. Returns `None`,
    /// without a call, if no OPEN is needed.
    pub(crate) async fn open_now(
        &self,
        file: OpenRef<'_>,
        access: u32,
        rights: u32,
        wants_delegation: bool,
    ) -> Result<Option<OpenResult>, Cause> {
        let mut checkpoint = None;
        if wants_delegation
            && access == v4::Open::READ
            && !self.connection().rpc.is_server_away()
            && self.lease.session().await?.has_backchannel
        {
            checkpoint = self.lease.delegations().checkpoint();
        }
        let owner = self.open_owner(file.open).clone();
        let held = owner.state().open.map_or(0, |open| open.access);
        if held & access == access && checkpoint.is_none() {
            return Ok(None);
        }
        let open = owner.open_and_inspect(*file.handle, access, rights, checkpoint);
        self.lease.change_state(open).await.map(Some)
    }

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
        for () in self.lease.tries() {
            if let Some(stateid) = self.state().io_stateid(access)? {
                return Ok(stateid);
            }
            let open = self.clone().open_unless_open(*file, access);
            match self.lease.change_state(open).await {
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
        let opened = opened?;
        self.record_open(answer.epoch, file, access, &opened);
        self.decline_delegation(answer.epoch, file, &opened);
        Ok(())
    }

    /// Sends OPEN, ACCESS and GETATTR. With a `checkpoint`, it asks for a read delegation.
    async fn open_and_inspect(
        self: Arc<Self>,
        file: Handle,
        access: u32,
        rights: u32,
        checkpoint: Option<Checkpoint>,
    ) -> Result<OpenResult, Cause> {
        let _guard = self.operation_lock.lock().await;
        let mut open = self.open_arguments(access, Claim::Fh);
        if checkpoint.is_some() {
            open.access = access | v4::Open::WANT_READ_DELEG;
        }
        let call = self.compound_at(file).then_once(&open);
        let call = call.expecting(OPEN_BYTES_MAX).then_access_getattr(rights);
        let answer = self.lease.call(call).await?;
        let mut results = answer.results()?;
        let opened = results.take::<v4::Open>()?;
        self.record_open(answer.epoch, file, access, &opened);
        let delegation = match (opened.delegation, checkpoint) {
            (
                Delegation::Read {
                    stateid,
                    recall: false,
                    ..
                },
                Some(checkpoint),
            ) => self
                .lease
                .hold(self.grant(answer.epoch, file, stateid), checkpoint),
            _ => {
                self.decline_delegation(answer.epoch, file, &opened);
                None
            }
        };
        let found = results.take_access_metadata().ok();
        Ok(OpenResult { found, delegation })
    }

    /// Records the results of an OPEN.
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
    }

    /// Returns any delegation that came with an OPEN.
    pub(in crate::v4) fn decline_delegation(&self, epoch: u64, file: Handle, opened: &v4::OpenOk) {
        if let Delegation::Read { stateid, .. } | Delegation::Write { stateid, .. } =
            opened.delegation
        {
            // If there is no room to record it, it is returned when the server recalls it.
            self.lease
                .delegations()
                .recall(self.grant(epoch, file, stateid));
        }
    }

    fn grant(&self, epoch: u64, file: Handle, stateid: Stateid) -> Grant {
        Grant {
            file,
            stateid,
            epoch,
            credential: Some(self.credential.clone()),
        }
    }

    pub(in crate::v4) fn has_stateid(&self, stateid: Stateid) -> bool {
        self.state().stateids().contains(&stateid)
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
            self.lease.free_stateid(stateid).boxed().await?;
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
                Ok(opened) => {
                    self.record_open(answer.epoch, file, access, &opened);
                    self.decline_delegation(answer.epoch, file, &opened);
                }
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
        if let Err(cause) = self.lease.retry_through_outage(|| self.try_close()).await {
            debug!("the server may still have a file open for us: {cause}");
        }
    }

    async fn try_close(&self) -> Result<(), Cause> {
        let _guard = self.operation_lock.lock().await;
        for () in self.lease.tries() {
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
    /// Lets the server forget a stateid that it has revoked, or that has no locks left.
    pub(super) async fn free_stateid(self: &Arc<Self>, stateid: Stateid) -> Result<(), Cause> {
        let call = Compound::new().then_once(&v4::FreeStateid(stateid));
        self.call(call).await.map(drop)
    }
}

/// Room for the results of OPEN with a delegation, whose access control entry holds a name.
pub(in crate::v4) const OPEN_BYTES_MAX: usize = 512;
