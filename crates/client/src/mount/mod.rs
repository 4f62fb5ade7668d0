//! Files by their handles: the layer under [`Client`](crate::Client)'s paths.
//!
//! A [`Mount`] has one method for each operation of NFS, the same over NFSv3 and NFSv4. It suits a
//! program that keeps its own table of files, as a FUSE file system does, or that walks a tree.
//!
//! ```no_run
//! use flitfs_client::mount::{Cookie, Credential, SetAttributes};
//! use flitfs_client::{Access, Cause, Client};
//!
//! # async fn example(client: &Client) -> Result<(), Cause> {
//! let mount = client.mount().with_credential(Credential::new(1000, 1000, &[20]));
//!
//! let node = mount.lookup(mount.root(), "notes".as_ref()).await?;
//! let file = mount.open(&node, Access::Read).await?;
//! println!("{:?}", file.read(0, 4096).await?);
//! mount.set_attributes(node.handle, SetAttributes::owner(None, Some(20))).await?;
//!
//! let mut listing = mount.read_dir(mount.root(), Cookie::START);
//! while let Some(entry) = listing.next().await {
//!     let entry = entry?;
//!     println!("{:?}, and then go on from {:?}", entry.name, entry.cookie);
//! }
//! # Ok(()) }
//! ```
//!
//! A name is one component of a path: never empty, `.` or `..`, and without a slash. Only
//! [`Mount::resolve`] and its relatives follow symlinks. Nothing is cached; a caller that caches
//! compares [`Metadata::change`]. An error is a bare [`Cause`], since there is no path to name, and
//! [`Cause::errno`] gives its number.
//!
//! # Calls that run twice
//!
//! A call that is sent again after a lost connection runs twice if the server has lost its cached
//! reply. The second run then fails because of the first. A removal still counts as done if the
//! name is gone, and a rename if the file is at its new name. But programs use new names as locks,
//! so "file exists" counts as success only if the file is provably the caller's: see [`Creation`].

/// Evaluates an expression that reads the same for each version of NFS.
macro_rules! either {
    ($this:expr, $mount:ident => $body:expr) => {
        match &*$this.0 {
            $crate::mount::Protocol::V3($mount) => $body,
            $crate::mount::Protocol::V4($mount) => $body,
        }
    };
}

mod access;
mod create;
pub(crate) mod diagnostics;
mod directory;
mod file;
mod io;
mod listing;
mod locks;
mod open;
mod resolve;
mod xattr;

use std::ffi::OsStr;
use std::fmt;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

pub use access::{Access, AccessMask};
pub use create::{Created, Creation};
pub(crate) use file::CommitReply;
pub use file::OpenFile;
use flitfs_runtime::Pool;
pub use listing::{Listing, ListingEntry};
pub use locks::LockOwner;
pub use open::{Delegation, Opened};
pub use resolve::Follow;

use crate::acl::{Acl, StoredAcl};
use crate::connection::Connection;
pub use crate::cookie::Cookie;
pub use crate::credential::Credential;
use crate::model::{Export, TARGET_BYTES_MAX};
pub use crate::model::{
    Handle, Limits, LockConflict, Node, SetAttributes, SetTime, SpecialFile, Stability, Verifier,
    WriteResult, XattrMode,
};
use crate::{Cause, Metadata, Usage, Version, v3, v4};

/// An export, and the credential with which calls are made on it.
///
/// [`Client::mount`](crate::Client::mount) gives one. It is cheap to clone, any number of calls may
/// run at once, and it works until the client is closed.
#[derive(Clone)]
pub struct Mount(Arc<Protocol>);

#[derive(Clone)]
enum Protocol {
    V3(v3::Mount),
    V4(v4::Mount),
}

/// What is known without a call.
impl Mount {
    pub(crate) async fn v3(connection: Connection, export: Export) -> Result<Self, Cause> {
        let mount = v3::Mount::new(connection, export).await?;
        Ok(Self(Arc::new(Protocol::V3(mount))))
    }

    pub(crate) fn v4(mount: v4::Mount) -> Self {
        Self(Arc::new(Protocol::V4(mount)))
    }

    /// The same export on the same connection, for calls as another user.
    ///
    /// This takes no call, so a program that serves many users can do it for each request. Handles
    /// are valid under any credential. An [`OpenFile`] keeps the one that it was opened with.
    ///
    /// The server disregards the credential if the mount [has a fixed user](Self::has_fixed_user).
    pub fn with_credential(&self, credential: Credential) -> Self {
        let mut protocol = Protocol::clone(&self.0);
        match &mut protocol {
            Protocol::V3(mount) => mount.connection.credential = credential,
            Protocol::V4(mount) => mount.credential = credential,
        }
        Self(Arc::new(protocol))
    }

    /// Whether every call acts as the holder of a key or of a Kerberos ticket. Such a mount must not
    /// serve other users.
    pub fn has_fixed_user(&self) -> bool {
        self.connection().security.has_fixed_user()
    }

    /// Records the exports that MOUNT lists below this one.
    pub(crate) fn with_nested_exports(mut self, paths: &[PathBuf]) -> Self {
        let export = match Arc::make_mut(&mut self.0) {
            Protocol::V3(mount) => &mut mount.export,
            Protocol::V4(mount) => &mut mount.export,
        };
        Arc::make_mut(export).nested = paths.into();
        self
    }

