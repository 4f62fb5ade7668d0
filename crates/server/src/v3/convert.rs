//! Conversions between the file system's types and those of NFSv3.

use flitfs_fs as fs;
use flitfs_nfs::v3;

pub(super) fn attributes(file: &fs::Attributes) -> v3::Attributes {
    v3::Attributes {
        kind: match file.file_type {
            fs::FileType::Regular => v3::FileType::Regular,
            fs::FileType::Directory => v3::FileType::Directory,
            fs::FileType::Symlink => v3::FileType::Symlink,
            fs::FileType::BlockDevice => v3::FileType::BlockDevice,
            fs::FileType::CharDevice => v3::FileType::CharacterDevice,
            fs::FileType::Socket => v3::FileType::Socket,
            fs::FileType::Fifo => v3::FileType::Fifo,
        },
        mode: file.mode,
        nlink: file.links,
        uid: file.uid,
        gid: file.gid,
        size: file.size,
        used: file.used,
        rdev: v3::Device {
            major: file.device.major,
            minor: file.device.minor,
        },
        fsid: file.fsid,
        fileid: file.fileid,
        atime: time(file.atime),
        mtime: time(file.mtime),
        ctime: time(file.ctime),
    }
}

pub(super) fn wcc_attributes(file: &fs::Attributes) -> v3::WccAttributes {
    v3::WccAttributes {
        size: file.size,
        mtime: time(file.mtime),
        ctime: time(file.ctime),
    }
}

/// The nearest time that NFSv3 can express.
pub(super) fn time(time: fs::Timestamp) -> v3::Time {
    v3::Time {
        seconds: time.seconds.clamp(0, u32::MAX.into()) as u32,
        nanoseconds: time.nanoseconds,
    }
}

pub(super) fn set_attributes(asked: v3::SetAttributes) -> fs::SetAttributes {
    let set_time = |time| match time {
        v3::SetTime::Keep => None,
        v3::SetTime::Server => Some(fs::SetTime::Now),
        v3::SetTime::Client(v3::Time {
            seconds,
            nanoseconds,
        }) => Some(fs::SetTime::To(fs::Timestamp {
            seconds: seconds.into(),
            nanoseconds,
        })),
    };
    fs::SetAttributes {
        mode: asked.mode,
        uid: asked.uid,
        gid: asked.gid,
        size: asked.size,
        atime: set_time(asked.atime),
        mtime: set_time(asked.mtime),
    }
}
