//! Extended attributes.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use rustix::io::Errno;

use super::{Mount, Protocol};
use crate::model::{Handle, XATTR_BYTES_MAX, XattrMode};
use crate::{Cause, Version, v4};

/// Extended attributes, which need NFSv4.2 and a server that has them. Elsewhere each method fails
/// with [`Cause::NoXattrs`].
///
/// Names are as Linux spells them. NFS carries only those that begin with `user.` (RFC 8276), and
/// any other gets `EOPNOTSUPP`. An attribute that does not exist gets `ENODATA`.
impl Mount {
    /// The value of an extended attribute.
    pub async fn get_xattr(&self, file: Handle, name: &OsStr) -> Result<Vec<u8>, Cause> {
        self.with_xattrs()?.get_xattr(file, wire_name(name)?).await
    }

    /// Gives an extended attribute a value of up to 64 KiB.
    pub async fn set_xattr(
        &self,
        file: Handle,
        name: &OsStr,
        value: &[u8],
        mode: XattrMode,
    ) -> Result<(), Cause> {
        let mount = self.with_xattrs()?;
        if value.len() > XATTR_BYTES_MAX {
            return Err(Errno::TOOBIG.into());
        }
        mount.set_xattr(file, wire_name(name)?, value, mode).await
    }

    /// The names of a file's extended attributes, in the server's order.
    pub async fn list_xattrs(&self, file: Handle) -> Result<Vec<OsString>, Cause> {
        let names = self.with_xattrs()?.list_xattrs(file).await?;
        if names.iter().any(|it| it.is_empty() || it.contains(&0)) {
            return Err(Cause::Protocol(
                "an extended attribute has an impossible name",
            ));
        }
        let with_prefix = |name: &Vec<u8>| OsString::from_vec([USER_PREFIX, name].concat());
        Ok(names.iter().map(with_prefix).collect())
    }

    /// Removes an extended attribute.
    pub async fn remove_xattr(&self, file: Handle, name: &OsStr) -> Result<(), Cause> {
        let mount = self.with_xattrs()?;
        mount.remove_xattr(file, wire_name(name)?).await
    }

    fn with_xattrs(&self) -> Result<&v4::Mount, Cause> {
        match &*self.0 {
            Protocol::V4(mount) if self.version() >= Version::V4_2 => Ok(mount),
            _ => Err(Cause::NoXattrs),
        }
    }
}

/// The name without its namespace. The errors are those of Linux's getxattr(2).
fn wire_name(name: &OsStr) -> Result<&[u8], Cause> {
    if name.is_empty() || name.len() > XATTR_NAME_BYTES_MAX {
        return Err(Errno::RANGE.into());
    }
    let Some(name) = name.as_bytes().strip_prefix(USER_PREFIX) else {
        let why = "NFS carries only extended attributes whose names begin with `user.`";
        return Err(io::Error::new(ErrorKind::Unsupported, why).into());
    };
    if name.is_empty() || name.contains(&0) {
        return Err(Errno::INVAL.into());
    }
    Ok(name)
}

const USER_PREFIX: &[u8] = b"user.";
/// Linux's `XATTR_NAME_MAX`.
const XATTR_NAME_BYTES_MAX: usize = 255;
