//! This machine as a side of a copy. Every system call is made off the event loop.

mod acl;
mod destination;

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use bytes::Bytes;
use flitfs_runtime::Pool;
use rustix::fs::{self, Mode, OFlags, SeekFrom};
use rustix::io::Errno;

pub(super) use self::destination::LocalDir;
use super::side::{Reader, Source};
use crate::acl::Acl;
use crate::task::blocking;
use crate::{Cause, Error, Follow, Metadata, NestedExports, Result, escape, path};

/// An open file or directory, with its path for messages.
#[derive(Clone)]
pub(super) struct LocalFile(Arc<(File, PathBuf)>);

impl LocalFile {
    fn new(file: File, path: PathBuf) -> Self {
        Self(Arc::new((file, path)))
    }

    fn file(&self) -> &File {
        &self.0.0
    }

    fn path(&self) -> &Path {
        &self.0.1
    }

    /// Runs `work` on a blocking thread. An error names this file.
    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&File) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        let done = blocking(move || work(this.file())).await;
        done.map_err(|error| Error::new(escape(self.path()), error))
    }

    /// Runs `work` on a blocking thread, for a name in this directory. An error names that entry.
    async fn with_name<T: Send + 'static>(
        &self,
        name: &OsStr,
        work: impl FnOnce(&File, &OsStr) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        let owned = name.to_owned();
        let done = blocking(move || work(this.file(), &owned)).await;
        done.map_err(|error| Error::new(escape(&self.path().join(name)), error))
    }
}

/// A name in an open directory.
pub(super) struct LocalEntry {
    /// `None` for the working directory, where the name is a path from the user.
    dir: Option<LocalFile>,
    name: OsString,
    follow: Follow,
    metadata: Metadata,
}

pub(super) struct LocalListing {
    dir: LocalFile,
    /// `None` after the last entry.
    stream: Option<fs::Dir>,
    ready: VecDeque<Result<LocalEntry>>,
}

impl LocalEntry {
    pub(super) async fn find(path: &Path, follow: Follow) -> Result<Self> {
        let name = path.into();
        blocking(move || Self::look_up(None, name, follow)).await
    }

    fn look_up(dir: Option<LocalFile>, name: OsString, follow: Follow) -> Result<Self> {
        let found = open_at(
            dir.as_ref().map(LocalFile::file),
            &name,
            follow,
            OFlags::PATH,
        );
        match found.and_then(|file| metadata(&file)) {
            Ok(metadata) => Ok(Self {
                dir,
                name,
                follow,
                metadata,
            }),
            Err(error) => Err(Error::new(escape(&full_path(&dir, &name)), error)),
        }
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
        let dir = self.dir.clone();
        let name = self.name.clone();
        let follow = self.follow;
        let file =
            blocking(move || open_at(dir.as_ref().map(LocalFile::file), &name, follow, flags));
        let file = file.await.map_err(|error| self.error(error.into()))?;
        Ok(LocalFile::new(file, full_path(&self.dir, &self.name)))
    }
}

impl Source for LocalEntry {
    type Listing = LocalListing;
    type Reader = LocalFile;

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
        self.open_with(OFlags::PATH).await?.with(metadata).await
    }

    async fn acl(&self) -> Result<Acl> {
        let dir = self.dir.clone();
        let name = self.name.clone();
        let follow = self.follow;
        let metadata = self.metadata;
        let acl = blocking(move || {
            // A path saves opening the file, but may be too long.
            acl::of_path(&full_path(&dir, &name), &metadata).or_else(|_| {
                let file = open_at(
                    dir.as_ref().map(LocalFile::file),
                    &name,
                    follow,
                    NO_SIDE_EFFECTS,
                )?;
                acl::of_file(&file, &metadata)
            })
        });
        acl.await.map_err(|error| self.error(error.into()))
    }

    async fn cross(self, _: &NestedExports) -> Result<Self> {
        Ok(self)
    }

    async fn follow(self) -> Result<Self> {
        blocking(move || Self::look_up(self.dir, self.name, Follow::Yes)).await
    }

    async fn target(&self) -> Result<PathBuf> {
        let link = self.open_with(OFlags::PATH).await?;
        let target = link.with(|link| Ok(fs::readlinkat(link, "", [])?)).await?;
        Ok(OsString::from_vec(target.into_bytes()).into())
    }

    async fn list(&self) -> Result<LocalListing> {
        let dir = self.open_with(OFlags::DIRECTORY).await?;
        let stream = dir.with(|dir| Ok(fs::Dir::new(dir.try_clone()?)?)).await?;
        Ok(LocalListing {
            dir,
            stream: Some(stream),
            ready: VecDeque::new(),
        })
    }

    async fn next(listing: &mut LocalListing) -> Option<Result<Self>> {
        while listing.ready.is_empty() {
            let dir = listing.dir.clone();
            let stream = listing.stream.take()?;
            *listing = blocking(move || LocalListing::read_batch(dir, stream)).await;
        }
        listing.ready.pop_front()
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
        file.with(move |file| {
            let acl = acl::of_file(file, &found)?;
            Ok((read(file, 0, len, &pool)?, metadata(file)?, acl))
        })
        .await
    }
}

impl LocalListing {
    fn read_batch(dir: LocalFile, mut stream: fs::Dir) -> Self {
        let batch: Vec<_> = stream.by_ref().take(BATCH_ENTRIES).collect();
        let has_more = batch.len() == BATCH_ENTRIES && batch.iter().all(Result::is_ok);
        let ready = batch.into_iter().filter_map(|entry| match entry {
            Ok(entry) if path::is_dot(entry.file_name().to_bytes()) => None,
            Ok(entry) => {
                let name = OsStr::from_bytes(entry.file_name().to_bytes()).into();
                Some(LocalEntry::look_up(Some(dir.clone()), name, Follow::No))
            }
            Err(errno) => Some(Err(Error::new(escape(dir.path()), errno))),
        });
        Self {
            ready: ready.collect(),
            stream: has_more.then_some(stream),
            dir,
        }
    }
}

impl Reader for LocalFile {
    async fn read_piece(&self, offset: u64, len: usize, pool: &Pool) -> Result<(Bytes, Metadata)> {
        let pool = pool.clone();
        self.with(move |file| Ok((read(file, offset, len, &pool)?, metadata(file)?)))
            .await
    }

    fn finds_holes(&self) -> bool {
        true
    }

    async fn next_data(&self, offset: u64) -> Result<Option<Range<u64>>> {
        self.with(move |file| {
            let start = fs::seek(file, SeekFrom::Data(offset));
            match start.and_then(|start| Ok(start..fs::seek(file, SeekFrom::Hole(start))?)) {
                Ok(data) => Ok(Some(data)),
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
    let dir = dir.map_or(fs::CWD, std::os::fd::AsFd::as_fd);
    let flags = match follow {
        Follow::Yes => flags | OFlags::CLOEXEC,
        Follow::No => flags | OFlags::CLOEXEC | OFlags::NOFOLLOW,
    };
    // With `O_NONBLOCK`, an open asks the holder of a lease to let go, but does not wait for that.
    let started = Instant::now();
    loop {
        match fs::openat(dir, name, flags, Mode::empty()) {
            Err(Errno::AGAIN) if started.elapsed() < LEASE_WAIT_MAX => thread::sleep(LEASE_POLL),
            opened => return Ok(opened?.into()),
        }
    }
}

fn full_path(dir: &Option<LocalFile>, name: &OsStr) -> PathBuf {
    dir.as_ref()
        .map_or(Path::new(""), LocalFile::path)
        .join(name)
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
