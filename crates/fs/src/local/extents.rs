//! Holes, reserved space, and copies that stay inside the kernel.

use std::fs::File;

use rustix::fs::{FallocateFlags, SeekFrom};
use rustix::io::Errno;

use super::data::OFFSET_MAX;
use super::{LocalFs, LocalNode, sys};
use crate::{Context, Error, Result, Seek, copy};

impl LocalFs {
    pub(super) fn seek_data(
        &self,
        cx: &Context,
        node: &LocalNode,
        offset: u64,
        what: Seek,
    ) -> Result<Option<u64>> {
        let file = self.reader(cx, node)?;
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
        cx: &Context,
        node: &LocalNode,
        flags: FallocateFlags,
        offset: u64,
        len: u64,
    ) -> Result<()> {
        self.change_data(cx, node, |file| {
            Ok(rustix::fs::fallocate(file, flags, offset, len)?)
        })
    }

    pub(super) fn copy_data(
        &self,
        cx: &Context,
        from: (&LocalNode, u64),
        to: (&LocalNode, u64),
        len: u64,
    ) -> Result<u64> {
        let source = self.reader(cx, from.0)?;
        let (mut from_offset, mut to_offset) = (from.1, to.1);
        let offsets = (Some(&mut from_offset), Some(&mut to_offset));
        let most = len.try_into().unwrap_or(usize::MAX);
        let copy = |file: &File| {
            Ok(rustix::fs::copy_file_range(
                source, offsets.0, file, offsets.1, most,
            )?)
        };
        match self.change_data(cx, to.0, copy) {
            Err(Error::CrossDevice | Error::Unsupported) => {
                copy::through_memory(self, cx, from, to, len)
            }
            count => Ok(count? as u64),
        }
    }

    pub(super) fn clone_data(
        &self,
        cx: &Context,
        (from, from_offset): (&LocalNode, u64),
        (to, to_offset): (&LocalNode, u64),
        len: u64,
    ) -> Result<()> {
        let source = self.reader(cx, from)?;
        self.change_data(cx, to, |file| match len {
            // To the kernel that means "up to the end".
            0 => Ok(()),
            _ => Ok(sys::clone_range(
                (&source, from_offset),
                (file, to_offset),
                len,
            )?),
        })
    }

    /// Makes a change as the caller, so that quotas apply and set-ID bits go, and flushes it.
    fn change_data<T>(
        &self,
        cx: &Context,
        node: &LocalNode,
        change: impl FnOnce(&File) -> Result<T>,
    ) -> Result<T> {
        cx.ensure_may_block()?;
        let file = self.writer(cx, node)?;
        let epoch = self.durability.epoch();
        let outcome = {
            let _caller = self.credentials.act_as(cx)?;
            change(&file)?
        };
        self.flush_change(node, &file, File::sync_all, epoch)?;
        Ok(outcome)
    }
}
