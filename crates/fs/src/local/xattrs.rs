//! Extended attributes, of the `user.` namespace alone (RFC 8276 §5).

use rustix::buffer::spare_capacity;
use rustix::fs::XattrFlags;
use rustix::io::Errno;

use super::inode::Inode;
use super::job::JobContext;
use super::node::LocalNode;
use super::pending_flush::PendingFlush;
use super::{acl, fd, sys};
use crate::{Error, Result, XattrMode};

/// Whether the file system that holds `inode` has extended attributes. Any error but `EOPNOTSUPP`
/// counts as yes.
pub(super) fn are_supported(inode: &Inode) -> bool {
    let size_only: &mut [u8] = &mut [];
    rustix::fs::getxattr(fd::proc_path(inode), full_name(b"x"), size_only) != Err(Errno::OPNOTSUPP)
}

impl JobContext<'_> {
    pub(super) fn xattr(&self, node: &LocalNode, name: &[u8]) -> Result<Vec<u8>> {
        self.ensure_kernel_allows_read(node)?;
        self.ensure_acl(node, acl::READ)?;
        let mut value = Vec::with_capacity(sys::XATTR_BYTES_MAX);
        let path = fd::proc_path(&*node.inode);
        rustix::fs::getxattr(path, full_name(name), spare_capacity(&mut value))?;
        value.shrink_to_fit();
        Ok(value)
    }

    pub(super) fn xattr_names(&self, node: &LocalNode) -> Result<Vec<Vec<u8>>> {
        self.ensure_kernel_allows_read(node)?;
        self.ensure_acl(node, acl::READ)?;
        let mut list = Vec::with_capacity(sys::XATTR_BYTES_MAX);
        rustix::fs::listxattr(fd::proc_path(&*node.inode), spare_capacity(&mut list))?;
        let names = list.split(|&byte| byte == 0);
        let names = names.filter_map(|name| name.strip_prefix(NAMESPACE));
        Ok(names.map(Vec::from).collect())
    }

    pub(super) fn store_xattr(
        &self,
        node: &LocalNode,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        let flags = match mode {
            XattrMode::Either => XattrFlags::empty(),
            XattrMode::Create => XattrFlags::CREATE,
            XattrMode::Replace => XattrFlags::REPLACE,
        };
        self.change_xattrs(node, |path| {
            rustix::fs::setxattr(path, full_name(name), value, flags)
        })
    }

    pub(super) fn erase_xattr(&self, node: &LocalNode, name: &[u8]) -> Result<()> {
        self.change_xattrs(node, |path| rustix::fs::removexattr(path, full_name(name)))
    }

    fn change_xattrs(
        &self,
        node: &LocalNode,
        change: impl FnOnce(String) -> Result<(), Errno>,
    ) -> Result<()> {
        self.ensure_acl(node, acl::WRITE)?;
        {
            let _caller = self.act_as_caller()?;
            match change(fd::proc_path(&*node.inode)) {
                Err(Errno::RANGE) => return Err(Error::XattrTooLarge),
                changed => changed?,
            }
        }
        self.flush_later(PendingFlush::attributes(&node.inode));
        Ok(())
    }
}

fn full_name(name: &[u8]) -> Vec<u8> {
    [NAMESPACE, name].concat()
}

const NAMESPACE: &[u8] = b"user.";
