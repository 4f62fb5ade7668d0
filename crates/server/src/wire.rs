//! The parts of the wire format that NFSv3 and NFSv4 have in common.

use flitfs_fs::{self as fs, AclKind, AclTag, PosixAcl};
use flitfs_nfs::nfsacl::Entry;
use flitfs_nfs::v3;

/// The longest directory listing in one reply, whatever a client asks for.
pub(crate) const LISTING_BYTES_MAX: u32 = 128 * 1024;

/// Converts `may` to the bits of an ACCESS reply, which differ for directories.
pub(crate) fn rights(file_type: fs::FileType, may: fs::Access) -> u32 {
    let when = |granted, rights| if granted { rights } else { 0 };
    let write = v3::Access::MODIFY | v3::Access::EXTEND;
    let rights = match file_type {
        fs::FileType::Directory => {
            let change = when(may.write, write | v3::Access::DELETE);
            when(may.execute, v3::Access::LOOKUP | change)
        }
        _ => when(may.execute, v3::Access::EXECUTE) | when(may.write, write),
    };
    rights | when(may.read, v3::Access::READ)
}

pub(crate) fn device(v3::Device { major, minor }: v3::Device) -> fs::Device {
    fs::Device { major, minor }
}

pub(crate) fn stability(stable: v3::Stability) -> fs::Stability {
    match stable {
        v3::Stability::Unstable => fs::Stability::Unstable,
        v3::Stability::DataSync => fs::Stability::Data,
        v3::Stability::FileSync => fs::Stability::File,
    }
}

/// The entries of a POSIX ACL as NFSACL sends them: sorted, and always with a mask.
pub(crate) fn acl_entries(acl: &PosixAcl, kind: AclKind, file: &fs::Attributes) -> Vec<Entry> {
    let flag = match kind {
        AclKind::Access => 0,
        AclKind::Default => Entry::DEFAULT,
    };
    let convert = |tag, permissions| {
        let (tag, id) = match tag {
            AclTag::Owner => (Entry::USER_OBJ, file.uid),
            AclTag::User(uid) => (Entry::USER, uid),
            AclTag::OwningGroup => (Entry::GROUP_OBJ, file.gid),
            AclTag::Group(gid) => (Entry::GROUP, gid),
            AclTag::Mask => (Entry::MASK, 0),
            AclTag::Other => (Entry::OTHER, 0),
        };
        Entry {
            tag: tag | flag,
            id,
            permissions,
        }
    };
    let entries = acl
        .0
        .iter()
        .map(|entry| convert(entry.tag, entry.permissions));
    let mut entries: Vec<_> = entries.collect();
    if acl.permissions(AclTag::Mask).is_none() {
        let group = acl.permissions(AclTag::OwningGroup);
        entries.extend(group.map(|permissions| convert(AclTag::Mask, permissions)));
    }
    entries.sort_unstable();
    entries
}
