//! A client that takes all it can is refused, and others are still served.

use std::ops::Range;
use std::path::Path;

use flitfs_nfs::v4::*;
use flitfs_server::{Server, User};
use flitfs_test_support::{eventually, is_rerun_under};

use super::client::*;
use crate::harness::{self, builder};
use crate::v4::harness::{CHANNEL, Connection, Session};

const CLIENT_STATEIDS: u64 = 65_536;
const CLIENT_RANGES: u64 = 16_384;

/// A client that asks for more of everything than the server has.
fn greedy(server: &Server) -> Session {
    let fore = Channel {
        operations_max: u32::MAX,
        slots: u32::MAX,
        cached_bytes_max: u32::MAX,
        ..CHANNEL
    };
    Session::with_limits(Connection::tcp(server), fore)
}

/// Adds an operation on `file` for each of `numbers`, as many to a call as fit.
fn repeat(
    session: &Session,
    file: Handle,
    numbers: Range<u64>,
    add: impl Fn(Ops, u64) -> Ops,
) -> Result<(), Status> {
    numbers
        .collect::<Vec<_>>()
        .chunks(62)
        .try_for_each(|numbers| {
            let ops = numbers.iter().fold(Ops::on(file), |ops, &n| add(ops, n));
            session.run(ops).status()
        })
}

fn open_often(session: &Session, file: Handle, owners: Range<u64>) -> Result<(), Status> {
    repeat(session, file, owners, |ops, number| {
        ops.op(Open {
            owner: owner(&number.to_string()),
            ..open(Open::READ, 0)
        })
    })
}

/// Locks three bytes of every four.
fn lock_often(session: &Session, file: Handle, ranges: Range<u64>) -> Result<(), Status> {
    let open = session.on(file, open(Open::READ, 0))?.stateid;
    repeat(session, file, ranges, |ops, number| {
        ops.op(lock(open, "o", LockKind::Read, (number * 4, 3)))
    })
}

#[test]
fn a_session_gets_no_more_operations_slots_or_kept_bytes_than_stated() {
    let server = serve(builder());
    let file = V4Client::new(&server, "a").file("file");
    let session = greedy(&server);
    let run = |ops: u32, sequence| {
        let ops = (1..ops).fold(Ops::new(), |ops, _| ops.op(PutFh(file)));
        session.connection.run(ops.after(sequence)).status()
    };
    let next = session.next_sequence();
    let in_slot = |slot| Sequence {
        slot,
        sequence: 1,
        ..next
    };
    assert_eq!(run(65, next), Err(Status::TOO_MANY_OPS));
    assert_eq!(run(64, next), Ok(()));
    assert_eq!(run(1, in_slot(256)), Err(Status::BADSLOT));
    assert_eq!(run(1, in_slot(255)), Ok(()));

    let write = crate::v4::harness::write(0, &[7; 4096]);
    session.on(file, write).unwrap();
    for (count, status) in [(3900, Ok(())), (4096, Err(Status::REP_TOO_BIG_TO_CACHE))] {
        let kept = Sequence {
            cache_this: true,
            ..session.next_sequence()
        };
        let ops = Ops::on(file).op(crate::v4::harness::read(0, count));
        assert_eq!(session.connection.run(ops.after(kept)).status(), status);
    }
}

#[test]
fn one_client_does_not_take_all_the_opens() {
    let server = serve(builder());
    let greedy = greedy(&server);
    let other = V4Client::new(&server, "b");
    let file = other.file("file");
    let stateid = greedy.on(file, open(Open::READ, 0)).unwrap().stateid;
    open_often(&greedy, file, 1..CLIENT_STATEIDS).unwrap();
    let creating = create("new", CreateHow::Guarded(mode(0o644)));
    assert_eq!(greedy.on(other.root(), creating), Err(Status::NOSPC));
    let locking = lock(stateid, "o", LockKind::Read, WHOLE);
    assert_eq!(greedy.on(file, locking), Err(Status::NOSPC));

    other.create("new", 0o644);
    greedy.on(file, Close { seqid: 0, stateid }).unwrap();
    assert_eq!(open_often(&greedy, file, 0..1), Ok(()));
}

