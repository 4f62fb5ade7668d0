//! Reading the ACL of a local file from its extended attributes.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::path::Path;

use bytes::Bytes;
use flitfs_nfs::nfsacl::Entry;
use flitfs_nfs::v4::Ace;
use flitfs_xdr::Decoder;
use rustix::io::Errno;

use crate::Metadata;
use crate::acl::Acl;

pub(super) fn of_file(file: &File, metadata: &Metadata) -> io::Result<Acl> {
    let get = |name: &CStr, value: &mut [u8]| rustix::fs::fgetxattr(file, name, value);
    read(get, metadata)
}

pub(super) fn of_path(path: &Path, metadata: &Metadata) -> io::Result<Acl> {
    let get = |name: &CStr, value: &mut [u8]| rustix::fs::getxattr(path, name, value);
    read(get, metadata)
}

fn read(
    get: impl Fn(&CStr, &mut [u8]) -> Result<usize, Errno>,
    metadata: &Metadata,
) -> io::Result<Acl> {
    let value = |name| {
        let mut value = vec![0; USUAL_BYTES_MAX];
        let mut len = get(name, &mut value);
        if len == Err(Errno::RANGE) {
            value.resize(XATTR_SIZE_MAX, 0);
            len = get(name, &mut value);
        }
        value.truncate(if len == Err(Errno::NODATA) { 0 } else { len? });
        Ok(value)
    };
    let posix = || {
        let access = posix_entries(&value(c"system.posix_acl_access")?);
        let mut default = Vec::new();
        if metadata.is_dir() {
            default = posix_entries(&value(c"system.posix_acl_default")?);
        }
        let aces = Ace::from_posix(&access, &default, metadata.is_dir());
        Ok(Acl::new(&aces))
    };
    // A file on an NFSv4 mount has this attribute instead, in its XDR encoding.
    let nfs4 = || {
        let value = Bytes::from(value(c"system.nfs4_acl")?);
        Ok(match Decoder::new(&value).decode::<Vec<Ace>>() {
            Ok(aces) => Acl::new(&aces),
            Err(_) if value.is_empty() => Acl::default(),
            Err(_) => Acl::unreadable(),
        })
    };
    let acl: Result<Acl, Errno> = match posix() {
        Err(Errno::OPNOTSUPP) => nfs4(),
        acl => acl,
    };
    match acl {
        Err(Errno::OPNOTSUPP) => Ok(Acl::default()),
        Err(Errno::ACCESS | Errno::PERM) => Ok(Acl::unreadable()),
        acl => Ok(acl?),
    }
}

/// The value is a four-byte version, then a little-endian tag, permission set and ID for each entry.
fn posix_entries(value: &[u8]) -> Vec<Entry> {
    let (entries, _) = value.get(4..).unwrap_or_default().as_chunks::<8>();
    let entry = |&[t0, t1, p0, p1, id @ ..]: &[u8; 8]| Entry {
        tag: u16::from_le_bytes([t0, t1]).into(),
        permissions: u16::from_le_bytes([p0, p1]).into(),
        id: u32::from_le_bytes(id),
    };
    entries.iter().map(entry).collect()
}

const USUAL_BYTES_MAX: usize = 256;
const XATTR_SIZE_MAX: usize = 64 << 10;
