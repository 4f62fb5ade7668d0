//! A directory on a server as the destination of a copy.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{RemoteInode, warn_of_time};
use crate::copy::file;
use crate::copy::permissions::SHARED_BITS;
use crate::copy::side::{self, Destination, TempFile};
use crate::mount::{AccessMask, Creation, Handle, Mount, Node, OpenFile, SetAttributes, Stability};
use crate::{Cause, Client, DirEntry, Error, File, Follow, Metadata, NestedExports, Result};

#[derive(Clone)]
pub(in crate::copy) struct RemoteDir {
    dir: Arc<DirEntry>,
    origin: Origin,
}

/// How a directory of the destination came to be.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Origin {
    /// It was there before the copy.
    Found,
    Made,
    /// It was not there, and yet MKDIR found its name taken, as when that call is retransmitted and
    /// runs twice.
    Appeared,
}

impl RemoteDir {
    pub(in crate::copy) async fn open(client: &Client, path: &Path) -> Result<Self> {
        Self::new(client.entry(path, Follow::Yes).await?, Origin::Found)
    }

    fn mount(&self) -> &Mount {
        self.dir.client().mount()
    }

    fn handle(&self) -> Handle {
        self.dir.node().handle
    }

    fn entry(&self, name: &OsStr, node: Node) -> DirEntry {
        DirEntry::new(self.dir.client(), self.dir.path().join(name), node)
    }

    fn error(&self, name: &OsStr, cause: Cause) -> Error {
        self.dir.client().error_at(&self.dir.path().join(name))(cause)
    }

    fn new(dir: DirEntry, origin: Origin) -> Result<Self> {
        if !dir.metadata().is_dir() {
            return Err(dir.error(ErrorKind::NotADirectory.into()));
        }
        let dir = Arc::new(dir);
        Ok(Self { dir, origin })
    }

    async fn unlink(&self, name: &OsStr) -> Result<()> {
        let error = |cause| self.error(name, cause);
        self.mount().check_alive().map_err(error)?;
        let removed = self.mount().remove_file(self.handle(), name).await;
        removed.map_err(error)
    }

    fn temp_file(
        &self,
        temporary: OsString,
        name: &OsStr,
        node: Node,
        file: OpenFile,
    ) -> RemoteTempFile {
        let entry = self.entry(name, node);
        RemoteTempFile(Arc::new(RemoteTempFileInner {
            dir: self.clone(),
            temporary: Mutex::new(temporary),
            file: Mutex::new(File::new(entry.client(), entry.path(), file)),
            entry,
        }))
    }
}

impl Destination for RemoteDir {
    type TempFile = RemoteTempFile;
    type Inode = RemoteInode;
    type Entry = DirEntry;
    type Link = Handle;

    fn initial_metadata(&self) -> &Metadata {
        self.dir.metadata()
    }

    fn is_new(&self) -> bool {
        self.origin == Origin::Made
    }

    fn has_own_mode(&self) -> bool {
        match self.origin {
            Origin::Found => true,
            Origin::Made => false,
            Origin::Appeared => self.initial_metadata().mode & SHARED_BITS != 0,
        }
    }

    fn as_entry(&self) -> DirEntry {
        DirEntry::clone(&self.dir)
    }

    async fn look_up(&self, name: &OsStr) -> Result<DirEntry> {
        let found = self.mount().lookup(self.handle(), name).await;
        Ok(self.entry(name, found.map_err(|cause| self.error(name, cause))?))
    }

    async fn inode(&self, file: &DirEntry) -> Result<RemoteInode> {
        Ok(RemoteInode(file.clone()))
    }

    /// ACCESS gives no reason for a refusal. If the directory cannot be changed either, as in a
    /// read-only export, the error of making a file there says more.
    async fn may_write(&self, file: &DirEntry) -> Result<bool> {
        let may_modify = async |handle| match self.mount().access(handle, AccessMask::MODIFY).await
        {
            Ok(granted) => Ok(!granted.is_empty()),
            Err(cause) if cause.kind() == ErrorKind::Unsupported => Ok(true),
            Err(cause) => Err(file.error(cause)),
        };
        if may_modify(file.node().handle).await? {
            return Ok(true);
        }
        if !may_modify(self.handle()).await? {
            let (temp_file, _) = self
                .create_temp_file(file.name(), side::temporary_name(), None)
                .await?;
            temp_file.discard().await?;
        }
        Ok(false)
    }

