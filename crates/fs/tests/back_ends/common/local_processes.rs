//! Locks, watches and opens of a local directory, beside the processes that use it directly.

use std::fs::{self, File};
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use flitfs_fs::{ByteRange, Error, FileSystem, Lock, LockKind, NewFile, Stability};
use flitfs_test_support::eventually;
use rustix::fs::{FlockOperation, fcntl_lock};
use rustix::io::Errno;

use super::features::{READ, WRITE, Watched};
use super::{ExportDirs, Wait, chmod, mode};

fn lock(kind: LockKind, first: u64, last: u64) -> Lock {
    let range = ByteRange { first, last };
    Lock { range, kind }
}

pub(crate) fn owners_and_processes_lock_each_other_out(dirs: &ExportDirs) {
    use LockKind::{Exclusive, Shared};
    let fs = dirs.start();
    let id = fs.put("file", b"");
    let holder = |kind| {
        fs.call(id, |cx, file| {
            Ok(fs.fs.lock_holder(cx, file, kind).wait()?.unwrap())
        })
    };
    let test = |lock| fs.call(id, |cx, file| fs.fs.test_lock(cx, file, lock).wait());
    let [a, b, reader] = [Exclusive, Exclusive, Shared].map(|kind| holder(kind).unwrap());
    assert!(a.can_hold(Shared) && !reader.can_hold(Exclusive));

    assert_eq!(a.lock(lock(Exclusive, 10, 19)).wait(), Ok(None));
    assert_eq!(a.test(lock(Exclusive, 0, u64::MAX)).wait(), Ok(None));
    assert_eq!(
        b.lock(lock(Shared, 19, 30)).wait(),
        Ok(Some(lock(Exclusive, 10, 19)))
    );
    assert_eq!(b.lock(lock(Shared, 20, u64::MAX)).wait(), Ok(None));
    assert_eq!(reader.lock(lock(Shared, 30, 1 << 63)).wait(), Ok(None));
    assert_eq!(a.lock(lock(Exclusive, 1 << 63, u64::MAX)).wait(), Ok(None));
    a.unlock(ByteRange { first: 0, last: 14 }).wait().unwrap();
    assert_eq!(test(lock(Shared, 0, 99)), Ok(Some(lock(Exclusive, 15, 19))));

    let local = File::options()
        .read(true)
        .write(true)
        .open(dirs.path("file"))
        .unwrap();
    let take_shared = || fcntl_lock(&local, FlockOperation::NonBlockingLockShared);
    assert_eq!(take_shared(), Err(Errno::AGAIN));
    a.close().wait();
    drop(reader);
    assert_eq!(take_shared(), Ok(()));
    assert_eq!(
        b.lock(lock(Exclusive, 0, 0)).wait(),
        Ok(Some(lock(Shared, 0, u64::MAX)))
    );
}

/// This also shows that the lease break's signal does not reach the process, which it would kill.
pub(crate) fn a_local_writer_waits_for_the_watch(dirs: &ExportDirs) {
    dirs.put("file", "old");
    dirs.put("other", "");
    let fs = dirs.start();
    let id = fs.id("file");
    let path = dirs.path("file");
    let bystander = fs.await_watch("other");
    let watched = fs.await_watch("file");
    assert_eq!(fs::read(&path).unwrap(), b"old");
    assert!(watched.1.try_recv().is_err());
    let writer = thread::spawn(move || {
        let file = File::create(path).unwrap();
        file.set_len(1).map(|()| file)
    });
    watched.await_break();
    assert_eq!(fs.text(id).unwrap(), "old");
    assert!(fs.watch(id).is_none());
    drop(watched);
    let _still_open = writer.join().unwrap().unwrap();
    assert_eq!(fs.text(id).unwrap(), "\0");
    assert!(fs.watch(id).is_none());
    assert!(bystander.1.try_recv().is_err());
}

