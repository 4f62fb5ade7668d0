//! Conversions between the file system's types and those of the wire.

use flitfs_fs::{self as fs, Name, NameError};
use flitfs_nfs::v3;
use flitfs_nfs::v4::{self, Bitmap, OPAQUE_BYTES_MAX, Owner, Status};

/// Checks one component of a path (RFC 8881 §14.5). As with Linux nfsd, it need not be UTF-8.
pub(super) fn name(name: &[u8]) -> Result<&[u8], Status> {
    Name::new(name).map(|_| name).map_err(|error| match error {
        NameError::Empty => Status::INVAL,
        NameError::Dot | NameError::DotDot => Status::BADNAME,
        NameError::SlashOrNul => Status::BADCHAR,
        NameError::TooLong => Status::NAMETOOLONG,
    })
}

/// Checks the name of a client, an open owner or a lock owner.
pub(super) fn owner_name(name: &[u8]) -> Result<&[u8], Status> {
    if name.len() > OPAQUE_BYTES_MAX {
        return Err(Status::BADXDR);
    }
    Ok(name)
}

/// Fails for anything but a regular file, with the status that RFC 8881 §18.22.3 gives its type.
pub(super) fn ensure_regular(file: &fs::Attributes) -> Result<(), Status> {
    match file.file_type {
        fs::FileType::Regular => Ok(()),
        fs::FileType::Directory => Err(Status::ISDIR),
        fs::FileType::Symlink => Err(Status::SYMLINK),
        _ => Err(Status::WRONG_TYPE),
    }
}

pub(super) fn handle(handle: v3::Handle) -> v4::Handle {
    v4::Handle::new(handle.as_bytes()).expect("NFSv4's handles can be longer")
}

pub(super) fn file_type(file_type: fs::FileType) -> v4::FileType {
    match file_type {
        fs::FileType::Regular => v4::FileType::Regular,
        fs::FileType::Directory => v4::FileType::Directory,
        fs::FileType::Symlink => v4::FileType::Symlink,
        fs::FileType::BlockDevice => v4::FileType::BlockDevice,
        fs::FileType::CharDevice => v4::FileType::CharacterDevice,
        fs::FileType::Socket => v4::FileType::Socket,
        fs::FileType::Fifo => v4::FileType::Fifo,
    }
}

pub(super) fn time(time: fs::Timestamp) -> v4::Time {
    v4::Time {
        seconds: time.seconds,
        nanoseconds: time.nanoseconds,
    }
}

/// The changes in `asked`, which must lie within [`WRITABLE`]. A umask and an ACL are left to the
/// caller, and so is turning the names of owners into IDs beforehand.
pub(super) fn set_attributes(asked: &v4::Attributes) -> Result<fs::SetAttributes, Status> {
    if !asked.unread.is_empty() {
        return Err(Status::ATTRNOTSUPP);
    }
    if !WRITABLE.contains(asked.mask()) {
        return Err(Status::INVAL);
    }
    // RFC 8275 forbids `mode` beside `mode_umask`, and a umask with more than the permission bits.
    if let Some(given) = asked.mode_umask
        && (asked.mode.is_some() || given.umask & !0o777 != 0)
    {
        return Err(Status::INVAL);
    }
    let id = |owner| match owner {
        Owner::Id(id) => Some(id),
        Owner::Name(_) => None,
    };
    let set_time = |time| match time {
        v4::SetTime::Server => fs::SetTime::Now,
        v4::SetTime::Client(time) => fs::SetTime::To(fs::Timestamp {
            seconds: time.seconds,
            nanoseconds: time.nanoseconds,
        }),
    };
    Ok(fs::SetAttributes {
        mode: asked.mode.or(asked.mode_umask.map(|given| given.mode)),
        uid: asked.owner.and_then(id),
        gid: asked.owner_group.and_then(id),
        size: asked.size,
        atime: asked.time_access_set.map(set_time),
        mtime: asked.time_modify_set.map(set_time),
    })
}

/// Which of the initial attributes `asked` the new `file` was really given.
pub(super) fn applied(asked: &v4::Attributes, file: &fs::Attributes) -> Bitmap {
    let mut applied = asked.mask() - IGNORED;
    if file.file_type == fs::FileType::Symlink {
        applied = applied - (Bitmap::MODE | Bitmap::MODE_UMASK | Bitmap::ACL);
    }
    if asked.size != Some(file.size) {
        applied = applied - Bitmap::SIZE;
    }
    if asked.owner != Some(Owner::Id(file.uid)) {
        applied = applied - Bitmap::OWNER;
    }
    if asked.owner_group != Some(Owner::Id(file.gid)) {
        applied = applied - Bitmap::OWNER_GROUP;
    }
    applied
}

/// Linux cannot set a birth time, and macOS sends one with each copy. Like nfsd, we accept it and
/// report that it was not set.
pub(super) const IGNORED: Bitmap = Bitmap::TIME_CREATE;
/// The attributes that an exclusive create can set. The access and modification times are left out,
/// because they hold its verifier.
pub(super) const EXCLUSIVE: Bitmap = Bitmap::of(&[
    IGNORED,
    Bitmap::SIZE,
    Bitmap::ACL,
    Bitmap::MODE,
    Bitmap::MODE_UMASK,
    Bitmap::OWNER,
    Bitmap::OWNER_GROUP,
]);
pub(super) const WRITE_ONLY: Bitmap = Bitmap::of(&[
    Bitmap::TIME_ACCESS_SET,
    Bitmap::TIME_MODIFY_SET,
    Bitmap::MODE_UMASK,
]);
const WRITABLE: Bitmap = Bitmap::of(&[EXCLUSIVE, WRITE_ONLY]);
