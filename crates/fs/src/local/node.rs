//! A file as one call sees it.

use std::sync::Arc;

use rustix::fs::{OFlags, Statx};

use super::inode::{Found, Inode};
use crate::{Access, Attributes, Caller, Error, Result};

/// A file of a [`LocalFs`](super::LocalFs), for the length of one call.
#[derive(Clone)]
pub struct LocalNode {
    pub(super) inode: Arc<Inode>,
    /// The attributes when the file was resolved.
    pub(super) attributes: Attributes,
    /// What the caller has the file open for.
    pub(super) granted: Access,
    /// What the caller is known to be allowed, without [asking the kernel](super::kernel_check).
    pub(super) allowed: Access,
}

impl LocalNode {
    pub(super) fn new(inode: Arc<Inode>, stat: &Statx) -> Self {
        let attributes = inode.attributes(stat);
        Self::with_attributes(inode, attributes)
    }

    pub(super) fn with_attributes(inode: Arc<Inode>, attributes: Attributes) -> Self {
        Self {
            inode,
            attributes,
            granted: Access::default(),
            allowed: Access::default(),
        }
    }

    pub(super) fn is_owned_by(&self, caller: Caller) -> bool {
        self.attributes.uid == caller.uid
    }

    /// Closes the writable descriptor of a program, since Linux refuses to run a file that is open
    /// for writing.
    pub(super) fn close_if_executable(&self) {
        if self.attributes.mode & 0o111 != 0 {
            self.inode
                .close_if(|opened| opened.access != OFlags::RDONLY);
        }
    }

    pub(super) fn ensure_may_exchange_with(&self, other: &Self) -> Result<()> {
        let may = self.inode.volume.may_exchange_with(&other.inode.volume);
        if !may {
            return Err(Error::CrossDevice);
        }
        Ok(())
    }
}

impl From<Found> for LocalNode {
    fn from((inode, stat): Found) -> Self {
        Self::new(inode, &stat)
    }
}
