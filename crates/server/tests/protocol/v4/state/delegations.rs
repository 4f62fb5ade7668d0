//! Read delegations: who gets one, what recalls it, and what becomes of one that is kept.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use flitfs_nfs::{v3, v4::*};
use flitfs_rpc::Refusal;
use flitfs_test_support::{eventually, wait_until};
use flitfs_xdr::Encode;

use super::client::*;
use crate::harness::{self, at, builder};
use crate::v4::harness::COMPOUND_PROCEDURE;

/// Tries to change the file of this name, and tells whether that was done.
type Change<'a> = &'a dyn Fn(v3::Handle, &str) -> bool;

#[test]
fn a_delegation_is_granted_only_if_wanted_and_the_file_has_no_writer() {
    let server = serve(builder());
    let a = V4Client::new(&server, "a");
    let b = V4Client::new(&server, "b");
    let (file, writing) = a.create("file", 0o666);
    assert_eq!(b.delegation(file), None);
    a.close(file, writing).unwrap();
    let unwanted = a.on(file, open(Open::READ, 0)).unwrap().delegation;
    assert_eq!(unwanted, Delegation::Refused(WhyNoDelegation::NotWanted));

    let stateid = b.delegation(file).unwrap();
    assert!(a.delegation(file).is_some());
    assert_eq!(b.read(file, stateid), Ok(vec![]));
    assert_eq!(b.write(file, stateid, b"x"), Err(Status::OPENMODE));
}

#[test]
fn every_change_from_either_version_waits_for_the_delegation() {
    let (server, old) = harness::start(builder());
    let holder = V4Client::new(&server, "a");
    let new = V4Client::new(&server, "b");
    let root = old.root();
    let v3 = |status: Option<v3::Status>| status.inspect(|&it| assert_eq!(it, v3::Status::JUKEBOX));
    let v4 = |status: Option<Status>| status.inspect(|&it| assert_eq!(it, Status::DELAY));
    let replace = |name: &str| {
        let _ = old.create(root, "source", 0o666);
        old.rename(at(root, "source"), at(root, name))
    };
    let changes: [Change; 10] = [
        &|file, _| v3(old.write(file, 0, b"x").err()).is_none(),
        &|file, _| v3(old.set(file, harness::mode(0o600)).err()).is_none(),
        &|_, name| v3(old.remove(root, name).err()).is_none(),
        &|_, name| v3(old.rename(at(root, name), at(root, "moved")).err()).is_none(),
        &|_, name| v3(replace(name).err()).is_none(),
        &|file, _| v4(new.open(fh(file), Open::WRITE, 0).err()).is_none(),
        &|file, _| v4(new.open(fh(file), Open::READ, Open::READ).err()).is_none(),
        &|file, _| v4(new.write(fh(file), Stateid::ANONYMOUS, b"x").err()).is_none(),
        &|file, _| v4(new.between(fh(file), fh(root), Link(b"link")).err()).is_none(),
        &|_, name| v4(new.on(fh(root), Remove(name.as_bytes())).err()).is_none(),
    ];
    // All files are delegated first, since a recall can keep an unrelated file from being delegated.
    let files = (0..changes.len()).map(|index| {
        let file = old.create(root, &index.to_string(), 0o666).unwrap();
        (
            index.to_string(),
            file,
            holder.delegation(fh(file)).unwrap(),
        )
    });
    for (is_made, (name, file, stateid)) in changes.iter().zip(files.collect::<Vec<_>>()) {
        assert!(!is_made(file, &name), "{name}");
        assert_eq!(holder.callback(), Callback::Recall(stateid));
        assert!(!is_made(file, &name), "{name}");
        holder.on(fh(file), DelegReturn(stateid)).unwrap();
        assert!(is_made(file, &name), "{name}");
    }
}

#[test]
fn a_recalled_file_is_opened_for_real_and_not_delegated_again() {
    let server = serve(builder());
    let a = V4Client::new(&server, "a");
    let b = V4Client::new(&server, "b");
    let file = a.file("file");
    let stateid = a.delegation(file).unwrap();
    assert_eq!(b.chmod(file, 0o644), Err(Status::DELAY));
    assert_eq!(b.delegation(file), None);
    let call = Open {
        claim: Claim::DelegateCurrentFh(stateid),
        ..open(Open::READ, 0)
    };
    let opened = a.on(file, call.clone()).unwrap().stateid;
    a.on(file, DelegReturn(stateid)).unwrap();
    assert_eq!(a.on(file, call), Err(Status::BAD_STATEID));
    assert_eq!(a.read(file, opened), Ok(vec![]));
    assert_eq!(a.delegation(file), None);
}

