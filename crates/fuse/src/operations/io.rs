//! The requests on the data of an open file.

use std::sync::Arc;

use bytes::Bytes;
use flitfs_client::Cause;
use fuser::{FallocateFlags, FileHandle, INodeNo, Whence};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::{FileSystem, Open, run_to_completion};
use crate::Result;
use crate::file::{Failures, File, Locker};
use crate::inodes::Pages;
use crate::moment::Moment;

/// How a write is to be done.
#[derive(Clone, Copy)]
pub(crate) struct WriteFlags {
    pub(crate) open_flags: OFlags,
    /// Whether the kernel is writing back the pages of a mapping. No process waits for that.
    pub(crate) is_writeback: bool,
}

/// How many of a file's failed writes one open file has been told of.
///
/// write(2) tells of each failure once, so that a program stops early. That does not count as
/// telling for fsync(2). close(2) goes on failing until fsync(2) has told, because the descriptor that
/// is closed first may be a copy whose result nobody looks at.
pub(super) struct ReportedFailures {
    by_write: u64,
    by_fsync: u64,
}

impl FileSystem {
    /// A copy of the data of a WRITE, in the memory from which it is sent most cheaply.
    pub(crate) fn copy_of(&self, data: &[u8]) -> Bytes {
        self.mount.pool().copy_from(data).freeze()
    }

    pub(crate) async fn read(
        self: Arc<Self>,
        fh: FileHandle,
        offset: u64,
        len: u32,
        flags: OFlags,
    ) -> Result<Vec<Bytes>> {
        let open = self.opens.get(fh)?;
        let budget = (!flags.contains(OFlags::DIRECT)).then_some(&self.read_budget);
        let range = offset..offset + u64::from(len);
        open.file.read(&open.server_open, range, budget).await
    }

    pub(crate) async fn write(
        self: Arc<Self>,
        fh: FileHandle,
        offset: u64,
        data: Bytes,
        flags: WriteFlags,
    ) -> Result<()> {
        let open = self.opens.get(fh)?;
        if flags.is_writeback {
            return self.write_behind(&open, Some(offset), data).await;
        }
        open.report_to_write()?;
        // The kernel appends at the size that it last saw, even if it knows that to be out of date.
        // Where ours differs, its next GETATTR makes it drop the pages that it has misplaced.
        let appends = flags.open_flags.contains(OFlags::APPEND);
        if appends {
            let known = self.known_attributes(open.id, &open.file)?;
            if !known.is_some_and(|known| self.is_recent(&known)) {
                self.refresh(&open).await?;
            }
        }
        self.write_behind(&open, (!appends).then_some(offset), data)
            .await?;
        if flags.open_flags.contains(OFlags::DIRECT) {
            open.file.writeback.commit().await;
            open.report_to_write()?;
        }
        Ok(())
    }

    /// Does what close(2) must: saves the data, and then releases the process's POSIX locks.
    pub(crate) async fn flush(
        self: Arc<Self>,
        fh: FileHandle,
        owner: fuser::LockOwner,
    ) -> Result<()> {
        let open = self.opens.get(fh)?;
        let locker = Locker::Fcntl(owner.0);
        if open.file.locks.has(locker) {
            let file = open.file.clone();
            run_to_completion(async move {
                file.writeback.commit().await;
                file.locks.close(locker).await;
            })
            .await;
        }
        if open.can_write {
            self.commit_pending(open.id, &open.file).await;
        }
        open.file.locks.note_flush(fh);
        if !open.can_write {
            return Ok(());
        }
        let reported = open.reported.lock().by_fsync;
        let result = check(open.file.writeback.failures(), reported);
        self.drop_unsaved_pages(&open, result)
    }

    pub(crate) async fn fsync(self: Arc<Self>, fh: FileHandle) -> Result<()> {
        let open = self.opens.get(fh)?;
        let result = open.commit_for_fsync().await;
        self.drop_unsaved_pages(&open, result)
    }

    pub(crate) async fn fallocate(
        self: Arc<Self>,
        fh: FileHandle,
        offset: u64,
        len: u64,
        mode: FallocateFlags,
    ) -> Result<()> {
        let open = self.opens.get(fh)?;
        let range = offset..offset + len;
        open.file.writeback.commit().await;
        let ids = &[open.id];
        if mode.is_empty() {
            self.change(ids, open.server_open.allocate(range)).await?;
            open.file.note_server_write(offset + len);
        } else if mode == FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE
        {
            self.change(ids, open.server_open.deallocate(range)).await?;
            open.file.drop_readahead();
        } else {
            return Err(Errno::OPNOTSUPP.into());
        }
        Ok(())
    }

