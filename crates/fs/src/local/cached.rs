//! All the system calls that are made on an event loop.
//!
//! They are made only on ext4, XFS, btrfs and tmpfs, where they are known not to wait, even while
//! the file system is frozen. `None` always means that a job must find the answer.

use std::fs::File;
use std::io::IoSliceMut;
use std::sync::Arc;

use bytes::Bytes;
use rustix::fs::OFlags;
use rustix::io::{Errno, ReadWriteFlags};

use super::inode::{FileKey, Inode};
use super::node::LocalNode;
use super::owner_override::OwnerOverride;
use super::volume::FsType;
use super::{LocalCore, acl, data};
use crate::{Access, Attributes, Caller, Context, FileId, PosixAcl, Result, Timestamp};

pub(super) fn resolve(fs: &LocalCore, id: &FileId) -> Result<Option<LocalNode>> {
    let is_it =
        |(inode, _): &(Arc<Inode>, _)| inode.id == *id && inode.volume.kind.is_well_behaved();
    let Some((inode, verified)) = fs.export.pinned(FileKey::of(id)).filter(is_it) else {
        return Ok(None);
    };
    let sequence = fs.owner_override.sequence();
    let attributes = inode.read_attributes()?;
    let is_valid = fs.export.verify(&inode, attributes.links, verified)?
        && !fs.owner_override.may_show_override(&inode, sequence);
    Ok(is_valid.then(|| LocalNode::with_attributes(inode, attributes)))
}

pub(super) fn attributes(owner_override: &OwnerOverride, inode: &Inode) -> Option<Attributes> {
    if !inode.volume.kind.is_well_behaved() {
        return None;
    }
    let sequence = owner_override.sequence();
    let attributes = inode.read_attributes().ok()?;
    (!owner_override.may_show_override(inode, sequence)).then_some(attributes)
}

/// The access ACL, if it has been read since the file last changed.
pub(super) fn access_acl(node: &LocalNode) -> Option<Arc<PosixAcl>> {
    node.inode.acl.get(node.attributes.ctime)
}

/// What the ACL lets `caller` do.
pub(super) fn access(caller: Caller, node: &LocalNode) -> Option<Access> {
    if acl::is_needless(&node.attributes, caller) {
        return Some(Access::ALL);
    }
    Some(acl::access(&*access_acl(node)?, &node.attributes, caller))
}

/// The open descriptor of `node`, if the caller may read it and reading cached pages would not
/// block on an atime update.
pub(super) fn reader(caller: Caller, node: &LocalNode) -> Option<Arc<File>> {
    let file = descriptor(node, OFlags::RDONLY)?;
    let is_allowed = node.granted.read || access(caller, node)?.read;
    let may_wait = node.inode.volume.kind != FsType::Tmpfs && is_atime_due(node);
    (is_allowed && !may_wait).then_some(file)
}

fn is_atime_due(node: &LocalNode) -> bool {
    let volume = &node.inode.volume;
    let now = Timestamp::now_coarse();
    if volume.atime.claim_refresh(now) {
        let inode = node.inode.clone();
        volume.disk.reads.workers.defer(move || {
            if let Ok(statfs) = rustix::fs::fstatfs(&*inode) {
                inode.volume.atime.refresh(statfs.f_flags as u64);
            }
        });
    }
    volume.atime.is_due(&node.attributes, now)
}

/// The open descriptor of `node`, if the caller may write it.
pub(super) fn writer(caller: Caller, node: &LocalNode) -> Option<Arc<File>> {
    let file = descriptor(node, OFlags::WRONLY)?;
    (node.granted.write || access(caller, node)?.write).then_some(file)
}

/// Reads from a [`reader`]'s descriptor, if all of the range is in the page cache.
pub(super) fn read(
    cx: &Context,
    node: &LocalNode,
    file: &File,
    offset: u64,
    len: usize,
) -> Option<Bytes> {
    let read = |buffer: &mut [u8], at| read_at(node, file, buffer, at);
    data::read_fully(cx.pool(), offset, len, read).ok()
}

/// The descriptor to `sendfile` from, if the range is cached. Only its first and last bytes are
/// tested.
pub(super) fn sendfile_source(
    caller: Caller,
    node: &LocalNode,
    offset: u64,
    len: usize,
) -> Option<Arc<File>> {
    let end = offset.saturating_add(len as u64).min(node.attributes.size);
    if offset >= end {
        return None;
    }
    let file = reader(caller, node)?;
    let is_cached = |at| read_at(node, &file, &mut [0], at).is_ok();
    let is_all_cached =
        node.inode.volume.kind == FsType::Tmpfs || is_cached(offset) && is_cached(end - 1);
    is_all_cached.then(|| {
        node.inode.note_sendfile();
        file
    })
}

/// The descriptor of `node`, if it is open for `access`. Only regular files are ever opened, so
/// this needs no check of the type.
fn descriptor(node: &LocalNode, access: OFlags) -> Option<Arc<File>> {
    if !node.inode.volume.kind.is_well_behaved() {
        return None;
    }
    let opened = node.inode.opened();
    Some(opened.as_ref().filter(|it| it.allows(access))?.file.clone())
}

fn read_at(node: &LocalNode, file: &File, buffer: &mut [u8], at: u64) -> Result<usize, Errno> {
    // tmpfs has no disk to wait for, and does not support `RWF_NOWAIT`.
    if node.inode.volume.kind == FsType::Tmpfs {
        return rustix::io::pread(file, buffer, at);
    }
    let buffers = &mut [IoSliceMut::new(buffer)];
    match rustix::io::preadv2(file, buffers, at, ReadWriteFlags::NOWAIT) {
        // Linux 5.9 and 5.10 may return 0 before the end of the file (readv(2), BUGS).
        Ok(0) if at < node.attributes.size => Err(Errno::AGAIN),
        count => count,
    }
}
