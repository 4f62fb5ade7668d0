//! A server on a local directory with a client, which most tests share.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flitfs_client::mount::{Mount, Node, OpenFile};
use flitfs_client::{Access, Cause, Client, Metadata, Options, Transport, Url, Version};
use flitfs_rpc::server::Totals;
use flitfs_server::fs::{LocalFs, StateDir};
use flitfs_server::{HeldKind, Ports, Provider, Server, Squash, Status};
use flitfs_test_support::TIMEOUT;
use rustix::fs::FlockOperation;
use tempfile::TempDir;

/// A server on a local directory, and a client of it.
pub(crate) struct LocalExport {
    pub(crate) client: Client,
    options: Options,
    ports: Ports,
    server: Option<Server>,
    dir: TempDir,
}

impl LocalExport {
    pub(crate) async fn new(version: Version) -> Self {
        let mut options = Options::default();
        options.transport = Some(Transport::Tcp);
        options.nfs_version = Some(version);
        Self::with_options(options).await
    }

    pub(crate) async fn with_options(mut options: Options) -> Self {
        let dir = TempDir::new().unwrap();
        let export = dir.path().join("export");
        fs::create_dir(&export).unwrap();
        fs::set_permissions(export, fs::Permissions::from_mode(0o755)).unwrap();
        let server = serve(Server::builder().any_ports(), dir.path(), &options);
        let ports = server.ports();
        options.rdma_port = ports.rdma.unwrap_or(options.rdma_port);
        options.udp_port = ports.udp.unwrap_or(options.udp_port);
        Self {
            client: connect(ports, &options).await,
            options,
            ports,
            server: Some(server),
            dir,
        }
    }

    pub(crate) fn stop(&mut self) {
        self.server = None;
    }

    pub(crate) fn start(&mut self) {
        let builder = Server::builder().ports(self.ports);
        self.server = Some(serve(builder, self.dir.path(), &self.options));
    }

    pub(crate) fn restart(&mut self) {
        self.stop();
        self.start();
    }

    pub(crate) async fn connect(&self) -> Client {
        connect(self.ports, &self.options).await
    }

    pub(crate) async fn status(&self) -> Status {
        self.server
            .as_ref()
            .unwrap()
            .admin()
            .status()
            .await
            .unwrap()
    }

    /// How many delegations the server has out.
    pub(crate) async fn delegations(&self) -> usize {
        let held = self
            .status()
            .await
            .clients
            .into_iter()
            .flat_map(|client| client.held);
        held.filter(|held| matches!(held.kind, HeldKind::Delegation { .. }))
            .count()
    }

    /// The server's counters for the client's transport.
    pub(crate) fn traffic(&self) -> Totals {
        let metrics = self.server.as_ref().unwrap().metrics().unwrap();
        let name = self.client.transport().to_string();
        let found = metrics
            .transports()
            .find(|(transport, _)| transport.to_string() == name);
        found.unwrap().1
    }

    /// How often the server has run an operation of NFSv4 since it started.
    pub(crate) fn count(&self, operation: &str) -> u64 {
        let metrics = self.server.as_ref().unwrap().metrics().unwrap();
        let found = metrics.operations().find(|&(name, _)| name == operation);
        found.map_or(0, |(_, timing)| timing.count())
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
        assert_eq!(
            *found,
            expected,
            "{name} over version {}",
            self.client.nfs_version()
        );
    }
}

fn serve(builder: flitfs_server::Builder, dir: &Path, options: &Options) -> Server {
    let provider = match options.transport {
        Some(Transport::Roce) => Some(Provider::Roce),
        Some(Transport::Iwarp) => Some(Provider::Iwarp),
        _ => None,
    };
    let rdma = provider.map(flitfs_server::Transport::Rdma);
    let export = dir.join("export");
    let state = StateDir::open(&export, Some(&dir.join("state")), true).unwrap();
    let records = state.client_records().unwrap().unwrap();
    let builder = builder.key(state.key()).client_records(records);
    let files = Arc::new(LocalFs::open(&export, state).unwrap());
    builder
        .writable(true)
        .squash(Squash::None)
        .transports([flitfs_server::Transport::Tcp].into_iter().chain(rdma))
        .metrics(true)
        .acts_as_caller(files.acts_as_caller())
        .start(files)
        .unwrap()
}

async fn connect(ports: Ports, options: &Options) -> Client {
    let url = Url::parse(format!("nfs://127.0.0.1:{}/", ports.tcp)).unwrap();
    Client::connect(&url, options).await.unwrap()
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
