//! A local directory as the destination of a copy.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use rustix::fs::{self, Access, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::flush::Flush;
use super::inode::{set_mode_and_times, timestamps};
use super::{Disk, LocalEntry, LocalFile, SHORT_BYTES_MAX, full_path, metadata, open_at};
use crate::copy::side::{self, Destination, Source, TempFile};
use crate::mount::{SetAttributes, Stability};
use crate::{Follow, Metadata, NestedExports, Result};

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
        let flags = OFlags::PATH | OFlags::DIRECTORY;
        let owned = path.to_owned();
        let opened = entry.disk.batcher.run(move || {
            let dir = open_at(None, owned.as_ref(), Follow::Yes, flags)?;
            io::Result::Ok((Flush::of(&dir), dir))
        });
        let (flush, dir) = opened.await.map_err(|error| entry.error(error.into()))?;
        let disk = Disk {
            flush,
            ..entry.disk
        };
        Ok(Self {
            dir: LocalFile::new(dir, path.into(), disk),
            metadata: entry.metadata,
            is_new: false,
            is_readable: false,
        })
    }

    /// Opens the directory `name`. Given a `mode`, it first makes it unless the name is taken.
    async fn enter(&self, name: &OsStr, mode: Option<u32>) -> Result<Self> {
        let mut disk = self.dir.disk().clone();
        let entered = self.dir.with_name(name, move |parent, name| {
            let is_new = match mode.map(|mode| fs::mkdirat(parent, name, Mode::from(mode))) {
                Some(Ok(())) => true,
                None | Some(Err(Errno::EXIST)) => false,
                Some(Err(errno)) => return Err(errno.into()),
            };
            let dir = open_at(Some(parent), name, Follow::No, OFlags::DIRECTORY)?;
            let metadata = metadata(&dir)?;
            if metadata.device != disk.device {
                disk.device = metadata.device;
                disk.flush = Flush::of(&dir);
            }
            Ok((dir, metadata, is_new, disk))
        });
        let (dir, metadata, is_new, disk) = entered.await?;
        Ok(Self {
            dir: LocalFile::new(dir, self.dir.path().join(name), disk),
            metadata,
            is_new,
            is_readable: true,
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
            file: LocalFile::new(file, self.dir.path().join(name), self.dir.disk().clone()),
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
    /// A path, and the file's device and inode numbers. A tree may have more linked files than a
    /// process can keep open.
    type Link = (PathBuf, (u64, u64));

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
            has_plain_acl: false,
            disk: self.dir.disk().clone(),
        }
    }

    async fn look_up(&self, name: &OsStr) -> Result<LocalEntry> {
        self.dir.look_up(name).await
    }

    async fn inode(&self, file: &LocalEntry) -> Result<LocalFile> {
        // A directory that was opened to be read can be changed even if it cannot be searched.
        if file.name == "." && self.is_readable {
            return Ok(self.dir.clone());
        }
        file.inode().await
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

    async fn remove_dir(&self, entry: &LocalEntry) -> Result<()> {
        let rmdir = |dir: &File, name: &OsStr| Ok(fs::unlinkat(dir, name, AtFlags::REMOVEDIR)?);
        self.dir.with_name(&entry.name, rmdir).await
    }

    async fn open_dir(&self, entry: &LocalEntry) -> Result<Self> {
        self.enter(&entry.name, None).await
    }

    async fn create_dir(&self, name: &OsStr, mode: u32) -> Result<Self> {
        self.enter(name, Some(mode)).await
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
        self.dir.with_own_thread(flush).await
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

    fn link_to(file: &LocalEntry) -> Self::Link {
        (full_path(&file.dir, &file.name), file.metadata.id())
    }

    async fn hard_link(&self, file: &Self::Link, name: &OsStr, temporary: OsString) -> Result<()> {
        let (path, id) = file.clone();
        let linked = self.dir.with_name(name, move |dir, name| {
            fs::linkat(fs::CWD, path, dir, &temporary, AtFlags::empty())?;
            let publish = || {
                // The path may lead to some other file by now.
                let linked = fs::statat(dir, &temporary, AtFlags::SYMLINK_NOFOLLOW)?;
                if Metadata::try_from(&linked)?.id() != id {
                    return Err(Errno::NOENT.into());
                }
                Ok(fs::renameat(dir, &temporary, dir, name)?)
            };
            publish().or_else(|error| unlink(dir, &temporary).and(Err(error)))
        });
        linked.await
    }

    async fn create_temp_file(
        &self,
        name: &OsStr,
        temporary: OsString,
        contents: Option<&Bytes>,
    ) -> Result<(LocalTempFile, usize)> {
        let contents = contents.filter(|it| it.len() <= SHORT_BYTES_MAX);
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
        let written = self.0.file.with_bytes(data.len(), move |file| {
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
        let renamed = self.0.file.with_own_thread(move |file| {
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
        let file = &self.0.file;
        let set = move |file: &File| set_mode_and_times(file, settings.unwrap_or_default());
        let rename = move |_: &File| {
            let dir = this.dir.file();
            Ok(fs::renameat(dir, &*this.temporary.lock(), dir, &this.name)?)
        };
        if matches!(file.disk().flush, Flush::Needless) {
            return file
                .with(move |file| set(file).and_then(|()| rename(file)))
                .await;
        }
        file.with(set).await?;
        file.flush().await?;
        file.with(rename).await
    }

    async fn discard(&self) -> Result<()> {
        let temporary = self.0.temporary.lock().clone();
        self.0.dir.with_name(&temporary, unlink).await
    }
}

fn unlink(dir: &File, name: &OsStr) -> io::Result<()> {
    Ok(fs::unlinkat(dir, name, AtFlags::empty())?)
}
