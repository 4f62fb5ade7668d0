//! The ACL of a local file, in its extended attributes.

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::path::Path;

use bytes::Bytes;
use flitfs_nfs::nfsacl::Entry;
use flitfs_nfs::v4::Ace;
use flitfs_xdr::Decoder;
use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};
use rustix::io::Errno;

use super::xattr_value;
use crate::Metadata;
use crate::acl::{Acl, StoredAcl};

pub(super) fn of_file(file: &File, metadata: &Metadata) -> io::Result<Acl> {
    let get = |name: &CStr, value: &mut [u8]| fgetxattr(file, name, value);
    read(get, metadata)
}

pub(super) fn of_path(path: &Path, metadata: &Metadata) -> io::Result<Acl> {
    let get = |name: &CStr, value: &mut [u8]| rustix::fs::getxattr(path, name, value);
    read(get, metadata)
}

pub(super) fn stored(file: &File, metadata: &Metadata) -> io::Result<StoredAcl> {
    let get = |name: &CStr, value: &mut [u8]| fgetxattr(file, name, value);
    match posix(get, metadata) {
        Err(Errno::OPNOTSUPP) => {}
        acls => return Ok(acls.map(|(access, default)| StoredAcl::from_posix(&access, &default))?),
    }
    let value = match value(get, NFS4) {
        Err(Errno::OPNOTSUPP) => Bytes::new(),
        value => value?.into(),
    };
    if value.is_empty() {
        return Ok(StoredAcl::default());
    }
    let aces = Decoder::new(&value).decode::<Vec<Ace>>();
    Ok(StoredAcl::from_nfs4(
        &aces.map_err(io::Error::other)?,
        metadata,
    ))
}

/// See [`Inode::set_acl`](crate::copy::side::Inode::set_acl).
pub(super) fn set(file: &File, acl: &StoredAcl, mode: u32, is_dir: bool) -> io::Result<()> {
    let inexpressible = || io::Error::other("a POSIX ACL cannot say what this NFSv4 ACL does");
    let (access, default) = acl.to_posix(mode).ok_or_else(inexpressible)?;
    let set = |name, entries| fsetxattr(file, name, &posix_value(entries), XattrFlags::empty());
    if is_dir {
        set(DEFAULT, default)?;
    }
    Ok(set(ACCESS, &access)?)
}

fn read(get: impl Get, metadata: &Metadata) -> io::Result<Acl> {
    let posix = || {
        let (access, default) = posix(get, metadata)?;
        let aces = Ace::from_posix(&access, &default, metadata.is_dir());
        Ok(Acl::new(&aces))
    };
    let nfs4 = || {
        let value = Bytes::from(value(get, NFS4)?);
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

/// Reads an extended attribute of some file into a buffer.
trait Get: Fn(&CStr, &mut [u8]) -> Result<usize, Errno> + Copy {}

impl<F: Fn(&CStr, &mut [u8]) -> Result<usize, Errno> + Copy> Get for F {}

/// The entries of the access ACL and of the default ACL.
fn posix(get: impl Get, metadata: &Metadata) -> Result<(Vec<Entry>, Vec<Entry>), Errno> {
    let access = posix_entries(&value(get, ACCESS)?);
    let mut default = Vec::new();
    if metadata.is_dir() {
        default = posix_entries(&value(get, DEFAULT)?);
    }
    Ok((access, default))
}

/// An attribute that does not exist counts as empty.
fn value(get: impl Get, name: &CStr) -> Result<Vec<u8>, Errno> {
    match xattr_value(|value| get(name, value)) {
        Err(Errno::NODATA) => Ok(Vec::new()),
        value => value,
    }
}

fn posix_value(entries: &[Entry]) -> Vec<u8> {
    let mut value = POSIX_ACL_XATTR_VERSION.to_le_bytes().to_vec();
    for entry in entries {
        value.extend((entry.tag as u16).to_le_bytes());
        value.extend((entry.permissions as u16).to_le_bytes());
        value.extend(entry.id.to_le_bytes());
    }
    value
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

const ACCESS: &CStr = c"system.posix_acl_access";
const DEFAULT: &CStr = c"system.posix_acl_default";
/// A file on an NFSv4 mount has this attribute instead, which holds its ACL in XDR.
const NFS4: &CStr = c"system.nfs4_acl";
const POSIX_ACL_XATTR_VERSION: u32 = 2;
