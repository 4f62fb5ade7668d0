//! State directories and handles that earlier versions wrote, which every later one must open.
//!
//! A handle holds its file system's UUID and its inode's generation, so a fixture is a whole ext4
//! image: `export`, `state`, and in `handles` a line of a handle and its path for each file. When a
//! format changes, keep the old images, and add one by running one `what_this_version_writes` test
//! with the path of a new `.img.gz` in `FLITFS_KEEP_IMAGE`.

mod exports;

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use flitfs_nfs::v3;
use flitfs_server::Server;
use flitfs_server::fs::{LocalFs, StateDir};
use flitfs_test_support::Checked;
use tempfile::TempDir;

use super::super::client::{BOB, V4Client, fh};
use super::{reclaim_lock, take_lock};
use crate::admission::as_other_user;
use crate::harness::{Client, builder};

#[test]
#[ignore = "needs root, to mount an image"]
fn state_1_without_client_records_opens_whole() {
    Image::unpack("state-1.img.gz").check(false);
}

#[test]
#[ignore = "needs root, to mount an image"]
fn state_1_with_client_records_1_opens_whole() {
    Image::unpack("state-1-clients-1.img.gz").check(true);
}

#[test]
#[ignore = "needs root, to mount an image"]
fn state_1_with_client_records_2_opens_whole() {
    Image::unpack("state-1-clients-2.img.gz").check(true);
}

#[test]
#[ignore = "needs root, to mount an image"]
fn what_this_version_writes_opens_whole() {
    let image = Image::new();
    image.mount().populate();
    image.keep();
    image.check(true);
}

struct Image(TempDir);

impl Image {
    fn new() -> Self {
        let image = Self(TempDir::new().unwrap());
        Command::new("mkfs.ext4")
            .args(["-qO", "^has_journal"])
            .arg(image.file())
            .arg("1M")
            .succeeds();
        image
    }

    fn keep(&self) {
        if let Some(path) = std::env::var_os("FLITFS_KEEP_IMAGE") {
            Command::new("gzip")
                .stdin(File::open(self.file()).unwrap())
                .stdout(File::create(path).unwrap())
                .succeeds();
        }
    }

    fn unpack(name: &str) -> Self {
        let image = Self(TempDir::new().unwrap());
        let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
        Command::new("gunzip")
            .stdin(File::open(fixtures.join(name)).unwrap())
            .stdout(File::create(image.file()).unwrap())
            .succeeds();
        image
    }

    fn file(&self) -> PathBuf {
        self.0.path().join("image")
    }

    fn mount(&self) -> Mounted {
        let mounted = Mounted(TempDir::new().unwrap());
        Command::new("mount")
            .arg("-oloop")
            .arg(self.file())
            .arg(mounted.0.path())
            .succeeds();
        mounted
    }

    /// `has_lock` says whether the client "a" held a lock on `dir/file` when the server stopped.
    fn check(&self, has_lock: bool) {
        let mounted = self.mount();
        let (server, back_end) = mounted.serve(false);
        let client = Client::connect(&server);
        let mut locked = None;
        let peer = V4Client::reclaiming(&server, "a", 0);
        let lines = fs::read_to_string(mounted.path("handles")).unwrap();
        assert_eq!(lines.lines().count(), PATHS.len());
        for (hex, path) in lines.lines().map(|line| line.split_once(' ').unwrap()) {
            let handle = parse_handle(hex);
            let on_disk = mounted.path("export").join(path).symlink_metadata();
            assert_eq!(client.stat(handle).fileid, on_disk.unwrap().ino());
            assert_eq!(find(&client, path), handle);
            locked = locked.or((path == "dir/file").then_some(handle));
        }
        assert_eq!(back_end.searches(), 0, "the index was of no use");

        let file = fh(locked.unwrap());
        let reclaimed = reclaim_lock(&peer, file);
        assert_eq!(reclaimed.is_ok(), has_lock, "{reclaimed:?}");
        peer.reclaim_complete().unwrap();
        let lock = reclaimed.or_else(|_| take_lock(&peer, file)).unwrap();
        assert_eq!(peer.read(file, lock).unwrap(), b"data");
    }
}

struct Mounted(TempDir);

impl Mounted {
    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    /// Serves without privileges, as only then does a handle depend on the index.
    fn serve(&self, is_new: bool) -> (Server, Arc<LocalFs>) {
        as_other_user(|| {
            let export = self.path("export");
            let state = StateDir::open(&export, Some(&self.path("state")), true).unwrap();
            assert_eq!(state.key_is_new(), is_new);
            let records = state.client_records().unwrap().unwrap();
            let builder = builder().key(state.key()).client_records(records);
            let back_end = Arc::new(LocalFs::open(&export, state).unwrap());
            (builder.start(back_end.clone()).unwrap(), back_end)
        })
    }

    fn populate(&self) {
        chown(&self.0, Some(BOB), None).unwrap();
        as_other_user(|| {
            fs::create_dir_all(self.path("export/dir/inner")).unwrap();
            fs::write(self.path("export/dir/file"), "data").unwrap();
            symlink("../file", self.path("export/dir/inner/link")).unwrap();
        });
        let (server, _) = self.serve(true);
        let client = Client::connect(&server);
        let lines = PATHS.map(|path| format!("{:?} {path}\n", find(&client, path)));
        fs::write(self.path("handles"), lines.concat()).unwrap();
        let peer = V4Client::new(&server, "a");
        take_lock(&peer, fh(find(&client, "dir/file"))).unwrap();
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        // Another test's child, between `fork` and `exec`, may hold a descriptor for a moment.
        _ = File::open(&self.0).map(rustix::fs::syncfs);
        let mut umount = Command::new("umount");
        _ = umount.arg("--lazy").arg(self.0.path()).status();
    }
}

fn parse_handle(hex: &str) -> v3::Handle {
    let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
    let bytes: Vec<_> = (0..hex.len()).step_by(2).map(byte).collect();
    v3::Handle::new(&bytes).unwrap()
}

fn find(client: &Client, path: &str) -> v3::Handle {
    let step = |dir, name| client.lookup(dir, name).unwrap();
    path.split('/').fold(client.root(), step)
}

/// The deepest comes first, so that no earlier lookup has prepared its way.
const PATHS: [&str; 4] = ["dir/inner/link", "dir/file", "dir", "."];
