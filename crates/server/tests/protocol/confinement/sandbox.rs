//! An export, and secrets beside it.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use flitfs_nfs::v3::Handle;
use flitfs_server::fs::{LocalFs, StateDir};
use flitfs_server::{Builder, Server};
use rustix::fs::XattrFlags;
use tempfile::TempDir;

use super::Route;
use super::calls::Target;
use super::client::Client;

/// The contents and the mtime of every secret file. A [`Client`] fails on a reply that holds them.
pub(super) const SECRET: &[u8; 8] = b"HUSH-SEC";

/// Holds `export`, `outside` and state directories.
pub(super) struct Sandbox(TempDir);

impl Sandbox {
    pub(super) fn new() -> Self {
        let sandbox = Self(TempDir::new().unwrap());
        sandbox.populate("export/own");
        sandbox.populate("outside");
        sandbox.make_secret("outside");
        sandbox
    }

    pub(super) fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    /// Makes a directory with something for every call to act on.
    pub(super) fn populate(&self, dir: &str) {
        let dir = self.path(dir);
        fs::create_dir_all(dir.join("empty")).unwrap();
        symlink("file", dir.join("link")).unwrap();
        for name in ["file", "spare"] {
            fs::write(dir.join(name), "ordinary").unwrap();
            // Not every file system has extended attributes.
            _ = rustix::fs::setxattr(dir.join(name), "user.x", b"x", XattrFlags::empty());
        }
    }

    /// Makes a populated directory secret.
    pub(super) fn make_secret(&self, dir: &str) {
        let dir = self.path(dir);
        fs::write(dir.join("file"), SECRET).unwrap();
        fs::write(dir.join(str::from_utf8(SECRET).unwrap()), "").unwrap();
        let mark = u64::from_be_bytes(*SECRET);
        let time = UNIX_EPOCH + Duration::new(mark >> 32, mark as u32);
        for name in ["file", "empty", "."] {
            let file = File::open(dir.join(name)).unwrap();
            file.set_modified(time).unwrap();
        }
    }

    pub(super) fn chmod(&self, path: &str, mode: u32) {
        fs::set_permissions(self.path(path), Permissions::from_mode(mode)).unwrap();
    }

    pub(super) fn serve(&self, builder: Builder, export: &str, state: &str) -> Server {
        let export = self.path(export);
        let state = StateDir::open(&export, Some(&self.path(state)), true).unwrap();
        let fs = LocalFs::open(&export, state).unwrap();
        builder.start(Arc::new(fs)).unwrap()
    }

    pub(super) fn start(&self, route: Route) -> (Server, Client) {
        let server = self.serve(route.builder(), "export", "state");
        let client = Client::connect(&server, route);
        (server, client)
    }

    /// The handles of `paths`, from another server with the same key and a state of its own.
    pub(super) fn handles_from_another_server<const N: usize>(
        &self,
        export: &str,
        paths: [&str; N],
    ) -> [Handle; N] {
        let builder = crate::harness::builder().key([1; 16]);
        let server = self.serve(builder, export, "other-state");
        let client = crate::harness::Client::connect(&server);
        let step = |dir, name| client.lookup(dir, name).unwrap();
        paths.map(|path| path.split('/').fold(client.root(), step))
    }

    /// All that can change in and beneath `path`, but for access times and the server's index.
    pub(super) fn snapshot(&self, path: &str) -> BTreeMap<PathBuf, String> {
        let mut snapshot = BTreeMap::new();
        let mut paths = vec![self.path(path)];
        while let Some(path) = paths.pop() {
            if path.symlink_metadata().unwrap().is_dir() {
                let entries = fs::read_dir(&path).unwrap().map(|it| it.unwrap().path());
                paths.extend(entries.filter(|path| !path.ends_with("index")));
            }
            snapshot.insert(path.clone(), describe(&path));
        }
        snapshot
    }
}

/// A target of each kind in a populated directory, so that every call has one that suits it.
pub(super) fn targets(client: &Client, dir: &str) -> [Target<'static>; 5] {
    let [file, link] = ["file", "link"].map(|name| client.find(&format!("{dir}/{name}")));
    let dir = client.find(dir);
    let names = [(dir, "file"), (dir, "empty"), (dir, "new")];
    let [a, b, c] = names.map(|(dir, name)| client.target(dir, name));
    [
        client.target(file, "new"),
        client.target(link, "new"),
        a,
        b,
        c,
    ]
}

fn describe(path: &Path) -> String {
    let it = path.symlink_metadata().unwrap();
    let numbers = (it.ino(), it.mode(), it.uid(), it.gid(), it.nlink());
    let times = (it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec());
    let contents = it.is_file().then(|| fs::read(path).unwrap());
    format!("{numbers:?} {times:?} {contents:?}")
}
