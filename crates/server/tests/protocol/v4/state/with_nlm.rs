//! NLM's locks beside those of NFSv4 and of local processes.

use flitfs_nfs::nlm;
use flitfs_nfs::v4::*;
use flitfs_server::Transport;
use flitfs_test_support::wait_until;
use rustix::fs::{FlockOperation, fcntl_lock};

use super::client::*;
use super::restart::{Machine, reclaim_lock};
use crate::harness::builder;
use crate::nlm::host::{ALL, File, Network};
use crate::v4::harness::block_on;

#[test]
fn locks_of_the_two_versions_exclude_each_other_and_wake_each_others_waiters() {
    let network = Network::new();
    let server = serve(network.join(builder()));
    let peer = V4Client::new(&server, "a");
    let host = network.host(2, &server, Transport::Tcp);
    let (handle, open) = peer.create("file", 0o666);
    let file = File::new(handle.as_bytes());
    let waiting = lock(open, "o", LockKind::WriteBlocking, (5, 5));
    let held = peer.on(handle, waiting).unwrap();
    assert_eq!(host.holder(file, ALL).unwrap().offset, 5);
    assert_eq!(host.lock_blocking(file, ALL), nlm::Status::BLOCKED);
    peer.unlock(handle, held, WHOLE).unwrap();
    assert_eq!(host.granted(), ALL);

    let waiting = lock(open, "p", LockKind::WriteBlocking, (5, 5));
    assert_eq!(peer.on(handle, waiting), Err(Status::DENIED));
    host.unlock(file, ALL);
    assert_eq!(peer.callback(), Callback::NotifyLock(b"p".into()));
    assert!(peer.on(handle, waiting).is_ok());
}

#[test]
fn share_reservations_of_the_two_versions_exclude_each_other() {
    let network = Network::new();
    let server = serve(network.join(builder()));
    let peer = V4Client::new(&server, "a");
    let host = network.host(2, &server, Transport::Udp);
    let handle = peer.file("file");
    let file = File::new(handle.as_bytes());
    assert_eq!(
        host.share(file, Open::READ, Open::WRITE),
        nlm::Status::GRANTED
    );
    assert_eq!(peer.open(handle, Open::WRITE, 0), Err(Status::SHARE_DENIED));
    host.unshare(file);
    peer.open(handle, Open::WRITE, Open::READ).unwrap();
    assert_eq!(host.share(file, Open::READ, 0), nlm::Status::DENIED);
}

#[test]
fn an_exclusive_lock_recalls_a_delegation_and_keeps_the_file_from_being_delegated() {
    let network = Network::new();
    let server = serve(network.join(builder()));
    let peer = V4Client::new(&server, "a");
    let host = network.host(2, &server, Transport::Tcp);
    let [delegated, locked] = ["delegated", "locked"].map(|name| peer.file(name));
    let file = File::new(delegated.as_bytes());
    let stateid = peer.delegation(delegated).unwrap();
    assert_eq!(host.lock(file, ALL), nlm::Status::DENIED_GRACE_PERIOD);
    assert_eq!(peer.callback(), Callback::Recall(stateid));
    peer.on(delegated, DelegReturn(stateid)).unwrap();
    assert_eq!(host.lock(file, ALL), nlm::Status::GRANTED);

    assert_eq!(
        host.lock(File::new(locked.as_bytes()), ALL),
        nlm::Status::GRANTED
    );
    assert_eq!(peer.delegation(locked), None);
}

#[test]
fn a_lock_holds_against_a_local_process_and_a_waiter_for_one_is_granted() {
    // A second server stands for the local process, whose own locks any close here would drop.
    let (dir, network) = (scratch(), Network::new());
    let (server, _state) = serve_dir_with(network.join(builder()), &dir);
    let (local, _local_state) = serve_dir(&dir);
    let process = V4Client::new(&local, "process");
    let (theirs, open) = process.create("file", 0o666);
    let call = lock(open, "o", LockKind::Write, (5, 5));
    process.on(theirs, call).unwrap();

    let root = crate::harness::Client::connect(&server);
    let file = File::new(root.lookup(root.root(), "file").unwrap().as_bytes());
    let host = network.host(2, &server, Transport::Tcp);
    assert_eq!(host.holder(file, ALL).unwrap().offset, 5);
    assert_eq!(host.lock_blocking(file, ALL), nlm::Status::BLOCKED);
    process.close(theirs, open).unwrap();
    assert_eq!(host.granted(), ALL);

    let is_free = || {
        let local = std::fs::File::open(dir.path().join("file")).unwrap();
        fcntl_lock(local, FlockOperation::NonBlockingLockShared).is_ok()
    };
    assert!(!is_free());
    let clients = block_on(server.admin().status()).unwrap().clients;
    let held = clients.iter().flat_map(|client| &client.held);
    assert!(held.map(|it| it.path.as_ref().unwrap()).eq(["/file"]));
    host.unlock(file, ALL);
    assert!(is_free());
}

#[test]
fn a_waiter_gets_the_lock_of_a_client_whose_lease_runs_out() {
    let network = Network::new();
    let server = serve(network.join(with_short_lease()));
    let peer = V4Client::new(&server, "a");
    let host = network.host(2, &server, Transport::Tcp);
    let (handle, open) = peer.create("file", 0o666);
    peer.on(handle, lock(open, "o", LockKind::Write, WHOLE))
        .unwrap();
    let file = File::new(handle.as_bytes());
    assert_eq!(host.lock_blocking(file, ALL), nlm::Status::BLOCKED);
    assert_eq!(host.granted(), ALL);
}

#[test]
fn both_versions_reclaim_in_one_grace_period() {
    let (machine, network) = (Machine::new(), Network::new());
    let server = machine.start(network.join(with_short_lease()));
    let peer = V4Client::new(&server, "a");
    let mut host = network.host(2, &server, Transport::Tcp);
    let [theirs, ours] = ["theirs", "ours"].map(|name| peer.file(name));
    let file = File::new(ours.as_bytes());
    let open = peer.open(theirs, Open::BOTH, 0).unwrap();
    peer.on(theirs, lock(open, "o", LockKind::Write, WHOLE))
        .unwrap();
    assert_eq!(host.lock(file, ALL), nlm::Status::GRANTED);
    drop(server);

    let server = machine.start(network.join(with_short_lease()));
    let peer = V4Client::reclaiming(&server, "a", 0);
    reclaim_lock(&peer, theirs).unwrap();
    peer.reclaim_complete().unwrap();
    let reader = peer.open(ours, Open::READ, 0).unwrap();
    let try_lock = || peer.on(ours, lock(reader, "p", LockKind::Read, WHOLE));
    assert_eq!(try_lock(), Err(Status::GRACE));
    host.notified();
    host.reconnect(&server, 0).unwrap();
    assert_eq!(host.reclaim(file, ALL), nlm::Status::GRANTED);
    wait_until(|| try_lock() == Err(Status::DENIED));
    assert!(host.holder(File::new(theirs.as_bytes()), ALL).is_some());
}
