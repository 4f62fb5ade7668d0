//! What a client needs to make files below a default ACL: `mode_umask` on 4.2, NFSACL on 3.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use flitfs_nfs::nfsacl::{Acls, Entry, GetAcl, SetAcl};
use flitfs_nfs::v3;
use flitfs_nfs::v4::*;
use flitfs_server::User;
use flitfs_test_support::{Checked, set_acl, stored_acl};

use crate::harness::{ALICE, Client};
use crate::v4::harness::{DiskExport, start};

#[test]
fn a_file_made_with_mode_umask_is_like_one_made_locally() {
    let disk = DiskExport::new();
    for (name, acl) in [
        ("none", None),
        ("minimal", Some("u::7,g::7,o::5")),
        ("named", Some(NAMED)),
    ] {
        let path = make_directory(&disk, name, acl);
        let script = "umask 027; touch local; mkdir local-dir; mkfifo local-fifo";
        Command::new("sh")
            .args(["-ec", script])
            .current_dir(&path)
            .succeeds();
        let session = &disk.session;
        let dir = session.lookup(session.root(), name).unwrap();

        let asked = || mode_umask(0o666, 0o027);
        for (name, how) in [
            ("unchecked", CreateHow::Unchecked(asked())),
            ("guarded", CreateHow::Guarded(asked())),
            ("exclusive", CreateHow::Exclusive41([1; 8], asked())),
        ] {
            let opened = session.on(dir, open(name, how)).unwrap();
            assert!(opened.set.contains(Bitmap::MODE_UMASK));
            assert_eq!(rights(&path.join(name)), rights(&path.join("local")));
        }
        for (name, kind, mode) in [
            ("dir", CreateKind::Directory, 0o777),
            ("fifo", CreateKind::Fifo, 0o666),
        ] {
            let create = Create {
                kind,
                name: name.as_bytes(),
                attributes: mode_umask(mode, 0o027),
            };
            assert_eq!(session.on(dir, create).unwrap().set, Bitmap::MODE_UMASK);
            let local = path.join(format!("local-{name}"));
            assert_eq!(rights(&path.join(name)), rights(&local));
        }
    }
}

#[test]
fn mode_umask_is_only_for_new_files_on_4_2() {
    let (_server, _, mut session) = start();
    let root = session.root();
    let good = mode_umask(0o666, 0o022);
    let with_mode = Attributes {
        mode: Some(0o666),
        ..good.clone()
    };
    for bad in [with_mode, mode_umask(0o666, 0o1022)] {
        let opened = session.on(root, open("file", CreateHow::Guarded(bad)));
        assert_eq!(opened.err(), Some(Status::INVAL));
    }
    let set = SetAttr {
        stateid: Stateid::ANONYMOUS,
        attributes: good.clone(),
    };
    assert_eq!(session.on(root, set), Err(Status::INVAL));
    assert_eq!(session.on(root, Verify(good.clone())), Err(Status::INVAL));
    for minor_version in [2, 1] {
        session.connection.minor_version = minor_version;
        let lists = Bitmap::SUPPORTED_ATTRS | Bitmap::SUPPATTR_EXCLCREAT;
        let lists = session.on(root, GetAttr(lists)).unwrap();
        for list in [lists.supported_attrs, lists.suppattr_exclcreat] {
            let is_listed = list.unwrap().contains(Bitmap::MODE_UMASK);
            assert_eq!(is_listed, minor_version == 2);
        }
    }
    let opened = session.on(root, open("file", CreateHow::Guarded(good)));
    assert_eq!(opened.err(), Some(Status::ATTRNOTSUPP));
    assert_eq!(session.lookup(root, "file"), Err(Status::NOENT));
}

