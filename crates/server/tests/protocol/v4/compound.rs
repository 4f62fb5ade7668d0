//! The rules of a COMPOUND as a whole, and what is refused.

use flitfs_nfs::v4::*;
use flitfs_rpc::client::Config;
use flitfs_rpc::{Error, Refusal};
use flitfs_server::{Provider, Transport};

use super::harness::*;
use crate::harness::builder;

#[test]
fn other_minor_versions_are_refused_before_any_operation() {
    let (server, ..) = start();
    let mut connection = Connection::tcp(&server);
    for minor_version in [3, u32::MAX] {
        connection.minor_version = minor_version;
        let results = connection.run(Ops::new().op(PutRootFh));
        assert_eq!(results.status(), Err(Status::MINOR_VERS_MISMATCH));
        assert_eq!(results.header.count, 0);
    }
}

#[test]
fn sequence_comes_first_and_only_once() {
    let (_server, _, session) = start();
    let status = |ops| session.connection.run(ops).status();
    assert_eq!(status(Ops::new()), Ok(()));
    assert_eq!(
        status(Ops::new().op(PutRootFh)),
        Err(Status::OP_NOT_IN_SESSION)
    );
    let destroy = Ops::new().op(DestroySession(session.id)).op(PutRootFh);
    assert_eq!(status(destroy), Err(Status::NOT_ONLY_OP));
    let sequence = session.next_sequence();
    assert_eq!(
        status(Ops::new().op(sequence).op(sequence)),
        Err(Status::SEQUENCE_POS)
    );
}

#[test]
fn an_operation_that_the_minor_version_lacks_is_illegal() {
    let (_server, _, mut session) = start();
    for (minor_version, number) in [(2, 0), (2, 2), (2, 76), (2, 10044), (1, Opcode::SEEK.0)] {
        session.connection.minor_version = minor_version;
        let mut results = session.run(Ops::new().raw(Opcode(number), &()));
        let illegal = OpResult {
            opcode: Opcode::ILLEGAL,
            status: NfsStat(Err(Status::OP_ILLEGAL)),
        };
        assert_eq!(results.rest.decode(), Ok(illegal));
    }
}

#[test]
fn pnfs_named_attributes_and_the_operations_of_4_0_are_not_supported() {
    let (_server, _, session) = start();
    for opcode in [
        Opcode::SETCLIENTID,
        Opcode::RENEW,
        Opcode::OPEN_CONFIRM,
        Opcode::OPENATTR,
        Opcode::LAYOUTGET,
        Opcode::GETDEVICEINFO,
        Opcode::WRITE_SAME,
    ] {
        let results = session.run(Ops::on(session.root()).raw(opcode, &()));
        assert_eq!(results.status(), Err(Status::NOTSUPP), "{opcode:?}");
    }
}

#[test]
fn the_first_failure_ends_the_call_and_leaves_earlier_effects() {
    let (_server, v3, session) = start();
    for name in ["a", "b"] {
        v3.create(v3.root(), name, 0o644).unwrap();
    }
    let ops = Ops::on(session.root()).op(Remove(b"a")).op(Remove(b"a"));
    let results = session.run(ops.op(Remove(b"b")));
    assert_eq!(
        (results.status(), results.header.count),
        (Err(Status::NOENT), 4)
    );
    assert!(v3.lookup(v3.root(), "a").is_err() && v3.lookup(v3.root(), "b").is_ok());
}

#[test]
fn arguments_that_end_early_fail_their_operation() {
    let (_server, _, session) = start();
    let mut results = session.run(Ops::on(session.root()).raw(Opcode::SETATTR, &7u32));
    assert_eq!(
        results.skip::<PutFh>().next::<SetAttr>(),
        Err(Status::BADXDR)
    );
    assert_eq!(results.rest.decode(), Ok(Bitmap::EMPTY));
}

#[test]
fn operations_need_their_filehandles() {
    let (_server, _, session) = start();
    let root = || Ops::new().op(PutRootFh);
    for ops in [
        Ops::new().op(GetFh),
        Ops::new().op(SaveFh),
        Ops::new().op(read(0, 1)),
        Ops::new().op(GetAttr(Bitmap::SIZE)),
        root().op(RestoreFh),
        root().op(Link(b"a")),
        root().op(SecInfoNoName::Current).op(GetFh),
    ] {
        assert_eq!(session.run(ops).status(), Err(Status::NOFILEHANDLE));
    }
}

#[test]
fn a_handle_that_was_not_given_out_reaches_nothing() {
    let (_server, _, session) = start();
    let mut bytes = session.root().as_bytes().to_vec();
    bytes[6] ^= 1;
    let get = |bytes| session.on(Handle::new(bytes).unwrap(), GetFh);
    assert_eq!(get(&bytes), Err(Status::STALE));
    assert_eq!(get(b"abc"), Err(Status::BADHANDLE));
}

#[test]
fn a_write_is_not_repeated_for_a_later_operation_that_needs_a_worker() {
    let (_server, v3, session) = start();
    let file = fh(v3.create(v3.root(), "a", 0o644).unwrap());
    let is_empty = Verify(Attributes {
        size: Some(0),
        ..Default::default()
    });
    let commit = Commit {
        offset: 0,
        count: 0,
    };
    let ops = Ops::on(file).op(is_empty).op(write(0, b"x")).op(commit);
    assert_eq!(session.run(ops).status(), Ok(()));
}

#[test]
fn nothing_changes_unless_the_reply_has_room_to_say_so() {
    let (server, v3, _) = start();
    let file = v3.create(v3.root(), "a", 0o644).unwrap();
    v3.write(file, 0, &[1; 4096]).unwrap();
    let limits = Channel {
        response_bytes_max: 1024,
        ..CHANNEL
    };
    let session = Session::with_limits(Connection::tcp(&server), limits);
    assert_eq!(
        session.on(fh(file), read(0, 1024)),
        Err(Status::REP_TOO_BIG)
    );
    let ops = Ops::on(fh(file)).op(read(0, 880)).op(PutRootFh);
    let results = session.run(ops.op(Remove(b"a")));
    assert_eq!(
        (results.status(), results.header.count),
        (Err(Status::REP_TOO_BIG), 5)
    );
    assert_eq!(v3.lookup(v3.root(), "a"), Ok(file));
}

#[test]
fn a_secure_server_gives_no_first_handle_over_rdma() {
    let transport = Transport::Rdma(Provider::Iwarp);
    let builder = builder().secure(true).transports([transport]);
    let (server, _) = crate::harness::start(builder);
    let config = Config {
        transport,
        ..Config::default()
    };
    let refusal = Connection::new(&server, config).try_run(Ops::new()).err();
    let denied = Refusal::Auth(flitfs_rpc::AuthStatus::TOO_WEAK);
    assert!(matches!(refusal, Some(Error::Refused(refusal)) if refusal == denied));
}
