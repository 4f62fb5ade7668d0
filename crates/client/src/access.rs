//! The permission check at open.
//!
//! A server cannot tell which process had a file open before its mode changed. So it lets the owner
//! read and write whatever the mode says, and lets whoever may execute a file read it. Refusing to
//! open such a file is the client's job, for which it has ACCESS (RFC 1813 §4.4).

use bytes::Bytes;
use flitfs_nfs::v3;

use crate::Cause;
use crate::model::{Node, Stability};
use crate::mount::{Mount, Opened};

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
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rights {
    pub(crate) read: bool,
    pub(crate) write: bool,
}

impl Rights {
    /// Whoever creates a file may use it, whatever its mode.
    pub(crate) const ALL: Self = Self {
        read: true,
        write: true,
    };

    /// The rights to `file`. It takes a call only if the server might allow more than the mode does.
    pub(crate) async fn of(mount: &Mount, file: &Node) -> Result<Self, Cause> {
        let mode = file.metadata.mode;
        let may_only_execute = ((mode & EXECUTE_BITS) << 2) & !mode != 0;
        let server_checks_reads = mode & OWNER_READ != 0 && !may_only_execute;
        let server_checks_writes = mode & OWNER_WRITE != 0;
        if server_checks_reads && server_checks_writes {
            return Ok(Self::ALL);
        }
        let granted = Self::ask(mount, file).await?;
        Ok(Self {
            read: granted.read || server_checks_reads,
            write: granted.write || server_checks_writes,
        })
    }

    /// Like [`Self::of`], but fails unless they include `access`.
    pub(crate) async fn require(mount: &Mount, file: &Node, access: Access) -> Result<Self, Cause> {
        let mode = file.metadata.mode;
        if access == Access::Read && mode & READ_BITS == READ_BITS {
            return Self::of(mount, file).await;
        }
        let granted = Self::ask(mount, file).await?;
        let denied = Cause::Denied(mount.link().uid);
        if access != Access::Write && !granted.read {
            return Err(denied);
        }
        if access != Access::Read && !granted.write {
            let is_read_only = mode & OWNER_WRITE != 0 && is_read_only(mount, file).await;
            return Err(if is_read_only {
                Cause::ReadOnly
            } else {
                denied
            });
        }
        Ok(granted)
    }

    async fn ask(mount: &Mount, file: &Node) -> Result<Self, Cause> {
        // Version 4 has the same bits. An append-only file has EXTEND without MODIFY.
        let (read, write) = (v3::Access::READ, v3::Access::MODIFY | v3::Access::EXTEND);
        let granted = mount.access(file.handle, read | write).await?;
        Ok(Self {
            read: granted & read != 0,
            write: granted & write != 0,
        })
    }
}

/// ACCESS gives no reason for a refusal. A WRITE of no bytes does, and changes nothing.
async fn is_read_only(mount: &Mount, file: &Node) -> bool {
    let (file, nothing) = (Opened::new(file.handle), Bytes::new());
    let written = mount.write(&file, 0, &nothing, Stability::Unstable).await;
    matches!(written, Err(Cause::ReadOnly))
}

const OWNER_READ: u32 = 0o400;
const OWNER_WRITE: u32 = 0o200;
const READ_BITS: u32 = 0o444;
const EXECUTE_BITS: u32 = 0o111;
