//! A server as a side of a copy.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use flitfs_rpc::rdma::Pool;

use super::side::{self, Destination, Draft, OPEN_DIRECTORY_MODE, Reader, Source};
use crate::model::{Node, Settings, Stability, Wanted};
use crate::mount::Opened;
use crate::path::Follow;
use crate::{Cause, Client, DirEntry, Error, File, Metadata, ReadDir, Result};

impl DirEntry {
    pub(super) async fn find(client: &Client, path: &Path, follow: Follow) -> Result<Self> {
        Ok(Self {
            client: client.clone(),
            path: path.into(),
            node: client.resolve(path, follow).await?,
        })
    }

    /// What gives the file this mode, if any, and the times of `source`.
    fn settings(&self, mode: Option<u32>, source: &Metadata) -> Settings {
        if !self.client.mount().can_carry(source.modified) {
            let url = self.client.url(&self.path);
            tracing::warn!("{url}: NFS cannot carry its time, so it gets the nearest that can be");
        }
        Settings {
            mode,
            size: None,
            accessed: Some(source.accessed),
            modified: Some(source.modified),
        }
    }

    async fn set(&self, settings: Settings) -> Result<()> {
        let mount = self.client.mount();
        mount.check_alive().map_err(|cause| self.error(cause))?;
        let set = mount.set_attributes(self.node.handle, settings).await;
        set.map_err(|cause| self.error(cause))
    }
}

impl Source for DirEntry {
    type Listing = ReadDir;
    type Reader = File;

    fn name(&self) -> &OsStr {
        self.name()
    }

    fn found(&self) -> &Metadata {
        self.metadata()
    }

    fn error(&self, cause: Cause) -> Error {
        self.client.at(&self.path)(cause)
    }

    async fn stat(&self) -> Result<Metadata> {
        self.open().await?.metadata().await
    }

    async fn follow(self) -> Result<Self> {
        Self::find(&self.client, &self.path, Follow::Yes).await
    }

    async fn target(&self) -> Result<PathBuf> {
        self.read_link().await
    }

    async fn list(&self) -> Result<ReadDir> {
        Ok(ReadDir::new(&self.client, self.node.handle, &self.path))
    }

    async fn next(listing: &mut ReadDir) -> Option<Result<Self>> {
        listing.next().await
    }

    async fn open(&self) -> Result<File> {
        let opened = Opened::new(self.node.handle);
        Ok(File::new(&self.client, opened, &self.path))
    }
}

impl Reader for File {
    async fn read_piece(&self, offset: u64, len: usize, _: &Pool) -> Result<(Bytes, Metadata)> {
        match self.read(offset, len, Wanted::DataAndMetadata).await? {
            (data, Some(metadata)) => Ok((data, metadata)),
            (data, None) => Ok((data, self.metadata().await?)),
        }
    }

    fn finds_holes(&self) -> bool {
        self.finds_holes()
    }

    async fn next_data(&self, offset: u64) -> Result<Option<Range<u64>>> {
        self.next_data(offset).await
    }

    fn remote(&self) -> Option<&File> {
        Some(self)
    }
}

#[derive(Clone)]
pub(super) struct RemoteDir(Arc<DirEntry>);

impl RemoteDir {
    pub(super) async fn open(client: &Client, path: &Path) -> Result<Self> {
        Ok(Self::new(
            client,
            path.into(),
            client.directory(path).await?,
        ))
    }

    fn new(client: &Client, path: PathBuf, node: Node) -> Self {
        let client = client.clone();
        Self(Arc::new(DirEntry { client, path, node }))
    }

    fn error(&self, name: &OsStr, cause: Cause) -> Error {
        self.0.client.at(&self.0.path.join(name))(cause)
    }

    async fn make_or_find(&self, name: &OsStr) -> Result<Node, Cause> {
        let (mount, dir) = (self.0.client.mount(), self.0.node.handle);
        let node = match mount.make_dir(dir, name, OPEN_DIRECTORY_MODE).await {
            // Which error wins for a name that exists in a directory closed to us is up to the server.
            Err(cause) if !cause.is_lasting() => mount.lookup(dir, name).await.or(Err(cause))?,
            made => return made,
        };
        if !node.metadata.is_dir() {
            return Err(ErrorKind::NotADirectory.into());
        }
        let mode = node.metadata.mode | OPEN_DIRECTORY_MODE;
        if mode != node.metadata.mode {
            mount
                .set_attributes(node.handle, Settings::mode(mode))
                .await?;
        }
        Ok(node)
    }

