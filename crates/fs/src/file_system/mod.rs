//! The interface between a server and the files that it serves.

pub(crate) mod copy;

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;

use crate::{
    Access, AclKind, Attributes, Context, Cookie, Entry, Error, FileId, Limits, Listing, Lock,
    LockHolder, LockKind, Name, NewFile, OnBreak, OpenFile, PosixAcl, Result, SetAttributes, Usage,
    Watch,
};

/// A tree of files.
///
/// A call [resolves](Self::resolve) its id once, the server checks the caller against the mode bits
/// that come back, and the operation acts on that same node. An implementation therefore need not
/// check permissions, though it may refuse more than the mode bits do.
///
/// Write the methods as `async fn`. They run on the server's event loops, which are tokio runtimes,
/// so they must not block: await a reply, or give blocking work to [`Workers`](crate::Workers). A
/// method that waits holds up only its own call, and is polled to its end unless the server stops.
/// Nodes, open files and watches are dropped on those loops too.
///
/// Apart from an unstable write, a method that changes something returns only once the change is on
/// stable storage. Unless overridden, the changing methods up to [`rename`](Self::rename) return
/// [`Error::ReadOnly`]. The methods after `rename` are optional: NFSv4 and its locks work without
/// them.
pub trait FileSystem: Send + Sync + 'static {
    /// A resolved file. It stays the same file while it is held, whatever becomes of its names.
    type Node: Send + Sync + 'static;

    /// The id of the top directory.
    fn root(&self) -> FileId;

    /// Finds the file that `id` names, and its present attributes; [`Error::Stale`] if it is gone.
    fn resolve(
        &self,
        cx: &Context,
        id: &FileId,
    ) -> impl Future<Output = Result<(Self::Node, Attributes)>> + Send;

    /// The present attributes of `node`.
    fn attributes(
        &self,
        cx: &Context,
        node: &Self::Node,
    ) -> impl Future<Output = Result<Attributes>> + Send;

    /// Finds `name` in `dir`, without following a symlink.
    fn lookup(
        &self,
        cx: &Context,
        dir: &Self::Node,
        name: Name,
    ) -> impl Future<Output = Result<Entry>> + Send;

    /// The directory that holds `dir`. The root is its own parent.
    fn parent(&self, cx: &Context, dir: &Self::Node) -> impl Future<Output = Result<Entry>> + Send;

    /// Adds to `listing` the entries of `dir` that follow `after`, without `.` and `..`, until it
    /// is full or there are no more.
    ///
    /// An entry that exists throughout is listed exactly once, however the directory changes
    /// between calls.
    fn read_dir(
        &self,
        cx: &Context,
        dir: &Self::Node,
        after: Cookie,
        listing: &mut Listing,
    ) -> impl Future<Output = Result<()>> + Send;

    /// Reads `len` bytes from `offset`, or fewer only at the end of the file. Any offset past the
    /// end, however large, reads nothing.
    ///
    /// The bytes are sent as they are. If they need a buffer, take it from [`Context::pool`].
    fn read(
        &self,
        cx: &Context,
        file: &Self::Node,
        offset: u64,
        len: usize,
    ) -> impl Future<Output = Result<Bytes>> + Send;

    /// An open file to `sendfile` a range from, if the caller may read the range and it looks
    /// cached. After `None`, the server calls [`Self::read`].
    fn sendfile_source(
        &self,
        _: &Context,
        _file: &Self::Node,
        _offset: u64,
        _len: usize,
    ) -> impl Future<Output = Option<Arc<File>>> + Send {
        async { None }
    }

    /// The target of a symlink.
    fn read_link(
        &self,
        _: &Context,
        _link: &Self::Node,
    ) -> impl Future<Output = Result<Vec<u8>>> + Send {
        async { Err(Error::Invalid) }
    }

    /// The most that the caller may do to `node` by rules other than its mode bits, such as an ACL.
    /// This is for telling clients; the operations enforce those rules themselves.
    fn access(
        &self,
        _: &Context,
        _node: &Self::Node,
    ) -> impl Future<Output = Result<Access>> + Send {
        async { Ok(Access::ALL) }
    }

    /// What the ACL of `node` lets the caller do, if it has one. An ACL takes the place of the mode
    /// bits for the group and for others, and the group bits then hold its mask.
    fn acl(
        &self,
        _: &Context,
        _node: &Self::Node,
    ) -> impl Future<Output = Result<Option<Access>>> + Send {
        async { Ok(None) }
    }

    /// One of the POSIX ACLs of `node`, for clients to read. In a directory with a default ACL,
    /// [`create`](Self::create) gets modes without the client's umask, and must apply that ACL.
    fn posix_acl(
        &self,
        _: &Context,
        _node: &Self::Node,
        _: AclKind,
    ) -> impl Future<Output = Result<PosixAcl>> + Send {
        async { Ok(PosixAcl::default()) }
    }

    /// Replaces one of the POSIX ACLs of `node`, or removes it if `acl` is empty. An access ACL
    /// sets the permission bits too. The change is on stable storage when this returns. A file
    /// system that can do this says so in its [`Limits`].
    fn set_posix_acl(
        &self,
        _: &Context,
        _node: &Self::Node,
        _: AclKind,
        _acl: &PosixAcl,
    ) -> impl Future<Output = Result<()>> + Send {
        async { Err(Error::Unsupported) }
    }

    /// Identifies the mount that holds `node`: 0 is the mount of the top directory. A file on a
    /// different mount from its directory has a different [`Attributes::fsid`] too.
    fn mount(&self, _node: &Self::Node) -> u64 {
        0
    }

    /// Names the part of the tree that a file lies in, where parts can stall by themselves, as
    /// mounted disks do. A part that stalls then holds up no call on the others.
    ///
    /// `id` has not been verified, so it may be anything that a client has made up.
    fn volume(_id: &FileId) -> u64 {
        0
    }

    /// The paths from the top directory that are known to lead to `node`. Only the rules of an
    /// exports file and the server's status need them.
    fn paths(
        &self,
        _: &Context,
        _node: &Self::Node,
    ) -> impl Future<Output = Result<Vec<PathBuf>>> + Send {
        async { Err(Error::Unsupported) }
    }

    /// How full the file system that holds `node` is.
    fn usage(&self, _: &Context, _node: &Self::Node) -> impl Future<Output = Result<Usage>> + Send {
        async { Ok(Usage::default()) }
    }

    /// The limits of the file system that holds `node`.
    fn limits(
        &self,
        _: &Context,
        _node: &Self::Node,
    ) -> impl Future<Output = Result<Limits>> + Send {
        async { Ok(Limits::default()) }
    }

    /// Changes the attributes of `node`.
    fn set_attributes(
        &self,
        _: &Context,
        _node: &Self::Node,
        _: &SetAttributes,
    ) -> impl Future<Output = Result<()>> + Send {
        async { Err(Error::ReadOnly) }
    }

    /// Writes `data` at `offset` and returns the count, which is short only if the rest failed.
    fn write(
        &self,
        _: &Context,
        _file: &Self::Node,
        _offset: u64,
        _data: Bytes,
        _: Stability,
    ) -> impl Future<Output = Result<usize>> + Send {
        async { Err(Error::ReadOnly) }
    }

    /// Puts every earlier write to `file` on stable storage.
    fn commit(&self, _: &Context, _file: &Self::Node) -> impl Future<Output = Result<()>> + Send {
        async { Err(Error::ReadOnly) }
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
    ) -> impl Future<Output = Result<Entry>> + Send {
        async { Err(Error::ReadOnly) }
    }

    /// Gives `file` one more name, in `dir`.
    fn link(
        &self,
        _: &Context,
        _file: &Self::Node,
        _dir: &Self::Node,
        _: Name,
    ) -> impl Future<Output = Result<()>> + Send {
        async { Err(Error::ReadOnly) }
    }

    /// Removes a name of anything but a directory.
    fn remove_file(
        &self,
        _: &Context,
        _dir: &Self::Node,
        _: Name,
    ) -> impl Future<Output = Result<()>> + Send {
        async { Err(Error::ReadOnly) }
    }

    /// Removes an empty directory.
    fn remove_dir(
        &self,
        _: &Context,
        _dir: &Self::Node,
        _: Name,
    ) -> impl Future<Output = Result<()>> + Send {
        async { Err(Error::ReadOnly) }
    }

    /// Moves a file in one step, replacing what had the new name, as `rename(2)` does.
    fn rename(
        &self,
        _: &Context,
        _from_dir: &Self::Node,
        _from: Name,
        _to_dir: &Self::Node,
        _to: Name,
    ) -> impl Future<Output = Result<()>> + Send {
        async { Err(Error::ReadOnly) }
    }

    /// Reserves what [`open`](Self::open) will need for a file that this call is about to create in
    /// `dir`, so that the open cannot be refused after the file has been made.
    fn prepare_open(
        &self,
        _: &Context,
        _dir: &Self::Node,
    ) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// Holds a regular file open, or fails with [`Error::TooManyOpenFiles`]. `None` says that this
    /// file system holds nothing: the file is resolved by its id each time.
    fn open(
        &self,
        _: &Context,
        _file: &Self::Node,
        _: Access,
    ) -> impl Future<Output = Result<Option<Box<dyn OpenFile<Self::Node>>>>> + Send {
        async { Ok(None) }
    }

    /// Makes the holder of all clients' locks on an open file. It must be able to hold locks of the
    /// given kind.
    ///
    /// The server itself detects conflicts between its clients, so a holder serves only to keep
    /// other programs out. `None` says that no other program takes locks.
    fn lock_holder(
        &self,
        _: &Context,
        _file: &Self::Node,
        _: LockKind,
    ) -> impl Future<Output = Result<Option<Box<dyn LockHolder>>>> + Send {
        async { Ok(None) }
    }

    /// Returns a lock on `file` that conflicts with the given one, if there is any.
    fn test_lock(
        &self,
        _: &Context,
        _file: &Self::Node,
        _: Lock,
    ) -> impl Future<Output = Result<Option<Lock>>> + Send {
        async { Ok(None) }
    }

    /// Calls the [`OnBreak`] at the next change to a regular file's contents, attributes or names,
    /// whoever makes it. A change may have to wait until the watch is dropped. After `None`, no
    /// client is given a delegation of the file.
    fn watch(
        &self,
        _: &Context,
        _file: &Self::Node,
        _: OnBreak,
    ) -> impl Future<Output = Option<Watch>> + Send {
        async { None }
    }

    /// Where the first data or hole at or after `offset` starts. The end of the file counts as a
    /// hole, but from there on nothing is found.
    fn seek(
        &self,
        cx: &Context,
        file: &Self::Node,
        offset: u64,
        what: Seek,
    ) -> impl Future<Output = Result<Option<u64>>> + Send {
        async move {
            let size = self.attributes(cx, file).await?.size;
            Ok((offset < size).then_some(match what {
                Seek::Data => offset,
                Seek::Hole => size,
            }))
        }
    }

    /// Reserves storage for a range, making the file longer if it ends before.
    fn allocate(
        &self,
        _: &Context,
        _file: &Self::Node,
        _offset: u64,
        _len: u64,
    ) -> impl Future<Output = Result<()>> + Send {
        async { Err(Error::Unsupported) }
    }

    /// Makes a range a hole. The size stays as it is.
    fn deallocate(
        &self,
        _: &Context,
        _file: &Self::Node,
        _offset: u64,
        _len: u64,
    ) -> impl Future<Output = Result<()>> + Send {
        async { Err(Error::Unsupported) }
    }

    /// Copies up to `len` bytes from one file and offset to another, and returns the count. The
    /// ranges do not overlap. The default reads and writes.
    fn copy(
        &self,
        cx: &Context,
        from: (&Self::Node, u64),
        to: (&Self::Node, u64),
        len: u64,
    ) -> impl Future<Output = Result<u64>> + Send {
        copy::through_memory(self, cx, from, to, len)
    }

    /// Like [`Self::copy`], but all in one step, as by sharing the storage.
    fn clone_range(
        &self,
        _: &Context,
        _from: (&Self::Node, u64),
        _to: (&Self::Node, u64),
        _len: u64,
    ) -> impl Future<Output = Result<()>> + Send {
        async { Err(Error::Unsupported) }
    }

    /// The value of a user's extended attribute. Names have no `user.` in front. A file system
    /// that has them says so in its [`Limits`].
    fn xattr(
        &self,
        _: &Context,
        _node: &Self::Node,
        _name: &[u8],
    ) -> impl Future<Output = Result<Vec<u8>>> + Send {
        async { Err(Error::Unsupported) }
    }

    /// The names of the extended attributes of `node`, in any order.
    fn xattr_names(
        &self,
        _: &Context,
        _node: &Self::Node,
    ) -> impl Future<Output = Result<Vec<Vec<u8>>>> + Send {
        async { Err(Error::Unsupported) }
    }

    /// Sets an extended attribute of a regular file or a directory.
    fn set_xattr(
        &self,
        _: &Context,
        _node: &Self::Node,
        _name: &[u8],
        _value: &[u8],
        _: XattrMode,
    ) -> impl Future<Output = Result<()>> + Send {
        async { Err(Error::Unsupported) }
    }

    /// Removes an extended attribute.
    fn remove_xattr(
        &self,
        _: &Context,
        _node: &Self::Node,
        _name: &[u8],
    ) -> impl Future<Output = Result<()>> + Send {
        async { Err(Error::Unsupported) }
    }
}

/// How much of a write is on stable storage when it returns.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Stability {
    /// Nothing need be stable until [`FileSystem::commit`].
    Unstable,
    /// The data, and the metadata needed to find it.
    Data,
    /// The data and all of the file's metadata.
    File,
}

/// What to look for in a sparse file.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Seek {
    /// Stored bytes, even if they are zeros.
    Data,
    /// A range that reads as zeros and is not stored.
    Hole,
}

/// Whether an extended attribute that is being set may, or must, exist already.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum XattrMode {
    /// The attribute may exist or not.
    Either,
    /// Fails with [`Error::Exists`] if the attribute exists.
    Create,
    /// Fails with [`Error::NoXattr`] if the attribute does not exist.
    Replace,
}
