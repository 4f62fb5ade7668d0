//! Persistent ids for file systems and for the files on them.
//! `docs/reference/stored-formats.md` has the format.
//!
//! A volume is a file system (or btrfs subvolume) as seen through one mount. Its id comes from the
//! file system's UUID, never from its device number. A mount inside the export also mixes in its
//! mount point, since two mounts may hold clones with equal UUIDs and inode numbers, or differ in
//! being read-only.
//!
//! Two exports may have the same volume id: if they have no UUID, or are clones. Handles tell
//! exports apart all the same, but clients go by the fsid. So the fsid is the id mixed with a salt,
//! which is 0 for an export with a UUID of its own, and which the mounts inside it inherit.
//!
//! There is no table of volumes. A file shares the volume of the directory it was found in unless
//! its mount or device differs; that directory's descriptor keeps those numbers from being reused.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use flitfs_runtime::{Reservation, descriptors};
use rustix::fs::{OFlags, Statx};
use rustix::io::{Errno, Result};

use super::atime::AtimePolicy;
use super::disk::{DeferredClose, Disk};
use super::mountinfo::MountInfo;
use super::sys::{self, KernelHandle};
use super::{fd, magic};
use crate::digest::{digest, digest64};
use crate::{FileId, Limits, Timestamp};

pub(super) struct Volume {
    pub(super) id: u64,
    has_uuid: bool,
    pub(super) kind: FsType,
    /// Whether every open of its files is known to be made on this machine, where a lease sees it.
    pub(super) is_local: bool,
    /// Whether it is a FUSE mount that the kernel lets only its owner into.
    pub(super) is_private: bool,
    pub(super) limits: OnceLock<Limits>,
    /// An open file on the volume, for system calls that take one to identify a file system, such
    /// as `open_by_handle_at`. `None` if the file could not be opened.
    mount_fd: Option<DeferredClose<(File, Reservation)>>,
    pub(super) atime: AtimePolicy,
    pub(super) disk: Arc<Disk>,
    mount: Mount,
    device: (u32, u32),
}

#[derive(Clone)]
struct Mount {
    number: u64,
    /// A digest of the mount point; 0 for the mount of the export's root.
    point_digest: u64,
    fsid_salt: u64,
    /// The volume that holds the mount point.
    outer: Option<Arc<Volume>>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum FsType {
    Ext4,
    Xfs,
    Btrfs,
    Tmpfs,
    Overlay,
    /// FUSE's kernel handles last only while the kernel caches the inode.
    Fuse,
    Network,
    /// procfs leads to this process's memory, and autofs looks empty until it is triggered.
    Unservable,
    Other,
}

/// What [`Volume::identify`] learns of a file.
pub(super) struct Identity {
    pub(super) id: FileId,
    pub(super) fileid: u64,
    /// Whether the link count drops to zero with the last name. It does not for a file from a lower
    /// layer of an overlay.
    pub(super) counts_links: bool,
}

impl Volume {
    /// The volume of the export's root. `is_clone` says that another export has its UUID.
    pub(super) fn top(fd: BorrowedFd, stat: &Statx, is_clone: bool) -> Result<Arc<Self>> {
        let mount = Mount {
            number: stat.stx_mnt_id,
            point_digest: 0,
            fsid_salt: 0,
            outer: None,
        };
        let mut volume = Self::probe(fd, stat, mount)?;
        if rustix::fs::fstatfs(fd)?.f_type as u32 == magic::ZFS {
            // This is the dataset's GUID. Most other file systems give a device number.
            volume.mount.fsid_salt = rustix::fs::fstatvfs(fd)?.f_fsid;
        } else if is_clone || !volume.has_uuid {
            let mount_point = volume.mount_point()?;
            volume.mount.fsid_salt = digest64(&[mount_point.as_os_str().as_encoded_bytes()]);
        }
        Ok(Arc::new(volume))
    }

