//! The calls on one export, over whichever version of NFS. Nothing above this asks which.
//!
//! What holds for every version is done here: checking the server's answers, and dealing with a
//! change that ran twice. A call that is sent again after a lost connection may do so if the server
//! has forgotten its reply. The second run then fails because of the first.
//!
//! Programs use new names as locks, and a name stays taken for as long as another holds the lock.
//! So "file exists" counts as success only if the file is provably ours: it has our verifier, or a
//! random name. A rename counts as done if the file that we had just found is at the new name, and
//! a removal if the name is gone.

pub(crate) mod access;

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytes::Bytes;
use flitfs_runtime::Pool;

use crate::acl::Acl;
use crate::connection::Connection;
use crate::model::{
    ChangeOutcome, Export, Handle, Limits, ListingCursor, NameInDir, Naming, NewObject, Node, Page,
    ReadRequest, ReadResult, SetAttributes, Stability, TARGET_BYTES_MAX, Verifier, WriteResult,
};
use crate::{Cause, FileType, LockKind, Metadata, Mode, Usage, Version, v3, v4};

/// An export that is in use.
pub(crate) enum Mount {
    V3(v3::Mount),
    V4(v4::Mount),
}

/// Evaluates an expression that reads the same for each version.
macro_rules! either {
    ($this:expr, $mount:ident => $body:expr) => {
        match $this {
            Mount::V3($mount) => $body,
            Mount::V4($mount) => $body,
        }
    };
}

/// A regular file, with what the server holds for us on it. That is given back when this is dropped.
#[derive(Debug)]
pub(crate) struct OpenFile {
    pub(crate) handle: Handle,
    pub(crate) is_new: bool,
    state: v4::LazyOpen,
}

impl OpenFile {
    /// It takes no call: the file is opened on the server once there is need.
    pub(crate) fn new(handle: Handle) -> Self {
        Self {
            handle,
            is_new: false,
            state: v4::LazyOpen::default(),
        }
    }

    /// Fails if the server has let go of a lock that was taken through this.
    pub(crate) fn check_locks(&self) -> Result<(), Cause> {
        self.state.check_locks()
    }

    fn v4(&self) -> v4::OpenRef<'_> {
        v4::OpenRef {
            handle: &self.handle,
            open: &self.state,
        }
    }
}

/// A regular file that was just made.
pub(crate) struct Created {
    pub(crate) node: Node,
    pub(crate) file: OpenFile,
    /// How much of its contents it got in the same call.
    pub(crate) written: Option<WriteResult>,
}

/// How a regular file is made. Each way fails if the name is taken, and they differ in what
/// happens when the call runs twice.
#[derive(Clone, Copy)]
pub(crate) enum Creation<'a> {
    /// The second run finds the name taken.
    Guarded,
    /// The second run knows the file by its verifier. Clearing that takes one more call.
    Exclusive,
    /// The name is random, so the file is ours. If all of its contents are given, it may get them
    /// at once, as by a stable write.
    Temporary(Option<&'a Bytes>),
}

impl Mount {
    pub(crate) async fn v3(connection: Connection, export: Export) -> Result<Self, Cause> {
        v3::Mount::new(connection, export).await.map(Self::V3)
    }

    pub(crate) fn version(&self) -> Version {
        match self {
            Self::V3(_) => Version::V3,
            Self::V4(mount) => mount.lease.version(),
        }
    }

    pub(crate) fn export(&self) -> &Path {
        either!(self, mount => &mount.export.path)
    }

    pub(crate) fn covers(&self, path: &Path) -> bool {
        let export = either!(self, mount => &mount.export);
        path.starts_with(&export.path) && !export.inner.iter().any(|it| path.starts_with(it))
    }

    /// The exports that MOUNT listed below this one, if it was asked.
    pub(crate) fn inner(&self) -> &[PathBuf] {
        either!(self, mount => &mount.export.inner)
    }

    /// Takes note of the exports that MOUNT lists below this one.
    pub(crate) fn with_inner(mut self, inner: &[PathBuf]) -> Self {
        either!(&mut self, mount => mount.export.inner = inner.into());
        self
    }

    pub(crate) fn root(&self) -> Handle {
        either!(self, mount => mount.export.root)
    }

    pub(crate) fn limits(&self) -> Limits {
        either!(self, mount => mount.limits)
    }

    /// Whether a lookup can lead into another export.
    pub(crate) fn crosses_exports(&self) -> bool {
        matches!(self, Self::V4(_))
    }

    /// Whether a listing can bring the ACLs of its files.
    pub(crate) fn lists_acls(&self) -> bool {
        matches!(self, Self::V4(_))
    }

