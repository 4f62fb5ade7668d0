//! What went wrong, and where.
//!
//! No message names an option of the `flitfs` command. A program that has advice for its own users
//! matches on the [`Cause`].

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::{fmt, result};

use flitfs_nfs::{v3, v4};
use flitfs_rpc::tls::PublicKey;
use flitfs_rpc::{self as rpc, Flavor};

use crate::{FileType, Transport, Version, escape};

/// The result of anything that can fail with an [`Error`].
pub type Result<T, E = Error> = result::Result<T, E>;

/// A failure. It is shown as the URL or local path, and the cause.
#[derive(Debug, thiserror::Error)]
#[error("{subject}: {cause}")]
pub struct Error {
    subject: String,
    cause: Box<Cause>,
}

impl Error {
    /// A failure at `subject`, which is a URL or a path that is [escaped](escape) for showing.
    pub fn new(subject: impl fmt::Display, cause: impl Into<Cause>) -> Self {
        Self {
            subject: subject.to_string(),
            cause: Box::new(cause.into()),
        }
    }

    /// The URL or local path, as it is shown.
    pub fn subject(&self) -> &str {
        &self.subject
    }

    /// What went wrong.
    pub fn cause(&self) -> &Cause {
        &self.cause
    }

    /// What went wrong, without where.
    pub fn into_cause(self) -> Cause {
        *self.cause
    }

    /// The nearest of the standard library's kinds.
    pub fn kind(&self) -> ErrorKind {
        self.cause.kind()
    }

    /// See [`Cause::errno`].
    pub fn errno(&self) -> i32 {
        self.cause.errno()
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(error.kind(), error)
    }
}

