//! What is known of a file, and of the file system that holds it.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::{Error, FileId, Name, Result};

/// A file's metadata. Start from [`Attributes::new`] and set the fields that matter.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Attributes {
    /// Never changes.
    pub file_type: FileType,
    /// The permission, set-ID and sticky bits (`0o7777`).
    pub mode: u32,
    /// The number of hard links.
    pub links: u32,
    /// The owner.
    pub uid: u32,
    /// The group.
    pub gid: u32,
    /// The length in bytes.
    pub size: u64,
    /// The bytes of storage that the file takes.
    pub used: u64,
    /// The device number of a block or character device; otherwise zero.
    pub device: Device,
    /// The file system that holds the file. It differs below a mount point.
    pub fsid: u64,
    /// The inode number: unique within `fsid`, and never changes.
    pub fileid: u64,
    /// When the file was last read.
    pub atime: Timestamp,
    /// When its contents last changed.
    pub mtime: Timestamp,
    /// When its contents or attributes last changed.
    pub ctime: Timestamp,
    /// When the file was made, if the file system records that.
    pub btime: Option<Timestamp>,
    /// NFSv4's change attribute: a number that differs after each change to the file's contents or
    /// attributes, such as a hash of an ETag. Clients validate their caches with it. With `None`,
    /// the server makes one from `ctime`.
    pub change: Option<u64>,
}

impl Attributes {
    /// An empty file with one link, owned by root, whose times are all zero.
    pub fn new(file_type: FileType, fileid: u64, mode: u32) -> Self {
        Self {
            file_type,
            mode,
            links: 1,
            uid: 0,
            gid: 0,
            size: 0,
            used: 0,
            device: Device::default(),
            fsid: 0,
            fileid,
            atime: Timestamp::default(),
            mtime: Timestamp::default(),
            ctime: Timestamp::default(),
            btime: None,
            change: None,
        }
    }
}

/// A file that was looked up or made.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Entry {
    /// Its id.
    pub id: FileId,
    /// Its attributes when it was found.
    pub attributes: Attributes,
}

/// The seven kinds of file.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum FileType {
    /// A file of bytes.
    Regular,
    /// A directory.
    Directory,
    /// A symbolic link.
    Symlink,
    /// A block device.
    BlockDevice,
    /// A character device.
    CharDevice,
    /// A Unix-domain socket.
    Socket,
    /// A named pipe.
    Fifo,
}

impl FileType {
    /// Fails unless this is a regular file, the only kind that can be read, written or resized.
    pub(crate) fn ensure_regular(self) -> Result<()> {
        match self {
            Self::Regular => Ok(()),
            Self::Directory => Err(Error::IsDirectory),
            _ => Err(Error::Invalid),
        }
    }
}

/// A device number.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Device {
    /// The driver.
    pub major: u32,
    /// The unit of that driver.
    pub minor: u32,
}

/// A time, counted from the Unix epoch.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub struct Timestamp {
    /// Negative before 1970.
    pub seconds: i64,
    /// Below 1,000,000,000.
    pub nanoseconds: u32,
}

impl Timestamp {
    /// The time on this machine's clock.
    pub fn now() -> Self {
        let elapsed = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        Self {
            seconds: elapsed.as_secs().cast_signed(),
            nanoseconds: elapsed.subsec_nanos(),
        }
    }

    /// The clock that the kernel stamps files with, which lags by up to a tick.
    pub(crate) fn now_coarse() -> Self {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
        Self {
            seconds: now.tv_sec,
            nanoseconds: now.tv_nsec as u32,
        }
    }

    /// Whether the kernel's clock has ticked since this time. If so, any further change to a file
    /// with this ctime will give it a new one, so the ctime can validate a cache.
    pub(crate) fn is_before_current_tick(self) -> bool {
        self < Self::now_coarse()
    }

    pub(crate) fn plus_nanoseconds(self, nanoseconds: u32) -> Self {
        let sum = u64::from(self.nanoseconds) + u64::from(nanoseconds);
        Self {
            seconds: self.seconds.saturating_add((sum / 1_000_000_000) as i64),
            nanoseconds: (sum % 1_000_000_000) as u32,
        }
    }
}

/// Attributes to change, or to give a new file. `None` leaves one alone.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct SetAttributes {
    /// The permission, set-ID and sticky bits. No umask applies.
    pub mode: Option<u32>,
    /// The owner.
    pub uid: Option<u32>,
    /// The group.
    pub gid: Option<u32>,
    /// The length of a regular file.
    pub size: Option<u64>,
    /// The access time.
    pub atime: Option<SetTime>,
    /// The modification time.
    pub mtime: Option<SetTime>,
}

/// A new value for one of a file's times.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum SetTime {
    /// The server's clock.
    Now,
    /// A time of the caller's choice.
    To(Timestamp),
}

/// How full a file system is.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Usage {
    /// Its size.
    pub bytes_total: u64,
    /// The space not in use.
    pub bytes_free: u64,
    /// The free space that an unprivileged user may take.
    pub bytes_available: u64,
    /// How many files it can hold.
    pub files_total: u64,
    /// How many more it can hold.
    pub files_free: u64,
    /// How many more files an unprivileged user may make.
    pub files_available: u64,
}

/// What a file system can hold. Names are never truncated, and only root may change a file's owner.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Limits {
    /// The longest name.
    pub name_bytes_max: u32,
    /// The most hard links to one file.
    pub links_max: u32,
    /// The largest file.
    pub file_bytes_max: u64,
    /// Whether files can have extended attributes.
    pub has_xattrs: bool,
    /// Whether files can be given POSIX ACLs.
    pub has_acls: bool,
    /// Whether hard links can be made.
    pub has_links: bool,
    /// Whether symlinks can be made.
    pub has_symlinks: bool,
    /// Whether names that differ only in case are the same.
    pub is_case_insensitive: bool,
    /// Whether a name keeps the case that it was made with.
    pub is_case_preserving: bool,
    /// How finely a modification time is kept.
    pub time_granularity: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            name_bytes_max: Name::LEN_MAX as u32,
            links_max: 65_000,
            file_bytes_max: i64::MAX as u64,
            has_xattrs: false,
            has_acls: false,
            has_links: true,
            has_symlinks: true,
            is_case_insensitive: false,
            is_case_preserving: true,
            time_granularity: Duration::from_nanos(1),
        }
    }
}

pub(crate) const SET_UID: u32 = 0o4000;
pub(crate) const SET_GID: u32 = 0o2000;
