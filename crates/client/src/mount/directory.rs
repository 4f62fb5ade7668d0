//! Looking up, removing and renaming the names in a directory.

use std::ffi::OsStr;
use std::io::ErrorKind;

use super::{Mount, Protocol};
use crate::model::{Handle, NameInDir, Node, SetAttributes};
use crate::{Cause, FileType};

impl Mount {
    /// The file that has this name in `dir`. A symlink is not followed.
    pub async fn lookup(&self, dir: Handle, name: &OsStr) -> Result<Node, Cause> {
        Ok(self.lookup_chain(NameInDir::new(dir, name)?, &[]).await?[0])
    }

    /// Looks up `first`, and then as many of the names `below` it as the same call gets through.
    pub(super) async fn lookup_chain(
        &self,
        first: NameInDir<'_>,
        below: &[&[u8]],
    ) -> Result<Vec<Node>, Cause> {
        match &*self.0 {
            Protocol::V3(mount) => Ok(vec![mount.lookup(first).await?]),
            Protocol::V4(mount) => mount.lookup_chain(first, below).await,
        }
    }

    /// Removes a name that is not a directory's.
    ///
    /// NFSv4 has one operation for this and [`Self::remove_dir`], so the caller checks the type.
    pub async fn remove_file(&self, dir: Handle, name: &OsStr) -> Result<(), Cause> {
        let name = NameInDir::new(dir, name)?;
        self.remove(name, FileType::Regular).await
    }

    /// Removes an empty directory. As for [`Self::remove_file`], the caller checks the type.
    pub async fn remove_dir(&self, dir: Handle, name: &OsStr) -> Result<(), Cause> {
        let name = NameInDir::new(dir, name)?;
        self.remove(name, FileType::Directory).await
    }

    /// Moves `file` from one directory and name to another, replacing whatever is there.
    ///
    /// The handle `file` serves only to tell whether a call that ran twice succeeded.
    pub async fn rename(
        &self,
        file: Handle,
        from: (Handle, &OsStr),
        to: (Handle, &OsStr),
    ) -> Result<(), Cause> {
        self.set_and_rename(file, None, from, to).await
    }

    /// Like [`Self::rename`], but first gives `file` any `attributes`. NFSv4 does both in one call.
    pub async fn set_and_rename(
        &self,
        file: Handle,
        attributes: Option<SetAttributes>,
        from: (Handle, &OsStr),
        to: (Handle, &OsStr),
    ) -> Result<(), Cause> {
        let old = NameInDir::new(from.0, from.1)?;
        let new = NameInDir::new(to.0, to.1)?;
        let set_first = attributes.map(|attributes| (file, attributes));
        let outcome = either!(self, mount => mount.rename(set_first, old, new).await?);
        if outcome.failed_as_second_run(ErrorKind::NotFound)
            && self.lookup(to.0, to.1).await?.handle == file
        {
            return Ok(());
        }
        outcome.result
    }

    pub(super) async fn remove(&self, name: NameInDir<'_>, what: FileType) -> Result<(), Cause> {
        let outcome = match &*self.0 {
            Protocol::V3(mount) => mount.remove(name, what).await?,
            Protocol::V4(mount) => mount.remove(name).await?,
        };
        if outcome.failed_as_second_run(ErrorKind::NotFound) {
            return Ok(());
        }
        outcome.result
    }
}
