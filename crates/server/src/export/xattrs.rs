//! A user's extended attributes (RFC 8276), under the rules of xattr(7).

use flitfs_fs::{Access, Error, FileSystem, FileType, Result, XattrMode};

use super::visit::At;
use super::{Actor, Object, permission};

impl<F: FileSystem> Actor<'_, F> {
    /// Whether the caller may read and list them, and whether set and remove them.
    pub(crate) fn xattr_access(&self, object: &Object<F>) -> Result<Access> {
        let access = self.access(object)?;
        Ok(Access {
            read: access.read,
            write: access.write && self.at(object)?.judge(permission::change_xattrs)?.is_ok(),
            execute: false,
        })
    }

    pub(crate) fn xattr(&self, object: &Object<F>, name: &[u8]) -> Result<Vec<u8>> {
        ensure_name(name)?;
        let at = self.with_readable_xattrs(object)?.ok_or(Error::NoXattr)?;
        at.fs.xattr(&at.cx(), at.node, name)
    }

    /// In order, so that a place in the list means the same from one call to the next.
    pub(crate) fn xattr_names(&self, object: &Object<F>) -> Result<Vec<Vec<u8>>> {
        let mut names = match self.with_readable_xattrs(object)? {
            Some(at) => at.fs.xattr_names(&at.cx(), at.node)?,
            None => Vec::new(),
        };
        names.sort_unstable();
        Ok(names)
    }

    pub(crate) fn set_xattr(
        &self,
        object: &Object<F>,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        let at = self.with_changeable_xattr(object, name)?;
        if value.len() > VALUE_BYTES_MAX {
            return Err(Error::XattrTooLarge);
        }
        self.changing(&[object.id], || {
            at.fs.set_xattr(&at.cx(), at.node, name, value, mode)
        })
    }

    pub(crate) fn remove_xattr(&self, object: &Object<F>, name: &[u8]) -> Result<()> {
        let at = self.with_changeable_xattr(object, name)?;
        self.changing(&[object.id], || at.fs.remove_xattr(&at.cx(), at.node, name))
    }

    /// `None` for the kinds of file that have none.
    fn with_readable_xattrs<'a>(&'a self, object: &'a Object<F>) -> Result<Option<At<'a, F>>> {
        if !object.is_real() {
            return Ok(None);
        }
        let (at, file_type) = (self.at(object)?, object.attributes.file_type);
        at.check(permission::list)?;
        Ok(matches!(file_type, FileType::Regular | FileType::Directory).then_some(at))
    }

    fn with_changeable_xattr<'a>(
        &'a self,
        object: &'a Object<F>,
        name: &[u8],
    ) -> Result<At<'a, F>> {
        let at = self.at(object)?;
        at.ensure_writable()?;
        ensure_name(name)?;
        at.check(permission::change_xattrs)?;
        Ok(at)
    }
}

fn ensure_name(name: &[u8]) -> Result<()> {
    if name.is_empty() || name.contains(&0) {
        return Err(Error::Invalid);
    }
    let fits = name.len() <= NAME_BYTES_MAX;
    fits.then_some(()).ok_or(Error::NameTooLong)
}

/// Linux's `XATTR_NAME_MAX`, less the `user.` that clients leave out.
const NAME_BYTES_MAX: usize = 250;
/// Linux's `XATTR_SIZE_MAX`.
const VALUE_BYTES_MAX: usize = 64 << 10;
