//! The permission check, by mode bits and ownership.

use std::sync::Arc;

use flitfs_nfs::v3::{
    self, Access, CreateHow, Device, SetAttributes, SetTime, Special, Status, Time,
};
use flitfs_server::fs::MemoryFs;

use crate::harness::*;

fn owner(uid: Option<u32>, gid: Option<u32>) -> SetAttributes {
    SetAttributes {
        uid,
        gid,
        ..Default::default()
    }
}

#[test]
fn only_the_callers_class_of_mode_bits_decides() {
    let (_server, root) = start(builder());
    let file = root.create(root.root(), "f", 0o046).unwrap();
    root.set(file, owner(Some(ALICE), Some(STAFF))).unwrap();
    let member = root.user(BOB, &[1, STAFF]);
    let other = root.user(BOB, &[]);
    assert_eq!(root.user(ALICE, &[STAFF]).access(file), 0);
    assert_eq!(member.access(file), Access::READ);
    assert_eq!(
        other.access(file),
        Access::READ | Access::MODIFY | Access::EXTEND
    );
    assert_eq!(root.access(file) & Access::EXECUTE, 0);
    assert_eq!(member.write(file, 0, b"x").err(), Some(Status::ACCES));
    assert_eq!(member.commit(file), Err(Status::ACCES));
    assert_eq!(member.set(file, size(0)), Err(Status::ACCES));
    assert_eq!(other.write(file, 0, b"x").unwrap().count, 1);
}

#[test]
fn an_owner_reads_and_writes_whatever_the_mode() {
    let (_server, root) = start(builder());
    let alice = root.user(ALICE, &[]);
    let file = alice.create(root.root(), "f", 0).unwrap();
    alice.write(file, 0, b"abc").unwrap();
    alice.commit(file).unwrap();
    alice.set(file, size(2)).unwrap();
    assert_eq!(alice.read(file, 0, 9), Ok((b"ab".into(), true)));
}

#[test]
fn whoever_may_run_a_file_may_read_it() {
    let (_server, root) = start(builder());
    let bob = root.user(BOB, &[]);
    let file = root.create(root.root(), "f", 0o700).unwrap();
    assert_eq!(bob.read(file, 0, 1), Err(Status::ACCES));
    root.set(file, mode(0o701)).unwrap();
    assert_eq!(bob.read(file, 0, 1), Ok((vec![], true)));
    assert_eq!(bob.access(file), Access::EXECUTE);
}

#[test]
fn a_directory_needs_search_for_lookup_and_write_as_well_for_changes() {
    let (_server, root) = start(builder());
    let bob = root.user(BOB, &[]);
    let dir = root.mkdir(root.root(), "d", 0o766).unwrap();
    let file = root.create(dir, "f", 0o666).unwrap();
    assert_eq!(bob.lookup(dir, "f"), Err(Status::ACCES));
    assert_eq!(bob.create(dir, "f", 0o600), Err(Status::ACCES));
    assert_eq!(bob.access(dir), Access::READ);

    root.set(dir, mode(0o755)).unwrap();
    assert_eq!(bob.create(dir, "g", 0o600), Err(Status::ACCES));
    assert_eq!(bob.mkdir(dir, "f", 0o700), Err(Status::EXIST));
    assert_eq!(
        bob.create_how(dir, "f", CreateHow::Unchecked(size(0))),
        Ok(file)
    );
    assert_eq!(bob.remove(dir, "f"), Err(Status::ACCES));
    assert_eq!(
        bob.rename(at(dir, "f"), at(root.root(), "g")),
        Err(Status::ACCES)
    );
    assert_eq!(
        bob.call(v3::Link {
            file,
            entry: at(dir, "g")
        }),
        Err(Status::ACCES)
    );
}

#[test]
fn a_sticky_directory_protects_other_peoples_files() {
    let (_server, root) = start(builder());
    let alice = root.user(ALICE, &[]);
    let bob = root.user(BOB, &[]);
    let dir = alice.mkdir(root.root(), "tmp", 0o1777).unwrap();
    alice.create(dir, "alice", 0o666).unwrap();
    bob.create(dir, "bob", 0o600).unwrap();
    assert_eq!(bob.remove(dir, "alice"), Err(Status::PERM));
    assert_eq!(
        bob.rename(at(dir, "alice"), at(dir, "x")),
        Err(Status::PERM)
    );
    assert_eq!(
        bob.rename(at(dir, "bob"), at(dir, "alice")),
        Err(Status::PERM)
    );
    assert_eq!(bob.rename(at(dir, "bob"), at(dir, "x")), Ok(()));
    assert_eq!(alice.remove(dir, "x"), Ok(()));
}

