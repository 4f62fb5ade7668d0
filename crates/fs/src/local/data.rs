//! Reading and writing regular files.

use std::fs::File;
use std::io::IoSliceMut;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::OFlags;
use rustix::io::{Errno, ReadWriteFlags};

use super::durability::Flush;
use super::inode::{Inode, Opened};
use super::{LocalFs, LocalNode, acl, fd};
use crate::attributes::{SET_GID, SET_UID};
use crate::lock::lock;
use crate::{Context, Error, Result, Stability};

impl LocalFs {
    pub(super) fn read_data(
        &self,
        cx: &Context,
        node: &LocalNode,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<usize> {
        let file = self.reader(cx, node)?;
        let len = OFFSET_MAX.saturating_sub(offset).min(buffer.len() as u64) as usize;
        let mut done = 0;
        while done < len {
            let (at, rest) = (offset + done as u64, &mut buffer[done..len]);
            let count = match cx.may_block {
                true => None,
                false => read_cached(node, &file, at, rest)?,
            };
            match count.map_or_else(|| rustix::io::pread(&*file, rest, at), Ok)? {
                0 => break,
                count => done += count,
            }
        }
        Ok(done)
    }

    /// Takes the range to be cached if its first and last bytes are.
    pub(super) fn lend_file(
        &self,
        cx: &Context,
        node: &LocalNode,
        offset: u64,
        len: usize,
    ) -> Option<Arc<File>> {
        let end = offset.saturating_add(len as u64).min(node.attributes.size);
        if offset >= end || node.inode.volume.kind.is_remote() {
            return None;
        }
        let file = self.reader(cx, node).ok()?;
        let is_cached = |at| read_cached(node, &file, at, &mut [0]).is_ok();
        (is_cached(offset) && is_cached(end - 1)).then_some(file)
    }

    pub(super) fn write_data(
        &self,
        cx: &Context,
        node: &LocalNode,
        offset: u64,
        data: &[u8],
        stability: Stability,
    ) -> Result<usize> {
        let id = node.inode.id;
        let flush: Option<Flush> = match stability {
            Stability::Unstable if self.durability.has_room(&id) => None,
            Stability::Unstable | Stability::Data => Some(File::sync_data),
            Stability::File => Some(File::sync_all),
        };
        if flush.is_some() {
            cx.ensure_may_block()?;
        }
        let file = self.writer(cx, node)?;
        let end = offset.saturating_add(data.len() as u64);
        if end > OFFSET_MAX {
            return Err(Error::TooLarge);
        }
        let epoch = self.durability.epoch();
        let count = {
            let _caller = match writer_matters(node, end) {
                true => self.credentials.act_as(cx)?,
                false => None,
            };
            write_most(&file, offset, data)?
        };
        let Some(flush) = flush else {
            self.durability.wrote(id, file);
            return Ok(count);
        };
        self.flush_change(node, &file, flush, epoch)?;
        Ok(count)
    }

    /// Flushes what was changed through `file` since the epoch was read.
    pub(super) fn flush_change(
        &self,
        node: &LocalNode,
        file: &File,
        flush: Flush,
        epoch: u64,
    ) -> Result<()> {
        self.durability.flush_file(&node.inode.id, file, flush)?;
        // Another call's flush may have taken the error that was meant for this change.
        if self.durability.epoch() != epoch {
            return Err(Error::TryLater);
        }
        close_if_executable(node);
        Ok(())
    }

    pub(super) fn commit_data(&self, cx: &Context, node: &LocalNode) -> Result<()> {
        cx.ensure_may_block()?;
        let file = self.any_descriptor(cx, node)?;
        self.durability
            .flush_file(&node.inode.id, &file, File::sync_all)?;
        close_if_executable(node);
        Ok(())
    }

    /// Without an open, a file's owner may always read and write it (RFC 1813 §4.4).
    pub(super) fn writer(&self, cx: &Context, node: &LocalNode) -> Result<Arc<File>> {
        node.ensure_may_write(cx)?;
        if !node.granted.write && !node.is_owned_by(cx.caller) {
            self.ensure_kernel_allows_write(cx, node)?;
        }
        self.open_file(cx, node, OFlags::WRONLY)
    }

    pub(super) fn reader(&self, cx: &Context, node: &LocalNode) -> Result<Arc<File>> {
        node.ensure_may_read(cx)?;
        if !node.granted.read && !node.is_owned_by(cx.caller) {
            self.ensure_kernel_allows_read(cx, node)?;
        }
        self.open_file(cx, node, OFlags::RDONLY)
    }

    /// The node's shared descriptor, for what takes neither reading nor writing.
    pub(super) fn any_descriptor(&self, cx: &Context, node: &LocalNode) -> Result<Arc<File>> {
        node.inode.file_type.ensure_regular()?;
        if let Some(file) = node.inode.file() {
            return Ok(file);
        }
        match self.open_file(cx, node, OFlags::RDONLY) {
            Err(Error::AccessDenied) => self.open_file(cx, node, OFlags::WRONLY),
            file => file,
        }
    }

    /// The node's shared descriptor, opened anew if it does not allow `access`.
    pub(super) fn open_file(
        &self,
        cx: &Context,
        node: &LocalNode,
        access: OFlags,
    ) -> Result<Arc<File>> {
        let inode = &*node.inode;
        let access = match &*lock(&inode.opened) {
            Some(opened) if opened.allows(access) => {
                return Ok(opened.file.clone());
            }
            Some(_) => OFlags::RDWR,
            None => access,
        };
        let opened = self.open_or_share(cx, node, access)?;
        let file = opened.file.clone();
        *lock(&inode.opened) = Some(opened);
        Ok(file)
    }

    /// Like [`Self::open_anew`], but shares a description whose lease that would break.
    pub(super) fn open_or_share(
        &self,
        cx: &Context,
        node: &LocalNode,
        access: OFlags,
    ) -> Result<Opened> {
        match self.leased.allowing(&node.inode.id, access) {
            Some(opened) => Ok(opened),
            None => Ok(self.open_anew(cx, node, access)?.into()),
        }
    }

    /// A new open file description that allows `access`, and what it is open for.
    pub(super) fn open_anew(
        &self,
        cx: &Context,
        node: &LocalNode,
        access: OFlags,
    ) -> Result<(File, OFlags)> {
        if access != OFlags::RDONLY && !node.inode.counts_links {
            // An overlay will copy the whole file up.
            cx.ensure_may_block()?;
        }
        match fd::reopen(&*node.inode, access) {
            Err(Errno::ACCESS) => Ok((self.open_as_owner(cx, node)?, OFlags::RDWR)),
            file => Ok((file?, access)),
        }
    }

    fn open_as_owner(&self, cx: &Context, node: &LocalNode) -> Result<File> {
        let file = &node.attributes;
        // Changing the mode of a file in a foreign group would clear this bit for good.
        let keeps_mode = file.mode & SET_GID == 0 || self.credentials.is_in_group(file.gid);
        if file.uid != self.credentials.uid() || !keeps_mode {
            return Err(Error::AccessDenied);
        }
        cx.ensure_may_block()?;
        self.widening.open(&node.inode, &self.durability)
    }
}

impl LocalNode {
    pub(super) fn ensure_may_write(&self, cx: &Context) -> Result<()> {
        self.inode.file_type.ensure_regular()?;
        match self.granted.write {
            true => Ok(()),
            false => self.ensure_acl(cx, acl::WRITE),
        }
    }

