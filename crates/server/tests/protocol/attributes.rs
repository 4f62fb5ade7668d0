//! NFSv3's attributes: setting them, wcc data, and those of the file system.

use flitfs_nfs::Outcome;
use flitfs_nfs::v3::{self, SetAttributes, SetTime, Status, Time};

use crate::harness::*;

#[test]
fn setattr_changes_what_getattr_shows() {
    let (_server, root) = start(builder());
    let file = root.create(root.root(), "f", 0o600).unwrap();
    let time = Time {
        seconds: 4_000_000_000,
        nanoseconds: 999_999_999,
    };
    let changes = SetAttributes {
        mode: Some(0o100640),
        uid: Some(ALICE),
        gid: Some(STAFF),
        size: Some(5),
        atime: SetTime::Server,
        mtime: SetTime::Client(time),
    };
    root.set(file, changes).unwrap();
    let now = root.stat(file);
    assert_eq!(
        (now.mode, now.uid, now.gid, now.size, now.mtime),
        (0o640, ALICE, STAFF, 5, time)
    );
}

#[test]
fn the_guard_of_a_setattr_must_match_the_ctime() {
    let (_server, root) = start(builder());
    let object = root.create(root.root(), "f", 0o600).unwrap();
    let set = |ctime| {
        root.call(v3::SetAttr {
            object,
            attributes: mode(0o644),
            guard: Some(ctime),
        })
    };
    assert_eq!(set(Time::default()), Err(Status::NOT_SYNC));
    assert_eq!(root.stat(object).mode, 0o600);
    assert_eq!(
        set(root.stat(object).ctime).unwrap().after.unwrap().mode,
        0o644
    );
}

#[test]
fn setattr_passes_on_no_value_that_a_system_call_would_misread() {
    let (_server, root) = start(builder());
    let file = root.create(root.root(), "f", 0o600).unwrap();
    assert_eq!(root.set(file, size(1 << 63)), Err(Status::FBIG));
    assert_eq!(root.set(root.root(), size(0)), Err(Status::ISDIR));
    let utime_now = SetTime::Client(Time {
        seconds: 0,
        nanoseconds: (1 << 30) - 1,
    });
    assert_eq!(
        root.set(
            file,
            SetAttributes {
                mtime: utime_now,
                ..mode(0)
            }
        ),
        Err(Status::INVAL)
    );
    root.set(
        file,
        SetAttributes {
            uid: Some(u32::MAX),
            ..mode(0o600)
        },
    )
    .unwrap();
    assert_eq!(root.stat(file).uid, 0);
}

#[test]
fn wcc_data_shows_both_sides_of_a_change() {
    let (_server, root) = start(builder());
    let file = root.create(root.root(), "f", 0o600).unwrap();
    let mut befores = 0;
    for offset in 0..50 {
        let old = root.stat(file);
        let wcc = root.write(file, offset, b"x").unwrap().wcc;
        assert_eq!(wcc.after, Some(root.stat(file)));
        // The server leaves out the attributes from before a call that had to wait.
        if let Some(before) = wcc.before {
            assert_eq!(
                (before.size, before.mtime, before.ctime),
                (old.size, old.mtime, old.ctime)
            );
            befores += 1;
        }
    }
    assert!(befores > 0);
}

#[test]
fn failures_carry_the_directorys_attributes() {
    let (_server, root) = start(builder());
    let entry = at(root.root(), "missing");
    let dir = root.stat(root.root());
    assert_eq!(
        root.request(v3::Lookup { entry }),
        Outcome::Failed(Status::NOENT, Some(dir))
    );
    let removal = root.request(v3::Remove { entry });
    assert!(matches!(removal, Outcome::Failed(Status::NOENT, wcc) if wcc.after == Some(dir)));
}

#[test]
fn fsinfo_pathconf_and_fsstat_describe_the_file_system() {
    let (_server, root) = start(builder());
    let object = root.root();
    let info = root.call(v3::FsInfo { object }).unwrap();
    assert_eq!(
        (info.read.max, info.write.max, info.properties),
        (1 << 20, 1 << 20, 0x1b)
    );
    let limits = root.call(v3::PathConf { object }).unwrap();
    assert_eq!(
        (
            limits.name_bytes_max,
            limits.no_trunc,
            limits.case_insensitive
        ),
        (255, true, false)
    );

    let free = || root.call(v3::FsStat { object }).unwrap().bytes.free;
    let before = free();
    let file = root.create(object, "f", 0o600).unwrap();
    root.write(file, 0, &[1; 100_000]).unwrap();
    assert!(free() <= before - 100_000);
}
