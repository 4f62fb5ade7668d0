//! NLM calls for a stalled export hold up no others.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use flitfs_nfs::nlm::{self, Status};
use flitfs_server::fs::{MemoryFs, StateDir};
use flitfs_server::{Server, Transport};
use flitfs_test_support::wait_until;
use tempfile::TempDir;

use super::{StallingFs, start};
use crate::harness::Client;
use crate::nlm::host::{ALL, File, Host, Network};

/// What outlives a server.
struct Machine {
    network: Network,
    disk: StallingFs,
    healthy: Arc<MemoryFs>,
    dirs: [TempDir; 2],
}

impl Machine {
    fn new() -> Self {
        Self {
            network: Network::new(),
            disk: StallingFs {
                stalls_opens: true,
                ..StallingFs::default()
            },
            healthy: Arc::new(MemoryFs::new()),
            dirs: [(); 2].map(|()| TempDir::new().unwrap()),
        }
    }

    /// Returns a server, a file on the disk that can stall, and a file on a healthy export.
    fn start(&self, lease_seconds: u16) -> (Server, [File; 2]) {
        let [export, state] = self.dirs.each_ref().map(TempDir::path);
        let state = StateDir::open(export, Some(state), true).unwrap();
        let builder = Server::builder()
            .client_records(state.client_records().unwrap().unwrap())
            .rpcbind_port(self.network.rpcbind_port());
        let server = start(builder, lease_seconds, &self.disk, self.healthy.clone());
        let root = Client::connect(&server);
        let files = ["/disk", "/healthy"].map(|export| {
            let dir = root.mount(export).unwrap();
            let found = root.lookup(dir, "file");
            let file = found.or_else(|_| root.create(dir, "file", 0o666));
            File::new(file.unwrap().as_bytes())
        });
        (server, files)
    }

    /// Starts a server that awaits the host 127.0.0.2, which had locked both files.
    fn restart_with_locks(&self, lease_seconds: u16) -> (Server, Host, [File; 2]) {
        let (server, files) = self.start(lease_seconds);
        let mut host = self.network.host(2, &server, Transport::Tcp);
        assert_eq!(files.map(|it| host.lock(it, ALL)), [Status::GRANTED; 2]);
        drop(server);
        let (server, _) = self.start(lease_seconds);
        host.reconnect(&server, 0).unwrap();
        (server, host, files)
    }
}

#[test]
fn locks_are_granted_on_one_export_while_those_on_another_are_stalled() {
    for transport in [Transport::Tcp, Transport::Udp] {
        let machine = Machine::new();
        let Machine { disk, network, .. } = &machine;
        let (server, [on_disk, healthy]) = machine.start(90);
        let [a, b] = [2, 3].map(|number| network.host(number, &server, transport));

        disk.stall(true);
        // These are more than the UDP port lets wait for one export. It would drop some of a burst
        // while it looks up their senders, so each is followed by a call that is answered.
        for at in 0..100 {
            a.start_call(&a.lock_call(on_disk, (at, 1)));
            assert_eq!(a.holder(healthy, ALL), None);
        }
        disk.wait_for_a_stalled_call();
        assert_eq!(a.lock(healthy, ALL), Status::GRANTED);
        assert_eq!(b.lock_blocking(healthy, ALL), Status::BLOCKED);
        a.unlock(healthy, ALL);
        assert_eq!(b.granted(), ALL);
        disk.stall(false);
    }
}

/// Linux sends that UNLOCK for a process that is killed during its LOCK.
#[test]
fn an_unlock_does_not_overtake_the_slow_lock_that_it_undoes() {
    for transport in [Transport::Tcp, Transport::Udp] {
        let machine = Machine::new();
        let (server, [on_disk, healthy]) = machine.start(90);
        let [a, b] = [2, 3].map(|number| machine.network.host(number, &server, transport));
        machine.disk.stall(true);
        let lock = a.lock_call(on_disk, ALL);
        let locking = a.start_call(&lock);
        machine.disk.wait_for_a_stalled_call();
        let nlm::Lock { cookie, region, .. } = lock;
        let unlocking = a.start_call(&nlm::Unlock { cookie, region });
        assert_eq!(a.holder(healthy, ALL), None);
        machine.disk.stall(false);
        for xid in [locking, unlocking] {
            assert_eq!(a.finish_call(xid), Status::GRANTED);
        }
        assert_eq!(b.holder(on_disk, ALL), None);
    }
}

/// Linux gives a lock up if its reclaim gets DENIED_GRACE_PERIOD.
#[test]
fn a_reclaim_that_must_be_tried_again_gets_no_reply() {
    let machine = Machine::new();
    let (_server, host, [on_disk, _]) = machine.restart_with_locks(90);
    // This is as many opens as one call tries.
    machine.disk.busy_opens.store(10, SeqCst);
    start_reclaim(&host, on_disk);
    wait_until(|| machine.disk.busy_opens.load(SeqCst) == 0);
    assert_eq!(host.reclaim(on_disk, ALL), Status::GRANTED);
}

#[test]
fn a_host_whose_reclaim_hangs_may_reclaim_after_the_grace_period() {
    let machine = Machine::new();
    let (server, host, [on_disk, healthy]) = machine.restart_with_locks(3);
    machine.disk.stall(true);
    let hanging = start_reclaim(&host, on_disk);
    let other = machine.network.host(3, &server, Transport::Tcp);
    wait_until(|| other.lock(healthy, ALL) == Status::GRANTED);
    machine.disk.stall(false);
    assert_eq!(host.finish_call(hanging), Status::GRANTED);
    assert_eq!(host.reclaim(healthy, ALL), Status::DENIED);
}

#[test]
fn a_running_call_for_a_new_lock_does_not_keep_its_host_in_the_grace_period() {
    let machine = Machine::new();
    let (_server, host, [on_disk, healthy]) = machine.restart_with_locks(3);
    machine.disk.stall(true);
    host.start_call(&host.lock_call(on_disk, ALL));
    wait_until(|| host.lock(healthy, ALL) == Status::GRANTED);
    machine.disk.stall(false);
}

fn start_reclaim(host: &Host, file: File) -> u32 {
    host.start_call(&nlm::Lock {
        reclaim: true,
        ..host.lock_call(file, ALL)
    })
}
