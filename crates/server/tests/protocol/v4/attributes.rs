//! GETATTR, SETATTR, VERIFY and NVERIFY.

mod acl;

use std::time::SystemTime;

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
const HIDDEN: Bitmap = Bitmap::bit(25);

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
        let values = session
            .on(root, GetAttr(all - WRITE_ONLY - Bitmap::ACL))
            .unwrap();
        let supported = values.supported_attrs.unwrap();
        assert_eq!(values.mask(), supported - WRITE_ONLY);
        assert_eq!(
            supported.contains(Bitmap::XATTR_SUPPORT),
            minor_version == 2
        );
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
    // macOS sends root's names without a domain, and libnfs sends -1 for "no change".
    for (owner, status) in [
        (Owner::Name(b"root@elsewhere.invalid"), Status::BADOWNER),
        (Owner::Name(b"root"), Status::BADOWNER),
        (Owner::Name(b"-1"), Status::BADOWNER),
        (Owner::Id(u32::MAX), Status::BADOWNER),
        (Owner::Name(b""), Status::INVAL),
    ] {
        let named = Attributes {
            owner: Some(owner),
            ..mode(0o600)
        };
        assert_eq!(session.on(fh(file), set(named)), Err(status), "{owner:?}");
    }
    let read_only = Attributes {
        numlinks: Some(2),
        ..mode(0o600)
    };
    assert_eq!(session.on(fh(file), set(read_only)), Err(Status::INVAL));
    for (mask, status) in [
        (HIDDEN | Bitmap::MODE, Status::ATTRNOTSUPP),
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
fn time_create_is_the_birth_time_and_setting_it_is_ignored() {
    let disk = DiskExport::new();
    let file = disk.file("a", b"");
    let born = disk.dir.path().join("a").metadata().unwrap().created();
    let asked = Attributes {
        time_create: Some(SystemTime::UNIX_EPOCH.into()),
        ..mode(0o600)
    };
    assert_eq!(disk.session.on(file, set(asked)), Ok(Bitmap::MODE));
    let shown = disk.session.on(file, GetAttr(Bitmap::TIME_CREATE)).unwrap();
    assert_eq!(shown.time_create, born.ok().map(Time::from));
}

/// The numbers are those of the attributes that each client asks for.
#[test]
fn macos_and_libnfs_get_all_that_they_get_from_nfsd() {
    let of = |numbers: &[u32]| {
        let bits = numbers.iter().map(|&number| Bitmap::bit(number));
        bits.fold(Bitmap::EMPTY, |all, bit| all | bit)
    };
    let macos = of(&[
        0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 13, 14, 16, 17, 18, 20, 21, 22, 23, 25, 26, 27, 28, 29,
        30, 31, 33, 34, 35, 36, 37, 41, 42, 43, 44, 45, 47, 49, 50, 52, 53, 55, 75,
    ]);
    let (archive, time_backup) = (Bitmap::bit(14), Bitmap::bit(49));
    let libnfs = of(&[1, 4, 8, 12, 20, 33, 35, 36, 37, 41, 45, 47, 52, 53]);
    let (_server, _, session) = start();
    for asked in [macos, libnfs] {
        let given = session.on(session.root(), GetAttr(asked)).unwrap().mask();
        assert_eq!(given, asked - archive - HIDDEN - time_backup);
    }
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
