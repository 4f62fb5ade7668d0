//! Putting the small changes of many calls on disk with one flush.
//!
//! A flush costs far more than creating, writing or renaming a small file. While few changes are
//! under way on a file system, each makes its own flushes. Otherwise they wait here, holding no
//! thread, and one `syncfs` serves all that have gathered during the one before.
//!
//! `syncfs` also writes whatever other programs have left in the page cache, so it is used only
//! while that is little. And its error does not say which file failed. In both cases the calls make
//! their own flushes after all. Linux keeps a file's write-back error for its descriptors, whoever
//! started the write-back, so the calls that then fail are those that the error concerns.

use std::fs::{self, File};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use flitfs_runtime::Workers;
use parking_lot::Mutex;
use tokio::sync::oneshot;

/// The changes to one file system that wait for a common flush.
pub(super) struct GroupCommit {
    changes: AtomicUsize,
    waiting: Arc<Mutex<Vec<oneshot::Sender<Instant>>>>,
    committer: Workers,
}

/// Counts a change as under way, until this is dropped.
pub(super) struct ChangeGuard<'a>(&'a GroupCommit);

impl GroupCommit {
    pub(super) fn new() -> Self {
        Self {
            changes: AtomicUsize::new(0),
            waiting: Arc::default(),
            committer: Workers::new("flitfs-commit", 1),
        }
    }

    pub(super) fn begin_change(&self) -> ChangeGuard<'_> {
        self.changes.fetch_add(1, Relaxed);
        ChangeGuard(self)
    }

    /// Whether so many changes are under way that a common flush is the cheaper one.
    pub(super) fn is_worthwhile(&self) -> bool {
        self.changes.load(Relaxed) >= CHANGES_MIN
    }

    /// Waits for a common flush that begins after this call, and returns when it began. `None` if
    /// it failed or was not made. The `flush` of a group's first member serves the whole group.
    pub(super) async fn join(
        &self,
        flush: impl FnOnce() -> bool + Send + 'static,
    ) -> Option<Instant> {
        let (sender, receiver) = oneshot::channel();
        let is_first = {
            let mut waiting = self.waiting.lock();
            waiting.push(sender);
            waiting.len() == 1
        };
        if is_first {
            let waiting = self.waiting.clone();
            drop(self.committer.run(move || {
                let group = mem::take(&mut *waiting.lock());
                let began = Instant::now();
                if flush() {
                    group.into_iter().for_each(|member| _ = member.send(began));
                }
            }));
        }
        receiver.await.ok()
    }
}

impl Drop for ChangeGuard<'_> {
    fn drop(&mut self) {
        self.0.changes.fetch_sub(1, Relaxed);
    }
}

/// Flushes all of the ext4 file system that holds `mount_fd`, unless that might take long. Returns
/// whether all is on disk.
pub(super) fn flush_ext4(mount_fd: &File) -> bool {
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    // The `fsync` is needed twice over. Without a journal, `syncfs` writes the last metadata after
    // it has flushed the disk's cache. And before Linux 5.17 it ignores a failure of the journal.
    unwritten_kib(&meminfo).is_some_and(|kib| kib <= UNWRITTEN_KIB_MAX)
        && rustix::fs::syncfs(mount_fd).is_ok()
        && mount_fd.sync_all().is_ok()
}

/// How much of the page cache has yet to reach a disk. Linux tells that only for the whole machine.
fn unwritten_kib(meminfo: &str) -> Option<u64> {
    let field = |name| {
        let value = meminfo.lines().find_map(|line| line.strip_prefix(name))?;
        value.trim().strip_suffix(" kB")?.parse::<u64>().ok()
    };
    Some(field("Dirty:")? + field("Writeback:")?)
}

const CHANGES_MIN: usize = 8;
/// A hard disk writes this in a few tenths of a second.
const UNWRITTEN_KIB_MAX: u64 = 32 << 10;

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::sync::mpsc;
    use std::task::{Context, Waker};

    use super::*;

    #[tokio::test]
    async fn those_who_come_during_a_flush_share_the_next_and_its_failure() {
        let group = GroupCommit::new();
        let cx = &mut Context::from_waker(Waker::noop());
        let (begin, has_begun) = mpsc::channel();
        let (end, may_end) = mpsc::channel();
        let mut first = pin!(group.join(move || begin.send(()).is_ok() && may_end.recv().unwrap()));
        _ = first.as_mut().poll(cx);
        has_begun.recv().unwrap();

        let mut second = pin!(group.join(|| false));
        let mut third = pin!(group.join(|| true));
        assert!(second.as_mut().poll(cx).is_pending() && third.as_mut().poll(cx).is_pending());
        end.send(true).unwrap();
        assert!(first.await.is_some());
        assert_eq!((second.await, third.await), (None, None));
        assert!(group.join(|| true).await.is_some());
    }

    #[test]
    fn unwritten_memory_is_what_is_dirty_or_being_written() {
        let meminfo = "Dirty:    120 kB\nWriteback:   3 kB\nWritebackTmp:  50 kB\n";
        assert_eq!(unwritten_kib(meminfo), Some(123));
        assert_eq!(unwritten_kib(""), None);
        assert!(unwritten_kib(&fs::read_to_string("/proc/meminfo").unwrap()).is_some());
    }
}
