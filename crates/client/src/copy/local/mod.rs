//! This machine as a side of a copy. Every system call is made off the event loop.

mod acl;
mod batch;
mod destination;
mod flush;
mod inode;

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use flitfs_runtime::Pool;
use rustix::fs::{self, AtFlags, Mode, OFlags, SeekFrom, StatxAttributes, StatxFlags};
use rustix::io::Errno;

use self::batch::Batcher;
pub(super) use self::destination::LocalDir;
use self::flush::Flush;
use super::permissions::is_private;
use super::side::{Reader, Source};
use crate::acl::Acl;
use crate::task::blocking;
use crate::{Cause, Error, Follow, Metadata, NestedExports, Result, escape, path};

/// An open file or directory, with its path for messages.
#[derive(Clone)]
pub(super) struct LocalFile(Arc<(File, PathBuf, Disk)>);

/// How system calls are made on the files of one file system.
#[derive(Clone, Default)]
struct Disk {
    batcher: Batcher,
    /// The file system that `flush` is for.
    device: u64,
    flush: Flush,
}

impl LocalFile {
    fn new(file: File, path: PathBuf, disk: Disk) -> Self {
        Self(Arc::new((file, path, disk)))
    }

    fn file(&self) -> &File {
        &self.0.0
    }

    fn path(&self) -> &Path {
        &self.0.1
    }

    fn disk(&self) -> &Disk {
        &self.0.2
    }

    /// Runs short `work` off the event loop. An error names this file.
    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&File) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        let done = self.disk().batcher.run(move || work(this.file())).await;
        done.map_err(|error| Error::new(escape(self.path()), error))
    }

    /// Like [`Self::with`], for work that would hold up the other calls of a batch.
    async fn with_own_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(&File) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        let done = blocking(move || work(this.file())).await;
        done.map_err(|error| Error::new(escape(self.path()), error))
    }

    /// Like [`Self::with`], for work that reads or writes `len` bytes.
    async fn with_bytes<T: Send + 'static>(
        &self,
        len: usize,
        work: impl FnOnce(&File) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        if len <= SHORT_BYTES_MAX {
            self.with(work).await
        } else {
            self.with_own_thread(work).await
        }
    }

    /// Like [`Self::with`], for a name in this directory. An error names that entry.
    async fn with_name<T: Send + 'static>(
        &self,
        name: &OsStr,
        work: impl FnOnce(&File, &OsStr) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        let owned = name.to_owned();
        let done = self.disk().batcher.run(move || work(this.file(), &owned));
        let done = done.await;
        done.map_err(|error| Error::new(escape(&self.path().join(name)), error))
    }

    /// The entry `name` of this directory.
    async fn look_up(&self, name: &OsStr) -> Result<LocalEntry> {
        let dir = Some(self.clone());
        let name = name.into();
        let look_up = move || LocalEntry::look_up(dir, name, Follow::No);
        self.disk().batcher.run(look_up).await
    }

    /// Puts the file on stable storage.
    async fn flush(&self) -> Result<()> {
        let fsync = self.with_own_thread(File::sync_all);
        self.disk().flush.run(fsync).await
    }
}

/// A name in an open directory.
#[derive(Clone)]
pub(super) struct LocalEntry {
    /// `None` for the working directory, where the name is a path from the user.
    dir: Option<LocalFile>,
    name: OsString,
    follow: Follow,
    metadata: Metadata,
    has_plain_acl: bool,
    disk: Disk,
}

pub(super) struct LocalListing {
    dir: LocalFile,
    /// `None` after the last entry.
    stream: Option<fs::Dir>,
    wants_acls: bool,
    /// A failure comes with the name of its entry, unless it is the directory's own.
    ready: VecDeque<Result<LocalEntry, (Option<OsString>, Error)>>,
    failed_name: Option<OsString>,
}

impl LocalEntry {
    pub(super) async fn find(path: &Path, follow: Follow) -> Result<Self> {
        let name = path.into();
        blocking(move || Self::look_up(None, name, follow)).await
    }

