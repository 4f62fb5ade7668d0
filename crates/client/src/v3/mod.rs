//! NFS version 3 (RFC 1813).

mod acl;
mod call;
mod chunk_checks;
mod default_acl;
mod directory;
mod file;
mod identity;
mod mount_list;
mod mountd;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::SystemTime;

use flitfs_nfs::v3;
pub use identity::check_same_server;
pub use mount_list::{MountList, own_address};
pub(crate) use mountd::mount;
pub use mountd::{ListedExport, Mountd, ask_rpcbind};

use crate::connection::Connection;
use crate::metadata::{MODE_BITS, change_from_ctime};
use crate::model::{Export, Handle, Limits, Node, SetAttributes, SetTime};
use crate::{Capacity, Cause, Device, FileType, Metadata, Usage};

/// The calls on one export.
#[derive(Clone)]
pub(crate) struct Mount {
    pub(crate) connection: Connection,
    pub(crate) export: Arc<Export>,
    pub(crate) limits: Limits,
    /// Whether the server has refused READDIRPLUS.
    lacks_readdirplus: Arc<AtomicBool>,
    /// Whether the server has refused the NFSACL program.
    lacks_nfsacl: Arc<AtomicBool>,
    /// Whether the server is built on go-nfs, as rclone is, and so sets attributes by path.
    is_go_nfs: bool,
}

impl Mount {
    pub(crate) async fn new(connection: Connection, export: Export) -> Result<Self, Cause> {
        let object = to_v3_handle(export.root)?;
        let info = connection.first_call(&v3::FsInfo { object }).await;
        // FSINFO needs no permission, and version 3 has no other way to demand TLS.
        let info = info.map_err(|cause| match cause {
            Cause::Denied(_) => Cause::WrongSecurity {
                used: connection.security.flavor(),
                accepted: vec![connection.security.flavor()],
            },
            cause => cause,
        })?;
        Ok(Self {
            connection,
            export: Arc::new(export),
            limits: Limits::new(info.read.max as usize, info.write.max as usize)?,
            lacks_readdirplus: Arc::default(),
            lacks_nfsacl: Arc::default(),
            is_go_nfs: (info.read.max, info.file_bytes_max) == GO_NFS_LIMITS,
        })
    }

    pub(crate) fn connection(&self) -> &Connection {
        &self.connection
    }

    /// go-nfs follows a real symlink when it sets attributes. The symlinks that rclone emulates,
    /// which have no execute bits, are not followed.
    pub(crate) fn setattr_follows_symlink(&self, symlink: &Node) -> bool {
        self.is_go_nfs && symlink.metadata.mode & 0o111 != 0
    }

    pub(crate) async fn metadata(&self, file: Handle) -> Result<Metadata, Cause> {
        getattr(&self.connection, file).await
    }

    pub(crate) async fn set_attributes(
        &self,
        file: Handle,
        to: SetAttributes,
    ) -> Result<Option<Metadata>, Cause> {
        let arguments = v3::SetAttr {
            object: to_v3_handle(file)?,
            attributes: to_sattr(to),
            guard: None,
        };
        Ok(self.connection.call(&arguments).await?.after.map(metadata))
    }

    pub(crate) async fn access(&self, file: Handle, access: u32) -> Result<u32, Cause> {
        let object = to_v3_handle(file)?;
        Ok(self
            .connection
            .call(&v3::Access { object, access })
            .await?
            .access)
    }

    pub(crate) async fn access_with_metadata(
        &self,
        file: Handle,
        access: u32,
    ) -> Result<(u32, Metadata), Cause> {
        let object = to_v3_handle(file)?;
        let found = self.connection.call(&v3::Access { object, access }).await?;
        match found.attributes {
            Some(attributes) => Ok((found.access, metadata(attributes))),
            None => Ok((found.access, self.metadata(file).await?)),
        }
    }

    pub(crate) async fn usage(&self, file: Handle) -> Result<Usage, Cause> {
        let object = to_v3_handle(file)?;
        let stat = self.connection.call(&v3::FsStat { object }).await?;
        let [bytes, files] = [stat.bytes, stat.files].map(|capacity| Capacity {
            total: capacity.total,
            free: capacity.free,
            available: capacity.available,
        });
        Ok(Usage { bytes, files })
    }
}

pub(crate) async fn getattr(connection: &Connection, file: Handle) -> Result<Metadata, Cause> {
    let object = to_v3_handle(file)?;
    Ok(metadata(connection.call(&v3::GetAttr { object }).await?))
}

/// Whether a time lies in the protocol's range.
pub(crate) fn can_represent(time: SystemTime) -> bool {
    SystemTime::from(v3::Time::from(time)) == time
}

fn from_v3_handle(handle: v3::Handle) -> Handle {
    Handle::new(handle.as_bytes()).expect("version 4's handles are the longer")
}

/// A handle that is too long for NFSv3 came from another server, and so names no file on this one.
fn to_v3_handle(handle: Handle) -> Result<v3::Handle, Cause> {
    v3::Handle::new(handle.as_bytes()).ok_or_else(|| rustix::io::Errno::STALE.into())
}

fn to_sattr(to: SetAttributes) -> v3::SetAttributes {
    let time = |time| match time {
        Some(SetTime::Client(time)) => v3::SetTime::Client(time.into()),
        Some(SetTime::Server) => v3::SetTime::Server,
        None => v3::SetTime::Keep,
    };
    v3::SetAttributes {
        mode: to.mode.map(|mode| mode & MODE_BITS),
        uid: to.uid,
        gid: to.gid,
        size: to.size,
        atime: time(to.accessed),
        mtime: time(to.modified),
    }
}

fn node(handle: v3::Handle, attributes: v3::Attributes) -> Node {
    Node::new(from_v3_handle(handle), metadata(attributes))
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
        change: change_from_ctime(attributes.ctime.into()),
        rdev: Device {
            major: attributes.rdev.major,
            minor: attributes.rdev.minor,
        },
    }
}

/// The longest READ and the longest file, as go-nfs reports them whatever it serves.
const GO_NFS_LIMITS: (u32, u64) = (1 << 30, 1 << 62);
