//! NFS version 3 (RFC 1813). The rest of the crate knows only this module's own types.

mod call;
mod directory;
mod file;
mod identity;
mod mount;
mod survey;
mod trial;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::SystemTime;

use flitfs_nfs::v3;
use flitfs_rpc::PAYLOAD_BYTES_MAX;
use flitfs_rpc::rdma::Pool;

pub(crate) use call::Link;
pub(crate) use directory::Cursor;
pub(crate) use file::{Stability, Verifier};
pub(crate) use identity::check_same_server;
pub(crate) use mount::{Export, Listed, Mountd, mount};
pub(crate) use survey::own_address;
pub(crate) use trial::PACKET_BYTES_MAX;

use crate::metadata::MODE_BITS;
use crate::{Capacity, Cause, FileType, Metadata, Usage};

pub(crate) const VERSION: &str = "3";

/// The server's name for a file.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Handle(v3::Handle);

/// A file, and its attributes when it was found.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Node {
    pub(crate) handle: Handle,
    pub(crate) metadata: Metadata,
}

/// The most that one call moves.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) read_bytes: usize,
    pub(crate) write_bytes: usize,
    list_bytes: usize,
}

/// The calls on one export.
pub(crate) struct Session {
    link: Link,
    export: Export,
    limits: Limits,
    /// Whether the server has refused READDIRPLUS.
    lists_names_only: AtomicBool,
}

impl Session {
    pub(crate) async fn new(link: Link, export: Export) -> Result<Self, Cause> {
        let object = export.root.0;
        let info = link.first_call(&v3::FsInfo { object }).await?;
        if info.read.max == 0 || info.write.max == 0 {
            return Err(Cause::Protocol("it allows transfers of no bytes at all"));
        }
        let limits = Limits {
            read_bytes: PAYLOAD_BYTES_MAX.min(info.read.max as usize),
            write_bytes: PAYLOAD_BYTES_MAX.min(info.write.max as usize),
            list_bytes: (info.read.max as usize).clamp(LIST_BYTES_MIN, LIST_BYTES_MAX),
        };
        Ok(Self {
            link,
            export,
            limits,
            lists_names_only: AtomicBool::new(false),
        })
    }

    pub(crate) fn export(&self) -> &Path {
        &self.export.path
    }

    pub(crate) fn root(&self) -> Handle {
        self.export.root
    }

    pub(crate) fn limits(&self) -> Limits {
        self.limits
    }

    /// Fails if the server has just stayed silent for a whole timeout. Tidying up after that would
    /// only wait as long again, at every step.
    pub(crate) fn check_alive(&self) -> Result<(), Cause> {
        match self.link.is_silent() {
            true => Err(std::io::ErrorKind::TimedOut.into()),
            false => Ok(()),
        }
    }

    /// Where to take buffers for data that is to be written.
    pub(crate) fn pool(&self) -> Pool {
        self.link.rpc.pool()
    }

    pub(crate) async fn node(&self, handle: Handle) -> Result<Node, Cause> {
        let attributes = self.link.call(&v3::GetAttr { object: handle.0 }).await?;
        Ok(node(handle.0, attributes))
    }

    /// Sets the mode, and the two times that `times` has, where they are given.
    pub(crate) async fn set_attributes(
        &self,
        file: Handle,
        mode: Option<u32>,
        times: Option<&Metadata>,
    ) -> Result<(), Cause> {
        let mut attributes = v3::SetAttributes {
            mode,
            ..Default::default()
        };
        if let Some(times) = times {
            attributes.atime = v3::SetTime::Client(times.accessed.into());
            attributes.mtime = v3::SetTime::Client(times.modified.into());
        }
        let arguments = v3::SetAttr {
            object: file.0,
            attributes,
            guard: None,
        };
        self.link.call(&arguments).await.map(drop)
    }

    pub(crate) async fn usage(&self, file: Handle) -> Result<Usage, Cause> {
        let stat = self.link.call(&v3::FsStat { object: file.0 }).await?;
        let [bytes, files] = [stat.bytes, stat.files].map(|capacity| Capacity {
            total: capacity.total,
            free: capacity.free,
            available: capacity.available,
        });
        Ok(Usage { bytes, files })
    }
}

/// Whether a time lies in the protocol's range. Any other becomes the nearest that does.
pub(crate) fn can_carry(time: SystemTime) -> bool {
    SystemTime::from(v3::Time::from(time)) == time
}

fn node(handle: v3::Handle, attributes: v3::Attributes) -> Node {
    Node {
        handle: Handle(handle),
        metadata: metadata(attributes),
    }
}

fn metadata(attributes: v3::Attributes) -> Metadata {
    Metadata {
        file_type: match attributes.kind {
            v3::FileType::Regular => FileType::Regular,
            v3::FileType::Directory => FileType::Directory,
            v3::FileType::Symlink => FileType::Symlink,
            v3::FileType::BlockDevice => FileType::BlockDevice,
            v3::FileType::CharacterDevice => FileType::CharacterDevice,
            v3::FileType::Socket => FileType::Socket,
            v3::FileType::Fifo => FileType::Fifo,
        },
        mode: attributes.mode & MODE_BITS,
        links: attributes.nlink.into(),
        uid: attributes.uid,
        gid: attributes.gid,
        size: attributes.size,
        used: attributes.used,
        device: attributes.fsid,
        inode: attributes.fileid,
        accessed: attributes.atime.into(),
        modified: attributes.mtime.into(),
        changed: attributes.ctime.into(),
    }
}

fn path_from(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

/// Room for an entry with the longest name, and for some hundreds of usual ones.
const LIST_BYTES_MIN: usize = 4096;
const LIST_BYTES_MAX: usize = 64 * 1024;