    pub(crate) async fn lseek(
        self: Arc<Self>,
        fh: FileHandle,
        offset: u64,
        whence: Whence,
    ) -> Result<u64> {
        let open = self.opens.get(fh)?;
        self.commit_with_mappings(&open).await;
        let data = open.server_open.next_data(offset.min(i64::MAX as u64));
        let (data, ()) = tokio::try_join!(data, self.refresh(&open))?;
        let size = open.file.size();
        let found = match (whence, data.filter(|data| data.start < size)) {
            _ if offset >= size => None,
            (Whence::Data, data) => data.map(|data| data.start),
            (Whence::Hole, Some(data)) if data.start == offset => Some(data.end.min(size)),
            (Whence::Hole, _) => Some(offset),
        };
        Ok(found.ok_or(Errno::NXIO)?)
    }

    /// Has the server copy the start of a range. After EOPNOTSUPP the kernel copies it by itself.
    pub(crate) async fn copy_file_range(
        self: Arc<Self>,
        (source, from): (FileHandle, u64),
        (destination, to): (FileHandle, u64),
        len: u64,
    ) -> Result<u64> {
        let source = self.opens.get(source)?;
        let destination = self.opens.get(destination)?;
        source.file.writeback.commit().await;
        destination.file.writeback.commit().await;
        // Linux's server refuses a range that reaches past the end of the source.
        let range = from..source.file.size().min(from + len);
        // This open is not shared, so that no other commit can take the news of a lost copy.
        let mount = destination.server_open.mount();
        let target = mount.open_unchecked(destination.file.handle);
        let copy = async {
            loop {
                let copied = target
                    .copy_range(&source.server_open, range.clone(), to)
                    .await?;
                match target.commit().await {
                    Err(Cause::WritesLost) => {}
                    committed => return committed.map(|()| copied),
                }
            }
        };
        let copied = self.change(&[destination.id], copy).await?;
        if copied == 0 {
            return Err(Errno::OPNOTSUPP.into());
        }
        destination.file.note_server_write(to + copied);
        Ok(copied)
    }

    /// Asks the server for the attributes of an open file, once it has all our writes.
    pub(super) async fn refresh(&self, open: &Open) -> Result<()> {
        open.file.writeback.send().await;
        let asked_at = Moment::now();
        let metadata = open.server_open.metadata().await?;
        self.record(open.id, metadata, asked_at).map(drop)
    }

    /// Commits all that was written to a file, and all that was stored in mappings of it.
    pub(super) async fn commit_with_mappings(&self, open: &Open) {
        // FUSE can make the kernel write a file's dirty pages only by having it drop them.
        if open.file.state.lock().writers > 0 {
            self.drop_pages(open.id).await;
        }
        open.file.writeback.commit().await;
    }

    /// Commits what is in a file's log. Attributes from before that are then known to be out of date,
    /// even once the file is no longer in use.
    pub(super) async fn commit_pending(&self, id: INodeNo, file: &File) {
        if file.writeback.end() > 0 {
            self.change(&[id], file.writeback.commit()).await;
        }
    }

    /// Keeps for the end of the mount a failure that at most close(2) has told of, whose result many
    /// programs ignore. The open file can still be told. The data of a removed file is no loss.
    pub(super) fn note_unsaved(&self, open: &Open) {
        let failures = open.file.writeback.failures();
        let is_untold = open.can_write && failures.count > open.reported.lock().by_write;
        if is_untold && failures.last_errno != Errno::STALE.raw_os_error() {
            _ = self
                .unsaved
                .set(Errno::from_raw_os_error(failures.last_errno));
        }
    }

    async fn write_behind(&self, open: &Open, offset: Option<u64>, data: Bytes) -> Result<()> {
        let data = self.write_budget.reserve(data).await;
        open.file.write(&open.server_open, offset, data);
        let mut inodes = self.inodes.lock();
        inodes.note_change(open.id);
        // Another client's change at the same time could not be told from this one.
        inodes.get(open.id)?.pages = Pages::Outdated;
        Ok(())
    }

    /// After a failed write, the kernel's pages have data that the file does not.
    fn drop_unsaved_pages(self: Arc<Self>, open: &Open, result: Result<()>) -> Result<()> {
        if result.is_err() {
            let id = open.id;
            tokio::spawn(async move { self.drop_pages(id).await });
        }
        result
    }
}

impl Open {
    async fn commit_for_fsync(&self) -> Result<()> {
        self.file.writeback.commit().await;
        let failures = self.file.writeback.failures();
        let mut reported = self.reported.lock();
        reported.by_write = failures.count;
        check(
            failures,
            std::mem::replace(&mut reported.by_fsync, failures.count),
        )
    }

    fn report_to_write(&self) -> Result<()> {
        let failures = self.file.writeback.failures();
        let mut reported = self.reported.lock();
        check(
            failures,
            std::mem::replace(&mut reported.by_write, failures.count),
        )
    }
}

impl ReportedFailures {
    /// An open file is not told of what failed before it was opened.
    pub(super) fn none_of(file: &File) -> Self {
        let count = file.writeback.failures().count;
        Self {
            by_write: count,
            by_fsync: count,
        }
    }
}

fn check(failures: Failures, reported: u64) -> Result<()> {
    if failures.count > reported {
        return Err(Errno::from_raw_os_error(failures.last_errno).into());
    }
    Ok(())
}
