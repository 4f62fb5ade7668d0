//! The client's handle-level API against Linux nfsd, compared with what the guest sees locally.

use std::ffi::{OsStr, OsString};
use std::io::SeekFrom;
use std::time::{Duration, SystemTime};

use flitfs_client::LockKind::{Exclusive, Shared};
use flitfs_client::mount::{
    AccessMask, Cookie, Creation, Credential, Handle, Listing, Mount, Node, SetAttributes, SetTime,
    SpecialFile, Stability, XattrMode,
};
use flitfs_client::{Access, Cause, Client, Device, Follow, Options, Transport, Url, Version};
use futures_util::TryStreamExt;
use rustix::io::Errno;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};

use crate::harness::{Lab, Link};

lab_tests! {
    fn owners_modes_and_times_are_set() {
        in_each_version(async |dir| {
            dir.run("echo contents >file; ln -s file link");
            let time = SetTime::Client(SystemTime::UNIX_EPOCH + Duration::from_secs(7));
            let to = SetAttributes {
                mode: Some(0o640),
                size: Some(3),
                modified: Some(time),
                ..SetAttributes::owner(Some(1234), Some(4321))
            };
            let file = dir.lookup("file").await.handle;
            let after = dir.mount().set_attributes(file, to).await.unwrap().unwrap();
            assert_eq!((after.uid, after.gid, after.mode, after.size), (1234, 4321, 0o640, 3));
            let link = dir.lookup("link").await.handle;
            dir.mount().set_attributes(link, SetAttributes::owner(Some(5), None)).await.unwrap();
            assert_eq!(dir.run("stat -c '%u %g %a %s %Y' file"), "1234 4321 640 3 7\n");
            assert_eq!(dir.run("stat -c '%u %g' link"), "5 0\n");
        });
    }

    fn special_files_and_hard_links_are_made() {
        in_each_version(async |dir| {
            let rdev = Device { major: 1, minor: 3 };
            for (name, what, expected) in [
                ("fifo", SpecialFile::Fifo, "prw-r----- 0 0"),
                ("socket", SpecialFile::Socket, "srw-r----- 0 0"),
                ("char", SpecialFile::CharacterDevice(rdev), "crw-r----- 1 3"),
                ("block", SpecialFile::BlockDevice(rdev), "brw-r----- 1 3"),
            ] {
                let node = dir.mount().mknod(dir.handle, name.as_ref(), 0o640, what).await.unwrap();
                assert_eq!(dir.run(&format!("stat --printf '%A %t %T' {name}")), expected);
                let Device { major, minor } = node.metadata.rdev;
                assert!(expected.ends_with(&format!("{major} {minor}")), "{node:?}");
            }
            let fifo = dir.lookup("fifo").await.handle;
            dir.mount().hard_link(fifo, dir.handle, "twin".as_ref()).await.unwrap();
            dir.run("[[ twin -ef fifo ]]");
        });
    }

    fn each_call_carries_the_credential_of_its_mount() {
        in_each_version(async |dir| {
            dir.run("chmod 1777 .; printf secret >file; chgrp 77 file; chmod 640 file");
            let node = dir.lookup("file").await;
            let member = dir.mount().with_credential(Credential::new(1001, 1002, &[77]));
            let other_user = dir.mount().with_credential(Credential::new(1003, 1003, &[]));
            let wanted = AccessMask::READ | AccessMask::MODIFY;
            for (mount, granted) in [
                (dir.mount(), wanted),
                (&member, AccessMask::READ),
                (&other_user, AccessMask::empty()),
            ] {
                assert_eq!(mount.access(node.handle, wanted).await.unwrap(), granted);
            }

            let file = member.open(&node, Access::Read).await.unwrap();
            let unchecked = other_user.open_unchecked(node.handle);
            // Over NFSv4, the first READ goes without an OPEN, and the second with one.
            for _ in 0..2 {
                assert_eq!(file.read(0, 99).await.unwrap(), "secret");
                assert!(matches!(unchecked.read(0, 99).await, Err(Cause::Denied(1003))));
            }

            let created = member.create(dir.handle, "new".as_ref(), 0o600, Creation::Exclusive);
            let created = created.await.unwrap();
            assert_eq!((created.node.metadata.uid, created.node.metadata.mode), (1001, 0o600));
            created.file.write(0, "mine".into(), Stability::Unstable).await.unwrap();
            created.file.commit().await.unwrap();
            assert_eq!(dir.run("stat -c '%u %g %a' new; cat new"), "1001 1002 600\nmine");
        });
    }

    fn the_change_attribute_moves_only_when_the_file_does() {
        in_each_version(async |dir| {
            dir.run("echo old >file");
            let before = dir.lookup("file").await.metadata.change;
            dir.run("cat file");
            assert_eq!(dir.lookup("file").await.metadata.change, before);
            dir.run("sleep 0.1; echo new >file");
            assert_ne!(dir.lookup("file").await.metadata.change, before);
        });
    }

    fn extended_attributes_work_in_version_4_2_alone() {
        in_each_version(async |dir| {
            dir.run("touch file; setfattr -n user.local -v theirs file");
            let mount = dir.mount();
            let file = dir.lookup("file").await.handle;
            let [local, remote] = ["user.local", "user.remote"].map(OsStr::new);
            if mount.version() != Version::V4_2 {
                return assert!(matches!(mount.get_xattr(file, local).await, Err(Cause::NoXattrs)));
            }
            assert_eq!(mount.get_xattr(file, local).await.unwrap(), b"theirs");
            let set = async |mode| mount.set_xattr(file, remote, b"ours", mode).await;
            assert_eq!(set(XattrMode::Replace).await.unwrap_err().errno(), Errno::NODATA.raw_os_error());
            set(XattrMode::Create).await.unwrap();
            assert_eq!(set(XattrMode::Create).await.unwrap_err().errno(), Errno::EXIST.raw_os_error());

            let mut names = mount.list_xattrs(file).await.unwrap();
            names.sort();
            assert_eq!(names, [local, remote]);
            mount.remove_xattr(file, local).await.unwrap();
            assert_eq!(mount.get_xattr(file, local).await.unwrap_err().errno(), Errno::NODATA.raw_os_error());
            assert_eq!(dir.run("getfattr -d file | grep ^user"), "user.remote=\"ours\"\n");
        });
    }

    fn a_listing_resumes_after_any_entry() {
        in_each_version(async |dir| {
            dir.run("seq -f %0200g 500 | xargs touch");
            let all = names_and_cookies(dir.mount().read_dir(dir.handle, Cookie::START)).await;
            let mut names: Vec<_> = all.iter().map(|(name, _)| name.to_str().unwrap()).collect();
            names.sort();
            assert!(dir.run("ls").lines().eq(names));
            for index in [0, 250, 498, 499] {
                let rest = dir.mount().read_dir(dir.handle, all[index].1);
                assert_eq!(names_and_cookies(rest).await, all[index + 1..]);
            }
        });
    }

    fn lock_owners_conflict_with_each_other_and_with_local_locks() {
        in_each_version(async |dir| {
            dir.run("touch file");
            let node = dir.lookup("file").await;
            let file = dir.mount().open(&node, Access::ReadWrite).await.unwrap();
            let first = file.new_lock_owner();
            let second = file.new_lock_owner();
            if dir.mount().version() == Version::V3 {
                return assert!(matches!(first.test_lock(.., Shared).await, Err(Cause::NoLocks)));
            }
            let locally = |script: &str| dir.run(&format!("{}\n{script}", script!("lock-byte")));

            first.lock(10..20, Exclusive).await.unwrap();
            assert_eq!(first.test_lock(.., Exclusive).await.unwrap(), None);
            let conflict = second.test_lock(.., Shared).await.unwrap().unwrap();
            assert_eq!((conflict.range, conflict.kind), (10..20, Exclusive));
            assert!(!second.try_lock(19..21, Shared).await.unwrap());
            assert_eq!(locally("try_byte file r 19; try_byte file w 20"), "r 19 held\nw 20 free\n");

            locally("hold_byte file r 30");
            let conflict = first.test_lock(.., Exclusive).await;
            dir.run("rm /run/held");
            let conflict = conflict.unwrap().unwrap();
            assert_eq!((conflict.range, conflict.kind), (30..31, Shared));

            drop(first);
            let lock = tokio::time::timeout(Duration::from_secs(120), second.lock(.., Exclusive));
            lock.await.unwrap().unwrap();
            second.unlock(..).await.unwrap();
            assert_eq!(locally("try_byte file w 19"), "w 19 free\n");
        });
    }

    fn a_file_is_read_written_and_sought_through_tokios_traits() {
        in_each_version(async |dir| {
            dir.run("printf 0123456789 >file");
            let mut file = dir.client.open(format!("{}/file", dir.path)).await.unwrap();
            assert_eq!(file.seek(SeekFrom::End(-4)).await.unwrap(), 6);
            file.write_all(b"ab").await.unwrap();
            let mut rest = String::new();
            file.read_to_string(&mut rest).await.unwrap();
            assert_eq!(rest, "89");
            file.write_all(b"!").await.unwrap();
            file.shutdown().await.unwrap();
            assert_eq!(dir.run("cat file"), "012345ab89!");
        });
    }
}

