//! The procedures that describe a whole file system.

use flitfs_xdr::{Decode, Encode};

use super::{Attributes, Handle, Time};

/// FSSTAT returns how full a file system is.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct FsStat {
    /// Any file in the file system.
    pub object: Handle,
}

/// What FSSTAT returns.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct FsStatOk {
    /// The file's attributes.
    pub attributes: Option<Attributes>,
    /// Room for data, in bytes.
    pub bytes: Capacity,
    /// Room for files.
    pub files: Capacity,
    /// For how many seconds these figures will hold.
    pub invariant_seconds: u32,
}

/// How much there is of a resource.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Capacity {
    /// The total, used or not.
    pub total: u64,
    /// Unused.
    pub free: u64,
    /// Unused, and available to the caller.
    pub available: u64,
}

/// FSINFO returns the server's limits and abilities.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct FsInfo {
    /// Any file in the file system.
    pub object: Handle,
}

/// What FSINFO returns.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct FsInfoOk {
    /// The file's attributes.
    pub attributes: Option<Attributes>,
    /// The sizes for READ.
    pub read: TransferSizes,
    /// The sizes for WRITE.
    pub write: TransferSizes,
    /// The best count for READDIR.
    pub readdir_preferred: u32,
    /// The longest that a file can be.
    pub file_bytes_max: u64,
    /// How finely times are kept.
    pub time_delta: Time,
    /// A union of this type's constants.
    pub properties: u32,
}

impl FsInfoOk {
    /// Hard links can be made.
    pub const LINK: u32 = 0x01;
    /// Symbolic links can be made.
    pub const SYMLINK: u32 = 0x02;
    /// PATHCONF is the same for every file.
    pub const HOMOGENEOUS: u32 = 0x08;
    /// SETATTR can set times.
    pub const CAN_SET_TIME: u32 = 0x10;
}

/// The byte counts that suit READ or WRITE.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct TransferSizes {
    /// The largest count that the server carries out in full.
    pub max: u32,
    /// The preferred count.
    pub preferred: u32,
    /// What a count should be a multiple of.
    pub multiple: u32,
}

/// PATHCONF returns the POSIX limits at a file.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct PathConf {
    /// The file.
    pub object: Handle,
}

/// What PATHCONF returns.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct PathConfOk {
    /// The file's attributes.
    pub attributes: Option<Attributes>,
    /// The most hard links to one file.
    pub links_max: u32,
    /// The longest name.
    pub name_bytes_max: u32,
    /// Whether a longer name is refused rather than cut.
    pub no_trunc: bool,
    /// Whether only root may give files away.
    pub chown_restricted: bool,
    /// Whether names that differ only in case are the same.
    pub case_insensitive: bool,
    /// Whether a name keeps the case that it was made with.
    pub case_preserving: bool,
}
