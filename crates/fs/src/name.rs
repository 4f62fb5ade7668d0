//! File names that cannot leave their directory.

use std::fmt;

/// The name of one entry of a directory: 1 to 255 bytes, no slash or NUL, neither `.` nor `..`.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub struct Name<'a>(&'a [u8]);

impl<'a> Name<'a> {
    /// The longest name, in bytes.
    pub const LEN_MAX: usize = 255;

    /// Checks `bytes`, which need not be UTF-8.
    pub fn new<B: AsRef<[u8]> + ?Sized>(bytes: &'a B) -> Result<Self, NameError> {
        match bytes.as_ref() {
            b"" => Err(NameError::Empty),
            b"." => Err(NameError::Dot),
            b".." => Err(NameError::DotDot),
            bytes if bytes.len() > Self::LEN_MAX => Err(NameError::TooLong),
            bytes if bytes.contains(&b'/') || bytes.contains(&0) => Err(NameError::SlashOrNul),
            bytes => Ok(Self(bytes)),
        }
    }

    /// The name itself.
    pub fn as_bytes(self) -> &'a [u8] {
        self.0
    }
}

impl fmt::Debug for Name<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0.escape_ascii())
    }
}

/// An owned [`Name`], which can be moved to another thread.
pub(crate) struct NameBuf(Box<[u8]>);

impl NameBuf {
    pub(crate) fn as_name(&self) -> Name<'_> {
        Name(&self.0)
    }
}

impl From<Name<'_>> for NameBuf {
    fn from(name: Name) -> Self {
        Self(name.0.into())
    }
}

/// Why some bytes are not a [`Name`].
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub enum NameError {
    /// There are no bytes.
    #[error("the name is empty")]
    Empty,
    /// The name is `.`, which stands for the directory itself.
    #[error("the name is \".\"")]
    Dot,
    /// The name is `..`; [`FileSystem::parent`](crate::FileSystem::parent) looks that up.
    #[error("the name is \"..\"")]
    DotDot,
    /// There are more than [`Name::LEN_MAX`] bytes.
    #[error("the name is longer than 255 bytes")]
    TooLong,
    /// One of the bytes is a slash or NUL.
    #[error("the name holds a slash or a NUL byte")]
    SlashOrNul,
}
