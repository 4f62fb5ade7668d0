//! A user's extended attributes (RFC 8276), under the rules of xattr(7).

use flitfs_fs::{Access, Error, FileSystem, FileType, Result, XattrMode};

use super::{Actor, Object, permission};

impl<F: FileSystem> Actor<'_, F> {
    /// Whether the caller may read and list them, and whether set and remove them.
    pub(crate) fn xattr_access(&self, object: &Object<F>) -> Result<Access> {
        let access = self.access(object)?;
        let may_change = permission::change_xattrs(&self.cx.caller, &object.attributes).is_ok();
        Ok(Access {
            read: access.read,
            write: access.write && may_change,
            execute: false,
        })
    }

    pub(crate) fn xattr(&self, object: &Object<F>, name: &[u8]) -> Result<Vec<u8>> {
        ensure_name(name)?;
        match self.has_readable_xattrs(object)? {
            true => self.fs.xattr(&self.cx, &object.node, name),
            false => Err(Error::NoXattr),
        }
    }

    /// In order, so that a place in the list means the same from one call to the next.
    pub(crate) fn xattr_names(&self, object: &Object<F>) -> Result<Vec<Vec<u8>>> {
        let mut names = match self.has_readable_xattrs(object)? {
            true => self.fs.xattr_names(&self.cx, &object.node)?,
            false => Vec::new(),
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
        self.ensure_may_change_xattr(object, name)?;
        if value.len() > VALUE_BYTES_MAX {
            return Err(Error::XattrTooLarge);
        }
        self.changing(&[object.id], || {
            self.fs.set_xattr(&self.cx, &object.node, name, value, mode)
        })
    }

    pub(crate) fn remove_xattr(&self, object: &Object<F>, name: &[u8]) -> Result<()> {
        self.ensure_may_change_xattr(object, name)?;
        self.changing(&[object.id], || {
            self.fs.remove_xattr(&self.cx, &object.node, name)
        })
    }

    /// False for the types of file that have none.
    fn has_readable_xattrs(&self, object: &Object<F>) -> Result<bool> {
        self.enforce(permission::list(&self.cx.caller, &object.attributes))?;
        let file_type = object.attributes.file_type;
        Ok(matches!(file_type, FileType::Regular | FileType::Directory))
    }

    fn ensure_may_change_xattr(&self, object: &Object<F>, name: &[u8]) -> Result<()> {
        self.ensure_writable()?;
        ensure_name(name)?;
        self.enforce(permission::change_xattrs(
            &self.cx.caller,
            &object.attributes,
        ))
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
