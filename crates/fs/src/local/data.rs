//! Reading and writing regular files.

use std::fs::File;
use std::os::unix::fs::FileTypeExt;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use flitfs_runtime::Pool;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::durability::{DirtySlot, Flush};
use super::inode::OpenDescription;
use super::job::JobContext;
use super::node::LocalNode;
use super::pending_flush::PendingFlush;
use super::{acl, fd, retry};
use crate::attributes::{SET_GID, SET_UID};
use crate::{Error, Result};

impl JobContext<'_> {
    pub(super) fn read_data(
        &self,
        node: &LocalNode,
        offset: u64,
        len: usize,
        pool: &Pool,
    ) -> Result<Bytes> {
        let file = self.reader(node)?;
        let read = |buffer: &mut [u8], at| rustix::io::pread(&*file, buffer, at);
        Ok(read_fully(pool, offset, len, read)?)
    }

    /// Brings a range into the page cache, and returns the descriptor to `sendfile` from. On an
    /// overlay there is no way to test what is cached, but sending the range to `/dev/null` waits
    /// for every page and copies none.
    pub(super) fn load_for_sendfile(
        &self,
        node: &LocalNode,
        mut offset: u64,
        len: usize,
    ) -> Result<Arc<File>> {
        static NULL: LazyLock<Option<File>> = LazyLock::new(|| {
            let null = File::options().write(true).open("/dev/null").ok()?;
            null.metadata()
                .ok()?
                .file_type()
                .is_char_device()
                .then_some(null)
        });
        let file = self.reader(node)?;
        let null = NULL.as_ref().ok_or(Error::Unsupported)?;
        if rustix::fs::sendfile(null, &*file, Some(&mut offset), len) != Ok(len) {
            return Err(Error::Unsupported);
        }
        node.inode.note_sendfile();
        Ok(file)
    }

    pub(super) fn write_unstable(
        &self,
        node: &LocalNode,
        offset: u64,
        data: &[u8],
        slot: DirtySlot,
    ) -> Result<usize> {
        let file = self.writer(node)?;
        let count = self.write_to(node, &file, offset, data)?;
        self.durability.mark_dirty(&node.inode, &file, slot);
        Ok(count)
    }

    pub(super) fn write_stable(
        &self,
        node: &LocalNode,
        offset: u64,
        data: &[u8],
        flush: Flush,
    ) -> Result<usize> {
        self.change_data(node, flush, |file| self.write_to(node, file, offset, data))
    }

    /// Like [`Self::write_stable`], but leaves the flush for later. The caller must write again if
    /// the epoch has changed by then.
    pub(super) fn write_and_flush_later(
        &self,
        node: &LocalNode,
        offset: u64,
        data: &[u8],
        flush: Flush,
    ) -> Result<usize> {
        let file = self.writer(node)?;
        let count = self.write_to(node, &file, offset, data)?;
        self.flush_later(PendingFlush::data(&node.inode, file, flush));
        node.close_if_executable();
        Ok(count)
    }

    fn write_to(&self, node: &LocalNode, file: &File, offset: u64, data: &[u8]) -> Result<usize> {
        let _caller = if writer_matters(node, offset, data.len()) {
            self.act_as_caller()?
        } else {
            None
        };
        write_most(file, offset, data)
    }

    /// Changes a file's contents and flushes them. `change` must be idempotent, since it is
    /// repeated if a write-back error may have lost it.
    pub(super) fn change_data<T>(
        &self,
        node: &LocalNode,
        flush: Flush,
        change: impl Fn(&File) -> Result<T>,
    ) -> Result<T> {
        let file = self.writer(node)?;
        let mut epoch = self.durability.epoch();
        let mut outcome = change(&file)?;
        for _ in 0..ATTEMPTS_MAX {
            self.durability.flush_file(&node.inode, &file, flush)?;
            if self.durability.epoch() == epoch {
                node.close_if_executable();
                return Ok(outcome);
            }
            // Another call's flush may have taken the error that was meant for this change.
            epoch = self.durability.epoch();
            outcome = retry::finish(|| change(&file))?;
        }
        Err(Error::Io)
    }

    pub(super) fn commit_data(&self, node: &LocalNode) -> Result<()> {
        let file = self.any_descriptor(node)?;
        self.durability
            .flush_file(&node.inode, &file, File::sync_all)?;
        node.close_if_executable();
        Ok(())
    }

    /// Like [`Self::commit_data`], but leaves the flush for later.
    pub(super) fn commit_later(&self, node: &LocalNode) -> Result<()> {
        let file = self.any_descriptor(node)?;
        self.flush_later(PendingFlush::data(&node.inode, file, File::sync_all));
        node.close_if_executable();
        Ok(())
    }

    /// Checks that the caller may write, and returns the descriptor. Without an open, a file's
    /// owner may always read and write it (RFC 1813 §4.4).
    pub(super) fn writer(&self, node: &LocalNode) -> Result<Arc<File>> {
        self.ensure_may_write(node)?;
        if !node.granted.write && !node.is_owned_by(self.caller) {
            self.ensure_kernel_allows_write(node)?;
        }
        self.open_file(node, OFlags::WRONLY)
    }

    pub(super) fn reader(&self, node: &LocalNode) -> Result<Arc<File>> {
        self.ensure_may_read(node)?;
        if !node.granted.read && !node.is_owned_by(self.caller) {
            self.ensure_kernel_allows_read(node)?;
        }
        self.open_file(node, OFlags::RDONLY)
    }

    /// The node's shared descriptor in any access mode, for flushing or testing a lock.
    pub(super) fn any_descriptor(&self, node: &LocalNode) -> Result<Arc<File>> {
        node.inode.file_type.ensure_regular()?;
        if let Some(file) = node.inode.file() {
            return Ok(file);
        }
        match self.open_file(node, OFlags::RDONLY) {
            Err(Error::AccessDenied) => self.open_file(node, OFlags::WRONLY),
            file => file,
        }
    }

    /// The node's shared descriptor, opened anew if it does not allow `access`.
    pub(super) fn open_file(&self, node: &LocalNode, access: OFlags) -> Result<Arc<File>> {
        let inode = &*node.inode;
        let access = match &*inode.opened() {
            Some(opened) if opened.allows(access) => {
                return Ok(opened.file.clone());
            }
            Some(_) => OFlags::RDWR,
            None => access,
        };
        let opened = self.open_or_share(node, access)?;
        let file = opened.file.clone();
        inode.keep_open(opened);
        Ok(file)
    }

    /// Like [`Self::open_anew`], but reuses the description that holds a lease on the file, since a
    /// new open would break the lease.
    pub(super) fn open_or_share(
        &self,
        node: &LocalNode,
        access: OFlags,
    ) -> Result<OpenDescription> {
        match self.leased.allowing(&node.inode.id, access) {
            Some(opened) => Ok(opened),
            None => Ok(self.open_anew(node, access)?.into()),
        }
    }

    /// A new open file description that allows `access`, and what it is open for.
    pub(super) fn open_anew(&self, node: &LocalNode, access: OFlags) -> Result<(File, OFlags)> {
        match fd::reopen(&*node.inode, access) {
            Err(Errno::ACCESS) => Ok((self.open_as_owner(node)?, OFlags::RDWR)),
            file => Ok((file?, access)),
        }
    }

    fn open_as_owner(&self, node: &LocalNode) -> Result<File> {
        let file = &node.attributes;
        // Linux clears the set-group-ID bit at a chmod by a user outside the file's group, and the
        // server could not set it again.
        let keeps_mode = file.mode & SET_GID == 0 || self.credentials.is_in_group(file.gid);
        if file.uid != self.credentials.uid() || !keeps_mode {
            return Err(Error::AccessDenied);
        }
        self.owner_override.open(&node.inode, &self.durability)
    }

    pub(super) fn ensure_may_write(&self, node: &LocalNode) -> Result<()> {
        node.inode.file_type.ensure_regular()?;
        if node.granted.write {
            return Ok(());
        }
        self.ensure_acl(node, acl::WRITE)
    }

    pub(super) fn ensure_may_read(&self, node: &LocalNode) -> Result<()> {
        node.inode.file_type.ensure_regular()?;
        if node.granted.read {
            return Ok(());
        }
        // To run a program, a client must read it (RFC 1813 §4.4).
        self.ensure_acl(node, acl::READ)
            .or_else(|_| self.ensure_acl(node, acl::EXECUTE))
    }
}

