//! A client whose lease has run out keeps its state until somebody wants it.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use flitfs_nfs::v4::*;
use flitfs_server::Server;
use flitfs_test_support::{eventually, wait_until};
use rustix::fs::{FlockOperation, fcntl_lock};

use super::client::*;
use crate::harness;

/// A client that has the first 10 bytes of a new file locked, and the stateid of that lock.
fn locker(server: &Server, name: &str) -> (V4Client, Handle, Stateid) {
    let peer = V4Client::new(server, name);
    let (file, open) = peer.create(name, 0o666);
    let held = peer.on(file, lock(open, "o", LockKind::Write, (0, 10)));
    (peer, file, held.unwrap())
}

fn test_lock(peer: &V4Client, file: Handle) -> Result<(), Status> {
    let call = LockTest {
        kind: LockKind::Write,
        range: range(WHOLE),
        owner: owner("tester"),
    };
    peer.on(file, call)
}

/// Counts the leases of a file that are of `kind`, which is `READ` or `WRITE`.
fn leases(path: &Path, kind: &str) -> usize {
    let inode = format!(":{} ", path.metadata().unwrap().ino());
    let locks = fs::read_to_string("/proc/locks").unwrap();
    let words = ["LEASE", "ACTIVE", kind, &inode];
    let matches = |line: &&str| words.iter().all(|it| line.contains(it));
    locks.lines().filter(matches).count()
}

fn has_write_lease(path: &Path) -> bool {
    leases(path, "WRITE") > 0
}

fn open_locally(path: &Path) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

fn can_lock(local: &File) -> bool {
    fcntl_lock(local, FlockOperation::NonBlockingLockExclusive).is_ok()
}

#[test]
fn an_expired_client_keeps_its_locks_while_other_clients_use_the_file() {
    let dir = scratch();
    let (server, _state) = serve_dir_with(with_short_lease(), &dir);
    let (away, file, held) = locker(&server, "away");
    let open = away.open(file, Open::BOTH, 0).unwrap();
    let second = away.on(file, lock(open, "second", LockKind::Read, (10, 10)));
    away.write(file, held, b"begun").unwrap();
    wait_for_leases_to_expire(&server);
    let path = dir.path().join("away");
    wait_until(|| has_write_lease(&path));

    let other = V4Client::new(&server, "other");
    let v3 = harness::Client::connect(&server);
    let in_v3 = v3.lookup(v3.root(), "away").unwrap();
    other.chmod(file, 0o664).unwrap();
    assert_eq!(v3.read(in_v3, 0, 9).unwrap().0, b"begun");
    assert_eq!(other.delegation(file), None);
    let theirs = other.open(file, Open::BOTH, 0).unwrap();
    assert_eq!(other.read(file, theirs).unwrap(), b"begun");
    let shared = other.on(file, lock(theirs, "o", LockKind::Read, (10, 20)));
    other.unlock(file, shared.unwrap(), WHOLE).unwrap();

    away.write(file, held, b"ended").unwrap();
    assert_eq!(away.flags(), Ok(0));
    assert_eq!(away.test(second.unwrap()), Ok(()));
    assert_eq!(test_lock(&other, file), Err(Status::DENIED));
    wait_until(|| away.flags().is_ok() && !has_write_lease(&path));
    assert_eq!(fs::read(&path).unwrap(), b"ended");
    assert!(!can_lock(&open_locally(&path)));
    assert_eq!(away.test(held), Ok(()));
}

#[test]
fn a_local_process_gets_the_lock_of_an_expired_client_at_its_first_try() {
    let dir = scratch();
    let (server, _state) = serve_dir_with(with_short_lease(), &dir);
    let path = |name| dir.path().join(name);
    let [(before, ..), (after, ..), (untouched, ..)] =
        ["before", "after", "untouched"].map(|name| locker(&server, name));
    let opened_before = open_locally(&path("before"));
    wait_for_leases_to_expire(&server);

    wait_until(|| can_lock(&opened_before));
    wait_until(|| has_write_lease(&path("after")));
    assert!(can_lock(&open_locally(&path("after"))));
    assert_eq!(before.flags(), Err(Status::BADSESSION));
    assert_eq!(after.flags(), Err(Status::BADSESSION));
    assert_eq!(untouched.flags(), Ok(0));
}

