//! The attributes of an open local file.

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, SystemTime};

use rustix::fs::{self, AtFlags, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use super::{LocalFile, acl, metadata, xattr_value};
use crate::acl::StoredAcl;
use crate::copy::side::Inode;
use crate::mount::{SetAttributes, SetTime};
use crate::{Metadata, Result, escape};

impl Inode for LocalFile {
    fn subject(&self) -> impl Display {
        escape(self.path())
    }

    async fn stat(&self) -> Result<Metadata> {
        self.with(metadata).await
    }

    async fn set(&self, settings: SetAttributes) -> Result<Option<Metadata>> {
        let set = self.with(move |file| {
            if settings.uid.or(settings.gid).is_some() {
                // Unlike `fchown`, this also works on a symlink.
                let id = |id: Option<u32>| id.filter(|&id| id != u32::MAX);
                let uid = id(settings.uid).map(Uid::from_raw);
                let gid = id(settings.gid).map(Gid::from_raw);
                fs::chownat(file, "", uid, gid, AtFlags::EMPTY_PATH)?;
            }
            set_mode_and_times(file, settings)?;
            metadata(file)
        });
        let after = set.await;
        // Even after a refusal: this is also what flushes the new entries of a directory.
        if settings.mode.is_some() || settings.modified.is_some() {
            self.flush().await?;
        }
        after.map(Some)
    }

    async fn stored_acl(&self) -> Result<StoredAcl> {
        self.with(|file| acl::stored(file, &metadata(file)?)).await
    }

    fn keeps_acl_mask(&self) -> bool {
        true
    }

    async fn set_acl(&self, new: &StoredAcl, mode: u32) -> Result<()> {
        let new = new.clone();
        self.with(move |file| acl::set(file, &new, mode, metadata(file)?.is_dir()))
            .await
    }

    async fn xattr_names(&self) -> Result<Vec<OsString>> {
        self.with(|file| {
            let list = match xattr_value(|list| fs::flistxattr(file, list)) {
                Err(Errno::OPNOTSUPP) => Vec::new(),
                list => list?,
            };
            let names = list.split(|&byte| byte == 0).filter(|it| !it.is_empty());
            Ok(names.map(|name| OsStr::from_bytes(name).into()).collect())
        })
        .await
    }

    async fn xattr(&self, name: &OsStr) -> Result<Vec<u8>> {
        let name = name.to_owned();
        self.with(move |file| Ok(xattr_value(|value| fs::fgetxattr(file, &name, value))?))
            .await
    }

    async fn set_xattr(&self, name: &OsStr, value: Option<Vec<u8>>) -> Result<()> {
        let name = name.to_owned();
        self.with(move |file| match value {
            Some(value) => Ok(fs::fsetxattr(file, &name, &value, XattrFlags::empty())?),
            None => Ok(fs::fremovexattr(file, &name)?),
        })
        .await
    }
}

pub(super) fn set_mode_and_times(file: &File, settings: SetAttributes) -> io::Result<()> {
    if let Some(mode) = settings.mode {
        fs::fchmod(file, Mode::from(mode))?;
    }
    if let Some((SetTime::Client(accessed), SetTime::Client(modified))) =
        settings.accessed.zip(settings.modified)
    {
        fs::futimens(file, &timestamps(accessed, modified))?;
    }
    Ok(())
}

pub(super) fn timestamps(accessed: SystemTime, modified: SystemTime) -> Timestamps {
    let timespec = |time: SystemTime| {
        let span = |span: Duration| Timespec::try_from(span).unwrap_or_default();
        let since = time.duration_since(SystemTime::UNIX_EPOCH);
        since.map_or_else(|before| -span(before.duration()), span)
    };
    Timestamps {
        last_access: timespec(accessed),
        last_modification: timespec(modified),
    }
}