/// A new directory in the guest's export, and a client that reaches it as root.
struct GuestDir<'a> {
    lab: &'a Lab,
    client: Client,
    path: String,
    handle: Handle,
}

impl GuestDir<'_> {
    fn mount(&self) -> &Mount {
        self.client.mount()
    }

    async fn lookup(&self, name: &str) -> Node {
        self.mount()
            .lookup(self.handle, name.as_ref())
            .await
            .unwrap()
    }

    /// Runs a script in the directory, and returns its output.
    #[track_caller]
    fn run(&self, script: &str) -> String {
        self.lab.run(&format!("cd {}\n{script}", self.path))
    }
}

fn in_each_version(test: impl AsyncFn(&GuestDir<'_>)) {
    let lab = Lab::take(Link::TCP);
    lab.enter_host();
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build().unwrap().block_on(async {
        for version in [Version::V3, Version::V4_1, Version::V4_2] {
            let path = format!("/export/{version}");
            lab.run(&format!("mkdir {path}"));
            let mut options = Options::default();
            options.transport = Some(Transport::Tcp);
            options.nfs_version = Some(version);
            let url = Url::parse(lab.url(&path)).unwrap();
            let client = Client::connect(&url, &options).await.unwrap();
            let handle = client.entry(&path, Follow::No).await.unwrap().node().handle;
            let dir = GuestDir {
                lab: &lab,
                client,
                path,
                handle,
            };
            test(&dir).await;
            dir.client.close().await;
        }
    });
}

async fn names_and_cookies(listing: Listing) -> Vec<(OsString, Cookie)> {
    let entries = listing.map_ok(|entry| (entry.name, entry.cookie));
    entries.try_collect().await.unwrap()
}
