//! What the ids of a local directory must survive, on any file system.

use std::fs;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use flitfs_fs::{Error, FileSystem, NewFile, SetAttributes};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

pub(crate) use super::local_processes::*;
use super::{ExportDirs, mode, size};

/// Gives the name of every case to the macro `$then`.
macro_rules! handle_cases {
    ($then:ident) => {
        $then!(
            ids_resolve_after_a_restart_without_a_search,
            local_renames_are_followed,
            an_id_stays_valid_when_one_hard_link_is_removed,
            lost_or_damaged_index_costs_only_time,
            reused_inode_is_another_file,
            deleted_files_share_a_search,
            moving_directory_is_never_stale,
            local_changes_show_at_once,
            a_file_moved_out_of_the_export_is_stale,
            owner_writes_whatever_the_mode,
            an_exclusive_create_makes_the_file_and_its_verifier_at_once,
            owners_and_processes_lock_each_other_out,
            a_local_writer_waits_for_the_watch,
            a_lock_holders_watch_reports_local_opens_but_not_the_back_ends,
            a_watch_reports_changes_that_break_no_lease,
            a_write_to_a_watched_file_fails_with_try_later_instead_of_blocking,
            a_closed_file_can_be_run_and_watched
        );
    };
}

pub(crate) fn ids_resolve_after_a_restart_without_a_search(dirs: &ExportDirs) {
    let fs = dirs.start();
    let root = fs.id("");
    let dir = fs.mkdir("a");
    fs.mkdir("a/b");
    let file = fs.put("a/b/file", b"data");
    let before = fs.stat(file).unwrap();
    fs.rename("a/b", "c").unwrap();
    drop(fs);

    let fs = dirs.start();
    assert_eq!(fs.stat(file), Ok(before));
    assert_eq!((fs.parent(dir), fs.id("c/file")), (Ok(root), file));
    assert_eq!(fs.fs.searches(), 0);
}

pub(crate) fn local_renames_are_followed(dirs: &ExportDirs) {
    dirs.put("a/b/file", "data");
    dirs.put("other/x", "");
    let fs = dirs.start();
    let (dir, file) = (fs.id("a/b"), fs.id("a/b/file"));
    dirs.rename("a/b", "other/b");
    assert_eq!(fs.parent(dir), Ok(fs.id("other")));
    assert_eq!(fs.id("other/b/file"), file);
    drop(fs);

    dirs.rename("other/b/file", "other/b/file.1");
    dirs.put("other/b/file", "impostor");
    let fs = dirs.start();
    assert_eq!(fs.text(file).unwrap(), "data");
    assert_eq!(fs.fs.searches(), 0, "it stayed in its directory");
    drop(fs);

    dirs.rename("other/b/file.1", "a/far");
    assert_eq!(dirs.start().text(file).unwrap(), "data");
}

pub(crate) fn an_id_stays_valid_when_one_hard_link_is_removed(dirs: &ExportDirs) {
    dirs.put("a/first", "data");
    let fs = dirs.start();
    let file = fs.id("a/first");
    fs::hard_link(dirs.path("a/first"), dirs.path("second")).unwrap();
    fs.remove("a/first").unwrap();
    assert_eq!(fs.text(file).unwrap(), "data");

    fs::hard_link(dirs.path("second"), dirs.path("a/third")).unwrap();
    fs::remove_file(dirs.path("second")).unwrap();
    assert_eq!(fs.text(file).unwrap(), "data");
    drop(fs);
    assert_eq!(dirs.start().text(file).unwrap(), "data");
}

pub(crate) fn lost_or_damaged_index_costs_only_time(dirs: &ExportDirs) {
    dirs.put("a/b/file", "data");
    let file = dirs.start().id("a/b/file");
    dirs.lose_index();
    assert_eq!(dirs.start().text(file).unwrap(), "data");

    let mut noise = vec![0; 10_000];
    fastrand::Rng::with_seed(2).fill(&mut noise);
    fs::write(dirs.state.join("index"), noise).unwrap();
    let fs = dirs.start();
    assert_eq!(
        (fs.text(file).unwrap(), fs.id("a/b/file")),
        ("data".into(), file)
    );
    drop(fs);

    let fs = dirs.start();
    assert_eq!(
        (fs.text(file).unwrap(), fs.fs.searches()),
        ("data".into(), 0)
    );
}

pub(crate) fn reused_inode_is_another_file(dirs: &ExportDirs) {
    let mut ids = Vec::new();
    for round in 0..4 {
        _ = fs::remove_file(dirs.path("file"));
        dirs.put("file", &round.to_string());
        ids.push(dirs.start().id("file"));
    }
    let fs = dirs.start();
    assert_eq!(fs.text(ids.pop().unwrap()).unwrap(), "3");
    assert!(ids.iter().all(|&id| fs.text(id) == Err(Error::Stale)));
}

