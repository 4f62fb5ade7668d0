//! Hosts that have no export, or lose theirs.

use std::net::IpAddr;
use std::sync::Arc;

use flitfs_nfs::nlm::{self, Status};
use flitfs_nfs::nsm;
use flitfs_rpc::{AuthStatus, Refusal};
use flitfs_server::fs::MemoryFs;
use flitfs_server::{Clients, Export, Options, Server, Squash, Transport};
use flitfs_test_support::wait_until;

use super::host::*;
use crate::harness::procedure;

/// An export for the test itself, and for these hosts of 127.0.0.x.
fn export(fs: &Arc<MemoryFs>, hosts: &[u8], options: Options) -> Export {
    let options = options.writable(true).squash(Squash::None);
    let export = Export::new("/", fs.clone())
        .key([1; 16])
        .acts_as_caller(true);
    hosts.iter().chain(&[1]).fold(export, |export, &host| {
        let options = if host == 1 {
            options.clone().secure(false)
        } else {
            options.clone()
        };
        export.client(Clients::from(IpAddr::from([127, 0, 0, host])), options)
    })
}

fn start(network: &Network, export: Export) -> (Server, File) {
    let builder = Server::builder().any_ports().transports([Transport::Tcp]);
    let builder = builder.rpcbind_port(network.rpcbind_port());
    let server = builder.start_with([export]).unwrap();
    let file = File::create(&server, "file", 0o666);
    (server, file)
}

#[test]
fn a_host_without_an_export_or_the_port_that_it_needs_gets_no_lock() {
    for transport in TRANSPORTS {
        let network = Network::new();
        let fs = Arc::new(MemoryFs::new());
        let (server, file) = start(&network, export(&fs, &[2], Options::new().secure(true)));
        for number in [2, 3] {
            let host = network.host(number, &server, transport);
            let refusal = host.call(procedure::<nlm::Lock>(), &host.lock_call(file, ALL));
            assert_eq!(refusal, Err(Refusal::Auth(AuthStatus::TOO_WEAK)));
            let name = nlm::Netobj(b"");
            assert!(!host.request(nsm::Stat { host: name }).has_failed);
        }
    }
}

#[test]
fn a_waiter_whose_export_is_withdrawn_is_not_granted_its_lock() {
    let network = Network::new();
    let fs = Arc::new(MemoryFs::new());
    let for_hosts = |hosts| export(&fs, hosts, Options::new().secure(false));
    let (server, file) = start(&network, for_hosts(&[2, 3, 4]));
    let [holder, withdrawn, kept] = [2, 3, 4].map(|it| network.host(it, &server, Transport::Tcp));
    assert_eq!(holder.lock(file, ALL), Status::GRANTED);
    assert_eq!(withdrawn.lock_blocking(file, (0, 1)), Status::BLOCKED);
    assert_eq!(kept.lock_blocking(file, (1, 1)), Status::BLOCKED);
    server.set_exports([for_hosts(&[2, 4])]).unwrap();
    holder.unlock(file, ALL);
    assert_eq!(kept.granted(), (1, 1));
    wait_until(|| holder.lock(file, (0, 1)) == Status::GRANTED);
}
