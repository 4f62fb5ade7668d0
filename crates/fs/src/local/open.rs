//! Files that clients hold open.
//!
//! Each open has an [`Inode`] of its own, outside the cache, whose descriptor lasts as long as the
//! open. So the ordinary code for reads and writes serves it, and closing it leaves no descriptor
//! behind that would keep a program from running or a lease from being taken.

use std::sync::Arc;

use flitfs_runtime::{BoxFuture, Reservation};
use rustix::fs::OFlags;

use super::inode::{Inode, OpenDescription};
use super::job::JobContext;
use super::lock_leases::LockLeases;
use super::node::LocalNode;
use super::owner_override::OwnerOverride;
use super::resolve;
use crate::{Access, Attributes, Context, OpenFile, Result};

pub(super) struct LocalOpen {
    inode: Arc<Inode>,
    owner_override: Arc<OwnerOverride>,
    lock_leases: Arc<LockLeases>,
}

impl JobContext<'_> {
    /// Opens a file for a client. If `is_prepared`, the caller has reserved the descriptors
    /// already, and passes that reservation to [`LocalOpen::keep`] afterwards.
    pub(super) fn open_for_client(
        &self,
        node: &LocalNode,
        access: Access,
        is_prepared: bool,
    ) -> Result<LocalOpen> {
        self.ensure_kernel_allows_open(node, access)?;
        if access.write {
            self.ensure_may_write(node)?;
        }
        if access.read || !access.write {
            self.ensure_may_read(node)?;
        }
        let flags = match (access.read, access.write) {
            (_, false) => OFlags::RDONLY,
            (false, true) => OFlags::WRONLY,
            (true, true) => OFlags::RDWR,
        };
        let reserved = if is_prepared {
            None
        } else {
            Some(self.reserve(node, DESCRIPTORS)?)
        };
        // Take over a cached writable descriptor: the one that created the file can write whatever
        // the mode is.
        let suits = |opened: &mut OpenDescription| access.write && opened.allows(flags);
        let opened = match node.inode.close_if(suits) {
            Some(opened) => opened,
            None => self.open_or_share(node, flags)?,
        };
        let inode = Arc::new(node.inode.duplicate(opened)?);
        self.lock_leases.add_open(&inode);
        let open = LocalOpen {
            inode,
            owner_override: self.owner_override.clone(),
            lock_leases: self.lock_leases.clone(),
        };
        if let Some(reserved) = reserved {
            open.keep(reserved);
        }
        Ok(open)
    }

    /// Reserves descriptors for an open or a lock holder. The job is on the disk of `node`.
    pub(super) fn reserve(&self, node: &LocalNode, amount: usize) -> Result<Reservation> {
        let evict = || self.export.cache.empty(&node.inode.volume.disk);
        self.quota.reserve(amount, evict)
    }
}

impl LocalOpen {
    /// Keeps `reserved` until the descriptors are closed.
    pub(super) fn keep(&self, reserved: Reservation) {
        _ = self.inode.reservation().set(reserved);
    }
}

impl Drop for LocalOpen {
    fn drop(&mut self) {
        self.lock_leases.remove_open(&self.inode);
    }
}

impl OpenFile<LocalNode> for LocalOpen {
    fn resolve<'a>(
        &'a self,
        _: &'a Context<'a>,
        granted: Access,
    ) -> BoxFuture<'a, Result<(LocalNode, Attributes)>> {
        Box::pin(async move {
            let attributes = resolve::attributes(&self.owner_override, &self.inode).await?;
            let node = LocalNode {
                inode: self.inode.clone(),
                attributes,
                granted,
                allowed: Access::default(),
            };
            Ok((node, attributes))
        })
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        let disk = self.inode.volume.disk.clone();
        Box::pin(disk.closer.close(self))
    }
}

/// The descriptors of an open: one pins the file, and one does the I/O.
pub(super) const DESCRIPTORS: usize = 2;
