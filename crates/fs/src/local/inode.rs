//! A pinned file of the export.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use rustix::fs::{Mode, OFlags, Statx};
use rustix::io::Result;

use super::acl::CachedAcl;
use super::budget::Permit;
use super::fd;
use super::kernel_check::AccessCache;
use super::volume::Volume;
use crate::digest::digest64;
use crate::lock::lock;
use crate::{Attributes, Device, Entry, FileId, FileType};

pub(crate) struct Inode {
    fd: OwnedFd,
    pub(crate) id: FileId,
    pub(super) key: Key,
    pub(super) volume: Arc<Volume>,
    pub(super) file_type: FileType,
    pub(super) fileid: u64,
    /// Whether the link count drops to zero with the last name.
    pub(super) counts_links: bool,
    /// A regular file is opened at its first I/O.
    pub(super) opened: Mutex<Option<Opened>>,
    pub(super) acl: CachedAcl,
    pub(super) access: AccessCache,
    /// Marks the inode of a client's open, which stays open for as long as it lives.
    held: Option<Permit>,
}

/// A regular file that is open for reading, writing or both.
#[derive(Clone)]
pub(super) struct Opened {
    pub(super) file: Arc<File>,
    pub(super) access: OFlags,
}

/// A digest of an id, for tables that must be compact. What it leads to is checked against the id.
#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) struct Key(pub(super) u64);

impl Inode {
    /// Pins the top directory of an export.
    pub(crate) fn root(path: &Path) -> io::Result<Self> {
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
            fd,
            id: identity.id,
            key: Key::of(&identity.id),
            volume,
            file_type: file_type(stat),
            fileid: identity.fileid,
            counts_links: identity.counts_links,
            opened: Mutex::default(),
            acl: CachedAcl::default(),
            access: AccessCache::default(),
            held: None,
        })
    }

    /// Pins the same file once more, for a client's open.
    pub(super) fn duplicate(&self, opened: Opened, held: Permit) -> io::Result<Self> {
        Ok(Self {
            fd: self.fd.try_clone()?,
            volume: self.volume.clone(),
            opened: Mutex::new(Some(opened)),
            acl: CachedAcl::default(),
            access: AccessCache::default(),
            held: Some(held),
            ..*self
        })
    }

    /// Takes the open file away if `condition` holds, unless it is that of a client's open.
    pub(super) fn close_if(&self, condition: impl FnOnce(&mut Opened) -> bool) -> Option<Opened> {
        lock(&self.opened).take_if(|opened| self.held.is_none() && condition(opened))
    }

    pub(crate) fn fsid(&self) -> u64 {
        self.volume.fsid()
    }

    pub(crate) fn mount_point(&self) -> Result<PathBuf> {
        self.volume.mount_point()
    }

    pub(super) fn is_directory(&self) -> bool {
        self.file_type == FileType::Directory
    }

    /// The open file, if there is one, whatever it is open for.
    pub(super) fn file(&self) -> Option<Arc<File>> {
        Some(lock(&self.opened).as_ref()?.file.clone())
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
        }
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
        self.fd.as_fd()
    }
}

impl Opened {
    pub(super) fn allows(&self, access: OFlags) -> bool {
        self.access == access || self.access == OFlags::RDWR
    }
}

impl From<(File, OFlags)> for Opened {
    fn from((file, access): (File, OFlags)) -> Self {
        let file = Arc::new(file);
        Self { file, access }
    }
}

impl Key {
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
