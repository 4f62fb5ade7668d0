//! OPEN, its stateids, and what they allow.

use flitfs_nfs::v4::*;
use flitfs_server::User;
use flitfs_test_support::wait_until;

use super::client::*;
use crate::harness::builder;
use crate::v4::files::{copy, extent, transfer};

fn emptied() -> CreateHow<'static> {
    CreateHow::Unchecked(Attributes {
        size: Some(0),
        ..mode(0o600)
    })
}

#[test]
fn each_way_to_create_treats_an_existing_file_in_its_own_way() {
    let server = serve(builder());
    let peer = V4Client::new(&server, "a");
    let (root, (file, stateid)) = (peer.root(), peer.create("file", 0o644));
    peer.write(file, stateid, b"data").unwrap();
    let make = |name, how| peer.on(root, create(name, how));

    let guarded = make("file", CreateHow::Guarded(mode(0o600)));
    assert_eq!(guarded, Err(Status::EXIST));
    let kept = make("file", CreateHow::Unchecked(mode(0o600))).unwrap();
    assert_eq!(peer.read(file, kept.stateid).unwrap(), b"data");
    let cut = make("file", emptied()).unwrap();
    assert_eq!((kept.set, cut.set), (Bitmap::EMPTY, Bitmap::SIZE));
    assert_eq!(peer.read(file, cut.stateid).unwrap(), b"");
    let bits = peer.on(file, GetAttr(Bitmap::MODE)).unwrap().mode;
    assert_eq!(bits, Some(0o644));

    let exclusive = |byte| make("new", CreateHow::Exclusive41([byte; 8], mode(0o400)));
    let made = exclusive(1).unwrap();
    let times = Bitmap::TIME_ACCESS | Bitmap::TIME_MODIFY;
    assert_eq!(made.set, Bitmap::MODE | times);
    assert_ne!(made.change.before, made.change.after);
    assert_eq!(exclusive(1).unwrap().stateid.other, made.stateid.other);
    assert_eq!(exclusive(2), Err(Status::EXIST));
}

#[test]
fn open_needs_a_regular_file_and_valid_share_bits() {
    let (server, v3) = crate::harness::start(builder());
    let peer = V4Client::new(&server, "a");
    let link = fh(v3.symlink(v3.root(), "link", b"x").unwrap());
    assert_eq!(peer.open(link, Open::READ, 0), Err(Status::SYMLINK));
    let over_link = peer.on(peer.root(), create("link", emptied()));
    assert_eq!(over_link, Err(Status::SYMLINK));
    assert_eq!(peer.open(peer.root(), Open::READ, 0), Err(Status::ISDIR));
    let file = peer.file("file");
    for (access, deny) in [(0, 0), (4, 0), (Open::READ, 4)] {
        assert_eq!(peer.open(file, access, deny), Err(Status::INVAL));
    }
}

#[test]
fn a_share_reservation_keeps_out_opens_and_bare_io_and_a_refusal_loses_nothing() {
    let server = serve(builder());
    let a = V4Client::new(&server, "a");
    let b = V4Client::new(&server, "b");
    let file = a.file("file");
    a.write(file, Stateid::ANONYMOUS, b"data").unwrap();
    let held = a.open(file, Open::BOTH, Open::BOTH).unwrap();

    let truncating = b.on(b.root(), create("file", emptied()));
    assert_eq!(truncating, Err(Status::SHARE_DENIED));
    assert_eq!(b.read(file, Stateid::ANONYMOUS), Err(Status::LOCKED));
    assert_eq!(
        b.write(file, Stateid::READ_BYPASS, b""),
        Err(Status::LOCKED)
    );
    assert_eq!(b.read(file, Stateid::READ_BYPASS).unwrap(), b"data");

    let downgrade = |stateid, access, deny| {
        let call = OpenDowngrade {
            stateid,
            seqid: 0,
            access,
            deny,
        };
        a.on(file, call)
    };
    let held = downgrade(held, Open::READ, Open::WRITE).unwrap();
    assert_eq!(downgrade(held, Open::BOTH, 0), Err(Status::INVAL));
    assert_eq!(a.write(file, held, b"x"), Err(Status::OPENMODE));
    assert_eq!(a.read(file, held).unwrap(), b"data");
    assert_eq!(
        b.open(file, Open::READ, Open::READ),
        Err(Status::SHARE_DENIED)
    );
    assert!(b.open(file, Open::READ, Open::WRITE).is_ok());
}

