//! NLM calls for a stalled export hold up no others.

use std::sync::Arc;

use flitfs_nfs::nlm::{self, Status};
use flitfs_server::fs::{MemoryFs, StateDir};
use flitfs_server::{Server, Transport};
use tempfile::TempDir;

use super::{StallingFs, start};
use crate::harness::Client;
use crate::nlm::host::{ALL, File, Network};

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