/// Whether it matters to the kernel who makes a write: it does if there are
/// set-ID bits to clear, or blocks to charge. Switching identity costs more than a small write.
pub(super) fn writer_matters(node: &LocalNode, offset: u64, len: usize) -> bool {
    let file = &node.attributes;
    let end = offset.saturating_add(len as u64);
    file.mode & (SET_UID | SET_GID) != 0 || end > file.size || file.used < file.size
}

/// Calls `read` with a buffer and an offset, until there are `len` bytes or the file ends.
pub(super) fn read_fully(
    pool: &Pool,
    offset: u64,
    len: usize,
    read: impl Fn(&mut [u8], u64) -> Result<usize, Errno>,
) -> Result<Bytes, Errno> {
    let len = OFFSET_MAX.saturating_sub(offset).min(len as u64) as usize;
    let mut buffer = pool.take(len);
    let mut done = 0;
    while done < len {
        match read(&mut buffer[done..], offset + done as u64)? {
            0 => break,
            count => done += count,
        }
    }
    buffer.truncate(done);
    Ok(buffer.freeze())
}

pub(super) fn write_most(file: &File, offset: u64, data: &[u8]) -> Result<usize> {
    if offset.saturating_add(data.len() as u64) > OFFSET_MAX {
        return Err(Error::TooLarge);
    }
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
/// How often a change is made while other flushes keep failing.
const ATTEMPTS_MAX: u32 = 5;
