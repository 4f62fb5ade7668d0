//! The flushes that a job leaves for after its end, and that must precede its call's reply.
//!
//! A job that waits for no flush can run on the loop's thread, and the flushes of many jobs can be
//! [made as one](super::group_commit).

use std::fs::File;
use std::sync::Arc;

use flitfs_runtime::Reservation;
use rustix::io::Errno;

use super::durability::{self, Durability, Flush};
use super::group_commit::{self, Outcome};
use super::inode::Inode;
use super::volume::{FsType, Volume};
use crate::{FileType, Result};

/// A file or directory that has changed, or is about to.
#[must_use]
pub(super) struct PendingFlush {
    inode: Arc<Inode>,
    /// The descriptor to flush through. Without one, only attributes have changed.
    file: Option<Arc<File>>,
    flush: Flush,
}

/// All that one job has left to do.
#[derive(Default)]
pub(super) struct PendingFlushes {
    flushes: Vec<PendingFlush>,
    /// Large files that have lost a name. Closing the last descriptor frees their blocks, which
    /// takes too long for the loop's thread.
    removed: Vec<Arc<Inode>>,
    /// The last field, so that it is released after the files are closed.
    descriptors: Option<Reservation>,
}

impl PendingFlush {
    /// Opens `dir` for a flush. Call this before changing it, while a lack of descriptors can still
    /// refuse the change.
    pub(super) fn directory(dir: &Arc<Inode>) -> Result<Self> {
        Ok(Self {
            inode: dir.clone(),
            file: durability::open_to_flush(dir)?.map(Arc::new),
            flush: File::sync_all,
        })
    }

    /// For a file of any type whose attributes have changed.
    pub(super) fn attributes(inode: &Arc<Inode>) -> Self {
        Self {
            inode: inode.clone(),
            file: inode.file(),
            flush: File::sync_all,
        }
    }

    /// For a regular file that is open as `file`.
    pub(super) fn data(inode: &Arc<Inode>, file: Arc<File>, flush: Flush) -> Self {
        Self {
            inode: inode.clone(),
            file: Some(file),
            flush,
        }
    }

    fn run(self, durability: &Durability) -> Result<()> {
        match &self.file {
            Some(file) => durability.flush_file(&self.inode, file, self.flush),
            None => durability.flush(&self.inode),
        }
    }
}

impl PendingFlushes {
    pub(super) fn push(&mut self, flush: PendingFlush) {
        self.flushes.push(flush);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.flushes.is_empty()
    }

    pub(super) fn close_removed(&mut self, file: Arc<Inode>) {
        self.removed.push(file);
    }

    /// Keeps as much of the job's reservation as the flushes need: a descriptor for each, which may
    /// be yet to be opened, and one for the file that is pinned for it or was removed.
    pub(super) fn keep(&mut self, mut descriptors: Reservation) {
        let needed = 2 * self.flushes.len() + self.removed.len();
        descriptors.shrink_to(needed.min(descriptors.amount()));
        self.descriptors = Some(descriptors);
    }

    /// Whether [`Self::run`] can wait for the disk.
    pub(super) fn may_wait(&self) -> bool {
        let is_on_disk = |it: &PendingFlush| it.inode.volume.kind != FsType::Tmpfs;
        !self.removed.is_empty() || self.flushes.iter().any(is_on_disk)
    }

    /// Whether a flush of the whole of `volume` should take the place of these.
    pub(super) fn suit_group_commit(&self, volume: &Volume) -> bool {
        volume.kind == FsType::Ext4
            && self.removed.is_empty()
            && !self.flushes.is_empty()
            && volume.disk.group_commit.is_worthwhile()
    }

    /// Makes each flush by itself. The order frees a directory's descriptor before a new file in it
    /// needs one.
    pub(super) fn run(self, durability: &Durability) -> Result<()> {
        drop(self.removed);
        let mut flushes = self.flushes.into_iter();
        flushes.try_for_each(|flush| flush.run(durability))
    }

    /// Does what is left to do after a [`join_group_commit`].
    pub(super) fn finish(self, durability: &Durability, outcome: Outcome) -> Result<()> {
        // The flush of such a file is a `syncfs`, which reports an error only once.
        let cannot_open = |it: &PendingFlush| {
            !matches!(it.inode.file_type, FileType::Regular | FileType::Directory)
        };
        match outcome {
            Outcome::Flushed { began } => self.flushes.iter().try_for_each(|it| match &it.file {
                Some(file) => durability.confirm_flush(&it.inode, file, began),
                None => Ok(()),
            }),
            Outcome::Aborted(errno) => durability.check(Err(errno.into())),
            Outcome::WriteFailed if self.flushes.iter().any(cannot_open) => {
                durability.check(Err(Errno::IO.into()))
            }
            Outcome::WriteFailed | Outcome::Skipped => self.run(durability),
        }
    }
}

/// Waits for a flush of all changes so far to `volume`.
pub(super) async fn join_group_commit(volume: &Arc<Volume>) -> Outcome {
    let flushed = volume.clone();
    let flush = move || {
        flushed
            .mount_fd()
            .map_or(Outcome::Skipped, group_commit::flush_ext4)
    };
    volume.disk.group_commit.join(flush).await
}

/// The largest file that is written and flushed, or freed, as quickly as a name is changed.
pub(super) const SMALL_FILE_BYTES_MAX: u64 = 1 << 20;
