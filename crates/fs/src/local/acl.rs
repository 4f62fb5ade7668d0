//! POSIX ACLs, stored in extended attributes and evaluated as acl(5) describes.
//!
//! With an ACL, a file's group bits are only a mask, so the server's check of the mode bits may
//! grant too much. Reads and writes go through descriptors that all callers share, where the kernel
//! checks nothing, so the ACL is checked here.

use std::ffi::CStr;
use std::sync::Arc;

use rustix::fs::XattrFlags;
use rustix::io::Errno;

use super::inode::Inode;
use super::job::JobContext;
use super::node::LocalNode;
use super::pending_flush::PendingFlush;
use super::{fd, sys};
use crate::{
    Access, AclEntry, AclKind, AclTag, Attributes, Caller, Error, PosixAcl, Result, Timestamp,
};

pub(super) const READ: u32 = 4;
pub(super) const WRITE: u32 = 2;
pub(super) const EXECUTE: u32 = 1;

/// Whether the file system that holds `inode` has POSIX ACLs. Any error but `EOPNOTSUPP` counts as
/// yes. A symlink always gives that error, so the volume is asked if it can be.
pub(super) fn are_supported(inode: &Inode) -> bool {
    let volume = inode.volume.mount_fd();
    let path = volume.map_or_else(|| fd::proc_path(inode), fd::proc_path);
    let size_only: &mut [u8] = &mut [];
    rustix::fs::getxattr(path, xattr_name(AclKind::Access), size_only) != Err(Errno::OPNOTSUPP)
}

/// Whether the ACL can be skipped: root overrides it, and the owner's entry equals the owner's mode
/// bits, which the server has checked.
pub(super) fn is_needless(file: &Attributes, caller: Caller) -> bool {
    caller.uid == 0 || caller.uid == file.uid
}

/// Whether `acl`, which may be empty, lets `caller` do all of `wanted`.
pub(super) fn allows(acl: &PosixAcl, file: &Attributes, caller: Caller, wanted: u32) -> bool {
    is_needless(file, caller) || acl.is_empty() || evaluate(acl, file.gid, caller, wanted)
}

pub(super) fn access(acl: &PosixAcl, file: &Attributes, caller: Caller) -> Access {
    Access {
        read: allows(acl, file, caller, READ),
        write: allows(acl, file, caller, WRITE),
        execute: allows(acl, file, caller, EXECUTE),
    }
}

/// The default ACL of `dir`. An unreadable ACL counts as none, so that the umask applies.
pub(super) fn load_default(dir: &Inode) -> PosixAcl {
    fetch(dir, AclKind::Default).unwrap_or_default()
}

/// The access ACL of `inode`, from the cache if it was read at this `ctime`.
pub(super) fn load(inode: &Inode, ctime: Timestamp) -> Result<Arc<PosixAcl>> {
    if let Some(acl) = inode.acl.get(ctime) {
        return Ok(acl);
    }
    let may_keep = ctime.is_before_current_tick();
    let acl = Arc::new(fetch(inode, AclKind::Access)?);
    if may_keep {
        inode.acl.set(ctime, acl.clone());
    }
    Ok(acl)
}

/// Whether `inode` surely has no ACL of either kind.
pub(super) fn has_none(inode: &Inode, ctime: Timestamp) -> bool {
    load(inode, ctime).is_ok_and(|acl| acl.is_empty())
        && (!inode.is_directory() || load_default(inode).is_empty())
}

impl JobContext<'_> {
    pub(super) fn ensure_acl(&self, node: &LocalNode, wanted: u32) -> Result<()> {
        let file = &node.attributes;
        let caller = self.caller;
        let is_allowed = is_needless(file, caller)
            || allows(&*load(&node.inode, file.ctime)?, file, caller, wanted);
        if !is_allowed {
            return Err(Error::AccessDenied);
        }
        Ok(())
    }

    /// What the caller may do by the ACL and by the file system's own rules.
    pub(super) fn access(&self, node: &LocalNode) -> Result<Access> {
        let file = &node.attributes;
        let by_acl = if is_needless(file, self.caller) {
            Access::ALL
        } else {
            access(&*load(&node.inode, file.ctime)?, file, self.caller)
        };
        let by_kernel = self.kernel_access(node)?;
        Ok(Access {
            read: by_acl.read && by_kernel.read,
            write: by_acl.write && by_kernel.write,
            execute: by_acl.execute && by_kernel.execute,
        })
    }

    /// Sets an ACL. The kernel validates the entries, and updates the mode from them.
    pub(super) fn store_acl(&self, node: &LocalNode, kind: AclKind, acl: &PosixAcl) -> Result<()> {
        {
            let _caller = self.act_as_caller()?;
            let _mode_lock = self.owner_override.lock_mode(&node.inode);
            let path = fd::proc_path(&*node.inode);
            let name = xattr_name(kind);
            match rustix::fs::setxattr(path, name, &encode(acl), XattrFlags::empty()) {
                Err(Errno::TOOBIG) => return Err(Error::NoSpace),
                stored => stored?,
            }
        }
        self.flush_later(PendingFlush::attributes(&node.inode));
        if let Ok(stat) = fd::stat(&*node.inode) {
            LocalNode::new(node.inode.clone(), &stat).close_if_executable();
        }
        Ok(())
    }
}