/// What went wrong.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// An ordinary file error, on the server or here.
    #[error(transparent)]
    Io(#[from] io::Error),

    /// The host's name has no address.
    #[error("cannot find the host: {0}")]
    UnknownHost(io::Error),
    /// The TCP connection failed.
    #[error("cannot connect to {0}: {1}")]
    Unreachable(SocketAddr, io::Error),
    /// The server will not deal with this client at all.
    #[error("the server refuses this client, or has too many connections")]
    NotAdmitted {
        /// Whether the client came from a privileged port.
        privileged: bool,
    },
    /// The transport that was asked for could not connect.
    #[error("cannot connect over {0}: {1}")]
    NoRdma(Transport, rpc::Error),
    /// An RDMA connection was made, but a call of full-size packets got no answer on it.
    #[error("RDMA connects, but a call with full-size packets gets no answer")]
    LongCallUnanswered,
    /// The RDMA port and the URL's TCP port are not the same server's.
    #[error("the RDMA port belongs to another server than the URL's TCP port")]
    OtherServer,
    /// The server does not speak a version that the client does.
    #[error(
        "the server offers none of NFS versions 3, 4.1 and 4.2 on this port; enable one there, or, \
         if it serves only RDMA, use an RDMA transport"
    )]
    NoVersion,
    /// The server does not speak the version that was asked for.
    #[error("the server does not offer NFS version {0} on this port")]
    VersionRefused(Version),
    /// The MOUNT service was not found.
    #[error("found no MOUNT service on the NFS port or through rpcbind")]
    NoMountService,
    /// No export holds the path. These are the ones that the server lists.
    #[error("not exported; the server {}", list_exports(.0))]
    NotExported(Vec<PathBuf>),
    /// The server refuses the export to this client.
    #[error(
        "the server refuses {} to this client", escape(.export))]
    ExportRefused {
        /// The export's path.
        export: PathBuf,
        /// Whether the client came from a privileged port.
        privileged: bool,
    },
    /// The server answers only to a TCP source port below 1024.
    #[error("the server wants a privileged source port")]
    NeedsPrivilegedPort,
    /// The export demands a privileged source port, and the server does not count RDMA as one.
    #[error("the server refuses RDMA to a `secure` export")]
    SecureExport,
    /// The export does not accept the flavor in use. If that is among those that it accepts, it is
    /// the connection that it objects to, which has TLS or lacks it.
    #[error("{}", wrong_security(*.used, .accepted))]
    WrongSecurity {
        /// The flavor of the call.
        used: Flavor,
        /// The flavors that the export accepts, the preferred first. It is empty if they are unknown.
        accepted: Vec<Flavor>,
    },
    /// The server admits only holders of a key, and the options rule keys out.
    #[error("the server admits only holders of a key")]
    NeedsKey,
    /// The server does not admit this key of ours, or not from this host.
    #[error("the server does not admit our key {0}, or not from this host")]
    KeyRefused(PublicKey),
    /// The server has proved nothing but this key, which is neither ours nor known.
    #[error("the server shows the key {0}, which is neither ours nor known")]
    UnknownServerKey(PublicKey),
    /// The server was reached by a key before, and now does not show it.
    #[error(
        "the server is known by the key in {}, but now {}; somebody else may be answering in its place",
        escape(.file),
        .shown.map_or("shows none".into(), |key| format!("shows {key}")),
    )]
    ServerKeyChanged {
        /// The key that it shows instead, if any.
        shown: Option<PublicKey>,
        /// The file that records the known key.
        file: PathBuf,
    },
    /// A file of keys or certificates cannot be used.
    #[error("cannot use {0}")]
    KeyFile(rpc::tls::FileError),
    /// An RDMA transport was named, but TLS is in use and RDMA may not do without it.
    #[error("TLS does not run on RDMA")]
    RdmaLacksTls {
        /// Whether keys are in use, so that [`clear_rdma`](crate::Options::clear_rdma) would help.
        has_keys: bool,
    },
    /// The server lets no connection of this transport join a session that was made with keys.
    #[error("the server takes no {0} in clear text")]
    NoClearRdma(Transport),
    /// A call got no answer, or was refused as a whole.
    #[error(transparent)]
    Rpc(rpc::Error),
    /// The server's answer breaks the protocol.
    #[error("the server misbehaves: {0}")]
    Protocol(&'static str),

    /// The export cannot be changed.
    #[error("the export is read-only")]
    ReadOnly,
    /// The server denies the operation to this user ID.
    #[error("permission denied to uid {0}")]
    Denied(u32),
    /// The server makes no file for this user ID, although the directory's permissions allow it.
    #[error(
        "permission denied to uid {0} by the server's setup, not by the directory's mode; a server \
         that does not run as root cannot create another user's files"
    )]
    CreationRefused(u32),
    /// The server reserves the operation to the file's owner or to root, or allows it to nobody.
    #[error("operation not permitted to uid {0}; check who owns the file on the server")]
    NotPermitted(u32),
    /// The path leads out of this export, by itself or through a symlink.
    #[error("the path, or a symbolic link in it, leads out of the export {}", escape(.0))]
    OutsideExport(PathBuf),
    /// Symlinks lead round in a circle.
    #[error("too many levels of symbolic links")]
    SymlinkLoop,
    /// The export's top directory cannot be removed or renamed.
    #[error("this is the top of the export, which cannot be removed or moved")]
    ExportRoot,
    /// The path ends in `.` or `..` where a name is needed.
    #[error("the path must end in a name, not in `.` or `..`")]
    NoName,
    /// A directory lists a name that no file can have.
    #[error("the server lists the impossible name \"{}\"", escape(.0))]
    BadName(std::ffi::OsString),
    /// The file has no contents to read or replace.
    #[error("is a {0}, not a regular file")]
    NotRegular(FileType),
    /// The server lost data that it had not yet committed.
    #[error("the server restarted and lost data that was not yet committed; write it again")]
    WritesLost,
    /// The server restarted, and still takes no new opens or changes.
    #[error("the server restarted, and its grace period does not end; see its log")]
    GracePeriod,
    /// The server no longer holds one of the client's locks, so another owner may have had it.
    #[error(
        "a lock on the file was lost, when the server restarted or did not hear from us for too \
         long; unlock the file, and expect others to have changed it"
    )]
    LockLost,
    /// Locks were asked for over NFS version 3.
    #[error("locks need NFS version 4.1 or 4.2, and version 3 is in use")]
    NoLocks,
    /// Extended attributes were asked for where there are none.
    #[error(
        "extended attributes are unsupported here; they need NFS version 4.2, and a server \
         and file system that have them"
    )]
    NoXattrs,

    /// The source is a directory, and the copy is not recursive.
    #[error("is a directory")]
    NotRecursive,
    /// The destination is a symlink to nothing.
    #[error("is a symbolic link that leads nowhere; make what it leads to, or remove it")]
    DanglingSymlink,
    /// Source and destination are the same file.
    #[error("cannot copy a file onto itself")]
    OntoItself,
    /// The destination lies within the source.
    #[error("cannot put a directory into itself")]
    IntoItself,
    /// The source, or a part of it, lies where a copy would write or delete.
    #[error("lies inside the destination, where the copy would change or delete it")]
    SourceInDestination,
    /// Two sources of one copy would get the same name.
    #[error("has the same name as an earlier source, and was not copied")]
    SameName,
    /// A copy lacks something of its source that it was to keep, for this reason.
    #[error("{0} could not be kept: {1}")]
    NotKept(String, Box<Self>),
    /// The file that a copy would replace may not be written.
    #[error("is write-protected, and was not replaced")]
    WriteProtected,
    /// The destination has a file whose name it cannot tell from this one, such as `A` for `a`.
    #[error(
        "the destination takes this for another file's name, as when it ignores case; not copied"
    )]
    NameCollision,
    /// A directory turned up within itself.
    #[error("the directory contains itself")]
    DirectoryLoop,
    /// A tree is nested deeper than any path can name.
    #[error("directories are nested too deeply")]
    TooDeep,
    /// A device, socket or pipe was left out of a copy.
    #[error("is a {0}, and was not copied")]
    Special(FileType),
    /// An export within the source was left out of a copy, because no directory leads to it.
    #[error("is an export that version 3 does not show in the outer one; copy it separately")]
    HiddenExport,
    /// The source did not stay the same while it was read.
    #[error("changed while it was being copied; copy it again once it is at rest")]
    SourceChanged,
    /// This many files of a copy failed, and each was reported.
    #[error("the copy is incomplete: {0} failed")]
    Incomplete(u64),
}

