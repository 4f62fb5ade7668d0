//! A server as a side of a copy.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use flitfs_runtime::Pool;
use parking_lot::Mutex;

use super::permissions::SHARED_BITS;
use super::side::{self, Destination, Inode, NEW_DIRECTORY_MODE, Reader, Source, TempFile};
use crate::acl::Acl;
use crate::mount::{
    AccessMask, Creation, Handle, Mount, Node, OpenFile, SetAttributes, SetTime, Stability,
};
use crate::{
    Cause, Client, DirEntry, Error, File, Follow, Metadata, NestedExports, ReadDir, Result,
};

fn warn_of_time(file: &DirEntry, settings: &SetAttributes) {
    if let Some(SetTime::Client(time)) = settings.modified
        && !file.client().mount().can_represent(time)
    {
        let url = file.client().url(file.path());
        tracing::warn!("{url}: NFS cannot carry its time, so it gets the nearest that can be");
    }
}

impl Source for DirEntry {
    type Listing = ReadDir;
    type Reader = File;

    fn name(&self) -> &OsStr {
        self.name()
    }

    fn metadata(&self) -> &Metadata {
        self.metadata()
    }

    fn error(&self, cause: Cause) -> Error {
        self.error(cause)
    }

    async fn stat(&self) -> Result<Metadata> {
        let metadata = self.client().mount().metadata(self.node().handle).await;
        metadata.map_err(|cause| self.error(cause))
    }

    async fn acl(&self) -> Result<Acl> {
        let acl = self.client().mount().acl(self.node()).await;
        acl.map_err(|cause| self.error(cause))
    }

    fn has_plain_acl(&self) -> bool {
        self.node().has_plain_acl
    }

    async fn cross(self, exports: &NestedExports) -> Result<Self> {
        Ok(exports.cross(&self).await?.unwrap_or(self))
    }

    async fn hidden_exports(&self, exports: &NestedExports) -> Result<Vec<Error>> {
        exports.hidden_below(self).await
    }

    async fn follow(self) -> Result<Self> {
        self.client().entry(self.path(), Follow::Yes).await
    }

    async fn target(&self) -> Result<PathBuf> {
        self.read_link().await
    }

    async fn list(&self) -> Result<ReadDir> {
        Ok(self.read_dir())
    }

    fn ask_for_acls(listing: &mut ReadDir) {
        listing.ask_for_acls();
    }

    async fn next(listing: &mut ReadDir) -> Option<Result<Self>> {
        listing.next().await
    }

    async fn open(&self) -> Result<File> {
        let open = self.client().mount().open_deferred(self.node());
        Ok(File::new(self.client(), self.path(), open))
    }

    async fn read_with_acl(
        &self,
        file: &File,
        len: usize,
        _: &Pool,
    ) -> Result<(Bytes, Metadata, Acl)> {
        let read = file.as_open_file().read_with_acl(len).await;
        read.map_err(|cause| self.error(cause))
    }
}

impl Reader for File {
    async fn read_piece(&self, offset: u64, len: usize, _: &Pool) -> Result<(Bytes, Metadata)> {
        let read = self.as_open_file().read_with_metadata(offset, len).await;
        read.map_err(|cause| self.error(cause))
    }

    fn finds_holes(&self) -> bool {
        self.as_open_file().mount().finds_holes()
    }

    async fn next_data(&self, offset: u64) -> Result<Option<Range<u64>>> {
        let data = self.as_open_file().next_data(offset).await;
        data.map_err(|cause| self.error(cause))
    }

    fn remote(&self) -> Option<&File> {
        Some(self)
    }
}

pub(super) struct RemoteInode(pub(super) DirEntry);

impl Inode for RemoteInode {
    fn subject(&self) -> impl Display {
        self.0.client().url(self.0.path())
    }

    async fn stat(&self) -> Result<Metadata> {
        self.0.stat().await
    }

    async fn set(&self, settings: SetAttributes) -> Result<Option<Metadata>> {
        let file = &self.0;
        let mount = file.client().mount();
        warn_of_time(file, &settings);
        mount.check_alive().map_err(|cause| file.error(cause))?;
        let set = mount.set_attributes(file.node().handle, settings).await;
        set.map_err(|cause| file.error(cause))
    }
}

#[derive(Clone)]
pub(super) struct RemoteDir {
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
    pub(super) async fn open(client: &Client, path: &Path) -> Result<Self> {
        let dir = client.entry(path, Follow::Yes).await?;
        if !dir.metadata().is_dir() {
            return Err(dir.error(ErrorKind::NotADirectory.into()));
        }
        Ok(Self {
            dir: Arc::new(dir),
            origin: Origin::Found,
        })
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

    /// Opens the directory `name`, making it if need be.
    async fn make_or_find(&self, name: &OsStr) -> Result<(Node, Origin), Cause> {
        let mount = self.mount();
        let dir = self.handle();
        if self.origin != Origin::Made {
            match mount.lookup(dir, name).await {
                Err(cause) if cause.kind() == ErrorKind::NotFound => {}
                found => return Ok((found?, Origin::Found)),
            }
        }
        match mount.create_dir(dir, name, NEW_DIRECTORY_MODE).await {
            Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
                Ok((mount.lookup(dir, name).await?, Origin::Appeared))
            }
            made => Ok((made?, Origin::Made)),
        }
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

    async fn open_or_create_dir(&self, name: &OsStr) -> Result<Self> {
        let found = self.make_or_find(name).await;
        let (node, origin) = found.map_err(|cause| self.error(name, cause))?;
        if !node.metadata.is_dir() {
            return Err(self.error(name, ErrorKind::NotADirectory.into()));
        }
        let dir = Arc::new(self.entry(name, node));
        Ok(Self { dir, origin })
    }

    async fn cross(self, exports: &NestedExports) -> Result<Self> {
        // Only in NFSv3 can a new directory be covered by an export. NFSv4 would have shown the
        // export's root under that name.
        if self.is_new() && self.mount().crosses_exports() {
            return Ok(self);
        }
        Ok(exports.cross(&self.dir).await?.map_or(self, |top| Self {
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
            super::file::discard(&temp_file).await;
        }
        published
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
        let made = made.await.map_err(|cause| self.error(name, cause))?;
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
pub(super) struct RemoteTempFile(Arc<RemoteTempFileInner>);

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
