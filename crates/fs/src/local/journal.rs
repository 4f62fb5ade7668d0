//! Flushing a file that cannot be opened, such as a symlink.
//!
//! Linux offers only `syncfs` for that, which also writes out the data of every other file. A
//! flush of the file's directory is not enough: XFS, btrfs and older ext4 write only what changed
//! that directory. But a journal reaches the disk in order, so committing it up to now will do.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::volume::FsType;
use super::{fd, sys};

/// Puts on disk every change of attributes so far on the file system that holds `mount_fd`.
pub(super) fn commit(kind: FsType, mount_fd: &File) -> io::Result<()> {
    if kind == FsType::Btrfs {
        return Ok(sys::btrfs_commit(mount_fd)?);
    }
    let has_journal = kind == FsType::Xfs || kind == FsType::Ext4 && ext4_has_journal(mount_fd);
    // A new file belongs to the latest transaction, so flushing it commits all earlier ones.
    match has_journal.then(|| fd::make_unnamed(mount_fd, 0)) {
        Some(Ok(newest)) => newest.sync_all(),
        _ => Ok(rustix::fs::syncfs(mount_fd)?),
    }
}

/// Whether sysfs shows that this ext4 file system has a journal.
fn ext4_has_journal(mount_fd: &File) -> bool {
    let journal_task = || {
        let (major, minor) = fd::device(&fd::stat(mount_fd).ok()?);
        let device = fs::read_link(format!("/sys/dev/block/{major}:{minor}")).ok()?;
        let settings = Path::new("/sys/fs/ext4").join(device.file_name()?);
        fs::read_to_string(settings.join("journal_task")).ok()
    };
    journal_task().is_some_and(|task| task.trim().parse::<u32>().is_ok())
}
