//! A local directory as the destination of a copy.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, fchown};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use parking_lot::Mutex;
use rustix::fs::{self, Access, AtFlags, Mode, OFlags, Timespec, Timestamps};
use rustix::io::Errno;

use super::{LocalEntry, LocalFile, metadata, open_at};
use crate::copy::side::{self, Destination, Inode, NEW_DIRECTORY_MODE, TempFile};
use crate::mount::{SetAttributes, SetTime, Stability};
use crate::task::blocking;
use crate::{Follow, Metadata, NestedExports, Result, escape};

#[derive(Clone)]
pub(in crate::copy) struct LocalDir {
    dir: LocalFile,
    metadata: Metadata,
    is_new: bool,
    /// Whether `dir` is open for reading, and not just as a path.
    is_readable: bool,
}

impl LocalDir {
    pub(in crate::copy) async fn open(path: &Path) -> Result<Self> {
        let entry = LocalEntry::find(path, Follow::Yes).await?;
        // Only search permission is needed: the directory may be a drop box that we cannot read.
        let dir = entry.open_with(OFlags::PATH | OFlags::DIRECTORY).await?;
        Ok(Self {
            dir,
            metadata: entry.metadata,
            is_new: false,
            is_readable: false,
        })
    }

    fn temp_file(
        &self,
        file: File,
        opened: Metadata,
        name: &OsStr,
        temporary: OsString,
    ) -> LocalTempFile {
        LocalTempFile(Arc::new(LocalTempFileInner {
            dir: self.dir.clone(),
            file: LocalFile::new(file, self.dir.path().join(name)),
            opened,
            temporary: Mutex::new(temporary),
            name: name.into(),
            write_lock: Mutex::new(()),
        }))
    }
}

impl Destination for LocalDir {
    type TempFile = LocalTempFile;
    type Inode = LocalFile;
    type Entry = LocalEntry;

    fn initial_metadata(&self) -> &Metadata {
        &self.metadata
    }

    fn is_new(&self) -> bool {
        self.is_new
    }

    fn as_entry(&self) -> LocalEntry {
        LocalEntry {
            dir: Some(self.dir.clone()),
            name: ".".into(),
            follow: Follow::No,
            metadata: self.metadata,
        }
    }

    async fn look_up(&self, name: &OsStr) -> Result<LocalEntry> {
        let dir = Some(self.dir.clone());
        let name = name.into();
        blocking(move || LocalEntry::look_up(dir, name, Follow::No)).await
    }

    async fn inode(&self, file: &LocalEntry) -> Result<LocalFile> {
        // A directory that was opened to be read can be changed even if it cannot be searched.
        if file.name == "." && self.is_readable {
            return Ok(self.dir.clone());
        }
        file.reopen(OFlags::RDONLY).await
    }

    async fn may_write(&self, file: &LocalEntry) -> Result<bool> {
        let may_write = self.dir.with_name(&file.name, |dir, name| {
            match fs::accessat(dir, name, Access::WRITE_OK, AtFlags::EACCESS) {
                Err(Errno::ACCESS) => Ok(false),
                checked => Ok(checked.map(|()| true)?),
            }
        });
        may_write.await
    }

    async fn remove(&self, entry: &LocalEntry) -> Result<()> {
        self.dir.with_name(&entry.name, unlink).await
    }

    async fn open_or_create_dir(&self, name: &OsStr) -> Result<Self> {
        let entered = self.dir.with_name(name, |parent, name| {
            let is_new = match fs::mkdirat(parent, name, Mode::from(NEW_DIRECTORY_MODE)) {
                Ok(()) => true,
                Err(Errno::EXIST) => false,
                Err(errno) => return Err(errno.into()),
            };
            let dir = open_at(Some(parent), name, Follow::No, OFlags::DIRECTORY)?;
            let metadata = metadata(&dir)?;
            Ok((dir, metadata, is_new))
        });
        let (dir, metadata, is_new) = entered.await?;
        let dir = LocalFile::new(dir, self.dir.path().join(name));
        Ok(Self {
            dir,
            metadata,
            is_new,
            is_readable: true,
        })
    }

    async fn cross(self, _: &NestedExports) -> Result<Self> {
        Ok(self)
    }

    async fn flush(&self) -> Result<()> {
        let flush =
            |dir: &File| match open_at(Some(dir), ".".as_ref(), Follow::No, OFlags::DIRECTORY) {
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Ok(()),
                dir => dir?.sync_all(),
            };
        self.dir.with(flush).await
    }

    async fn symlink(
        &self,
        name: &OsStr,
        temporary: OsString,
        target: &Path,
        source: &Metadata,
    ) -> Result<()> {
        let target = target.to_owned();
        let times = timestamps(source.accessed, source.modified);
        let made = self.dir.with_name(name, move |dir, name| {
            fs::symlinkat(target, dir, &temporary)?;
            let published = match fs::utimensat(dir, &temporary, &times, AtFlags::SYMLINK_NOFOLLOW)
            {
                // Not every file system sets the times of a symlink.
                Ok(()) | Err(Errno::PERM | Errno::ACCESS | Errno::OPNOTSUPP) => {
                    fs::renameat(dir, &temporary, dir, name)
                }
                failed => failed,
            };
            if published.is_err() {
                fs::unlinkat(dir, &temporary, AtFlags::empty())?;
            }
            Ok(published?)
        });
        made.await
    }

