//! The kinds of file that can be made, and the rules for making them that back ends share.

use crate::{
    Attributes, Caller, Device, Error, FileType, Limits, Result, SetAttributes, SetTime, Timestamp,
};

/// What [`FileSystem::create`](crate::FileSystem::create) makes.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum NewFile<'a> {
    /// An empty regular file.
    Regular,
    /// An empty regular file that keeps this verifier in its times until they are next set. Making
    /// it again with the same verifier succeeds and returns the same file (RFC 1813 §3.3.8).
    Exclusive([u8; 8]),
    /// An empty directory.
    Directory,
    /// A symlink with this target.
    Symlink(&'a [u8]),
    /// A block device.
    BlockDevice(Device),
    /// A character device.
    CharDevice(Device),
    /// A Unix-domain socket.
    Socket,
    /// A named pipe.
    Fifo,
}

impl NewFile<'_> {
    /// The type of the file once it is made.
    pub fn file_type(&self) -> FileType {
        match self {
            Self::Regular | Self::Exclusive(_) => FileType::Regular,
            Self::Directory => FileType::Directory,
            Self::Symlink(_) => FileType::Symlink,
            Self::BlockDevice(_) => FileType::BlockDevice,
            Self::CharDevice(_) => FileType::CharDevice,
            Self::Socket => FileType::Socket,
            Self::Fifo => FileType::Fifo,
        }
    }

    pub(crate) fn device(&self) -> Device {
        match self {
            Self::BlockDevice(device) | Self::CharDevice(device) => *device,
            _ => Device::default(),
        }
    }

    /// Checks the request, and splits it into the mode and whatever else must be set afterwards.
    pub(crate) fn initial_attributes(
        &self,
        caller: Caller,
        set: &SetAttributes,
    ) -> Result<(u32, SetAttributes)> {
        let mut rest = SetAttributes {
            mode: None,
            // As with Linux nfsd, an owner that the caller may not choose is ignored.
            uid: set.uid.filter(|_| caller.uid == 0),
            size: set.size.filter(|&size| size > 0 && *self == Self::Regular),
            ..*set
        };
        if rest.size > Some(Limits::default().file_bytes_max) {
            return Err(Error::TooLarge);
        }
        let mode = match *self {
            Self::Symlink(target) if target.len() > TARGET_BYTES_MAX => {
                return Err(Error::NameTooLong);
            }
            Self::Symlink(target) if target.is_empty() || target.contains(&0) => {
                return Err(Error::Invalid);
            }
            Self::Symlink(_) => 0o777,
            Self::Exclusive(verifier) => {
                [rest.atime, rest.mtime] = verifier_times(verifier).map(|at| Some(SetTime::To(at)));
                // The client sets the real mode in a later call, so the file is private until then.
                set.mode.unwrap_or(0o600)
            }
            Self::Directory => set.mode.unwrap_or(0o755),
            _ => set.mode.unwrap_or(0o644),
        };
        Ok((mode & 0o7777, rest))
    }

    /// Whether this is a retransmission of the exclusive create that made `file`.
    pub(crate) fn made(&self, file: &Attributes) -> bool {
        matches!(*self, Self::Exclusive(verifier)
            if file.file_type == FileType::Regular
                && file.size == 0
                && [file.atime, file.mtime] == verifier_times(verifier))
    }
}

/// An owned [`NewFile`], which can be moved to another thread.
pub(crate) enum NewFileBuf {
    Symlink(Box<[u8]>),
    Other(NewFile<'static>),
}

impl NewFileBuf {
    pub(crate) fn as_new_file(&self) -> NewFile<'_> {
        match self {
            Self::Symlink(target) => NewFile::Symlink(target),
            Self::Other(new) => *new,
        }
    }
}

impl From<NewFile<'_>> for NewFileBuf {
    fn from(new: NewFile) -> Self {
        Self::Other(match new {
            NewFile::Symlink(target) => return Self::Symlink(target.into()),
            NewFile::Regular => NewFile::Regular,
            NewFile::Exclusive(verifier) => NewFile::Exclusive(verifier),
            NewFile::Directory => NewFile::Directory,
            NewFile::BlockDevice(device) => NewFile::BlockDevice(device),
            NewFile::CharDevice(device) => NewFile::CharDevice(device),
            NewFile::Socket => NewFile::Socket,
            NewFile::Fifo => NewFile::Fifo,
        })
    }
}

/// The atime and mtime that store `verifier`. The top bit of each half is dropped, because some
/// file systems cannot store times after 2038.
fn verifier_times(verifier: [u8; 8]) -> [Timestamp; 2] {
    let verifier = i64::from_be_bytes(verifier);
    [verifier >> 32, verifier].map(|half| Timestamp {
        seconds: half & 0x7fff_ffff,
        nanoseconds: 0,
    })
}

/// Linux's `PATH_MAX`, less its NUL.
const TARGET_BYTES_MAX: usize = 4095;
