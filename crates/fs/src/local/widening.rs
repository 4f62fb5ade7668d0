//! Opening a file that the server owns but whose mode shuts it out.
//!
//! A client that made a file with mode 0444 still has it open for writing, and NFSv3 has no way to
//! say so. Without privileges the only way in is to widen the mode, open the file, and put the mode
//! back. The old mode is saved in the state directory first, so that the next start undoes what a
//! crash left half done.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard};

use rustix::fs::{OFlags, Statx};

use super::durability::Durability;
use super::export::Export;
use super::fd;
use super::inode::Inode;
use crate::lock::lock;
use crate::{Error, FileId, Result};

pub(super) struct Widening {
    /// Holds a big-endian 16-bit mode and an id, or nothing. Without it no mode is widened.
    undo: Mutex<Option<File>>,
    /// Held while a mode is wide.
    window: Mutex<()>,
    /// Counts the window's openings and closings, so it is odd while a mode is wide.
    edges: AtomicU64,
}

impl Widening {
    pub(super) fn new(undo: Option<File>) -> Self {
        Self {
            undo: Mutex::new(undo),
            window: Mutex::default(),
            edges: AtomicU64::new(0),
        }
    }

    /// Opens a regular file for reading and writing.
    pub(super) fn open(&self, inode: &Inode, durability: &Durability) -> Result<File> {
        let undo = lock(&self.undo);
        let undo = undo.as_ref().ok_or(Error::AccessDenied)?;
        let present_mode = || fd::stat(inode).map(|stat| stat.stx_mode & 0o7777);
        let mode = present_mode()?;
        undo.set_len(0)?;
        undo.write_all_at(&[&mode.to_be_bytes(), inode.id.as_bytes()].concat(), 0)?;
        undo.sync_data()?;

        let opened = if present_mode()? == mode {
            let opened = self.open_widened(inode, mode)?;
            match &opened {
                Ok(file) => durability.flush_file(&inode.id, file, File::sync_all)?,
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

    /// The outer error says that the mode is still wide.
    fn open_widened(&self, inode: &Inode, mode: u16) -> Result<Result<File>> {
        let _window = lock(&self.window);
        self.edges.fetch_add(1, SeqCst);
        let widened = fd::chmod(inode, u32::from(mode | OWNER_READ_WRITE));
        let opened = widened.and_then(|()| fd::reopen(inode, OFlags::RDWR));
        let restored = widened.map_or(Ok(()), |()| fd::chmod(inode, mode.into()));
        self.edges.fetch_add(1, SeqCst);
        restored?;
        Ok(opened.map_err(Error::from))
    }

    /// Keeps modes from being widened, for a change of mode that restoring one would undo.
    pub(super) fn exclude(&self) -> MutexGuard<'_, impl Sized> {
        lock(&self.undo)
    }

    /// Runs `observe`, which returns a file and its attributes, and makes sure that they do not
    /// show a widened mode: a client would cache it.
    pub(super) fn unseen<I: AsRef<Inode>>(
        &self,
        observe: impl FnOnce() -> Result<(I, Statx)>,
    ) -> Result<(I, Statx)> {
        let edges = self.edges.load(SeqCst);
        let (inode, mut stat) = observe()?;
        if edges % 2 == 1 || edges != self.edges.load(SeqCst) {
            let _window = lock(&self.window);
            stat = fd::stat(inode.as_ref())?;
        }
        Ok((inode, stat))
    }

    /// Puts back the mode that a crash left widened, if there is one.
    pub(super) fn recover(&self, export: &Export) -> Result<()> {
        let Some(undo) = &*lock(&self.undo) else {
            return Ok(());
        };
        let mut record = [0; 2 + FileId::LEN_MAX];
        let len = undo.read_at(&mut record, 0)?;
        let Some((mode, id)) = record[..len].split_first_chunk() else {
            return Ok(());
        };
        let (mode, id) = (u16::from_be_bytes(*mode), FileId::new(id).expect("it fits"));
        let found = loop {
            match export.resolve(&id, true) {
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

const OWNER_READ_WRITE: u16 = 0o600;
