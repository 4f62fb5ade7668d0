//! In NFSv4.0 a stateid alone names its client.

use flitfs_nfs::v4::*;

use super::client::Client40;
use crate::harness::builder;
use crate::v4::harness::{Connection, DiskExport, Session, write};
use crate::v4::state::client::*;

#[test]
fn stateids_and_client_ids_do_not_follow_from_the_ones_before() {
    let server = serve(builder());
    let clients = ["a", "b"].map(|name| Client40::new(&server, name));
    assert!(clients[0].id.abs_diff(clients[1].id) > 1 << 32);
    let numbers = clients.each_ref().map(|client| {
        ["first", "second"].map(|name| {
            let (_, stateid) = client.owner(name).open("file").unwrap();
            u64::from_be_bytes(stateid.other[4..].try_into().unwrap())
        })
    });
    assert!(numbers[0][0].abs_diff(numbers[0][1]) > 1);
    assert!(numbers[0][1].abs_diff(numbers[1][0]) > 1 << 16);
}

#[test]
fn a_stateid_that_was_not_given_out_is_stale_only_if_another_run_could_have_made_it() {
    let server = serve(builder());
    let client = Client40::new(&server, "a");
    let (file, stateid) = client.owner("o").open("file").unwrap();
    let changed = |index: usize| {
        let mut changed = stateid;
        changed.other[index] ^= 1;
        changed
    };
    for (wrong, status) in [
        (changed(0), Status::STALE_STATEID),
        (changed(4), Status::BAD_STATEID),
        (changed(11), Status::BAD_STATEID),
        (Stateid::CURRENT, Status::BAD_STATEID),
    ] {
        assert_eq!(client.read(file, wrong), Err(status));
        assert_eq!(client.owner("o").close(file, wrong), Err(status));
    }
    let latest = Stateid {
        seqid: 0,
        ..stateid
    };
    assert_eq!(client.read(file, latest), Err(Status::OLD_STATEID));
}

#[test]
fn no_stateid_or_client_id_works_in_another_minor_version() {
    let server = serve(builder());
    let old = Client40::new(&server, "old");
    let new = V4Client::new(&server, "new");
    let (file, old_open) = old.owner("o").open("file").unwrap();
    let new_open = new.open(file, Open::BOTH, 0).unwrap();

    assert_eq!(new.read(file, old_open), Err(Status::BAD_STATEID));
    assert_eq!(new.close(file, old_open), Err(Status::BAD_STATEID));
    assert_eq!(old.read(file, new_open), Err(Status::BAD_STATEID));
    let close = old.owner("opener").close(file, new_open);
    assert_eq!(close, Err(Status::BAD_STATEID));
    let renew = old.connection.alone(Renew(new.client.client));
    assert_eq!(renew, Err(Status::STALE_CLIENTID));
    let destroy = new.connection.alone(DestroyClientId(old.id));
    assert_eq!(destroy, Err(Status::STALE_CLIENTID));
}

#[test]
fn a_lock_conflicts_across_minor_versions_and_gives_no_client_id_away() {
    let server = serve(builder());
    let old = Client40::new(&server, "old");
    let new = V4Client::new(&server, "new");
    let (file, _) = old.owner("o").open_and_lock("file").unwrap();
    let open = new.open(file, Open::BOTH, 0).unwrap();
    let wanted = |bytes| lock(open, "o", LockKind::Write, bytes);
    assert_eq!(new.on(file, wanted(WHOLE)), Err(Status::DENIED));
    new.on(file, wanted((10, 10))).unwrap();

    let test = LockTest {
        kind: LockKind::Read,
        range: range((10, 1)),
        owner: old.owner("tester").name,
    };
    let mut results = old.run(Ops::on(file).op(test));
    assert_eq!(
        results.skip::<PutFh>().next::<LockTest>(),
        Err(Status::DENIED)
    );
    assert_eq!(
        results.rest.decode::<LockDenied>().unwrap().owner,
        owner("o")
    );
}

#[test]
fn an_open_is_downgraded_only_to_an_access_that_one_of_its_opens_asked_for() {
    let server = serve(builder());
    let client = Client40::new(&server, "a");
    let owner = client.owner("o");
    let open = |access| {
        let call = Open {
            access,
            ..owner.open_call("file")
        };
        owner.open_with(client.root(), call).unwrap()
    };
    let downgrade = |(file, stateid), access| {
        let call = OpenDowngrade {
            stateid,
            seqid: owner.next(),
            access,
            deny: 0,
        };
        client.on(file, call).map(drop)
    };
    assert_eq!(downgrade(open(Open::BOTH), Open::READ), Err(Status::INVAL));
    open(Open::WRITE);
    assert_eq!(downgrade(open(Open::READ), Open::READ), Ok(()));
    // That downgrade has undone the OPEN for writing.
    assert_eq!(downgrade(open(Open::BOTH), Open::WRITE), Err(Status::INVAL));
    assert_eq!(downgrade(open(Open::BOTH), Open::READ), Ok(()));
}

#[test]
fn a_file_that_is_open_for_writing_can_be_committed_whatever_its_mode() {
    let export = DiskExport::new();
    let mut client = Client40::new(&export.server, "a");
    client.session = Session::minor0(Connection::clone(&export.session.connection));
    let owner = client.owner("o");
    let call = Open {
        create: Some(CreateHow::Guarded(mode(0o444))),
        ..owner.open_call("file")
    };
    let (file, stateid) = owner.open_with(client.root(), call).unwrap();
    let write = Write {
        stateid,
        ..write(0, b"data")
    };
    let written = client.on(file, write).unwrap();
    let commit = Commit {
        offset: 0,
        count: 0,
    };
    assert_eq!(client.on(file, commit), Ok(written.verifier));
}
