//! Byte-range locks, as open file description locks.
//!
//! Those conflict with each other and with every process's `fcntl` locks, and belong to the
//! description that took them, so each holder gets one of its own.

use std::fs::File;
use std::sync::Arc;

use rustix::fs::OFlags;
use rustix::io::Errno;

use super::budget::Permit;
use super::data::OFFSET_MAX;
use super::inode::Opened;
use super::lock_leases::LockLeases;
use super::sys::{self, LockCommand};
use super::{LocalFs, LocalNode};
use crate::{
    ByteRange, Context, Error, FileId, Lock, LockHolder, LockKind, OnBreak, Result, Watch,
};

pub(super) struct Description {
    id: FileId,
    opened: Opened,
    /// `None` on a file system where a lease does not see every open.
    lock_leases: Option<Arc<LockLeases>>,
    _permit: Permit,
}

impl LocalFs {
    /// A reader's description is not open for writing, which would break other readers' leases.
    /// That of a writer is, even for a shared lock, so that it can serve I/O under a write lease.
    pub(super) fn describe(
        &self,
        cx: &Context,
        node: &LocalNode,
        kind: LockKind,
    ) -> Result<Description> {
        cx.ensure_may_block()?;
        node.inode.file_type.ensure_regular()?;
        let _permit = self.lock_holders.take().map_err(|_| Error::NoSpace)?;
        let open = |access| self.open_anew(cx, node, access);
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
        let is_local = node.inode.volume.is_local;
        Ok(Description {
            id: node.inode.id,
            opened: opened.into(),
            lock_leases: is_local.then(|| self.lock_leases.clone()),
            _permit,
        })
    }
}

impl LockHolder for Description {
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
        // What was in the way may be gone before it can be named.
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
        leases.take(self.id, &self.opened, on_open)
    }
}

impl Drop for Description {
    fn drop(&mut self) {
        // Closing is not enough while a child between `fork` and `exec` shares the descriptor.
        _ = self.unlock(ByteRange {
            first: 0,
            last: u64::MAX,
        });
    }
}

/// A lock that is in the way of `lock` and was not taken through `file`.
pub(super) fn test(file: &File, lock: Lock) -> Result<Option<Lock>> {
    Ok(control(
        file,
        LockCommand::Get,
        Some(lock.kind),
        lock.range,
    )?)
}

/// Returns the lock that the kernel's answer describes. Local processes cannot lock the bytes past
/// the largest offset, so there the server's own table is all that counts.
fn control(
    file: &File,
    command: LockCommand,
    kind: Option<LockKind>,
    ByteRange { first, last }: ByteRange,
) -> Result<Option<Lock>, Errno> {
    if first > last {
        return Err(Errno::INVAL);
    } else if first > OFFSET_MAX {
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

/// As a lock's length.
const TO_THE_END: u64 = 0;
const ATTEMPTS_MAX: usize = 4;