    fn look_up(dir: Option<LocalFile>, name: OsString, follow: Follow) -> Result<Self> {
        let metadata = stat_at(dir.as_ref().map(LocalFile::file), &name, follow);
        let metadata = metadata.map_err(|it| Error::new(escape(&full_path(&dir, &name)), it))?;
        let mut disk = dir
            .as_ref()
            .map_or_else(Disk::default, |it| it.disk().clone());
        if disk.device != metadata.device {
            disk.device = metadata.device;
            disk.flush = Flush::Each;
        }
        Ok(Self {
            dir,
            name,
            follow,
            metadata,
            has_plain_acl: false,
            disk,
        })
    }

    /// Opens the file, and fails if its name now leads to another file than the one that was found.
    pub(super) async fn reopen(&self, flags: OFlags) -> Result<LocalFile> {
        let file = self.open_with(flags | NO_SIDE_EFFECTS).await?;
        if file.with(metadata).await?.id() == self.metadata.id() {
            Ok(file)
        } else {
            Err(self.error(Errno::NOENT.into()))
        }
    }

    async fn open_with(&self, flags: OFlags) -> Result<LocalFile> {
        let started = Instant::now();
        loop {
            let open = self.with_name(move |dir, name, follow| open_at(dir, name, follow, flags));
            match open.await {
                // With `O_NONBLOCK`, an open asks the holder of a lease to let go, but does not
                // wait for that.
                Err(error)
                    if error.kind() == io::ErrorKind::WouldBlock
                        && started.elapsed() < LEASE_WAIT_MAX =>
                {
                    tokio::time::sleep(LEASE_POLL).await;
                }
                file => {
                    let path = full_path(&self.dir, &self.name);
                    return Ok(LocalFile::new(file?, path, self.disk.clone()));
                }
            }
        }
    }

    /// Runs short `work` off the event loop, with the directory and the name.
    async fn with_name<T: Send + 'static>(
        &self,
        work: impl FnOnce(Option<&File>, &OsStr, Follow) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (dir, name, follow) = (self.dir.clone(), self.name.clone(), self.follow);
        let work = move || work(dir.as_ref().map(LocalFile::file), &name, follow);
        let done = self.disk.batcher.run(work).await;
        done.map_err(|error| self.error(error.into()))
    }
}

impl Source for LocalEntry {
    type Listing = LocalListing;
    type Reader = LocalFile;
    type Inode = LocalFile;

    fn name(&self) -> &OsStr {
        &self.name
    }

    fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn error(&self, cause: Cause) -> Error {
        Error::new(escape(&full_path(&self.dir, &self.name)), cause)
    }

    async fn stat(&self) -> Result<Metadata> {
        self.with_name(stat_at).await
    }

    async fn inode(&self) -> Result<LocalFile> {
        if self.metadata.is_symlink() {
            self.reopen(OFlags::PATH).await
        } else {
            self.reopen(OFlags::RDONLY).await
        }
    }

