//! The client over NFSv4, against the flitfs server and through a relay that brings about faults.

mod connections;
mod copies;
mod hard;
mod locks;
mod relay;
mod second_run;
mod sessions;

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use flitfs_client::{Client, Options, Transport, Url, Version};
use flitfs_server::fs::{LocalFs, StateDir};
use flitfs_server::{Server, Squash};
use relay::Relay;
use tempfile::TempDir;

/// A server that can restart, and a relay to it.
struct RelayedServer {
    dir: TempDir,
    server: Option<Server>,
    relay: Relay,
    lease_seconds: u16,
}

impl RelayedServer {
    fn new() -> Self {
        Self::with_lease(90)
    }

    fn with_lease(lease_seconds: u16) -> Self {
        let mut setup = Self {
            dir: TempDir::new().unwrap(),
            server: None,
            relay: Relay::start(0),
            lease_seconds,
        };
        fs::create_dir(setup.path("")).unwrap();
        setup.restart(true);
        setup
    }

    /// The new server takes reclaims only if it `remembers` its clients.
    fn restart(&mut self, remembers: bool) {
        self.server = None;
        let export = self.path("");
        let state = self.dir.path().join("state");
        let state = StateDir::open(&export, Some(&state), true).unwrap();
        let mut builder = Server::builder().any_ports().key(state.key());
        if remembers {
            builder = builder.client_records(state.client_records().unwrap().unwrap());
        }
        let files = Arc::new(LocalFs::open(&export, state).unwrap());
        let builder = builder
            .writable(true)
            .squash(Squash::None)
            .transports([flitfs_server::Transport::Tcp])
            .lease_seconds(self.lease_seconds.try_into().unwrap())
            .acts_as_caller(files.acts_as_caller());
        let server = builder.start(files).unwrap();
        self.relay.forward_to(server.ports().tcp);
        self.server = Some(server);
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join("export").join(name)
    }

    /// A client whose calls go through the relay, which has logged none yet.
    async fn connect(&self) -> Client {
        let client = connect(self.relay.port, Duration::from_secs(60)).await;
        self.relay.take_log();
        client
    }

    /// A client that the relay does not see.
    async fn connect_directly(&self) -> Client {
        let port = self.server.as_ref().unwrap().ports().tcp;
        connect(port, Duration::from_secs(60)).await
    }
}

async fn connect(port: u16, timeout: Duration) -> Client {
    let url = Url::parse(format!("nfs://127.0.0.1:{port}/")).unwrap();
    let mut options = Options::default();
    options.transport = Some(Transport::Tcp);
    options.nfs_version = Some(Version::V4_2);
    options.timeout = timeout;
    Client::connect(&url, &options).await.unwrap()
}
