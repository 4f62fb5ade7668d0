//! File systems that a test can stall.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use flitfs_test_support::{Checked, KillOnDrop, wait_until};
use tempfile::TempDir;

/// How a [`Disk`] stalls.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Stall {
    /// It is ext4 under `fsfreeze`, where changes wait and reads go on.
    Frozen,
    /// It is a FUSE file system whose daemon does not answer.
    Hung,
    /// It is a FUSE file system that takes 20 ms for each call.
    Slow,
}

/// A mounted file system that holds an empty `file`. Dropping it ends the stall and unmounts it.
pub(super) struct Disk {
    kind: Stall,
    mount_point: PathBuf,
    daemon: Option<KillOnDrop>,
    /// Holds the ext4 image, or the FUSE daemon's program and the files that it mirrors.
    store: TempDir,
}

impl Disk {
    pub(super) fn mount(kind: Stall, mount_point: &Path) -> Self {
        let mut disk = Self {
            kind,
            mount_point: mount_point.to_owned(),
            daemon: None,
            store: TempDir::new().unwrap(),
        };
        fs::create_dir_all(mount_point).unwrap();
        if kind == Stall::Frozen {
            let image = disk.store.path().join("image");
            Command::new("mkfs.ext4")
                .arg("-q")
                .arg(&image)
                .arg("64M")
                .succeeds();
            Command::new("mount")
                .arg("-oloop")
                .arg(image)
                .arg(mount_point)
                .succeeds();
            File::create(mount_point.join("file")).unwrap();
        } else {
            disk.start_daemon();
        }
        disk
    }

    fn start_daemon(&mut self) {
        let program = self.store.path().join("mirror");
        Command::new("cc")
            .arg("-o")
            .arg(&program)
            .args([MIRROR, "-lfuse3"])
            .succeeds();
        File::create(self.store.path().join("file")).unwrap();
        let device = || fs::metadata(&self.mount_point).unwrap().dev();
        let covered = device();
        let mut mirror = Command::new(program);
        mirror.args(["-f", "-oallow_other"]).arg(&self.mount_point);
        mirror.env("MIRRORED", self.store.path());
        let daemon = self.daemon.insert(KillOnDrop::spawn(&mut mirror));
        wait_until(|| {
            assert_eq!(daemon.try_wait().unwrap(), None);
            device() != covered
        });
    }

    pub(super) fn stall(&self) {
        match self.flag_file() {
            Some(flag) => fs::write(flag, "").unwrap(),
            None => {
                Command::new("fsfreeze")
                    .arg("--freeze")
                    .arg(&self.mount_point)
                    .succeeds();
            }
        }
    }

    /// Ends the stall, if there is one.
    pub(super) fn resume(&self) {
        match self.flag_file() {
            Some(flag) => _ = fs::remove_file(flag),
            None => {
                _ = Command::new("fsfreeze")
                    .arg("--unfreeze")
                    .arg(&self.mount_point)
                    .output();
            }
        }
    }

    /// The file that stalls the daemon for as long as it exists.
    fn flag_file(&self) -> Option<PathBuf> {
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
        _ = Command::new("umount")
            .arg("-l")
            .arg(&self.mount_point)
            .status();
    }
}

const MIRROR: &str = concat!(
    env!("CARGO_MANIFEST_DIR"),
    "/crates/server/tests/fixtures/mirror.c"
);
