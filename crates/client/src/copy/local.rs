//! This machine as a side of a copy. Every system call is made off the event loop.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use flitfs_rpc::rdma::Pool;
use rustix::fs::{self, AtFlags, Mode, OFlags, SeekFrom, Timespec, Timestamps};
use rustix::io::Errno;

use super::side::{self, Destination, Draft, OPEN_DIRECTORY_MODE, Reader, Source};
use crate::metadata::MODE_BITS;
use crate::model::Stability;
use crate::path::{self, Follow};
use crate::task::{blocking, lock};
use crate::{Cause, Error, FileType, Metadata, Result, escape};

/// An open file or directory, and what the user calls it.
#[derive(Clone)]
pub(super) struct Open(Arc<(File, PathBuf)>);

impl Open {
    fn new(file: File, path: PathBuf) -> Self {
        Self(Arc::new((file, path)))
    }

    fn file(&self) -> &File {
        &self.0.0
    }

    fn path(&self) -> &Path {
        &self.0.1
    }

    /// Does `work` on the file; a failure is the file's.
    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&File) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = self.clone();
        let done = blocking(move || work(this.file())).await;
        done.map_err(|error| Error::new(escape(self.path()), error))
    }

    /// Does `work` on a name in this directory; a failure is that name's.
    async fn with_name<T: Send + 'static>(
        &self,
        name: &OsStr,
        work: impl FnOnce(&File, &OsStr) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (this, owned) = (self.clone(), name.to_owned());
        let done = blocking(move || work(this.file(), &owned)).await;
        done.map_err(|error| Error::new(escape(&self.path().join(name)), error))
    }
}

/// A name in an open directory.
pub(super) struct LocalEntry {
    /// `None` for the working directory, where the name is a path from the user.
    dir: Option<Open>,
    name: OsString,
    follow: Follow,
    metadata: Metadata,
}

pub(super) struct Listing {
    dir: Open,
    /// `None` after the last entry.
    stream: Option<fs::Dir>,
    ready: VecDeque<Result<LocalEntry>>,
}

impl LocalEntry {
    pub(super) async fn find(path: &Path, follow: Follow) -> Result<Self> {
        let name = path.into();
        blocking(move || Self::look_up(None, name, follow)).await
    }

    fn look_up(dir: Option<Open>, name: OsString, follow: Follow) -> Result<Self> {
        let found = open_at(dir.as_ref().map(Open::file), &name, follow, OFlags::PATH);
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

    /// Opens the very file that was found.
    async fn reopen(&self, flags: OFlags) -> Result<Open> {
        let file = self.open_with(flags | HARMLESS).await?;
        match file.with(metadata).await?.id() == self.metadata.id() {
            true => Ok(file),
            false => Err(self.error(Errno::NOENT.into())),
        }
    }

    async fn open_with(&self, flags: OFlags) -> Result<Open> {
        let (dir, name, follow) = (self.dir.clone(), self.name.clone(), self.follow);
        let file = blocking(move || open_at(dir.as_ref().map(Open::file), &name, follow, flags));
        let file = file.await.map_err(|error| self.error(error.into()))?;
        Ok(Open::new(file, full_path(&self.dir, &self.name)))
    }
}

impl Source for LocalEntry {
    type Listing = Listing;
    type Reader = Open;

    fn name(&self) -> &OsStr {
        &self.name
    }

    fn found(&self) -> &Metadata {
        &self.metadata
    }

    fn error(&self, cause: Cause) -> Error {
        Error::new(escape(&full_path(&self.dir, &self.name)), cause)
    }

    async fn stat(&self) -> Result<Metadata> {
        self.open_with(OFlags::PATH).await?.with(metadata).await
    }

    async fn follow(self) -> Result<Self> {
        blocking(move || Self::look_up(self.dir, self.name, Follow::Yes)).await
    }

    async fn target(&self) -> Result<PathBuf> {
        let link = self.open_with(OFlags::PATH).await?;
        let target = link.with(|link| Ok(fs::readlinkat(link, "", [])?)).await?;
        Ok(OsString::from_vec(target.into_bytes()).into())
    }

