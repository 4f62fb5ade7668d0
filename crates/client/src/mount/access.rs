//! The permission check at open.
//!
//! A server cannot tell which process had a file open before its mode changed. So it lets the owner
//! read and write whatever the mode says, and lets whoever may execute a file read it. Refusing to
//! open such a file is the client's job, for which it has ACCESS (RFC 1813 §4.4).

use bytes::Bytes;
use flitfs_nfs::v3;
use tokio::sync::OnceCell;

use crate::Cause;
use crate::model::{Handle, Node, Stability};
use crate::mount::{Mount, OpenFile};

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

/// What the client lets through to the server, which may still refuse it.
///
/// That takes a call only if the server might allow more than the mode does, and only one.
#[derive(Debug)]
pub(crate) struct Rights {
    /// The file's mode when it was opened.
    mode: u32,
    granted: OnceCell<Granted>,
}

impl Rights {
    /// Whoever creates a file may use it, whatever its mode.
    pub(crate) fn all() -> Self {
        let (read, write) = (true, true);
        Self {
            mode: 0,
            granted: Granted { read, write }.into(),
        }
    }

    /// The rights to a file that was there already.
    pub(crate) fn of(file: &Node) -> Self {
        Self {
            mode: file.metadata.mode,
            granted: OnceCell::new(),
        }
    }

    /// Like [`Self::of`], but fails unless the server grants `access`.
    pub(crate) async fn require(mount: &Mount, file: &Node, access: Access) -> Result<Self, Cause> {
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
        Err(Cause::Denied(mount.connection().uid))
    }

    /// Fails if the server would allow `access` only because it leaves the check to us.
    pub(crate) async fn check(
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
        // Boxed, since it is rare and would enlarge the future of every read and write.
        let ask = || Box::pin(Granted::ask(mount, file));
        if self.granted.get_or_try_init(ask).await?.includes(access) {
            return Ok(());
        }
        Err(Cause::Denied(mount.connection().uid))
    }
}

#[derive(Clone, Copy, Debug)]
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
        // Version 4 has the same bits. An append-only file has EXTEND without MODIFY.
        let (read, write) = (v3::Access::READ, v3::Access::MODIFY | v3::Access::EXTEND);
        let granted = mount.access(file, read | write).await?;
        Ok(Self {
            read: granted & read != 0,
            write: granted & write != 0,
        })
    }
}

/// ACCESS gives no reason for a refusal. A WRITE of no bytes does, and changes nothing.
async fn is_read_only(mount: &Mount, file: &Node) -> bool {
    let (file, nothing) = (OpenFile::new(file.handle), Bytes::new());
    let written = mount.write(&file, 0, &nothing, Stability::Unstable).await;
    matches!(written, Err(Cause::ReadOnly))
}

const OWNER_READ: u32 = 0o400;
const OWNER_WRITE: u32 = 0o200;
const READ_BITS: u32 = 0o444;
const EXECUTE_BITS: u32 = 0o111;
