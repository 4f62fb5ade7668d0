//! NFSv3's procedures that look up, make and remove names.

use flitfs_nfs::v3::{self, CreateHow, Device, FileType, SetAttributes, Special, Status};

use crate::harness::*;

#[test]
fn dots_never_leave_the_export() {
    let (_server, root) = start(builder());
    let top = root.root();
    let dir = root.mkdir(top, "d", 0o755).unwrap();
    assert_eq!(root.lookup(dir, "."), Ok(dir));
    assert_eq!(root.lookup(dir, ".."), Ok(top));
    assert_eq!(root.lookup(top, ".."), Ok(top));
    assert_eq!(root.mkdir(dir, "..", 0o755), Err(Status::EXIST));
    assert_eq!(root.rmdir(dir, "."), Err(Status::INVAL));
    assert_eq!(root.rename(at(dir, ".."), at(top, "x")), Err(Status::INVAL));
}

#[test]
fn names_that_no_file_can_have_are_refused() {
    let (_server, root) = start(builder());
    let top = root.root();
    let long = "n".repeat(256);
    for (name, status) in [
        ("", Status::ACCES),
        ("a/b", Status::ACCES),
        ("a\0", Status::ACCES),
        (&long, Status::NAMETOOLONG),
    ] {
        assert_eq!(root.lookup(top, name), Err(status));
        assert_eq!(root.create(top, name, 0o600), Err(status));
        assert_eq!(root.remove(top, name), Err(status));
    }
    let file = root.create(top, &long[1..], 0o600).unwrap();
    assert_eq!(root.lookup(file, "."), Err(Status::NOTDIR));
}

#[test]
fn an_unchecked_create_takes_an_existing_file_and_sets_only_its_size() {
    let (_server, root) = start(builder());
    let top = root.root();
    let file = root.create(top, "f", 0o600).unwrap();
    root.write(file, 0, b"data").unwrap();
    assert_eq!(root.create(top, "f", 0o600), Err(Status::EXIST));
    assert_eq!(
        root.create_how(top, "f", CreateHow::Unchecked(mode(0o666))),
        Ok(file)
    );
    assert_eq!((root.stat(file).mode, root.stat(file).size), (0o600, 4));

    let truncate = CreateHow::Unchecked(size(0));
    assert_eq!(
        root.user(BOB, &[]).create_how(top, "f", truncate),
        Err(Status::ACCES)
    );
    assert_eq!(root.create_how(top, "f", truncate), Ok(file));
    assert_eq!(root.stat(file).size, 0);
    root.symlink(top, "link", b"f").unwrap();
    assert_eq!(root.create_how(top, "link", truncate), Err(Status::EXIST));
}

#[test]
fn an_exclusive_create_can_be_repeated_with_its_own_verifier_only() {
    let (_server, root) = start(builder());
    let create = |byte| root.create_how(root.root(), "f", CreateHow::Exclusive([byte; 8]));
    let file = create(0xee).unwrap();
    assert_eq!(create(0xee), Ok(file));
    assert_eq!(create(0xed), Err(Status::EXIST));
    assert_eq!(root.stat(file).mode, 0o600);
}

#[test]
fn mknod_makes_special_files_only() {
    let (_server, root) = start(builder());
    let top = root.root();
    let bits = mode(0o640);
    let device = Device { major: 1, minor: 3 };
    for (what, kind, rdev) in [
        (
            Special::BlockDevice(bits, device),
            FileType::BlockDevice,
            device,
        ),
        (
            Special::CharacterDevice(bits, device),
            FileType::CharacterDevice,
            device,
        ),
        (Special::Socket(bits), FileType::Socket, Device::default()),
        (Special::Fifo(bits), FileType::Fifo, Device::default()),
    ] {
        let made = root.stat(root.mknod(top, &format!("{kind:?}"), what).unwrap());
        assert_eq!((made.kind, made.mode, made.rdev), (kind, 0o640, rdev));
    }
    assert_eq!(root.mknod(top, "f", Special::Regular), Err(Status::BADTYPE));
}

#[test]
fn only_root_chooses_the_owner_of_a_new_file() {
    let (_server, root) = start(builder());
    let how = CreateHow::Guarded(SetAttributes {
        uid: Some(BOB),
        gid: Some(STAFF),
        ..mode(0o600)
    });
    let given = root.stat(root.create_how(root.root(), "given", how).unwrap());
    assert_eq!((given.uid, given.gid), (BOB, STAFF));
    let kept = root.stat(
        root.user(ALICE, &[])
            .create_how(root.root(), "kept", how)
            .unwrap(),
    );
    assert_eq!((kept.uid, kept.gid), (ALICE, ALICE));
}

#[test]
fn a_handle_follows_its_file_through_link_rename_and_remove() {
    let (_server, root) = start(builder());
    let top = root.root();
    let dir = root.mkdir(top, "d", 0o755).unwrap();
    let file = root.create(top, "a", 0o600).unwrap();
    let linked = root
        .call(v3::Link {
            file,
            entry: at(top, "b"),
        })
        .unwrap();
    assert_eq!(linked.attributes.unwrap().nlink, 2);
    assert_eq!(
        root.call(v3::Link {
            file: dir,
            entry: at(top, "e")
        }),
        Err(Status::ISDIR)
    );

    let renamed = root
        .call(v3::Rename {
            from: at(top, "a"),
            to: at(dir, "c"),
        })
        .unwrap();
    assert_eq!(renamed.from_wcc.after, Some(root.stat(top)));
    assert_eq!(renamed.to_wcc.after, Some(root.stat(dir)));
    root.remove(top, "b").unwrap();
    assert_eq!(root.lookup(dir, "c"), Ok(file));

    assert_eq!(root.rmdir(top, "d"), Err(Status::NOTEMPTY));
    assert_eq!(root.remove(top, "d"), Err(Status::ISDIR));
    root.remove(dir, "c").unwrap();
    root.rmdir(top, "d").unwrap();
    assert_eq!(root.call(v3::GetAttr { object: file }), Err(Status::STALE));
}
