//! Byte-range locks, between clients and against local processes.

use std::fs::File;

use flitfs_nfs::v4::*;
use rustix::fs::{FlockOperation, fcntl_lock};

use super::client::*;
use crate::harness::builder;

/// What keeps the owner `name` from an exclusive lock on `bytes`.
fn conflict(
    peer: &V4Client,
    file: Handle,
    name: &str,
    bytes: (u64, u64),
) -> Option<LockDenied<'static>> {
    let mut results = peer.run(Ops::on(file).op(LockTest {
        kind: LockKind::Write,
        range: range(bytes),
        owner: owner(name),
    }));
    let status = results.skip::<PutFh>().next::<LockTest>().err()?;
    assert_eq!(status, Status::DENIED);
    Some(results.rest.decode().unwrap())
}

#[test]
fn a_lock_denies_other_owners_and_can_be_given_up_in_part() {
    let server = serve(builder());
    let a = V4Client::new(&server, "a");
    let b = V4Client::new(&server, "b");
    let (file, open) = a.create("file", 0o666);
    let held = a.on(file, lock(open, "one", LockKind::Write, (10, 30)));
    let held = a.unlock(file, held.unwrap(), (20, 10)).unwrap();
    assert_eq!(held.seqid, 2);

    assert_eq!(conflict(&a, file, "one", WHOLE), None);
    assert_eq!(conflict(&b, file, "one", (20, 10)), None);
    let denied = LockDenied {
        range: range((30, 10)),
        kind: LockKind::Write,
        owner: owner("one"),
    };
    // The denial must not reveal the holder's client ID.
    assert_eq!(conflict(&b, file, "one", (25, 6)), Some(denied));
    let sibling = a.on(file, lock(open, "two", LockKind::Read, (19, 1)));
    assert_eq!(sibling, Err(Status::DENIED));

    assert_eq!(a.just(FreeStateid(held)), Err(Status::LOCKS_HELD));
    let held = a.unlock(file, held, WHOLE).unwrap();
    a.just(FreeStateid(held)).unwrap();
    assert_eq!(a.test(held), Err(Status::BAD_STATEID));
    a.close(file, open).unwrap();
}

#[test]
fn a_lock_needs_the_right_open_and_a_real_range() {
    let server = serve(builder());
    let peer = V4Client::new(&server, "a");
    let file = peer.file("file");
    let open = peer.open(file, Open::READ, 0).unwrap();
    let take = |kind, bytes| peer.on(file, lock(open, "o", kind, bytes)).err();
    assert_eq!(take(LockKind::Write, WHOLE), Some(Status::OPENMODE));
    assert_eq!(take(LockKind::Read, (0, 0)), Some(Status::INVAL));
    assert_eq!(take(LockKind::Read, (u64::MAX, 2)), Some(Status::INVAL));
    assert_eq!(take(LockKind::Read, (u64::MAX, u64::MAX)), None);
}

#[test]
fn a_waiter_is_told_when_close_frees_the_lock() {
    let server = serve(builder());
    let a = V4Client::new(&server, "a");
    let b = V4Client::new(&server, "b");
    let (file, open) = a.create("file", 0o666);
    let held = a.on(file, lock(open, "o", LockKind::Read, WHOLE)).unwrap();
    let theirs = b.open(file, Open::BOTH, 0).unwrap();
    let polling = lock(theirs, "polling", LockKind::Write, WHOLE);
    let waiting = lock(theirs, "waiting", LockKind::WriteBlocking, WHOLE);
    assert_eq!(b.on(file, polling), Err(Status::DENIED));
    assert_eq!(b.on(file, waiting), Err(Status::DENIED));

    a.close(file, open).unwrap();
    assert_eq!(a.test(held), Err(Status::BAD_STATEID));
    assert_eq!(b.callback(), Callback::NotifyLock(b"waiting".into()));
    assert_eq!(b.on(file, waiting).unwrap().seqid, 1);
}

#[test]
fn a_lock_holds_against_a_local_process_also_after_an_upgrade() {
    let dir = scratch();
    let (server, _state) = serve_dir(&dir);
    let peer = V4Client::new(&server, "a");
    let file = peer.file("file");
    let is_free_to = |operation| {
        let mut options = File::options();
        let local = options.read(true).write(true).open(dir.path().join("file"));
        fcntl_lock(local.unwrap(), operation).is_ok()
    };
    let open = peer.open(file, Open::READ, 0).unwrap();
    peer.on(file, lock(open, "o", LockKind::Read, (0, 10)))
        .unwrap();
    assert!(is_free_to(FlockOperation::NonBlockingLockShared));

    let open = peer.open(file, Open::WRITE, 0).unwrap();
    let held = peer.on(file, lock(open, "o", LockKind::Write, (10, 10)));
    assert!(!is_free_to(FlockOperation::NonBlockingLockShared));
    peer.unlock(file, held.unwrap(), (10, 10)).unwrap();
    assert!(!is_free_to(FlockOperation::NonBlockingLockExclusive));
    peer.close(file, open).unwrap();
    assert!(is_free_to(FlockOperation::NonBlockingLockExclusive));
}

#[test]
fn a_range_that_two_owners_share_holds_against_a_local_process_until_both_let_go() {
    let dir = scratch();
    let [(server, _state), (local, _local_state)] = [(); 2].map(|()| serve_dir(&dir));
    let a = V4Client::new(&server, "a");
    let b = V4Client::new(&server, "b");
    let (file, open) = a.create("file", 0o666);
    a.on(file, lock(open, "o", LockKind::Read, (0, 30)))
        .unwrap();
    let theirs = b.open(file, Open::READ, 0).unwrap();
    let held = b.on(file, lock(theirs, "o", LockKind::Read, (10, 30)));

    // A second server stands for the local process.
    let process = V4Client::new(&local, "process");
    let same_file = process.lookup(process.root(), "file").unwrap();
    let locked = || [5, 15, 25, 35].map(|at| conflict(&process, same_file, "o", (at, 1)).is_some());
    b.unlock(file, held.unwrap(), (20, 20)).unwrap();
    assert_eq!(locked(), [true, true, true, false]);
    a.close(file, open).unwrap();
    assert_eq!(locked(), [false, true, false, false]);
}

#[test]
fn a_waiter_for_a_local_lock_is_told_to_ask_again() {
    // A second server stands for the local process, whose own locks any close here would drop.
    let dir = scratch();
    let [(server, _state), (local, _local_state)] = [(); 2].map(|()| serve_dir(&dir));
    let peer = V4Client::new(&server, "a");
    let process = V4Client::new(&local, "b");
    let (theirs, their_open) = process.create("file", 0o666);
    process
        .on(theirs, lock(their_open, "o", LockKind::Write, (5, 5)))
        .unwrap();

    let file = peer.lookup(peer.root(), "file").unwrap();
    let denied = conflict(&peer, file, "o", WHOLE).unwrap();
    assert_eq!((denied.range, denied.owner), (range((5, 5)), owner("")));
    let open = peer.open(file, Open::READ, 0).unwrap();
    let waiting = lock(open, "o", LockKind::ReadBlocking, WHOLE);
    assert_eq!(peer.on(file, waiting), Err(Status::DENIED));
    process.close(theirs, their_open).unwrap();
    assert_eq!(peer.callback(), Callback::NotifyLock(b"o".into()));
    assert!(peer.on(file, waiting).is_ok());
}