    /// Whether a time lies in the protocol's range. Any other becomes the nearest that does.
    pub(crate) fn can_represent(&self, time: SystemTime) -> bool {
        matches!(self, Self::V4(_)) || v3::can_represent(time)
    }

    /// Whether the attributes that are set on `symlink` would land on what it leads to.
    pub(crate) fn setattr_follows_symlink(&self, symlink: &Node) -> bool {
        matches!(self, Self::V3(mount) if mount.setattr_follows_symlink(symlink))
    }

    /// Fails if the server has just stayed silent for a whole timeout.
    pub(crate) fn check_alive(&self) -> Result<(), Cause> {
        self.connection().check_alive()
    }

    /// Where to take buffers for data that is to be written.
    pub(crate) fn pool(&self) -> Pool {
        self.connection().rpc.pool()
    }

    pub(crate) fn connection(&self) -> &Connection {
        either!(self, mount => mount.connection())
    }

    pub(crate) async fn node(&self, file: Handle) -> Result<Node, Cause> {
        either!(self, mount => mount.node(file).await)
    }

    pub(crate) async fn set_attributes(
        &self,
        file: Handle,
        to: SetAttributes,
    ) -> Result<(), Cause> {
        either!(self, mount => mount.set_attributes(file, to).await)
    }

    /// Like [`Self::set_attributes`], but returns the attributes after that if the reply has them.
    pub(crate) async fn set_and_describe(
        &self,
        file: Handle,
        to: SetAttributes,
    ) -> Result<Option<Metadata>, Cause> {
        either!(self, mount => mount.set_and_describe(file, to).await)
    }

    /// A file's ACL, as far as the server shows it.
    pub(crate) async fn acl(&self, file: &Node) -> Result<Acl, Cause> {
        match either!(self, mount => mount.acl(file).await) {
            Err(cause) if cause.kind() == ErrorKind::Unsupported => Ok(Acl::default()),
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => Ok(Acl::unreadable()),
            acl => acl,
        }
    }

    /// All of a file that is shorter than `len`, its attributes and its ACL, if one call brings them.
    pub(crate) async fn read_with_acl(
        &self,
        file: &Node,
        len: usize,
    ) -> Result<Option<(Bytes, Metadata, Acl)>, Cause> {
        let Self::V4(mount) = self else {
            return Ok(None);
        };
        match mount.read_with_acl(file, len).await {
            // The ACL may not be ours to read. Any other failure will show again.
            Err(cause) if cause.kind() != ErrorKind::TimedOut => Ok(None),
            read => read,
        }
    }

    /// Which of the `wanted` ACCESS bits the server grants.
    pub(crate) async fn access(&self, file: Handle, wanted: u32) -> Result<u32, Cause> {
        either!(self, mount => mount.access(file, wanted).await)
    }

    pub(crate) async fn usage(&self, file: Handle) -> Result<Usage, Cause> {
        either!(self, mount => mount.usage(file).await)
    }

    pub(crate) async fn read_link(&self, symlink: Handle) -> Result<PathBuf, Cause> {
        let target = either!(self, mount => mount.read_link(symlink).await?);
        if !(1..=TARGET_BYTES_MAX).contains(&target.len()) || target.contains(&0) {
            return Err(Cause::Protocol("a symbolic link has an impossible target"));
        }
        Ok(OsStr::from_bytes(&target).into())
    }
}

/// The calls on a directory's entries.
impl Mount {
    pub(crate) async fn read_dir(
        &self,
        dir: Handle,
        cursor: &mut ListingCursor,
    ) -> Result<Page, Cause> {
        either!(self, mount => mount.read_dir(dir, cursor).await)
    }

    pub(crate) async fn lookup(&self, dir: Handle, name: &OsStr) -> Result<Node, Cause> {
        Ok(self.descend(NameInDir::new(dir, name)?, &[]).await?[0])
    }

    /// The file at `first`, and as many of the names `below` it as the same call leads through.
    pub(crate) async fn descend(
        &self,
        first: NameInDir<'_>,
        below: &[&[u8]],
    ) -> Result<Vec<Node>, Cause> {
        match self {
            Self::V3(mount) => Ok(vec![mount.lookup(first).await?]),
            Self::V4(mount) => mount.descend(first, below).await,
        }
    }

    pub(crate) async fn remove_file(&self, dir: Handle, name: &OsStr) -> Result<(), Cause> {
        self.remove(NameInDir::new(dir, name)?, FileType::Regular)
            .await
    }

    pub(crate) async fn remove_dir(&self, dir: Handle, name: &OsStr) -> Result<(), Cause> {
        let place = NameInDir::new(dir, name)?;
        self.remove(place, FileType::Directory).await
    }

