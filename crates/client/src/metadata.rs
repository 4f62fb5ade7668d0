//! The attributes of a file, and of a file system.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};
use std::{fmt, fs, io};

/// A file's attributes.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Metadata {
    /// What kind of file it is.
    pub file_type: FileType,
    /// The permission, set-ID and sticky bits.
    pub mode: u32,
    /// The number of hard links.
    pub links: u64,
    /// The owner, or [`Self::UNKNOWN_ID`].
    pub uid: u32,
    /// The group, or [`Self::UNKNOWN_ID`].
    pub gid: u32,
    /// The length in bytes.
    pub size: u64,
    /// The bytes of storage that it takes.
    pub used: u64,
    /// Tells its file system from the server's others.
    pub device: u64,
    /// Tells it from the other files of its file system.
    pub inode: u64,
    /// When it was last read.
    pub accessed: SystemTime,
    /// When its contents last changed.
    pub modified: SystemTime,
    /// When its contents or attributes last changed.
    pub changed: SystemTime,
    /// The change attribute: if it differs from an earlier value, the contents or attributes have
    /// changed. Only equality has a meaning. NFSv3 has no such attribute, so there it is `changed`
    /// in nanoseconds, which can miss a change within one tick of the server's clock.
    pub change: u64,
    /// The device that it stands for, if it is a block or character device.
    pub rdev: Device,
}

impl Metadata {
    /// Stands for a user or group that the server gives by a name unknown on this machine:
    /// 4294967294, as Linux shows it.
    pub const UNKNOWN_ID: u32 = UNKNOWN_ID;

    /// Whether it is a directory.
    pub fn is_dir(&self) -> bool {
        self.file_type == FileType::Directory
    }

    /// Whether it is a regular file.
    pub fn is_file(&self) -> bool {
        self.file_type == FileType::Regular
    }

    /// Whether it is a symbolic link.
    pub fn is_symlink(&self) -> bool {
        self.file_type == FileType::Symlink
    }

    /// The device and inode numbers, which tell it from every other file of the same machine.
    pub fn id(&self) -> (u64, u64) {
        (self.device, self.inode)
    }

    /// The size, mtime and ctime. They tell whether the file has changed, and unlike
    /// [`change`](Self::change) they are the same over every version of NFS and on the server's
    /// disk.
    pub fn version(&self) -> (u64, SystemTime, SystemTime) {
        (self.size, self.modified, self.changed)
    }
}

/// The attributes of a local file, for comparing them with a server's.
impl TryFrom<&fs::Metadata> for Metadata {
    type Error = io::Error;

    fn try_from(stat: &fs::Metadata) -> io::Result<Self> {
        let changed = local_time(stat.ctime().max(0), stat.ctime_nsec() as u32)?;
        Ok(Self {
            file_type: local_type(stat.mode())?,
            mode: stat.mode() & MODE_BITS,
            links: stat.nlink(),
            uid: stat.uid(),
            gid: stat.gid(),
            size: stat.size(),
            used: stat.blocks().saturating_mul(STAT_BLOCK_BYTES),
            device: stat.dev(),
            inode: stat.ino(),
            accessed: stat.accessed()?,
            modified: stat.modified()?,
            changed,
            change: change_from_ctime(changed),
            rdev: local_device(stat.rdev()),
        })
    }
}

/// The same from `fstatat`, which the standard library lacks.
impl TryFrom<&rustix::fs::Stat> for Metadata {
    type Error = io::Error;

    #[allow(
        clippy::unnecessary_cast,
        reason = "the types depend on the architecture"
    )]
    fn try_from(stat: &rustix::fs::Stat) -> io::Result<Self> {
        let changed = local_time(stat.st_ctime.max(0) as i64, stat.st_ctime_nsec as u32)?;
        Ok(Self {
            file_type: local_type(stat.st_mode)?,
            mode: stat.st_mode & MODE_BITS,
            links: stat.st_nlink as u64,
            uid: stat.st_uid,
            gid: stat.st_gid,
            size: stat.st_size as u64,
            used: (stat.st_blocks as u64).saturating_mul(STAT_BLOCK_BYTES),
            device: stat.st_dev as u64,
            inode: stat.st_ino as u64,
            accessed: local_time(stat.st_atime as i64, stat.st_atime_nsec as u32)?,
            modified: local_time(stat.st_mtime as i64, stat.st_mtime_nsec as u32)?,
            changed,
            change: change_from_ctime(changed),
            rdev: local_device(stat.st_rdev as u64),
        })
    }
}

fn local_type(mode: u32) -> io::Result<FileType> {
    use rustix::fs::FileType as Local;
    Ok(match Local::from_raw_mode(mode) {
        Local::RegularFile => FileType::Regular,
        Local::Directory => FileType::Directory,
        Local::Symlink => FileType::Symlink,
        Local::BlockDevice => FileType::BlockDevice,
        Local::CharacterDevice => FileType::CharacterDevice,
        Local::Socket => FileType::Socket,
        Local::Fifo => FileType::Fifo,
        Local::Unknown => return Err(io::ErrorKind::Unsupported.into()),
    })
}

fn local_device(rdev: u64) -> Device {
    Device {
        major: rustix::fs::major(rdev),
        minor: rustix::fs::minor(rdev),
    }
}

fn local_time(seconds: i64, nanoseconds: u32) -> io::Result<SystemTime> {
    let whole = Duration::from_secs(seconds.unsigned_abs());
    let time = match seconds {
        0.. => SystemTime::UNIX_EPOCH.checked_add(whole),
        _ => SystemTime::UNIX_EPOCH.checked_sub(whole),
    };
    let time = time.and_then(|time| time.checked_add(Duration::from_nanos(nanoseconds.into())));
    time.ok_or(io::ErrorKind::InvalidData.into())
}

/// The stand-in for the change attribute where there is none.
pub(crate) fn change_from_ctime(ctime: SystemTime) -> u64 {
    let since = ctime.duration_since(SystemTime::UNIX_EPOCH);
    since.unwrap_or_else(|before| before.duration()).as_nanos() as u64
}

/// The number of a block or character device.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Device {
    /// The driver.
    pub major: u32,
    /// The device among that driver's.
    pub minor: u32,
}

/// A kind of file.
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
    CharacterDevice,
    /// A Unix socket.
    Socket,
    /// A named pipe.
    Fifo,
}

impl fmt::Display for FileType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Regular => "regular file",
            Self::Directory => "directory",
            Self::Symlink => "symbolic link",
            Self::BlockDevice => "block device",
            Self::CharacterDevice => "character device",
            Self::Socket => "socket",
            Self::Fifo => "named pipe",
        })
    }
}

/// How full a file system is.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Usage {
    /// Its room for data, in bytes.
    pub bytes: Capacity,
    /// Its room for files.
    pub files: Capacity,
}

/// A file system's room for bytes or for files.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Capacity {
    /// All of it.
    pub total: u64,
    /// What is not in use.
    pub free: u64,
    /// The part of `free` that this user may take.
    pub available: u64,
}

/// See [`Metadata::UNKNOWN_ID`].
pub(crate) const UNKNOWN_ID: u32 = u32::MAX - 1;

/// The bits of a mode that are not the file's type.
pub(crate) const MODE_BITS: u32 = 0o7777;

/// The unit of `st_blocks`.
const STAT_BLOCK_BYTES: u64 = 512;