fn xattr_name(kind: AclKind) -> &'static CStr {
    match kind {
        AclKind::Access => c"system.posix_acl_access",
        AclKind::Default => c"system.posix_acl_default",
    }
}

fn fetch(inode: &Inode, kind: AclKind) -> Result<PosixAcl, Errno> {
    let name = xattr_name(kind);
    let fetch_into = |buffer: &mut [u8]| {
        let len = match inode.file() {
            Some(file) => rustix::fs::fgetxattr(&*file, name, &mut *buffer),
            None => rustix::fs::getxattr(fd::proc_path(inode), name, &mut *buffer),
        };
        match len {
            Err(Errno::NODATA | Errno::OPNOTSUPP) => Ok(PosixAcl::default()),
            len => Ok(parse(&buffer[..len?])),
        }
    };
    match fetch_into(&mut [0; USUAL_BYTES_MAX]) {
        Err(Errno::RANGE) => fetch_into(&mut vec![0; sys::XATTR_BYTES_MAX]),
        acl => acl,
    }
}

/// `value` is a four-byte version, then a little-endian tag, permission set and id for each entry.
fn parse(value: &[u8]) -> PosixAcl {
    let (entries, _) = value.get(4..).unwrap_or_default().as_chunks::<8>();
    let entries = entries.iter().filter_map(|&[t0, t1, p0, p1, id @ ..]| {
        // An ID that the server's user namespace does not map reads as -1, and is no caller's.
        let id = Some(u32::from_le_bytes(id)).filter(|&id| id != u32::MAX);
        let tag = match u16::from_le_bytes([t0, t1]) {
            0x01 => AclTag::Owner,
            0x02 => AclTag::User(id?),
            0x04 => AclTag::OwningGroup,
            0x08 => AclTag::Group(id?),
            0x10 => AclTag::Mask,
            0x20 => AclTag::Other,
            _ => return None,
        };
        let permissions = u16::from_le_bytes([p0, p1]).into();
        Some(AclEntry { tag, permissions })
    });
    PosixAcl(entries.collect())
}

/// The inverse of [`parse`]. A value without entries removes the ACL.
fn encode(acl: &PosixAcl) -> Vec<u8> {
    let entries = acl.0.iter().flat_map(|entry| {
        let (tag, id) = match entry.tag {
            AclTag::Owner => (0x01, u32::MAX),
            AclTag::User(uid) => (0x02, uid),
            AclTag::OwningGroup => (0x04, u32::MAX),
            AclTag::Group(gid) => (0x08, gid),
            AclTag::Mask => (0x10, u32::MAX),
            AclTag::Other => (0x20, u32::MAX),
        };
        [entry.permissions << 16 | tag, id]
    });
    let words = [XATTR_VERSION].into_iter().chain(entries);
    words.flat_map(u32::to_le_bytes).collect()
}

fn evaluate(acl: &PosixAcl, file_gid: u32, caller: Caller, wanted: u32) -> bool {
    let mut user = None;
    let mut group = None;
    let mut mask = true;
    let mut other = false;
    for entry in &acl.0 {
        let grants = entry.permissions & wanted == wanted;
        match entry.tag {
            AclTag::User(uid) if uid == caller.uid => user = Some(grants),
            AclTag::OwningGroup if caller.is_in_group(file_gid) => group = group.max(Some(grants)),
            AclTag::Group(gid) if caller.is_in_group(gid) => group = group.max(Some(grants)),
            AclTag::Mask => mask = grants,
            AclTag::Other => other = grants,
            _ => {}
        }
    }
    user.or(group).map_or(other, |grants| grants && mask)
}

const XATTR_VERSION: u32 = 2;
const USUAL_BYTES_MAX: usize = 256;
