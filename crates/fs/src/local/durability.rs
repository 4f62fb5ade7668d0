//! Flushing, such that no write-back error goes unnoticed.
//!
//! Linux reports such an error once to each descriptor that was open when it happened, and may
//! forget it when none was. So the descriptor that took an unstable write is kept until it has been
//! flushed, by a commit or in the background, and every failed flush moves the epoch on.
//!
//! Of two flushes that run at once on one descriptor, only one gets the error. The other must not
//! return before the epoch has moved, so it waits at a gate for those that overlapped it.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, RwLock};
use std::time::Instant;

use rustix::fs::OFlags;

use super::cache::IDLE_TIME_MAX;
use super::inode::{Inode, Key};
use super::lock_leases::LeasedFiles;
use super::volume::Kind;
use super::{fd, journal};
use crate::lock::{lock, read, write};
use crate::{FileId, FileType, Result};

pub(super) struct Durability {
    epoch: AtomicU64,
    dirty: Mutex<HashMap<FileId, Dirty>>,
    capacity: usize,
    gates: [RwLock<()>; GATES],
    leased: Arc<LeasedFiles>,
}

struct Dirty {
    file: Arc<File>,
    written: Instant,
}

/// [`File::sync_all`] or [`File::sync_data`].
pub(super) type Flush = fn(&File) -> io::Result<()>;

impl Durability {
    pub(super) fn new(capacity: usize, leased: Arc<LeasedFiles>) -> Self {
        Self {
            epoch: AtomicU64::new(0),
            dirty: Mutex::default(),
            capacity,
            gates: std::array::from_fn(|_| RwLock::default()),
            leased,
        }
    }

    pub(super) fn epoch(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

    /// Whether a write to the file may be left unflushed.
    pub(super) fn has_room(&self, id: &FileId) -> bool {
        let dirty = lock(&self.dirty);
        dirty.len() < self.capacity || dirty.contains_key(id)
    }

    /// Records an unstable write, after it was made.
    pub(super) fn wrote(&self, id: FileId, file: Arc<File>) {
        let written = Instant::now();
        // Of two descriptors, the older has seen more.
        let mut dirty = lock(&self.dirty);
        dirty.entry(id).or_insert(Dirty { file, written }).written = written;
    }

    /// Lets go of a file that was deleted.
    pub(super) fn forget(&self, id: &FileId) {
        let _forgotten = lock(&self.dirty).remove(id);
    }

    /// Flushes the file that is open as `file`.
    pub(super) fn flush_file(&self, id: &FileId, file: &File, flush: Flush) -> Result<()> {
        let gate = &self.gates[Key::of(id).0 as usize % GATES];
        let flushing = read(gate);
        let dirty = lock(&self.dirty).remove(id);
        let older = dirty.filter(|dirty| !std::ptr::eq(&*dirty.file, file));
        let flushed = older.map_or(Ok(()), |older| flush(&older.file));
        self.check(flushed.and_then(|()| flush(file)))?;
        drop(flushing);
        drop(write(gate));
        Ok(())
    }

    /// Flushes a file of any type, with its attributes.
    pub(super) fn flush(&self, inode: &Inode) -> Result<()> {
        let can_open = matches!(inode.file_type, FileType::Regular | FileType::Directory);
        let leased = || Some(self.leased.get(&inode.id)?.file);
        if let Some(file) = inode.file().or_else(leased) {
            self.flush_file(&inode.id, &file, File::sync_all)
        } else if inode.volume.kind == Kind::Tmpfs {
            Ok(())
        } else if can_open && let Ok(file) = fd::reopen(inode, OFlags::RDONLY) {
            match inode.is_directory() {
                true => Ok(file.sync_all()?),
                false => self.flush_file(&inode.id, &file, File::sync_all),
            }
        } else if let Some(anchor) = &inode.volume.anchor {
            self.check(journal::commit(inode.volume.kind, anchor))
        } else {
            rustix::fs::sync();
            Ok(())
        }
    }

    /// Flushes and lets go of a file, if it has unstable writes. A failure moves the epoch on.
    pub(super) fn flush_if_dirty(&self, id: &FileId) {
        let file = lock(&self.dirty).get(id).map(|dirty| dirty.file.clone());
        if let Some(file) = file {
            _ = self.flush_file(id, &file, File::sync_data);
        }
    }

    /// Flushes and lets go of the files that clients wrote and then left without a commit.
    pub(super) fn flush_idle(&self) {
        let idle: Vec<_> = lock(&self.dirty)
            .iter()
            .filter(|(_, dirty)| dirty.written.elapsed() > IDLE_TIME_MAX)
            .map(|(id, dirty)| (*id, dirty.file.clone()))
            .collect();
        for (id, file) in idle {
            match file.metadata() {
                Ok(metadata) if metadata.nlink() == 0 => self.forget(&id),
                // A failure has moved the epoch on, and there is nobody else to tell.
                _ => _ = self.flush_file(&id, &file, File::sync_data),
            }
        }
    }

    fn check(&self, flushed: io::Result<()>) -> Result<()> {
        if let Err(error) = &flushed {
            self.epoch.fetch_add(1, SeqCst);
            tracing::error!("written data did not reach the disk: {error}");
        }
        Ok(flushed?)
    }
}

const GATES: usize = 256;