    async fn child(&self, name: &OsStr) -> Result<Self> {
        let dir = self.open_with(OFlags::PATH | OFlags::DIRECTORY).await;
        // That the directory is gone must not pass for the child's absence.
        let dir = dir.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => self.error(Cause::SourceChanged),
            _ => error,
        });
        dir?.look_up(name).await
    }

    async fn acl(&self) -> Result<Acl> {
        let path = full_path(&self.dir, &self.name);
        let metadata = self.metadata;
        // A path saves opening the file, but may be too long.
        if let Ok(acl) = self
            .with_name(move |_, _, _| acl::of_path(&path, &metadata))
            .await
        {
            return Ok(acl);
        }
        let file = self.open().await?;
        file.with(move |file| acl::of_file(file, &metadata)).await
    }

    fn has_plain_acl(&self) -> bool {
        self.has_plain_acl
    }

    async fn cross(self, _: &NestedExports) -> Result<Self> {
        Ok(self)
    }

    async fn is_bind_mount(&self) -> bool {
        let found = self.with_name(|dir, name, _| {
            let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT;
            let found = fs::statx(or_cwd(dir), name, flags, StatxFlags::empty())?;
            Ok(found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
        });
        found.await.unwrap_or(false)
    }

    async fn follow(self) -> Result<Self> {
        let look_up = move || Self::look_up(self.dir, self.name, Follow::Yes);
        self.disk.batcher.run(look_up).await
    }

    async fn target(&self) -> Result<PathBuf> {
        let target = self.with_name(|dir, name, _| Ok(fs::readlinkat(or_cwd(dir), name, [])?));
        let target = target.await?;
        Ok(OsString::from_vec(target.into_bytes()).into())
    }

    async fn list(&self) -> Result<LocalListing> {
        let dir = self.open_with(OFlags::DIRECTORY).await?;
        let stream = dir.with(|dir| Ok(fs::Dir::new(dir.try_clone()?)?)).await?;
        Ok(LocalListing {
            dir,
            stream: Some(stream),
            wants_acls: false,
            ready: VecDeque::new(),
            failed_name: None,
        })
    }

    fn ask_for_acls(listing: &mut LocalListing) {
        listing.wants_acls = true;
    }

    async fn next(listing: &mut LocalListing) -> Option<Result<Self>> {
        while listing.ready.is_empty() {
            let dir = listing.dir.clone();
            let stream = listing.stream.take()?;
            let wants_acls = listing.wants_acls;
            let read = move || LocalListing::read_batch(dir, stream, wants_acls);
            let batcher = &listing.dir.disk().batcher;
            *listing = batcher.run_many(LISTING_BATCH_CALLS, read).await;
        }
        Some(listing.ready.pop_front()?.map_err(|(name, error)| {
            listing.failed_name = name;
            error
        }))
    }

    fn failed_name(listing: &LocalListing) -> Option<&OsStr> {
        listing.failed_name.as_deref()
    }

    async fn open(&self) -> Result<LocalFile> {
        self.open_with(NO_SIDE_EFFECTS).await
    }

    async fn read_with_acl(
        &self,
        file: &LocalFile,
        len: usize,
        pool: &Pool,
    ) -> Result<(Bytes, Metadata, Acl)> {
        let pool = pool.clone();
        let found = self.metadata;
        file.with_bytes(len, move |file| {
            let acl = acl::of_file(file, &found)?;
            Ok((read(file, 0, len, &pool)?, metadata(file)?, acl))
        })
        .await
    }
}

impl LocalListing {
    fn read_batch(dir: LocalFile, mut stream: fs::Dir, wants_acls: bool) -> Self {
        let batch: Vec<_> = stream.by_ref().take(BATCH_ENTRIES).collect();
        let has_more = batch.len() == BATCH_ENTRIES && batch.iter().all(Result::is_ok);
        let ready = batch.into_iter().filter_map(|entry| match entry {
            Ok(entry) if path::is_dot(entry.file_name().to_bytes()) => None,
            Ok(entry) => {
                let name = OsStr::from_bytes(entry.file_name().to_bytes());
                let found = LocalEntry::look_up(Some(dir.clone()), name.into(), Follow::No);
                let found = found.map_err(|error| (Some(name.into()), error));
                Some(found.map(|mut found| {
                    let file = &found.metadata;
                    found.has_plain_acl = wants_acls
                        && file.is_file()
                        && !is_private(file)
                        && acl::of_path(&dir.path().join(&found.name), file)
                            .is_ok_and(|acl| acl.is_plain(file));
                    found
                }))
            }
            Err(errno) => Some(Err((None, Error::new(escape(dir.path()), errno)))),
        });
        Self {
            ready: ready.collect(),
            failed_name: None,
            stream: has_more.then_some(stream),
            wants_acls,
            dir,
        }
    }
}

impl Reader for LocalFile {
    async fn read_piece(&self, offset: u64, len: usize, pool: &Pool) -> Result<(Bytes, Metadata)> {
        let pool = pool.clone();
        self.with_bytes(len, move |file| {
            Ok((read(file, offset, len, &pool)?, metadata(file)?))
        })
        .await
    }

