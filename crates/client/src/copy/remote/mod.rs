//! A server as a side of a copy.
//!
//! The longest futures are boxed here. Each would otherwise enlarge the futures of all its callers,
//! and a debug build keeps several copies of those on the stack.

mod destination;

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::PathBuf;

use bytes::Bytes;
use flitfs_runtime::Pool;

pub(super) use self::destination::RemoteDir;
use super::side::{Inode, Reader, Source};
use crate::acl::{Acl, StoredAcl};
use crate::mount::{Mount, SetAttributes, SetTime, XattrMode};
use crate::{
    Cause, DirEntry, Error, File, Follow, Metadata, NestedExports, ReadDir, Result, Version,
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
    type Inode = RemoteInode;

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

    async fn inode(&self) -> Result<RemoteInode> {
        Ok(RemoteInode(self.clone()))
    }

    async fn child(&self, name: &OsStr) -> Result<Self> {
        let path = self.path().join(name);
        let found = self.client().mount().lookup(self.node().handle, name).await;
        let found = found.map_err(self.client().error_at(&path))?;
        Ok(Self::new(self.client(), path, found))
    }

    async fn acl(&self) -> Result<Acl> {
        let acl = self.client().mount().acl(self.node()).await;
        acl.map_err(|cause| self.error(cause))
    }

    fn has_plain_acl(&self) -> bool {
        self.node().has_plain_acl
    }

    fn is_listed_with_acl(&self) -> bool {
        self.client().mount().version() != Version::V3
    }

    async fn cross(self, exports: &NestedExports) -> Result<Self> {
        Ok(Box::pin(exports.cross(&self)).await?.unwrap_or(self))
    }

    async fn hidden_exports(&self, exports: &NestedExports) -> Result<Vec<Error>> {
        Box::pin(exports.hidden_below(self)).await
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

    fn failed_name(listing: &ReadDir) -> Option<&OsStr> {
        listing.failed_name()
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

impl RemoteInode {
    fn mount(&self) -> &Mount {
        self.0.client().mount()
    }
}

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
        if file.metadata().is_symlink() && mount.setattr_follows_symlink(file.node()) {
            return Err(file.error(ErrorKind::Unsupported.into()));
        }
        warn_of_time(file, &settings);
        mount.check_alive().map_err(|cause| file.error(cause))?;
        let set = mount.set_attributes(file.node().handle, settings).await;
        set.map_err(|cause| file.error(cause))
    }

    async fn stored_acl(&self) -> Result<StoredAcl> {
        let acl = self.mount().stored_acl(self.0.node()).await;
        acl.map_err(|cause| self.0.error(cause))
    }

    fn keeps_acl_mask(&self) -> bool {
        self.mount().version() == Version::V3
    }

    async fn set_acl(&self, acl: &StoredAcl, mode: u32) -> Result<()> {
        let mut file = *self.0.node();
        file.metadata.mode = mode;
        let set = self.mount().set_acl(&file, acl).await;
        set.map_err(|cause| self.0.error(cause))
    }

    async fn xattr_names(&self) -> Result<Vec<OsString>> {
        let names = self.mount().list_xattrs(self.0.node().handle).await;
        names.map_err(|cause| self.0.error(cause))
    }

    async fn xattr(&self, name: &OsStr) -> Result<Vec<u8>> {
        let value = self.mount().get_xattr(self.0.node().handle, name).await;
        value.map_err(|cause| self.0.error(cause))
    }

    async fn set_xattr(&self, name: &OsStr, value: Option<Vec<u8>>) -> Result<()> {
        let (mount, file) = (self.mount(), self.0.node().handle);
        let set = match value {
            Some(value) => mount.set_xattr(file, name, &value, XattrMode::Either).await,
            None => mount.remove_xattr(file, name).await,
        };
        set.map_err(|cause| self.0.error(cause))
    }
}
