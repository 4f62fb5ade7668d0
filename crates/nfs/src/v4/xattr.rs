//! The current file's extended attributes (RFC 8276). Names lack Linux's `user.` prefix.

use flitfs_xdr::{Decode, Encode};

use super::ChangeInfo;

super::operations! {
    GETXATTR: GetXattr<'_> => &'r [u8];
    LISTXATTRS: ListXattrs => ListXattrsOk<'r>;
    REMOVEXATTR: RemoveXattr<'_> => ChangeInfo;
    SETXATTR: SetXattr<'_> => ChangeInfo;
}

/// GETXATTR returns the value of this name.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct GetXattr<'a>(pub &'a [u8]);

/// SETXATTR gives a name a value.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct SetXattr<'a> {
    /// Whether the name may or must exist.
    pub how: SetXattrHow,
    /// The name.
    pub name: &'a [u8],
    /// The value.
    pub value: &'a [u8],
}

/// What SETXATTR expects (`setxattr_option4`).
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, PartialEq)]
pub enum SetXattrHow {
    /// Nothing.
    Either = 0,
    /// That the name is new.
    Create = 1,
    /// That it exists.
    Replace = 2,
}

/// LISTXATTRS returns names.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct ListXattrs {
    /// Where to go on, or 0 to start.
    pub cookie: u64,
    /// The most bytes of [`ListXattrsOk`].
    pub maxcount: u32,
}

/// What LISTXATTRS returns.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct ListXattrsOk<'a> {
    /// Where to go on.
    pub cookie: u64,
    /// The names.
    pub names: Vec<&'a [u8]>,
    /// Whether they are the last.
    pub eof: bool,
}

/// REMOVEXATTR removes this name.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct RemoveXattr<'a>(pub &'a [u8]);
