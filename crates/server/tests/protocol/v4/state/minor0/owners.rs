//! The sequence numbers of open owners and lock owners.

use flitfs_nfs::v4::*;
use flitfs_test_support::eventually;

use super::client::Client40;
use crate::harness::builder;
use crate::v4::state::client::*;

#[test]
fn only_the_first_open_of_an_owner_must_be_confirmed() {
    let server = serve(builder());
    let client = Client40::new(&server, "a");
    let owner = client.owner("o");
    let first = client.on(client.root(), owner.open_call("a")).unwrap();
    assert_eq!(first.flags, OpenOk::CONFIRM | OpenOk::LOCKTYPE_POSIX);
    let file = client.lookup(client.root(), "a").unwrap();
    let stateid = first.stateid;
    assert_eq!(client.read(file, stateid), Err(Status::BAD_STATEID));
    let seqid = owner.next();
    let close = client.on(file, Close { seqid, stateid });
    assert_eq!(close, Err(Status::BAD_STATEID));

    let confirmed = client.on(file, OpenConfirm { stateid, seqid }).unwrap();
    assert_eq!(client.read(file, stateid), Err(Status::OLD_STATEID));
    assert_eq!(client.read(file, confirmed), Ok(()));
    let second = client.on(client.root(), owner.open_call("b")).unwrap();
    assert_eq!(second.flags, OpenOk::LOCKTYPE_POSIX);
}

#[test]
fn an_open_that_is_not_confirmed_ends_with_its_owners_next_open_or_after_a_lease() {
    let server = serve(with_short_lease());
    let client = Client40::new(&server, "a");
    let [forgetful, rival] = ["forgetful", "rival"].map(|name| client.owner(name));
    for name in ["first", "second"] {
        forgetful.seqid.set(7);
        let call = Open {
            deny: Open::BOTH,
            ..forgetful.open_call(name)
        };
        client.on(client.root(), call).unwrap();
    }
    rival.open("first").unwrap();
    assert_eq!(rival.open("second"), Err(Status::SHARE_DENIED));
    eventually(|| rival.open("second").ok());
}

#[test]
fn a_repeated_request_gets_its_first_reply_and_has_no_effect() {
    let server = serve(builder());
    let client = Client40::new(&server, "a");
    let [opener, locker] = ["opener", "locker"].map(|name| client.owner(name));
    let root = client.root();
    let twice = |file, ops: &dyn Fn(Ops) -> Ops| {
        let [first, second] = [(); 2].map(|()| client.run(ops(Ops::on(file)).op(GetFh)));
        assert_eq!(first.rest.rest(), second.rest.rest());
        let mut results = second;
        results.skip::<PutFh>();
        results
    };

    let create = Open {
        create: Some(CreateHow::Guarded(mode(0o666))),
        ..opener.open_call("file")
    };
    let mut results = twice(root, &|ops| ops.op(create.clone()));
    let stateid = results.next::<Open>().unwrap().stateid;
    let file = results.next::<GetFh>().unwrap();

    let seqid = opener.next();
    let mut results = twice(file, &|ops| ops.op(OpenConfirm { stateid, seqid }));
    let stateid = results.next::<OpenConfirm>().unwrap();

    let lock = opener.lock_call(stateid, &locker, WHOLE);
    let held = twice(file, &|ops| ops.op(lock)).next::<Lock>().unwrap();
    let denied = opener.lock_call(stateid, &client.owner("rival"), WHOLE);
    let results = twice(file, &|ops| ops.op(denied));
    assert_eq!(results.status(), Err(Status::DENIED));
    let unlock = locker.unlock_call(held, WHOLE);
    twice(file, &|ops| ops.op(unlock)).status().unwrap();

    let downgrade = OpenDowngrade {
        stateid,
        seqid: opener.next(),
        access: Open::BOTH,
        deny: 0,
    };
    let mut results = twice(file, &|ops| ops.op(downgrade));
    let stateid = results.next::<OpenDowngrade>().unwrap();

    let seqid = opener.next();
    let results = twice(file, &|ops| ops.op(Close { seqid, stateid }));
    assert_eq!(results.status(), Ok(()));
    assert_eq!(opener.close(file, stateid), Err(Status::BAD_STATEID));
}

#[test]
fn a_request_out_of_order_is_refused_and_uses_no_number_up() {
    let server = serve(builder());
    let client = Client40::new(&server, "a");
    let owner = client.owner("o");
    owner.open("a").unwrap();
    let (file, stateid) = owner.open("b").unwrap();
    let next = owner.seqid.get();
    // The last number, with other arguments, is no retransmission.
    for wrong in [next - 2, next - 1, next + 1] {
        owner.seqid.set(wrong);
        assert_eq!(owner.open("c"), Err(Status::BAD_SEQID));
    }
    owner.seqid.set(next);
    assert_eq!(owner.close(file, stateid), Ok(()));
}