    /// Moves `file` from one directory and name to another, having `first` set its attributes.
    pub(crate) async fn rename(
        &self,
        file: Handle,
        first: Option<SetAttributes>,
        from: (Handle, &OsStr),
        to: (Handle, &OsStr),
    ) -> Result<(), Cause> {
        let (old, new) = (NameInDir::new(from.0, from.1)?, NameInDir::new(to.0, to.1)?);
        let first = first.map(|settings| (file, settings));
        let attempt = either!(self, mount => mount.rename(first, old, new).await?);
        if attempt.failed_as_second_run(ErrorKind::NotFound)
            && self.lookup(to.0, to.1).await?.handle == file
        {
            return Ok(());
        }
        attempt.result
    }

    async fn remove(&self, place: NameInDir<'_>, file_type: FileType) -> Result<(), Cause> {
        let attempt = match self {
            Self::V3(mount) => mount.remove(place, file_type).await?,
            Self::V4(mount) => mount.remove(place).await?,
        };
        match attempt.failed_as_second_run(ErrorKind::NotFound) {
            true => Ok(()),
            false => attempt.result,
        }
    }
}

/// The calls that make a new name.
impl Mount {
    /// Makes a regular file.
    pub(crate) async fn create(
        &self,
        dir: Handle,
        name: &OsStr,
        mode: impl Into<Mode>,
        how: Creation<'_>,
    ) -> Result<Created, Cause> {
        let (place, mode, state) = (
            NameInDir::new(dir, name)?,
            mode.into(),
            v4::LazyOpen::default(),
        );
        let (node, written) = match how {
            Creation::Exclusive => (self.create_exclusive(place, mode, &state).await?, None),
            Creation::Guarded => {
                let attempt = self.create_guarded(place, mode, None, &state).await?;
                self.made(attempt, place, Naming::Shared).await?
            }
            Creation::Temporary(contents) => {
                let attempt = self.create_guarded(place, mode, contents, &state).await?;
                self.made(attempt, place, Naming::Random).await?
            }
        };
        let file = OpenFile {
            handle: node.handle,
            is_new: true,
            state,
        };
        Ok(Created {
            node,
            file,
            written,
        })
    }

    pub(crate) async fn create_dir(
        &self,
        dir: Handle,
        name: &OsStr,
        mode: impl Into<Mode>,
    ) -> Result<Node, Cause> {
        let (place, mode) = (NameInDir::new(dir, name)?, mode.into());
        let attempt = either!(self, mount => mount.create_dir(place, mode).await?);
        Ok(self.made(attempt, place, Naming::Shared).await?.0)
    }

    pub(crate) async fn symlink(
        &self,
        dir: Handle,
        name: &OsStr,
        target: &Path,
        naming: Naming,
    ) -> Result<Node, Cause> {
        let place = NameInDir::new(dir, name)?;
        let target = Bytes::copy_from_slice(target.as_os_str().as_bytes());
        let attempt = either!(self, mount => mount.symlink(place, target).await?);
        Ok(self.made(attempt, place, naming).await?.0)
    }

    pub(crate) async fn hard_link(
        &self,
        file: Handle,
        dir: Handle,
        name: &OsStr,
    ) -> Result<(), Cause> {
        let place = NameInDir::new(dir, name)?;
        let attempt = either!(self, mount => mount.hard_link(file, place).await?);
        attempt.claim(Naming::Shared)
    }

    async fn create_guarded(
        &self,
        place: NameInDir<'_>,
        mode: Mode,
        contents: Option<&Bytes>,
        state: &v4::LazyOpen,
    ) -> Result<ChangeOutcome<NewObject>, Cause> {
        match self {
            Self::V3(mount) => mount.create(place, mode).await,
            Self::V4(mount) => {
                let contents = contents.filter(|data| data.len() <= mount.limits.write_bytes);
                mount.create(place, mode, contents, state).await
            }
        }
    }

    /// The server keeps the verifier in the file's times until SETATTR replaces them. In version 3
    /// the file has no mode until then either (RFC 1813 §3.3.8, RFC 8881 §18.16.3).
    async fn create_exclusive(
        &self,
        place: NameInDir<'_>,
        mode: Mode,
        state: &v4::LazyOpen,
    ) -> Result<Node, Cause> {
        let (mode_to_set, attempt) = match self {
            Self::V3(mount) => (
                Some(mount.final_mode(place.dir, mode).await?),
                mount.create_exclusive(place).await?,
            ),
            Self::V4(mount) => (None, mount.create_exclusive(place, mode, state).await?),
        };
        let node = match self.made(attempt, place, Naming::Shared).await {
            Err(cause) if cause.kind() == ErrorKind::Unsupported => {
                let attempt = self.create_guarded(place, mode, None, state).await?;
                return Ok(self.made(attempt, place, Naming::Shared).await?.0);
            }
            made => made?.0,
        };
        let set = self.replace_verifier(node.handle, mode_to_set).await;
        if set.is_err() && self.check_alive().is_ok() {
            // The caller is told that it has no lock, and so would never remove this one.
            let _ = self.remove(place, FileType::Regular).await;
        }
        set.map(|()| node)
    }

