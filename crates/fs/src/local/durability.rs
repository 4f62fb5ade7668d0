//! Flushing, such that no write-back error goes unnoticed.
//!
//! Linux reports such an error once to each descriptor that was open when it happened, and may
//! forget it when none was. So the descriptor that took an unstable write is kept until it has been
//! flushed, by a commit or in the background, and every failed flush increments the write epoch,
//! which makes clients send their writes again.
//!
//! Of two flushes that run at once on one descriptor, only one gets the error. The other must not
//! report success before the epoch has changed. So each flush holds a lock for reading, and
//! afterwards takes that lock for writing, which waits for the flushes that overlapped it.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Instant;

use flitfs_runtime::{Reservation, Share, descriptors};
use foldhash::HashMap;
use parking_lot::Mutex;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::cache::{FILES_MAX, IDLE_TIME_MAX};
use super::disk::{Disk, FLUSH_LOCKS};
use super::inode::{FileKey, Inode};
use super::leased_files::LeasedFiles;
use super::volume::FsType;
use super::{fd, journal, quota, retry, sys};
use crate::{Error, FileId, FileType, Result};

pub(super) struct Durability {
    epoch: AtomicU64,
    dirty: Mutex<HashMap<FileId, Dirty>>,
    descriptors: Share,
    leased: Arc<LeasedFiles>,
}

struct Dirty {
    file: Arc<File>,
    disk: Arc<Disk>,
    written: Instant,
    /// Whether a job has been queued to flush the idle file.
    is_queued: bool,
    _descriptor: Reservation,
}

/// A reserved entry in the table of dirty files, which lets a write stay unflushed. It holds a
/// descriptor unless the file was dirty already.
pub(super) struct DirtySlot(Option<Reservation>);

/// [`File::sync_all`] or [`File::sync_data`].
pub(super) type Flush = fn(&File) -> io::Result<()>;

impl Durability {
    pub(super) fn new(leased: Arc<LeasedFiles>) -> Self {
        Self {
            epoch: AtomicU64::new(0),
            dirty: Mutex::default(),
            descriptors: quota::cache_share(),
            leased,
        }
    }