    /// The volume of a file that was found as `name` in `dir`, which is on this volume.
    pub(super) fn below(
        self: &Arc<Self>,
        fd: BorrowedFd,
        stat: &Statx,
        dir: &FileId,
        name: &[u8],
    ) -> Result<Arc<Self>> {
        if stat.stx_mnt_id == self.mount.number {
            return self.beside(fd, stat);
        }
        let mount = Mount {
            number: stat.stx_mnt_id,
            point_digest: mount_point_digest(dir, name),
            fsid_salt: self.mount.fsid_salt,
            outer: Some(self.clone()),
        };
        Self::probe(fd, stat, mount).map(Arc::new)
    }

    /// The volume of the parent of a directory on this volume.
    pub(super) fn above(self: &Arc<Self>, fd: BorrowedFd, stat: &Statx) -> Result<Arc<Self>> {
        let mut candidates = std::iter::once(self).chain(&self.mount.outer);
        let same_mount = candidates.find(|volume| volume.mount.number == stat.stx_mnt_id);
        same_mount.ok_or(Errno::STALE)?.beside(fd, stat)
    }

    /// The volume of another file of the same mount.
    fn beside(self: &Arc<Self>, fd: BorrowedFd, stat: &Statx) -> Result<Arc<Self>> {
        // An overlay may report a device for each layer.
        if fd::device(stat) == self.device || self.kind == FsType::Overlay {
            return Ok(self.clone());
        }
        Self::probe(fd, stat, self.mount.clone()).map(Arc::new)
    }

    fn probe(fd: BorrowedFd, stat: &Statx, mount: Mount) -> Result<Self> {
        let statfs = rustix::fs::fstatfs(fd)?;
        let magic = statfs.f_type as u32;
        let kind = FsType::from_magic(magic);
        let mount_fd = match u32::from(stat.stx_mode) & libc::S_IFMT {
            libc::S_IFDIR | libc::S_IFREG => match fd::reopen(fd, OFlags::RDONLY) {
                Err(Errno::ACCESS) => None,
                opened => Some(opened?),
            },
            _ => None,
        };
        let uuid = match (kind, &mount_fd) {
            // These derive f_fsid from their UUID (and subvolume), and it needs no open file.
            (FsType::Ext4 | FsType::Btrfs | FsType::Tmpfs, _) => {
                rustix::fs::fstatvfs(fd)?.f_fsid.to_be_bytes().to_vec()
            }
            (FsType::Xfs, Some(mount_fd)) => sys::xfs_uuid(mount_fd)?,
            (FsType::Other, Some(mount_fd)) => sys::uuid(mount_fd).unwrap_or_default(),
            // An overlay has no UUID that lasts, but its handles hold those of its layers.
            _ => Vec::new(),
        };
        // A mount inside the export that cannot be found in the table is taken to be private.
        let is_private = kind == FsType::Fuse
            && MountInfo::find(mount.number)?.map_or(mount.outer.is_some(), |it| it.is_private());
        let disk = Disk::of(fd::device(stat), kind.is_remote());
        Ok(Self {
            id: volume_id(magic, mount.point_digest, &uuid),
            has_uuid: uuid.iter().any(|&byte| byte != 0),
            kind,
            is_local: is_local(magic),
            is_private,
            limits: OnceLock::new(),
            mount_fd: mount_fd.map(|file| disk.deferred((file, descriptors().charge(1)))),
            atime: AtimePolicy::new(statfs.f_flags as u64),
            disk,
            mount,
            device: fd::device(stat),
        })
    }

    pub(super) fn mount_fd(&self) -> Option<&File> {
        Some(&self.mount_fd.as_ref()?.0)
    }

    pub(super) fn fsid(&self) -> u64 {
        self.id ^ self.mount.fsid_salt
    }

    pub(super) fn mount_number(&self) -> u64 {
        self.mount.number
    }

    pub(super) fn mount_info(&self) -> Result<Option<MountInfo>> {
        MountInfo::find(self.mount.number)
    }

    /// Empty if the mount is not in the kernel's table, as for the root of a `chroot`.
    pub(super) fn mount_point(&self) -> Result<PathBuf> {
        Ok(self.mount_info()?.map(|it| it.point).unwrap_or_default())
    }

    /// Whether both are one file system, perhaps through different mounts.
    pub(super) fn is_same_device(&self, other: &Self) -> bool {
        self.device == other.device
    }

