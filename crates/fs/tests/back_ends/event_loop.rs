//! The local back end on a real event loop, also while a file system stalls.

mod group_commit;

use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, mpsc};

use flitfs_fs::{
    AclEntry, AclKind, AclTag, CallResources, Caller, Context, Cookie, Entry, Error, FileId,
    FileSystem, Listing, LocalFs, Lock, LockKind, Name, NewFile, PosixAcl, Result, Stability,
    StateDir, StateError,
};
use flitfs_runtime::{EventLoops, Pool};
use flitfs_test_support::{Checked, TIMEOUT, eventually, open_files, wait_until};
use rustix::process::geteuid;

use crate::common::features::WRITE;
use crate::common::mounted::{EXT4, Mounted, OVERLAY, Recipe, TMPFS};
use crate::common::{self, ExportDirs, Wait, caller, mode};

/// One event loop, and the file system that it calls.
struct Server {
    loops: EventLoops,
    fs: Arc<LocalFs>,
}

/// A call that has been started.
struct Call<T>(mpsc::Receiver<T>);

impl Server {
    fn new(fs: LocalFs) -> Self {
        let loops = EventLoops::start(1).unwrap();
        let fs = Arc::new(fs);
        Self { loops, fs }
    }

    fn start<F: Future<Output: Send> + Send + 'static>(
        &self,
        call: impl FnOnce(Arc<LocalFs>) -> F,
    ) -> Call<F::Output> {
        let (sender, receiver) = mpsc::channel();
        let call = call(self.fs.clone());
        self.loops.handles()[0].spawn(async move { _ = sender.send(call.await) });
        Call(receiver)
    }

    fn lookup(&self, name: &'static str) -> Call<Result<Entry>> {
        self.start(|fs| async move {
            let (root, _) = fs.resolve(&ROOT, &fs.root()).await?;
            fs.lookup(&ROOT, &root, Name::new(name).unwrap()).await
        })
    }

    fn read(&self, cx: Context<'static>, id: FileId) -> Call<Result<Vec<u8>>> {
        self.start(|fs| async move {
            let (file, _) = fs.resolve(&cx, &id).await?;
            Ok(fs.read(&cx, &file, 0, 99).await?.to_vec())
        })
    }

    fn write(&self, cx: Context<'static>, id: FileId, offset: u64) -> Call<Result<usize>> {
        self.start(|fs| async move {
            let pool = Pool::default();
            let resources = CallResources::new(&pool);
            let cx = cx.with_resources(&resources);
            let (file, _) = fs.resolve(&cx, &id).await?;
            fs.write(&cx, &file, offset, "x".into(), Stability::Unstable)
                .await
        })
    }
}

impl<T> Call<T> {
    #[track_caller]
    fn end(self) -> T {
        self.0.recv_timeout(TIMEOUT).expect("the call hangs")
    }

    fn is_waiting(&self) -> bool {
        self.0.try_recv().is_err()
    }
}

const ROOT: Context = Context::new(Caller::ROOT);

#[test]
fn an_append_as_another_user_leaves_the_loops_identity_alone() {
    common::on_disk(|dirs| {
        dirs.put("file", "data");
        let server = Server::new(dirs.start().fs);
        let id = server.lookup("file").end().unwrap().id;
        for offset in [4, 0, 5] {
            assert_eq!(server.write(caller(7, 7, &[]), id, offset).end(), Ok(1));
        }
        assert_eq!(server.read(ROOT, id).end().unwrap(), b"xataxx");
        assert_eq!(server.start(|_| async { geteuid() }).end(), geteuid());
    });
}

#[test]
fn what_is_dropped_on_a_loop_is_closed_and_unlocked() {
    common::on_disk(|dirs| {
        let fs = dirs.start();
        let id = fs.put("file", b"");
        let server = Server::new(fs.fs);
        let range = flitfs_fs::ByteRange { first: 0, last: 9 };
        let kind = LockKind::Exclusive;
        let Server { loops, fs } = server;
        loops.handles()[0].spawn(async move {
            let (file, _) = fs.resolve(&ROOT, &id).await.unwrap();
            let _open = fs.open(&ROOT, &file, WRITE).await.unwrap();
            let holder = fs.lock_holder(&ROOT, &file, kind).await.unwrap().unwrap();
            holder.lock(Lock { range, kind }).await.unwrap();
        });
        eventually(|| StateDir::open(&dirs.export, Some(&dirs.state), true).ok());
        wait_until(|| open_files().all(|path| !path.starts_with(&dirs.export)));
    });
}

