//! Making files of every type, and hard links.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::sync::Arc;

use flitfs_client::Mode;
use flitfs_client::mount::{Created, Creation, Node, SetAttributes, SpecialFile};
use fuser::{FileHandle, INodeNo};
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::{Caller, Entry, FileSystem, is_errno};
use crate::Result;
use crate::moment::Moment;

impl FileSystem {
    pub(crate) async fn create(
        self: Arc<Self>,
        caller: Caller,
        dir: INodeNo,
        name: OsString,
        mode: Mode,
        flags: OFlags,
    ) -> Result<(Entry, FileHandle)> {
        let is_exclusive = flags.contains(OFlags::EXCL);
        for _ in 0..TRIES_MAX {
            match self
                .create_file(&caller, dir, &name, mode, is_exclusive)
                .await
            {
                Ok(created) => return self.open_created(&caller, dir, &name, created, flags),
                Err(cause) if is_errno(&cause, Errno::EXIST) && !is_exclusive => {}
                Err(cause) => return Err(cause),
            }
            // Another client has made the file since the kernel found the name free.
            let asked_at = Moment::now();
            match self.find(&caller, dir, &name).await? {
                Some(node) if node.metadata.is_file() => {
                    let entry = self.entry(dir, &name, &node, asked_at)?;
                    return self.open_existing(caller, entry, flags).await;
                }
                Some(_) => break,
                None => {}
            }
        }
        // This makes the kernel look the name up again, and follow it if it is a symlink.
        Err(Errno::STALE.into())
    }

    pub(crate) async fn mknod(
        self: Arc<Self>,
        caller: Caller,
        dir: INodeNo,
        name: OsString,
        mode: Mode,
        special: Option<SpecialFile>,
    ) -> Result<Entry> {
        let node = match special {
            Some(special) => {
                let call = caller.mount.mknod(self.handle(dir)?, &name, mode, special);
                self.change(&[dir], call).await?
            }
            None => {
                self.create_file(&caller, dir, &name, mode, true)
                    .await?
                    .node
            }
        };
        self.entry(dir, &name, &node, Moment::now())
    }

    pub(crate) async fn mkdir(
        self: Arc<Self>,
        caller: Caller,
        dir: INodeNo,
        name: OsString,
        mode: Mode,
    ) -> Result<Entry> {
        let call = caller.mount.create_dir(self.handle(dir)?, &name, mode);
        let node = self.change(&[dir], call).await?;
        self.entry(dir, &name, &node, Moment::now())
    }

    pub(crate) async fn symlink(
        self: Arc<Self>,
        caller: Caller,
        dir: INodeNo,
        name: OsString,
        target: PathBuf,
    ) -> Result<Entry> {
        let call = caller.mount.symlink(self.handle(dir)?, &name, &target);
        let node = self.change(&[dir], call).await?;
        self.entry(dir, &name, &node, Moment::now())
    }

    pub(crate) async fn link(
        self: Arc<Self>,
        caller: Caller,
        id: INodeNo,
        dir: INodeNo,
        name: OsString,
    ) -> Result<Entry> {
        let handle = self.handle(id)?;
        self.prepare_new_name(&handle).await;
        let call = caller.mount.hard_link(handle, self.handle(dir)?, &name);
        self.change(&[dir, id], call).await?;
        let asked_at = Moment::now();
        let node = Node::new(handle, caller.mount.metadata(handle).await?);
        self.entry(dir, &name, &node, asked_at)
    }

    async fn create_file(
        &self,
        caller: &Caller,
        dir: INodeNo,
        name: &OsStr,
        mode: Mode,
        is_exclusive: bool,
    ) -> Result<Created> {
        let how = if is_exclusive {
            Creation::Exclusive
        } else {
            Creation::Guarded
        };
        let call = caller.mount.create(self.handle(dir)?, name, mode, how);
        self.change(&[dir], call).await
    }

    /// Does what the kernel does when `O_CREAT` finds a file.
    async fn open_existing(
        self: Arc<Self>,
        caller: Caller,
        mut entry: Entry,
        flags: OFlags,
    ) -> Result<(Entry, FileHandle)> {
        let id = entry.attr.attr.ino;
        let undelivered = UndeliveredEntry { fs: &self, id };
        if flags.contains(OFlags::TRUNC) {
            let empty = SetAttributes {
                size: Some(0),
                ..SetAttributes::default()
            };
            self.clone()
                .setattr(caller.clone(), id, None, empty)
                .await?;
            entry.attr.attr.size = 0;
        }
        let fh = self.clone().open(caller, id, flags).await?;
        std::mem::forget(undelivered);
        entry.attr.ttl = std::time::Duration::ZERO;
        Ok((entry, fh))
    }
}

/// Takes back the lookup of an entry that the kernel will not get, as its request has failed.
struct UndeliveredEntry<'a> {
    fs: &'a FileSystem,
    id: INodeNo,
}

impl Drop for UndeliveredEntry<'_> {
    fn drop(&mut self) {
        self.fs.forget(self.id, 1);
    }
}

/// How often another client may make and remove a file while it is being created here.
const TRIES_MAX: usize = 100;