#[test]
fn an_expired_client_keeps_a_shared_lock_beside_readers_and_delegations() {
    let dir = scratch();
    let (server, _state) = serve_dir_with(with_short_lease(), &dir);
    let path = dir.path().join("file");
    fs::write(&path, "data").unwrap();
    let away = V4Client::new(&server, "away");
    let file = away.lookup(away.root(), "file").unwrap();
    let open = away.open(file, Open::READ, 0).unwrap();
    let shared = lock(open, "o", LockKind::Read, WHOLE);
    away.on(file, shared).unwrap();
    V4Client::new(&server, "other").delegation(file).unwrap();
    let _reader = File::open(&path).unwrap();
    wait_for_leases_to_expire(&server);
    wait_until(|| leases(&path, "READ") == 2);

    assert_eq!(fs::read(&path).unwrap(), b"data");
    assert_eq!(leases(&path, "READ"), 2);
    assert!(can_lock(&open_locally(&path)));
    assert_eq!(away.flags(), Err(Status::BADSESSION));
}

#[test]
fn each_kind_of_conflict_evicts_only_the_expired_client_that_is_in_the_way() {
    let (server, v3) = harness::start(with_short_lease());
    let [locked, tested, untouched] =
        ["locked", "tested", "untouched"].map(|name| locker(&server, name));
    let holding = |name, hold: fn(&V4Client, Handle)| {
        let peer = V4Client::new(&server, name);
        let file = peer.file(name);
        hold(&peer, file);
        (peer, file)
    };
    let deny = |peer: &V4Client, file| _ = peer.open(file, Open::READ, Open::BOTH).unwrap();
    let delegate = |peer: &V4Client, file| _ = peer.delegation(file).unwrap();
    let [opened, read] = ["opened", "read"].map(|name| holding(name, deny));
    let [recalled, by_v3] = ["recalled", "by_v3"].map(|name| holding(name, delegate));
    wait_for_leases_to_expire(&server);

    let other = V4Client::new(&server, "other");
    let is_evicted_by = |peer: &V4Client, request: Result<(), Status>| {
        (request, peer.flags()) == (Ok(()), Err(Status::BADSESSION))
    };
    let open = other.open(locked.1, Open::BOTH, 0).unwrap();
    let taken = other.on(locked.1, lock(open, "o", LockKind::Read, WHOLE));
    assert!(is_evicted_by(&locked.0, taken.map(drop)));
    assert!(is_evicted_by(&tested.0, test_lock(&other, tested.1)));
    let open = other.open(opened.1, Open::READ, 0);
    assert!(is_evicted_by(&opened.0, open.map(drop)));
    let data = other.read(read.1, Stateid::ANONYMOUS);
    assert!(is_evicted_by(&read.0, data.map(drop)));
    eventually(|| other.open(recalled.1, Open::WRITE, 0).ok());
    assert_eq!(recalled.0.flags(), Err(Status::BADSESSION));
    let file = v3.lookup(v3.root(), "by_v3").unwrap();
    eventually(|| v3.write(file, 0, b"new").ok());
    assert_eq!(by_v3.0.flags(), Err(Status::BADSESSION));

    assert_eq!(untouched.0.test(untouched.2), Ok(()));
    assert_eq!(test_lock(&other, untouched.1), Err(Status::DENIED));
}

#[test]
fn a_waiter_is_told_when_the_lease_of_the_locks_holder_runs_out() {
    let server = serve(with_short_lease());
    let (_away, file, _) = locker(&server, "away");
    let waiter = V4Client::new(&server, "waiter");
    let open = waiter.open(file, Open::BOTH, 0).unwrap();
    let waiting = lock(open, "o", LockKind::WriteBlocking, WHOLE);
    assert_eq!(waiter.on(file, waiting), Err(Status::DENIED));
    assert_eq!(waiter.callback(), Callback::NotifyLock(b"o".into()));
    assert!(waiter.on(file, waiting).is_ok());
}
