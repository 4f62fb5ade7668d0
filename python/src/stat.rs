//! A file's attributes, as Python sees them.

use std::time::SystemTime;

use flitfs_client::{FileType, Metadata};
use pyo3::prelude::*;

/// A file's attributes.
#[pyclass(frozen, get_all, module = "flitfs._core")]
#[derive(Clone, Copy)]
pub(crate) struct Stat {
    kind: &'static str,
    size: u64,
    mode: u32,
    uid: u32,
    gid: u32,
    ino: u64,
    nlink: u64,
    mtime: f64,
    ctime: f64,
}

impl From<Metadata> for Stat {
    fn from(metadata: Metadata) -> Self {
        let seconds = |time: SystemTime| match time.duration_since(SystemTime::UNIX_EPOCH) {
            Ok(after) => after.as_secs_f64(),
            Err(before) => -before.duration().as_secs_f64(),
        };
        let (kind, format) = match metadata.file_type {
            FileType::Regular => ("file", libc::S_IFREG),
            FileType::Directory => ("directory", libc::S_IFDIR),
            FileType::Symlink => ("link", libc::S_IFLNK),
            FileType::BlockDevice => ("other", libc::S_IFBLK),
            FileType::CharacterDevice => ("other", libc::S_IFCHR),
            FileType::Socket => ("other", libc::S_IFSOCK),
            FileType::Fifo => ("other", libc::S_IFIFO),
        };
        Self {
            kind,
            size: metadata.size,
            mode: format | metadata.mode,
            uid: metadata.uid,
            gid: metadata.gid,
            ino: metadata.inode,
            nlink: metadata.links,
            mtime: seconds(metadata.modified),
            ctime: seconds(metadata.changed),
        }
    }
}