#[test]
fn most_failures_use_a_number_up_but_a_bad_stateid_does_not() {
    let server = serve(builder());
    let client = Client40::new(&server, "a");
    let owner = client.owner("o");
    let (file, stateid) = owner.open("file").unwrap();
    assert_eq!(owner.open(".."), Err(Status::BADNAME));
    let seqid = owner.next();
    let close = Close { seqid, stateid };
    assert_eq!(client.on(client.root(), close), Err(Status::BAD_STATEID));
    assert!(client.on(file, close).is_ok());
}

#[test]
fn a_sequence_number_wraps_round_to_zero_or_one() {
    let server = serve(builder());
    let client = Client40::new(&server, "a");
    for (name, after) in [("linux", 0), ("macos", 1)] {
        let owner = client.owner(name);
        owner.seqid.set(u32::MAX - 1);
        let (file, stateid) = owner.open(name).unwrap();
        owner.seqid.set(after);
        assert_eq!(owner.close(file, stateid), Ok(()));
    }
}

#[test]
fn an_open_recalls_a_delegation_and_may_be_tried_again_with_either_number() {
    let server = serve(builder());
    let client = Client40::new(&server, "a");
    let holder = V4Client::new(&server, "holder");
    let owner = client.owner("o");
    owner.open("first").unwrap();
    for (name, step) in [("same", 0), ("next", 1)] {
        let file = holder.file(name);
        let delegation = holder.delegation(file).unwrap();
        let mut call = owner.open_call(name);
        assert_eq!(client.on(client.root(), call.clone()), Err(Status::DELAY));
        assert_eq!(holder.callback(), Callback::Recall(delegation));
        holder.on(file, DelegReturn(delegation)).unwrap();
        call.seqid += step;
        let opened = client.on(client.root(), call).unwrap();
        assert_eq!(opened.delegation, Delegation::None);
    }
}

#[test]
fn an_idle_owner_is_forgotten_after_a_lease_but_one_with_an_open_is_not() {
    let server = serve(with_short_lease());
    let client = Client40::new(&server, "a");
    let [busy, idle] = ["busy", "idle"].map(|name| client.owner(name));
    let (kept, kept_open) = busy.open("kept").unwrap();
    let (file, stateid) = idle.open("file").unwrap();
    idle.close(file, stateid).unwrap();
    let stray = Open {
        seqid: 99,
        ..idle.open_call("file")
    };
    let opened = eventually(|| client.on(client.root(), stray.clone()).ok());
    assert_ne!(opened.flags & OpenOk::CONFIRM, 0);
    assert_eq!(busy.close(kept, kept_open), Ok(()));
}

#[test]
fn a_flood_of_owners_pushes_out_only_idle_ones() {
    let server = serve(builder());
    let client = Client40::new(&server, "a");
    let root = client.root();
    let busy = client.owner("busy");
    let (file, stateid) = busy.open("file").unwrap();
    let names: Vec<_> = (0..9000).map(|number| number.to_string()).collect();
    let open_absent = |name| {
        let call = Open {
            create: None,
            ..client.owner(name).open_call("absent")
        };
        client.on(root, call).map(drop)
    };
    for name in &names {
        assert_eq!(open_absent(name), Err(Status::NOENT));
    }
    busy.open("absent").unwrap();
    // An owner that is remembered gets its first reply again.
    assert!(names.iter().any(|name| open_absent(name).is_ok()));
    assert_eq!(busy.close(file, stateid), Ok(()));
}

#[test]
fn a_lock_owner_is_released_only_once_it_has_no_lock_in_any_file() {
    let server = serve(builder());
    let client = Client40::new(&server, "a");
    let [opener, locker] = ["opener", "locker"].map(|name| client.owner(name));
    let held = ["a", "b"].map(|name| {
        let (file, open) = opener.open(name).unwrap();
        let call = opener.lock_call(open, &locker, WHOLE);
        (file, client.on(file, call).unwrap())
    });
    let release = || client.connection.alone(ReleaseLockOwner(locker.name));
    let unlocked = held.map(|(file, stateid)| {
        assert_eq!(release(), Err(Status::LOCKS_HELD));
        let call = locker.unlock_call(stateid, WHOLE);
        (file, client.on(file, call).unwrap())
    });
    let reads = || unlocked.map(|(file, stateid)| client.read(file, stateid));
    assert_eq!(reads(), [Ok(()); 2]);
    assert_eq!((release(), release()), (Ok(()), Ok(())));
    assert_eq!(reads(), [Err(Status::BAD_STATEID); 2]);
}