pub(crate) fn deleted_files_share_a_search(dirs: &ExportDirs) {
    let paths: Vec<_> = (0..40).map(|n| format!("dir/{}/{n}", n % 7)).collect();
    paths.iter().for_each(|path| dirs.put(path, ""));
    let fs = dirs.start();
    let ids: Vec<_> = paths.iter().map(|path| fs.id(path)).collect();
    fs.remove(&paths[0]).unwrap();
    assert_eq!((fs.stat(ids[0]), fs.fs.searches()), (Err(Error::Stale), 0));
    drop(fs);

    fs::remove_dir_all(dirs.path("dir")).unwrap();
    let fs = dirs.start();
    assert!(ids.iter().all(|&id| fs.stat(id) == Err(Error::Stale)));
    // One search is trusted for a second at least, which a slow machine may outlast.
    assert!(fs.fs.searches() < 10, "{} searches", fs.fs.searches());

    // A file that is newer than the search is not taken for deleted.
    let late = fs.put("late", b"data");
    fs.mkdir("elsewhere");
    fs::hard_link(dirs.path("late"), dirs.path("elsewhere/late")).unwrap();
    fs.remove("late").unwrap();
    assert_eq!(fs.text(late).unwrap(), "data");
}

pub(crate) fn moving_directory_is_never_stale(dirs: &ExportDirs) {
    dirs.put("a/moving/file", "data");
    (0..4).for_each(|n| dirs.put(&format!("b/{n}/x"), ""));
    let file = dirs.start().id("a/moving/file");
    let is_done = AtomicBool::new(false);
    let results: Vec<_> = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                for (from, to) in [("a/moving", "b/moving"), ("b/moving", "a/moving")] {
                    dirs.rename(from, to);
                    // Without a pause, no search could ever finish between two renames.
                    std::thread::sleep(Duration::from_millis(1));
                }
            }
        });
        let attempts = (0..4).map(|_| {
            dirs.lose_index();
            dirs.start().text(file)
        });
        let results = attempts.collect();
        is_done.store(true, Relaxed);
        results
    });
    assert_eq!(results, vec![Ok("data".to_owned()); 4]);
}

pub(crate) fn local_changes_show_at_once(dirs: &ExportDirs) {
    dirs.put("dir/file", "old");
    let fs = dirs.start();
    let (dir, file) = (fs.id("dir"), fs.id("dir/file"));
    assert_eq!(fs.text(file).unwrap(), "old");
    assert_eq!(fs.names("dir"), ["file"]);
    dirs.put("dir/file", "newer");
    dirs.put("dir/more", "");
    assert_eq!(fs.text(file).unwrap(), "newer");
    assert_eq!(fs.names("dir"), ["file", "more"]);
    fs::remove_dir_all(dirs.path("dir")).unwrap();
    assert_eq!([fs.stat(file), fs.stat(dir)], [Err(Error::Stale); 2]);
}

pub(crate) fn a_file_moved_out_of_the_export_is_stale(dirs: &ExportDirs) {
    dirs.put("dir/inner/file", "data");
    let fs = dirs.start();
    let ids = ["dir", "dir/inner", "dir/inner/file"].map(|path| fs.id(path));
    assert_eq!(fs.text(ids[2]).unwrap(), "data");
    // A sibling whose name begins with the export's is outside too.
    dirs.rename("dir", "../export-not");
    assert_eq!([fs.stat(ids[0]), fs.stat(ids[1])], [Err(Error::Stale); 2]);
    // The back end trusts for 10 ms that an open file is still inside the export.
    std::thread::sleep(Duration::from_millis(11));
    assert_eq!(fs.text(ids[2]), Err(Error::Stale));
    drop(fs);

    let fs = dirs.start();
    assert_eq!(ids.map(|id| fs.stat(id)), [Err(Error::Stale); 3]);
    dirs.rename("../export-not", "dir");
    assert_eq!(fs.text(ids[2]).unwrap(), "data");
}

pub(crate) fn owner_writes_whatever_the_mode(dirs: &ExportDirs) {
    for bits in [0o444, 0o200, 0] {
        let fs = dirs.start();
        let made = fs.create(&bits.to_string(), NewFile::Regular, mode(bits));
        let id = made.unwrap().id;
        assert_eq!(fs.write(id, 0, b"before"), Ok(6));
        drop(fs);

        assert_eq!(dirs.start().commit(id), Ok(()));
        assert_eq!(dirs.start().write(id, 6, b" and after"), Ok(10));
        assert_eq!(dirs.start().set(id, size(12)).unwrap().mode, bits);
        let fs = dirs.start();
        assert_eq!(fs.text(id).unwrap(), "before and a");
        assert_eq!((fs.stat(id).unwrap().mode, fs.fs.write_epoch()), (bits, 0));
    }
}

pub(crate) fn an_exclusive_create_makes_the_file_and_its_verifier_at_once(dirs: &ExportDirs) {
    let watcher = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).unwrap();
    let changes = WatchFlags::CREATE | WatchFlags::ATTRIB | WatchFlags::MODIFY;
    inotify::add_watch(&watcher, &dirs.export, changes).unwrap();
    let new = NewFile::Exclusive([7; 8]);
    let create = |fs: &super::Driver<_>| fs.create("file", new, SetAttributes::default());
    let made = create(&dirs.start()).unwrap();
    let fs = dirs.start();
    assert_eq!((create(&fs), fs.id("file")), (Ok(made), made.id));
    assert_eq!(fs.write(made.id, 0, b"x"), Ok(1));

    let mut buffer = [MaybeUninit::uninit(); 1024];
    let mut reader = inotify::Reader::new(&watcher, &mut buffer);
    let mut seen = Vec::new();
    while let Ok(event) = reader.next() {
        seen.extend((event.file_name() == Some(c"file")).then(|| event.events()));
    }
    assert_eq!(seen, [ReadFlags::CREATE, ReadFlags::MODIFY]);
}
