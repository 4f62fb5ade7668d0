//! The numbers by which `statfs` tells file systems apart.

pub(super) const AUTOFS: u32 = 0x0187;
pub(super) const BCACHEFS: u32 = 0xca45_1a4e;
pub(super) const BTRFS: u32 = 0x9123_683e;
pub(super) const CEPH: u32 = 0x00c3_6400;
pub(super) const CIFS: u32 = 0xff53_4d42;
pub(super) const EXFAT: u32 = 0x2011_bab0;
/// ext2 and ext3 have the same number.
pub(super) const EXT4: u32 = 0xef53;
pub(super) const F2FS: u32 = 0xf2f5_2010;
pub(super) const FAT: u32 = 0x4d44;
pub(super) const FUSE: u32 = 0x6573_5546;
pub(super) const ISO9660: u32 = 0x9660;
pub(super) const NFS: u32 = 0x6969;
pub(super) const NTFS3: u32 = 0x7366_746e;
pub(super) const OVERLAY: u32 = 0x794c_7630;
pub(super) const PROC: u32 = 0x9fa0;
pub(super) const SMB2: u32 = 0xfe53_4d42;
pub(super) const SQUASHFS: u32 = 0x7371_7368;
pub(super) const TMPFS: u32 = 0x0102_1994;
pub(super) const V9FS: u32 = 0x0102_1997;
pub(super) const XFS: u32 = 0x5846_5342;
pub(super) const ZFS: u32 = 0x2fc1_2fc1;