    fn temporary(&self, temporary: PathBuf, name: &OsStr, node: Node, file: Opened) -> RemoteDraft {
        let (client, path) = (self.0.client.clone(), self.0.path.join(name));
        RemoteDraft(Arc::new(Temporary {
            dir: self.clone(),
            temporary,
            file: File::new(&client, file, &path),
            entry: DirEntry { client, path, node },
        }))
    }
}

impl Destination for RemoteDir {
    type Draft = RemoteDraft;

    fn opened(&self) -> &Metadata {
        self.0.metadata()
    }

    async fn stat(&self) -> Result<Metadata> {
        self.0.stat().await
    }

    async fn look_up(&self, name: &OsStr) -> Result<Metadata> {
        let found = self.0.client.mount().lookup(self.0.node.handle, name).await;
        Ok(found.map_err(|cause| self.error(name, cause))?.metadata)
    }

    async fn enter(&self, name: &OsStr) -> Result<Self> {
        let node = self.make_or_find(name).await;
        let node = node.map_err(|cause| self.error(name, cause))?;
        Ok(Self::new(&self.0.client, self.0.path.join(name), node))
    }

    /// A server has put each change to a directory on stable storage before it replies.
    async fn finish(&self, source: Option<&Metadata>) -> Result<()> {
        let Some(source) = source else { return Ok(()) };
        self.0.set(self.0.settings(Some(source.mode), source)).await
    }

    async fn symlink(&self, name: &OsStr, target: &Path, source: &Metadata) -> Result<()> {
        let (mount, temporary) = (self.0.client.mount(), side::temporary_name());
        let made = mount.symlink(self.0.node.handle, temporary.as_os_str(), target);
        let node = made.await.map_err(|cause| self.error(name, cause))?;
        let draft = self.temporary(temporary, name, node, Opened::new(node.handle));
        super::file::or_discard(&draft, draft.publish(source).await).await
    }

    async fn draft(&self, name: &OsStr, contents: Option<&Bytes>) -> Result<(RemoteDraft, usize)> {
        let (mount, temporary) = (self.0.client.mount(), side::temporary_name());
        let dir = self.0.node.handle;
        let made = mount.create(dir, temporary.as_os_str(), side::DRAFT_MODE, contents);
        let made = made.await.map_err(|cause| self.error(name, cause))?;
        let draft = self.temporary(temporary, name, made.node, made.file);
        let written = made.written.map_or(0, |written| draft.0.file.note(written));
        Ok((draft, written))
    }
}

#[derive(Clone)]
pub(super) struct RemoteDraft(Arc<Temporary>);

struct Temporary {
    dir: RemoteDir,
    temporary: PathBuf,
    /// Under its final name.
    entry: DirEntry,
    file: File,
}

impl Temporary {
    async fn publish(&self, source: &Metadata) -> Result<(), Cause> {
        let Self {
            entry, temporary, ..
        } = self;
        let mode = side::mode_for(source, entry.metadata());
        let settings = entry.settings(source.is_file().then_some(mode), source);
        let dir = self.dir.0.node.handle;
        let (from, to) = ((dir, temporary.as_os_str()), (dir, entry.name()));
        let mount = entry.client.mount();
        mount.check_alive()?;
        mount
            .rename(entry.node.handle, Some(settings), from, to)
            .await
    }

    async fn discard(&self) -> Result<(), Cause> {
        let (mount, dir) = (self.entry.client.mount(), self.dir.0.node.handle);
        mount.check_alive()?;
        mount.remove_file(dir, self.temporary.as_os_str()).await
    }
}

impl Draft for RemoteDraft {
    async fn write(&self, offset: u64, data: Bytes, stability: Stability) -> Result<()> {
        self.0.file.write(offset, data, stability).await
    }

    async fn copy_from(&self, source: &File, range: Range<u64>) -> Result<u64> {
        self.0.file.copy_from(source, range).await
    }

    async fn extend(&self, size: u64) -> Result<()> {
        let settings = Settings {
            size: Some(size),
            ..Settings::default()
        };
        self.0.entry.set(settings).await
    }

    async fn commit(&self) -> Result<()> {
        self.0.file.sync().await
    }

    async fn publish(&self, source: &Metadata) -> Result<()> {
        let published = self.0.publish(source).await;
        published.map_err(|cause| self.0.entry.error(cause))
    }

    async fn discard(&self) -> Result<()> {
        let removed = self.0.discard().await;
        removed.map_err(|cause| self.0.dir.error(self.0.temporary.as_os_str(), cause))
    }
}