#[test]
fn one_client_does_not_take_all_the_locks() {
    let server = serve(builder());
    let greedy = V4Client::new(&server, "a");
    let other = V4Client::new(&server, "b");
    let file = other.file("file");
    let open = greedy.open(file, Open::READ, 0).unwrap();
    let take = |number: u64| lock(open, "o", LockKind::Read, (number * 4, 3));
    let first = greedy.on(file, take(0)).unwrap();
    for batch in (1..CLIENT_RANGES).collect::<Vec<_>>().chunks(14) {
        let ops = batch.iter().fold(Ops::on(file), |ops, &n| ops.op(take(n)));
        greedy.run(ops).status().unwrap();
    }
    assert_eq!(greedy.on(file, take(CLIENT_RANGES)), Err(Status::NOSPC));
    let unlock = |bytes| greedy.unlock(file, Stateid { seqid: 0, ..first }, bytes);
    assert_eq!(unlock((1, 1)), Err(Status::NOSPC), "it would split a range");

    assert_eq!(lock_often(&other, file, 0..1), Ok(()));
    unlock((0, 3)).unwrap();
    assert!(greedy.on(file, take(CLIENT_RANGES)).is_ok());
}

#[test]
fn one_client_does_not_take_all_the_delegations() {
    let (server, v3) = harness::start(builder());
    let peers = ["a", "b", "c"].map(|name| V4Client::new(&server, name));
    let root = v3.root();
    let files = (0..2049).map(|n| fh(v3.create(root, &n.to_string(), 0o644).unwrap()));
    let files: Vec<_> = files.collect();
    let asking = Open {
        access: Open::READ,
        ..open(0, 0)
    };
    let granted = |peer: &V4Client, files: &[Handle]| {
        let opened = files.iter().map(|&file| peer.on(file, asking.clone()));
        let delegations = opened.map(|opened| opened.unwrap().delegation);
        delegations.filter(|it| *it != Delegation::None).count()
    };
    assert_eq!(granted(&peers[0], &files), 2048);
    assert_eq!(granted(&peers[1], &files), 2048);
    assert_eq!(granted(&peers[2], &files[..1]), 0);
}

#[test]
#[ignore = "takes 30 s"]
fn the_opens_and_locks_of_all_clients_together_are_limited() {
    type Take = fn(&Session, Handle, Range<u64>) -> Result<(), Status>;
    let kinds: [(Take, u64); 2] = [(open_often, CLIENT_STATEIDS), (lock_often, CLIENT_RANGES)];
    for (take, share) in kinds {
        let server = serve(builder());
        let late = V4Client::new(&server, "late");
        let file = late.file("file");
        for _ in 0..262_144 / share {
            take(&greedy(&server), file, 0..share).unwrap();
        }
        assert_eq!(take(&late, file, 0..1), Err(Status::NOSPC));
        assert_eq!(late.read(file, Stateid::ANONYMOUS), Ok(vec![]));
    }
}

/// Reruns the current test with a limit of 1,024 descriptors. See [`is_rerun_under`].
fn is_rerun_with_few_descriptors() -> bool {
    is_rerun_under(&["prlimit", "--nofile=1024"])
}

/// Makes a file behind the server's back, and opens and locks it.
fn take_file(peer: &V4Client, dir: &Path, name: &str) -> Result<(Handle, Stateid), Status> {
    std::fs::write(dir.join(name), "old").unwrap();
    let file = peer.lookup(peer.root(), name).unwrap();
    let open = peer.open(file, Open::BOTH, 0)?;
    peer.on(file, lock(open, "o", LockKind::Write, WHOLE))?;
    Ok((file, open))
}

/// Takes files whose names start with `prefix`, until that is refused for want of descriptors.
fn take_all_files(peer: &V4Client, dir: &Path, prefix: &str) -> Vec<(Handle, Stateid)> {
    let mut taken = Vec::new();
    loop {
        match take_file(peer, dir, &format!("{prefix}{}", taken.len())) {
            Ok(file) => taken.push(file),
            Err(Status::DELAY | Status::NOSPC) => return taken,
            Err(status) => panic!("{status:?}"),
        }
    }
}

fn own_peer(server: &Server, name: &str) -> V4Client {
    let mut peer = V4Client::new(server, name);
    peer.claim(User::current().uid);
    peer
}

