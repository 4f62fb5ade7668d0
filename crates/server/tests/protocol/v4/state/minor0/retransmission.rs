//! A COMPOUND that is sent again with the same XID does not make its changes again.

use bytes::Bytes;
use flitfs_nfs::v4::*;
use flitfs_server::Server;
use flitfs_xdr::Decoder;

use super::client::Client40;
use crate::harness::Client;
use crate::v4::harness::*;

/// Sends `ops` on a new connection, and returns the encoded results.
pub(crate) fn send(server: &Server, xid: u32, ops: &Ops) -> &'static Bytes {
    let connection = Client::connect(server);
    connection.xid.set(xid);
    connection.raw(COMPOUND_PROCEDURE, &ops.encode(0)).unwrap()
}

pub(crate) fn status(results: &Bytes) -> Result<(), Status> {
    Decoder::new(results).decode::<NfsStat>().unwrap().0
}

#[test]
fn a_change_to_a_directory_gets_its_first_reply() {
    let (server, _, session) = start();
    let root = session.root();
    let create = Create {
        kind: CreateKind::Fifo,
        name: b"a",
        attributes: mode(0o666),
    };
    let rename = Rename {
        from: b"a",
        to: b"b",
    };
    let link = Ops::on(root).op(Lookup(b"b")).op(SaveFh).op(PutRootFh);
    let calls = [
        Ops::on(root).op(create).op(GetFh),
        Ops::on(root).op(SaveFh).op(rename),
        link.op(Link(b"c")),
        Ops::on(root).op(Remove(b"b")),
    ];
    // Calls with other contents are other calls, even with the same XID.
    let send_all = || calls.each_ref().map(|ops| send(&server, 7, ops));
    let first = send_all();
    assert_eq!(first.map(status), [Ok(()); 4]);
    assert_eq!(send_all(), first);
    let exists = ["a", "b", "c"].map(|name| session.lookup(root, name).is_ok());
    assert_eq!(exists, [false, false, true]);
    assert_eq!(status(send(&server, 8, &calls[3])), Err(Status::NOENT));
}

#[test]
fn a_late_duplicate_does_not_undo_a_newer_write() {
    let (server, v3, _) = start();
    let file = v3.create(v3.root(), "a", 0o644).unwrap();
    let truncate = SetAttr {
        stateid: Stateid::ANONYMOUS,
        attributes: Attributes {
            size: Some(0),
            ..Attributes::default()
        },
    };
    let on_file = || Ops::on(fh(file));
    for old in [on_file().op(truncate), on_file().op(write(0, b"old"))] {
        let reply = send(&server, 7, &old);
        v3.write(file, 0, b"new").unwrap();
        assert_eq!(send(&server, 7, &old), reply);
        assert_eq!(v3.read(file, 0, 3).unwrap().0, b"new");
    }
}

#[test]
fn a_late_duplicate_of_a_failed_remove_spares_a_newer_file() {
    let (server, v3, session) = start();
    let root = session.root();
    let remove = Ops::on(root).op(Remove(b"a"));
    assert_eq!(status(send(&server, 7, &remove)), Err(Status::NOENT));
    v3.create(v3.root(), "a", 0o644).unwrap();
    assert_eq!(status(send(&server, 7, &remove)), Err(Status::NOENT));
    session.lookup(root, "a").unwrap();
}

#[test]
fn a_change_whose_reply_cannot_be_kept_is_not_repeated_either() {
    let (server, v3, _) = start();
    let file = v3.create(v3.root(), "a", 0o644).unwrap();
    let ops = Ops::on(fh(file)).op(write(0, b"old")).op(read(0, 3));
    assert_eq!(status(send(&server, 7, &ops)), Ok(()));
    v3.write(file, 0, b"new").unwrap();
    assert_eq!(status(send(&server, 7, &ops)), Err(Status::RESOURCE));
    assert_eq!(v3.read(file, 0, 3).unwrap().0, b"new");
}

#[test]
fn linuxs_close_of_a_removed_file_succeeds_again() {
    let (server, ..) = start();
    let client = Client40::new(&server, "a");
    let owner = client.owner("o");
    let (file, stateid) = owner.open("file").unwrap();
    client.on(client.root(), Remove(b"file")).unwrap();
    let seqid = owner.next();
    let ops = Ops::on(file).op(GetAttr(Bitmap::SIZE));
    let ops = ops.op(Close { seqid, stateid });
    for _ in 0..2 {
        assert_eq!(status(send(&server, 7, &ops)), Ok(()));
    }
}
