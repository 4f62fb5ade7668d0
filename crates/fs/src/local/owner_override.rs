//! The owner override (RFC 1813 §4.4): opening a file that the server owns, though its mode denies
//! the owner access.
//!
//! A client that made a file with mode 0444 still has it open for writing, and NFSv3 has no way to
//! say so. Without privileges, the server must add the owner's read and write bits, open the file,
//! and restore the mode. The old mode is saved in the state directory first, so that the next start
//! can restore it after a crash.
//!
//! Clients must never see the temporary mode, which they would cache. As with a seqlock, whoever
//! reads attributes notes a counter first, and reads them again if an override may have overlapped.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::{Condvar, Mutex};
use rustix::fs::OFlags;

use super::durability::Durability;
use super::export::LocalExport;
use super::inode::{FileKey, Found, Inode};
use super::{fd, retry};
use crate::{Error, FileId, Result};

pub(super) struct OwnerOverride {
    /// The undo file, which holds a big-endian 16-bit mode and an id, or nothing. Without the file,
    /// no mode is overridden.
    undo: Mutex<Option<File>>,
    /// The files whose modes are being overridden or set. A chmod can wait, so each has its own
    /// lock.
    locked: Mutex<HashSet<FileKey>>,
    unlocked: Condvar,
    /// Incremented before an override and after it, so it is odd while one is in effect.
    changes: AtomicU64,
    /// The key of the file whose mode was overridden last.
    latest: AtomicU64,
}

/// Keeps others from changing the mode of one file.
pub(super) struct ModeGuard<'a>(&'a OwnerOverride, FileKey);

/// The value of [`OwnerOverride::changes`] before some attributes were read.
#[derive(Clone, Copy)]
pub(super) struct OverrideSeq(u64);

impl OwnerOverride {
    pub(super) fn new(undo: Option<File>) -> Self {
        Self {
            undo: Mutex::new(undo),
            locked: Mutex::default(),
            unlocked: Condvar::new(),
            latest: AtomicU64::new(0),
            changes: AtomicU64::new(0),
        }
    }

    /// Opens a regular file for reading and writing.
    pub(super) fn open(&self, inode: &Inode, durability: &Durability) -> Result<File> {
        let _mode = self.lock_mode(inode);
        let undo = self.undo.lock();
        let undo = undo.as_ref().ok_or(Error::AccessDenied)?;
        let present_mode = || fd::stat(inode).map(|stat| stat.stx_mode & 0o7777);
        let mode = present_mode()?;
        undo.set_len(0)?;
        undo.write_all_at(&[&mode.to_be_bytes(), inode.id.as_bytes()].concat(), 0)?;
        undo.sync_data()?;

        let opened = if present_mode()? == mode {
            let opened = self.open_with_override(inode, mode)?;
            match &opened {
                Ok(file) => durability.flush_file(inode, file, File::sync_all)?,
                Err(_) => durability.flush(inode)?,
            }
            opened
        } else {
            // A local process set the mode during the flush, and restoring ours would undo that.
            Err(Error::TryLater)
        };
        // Left in place, the record would undo a later `chmod u+rw` at the next start.
        undo.set_len(0)?;
        undo.sync_data()?;
        opened
    }

    /// The outer error means that the mode could not be restored; the inner one, that the file
    /// could not be opened.
    fn open_with_override(&self, inode: &Inode, mode: u16) -> Result<Result<File>> {
        self.latest.store(inode.key.0, SeqCst);
        self.changes.fetch_add(1, SeqCst);
        let overridden = fd::chmod(inode, u32::from(mode | OWNER_READ_WRITE));
        let opened = overridden.and_then(|()| fd::reopen(inode, OFlags::RDWR));
        let restore = |()| retry::finish(|| Ok(fd::chmod(inode, mode.into())?));
        let restored = overridden.map_or(Ok(()), restore);
        self.changes.fetch_add(1, SeqCst);
        restored?;
        Ok(opened.map_err(Error::from))
    }

    /// Locks a file's mode against overrides. Take this lock to change the mode, or the end of an
    /// override could undo the change.
    pub(super) fn lock_mode(&self, inode: &Inode) -> ModeGuard<'_> {
        let mut locked = self.locked.lock();
        while !locked.insert(inode.key) {
            self.unlocked.wait(&mut locked);
        }
        ModeGuard(self, inode.key)
    }

    pub(super) fn sequence(&self) -> OverrideSeq {
        OverrideSeq(self.changes.load(SeqCst))
    }

    /// Whether attributes that were read since this sequence number may show an overridden mode.
    pub(super) fn may_show_override(
        &self,
        inode: &Inode,
        OverrideSeq(changes): OverrideSeq,
    ) -> bool {
        let was_wide = changes % 2 == 1 && self.latest.load(SeqCst) == inode.key.0;
        was_wide || changes != self.changes.load(SeqCst)
    }

    /// Runs `observe`, which returns a file and its attributes, and makes sure that they do not
    /// show an overridden mode.
    pub(super) fn with_real_mode(&self, observe: impl FnOnce() -> Result<Found>) -> Result<Found> {
        let sequence = self.sequence();
        self.reread_if_overridden(observe()?, sequence)
    }

    /// Reads the attributes again if they [may show](Self::may_show_override) an overridden mode.
    pub(super) fn reread_if_overridden(
        &self,
        (inode, mut stat): Found,
        sequence: OverrideSeq,
    ) -> Result<Found> {
        if self.may_show_override(&inode, sequence) {
            let _mode = self.lock_mode(&inode);
            stat = fd::stat(&*inode)?;
        }
        Ok((inode, stat))
    }

    /// Restores the mode of the file in the undo record, if a crash interrupted an override.
    pub(super) fn recover(&self, export: &LocalExport) -> Result<()> {
        let Some(undo) = &*self.undo.lock() else {
            return Ok(());
        };
        let mut record = [0; 2 + FileId::LEN_MAX];
        let len = undo.read_at(&mut record, 0)?;
        let Some((mode, id)) = record[..len].split_first_chunk() else {
            return Ok(());
        };
        let mode = u16::from_be_bytes(*mode);
        let id = FileId::new(id).expect("it fits");
        let found = loop {
            match export.resolve(&id) {
                Err(Error::TryLater) => std::thread::sleep(std::time::Duration::from_millis(100)),
                found => break found,
            }
        };
        if let Ok((inode, stat)) = found
            && stat.stx_mode & 0o7777 == mode | OWNER_READ_WRITE
            && inode.file_type.ensure_regular().is_ok()
        {
            let file = fd::reopen(&*inode, OFlags::RDONLY)?;
            fd::chmod(&file, mode.into())?;
            file.sync_all()?;
        }
        undo.set_len(0)?;
        Ok(undo.sync_data()?)
    }
}

impl Drop for ModeGuard<'_> {
    fn drop(&mut self) {
        self.0.locked.lock().remove(&self.1);
        self.0.unlocked.notify_all();
    }
}

const OWNER_READ_WRITE: u16 = 0o600;
