//! The local back end on each file system that it must know, and what only root can test.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use flitfs_fs::{
    Cookie, Device, Error, FileSystem, LocalFs, NewFile, SetAttributes, SetTime, Stability,
    Timestamp, XattrMode,
};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::common::mounted::{
    BTRFS, EXT4, EXT4_FAST_COMMIT, IMAGE, MIXED_OVERLAY, Mounted, OVERLAY, Recipe, TMPFS, XFS,
};
use crate::common::{
    self, Driver, ExportDirs, NOBODY, Wait, caller, chmod, mode, unprivileged, with_each_user,
};

/// Defines tests that only root can run.
macro_rules! root_tests {
    ($(fn $name:ident() $body:block)*) => {$(
        #[test]
        #[ignore = "needs root and mounts; the lab runs it in its guest"]
        fn $name() $body
    )*};
}

macro_rules! on_every_file_system {
    ($($module:ident: $recipe:ident),*) => {$(
        mod $module {
            use super::*;

            root_tests! {
                fn has_the_behaviour_of_every_back_end() { every_behaviour(&Mounted::new($recipe).path("mnt")) }
                fn keeps_handles() { every_handle_case(&Mounted::new($recipe).path("mnt")) }
                fn survives_a_remount() { ids_survive_a_remount($recipe) }
                fn reports_its_limits() { limits_are_those_that_programs_meet($recipe) }
            }
        }
    )*};
}
on_every_file_system!(
    ext4: EXT4, xfs: XFS, btrfs: BTRFS, tmpfs: TMPFS, overlay: OVERLAY, mixed_overlay: MIXED_OVERLAY
);

fn every_behaviour(parent: &Path) {
    macro_rules! run {
        ($($case:ident),*) => {$(with_each_user(parent, |dirs| common::behaviour::$case(&dirs.start()));)*};
    }
    behaviours!(run);
}

fn every_handle_case(parent: &Path) {
    macro_rules! run {
        ($($case:ident),*) => {$(with_each_user(parent, common::handles::$case);)*};
    }
    handle_cases!(run);
}

fn ids_survive_a_remount(recipe: Recipe) {
    let mounted = Mounted::new(recipe);
    let dirs = mounted.dirs("mnt");
    dirs.put("dir/file", "data");
    assert_stable(&dirs, &["dir", "dir/file"], || mounted.remount());
}

/// The limits are asked for without privileges, on a read-only mount of an empty directory.
fn limits_are_those_that_programs_meet(recipe: Recipe) {
    let mounted = Mounted::new(recipe);
    mounted.sh("mkdir view mnt/empty; mount -o bind,ro mnt/empty view");
    let dirs = mounted.dirs("view");
    let limits = unprivileged(|| {
        let fs = dirs.start();
        fs.call(fs.id(""), |cx, dir| fs.fs.limits(cx, dir).wait())
            .unwrap()
    });

    let file = fs::File::create(mounted.path("mnt/empty/file")).unwrap();
    // This moves the data out of the inode, if it is stored there.
    file.write_all_at(&[1; 4096], 0).unwrap();
    file.set_len(limits.file_bytes_max).unwrap();
    assert!(file.set_len(limits.file_bytes_max + 1).is_err());

    let time = UNIX_EPOCH + Duration::new(1, 1);
    file.set_modified(time).unwrap();
    let keeps_nanoseconds = file.metadata().unwrap().modified().unwrap() == time;
    assert_eq!(limits.time_granularity.as_nanos() == 1, keeps_nanoseconds);

    let ignores_case = mounted.path("mnt/empty/FILE").exists();
    assert_eq!(limits.is_case_insensitive, ignores_case);
    let name = "n".repeat(limits.name_bytes_max as usize);
    fs::write(mounted.path("mnt").join(&name), "").unwrap();
    assert!(fs::write(mounted.path("mnt").join(name + "n"), "").is_err());
}

/// Checks that `change` alters no id, fsid or fileid, for root or for anyone else.
fn assert_stable(dirs: &ExportDirs, paths: &[&str], change: impl FnOnce()) {
    let describe = |fs: &Driver<LocalFs>, id| {
        let file = fs.stat(id).unwrap();
        (id, file.fsid, file.fileid)
    };
    let paths = [&[""], paths].concat();
    let look_up = |fs: &Driver<_>| -> Vec<_> {
        let ids = paths.iter().map(|path| fs.id(path));
        ids.map(|id| describe(fs, id)).collect()
    };
    let before = look_up(&dirs.start());
    let check = || {
        let fs = dirs.start();
        let resolved: Vec<_> = before.iter().map(|it| describe(&fs, it.0)).collect();
        assert_eq!((&resolved, &look_up(&fs)), (&before, &before));
    };
    change();
    check();
    dirs.lose_index();
    unprivileged(check);
}