    fn finds_holes(&self) -> bool {
        true
    }

    async fn next_data(&self, offset: u64) -> Result<Option<Range<u64>>> {
        self.with(move |file| {
            let start = fs::seek(file, SeekFrom::Data(offset));
            match start.and_then(|start| Ok(start..fs::seek(file, SeekFrom::Hole(start))?)) {
                // A hole may have been punched between the two calls.
                Ok(data) => Ok(Some(data.start..data.end.max(data.start + 1))),
                Err(Errno::NXIO) => Ok(None),
                // Some pseudo files, such as those in /proc, do not support `SEEK_DATA`.
                Err(Errno::INVAL) => Ok(Some(offset..u64::MAX)),
                Err(errno) => Err(errno.into()),
            }
        })
        .await
    }

    fn remote(&self) -> Option<&crate::File> {
        None
    }
}

fn open_at(dir: Option<&File>, name: &OsStr, follow: Follow, flags: OFlags) -> io::Result<File> {
    let flags = match follow {
        Follow::Yes => flags | OFlags::CLOEXEC,
        Follow::No => flags | OFlags::CLOEXEC | OFlags::NOFOLLOW,
    };
    Ok(fs::openat(or_cwd(dir), name, flags, Mode::empty())?.into())
}

fn stat_at(dir: Option<&File>, name: &OsStr, follow: Follow) -> io::Result<Metadata> {
    let flags = match follow {
        Follow::Yes => AtFlags::empty(),
        Follow::No => AtFlags::SYMLINK_NOFOLLOW,
    };
    Metadata::try_from(&fs::statat(or_cwd(dir), name, flags)?)
}

fn or_cwd(dir: Option<&File>) -> BorrowedFd<'_> {
    dir.map_or(fs::CWD, AsFd::as_fd)
}

/// What `get` puts in a buffer: the value of an extended attribute, or the list of their names.
fn xattr_value(get: impl Fn(&mut [u8]) -> Result<usize, Errno>) -> Result<Vec<u8>, Errno> {
    let mut usual = [0; XATTR_USUAL_BYTES_MAX];
    match get(&mut usual) {
        Err(Errno::RANGE) => {
            let mut value = vec![0; XATTR_SIZE_MAX];
            let len = get(&mut value)?;
            value.truncate(len);
            Ok(value)
        }
        len => Ok(usual[..len?].into()),
    }
}

fn full_path(dir: &Option<LocalFile>, name: &OsStr) -> PathBuf {
    match dir {
        Some(dir) if name == "." => dir.path().into(),
        Some(dir) => dir.path().join(name),
        None => name.into(),
    }
}

/// Reads `len` bytes, or to the end of the file.
fn read(file: &File, offset: u64, len: usize, pool: &Pool) -> io::Result<Bytes> {
    let mut buffer = pool.take(len);
    let mut filled = 0;
    while filled < len {
        match file.read_at(&mut buffer[filled..], offset + filled as u64)? {
            0 => break,
            count => filled += count,
        }
    }
    buffer.truncate(filled);
    Ok(buffer.freeze())
}

fn metadata(file: &File) -> io::Result<Metadata> {
    Metadata::try_from(&file.metadata()?)
}

/// If a pipe or terminal has taken a file's place, opening it must neither block nor make it the
/// controlling terminal.
const NO_SIDE_EFFECTS: OFlags = OFlags::NONBLOCK.union(OFlags::NOCTTY);
/// Linux itself ends a lease after `fs.lease-break-time`, which is 45 s by default.
const LEASE_WAIT_MAX: Duration = Duration::from_secs(60);
const LEASE_POLL: Duration = Duration::from_millis(10);
const BATCH_ENTRIES: usize = 128;
/// A batch of a listing takes about as long as this many calls that make or change a file.
const LISTING_BATCH_CALLS: u32 = 16;
/// The longest read or write that is made in a batch with other calls.
const SHORT_BYTES_MAX: usize = 64 << 10;
const XATTR_USUAL_BYTES_MAX: usize = 256;
const XATTR_SIZE_MAX: usize = 64 << 10;
