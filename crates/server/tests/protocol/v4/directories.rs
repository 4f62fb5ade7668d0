//! The operations that look up, list, make and remove names.

use bytes::Bytes;
use flitfs_nfs::v4::*;
use flitfs_xdr::Encode;

use super::harness::*;
use crate::harness::{BOB, builder};

fn create(kind: CreateKind, name: &str) -> Create<'_> {
    Create {
        kind,
        name: name.as_bytes(),
        attributes: Attributes::default(),
    }
}

#[test]
fn the_name_space_is_the_export_with_the_handles_of_version_3() {
    let (_server, v3, session) = start();
    let root = session.root();
    let dir = fh(v3.mkdir(v3.root(), "a", 0o755).unwrap());
    assert_eq!(root, fh(v3.root()));
    assert_eq!(session.lookup(root, "a"), Ok(dir));
    assert_eq!(session.follow(dir, LookupParent), Ok(root));
    assert_eq!(session.follow(dir, PutPubFh), Ok(root));
    assert_eq!(session.follow(root, LookupParent), Err(Status::NOENT));
    assert_eq!(session.on(root, SecInfoNoName::Parent), Err(Status::NOENT));
    assert_eq!(session.on(root, SecInfo(b"a")).unwrap()[0], Flavor::Sys);
}

#[test]
fn lookup_takes_one_real_name_in_a_real_directory() {
    let (_server, v3, session) = start();
    let file = fh(v3.create(v3.root(), "file", 0o644).unwrap());
    let link = fh(v3.symlink(v3.root(), "link", b".").unwrap());
    for (name, status) in [
        ("", Status::INVAL),
        (".", Status::BADNAME),
        ("..", Status::BADNAME),
        ("link/file", Status::BADCHAR),
        (&"n".repeat(256), Status::NAMETOOLONG),
        ("other", Status::NOENT),
    ] {
        assert_eq!(session.lookup(session.root(), name), Err(status));
    }
    assert_eq!(session.lookup(file, "a"), Err(Status::NOTDIR));
    assert_eq!(session.lookup(link, "file"), Err(Status::SYMLINK));
}

#[test]
fn create_makes_all_but_regular_files_and_remove_removes_them() {
    let (_server, _, session) = start();
    let root = session.root();
    let device = Device { major: 1, minor: 3 };
    for (kind, expected) in [
        (CreateKind::Directory, FileType::Directory),
        (
            CreateKind::Symlink(Bytes::from("to").into()),
            FileType::Symlink,
        ),
        (CreateKind::BlockDevice(device), FileType::BlockDevice),
        (
            CreateKind::CharacterDevice(device),
            FileType::CharacterDevice,
        ),
        (CreateKind::Socket, FileType::Socket),
        (CreateKind::Fifo, FileType::Fifo),
    ] {
        let made = session.follow(root, create(kind.clone(), "a")).unwrap();
        assert_eq!(
            session.on(made, GetAttr(Bitmap::TYPE)).unwrap().kind,
            Some(expected)
        );
        assert_eq!(session.on(root, create(kind, "a")), Err(Status::EXIST));
        session.on(root, Remove(b"a")).unwrap();
        assert_eq!(session.on(made, GetAttr(Bitmap::TYPE)), Err(Status::STALE));
    }
    assert_eq!(
        session.on(root, create(CreateKind::Regular, "a")),
        Err(Status::BADTYPE)
    );
}

#[test]
fn create_reports_only_the_attributes_that_it_set() {
    let (_server, v3, mut session) = start();
    let dir = fh(v3.mkdir(v3.root(), "open", 0o777).unwrap());
    session.connection.claim(BOB);
    let mut call = create(CreateKind::Fifo, "a");
    call.attributes.mode = Some(0o640);
    call.attributes.owner = Some(Owner::Id(0));
    assert_eq!(session.on(dir, call).unwrap().set, Bitmap::MODE);
}

