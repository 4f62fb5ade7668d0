//! What the tests of the handle-level API, of locks and of tokio's traits share.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flitfs_client::mount::{Mount, Node, OpenFile};
use flitfs_client::{Access, Cause, Client, Metadata, Options, Transport, Url, Version};
use flitfs_server::fs::{LocalFs, StateDir};
use flitfs_server::{Server, Squash};
use flitfs_test_support::TIMEOUT;
use rustix::fs::FlockOperation;
use tempfile::TempDir;

/// A server on a local directory, and a client of it.
pub(crate) struct LocalExport {
    pub(crate) client: Client,
    version: Version,
    server: Option<Server>,
    dir: TempDir,
}

impl LocalExport {
    pub(crate) async fn new(version: Version) -> Self {
        let dir = TempDir::new().unwrap();
        let export = dir.path().join("export");
        fs::create_dir(&export).unwrap();
        fs::set_permissions(export, fs::Permissions::from_mode(0o755)).unwrap();
        let server = serve(Server::builder().any_ports(), dir.path());
        Self {
            client: connect(&server, version).await,
            version,
            server: Some(server),
            dir,
        }
    }

    pub(crate) fn restart(&mut self) {
        let ports = self.server.take().unwrap().ports();
        self.server = Some(serve(Server::builder().ports(ports), self.dir.path()));
    }

    pub(crate) async fn connect(&self) -> Client {
        connect(self.server.as_ref().unwrap(), self.version).await
    }

    pub(crate) fn mount(&self) -> &Mount {
        self.client.mount()
    }

    pub(crate) async fn lookup(&self, name: &str) -> Node {
        let mount = self.mount();
        mount.lookup(mount.root(), name.as_ref()).await.unwrap()
    }

    pub(crate) async fn open(&self, name: &str) -> OpenFile {
        let node = self.lookup(name).await;
        self.mount().open(&node, Access::ReadWrite).await.unwrap()
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join("export").join(name)
    }

    pub(crate) fn write(&self, name: &str, contents: &str) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub(crate) fn chmod(&self, name: &str, mode: u32) {
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(mode)).unwrap();
    }

    pub(crate) fn stat(&self, name: &str) -> fs::Metadata {
        fs::symlink_metadata(self.path(name)).unwrap()
    }

    pub(crate) fn names(&self) -> BTreeSet<OsString> {
        let entries = fs::read_dir(self.path("")).unwrap();
        entries.map(|entry| entry.unwrap().file_name()).collect()
    }

    pub(crate) fn can_lock_locally(&self, name: &str) -> bool {
        let file = fs::File::open(self.path(name)).unwrap();
        rustix::fs::fcntl_lock(file, FlockOperation::NonBlockingLockShared).is_ok()
    }

    /// The server has numbers of its own for the file system and the change attribute.
    #[track_caller]
    pub(crate) fn assert_describes(&self, name: &str, found: &Metadata) {
        let mut expected = Metadata::try_from(&self.stat(name)).unwrap();
        expected.device = found.device;
        expected.change = found.change;
        assert_eq!(*found, expected, "{name} over version {}", self.version);
    }
}

fn serve(builder: flitfs_server::Builder, dir: &Path) -> Server {
    let export = dir.join("export");
    let state = StateDir::open(&export, Some(&dir.join("state")), true).unwrap();
    let records = state.client_records().unwrap().unwrap();
    let builder = builder.key(state.key()).client_records(records);
    let files = Arc::new(LocalFs::open(&export, state).unwrap());
    builder
        .writable(true)
        .squash(Squash::None)
        .transports([flitfs_server::Transport::Tcp])
        .acts_as_caller(files.acts_as_caller())
        .start(files)
        .unwrap()
}

async fn connect(server: &Server, version: Version) -> Client {
    let url = Url::parse(format!("nfs://127.0.0.1:{}/", server.ports().tcp)).unwrap();
    let mut options = Options::default();
    options.transport = Some(Transport::Tcp);
    options.nfs_version = Some(version);
    Client::connect(&url, &options).await.unwrap()
}

pub(crate) async fn in_each_version(test: impl AsyncFn(&LocalExport)) {
    for version in [Version::V3, Version::V4_1, Version::V4_2] {
        let served = LocalExport::new(version).await;
        test(&served).await;
        served.client.close().await;
    }
}

pub(crate) async fn without_hanging<T>(work: impl Future<Output = T>) -> T {
    let done = tokio::time::timeout(TIMEOUT, work).await;
    done.expect("it is still waiting")
}

pub(crate) fn errno<T>(result: Result<T, Cause>) -> Option<i32> {
    result.err().map(|cause| cause.errno())
}

/// A user and group that own nothing.
pub(crate) const OTHER_USER: u32 = 54321;
