//! Byte-range locks, as open file description locks.
//!
//! Such locks conflict with each other and with every process's `fcntl` locks, and belong to the
//! description that took them, so each holder opens a description of its own.

use std::fs::File;
use std::sync::Arc;

use flitfs_runtime::{BoxFuture, Reservation};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::data::OFFSET_MAX;
use super::disk::DeferredClose;
use super::inode::OpenDescription;
use super::job::{JobContext, Waits};
use super::lock_leases::LockLeases;
use super::node::LocalNode;
use super::sys::{self, LockCommand};
use super::volume::Volume;
use crate::{ByteRange, Error, FileId, Lock, LockHolder, LockKind, OnBreak, Result, Watch};

pub(super) struct LocalLockHolder(DeferredClose<Arc<LockDescription>>);

struct LockDescription {
    id: FileId,
    volume: Arc<Volume>,
    opened: OpenDescription,
    /// `None` on a file system where a lease does not see every open.
    lock_leases: Option<Arc<LockLeases>>,
    _descriptor: Reservation,
}

impl JobContext<'_> {
    /// Opens a description for a file's locks. A reader's is not opened for writing, which would
    /// break other readers' leases. A writer's is, even for a shared lock, so that it can serve I/O
    /// under a write lease.
    pub(super) fn lock_holder(&self, node: &LocalNode, kind: LockKind) -> Result<LocalLockHolder> {
        node.inode.file_type.ensure_regular()?;
        let descriptor = self.reserve(node, 1)?;
        let open = |access| self.open_anew(node, access);
        let opened = match kind {
            LockKind::Shared if node.granted.write => {
                open(OFlags::RDWR).or_else(|_| open(OFlags::RDONLY))?
            }
            LockKind::Shared => open(OFlags::RDONLY)?,
            LockKind::Exclusive => match open(OFlags::RDWR) {
                Err(Error::AccessDenied) => open(OFlags::WRONLY)?,
                opened => opened?,
            },
        };
        let volume = &node.inode.volume;
        let description = LockDescription {
            id: node.inode.id,
            volume: volume.clone(),
            opened: opened.into(),
            lock_leases: volume.is_local.then(|| self.lock_leases.clone()),
            _descriptor: descriptor,
        };
        Ok(LocalLockHolder(volume.disk.deferred(Arc::new(description))))
    }
}

impl LocalLockHolder {
    /// Files on a frozen file system can still be locked, so these jobs use the read queue.
    fn submit<T: Send + 'static>(
        &self,
        work: impl FnOnce(&LockDescription) -> T + Send + 'static,
    ) -> BoxFuture<'static, T> {
        let volume = &self.0.volume;
        let description = Arc::clone(&self.0);
        let work = move || work(&description);
        Box::pin(
            Waits::Seldom
                .on(volume)
                .submit(&volume.disk.reads.workers, work),
        )
    }
}

impl LockHolder for LocalLockHolder {
    fn can_hold(&self, kind: LockKind) -> bool {
        self.0.can_hold(kind)
    }

    fn lock(&self, lock: Lock) -> BoxFuture<'_, Result<Option<Lock>>> {
        self.submit(move |description| description.lock(lock))
    }

    fn unlock(&self, range: ByteRange) -> BoxFuture<'_, Result<()>> {
        self.submit(move |description| description.unlock(range))
    }

    fn test(&self, lock: Lock) -> BoxFuture<'_, Result<Option<Lock>>> {
        self.submit(move |description| description.test(lock))
    }

    fn watch_opens(&self, on_open: OnBreak) -> BoxFuture<'_, Option<Watch>> {
        let description = Arc::clone(&self.0);
        // Taking the lease may flush the file, so this job uses the change queue.
        let workers = &self.0.volume.disk.changes.workers;
        Box::pin(workers.run(move || description.watch_opens(on_open)))
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        let disk = self.0.volume.disk.clone();
        Box::pin(disk.closer.close(self))
    }
}

impl LockDescription {
    fn can_hold(&self, kind: LockKind) -> bool {
        match kind {
            LockKind::Shared => self.opened.access != OFlags::WRONLY,
            LockKind::Exclusive => self.opened.access != OFlags::RDONLY,
        }
    }

    fn lock(&self, lock: Lock) -> Result<Option<Lock>> {
        if !self.can_hold(lock.kind) {
            return Err(Error::AccessDenied);
        }
        // A conflicting lock may be released before `F_OFD_GETLK` can report it, so try again.
        for _ in 0..ATTEMPTS_MAX {
            match control(
                &self.opened.file,
                LockCommand::Set,
                Some(lock.kind),
                lock.range,
            ) {
                Err(Errno::AGAIN | Errno::ACCESS) => {}
                taken => return Ok(taken.map(|_| None)?),
            }
            if let Some(conflict) = self.test(lock)? {
                return Ok(Some(conflict));
            }
        }
        Ok(Some(lock))
    }

    fn unlock(&self, range: ByteRange) -> Result<()> {
        control(&self.opened.file, LockCommand::Set, None, range)?;
        Ok(())
    }

    fn test(&self, lock: Lock) -> Result<Option<Lock>> {
        test(&self.opened.file, lock)
    }

    fn watch_opens(&self, on_open: OnBreak) -> Option<Watch> {
        let leases = self.lock_leases.as_ref()?;
        leases.take(self.id, &self.volume.disk, &self.opened, on_open)
    }
}

impl Drop for LockDescription {
    fn drop(&mut self) {
        // Closing is not enough while a child between `fork` and `exec` shares the descriptor.
        _ = self.unlock(ByteRange {
            first: 0,
            last: u64::MAX,
        });
    }
}

/// A lock that conflicts with `lock` and was not taken through `file`.
pub(super) fn test(file: &File, lock: Lock) -> Result<Option<Lock>> {
    Ok(control(
        file,
        LockCommand::Get,
        Some(lock.kind),
        lock.range,
    )?)
}

/// Calls `fcntl`, and returns the lock that the kernel's answer describes. Local processes cannot
/// lock the bytes past the largest offset, so there the server's own table is all that counts.
fn control(
    file: &File,
    command: LockCommand,
    kind: Option<LockKind>,
    ByteRange { first, last }: ByteRange,
) -> Result<Option<Lock>, Errno> {
    if first > last {
        return Err(Errno::INVAL);
    }
    if first > OFFSET_MAX {
        return Ok(None);
    }
    let lock_type = match kind {
        Some(LockKind::Shared) => libc::F_RDLCK,
        Some(LockKind::Exclusive) => libc::F_WRLCK,
        None => libc::F_UNLCK,
    };
    let len = match last {
        ..OFFSET_MAX => last - first + 1,
        _ => TO_THE_END,
    };
    let (lock_type, first, len) = sys::lock(file, command, (lock_type, first, len))?;
    let kind = match lock_type {
        libc::F_RDLCK => LockKind::Shared,
        libc::F_WRLCK => LockKind::Exclusive,
        _ => return Ok(None),
    };
    let last = match len {
        TO_THE_END => u64::MAX,
        _ => first + (len - 1),
    };
    let range = ByteRange { first, last };
    Ok(Some(Lock { range, kind }))
}

/// The `l_len` of a lock that reaches the end of the file.
const TO_THE_END: u64 = 0;
const ATTEMPTS_MAX: usize = 4;