#[test]
fn a_recall_is_repeated_after_a_refusal_and_after_a_broken_backchannel() {
    let server = serve(builder());
    let a = V4Client::new(&server, "a");
    let b = V4Client::new(&server, "b");
    let file = a.file("file");
    let stateid = a.delegation(file).unwrap();
    *a.callback_handler.refusals.lock() = vec![Err(Refusal::SystemError), Ok(Status::BAD_STATEID)];
    assert_eq!(b.chmod(file, 0o644), Err(Status::DELAY));
    wait_until(|| a.flags().unwrap() & SequenceOk::CB_PATH_DOWN != 0);
    let bind = BindConnToSession {
        session: a.id,
        direction: Direction::Both,
        rdma_mode: false,
    };
    a.connection.alone(bind).unwrap();
    assert_eq!(a.callback(), Callback::Recall(stateid));
}

#[test]
fn a_recall_that_waited_its_turn_is_dropped_if_the_delegation_came_back() {
    let (server, silent) = harness::start(builder());
    let a = V4Client::new(&server, "a");
    let b = V4Client::new(&server, "b");
    let [kept, returned] = ["kept", "returned"].map(|name| a.file(name));
    let stateids = [kept, returned].map(|file| a.delegation(file).unwrap());
    // Callbacks go to the connection that was bound last, and `silent` never answers them.
    let header = Compound {
        tag: b"",
        minor_version: 2,
        count: 1,
    };
    let mut call = header.to_message();
    call.put(&BindConnToSession::OPCODE)
        .put(&BindConnToSession {
            session: a.id,
            direction: Direction::Both,
            rdma_mode: false,
        });
    silent.raw(COMPOUND_PROCEDURE, &call).unwrap();

    assert_eq!(b.chmod(kept, 0o644), Err(Status::DELAY));
    assert!(!silent.is_closed_by_server(), "the first recall arrives");
    assert_eq!(b.chmod(returned, 0o644), Err(Status::DELAY));
    a.on(returned, DelegReturn(stateids[1])).unwrap();
    drop(silent);
    assert_eq!(a.callback(), Callback::Recall(stateids[0]));
}

#[test]
fn a_delegation_that_is_not_returned_is_revoked() {
    let server = serve(with_short_lease());
    let a = V4Client::new(&server, "a");
    let b = V4Client::new(&server, "b");
    let file = a.file("file");
    let stateid = a.delegation(file).unwrap();
    eventually(|| a.flags().and(b.open(file, Open::WRITE, 0)).ok());

    assert_eq!(a.flags(), Ok(SequenceOk::RECALLABLE_STATE_REVOKED));
    assert_eq!(a.read(file, stateid), Err(Status::DELEG_REVOKED));
    assert_eq!(a.test(stateid), Err(Status::DELEG_REVOKED));
    a.just(FreeStateid(stateid)).unwrap();
    assert_eq!(a.flags(), Ok(0));
}

#[test]
fn a_local_process_recalls_a_delegation() {
    let dir = scratch();
    let (server, _state) = serve_dir(&dir);
    let peer = V4Client::new(&server, "a");
    let changes: [fn(&Path) -> std::io::Result<()>; 3] = [
        |path| fs::write(path, "new"),
        |path| fs::set_permissions(path, fs::Permissions::from_mode(0o400)),
        |path| fs::remove_file(path),
    ];
    let files = ["0", "1", "2"].map(|name| {
        let path = dir.path().join(name);
        fs::write(&path, "old").unwrap();
        let file = peer.lookup(peer.root(), name).unwrap();
        (path, file, peer.delegation(file).unwrap())
    });
    for (change, (path, file, stateid)) in changes.into_iter().zip(files) {
        let process = std::thread::spawn(move || change(&path));
        assert_eq!(peer.callback(), Callback::Recall(stateid));
        assert_eq!(peer.read(file, stateid).unwrap(), b"old");
        peer.on(file, DelegReturn(stateid)).unwrap();
        process.join().unwrap().unwrap();
    }
}

#[test]
fn the_holder_may_open_for_writing_at_once_and_others_may_not() {
    let dir = scratch();
    let (server, _state) = serve_dir(&dir);
    let a = V4Client::new(&server, "a");
    let b = V4Client::new(&server, "b");
    let own = a.file("own");
    let other = a.file("other");
    let delegations = [own, other].map(|file| a.delegation(file).unwrap());
    assert!(a.open(own, Open::WRITE, 0).is_ok());
    assert_eq!(a.callback(), Callback::Recall(delegations[0]));
    assert_eq!(b.open(other, Open::WRITE, 0), Err(Status::DELAY));
    assert_eq!(a.callback(), Callback::Recall(delegations[1]));
    a.on(other, DelegReturn(delegations[1])).unwrap();
    assert!(b.open(other, Open::WRITE, 0).is_ok());
}