#[test]
fn an_open_that_denies_reading_and_only_writes_can_be_downgraded() {
    let server = serve(builder());
    let peer = V4Client::new(&server, "a");
    let file = peer.file("file");
    let call = OpenDowngrade {
        stateid: peer.open(file, Open::WRITE, Open::READ).unwrap(),
        seqid: 0,
        access: Open::WRITE,
        deny: 0,
    };
    peer.on(file, call).unwrap();
    assert_eq!(peer.read(file, Stateid::ANONYMOUS), Ok(vec![]));
}

#[test]
fn a_stateid_is_good_for_one_client_one_file_and_its_latest_seqid() {
    let server = serve(builder());
    let a = V4Client::new(&server, "a");
    let b = V4Client::new(&server, "b");
    let file = a.file("file");
    let other = a.file("other");
    let first = a.open(file, Open::READ, 0).unwrap();
    let second = a.open(file, Open::WRITE, 0).unwrap();
    let numbered = |seqid| Stateid { seqid, ..first };
    assert_eq!((first, second), (numbered(1), numbered(2)));
    assert_eq!(a.write(file, numbered(0), b"x"), Ok(()));
    assert_eq!(a.read(file, first), Err(Status::OLD_STATEID));
    assert_eq!(a.read(file, numbered(3)), Err(Status::BAD_STATEID));
    assert_eq!(a.read(other, second), Err(Status::BAD_STATEID));
    assert_eq!(b.read(file, second), Err(Status::BAD_STATEID));
    assert_eq!(b.close(file, second), Err(Status::BAD_STATEID));
    assert_eq!(a.just(FreeStateid(second)), Err(Status::LOCKS_HELD));
    a.close(file, second).unwrap();
    for stateid in [second, Stateid::ANONYMOUS, Stateid::INVALID] {
        assert_eq!(a.test(stateid), Err(Status::BAD_STATEID));
    }
}

#[test]
fn the_current_stateid_goes_with_the_current_file() {
    let server = serve(builder());
    let peer = V4Client::new(&server, "a");
    let file = peer.file("file");
    let opened = || Ops::on(file).op(open(Open::READ, 0));
    let close = Close {
        seqid: 0,
        stateid: Stateid::CURRENT,
    };
    let status = |ops: Ops| peer.run(ops.op(close)).status();
    assert_eq!(status(opened()), Ok(()));
    let restored = opened().op(SaveFh).op(PutRootFh).op(RestoreFh);
    assert_eq!(status(restored), Ok(()));
    assert_eq!(status(opened().op(PutFh(file))), Err(Status::BAD_STATEID));
}

#[test]
fn an_open_serves_its_opener_after_chmod_and_nobody_else() {
    let server = serve(builder());
    let mut peer = V4Client::new(&server, "a");
    let file = peer.file("file");
    peer.claim(ALICE);
    let stateid = peer.open(file, Open::BOTH, 0).unwrap();
    peer.claim(0);
    peer.chmod(file, 0o600).unwrap();

    peer.claim(BOB);
    assert_eq!(peer.read(file, stateid), Err(Status::ACCESS));
    assert_eq!(peer.write(file, stateid, b"x"), Err(Status::ACCESS));
    let locking = peer.on(file, lock(stateid, "o", LockKind::Write, WHOLE));
    assert_eq!(locking, Err(Status::ACCESS));
    let commit = Commit {
        offset: 0,
        count: 0,
    };
    assert_eq!(peer.on(file, commit), Err(Status::ACCESS));

    peer.claim(ALICE);
    assert_eq!(peer.open(file, Open::READ, 0), Err(Status::ACCESS));
    peer.write(file, stateid, b"data").unwrap();
    peer.on(file, commit).unwrap();
    assert_eq!(peer.read(file, stateid).unwrap(), b"data");
}

