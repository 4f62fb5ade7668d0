//! Reading and changing attributes.
//!
//! Calls run at the same time, so a reply may show a file as it was before a change that this mount
//! has made since. Every reply is therefore judged by when it was asked for. The kernel may cache
//! only attributes that were asked for after the last change.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use flitfs_client::Metadata;
use flitfs_client::mount::{AccessMask, SetAttributes};
use fuser::{AccessFlags, FileHandle, INodeNo};
use rustix::io::Errno;

use super::{Attr, Caller, FileSystem, is_errno};
use crate::file::{Attributes, File};
use crate::inodes::{Location, Pages};
use crate::moment::Moment;
use crate::{Result, convert};

impl FileSystem {
    /// `fh` is given when the kernel wants the size for a read or a seek, and never for stat(2).
    pub(crate) async fn getattr(
        self: Arc<Self>,
        caller: Caller,
        id: INodeNo,
        fh: Option<FileHandle>,
    ) -> Result<Attr> {
        let Some(file) = self.files.get(&self.handle(id)?) else {
            let attributes = self.fetch_attributes(&caller, id).await?;
            return Ok(self.attr(&attributes));
        };
        let known = self.known_attributes(id, &file)?;
        if let Some(known) =
            known.filter(|it| self.is_recent(it) && (it.is_complete || fh.is_some()))
        {
            return Ok(self.attr(&known));
        }
        // The server sets the times, so it must first have the data.
        file.writeback.send().await;
        let attributes = match (self.fetch_attributes(&caller, id).await, known) {
            // Another client has removed a file that is open here. Its cached pages can still be read.
            (Err(cause), Some(mut known))
                if is_errno(&cause, Errno::STALE) && file.state.lock().opens > 0 =>
            {
                known.metadata.links = 0;
                return Ok(self.attr(&known));
            }
            (fetched, _) => fetched?,
        };
        self.clone().drop_outdated_pages_later(id, &file)?;
        Ok(self.attr(&attributes))
    }

    pub(crate) async fn setattr(
        self: Arc<Self>,
        caller: Caller,
        id: INodeNo,
        fh: Option<FileHandle>,
        to: SetAttributes,
    ) -> Result<Attr> {
        let handle = self.handle(id)?;
        let open = fh.and_then(|fh| self.opens.get(fh).ok());
        let open = open.filter(|open| open.can_write && to.size.is_some());
        // A server lets a file's owner truncate it whatever the mode, as it may be open for writing.
        if to.size.is_some() && open.is_none() {
            self.require(&caller, id, AccessMask::MODIFY).await?;
        }
        let file = self.files.get(&handle);
        if let Some(file) = &file {
            // A write that is sent later, or again, would undo a new size or time.
            file.prepare_change().await;
        }
        let set = async {
            match &open {
                Some(open) => open.server_open.set_attributes(to).await,
                None => caller.mount.set_attributes(handle, to).await,
            }
        };
        let after = self.change(&[id], set).await;
        if let Some(file) = &file {
            file.drop_readahead();
        }
        let attributes = match after? {
            Some(metadata) => self.record(id, metadata, Moment::now())?,
            None => self.fetch_attributes(&caller, id).await?,
        };
        if attributes.metadata.is_dir() {
            self.forget_names_below(id, &attributes.metadata).await;
        }
        Ok(self.attr(&attributes))
    }

    pub(crate) async fn access(
        self: Arc<Self>,
        caller: Caller,
        id: INodeNo,
        flags: AccessFlags,
    ) -> Result<()> {
        let handle = self.handle(id)?;
        let granted = caller.mount.access(handle, AccessMask::all()).await?;
        let rights = [
            (AccessFlags::R_OK, AccessMask::READ),
            (AccessFlags::W_OK, AccessMask::MODIFY | AccessMask::EXTEND),
            (AccessFlags::X_OK, AccessMask::EXECUTE | AccessMask::LOOKUP),
        ];
        let is_denied = |(flag, mask)| flags.contains(flag) && !granted.intersects(mask);
        if rights.into_iter().any(is_denied) {
            return Err(Errno::ACCESS.into());
        }
        Ok(())
    }

    pub(crate) async fn readlink(self: Arc<Self>, caller: Caller, id: INodeNo) -> Result<PathBuf> {
        let target = caller.mount.read_link(self.handle(id)?).await?;
        // The kernel has one page for the target and its NUL.
        if target.as_os_str().len() >= convert::PAGE_BYTES as usize {
            return Err(Errno::NAMETOOLONG.into());
        }
        Ok(target)
    }

    pub(crate) async fn statfs(
        self: Arc<Self>,
        caller: Caller,
        id: INodeNo,
    ) -> Result<flitfs_client::Usage> {
        caller.mount.usage(self.handle(id)?).await
    }

