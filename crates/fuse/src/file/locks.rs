//! The byte-range locks that this mount's processes hold on one file.
//!
//! The server decides every conflict, also between two processes of this machine. Each of the
//! kernel's lock owners has one of NFS. A flock(2) lock is a lock on the whole file, as it is with
//! Linux's client.
//!
//! The kernel does not unlock a file that is being closed. It names the process in each FLUSH, which
//! ends its POSIX locks. The locks of flock(2) and `F_OFD_SETLK` end with the RELEASE of their open
//! file.
//!
//! close(2) does not wait for that RELEASE, which another thread may therefore read only after the
//! program's next request. So before a lock is refused, a RELEASE that may be on its way is awaited.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use flitfs_client::LockKind;
use flitfs_client::mount::{LockOwner, OpenFile};
use fuser::FileHandle;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::Result;
use crate::interrupt::Interrupt;
use crate::moment::Moment;
use crate::pending::{Pending, PendingGuard};

#[derive(Default)]
pub(crate) struct Locks {
    holders: Mutex<HashMap<Locker, Holder>>,
    /// The unlocking that follows a RELEASE. close(2) does not wait for it, so the next lock must.
    releases: Pending,
    /// Tells that such unlocking has begun.
    release_begun: Notify,
    /// Wakes the processes of this machine that wait for a lock, which the server may not do.
    unlocked: Notify,
}

/// One of the kernel's lock owners. An open file has the same number in both system calls.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub(crate) enum Locker {
    Fcntl(u64),
    Flock(u64),
}

struct Holder {
    /// Each request of the owner has a clone while it runs.
    owner: Arc<LockOwner>,
    /// The open file through which it last asked.
    fh: FileHandle,
    /// When a descriptor of that open file was last closed.
    flushed_at: Option<Moment>,
}

impl Locks {
    /// The NFS lock owner for a request through the open file `fh`, which uses `file`.
    pub(crate) async fn owner(
        &self,
        locker: Locker,
        fh: FileHandle,
        file: &OpenFile,
    ) -> Arc<LockOwner> {
        // The kernel may give the number of an owner that it has released to a new one.
        self.releases.wait().await;
        let mut holders = self.holders.lock();
        let holder = holders.entry(locker).or_insert_with(|| Holder {
            owner: Arc::new(file.new_lock_owner()),
            fh,
            flushed_at: None,
        });
        holder.fh = fh;
        holder.flushed_at = None;
        holder.owner.clone()
    }

    pub(crate) fn has(&self, locker: Locker) -> bool {
        self.holders.lock().contains_key(&locker)
    }

    /// The owners that last asked through this open file.
    pub(crate) fn lockers_of(&self, fh: FileHandle) -> Vec<Locker> {
        let holders = self.holders.lock();
        let of_file = holders.iter().filter(|(_, holder)| holder.fh == fh);
        of_file.map(|(locker, _)| *locker).collect()
    }

    /// Records that a descriptor of `fh` was closed. If it was the last, a RELEASE will follow.
    pub(crate) fn note_flush(&self, fh: FileHandle) {
        let mut holders = self.holders.lock();
        for holder in holders.values_mut().filter(|holder| holder.fh == fh) {
            holder.flushed_at = Some(Moment::now());
        }
    }

    /// Makes further locks wait until the guard is dropped, for the unlocking after a RELEASE.
    pub(crate) fn begin_release(&self) -> PendingGuard {
        let guard = self.releases.begin();
        self.release_begun.notify_waiters();
        guard
    }

    /// Makes a `call` that takes or tests a lock without waiting. If it meets a conflict with what
    /// may be the lock of a closed file, makes it again once that is released.
    pub(crate) async fn despite_releases<T, F: Future<Output = Result<T>>>(
        &self,
        call: impl Fn() -> F,
        is_conflict: impl Fn(&T) -> bool,
    ) -> Result<T> {
        for _ in 0..RETRIES_MAX {
            let release_begun = self.release_begun.notified();
            self.releases.wait().await;
            let answer = call().await?;
            if !is_conflict(&answer) {
                return Ok(answer);
            }
            let is_released = match self.time_left_for_release() {
                Some(time) => timeout(time, release_begun).await.is_ok(),
                None => release_begun.now_or_never().is_some(),
            };
            if !is_released {
                return Ok(answer);
            }
        }
        self.releases.wait().await;
        call().await
    }

    /// Waits for a lock until the process gets a signal. Returns whether it was granted.
    pub(crate) async fn wait_for(
        &self,
        owner: &LockOwner,
        range: Range<u64>,
        kind: LockKind,
        interrupt: &Interrupt,
    ) -> Result<bool> {
        loop {
            let unlocked = self.unlocked.notified();
            let mut is_stopped = false;
            let pause = async {
                tokio::select! {
                    biased;
                    () = interrupt.any_signal() => is_stopped = true,
                    () = unlocked => {}
                }
            };
            if owner.lock_until(range.clone(), kind, pause).await? {
                return Ok(true);
            }
            if is_stopped {
                return Ok(false);
            }
        }
    }

    pub(crate) async fn unlock(&self, locker: Locker, range: Range<u64>) -> Result<()> {
        let owner = self.holders.lock().get(&locker).map(|it| it.owner.clone());
        let Some(owner) = owner else {
            return Ok(());
        };
        let unlocked = owner.unlock(range).await;
        self.unlocked.notify_waiters();
        unlocked
    }

    /// Releases all locks of an owner that has closed the file, and forgets the owner unless another
    /// of its threads is asking for a lock.
    pub(crate) async fn close(&self, locker: Locker) {
        let before = self.holders.lock().get(&locker).map(|holder| holder.fh);
        if let Err(cause) = self.unlock(locker, 0..u64::MAX).await {
            tracing::debug!("cannot unlock a file that was closed: {cause}");
        }
        let mut holders = self.holders.lock();
        let is_unused = |it: &Holder| Some(it.fh) == before && Arc::strong_count(&it.owner) == 1;
        if holders.get(&locker).is_some_and(is_unused) {
            holders.remove(&locker);
        }
    }

    /// For how much longer the RELEASE after some FLUSH is to be expected.
    fn time_left_for_release(&self) -> Option<Duration> {
        let holders = self.holders.lock();
        let flushed_at = holders.values().filter_map(|it| it.flushed_at).max()?;
        RELEASE_DELAY_MAX.checked_sub(flushed_at.elapsed())
    }
}

/// A thread that has read a RELEASE may have to wait this long for a core.
const RELEASE_DELAY_MAX: Duration = Duration::from_millis(200);
/// Other processes may go on locking and closing the file.
const RETRIES_MAX: usize = 4;