pub(crate) fn a_lock_holders_watch_reports_local_opens_but_not_the_back_ends(dirs: &ExportDirs) {
    let fs = dirs.start();
    let id = fs.put("file", b"uncommitted");
    let path = dirs.path("file");
    let (file, _) = fs.fs.resolve(&fs.cx, &id).wait().unwrap();
    let holder = fs.fs.lock_holder(&fs.cx, &file, LockKind::Exclusive).wait();
    let holder = holder.unwrap().unwrap();
    let watch = || {
        let (sender, receiver) = mpsc::channel();
        let on_open = Box::new(move || _ = sender.send(()));
        Some(Watched(holder.watch_opens(on_open).wait()?, receiver))
    };
    let local = File::open(&path).unwrap();
    assert!(watch().is_none());
    drop(local);

    let _open = fs.open(id, WRITE).unwrap();
    let watched = eventually(|| {
        // A READ's reply is still being sent, and takes a while, as the watch is asked for.
        fs.text(id).unwrap();
        let sending = fs.fs.sendfile_source(&fs.cx, &fs.node(id), 0, 1).wait();
        thread::spawn(move || {
            thread::sleep(Duration::from_millis(50));
            drop(sending);
        });
        watch()
    });
    assert_eq!(fs.write(id, 0, b"UN"), Ok(2));
    fs.commit(id).unwrap();
    assert!(watched.1.try_recv().is_err());

    let reader = thread::spawn(move || fs::read(path).unwrap());
    watched.await_break();
    assert_eq!(fs.write(id, 2, b"C"), Ok(1));
    drop(watched);
    assert_eq!(reader.join().unwrap(), b"UNCommitted");
}

pub(crate) fn a_watch_reports_changes_that_break_no_lease(dirs: &ExportDirs) {
    let fs = dirs.start();
    let (file, other) = (dirs.path("file"), dirs.path("other"));
    let changes: [&dyn Fn(); 5] = [
        &|| chmod(&file, 0o600),
        &|| fs::hard_link(&file, &other).unwrap(),
        &|| fs::remove_file(&file).unwrap(),
        &|| dirs.rename("file", "moved"),
        &|| dirs.rename("moved", "file"),
    ];
    for change in changes {
        dirs.put("file", "");
        let watched = fs.await_watch("file");
        change();
        watched.await_break();
    }
    let (resolved, _) = fs.fs.resolve(&fs.cx, &fs.id("file")).wait().unwrap();
    chmod(&file, 0o400);
    assert!(
        fs.fs
            .watch(&fs.cx, &resolved, Box::new(|| ()))
            .wait()
            .is_none()
    );
}

pub(crate) fn a_write_to_a_watched_file_fails_with_try_later_instead_of_blocking(
    dirs: &ExportDirs,
) {
    let fs = dirs.start();
    let id = fs.put("file", b"uncommitted");
    assert!(fs.watch(id).is_none());
    fs.commit(id).unwrap();
    let _reader = fs.open(id, READ).unwrap();
    let watched = fs.await_watch("file");
    let (file, _) = fs.fs.resolve(&fs.cx, &id).wait().unwrap();
    let write = || {
        fs.fs
            .write(&fs.cx, &file, 0, "x".into(), Stability::Unstable)
            .wait()
    };
    assert_eq!(write(), Err(Error::TryLater));
    assert_eq!(fs.open(id, WRITE).err(), Some(Error::TryLater));
    watched.await_break();
    drop(watched);
    assert_eq!(write(), Ok(1));
}

pub(crate) fn a_closed_file_can_be_run_and_watched(dirs: &ExportDirs) {
    let fs = dirs.start();
    let id = fs.create("run", NewFile::Regular, mode(0o444)).unwrap().id;
    let open = fs.open(id, WRITE).unwrap();
    let (file, _) = open.resolve(&fs.cx, WRITE).wait().unwrap();
    let written = fs
        .fs
        .write(&fs.cx, &file, 0, "#!/bin/sh\n".into(), Stability::File)
        .wait();
    assert_eq!(written, Ok(10));
    fs.fs
        .set_attributes(&fs.cx, &file, &mode(0o555))
        .wait()
        .unwrap();
    assert!(fs.watch(id).is_none());
    drop((open, file));
    // Reads keep the file in the cache.
    let run = || {
        fs.text(id)
            .ok()
            .and(Command::new(dirs.path("run")).status().ok())
    };
    assert!(eventually(run).success());
    fs.await_watch("run");
}
