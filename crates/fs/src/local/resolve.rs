//! The jobs that find a file, each on the threads of the file system that it may wait for.

use std::ops::ControlFlow::{Break, Continue};
use std::sync::Arc;
use std::time::Duration;

use flitfs_runtime::{Account, Reservation, descriptors, is_event_loop};
use tokio::time::timeout;

use super::inode::{Found, Inode};
use super::job::{JobContext, Waits};
use super::node::LocalNode;
use super::owner_override::{OverrideSeq, OwnerOverride};
use super::search::Scope;
use super::{LocalFs, cached, fd, volume};
use crate::name::NameBuf;
use crate::{Attributes, Context, Entry, Error, FileId, Result};

enum Resolved {
    Node(LocalNode),
    /// The file was found but released, because this account has no descriptors for it.
    NoDescriptors(Account),
}

impl LocalFs {
    /// Resolves an id that is not cached. Calls may hold one file while they wait for the
    /// descriptors of another, which could deadlock, so the wait has a timeout. Off an event loop
    /// there are no timers, and the call does not wait.
    pub(super) async fn resolve_in_job(&self, cx: &Context<'_>, id: FileId) -> Result<LocalNode> {
        let overdraw = || descriptors().charge(NODE_DESCRIPTORS);
        // A call that has changed something cannot be told to try later.
        let mut reserved = cx.has_changed().then(overdraw);
        loop {
            let account = match self.find(cx, id, reserved).await? {
                Resolved::Node(node) => return Ok(node),
                Resolved::NoDescriptors(_) if !is_event_loop() => return Err(Error::TryLater),
                Resolved::NoDescriptors(account) => account,
            };
            let waiting = timeout(DESCRIPTOR_WAIT_MAX, account.reserve(NODE_DESCRIPTORS));
            reserved = Some(waiting.await.map_err(|_| Error::TryLater)?);
        }
    }

    async fn find(
        &self,
        cx: &Context<'_>,
        id: FileId,
        reserved: Option<Reservation>,
    ) -> Result<Resolved> {
        let top = &self.core.export.root.volume;
        let (queue, is_remote) = match volume::id_in(&id).ok_or(Error::Stale)? {
            volume if volume == top.id => (top.disk.reads.clone(), top.kind.is_remote()),
            volume => self.core.export.queues.of_volume(volume),
        };
        let sequence = self.core.owner_override.sequence();
        let known = self.submit(cx, &queue, Waits::seldom_if(!is_remote), move |job| {
            Ok(match job.export.resolve_known(&id)? {
                Some(found) => Break(job.node(found, sequence, reserved)?),
                None => Continue(reserved),
            })
        });
        let reserved = match known.await? {
            Break(resolved) => return Ok(resolved),
            Continue(reserved) => reserved,
        };
        let search = move |job: &JobContext| job.node(job.export.search(&id)?, sequence, reserved);
        self.submit(cx, &queue, Waits::Often, search).await
    }

    /// Finishes a lookup that has met a mount point.
    pub(super) async fn enter_mount(
        &self,
        cx: &Context<'_>,
        dir: LocalNode,
        name: NameBuf,
    ) -> Result<Entry> {
        let point_digest = volume::mount_point_digest(&dir.inode.id, name.as_name().as_bytes());
        let queue = self.core.export.queues.provisional(point_digest);
        let lookup = move |job: &JobContext| {
            let (inode, stat) = job.pin_child(&dir, name.as_name(), Scope::AllMounts)?;
            Ok(inode.entry(&stat))
        };
        self.submit(cx, &queue, Waits::Often, lookup).await
    }
}

impl JobContext<'_> {
    /// Makes the node of a found file. A call keeps its node while it waits, so if the cache had no
    /// room for the file, its descriptors are charged to its disk. Calls that pile up on one disk
    /// can then use up only that disk's share.
    fn node(
        &self,
        found: Found,
        sequence: OverrideSeq,
        reserved: Option<Reservation>,
    ) -> Result<Resolved> {
        let inode = &found.0;
        if inode.reservation().get().is_none() {
            let account = &inode.volume.disk.uncached;
            let Some(reserved) = reserved.or_else(|| account.try_reserve(inode.descriptors()))
            else {
                return Ok(Resolved::NoDescriptors(account.clone()));
            };
            _ = inode.reservation().set(reserved);
        }
        Ok(Resolved::Node(
            self.owner_override
                .reread_if_overridden(found, sequence)?
                .into(),
        ))
    }
}

/// The present attributes of a pinned file.
pub(super) async fn attributes(
    owner_override: &Arc<OwnerOverride>,
    inode: &Arc<Inode>,
) -> Result<Attributes> {
    if let Some(attributes) = cached::attributes(owner_override, inode) {
        return Ok(attributes);
    }
    let volume = &inode.volume;
    let owner_override = owner_override.clone();
    let inode = inode.clone();
    let job = Waits::Seldom
        .on(volume)
        .submit(&volume.disk.reads.workers, move || {
            let (_, stat) =
                owner_override.with_real_mode(|| Ok((inode.clone(), fd::stat(&*inode)?)))?;
            Ok(inode.attributes(&stat))
        });
    job.await
}

/// The most descriptors that [one file](Inode::descriptors) takes.
const NODE_DESCRIPTORS: usize = 2;
const DESCRIPTOR_WAIT_MAX: Duration = Duration::from_secs(2);