#[test]
fn moving_a_directory_elsewhere_needs_write_permission_on_it() {
    let (_server, root) = start(builder());
    let bob = root.user(BOB, &[]);
    let top = root.root();
    root.mkdir(top, "a", 0o755).unwrap();
    let own = bob.mkdir(top, "own", 0o755).unwrap();
    assert_eq!(bob.rename(at(top, "a"), at(own, "a")), Err(Status::ACCES));
    assert_eq!(bob.rename(at(top, "a"), at(top, "b")), Ok(()));
}

#[test]
fn only_the_owner_changes_mode_and_group_and_only_root_gives_away() {
    let (_server, root) = start(builder());
    let alice = root.user(ALICE, &[STAFF]);
    let bob = root.user(BOB, &[STAFF]);
    let file = alice.create(root.root(), "f", 0o666).unwrap();
    assert_eq!(bob.set(file, mode(0o666)), Err(Status::PERM));
    assert_eq!(bob.set(file, owner(None, Some(STAFF))), Err(Status::PERM));
    assert_eq!(alice.set(file, owner(Some(BOB), None)), Err(Status::PERM));
    assert_eq!(alice.set(file, owner(None, Some(BOB))), Err(Status::PERM));
    assert_eq!(alice.set(file, owner(Some(ALICE), Some(STAFF))), Ok(()));

    alice.set(file, mode(0o2755)).unwrap();
    assert_eq!(root.stat(file).mode, 0o2755);
    root.user(ALICE, &[]).set(file, mode(0o2755)).unwrap();
    assert_eq!(root.stat(file).mode, 0o755, "set-group-ID needs membership");
}

#[test]
fn a_writer_may_touch_a_file_but_not_choose_its_times() {
    let (_server, root) = start(builder());
    let bob = root.user(BOB, &[]);
    let file = root.create(root.root(), "f", 0o644).unwrap();
    let set = |time| {
        bob.set(
            file,
            SetAttributes {
                atime: time,
                mtime: time,
                ..Default::default()
            },
        )
    };
    assert_eq!(set(SetTime::Server), Err(Status::ACCES));
    root.set(file, mode(0o666)).unwrap();
    assert_eq!(set(SetTime::Server), Ok(()));
    assert_eq!(set(SetTime::Client(Time::default())), Err(Status::PERM));
}

#[test]
fn only_root_makes_devices() {
    let (_server, root) = start(builder());
    let device = Special::BlockDevice(mode(0o666), Device { major: 8, minor: 0 });
    assert_eq!(
        root.user(BOB, &[]).mknod(root.root(), "sda", device),
        Err(Status::PERM)
    );
}

#[test]
fn a_read_only_export_changes_in_no_way() {
    let fs = Arc::new(MemoryFs::new());
    let writer = builder().start(fs.clone()).unwrap();
    let root = Client::connect(&writer);
    root.create(root.root(), "f", 0o666).unwrap();
    root.mkdir(root.root(), "d", 0o777).unwrap();

    let reader = builder().writable(false).start(fs).unwrap();
    let root = Client::connect(&reader);
    let top = root.root();
    let file = root.lookup(root.root(), "f").unwrap();
    let before = (root.stat(top), root.stat(file));
    let errors = [
        root.set(file, mode(0o600)).err(),
        root.write(file, 0, b"x").err(),
        root.commit(file).err(),
        root.create(top, "g", 0o600).err(),
        root.create_how(top, "f", CreateHow::Unchecked(size(9)))
            .err(),
        root.mkdir(top, "g", 0o700).err(),
        root.symlink(top, "g", b"f").err(),
        root.mknod(top, "g", Special::Fifo(mode(0o600))).err(),
        root.remove(top, "f").err(),
        root.rmdir(top, "d").err(),
        root.rename(at(top, "f"), at(top, "g")).err(),
        root.call(v3::Link {
            file,
            entry: at(top, "g"),
        })
        .err(),
    ];
    assert_eq!(errors, [Some(Status::ROFS); 12]);
    // This is how Linux opens a file with `O_CREAT`, as flock(1) does.
    let opened = root.create_how(top, "f", CreateHow::Unchecked(mode(0o600)));
    assert_eq!(opened, Ok(file));
    assert_eq!((root.stat(top), root.stat(file)), before);
    assert_eq!(
        (root.access(top), root.access(file)),
        (Access::READ | Access::LOOKUP, Access::READ)
    );
}
