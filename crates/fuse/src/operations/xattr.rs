//! Extended attributes. NFSv4.2 carries those that begin with `user.`, and nothing carries others.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use flitfs_client::Cause;
use flitfs_client::mount::XattrMode;
use fuser::{INodeNo, XattrFlags};
use rustix::io::Errno;

use super::{Caller, FileSystem, is_errno};
use crate::Result;

impl FileSystem {
    pub(crate) async fn getxattr(
        self: Arc<Self>,
        caller: Caller,
        id: INodeNo,
        name: OsString,
    ) -> Result<Vec<u8>> {
        caller.mount.get_xattr(self.handle(id)?, &name).await
    }

    /// The names, each with a NUL after it.
    pub(crate) async fn listxattr(self: Arc<Self>, caller: Caller, id: INodeNo) -> Result<Vec<u8>> {
        let names = match caller.mount.list_xattrs(self.handle(id)?).await {
            Err(Cause::NoXattrs) => Vec::new(),
            // A local file system lists the names for anybody, so `ls` would complain.
            Err(cause) if is_errno(&cause, Errno::ACCESS) => Vec::new(),
            listed => listed?,
        };
        let with_nul = names.iter().flat_map(|name| [name.as_bytes(), b"\0"]);
        Ok(with_nul.flatten().copied().collect())
    }

    pub(crate) async fn setxattr(
        self: Arc<Self>,
        caller: Caller,
        id: INodeNo,
        name: OsString,
        value: Vec<u8>,
        flags: XattrFlags,
    ) -> Result<()> {
        let mode = match flags {
            XattrFlags::XATTR_CREATE => XattrMode::Create,
            XattrFlags::XATTR_REPLACE => XattrMode::Replace,
            _ => XattrMode::Either,
        };
        let handle = self.handle(id)?;
        self.return_delegation(&handle).await;
        let call = caller.mount.set_xattr(handle, &name, &value, mode);
        self.change(&[id], call).await
    }

    pub(crate) async fn removexattr(
        self: Arc<Self>,
        caller: Caller,
        id: INodeNo,
        name: OsString,
    ) -> Result<()> {
        let handle = self.handle(id)?;
        self.return_delegation(&handle).await;
        let call = caller.mount.remove_xattr(handle, &name);
        self.change(&[id], call).await
    }
}
