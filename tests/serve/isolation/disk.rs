//! File systems that a test can stall.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use tempfile::TempDir;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Stall {
    /// ext4 under `fsfreeze`: changes wait.
    Frozen,
    /// FUSE whose daemon does not answer.
    Hung,
    /// FUSE that takes 20 ms a call.
    Slow,
}

/// A mounted file system that holds `file`. Dropping it ends the stall and unmounts it.
pub(super) struct Disk {
    kind: Stall,
    point: PathBuf,
    daemon: Option<Child>,
    /// Holds the image, or the daemon and what it mirrors.
    store: TempDir,
}

impl Disk {
    pub(super) fn mount(kind: Stall, point: &Path) -> Self {
        let mut disk = Self {
            kind,
            point: point.to_owned(),
            daemon: None,
            store: TempDir::new().unwrap(),
        };
        fs::create_dir_all(point).unwrap();
        if kind == Stall::Frozen {
            let image = disk.store.path().join("image");
            run(Command::new("mkfs.ext4").arg("-q").arg(&image).arg("64M"));
            run(Command::new("mount").arg("-oloop").arg(image).arg(point));
            File::create(point.join("file")).unwrap();
        } else {
            disk.start_daemon();
        }
        disk
    }

    fn start_daemon(&mut self) {
        let program = self.store.path().join("mirror");
        let mut cc = Command::new("cc");
        run(cc.arg("-o").arg(&program).args([MIRROR, "-lfuse3"]));
        File::create(self.store.path().join("file")).unwrap();
        let device = || fs::metadata(&self.point).unwrap().dev();
        let covered = device();
        let mut mirror = Command::new(program);
        mirror.args(["-f", "-oallow_other"]).arg(&self.point);
        mirror.env("MIRRORED", self.store.path());
        let daemon = self.daemon.insert(mirror.spawn().unwrap());
        while device() == covered {
            assert_eq!(daemon.try_wait().unwrap(), None);
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    pub(super) fn stall(&self) {
        match self.flag() {
            Some(flag) => fs::write(flag, "").unwrap(),
            None => run(Command::new("fsfreeze").arg("--freeze").arg(&self.point)),
        }
    }

    /// Ends the stall, if there is one.
    pub(super) fn resume(&self) {
        let mut fsfreeze = Command::new("fsfreeze");
        match self.flag() {
            Some(flag) => _ = fs::remove_file(flag),
            None => _ = fsfreeze.arg("--unfreeze").arg(&self.point).output(),
        }
    }

    /// The file that stalls the daemon for as long as it exists.
    fn flag(&self) -> Option<PathBuf> {
        match self.kind {
            Stall::Frozen => None,
            Stall::Hung => Some(self.store.path().join("hung")),
            Stall::Slow => Some(self.store.path().join("slow")),
        }
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.resume();
        _ = Command::new("umount").arg("-l").arg(&self.point).status();
        if let Some(daemon) = &mut self.daemon {
            _ = daemon.kill();
            _ = daemon.wait();
        }
    }
}

#[track_caller]
fn run(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

const MIRROR: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/crates/server/tests/fixtures/mirror.c"
);