    /// The version of NFS in use.
    pub fn version(&self) -> Version {
        match &*self.0 {
            Protocol::V3(_) => Version::V3,
            Protocol::V4(mount) => mount.lease.version(),
        }
    }

    /// The export's top directory.
    pub fn root(&self) -> Handle {
        either!(self, mount => mount.export.root)
    }

    /// The most bytes that one call moves.
    pub fn limits(&self) -> Limits {
        either!(self, mount => mount.limits)
    }

    /// Whether a lookup can lead into another export, as it does in NFSv4.
    pub fn crosses_exports(&self) -> bool {
        self.version() != Version::V3
    }

    /// Whether [`OpenFile::next_data`] can find holes, as it does in NFSv4.2.
    pub fn finds_holes(&self) -> bool {
        self.version() >= Version::V4_2
    }

    /// Whether `time` lies in the protocol's range. A time outside it is set as the nearest within.
    pub fn can_represent(&self, time: SystemTime) -> bool {
        self.version() != Version::V3 || v3::can_represent(time)
    }

    /// Whether this server would wrongly give the attributes that are set on `symlink` to its
    /// target.
    pub fn setattr_follows_symlink(&self, symlink: &Node) -> bool {
        matches!(&*self.0, Protocol::V3(mount) if mount.setattr_follows_symlink(symlink))
    }

    /// Fails if the last call to end got no reply for a whole timeout. Code that cleans up after a
    /// failure asks this first, so as not to wait as long again at each step.
    pub fn check_alive(&self) -> Result<(), Cause> {
        self.connection().check_alive()
    }

    /// The pool whose buffers this connection sends most cheaply, for data that is to be written.
    pub fn pool(&self) -> Pool {
        self.connection().rpc.pool()
    }

    pub(crate) fn export(&self) -> &Path {
        either!(self, mount => &mount.export.path)
    }

    /// The exports that MOUNT listed below this one, if it was asked.
    pub(crate) fn nested_exports(&self) -> &[PathBuf] {
        either!(self, mount => &mount.export.nested)
    }

    pub(crate) fn connection(&self) -> &Connection {
        either!(self, mount => mount.connection())
    }

    fn uid(&self) -> u32 {
        match &*self.0 {
            Protocol::V3(mount) => mount.connection.credential.uid(),
            Protocol::V4(mount) => mount.credential.uid(),
        }
    }
}

/// The calls on a file's attributes.
impl Mount {
    /// A file's present attributes.
    pub async fn metadata(&self, file: Handle) -> Result<Metadata, Cause> {
        either!(self, mount => mount.metadata(file).await)
    }

    /// Changes a file's mode, owner, group, size or times.
    ///
    /// Returns the attributes after the change if the reply has them, as that of most servers does.
    pub async fn set_attributes(
        &self,
        file: Handle,
        to: SetAttributes,
    ) -> Result<Option<Metadata>, Cause> {
        either!(self, mount => mount.set_attributes(file, to).await)
    }

    /// A file's ACL, as far as the server shows it. One that the caller may not read is returned as
    /// [`Acl::unreadable`].
    pub async fn acl(&self, file: &Node) -> Result<Acl, Cause> {
        self.acl_of(file.handle, file.metadata.is_dir()).await
    }

    /// A file's ACL in full. It is empty if the server shows no ACLs.
    pub async fn stored_acl(&self, file: &Node) -> Result<StoredAcl, Cause> {
        match either!(self, mount => mount.stored_acl(file).await) {
            Err(cause) if cause.kind() == ErrorKind::Unsupported => Ok(StoredAcl::default()),
            acl => acl,
        }
    }

    /// Replaces a file's ACL, and with it the permission bits of its mode. If `acl` has no entries
    /// for access, those bits are taken from `file`.
    pub async fn set_acl(&self, file: &Node, acl: &StoredAcl) -> Result<(), Cause> {
        either!(self, mount => mount.set_acl(file, acl).await)
    }

    async fn acl_of(&self, file: Handle, is_dir: bool) -> Result<Acl, Cause> {
        let acl = match &*self.0 {
            Protocol::V3(mount) => mount.acl(file, is_dir).await,
            Protocol::V4(mount) => mount.acl(file).await,
        };
        match acl {
            Err(cause) if cause.kind() == ErrorKind::Unsupported => Ok(Acl::default()),
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => Ok(Acl::unreadable()),
            acl => acl,
        }
    }

    /// How full the file system that holds `file` is.
    pub async fn usage(&self, file: Handle) -> Result<Usage, Cause> {
        either!(self, mount => mount.usage(file).await)
    }

    /// The target of a symlink.
    pub async fn read_link(&self, symlink: Handle) -> Result<PathBuf, Cause> {
        let target = either!(self, mount => mount.read_link(symlink).await?);
        if !(1..=TARGET_BYTES_MAX).contains(&target.len()) || target.contains(&0) {
            return Err(Cause::Protocol("a symbolic link has an impossible target"));
        }
        Ok(OsStr::from_bytes(&target).into())
    }
}

impl fmt::Debug for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mount")
            .field("export", &self.export())
            .field("version", &self.version())
            .field("uid", &self.uid())
            .finish_non_exhaustive()
    }
}