    async fn create_temp_file(
        &self,
        name: &OsStr,
        temporary: OsString,
        contents: Option<&Bytes>,
    ) -> Result<(LocalTempFile, usize)> {
        let contents = contents.cloned().unwrap_or_default();
        let created = self.dir.with_name(name, move |dir, _| {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let file = fs::openat(dir, &temporary, flags, Mode::from(side::TEMP_FILE_MODE))?;
            let file = File::from(file);
            // A failure is ignored here. The caller's write of the rest meets it again, and by then
            // has a file to discard.
            let written = file.write_at(&contents, 0).unwrap_or(0);
            Ok((metadata(&file)?, file, temporary, written))
        });
        let (opened, file, temporary, written) = created.await?;
        Ok((self.temp_file(file, opened, name, temporary), written))
    }

    async fn adopt(
        &self,
        file: &LocalEntry,
        name: &OsStr,
        temporary: OsString,
    ) -> Result<LocalTempFile> {
        let opened = file.reopen(OFlags::WRONLY).await?;
        let opened = opened.with(File::try_clone).await?;
        let temp_file = self.temp_file(opened, file.metadata, name, file.name.clone());
        temp_file.checkpoint(temporary).await?;
        Ok(temp_file)
    }
}

#[derive(Clone)]
pub(in crate::copy) struct LocalTempFile(Arc<LocalTempFileInner>);

struct LocalTempFileInner {
    dir: LocalFile,
    file: LocalFile,
    opened: Metadata,
    temporary: Mutex<OsString>,
    name: OsString,
    /// Serializes writes. The kernel does one write to a file at a time, and the other threads
    /// would spin while they wait.
    write_lock: Mutex<()>,
}

impl TempFile for LocalTempFile {
    type Inode = LocalFile;

    fn initial_metadata(&self) -> &Metadata {
        &self.0.opened
    }

    fn inode(&self) -> LocalFile {
        self.0.file.clone()
    }

    async fn write(&self, offset: u64, data: Bytes, _: Stability) -> Result<()> {
        if data.is_empty() {
            return Ok(());
        }
        let this = self.0.clone();
        let written = self.0.file.with(move |file| {
            let _guard = this.write_lock.lock();
            file.write_all_at(&data, offset)
        });
        written.await
    }

    async fn copy_from(&self, _: &crate::File, _: Range<u64>) -> Result<u64> {
        Ok(0)
    }

    async fn set_len(&self, size: u64) -> Result<()> {
        self.0.file.with(move |file| file.set_len(size)).await
    }

    /// If this machine loses its page cache, the copy ends too. So one flush, in `publish`, is
    /// enough.
    async fn commit(&self) -> Result<()> {
        Ok(())
    }

    async fn checkpoint(&self, temporary: OsString) -> Result<()> {
        let this = self.0.clone();
        let renamed = self.0.file.with(move |file| {
            file.sync_data()?;
            let dir = this.dir.file();
            let mut present = this.temporary.lock();
            fs::renameat(dir, &*present, dir, &temporary)?;
            *present = temporary;
            Ok(())
        });
        renamed.await
    }

    async fn publish(&self, settings: Option<SetAttributes>) -> Result<()> {
        let this = self.0.clone();
        let published = self.0.file.with(move |file| {
            set_and_flush(file, settings.unwrap_or_default())?;
            let dir = this.dir.file();
            Ok(fs::renameat(dir, &*this.temporary.lock(), dir, &this.name)?)
        });
        published.await
    }

    async fn discard(&self) -> Result<()> {
        let temporary = self.0.temporary.lock().clone();
        self.0.dir.with_name(&temporary, unlink).await
    }
}

impl Inode for LocalFile {
    fn subject(&self) -> impl Display {
        escape(self.path())
    }

    async fn stat(&self) -> Result<Metadata> {
        self.with(metadata).await
    }

    async fn set(&self, settings: SetAttributes) -> Result<Option<Metadata>> {
        self.with(move |file| {
            if settings.uid.or(settings.gid).is_some() {
                fchown(file, settings.uid, settings.gid)?;
            }
            if settings.mode.is_some() || settings.modified.is_some() {
                set_and_flush(file, settings)?;
            }
            metadata(file).map(Some)
        })
        .await
    }
}

fn unlink(dir: &File, name: &OsStr) -> io::Result<()> {
    Ok(fs::unlinkat(dir, name, AtFlags::empty())?)
}

/// Gives `file` a mode and times, and puts it on stable storage.
fn set_and_flush(file: &File, settings: SetAttributes) -> io::Result<()> {
    if let Some(mode) = settings.mode {
        fs::fchmod(file, Mode::from(mode))?;
    }
    if let Some((SetTime::Client(accessed), SetTime::Client(modified))) =
        settings.accessed.zip(settings.modified)
    {
        fs::futimens(file, &timestamps(accessed, modified))?;
    }
    file.sync_all()
}

fn timestamps(accessed: SystemTime, modified: SystemTime) -> Timestamps {
    let timespec = |time: SystemTime| {
        let span = |span: Duration| Timespec::try_from(span).unwrap_or_default();
        let since = time.duration_since(SystemTime::UNIX_EPOCH);
        since.map_or_else(|before| -span(before.duration()), span)
    };
    Timestamps {
        last_access: timespec(accessed),
        last_modification: timespec(modified),
    }
}
