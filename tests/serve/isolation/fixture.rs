//! A server with a healthy export and one that can be stalled, and its clients.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use flitfs_client::{Client, File, Options, Url, Version};
use flitfs_rpc::Transport;
use flitfs_rpc::rdma::Provider;
use flitfs_test_support::is_rerun_under;
use rustix::process::Signal;

use super::disk::{Disk, Stall};
use crate::home::{Home, Server};
use crate::nfs3_client::Nfs3Client;

pub(super) struct Fixture {
    /// The disk is dropped first, because a process that waits for a frozen disk cannot be reaped.
    pub(super) disk: Disk,
    pub(super) server: Server,
    pub(super) home: Home,
}

impl Fixture {
    /// Exports the directory `healthy`, and a disk at `stalled`. Each holds `file`.
    pub(super) fn new(kind: Stall) -> Self {
        Self::with(kind, "stalled", &["healthy", "stalled"], &[])
    }

    /// Mounts a disk at `mount_point`, and serves `exports` with some further options.
    pub(super) fn with(
        kind: Stall,
        mount_point: &str,
        exports: &[&str],
        more_options: &[&str],
    ) -> Self {
        let home = Home::new();
        let disk = Disk::mount(kind, &home.path(mount_point));
        write_exports(&home, exports);
        let options = format!(
            "--exports exports --transport tcp,iwarp,roce,opa --opa-port 0 --metrics 127.0.0.1:0 \
             --lease-seconds {}",
            LEASE.as_secs()
        );
        let server = home
            .serve(&[&Vec::from_iter(options.split(' ')), more_options].concat())
            .unwrap();
        Self { disk, server, home }
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.home.path(name)
    }

    pub(super) fn reload(&self, exports: &[&str]) {
        write_exports(&self.home, exports);
        self.server.signal(Signal::HUP);
    }

    pub(super) async fn connect(&self, transport: Transport) -> Nfs3Client {
        Nfs3Client::connect(&self.home, transport).await
    }

    /// Opens `healthy/file` as a new client of NFSv4.2.
    pub(super) async fn open(&self, transport: flitfs_client::Transport) -> File {
        let client = self
            .library_client(transport, Version::V4_2, "healthy/file")
            .await;
        client.open(self.path("healthy/file")).await.unwrap()
    }

    /// A new client of the export that holds `name`.
    pub(super) async fn library_client(
        &self,
        transport: flitfs_client::Transport,
        version: Version,
        name: &str,
    ) -> Client {
        let mut options = Options::default();
        options.transport = Some(transport);
        options.nfs_version = Some(version);
        options.rdma_port = self.home.port("rdma_port");
        options.udp_port = self.home.port("udp_port");
        options.opa.udp_port = self.home.port("opa_port");
        Client::connect(&self.url(name), &options).await.unwrap()
    }

    pub(super) fn url(&self, name: &str) -> Url {
        let port = self.home.port("tcp_port");
        let path = self.path(name);
        Url::parse(format!("nfs://127.0.0.1:{port}{}", path.display())).unwrap()
    }
}

/// Writes the exports file. Each directory but `stalled`, which is the disk's, is made and gets a
/// `file`.
fn write_exports(home: &Home, names: &[&str]) {
    let mut text = String::new();
    for name in names {
        let dir = home.path(name);
        if *name != "stalled" {
            fs::create_dir_all(&dir).unwrap();
            fs::write(dir.join("file"), CONTENTS).unwrap();
        }
        text += &format!("{dir:?} 127.0.0.1(insecure,rw,no_root_squash,crossmnt)\n");
    }
    fs::write(home.path("exports"), text).unwrap();
}

/// Runs `test` in mount and network namespaces of its own, where a file system that hangs is out of
/// every other process's way.
pub(super) fn run_unshared(test: impl Future<Output = ()>) {
    let script = r#"ip link set lo up; exec "$@""#;
    if !is_rerun_under(&["unshare", "--mount", "--net", "sh", "-ec", script, "sh"]) {
        return;
    }
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .unwrap();
    runtime.block_on(async {
        let outcome = tokio::time::timeout(TEST_TIMEOUT, test).await;
        outcome.expect("the server is stuck");
    });
}

/// Repeats `check` for three leases. The server's clock is real, so this takes real time.
pub(super) async fn for_three_leases(mut check: impl AsyncFnMut()) {
    let end = Instant::now() + 3 * LEASE;
    while Instant::now() < end {
        tokio::time::sleep(LEASE / 10).await;
        check().await;
    }
}

pub(super) const TRANSPORTS: [Transport; 4] = [
    Transport::Tcp,
    Transport::Rdma(Provider::Iwarp),
    Transport::Rdma(Provider::Roce),
    Transport::Rdma(Provider::Opa),
];
/// The contents of each `file` that is not on the stalled disk.
pub(super) const CONTENTS: &str = "contents";
const LEASE: Duration = Duration::from_secs(3);
const TEST_TIMEOUT: Duration = Duration::from_secs(90);
