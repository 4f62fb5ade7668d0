//! POSIX ACLs, in the extended attributes where Linux stores them.

use std::path::Path;

use rustix::fs::{XattrFlags, getxattr, setxattr};

/// Sets a file's `access` or `default` ACL.
///
/// `entries` are as for setfacl(1), in the kernel's order and in octal, such as
/// `u::7,u:1000:6,g::5,m::7,o::0`.
#[track_caller]
pub fn set_acl(path: impl AsRef<Path>, kind: &str, entries: &str) {
    let mut value = VERSION.to_le_bytes().to_vec();
    for entry in entries.split(',') {
        let [class, id, permissions] = Vec::from_iter(entry.split(':')).try_into().unwrap();
        let tag: u16 = match (class, id) {
            ("u", "") => 0x1,
            ("u", _) => 0x2,
            ("g", "") => 0x4,
            ("g", _) => 0x8,
            ("m", "") => 0x10,
            ("o", "") => 0x20,
            _ => panic!("{entry:?} is not an ACL entry"),
        };
        value.extend(tag.to_le_bytes());
        value.extend(permissions.parse::<u16>().unwrap().to_le_bytes());
        value.extend(id.parse().unwrap_or(u32::MAX).to_le_bytes());
    }
    setxattr(path.as_ref(), attribute(kind), &value, XattrFlags::empty()).unwrap();
}

/// The bytes of a file's `access` or `default` ACL, if it has one.
pub fn stored_acl(path: impl AsRef<Path>, kind: &str) -> Option<Vec<u8>> {
    let mut value = [0; 4096];
    let len = getxattr(path.as_ref(), attribute(kind), &mut value).ok()?;
    Some(value[..len].to_vec())
}

fn attribute(kind: &str) -> String {
    format!("system.posix_acl_{kind}")
}

/// Linux's `POSIX_ACL_XATTR_VERSION`.
const VERSION: u32 = 2;
