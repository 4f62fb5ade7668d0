//! Jobs: the closures that make a call's blocking system calls, away from the event loop.
//!
//! Everything that can block is a method of [`JobContext`], which exists only inside a job.

use std::cell::RefCell;
use std::ops::Deref;
use std::sync::Arc;

use flitfs_runtime::{Job, Reservation, Workers, is_in_brief_job};

use super::credentials::Impersonation;
use super::disk::Queue;
use super::group_commit::Outcome;
use super::inode::Inode;
use super::node::LocalNode;
use super::pending_flush::{self, PendingFlush, PendingFlushes};
use super::volume::Volume;
use super::{LocalCore, LocalFs};
use crate::{Caller, Context, Result};

/// The file system and the caller, as a job sees them.
pub(super) struct JobContext<'a> {
    core: &'a LocalCore,
    pub(super) caller: Caller<'a>,
    pending: RefCell<PendingFlushes>,
    descriptors: RefCell<Option<Reservation>>,
}

/// How likely a job is to wait, on a local file system.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Waits {
    /// The job may [run on the loop's thread](Workers::run_brief), so it must not switch identity.
    Seldom,
    Often,
}

impl LocalFs {
    /// Runs `work`, which changes nothing, on the read queue of the disk that holds `node`.
    pub(super) fn read_job<T: Send + 'static>(
        &self,
        cx: &Context,
        node: &LocalNode,
        waits: Waits,
        work: impl FnOnce(&JobContext, &LocalNode) -> Result<T> + Send + 'static,
    ) -> impl Future<Output = Result<T>> + Send {
        let volume = &node.inode.volume;
        let node = node.clone();
        let work = move |job: &JobContext| work(job, &node);
        self.submit(cx, &volume.disk.reads, waits.on(volume), work)
    }

    /// Runs `work` on the change queue of the disk that holds `node`.
    pub(super) fn change_job<T: Send + 'static>(
        &self,
        cx: &Context,
        node: &LocalNode,
        waits: Waits,
        work: impl FnOnce(&JobContext, &LocalNode) -> Result<T> + Send + 'static,
    ) -> impl Future<Output = Result<T>> + Send {
        let volume = &node.inode.volume;
        let node = node.clone();
        let work = move |job: &JobContext| work(job, &node);
        cx.note_change();
        self.submit(cx, &volume.disk.changes, waits.on(volume), work)
    }

    /// Like [`Self::change_job`], for `work` that [leaves flushes](JobContext::flush_later). They
    /// are made even if `work` fails, and their failure is the call's.
    pub(super) async fn durable_job<T: Send + 'static>(
        &self,
        cx: &Context<'_>,
        node: &LocalNode,
        waits: Waits,
        work: impl FnOnce(&JobContext, &LocalNode) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let volume = &node.inode.volume;
        let _change = volume.disk.group_commit.begin_change();
        let is_brief = waits == Waits::Seldom
            && volume.kind.is_well_behaved()
            && !self.core.credentials.switches_for(cx.caller);
        let job = self.change_job(cx, node, Waits::seldom_if(is_brief), |job, node| {
            let outcome = work(job, node);
            Ok((outcome, job.flush_or_postpone(&node.inode.volume)?))
        });
        let (outcome, postponed) = job.await?;
        if let Some(pending) = postponed {
            let common = if pending.suit_group_commit(volume) {
                pending_flush::join_group_commit(volume).await
            } else {
                Outcome::Skipped
            };
            let core = self.core.clone();
            let waits = Waits::seldom_if(matches!(common, Outcome::Flushed { .. }));
            let finish = move || pending.finish(&core.durability, common);
            let flush = waits.submit(&volume.disk.changes.workers, finish);
            flush.await?;
        }
        outcome
    }

    /// Reserves the descriptors that a job may need, and then runs `work`, so that a change cannot
    /// run out of them halfway. This cannot deadlock: only jobs hold these descriptors, and a job
    /// never waits for more.
    pub(super) async fn submit<T: Send + 'static>(
        &self,
        cx: &Context<'_>,
        queue: &Queue,
        waits: Waits,
        work: impl FnOnce(&JobContext) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let descriptors = queue.reserve().await;
        let Caller { uid, gid, groups } = cx.caller;
        let core = self.core.clone();
        let groups = Box::<[u32]>::from(groups);
        let job = waits.submit(&queue.workers, move || {
            let caller = Caller {
                uid,
                gid,
                groups: &groups,
            };
            let job = JobContext {
                core: &core,
                caller,
                pending: RefCell::default(),
                descriptors: RefCell::new(Some(descriptors)),
            };
            let outcome = work(&job);
            assert!(
                job.pending.borrow().is_empty(),
                "only a durable job may leave flushes"
            );
            outcome
        });
        job.await
    }
}

impl JobContext<'_> {
    /// Takes on the identity of the caller, if the server can.
    pub(super) fn act_as_caller(&self) -> Result<Option<Impersonation<'_>>> {
        self.credentials.act_as(self.caller)
    }

    /// Has a change flushed before the call ends. Only a [`LocalFs::durable_job`] may do this.
    pub(super) fn flush_later(&self, flush: PendingFlush) {
        self.pending.borrow_mut().push(flush);
    }

    /// Like [`Self::flush_later`], for closing a large file that has lost a name.
    pub(super) fn close_later(&self, file: Arc<Inode>) {
        self.pending.borrow_mut().close_removed(file);
    }

    /// Makes the pending flushes, unless that is better not done on this thread.
    fn flush_or_postpone(&self, volume: &Volume) -> Result<Option<PendingFlushes>> {
        let mut pending = self.pending.take();
        if pending.suit_group_commit(volume) || pending.may_wait() && is_in_brief_job() {
            pending.keep(self.descriptors.take().expect("a job ends only once"));
            return Ok(Some(pending));
        }
        pending.run(&self.durability).map(|()| None)
    }
}

impl Deref for JobContext<'_> {
    type Target = LocalCore;

    fn deref(&self) -> &LocalCore {
        self.core
    }
}

impl Waits {
    pub(super) fn seldom_if(condition: bool) -> Self {
        if condition { Self::Seldom } else { Self::Often }
    }

    /// On FUSE and network file systems, every call waits.
    pub(super) fn on(self, volume: &Volume) -> Self {
        Self::seldom_if(self == Self::Seldom && !volume.kind.is_remote())
    }

    pub(super) fn submit<T: Send + 'static>(
        self,
        workers: &Workers,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Job<T> {
        match self {
            Self::Seldom => workers.run_brief(work),
            Self::Often => workers.run(work),
        }
    }
}
