//! The handle-level API. Each test runs against a server on a local directory, and compares the
//! results with what system calls see there.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use flitfs_client::mount::{
    AccessMask, Cookie, Creation, Credential, Handle, Listing, Mount, Node, SetAttributes, SetTime,
    SpecialFile, Stability, XattrMode,
};
use flitfs_client::{Access, Cause, Device, FileType, Mode, Version};
use futures_util::{FutureExt, TryStreamExt};
use rustix::fs::XattrFlags;

use crate::local_export::{LocalExport, OTHER_USER, errno, in_each_version, without_hanging};

#[tokio::test]
async fn attributes_are_those_of_the_local_file() {
    in_each_version(async |served| {
        served.write("file", "contents");
        fs::create_dir(served.path("dir")).unwrap();
        std::os::unix::fs::symlink("file", served.path("link")).unwrap();
        for name in ["file", "dir", "link"] {
            let node = served.lookup(name).await;
            served.assert_describes(name, &node.metadata);
            served.assert_describes(name, &served.mount().metadata(node.handle).await.unwrap());
        }
        let link = served.lookup("link").await.handle;
        assert_eq!(
            served.mount().read_link(link).await.unwrap(),
            Path::new("file")
        );
    })
    .await;
}

#[tokio::test]
async fn only_the_given_attributes_are_set() {
    in_each_version(async |served| {
        served.write("file", "contents");
        let file = served.lookup("file").await.handle;
        let long_ago = SystemTime::UNIX_EPOCH + Duration::new(1000, 7);
        let set = async |to| served.mount().set_attributes(file, to).await.unwrap();
        let after = set(SetAttributes {
            mode: Some(0o640),
            size: Some(3),
            accessed: Some(SetTime::Client(long_ago)),
            modified: Some(SetTime::Client(long_ago)),
            ..SetAttributes::default()
        });
        served.assert_describes("file", &after.await.unwrap());
        let local = served.stat("file");
        assert_eq!((local.mode() & 0o7777, local.len()), (0o640, 3));

        set(SetAttributes {
            accessed: Some(SetTime::Server),
            ..SetAttributes::default()
        })
        .await;
        let local = served.stat("file");
        assert!(local.accessed().unwrap() > long_ago);
        assert_eq!(local.modified().unwrap(), long_ago);
    })
    .await;
}

#[tokio::test]
async fn chown_does_what_it_does_locally() {
    in_each_version(async |served| {
        served.write("file", "");
        served.write("twin", "");
        let file = served.lookup("file").await.handle;
        for (uid, gid) in [(None, Some(4321)), (Some(1234), None)] {
            let local = std::os::unix::fs::lchown(served.path("twin"), uid, gid);
            let to = SetAttributes::owner(uid, gid);
            let remote = served.mount().set_attributes(file, to).await;
            assert_eq!(errno(remote), local.err().and_then(|it| it.raw_os_error()));
            let [file, twin] = ["file", "twin"].map(|name| served.stat(name));
            assert_eq!((file.uid(), file.gid()), (twin.uid(), twin.gid()));
        }
    })
    .await;
}

#[tokio::test]
async fn the_change_attribute_moves_only_when_the_file_does() {
    in_each_version(async |served| {
        served.write("file", "old");
        let file = served.open("file").await;
        let change = async || file.metadata().await.unwrap().change;
        let before = change().await;
        assert_eq!(file.read(0, 9).await.unwrap(), "old");
        assert_eq!(change().await, before);

        // NFSv3 has only the ctime, which may stay the same within a tick of the clock.
        let ctime = || {
            (
                served.stat("file").ctime(),
                served.stat("file").ctime_nsec(),
            )
        };
        let old_ctime = ctime();
        while ctime() == old_ctime {
            served.write("file", "new");
        }
        assert_ne!(change().await, before);
    })
    .await;
}

