//! Translating between the kernel's types and the client's.
//!
//! The kernel takes an impossible attribute as a sign that the whole inode is corrupt. So whatever
//! a server sends is brought into the kernel's range here.

use std::ops::Range;
use std::time::SystemTime;

use flitfs_client::mount::{SetAttributes, SetTime, SpecialFile};
use flitfs_client::{Device, FileType, Metadata, Mode};
use fuser::{FileAttr, INodeNo, OpenFlags, SetAttr, TimeOrNow};
use rustix::fs::{OFlags, major, minor};

use crate::owners::Owners;

/// The attributes of a file whose `st_ino` is to be `number`.
pub(crate) fn file_attr(number: u64, metadata: &Metadata, owners: &Owners) -> FileAttr {
    // To the kernel, an ID of -1 stands for none.
    let valid = |id: u32| id.min(Metadata::UNKNOWN_ID);
    FileAttr {
        ino: INodeNo(number),
        size: metadata.size.min(OFFSET_MAX),
        blocks: metadata.used.div_ceil(STAT_BLOCK_BYTES),
        atime: metadata.accessed,
        mtime: metadata.modified,
        ctime: metadata.changed,
        kind: file_type(metadata.file_type),
        perm: metadata.mode as u16,
        nlink: u32::try_from(metadata.links).unwrap_or(u32::MAX),
        uid: owners.users.show(valid(metadata.uid)),
        gid: owners.groups.show(valid(metadata.gid)),
        rdev: encode_device(metadata.rdev),
        blksize: if metadata.is_file() {
            REQUEST_BYTES_MAX
        } else {
            PAGE_BYTES
        },
        ..NO_FILE
    }
}

pub(crate) fn file_type(file_type: FileType) -> fuser::FileType {
    match file_type {
        FileType::Regular => fuser::FileType::RegularFile,
        FileType::Directory => fuser::FileType::Directory,
        FileType::Symlink => fuser::FileType::Symlink,
        FileType::BlockDevice => fuser::FileType::BlockDevice,
        FileType::CharacterDevice => fuser::FileType::CharDevice,
        FileType::Socket => fuser::FileType::Socket,
        FileType::Fifo => fuser::FileType::NamedPipe,
    }
}

/// What mknod(2) is to make, or `None` for a regular file.
pub(crate) fn special_file(kind: fuser::FileType, rdev: u32) -> Option<SpecialFile> {
    let device = Device {
        major: major(rdev.into()),
        minor: minor(rdev.into()),
    };
    match kind {
        fuser::FileType::NamedPipe => Some(SpecialFile::Fifo),
        fuser::FileType::Socket => Some(SpecialFile::Socket),
        fuser::FileType::BlockDevice => Some(SpecialFile::BlockDevice(device)),
        fuser::FileType::CharDevice => Some(SpecialFile::CharacterDevice(device)),
        _ => None,
    }
}

pub(crate) fn mode(bits: fuser::Mode, umask: fuser::Mode) -> Mode {
    Mode::new(bits.bits().into(), umask.bits().into())
}

pub(crate) fn open_flags(flags: OpenFlags) -> OFlags {
    OFlags::from_bits_retain(flags.0.cast_unsigned())
}

pub(crate) fn set_attributes(changes: SetAttr) -> SetAttributes {
    let time = |time| match time {
        TimeOrNow::Now => SetTime::Server,
        TimeOrNow::SpecificTime(time) => SetTime::Client(time),
    };
    SetAttributes {
        mode: changes.mode.map(|mode| mode.bits().into()),
        uid: changes.uid,
        gid: changes.gid,
        size: changes.size,
        accessed: changes.atime.map(time),
        modified: changes.mtime.map(time),
    }
}

/// The range of a lock from its first and last byte. An end of `u64::MAX` stands for no end.
pub(crate) fn lock_range(first: u64, last: u64) -> Range<u64> {
    first..if last < OFFSET_MAX {
        last + 1
    } else {
        u64::MAX
    }
}

/// The first and last byte of a lock.
pub(crate) fn lock_bounds(range: &Range<u64>) -> (u64, u64) {
    let first = range.start.min(OFFSET_MAX);
    (first, range.end.saturating_sub(1).clamp(first, OFFSET_MAX))
}

/// The kernel's 32-bit form has 12 bits for the major number and 20 for the minor.
fn encode_device(device: Device) -> u32 {
    u32::try_from(rustix::fs::makedev(device.major, device.minor)).unwrap_or_default()
}

/// The attributes with which LOOKUP says that a name does not exist, so that the kernel caches that.
pub(crate) const NO_FILE: FileAttr = FileAttr {
    ino: INodeNo(0),
    size: 0,
    blocks: 0,
    atime: SystemTime::UNIX_EPOCH,
    mtime: SystemTime::UNIX_EPOCH,
    ctime: SystemTime::UNIX_EPOCH,
    crtime: SystemTime::UNIX_EPOCH,
    kind: fuser::FileType::RegularFile,
    perm: 0,
    nlink: 0,
    uid: 0,
    gid: 0,
    rdev: 0,
    blksize: 0,
    flags: 0,
};

/// The longest READ or WRITE of the kernel, and the size that stat(2) recommends for I/O.
pub(crate) const REQUEST_BYTES_MAX: u32 = 1 << 20;
pub(crate) const PAGE_BYTES: u32 = 4096;
/// Linux's `NAME_MAX`.
pub(crate) const NAME_BYTES_MAX: u32 = 255;
/// The largest `off_t`.
pub(crate) const OFFSET_MAX: u64 = i64::MAX as u64;
/// The unit of `st_blocks`.
const STAT_BLOCK_BYTES: u64 = 512;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn impossible_attributes_are_brought_into_the_kernels_range() {
        let mut metadata = Metadata::try_from(&std::fs::metadata(".").unwrap()).unwrap();
        metadata.size = u64::MAX;
        metadata.used = u64::MAX;
        metadata.links = u64::MAX;
        metadata.uid = u32::MAX;
        metadata.rdev.major = 1 << 12;
        let attr = file_attr(2, &metadata, &Owners::new(None));
        assert_eq!(attr.size, i64::MAX as u64);
        assert_eq!(attr.blocks, 1 << 55);
        assert_eq!(attr.nlink, u32::MAX);
        assert_ne!(attr.uid, u32::MAX);
        assert_eq!(attr.rdev, 0);
    }

    #[test]
    fn any_lock_of_a_server_has_bounds_that_the_kernel_accepts() {
        assert_eq!(lock_bounds(&lock_range(3, 9)), (3, 9));
        assert_eq!(lock_bounds(&lock_range(3, OFFSET_MAX)), (3, OFFSET_MAX));
        assert_eq!(lock_bounds(&(5..5)), (5, 5));
        assert_eq!(lock_bounds(&(1 << 63..u64::MAX)), (OFFSET_MAX, OFFSET_MAX));
    }
}
