//! What is known of a file, and of a file system.

use std::fmt;
use std::time::SystemTime;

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
    /// The owner. One that the server gives by a name unknown here is 4294967294.
    pub uid: u32,
    /// The group, likewise.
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
}

impl Metadata {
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

    /// Equal for two files of one machine only if they are the same.
    pub(crate) fn id(&self) -> (u64, u64) {
        (self.device, self.inode)
    }

    /// Differs once the file has changed.
    pub(crate) fn version(&self) -> (u64, SystemTime, SystemTime) {
        (self.size, self.modified, self.changed)
    }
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

/// How much there is of something.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Capacity {
    /// All of it.
    pub total: u64,
    /// What is not in use.
    pub free: u64,
    /// What of that this user may take.
    pub available: u64,
}

/// A user or group whose name means nothing here. Linux shows the same number.
pub(crate) const UNKNOWN_ID: u32 = u32::MAX - 1;

/// The bits of a mode that are not the file's type.
pub(crate) const MODE_BITS: u32 = 0o7777;
