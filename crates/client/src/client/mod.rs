//! A connection to one export, and the operations on its paths.

mod dir;
mod file;
mod nested;
mod open;
mod remove;

use std::ffi::OsStr;
use std::fmt;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use dir::{DirEntry, ReadDir};
pub use file::{Chunks, File};
pub use nested::NestedExports;
use tokio::sync::{OnceCell, OwnedRwLockReadGuard, RwLock};

use crate::connect::ConnectedServer;
use crate::mount::{Follow, Handle, Mount, Node, SetAttributes};
use crate::path;
use crate::{Cause, Error, Metadata, Mode, Options, Result, Transport, Url, Usage};

/// A connection to one export. Clones share it.
///
/// Paths are the server's own, as in a [`Url`]: for an export `/srv`, its file `a` is `/srv/a`.
/// Symlinks in them are followed as long as they stay within the export. Nothing is cached.
#[derive(Clone)]
pub struct Client(Arc<ClientInner>);

struct ClientInner {
    url: Url,
    server: ConnectedServer,
    mount: Mount,
    /// Read-locked by each [`CloseGuard`].
    close_lock: Arc<RwLock<()>>,
    /// The exports that MOUNT lists, where connecting did not ask for them.
    late_exports: OnceCell<Vec<PathBuf>>,
}

/// Makes [`Client::close`] wait for as long as it lives.
#[derive(Debug)]
pub struct CloseGuard {
    _lock: OwnedRwLockReadGuard<()>,
}

impl Client {
    /// Connects to the export that holds the URL's path. The path itself need not exist.
    pub async fn connect(url: &Url, options: &Options) -> Result<Self> {
        let connected = ConnectedServer::connect(url, options).await;
        let (server, mount) = connected.map_err(|cause| Error::new(url, cause))?;
        Ok(Self(Arc::new(ClientInner {
            url: url.clone(),
            server,
            mount,
            close_lock: Arc::default(),
            late_exports: OnceCell::new(),
        })))
    }

    /// Connects to a further URL with the same options. If it is on the same server, the two
    /// clients share one connection, and closing either closes both. A `secure` export that refuses
    /// that connection's RDMA gets a connection of its own, unless the transport was named. So
    /// does one that demands another flavor, unless that was named.
    pub async fn connect_also(&self, url: &Url) -> Result<Self> {
        let server = &self.0.server;
        if !server.is_named_by(url).await {
            return Self::connect(url, server.options()).await;
        }
        let mount = server.mount_another(url.path()).await;
        let needs_own_connection = match mount {
            Err(Cause::SecureExport) => server.options().transport.is_none(),
            Err(Cause::WrongSecurity { .. }) => server.options().sec.is_none(),
            _ => false,
        };
        if needs_own_connection {
            return Self::connect(url, server.options()).await;
        }
        Ok(Self(Arc::new(ClientInner {
            url: url.clone(),
            server: server.clone(),
            mount: mount.map_err(|cause| Error::new(url, cause))?,
            close_lock: self.0.close_lock.clone(),
            late_exports: OnceCell::new(),
        })))
    }

    /// Waits for writes in the background, and for copies to end or, if they were dropped, to
    /// remove their temporary files. Then it gives up all opens and locks and disconnects, for all
    /// clones.
    pub async fn close(&self) {
        let _idle = self.0.close_lock.write().await;
        self.0.server.close().await;
    }

    /// Like [`Self::close`], but waits for no write or copy. Temporary files may be left.
    pub async fn close_now(&self) {
        self.0.server.close().await;
    }

    /// Makes [`Self::close`] wait, as for work that must clean up on the server after itself.
    pub async fn delay_close(&self) -> CloseGuard {
        let lock = self.0.close_lock.clone().read_owned().await;
        CloseGuard { _lock: lock }
    }

    /// Like [`Self::delay_close`], but gives up if the client is being closed already.
    fn try_delay_close(&self) -> Option<CloseGuard> {
        let lock = self.0.close_lock.clone().try_read_owned().ok()?;
        Some(CloseGuard { _lock: lock })
    }

    /// The export, for operations by file handle.
    pub fn mount(&self) -> &Mount {
        &self.0.mount
    }

    /// The URL of `path` on this server.
    pub fn url(&self, path: &Path) -> Url {
        self.0.url.with_path(path)
    }

    /// Gives an error of the [`Mount`] the URL of `path`. It is made to be passed to `map_err`.
    pub fn error_at(&self, path: &Path) -> impl Fn(Cause) -> Error {
        move |cause| Error::new(self.url(path), cause)
    }

    /// The transport in use.
    pub fn transport(&self) -> Transport {
        self.0.server.transport()
    }

    /// How many calls the transport allows in flight: over RDMA, the server's credit grants on all
    /// connections.
    pub fn credits(&self) -> usize {
        let connections = self.mount().connection().all();
        connections.map(|(rpc, _)| rpc.credits()).sum()
    }

