//! Calls to a back end by id and by path, as a server would make them, and directories to export.

#[macro_use]
pub(crate) mod behaviour;
pub(crate) mod features;
#[macro_use]
pub(crate) mod handles;
pub(crate) mod local_processes;
pub(crate) mod mounted;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::task::{self, Poll, Wake, Waker};
use std::thread::{self, Thread};

use flitfs_fs::{
    Attributes, Caller, Context, Cookie, Entry, Error, FileId, FileSystem, Listing, LocalFs, Name,
    NewFile, Result, SetAttributes, Stability, StateDir,
};
use rustix::process::{Gid, Uid, getegid, geteuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

/// Lets a test make its calls one after another.
pub(crate) trait Wait: Future + Sized {
    /// Blocks until the call has ended.
    fn wait(self) -> Self::Output {
        let mut call = pin!(self);
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        loop {
            match call.as_mut().poll(&mut task::Context::from_waker(&waker)) {
                Poll::Ready(output) => return output,
                Poll::Pending => thread::park(),
            }
        }
    }

    fn poll_once(self) -> Poll<Self::Output> {
        pin!(self).poll(&mut task::Context::from_waker(Waker::noop()))
    }
}

impl<F: Future> Wait for F {}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// A file system and who is calling it.
pub(crate) struct Driver<F> {
    pub(crate) fs: F,
    pub(crate) cx: Context<'static>,
}

impl<F: FileSystem> Driver<F> {
    pub(crate) fn new(fs: F) -> Self {
        let cx = caller(geteuid().as_raw(), getegid().as_raw(), &[]);
        Self { fs, cx }
    }

    /// Resolves `id` and runs `op` on its file. Both are repeated after `TryLater`.
    pub(crate) fn call<T>(
        &self,
        id: FileId,
        op: impl Fn(&Context, &F::Node) -> Result<T>,
    ) -> Result<T> {
        let cx = self.cx;
        for _ in 0..30 {
            match self
                .fs
                .resolve(&cx, &id)
                .wait()
                .and_then(|it| op(&cx, &it.0))
            {
                Err(Error::TryLater) => {}
                result => return result,
            }
        }
        Err(Error::TryLater)
    }

    pub(crate) fn stat(&self, id: FileId) -> Result<Attributes> {
        self.call(id, |cx, node| self.fs.attributes(cx, node).wait())
    }

    pub(crate) fn lookup(&self, path: &str) -> Result<Entry> {
        self.in_parent(path, |cx, dir, name| self.fs.lookup(cx, dir, name).wait())
    }

    /// The id of a path that exists. The root's path is empty.
    pub(crate) fn id(&self, path: &str) -> FileId {
        match path {
            "" => self.fs.root(),
            _ => self.lookup(path).expect(path).id,
        }
    }

    pub(crate) fn parent(&self, dir: FileId) -> Result<FileId> {
        self.call(dir, |cx, dir| Ok(self.fs.parent(cx, dir).wait()?.id))
    }

    pub(crate) fn create(&self, path: &str, new: NewFile, set: SetAttributes) -> Result<Entry> {
        self.in_parent(path, |cx, dir, name| {
            self.fs.create(cx, dir, name, new, &set).wait()
        })
    }

    pub(crate) fn mkdir(&self, path: &str) -> FileId {
        let made = self.create(path, NewFile::Directory, mode(0o755));
        made.expect(path).id
    }

    pub(crate) fn put(&self, path: &str, data: &[u8]) -> FileId {
        let made = self.create(path, NewFile::Regular, mode(0o644));
        let id = made.expect(path).id;
        assert_eq!(self.write(id, 0, data), Ok(data.len()));
        id
    }

    pub(crate) fn set(&self, id: FileId, set: SetAttributes) -> Result<Attributes> {
        self.call(id, |cx, node| self.fs.set_attributes(cx, node, &set).wait())?;
        self.stat(id)
    }

    pub(crate) fn write(&self, id: FileId, offset: u64, data: &[u8]) -> Result<usize> {
        self.call(id, |cx, file| {
            self.fs
                .write(cx, file, offset, data.to_vec().into(), Stability::Unstable)
                .wait()
        })
    }

    pub(crate) fn commit(&self, id: FileId) -> Result<()> {
        self.call(id, |cx, file| self.fs.commit(cx, file).wait())
    }

    pub(crate) fn read_at(&self, id: FileId, offset: u64, len: usize) -> Result<Vec<u8>> {
        self.call(id, |cx, file| {
            Ok(self.fs.read(cx, file, offset, len).wait()?.to_vec())
        })
    }

    pub(crate) fn text(&self, id: FileId) -> Result<String> {
        Ok(String::from_utf8(self.read_at(id, 0, 256)?).unwrap())
    }

    pub(crate) fn link(&self, id: FileId, path: &str) -> Result<()> {
        self.in_parent(path, |cx, dir, name| {
            self.fs
                .link(cx, &self.fs.resolve(cx, &id).wait()?.0, dir, name)
                .wait()
        })
    }

    pub(crate) fn remove(&self, path: &str) -> Result<()> {
        self.in_parent(path, |cx, dir, name| {
            self.fs.remove_file(cx, dir, name).wait()
        })
    }

    pub(crate) fn rmdir(&self, path: &str) -> Result<()> {
        self.in_parent(path, |cx, dir, name| {
            self.fs.remove_dir(cx, dir, name).wait()
        })
    }

    pub(crate) fn rename(&self, from: &str, to: &str) -> Result<()> {
        self.in_parent(from, |_, from_dir, from| {
            self.in_parent(to, |cx, to_dir, to| {
                self.fs.rename(cx, from_dir, from, to_dir, to).wait()
            })
        })
    }

    /// Up to `limit` entries: name, fileid and cookie.
    pub(crate) fn page(&self, dir: FileId, after: Cookie, limit: usize) -> Result<Vec<Listed>> {
        self.call(dir, |cx, dir| {
            // Each entry is charged so much that the length of its name makes no difference.
            const ENTRY_BYTES: usize = 1 << 20;
            let bytes = limit.saturating_mul(ENTRY_BYTES + 256);
            let mut listing = Listing::new(bytes, ENTRY_BYTES, false);
            self.fs.read_dir(cx, dir, after, &mut listing).wait()?;
            assert!(!listing.is_full() || listing.iter().len() == limit);
            let page = listing.iter().map(|entry| {
                let name = entry.name.as_bytes().escape_ascii().to_string();
                (name, entry.fileid, entry.cookie)
            });
            Ok(page.collect())
        })
    }

    /// Resolves the id of a file that exists.
    pub(crate) fn node(&self, id: FileId) -> F::Node {
        self.fs.resolve(&self.cx, &id).wait().unwrap().0
    }

    pub(crate) fn names(&self, path: &str) -> Vec<String> {
        let page = self.page(self.id(path), Cookie::START, usize::MAX).unwrap();
        let mut names: Vec<_> = page.into_iter().map(|(name, ..)| name).collect();
        names.sort();
        names
    }

    fn in_parent<T>(
        &self,
        path: &str,
        op: impl Fn(&Context, &F::Node, Name) -> Result<T>,
    ) -> Result<T> {
        let (dir, name) = match path.rsplit_once('/') {
            Some((dir, name)) => (self.lookup(dir)?.id, name),
            None => (self.fs.root(), path),
        };
        self.call(dir, |cx, dir| op(cx, dir, Name::new(name).unwrap()))
    }
}

pub(crate) type Listed = (String, u64, Cookie);

pub(crate) fn caller(uid: u32, gid: u32, groups: &'static [u32]) -> Context<'static> {
    Context::new(Caller { uid, gid, groups })
}

pub(crate) fn mode(mode: u32) -> SetAttributes {
    SetAttributes {
        mode: Some(mode),
        ..SetAttributes::default()
    }
}

pub(crate) fn size(size: u64) -> SetAttributes {
    SetAttributes {
        size: Some(size),
        ..SetAttributes::default()
    }
}

/// An export and its state directory, inside a base directory that has room for files outside both.
pub(crate) struct ExportDirs {
    pub(crate) base: PathBuf,
    pub(crate) export: PathBuf,
    pub(crate) state: PathBuf,
}

impl ExportDirs {
    pub(crate) fn new(base: &Path) -> Self {
        fs::create_dir_all(base.join("export")).unwrap();
        Self {
            base: base.to_owned(),
            export: base.join("export"),
            state: base.join("state"),
        }
    }

    pub(crate) fn start(&self) -> Driver<LocalFs> {
        let state = StateDir::open(&self.export, Some(&self.state), true).unwrap();
        Driver::new(LocalFs::open(&self.export, state).unwrap())
    }

    pub(crate) fn path(&self, path: &str) -> PathBuf {
        self.export.join(path)
    }

    /// Writes a file as a local process, with the directories above it.
    pub(crate) fn put(&self, path: &str, text: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text).unwrap();
    }

    pub(crate) fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    pub(crate) fn lose_index(&self) {
        fs::remove_file(self.state.join("index")).unwrap();
    }
}

/// Runs `test` in new directories under `parent`. If this is root, runs it again without
/// privileges.
pub(crate) fn with_each_user(parent: &Path, test: impl Fn(&ExportDirs) + Sync) {
    let run = |base: &Path| test(&ExportDirs::new(base));
    run(open_tempdir(parent).path());
    if geteuid().is_root() {
        let base = open_tempdir(parent);
        unprivileged(|| run(base.path()));
    }
}

/// [`with_each_user`] in the system's temporary directory.
pub(crate) fn on_disk(test: impl Fn(&ExportDirs) + Sync) {
    with_each_user(&std::env::temp_dir(), test);
}

/// Runs `test` on a thread that is not root, and whose own threads are not.
pub(crate) fn unprivileged<T: Send>(test: impl FnOnce() -> T + Send) -> T {
    as_user(NOBODY, test)
}

pub(crate) fn as_user<T: Send>(id: u32, test: impl FnOnce() -> T + Send) -> T {
    let run = || {
        if geteuid().is_root() {
            let uid = Uid::from_raw(id);
            let gid = Gid::from_raw(id);
            set_thread_groups(&[]).unwrap();
            set_thread_res_gid(gid, gid, gid).unwrap();
            set_thread_res_uid(uid, uid, uid).unwrap();
        }
        test()
    };
    std::thread::scope(|scope| scope.spawn(run).join()).unwrap()
}

/// A temporary directory that any user can write.
pub(crate) fn open_tempdir(parent: &Path) -> tempfile::TempDir {
    let dir = tempfile::tempdir_in(parent).unwrap();
    chmod(dir.path(), 0o777);
    dir
}

pub(crate) fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

pub(crate) const NOBODY: u32 = 65_534;
