//! Client IDs, sessions, slots and leases.

use flitfs_nfs::v4::*;
use flitfs_test_support::{eventually, wait_until};

use super::client::*;
use crate::harness::builder;
use crate::v4::harness::{CHANNEL, Connection, Session, read};

#[test]
fn a_retry_on_another_connection_gets_the_kept_reply_and_does_nothing() {
    let server = serve(builder());
    let peer = V4Client::new(&server, "a");
    let (file, stateid) = peer.create("file", 0o644);
    peer.write(file, stateid, b"old").unwrap();
    let ops = Ops::on(file)
        .op(read(0, 3))
        .op(PutRootFh)
        .op(Remove(b"file"));
    let ops = ops.after(Sequence {
        cache_this: true,
        ..peer.next_sequence()
    });
    let first = peer.connection.run(ops.clone());
    let retry = Connection::tcp(&server).run(ops);
    assert_eq!((first.status(), retry.status()), (Ok(()), Ok(())));
    assert_eq!(first.rest.rest(), retry.rest.rest());
}

#[test]
fn a_retry_whose_reply_was_not_kept_is_told_so() {
    let server = serve(builder());
    let peer = V4Client::new(&server, "a");
    let ops = Ops::new().op(PutRootFh).after(peer.next_sequence());
    assert_eq!(peer.connection.run(ops.clone()).status(), Ok(()));
    let mut retry = peer.connection.run(ops);
    let status = retry.skip::<Sequence>().next::<PutRootFh>();
    assert_eq!(status, Err(Status::RETRY_UNCACHED_REP));
    assert_eq!(peer.flags(), Ok(0));
}

#[test]
fn a_session_holds_calls_and_replies_to_its_limits() {
    let server = serve(builder());
    let peer = V4Client::new(&server, "a");
    let (file, stateid) = peer.create("file", 0o644);
    peer.write(file, stateid, &[7; 2000]).unwrap();
    let limits = Channel {
        request_bytes_max: 400,
        response_bytes_max: 1000,
        cached_bytes_max: 400,
        operations_max: 3,
        ..CHANNEL
    };
    let session = Session::with_limits(Connection::tcp(&server), limits);
    let run = |ops: Ops, sequence| session.connection.run(ops.after(sequence)).status();

    // A SEQUENCE that fails does not use its number up.
    let next = session.next_sequence();
    let long = Ops::on(file).op(Lookup(&[b'x'; 400]));
    assert_eq!(run(long, next), Err(Status::REQ_TOO_BIG));
    let many = Ops::on(file).op(GetFh).op(GetFh);
    assert_eq!(run(many, next), Err(Status::TOO_MANY_OPS));
    let slot = limits.slots;
    let bad_slot = Sequence { slot, ..next };
    assert_eq!(run(Ops::new(), bad_slot), Err(Status::BADSLOT));

    let reading = |count| Ops::on(file).op(read(0, count));
    assert_eq!(run(reading(2000), next), Err(Status::REP_TOO_BIG));
    assert_eq!(run(reading(500), session.next_sequence()), Ok(()));
    let kept = Sequence {
        cache_this: true,
        ..session.next_sequence()
    };
    assert_eq!(run(reading(500), kept), Err(Status::REP_TOO_BIG_TO_CACHE));
}

#[test]
fn exchange_id_and_create_session_refuse_what_the_server_does_not_offer() {
    let server = serve(builder());
    let connection = Connection::tcp(&server);
    let exchange = |flags, protection| {
        let call = ExchangeId {
            flags,
            protection,
            ..exchange_id("a", 0)
        };
        connection.alone(call)
    };
    let confirmed = exchange(ExchangeId::CONFIRMED_R, Protection::None);
    assert_eq!(confirmed, Err(Status::INVAL));
    let machine = Protection::MachineCredential(ProtectedOperations {
        must_enforce: Bitmap::EMPTY,
        must_allow: Bitmap::EMPTY,
    });
    assert_eq!(exchange(0, machine), Err(Status::INVAL));
    let long = "x".repeat(OPAQUE_BYTES_MAX + 1);
    assert_eq!(connection.alone(exchange_id(&long, 0)), Err(Status::BADXDR));

    let client = exchange(ExchangeId::USE_PNFS_MDS, Protection::None).unwrap();
    assert_eq!(client.flags, ExchangeId::USE_NON_PNFS);
    let mut call = create_session(&client);
    call.back.operations_max = 1;
    assert_eq!(connection.alone(call), Err(Status::TOOSMALL));
    let mut call = create_session(&client);
    call.flags = CreateSession::PERSIST | CreateSession::CONN_RDMA;
    assert_eq!(connection.alone(call).unwrap().flags, 0);
}

