//! NLM calls for a stalled export hold up no others.

use std::sync::Arc;

use flitfs_nfs::nlm::Status;
use flitfs_server::fs::MemoryFs;
use flitfs_server::{Server, Transport};

use super::{StallingFs, start};
use crate::harness::Client;
use crate::nlm::host::{ALL, File, Network};

#[test]
fn locks_are_granted_on_one_export_while_those_on_another_are_stalled() {
    for transport in [Transport::Tcp, Transport::Udp] {
        let disk = StallingFs {
            stalls_opens: true,
            ..StallingFs::default()
        };
        let network = Network::new();
        let builder = Server::builder().rpcbind_port(network.rpcbind_port());
        let server = start(builder, 90, &disk, Arc::new(MemoryFs::new()));
        let root = Client::connect(&server);
        let on_disk = root.lookup(root.mount("/disk").unwrap(), "file");
        let healthy = root.create(root.mount("/healthy").unwrap(), "file", 0o666);
        let [on_disk, healthy] = [on_disk, healthy].map(|it| File::new(it.unwrap().as_bytes()));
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
