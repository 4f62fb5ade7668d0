//! TEST, LOCK and UNLOCK.

use flitfs_nfs::nlm::{self, Netobj, Status};
use flitfs_rpc::Refusal;
use flitfs_server::{HeldKind, Provider, Transport};

use super::host::*;
use crate::harness::{BOB, Client, builder, procedure};
use crate::v4::harness::block_on;

#[test]
fn locks_conflict_split_and_are_released_as_in_posix() {
    for transport in TRANSPORTS {
        let site = Site::new();
        let ([a, b], file) = (site.hosts(transport), site.file);
        assert_eq!(a.lock(file, (10, 30)), Status::GRANTED);
        assert_eq!(b.lock_shared(file, (39, 0)), Status::DENIED);
        assert_eq!(b.lock_shared(file, (40, 0)), Status::GRANTED);
        let holder = b.holder(file, ALL).unwrap();
        assert_eq!((holder.exclusive, holder.svid), (true, 7));
        assert_eq!((holder.offset, holder.length), (10, 30));
        let holder = a.holder(file, ALL).unwrap();
        assert_eq!(
            (holder.exclusive, holder.offset, holder.length),
            (false, 40, 0)
        );

        assert_eq!(a.unlock(file, (20, 10)), Status::GRANTED);
        let is_held = [19, 20, 29, 30].map(|at| b.holder(file, (at, 1)).is_some());
        assert_eq!(is_held, [true, false, false, true]);
        assert_eq!(a.lock_shared(file, ALL), Status::GRANTED);
        assert_eq!(b.lock_shared(file, ALL), Status::GRANTED);
    }
}

#[test]
fn each_process_and_each_name_behind_an_address_is_an_owner_of_its_own() {
    let site = Site::new();
    let ([mut host], file) = (site.hosts(Transport::Tcp), site.file);
    assert_eq!(host.lock(file, ALL), Status::GRANTED);
    let by_another_process = host.lock_with(file, ALL, |call| call.region.svid += 1);
    assert_eq!(by_another_process, Status::DENIED);
    host.name = "container".into();
    assert_eq!(host.unlock(file, ALL), Status::GRANTED);
    assert_eq!(host.lock(file, ALL), Status::DENIED);
}

#[test]
fn a_host_cannot_unlock_in_the_name_of_another() {
    let site = Site::new();
    let ([a, mut b], file) = (site.hosts(Transport::Tcp), site.file);
    assert_eq!(a.lock(file, ALL), Status::GRANTED);
    b.name = a.name.clone();
    assert_eq!(b.unlock(file, ALL), Status::GRANTED);
    assert_eq!(b.lock(file, ALL), Status::DENIED);
}

#[test]
fn a_server_whose_nfs_is_only_on_rdma_takes_locks_over_tcp_and_udp() {
    for transport in TRANSPORTS {
        let network = Network::new();
        let fs = std::sync::Arc::new(flitfs_server::fs::MemoryFs::new());
        let maker = builder().key([1; 16]).start(fs.clone()).unwrap();
        let file = File::create(&maker, "file", 0o666);
        let builder = network.join(builder()).key([1; 16]);
        let builder = builder.transports([Transport::Rdma(Provider::Iwarp)]);
        let server = builder.start(fs).unwrap();
        let host = network.host(2, &server, transport);
        assert_eq!(host.lock(file, ALL), Status::GRANTED);
    }
}

#[test]
fn a_shared_lock_needs_permission_to_read_and_an_exclusive_one_to_write() {
    let site = Site::new();
    let [mut host] = site.hosts(Transport::Tcp);
    host.uid = BOB;
    for (mode, expected) in [
        (0o600, [Status::FAILED, Status::FAILED]),
        (0o604, [Status::GRANTED, Status::FAILED]),
        (0o602, [Status::FAILED, Status::GRANTED]),
    ] {
        let file = File::create(&site.server, &mode.to_string(), mode);
        let statuses = [host.lock_shared(file, ALL), host.lock(file, ALL)];
        assert_eq!(statuses, expected, "{mode:o}");
    }
    let dir = File::new(Client::connect(&site.server).root().as_bytes());
    assert_eq!(host.lock(dir, ALL), Status::FAILED);
    assert_eq!(host.lock(File(b"no handle"), ALL), Status::STALE_FH);
    assert_eq!(host.lock(site.file, (1 << 63, 1)), Status::FBIG);
    assert_eq!(host.lock(site.file, (1, u64::MAX)), Status::GRANTED);
}

#[test]
fn a_lock_on_a_removed_file_can_be_released() {
    let site = Site::new();
    let ([host], file) = (site.hosts(Transport::Tcp), site.file);
    assert_eq!(host.lock(file, ALL), Status::GRANTED);
    let root = Client::connect(&site.server);
    root.remove(root.root(), "file").unwrap();
    assert_eq!(host.unlock(file, ALL), Status::GRANTED);
    let status = block_on(site.server.admin().status()).unwrap();
    assert!(status.clients.iter().all(|client| client.held.is_empty()));
}