    pub(super) fn epoch(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

    /// `None` if no more files can be dirty, so that the write must be flushed at once.
    pub(super) fn reserve_dirty_slot(&self, id: &FileId) -> Option<DirtySlot> {
        let dirty = self.dirty.lock();
        if dirty.contains_key(id) {
            return Some(DirtySlot(None));
        }
        let reserved = (dirty.len() < FILES_MAX).then(|| self.descriptors.try_reserve(1))??;
        Some(DirtySlot(Some(reserved)))
    }

    /// Records an unstable write, after it was made.
    pub(super) fn mark_dirty(&self, inode: &Inode, file: &Arc<File>, slot: DirtySlot) {
        let mut dirty = self.dirty.lock();
        // The clock is read under the lock, so that an earlier write cannot turn the time back.
        let written = Instant::now();
        // If the file is dirty already, keep the older descriptor: Linux reports to it every error
        // that the newer one would get.
        let new = || Dirty {
            file: file.clone(),
            disk: inode.volume.disk.clone(),
            written,
            is_queued: false,
            _descriptor: slot.0.unwrap_or_else(|| descriptors().charge(1)),
        };
        dirty.entry(inode.id).or_insert_with(new).written = written;
    }

    /// Drops the descriptor of a file that was deleted, without a flush.
    pub(super) fn forget(&self, id: &FileId) {
        let _forgotten = self.dirty.lock().remove(id);
    }

    /// Flushes the file or directory that is open as `file`.
    pub(super) fn flush_file(&self, inode: &Inode, file: &File, flush: Flush) -> Result<()> {
        self.flush_open(inode, file, flush, None)
    }

    /// Like [`Self::flush_file`], where a flush of the whole file system that `began` after the
    /// change has succeeded. That says nothing of the file's earlier write-back errors.
    pub(super) fn confirm_flush(&self, inode: &Inode, file: &File, began: Instant) -> Result<()> {
        self.flush_open(inode, file, sys::take_write_back_error, Some(began))
    }

    fn flush_open(
        &self,
        inode: &Inode,
        file: &File,
        flush: Flush,
        began: Option<Instant>,
    ) -> Result<()> {
        if inode.is_directory() {
            return flush(file).map_err(retry::without_try_later);
        }
        self.flush_on(&inode.volume.disk, &inode.id, file, flush, began)
    }

    /// If the flush `began` earlier, a file that was written since then stays dirty.
    fn flush_on(
        &self,
        disk: &Disk,
        id: &FileId,
        file: &File,
        flush: Flush,
        began: Option<Instant>,
    ) -> Result<()> {
        let flush_lock = &disk.flush_locks[FileKey::of(id).0 as usize % FLUSH_LOCKS];
        let flushing = flush_lock.read();
        // The removed entry keeps its descriptor, and the reservation for it, until the flush ends.
        let (older, _removed) = {
            let mut dirty = self.dirty.lock();
            let older = dirty.get(id).map(|it| it.file.clone());
            let is_covered = |it: &Dirty| began.is_none_or(|began| it.written < began);
            let is_clean = dirty.get(id).is_some_and(is_covered);
            (older, is_clean.then(|| dirty.remove(id)))
        };
        let older = older.filter(|older| !std::ptr::eq(&**older, file));
        let flushed = older.map_or(Ok(()), |older| flush(&older));
        self.check(flushed.and_then(|()| flush(file)))?;
        drop(flushing);
        drop(flush_lock.write());
        Ok(())
    }

    /// Flushes a file of any type, with its attributes.
    pub(super) fn flush(&self, inode: &Inode) -> Result<()> {
        let leased = || Some(self.leased.get(&inode.id)?.file);
        if let Some(file) = inode.file().or_else(leased) {
            return self.flush_file(inode, &file, File::sync_all);
        }
        let file = if inode.volume.kind.is_remote() {
            // Wait for a descriptor, because `syncfs` may not reach a FUSE daemon or remote server.
            retry::finish(|| open_to_flush(inode))?
        } else {
            open_to_flush(inode).unwrap_or(None)
        };
        if inode.volume.kind == FsType::Tmpfs {
            Ok(())
        } else if let Some(file) = file {
            self.flush_file(inode, &file, File::sync_all)
        } else if let Some(mount_fd) = inode.volume.mount_fd() {
            self.check(journal::commit(inode.volume.kind, mount_fd))
        } else {
            rustix::fs::sync();
            Ok(())
        }
    }

    /// Flushes a file and drops its descriptor, if it has unstable writes. A failure increments the
    /// epoch.
    pub(super) fn flush_if_dirty(&self, id: &FileId) {
        let dirty = self
            .dirty
            .lock()
            .get(id)
            .map(|it| (it.file.clone(), it.disk.clone()));
        if let Some((file, disk)) = dirty {
            _ = self.flush_on(&disk, id, &file, File::sync_data, None);
        }
    }

    /// Has each disk flush the files that clients wrote and then left without a commit.
    pub(super) fn flush_idle(self: &Arc<Self>) {
        let mut idle = Vec::new();
        for (id, dirty) in &mut *self.dirty.lock() {
            if !dirty.is_queued && dirty.is_idle() {
                dirty.is_queued = true;
                idle.push((*id, dirty.disk.clone()));
            }
        }
        for (id, disk) in idle {
            let this = self.clone();
            drop(disk.write_back.run(move || this.flush_if_idle(&id)));
        }
    }

    fn flush_if_idle(&self, id: &FileId) {
        let idle = self.dirty.lock().get_mut(id).and_then(|dirty| {
            dirty.is_queued = false;
            dirty.is_idle().then(|| dirty.file.clone())
        });
        match idle.map(|file| file.metadata()) {
            None => {}
            Some(Ok(metadata)) if metadata.nlink() == 0 => self.forget(id),
            Some(_) => self.flush_if_dirty(id),
        }
    }

    /// Logs a failed flush, and has clients write their uncommitted data again.
    pub(super) fn check(&self, flushed: io::Result<()>) -> Result<()> {
        if let Err(error) = &flushed {
            self.epoch.fetch_add(1, SeqCst);
            tracing::error!("written data did not reach the disk: {error}");
        }
        flushed.map_err(retry::without_try_later)
    }
}

/// `None` if the file cannot be opened, or need not be. The only error is [`Error::TryLater`].
pub(super) fn open_to_flush(inode: &Inode) -> Result<Option<File>> {
    let can_open = matches!(inode.file_type, FileType::Regular | FileType::Directory);
    if !can_open || inode.volume.kind == FsType::Tmpfs {
        return Ok(None);
    }
    match fd::reopen(inode, OFlags::RDONLY) {
        Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => Err(Error::TryLater),
        opened => Ok(opened.ok()),
    }
}

impl Dirty {
    fn is_idle(&self) -> bool {
        self.written.elapsed() > IDLE_TIME_MAX
    }
}
