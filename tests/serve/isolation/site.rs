//! A server with a healthy export and one that can be stalled, and its clients.

use std::fs;
use std::io::Write;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use flitfs_client::{Client, File, Options, Url, Version};
use flitfs_rpc::Transport;
use flitfs_rpc::client::Config;
use flitfs_rpc::rdma::Provider;
use rustix::process::{Pid, Signal, kill_process};

use super::disk::{Disk, Stall};
use super::peer::Peer;
use crate::limits::connect;
use crate::{Home, Server};

pub(super) struct Site {
    /// This is dropped first, since a process that waits for a frozen disk cannot be reaped.
    pub(super) disk: Disk,
    pub(super) server: Server,
    pub(super) home: Home,
}

impl Site {
    /// Exports the directory `healthy`, and a disk at `stalled`. Each holds `file`.
    pub(super) fn new(kind: Stall) -> Self {
        Self::with(kind, "stalled", &["healthy", "stalled"], &[])
    }

    pub(super) fn with(kind: Stall, mount_point: &str, exports: &[&str], more: &[&str]) -> Self {
        let home = Home::new();
        let disk = Disk::mount(kind, &home.0.path().join(mount_point));
        write_exports(&home, exports);
        let options = format!(
            "--exports exports --transport tcp,iwarp,roce,opa --opa-port 0 --metrics 127.0.0.1:0 \
             --lease-seconds {}",
            LEASE.as_secs()
        );
        let server = home
            .serve(&[&Vec::from_iter(options.split(' ')), more].concat())
            .unwrap();
        Self { disk, server, home }
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.home.0.path().canonicalize().unwrap().join(name)
    }

    pub(super) fn reload(&self, exports: &[&str]) {
        write_exports(&self.home, exports);
        self.signal(Signal::HUP);
    }

    pub(super) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.server.0), signal).unwrap();
    }

    pub(super) async fn connect(&self, transport: Transport) -> Peer {
        let mut config = Config {
            transport,
            udp_port: self.home.port("udp_port"),
            timeout: 10 * PATIENCE,
            ..Config::default()
        };
        config.opa.udp_port = self.home.port("opa_port");
        let port = match transport {
            Transport::Rdma(_) => self.home.port("rdma_port"),
            _ => self.home.port("tcp_port"),
        };
        Peer::connect((Ipv4Addr::LOCALHOST, port).into(), config).await
    }

    /// Opens `healthy/file` as a new client of NFSv4.2.
    pub(super) async fn open(&self, transport: flitfs_client::Transport) -> File {
        let client = self.client(transport, Version::V4_2, "healthy/file").await;
        client.open(self.path("healthy/file")).await.unwrap()
    }

    /// A new client of the export that holds `name`.
    pub(super) async fn client(
        &self,
        transport: flitfs_client::Transport,
        version: Version,
        name: &str,
    ) -> Client {
        let mut options = Options::default();
        (options.transport, options.nfs_version) = (Some(transport), Some(version));
        options.rdma_port = self.home.port("rdma_port");
        options.udp_port = self.home.port("udp_port");
        options.opa.udp_port = self.home.port("opa_port");
        Client::connect(&self.url(name), &options).await.unwrap()
    }

    pub(super) fn url(&self, name: &str) -> Url {
        let (port, path) = (self.home.port("tcp_port"), self.path(name));
        Url::parse(format!("nfs://127.0.0.1:{port}{}", path.display())).unwrap()
    }

    /// The response to an HTTP request.
    pub(super) fn get(&self, path: &str) -> String {
        let mut stream = connect(self.home.port("metrics_port"));
        write!(stream, "GET {path} HTTP/1.1\r\n\r\n").unwrap();
        std::io::read_to_string(stream).unwrap()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        eprintln!("the server's log:\n{}", self.home.read("log"));
    }
}

/// Makes the directories that are missing, each with a `file`.
fn write_exports(home: &Home, names: &[&str]) {
    let mut text = String::new();
    for name in names {
        let dir = home.0.path().canonicalize().unwrap().join(name);
        if *name != "stalled" {
            fs::create_dir_all(&dir).unwrap();
            fs::write(dir.join("file"), CONTENTS).unwrap();
        }
        text += &format!("{dir:?} 127.0.0.1(insecure,rw,no_root_squash,crossmnt)\n");
    }
    fs::write(home.0.path().join("exports"), text).unwrap();
}

/// Runs the present test again in mount and network namespaces of its own, where a file system
/// that hangs is out of everyone else's way. In that run, it runs `test`.
pub(super) fn run_unshared(test: impl Future<Output = ()>) {
    if std::env::var_os("FLITFS_TEST_UNSHARED").is_some() {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        return builder.enable_all().build().unwrap().block_on(async {
            let limited = tokio::time::timeout(PATIENCE, test);
            limited.await.expect("the server is stuck");
        });
    }
    let thread = std::thread::current();
    let output = Command::new("unshare")
        .args(["--mount", "--net", "sh", "-ec"])
        .args([r#"ip link set lo up; exec "$@""#, "sh"])
        .arg(std::env::current_exe().unwrap())
        .args(["--ignored", "--exact", thread.name().unwrap()])
        .env("FLITFS_TEST_UNSHARED", "1")
        .output()
        .unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(printed.contains("ok. 1 passed"), "{printed}");
}

/// Waits until `is_met`. [`run_unshared`] sets the limit.
pub(super) async fn until(mut is_met: impl AsyncFnMut() -> bool) {
    while !is_met().await {
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

/// Repeats `check` for three leases.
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
/// Of each file outside the disk.
pub(super) const CONTENTS: &str = "contents";
const LEASE: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(90);