    /// Fails unless the server grants the caller `wanted`.
    pub(super) async fn require(
        &self,
        caller: &Caller,
        id: INodeNo,
        wanted: AccessMask,
    ) -> Result<()> {
        if caller.mount.access(self.handle(id)?, wanted).await? != wanted {
            return Err(Errno::ACCESS.into());
        }
        Ok(())
    }

    /// Records attributes that the server has sent, and returns them corrected by what is known here.
    pub(super) fn record(
        &self,
        id: INodeNo,
        mut metadata: Metadata,
        asked_at: Moment,
    ) -> Result<Attributes> {
        // Appends and seeks compute offsets from the size.
        metadata.size = metadata.size.min(convert::OFFSET_MAX);
        let (handle, changed_at) = {
            let mut inodes = self.inodes.lock();
            let inode = inodes.get(id)?;
            inode.update(&metadata)?;
            (inode.handle(), inode.changed_at)
        };
        let attributes = Attributes {
            metadata,
            asked_at,
            is_complete: changed_at <= asked_at,
        };
        let file = self.files.get(&handle);
        Ok(file.map_or(attributes, |file| file.update(attributes)))
    }

    /// The attributes of a file in use, if there are any. A delegation keeps them up to date.
    pub(super) fn known_attributes(&self, id: INodeNo, file: &File) -> Result<Option<Attributes>> {
        let changed_at = self.inodes.lock().get(id)?.changed_at;
        let mut known = file.attributes(changed_at);
        if let Some(known) = &mut known
            && known.is_complete
            && file.is_delegated()
        {
            known.asked_at = Moment::now();
        }
        Ok(known)
    }

    pub(super) fn is_recent(&self, attributes: &Attributes) -> bool {
        attributes.asked_at.elapsed() < self.options.cache_time
    }

    pub(super) fn attr(&self, attributes: &Attributes) -> Attr {
        let metadata = &attributes.metadata;
        let number = self.inodes.lock().number(metadata);
        let mut ttl = Duration::ZERO;
        if attributes.is_complete {
            ttl = self.time_left(attributes.asked_at);
        }
        Attr {
            attr: convert::file_attr(number, metadata, &self.owners),
            ttl,
        }
    }

    /// For how much longer an answer may be used that was asked for at `asked_at`.
    pub(super) fn time_left(&self, asked_at: Moment) -> Duration {
        self.options.cache_time.saturating_sub(asked_at.elapsed())
    }

    async fn fetch_attributes(&self, caller: &Caller, id: INodeNo) -> Result<Attributes> {
        let asked_at = Moment::now();
        let metadata = caller.mount.metadata(self.handle(id)?).await?;
        self.record(id, metadata, asked_at)
    }

    /// The kernel drops a file's pages when its size or mtime changes. This covers a change that
    /// leaves both as they were. It cannot be waited for, since a read may be waiting for us.
    fn drop_outdated_pages_later(self: Arc<Self>, id: INodeNo, file: &File) -> Result<()> {
        let is_only_read = {
            let state = file.state.lock();
            state.opens > 0 && state.writers == 0
        };
        if is_only_read && self.inodes.lock().get(id)?.pages == Pages::Outdated {
            tokio::spawn(async move { self.drop_outdated_pages(id).await });
        }
        Ok(())
    }

    /// Drops the kernel's pages of a file, and records that none of them is older than the change
    /// attribute that was last seen.
    pub(super) async fn drop_outdated_pages(&self, id: INodeNo) -> Result<()> {
        let change = self.inodes.lock().get(id)?.last_seen.change;
        self.drop_pages(id).await;
        let mut inodes = self.inodes.lock();
        let inode = inodes.get(id)?;
        if inode.last_seen.change == change && inode.pages == Pages::Outdated {
            inode.pages = Pages::Current;
        }
        Ok(())
    }

    /// A cached name is found without a check that its directory may be searched. So the names below
    /// a directory are dropped when it may have been closed to their user.
    async fn forget_names_below(&self, dir: INodeNo, metadata: &Metadata) {
        self.names.clear();
        if self.options.allow_other || metadata.mode & OWNER_SEARCH != 0 {
            return;
        }
        let location = self.inodes.lock().get(dir).map(|it| it.location.clone());
        if let Ok(Some(location)) = location {
            let Location { parent, name } = *location;
            let dropped = self.notify(move |kernel| kernel.inval_entry(parent, &name));
            // The kernel locks the parent for this, whose holder may be waiting for this request.
            _ = tokio::time::timeout(INVALIDATION_WAIT_MAX, dropped).await;
        }
    }
}

const OWNER_SEARCH: u32 = 0o100;
const INVALIDATION_WAIT_MAX: Duration = Duration::from_secs(1);