fn ids_survive_copy_up(recipe: Recipe) {
    let lower = "mkdir -p lower/dir/sub lower/many; cd lower; ln -s x link; touch many/1 many/2
                 for file in dir/sub/a b c d e; do echo lower >$file; done; chown -hR 65534 .";
    let mounted = Mounted::prepared(recipe, lower);
    let dirs = mounted.dirs("mnt");
    let paths = ["dir", "dir/sub", "dir/sub/a", "b", "link"];
    assert_stable(&dirs, &paths, || {
        unprivileged(|| {
            let fs = dirs.start();
            let file = fs.id("dir/sub/a");
            assert_eq!(fs.text(file).unwrap(), "lower\n");
            assert_eq!(fs.write(file, 0, b"upp"), Ok(3));
            assert_eq!(fs.text(file).unwrap(), "upper\n");
        });
        mounted.sh("echo more >>mnt/b; touch -h mnt/link");
    });
    assert_stable(&dirs, &paths, || mounted.remount());

    let fs = dirs.start();
    let [c, d, e] = ["c", "d", "e"].map(|path| fs.id(path));
    fs.rename("c", "many/c").unwrap();
    fs.remove("d").unwrap();
    fs::remove_file(dirs.path("e")).unwrap();
    dirs.put("e", "new");
    assert_eq!([fs.stat(d), fs.stat(e)], [Err(Error::Stale); 2]);
    for (name, fileid, _) in fs.page(fs.id("many"), Cookie::START, 9).unwrap() {
        let found = fs.lookup(&format!("many/{name}")).unwrap();
        assert_eq!(found.attributes.fileid, fileid);
    }
    drop(fs);
    mounted.remount();
    assert_eq!(dirs.start().text(c).unwrap(), "lower\n");
}

/// A verifier and a symlink's time outlive a power cut, and the data of another file does not.
fn flushes_leave_other_data_alone(recipe: Recipe) {
    let mounted = Mounted::new(recipe);
    let dirs = mounted.dirs("mnt");
    mounted.sh("ln -s x mnt/link; chown -h 65534 mnt/link; sync -f mnt");
    let create = |fs: &Driver<_>| {
        let made = fs.create("file", NewFile::Exclusive([7; 8]), SetAttributes::default());
        made.unwrap().id
    };
    // The copy of the image is what a power cut would leave.
    let crash = || mounted.sh("cp image copy; umount mnt; mv copy image; mount -o loop image mnt");
    let file = unprivileged(|| create(&dirs.start()));
    crash();
    assert_eq!(dirs.start().id("file"), file);

    let set = SetAttributes {
        mtime: Some(SetTime::To(Timestamp::default())),
        ..SetAttributes::default()
    };
    unprivileged(|| {
        let fs = dirs.start();
        assert_eq!(create(&fs), file);
        dirs.put("other", "unflushed");
        // A flush of the directory would now have nothing left to do.
        fs.mkdir("dir");
        fs.set(fs.id("link"), set).unwrap();
    });
    crash();
    assert_eq!(fs::symlink_metadata(dirs.path("link")).unwrap().mtime(), 0);
    assert_ne!(
        fs::read(dirs.path("other")).unwrap_or_default(),
        b"unflushed"
    );
}

/// A root server on a small disk, called by user 7 of group 8, who is also in group 9.
fn as_caller(test: impl FnOnce(&Mounted, Driver<LocalFs>)) {
    let mounted = Mounted::new(EXT4);
    let mut fs = mounted.dirs("mnt").start();
    assert!(fs.fs.acts_as_caller());
    fs.cx = caller(7, 8, &[9]);
    test(&mounted, fs);
    assert!(rustix::process::geteuid().is_root() && rustix::process::getegid().is_root());
}

fn owner(uid: Option<u32>, gid: Option<u32>) -> SetAttributes {
    SetAttributes {
        uid,
        gid,
        ..SetAttributes::default()
    }
}

