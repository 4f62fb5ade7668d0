//! POSIX access ACLs, judged as acl(5) describes.
//!
//! With an ACL, a file's group bits are only a mask, so the server's check of the mode bits may
//! grant too much. Reads and writes go through descriptors that all callers share, where the kernel
//! checks nothing, so the ACL is checked here.

use std::sync::{Arc, Mutex};

use rustix::io::Errno;

use super::inode::Inode;
use super::{fd, xattrs};
use crate::lock::lock;
use crate::{Access, Attributes, Caller, Error, Result, Timestamp};

/// A file's ACL (empty if it has none), and the ctime at which it was read.
#[derive(Default)]
pub(super) struct CachedAcl(Mutex<Option<(Timestamp, Arc<[u8]>)>>);

pub(super) const READ: u16 = 4;
pub(super) const WRITE: u16 = 2;
pub(super) const EXECUTE: u16 = 1;

/// Whether the file's ACL, if any, lets `caller` do all of `wanted`.
pub(super) fn allows(
    inode: &Inode,
    file: &Attributes,
    caller: Caller,
    wanted: u16,
) -> Result<bool> {
    // The owner's entry is the owner's mode bits.
    if caller.uid == 0 || caller.uid == file.uid {
        return Ok(true);
    }
    let acl = load(inode, file.ctime)?;
    Ok(acl.is_empty() || judge(&acl, file.gid, caller, wanted))
}

pub(super) fn ensure(inode: &Inode, file: &Attributes, caller: Caller, wanted: u16) -> Result<()> {
    let allowed = allows(inode, file, caller, wanted)?;
    allowed.then_some(()).ok_or(Error::AccessDenied)
}

pub(super) fn access(inode: &Inode, file: &Attributes, caller: Caller) -> Result<Access> {
    Ok(Access {
        read: allows(inode, file, caller, READ)?,
        write: allows(inode, file, caller, WRITE)?,
        execute: allows(inode, file, caller, EXECUTE)?,
    })
}

pub(super) fn exists(inode: &Inode, file: &Attributes) -> Result<bool> {
    Ok(!load(inode, file.ctime)?.is_empty())
}

/// Whether new files in `dir` take their modes from an ACL rather than from the umask.
pub(super) fn has_default(dir: &Inode) -> bool {
    let size_only: &mut [u8] = &mut [];
    rustix::fs::getxattr(fd::proc_path(dir), c"system.posix_acl_default", size_only).is_ok()
}

fn load(inode: &Inode, ctime: Timestamp) -> Result<Arc<[u8]>> {
    if let Some((read_at, acl)) = &*lock(&inode.acl.0)
        && *read_at == ctime
    {
        return Ok(acl.clone());
    }
    let may_keep = ctime.is_settled();
    let acl = match fetch(inode, &mut [0; USUAL_BYTES_MAX]) {
        Err(Errno::RANGE) => fetch(inode, &mut vec![0; xattrs::BYTES_MAX])?,
        acl => acl?,
    };
    if may_keep {
        *lock(&inode.acl.0) = Some((ctime, acl.clone()));
    }
    Ok(acl)
}

fn fetch(inode: &Inode, buffer: &mut [u8]) -> Result<Arc<[u8]>, Errno> {
    let name = c"system.posix_acl_access";
    let len = match inode.file() {
        Some(file) => rustix::fs::fgetxattr(&*file, name, &mut *buffer),
        None => rustix::fs::getxattr(fd::proc_path(inode), name, &mut *buffer),
    };
    match len {
        Err(Errno::NODATA | Errno::OPNOTSUPP) => Ok(Arc::default()),
        len => Ok(buffer[..len?].into()),
    }
}

/// `acl` is a four-byte version, then a little-endian tag, permission set and id for each entry.
fn judge(acl: &[u8], file_gid: u32, caller: Caller, wanted: u16) -> bool {
    let (entries, _) = acl.get(4..).unwrap_or_default().as_chunks::<8>();
    let entries = entries.iter().map(|&[t0, t1, p0, p1, id @ ..]| {
        let grants = u16::from_le_bytes([p0, p1]) & wanted == wanted;
        (u16::from_le_bytes([t0, t1]), u32::from_le_bytes(id), grants)
    });
    let (mut user, mut group, mut mask, mut other) = (None, None, true, false);
    for (tag, id, grants) in entries {
        match tag {
            TAG_USER if id == caller.uid => user = Some(grants),
            TAG_OWNING_GROUP if caller.is_in_group(file_gid) => group = group.max(Some(grants)),
            TAG_GROUP if caller.is_in_group(id) => group = group.max(Some(grants)),
            TAG_MASK => mask = grants,
            TAG_OTHER => other = grants,
            _ => {}
        }
    }
    user.or(group).map_or(other, |grants| grants && mask)
}

const USUAL_BYTES_MAX: usize = 256;

const TAG_USER: u16 = 0x02;
const TAG_OWNING_GROUP: u16 = 0x04;
const TAG_GROUP: u16 = 0x08;
const TAG_MASK: u16 = 0x10;
const TAG_OTHER: u16 = 0x20;
