//! A server as a side of a copy.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use flitfs_rpc::rdma::Pool;

use super::side::{self, Destination, Draft, OPEN_DIRECTORY_MODE, Reader, Source};
use crate::path::Follow;
use crate::v3::{Node, Stability};
use crate::{Cause, Client, DirEntry, Error, File, Metadata, ReadDir, Result};

impl DirEntry {
    pub(super) async fn find(client: &Client, path: &Path, follow: Follow) -> Result<Self> {
        Ok(Self {
            client: client.clone(),
            path: path.into(),
            node: client.resolve(path, follow).await?,
        })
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
        Ok(File::new(&self.client, self.node.handle, &self.path))
    }
}

impl Reader for File {
    async fn read_piece(&self, offset: u64, len: usize, _: &Pool) -> Result<(Bytes, Metadata)> {
        match self.read(offset, len).await? {
            (data, Some(metadata)) => Ok((data, metadata)),
            (data, None) => Ok((data, self.metadata().await?)),
        }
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
        let (session, dir) = (self.0.client.session(), self.0.node.handle);
        let node = match session.make_dir(dir, name, OPEN_DIRECTORY_MODE).await {
            // Which error wins for a name that exists in a directory closed to us is up to the server.
            Err(cause) if !cause.is_lasting() => session.lookup(dir, name).await.or(Err(cause))?,
            made => return made,
        };
        if !node.metadata.is_dir() {
            return Err(ErrorKind::NotADirectory.into());
        }
        let mode = node.metadata.mode | OPEN_DIRECTORY_MODE;
        if mode != node.metadata.mode {
            session
                .set_attributes(node.handle, Some(mode), None)
                .await?;
        }
        Ok(node)
    }

    fn temporary(&self, temporary: PathBuf, name: &OsStr, node: Node) -> RemoteDraft {
        let file = File::new(&self.0.client, node.handle, &self.0.path.join(name));
        RemoteDraft(Arc::new(Temporary {
            dir: self.clone(),
            temporary,
            name: name.into(),
            node,
            file,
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

    async fn enter(&self, name: &OsStr) -> Result<Self> {
        let node = self.make_or_find(name).await;
        let node = node.map_err(|cause| self.error(name, cause))?;
        Ok(Self::new(&self.0.client, self.0.path.join(name), node))
    }

    /// A server has put each change to a directory on stable storage before it replies.
    async fn finish(&self, source: Option<&Metadata>) -> Result<()> {
        let Some(source) = source else { return Ok(()) };
        let session = self.0.client.session();
        let set = session.set_attributes(self.0.node.handle, Some(source.mode), Some(source));
        set.await.map_err(|cause| self.0.error(cause))
    }

    async fn symlink(&self, name: &OsStr, target: &Path, source: &Metadata) -> Result<()> {
        let (session, temporary) = (self.0.client.session(), side::temporary_name());
        let made = session.symlink(self.0.node.handle, temporary.as_os_str(), target);
        let node = made.await.map_err(|cause| self.error(name, cause))?;
        let draft = self.temporary(temporary, name, node);
        super::file::or_discard(&draft, draft.publish(source).await).await
    }

    async fn draft(&self, name: &OsStr) -> Result<RemoteDraft> {
        let (session, temporary) = (self.0.client.session(), side::temporary_name());
        let made = session.create(self.0.node.handle, temporary.as_os_str(), side::DRAFT_MODE);
        let node = made.await.map_err(|cause| self.error(name, cause))?;
        Ok(self.temporary(temporary, name, node))
    }
}

#[derive(Clone)]
pub(super) struct RemoteDraft(Arc<Temporary>);

struct Temporary {
    dir: RemoteDir,
    temporary: PathBuf,
    name: PathBuf,
    node: Node,
    file: File,
}

impl Temporary {
    async fn publish(&self, source: &Metadata) -> Result<(), Cause> {
        let (session, dir) = (self.dir.0.client.session(), self.dir.0.node.handle);
        let mode = side::mode_for(source, &self.node.metadata);
        let mode = source.is_file().then_some(mode);
        let file = self.node.handle;
        session.set_attributes(file, mode, Some(source)).await?;
        let (from, to) = (self.temporary.as_os_str(), self.name.as_os_str());
        session.rename(file, (dir, from), (dir, to)).await
    }
}

impl Draft for RemoteDraft {
    async fn write(&self, offset: u64, data: Bytes, stability: Stability) -> Result<()> {
        self.0.file.write(offset, data, stability).await
    }

    async fn commit(&self) -> Result<()> {
        self.0.file.sync().await
    }

    async fn publish(&self, source: &Metadata) -> Result<()> {
        let published = self.0.publish(source).await;
        published.map_err(|cause| self.0.dir.error(self.0.name.as_os_str(), cause))
    }

    async fn discard(&self) -> Result<()> {
        let (dir, name) = (&self.0.dir, self.0.temporary.as_os_str());
        let removed = dir.0.client.session().remove_file(dir.0.node.handle, name);
        removed.await.map_err(|cause| dir.error(name, cause))
    }
}