    /// Whether Linux might link, move or clone a file between the two volumes. If not, such a call
    /// is refused without trying it, which would make the threads of one file system wait for the
    /// other.
    pub(super) fn may_exchange_with(&self, other: &Self) -> bool {
        self.is_same_device(other)
            || self.mount.number == other.mount.number
            || self.kind == FsType::Btrfs && other.kind == FsType::Btrfs
    }

    /// A digest of the mount point; 0 for the mount of the export's root.
    pub(super) fn mount_point_digest(&self) -> u64 {
        self.mount.point_digest
    }

    /// Names a file on this volume.
    pub(super) fn identify(&self, fd: BorrowedFd, stat: &Statx) -> Result<Identity> {
        let handle = self.kernel_handle(fd)?;
        let is_directory = u32::from(stat.stx_mode) & libc::S_IFMT == libc::S_IFDIR;
        let id = match &handle {
            Some(handle) => self.id_by_handle(handle, stat.stx_ino, is_directory),
            None => self.id_by_birth(stat.stx_ino, fd::timestamp(stat.stx_btime)),
        };
        let is_overlay = self.kind == FsType::Overlay;
        Ok(Identity {
            id,
            // The inode numbers of an overlay's layers may collide.
            fileid: if is_overlay {
                digest64(&[id.as_bytes()])
            } else {
                stat.stx_ino
            },
            counts_links: self.kind.is_well_behaved()
                || is_overlay && handle.is_some_and(is_pure_upper),
        })
    }

    /// Opens the file that `id` names, wherever on this volume it is. This needs
    /// `CAP_DAC_READ_SEARCH`; `ESTALE` proves that the file is gone.
    pub(super) fn open(&self, id: &FileId) -> Result<OwnedFd> {
        let prefix = self.id_of(FORM_HANDLE, &[]);
        match (
            id.as_bytes().strip_prefix(prefix.as_bytes()),
            self.mount_fd(),
        ) {
            (Some([kind, bytes @ ..]), Some(mount_fd)) => {
                KernelHandle::new(i32::from(*kind), bytes).open(mount_fd.as_fd())
            }
            _ => Err(Errno::OPNOTSUPP),
        }
    }

