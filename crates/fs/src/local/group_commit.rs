//! Putting the small changes of many calls on disk with one flush.
//!
//! A flush costs far more than creating, writing or renaming a small file. While few changes are
//! under way on a file system, each makes its own flushes. Otherwise they wait here, holding no
//! thread, and one `syncfs` serves all that have gathered during the one before.
//!
//! `syncfs` also writes whatever other programs have left in the page cache, so it is used only
//! while that is little. And its error does not say which file failed. In both cases the calls make
//! their own flushes after all. Linux keeps a file's write-back error for its descriptors, whoever
//! started the write-back, so the calls that then fail are those that the error concerns. A journal that
//! has failed is reported to no descriptor, so that fails the whole group.

use std::fs::{self, File};
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use flitfs_runtime::Workers;
use parking_lot::Mutex;
use rustix::io::Errno;
use tokio::sync::oneshot;

use super::fd;

/// The changes to one file system that wait for a common flush.
pub(super) struct GroupCommit {
    changes: AtomicUsize,
    waiting: Arc<Mutex<Vec<oneshot::Sender<Outcome>>>>,
    committer: Workers,
}

/// What a common flush has done for its members.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Outcome {
    /// All that was changed before it began is on disk.
    Flushed { began: Instant },
    /// It was not made.
    Skipped,
    /// Some write failed, which may be any file's.
    WriteFailed,
    /// The file system has given up, and may have lost any recent change.
    Aborted(Errno),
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

    /// Waits for a common flush that begins after this call. The `flush` of a group's first member
    /// serves the whole group.
    pub(super) async fn join(&self, flush: impl FnOnce() -> Outcome + Send + 'static) -> Outcome {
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
                let outcome = flush();
                group
                    .into_iter()
                    .for_each(|member| _ = member.send(outcome));
            }));
        }
        receiver.await.unwrap_or(Outcome::Skipped)
    }
}

impl Drop for ChangeGuard<'_> {
    fn drop(&mut self) {
        self.0.changes.fetch_sub(1, Relaxed);
    }
}

/// Flushes all of the ext4 file system that holds `mount_fd`, unless that might take long.
pub(super) fn flush_ext4(mount_fd: &File) -> Outcome {
    let began = Instant::now();
    let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    if unwritten_kib(&meminfo).is_none_or(|kib| kib > UNWRITTEN_KIB_MAX) {
        return Outcome::Skipped;
    }
    let Ok(witness) = fd::make_unnamed(mount_fd, 0) else {
        return Outcome::Skipped;
    };
    // Without a journal, `syncfs` writes the last metadata after it has flushed the disk's cache.
    let is_flushed = rustix::fs::syncfs(mount_fd).is_ok() && mount_fd.sync_all().is_ok();
    // On Linux 6.12, both succeed if the journal's commit has failed before they could wait for it.
    // But the next change fails.
    match rustix::fs::ftruncate(&witness, 1) {
        Err(errno) => Outcome::Aborted(errno),
        Ok(()) if is_flushed => Outcome::Flushed { began },
        Ok(()) => Outcome::WriteFailed,
    }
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
        let mut first = pin!(group.join(move || {
            begin.send(()).unwrap();
            may_end.recv().unwrap()
        }));
        _ = first.as_mut().poll(cx);
        has_begun.recv().unwrap();

        let flushed = Outcome::Flushed {
            began: Instant::now(),
        };
        let mut second = pin!(group.join(|| Outcome::WriteFailed));
        let mut third = pin!(group.join(move || flushed));
        assert!(second.as_mut().poll(cx).is_pending() && third.as_mut().poll(cx).is_pending());
        end.send(flushed).unwrap();
        assert_eq!(first.await, flushed);
        assert_eq!([second.await, third.await], [Outcome::WriteFailed; 2]);
        assert_eq!(group.join(move || flushed).await, flushed);
    }

    #[test]
    fn unwritten_memory_is_what_is_dirty_or_being_written() {
        let meminfo = "Dirty:    120 kB\nWriteback:   3 kB\nWritebackTmp:  50 kB\n";
        assert_eq!(unwritten_kib(meminfo), Some(123));
        assert_eq!(unwritten_kib(""), None);
        assert!(unwritten_kib(&fs::read_to_string("/proc/meminfo").unwrap()).is_some());
    }
}
