//! Extended attributes (RFC 8276).

use flitfs_nfs::v4::*;

use super::harness::*;
use crate::harness::BOB;

fn set<'a>(how: SetXattrHow, name: &'a [u8], value: &'a [u8]) -> SetXattr<'a> {
    SetXattr { how, name, value }
}

#[test]
fn an_xattr_is_created_replaced_and_removed() {
    let (_server, v3, session) = start();
    let file = fh(v3.create(v3.root(), "a", 0o644).unwrap());
    let put = |how, value| session.on(file, set(how, b"key", value));
    assert_eq!(put(SetXattrHow::Replace, b"0"), Err(Status::NOXATTR));
    let created = put(SetXattrHow::Create, b"1").unwrap();
    assert_ne!(created.before, created.after);
    assert_eq!(put(SetXattrHow::Create, b"2"), Err(Status::EXIST));
    put(SetXattrHow::Either, b"3").unwrap();
    assert_eq!(session.on(file, GetXattr(b"key")), Ok(&b"3"[..]));
    session.on(file, RemoveXattr(b"key")).unwrap();
    assert_eq!(session.on(file, GetXattr(b"key")), Err(Status::NOXATTR));
}

#[test]
fn xattr_names_are_listed_in_pages_within_maxcount() {
    let (_server, v3, session) = start();
    let file = fh(v3.create(v3.root(), "a", 0o644).unwrap());
    let list = |cookie, maxcount| session.on(file, ListXattrs { cookie, maxcount });
    assert!(list(0, 16).unwrap().eof);
    for name in [b"a", b"b", b"c"] {
        session
            .on(file, set(SetXattrHow::Either, name, b""))
            .unwrap();
    }
    assert_eq!(list(0, 23), Err(Status::TOOSMALL));
    let first = list(0, 32).unwrap();
    let second = list(first.cookie, 32).unwrap();
    assert_eq!((first.names, first.eof), (vec![&b"a"[..], b"b"], false));
    assert_eq!((second.names, second.eof), (vec![&b"c"[..]], true));
}

#[test]
fn the_mode_bits_decide_who_reads_and_writes_xattrs() {
    let (_server, v3, mut session) = start();
    let file = fh(v3.create(v3.root(), "a", 0o644).unwrap());
    session.connection.claim(BOB);
    let reading = Access::XATTR_READ | Access::XATTR_LIST;
    let may = session.on(file, Access(reading | Access::XATTR_WRITE));
    assert_eq!(may.unwrap().access, reading);
    let denied = session.on(file, set(SetXattrHow::Either, b"key", b""));
    assert_eq!(denied, Err(Status::ACCESS));
}
