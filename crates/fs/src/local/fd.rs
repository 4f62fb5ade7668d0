//! What can be done with an `O_PATH` descriptor.
//!
//! Such a descriptor pins a file without opening it, so a device or FIFO never notices. System
//! calls that do not accept such a descriptor are given its link in `/proc/self/fd`, which leads to
//! that very file, and no further if the file is a symlink. No path that a client or another
//! process can change is ever walked.

use std::fs::File;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, RawDir, RawDirEntry, ResolveFlags, SeekFrom, Statx, StatxFlags,
    StatxTimestamp,
};
use rustix::io::{Errno, Result};

use crate::{Name, Timestamp};

/// Pins the entry `name` of `dir`, or the top of what is mounted there.
pub(super) fn pin(dir: impl AsFd, name: &[u8]) -> Result<OwnedFd> {
    rustix::fs::openat(dir, name, PIN_FLAGS, Mode::empty())
}

/// Like [`pin`], but a mount point gives `EXDEV`, without a call to what is mounted there.
pub(super) fn pin_in_mount(dir: impl AsFd, name: &[u8]) -> Result<OwnedFd> {
    match rustix::fs::openat2(&dir, name, PIN_FLAGS, Mode::empty(), ResolveFlags::NO_XDEV) {
        // The kernel lacks `openat2`, or a seccomp filter blocks it.
        Err(Errno::NOSYS | Errno::PERM) => pin(dir, name),
        pinned => pinned,
    }
}

pub(super) fn proc_path(fd: impl AsFd) -> String {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd())
}

/// Opens the file behind `fd`, which must be a regular file or a directory.
///
/// A local process's lease gives `EAGAIN` rather than a wait.
pub(super) fn reopen(fd: impl AsFd, flags: OFlags) -> Result<File> {
    let flags = flags | OFlags::CLOEXEC | OFlags::NONBLOCK;
    rustix::fs::open(proc_path(fd), flags, Mode::empty()).map(File::from)
}

/// Makes a regular file on the file system of `dir`, which is deleted when it is closed unless it
/// has been linked.
pub(super) fn make_unnamed(dir: impl AsFd, mode: u32) -> Result<File> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    rustix::fs::openat(dir, c".", flags, Mode::from_raw_mode(mode)).map(File::from)
}

/// Gives the file behind `fd` the name `name` in `dir`.
pub(super) fn link(fd: impl AsFd, dir: impl AsFd, name: Name) -> Result<()> {
    // This follows the link in /proc, and not the file if that is a symlink.
    let follow = AtFlags::SYMLINK_FOLLOW;
    rustix::fs::linkat(CWD, proc_path(fd), dir, name.as_bytes(), follow)
}

pub(super) fn chmod(fd: impl AsFd, mode: u32) -> Result<()> {
    rustix::fs::chmod(proc_path(fd), Mode::from_raw_mode(mode))
}

/// Where the kernel thinks that the file is now.
pub(super) fn current_path(fd: impl AsFd) -> Result<Vec<u8>> {
    Ok(rustix::fs::readlink(proc_path(fd), Vec::new())?.into_bytes())
}

pub(super) fn stat(fd: impl AsFd) -> Result<Statx> {
    let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::MNT_ID;
    rustix::fs::statx(fd, c"", AtFlags::EMPTY_PATH, wanted)
}

pub(super) fn device(stat: &Statx) -> (u32, u32) {
    (stat.stx_dev_major, stat.stx_dev_minor)
}

pub(super) fn timestamp(time: StatxTimestamp) -> Timestamp {
    Timestamp {
        seconds: time.tv_sec,
        nanoseconds: time.tv_nsec,
    }
}

pub(super) fn birth_time(stat: &Statx) -> Option<Timestamp> {
    let is_known = stat.stx_mask & StatxFlags::BTIME.bits() != 0;
    is_known.then(|| timestamp(stat.stx_btime))
}

/// Visits the entries of `dir`, other than `.` and `..`, from the kernel's `offset` on.
pub(super) fn scan<B>(
    dir: impl AsFd,
    offset: u64,
    mut visit: impl FnMut(Name, &RawDirEntry) -> ControlFlow<B>,
) -> Result<ControlFlow<B>> {
    let dir = reopen(dir, OFlags::RDONLY | OFlags::DIRECTORY)?;
    if offset != 0 {
        rustix::fs::seek(&dir, SeekFrom::Start(offset))?;
    }
    let mut buffer = Vec::with_capacity(SCAN_BUFFER_BYTES);
    let mut entries = RawDir::new(&dir, buffer.spare_capacity_mut());
    while let Some(entry) = entries.next().transpose()? {
        if let Ok(name) = Name::new(entry.file_name().to_bytes())
            && let ControlFlow::Break(reason) = visit(name, &entry)
        {
            return Ok(ControlFlow::Break(reason));
        }
    }
    Ok(ControlFlow::Continue(()))
}

pub(super) const PIN_FLAGS: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
const SCAN_BUFFER_BYTES: usize = 16 << 10;
