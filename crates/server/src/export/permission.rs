//! The permission check: POSIX's rules for mode bits, with the exceptions that Linux nfsd makes.
//!
//! NFSv3 has no open, so each READ and WRITE is checked by itself. That calls for two exceptions
//! (RFC 1813 §4.4):
//!
//! - An owner may always read and write, because the file may have been opened before its mode
//!   changed.
//! - Whoever may execute a file may read it, because the client must read it in order to run it.

use flitfs_fs::{Access, Attributes, Caller, Error, FileType, Result, SetAttributes, SetTime};

/// What the mode bits grant, with no exceptions but root's.
pub(super) fn granted(caller: &Caller, file: &Attributes) -> Access {
    if is_root(caller) {
        let execute = file.file_type == FileType::Directory || file.mode & 0o111 != 0;
        return Access {
            execute,
            ..Access::ALL
        };
    }
    let bits = if caller.uid == file.uid {
        file.mode >> 6
    } else if caller.is_in_group(file.gid) {
        file.mode >> 3
    } else {
        file.mode
    };
    Access {
        read: bits & 4 != 0,
        write: bits & 2 != 0,
        execute: bits & 1 != 0,
    }
}

/// Whether an ACL could grant the caller more than the mode bits do. On a file with an ACL, the
/// group bits are the ACL's mask, and so the most that it can grant.
pub(super) fn acl_could_add(caller: &Caller, file: &Attributes) -> bool {
    let [group, other] = [file.mode >> 3 & 7, file.mode & 7];
    !owns(caller, file) && group & !other != 0 && !caller.is_in_group(file.gid)
}

/// The attributes to check for a caller to whom the file's ACL gives `access`: the bits for the
/// group and for others are both replaced by that.
pub(super) fn under_acl(file: &Attributes, access: Access) -> Attributes {
    let bits =
        u32::from(access.read) << 2 | u32::from(access.write) << 1 | u32::from(access.execute);
    let mut effective = *file;
    effective.mode = file.mode & !0o77 | bits << 3 | bits;
    effective
}

pub(super) fn read(caller: &Caller, file: &Attributes) -> Result<()> {
    let access = granted(caller, file);
    or_access_denied(owns(caller, file) || access.read || access.execute)
}

pub(super) fn write(caller: &Caller, file: &Attributes) -> Result<()> {
    or_access_denied(owns(caller, file) || granted(caller, file).write)
}

/// Checks an open. It is checked only once, so the owner gets no exception without
/// `owner_override`.
pub(super) fn open(
    caller: &Caller,
    file: &Attributes,
    wanted: Access,
    owner_override: bool,
) -> Result<()> {
    let access = granted(caller, file);
    let allowed =
        (!wanted.read || access.read || access.execute) && (!wanted.write || access.write);
    or_access_denied(allowed || owner_override && owns(caller, file))
}

pub(super) fn change_xattrs(caller: &Caller, file: &Attributes) -> Result<()> {
    or_not_permitted(match file.file_type {
        FileType::Regular => true,
        FileType::Directory => !is_restricted(caller, file),
        _ => false,
    })?;
    or_access_denied(granted(caller, file).write)
}

pub(super) fn change_acl(caller: &Caller, file: &Attributes) -> Result<()> {
    or_not_permitted(owns(caller, file))
}

/// Checks listing a directory, or reading any file's extended attributes.
pub(super) fn list(caller: &Caller, dir: &Attributes) -> Result<()> {
    or_access_denied(granted(caller, dir).read)
}

pub(super) fn search(caller: &Caller, dir: &Attributes) -> Result<()> {
    or_access_denied(granted(caller, dir).execute)
}

pub(super) fn change_entries(caller: &Caller, dir: &Attributes) -> Result<()> {
    let access = granted(caller, dir);
    or_access_denied(access.write && access.execute)
}

/// Whether the sticky bit lets the caller remove only their own files from `dir`.
fn is_restricted(caller: &Caller, dir: &Attributes) -> bool {
    dir.mode & STICKY != 0 && !owns(caller, dir)
}

/// Checks removing, replacing or moving `file`, given that the caller may change the entries of
/// `dir`.
pub(super) fn unlink(caller: &Caller, dir: &Attributes, file: &Attributes) -> Result<()> {
    or_not_permitted(!is_restricted(caller, dir) || owns(caller, file))
}

/// Checks moving `dir` to another directory, which rewrites its `..`.
pub(super) fn reparent(caller: &Caller, dir: &Attributes) -> Result<()> {
    or_access_denied(granted(caller, dir).write)
}

pub(super) fn make_device(caller: &Caller) -> Result<()> {
    or_not_permitted(is_root(caller))
}

/// Checks `changes`, and returns them without a set-group-ID bit that the caller may not set.
/// `opened` is the access that the caller's open grants.
pub(super) fn set_attributes(
    caller: &Caller,
    file: &Attributes,
    opened: Access,
    mut changes: SetAttributes,
) -> Result<SetAttributes> {
    let times = [changes.atime, changes.mtime];
    if !opened.write && (changes.size.is_some() || times.contains(&Some(SetTime::Now))) {
        write(caller, file)?;
    }
    let chooses_time = times
        .iter()
        .any(|time| matches!(time, Some(SetTime::To(_))));
    if chooses_time || changes.mode.is_some() || changes.uid.is_some() || changes.gid.is_some() {
        or_not_permitted(owns(caller, file))?;
    }
    if !is_root(caller) {
        let gid = changes.gid.unwrap_or(file.gid);
        or_not_permitted(changes.uid.is_none_or(|uid| uid == file.uid))?;
        or_not_permitted(gid == file.gid || caller.is_in_group(gid))?;
        if !caller.is_in_group(gid) {
            changes.mode = changes.mode.map(|mode| mode & !SET_GID);
        }
    }
    Ok(changes)
}

fn is_root(caller: &Caller) -> bool {
    caller.uid == 0
}

fn owns(caller: &Caller, file: &Attributes) -> bool {
    caller.uid == file.uid || is_root(caller)
}

fn or_access_denied(is_allowed: bool) -> Result<()> {
    if is_allowed {
        Ok(())
    } else {
        Err(Error::AccessDenied)
    }
}

fn or_not_permitted(is_allowed: bool) -> Result<()> {
    if is_allowed {
        Ok(())
    } else {
        Err(Error::NotPermitted)
    }
}

const SET_GID: u32 = 0o2000;
const STICKY: u32 = 0o1000;
