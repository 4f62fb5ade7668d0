//! Noting whether the attributes of a file are changed, or in a dry run would be.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::process::geteuid;

use super::permissions;
use super::side::Inode;
use crate::acl::StoredAcl;
use crate::mount::SetAttributes;
use crate::{Error, Metadata, Result};

/// An [`Inode`] that keeps track of its attributes. In a dry run it passes no change on.
pub(super) struct Recorder<I> {
    pub(super) inode: I,
    is_dry_run: bool,
    now: Mutex<Metadata>,
    has_changed: AtomicBool,
}

impl<I: Inode> Recorder<I> {
    pub(super) fn new(inode: I, found: &Metadata, is_dry_run: bool) -> Self {
        Self {
            inode,
            is_dry_run,
            now: Mutex::new(*found),
            has_changed: AtomicBool::new(false),
        }
    }

    /// The mode, owner and group after the changes so far.
    pub(super) fn now(&self) -> Metadata {
        *self.now.lock()
    }

    pub(super) fn has_changed(&self) -> bool {
        self.has_changed.load(Ordering::Relaxed)
    }

    /// What `settings` would lead to, if the destination treats this user as this machine does.
    fn predict(&self, settings: SetAttributes) -> Result<Metadata> {
        let may_chown = geteuid().is_root()
            || settings.uid.is_none() && settings.gid.is_none_or(permissions::is_own_group);
        if !may_chown {
            return Err(Error::new(self.subject(), Errno::PERM));
        }
        let mut after = self.now();
        after.mode = settings.mode.unwrap_or(after.mode);
        after.uid = settings.uid.unwrap_or(after.uid);
        after.gid = settings.gid.unwrap_or(after.gid);
        Ok(after)
    }
}

impl<I: Inode> Inode for Recorder<I> {
    fn subject(&self) -> impl Display {
        self.inode.subject()
    }

    async fn stat(&self) -> Result<Metadata> {
        Ok(self.now())
    }

    async fn set(&self, settings: SetAttributes) -> Result<Option<Metadata>> {
        let after = if self.is_dry_run {
            self.predict(settings)?
        } else {
            match self.inode.set(settings).await? {
                Some(after) => after,
                None => self.inode.stat().await?,
            }
        };
        let facts = |file: Metadata| (file.mode, file.uid, file.gid);
        let differs = facts(after) != facts(self.now());
        self.has_changed.fetch_or(differs, Ordering::Relaxed);
        *self.now.lock() = after;
        Ok(Some(after))
    }

    async fn stored_acl(&self) -> Result<StoredAcl> {
        self.inode.stored_acl().await
    }

    fn keeps_acl_mask(&self) -> bool {
        self.inode.keeps_acl_mask()
    }

    async fn set_acl(&self, acl: &StoredAcl, mode: u32) -> Result<()> {
        if !self.is_dry_run {
            self.inode.set_acl(acl, mode).await?;
            let after = self.inode.stat().await?;
            *self.now.lock() = after;
        }
        self.has_changed.store(true, Ordering::Relaxed);
        Ok(())
    }

    async fn xattr_names(&self) -> Result<Vec<OsString>> {
        self.inode.xattr_names().await
    }

    async fn xattr(&self, name: &OsStr) -> Result<Vec<u8>> {
        self.inode.xattr(name).await
    }

    async fn set_xattr(&self, name: &OsStr, value: Option<Vec<u8>>) -> Result<()> {
        if !self.is_dry_run {
            self.inode.set_xattr(name, value).await?;
        }
        self.has_changed.store(true, Ordering::Relaxed);
        Ok(())
    }
}
