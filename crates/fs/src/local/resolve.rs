//! The jobs that find a file, each on the threads of the file system that it may wait for.

use std::sync::Arc;

use flitfs_runtime::descriptors;

use super::blocking::{Blocking, Waits};
use super::export::Found;
use super::inode::Inode;
use super::node::LocalNode;
use super::search::Scope;
use super::widening::{Mark, Widening};
use super::{LocalFs, cached, fd, volume};
use crate::name::NameBuf;
use crate::{Attributes, Context, Entry, Error, FileId, Result};

impl LocalFs {
    pub(super) async fn resolve_in_job(&self, cx: &Context<'_>, id: FileId) -> Result<LocalNode> {
        let top = &self.inner.export.root.volume;
        let (queue, is_remote) = match volume::id_in(&id).ok_or(Error::Stale)? {
            volume if volume == top.id => (top.disk.reads.clone(), top.kind.is_remote()),
            volume => self.inner.export.queues.of_volume(volume),
        };
        let (mark, may_refuse) = (self.inner.widening.mark(), !cx.has_changed());
        let known = self.submit(cx, &queue, Waits::seldom_if(!is_remote), move |job| {
            let found = job.export.resolve_known(&id)?;
            found
                .map(|found| job.node(found, mark, may_refuse))
                .transpose()
        });
        if let Some(node) = known.await? {
            return Ok(node);
        }
        let search = move |job: &Blocking| job.node(job.export.search(&id)?, mark, may_refuse);
        self.submit(cx, &queue, Waits::Often, search).await
    }

    /// Finishes a lookup that has met a mount point.
    pub(super) async fn enter_mount(
        &self,
        cx: &Context<'_>,
        dir: LocalNode,
        name: NameBuf,
    ) -> Result<Entry> {
        let place = volume::mount_place(&dir.inode.id, name.as_name().as_bytes());
        let queue = self.inner.export.queues.provisional(place);
        let lookup = move |job: &Blocking| job.entry(&dir, name.as_name(), Scope::AllMounts);
        self.submit(cx, &queue, Waits::Often, lookup).await
    }
}

impl Blocking<'_> {
    /// A call keeps its node while it waits. So if the cache had no room for the file, its
    /// descriptors count against its disk, where calls that pile up can use up only that disk's.
    /// A call that has changed something cannot be told to try later, and is never refused.
    fn node(&self, found: Found, mark: Mark, may_refuse: bool) -> Result<LocalNode> {
        let inode = &found.0;
        if inode.reservation().get().is_none() {
            let reserved = match inode.volume.disk.uncached.try_reserve(inode.descriptors()) {
                Some(reserved) => reserved,
                None if may_refuse => return Err(Error::TryLater),
                None => descriptors().charge(inode.descriptors()),
            };
            _ = inode.reservation().set(reserved);
        }
        self.widening.settle(found, mark).map(LocalNode::from)
    }
}

/// The present attributes of a pinned file.
pub(super) async fn attributes(widening: &Arc<Widening>, inode: &Arc<Inode>) -> Result<Attributes> {
    if let Some(attributes) = cached::attributes(widening, inode) {
        return Ok(attributes);
    }
    let (widening, inode, volume) = (widening.clone(), inode.clone(), &inode.volume);
    let job = Waits::Seldom
        .on(volume)
        .submit(&volume.disk.reads.workers, move || {
            let (_, stat) = widening.unseen(|| Ok((inode.clone(), fd::stat(&*inode)?)))?;
            Ok(inode.attributes(&stat))
        });
    job.await
}
