//! A pinned file of the export.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use flitfs_runtime::Reservation;
use parking_lot::{Mutex, MutexGuard};
use rustix::fs::{Mode, OFlags, Statx};
use rustix::io::Result;

use super::access_cache::{AccessCache, CachedAcl};
use super::disk::DeferredClose;
use super::fd;
use super::volume::Volume;
use crate::digest::digest64;
use crate::{Attributes, Device, Entry, FileId, FileType, Timestamp};

pub(super) struct Inode {
    descriptors: DeferredClose<Descriptors>,
    pub(super) id: FileId,
    pub(super) key: FileKey,
    pub(super) volume: Arc<Volume>,
    pub(super) file_type: FileType,
    pub(super) fileid: u64,
    /// It never changes, and is kept because `fstat` does not report it.
    btime: Option<Timestamp>,
    /// Whether the link count drops to zero with the last name.
    pub(super) counts_links: bool,
    pub(super) acl: CachedAcl,
    pub(super) access: AccessCache,
    /// Whether this inode belongs to a client's open, and so keeps its descriptor until it is
    /// dropped.
    is_held: bool,
    was_sendfile_source: AtomicBool,
}

struct Descriptors {
    pin: OwnedFd,
    /// A regular file is opened at its first I/O.
    opened: Mutex<Option<OpenDescription>>,
    /// Counts the descriptors above, if the inode outlives a call. It is the last field, so that it
    /// is released after they are closed.
    reservation: OnceLock<Reservation>,
}

/// A file, and its attributes when it was found.
pub(super) type Found = (Arc<Inode>, Statx);

/// A regular file that is open for reading, writing or both.
#[derive(Clone)]
pub(super) struct OpenDescription {
    pub(super) file: Arc<File>,
    pub(super) access: OFlags,
}

/// A digest of an id, for tables that must be compact. Keys can collide, so a file that is found by
/// its key is checked against the id.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) struct FileKey(pub(super) u64);

impl Inode {
    /// Pins the top directory of an export.
    pub(super) fn root(path: &Path) -> io::Result<Self> {
        Self::root_with(path, false)
    }