    async fn list(&self) -> Result<Listing> {
        let dir = self.open_with(OFlags::DIRECTORY).await?;
        let stream = dir.with(|dir| Ok(fs::Dir::new(dir.try_clone()?)?)).await?;
        Ok(Listing {
            dir,
            stream: Some(stream),
            ready: VecDeque::new(),
        })
    }

    async fn next(listing: &mut Listing) -> Option<Result<Self>> {
        while listing.ready.is_empty() {
            let (dir, stream) = (listing.dir.clone(), listing.stream.take()?);
            *listing = blocking(move || Listing::read_batch(dir, stream)).await;
        }
        listing.ready.pop_front()
    }

    async fn open(&self) -> Result<Open> {
        self.open_with(HARMLESS).await
    }
}

impl Listing {
    fn read_batch(dir: Open, mut stream: fs::Dir) -> Self {
        let batch: Vec<_> = stream.by_ref().take(BATCH_ENTRIES).collect();
        let goes_on = batch.len() == BATCH_ENTRIES && batch.iter().all(Result::is_ok);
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
            stream: goes_on.then_some(stream),
            dir,
        }
    }
}

impl Reader for Open {
    async fn read_piece(&self, offset: u64, len: usize, pool: &Pool) -> Result<(Bytes, Metadata)> {
        let mut buffer = pool.take(len);
        self.with(move |file| {
            let mut filled = 0;
            while filled < len {
                match file.read_at(&mut buffer[filled..], offset + filled as u64)? {
                    0 => break,
                    count => filled += count,
                }
            }
            buffer.truncate(filled);
            Ok((buffer.freeze(), metadata(file)?))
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
                Ok(data) => Ok(Some(data)),
                Err(Errno::NXIO) => Ok(None),
                // Some of the kernel's own files cannot tell.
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

#[derive(Clone)]
pub(super) struct LocalDir {
    dir: Open,
    metadata: Metadata,
    is_new: bool,
}

impl LocalDir {
    pub(super) async fn open(path: &Path) -> Result<Self> {
        let entry = LocalEntry::find(path, Follow::Yes).await?;
        // Only searching it is needed: it may be a drop box that we cannot read.
        let dir = entry.open_with(OFlags::PATH | OFlags::DIRECTORY).await?;
        Ok(Self {
            dir,
            metadata: entry.metadata,
            is_new: false,
        })
    }

    fn temporary(&self, file: File, name: &OsStr, temporary: OsString) -> LocalDraft {
        LocalDraft(Arc::new(Temporary {
            dir: self.dir.clone(),
            file: Open::new(file, self.dir.path().join(name)),
            temporary: Mutex::new(temporary),
            name: name.into(),
            turn: Mutex::new(()),
        }))
    }
}

impl Destination for LocalDir {
    type Draft = LocalDraft;
    type Entry = LocalEntry;

    fn opened(&self) -> &Metadata {
        &self.metadata
    }

    fn is_new(&self) -> bool {
        self.is_new
    }

    fn itself(&self) -> LocalEntry {
        LocalEntry {
            dir: Some(self.dir.clone()),
            name: ".".into(),
            follow: Follow::No,
            metadata: self.metadata,
        }
    }

    async fn look_up(&self, name: &OsStr) -> Result<LocalEntry> {
        let (dir, name) = (Some(self.dir.clone()), name.into());
        blocking(move || LocalEntry::look_up(dir, name, Follow::No)).await
    }

    async fn set_mode(&self, file: &LocalEntry, mode: u32) -> Result<()> {
        let set = move |file: &File| {
            fs::fchmod(file, Mode::from(mode))?;
            file.sync_all()
        };
        file.reopen(OFlags::RDONLY).await?.with(set).await
    }

    async fn remove(&self, entry: &LocalEntry) -> Result<()> {
        self.dir.with_name(&entry.name, unlink).await
    }

    async fn enter(&self, name: &OsStr) -> Result<Self> {
        let entered = self.dir.with_name(name, |parent, name| {
            let is_new = match fs::mkdirat(parent, name, Mode::from(OPEN_DIRECTORY_MODE)) {
                Ok(()) => true,
                Err(Errno::EXIST) => false,
                Err(errno) => return Err(errno.into()),
            };
            let dir = open_at(Some(parent), name, Follow::No, OFlags::DIRECTORY)?;
            let metadata = metadata(&dir)?;
            if metadata.mode | OPEN_DIRECTORY_MODE != metadata.mode {
                fs::fchmod(&dir, Mode::from(metadata.mode | OPEN_DIRECTORY_MODE))?;
            }
            Ok((dir, metadata, is_new))
        });
        let (dir, metadata, is_new) = entered.await?;
        let dir = Open::new(dir, self.dir.path().join(name));
        Ok(Self {
            dir,
            metadata,
            is_new,
        })
    }

    async fn finish(&self, source: Option<&Metadata>) -> Result<()> {
        let finish = |source: Option<Metadata>, dir: &File| {
            let dir = open_at(Some(dir), ".".as_ref(), Follow::No, OFlags::DIRECTORY);
            match (dir, source) {
                (Ok(dir), Some(source)) => settle(&dir, &source),
                (Ok(dir), None) => dir.sync_all(),
                (Err(error), None) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
                (Err(error), _) => Err(error),
            }
        };
        let source = source.copied();
        self.dir.with(move |dir| finish(source, dir)).await
    }

    async fn symlink(
        &self,
        name: &OsStr,
        temporary: OsString,
        target: &Path,
        source: &Metadata,
    ) -> Result<()> {
        let (target, times) = (target.to_owned(), timestamps(source));
        let made = self.dir.with_name(name, move |dir, name| {
            fs::symlinkat(target, dir, &temporary)?;
            let published = fs::utimensat(dir, &temporary, &times, AtFlags::SYMLINK_NOFOLLOW)
                .and_then(|()| fs::renameat(dir, &temporary, dir, name));
            if published.is_err() {
                fs::unlinkat(dir, &temporary, AtFlags::empty())?;
            }
            Ok(published?)
        });
        made.await
    }

    async fn draft(
        &self,
        name: &OsStr,
        temporary: OsString,
        contents: Option<&Bytes>,
    ) -> Result<(LocalDraft, usize)> {
        let contents = contents.cloned().unwrap_or_default();
        let created = self.dir.with_name(name, move |dir, _| {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let file = fs::openat(dir, &temporary, flags, Mode::from(side::DRAFT_MODE))?;
            let file = File::from(file);
            // The write of the rest meets a failure again, and then has a draft to discard.
            let written = file.write_at(&contents, 0).unwrap_or(0);
            Ok((file, temporary, written))
        });
        let (file, temporary, written) = created.await?;
        Ok((self.temporary(file, name, temporary), written))
    }

    async fn adopt(
        &self,
        file: &LocalEntry,
        name: &OsStr,
        temporary: OsString,
    ) -> Result<LocalDraft> {
        let opened = file.reopen(OFlags::WRONLY).await?;
        let opened = opened.with(File::try_clone).await?;
        let draft = self.temporary(opened, name, file.name.clone());
        draft.checkpoint(temporary).await?;
        Ok(draft)
    }
}

#[derive(Clone)]
pub(super) struct LocalDraft(Arc<Temporary>);

struct Temporary {
    dir: Open,
    file: Open,
    temporary: Mutex<OsString>,
    name: OsString,
    /// The kernel takes one write to a file at a time, and the others would spin while they wait.
    turn: Mutex<()>,
}

impl Draft for LocalDraft {
    async fn write(&self, offset: u64, data: Bytes, _: Stability) -> Result<()> {
        if data.is_empty() {
            return Ok(());
        }
        let this = self.0.clone();
        let written = self.0.file.with(move |file| {
            let _turn = this.turn.lock();
            file.write_all_at(&data, offset)
        });
        written.await
    }

    async fn copy_from(&self, _: &crate::File, _: Range<u64>) -> Result<u64> {
        Ok(0)
    }

    async fn owner(&self) -> Result<u32> {
        Ok(self.0.file.with(metadata).await?.uid)
    }

    async fn set_len(&self, size: u64) -> Result<()> {
        self.0.file.with(move |file| file.set_len(size)).await
    }

    /// This machine cannot lose its cache and go on with the copy, so one flush at the end will do.
    async fn commit(&self) -> Result<()> {
        Ok(())
    }

    async fn checkpoint(&self, temporary: OsString) -> Result<()> {
        let this = self.0.clone();
        let renamed = self.0.file.with(move |file| {
            file.sync_data()?;
            let (dir, mut present) = (this.dir.file(), lock(&this.temporary));
            fs::renameat(dir, &*present, dir, &temporary)?;
            *present = temporary;
            Ok(())
        });
        renamed.await
    }

    async fn publish(&self, source: &Metadata) -> Result<()> {
        let (this, source) = (self.0.clone(), *source);
        let published = self.0.file.with(move |file| {
            settle(file, &source)?;
            let dir = this.dir.file();
            Ok(fs::renameat(dir, &*lock(&this.temporary), dir, &this.name)?)
        });
        published.await
    }

    async fn discard(&self) -> Result<()> {
        let temporary = lock(&self.0.temporary).clone();
        self.0.dir.with_name(&temporary, unlink).await
    }
}

fn unlink(dir: &File, name: &OsStr) -> io::Result<()> {
    Ok(fs::unlinkat(dir, name, AtFlags::empty())?)
}

fn open_at(dir: Option<&File>, name: &OsStr, follow: Follow, flags: OFlags) -> io::Result<File> {
    let dir = dir.map_or(fs::CWD, std::os::fd::AsFd::as_fd);
    let flags = match follow {
        Follow::Yes => flags | OFlags::CLOEXEC,
        Follow::No => flags | OFlags::CLOEXEC | OFlags::NOFOLLOW,
    };
    Ok(fs::openat(dir, name, flags, Mode::empty())?.into())
}

fn full_path(dir: &Option<Open>, name: &OsStr) -> PathBuf {
    dir.as_ref().map_or(Path::new(""), Open::path).join(name)
}

/// Gives `file` the mode and times of `source`, and puts it on stable storage.
fn settle(file: &File, source: &Metadata) -> io::Result<()> {
    fs::fchmod(file, Mode::from(side::mode_for(source, &metadata(file)?)))?;
    fs::futimens(file, &timestamps(source))?;
    file.sync_all()
}

fn timestamps(source: &Metadata) -> Timestamps {
    let timespec = |time: SystemTime| {
        let span = |span: Duration| Timespec::try_from(span).unwrap_or_default();
        let since = time.duration_since(SystemTime::UNIX_EPOCH);
        since.map_or_else(|before| -span(before.duration()), span)
    };
    Timestamps {
        last_access: timespec(source.accessed),
        last_modification: timespec(source.modified),
    }
}

fn metadata(file: &File) -> io::Result<Metadata> {
    let stat = file.metadata()?;
    let changed = Duration::new(stat.ctime().max(0) as u64, stat.ctime_nsec() as u32);
    Ok(Metadata {
        file_type: match fs::FileType::from_raw_mode(stat.mode()) {
            fs::FileType::RegularFile => FileType::Regular,
            fs::FileType::Directory => FileType::Directory,
            fs::FileType::Symlink => FileType::Symlink,
            fs::FileType::BlockDevice => FileType::BlockDevice,
            fs::FileType::CharacterDevice => FileType::CharacterDevice,
            fs::FileType::Socket => FileType::Socket,
            fs::FileType::Fifo => FileType::Fifo,
            fs::FileType::Unknown => return Err(io::ErrorKind::Unsupported.into()),
        },
        mode: stat.mode() & MODE_BITS,
        links: stat.nlink(),
        uid: stat.uid(),
        gid: stat.gid(),
        size: stat.size(),
        used: stat.blocks().saturating_mul(STAT_BLOCK_BYTES),
        device: stat.dev(),
        inode: stat.ino(),
        accessed: stat.accessed()?,
        modified: stat.modified()?,
        changed: SystemTime::UNIX_EPOCH + changed,
    })
}

/// Should a pipe or terminal have taken a file's place, opening it must do nothing.
const HARMLESS: OFlags = OFlags::NONBLOCK.union(OFlags::NOCTTY);
const BATCH_ENTRIES: usize = 128;
const STAT_BLOCK_BYTES: u64 = 512;
