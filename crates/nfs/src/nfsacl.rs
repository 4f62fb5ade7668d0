//! NFSACL version 3, which carries POSIX ACLs beside NFSv3, on the same connection.
//!
//! No RFC defines it. This is the form that Linux speaks, which it took from Solaris.

use flitfs_xdr::{Decode, Encode};

use crate::v3::{Attributes, Handle, procedures};

/// The RPC program number.
pub const PROGRAM: u32 = 100_227;
/// The version that goes with NFSv3.
pub const VERSION: u32 = 3;
/// The most entries of one ACL. Decoding does not check it.
pub const ENTRIES_MAX: usize = 1024;

procedures! {
    1 GETACL: GetAcl => GetAclOk, Option<Attributes>;
    2 SETACL: SetAcl => Option<Attributes>, Option<Attributes>;
}

/// GETACL returns a file's ACLs.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct GetAcl {
    /// The file.
    pub object: Handle,
    /// What to return: a union of the constants of [`Acls`].
    pub mask: u32,
}

/// What GETACL returns.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct GetAclOk {
    /// The file's attributes.
    pub attributes: Option<Attributes>,
    /// The file's ACLs.
    pub acls: Acls,
}

/// SETACL replaces a file's ACLs, and returns its attributes.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct SetAcl {
    /// The file.
    pub object: Handle,
    /// The new ACLs.
    pub acls: Acls,
}

/// The two ACLs of a file.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct Acls {
    /// Which parts are filled in: a union of this type's constants.
    pub mask: u32,
    /// Who may use the file. A file without an ACL is given the four entries that are equivalent to
    /// its mode.
    pub access: Acl,
    /// What new files inherit from a directory. It is empty if there is none.
    pub default: Acl,
}

impl Acls {
    /// The entries of the access ACL.
    pub const ACCESS: u32 = 0x1;
    /// The number of entries of the access ACL.
    pub const ACCESS_COUNT: u32 = 0x2;
    /// The entries of the default ACL.
    pub const DEFAULT: u32 = 0x4;
    /// The number of entries of the default ACL.
    pub const DEFAULT_COUNT: u32 = 0x8;
}

/// One ACL. Unless it is empty it has a mask entry, if only a copy of the owning group's.
#[derive(Clone, Debug, Decode, Default, Encode, PartialEq)]
pub struct Acl {
    /// The number of entries, even if `entries` was not asked for and is empty.
    pub count: u32,
    /// The entries, in any order.
    pub entries: Vec<Entry>,
}

/// One entry of an ACL, as in acl(5).
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, Ord, PartialEq, PartialOrd)]
pub struct Entry {
    /// Whom it is for: one of this type's constants, with [`Self::DEFAULT`] in a default ACL.
    pub tag: u32,
    /// The user or group, including the file's own; otherwise 0.
    pub id: u32,
    /// Read (4), write (2) and execute (1).
    pub permissions: u32,
}

impl Entry {
    /// The file's owner.
    pub const USER_OBJ: u32 = 0x01;
    /// A named user.
    pub const USER: u32 = 0x02;
    /// The file's group.
    pub const GROUP_OBJ: u32 = 0x04;
    /// A named group.
    pub const GROUP: u32 = 0x08;
    /// The most that named users and any group get.
    pub const MASK: u32 = 0x10;
    /// Everybody else.
    pub const OTHER: u32 = 0x20;
    /// Marks the entries of a default ACL.
    pub const DEFAULT: u32 = 0x1000;
}