impl Cause {
    /// Whether the call failed only for want of a ticket or a key that the server accepts. It may
    /// then succeed later, unchanged.
    pub fn lacks_credentials(&self) -> bool {
        use rpc::Error::{Kerberos, KerberosDeclined, TicketRejected};
        matches!(
            self,
            Self::KeyRefused(_) | Self::Rpc(Kerberos(_) | KerberosDeclined | TicketRejected(_))
        )
    }

    /// The nearest of the standard library's kinds.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Io(error) | Self::Unreachable(_, error) => error.kind(),
            Self::Rpc(rpc::Error::TimedOut { .. } | rpc::Error::Unfinished { .. }) => {
                ErrorKind::TimedOut
            }
            Self::KeyFile(error) => error.cause.kind(),
            Self::GracePeriod => ErrorKind::TimedOut,
            Self::NoLocks | Self::NoXattrs => ErrorKind::Unsupported,
            Self::NotExported(_) => ErrorKind::NotFound,
            Self::NotAdmitted { .. }
            | Self::ExportRefused { .. }
            | Self::NeedsPrivilegedPort
            | Self::SecureExport
            | Self::WrongSecurity { .. }
            | Self::NeedsKey
            | Self::KeyRefused(_)
            | Self::UnknownServerKey(_)
            | Self::ServerKeyChanged { .. }
            | Self::Rpc(rpc::Error::Kerberos(_) | rpc::Error::TicketRejected(_))
            | Self::WriteProtected
            | Self::Denied(_)
            | Self::CreationRefused(_)
            | Self::NotPermitted(_) => ErrorKind::PermissionDenied,
            Self::NameCollision | Self::SameName => ErrorKind::AlreadyExists,
            Self::ReadOnly => ErrorKind::ReadOnlyFilesystem,
            Self::NotRecursive | Self::NotRegular(FileType::Directory) => ErrorKind::IsADirectory,
            Self::Protocol(_) | Self::BadName(_) => ErrorKind::InvalidData,
            _ => ErrorKind::Other,
        }
    }

    /// Whether a listing cannot go on from its cookie, because the directory has changed.
    pub fn is_bad_cookie(&self) -> bool {
        let Self::Io(error) = self else { return false };
        error.get_ref().is_some_and(|status| {
            matches!(status.downcast_ref(), Some(&v3::Status::BAD_COOKIE))
                || matches!(
                    status.downcast_ref(),
                    Some(&(v4::Status::BAD_COOKIE | v4::Status::NOT_SAME))
                )
        })
    }

    /// Whether a change of attributes that fails so was refused, as a file system without modes or
    /// owners refuses it.
    pub fn is_refusal(&self) -> bool {
        use ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
        matches!(self.kind(), PermissionDenied | Unsupported | InvalidInput)
            && !matches!(self, Self::Rpc(_))
    }

    /// Whether work on other files would fail in the same way, as when the server is gone or full.
    pub fn is_lasting(&self) -> bool {
        use ErrorKind::{QuotaExceeded, ReadOnlyFilesystem, StorageFull};
        matches!(self, Self::Rpc(_))
            || self.kind() == ErrorKind::TimedOut
            || matches!(
                self.kind(),
                QuotaExceeded | ReadOnlyFilesystem | StorageFull
            )
    }
}

impl From<ErrorKind> for Cause {
    fn from(kind: ErrorKind) -> Self {
        Self::Io(kind.into())
    }
}

impl From<flitfs_xdr::Error> for Cause {
    fn from(error: flitfs_xdr::Error) -> Self {
        Self::Rpc(error.into())
    }
}

impl From<rustix::io::Errno> for Cause {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Io(errno.into())
    }
}

impl From<rpc::tls::FileError> for Cause {
    fn from(error: rpc::tls::FileError) -> Self {
        Self::KeyFile(error)
    }
}

fn wrong_security(used: Flavor, accepted: &[Flavor]) -> String {
    let names = Vec::from_iter(accepted.iter().map(|flavor| flavor.name()));
    if accepted.contains(&used) {
        "the export demands another kind of connection, such as TLS (xprtsec=)".into()
    } else if accepted.is_empty() {
        format!("the export does not accept sec={used}, or demands TLS")
    } else {
        format!(
            "the export does not accept sec={used}, but {}",
            names.join(" or ")
        )
    }
}

/// Describes a server's exports, to follow the words "the server".
pub fn list_exports(exports: &[PathBuf]) -> String {
    let shown = exports.iter().take(EXPORTS_SHOWN_MAX);
    let shown: Vec<_> = shown.map(|path| escape(path).to_string()).collect();
    match exports.len() {
        0 => "lists no exports".into(),
        1..=EXPORTS_SHOWN_MAX => format!("exports {}", shown.join(", ")),
        all => format!(
            "exports {} and {} more",
            shown.join(", "),
            all - shown.len()
        ),
    }
}

const EXPORTS_SHOWN_MAX: usize = 20;