#[test]
fn setacl_replaces_an_acl_for_the_owner_alone() {
    let disk = DiskExport::new();
    let path = make_directory(&disk, "dir", Some(NAMED)).join("file");
    let client = Client::connect(&disk.server).user(User::current().uid, &[]);
    let dir = client.lookup(client.root(), "dir").unwrap();
    let object = client.create(dir, "file", 0o600).unwrap();
    let get = |object| client.call(GetAcl { object, mask: 0xf }).unwrap().acls;
    let set = |client: &Client, acls: &Acls| {
        let acls = acls.clone();
        client
            .call(SetAcl { object, acls })
            .map(|it| it.unwrap().mode)
    };
    let summary = |it: &Entry| (it.tag, it.permissions);
    let default: Vec<_> = get(dir).default.entries.iter().map(summary).collect();
    let expected = [
        (Entry::USER_OBJ, 7),
        (Entry::USER, 7),
        (Entry::GROUP_OBJ, 5),
        (Entry::MASK, 7),
        (Entry::OTHER, 0),
    ];
    assert_eq!(
        default,
        expected.map(|(tag, bits)| (tag | Entry::DEFAULT, bits))
    );

    let mut acls = get(object);
    assert_eq!((acls.access.entries[1].id, acls.default.count), (ALICE, 0));
    assert_eq!(set(&client, &acls), Ok(0o600));
    let mask = &mut acls.access.entries[3];
    assert_eq!(summary(mask), (Entry::MASK, 0));
    mask.permissions = 6;
    assert_eq!(set(&client.user(ALICE, &[]), &acls), Err(v3::Status::PERM));
    assert_eq!(set(&client, &acls), Ok(0o660));
    assert_eq!(get(object), acls);
    assert_eq!(set(&client.user(ALICE, &[]), &acls), Err(v3::Status::PERM));

    acls.access.entries[1].permissions = 0;
    let mut reversed = acls.clone();
    reversed.access.entries.reverse();
    assert_eq!(set(&client, &reversed), Ok(0o660));
    assert_eq!(get(object), acls);

    let before = rights(&path);
    let mut unknown_tag = acls.clone();
    let mut no_owner = acls.clone();
    let mut odd_rights = acls.clone();
    let mut with_default = get(dir);
    unknown_tag.access.entries[1].tag = 0x40;
    no_owner.access.entries.remove(0);
    with_default.access = acls.access.clone();
    odd_rights.access.entries[1].permissions = 0o14;
    for (bad, status) in [
        (unknown_tag, v3::Status::INVAL),
        (no_owner, v3::Status::INVAL),
        (odd_rights, v3::Status::INVAL),
        (with_default, v3::Status::ACCES),
    ] {
        assert_eq!(set(&client, &bad), Err(status));
        assert_eq!(rights(&path), before);
    }

    // As by `cp -p` of a file that has no ACL: the inherited entry must not stay.
    acls.access.entries.remove(1);
    acls.access.entries[2].permissions = 5;
    assert_eq!(set(&client, &acls), Ok(0o650));
    assert_eq!(rights(&path).1, [None, None]);

    let object = dir;
    let mut acls = get(dir);
    acls.default = Default::default();
    client.call(SetAcl { object, acls }).unwrap();
    assert_eq!(rights(path.parent().unwrap()).1, [None, None]);
}

fn make_directory(disk: &DiskExport, name: &str, default_acl: Option<&str>) -> PathBuf {
    let path = disk.dir.path().join(name);
    fs::create_dir(&path).unwrap();
    if let Some(entries) = default_acl {
        set_acl(&path, "default", entries);
    }
    path
}

/// The mode, and the stored forms of both ACLs.
fn rights(path: &Path) -> (u32, [Option<Vec<u8>>; 2]) {
    let acls = ["access", "default"].map(|kind| stored_acl(path, kind));
    (path.metadata().unwrap().mode(), acls)
}

fn mode_umask(mode: u32, umask: u32) -> Attributes<'static> {
    Attributes {
        mode_umask: Some(ModeUmask { mode, umask }),
        ..Default::default()
    }
}

pub(crate) fn open<'a>(name: &'a str, how: CreateHow<'a>) -> Open<'a> {
    Open {
        seqid: 0,
        access: Open::WRITE,
        deny: 0,
        owner: StateOwner {
            client: 0,
            owner: b"owner",
        },
        create: Some(how),
        claim: Claim::Null(name.as_bytes()),
    }
}

/// An ACL whose named user is [`ALICE`].
const NAMED: &str = "u::7,u:70001:7,g::5,m::7,o::0";
