//! The `errno` of each failure.
//!
//! A server's status gets the number that Linux's client gives it. Where Linux lets out a number
//! that only its kernel has a name for, such as `EBADHANDLE`, the nearest ordinary one is taken.

use std::io::{self, ErrorKind};

use flitfs_nfs::{v3, v4};
use flitfs_rpc as rpc;
use rustix::io::Errno;

use crate::Cause;

impl Cause {
    /// The `errno` that a program would see for this failure on a Linux mount, or on a local file.
    /// It is `EIO` where no other fits.
    pub fn errno(&self) -> i32 {
        let errno = match self {
            Self::Io(error) | Self::Unreachable(_, error) => of_io_error(error),
            Self::UnknownHost(_) => Errno::HOSTUNREACH,
            Self::NoRdma(..) | Self::OtherServer => Errno::CONNREFUSED,
            Self::LongCallUnanswered => Errno::TIMEDOUT,
            Self::NoVersion | Self::VersionRefused(_) | Self::NoMountService => {
                Errno::PROTONOSUPPORT
            }
            Self::NotPermitted(_) => Errno::PERM,
            Self::Rpc(rpc::Error::Refused(rpc::Refusal::Auth(_))) => Errno::ACCESS,
            Self::Rpc(rpc::Error::Kerberos(error) | rpc::Error::TicketRejected(error))
                if error.kind() == rpc::gss::ErrorKind::TicketExpired =>
            {
                Errno::KEYEXPIRED
            }
            Self::WrongSecurity { .. } => Errno::PERM,
            Self::OutsideExport(_) => Errno::XDEV,
            Self::SymlinkLoop | Self::DirectoryLoop => Errno::LOOP,
            Self::ExportRoot => Errno::BUSY,
            Self::NoLocks => Errno::NOLCK,
            Self::DanglingSymlink => Errno::NOENT,
            Self::TooDeep => Errno::NAMETOOLONG,
            Self::NoName | Self::OntoItself | Self::IntoItself | Self::SourceInDestination => {
                Errno::INVAL
            }
            Self::NotRegular(file_type) if *file_type != crate::FileType::Directory => Errno::INVAL,
            Self::Special(_) => Errno::OPNOTSUPP,
            _ => of_kind(self.kind()),
        };
        errno.raw_os_error()
    }
}

fn of_io_error(error: &io::Error) -> Errno {
    let of_status = || {
        let inner = error.get_ref()?;
        match inner.downcast_ref() {
            Some(&status) => of_v3_status(status),
            None => of_v4_status(*inner.downcast_ref()?),
        }
    };
    Errno::from_io_error(error)
        .or_else(of_status)
        .unwrap_or_else(|| of_kind(error.kind()))
}

/// The `errno` of an NFSv3 status, or `None` if its `ErrorKind` gives the right one.
fn of_v3_status(status: v3::Status) -> Option<Errno> {
    use v3::Status;
    Some(match status {
        Status::PERM => Errno::PERM,
        Status::NXIO => Errno::NXIO,
        Status::NODEV => Errno::NODEV,
        Status::REMOTE => Errno::REMOTE,
        Status::SERVERFAULT => Errno::REMOTEIO,
        Status::JUKEBOX => Errno::AGAIN,
        _ => return None,
    })
}

/// The `errno` of an NFSv4 status, or `None` if its `ErrorKind` gives the right one.
fn of_v4_status(status: v4::Status) -> Option<Errno> {
    use v4::Status;
    Some(match status {
        Status::PERM | Status::WRONG_CRED => Errno::PERM,
        Status::NXIO => Errno::NXIO,
        Status::SERVERFAULT | Status::RESOURCE => Errno::REMOTEIO,
        Status::DELAY | Status::LOCKED => Errno::AGAIN,
        Status::SHARE_DENIED => Errno::ACCESS,
        Status::SYMLINK => Errno::LOOP,
        Status::BADNAME | Status::BADCHAR => Errno::INVAL,
        Status::NOXATTR => Errno::NODATA,
        Status::XATTR2BIG => Errno::TOOBIG,
        _ => return None,
    })
}

fn of_kind(kind: ErrorKind) -> Errno {
    match kind {
        ErrorKind::AlreadyExists => Errno::EXIST,
        ErrorKind::CrossesDevices => Errno::XDEV,
        ErrorKind::Deadlock => Errno::DEADLK,
        ErrorKind::DirectoryNotEmpty => Errno::NOTEMPTY,
        ErrorKind::FileTooLarge => Errno::FBIG,
        ErrorKind::InvalidFilename => Errno::NAMETOOLONG,
        ErrorKind::InvalidInput => Errno::INVAL,
        ErrorKind::IsADirectory => Errno::ISDIR,
        ErrorKind::NotADirectory => Errno::NOTDIR,
        ErrorKind::NotFound => Errno::NOENT,
        ErrorKind::OutOfMemory => Errno::NOMEM,
        ErrorKind::PermissionDenied => Errno::ACCESS,
        ErrorKind::QuotaExceeded => Errno::DQUOT,
        ErrorKind::ReadOnlyFilesystem => Errno::ROFS,
        ErrorKind::ResourceBusy => Errno::BUSY,
        ErrorKind::StaleNetworkFileHandle => Errno::STALE,
        ErrorKind::StorageFull => Errno::NOSPC,
        ErrorKind::TimedOut => Errno::TIMEDOUT,
        ErrorKind::TooManyLinks => Errno::MLINK,
        ErrorKind::Unsupported => Errno::OPNOTSUPP,
        ErrorKind::WouldBlock => Errno::AGAIN,
        _ => Errno::IO,
    }
}
