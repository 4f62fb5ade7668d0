//! What only a diagnosis needs of a mount. [`crate::diagnostics`] makes it public.

use std::path::Path;

use bytes::Bytes;

use super::{Handle, Mount, Protocol};
use crate::Cause;

/// A file's inode number, by a GETATTR in a position-zero Read chunk.
pub async fn inode_by_position_zero(mount: &Mount, file: Handle) -> Result<u64, Cause> {
    either!(mount, mount => mount.inode_by_position_zero(file).await)
}

/// The start of a file, and how much of it came in a Write chunk.
pub async fn read_by_write_chunk(
    mount: &Mount,
    file: Handle,
    len: usize,
) -> Result<(Bytes, usize), Cause> {
    either!(mount, mount => mount.read_by_write_chunk(file, len).await)
}

/// Lists the start of a directory. Returns how much of the reply came in the Reply chunk.
pub async fn list_by_reply_chunk(mount: &Mount, dir: Handle) -> Result<usize, Cause> {
    either!(mount, mount => mount.list_by_reply_chunk(dir).await)
}

/// Fails, with the flavors that would do, if NFSv4 finds that `path` demands other security.
pub async fn check_security(mount: &Mount, path: &Path) -> Result<(), Cause> {
    match &*mount.0 {
        Protocol::V3(_) => Ok(()),
        Protocol::V4(mount) => crate::v4::check_security(&mount.lease, path).await,
    }
}

/// Has the server forget the mount's NFSv4 session, if it has one.
pub async fn end_session(mount: &Mount) {
    if let Protocol::V4(mount) = &*mount.0 {
        mount.lease.end().await;
    }
}
