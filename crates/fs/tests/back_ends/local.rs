//! The local back end on the temporary directory's file system. As root, each test runs twice.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::task::Poll;

use flitfs_fs::{
    Context, Error, FileId, FileSystem, FileType, LocalFs, Name, NewFile, SetAttributes, SetTime,
    StateDir, Timestamp,
};
use flitfs_test_support::{Checked, eventually, open_files, set_acl, wait_until};

use crate::common::{self, Driver, ExportDirs, Wait, chmod, mode, on_disk, size};

macro_rules! tests {
    ($($case:ident),*) => {$(
        #[test]
        fn $case() {
            on_disk(common::handles::$case);
        }
    )*};
}
handle_cases!(tests);

#[test]
fn listing_by_snapshot_outlives_changes() {
    common::with_each_user(Path::new("/dev/shm"), |dirs| {
        common::behaviour::cookies_stay_valid_while_a_directory_changes(&dirs.start());
    });
}

#[test]
fn one_scan_of_a_directory_indexes_every_file_renamed_in_it() {
    let base = common::open_tempdir(&std::env::temp_dir());
    common::unprivileged(|| {
        let dirs = ExportDirs::new(base.path());
        let names: Vec<_> = (10..30).map(|n| format!("old-{n}")).collect();
        names.iter().for_each(|name| dirs.put(name, ""));
        let file = dirs.start().id(&names[0]);
        let renamed = |name: &String| name.replace("old", "new");
        names.iter().for_each(|it| dirs.rename(it, &renamed(it)));
        dirs.start().stat(file).unwrap();
        let index = fs::read(dirs.state.join("index")).unwrap();
        let index = String::from_utf8_lossy(&index);
        assert!(names.iter().all(|name| index.contains(&renamed(name))));
    });
}

#[test]
fn ids_stay_valid_when_the_export_is_renamed() {
    on_disk(|dirs| {
        dirs.put("dir/file", "data");
        let fs = dirs.start();
        let (dir, file) = (fs.id("dir"), fs.id("dir/file"));
        fs::rename(&dirs.export, dirs.base.join("moved")).unwrap();
        assert_eq!(fs.parent(dir), Ok(fs.id("")));
        drop(fs);
        let dirs = ExportDirs {
            export: dirs.base.join("moved"),
            ..ExportDirs::new(&dirs.base)
        };
        assert_eq!(dirs.start().text(file).unwrap(), "data");
    });
}

#[test]
fn the_index_leads_to_any_depth() {
    on_disk(|dirs| {
        let fs = dirs.start();
        let name = Name::new(b"d").unwrap();
        let make = |cx: &Context, dir: &_| {
            fs.fs
                .create(cx, dir, name, NewFile::Directory, &mode(0o700))
                .wait()
        };
        let deepest = (0..220).fold(fs.id(""), |dir, _| fs.call(dir, make).unwrap().id);
        drop(fs);
        let fs = dirs.start();
        assert_eq!(
            (fs.stat(deepest).unwrap().mode, fs.fs.searches()),
            (0o700, 0)
        );
    });
}

#[test]
fn paths_may_be_longer_than_the_kernel_reports() {
    on_disk(|dirs| {
        let fs = dirs.start();
        let name = "d".repeat(200);
        let name = Name::new(&name).unwrap();
        let deepest = (0..40).fold(fs.id(""), |dir, _| {
            let make = |cx: &Context, dir: &_| {
                fs.fs
                    .create(cx, dir, name, NewFile::Directory, &mode(0o700))
                    .wait()
            };
            fs.call(dir, make).unwrap().id
        });
        assert!(fs.parent(deepest).is_ok() && fs.fs.searches() == 0);
        drop(fs);
        dirs.lose_index();
        assert_eq!(dirs.start().stat(deepest).unwrap().mode, 0o700);
    });
}

#[test]
fn name_that_looks_deleted_is_served() {
    on_disk(|dirs| {
        dirs.put("dir (deleted)/file", "data");
        let fs = dirs.start();
        assert_eq!(fs.text(fs.id("dir (deleted)/file")).unwrap(), "data");
    });
}

#[test]
fn symlinks_are_never_followed() {
    on_disk(|dirs| {
        dirs.put("../outside/secret", "secret");
        dirs.put("dir/secret", "inside");
        symlink("../outside/secret", dirs.path("link")).unwrap();
        let outside = || {
            let it = fs::metadata(dirs.base.join("outside/secret")).unwrap();
            (it.mode(), it.len(), it.mtime(), it.nlink())
        };
        let before = outside();

        let fs = dirs.start();
        let (link, inside) = (fs.id("link"), fs.id("dir/secret"));
        let set = SetAttributes {
            mtime: Some(SetTime::To(Timestamp::default())),
            ..mode(0)
        };
        assert_eq!(fs.set(link, set).unwrap().mtime.seconds, 0);
        assert_eq!(fs.set(link, size(0)), Err(Error::Invalid));
        assert_eq!(
            fs.create("link", NewFile::Regular, size(1)),
            Err(Error::Exists)
        );
        fs.link(link, "twin").unwrap();
        assert_eq!(
            fs.lookup("twin").unwrap().attributes.file_type,
            FileType::Symlink
        );
        assert_eq!(outside(), before);
        drop(fs);

        // The index still says dir/secret.
        dirs.rename("dir", "../gone");
        symlink("../outside", dirs.path("dir")).unwrap();
        let fs = dirs.start();
        assert_eq!(fs.text(inside), Err(Error::Stale));
        assert_eq!(fs.lookup("dir/secret"), Err(Error::NotDirectory));
    });
}