#[test]
#[ignore = "needs root, to mount file systems"]
fn a_frozen_disk_is_read_while_all_its_writers_wait() {
    let mounted = Mounted::new(EXT4);
    let dirs = mounted.dirs("mnt");
    for name in ["written", "cold"] {
        dirs.put(name, "data");
    }
    let server = Server::new(dirs.start().fs);
    let id = server.lookup("written").end().unwrap().id;
    assert_eq!(server.write(ROOT, id, 0).end(), Ok(1));

    let frozen = Frozen::new(&mounted);
    let writes: Vec<_> = (0..200).map(|_| server.write(ROOT, id, 1)).collect();
    assert_eq!(server.read(ROOT, id).end().unwrap(), b"xata");
    let cold = server.lookup("cold").end().unwrap().id;
    assert_eq!(server.read(ROOT, cold).end().unwrap(), b"data");
    assert!(server.fs.is_in_place() && writes.iter().all(Call::is_waiting));

    drop(frozen);
    assert!(writes.into_iter().all(|write| write.end() == Ok(1)));
}

#[test]
#[ignore = "needs root, to mount file systems"]
fn a_frozen_state_directory_holds_up_no_change() {
    let mounted = Mounted::new(EXT4);
    let dirs = ExportDirs {
        state: mounted.path("mnt/state"),
        ..ExportDirs::new(&mounted.path(""))
    };
    let server = Server::new(dirs.start().fs);
    let _frozen = Frozen::new(&mounted);
    for name in ["a", "b", "c"] {
        let mkdir = server.start(|fs| async move {
            let (root, _) = fs.resolve(&ROOT, &fs.root()).await?;
            let set = mode(0o755);
            fs.create(
                &ROOT,
                &root,
                Name::new(name).unwrap(),
                NewFile::Directory,
                &set,
            )
            .await
        });
        assert_eq!(
            mkdir.end().unwrap().id,
            server.lookup(name).end().unwrap().id
        );
    }
}

#[test]
#[ignore = "needs root, to mount file systems"]
fn the_state_stays_locked_while_a_job_waits() {
    let mounted = Mounted::new(EXT4);
    let dirs = mounted.dirs("mnt");
    let fs = dirs.start();
    let root = fs.node(fs.id(""));
    let set = mode(0o755);
    let frozen = Frozen::new(&mounted);
    let mkdir = fs.fs.create(
        &ROOT,
        &root,
        Name::new("dir").unwrap(),
        NewFile::Directory,
        &set,
    );
    assert!(mkdir.poll_once().is_pending());
    drop((root, fs));

    let open_state = || StateDir::open(&dirs.export, Some(&dirs.state), true);
    assert!(matches!(open_state(), Err(StateError::Locked { .. })));
    drop(frozen);
    eventually(|| open_state().ok());
    assert!(dirs.path("dir").exists());
}

#[test]
#[ignore = "needs root, to mount file systems"]
fn a_hung_mount_holds_up_only_the_calls_on_it() {
    let mounted = Mounted::new(TMPFS);
    mounted.sh("cd mnt; mkdir -p hung healthy a b; mount -t tmpfs tmpfs healthy; echo >a/file");
    let dirs = ExportDirs {
        export: mounted.path("mnt"),
        ..ExportDirs::new(&mounted.path(""))
    };
    let moved = dirs.start().id("a/file");
    dirs.rename("a/file", "b/file");
    dirs.lose_index();
    let server = Server::new(dirs.start().fs);
    let fuse = mount_without_daemon(&dirs.path("hung"));

    let lookups: Vec<_> = (0..200).map(|_| server.lookup("hung")).collect();
    server.lookup("healthy").end().unwrap();
    let listing = server.start(|fs| async move {
        let mut listing = Listing::new(4096, 0, true);
        let (root, _) = fs.resolve(&ROOT, &fs.root()).await.unwrap();
        fs.read_dir(&ROOT, &root, Cookie::START, &mut listing)
            .await
            .map(|()| listing)
    });
    let listing = listing.end().unwrap();
    assert_eq!(
        listing.iter().filter(|entry| entry.file.is_some()).count(),
        2
    );
    assert_eq!(
        listing.iter().filter(|entry| entry.is_mount_point).count(),
        2
    );
    let read = || Some(server.read(ROOT, moved).end()).filter(|it| *it != Err(Error::TryLater));
    assert_eq!(eventually(read).unwrap(), b"\n");
    assert!(server.fs.is_in_place() && lookups.iter().all(Call::is_waiting));

    drop(fuse);
    assert!(lookups.into_iter().all(|lookup| lookup.end().is_err()));
}

#[test]
#[ignore = "needs root, to mount file systems"]
fn the_search_of_other_mounts_passes_over_a_hung_one() {
    let mounted = Mounted::new(TMPFS);
    mounted.sh(
        "cd mnt; mkdir hung healthy; mount -t tmpfs tmpfs healthy; mount -t tmpfs tmpfs hung
        mkdir healthy/a healthy/b; echo | tee healthy/a/moved healthy/a/deleted hung/hidden",
    );
    let dirs = ExportDirs {
        export: mounted.path("mnt"),
        ..ExportDirs::new(&mounted.path(""))
    };
    let paths = ["healthy/a/moved", "healthy/a/deleted", "hung/hidden"];
    let [moved, deleted, hidden] = paths.map(|path| dirs.start().id(path));
    mounted.sh("cd mnt/healthy; mv a/moved b; rm a/deleted");
    dirs.lose_index();
    let server = Server::new(dirs.start().fs);
    let fuse = mount_without_daemon(&dirs.path("hung"));

    let read = |id| {
        let answer = || Some(server.read(ROOT, id).end());
        eventually(|| answer().filter(|it| *it != Err(Error::TryLater)))
    };
    assert_eq!(read(deleted), Err(Error::Stale));
    assert_eq!(read(moved).unwrap(), b"\n");
    assert_eq!(server.read(ROOT, hidden).end(), Err(Error::TryLater));

    drop(fuse);
    mounted.sh("umount -icl mnt/hung");
    assert_eq!(eventually(|| read(hidden).ok()), b"\n");
}