    /// `is_clone` says that another export has the UUID of this one's file system.
    pub(super) fn root_with(path: &Path, is_clone: bool) -> io::Result<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let fd = rustix::fs::open(path, flags, Mode::empty())?;
        if let Err(errno) = fd::current_path(&fd) {
            return Err(io::Error::other(format!("/proc must be mounted: {errno}")));
        }
        let stat = fd::stat(&fd)?;
        let volume = Volume::top(fd.as_fd(), &stat, is_clone)?;
        Ok(Self::new(fd, &stat, volume)?)
    }

    pub(super) fn new(fd: OwnedFd, stat: &Statx, volume: Arc<Volume>) -> Result<Self> {
        let identity = volume.identify(fd.as_fd(), stat)?;
        Ok(Self {
            descriptors: volume.disk.deferred(Descriptors {
                pin: fd,
                opened: Mutex::default(),
                reservation: OnceLock::new(),
            }),
            id: identity.id,
            key: FileKey::of(&identity.id),
            volume,
            file_type: file_type(stat),
            fileid: identity.fileid,
            btime: fd::birth_time(stat),
            counts_links: identity.counts_links,
            acl: CachedAcl::default(),
            access: AccessCache::default(),
            is_held: false,
            was_sendfile_source: AtomicBool::new(false),
        })
    }

    /// Pins the same file once more, for a client's open.
    pub(super) fn duplicate(&self, opened: OpenDescription) -> io::Result<Self> {
        Ok(Self {
            descriptors: self.volume.disk.deferred(Descriptors {
                pin: self.descriptors.pin.try_clone()?,
                opened: Mutex::new(Some(opened)),
                reservation: OnceLock::new(),
            }),
            volume: self.volume.clone(),
            acl: CachedAcl::default(),
            access: AccessCache::default(),
            is_held: true,
            was_sendfile_source: AtomicBool::new(false),
            ..*self
        })
    }

    /// The most descriptors that the inode can hold.
    pub(super) fn descriptors(&self) -> usize {
        1 + usize::from(self.file_type == FileType::Regular)
    }

    /// The reservation for the inode's descriptors, if it has one.
    pub(super) fn reservation(&self) -> &OnceLock<Reservation> {
        &self.descriptors.reservation
    }

    /// Event loops take this lock, so no file may be closed under it.
    pub(super) fn opened(&self) -> MutexGuard<'_, Option<OpenDescription>> {
        self.descriptors.opened.lock()
    }

    pub(super) fn note_sendfile(&self) {
        self.was_sendfile_source.store(true, Relaxed);
    }

    /// Whether a connection may still be using the inode's descriptor for `sendfile`.
    pub(super) fn may_be_in_sendfile(&self) -> bool {
        let is_shared = |opened: &OpenDescription| Arc::strong_count(&opened.file) > 1;
        self.was_sendfile_source.load(Relaxed) && self.opened().as_ref().is_some_and(is_shared)
    }

    pub(super) fn keep_open(&self, opened: OpenDescription) {
        let _replaced = self.opened().replace(opened);
    }

    /// Removes and returns the open description if `condition` holds, unless it belongs to a
    /// client's open.
    pub(super) fn close_if(
        &self,
        condition: impl FnOnce(&mut OpenDescription) -> bool,
    ) -> Option<OpenDescription> {
        self.opened()
            .take_if(|opened| !self.is_held && condition(opened))
    }

    pub(super) fn fsid(&self) -> u64 {
        self.volume.fsid()
    }

    pub(super) fn mount_point(&self) -> Result<PathBuf> {
        self.volume.mount_point()
    }

    pub(super) fn is_directory(&self) -> bool {
        self.file_type == FileType::Directory
    }

    /// The open file, if there is one, whatever it is open for.
    pub(super) fn file(&self) -> Option<Arc<File>> {
        Some(self.opened().as_ref()?.file.clone())
    }

    pub(super) fn attributes(&self, stat: &Statx) -> Attributes {
        Attributes {
            file_type: self.file_type,
            mode: u32::from(stat.stx_mode) & 0o7777,
            links: stat.stx_nlink,
            uid: stat.stx_uid,
            gid: stat.stx_gid,
            size: stat.stx_size,
            used: stat.stx_blocks.saturating_mul(512),
            device: Device {
                major: stat.stx_rdev_major,
                minor: stat.stx_rdev_minor,
            },
            fsid: self.fsid(),
            fileid: self.fileid,
            atime: fd::timestamp(stat.stx_atime),
            mtime: fd::timestamp(stat.stx_mtime),
            ctime: fd::timestamp(stat.stx_ctime),
            btime: self.btime,
            change: None,
        }
    }

    /// Reads the attributes afresh. It uses `fstat`, which is quicker than `statx`.
    #[allow(
        clippy::useless_conversion,
        clippy::unnecessary_cast,
        reason = "types vary by target"
    )]
    pub(super) fn read_attributes(&self) -> Result<Attributes> {
        let stat = rustix::fs::fstat(self)?;
        let time = |seconds, nanoseconds| Timestamp {
            seconds: i64::from(seconds),
            nanoseconds: nanoseconds as u32,
        };
        Ok(Attributes {
            file_type: self.file_type,
            mode: stat.st_mode & 0o7777,
            links: stat.st_nlink as u32,
            uid: stat.st_uid,
            gid: stat.st_gid,
            size: stat.st_size as u64,
            used: (stat.st_blocks as u64).saturating_mul(512),
            device: Device {
                major: rustix::fs::major(stat.st_rdev),
                minor: rustix::fs::minor(stat.st_rdev),
            },
            fsid: self.fsid(),
            fileid: self.fileid,
            atime: time(stat.st_atime, stat.st_atime_nsec),
            mtime: time(stat.st_mtime, stat.st_mtime_nsec),
            ctime: time(stat.st_ctime, stat.st_ctime_nsec),
            btime: self.btime,
            change: None,
        })
    }

    pub(super) fn entry(&self, stat: &Statx) -> Entry {
        Entry {
            id: self.id,
            attributes: self.attributes(stat),
        }
    }
}

impl AsFd for Inode {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptors.pin.as_fd()
    }
}

impl OpenDescription {
    pub(super) fn allows(&self, access: OFlags) -> bool {
        self.access == access || self.access == OFlags::RDWR
    }
}

impl From<(File, OFlags)> for OpenDescription {
    fn from((file, access): (File, OFlags)) -> Self {
        let file = Arc::new(file);
        Self { file, access }
    }
}

impl FileKey {
    pub(super) fn of(id: &FileId) -> Self {
        Self(digest64(&[id.as_bytes()]))
    }
}

fn file_type(stat: &Statx) -> FileType {
    match u32::from(stat.stx_mode) & libc::S_IFMT {
        libc::S_IFREG => FileType::Regular,
        libc::S_IFDIR => FileType::Directory,
        libc::S_IFLNK => FileType::Symlink,
        libc::S_IFBLK => FileType::BlockDevice,
        libc::S_IFCHR => FileType::CharDevice,
        libc::S_IFIFO => FileType::Fifo,
        _ => FileType::Socket,
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn fstat_gives_the_same_attributes_as_statx() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, [1; 5000]).unwrap();
        let before_1970 = UNIX_EPOCH - Duration::new(10, 20);
        file.as_file().set_modified(before_1970).unwrap();
        let volume = Inode::root(file.path().parent().unwrap()).unwrap().volume;
        for path in [file.path(), Path::new("/dev/urandom")] {
            let fd = rustix::fs::open(path, OFlags::PATH, Mode::empty()).unwrap();
            let stat = fd::stat(&fd).unwrap();
            let inode = Inode::new(fd, &stat, volume.clone()).unwrap();
            assert_eq!(inode.read_attributes(), Ok(inode.attributes(&stat)));
        }
    }
}
