//! The reply cache, which keeps a retransmitted NFSv3 call from running twice.

use flitfs_nfs::v3::{self, Status};

use crate::harness::*;

#[test]
fn a_call_sent_again_on_a_new_connection_gets_its_first_reply() {
    let (server, first) = start(builder());
    let top = first.root();
    first.create(top, "f", 0o600).unwrap();
    let xid = first.xid.get();
    let remove = v3::Remove {
        entry: at(top, "f"),
    };
    let reply = first.call(remove).unwrap();
    let successor = first.create(top, "f", 0o600).unwrap();
    drop(first);

    let second = Client::connect(&server);
    second.xid.set(xid);
    assert_eq!(second.call(remove), Ok(reply));
    assert_eq!(second.lookup(top, "f"), Ok(successor));
}

#[test]
fn a_late_duplicate_does_not_undo_a_newer_write() {
    let (_server, root) = start(builder());
    let file = root.create(root.root(), "f", 0o600).unwrap();
    let xid = root.xid.get();
    let reply = root.write(file, 0, b"old");
    root.write(file, 0, b"new").unwrap();
    root.xid.set(xid);
    assert_eq!(root.write(file, 0, b"old"), reply);
    assert_eq!(root.read(file, 0, 3).unwrap().0, b"new");
}

#[test]
fn the_same_xid_with_other_contents_or_another_user_is_another_call() {
    let (_server, root) = start(builder());
    let top = root.root();
    let bob = root.user(BOB, &[]);
    let file = root.create(top, "f", 0o600).unwrap();
    let reusing = |client: &Client| client.xid.set(1 << 31);
    for last in [1, 2] {
        let data = [&[0; 4095][..], &[last]].concat();
        reusing(&root);
        root.write(file, 0, &data).unwrap();
        assert_eq!(root.read(file, 4095, 1).unwrap().0, [last]);
    }
    reusing(&root);
    root.mkdir(top, "a", 0o700).unwrap();
    reusing(&root);
    assert_eq!(root.mkdir(top, "f", 0o700), Err(Status::EXIST));
    reusing(&bob);
    assert_eq!(bob.mkdir(top, "a", 0o700), Err(Status::EXIST));
}

#[test]
fn a_busy_connection_does_not_evict_anothers_cached_reply() {
    let (server, first) = start(builder());
    let file = first.create(first.root(), "f", 0o600).unwrap();
    first.xid.set(0);
    let reply = first.write(file, 0, b"old");

    // XIDs that agree in their low bits share one part of the cache, which this overfills.
    let busy = Client::connect(&server);
    for n in 1..=2500 {
        busy.xid.set(n << 16);
        busy.write(file, 0, b"new").unwrap();
    }

    let again = Client::connect(&server);
    again.xid.set(0);
    assert_eq!(again.write(file, 0, b"old"), reply);
    assert_eq!(again.read(file, 0, 3).unwrap().0, b"new");
}
