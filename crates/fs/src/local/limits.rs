//! What a file system can hold. Linux has no call that tells, so some of it is probed and some is
//! known by type. No probe writes, or needs a privilege.
//!
//! Clients refuse whatever lies beyond a limit, even reads, so where a limit is uncertain the
//! larger value is reported.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{IFlags, OFlags, SeekFrom};
use rustix::io::Errno;

use super::data::OFFSET_MAX;
use super::inode::Inode;
use super::mountinfo::MountInfo;
use super::volume::FsType;
use super::{acl, fd, magic, sys, xattrs};
use crate::{Limits, Result, Usage};

/// How full the file system that holds `inode` is.
pub(super) fn usage(inode: &Inode) -> Result<Usage> {
    let usage = rustix::fs::fstatvfs(inode)?;
    Ok(Usage {
        bytes_total: usage.f_blocks.saturating_mul(usage.f_frsize),
        bytes_free: usage.f_bfree.saturating_mul(usage.f_frsize),
        bytes_available: usage.f_bavail.saturating_mul(usage.f_frsize),
        files_total: usage.f_files,
        files_free: usage.f_ffree,
        files_available: usage.f_favail,
    })
}

/// The limits at `inode`.
pub(super) fn of(inode: &Inode) -> Result<Limits> {
    let mut limits = of_volume(inode)?;
    limits.has_xattrs = xattrs::are_supported(inode);
    limits.has_acls = acl::are_supported(inode);
    limits.is_case_insensitive |= folds_case(inode);
    Ok(limits)
}

/// The limits that are the same for every file of the volume, and so are probed only once.
fn of_volume(inode: &Inode) -> Result<Limits> {
    if let Some(limits) = inode.volume.limits.get() {
        return Ok(*limits);
    }
    let limits = probe(inode)?;
    Ok(*inode.volume.limits.get_or_init(|| limits))
}

fn probe(inode: &Inode) -> Result<Limits> {
    let volume = &inode.volume;
    let fs = rustix::fs::fstatfs(inode)?;
    let mount_fd = volume.mount_fd();
    let mount = volume.mount_info()?;
    let has_option = |name| mount.as_ref().is_some_and(|it| it.option(name).is_some());
    let is_type = |name: &str| {
        mount
            .as_ref()
            .is_some_and(|it| it.fs_type == name.as_bytes())
    };

    let mut limits = Limits {
        // The options of ZFS, and of CIFS and NTFS.
        is_case_insensitive: has_option("caseinsensitive") || has_option("nocase"),
        is_case_preserving: !is_type("msdos"),
        ..Limits::default()
    };
    // A FUSE file system may leave `f_namelen` at zero.
    if fs.f_namelen > 0 {
        limits.name_bytes_max = limits.name_bytes_max.min(fs.f_namelen as u32);
    }
    match volume.kind {
        FsType::Ext4 => {
            let may_have_extents = !is_type("ext2") && !is_type("ext3");
            limits.file_bytes_max = ext4_bytes_max(mount_fd, fs.f_bsize as u64, may_have_extents);
            // An inode of 128 bytes has no room for a birth time, nor for nanoseconds.
            if fd::birth_time(&fd::stat(inode)?).is_none() {
                limits.time_granularity = Duration::from_secs(1);
            }
        }
        FsType::Xfs => {
            limits.links_max = LINKS_UNLIMITED;
            limits.is_case_insensitive = mount_fd.is_some_and(sys::xfs_ignores_case);
        }
        FsType::Btrfs => limits.links_max = 65_535,
        FsType::Tmpfs => limits.links_max = LINKS_UNLIMITED,
        FsType::Overlay => {
            if let Some(upper) = mount.and_then(|mount| upper_layer(&mount, &fs)) {
                limits = of_volume(&upper)?;
            }
        }
        FsType::Other => limits.file_bytes_max = mount_fd.and_then(seek_max).unwrap_or(OFFSET_MAX),
        FsType::Fuse | FsType::Network | FsType::Unservable => {}
    }
    Ok(with_known_limits(limits, fs.f_type as u32))
}