#[test]
fn a_client_is_destroyed_from_its_own_connection_once_it_holds_nothing() {
    let server = serve(builder());
    let peer = V4Client::new(&server, "a");
    let (file, stateid) = peer.create("file", 0o644);
    let unbound = Connection::tcp(&server).alone(DestroySession(peer.id));
    assert_eq!(unbound, Err(Status::CONN_NOT_BOUND_TO_SESSION));
    let early = Ops::new().op(DestroySession(peer.id)).op(PutRootFh);
    assert_eq!(peer.run(early).status(), Err(Status::NOT_ONLY_OP));
    peer.just(DestroySession(peer.id)).unwrap();
    assert_eq!(peer.flags(), Err(Status::BADSESSION));
    let destroy = || peer.connection.alone(DestroyClientId(peer.client.client));
    assert_eq!(destroy(), Err(Status::CLIENTID_BUSY));

    let again = V4Client::reclaiming(&server, "a", 0);
    assert_eq!(again.reclaim_complete(), Err(Status::COMPLETE_ALREADY));
    again.close(file, stateid).unwrap();
    again.just(DestroySession(again.id)).unwrap();
    assert_eq!(
        [destroy(), destroy()],
        [Ok(()), Err(Status::STALE_CLIENTID)]
    );
}

#[test]
fn a_lost_backchannel_is_reported_until_another_is_bound() {
    let server = serve(builder());
    let mut peer = V4Client::new(&server, "a");
    let file = peer.file("file");
    peer.session.connection = Connection::tcp(&server);
    let down = SequenceOk::CB_PATH_DOWN | SequenceOk::CB_PATH_DOWN_SESSION;
    wait_until(|| peer.flags() == Ok(down));
    assert_eq!(peer.delegation(file), None);

    let bind = BindConnToSession {
        session: peer.id,
        direction: Direction::Both,
        rdma_mode: false,
    };
    assert_eq!(peer.connection.alone(bind), Ok(bind));
    assert_eq!(peer.flags(), Ok(0));
}

#[test]
fn a_client_that_restarts_loses_its_state_at_once() {
    let server = serve(builder());
    let old = V4Client::new(&server, "a");
    let other = V4Client::new(&server, "b");
    let file = old.file("file");
    old.open(file, Open::READ, Open::BOTH).unwrap();
    assert_eq!(other.open(file, Open::READ, 0), Err(Status::SHARE_DENIED));
    let new = V4Client::reclaiming(&server, "a", 1);
    assert_eq!(old.flags(), Err(Status::BADSESSION));
    assert!(other.open(file, Open::READ, 0).is_ok());
    assert_eq!(new.open(file, Open::READ, 0), Err(Status::GRACE));
}

#[test]
fn a_silent_client_loses_its_locks_and_a_talking_one_keeps_them() {
    let server = serve(with_short_lease());
    let talking = V4Client::new(&server, "talking");
    let (file, kept) = talking.create("file", 0o666);
    let lease = talking.on(file, GetAttr(Bitmap::LEASE_TIME)).unwrap();
    assert_eq!(lease.lease_time, Some(3));
    let silent = V4Client::new(&server, "silent");
    let open = silent.open(file, Open::BOTH, 0).unwrap();
    let exclusive = |open| lock(open, "o", LockKind::Write, WHOLE);
    silent.on(file, exclusive(open)).unwrap();

    eventually(|| talking.on(file, exclusive(kept)).ok());
    assert_eq!(silent.flags(), Err(Status::BADSESSION));
}
