//! Holes, reserved space, and copies that stay inside the kernel.

use std::fs::File;

use rustix::fs::{FallocateFlags, SeekFrom, copy_file_range};
use rustix::io::Errno;

use super::data::OFFSET_MAX;
use super::job::JobContext;
use super::node::LocalNode;
use super::sys;
use crate::{Result, Seek};

impl JobContext<'_> {
    pub(super) fn seek_data(
        &self,
        node: &LocalNode,
        offset: u64,
        what: Seek,
    ) -> Result<Option<u64>> {
        let file = self.reader(node)?;
        let from = match what {
            _ if offset > OFFSET_MAX => return Ok(None),
            Seek::Data => SeekFrom::Data(offset),
            Seek::Hole => SeekFrom::Hole(offset),
        };
        // This moves the shared descriptor's position, which nothing uses.
        match rustix::fs::seek(&*file, from) {
            Err(Errno::NXIO) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    pub(super) fn fallocate(
        &self,
        node: &LocalNode,
        flags: FallocateFlags,
        offset: u64,
        len: u64,
    ) -> Result<()> {
        self.change_extents(node, |file| {
            Ok(rustix::fs::fallocate(file, flags, offset, len)?)
        })
    }

    pub(super) fn copy_data(
        &self,
        from: (&LocalNode, u64),
        to: (&LocalNode, u64),
        len: u64,
    ) -> Result<u64> {
        let source = self.reader(from.0)?;
        let most = len.try_into().unwrap_or(usize::MAX);
        self.change_extents(to.0, |file| {
            let mut from = from.1;
            let mut to = to.1;
            let copied = copy_file_range(&*source, Some(&mut from), file, Some(&mut to), most)?;
            Ok(copied as u64)
        })
    }

    pub(super) fn clone_data(
        &self,
        (from, from_offset): (&LocalNode, u64),
        (to, to_offset): (&LocalNode, u64),
        len: u64,
    ) -> Result<()> {
        let source = self.reader(from)?;
        self.change_extents(to, |file| match len {
            // To the kernel, a length of 0 means "up to the end".
            0 => Ok(()),
            _ => Ok(sys::clone_range(
                (&source, from_offset),
                (file, to_offset),
                len,
            )?),
        })
    }

    /// Makes a change as the caller, so that quotas apply and set-ID bits are cleared, and flushes
    /// it.
    fn change_extents<T>(
        &self,
        node: &LocalNode,
        change: impl Fn(&File) -> Result<T>,
    ) -> Result<T> {
        self.change_data(node, File::sync_all, |file| {
            let _caller = self.act_as_caller()?;
            change(file)
        })
    }
}
