//! NFS version 3 (RFC 1813).

mod acl;
mod call;
mod default_acl;
mod directory;
mod file;
mod identity;
mod mountd;
mod survey;
mod trial;

use std::sync::atomic::AtomicBool;
use std::time::SystemTime;

use flitfs_nfs::v3;

pub(crate) use identity::check_same_server;
pub(crate) use mountd::{ListedExport, Mountd, mount};
pub(crate) use survey::own_address;

use crate::connection::Connection;
use crate::metadata::MODE_BITS;
use crate::model::{Export, Handle, Limits, Node, SetAttributes};
use crate::{Capacity, Cause, FileType, Metadata, Usage};

/// The calls on one export.
pub(crate) struct Mount {
    connection: Connection,
    pub(crate) export: Export,
    pub(crate) limits: Limits,
    /// Whether the server has refused READDIRPLUS.
    lists_names_only: AtomicBool,
    /// Whether it has refused the NFSACL program.
    lacks_nfsacl: AtomicBool,
    /// Whether it is built on go-nfs, as rclone is, and so sets attributes by path.
    is_go_nfs: bool,
}

impl Mount {
    pub(crate) async fn new(connection: Connection, export: Export) -> Result<Self, Cause> {
        let object = narrow(export.root);
        let info = connection.first_call(&v3::FsInfo { object }).await?;
        Ok(Self {
            connection,
            export,
            limits: Limits::new(info.read.max as usize, info.write.max as usize)?,
            lists_names_only: AtomicBool::new(false),
            lacks_nfsacl: AtomicBool::new(false),
            is_go_nfs: (info.read.max, info.file_bytes_max) == GO_NFS_LIMITS,
        })
    }

    pub(crate) fn connection(&self) -> &Connection {
        &self.connection
    }

    /// go-nfs follows a symlink of the operating system. Those that rclone emulates, which have no
    /// execute bits, take their own times.
    pub(crate) fn setattr_follows_symlink(&self, symlink: &Node) -> bool {
        self.is_go_nfs && symlink.metadata.mode & 0o111 != 0
    }

    pub(crate) async fn node(&self, handle: Handle) -> Result<Node, Cause> {
        stat(&self.connection, handle).await
    }

    pub(crate) async fn set_attributes(
        &self,
        file: Handle,
        to: SetAttributes,
    ) -> Result<(), Cause> {
        self.set_and_describe(file, to).await.map(drop)
    }

    pub(crate) async fn set_and_describe(
        &self,
        file: Handle,
        to: SetAttributes,
    ) -> Result<Option<Metadata>, Cause> {
        let arguments = v3::SetAttr {
            object: narrow(file),
            attributes: settings(to),
            guard: None,
        };
        Ok(self.connection.call(&arguments).await?.after.map(metadata))
    }

    pub(crate) async fn access(&self, file: Handle, access: u32) -> Result<u32, Cause> {
        let object = narrow(file);
        Ok(self
            .connection
            .call(&v3::Access { object, access })
            .await?
            .access)
    }

    pub(crate) async fn usage(&self, file: Handle) -> Result<Usage, Cause> {
        let object = narrow(file);
        let stat = self.connection.call(&v3::FsStat { object }).await?;
        let [bytes, files] = [stat.bytes, stat.files].map(|capacity| Capacity {
            total: capacity.total,
            free: capacity.free,
            available: capacity.available,
        });
        Ok(Usage { bytes, files })
    }
}

pub(crate) async fn stat(connection: &Connection, handle: Handle) -> Result<Node, Cause> {
    let object = narrow(handle);
    Ok(node(
        object,
        connection.call(&v3::GetAttr { object }).await?,
    ))
}

/// Whether a time lies in the protocol's range.
pub(crate) fn can_represent(time: SystemTime) -> bool {
    SystemTime::from(v3::Time::from(time)) == time
}

fn widen(handle: v3::Handle) -> Handle {
    Handle::new(handle.as_bytes()).expect("version 4's handles are the longer")
}

fn narrow(handle: Handle) -> v3::Handle {
    v3::Handle::new(handle.as_bytes()).expect("the handle came from version 3")
}

fn settings(settings: SetAttributes) -> v3::SetAttributes {
    let time = |time: Option<SystemTime>| match time {
        Some(time) => v3::SetTime::Client(time.into()),
        None if settings.uses_server_time => v3::SetTime::Server,
        None => v3::SetTime::Keep,
    };
    v3::SetAttributes {
        mode: settings.mode,
        uid: settings.uid,
        gid: settings.gid,
        size: settings.size,
        atime: time(settings.accessed),
        mtime: time(settings.modified),
    }
}

fn node(handle: v3::Handle, attributes: v3::Attributes) -> Node {
    Node::new(widen(handle), metadata(attributes))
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

/// The longest READ and the longest file, as go-nfs reports them whatever it serves.
const GO_NFS_LIMITS: (u32, u64) = (1 << 30, 1 << 62);