    async fn replace_verifier(&self, file: Handle, mode: Option<u32>) -> Result<(), Cause> {
        let times = SetAttributes::server_time();
        match self
            .set_attributes(file, SetAttributes { mode, ..times })
            .await
        {
            // Some file systems refuse chmod, and have given the file the permissions that they want.
            Err(cause) if cause.is_refusal() && mode.is_some() => {
                self.set_attributes(file, times).await
            }
            set => set,
        }
    }

    async fn made(
        &self,
        attempt: ChangeOutcome<NewObject>,
        place: NameInDir<'_>,
        naming: Naming,
    ) -> Result<(Node, Option<WriteResult>), Cause> {
        let NewObject { node, written } = attempt.claim(naming)?;
        match node {
            Some(node) => Ok((node, written)),
            None => Ok((self.descend(place, &[]).await?[0], written)),
        }
    }
}

/// The calls on a file's contents.
impl Mount {
    pub(crate) async fn read(
        &self,
        file: &OpenFile,
        offset: u64,
        len: usize,
        wanted: ReadRequest,
    ) -> Result<ReadResult, Cause> {
        let len = len.min(self.limits().read_bytes);
        let read = match self {
            Self::V3(mount) => mount.read(file.handle, offset, len).await?,
            Self::V4(mount) => mount.read(file.v4(), offset, len, wanted).await?,
        };
        if read.data.len() > len {
            return Err(Cause::Protocol("a READ has the wrong length"));
        }
        if read.data.is_empty() && len > 0 && !read.eof {
            return Err(Cause::Protocol("a READ has neither data nor end of file"));
        }
        Ok(read)
    }

    /// Writes the start of `data`.
    pub(crate) async fn write(
        &self,
        file: &OpenFile,
        offset: u64,
        data: &Bytes,
        stability: Stability,
    ) -> Result<WriteResult, Cause> {
        let len = data.len().min(self.limits().write_bytes);
        let data = data.slice(..len);
        let written = match self {
            Self::V3(mount) => mount.write(file.handle, offset, data, stability).await?,
            Self::V4(mount) => mount.write(file.v4(), offset, data, stability).await?,
        };
        written.checked(len)
    }

    pub(crate) async fn commit(&self, file: &OpenFile) -> Result<Verifier, Cause> {
        either!(self, mount => mount.commit(file.handle).await)
    }

    /// Whether [`Self::next_data`] may find any holes.
    pub(crate) fn finds_holes(&self) -> bool {
        self.version() >= Version::V4_2
    }

    /// The first run of data at or after `offset`, if there is any. It may reach past the file's end.
    pub(crate) async fn next_data(
        &self,
        file: &OpenFile,
        offset: u64,
    ) -> Result<Option<Range<u64>>, Cause> {
        match self {
            Self::V4(mount) if self.finds_holes() => mount.next_data(file.v4(), offset).await,
            _ => Ok(Some(offset..u64::MAX)),
        }
    }

    /// Has the server copy the start of `range` from a file of the export `from` to the same place
    /// in `file`. It returns `None` if that is not to be had.
    pub(crate) async fn copy(
        &self,
        file: &OpenFile,
        (from, source): (&Self, &OpenFile),
        range: Range<u64>,
    ) -> Result<Option<WriteResult>, Cause> {
        match (self, from) {
            (Self::V4(mount), Self::V4(from))
                if self.version() >= Version::V4_2 && mount.lease.is(&from.lease) =>
            {
                mount.copy(file.v4(), source.v4(), range).await
            }
            _ => Ok(None),
        }
    }

    /// Locks `range`. Unless it `waits`, it returns false if another lock is in the way.
    pub(crate) async fn lock(
        &self,
        file: &OpenFile,
        range: Range<u64>,
        kind: LockKind,
        waits: bool,
    ) -> Result<bool, Cause> {
        self.with_locks()?.lock(file.v4(), range, kind, waits).await
    }

    pub(crate) async fn unlock(&self, file: &OpenFile, range: Range<u64>) -> Result<(), Cause> {
        self.with_locks()?.unlock(file.v4(), range).await
    }

    fn with_locks(&self) -> Result<&v4::Mount, Cause> {
        match self {
            Self::V3(_) => Err(Cause::NoLocks),
            Self::V4(mount) => Ok(mount),
        }
    }
}