#[test]
#[ignore = "needs root, to mount file systems"]
fn a_read_that_sets_an_atime_stays_off_the_loop_after_a_remount() {
    let mounted = Mounted::new(EXT4);
    mounted.sh("echo data >mnt/file; touch -a -d 2001-01-01 mnt/file");
    mounted.sh("mount -o remount,noatime mnt");
    let fs = mounted.dirs("mnt").start();
    let id = fs.id("file");
    let lends = || {
        fs.text(id).unwrap();
        mounted.sh("touch -a -d 2001-01-01 mnt/file");
        fs.fs
            .sendfile_source(&ROOT, &fs.node(id), 0, 4)
            .wait()
            .is_some()
    };
    wait_until(lends);
    mounted.sh("mount -o remount,strictatime mnt");
    wait_until(|| !lends());
    mounted.sh("mount -o remount,noatime mnt");
    wait_until(lends);
}

#[test]
#[ignore = "needs root, to mount file systems"]
fn an_overlay_offers_sendfile_only_to_those_whom_the_acl_lets_read() {
    let mounted = Mounted::prepared(OVERLAY, "echo data >lower/file");
    let fs = mounted.dirs("mnt").start();
    let id = fs.id("file");
    let sendfile_source = |cx, len| fs.fs.sendfile_source(&cx, &fs.node(id), 0, len).wait();
    let text = std::io::read_to_string(&*sendfile_source(caller(7, 7, &[]), 5).unwrap());
    assert_eq!(text.unwrap(), "data\n");
    assert!(sendfile_source(ROOT, 6).is_none(), "the file is shorter");

    let tags = [
        AclTag::Owner,
        AclTag::User(7),
        AclTag::OwningGroup,
        AclTag::Mask,
        AclTag::Other,
    ];
    let entries = tags.map(|tag| {
        let permissions = if tag == AclTag::User(7) { 0 } else { 4 };
        AclEntry { tag, permissions }
    });
    let file = fs.node(id);
    let acl = PosixAcl(entries.into());
    fs.fs
        .set_posix_acl(&ROOT, &file, AclKind::Access, &acl)
        .wait()
        .unwrap();
    assert!(
        sendfile_source(caller(7, 7, &[]), 5).is_none()
            && sendfile_source(caller(8, 8, &[]), 5).is_some()
    );
}

/// ramfs stands in for ZFS, as a local file system that may have access rules of its own.
#[test]
#[ignore = "needs root, to mount file systems"]
fn the_kernel_is_asked_as_the_caller_but_never_on_the_loop() {
    let mounted = Mounted::new(Recipe {
        make: "",
        mount: "mount -t ramfs ramfs mnt",
    });
    mounted.sh("echo >mnt/open; echo >mnt/closed; chmod 666 mnt/open; chmod 600 mnt/closed");
    let server = Server::new(mounted.dirs("mnt").start().fs);
    let [open, closed] = ["open", "closed"].map(|name| server.lookup(name).end().unwrap().id);
    let cx = caller(7, 7, &[]);
    // The later rounds use the kernel's answers that the back end has cached.
    for _ in 0..20 {
        assert_eq!(server.write(cx, open, 0).end(), Ok(1));
        assert_eq!(server.read(cx, open).end().unwrap(), b"x");
        assert_eq!(server.write(cx, closed, 0).end(), Err(Error::AccessDenied));
        assert_eq!(server.read(cx, closed).end(), Err(Error::AccessDenied));
    }
}

/// Thaws the file system when dropped.
struct Frozen<'a>(&'a Mounted);

impl<'a> Frozen<'a> {
    fn new(mounted: &'a Mounted) -> Self {
        mounted.sh("mountpoint -q mnt; fsfreeze --freeze mnt");
        Self(mounted)
    }
}

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        self.0.sh("fsfreeze --unfreeze mnt");
    }
}

/// Every call to the mount waits until the returned file is closed.
fn mount_without_daemon(point: &Path) -> File {
    let device = File::options()
        .read(true)
        .write(true)
        .open("/dev/fuse")
        .unwrap();
    let options = "fd=0,rootmode=40000,user_id=0,group_id=0,allow_other";
    Command::new("mount")
        .args(["-icn", "-t", "fuse", "-o", options, "hung"])
        .arg(point)
        .stdin(device.try_clone().unwrap())
        .succeeds();
    device
}