    pub(super) fn ensure_may_read(&self, cx: &Context) -> Result<()> {
        self.inode.file_type.ensure_regular()?;
        if self.granted.read {
            return Ok(());
        }
        // To run a program, a client must read it (RFC 1813 §4.4).
        self.ensure_acl(cx, acl::READ)
            .or_else(|_| self.ensure_acl(cx, acl::EXECUTE))
    }
}

pub(super) fn keep_open(inode: &Inode, file: File, access: OFlags) {
    *lock(&inode.opened) = Some((file, access).into());
}

/// No local process can run a program while it is open for writing.
pub(super) fn close_if_executable(node: &LocalNode) {
    if node.attributes.mode & 0o111 != 0 {
        node.inode
            .close_if(|opened| opened.access != OFlags::RDONLY);
    }
}

/// Whether it matters to the kernel who makes a write that ends at `end`: it does if there are
/// set-ID bits to clear, or blocks to charge. Switching identity costs more than a small write.
fn writer_matters(node: &LocalNode, end: u64) -> bool {
    let file = &node.attributes;
    file.mode & (SET_UID | SET_GID) != 0 || end > file.size || file.used < file.size
}

/// Reads what is in the page cache. `None` if the file system cannot tell what is.
fn read_cached(node: &LocalNode, file: &File, at: u64, buffer: &mut [u8]) -> Result<Option<usize>> {
    let lacks_nowait = &node.inode.volume.lacks_nowait;
    if lacks_nowait.load(Relaxed) {
        return Ok(None);
    }
    let buffers = &mut [IoSliceMut::new(buffer)];
    match rustix::io::preadv2(file, buffers, at, ReadWriteFlags::NOWAIT) {
        Err(Errno::OPNOTSUPP) => {
            lacks_nowait.store(true, Relaxed);
            Ok(None)
        }
        Err(Errno::AGAIN) => Err(Error::WouldBlock),
        // Linux 5.9 and 5.10 may say 0 before the end of the file (readv(2), BUGS).
        Ok(0) if at < node.attributes.size => Err(Error::WouldBlock),
        count => Ok(Some(count?)),
    }
}

fn write_most(file: &File, offset: u64, data: &[u8]) -> Result<usize> {
    let mut done = 0;
    while done < data.len() {
        match rustix::io::pwrite(file, &data[done..], offset + done as u64) {
            Ok(count @ 1..) => done += count,
            _ if done > 0 => break,
            Ok(_) => return Err(Error::Io),
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(done)
}

pub(super) const OFFSET_MAX: u64 = i64::MAX as u64;