#[test]
fn a_stateid_opens_no_other_way_to_a_file_for_another_user_or_client() {
    let server = serve(builder());
    let mut own = V4Client::new(&server, "a");
    let other = V4Client::new(&server, "b");
    let (public, (secret, stateid)) = (own.file("public"), own.create("secret", 0o600));
    own.write(secret, stateid, b"data").unwrap();
    own.write(public, Stateid::ANONYMOUS, b"none").unwrap();
    let extent = Extent {
        stateid,
        ..extent(0, 4)
    };
    let mut attempts = vec![
        Ops::on(secret).op(Allocate(extent)),
        Ops::on(secret).op(Deallocate(extent)),
        Ops::on(secret).op(SetAttr {
            stateid,
            attributes: Attributes {
                size: Some(0),
                ..Default::default()
            },
        }),
        Ops::on(secret).op(ReadPlus(Read {
            stateid,
            offset: 0,
            count: 4,
        })),
        Ops::on(secret).op(Seek {
            stateid,
            offset: 0,
            what: Content::Data,
        }),
    ];
    let ends = [(secret, stateid), (public, Stateid::ANONYMOUS)];
    for [(from, source_stateid), (to, destination_stateid)] in [ends, [ends[1], ends[0]]] {
        let transfer = Transfer {
            source_stateid,
            destination_stateid,
            ..transfer(0, 0, 4)
        };
        let both = || Ops::on(from).op(SaveFh).op(PutFh(to));
        attempts.push(both().op(CloneRange(transfer)));
        attempts.push(both().op(copy(transfer)));
    }
    own.claim(BOB);
    for ops in attempts {
        assert_eq!(own.run(ops.clone()).status(), Err(Status::ACCESS));
        assert_eq!(other.run(ops).status(), Err(Status::BAD_STATEID));
    }
}

#[test]
fn an_open_for_writing_does_not_allow_what_the_mode_forbids_reading() {
    let server = serve(builder());
    let mut peer = V4Client::new(&server, "a");
    let [secret, public] = [("secret", 0o622), ("public", 0o666)];
    let [secret, public] = [secret, public].map(|(name, bits)| peer.create(name, bits).0);
    peer.claim(ALICE);
    for (file, expected) in [(secret, Err(Status::ACCESS)), (public, Ok(vec![]))] {
        let call = Open {
            owner: owner("alice"),
            ..open(Open::WRITE, 0)
        };
        let stateid = peer.on(file, call).unwrap().stateid;
        assert_eq!(peer.read(file, stateid), expected);
    }
}

#[test]
fn an_open_file_outlives_its_mode_and_its_name_on_disk() {
    let dir = scratch();
    let (server, _state) = serve_dir(&dir);
    let mut peer = V4Client::new(&server, "a");
    peer.claim(User::current().uid);
    let (file, stateid) = peer.create("file", 0);
    std::fs::remove_file(dir.path().join("file")).unwrap();
    peer.write(file, stateid, b"data").unwrap();
    assert_eq!(peer.read(file, stateid).unwrap(), b"data");
    let links = peer.on(file, GetAttr(Bitmap::NUMLINKS)).unwrap().numlinks;
    assert_eq!(links, Some(0));
    peer.close(file, stateid).unwrap();
    wait_until(|| peer.on(file, GetAttr(Bitmap::SIZE)) == Err(Status::STALE));
}

#[test]
fn a_read_only_export_opens_only_for_reading_and_changes_nothing() {
    let fs = std::sync::Arc::new(flitfs_server::fs::MemoryFs::new());
    V4Client::new(&builder().start(fs.clone()).unwrap(), "a").file("file");
    let server = builder().writable(false).start(fs).unwrap();
    let peer = V4Client::new(&server, "a");
    let file = peer.lookup(peer.root(), "file").unwrap();
    assert_eq!(peer.open(file, Open::BOTH, 0), Err(Status::ROFS));
    let stateid = peer.open(file, Open::READ, 0).unwrap();
    let shared = lock(stateid, "o", LockKind::Read, WHOLE);
    assert!(peer.on(file, shared).is_ok());

    let set = SetXattr {
        how: SetXattrHow::Either,
        name: b"name",
        value: b"",
    };
    let on = || Ops::on(file).op(SaveFh);
    for ops in [
        on().op(Allocate(extent(0, 1))),
        on().op(Deallocate(extent(0, 1))),
        on().op(copy(transfer(0, 1, 0))),
        on().op(CloneRange(transfer(0, 1, 0))),
        on().op(set),
        on().op(RemoveXattr(b"name")),
    ] {
        assert_eq!(peer.run(ops).status(), Err(Status::ROFS));
    }
}
