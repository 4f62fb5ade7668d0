//! Exports that want more descriptors than there are. The limit is the process's, so these tests
//! have a program of their own, and take turns.

#[path = "../back_ends/common/mod.rs"]
#[allow(unused, reason = "these tests need only a part of it")]
mod common;

use std::fs::File;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use common::features::READ;
use common::{ExportDirs, Wait, mode};
use flitfs_fs::{CallResources, Error, FileSystem, LockKind, Name, NewFile};
use flitfs_runtime::{EventLoops, Pool, descriptors};
use flitfs_test_support::wait_until;
use parking_lot::{Mutex, MutexGuard};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tempfile::TempDir;
use tokio::time::timeout;

fn take_turn() -> (TempDir, MutexGuard<'static, ()>) {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock();
    let limit = Rlimit {
        current: Some(1024),
        ..getrlimit(Resource::Nofile)
    };
    setrlimit(Resource::Nofile, limit).unwrap();
    // Jobs may still be closing the files of the test before.
    wait_until(|| descriptors().used() == 0);
    (tempfile::tempdir_in("/dev/shm").unwrap(), turn)
}

#[test]
fn twelve_busy_exports_never_run_out_of_descriptors() {
    let (base, _turn) = take_turn();
    let exports: Vec<_> = (0..12)
        .map(|n| ExportDirs::new(&base.path().join(n.to_string())).start())
        .collect();
    thread::scope(|scope| {
        for fs in &exports {
            for dir in ["a", "b", "c"] {
                scope.spawn(move || {
                    let dir = fs.node(fs.mkdir(dir));
                    let cx = &fs.cx;
                    for name in (0..100).map(|n| n.to_string()) {
                        let name = Name::new(&name).unwrap();
                        let set = mode(0o644);
                        let made = fs.fs.create(cx, &dir, name, NewFile::Regular, &set).wait();
                        let id = made.unwrap().id;
                        assert_eq!(fs.write(id, 0, b"data"), Ok(4));
                        assert_eq!(fs.text(id).unwrap(), "data");
                    }
                });
            }
        }
    });
    assert!(exports.iter().all(|fs| fs.fs.searches() == 0));
}

#[test]
fn an_export_with_too_many_opens_refuses_more_and_leaves_room_for_others() {
    let (base, _turn) = take_turn();
    let [greedy, other] = ["a", "b"].map(|name| ExportDirs::new(&base.path().join(name)).start());
    let id = greedy.put("file", b"data");
    greedy.commit(id).unwrap();
    let (root, file) = (greedy.node(greedy.id("")), greedy.node(id));
    let pool = Pool::default();
    let resources = CallResources::new(&pool);
    let prepared = greedy.cx.with_resources(&resources);
    greedy.fs.prepare_open(&prepared, &root).wait().unwrap();

    let opens: Vec<_> = std::iter::from_fn(|| greedy.open(id, READ).ok()).collect();
    assert!((350..420).contains(&opens.len()), "{}", opens.len());
    let holder = || {
        greedy
            .fs
            .lock_holder(&greedy.cx, &file, LockKind::Shared)
            .wait()
    };
    let mut holders = Vec::new();
    let refusal = loop {
        match holder() {
            Ok(holder) => holders.push(holder),
            Err(error) => break error,
        }
    };
    assert_eq!(refusal, Error::TooManyOpenFiles);
    assert_eq!(greedy.open(id, READ).err(), Some(Error::TooManyOpenFiles));
    assert!(greedy.watch(id).is_none());

    // The reservation of `prepare_open` survives a failed open, and a successful open uses it up.
    let open_prepared = || greedy.fs.open(&prepared, &file, READ).wait();
    let taken: Vec<_> = std::iter::from_fn(|| File::open("/").ok()).collect();
    assert_eq!(open_prepared().err(), Some(Error::TryLater));
    drop(taken);
    holders.extend(std::iter::from_fn(|| holder().ok()));
    let open = open_prepared().unwrap().unwrap();
    assert_eq!(open_prepared().err(), Some(Error::TooManyOpenFiles));
    open.close().wait();
    greedy.mkdir("dir");
    other.open(other.put("file", b""), READ).unwrap();

    greedy.remove("file").unwrap();
    for open in opens {
        let (file, _) = open.resolve(&greedy.cx, READ).wait().unwrap();
        assert_eq!(
            greedy.fs.read(&greedy.cx, &file, 0, 9).wait().unwrap(),
            "data"
        );
        open.close().wait();
    }
    greedy.open(greedy.put("new", b""), READ).unwrap();
}

