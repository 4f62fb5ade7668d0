//! ACCESS, and the permission check at open.
//!
//! A server cannot tell which process had a file open before its mode changed. So it lets the owner
//! read and write whatever the mode says, and lets whoever may execute a file read it. Refusing to
//! open such a file is the client's job, for which it has ACCESS (RFC 1813 §4.4).

use bytes::Bytes;
use flitfs_nfs::v3;
use tokio::sync::OnceCell;

use super::Mount;
use crate::model::{Handle, Node, Stability};
use crate::v4::{LazyOpen, OpenRef};
use crate::{Cause, Metadata};

/// What a file is opened for.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Access {
    /// Reading.
    Read,
    /// Writing.
    Write,
    /// Both.
    ReadWrite,
}

bitflags::bitflags! {
    /// The rights that [`Mount::access`] asks about. NFSv3 and NFSv4 have the same bits.
    #[derive(Clone, Copy, Debug, Eq, PartialEq)]
    pub struct AccessMask: u32 {
        /// To read a file or list a directory.
        const READ = v3::Access::READ;
        /// To look up a name in a directory.
        const LOOKUP = v3::Access::LOOKUP;
        /// To change a file's data or a directory's entries.
        const MODIFY = v3::Access::MODIFY;
        /// To append to a file or add a name to a directory.
        const EXTEND = v3::Access::EXTEND;
        /// To remove a name from a directory.
        const DELETE = v3::Access::DELETE;
        /// To execute a file.
        const EXECUTE = v3::Access::EXECUTE;
    }
}

impl Mount {
    /// Which of the `wanted` rights the server grants on `file`.
    ///
    /// Unlike the mode, the answer allows for ACLs, squashed users and read-only exports.
    pub async fn access(&self, file: Handle, wanted: AccessMask) -> Result<AccessMask, Cause> {
        let granted = either!(self, mount => mount.access(file, wanted.bits()).await?);
        Ok(AccessMask::from_bits_truncate(granted) & wanted)
    }

    /// Like [`Self::access`], and with the file's attributes from the same call.
    pub async fn access_with_metadata(
        &self,
        file: Handle,
        wanted: AccessMask,
    ) -> Result<(AccessMask, Metadata), Cause> {
        let (granted, metadata) =
            either!(self, mount => mount.access_with_metadata(file, wanted.bits()).await?);
        Ok((AccessMask::from_bits_truncate(granted) & wanted, metadata))
    }
}

/// The reads and writes of an open file that the client sends on to the server, which may still
/// refuse them.
///
/// ACCESS is called only if the server might allow more than the mode does, and at most once.
pub(super) struct Rights {
    /// The file's mode when it was opened.
    mode: u32,
    granted: OnceCell<Granted>,
}

impl Rights {
    /// Leaves every check to the server. Whoever creates a file may use it, whatever its mode.
    pub(super) fn all() -> Self {
        let granted = Granted {
            read: true,
            write: true,
        };
        Self {
            mode: 0,
            granted: granted.into(),
        }
    }

    /// The rights to a file that was there already.
    pub(super) fn of(file: &Node) -> Self {
        Self {
            mode: file.metadata.mode,
            granted: OnceCell::new(),
        }
    }

    /// Like [`Self::of`], but fails unless the server grants `access`.
    pub(super) async fn require(mount: &Mount, file: &Node, access: Access) -> Result<Self, Cause> {
        let mode = file.metadata.mode;
        if access == Access::Read && mode & READ_BITS == READ_BITS {
            return Ok(Self::of(file));
        }
        let granted = Granted::ask(mount, file.handle).await?;
        if granted.includes(access) {
            let granted = granted.into();
            return Ok(Self { mode, granted });
        }
        let lacks_only_write = access == Access::Write || granted.read;
        if lacks_only_write && mode & OWNER_WRITE != 0 && is_read_only(mount, file).await {
            return Err(Cause::ReadOnly);
        }
        Err(Cause::Denied(mount.uid()))
    }

    /// Fails if the server would allow `access` only because it leaves the check to the client.
    pub(super) async fn check(
        &self,
        mount: &Mount,
        file: Handle,
        access: Access,
    ) -> Result<(), Cause> {
        let may_only_execute = ((self.mode & EXECUTE_BITS) << 2) & !self.mode != 0;
        let left_to_server = Granted {
            read: self.mode & OWNER_READ != 0 && !may_only_execute,
            write: self.mode & OWNER_WRITE != 0,
        };
        if left_to_server.includes(access) {
            return Ok(());
        }
        // Boxed, since the call is rare and would enlarge the future of every read and write.
        let ask = || Box::pin(Granted::ask(mount, file));
        if self.granted.get_or_try_init(ask).await?.includes(access) {
            return Ok(());
        }
        Err(Cause::Denied(mount.uid()))
    }
}

#[derive(Clone, Copy)]
struct Granted {
    read: bool,
    write: bool,
}

impl Granted {
    fn includes(self, access: Access) -> bool {
        match access {
            Access::Read => self.read,
            Access::Write => self.write,
            Access::ReadWrite => self.read && self.write,
        }
    }

    async fn ask(mount: &Mount, file: Handle) -> Result<Self, Cause> {
        // An append-only file has EXTEND without MODIFY.
        let write = AccessMask::MODIFY | AccessMask::EXTEND;
        let granted = mount.access(file, AccessMask::READ | write).await?;
        Ok(Self {
            read: granted.contains(AccessMask::READ),
            write: granted.intersects(write),
        })
    }
}

/// Whether the export is read-only. ACCESS gives no reason for a refusal, but a WRITE of no bytes
/// does, and changes nothing.
async fn is_read_only(mount: &Mount, file: &Node) -> bool {
    let file = OpenRef {
        handle: &file.handle,
        open: &LazyOpen::default(),
    };
    let nothing = Bytes::new();
    let written = mount.write_once(file, 0, &nothing, Stability::Unstable);
    matches!(written.await, Err(Cause::ReadOnly))
}

const OWNER_READ: u32 = 0o400;
const OWNER_WRITE: u32 = 0o200;
const READ_BITS: u32 = 0o444;
const EXECUTE_BITS: u32 = 0o111;
