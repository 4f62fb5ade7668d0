//! What the server holds for one of our files: an open, and perhaps locks.
//!
//! Each file has an open owner and a lock owner of its own, so none shares a stateid with another.
//! It is opened when a call first needs that. Whatever changes the server's state is done in the
//! owner's `turn`, and to its end, so that our record misses nothing.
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

use super::compound::{self, Answer, Compound};
use super::lease::{FORGETFUL, Lease};
use super::locks::Request;
use super::ranges::Ranges;
use super::session::Session;
use crate::Cause;
use crate::link::Backoff;
use crate::model::Handle;
use crate::task::lock;

/// A file's state on the server, which is given back when this is dropped.
#[derive(Default)]
pub(crate) struct Open {
    owner: OnceLock<Arc<Owner>>,
    was_read: AtomicBool,
}

/// The file that a call is about.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub(crate) handle: &'a Handle,
    pub(crate) open: &'a Open,
}

impl Open {
    pub(crate) fn check_locks(&self) -> Result<(), Cause> {
        let owner = self.owner.get();
        owner.map_or(Ok(()), |owner| owner.record().check_locks())
    }

    /// Whether this is the first use of the file. A short one is read in one call, with no open.
    pub(super) fn is_first_read(&self) -> bool {
        self.owner.get().is_none() && !self.was_read.swap(true, Ordering::Relaxed)
    }

    pub(super) fn owner(&self, lease: &Arc<Lease>) -> &Arc<Owner> {
        self.owner.get_or_init(|| {
            let id = lease.next_owner.fetch_add(1, Ordering::Relaxed);
            let owner = Arc::new(Owner {
                name: id.to_be_bytes(),
                lease: lease.clone(),
                turn: tokio::sync::Mutex::default(),
                record: Mutex::default(),
            });
            lock(&lease.owners).insert(id, Arc::downgrade(&owner));
            owner
        })
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        if let Some(owner) = self.owner.take() {
            let runtime = owner.lease.link.runtime.clone();
            runtime.spawn(owner.close());
        }
    }
}

impl fmt::Debug for Open {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Open").finish_non_exhaustive()
    }
}

pub(super) struct Owner {
    name: [u8; 8],
    pub(super) lease: Arc<Lease>,
    pub(super) turn: tokio::sync::Mutex<()>,
    record: Mutex<Record>,
}

/// What the server holds for an owner. Stateids have sequence number 0, for their latest.
#[derive(Default)]
pub(super) struct Record {
    pub(super) epoch: u64,
    /// Whether all of this is from an earlier epoch.
    needs_reclaim: bool,
    pub(super) open: Option<Held>,
    /// The access for which OPEN was denied. Each READ or WRITE is then judged by itself, which
    /// lets a file's owner through as version 3 does.
    refused: u32,
    pub(super) locks: Option<Stateid>,
    pub(super) ranges: Ranges,
    pub(super) has_lost_locks: bool,
    /// A LOCK that the server may or may not have granted.
    pub(super) unanswered: Option<Request>,
}

#[derive(Clone, Copy)]
pub(super) struct Held {
    pub(super) file: Handle,
    pub(super) stateid: Stateid,
    pub(super) access: u32,
}