    async fn remove(&self, entry: &DirEntry) -> Result<()> {
        if entry.metadata().is_dir() {
            Err(entry.error(ErrorKind::IsADirectory.into()))
        } else {
            self.unlink(entry.name()).await
        }
    }

    async fn remove_dir(&self, entry: &DirEntry) -> Result<()> {
        let removed = self.mount().remove_dir(self.handle(), entry.name()).await;
        removed.map_err(|cause| entry.error(cause))
    }

    async fn open_dir(&self, entry: &DirEntry) -> Result<Self> {
        Self::new(entry.clone(), Origin::Found)
    }

    async fn create_dir(&self, name: &OsStr, mode: u32) -> Result<Self> {
        match Box::pin(self.mount().create_dir(self.handle(), name, mode)).await {
            Ok(made) => Self::new(self.entry(name, made), Origin::Made),
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
                Self::new(self.look_up(name).await?, Origin::Appeared)
            }
            Err(cause) => Err(self.error(name, cause)),
        }
    }

    fn nearest_time(&self, time: SystemTime) -> SystemTime {
        if self.mount().can_represent(time) {
            return time;
        }
        let last = |since: Duration| Duration::new(u32::MAX.into(), since.subsec_nanos());
        let since = time.duration_since(SystemTime::UNIX_EPOCH);
        SystemTime::UNIX_EPOCH + since.map_or(Duration::ZERO, last)
    }

    async fn cross(self, exports: &NestedExports) -> Result<Self> {
        // Only in NFSv3 can a new directory be covered by an export. NFSv4 would have shown the
        // export's root under that name.
        if self.is_new() && self.mount().crosses_exports() {
            return Ok(self);
        }
        Ok(Box::pin(exports.cross(&self.dir))
            .await?
            .map_or(self, |top| Self {
                dir: Arc::new(top),
                origin: Origin::Found,
            }))
    }

    /// A server has put each change to a directory on stable storage before it replies.
    async fn flush(&self) -> Result<()> {
        Ok(())
    }

    async fn symlink(
        &self,
        name: &OsStr,
        temporary: OsString,
        target: &Path,
        source: &Metadata,
    ) -> Result<()> {
        let mount = self.mount();
        let made = mount.temporary_symlink(self.handle(), &temporary, target);
        let node = made.await.map_err(|cause| self.error(name, cause))?;
        let temp_file = self.temp_file(temporary, name, node, mount.open_unchecked(node.handle));
        let times = (!mount.setattr_follows_symlink(&node)).then(|| side::settings(None, source));
        let published = match temp_file.publish(times).await {
            // Not every server sets the times of a symlink.
            Err(error) if error.cause().is_refusal() => temp_file.publish(None).await,
            published => published,
        };
        if published.is_err() {
            file::discard(&temp_file).await;
        }
        published
    }

    fn link_to(file: &DirEntry) -> Handle {
        file.node().handle
    }

    async fn hard_link(&self, &file: &Handle, name: &OsStr, temporary: OsString) -> Result<()> {
        let (mount, dir) = (self.mount(), self.handle());
        match mount.hard_link(file, dir, &temporary).await {
            // The name is random, so the call has run twice.
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
            linked => linked.map_err(|cause| self.error(name, cause))?,
        }
        let renamed = mount.rename(file, (dir, &temporary), (dir, name)).await;
        if renamed.is_err() {
            self.unlink(&temporary).await?;
        }
        renamed.map_err(|cause| self.error(name, cause))
    }

    async fn create_temp_file(
        &self,
        name: &OsStr,
        temporary: OsString,
        contents: Option<&Bytes>,
    ) -> Result<(RemoteTempFile, usize)> {
        let mount = self.mount();
        let how = Creation::Temporary(contents);
        let made = mount.create(self.handle(), &temporary, side::TEMP_FILE_MODE, how);
        let made = Box::pin(made)
            .await
            .map_err(|cause| self.error(name, cause))?;
        let temp_file = self.temp_file(temporary, name, made.node, made.file);
        Ok((temp_file, made.written))
    }

    async fn adopt(
        &self,
        file: &DirEntry,
        name: &OsStr,
        temporary: OsString,
    ) -> Result<RemoteTempFile> {
        let opened = self.mount().open_unchecked(file.node().handle);
        let temp_file = self.temp_file(file.name().into(), name, *file.node(), opened);
        temp_file.checkpoint(temporary).await?;
        Ok(temp_file)
    }
}