#[tokio::test]
async fn files_are_created_written_linked_renamed_and_removed() {
    in_each_version(async |served| {
        let mount = served.mount();
        let root = mount.root();
        let contents = "contents".into();
        for (name, how) in [
            ("guarded", Creation::Guarded),
            ("exclusive", Creation::Exclusive),
            ("temporary", Creation::Temporary(Some(&contents))),
        ] {
            let mode = Mode::new(0o666, 0o026);
            let created = mount.create(root, name.as_ref(), mode, how).await.unwrap();
            assert_eq!(created.node.metadata.mode, 0o640, "{name}");
            let rest = contents.slice(created.written..);
            let offset = created.written as u64;
            created
                .file
                .write(offset, rest, Stability::Unstable)
                .await
                .unwrap();
            created.file.commit().await.unwrap();
            assert_eq!(served.read(name), b"contents");
            let again = mount.create(root, name.as_ref(), mode, how).await;
            assert_eq!(errno(again), Some(libc::EEXIST));
        }

        let dir = mount.create_dir(root, "dir".as_ref(), 0o750).await.unwrap();
        served.assert_describes("dir", &dir.metadata);
        let dir = dir.handle;
        let file = served.lookup("guarded").await.handle;
        mount.hard_link(file, dir, "link".as_ref()).await.unwrap();
        assert_eq!(served.stat("dir/link").ino(), served.stat("guarded").ino());
        mount
            .symlink(dir, "symlink".as_ref(), "link".as_ref())
            .await
            .unwrap();
        assert_eq!(served.read("dir/symlink"), b"contents");

        let renamed = mount.rename(file, (dir, "link".as_ref()), (root, "moved".as_ref()));
        renamed.await.unwrap();
        let not_empty = mount.remove_dir(root, "dir".as_ref()).await;
        assert_eq!(errno(not_empty), Some(libc::ENOTEMPTY));
        mount.remove_file(dir, "symlink".as_ref()).await.unwrap();
        mount.remove_dir(root, "dir".as_ref()).await.unwrap();
        assert!(
            served
                .names()
                .iter()
                .eq(["exclusive", "guarded", "moved", "temporary"])
        );
        assert_eq!(errno(mount.metadata(dir).await), Some(libc::ESTALE));
    })
    .await;
}

#[tokio::test]
async fn mknod_does_what_it_does_locally() {
    use rustix::fs::{CWD, FileType as Local, makedev, mknodat};
    in_each_version(async |served| {
        let rdev = Device { major: 1, minor: 3 };
        for (name, what, local_type) in [
            ("fifo", SpecialFile::Fifo, Local::Fifo),
            ("socket", SpecialFile::Socket, Local::Socket),
            (
                "char",
                SpecialFile::CharacterDevice(rdev),
                Local::CharacterDevice,
            ),
            ("block", SpecialFile::BlockDevice(rdev), Local::BlockDevice),
        ] {
            let twin = format!("{name}-twin");
            let local = mknodat(
                CWD,
                served.path(&twin),
                local_type,
                0o600.into(),
                makedev(1, 3),
            );
            let mount = served.mount();
            let remote = mount.mknod(mount.root(), name.as_ref(), 0o600, what).await;
            if let Ok(node) = &remote {
                served.assert_describes(name, &node.metadata);
                let [made, twin] = [name, &twin].map(|name| served.stat(name));
                assert_eq!((made.mode(), made.rdev()), (twin.mode(), twin.rdev()));
            }
            assert_eq!(
                errno(remote),
                local.err().map(|it| it.raw_os_error()),
                "{name}"
            );
        }
    })
    .await;
}

#[tokio::test]
async fn a_name_that_is_not_one_component_or_a_foreign_handle_is_refused() {
    in_each_version(async |served| {
        let mount = served.mount();
        for name in ["", ".", "..", "a/b"] {
            let found = mount.lookup(mount.root(), name.as_ref()).await;
            assert_eq!(errno(found), Some(libc::EINVAL), "{name:?}");
        }
        let foreign = Handle::new(&[7; Handle::BYTES_MAX]).unwrap();
        assert!(mount.metadata(foreign).await.is_err());

        let root = Node::new(mount.root(), mount.metadata(mount.root()).await.unwrap());
        let opened = mount.open(&root, Access::Read).await;
        assert!(matches!(
            opened,
            Err(Cause::NotRegular(FileType::Directory))
        ));
    })
    .await;
}