    /// Whether the server has stayed silent or could not be reached, and has not replied since.
    pub fn is_server_away(&self) -> bool {
        let mut connections = self.mount().connection().all();
        connections.all(|(rpc, _)| rpc.is_server_away())
    }

    /// How many times the client has connected. It grows by one with each reconnect.
    pub fn connects(&self) -> u64 {
        *self.mount().connection().rpc.connections().borrow()
    }

    /// The version of NFS in use: `3`, `4.1` or `4.2`.
    pub fn nfs_version(&self) -> &'static str {
        self.mount().version().name()
    }

    /// The export's path. It is `/` where version 4 is used without the MOUNT service.
    pub fn export(&self) -> &Path {
        self.mount().export()
    }

    /// Whether `path` lies in this export, and in none below it that the server listed at the time
    /// of connecting. For any other path, connect again.
    pub fn covers(&self, path: impl AsRef<Path>) -> bool {
        let is_below = |export: &Path| path.as_ref().starts_with(export);
        is_below(self.export()) && !self.mount().nested_exports().iter().any(|it| is_below(it))
    }

    /// Whether `other` is connected to the same server.
    pub fn has_same_server(&self, other: &Self) -> bool {
        self.0.server.addr() == other.0.server.addr()
    }

    /// Whether `other` is connected to the same export of the same server.
    pub fn has_same_export(&self, other: &Self) -> bool {
        self.has_same_server(other) && self.export() == other.export()
    }

    /// The most bytes that one call reads. Longer reads take several.
    pub fn read_bytes_max(&self) -> usize {
        self.mount().limits().read_bytes
    }

    /// The most bytes that one call writes. Longer writes take several.
    pub fn write_bytes_max(&self) -> usize {
        self.mount().limits().write_bytes
    }

    /// The file at `path`, with its handle.
    pub async fn entry(&self, path: impl AsRef<Path>, follow: Follow) -> Result<DirEntry> {
        let path = path.as_ref();
        Ok(DirEntry::new(self, path, self.resolve(path, follow).await?))
    }

    /// The attributes of a file, or of what a symlink leads to.
    pub async fn metadata(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        Ok(self.resolve(path.as_ref(), Follow::Yes).await?.metadata)
    }

    /// The attributes of a file, or of a symlink itself.
    pub async fn symlink_metadata(&self, path: impl AsRef<Path>) -> Result<Metadata> {
        Ok(self.resolve(path.as_ref(), Follow::No).await?.metadata)
    }

    /// The target of a symlink.
    pub async fn read_link(&self, path: impl AsRef<Path>) -> Result<PathBuf> {
        let path = path.as_ref();
        let symlink = self.resolve(path, Follow::No).await?;
        let target = self.mount().read_link(symlink.handle).await;
        target.map_err(self.error_at(path))
    }

    /// How full the file system that holds `path` is.
    pub async fn usage(&self, path: impl AsRef<Path>) -> Result<Usage> {
        let path = path.as_ref();
        let node = self.resolve(path, Follow::Yes).await?;
        let usage = self.mount().usage(node.handle).await;
        usage.map_err(self.error_at(path))
    }

    /// Lists a directory.
    pub async fn read_dir(&self, path: impl AsRef<Path>) -> Result<ReadDir> {
        let path = path.as_ref();
        Ok(ReadDir::new(self, self.directory(path).await?.handle, path))
    }

    /// Makes a directory. It fails if the name is taken. Of several clients that make one name,
    /// at most one succeeds.
    pub async fn create_dir(&self, path: impl AsRef<Path>, mode: impl Into<Mode>) -> Result<()> {
        let path = path.as_ref();
        let mode = mode.into();
        let (dir, name) = self.new_name(path).await?;
        let made = self.mount().create_dir(dir, name, mode).await;
        made.map(drop).map_err(self.error_at(path))
    }

    /// Makes a directory and those above it, as far as they are missing.
    pub async fn create_dir_all(
        &self,
        path: impl AsRef<Path>,
        mode: impl Into<Mode>,
    ) -> Result<()> {
        let path = path.as_ref();
        let mode = mode.into();
        let made = self.mount().create_dir_all(path, mode).await;
        made.map_err(self.error_at(path))
    }

    /// Makes a symlink at `path` that leads to `target`.
    pub async fn symlink(&self, target: impl AsRef<Path>, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let (dir, name) = self.new_name(path).await?;
        let made = self.mount().symlink(dir, name, target.as_ref()).await;
        made.map(drop).map_err(self.error_at(path))
    }

    /// Makes `path` a further name of `original`. If that is a symlink, the link itself gets the
    /// name.
    pub async fn hard_link(
        &self,
        original: impl AsRef<Path>,
        path: impl AsRef<Path>,
    ) -> Result<()> {
        let path = path.as_ref();
        let file = self.resolve(original.as_ref(), Follow::No).await?;
        let (dir, name) = self.new_name(path).await?;
        let made = self.mount().hard_link(file.handle, dir, name).await;
        made.map_err(self.error_at(path))
    }

    /// Sets the mode of a file, or of what a symlink leads to.
    pub async fn set_mode(&self, path: impl AsRef<Path>, mode: u32) -> Result<()> {
        self.set(path.as_ref(), SetAttributes::mode(mode)).await
    }

    /// Sets a file's access and modification times from the server's clock. Anybody who may write
    /// the file may do this.
    pub async fn touch(&self, path: impl AsRef<Path>) -> Result<()> {
        self.set(path.as_ref(), SetAttributes::server_time()).await
    }

    /// Gives a file another name within the export, replacing whatever has that name.
    pub async fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        let from = from.as_ref();
        let to = to.as_ref();
        let (from_dir, from_name, node) = self.existing_name(from).await?;
        let (to_dir, to_name) = self.parent_and_name(to).await?;
        if path::ends_in_slash(to) && !node.metadata.is_dir() {
            return Err(self.error_at(to)(ErrorKind::NotADirectory.into()));
        }
        let renamed = self
            .mount()
            .rename(node.handle, (from_dir, from_name), (to_dir, to_name));
        let subject = || format!("{} to {}", self.url(from), self.url(to));
        renamed.await.map_err(|cause| match cause.kind() {
            ErrorKind::InvalidInput if node.metadata.is_dir() => {
                Error::new(subject(), Cause::IntoItself)
            }
            _ => Error::new(subject(), cause),
        })
    }

    /// Removes anything but a directory. A symlink is removed, not followed.
    pub async fn remove_file(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let (dir, name, node) = self.existing_name(path).await?;
        if node.metadata.is_dir() {
            return Err(self.error_at(path)(ErrorKind::IsADirectory.into()));
        }
        let removed = self.mount().remove_file(dir, name).await;
        removed.map_err(self.error_at(path))
    }

    /// Removes an empty directory.
    pub async fn remove_dir(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let (dir, name, node) = self.existing_name(path).await?;
        if !node.metadata.is_dir() {
            return Err(self.error_at(path)(ErrorKind::NotADirectory.into()));
        }
        let removed = self.mount().remove_dir(dir, name).await;
        removed.map_err(self.error_at(path))
    }

    /// Removes a file, or a directory with all that it holds, up to the first failure. It follows
    /// no symlink in the tree, and refuses the top of the export.
    pub async fn remove_all(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let (dir, name, node) = self.existing_name(path).await?;
        if node.metadata.is_dir() {
            return remove::tree(self, dir, name, node, path).await;
        }
        let removed = self.mount().remove_file(dir, name).await;
        removed.map_err(self.error_at(path))
    }

    fn options(&self) -> &Options {
        self.0.server.options()
    }

    async fn resolve(&self, path: &Path, follow: Follow) -> Result<Node> {
        let node = self.mount().resolve(path, follow).await;
        node.map_err(self.error_at(path))
    }

    async fn directory(&self, path: &Path) -> Result<Node> {
        let node = self.resolve(path, Follow::Yes).await?;
        if !node.metadata.is_dir() {
            return Err(self.error_at(path)(ErrorKind::NotADirectory.into()));
        }
        Ok(node)
    }

    async fn set(&self, path: &Path, to: SetAttributes) -> Result<()> {
        let node = self.resolve(path, Follow::Yes).await?;
        let set = self.mount().set_attributes(node.handle, to).await;
        set.map(drop).map_err(self.error_at(path))
    }

    /// The directory in which the last name of `path` belongs, and that name.
    async fn parent_and_name<'a>(&self, path: &'a Path) -> Result<(Handle, &'a OsStr)> {
        let error = match path::split(path) {
            Some((parent, name)) => match self.directory(&parent).await {
                Ok(dir) => return Ok((dir.handle, name)),
                Err(error) => error,
            },
            None => self.error_at(path)(Cause::NoName),
        };
        match self.mount().walk(path, Follow::No).await {
            Ok(nodes) if nodes.is_empty() => Err(self.error_at(path)(Cause::ExportRoot)),
            _ => Err(error),
        }
    }

    /// Like [`Self::parent_and_name`], for a name that is to be made.
    async fn new_name<'a>(&self, path: &'a Path) -> Result<(Handle, &'a OsStr)> {
        match self.parent_and_name(path).await {
            Err(error) if matches!(error.cause(), Cause::ExportRoot | Cause::NoName) => {
                Err(self.error_at(path)(rustix::io::Errno::EXIST.into()))
            }
            found => found,
        }
    }

    /// Like [`Self::parent_and_name`], for a name that exists, and with its file.
    async fn existing_name<'a>(&self, path: &'a Path) -> Result<(Handle, &'a OsStr, Node)> {
        let (dir, name) = self.parent_and_name(path).await?;
        let node = self.mount().lookup(dir, name).await;
        let node = node.map_err(self.error_at(path))?;
        if path::ends_in_slash(path) && !node.metadata.is_dir() {
            return Err(self.error_at(path)(ErrorKind::NotADirectory.into()));
        }
        Ok((dir, name, node))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let export = self.url(self.export());
        write!(f, "Client({export} over {})", self.transport())
    }
}
