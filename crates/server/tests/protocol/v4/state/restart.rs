//! Reclaims, and who waits for them.

mod fixtures;
mod minor0;

use std::sync::Arc;

use flitfs_nfs::v4::*;
use flitfs_server::fs::{MemoryFs, StateDir};
use flitfs_server::{Builder, Provider, Server, Transport};
use flitfs_test_support::eventually;
use tempfile::TempDir;

use super::client::*;
use crate::harness::builder;

/// What outlives a server.
pub(super) struct Machine {
    fs: Arc<MemoryFs>,
    export: TempDir,
    state: TempDir,
}

impl Machine {
    pub(super) fn new() -> Self {
        Self {
            fs: Arc::new(MemoryFs::new()),
            export: scratch(),
            state: scratch(),
        }
    }

    pub(super) fn start(&self, builder: Builder) -> Server {
        let state = StateDir::open(self.export.path(), Some(self.state.path()), true).unwrap();
        let records = state.client_records().unwrap().unwrap();
        let builder = builder.key(state.key()).client_records(records);
        builder.start(self.fs.clone()).unwrap()
    }

    /// Runs a server whose client "a" does something with a file, and stops it.
    fn run_and_stop(&self, builder: Builder, act: impl FnOnce(&V4Client, Handle)) -> Handle {
        let server = self.start(builder);
        let peer = V4Client::new(&server, "a");
        let file = peer.file("file");
        act(&peer, file);
        file
    }
}

fn take_lock(peer: &V4Client, file: Handle) -> Result<Stateid, Status> {
    let open = peer.open(file, Open::BOTH, 0)?;
    peer.on(file, lock(open, "o", LockKind::Write, WHOLE))
}

pub(super) fn reclaim_open(peer: &V4Client, file: Handle) -> Result<Stateid, Status> {
    let call = Open {
        claim: Claim::Previous(DelegationKind::None),
        ..open(Open::BOTH, 0)
    };
    Ok(peer.on(file, call)?.stateid)
}

pub(super) fn reclaim_lock(peer: &V4Client, file: Handle) -> Result<Stateid, Status> {
    let call = Lock {
        reclaim: true,
        ..lock(reclaim_open(peer, file)?, "o", LockKind::Write, WHOLE)
    };
    peer.on(file, call)
}

#[test]
fn a_lock_is_reclaimed_and_grace_ends_with_its_owners_recovery() {
    let machine = Machine::new();
    let mut old = None;
    let file = machine.run_and_stop(builder(), |a, file| old = take_lock(a, file).ok());
    let server = machine.start(builder());
    let b = V4Client::reclaiming(&server, "b", 0);
    assert_eq!(reclaim_open(&b, file), Err(Status::NO_GRACE));
    b.reclaim_complete().unwrap();
    assert_eq!(b.open(file, Open::READ, 0), Err(Status::GRACE));
    assert_eq!(b.read(file, Stateid::ANONYMOUS), Err(Status::GRACE));
    assert_eq!(b.on(b.root(), Remove(b"file")), Err(Status::GRACE));

    let a = V4Client::reclaiming(&server, "a", 0);
    reclaim_lock(&a, file).unwrap();
    assert_eq!(a.test(old.unwrap()), Err(Status::BAD_STATEID));
    a.reclaim_complete().unwrap();
    assert_eq!(take_lock(&b, file), Err(Status::DENIED));
    assert_eq!(reclaim_open(&a, file), Err(Status::NO_GRACE));
}

#[test]
fn there_is_no_grace_period_for_a_client_that_had_closed_its_files() {
    let machine = Machine::new();
    let file = machine.run_and_stop(builder(), |a, file| {
        let open = a.open(file, Open::READ, Open::BOTH).unwrap();
        a.close(file, open).unwrap();
    });
    let server = machine.start(builder());
    assert!(
        V4Client::new(&server, "b")
            .open(file, Open::READ, Open::BOTH)
            .is_ok()
    );
}

#[test]
fn only_a_share_reservation_waits_for_a_client_that_had_plain_opens() {
    let machine = Machine::new();
    let file = machine.run_and_stop(builder(), |a, file| {
        _ = a.open(file, Open::BOTH, 0).unwrap()
    });
    let server = machine.start(builder());
    let b = V4Client::new(&server, "b");
    assert_eq!(b.delegation(file), None);
    assert_eq!(b.open(file, Open::READ, Open::WRITE), Err(Status::GRACE));
    assert!(take_lock(&b, file).is_ok());

    let a = V4Client::reclaiming(&server, "a", 0);
    assert!(reclaim_open(&a, file).is_ok());
    assert_eq!(reclaim_lock(&a, file), Err(Status::RECLAIM_BAD));
}

#[test]
fn changes_wait_for_a_client_that_kept_a_delegation_and_reads_do_not() {
    let machine = Machine::new();
    let file = machine.run_and_stop(builder(), |a, file| _ = a.delegation(file).unwrap());
    let server = machine.start(builder());
    let b = V4Client::new(&server, "b");
    assert_eq!(b.open(file, Open::WRITE, 0), Err(Status::GRACE));
    let open = b.open(file, Open::READ, 0).unwrap();
    let shared = lock(open, "o", LockKind::Read, WHOLE);
    assert_eq!(b.on(file, shared), Err(Status::GRACE));
    let (new, stateid) = b.create("new", 0o644);
    assert_eq!(b.write(new, stateid, b"data"), Ok(()));
}