root_tests! {
    fn every_layout_of_ext4_reports_its_limits() {
        for make in [
            "mkfs.ext4 -q -b 4096 image 16M",
            "mkfs.ext4 -q -b 4096 -O ^huge_file image 16M",
            "mkfs.ext4 -q -I 256 -O inline_data image 16M",
            "mkfs.ext3 -q -I 128 image 16M",
        ] {
            println!("{make}");
            limits_are_those_that_programs_meet(Recipe { make, mount: IMAGE });
        }
    }

    // The kernel's table of mounts lacks a detached mount, as it does the root of a `chroot`.
    fn an_unlisted_mount_of_ext4_has_the_limit_of_files_with_extents() {
        let make = "mkfs.ext4 -q -b 4096 -I 256 -O inline_data image 16M";
        let mounted = Mounted::new(Recipe { make, mount: IMAGE });
        mounted.sh("mkdir mnt/inline");
        let fs = mounted.dirs("mnt/inline").start();
        mounted.sh("umount -l mnt");
        let limits = fs.call(fs.id(""), |cx, dir| fs.fs.limits(cx, dir).wait()).unwrap();
        assert_eq!(limits.file_bytes_max, (16 << 40) - 4096);
    }

    fn a_directory_that_ignores_case_says_so() {
        limits_are_those_that_programs_meet(Recipe {
            make: "mkfs.ext4 -q -O casefold image 16M",
            mount: "mount -o loop image mnt; rmdir mnt/lost+found; chattr +F mnt",
        });
    }

    fn overlay_ids_survive_copy_up() {
        ids_survive_copy_up(OVERLAY);
        ids_survive_copy_up(MIXED_OVERLAY);
    }

    fn lower_hard_links_split_by_copy_up_are_two_files() {
        let mounted = Mounted::prepared(OVERLAY, "echo 0 >lower/a; ln lower/a lower/b");
        let fs = mounted.dirs("mnt").start();
        mounted.sh("echo a >mnt/a; echo b >mnt/b");
        let ids = ["a", "b"].map(|path| fs.id(path));
        assert_eq!(ids.map(|id| fs.text(id).unwrap()), ["a\n", "b\n"]);
    }

    fn the_id_of_a_known_ext4_root_has_its_stored_format() {
        // The root of an ext4 file system is inode 2, of generation 0.
        let mounted = Mounted::new(Recipe {
            make: "truncate -s 16M image; mkfs.ext4 -q -U 01234567-89ab-cdef-0011-223344556677 image",
            mount: IMAGE,
        });
        let root = mounted.dirs("mnt").start().id("");
        assert_eq!(format!("{root:?}"), "01a8644597bc766179010200000000000000");
    }

    fn inode_numbers_really_are_reused() {
        for recipe in [EXT4, OVERLAY] {
            let mounted = Mounted::new(recipe);
            let dirs = mounted.dirs("mnt");
            let make = || {
                _ = fs::remove_file(dirs.path("file"));
                dirs.put("file", "");
                (dirs.start().id("file"), fs::metadata(dirs.path("file")).unwrap().ino())
            };
            let made: Vec<_> = (0..20).map(|_| make()).collect();
            assert!(made.windows(2).any(|pair| pair[0].1 == pair[1].1));
            assert!(made.windows(2).all(|pair| pair[0].0 != pair[1].0));
        }
    }

    fn subvolumes_and_snapshots_are_file_systems_of_their_own() {
        let mounted = Mounted::new(BTRFS);
        mounted.sh("cd mnt; btrfs subvolume create sub; echo old >sub/file
                    btrfs subvolume snapshot sub snap; echo new >sub/file");
        let dirs = mounted.dirs("mnt");
        assert_stable(&dirs, &["sub", "sub/file", "snap/file"], || mounted.remount());
        let fs = dirs.start();
        let [live, old] = ["sub/file", "snap/file"].map(|path| fs.lookup(path).unwrap());
        assert_eq!(live.attributes.fileid, old.attributes.fileid);
        assert_ne!(live.attributes.fsid, old.attributes.fsid);
        assert_eq!([live, old].map(|it| fs.text(it.id).unwrap()), ["new\n", "old\n"]);
        assert_eq!(fs.parent(fs.id("snap")), Ok(fs.id("")));
    }

    fn mounts_inside_the_export_are_served() {
        let mounted = Mounted::new(EXT4);
        let mount_inside = "mount -o loop clone mnt/clone; mount -o bind,ro mnt/dir mnt/ro
                            mount -t proc proc mnt/proc";
        mounted.sh("mkdir mnt/clone mnt/ro mnt/proc mnt/dir; echo old >mnt/dir/file
                    umount mnt; cp image clone; mount -o loop image mnt; echo new >mnt/dir/file");
        mounted.sh(mount_inside);
        let dirs = mounted.dirs("mnt");
        let paths = ["dir/file", "clone/dir/file", "ro/file"];
        assert_stable(&dirs, &paths, || {
            mounted.sh("umount mnt/clone mnt/ro mnt/proc");
            mounted.remount();
            mounted.sh(mount_inside);
        });
        let fs = dirs.start();
        let ids = paths.map(|path| fs.id(path));
        assert_eq!(ids.map(|id| fs.text(id).unwrap()), ["new\n", "old\n", "new\n"]);
        assert_eq!(fs.write(ids[2], 0, b"x"), Err(Error::ReadOnly));
        assert_eq!(fs.rename("dir/file", "clone/x"), Err(Error::CrossDevice));
        assert_eq!(fs.parent(fs.id("clone")), Ok(fs.id("")));
        assert_eq!(fs.lookup("proc"), Err(Error::AccessDenied));
    }

    fn directory_moved_out_of_a_bind_mount_is_stale() {
        let mounted = Mounted::new(EXT4);
        mounted.sh("mkdir -p view mnt/inside/dir; mount --bind mnt/inside view");
        let fs = mounted.dirs("view").start();
        let dir = fs.id("dir");
        mounted.sh("mv mnt/inside/dir mnt");
        assert_eq!(fs.stat(dir), Err(Error::Stale));
    }

    fn a_state_directory_seen_through_a_bind_mount_is_out_of_reach() {
        let mounted = Mounted::new(EXT4);
        mounted.sh("mkdir -p view mnt/dir; mount --bind mnt view");
        let dirs = ExportDirs { export: mounted.path("view"), state: mounted.path("mnt/dir/state"), base: mounted.path("") };
        let fs = dirs.start();
        assert_eq!(fs.lookup("dir/state"), Err(Error::AccessDenied));
        assert_eq!(fs.rename("dir", "x"), Err(Error::AccessDenied));
    }

    fn changes_are_on_disk_when_they_return() {
        let mounted = Mounted::new(EXT4);
        let fs = mounted.dirs("mnt").start();
        // A copy of the image is what a power cut would leave.
        let assert_after_crash = |check: &str| {
            mounted.sh(&format!(
                "mkdir -p crashed; cp image copy; mount -o loop copy crashed; (cd crashed; {check})
                 umount crashed; rm copy"
            ));
        };
        let file = fs.put("file", b"one");
        assert_after_crash("test -f file");
        fs.commit(file).unwrap();
        assert_after_crash("grep -x one file");
        fs.call(file, |cx, file| fs.fs.write(cx, file, 3, "two".into(), Stability::Data).wait()).unwrap();
        assert_after_crash("grep -x onetwo file");
        fs.mkdir("dir");
        assert_after_crash("test -d dir");
        fs.rename("file", "dir/file").unwrap();
        assert_after_crash("test -f dir/file");
        fs.link(file, "twin").unwrap();
        assert_after_crash("test -f twin");
        fs.set(file, mode(0o755)).unwrap();
        assert_after_crash("test -x twin");
        let link = fs.create("link", NewFile::Symlink(b"x"), mode(0)).unwrap();
        assert_after_crash("test -h link");
        fs.set(link.id, owner(Some(7), None)).unwrap();
        assert_after_crash("test $(stat -c %u link) = 7");
        fs.remove("twin").unwrap();
        assert_after_crash("test ! -e twin");
        fs.copy((file, 0), (file, 6), 3).unwrap();
        assert_after_crash("grep -x onetwoone dir/file");
        fs.deallocate(file, 0, 3).unwrap();
        assert_after_crash("test $(tr -d '\\0' <dir/file) = twoone");
        fs.set_xattr(file, b"a", b"b", XattrMode::Create).unwrap();
        assert_after_crash("getfattr -n user.a dir/file");
    }

    fn files_are_cloned_on_xfs_and_btrfs() {
        for recipe in [XFS, BTRFS] {
            let mounted = Mounted::new(recipe);
            let fs = mounted.dirs("mnt").start();
            let (from, to) = (fs.put("from", b"data"), fs.put("to", b""));
            assert_eq!(fs.clone_file(from, to), Ok(()));
        }
    }

    fn a_flush_on_ext4_leaves_other_data_alone() { flushes_leave_other_data_alone(EXT4) }
    fn a_flush_on_ext4_with_fast_commits_leaves_other_data_alone() { flushes_leave_other_data_alone(EXT4_FAST_COMMIT) }
    fn a_flush_on_xfs_leaves_other_data_alone() { flushes_leave_other_data_alone(XFS) }
    fn a_flush_on_btrfs_leaves_other_data_alone() { flushes_leave_other_data_alone(BTRFS) }

    fn failed_write_back_is_never_a_success() {
        for is_seen_by_a_local_process in [false, true] {
            // The image is sparse, and larger than the tmpfs that holds it.
            let mounted = Mounted::new(Recipe {
                make: "mkdir small; mount -t tmpfs -o size=16M tmpfs small; truncate -s 64M small/image
                       mkfs.ext4 -q -O ^has_journal small/image",
                mount: "mount -o loop small/image mnt",
            });
            let fs = mounted.dirs("mnt").start();
            let file = fs.put("file", b"");
            mounted.sh("cat /dev/zero >small/rest || true");
            assert_eq!(fs.write(file, 0, &vec![1; 4 << 20]), Ok(4 << 20));
            if is_seen_by_a_local_process {
                mounted.sh("! sync mnt/file");
            }
            // The background flush may have been the one to fail.
            let committed = fs.commit(file);
            assert_ne!(fs.fs.write_epoch(), 0, "{committed:?}");
        }
    }

    fn root_makes_files_as_the_caller() {
        as_caller(|mounted, mut fs| {
            mounted.sh("mkdir -m 2777 mnt/shared; chgrp 50 mnt/shared; mkdir -m 1777 mnt/tmp; touch mnt/tmp/root");
            let make = |path, new, set| {
                let file = fs.create(path, new, set)?.attributes;
                Ok((file.uid, file.gid, file.mode))
            };
            assert_eq!(make("a", NewFile::Regular, mode(0o666)), Ok((7, 8, 0o666)));
            assert_eq!(make("b", NewFile::Fifo, owner(Some(0), Some(9))), Ok((7, 9, 0o644)));
            assert_eq!(make("shared/c", NewFile::Directory, mode(0o777)), Ok((7, 50, 0o2777)));
            let null = NewFile::CharDevice(Device { major: 1, minor: 3 });
            assert_eq!(make("null", null, mode(0o666)), Err(Error::NotPermitted));
            assert_eq!(fs.remove("tmp/root"), Err(Error::NotPermitted));
            for gift in [owner(Some(6), None), owner(None, Some(50))] {
                assert_eq!(fs.set(fs.id("a"), gift), Err(Error::NotPermitted));
            }

            fs.cx = caller(u32::MAX, 8, &[]);
            assert_eq!(fs.remove("tmp/root"), Err(Error::AccessDenied));
            fs.cx = caller(0, 0, &[]);
            let device = fs.create("null", null, mode(0o666)).unwrap();
            assert_eq!(device.attributes.device, Device { major: 1, minor: 3 });
            assert_eq!(fs.write(device.id, 0, b"x"), Err(Error::Invalid));
        });
    }

    fn a_file_is_copied_between_file_systems_but_not_cloned() {
        let mounted = Mounted::new(TMPFS);
        mounted.sh("cd mnt; mkdir other; mount -t ramfs none other; echo data >other/from");
        let fs = mounted.dirs("mnt").start();
        let from = fs.id("other/from");
        let to = fs.put("to", b"");
        assert_eq!(fs.clone_file(from, to), Err(Error::CrossDevice));
        assert_eq!(fs.copy((from, 1), (to, 0), 9), Ok(4));
        assert_eq!(fs.text(to).unwrap(), "ata\n");
        assert!(fs.watch(from).is_none());
        assert!(!fs.call(from, |cx, file| fs.fs.limits(cx, file).wait()).unwrap().has_xattrs);
    }

    fn callers_stay_out_of_reserved_blocks() {
        as_caller(|_, mut fs| {
            let file = fs.put("file", b"");
            let chunk = vec![1; 1 << 18];
            let append = |fs: &Driver<_>| fs.write(file, fs.stat(file)?.size, &chunk);
            assert_eq!(std::iter::repeat_with(|| append(&fs)).find_map(Result::err), Some(Error::NoSpace));
            fs.cx = caller(0, 0, &[]);
            assert_eq!(append(&fs), Ok(chunk.len()));
        });
    }

    fn root_needs_no_dac_read_search() {
        let mounted = Mounted::new(EXT4);
        let dirs = mounted.dirs("mnt");
        dirs.put("dir/file", "data");
        chmod(&dirs.path("dir"), 0);
        let file = dirs.start().id("dir/file");
        dirs.lose_index();
        common::as_user(0, || {
            let mut sets = capabilities(None).unwrap();
            sets.permitted -= CapabilitySet::DAC_READ_SEARCH;
            sets.effective = sets.permitted;
            set_capabilities(None, sets).unwrap();
            let mut fs = dirs.start();
            assert_eq!((fs.text(file).unwrap(), fs.fs.searches()), ("data".into(), 1));
            fs.cx = caller(NOBODY, NOBODY, &[]);
            assert_eq!(fs.stat(fs.put("mine", b"x")).unwrap().uid, NOBODY);
        });
    }
}