impl Record {
    pub(super) fn check_locks(&self) -> Result<(), Cause> {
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

    pub(super) fn lose_locks(&mut self) {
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

impl Owner {
    pub(super) fn record(&self) -> MutexGuard<'_, Record> {
        lock(&self.record)
    }

    pub(super) fn name(&self) -> v4::StateOwner<'_> {
        v4::StateOwner {
            client: 0,
            owner: &self.name,
        }
    }

    pub(super) fn open_arguments<'a>(&'a self, access: u32, claim: Claim<'a>) -> v4::Open<'a> {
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
    pub(super) async fn stateid(
        self: &Arc<Self>,
        file: &Handle,
        access: u32,
    ) -> Result<Stateid, Cause> {
        for _ in 0..TRIES_MAX {
            if let Some(stateid) = self.record().stateid(access)? {
                return Ok(stateid);
            }
            let (this, file) = (self.clone(), *file);
            let open = async move {
                let _turn = this.turn.lock().await;
                let is_settled = this.record().stateid(access)?.is_some();
                match is_settled {
                    true => Ok(()),
                    false => this.open(file, access).await,
                }
            };
            match self.lease.link.see_through(open).await {
                Ok(()) | Err(Cause::Denied(_) | Cause::NotPermitted(_)) => {}
                Err(cause) => return Err(cause),
            }
        }
        Err(FORGETFUL)
    }

    /// Opens the file for `access` too. The caller has the turn.
    pub(super) async fn open(&self, file: Handle, access: u32) -> Result<(), Cause> {
        let open = self.open_arguments(access, Claim::Fh);
        let call = Compound::at(file).change(&open).expecting(OPEN_BYTES_MAX);
        let answer = self.lease.call(call).await?;
        let opened = answer.results()?.take::<v4::Open>();
        if let Err(Cause::Denied(_) | Cause::NotPermitted(_)) = opened {
            self.record().refused |= access;
        }
        self.note_open(answer.epoch, file, access, &opened?);
        Ok(())
    }

    pub(super) fn note_open(&self, epoch: u64, file: Handle, access: u32, opened: &v4::OpenOk) {
        let (mut record, stateid) = (self.record(), latest(opened.stateid));
        if epoch < record.epoch {
            return;
        }
        // Another stateid than before means that the server had dropped the old one.
        if !record.needs_reclaim && record.open.is_some_and(|open| open.stateid != stateid) {
            record.lose_open();
        }
        record.epoch = epoch;
        record.open = Some(Held {
            file,
            stateid,
            access: access | record.open.map_or(0, |open| open.access),
        });
        if let Delegation::Read { stateid, .. } | Delegation::Write { stateid, .. } =
            opened.delegation
        {
            let lease = self.lease.clone();
            let give_back = async move { drop(lease.return_delegation(file, stateid).await) };
            self.lease.link.runtime.spawn(give_back);
        }
    }

    /// Drops a stateid that the server disowned in `answer`, unless it has been replaced.
    pub(super) async fn forget(&self, stateid: Stateid, answer: &Answer<'_>) -> Result<(), Cause> {
        {
            let mut record = self.record();
            if answer.epoch < record.epoch {
                return Ok(());
            } else if record.open.is_some_and(|open| open.stateid == stateid) {
                record.lose_open();
            } else if record.locks.take_if(|locks| *locks == stateid).is_some() {
                record.lose_locks();
            } else {
                return Ok(());
            }
        }
        self.lease.free(stateid).await
    }

    /// Finds out what the server has revoked (RFC 8881 §8.5).
    pub(super) async fn test_state(&self) -> Result<(), Cause> {
        let held: Vec<_> = {
            let record = self.record();
            let open = record.open.map(|open| open.stateid);
            record.locks.into_iter().chain(open).collect()
        };
        if held.is_empty() {
            return Ok(());
        }
        let call = Compound::new().then(&v4::TestStateid(held.clone()));
        let answer = self.lease.call(call).await?;
        let verdicts = answer.results()?.take::<v4::TestStateid>()?;
        for (stateid, verdict) in held.into_iter().zip(verdicts) {
            if verdict.0.is_err_and(compound::disowns_state) {
                self.forget(stateid, &answer).await?;
            }
        }
        Ok(())
    }

    /// Takes note that the server has forgotten all. Only the same server can be asked for it back.
    pub(super) fn begin_epoch(&self, epoch: u64, is_same_server: bool) {
        let mut record = self.record();
        (record.epoch, record.needs_reclaim) = (epoch, true);
        if !is_same_server {
            record.lose_open();
        }
    }

    /// Reclaims the open and its locks. Returns `None` if the session breaks first.
    pub(super) async fn reclaim(&self, session: &Arc<Session>) -> Result<Option<()>, Cause> {
        let open = {
            let record = self.record();
            record.open.filter(|_| record.needs_reclaim)
        };
        if let Some(Held { file, access, .. }) = open {
            let open = self.open_arguments(access, Claim::Previous(v4::DelegationKind::None));
            let mut call = Compound::at(file).change(&open).expecting(OPEN_BYTES_MAX);
            let Some(answer) = self.lease.call_in(session, &mut call).await? else {
                return Ok(None);
            };
            match answer.results()?.take::<v4::Open>() {
                Ok(opened) => self.note_open(answer.epoch, file, access, &opened),
                Err(cause) => {
                    debug!("cannot reclaim an open: {cause}");
                    self.record().lose_open();
                }
            }
            if self.reclaim_locks(session).await?.is_none() {
                return Ok(None);
            }
        }
        self.record().needs_reclaim = false;
        Ok(Some(()))
    }

    /// Outlasts an outage, or the lease would keep the file's locks for as long as we run.
    pub(super) async fn close(self: Arc<Self>) {
        let mut backoff = Backoff::default();
        while let Err(cause) = self.give_back().await {
            if cause.kind() != ErrorKind::TimedOut || self.lease.is_ending.load(Ordering::Relaxed) {
                return debug!("the server may still have a file open for us: {cause}");
            }
            backoff.pause(Duration::MAX).await;
        }
    }

    async fn give_back(&self) -> Result<(), Cause> {
        let _turn = self.turn.lock().await;
        for _ in 0..TRIES_MAX {
            self.lease.link.check_alive()?;
            // A server may refuse to close a file that is locked.
            self.release(0..u64::MAX).await?;
            let Some(Held { file, stateid, .. }) = self.record().open else {
                return Ok(());
            };
            let close = v4::Close { seqid: 0, stateid };
            let answer = self.lease.call(Compound::at(file).change(&close)).await?;
            if answer.disowns_state() {
                self.forget(stateid, &answer).await?;
                continue;
            }
            let mut record = self.record();
            if answer.epoch >= record.epoch {
                record.lose_open();
                return answer.check();
            }
        }
        Err(FORGETFUL)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        lock(&self.lease.owners).remove(&u64::from_be_bytes(self.name));
    }
}

impl Lease {
    /// Gives back a delegation that the server granted unasked.
    pub(super) async fn return_delegation(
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

pub(super) fn latest(stateid: Stateid) -> Stateid {
    Stateid {
        seqid: 0,
        ..stateid
    }
}

/// How often one call may find that the server has just lost its state.
pub(super) const TRIES_MAX: usize = 8;
/// Room for a delegation, with the name in its access control entry.
pub(super) const OPEN_BYTES_MAX: usize = 512;