#[tokio::test]
async fn each_call_carries_the_credential_of_its_mount() {
    in_each_version(async |served| {
        served.write("file", "for the group");
        served.chmod("file", 0o640);
        let node = served.lookup("file").await;
        let as_user = |groups: &[u32]| {
            let credential = Credential::new(OTHER_USER, OTHER_USER, groups);
            served.mount().with_credential(credential)
        };
        let member = as_user(&[node.metadata.gid]);
        let other_user = as_user(&[]);

        let wanted = AccessMask::READ | AccessMask::MODIFY;
        let granted = async |mount: &Mount| mount.access(node.handle, wanted).await.unwrap();
        let all = tokio::join!(
            granted(served.mount()),
            granted(&member),
            granted(&other_user)
        );
        assert_eq!(all, (wanted, AccessMask::READ, AccessMask::empty()));

        let is_denied = |cause| matches!(cause, Cause::Denied(OTHER_USER));
        assert!(is_denied(
            other_user.open(&node, Access::Read).await.unwrap_err()
        ));
        let unchecked = other_user.open_unchecked(node.handle);
        let file = member.open(&node, Access::Read).await.unwrap();
        // Over NFSv4, the first READ goes without an OPEN, and the second with one.
        for _ in 0..2 {
            assert!(is_denied(unchecked.read(0, 99).await.unwrap_err()));
            assert_eq!(file.read(0, 99).await.unwrap(), "for the group");
        }
        let written = file.write(0, "x".into(), Stability::Stable).await;
        assert!(is_denied(written.unwrap_err()));
        let created =
            other_user.create(other_user.root(), "new".as_ref(), 0o600, Creation::Guarded);
        assert!(is_denied(created.await.unwrap_err()));
        assert!(served.names().iter().eq(["file"]));
    })
    .await;
}

#[tokio::test]
async fn a_server_side_copy_leaves_its_callers_write_protected_file_alone() {
    let served = LocalExport::new(Version::V4_2).await;
    served.chmod("", 0o777);
    served.write("source", "contents");
    // Root may write any file, and an unprivileged server creates files only as itself.
    let mount = if rustix::process::geteuid().is_root() {
        let credential = Credential::new(OTHER_USER, OTHER_USER, &[]);
        served.mount().with_credential(credential)
    } else {
        served.mount().clone()
    };
    let created = mount.create(mount.root(), "file".as_ref(), 0o444, Creation::Guarded);
    let file = mount.open_deferred(&created.await.unwrap().node);
    let copied = file.copy_range(&served.open("source").await, 0..8, 0).await;
    assert_eq!(errno(copied), Some(libc::EACCES));
    assert_eq!(served.read("file"), b"");
}

#[tokio::test]
async fn extended_attributes_are_those_of_the_local_file() {
    let served = LocalExport::new(Version::V4_2).await;
    served.write("file", "");
    let path = served.path("file");
    let mount = served.mount();
    let file = served.lookup("file").await.handle;
    let get = async |name: &str| mount.get_xattr(file, name.as_ref()).await;
    let set = async |name: &str, value: &[u8], mode| {
        errno(mount.set_xattr(file, name.as_ref(), value, mode).await)
    };
    let get_locally = |name: &str| {
        let mut value = [0; 1024];
        rustix::fs::getxattr(&path, name, &mut value).map(|len| value[..len].to_vec())
    };

    rustix::fs::setxattr(&path, "user.local", b"\0\xff", XattrFlags::empty()).unwrap();
    assert_eq!(get("user.local").await.unwrap(), b"\0\xff");
    assert_eq!(
        set("user.remote", b"1", XattrMode::Replace).await,
        Some(libc::ENODATA)
    );
    assert_eq!(set("user.remote", b"2", XattrMode::Create).await, None);
    assert_eq!(
        set("user.remote", b"3", XattrMode::Create).await,
        Some(libc::EEXIST)
    );
    assert_eq!(get_locally("user.remote").unwrap(), b"2");
    assert_eq!(set("user.remote", b"", XattrMode::Either).await, None);
    assert_eq!(get_locally("user.remote").unwrap(), b"");

    let mut names = mount.list_xattrs(file).await.unwrap();
    names.sort();
    assert_eq!(names, ["user.local", "user.remote"]);
    mount
        .remove_xattr(file, "user.local".as_ref())
        .await
        .unwrap();
    assert_eq!(get_locally("user.local"), Err(rustix::io::Errno::NODATA));

    let too_long = format!("user.{}", "x".repeat(251));
    for name in ["user.local", "user.", "", "nonsense.a", &too_long] {
        let expected = get_locally(name).unwrap_err().raw_os_error();
        assert_eq!(errno(get(name).await), Some(expected), "{name}");
    }
    let huge = vec![0; 65537];
    assert_eq!(
        set("user.huge", &huge, XattrMode::Either).await,
        Some(libc::E2BIG)
    );
}

