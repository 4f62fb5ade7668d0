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
    /// The name may exist or not.
    Either = 0,
    /// The name must not exist.
    Create = 1,
    /// The name must exist.
    Replace = 2,
}

/// LISTXATTRS returns names.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct ListXattrs {
    /// The cookie of the previous reply, or 0 to start.
    pub cookie: u64,
    /// The most bytes of [`ListXattrsOk`].
    pub maxcount: u32,
}

/// What LISTXATTRS returns.
#[derive(Clone, Debug, Decode, Encode, PartialEq)]
pub struct ListXattrsOk<'a> {
    /// The cookie to continue from.
    pub cookie: u64,
    /// The names.
    pub names: Vec<&'a [u8]>,
    /// Whether these are the last names.
    pub eof: bool,
}

/// REMOVEXATTR removes this name.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct RemoveXattr<'a>(pub &'a [u8]);
