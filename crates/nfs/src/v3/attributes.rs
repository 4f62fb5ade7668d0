//! Attributes (RFC 1813 §2.5, §2.6) and the procedures that read and change them.

use std::time::{Duration, SystemTime};

use flitfs_xdr::{Decode, Encode};

use super::Handle;

/// All that the protocol knows about a file (`fattr3`).
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, PartialEq)]
pub struct Attributes {
    /// The type of file.
    pub kind: FileType,
    /// Permission, set-ID and sticky bits.
    pub mode: u32,
    /// The number of hard links.
    pub nlink: u32,
    /// The owner.
    pub uid: u32,
    /// The group.
    pub gid: u32,
    /// The length in bytes.
    pub size: u64,
    /// The bytes of disk that it takes up.
    pub used: u64,
    /// The device that a device file stands for.
    pub rdev: Device,
    /// The file system that holds it.
    pub fsid: u64,
    /// Its number within that file system.
    pub fileid: u64,
    /// When it was last read.
    pub atime: Time,
    /// When its data last changed.
    pub mtime: Time,
    /// When its data or attributes last changed.
    pub ctime: Time,
}

impl Attributes {
    /// The encoded length.
    pub const BYTES: usize = 84;
}

/// The type of a file (`ftype3`).
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, PartialEq)]
pub enum FileType {
    /// A regular file.
    Regular = 1,
    /// A directory.
    Directory = 2,
    /// A block device.
    BlockDevice = 3,
    /// A character device.
    CharacterDevice = 4,
    /// A symbolic link.
    Symlink = 5,
    /// A socket.
    Socket = 6,
    /// A named pipe.
    Fifo = 7,
}

/// A device number (`specdata3`).
#[derive(Clone, Copy, Debug, Decode, Default, Encode, Eq, PartialEq)]
pub struct Device {
    /// The driver.
    pub major: u32,
    /// The unit.
    pub minor: u32,
}

/// A time from 1970 to 2106 (`nfstime3`). Other times convert to the nearest one.
#[derive(Clone, Copy, Debug, Decode, Default, Encode, Eq, Ord, PartialEq, PartialOrd)]
pub struct Time {
    /// Whole seconds since the Unix epoch.
    pub seconds: u32,
    /// Nanoseconds past them.
    pub nanoseconds: u32,
}

impl From<Time> for SystemTime {
    fn from(time: Time) -> Self {
        Self::UNIX_EPOCH + Duration::new(time.seconds.into(), time.nanoseconds)
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        let since = time
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        Self {
            seconds: since.as_secs().try_into().unwrap_or(u32::MAX),
            nanoseconds: since.subsec_nanos(),
        }
    }
}

/// A file's attributes on either side of a change, for weak cache consistency (`wcc_data`).
#[derive(Clone, Copy, Debug, Decode, Default, Encode, Eq, PartialEq)]
pub struct Wcc {
    /// Just before the change.
    pub before: Option<WccAttributes>,
    /// Just after the change.
    pub after: Option<Attributes>,
}

impl Wcc {
    /// The encoded length with both sides present.
    pub const BYTES_MAX: usize = (4 + 24) + (4 + Attributes::BYTES);
}

/// The attributes by which a client tells whether its cache was current (`wcc_attr`).
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, PartialEq)]
pub struct WccAttributes {
    /// The length in bytes.
    pub size: u64,
    /// When the data last changed.
    pub mtime: Time,
    /// When the data or attributes last changed.
    pub ctime: Time,
}

/// Attributes to set (`sattr3`). The default sets none.
#[derive(Clone, Copy, Debug, Decode, Default, Encode, Eq, PartialEq)]
pub struct SetAttributes {
    /// Permission, set-ID and sticky bits.
    pub mode: Option<u32>,
    /// The owner.
    pub uid: Option<u32>,
    /// The group.
    pub gid: Option<u32>,
    /// The length to cut or extend the file to.
    pub size: Option<u64>,
    /// The time of last access.
    pub atime: SetTime,
    /// The time of last modification.
    pub mtime: SetTime,
}

/// What to do with one of a file's times (`set_atime`, `set_mtime`).
#[derive(Clone, Copy, Debug, Decode, Default, Encode, Eq, PartialEq)]
#[repr(u32)]
pub enum SetTime {
    /// Leave the time as it is.
    #[default]
    Keep = 0,
    /// Set the time from the server's clock.
    Server = 1,
    /// Set the time to this value.
    Client(Time) = 2,
}

/// GETATTR returns a file's attributes.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct GetAttr {
    /// The file.
    pub object: Handle,
}

/// SETATTR changes a file's attributes.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct SetAttr {
    /// The file.
    pub object: Handle,
    /// The changes.
    pub attributes: SetAttributes,
    /// If given, the call fails unless this is the file's ctime.
    pub guard: Option<Time>,
}

/// ACCESS asks what the caller may do with a file.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Access {
    /// The file.
    pub object: Handle,
    /// The rights in question, as a union of this type's constants.
    pub access: u32,
}

impl Access {
    /// Read a file or list a directory.
    pub const READ: u32 = 0x01;
    /// Look a name up in a directory.
    pub const LOOKUP: u32 = 0x02;
    /// Overwrite data or change entries.
    pub const MODIFY: u32 = 0x04;
    /// Add data or entries.
    pub const EXTEND: u32 = 0x08;
    /// Remove entries.
    pub const DELETE: u32 = 0x10;
    /// Run a file.
    pub const EXECUTE: u32 = 0x20;
}

/// What ACCESS returns.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct AccessOk {
    /// The file's attributes.
    pub attributes: Option<Attributes>,
    /// Those of the rights in question that the caller has.
    pub access: u32,
}