#[test]
fn link_and_rename_report_each_directory_on_either_side() {
    let (_server, v3, session) = start();
    let file = fh(v3.create(v3.root(), "a", 0o644).unwrap());
    let dirs = [
        session.root(),
        fh(v3.mkdir(v3.root(), "dir", 0o755).unwrap()),
    ];
    let sides = |info: ChangeInfo| [info.before, info.after];

    let start = session.change(dirs[1]);
    let linked = session.between(file, dirs[1], Link(b"b")).unwrap();
    assert_eq!(sides(linked), [start, session.change(dirs[1])]);

    let before = dirs.map(|dir| session.change(dir));
    let rename = Rename {
        from: b"a",
        to: b"c",
    };
    let renamed = session.between(dirs[0], dirs[1], rename).unwrap();
    let after = dirs.map(|dir| session.change(dir));
    assert_eq!(sides(renamed.from), [before[0], after[0]]);
    assert_eq!(sides(renamed.to), [before[1], after[1]]);
    assert!(start != before[1] && before[0] != after[0] && before[1] != after[1]);
    assert_eq!(
        [session.lookup(dirs[1], "b"), session.lookup(dirs[1], "c")],
        [Ok(file); 2]
    );
    assert_eq!(session.on(dirs[0], Remove(b"dir")), Err(Status::NOTEMPTY));
}

#[test]
fn a_rename_that_does_nothing_reports_no_change() {
    let disk = DiskExport::new();
    let session = &disk.session;
    let file = disk.file("a", b"");
    let root = session.root();
    session.between(file, root, Link(b"b")).unwrap();
    for to in [b"a", b"b"] {
        let renamed = session
            .between(root, root, Rename { from: b"a", to })
            .unwrap();
        assert_eq!(renamed.from.before, renamed.from.after);
    }
}

#[test]
fn create_in_a_read_only_export_fails_with_rofs() {
    let (_server, _, session) = start_with(builder().writable(false));
    let made = session.on(session.root(), create(CreateKind::Directory, "a"));
    assert_eq!(made, Err(Status::ROFS));
}

#[test]
fn pages_of_any_size_keep_their_budget_and_list_each_entry_once() {
    let (_server, v3, session) = start();
    let made = Vec::from_iter((1..40).map(|len| {
        let name = "n".repeat(len);
        let handle = fh(v3.create(v3.root(), &name, 0o644).unwrap());
        (name.into_bytes(), handle)
    }));
    for maxcount in [128, 129, 300, 1000, u32::MAX] {
        let mut listed = Vec::new();
        let mut cookie = 0;
        let mut eof = false;
        while !eof {
            let page = session.on(session.root(), list(cookie, maxcount, Bitmap::FILEHANDLE));
            let page = page.unwrap();
            assert!(page.to_message().len() <= maxcount as usize);
            for entry in page.entries.0 {
                listed.push((entry.name.to_vec(), entry.attributes.filehandle.unwrap()));
                cookie = entry.cookie;
            }
            eof = page.eof;
        }
        listed.sort_by(|a, b| a.0.cmp(&b.0));
        assert_eq!(listed, made);
    }
    let status = |cookie, maxcount| {
        session
            .on(session.root(), list(cookie, maxcount, Bitmap::EMPTY))
            .err()
    };
    assert_eq!(status(0, 20), Some(Status::TOOSMALL));
    assert_eq!(status(2, 1000), Some(Status::BAD_COOKIE));
}

#[test]
fn a_directory_that_may_not_be_searched_gives_only_names() {
    let (_server, v3, mut session) = start();
    let dir = v3.mkdir(v3.root(), "dir", 0o744).unwrap();
    v3.create(dir, "a", 0o644).unwrap();
    session.connection.claim(BOB);
    let page = |mask| session.on(fh(dir), list(0, 1000, mask));
    assert_eq!(page(Bitmap::FILEHANDLE), Err(Status::ACCESS));
    let entry = page(Bitmap::FILEHANDLE | Bitmap::RDATTR_ERROR)
        .unwrap()
        .entries
        .0
        .remove(0);
    let denied = Attributes {
        rdattr_error: Some(NfsStat(Err(Status::ACCESS))),
        ..Default::default()
    };
    assert_eq!((entry.name, entry.attributes), (&b"a"[..], denied));
}
