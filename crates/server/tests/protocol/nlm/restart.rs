//! Reclaims after the server has restarted.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flitfs_nfs::nlm::{self, Status};
use flitfs_server::fs::{MemoryFs, StateDir};
use flitfs_server::{Server, Transport};
use flitfs_test_support::wait_until;
use tempfile::TempDir;

use super::host::*;
use crate::harness::{Client, builder};

/// What outlives a server.
struct Machine {
    network: Network,
    fs: Arc<MemoryFs>,
    export: TempDir,
    state: TempDir,
}

impl Machine {
    fn new() -> Self {
        Self {
            network: Network::new(),
            fs: Arc::new(MemoryFs::new()),
            export: TempDir::new().unwrap(),
            state: TempDir::new().unwrap(),
        }
    }

    fn start(&self, lease_seconds: u16) -> Server {
        let state = StateDir::open(self.export.path(), Some(self.state.path()), true).unwrap();
        let records = state.client_records().unwrap().unwrap();
        let builder = self.network.join(builder()).key(state.key());
        let builder = builder.lease_seconds(lease_seconds.try_into().unwrap());
        builder
            .client_records(records)
            .start(self.fs.clone())
            .unwrap()
    }

    /// Runs a server on which the host 127.0.0.2 locks a file, and stops it.
    fn lock_and_stop(&self, transport: Transport, lease_seconds: u16) -> (Host, File) {
        let server = self.start(lease_seconds);
        let file = File::create(&server, "file", 0o666);
        let host = self.network.host(2, &server, transport);
        assert_eq!(host.lock(file, ALL), Status::GRANTED);
        (host, file)
    }

    /// The directory of the client records.
    fn records(&self) -> PathBuf {
        let entries = fs::read_dir(self.state.path()).unwrap();
        let mut paths = entries.map(|entry| entry.unwrap().path());
        paths.find(|path| path.join("server").exists()).unwrap()
    }
}

#[test]
fn a_host_is_told_of_each_restart_and_reclaims_while_others_wait() {
    for transport in TRANSPORTS {
        let machine = Machine::new();
        let (mut host, file) = machine.lock_and_stop(transport, 90);
        let mut last_state = 0;
        for other in 3..5 {
            let server = machine.start(90);
            let state = host.notified();
            assert!(state > last_state && state % 2 == 1);
            last_state = state;
            let other = machine.network.host(other, &server, transport);
            assert_eq!(other.lock_blocking(file, ALL), Status::DENIED_GRACE_PERIOD);
            assert_eq!(other.reclaim(file, ALL), Status::DENIED);
            assert!(Client::connect(&server).read(file.handle(), 0, 1).is_ok());
            host.reconnect(&server, 0).unwrap();
            assert_eq!(host.reclaim(file, ALL), Status::GRANTED);
        }
    }
}

#[test]
fn a_reclaimed_lock_outlasts_the_grace_period_and_the_next_restart() {
    let machine = Machine::new();
    let (mut host, file) = machine.lock_and_stop(Transport::Tcp, 3);
    for other in 3..5 {
        let server = machine.start(3);
        host.reconnect(&server, 0).unwrap();
        assert_eq!(host.reclaim(file, (0, 1)), Status::GRANTED);
        let other = machine.network.host(other, &server, Transport::Tcp);
        wait_until(|| other.lock(file, ALL) == Status::DENIED);
        assert_eq!(host.reclaim(file, (0, 1)), Status::GRANTED);
        assert_eq!(host.reclaim(file, (1, 1)), Status::DENIED);
    }
}

#[test]
fn a_host_that_misses_the_grace_period_cannot_reclaim_after_the_next_restart() {
    let machine = Machine::new();
    let (mut host, file) = machine.lock_and_stop(Transport::Tcp, 1);
    let server = machine.start(1);
    let other = machine.network.host(3, &server, Transport::Tcp);
    wait_until(|| other.lock(file, ALL) == Status::GRANTED);
    drop(server);
    let server = machine.start(90);
    host.reconnect(&server, 0).unwrap();
    assert_eq!(host.reclaim(file, ALL), Status::DENIED);
}

#[test]
fn nobody_waits_for_a_host_that_had_unlocked_or_has_rebooted() {
    let machine = Machine::new();
    let (mut host, file) = machine.lock_and_stop(Transport::Tcp, 3600);
    for _ in 0..2 {
        let server = machine.start(3600);
        host.reconnect(&server, 0).unwrap();
        if host.state == 1 {
            assert_eq!(host.lock(file, ALL), Status::DENIED_GRACE_PERIOD);
            host.reboot();
            host.notify(&host.name, host.state);
        }
        wait_until(|| host.lock(file, ALL) == Status::GRANTED);
        host.unlock(file, ALL);
    }
}

#[test]
fn an_ordinary_user_cannot_announce_the_reboot_of_a_host_that_has_yet_to_reclaim() {
    let machine = Machine::new();
    let (mut host, file) = machine.lock_and_stop(Transport::Tcp, 90);
    let server = machine.start(90);
    host.reconnect(&server, 0).unwrap();
    host.notify(&host.name, 99);
    assert_eq!(host.reclaim(file, ALL), Status::GRANTED);
}

#[test]
fn a_host_that_is_out_of_reach_at_first_is_notified_later() {
    let machine = Machine::new();
    let (mut host, file) = machine.lock_and_stop(Transport::Udp, 90);
    let ports = std::mem::take(&mut host.services.answers.lock().ports);
    let server = machine.start(90);
    host.reconnect(&server, 0).unwrap();
    assert_eq!(host.lock(file, ALL), Status::DENIED_GRACE_PERIOD);
    host.services.answers.lock().ports = ports;
    host.notified();
}

#[test]
fn a_share_reservation_is_reclaimed() {
    let machine = Machine::new();
    let server = machine.start(90);
    let file = File::create(&server, "file", 0o666);
    let mut host = machine.network.host(2, &server, Transport::Udp);
    assert_eq!(host.share(file, 3, 3), Status::GRANTED);
    drop(server);
    let server = machine.start(90);
    host.reconnect(&server, 0).unwrap();
    assert_eq!(host.share(file, 3, 3), Status::DENIED_GRACE_PERIOD);
    let call = nlm::Share {
        reclaim: true,
        ..host.share_call(file, 3, 3)
    };
    assert_eq!(host.request(call).results.status, Status::GRANTED);
}

/// The fixture is the directory of records after two runs of [`Machine::lock_and_stop`]'s server.
/// Its NSM state was then raised to 2,000,000,001, so that it is ahead of the clock.
#[test]
fn client_records_3_and_nsm_state_1_open_whole() {
    let machine = Machine::new();
    let server = machine.start(90);
    let file = File::create(&server, "file", 0o666);
    let mut host = machine.network.host(2, &server, Transport::Udp);
    drop(server);
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/clients-3");
    for entry in fs::read_dir(fixture).unwrap().flatten() {
        fs::copy(entry.path(), machine.records().join(entry.file_name())).unwrap();
    }
    let server = machine.start(90);
    assert_eq!(host.notified(), 2_000_000_003);
    host.reconnect(&server, 0).unwrap();
    assert_eq!(host.reclaim(file, ALL), Status::GRANTED);
}
