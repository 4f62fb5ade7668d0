//! GETATTR, SETATTR, VERIFY and NVERIFY.

use flitfs_nfs::v3;
use flitfs_nfs::v4::*;
use flitfs_xdr::Encode;

use super::harness::*;
use crate::harness::{ALICE, BOB};

const WRITE_ONLY: Bitmap = Bitmap::of(&[
    Bitmap::TIME_ACCESS_SET,
    Bitmap::TIME_MODIFY_SET,
    Bitmap::MODE_UMASK,
]);
const ACL: Bitmap = Bitmap::bit(12);

fn set(attributes: Attributes) -> SetAttr {
    SetAttr {
        stateid: Stateid::ANONYMOUS,
        attributes,
    }
}

#[test]
fn every_supported_attribute_has_a_value_and_no_other_does() {
    let (_server, _, mut session) = start();
    let root = session.root();
    let all = (0..200).fold(Bitmap::EMPTY, |all, number| all | Bitmap::bit(number));
    for minor_version in [1, 2] {
        session.connection.minor_version = minor_version;
        let values = session.on(root, GetAttr(all - WRITE_ONLY)).unwrap();
        let supported = values.supported_attrs.unwrap();
        assert_eq!(values.mask(), supported - WRITE_ONLY);
        assert_eq!(
            supported.contains(Bitmap::XATTR_SUPPORT),
            minor_version == 2
        );
        assert!(!supported.contains(ACL));
        assert_eq!(values.filehandle, Some(root));
    }
    let some = Bitmap::SIZE | Bitmap::MAXNAME;
    assert_eq!(session.on(root, GetAttr(some)).unwrap().mask(), some);
    assert_eq!(session.on(root, GetAttr(WRITE_ONLY)), Err(Status::INVAL));
}

#[test]
fn what_is_set_is_read_back_in_both_versions() {
    let (_server, v3, session) = start();
    let file = v3.create(v3.root(), "a", 0o644).unwrap();
    let before_1970 = Time {
        seconds: -5,
        nanoseconds: 7,
    };
    let plain = Attributes {
        size: Some(9),
        owner: Some(Owner::Id(ALICE)),
        owner_group: Some(Owner::Id(0)),
        ..mode(0o640)
    };
    let changes = Attributes {
        time_modify_set: Some(SetTime::Client(before_1970)),
        ..plain.clone()
    };
    assert_eq!(
        session.on(fh(file), set(changes.clone())),
        Ok(changes.mask())
    );
    let expected = Attributes {
        time_modify: Some(before_1970),
        ..plain
    };
    assert_eq!(session.on(fh(file), GetAttr(expected.mask())), Ok(expected));
    let seen = v3.stat(file);
    assert_eq!((seen.size, seen.mode, seen.uid), (9, 0o640, ALICE));
}

#[test]
fn attributes_that_cannot_be_set_are_refused_whole() {
    let (_server, v3, session) = start();
    let file = v3.create(v3.root(), "a", 0o644).unwrap();
    let named = Attributes {
        owner: Some(Owner::Name(b"alice@example.com")),
        ..mode(0o600)
    };
    assert_eq!(session.on(fh(file), set(named)), Err(Status::BADOWNER));
    let read_only = Attributes {
        numlinks: Some(2),
        ..mode(0o600)
    };
    assert_eq!(session.on(fh(file), set(read_only)), Err(Status::INVAL));
    for (mask, status) in [
        (ACL | Bitmap::MODE, Status::ATTRNOTSUPP),
        (Bitmap::MODE | Bitmap::bit(500), Status::ATTRNOTSUPP),
        (Bitmap::MODE, Status::BADXDR),
    ] {
        let mut arguments = Stateid::ANONYMOUS.to_message();
        arguments.put(&mask).put(&[0u8; 8][..]);
        let results = session.run(Ops::on(fh(file)).raw(Opcode::SETATTR, &arguments));
        assert_eq!(results.status(), Err(status));
    }
    assert_eq!(v3.stat(file).mode, 0o644);
}

#[test]
fn getattr_sees_what_the_same_call_changed() {
    let (_server, v3, session) = start();
    v3.create(v3.root(), "a", 0o644).unwrap();
    let ops = Ops::on(session.root()).op(Lookup(b"a")).op(SaveFh);
    let ops = ops.op(set(mode(0o600))).op(Verify(mode(0o600)));
    let ops = ops.op(RestoreFh).op(Verify(mode(0o600)));
    assert_eq!(session.run(ops).status(), Ok(()));
}

#[test]
fn verify_and_nverify_are_opposites() {
    let (_server, v3, session) = start();
    let file = fh(v3.create(v3.root(), "a", 0o644).unwrap());
    assert_eq!(session.on(file, Verify(mode(0o644))), Ok(()));
    assert_eq!(session.on(file, Verify(mode(0o600))), Err(Status::NOT_SAME));
    assert_eq!(session.on(file, NVerify(mode(0o644))), Err(Status::SAME));
    assert_eq!(session.on(file, NVerify(mode(0o600))), Ok(()));
}

#[test]
fn the_change_attribute_moves_with_every_change_and_not_otherwise() {
    let disk = DiskExport::new();
    let session = &disk.session;
    let file = disk.file("a", b"x");
    let mut seen = vec![session.change(file)];
    for _ in 0..20 {
        let mut results = session.run(Ops::on(file).op(write(0, b"y")).op(GetAttr(Bitmap::CHANGE)));
        let after = results.skip::<PutFh>().skip::<Write>().next::<GetAttr>();
        let change = after.unwrap().change.unwrap();
        assert!(!seen.contains(&change));
        assert_eq!(session.change(file), change);
        seen.push(change);
    }
}

#[test]
fn permissions_are_checked_as_in_version_3() {
    let (_server, v3, mut session) = start();
    let dir = v3.mkdir(v3.root(), "dir", 0o700).unwrap();
    let file = fh(v3.create(v3.root(), "a", 0o604).unwrap());
    session.connection.claim(BOB);
    let asked = v3::Access::READ | v3::Access::MODIFY;
    let expected = AccessOk {
        supported: asked,
        access: v3::Access::READ,
    };
    assert_eq!(
        session.on(file, Access(asked | v3::Access::LOOKUP)),
        Ok(expected)
    );
    assert_eq!(session.on(file, write(0, b"x")), Err(Status::ACCESS));
    assert_eq!(session.on(file, set(mode(0o666))), Err(Status::PERM));
    assert_eq!(session.lookup(fh(dir), "b"), Err(Status::ACCESS));
}
