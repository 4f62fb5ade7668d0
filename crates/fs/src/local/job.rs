//! Jobs: the closures that make a call's blocking system calls, away from the event loop.
//!
//! Everything that can block is a method of [`JobContext`], which exists only inside a job.

use std::ops::Deref;

use flitfs_runtime::{Job, Workers};

use super::credentials::Impersonation;
use super::disk::Queue;
use super::node::LocalNode;
use super::volume::Volume;
use super::{LocalCore, LocalFs};
use crate::{Caller, Context, Result};

/// The file system and the caller, as a job sees them.
pub(super) struct JobContext<'a> {
    core: &'a LocalCore,
    pub(super) caller: Caller<'a>,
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
            let _descriptors = descriptors;
            let caller = Caller {
                uid,
                gid,
                groups: &groups,
            };
            work(&JobContext {
                core: &core,
                caller,
            })
        });
        job.await
    }
}

impl JobContext<'_> {
    /// Takes on the identity of the caller, if the server can.
    pub(super) fn act_as_caller(&self) -> Result<Option<Impersonation<'_>>> {
        self.credentials.act_as(self.caller)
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