/// Adds what is known of the rarer file systems, by the magic number of `statfs`.
fn with_known_limits(limits: Limits, magic: u32) -> Limits {
    let with_granularity = |time_granularity| Limits {
        time_granularity,
        ..limits
    };
    let like_fat = |time_granularity| Limits {
        links_max: 1,
        has_links: false,
        has_symlinks: false,
        is_case_insensitive: true,
        ..with_granularity(time_granularity)
    };
    match magic {
        magic::FAT => Limits {
            file_bytes_max: u32::MAX.into(),
            ..like_fat(Duration::from_secs(2))
        },
        magic::EXFAT => like_fat(Duration::from_millis(10)),
        magic::CIFS | magic::SMB2 | magic::NTFS3 => with_granularity(Duration::from_nanos(100)),
        magic::ISO9660 | magic::SQUASHFS => with_granularity(Duration::from_secs(1)),
        magic::F2FS | magic::ZFS => Limits {
            links_max: LINKS_UNLIMITED,
            ..limits
        },
        _ => limits,
    }
}

/// The largest file on ext4. FIEMAP fails with `EFBIG` beyond the limit for the layout (extents or
/// block maps) of the file that it is asked about. But a directory may lack extents though new
/// files get them, if it is stored in its inode or dates from ext3.
fn ext4_bytes_max(mount_fd: Option<&File>, block_bytes: u64, may_have_extents: bool) -> u64 {
    match mount_fd.filter(|mount_fd| !may_have_extents || has_flag(mount_fd, FS_EXTENT_FL)) {
        Some(mount_fd) => last_offset(|offset| sys::fiemap(mount_fd, offset) != Err(Errno::FBIG)),
        // An extent starts at a 32-bit block number.
        None => u64::from(u32::MAX) * block_bytes,
    }
}

/// The largest offset that `lseek` accepts, which on most file systems is the same for a directory
/// as for a file. A limit of 32 bits or less is ignored, as it is more likely the limit of a
/// directory's cookies.
fn seek_max(mount_fd: &File) -> Option<u64> {
    let max = last_offset(|offset| rustix::fs::seek(mount_fd, SeekFrom::Start(offset)).is_ok());
    (max > u32::MAX.into()).then_some(max)
}

/// The greatest offset that `is_valid`, by bisection.
fn last_offset(is_valid: impl Fn(u64) -> bool) -> u64 {
    let bits = (0..=OFFSET_MAX.ilog2()).rev().map(|bit| 1 << bit);
    bits.fold(
        0,
        |max, bit| if is_valid(max | bit) { max | bit } else { max },
    )
}

/// The directory in which an overlay stores what is written, unless it is out of reach, as from a
/// container. An overlay reports the size of its upper layer, so equal sizes show that the path
/// leads to that layer.
fn upper_layer(mount: &MountInfo, overlay: &rustix::fs::StatFs) -> Option<Inode> {
    let path = Path::new(OsStr::from_bytes(mount.option("upperdir")?));
    let upper = Inode::root(path).ok()?;
    let is_same_size = rustix::fs::fstatfs(&upper).ok()?.f_blocks == overlay.f_blocks;
    (is_same_size && upper.volume.kind != FsType::Overlay).then_some(upper)
}

/// ext4, f2fs and tmpfs can ignore case in single directories.
fn folds_case(inode: &Inode) -> bool {
    inode.is_directory()
        && !inode.volume.kind.is_remote()
        && fd::reopen(inode, OFlags::RDONLY).is_ok_and(|dir| has_flag(&dir, FS_CASEFOLD_FL))
}

fn has_flag(file: &File, flag: IFlags) -> bool {
    rustix::fs::ioctl_getflags(file).is_ok_and(|flags| flags.contains(flag))
}

/// As many as a signed 32-bit count can hold.
const LINKS_UNLIMITED: u32 = i32::MAX as u32;

const FS_EXTENT_FL: IFlags = IFlags::from_bits_retain(0x0008_0000);
const FS_CASEFOLD_FL: IFlags = IFlags::from_bits_retain(0x4000_0000);