#[test]
fn ids_from_elsewhere_are_stale() {
    on_disk(|dirs| {
        let other = ExportDirs::new(&dirs.base.join("other"));
        other.put("file", "secret");
        let fs = dirs.start();
        let other = other.start();
        let root = fs.id("");
        let cut = |len| FileId::new(&root.as_bytes()[..len]).unwrap();
        for id in [other.id(""), other.id("file"), cut(0), cut(10), cut(12)] {
            assert_eq!(fs.stat(id), Err(Error::Stale), "{id:?}");
        }
    });
}

#[test]
fn state_in_the_export_is_out_of_reach() {
    on_disk(|dirs| {
        dirs.put("real/deep/other", "");
        symlink("real", dirs.path("alias")).unwrap();
        let dirs = ExportDirs {
            state: dirs.path("alias/deep/state"),
            ..ExportDirs::new(&dirs.base)
        };
        let fs = dirs.start();
        let file = fs.put("file", b"");
        let dir = fs.mkdir("dir");
        fs::hard_link(dirs.state.join("key"), dirs.path("key")).unwrap();
        assert_eq!(fs.names("real/deep"), ["other"]);
        for (index, refused) in [
            fs.lookup("real/deep/state").err(),
            fs.lookup("key").err(),
            fs.rmdir("real/deep/state").err(),
            fs.rename("real/deep/state", "x").err(),
            fs.rename("dir", "real/deep/state").err(),
            fs.rename("real/deep", "x").err(),
            fs.rename("real", "x").err(),
            fs.rename("file", "alias").err(),
            fs.remove("alias").err(),
            // Nor may a client plant a state for the next start.
            fs.create(".flitfs", NewFile::Directory, mode(0o700)).err(),
            fs.rename("dir", ".flitfs").err(),
            fs.link(file, ".flitfs").err(),
        ]
        .into_iter()
        .enumerate()
        {
            assert_eq!(refused, Some(Error::AccessDenied), "attempt {index}");
        }
        dirs.rename("dir", "real/deep/state/dir");
        assert_eq!(fs.stat(dir), Err(Error::Stale));
    });
}

#[test]
fn a_cached_read_needs_no_job() {
    for parent in [std::env::temp_dir(), "/dev/shm".into()] {
        // Jobs do all the work on overlayfs, as in a container.
        if rustix::fs::statfs(&parent).unwrap().f_type == libc::OVERLAYFS_SUPER_MAGIC {
            continue;
        }
        common::with_each_user(&parent, |dirs| {
            dirs.put("file", "data");
            let fs = dirs.start();
            let id = fs.id("file");
            let cx = &fs.cx;
            // Only a job opens a file, or sets its atime.
            eventually(|| {
                fs.text(id).unwrap();
                fs.fs.sendfile_source(cx, &fs.node(id), 0, 4).wait()
            });
            let Poll::Ready(Ok((file, attributes))) = fs.fs.resolve(cx, &id).poll_once() else {
                panic!("the file is cached");
            };
            assert_eq!(
                fs.fs.attributes(cx, &file).poll_once(),
                Poll::Ready(Ok(attributes))
            );
            assert_eq!(
                fs.fs.read(cx, &file, 1, 9).poll_once(),
                Poll::Ready(Ok("ata".into()))
            );
            assert!(
                fs.fs
                    .sendfile_source(cx, &fs.node(fs.id("")), 0, 4)
                    .wait()
                    .is_none()
            );
        });
    }
}

#[test]
fn the_event_loop_is_not_left_to_close_a_deleted_sendfile_source() {
    common::with_each_user(Path::new("/dev/shm"), |dirs| {
        let fs = dirs.start();
        let source = fs
            .fs
            .sendfile_source(&fs.cx, &fs.node(fs.put("file", b"data")), 0, 4)
            .wait()
            .unwrap();
        fs.remove("file").unwrap();
        assert_eq!(Arc::strong_count(&source), 2);
        let file = Arc::downgrade(&source);
        drop(source);
        wait_until(|| file.strong_count() == 0);
    });
}