#[derive(Clone)]
pub(in crate::copy) struct RemoteTempFile(Arc<RemoteTempFileInner>);

struct RemoteTempFileInner {
    dir: RemoteDir,
    temporary: Mutex<OsString>,
    /// The file, with its final name as its path.
    entry: DirEntry,
    /// The open file. Its handle may be newer than that of `entry`.
    file: Mutex<File>,
}

impl RemoteTempFileInner {
    fn file(&self) -> File {
        self.file.lock().clone()
    }

    /// Follows the file to its new name `to`. A server whose handles stand for paths, as rclone's
    /// do, has made the old handle stale.
    async fn refresh_handle(&self, to: &OsStr) -> Result<()> {
        let entry = &self.entry;
        let found = self.dir.mount().lookup(self.dir.handle(), to).await;
        let found = found.map_err(|cause| entry.error(cause))?;
        if found.handle != self.file().as_open_file().handle()
            && found.metadata.id() == entry.metadata().id()
        {
            let opened = self.dir.mount().open_unchecked(found.handle);
            *self.file.lock() = File::new(entry.client(), entry.path(), opened);
        }
        Ok(())
    }

    /// Sets the attributes `first`, if any, and then renames the file to `to`.
    async fn rename(&self, first: Option<SetAttributes>, to: &OsStr) -> Result<()> {
        let mount = self.dir.mount();
        let dir = self.dir.handle();
        let file = self.file().as_open_file().handle();
        let from = self.temporary.lock().clone();
        let error = |cause| self.entry.error(cause);
        mount.check_alive().map_err(error)?;
        let renamed = mount.set_and_rename(file, first, (dir, &from), (dir, to));
        renamed.await.map_err(error)
    }
}

impl TempFile for RemoteTempFile {
    type Inode = RemoteInode;

    fn initial_metadata(&self) -> &Metadata {
        self.0.entry.metadata()
    }

    fn inode(&self) -> RemoteInode {
        let entry = &self.0.entry;
        let node = Node::new(self.0.file().as_open_file().handle(), *entry.metadata());
        RemoteInode(DirEntry::new(entry.client(), entry.path(), node))
    }

    async fn write(&self, offset: u64, data: Bytes, stability: Stability) -> Result<()> {
        let file = self.0.file();
        let written = file.as_open_file().write(offset, data, stability).await;
        written.map_err(|cause| file.error(cause))
    }

    async fn copy_from(&self, source: &File, range: Range<u64>) -> Result<u64> {
        let file = self.0.file();
        let copied = file
            .as_open_file()
            .copy_range(source.as_open_file(), range.clone(), range.start)
            .await;
        copied.map_err(|cause| file.error(cause))
    }

    async fn set_len(&self, size: u64) -> Result<()> {
        self.0.file().set_len(size).await
    }

    async fn commit(&self) -> Result<()> {
        self.0.file().sync().await
    }

    async fn checkpoint(&self, temporary: OsString) -> Result<()> {
        self.0.rename(None, &temporary).await?;
        self.0.temporary.lock().clone_from(&temporary);
        self.0.refresh_handle(&temporary).await
    }

    async fn publish(&self, settings: Option<SetAttributes>) -> Result<()> {
        let entry = &self.0.entry;
        warn_of_time(entry, &settings.unwrap_or_default());
        self.0.rename(settings, entry.name()).await
    }

    async fn discard(&self) -> Result<()> {
        let temporary = self.0.temporary.lock().clone();
        self.0.dir.unlink(&temporary).await
    }
}