#[test]
fn with_few_descriptors_an_open_is_refused_but_never_lost_and_other_clients_are_served() {
    if !is_rerun_with_few_descriptors() {
        return;
    }
    let dir = scratch();
    let (server, _state) = serve_dir(&dir);
    let [a, b] = ["a", "b"].map(|name| own_peer(&server, name));
    let opens = take_all_files(&a, dir.path(), "a");
    // A file that is open and locked takes three descriptors.
    assert!(3 * opens.len() > 1024 / 2, "{}", opens.len());
    // The server closes cached files once they are idle, which makes room for some more opens.
    let create_file = |name: &str| a.on(a.root(), create(name, CreateHow::Guarded(mode(0o644))));
    let (refused, status) = (0..1024)
        .map(|number| format!("new{number}"))
        .find_map(|name| create_file(&name).err().map(|status| (name, status)))
        .expect("there are not enough descriptors for all");
    assert_eq!(status, Status::DELAY);
    assert!(!dir.path().join(&refused).exists());
    assert!(take_all_files(&b, dir.path(), "b").len() > 10);

    for (number, &(file, open)) in opens.iter().enumerate() {
        std::fs::remove_file(dir.path().join(format!("a{number}"))).unwrap();
        assert_eq!(a.read(file, open).unwrap(), b"old");
        a.close(file, open).unwrap();
    }
    create_file(&refused).unwrap();
}

#[test]
fn an_open_without_a_descriptor_is_put_off_for_a_while_and_then_fails() {
    if !is_rerun_with_few_descriptors() {
        return;
    }
    let dir = scratch();
    let (server, _state) = serve_dir_with(with_short_lease(), &dir);
    let peer = own_peer(&server, "a");
    take_all_files(&peer, dir.path(), "a");
    // The server closes cached files once they are idle, so a later open may succeed after all.
    let mut taken = 0;
    let last = eventually(|| {
        let refusal = take_file(&peer, dir.path(), &format!("more{taken}")).err();
        if refusal.is_none() {
            taken += 1;
        }
        refusal.filter(|&status| status != Status::DELAY)
    });
    assert_eq!(last, Status::NOSPC);
}

#[test]
fn delegations_give_way_before_an_open_is_refused() {
    if !is_rerun_with_few_descriptors() {
        return;
    }
    let dir = scratch();
    let (server, _state) = serve_dir(&dir);
    let peer = own_peer(&server, "a");
    std::fs::write(dir.path().join("delegated"), "").unwrap();
    let file = peer.lookup(peer.root(), "delegated").unwrap();
    let delegation = peer.delegation(file).unwrap();
    let refusal = (0..).find_map(|n| take_file(&peer, dir.path(), &n.to_string()).err());
    assert_eq!(refusal, Some(Status::DELAY));
    assert_eq!(peer.callback(), Callback::Recall(delegation));
    peer.on(file, DelegReturn(delegation)).unwrap();
    take_all_files(&peer, dir.path(), "more");
}

/// Each new delegation would be recalled to free its descriptor, and the OPEN would get `DELAY`
/// for ever.
#[test]
fn no_delegation_is_granted_while_an_open_lacks_a_descriptor() {
    if !is_rerun_with_few_descriptors() {
        return;
    }
    let dir = scratch();
    let (server, _state) = serve_dir(&dir);
    let [needy, reader] = ["a", "b"].map(|name| own_peer(&server, name));
    let opens = take_all_files(&needy, dir.path(), "a");
    std::fs::write(dir.path().join("read"), "").unwrap();
    let file = reader.lookup(reader.root(), "read").unwrap();
    assert_eq!(reader.delegation(file), None);
    for (file, open) in opens {
        needy.close(file, open).unwrap();
    }
    assert!(reader.delegation(file).is_some());
}

#[test]
fn an_expired_client_gives_way_when_descriptors_run_out() {
    if !is_rerun_with_few_descriptors() {
        return;
    }
    let dir = scratch();
    let (server, _state) = serve_dir_with(with_short_lease(), &dir);
    let take_files = |name: &str, count| {
        let peer = own_peer(&server, name);
        for number in 0..count {
            take_file(&peer, dir.path(), &format!("{name}{number}")).unwrap();
        }
        peer
    };
    let older = take_files("older", 150);
    wait_for_leases_to_expire(&server);
    let newer = take_files("newer", 2);
    wait_for_leases_to_expire(&server);
    take_files("late", 150);
    assert_eq!(older.flags(), Err(Status::BADSESSION));
    assert_eq!(newer.flags(), Ok(0));
}