#[test]
fn a_retransmitted_lock_or_unlock_does_not_run_again() {
    let site = Site::new();
    let ([a, b], file) = (site.hosts(Transport::Udp), site.file);
    let first = a.xid.get();
    assert_eq!(a.lock(file, ALL), Status::GRANTED);
    assert_eq!(a.unlock(file, ALL), Status::GRANTED);
    a.xid.set(first);
    assert_eq!(a.lock(file, ALL), Status::GRANTED);
    assert_eq!(b.holder(file, ALL), None);

    a.xid.set(first + 2);
    assert_eq!(a.lock(file, ALL), Status::GRANTED);
    a.xid.set(first + 1);
    assert_eq!(a.unlock(file, ALL), Status::GRANTED);
    assert!(b.holder(file, ALL).is_some());
}

#[test]
fn a_lock_that_arrives_after_its_unlock_takes_no_lock() {
    for transport in TRANSPORTS {
        let site = Site::new();
        let ([a, b], file) = (site.hosts(transport), site.file);
        let first = a.xid.replace(a.xid.get() + 1);
        assert_eq!(a.unlock(file, ALL), Status::GRANTED);
        a.xid.set(first);
        assert_eq!(a.lock(file, ALL), Status::DENIED_GRACE_PERIOD);
        assert_eq!(b.holder(file, ALL), None);
    }
}

#[test]
fn arguments_that_are_cut_short_or_too_long_are_garbage() {
    let site = Site::new();
    let [host] = site.hosts(Transport::Tcp);
    for number in (1..=4).chain(6..=9).chain([15, 16]).chain(20..=23) {
        let procedure = flitfs_rpc::Procedure {
            number,
            ..procedure::<nlm::Null>()
        };
        let refusal = host.call(procedure, &COOKIE).err();
        assert_eq!(refusal, Some(Refusal::GarbageArguments), "{number}");
    }
    let call = nlm::Lock {
        cookie: Netobj(&[0; 1025]),
        ..host.lock_call(site.file, ALL)
    };
    let refusal = host.call(procedure::<nlm::Lock>(), &call).err();
    assert_eq!(refusal, Some(Refusal::GarbageArguments));
    for number in [17, 24] {
        let procedure = flitfs_rpc::Procedure {
            number,
            ..procedure::<nlm::Null>()
        };
        let refusal = host.call(procedure, &()).err();
        assert_eq!(refusal, Some(Refusal::ProcedureUnavailable));
    }
}

#[test]
fn one_address_cannot_fill_the_table_of_hosts() {
    let site = Site::new();
    let ([mut greedy, other], file) = (site.hosts(Transport::Tcp), site.file);
    for number in 0..256 {
        greedy.name = number.to_string();
        assert_eq!(greedy.lock_shared(file, ALL), Status::GRANTED);
    }
    greedy.name = "one more".into();
    assert_eq!(greedy.lock_shared(file, ALL), Status::DENIED_NOLOCKS);
    assert_eq!(other.lock_shared(file, ALL), Status::GRANTED);
}

#[test]
fn the_status_lists_a_hosts_locks_and_an_eviction_frees_them() {
    let site = Site::new();
    let ([a, b], file) = (site.hosts(Transport::Tcp), site.file);
    assert_eq!(a.lock(file, (5, 5)), Status::GRANTED);
    assert_eq!(b.lock_blocking(file, ALL), Status::BLOCKED);
    let admin = site.server.admin();
    let clients = block_on(admin.status()).unwrap().clients;
    let listed = clients
        .iter()
        .find(|it| it.name == a.name.as_bytes())
        .unwrap();
    assert_eq!((listed.version, listed.held.len()), ("3", 1));
    assert_eq!(listed.address.to_string(), "127.0.0.2");
    let HeldKind::Lock(Some(lock)) = listed.held[0].kind else {
        panic!("{listed:?}");
    };
    assert_eq!((lock.range.first, lock.range.last), (5, 9));

    assert_eq!(block_on(admin.evict(listed.id.as_ref().unwrap())), 1);
    assert_eq!(b.granted(), ALL);
    assert_eq!(a.reclaim(file, (5, 5)), Status::DENIED);
}

#[test]
fn calls_are_counted_by_procedure_and_a_denial_as_an_error() {
    let site = Site::with(builder().metrics(true));
    let [a, b] = site.hosts(Transport::Udp);
    assert_eq!(a.lock(site.file, ALL), Status::GRANTED);
    assert_eq!(b.lock(site.file, ALL), Status::DENIED);
    b.notify("nobody", 1);
    let version_1 = flitfs_rpc::Procedure {
        version: 1,
        ..procedure::<flitfs_nfs::mount::Exports>()
    };
    b.call(version_1, &()).unwrap();
    let metrics = site.server.metrics().unwrap();
    let counts = |row| {
        let (.., timing) = metrics.calls().find(|it| (it.0, it.1) == row).unwrap();
        (timing.count(), timing.errors)
    };
    assert_eq!(counts(("nlm4", "LOCK")), (2, 1));
    assert_eq!(counts(("nsm", "NOTIFY")), (1, 0));
    assert_eq!(counts(("mount", "EXPORT")), (1, 0));
}
