//! The interface between a server and the files that it serves.

use std::fs::File;
use std::ops::ControlFlow;
use std::sync::Arc;

use crate::{
    Access, Attributes, Context, Error, FileId, Limits, Name, NewFile, Result, SetAttributes, Usage,
};

/// A tree of files.
///
/// A call [resolves](Self::resolve) its id once, the server checks the caller against the mode bits
/// that come back, and the operation acts on that same node. An implementation therefore need not
/// check permissions, though it may refuse more than the mode bits do.
///
/// Every method that changes something returns [`Error::ReadOnly`] unless it is overridden, and,
/// apart from an unstable write, returns only once the change is on stable storage.
pub trait FileSystem: Send + Sync + 'static {
    /// A resolved file. It stays the same file while it is held, whatever becomes of its names.
    type Node: Send + Sync + 'static;

    /// The id of the top directory.
    fn root(&self) -> FileId;

    /// Finds the file that `id` names, and its present attributes; [`Error::Stale`] if it is gone.
    fn resolve(&self, cx: &Context, id: &FileId) -> Result<(Self::Node, Attributes)>;

    /// The present attributes of `node`.
    fn attributes(&self, cx: &Context, node: &Self::Node) -> Result<Attributes>;

    /// Finds `name` in `dir`, without following a symlink.
    fn lookup(&self, cx: &Context, dir: &Self::Node, name: Name) -> Result<Entry>;

    /// The directory that holds `dir`. The root is its own parent.
    fn parent(&self, cx: &Context, dir: &Self::Node) -> Result<Entry>;

    /// Shows `visit` the entries of `dir` that follow `after`, without `.` and `..`.
    ///
    /// Returns `Continue` at the end of the directory, or `Break` as soon as `visit` does. `visit`
    /// may call back into the file system. An entry that exists throughout a listing is seen exactly
    /// once, however the directory changes between calls.
    fn read_dir(
        &self,
        cx: &Context,
        dir: &Self::Node,
        after: Cookie,
        visit: &mut Visitor,
    ) -> Result<ControlFlow<()>>;

    /// Fills `buffer` from `offset` and returns the count, which is short only at the end of the
    /// file. Any offset past the end, however large, reads nothing.
    fn read(
        &self,
        cx: &Context,
        file: &Self::Node,
        offset: u64,
        buffer: &mut [u8],
    ) -> Result<usize>;

    /// Lends a descriptor for `sendfile`, if the caller may read the range and it looks cached.
    /// After `None`, use [`Self::read`].
    fn lend(
        &self,
        _: &Context,
        _file: &Self::Node,
        _offset: u64,
        _len: usize,
    ) -> Option<Arc<File>> {
        None
    }

    /// The target of a symlink.
    fn read_link(&self, _: &Context, _link: &Self::Node) -> Result<Vec<u8>> {
        Err(Error::Invalid)
    }

    /// The most that the caller may do to `node` by rules other than its mode bits, such as an ACL.
    /// This is for telling clients; the operations enforce those rules themselves.
    fn access(&self, _: &Context, _node: &Self::Node) -> Result<Access> {
        Ok(Access::ALL)
    }

    /// How full the file system that holds `node` is.
    fn usage(&self, _: &Context, _node: &Self::Node) -> Result<Usage> {
        Ok(Usage::default())
    }

    /// The limits of the file system that holds `node`.
    fn limits(&self, _: &Context, _node: &Self::Node) -> Result<Limits> {
        Ok(Limits::default())
    }

    /// Changes the attributes of `node`.
    fn set_attributes(&self, _: &Context, _node: &Self::Node, _: &SetAttributes) -> Result<()> {
        Err(Error::ReadOnly)
    }

    /// Writes `data` at `offset` and returns the count, which is short only if the rest failed.
    fn write(
        &self,
        _: &Context,
        _file: &Self::Node,
        _offset: u64,
        _data: &[u8],
        _: Stability,
    ) -> Result<usize> {
        Err(Error::ReadOnly)
    }

    /// Puts every earlier write to `file` on stable storage.
    fn commit(&self, _: &Context, _file: &Self::Node) -> Result<()> {
        Err(Error::ReadOnly)
    }

    /// A number that changes whenever unstable writes may have been lost since the start.
    ///
    /// A server folds it into its write verifier, reading it before a write and after a commit. If
    /// the two agree and the commit succeeded, the data is safe.
    fn write_epoch(&self) -> u64 {
        0
    }

    /// Makes a file called `name` in `dir`, owned by the caller; [`Error::Exists`] if there is one.
    fn create(
        &self,
        _: &Context,
        _dir: &Self::Node,
        _: Name,
        _: NewFile,
        _: &SetAttributes,
    ) -> Result<Entry> {
        Err(Error::ReadOnly)
    }

    /// Gives `file` one more name, in `dir`.
    fn link(&self, _: &Context, _file: &Self::Node, _dir: &Self::Node, _: Name) -> Result<()> {
        Err(Error::ReadOnly)
    }

    /// Removes a name of anything but a directory.
    fn remove_file(&self, _: &Context, _dir: &Self::Node, _: Name) -> Result<()> {
        Err(Error::ReadOnly)
    }

    /// Removes an empty directory.
    fn remove_dir(&self, _: &Context, _dir: &Self::Node, _: Name) -> Result<()> {
        Err(Error::ReadOnly)
    }

    /// Moves a file in one step, replacing what had the new name, as `rename(2)` does.
    fn rename(
        &self,
        _: &Context,
        _from_dir: &Self::Node,
        _from: Name,
        _to_dir: &Self::Node,
        _to: Name,
    ) -> Result<()> {
        Err(Error::ReadOnly)
    }
}

/// A file that was looked up or made.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Entry {
    /// Its id.
    pub id: FileId,
    /// Its attributes at that moment.
    pub attributes: Attributes,
}

/// Receives the entries of a directory, and says whether it wants more.
pub type Visitor<'a> = dyn FnMut(DirEntry<'_>) -> ControlFlow<()> + 'a;

/// One entry of a listing.
#[derive(Clone, Copy, Debug)]
pub struct DirEntry<'a> {
    /// Its name.
    pub name: Name<'a>,
    /// Its [`Attributes::fileid`]; for a mount point, possibly that of the covered directory.
    pub fileid: u64,
    /// Where to go on after it. At least [`Cookie::MIN`].
    pub cookie: Cookie,
}

/// A place in a directory that stays valid while the directory changes.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Cookie(pub u64);

impl Cookie {
    /// Before the first entry.
    pub const START: Self = Self(0);

    /// The least cookie of an entry. 1 and 2 are left to the server, for `.` and `..`
    /// (RFC 8881 §18.23.3), and are never passed to [`FileSystem::read_dir`].
    pub const MIN: Self = Self(3);
}

/// How much of a write is on stable storage when it returns.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Stability {
    /// Perhaps none of it, until [`FileSystem::commit`].
    Unstable,
    /// The data, and the metadata needed to find it.
    Data,
    /// The data and all of the file's metadata.
    File,
}