#[test]
fn cached_descriptors_are_bounded_and_closed_once_their_files_are_deleted() {
    on_disk(|dirs| {
        let dir = dirs.path("dir");
        let open = || open_files().filter(|path| path.starts_with(&dir)).count();
        let paths: Vec<_> = (0..300).map(|n| format!("dir/{n}")).collect();
        paths.iter().for_each(|path| dirs.put(path, ""));
        let fs = dirs.start();
        for path in &paths {
            assert_eq!(fs.write(fs.id(path), 0, b"x"), Ok(1));
        }
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        assert!((1..=limit.current.unwrap() as usize / 2).contains(&open()));

        fs::remove_dir_all(dirs.path("dir")).unwrap();
        wait_until(|| open() == 0);
    });
}

#[test]
fn an_owner_override_that_a_crash_interrupted_is_undone() {
    on_disk(|dirs| {
        dirs.put("file", "");
        let file = dirs.start().id("file");
        let crash = |mode_on_disk| {
            chmod(&dirs.path("file"), mode_on_disk);
            let record = [&0o444_u16.to_be_bytes(), file.as_bytes()].concat();
            fs::write(dirs.state.join("undo"), record).unwrap();
            dirs.start().stat(file).unwrap().mode
        };
        assert_eq!(crash(0o644), 0o444);
        assert_eq!(crash(0o640), 0o640, "someone has set it since");
    });
}

#[test]
fn a_failed_owner_override_leaves_nothing_to_undo() {
    let base = common::open_tempdir(&std::env::temp_dir());
    common::unprivileged(|| {
        let dirs = ExportDirs::new(base.path());
        // A program that is running cannot be opened for writing, whatever its mode. Another
        // process copies it, as a child of this one could inherit the descriptor and keep it from
        // running.
        let program = dirs.path("cat");
        Command::new("cp").arg("/bin/cat").arg(&program).succeeds();
        chmod(&program, 0o555);
        let running = Command::new(&program).stdin(Stdio::piped()).spawn();
        let fs = dirs.start();
        let file = fs.id("cat");
        assert_eq!(fs.write(file, 0, b"x"), Err(Error::AccessDenied));
        assert_eq!(fs.stat(file).unwrap().mode, 0o555);
        running.unwrap().wait().unwrap();
        drop(fs);

        chmod(&program, 0o755);
        assert_eq!(dirs.start().stat(file).unwrap().mode, 0o755);
    });
}

#[test]
fn a_read_only_server_never_changes_a_mode_to_open_a_file() {
    let base = common::open_tempdir(&std::env::temp_dir());
    common::unprivileged(|| {
        let dirs = ExportDirs::new(base.path());
        dirs.put("file", "data");
        chmod(&dirs.path("file"), 0o200);
        let state = StateDir::open(&dirs.export, Some(&dirs.state), false).unwrap();
        let fs = Driver::new(LocalFs::open(&dirs.export, state).unwrap());
        let file = fs.lookup("file").unwrap();
        assert_eq!(fs.text(file.id), Err(Error::AccessDenied));
        assert_eq!(fs.stat(file.id), Ok(file.attributes));
    });
}

#[test]
fn acl_limits_what_the_mode_bits_grant() {
    on_disk(|dirs| {
        dirs.put("file", "data");
        let mut fs = dirs.start();
        let file = fs.lookup("file").unwrap();
        fs.cx = common::caller(7, 8, &[]);
        assert_eq!(fs.write(file.id, 0, b"d"), Ok(1));
        set_acl(
            dirs.path("file"),
            "access",
            "u::6,u:7:4,g::0,g:8:7,m::6,o::4",
        );

        let owning_group = file.attributes.gid;
        for (uid, gid, may_read, may_write) in [
            (7, 8, true, false),
            (9, owning_group, false, false),
            (9, 8, true, true),
            (9, 9, true, false),
        ] {
            fs.cx = common::caller(uid, gid, &[]);
            let access = fs
                .call(file.id, |cx, node| fs.fs.access(cx, node).wait())
                .unwrap();
            let done = (fs.text(file.id).is_ok(), fs.write(file.id, 0, b"d").is_ok());
            assert_eq!(done, (may_read, may_write), "{uid}:{gid}");
            assert_eq!(((access.read, access.write), access.execute), (done, false));
        }
    });
}

#[test]
fn a_create_whose_attributes_cannot_be_set_leaves_nothing() {
    let base = common::open_tempdir(&std::env::temp_dir());
    common::unprivileged(|| {
        let mut fs = ExportDirs::new(base.path()).start();
        fs.cx = common::caller(0, 0, &[]);
        let given_away = SetAttributes {
            uid: Some(0),
            ..SetAttributes::default()
        };
        let symlink = NewFile::Symlink(b"target");
        for new in [NewFile::Regular, NewFile::Directory, NewFile::Fifo, symlink] {
            let made = fs.create("new", new, given_away);
            assert_eq!(made.err(), Some(Error::NotPermitted));
            assert_eq!(fs.lookup("new").err(), Some(Error::NotFound), "{new:?}");
        }
    });
}
