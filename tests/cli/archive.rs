//! `-a`: hard links, owners, extended attributes and ACLs.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::Path;

use flitfs_server::Squash;
use flitfs_test_support::{pattern, set_acl, stored_acl};
use rustix::fs::{XattrFlags, getxattr, setxattr};

use crate::fixture::{DIRECTIONS, Fixture};

const ACL: &str = "u::7,u:4001:6,g::0,g:5001:4,m::6,o::0";

fn set_xattr(path: &Path, name: &str, value: &[u8]) {
    setxattr(path, name, value, XattrFlags::empty()).unwrap();
}

fn xattr(path: &Path, name: &str) -> Option<Vec<u8>> {
    let mut value = [0; 2000];
    let len = getxattr(path, name, &mut value).ok()?;
    Some(value[..len].into())
}

#[test]
fn links_xattrs_and_acls_are_kept_and_an_inherited_acl_is_not() {
    let between_urls = ["@/", "@/", "export/", "export/"];
    for [from, to, here, there] in DIRECTIONS.into_iter().chain([between_urls]) {
        let fixture = Fixture::new("tcp");
        let source = fixture.path(format!("{here}source"));
        fixture.put(source.join("dir/long"), pattern(2 << 20));
        fixture.put(source.join("plain"), "plain");
        fixture.put(source.join("read-only"), "read-only");
        fs::hard_link(source.join("dir/long"), source.join("link")).unwrap();
        for name in ["dir", "link", "read-only"] {
            set_xattr(&source.join(name), "user.note", &pattern(1000));
        }
        fixture.set_mode(&format!("{here}source/read-only"), 0o440);
        set_acl(source.join("link"), "access", ACL);
        set_acl(source.join("dir"), "default", ACL);
        let outer = fixture.path(format!("{there}outer"));
        fs::create_dir(&outer).unwrap();
        set_acl(&outer, "default", "u::7,u:4002:7,g::7,m::7,o::7");

        for command in ["cp", "sync"] {
            fixture.ok(&format!("{command} -a {from}source {to}outer/{command}"));
            let copy = outer.join(command);
            let snapshot = fixture.snapshot(&format!("{there}outer/{command}"));
            assert!(snapshot == fixture.snapshot(&format!("{here}source")));
            for name in snapshot.keys() {
                let extras = |top: &Path| {
                    let acls = ["access", "default"].map(|kind| stored_acl(top.join(name), kind));
                    (acls, xattr(&top.join(name), "user.note"))
                };
                assert_eq!(extras(&copy), extras(&source), "{command}: {name:?}");
            }
            let inode = |name| copy.join(name).metadata().unwrap().ino();
            assert_eq!(inode("link"), inode("dir/long"));
        }
        assert_eq!(
            fixture.ok(&format!("sync -ai {from}source {to}outer/cp")),
            ""
        );
    }
}

#[test]
fn a_mask_is_kept_over_version_4_or_reported() {
    let fixture = Fixture::new("tcp");
    let acl = |name| stored_acl(fixture.path(name), "access").unwrap();
    fixture.put("wide", "data");
    set_acl(fixture.path("wide"), "access", "u::6,u:77:4,g::4,m::6,o::4");
    let line = "sync -ai wide @/wide --nfs-version 4.2";
    assert_eq!([fixture.ok(line), fixture.ok(line)], ["create wide\n", ""]);
    assert_eq!(acl("export/wide"), acl("wide"));

    for entries in ["u::6,u:77:6,g::0,m::0,o::0", "u::6,g::4,m::6,o::4"] {
        fixture.put("f", "data");
        set_acl(fixture.path("f"), "access", entries);
        fixture.fails(
            "cp -a f @/f --nfs-version 4.2",
            "the mask of its ACL could not be kept",
        );
        assert_eq!(fixture.mode("export/f") & 0o020, 0);
    }
}

#[test]
fn xattrs_that_version_3_cannot_carry_are_reported() {
    let fixture = Fixture::new("tcp");
    fixture.put("source/f", "data");
    set_xattr(&fixture.path("source/f"), "user.note", b"note");
    set_acl(fixture.path("source/f"), "access", ACL);
    fixture.fails(
        "cp -a source @/up --nfs-version 3",
        "/up/f: its extended attribute user.note could not be kept",
    );
    let stderr = fixture.warnings("cp -a @/up down --nfs-version 3");
    assert_eq!(stderr.matches("are not copied").count(), 1, "{stderr}");
    let acl = |name| stored_acl(fixture.path(name), "access").unwrap();
    assert_eq!(
        (fixture.get("down/f"), acl("down/f")),
        ("data".into(), acl("source/f"))
    );
}

#[test]
#[ignore = "needs root"]
fn owners_are_kept_where_allowed_and_another_group_gains_nothing() {
    for squash in [Squash::None, Squash::Root] {
        let fixture = Fixture::with("tcp", |builder| builder.squash(squash));
        fixture.set_mode("export", 0o777);
        for (name, mode) in [("program", 0o6755), ("group", 0o640), ("acl", 0o640)] {
            fixture.put(format!("source/{name}"), name);
            chown(fixture.path("source").join(name), Some(4001), Some(5001)).unwrap();
            fixture.set_mode(&format!("source/{name}"), mode);
        }
        set_acl(
            fixture.path("source/acl"),
            "access",
            "u::6,u:4002:4,g::4,m::4,o::0",
        );
        let output = fixture.command("cp -a source @/copy").output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        let results = ["program", "group", "acl"].map(|name| {
            let copy = fixture.path("export/copy").join(name).metadata().unwrap();
            (copy.uid(), copy.gid(), copy.mode() & 0o7777)
        });
        if squash == Squash::None {
            assert_eq!(
                results,
                [0o6755, 0o640, 0o640].map(|mode| (4001, 5001, mode))
            );
            assert!(output.status.success() && stderr.is_empty(), "{stderr}");
        } else {
            assert_eq!(
                results,
                [0o755, 0o600, 0o600].map(|mode| (65534, 65534, mode))
            );
            assert_eq!(
                stderr.matches("it belongs to 65534:65534").count(),
                1,
                "{stderr}"
            );
            assert!(
                stderr.contains("/acl: its ACL could not be kept"),
                "{stderr}"
            );
        }
    }
}
