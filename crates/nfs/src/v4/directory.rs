//! The operations on the entries of the current directory.

use flitfs_xdr::{Bulk, Decode, Encode, List};

use super::{Attributes, Bitmap, Device, Verifier};

super::operations! {
    CREATE: Create<'_> => CreateOk;
    LINK: Link<'_> => ChangeInfo;
    READDIR: ReadDir => ReadDirOk<'r>;
    REMOVE: Remove<'_> => ChangeInfo;
    RENAME: Rename<'_> => RenameOk;
}

/// A directory's change attribute on either side of an operation (`change_info4`).
#[derive(Clone, Copy, Debug, Decode, Default, Encode, Eq, PartialEq)]
pub struct ChangeInfo {
    /// Whether nothing else can have changed the directory between the two.
    pub atomic: bool,
    /// The change attribute before the operation.
    pub before: u64,
    /// The change attribute after the operation.
    pub after: u64,
}

/// CREATE makes anything but a regular file, and makes that the current file.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct Create<'a> {
    /// What to make.
    pub kind: CreateKind,
    /// Its name.
    pub name: &'a [u8],
    /// Its initial attributes.
    pub attributes: Attributes<'a>,
}

/// What CREATE makes (`createtype4`).
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
#[repr(u32)]
pub enum CreateKind {
    /// Refused: OPEN makes these.
    Regular = 1,
    /// A directory.
    Directory = 2,
    /// A block device.
    BlockDevice(Device) = 3,
    /// A character device.
    CharacterDevice(Device) = 4,
    /// A symbolic link to this target.
    Symlink(Bulk) = 5,
    /// A socket.
    Socket = 6,
    /// A named pipe.
    Fifo = 7,
    /// Refused: OPENATTR makes these.
    AttributeDirectory = 8,
    /// Refused: OPEN makes these.
    NamedAttribute = 9,
}

/// What CREATE returns.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct CreateOk {
    /// The directory before and after.
    pub change: ChangeInfo,
    /// The attributes that were set.
    pub set: Bitmap,
}

/// LINK gives the saved file this name too.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Link<'a>(pub &'a [u8]);

/// REMOVE removes the entry of this name, be it a directory or not.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Remove<'a>(pub &'a [u8]);

/// RENAME moves an entry of the saved directory to the current one.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Rename<'a> {
    /// The old name.
    pub from: &'a [u8],
    /// The new name.
    pub to: &'a [u8],
}

/// What RENAME returns.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct RenameOk {
    /// The saved directory before and after.
    pub from: ChangeInfo,
    /// The current directory before and after.
    pub to: ChangeInfo,
}

/// READDIR lists entries, without `.` and `..`.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct ReadDir {
    /// The cookie of the entry to continue after, or 0 to start.
    pub cookie: u64,
    /// The verifier that came with that cookie, or zeros.
    pub verifier: Verifier,
    /// A hint at the most bytes of names and cookies.
    pub dircount: u32,
    /// The most bytes of [`ReadDirOk`].
    pub maxcount: u32,
    /// The attributes to return for each entry.
    pub attributes: Bitmap,
}

/// What READDIR returns.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct ReadDirOk<'a> {
    /// To be sent back with a cookie.
    pub verifier: Verifier,
    /// The entries.
    pub entries: List<Entry<'a>>,
    /// Whether these are the last entries.
    pub eof: bool,
}

/// An entry of a directory (`entry4`).
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct Entry<'a> {
    /// The position after it. Never 0, 1 or 2.
    pub cookie: u64,
    /// Its name.
    pub name: &'a [u8],
    /// Its attributes.
    pub attributes: Attributes<'a>,
}