#[test]
fn a_server_that_stops_asks_for_its_delegations_back() {
    let machine = Machine::new();
    let server = machine.start(builder());
    let a = V4Client::new(&server, "a");
    let file = a.file("file");
    let stateid = a.delegation(file).unwrap();
    let stopping = std::thread::spawn(move || drop(server));
    assert_eq!(a.callback(), Callback::Recall(stateid));
    a.on(file, DelegReturn(stateid)).unwrap();
    stopping.join().unwrap();
    let server = machine.start(builder());
    assert!(take_lock(&V4Client::new(&server, "b"), file).is_ok());
}

#[test]
fn a_client_that_misses_the_grace_period_never_reclaims() {
    let machine = Machine::new();
    let file = machine.run_and_stop(with_short_lease(), |a, file| {
        _ = take_lock(a, file).unwrap()
    });
    let server = machine.start(with_short_lease());
    let b = V4Client::new(&server, "b");
    eventually(|| take_lock(&b, file).ok());
    drop(server);
    let server = machine.start(builder());
    let reclaim = |name| reclaim_lock(&V4Client::reclaiming(&server, name, 0), file).err();
    assert_eq!([reclaim("a"), reclaim("b")], [Some(Status::NO_GRACE), None]);
}

#[test]
fn a_client_that_lost_its_lease_never_reclaims() {
    let machine = Machine::new();
    let server = machine.start(with_short_lease());
    let a = V4Client::new(&server, "a");
    let b = V4Client::new(&server, "b");
    let file = a.file("file");
    take_lock(&a, file).unwrap();
    eventually(|| take_lock(&b, file).ok());
    drop(server);
    let server = machine.start(builder());
    let reclaim = reclaim_lock(&V4Client::reclaiming(&server, "a", 0), file);
    assert_eq!(reclaim, Err(Status::NO_GRACE));
}

/// Runs a server until the lease of its client "a", which has a lock, has run out.
fn leave_an_expired_client(machine: &Machine) -> Handle {
    let server = machine.start(with_short_lease());
    let a = V4Client::new(&server, "a");
    let file = a.file("file");
    take_lock(&a, file).unwrap();
    wait_for_leases_to_expire(&server);
    file
}

#[test]
fn an_expired_client_reclaims_a_lock_that_nobody_wanted() {
    let machine = Machine::new();
    let file = leave_an_expired_client(&machine);
    let server = machine.start(builder());
    let a = V4Client::reclaiming(&server, "a", 0);
    let b = V4Client::new(&server, "b");
    reclaim_open(&a, file).unwrap();
    assert_eq!(take_lock(&b, file), Err(Status::GRACE));
    reclaim_lock(&a, file).unwrap();
    a.reclaim_complete().unwrap();
    assert_eq!(take_lock(&b, file), Err(Status::DENIED));
}

#[test]
fn nobody_waits_for_an_expired_client_after_a_restart_and_it_then_never_reclaims() {
    let machine = Machine::new();
    let file = leave_an_expired_client(&machine);
    let server = machine.start(builder());
    take_lock(&V4Client::new(&server, "b"), file).unwrap();
    drop(server);
    let server = machine.start(builder());
    let reclaim = reclaim_lock(&V4Client::reclaiming(&server, "a", 0), file);
    assert_eq!(reclaim, Err(Status::NO_GRACE));
}

#[test]
fn linux_is_two_clients_over_tcp_and_rdma_and_each_reclaims() {
    let name = "Linux NFSv4.2 a";
    let machine = Machine::new();
    let transports = [Transport::Rdma(Provider::Iwarp), Transport::Tcp];
    let builder = || builder().transports(transports);
    let server = machine.start(builder());
    let peers = transports.map(|it| V4Client::reclaiming_over(it, &server, name, 0));
    let [rdma, tcp] = peers.each_ref().map(|peer| &peer.client);
    assert!(rdma.client != tcp.client && rdma.owner_major != tcp.owner_major);
    assert_eq!(rdma.scope, tcp.scope);
    let files = [(&peers[0], "rdma"), (&peers[1], "tcp")].map(|(peer, name)| {
        peer.reclaim_complete().unwrap();
        let file = peer.file(name);
        take_lock(peer, file).unwrap();
        file
    });
    drop(server);

    // Trusting RDMA changes nothing about who the clients are.
    let server = machine.start(builder().trust_rdma(true));
    for (transport, file) in transports.into_iter().zip(files) {
        let peer = V4Client::reclaiming_over(transport, &server, name, 0);
        reclaim_lock(&peer, file).unwrap();
        peer.reclaim_complete().unwrap();
    }
    assert_eq!(
        take_lock(&V4Client::new(&server, "b"), files[0]),
        Err(Status::DENIED)
    );
}

#[test]
fn a_client_other_than_linux_reclaims_over_tcp_what_it_took_over_rdma() {
    let machine = Machine::new();
    let rdma = Transport::Rdma(Provider::Iwarp);
    let server = machine.start(builder().transports([rdma]));
    let peer = V4Client::reclaiming_over(rdma, &server, "a", 0);
    peer.reclaim_complete().unwrap();
    let file = peer.file("file");
    take_lock(&peer, file).unwrap();
    drop(server);
    let server = machine.start(builder());
    reclaim_lock(&V4Client::reclaiming(&server, "a", 0), file).unwrap();
}

#[test]
fn a_server_keeps_its_identity_only_with_its_records() {
    let identity = |server: Server| {
        let client = V4Client::new(&server, "a").client;
        (client.owner_major, client.scope)
    };
    let one = Machine::new();
    let other = Machine::new();
    let first = identity(one.start(builder()));
    assert_eq!(identity(one.start(builder())), first);
    assert_ne!(identity(other.start(builder())), first);
    assert_ne!(identity(serve(builder())), identity(serve(builder())));
}