#[test]
fn a_call_waits_for_the_descriptors_that_other_calls_hold() {
    let (base, _turn) = take_turn();
    let dirs = ExportDirs::new(base.path());
    (0..1000).for_each(|n| dirs.put(&n.to_string(), ""));
    let fs = dirs.start();
    let ids: Vec<_> = (0..1000).map(|n| fs.id(&n.to_string())).collect();
    let loops = EventLoops::start(1).unwrap();
    let calls = loops.handles()[0].spawn(async move {
        let mut held = Vec::new();
        let mut waits = 0;
        for id in ids {
            let mut resolving = pin!(fs.fs.resolve(&fs.cx, &id));
            let resolved = match timeout(Duration::from_millis(50), &mut resolving).await {
                Ok(resolved) => resolved,
                Err(_) => {
                    held.clear();
                    waits += 1;
                    resolving.await
                }
            };
            held.push(resolved.unwrap());
        }
        waits
    });
    assert!(calls.wait().unwrap() > 0);
}

/// The program around the server may take descriptors that no budget knows of.
#[test]
fn a_create_that_is_short_of_descriptors_does_all_or_nothing() {
    let (base, _turn) = take_turn();
    let dirs = ExportDirs::new(base.path());
    let fs = dirs.start();
    let root = fs.node(fs.id(""));
    let mut outcomes = Vec::new();
    for (new, spare) in [
        (NewFile::Regular, 0),
        (NewFile::Regular, 1),
        (NewFile::Regular, 2),
        (NewFile::Directory, 0),
        (NewFile::Directory, 1),
    ] {
        let name = format!("{new:?}-{spare}");
        let mut taken: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        taken.truncate(taken.len() - spare);
        let made = fs
            .fs
            .create(&fs.cx, &root, Name::new(&name).unwrap(), new, &mode(0o700))
            .wait();
        outcomes.push((made.err(), dirs.path(&name).exists()));
    }
    let (refused, made) = ((Some(Error::TryLater), false), (None, true));
    assert_eq!(outcomes, [refused, refused, made, refused, made]);
}

/// A thread of the program takes the last descriptor just after a directory is made, and keeps it
/// for a while. The thread may lose that race, so the test tries many times.
#[test]
fn a_create_that_loses_its_descriptor_half_way_waits_for_another() {
    let (base, _turn) = take_turn();
    let dirs = ExportDirs::new(base.path());
    let fs = dirs.start();
    let root = fs.node(fs.id(""));
    let mut taken: Vec<_> = std::iter::from_fn(|| File::open("/").ok()).collect();
    for name in (0..200).map(|n| n.to_string()) {
        taken.pop();
        let path = dirs.path(&name);
        let is_answered = AtomicBool::new(false);
        let take_the_last = || {
            while !is_answered.load(SeqCst) {
                if let Ok(_last) = File::open("/")
                    && path.exists()
                {
                    // The back end's thread meanwhile retries in real time.
                    thread::sleep(Duration::from_millis(600));
                    return true;
                }
            }
            false
        };
        let name = Name::new(&name).unwrap();
        let set = mode(0o700);
        let mkdir = || fs.fs.create(&fs.cx, &root, name, NewFile::Directory, &set);
        let (made, was_taken) = thread::scope(|scope| {
            let taker = scope.spawn(take_the_last);
            let made = mkdir().wait();
            is_answered.store(true, SeqCst);
            (made, taker.join().unwrap())
        });
        assert_eq!(made.is_ok(), path.exists(), "{made:?}");
        if made.is_err() {
            taken.extend(File::open("/"));
        } else if was_taken {
            break;
        }
    }
}

#[test]
fn a_change_to_a_directory_on_disk_that_is_short_of_descriptors_does_all_or_nothing() {
    let (_, _turn) = take_turn();
    let base = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let dirs = ExportDirs::new(base.path());
    let fs = dirs.start();
    let (root, dir) = (fs.node(fs.id("")), fs.node(fs.mkdir("dir")));
    let file = fs.node(fs.put("file", b""));
    let cx = &fs.cx;
    let to = Name::new("new").unwrap();
    let set = mode(0o700);
    let create = |new| fs.fs.create(cx, &dir, to, new, &set).wait().map(drop);
    let from = Name::new("file").unwrap();
    let changes: [&dyn Fn() -> Result<(), Error>; 7] = [
        &|| create(NewFile::Regular),
        &|| create(NewFile::Exclusive([1; 8])),
        &|| create(NewFile::Directory),
        &|| create(NewFile::Symlink(b"target")),
        &|| create(NewFile::Fifo),
        &|| fs.fs.link(cx, &file, &dir, to).wait(),
        &|| fs.fs.rename(cx, &root, from, &dir, to).wait(),
    ];
    for (number, change) in changes.into_iter().enumerate() {
        let mut taken: Vec<_> = std::iter::from_fn(|| File::open("/").ok()).collect();
        let is_made = || dirs.path("dir/new").symlink_metadata().is_ok();
        while let Err(error) = change() {
            assert_eq!((error, is_made()), (Error::TryLater, false), "{number}");
            taken.pop();
        }
        dirs.rename("dir/new", &number.to_string());
    }
}