#[tokio::test]
async fn a_long_extended_attribute_passes_over_each_transport() {
    crate::on_each_transport(async |client| {
        let mount = client.mount();
        if mount.version() == Version::V4_2 {
            let name = OsStr::new("user.long");
            let value: Vec<_> = (0..=u8::MAX).cycle().take(65536 - 64).collect();
            mount
                .set_xattr(mount.root(), name, &value, XattrMode::Create)
                .await
                .unwrap();
            assert!(mount.get_xattr(mount.root(), name).await.unwrap() == value);
        }
    })
    .await;
}

#[tokio::test]
async fn extended_attributes_are_unsupported_before_version_4_2() {
    for version in [Version::V3, Version::V4_1] {
        let served = LocalExport::new(version).await;
        let mount = served.mount();
        let name = OsStr::new("user.a");
        for result in [
            mount.get_xattr(mount.root(), name).await.map(drop),
            mount
                .set_xattr(mount.root(), name, b"", XattrMode::Either)
                .await,
            mount.list_xattrs(mount.root()).await.map(drop),
            mount.remove_xattr(mount.root(), name).await,
        ] {
            assert!(matches!(result, Err(Cause::NoXattrs)));
            assert_eq!(errno(result), Some(libc::EOPNOTSUPP));
        }
    }
}

#[tokio::test]
async fn a_listing_resumes_after_any_entry() {
    in_each_version(async |served| {
        // Long names spread the listing over several replies.
        for number in 0..500 {
            served.write(&format!("{number:0200}"), "");
        }
        let mount = served.mount();
        let all = names_and_cookies(mount.read_dir(mount.root(), Cookie::START)).await;
        let names: BTreeSet<_> = all.iter().map(|(name, _)| name.clone()).collect();
        assert_eq!((names, all.len()), (served.names(), 500));

        let other = served.connect().await;
        for index in [0, 1, 250, 498, 499] {
            let rest = other.mount().read_dir(mount.root(), all[index].1);
            assert_eq!(names_and_cookies(rest).await, all[index + 1..]);
        }

        let by_path = served.client.read_dir("/").await.unwrap();
        let by_path = by_path.map_ok(|entry| entry.name().to_owned());
        assert_eq!(
            by_path.try_collect::<BTreeSet<_>>().await.unwrap(),
            served.names()
        );
    })
    .await;
}

#[tokio::test]
async fn streams_that_nobody_polls_hold_up_no_other_call() {
    let served = LocalExport::new(Version::V4_2).await;
    served.write("file", "contents");
    let mount = served.mount();
    // That is more than a session has slots.
    let mut listings: Vec<_> = (0..300)
        .map(|_| mount.read_dir(mount.root(), Cookie::START))
        .collect();
    for listing in &mut listings {
        assert!(listing.next().now_or_never().is_none());
    }
    without_hanging(served.lookup("file")).await;
    for listing in &mut listings {
        assert_eq!(listing.next().await.unwrap().unwrap().name, "file");
    }
}

async fn names_and_cookies(listing: Listing) -> Vec<(OsString, Cookie)> {
    let entries = listing.map_ok(|entry| (entry.name, entry.cookie));
    entries.try_collect().await.unwrap()
}