    fn kernel_handle(&self, fd: BorrowedFd) -> Result<Option<KernelHandle>> {
        let handle = match self.kind {
            FsType::Fuse => return Ok(None),
            FsType::Overlay => KernelHandle::of(fd, libc::AT_HANDLE_FID),
            _ => KernelHandle::of(fd, 0),
        };
        match handle {
            // If its layers have no handles, an overlay makes one up from the inode number alone.
            Ok(handle) if self.kind == FsType::Overlay && handle.kind != OVERLAY_HANDLE => Ok(None),
            Ok(handle) => Ok(Some(handle)),
            Err(Errno::OPNOTSUPP | Errno::INVAL | Errno::OVERFLOW) => Ok(None),
            // The kernel lacks `name_to_handle_at`, or a seccomp filter blocks it.
            Err(Errno::NOSYS | Errno::PERM) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    fn id_by_handle(&self, handle: &KernelHandle, number: u64, is_directory: bool) -> FileId {
        match u8::try_from(handle.kind) {
            Ok(kind) if self.kind.is_well_behaved() && handle.bytes().len() <= HANDLE_BYTES_MAX => {
                self.id_of(FORM_HANDLE, &[&[kind], handle.bytes()])
            }
            _ => {
                // Copy-up splits a lower file's hard links into files with one handle but
                // different numbers. The number of a directory may change at any remount.
                let number = if is_directory { 0 } else { number }.to_be_bytes();
                let hash = digest(&[&handle.kind.to_be_bytes(), &number, handle.bytes()]);
                self.id_of(FORM_DIGEST, &[&hash.to_be_bytes()])
            }
        }
    }

    fn id_by_birth(&self, number: u64, birth: Timestamp) -> FileId {
        let seconds = birth.seconds.to_be_bytes();
        let nanoseconds = birth.nanoseconds.to_be_bytes();
        self.id_of(FORM_BIRTH, &[&number.to_be_bytes(), &seconds, &nanoseconds])
    }

    fn id_of(&self, form: u8, parts: &[&[u8]]) -> FileId {
        let mut bytes = Vec::with_capacity(FileId::LEN_MAX);
        bytes.push(form);
        bytes.extend(self.id.to_be_bytes());
        parts.iter().for_each(|part| bytes.extend(*part));
        FileId::new(&bytes).expect("every form fits")
    }
}

impl FsType {
    pub(super) fn from_magic(magic: u32) -> Self {
        match magic {
            magic::EXT4 => Self::Ext4,
            magic::XFS => Self::Xfs,
            magic::BTRFS => Self::Btrfs,
            magic::TMPFS => Self::Tmpfs,
            magic::OVERLAY => Self::Overlay,
            magic::FUSE => Self::Fuse,
            magic::NFS | magic::CIFS | magic::SMB2 | magic::CEPH | magic::V9FS => Self::Network,
            magic::PROC | magic::AUTOFS => Self::Unservable,
            _ => Self::Other,
        }
    }

    /// Whether even a `stat` may wait for another process or machine.
    pub(super) fn is_remote(self) -> bool {
        matches!(self, Self::Fuse | Self::Network)
    }

    /// Whether more than the mode bits and a POSIX ACL may decide who can use a file.
    pub(super) fn may_have_own_rules(self) -> bool {
        !self.is_well_behaved() && self != Self::Overlay
    }

    /// Whether leases and inotify are known to work, and no other machine can change a file.
    pub(super) fn sees_every_change(self) -> bool {
        self.is_well_behaved() || self == Self::Overlay
    }

    /// Whether a directory offset still means the same position after entries come and go.
    pub(super) fn has_stable_offsets(self) -> bool {
        matches!(self, Self::Ext4 | Self::Xfs | Self::Btrfs)
    }

    /// Whether its kernel handles are persistent, its link counts are exact, and a `stat` of a
    /// pinned file never blocks.
    pub(super) fn is_well_behaved(self) -> bool {
        matches!(self, Self::Ext4 | Self::Xfs | Self::Btrfs | Self::Tmpfs)
    }
}

/// Whether only this machine can open the file system's files. [`FsType::Other`] includes Lustre
/// and OCFS2, so the local ones among its members are listed here.
fn is_local(magic: u32) -> bool {
    use magic::{BCACHEFS, EXFAT, F2FS, FAT, NTFS3, ZFS};
    FsType::from_magic(magic).sees_every_change()
        || matches!(magic, BCACHEFS | EXFAT | F2FS | FAT | NTFS3 | ZFS)
}

fn volume_id(magic: u32, point_digest: u64, uuid: &[u8]) -> u64 {
    digest64(&[&magic.to_be_bytes(), &point_digest.to_be_bytes(), uuid])
}

pub(super) fn mount_point_digest(dir: &FileId, name: &[u8]) -> u64 {
    digest64(&[dir.as_bytes(), name])
}

/// The id of the volume that `id` was made on.
pub(super) fn id_in(id: &FileId) -> Option<u64> {
    let (_form, rest) = id.as_bytes().split_first()?;
    Some(u64::from_be_bytes(*rest.first_chunk()?))
}

/// Whether `id` can tell its file from a later one with the same inode number.
pub(super) fn has_generation(id: &FileId) -> bool {
    id.as_bytes().first() != Some(&FORM_BIRTH)
}

/// Whether an overlay's handle is that of a file with no origin in a lower layer: the flags of
/// `struct ovl_fh` have `OVL_FH_FLAG_PATH_UPPER`.
fn is_pure_upper(handle: KernelHandle) -> bool {
    handle.bytes().get(6).is_some_and(|flags| flags & 4 != 0)
}

const FORM_HANDLE: u8 = 1;
const FORM_DIGEST: u8 = 2;
const FORM_BIRTH: u8 = 3;

/// The space that an id has left after its form, volume and handle type.
const HANDLE_BYTES_MAX: usize = FileId::LEN_MAX - 10;

/// `OVL_FILEID_V1`.
const OVERLAY_HANDLE: i32 = 0xf8;

#[cfg(test)]
mod tests;
