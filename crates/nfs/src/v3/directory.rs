//! The procedures on a directory's entries.

use flitfs_xdr::{Bulk, Decode, Encode, List};

use super::{Attributes, Device, Handle, SetAttributes, Verifier, Wcc};

/// A name in a directory (`diropargs3`).
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct DirOpArgs<'a> {
    /// The directory.
    pub dir: Handle,
    /// The name.
    pub name: &'a [u8],
}

/// LOOKUP finds the file that a name stands for.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Lookup<'a> {
    /// The name.
    pub entry: DirOpArgs<'a>,
}

/// What LOOKUP returns.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct LookupOk {
    /// The file.
    pub object: Handle,
    /// Its attributes.
    pub attributes: Option<Attributes>,
    /// The directory's attributes.
    pub dir_attributes: Option<Attributes>,
}

/// CREATE makes a regular file.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Create<'a> {
    /// Its name.
    pub entry: DirOpArgs<'a>,
    /// What to do if the name is taken.
    pub how: CreateHow,
}

/// The three ways to create a file (`createhow3`).
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
#[repr(u32)]
pub enum CreateHow {
    /// An existing file will do.
    Unchecked(SetAttributes) = 0,
    /// An existing file is an error.
    Guarded(SetAttributes) = 1,
    /// An existing file is an error, unless a call with this verifier made it. SETATTR must follow.
    Exclusive(Verifier) = 2,
}

/// MKDIR makes a directory.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct MkDir<'a> {
    /// Its name.
    pub entry: DirOpArgs<'a>,
    /// Its initial attributes.
    pub attributes: SetAttributes,
}

/// SYMLINK makes a symbolic link.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct Symlink<'a> {
    /// Its name.
    pub entry: DirOpArgs<'a>,
    /// Its initial attributes.
    pub attributes: SetAttributes,
    /// What it points to.
    pub target: Bulk,
}

/// MKNOD makes a special file.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct MkNod<'a> {
    /// Its name.
    pub entry: DirOpArgs<'a>,
    /// Its type and initial attributes.
    pub what: Special,
}

/// What MKNOD is to make (`mknoddata3`).
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
#[repr(u32)]
pub enum Special {
    /// A regular file, which only CREATE may make.
    Regular = 1,
    /// A directory, which only MKDIR may make.
    Directory = 2,
    /// A block device.
    BlockDevice(SetAttributes, Device) = 3,
    /// A character device.
    CharacterDevice(SetAttributes, Device) = 4,
    /// A symbolic link, which only SYMLINK may make.
    Symlink = 5,
    /// A socket.
    Socket(SetAttributes) = 6,
    /// A named pipe.
    Fifo(SetAttributes) = 7,
}

/// What CREATE, MKDIR, SYMLINK and MKNOD return.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Created {
    /// The new file. If the server leaves it out, LOOKUP finds it.
    pub object: Option<Handle>,
    /// Its attributes.
    pub attributes: Option<Attributes>,
    /// The directory before and after.
    pub dir_wcc: Wcc,
}

/// REMOVE deletes a name of anything but a directory.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Remove<'a> {
    /// The name.
    pub entry: DirOpArgs<'a>,
}

/// RMDIR deletes an empty directory.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct RmDir<'a> {
    /// Its name.
    pub entry: DirOpArgs<'a>,
}

/// RENAME moves a file, replacing whatever has the new name.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Rename<'a> {
    /// The old name.
    pub from: DirOpArgs<'a>,
    /// The new name.
    pub to: DirOpArgs<'a>,
}

/// What RENAME returns, whether it succeeds or not.
#[derive(Clone, Copy, Debug, Decode, Default, Encode, PartialEq)]
pub struct Renamed {
    /// The old directory before and after.
    pub from_wcc: Wcc,
    /// The new directory before and after.
    pub to_wcc: Wcc,
}

/// LINK gives a file one more name.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Link<'a> {
    /// The file.
    pub file: Handle,
    /// The new name.
    pub entry: DirOpArgs<'a>,
}

/// What LINK returns, whether it succeeds or not.
#[derive(Clone, Copy, Debug, Decode, Default, Encode, PartialEq)]
pub struct Linked {
    /// The file's attributes.
    pub attributes: Option<Attributes>,
    /// The directory before and after.
    pub dir_wcc: Wcc,
}

/// READDIR returns some of a directory's names.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct ReadDir {
    /// The directory.
    pub dir: Handle,
    /// The cookie of the last entry seen, or 0 to start.
    pub cookie: u64,
    /// The verifier that came with that cookie, or zeros.
    pub verifier: Verifier,
    /// The most bytes that the encoded [`Listing`] may take.
    pub count: u32,
}

/// READDIRPLUS returns some of a directory's names, with attributes and handles.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct ReadDirPlus {
    /// The directory.
    pub dir: Handle,
    /// The cookie of the last entry seen, or 0 to start.
    pub cookie: u64,
    /// The verifier that came with that cookie, or zeros.
    pub verifier: Verifier,
    /// The most bytes wanted, not counting attributes and handles.
    pub dir_count: u32,
    /// The most bytes that the encoded [`Listing`] may take.
    pub max_count: u32,
}

/// What READDIR and READDIRPLUS return.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct Listing<E> {
    /// The directory's attributes.
    pub dir_attributes: Option<Attributes>,
    /// To be sent back with any of these cookies.
    pub verifier: Verifier,
    /// The entries, which may include `.` and `..`.
    pub entries: List<E>,
    /// Whether these are the last entries.
    pub eof: bool,
}

/// An entry of READDIR.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Entry<'a> {
    /// The file's number.
    pub fileid: u64,
    /// Its name.
    pub name: &'a [u8],
    /// The position after this entry.
    pub cookie: u64,
}

/// An entry of READDIRPLUS.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct EntryPlus<'a> {
    /// What READDIR would return.
    pub entry: Entry<'a>,
    /// The file's attributes.
    pub attributes: Option<Attributes>,
    /// The file.
    pub handle: Option<Handle>,
}
