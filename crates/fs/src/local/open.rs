//! Files that clients hold open.
//!
//! Each open has an [`Inode`] of its own, outside the cache, whose descriptor lasts as long as the
//! open. So the ordinary code for reads and writes serves it, and closing it leaves no descriptor
//! behind that would keep a program from running or a lease from being taken.
//!
//! Past the budget for those, an open holds nothing, and its file is found anew as for NFSv3.

use std::sync::Arc;

use rustix::fs::OFlags;

use super::inode::{Inode, Opened};
use super::lock_leases::LockLeases;
use super::widening::Widening;
use super::{LocalFs, LocalNode, fd};
use crate::{Access, Attributes, Context, OpenFile, Result};

pub(super) struct LocalOpen {
    inode: Arc<Inode>,
    widening: Arc<Widening>,
    lock_leases: Arc<LockLeases>,
}

impl LocalFs {
    pub(super) fn hold(
        &self,
        cx: &Context,
        node: &LocalNode,
        access: Access,
    ) -> Result<Option<LocalOpen>> {
        cx.ensure_may_block()?;
        if access.write {
            node.ensure_may_write(cx)?;
        }
        if access.read || !access.write {
            node.ensure_may_read(cx)?;
        }
        let flags = match (access.read, access.write) {
            (_, false) => OFlags::RDONLY,
            (false, true) => OFlags::WRONLY,
            (true, true) => OFlags::RDWR,
        };
        let Ok(permit) = self.opens.take() else {
            // It must still fail if the file cannot be opened.
            return self.open_file(cx, node, flags).map(|_| None);
        };
        // The descriptor that made a file can write whatever the mode is.
        let suits = |opened: &mut Opened| access.write && opened.allows(flags);
        let opened = match node.inode.close_if(suits) {
            Some(opened) => opened,
            None => self.open_or_share(cx, node, flags)?,
        };
        let inode = Arc::new(node.inode.duplicate(opened, permit)?);
        self.lock_leases.add_open(&inode);
        Ok(Some(LocalOpen {
            inode,
            widening: self.widening.clone(),
            lock_leases: self.lock_leases.clone(),
        }))
    }
}

impl Drop for LocalOpen {
    fn drop(&mut self) {
        self.lock_leases.remove_open(&self.inode);
    }
}

impl OpenFile<LocalNode> for LocalOpen {
    fn resolve(&self, cx: &Context, granted: Access) -> Result<(LocalNode, Attributes)> {
        if self.inode.volume.kind.is_remote() {
            cx.ensure_may_block()?;
        }
        let stat = || Ok((self.inode.clone(), fd::stat(&*self.inode)?));
        let node = LocalNode::from(self.widening.unseen(stat)?);
        let attributes = node.attributes;
        Ok((LocalNode { granted, ..node }, attributes))
    }
}
