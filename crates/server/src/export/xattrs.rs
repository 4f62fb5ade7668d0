//! A user's extended attributes (RFC 8276), under the rules of xattr(7).

use flitfs_fs::{Access, Error, FileType, Result, XattrMode};

use super::context::FileContext;
use super::{Object, RequestContext, permission};

impl RequestContext<'_> {
    /// Whether the caller may read and list the extended attributes of `object` (`read`), and set
    /// and remove them (`write`).
    pub(crate) async fn xattr_access(&self, object: &Object) -> Result<Access> {
        let access = self.access(object).await?;
        Ok(Access {
            read: access.read,
            write: access.write
                && self
                    .file_context(object)?
                    .evaluate(permission::change_xattrs)
                    .await?
                    .is_ok(),
            execute: false,
        })
    }

    pub(crate) async fn xattr(&self, object: &Object, name: &[u8]) -> Result<Vec<u8>> {
        ensure_name(name)?;
        let context = self
            .with_readable_xattrs(object)
            .await?
            .ok_or(Error::NoXattr)?;
        let cx = context.as_caller();
        context.fs.xattr(&cx, context.node, name).await
    }

    /// Lists the names in sorted order, so that an index into the list means the same from one call
    /// to the next.
    pub(crate) async fn xattr_names(&self, object: &Object) -> Result<Vec<Vec<u8>>> {
        let mut names = match self.with_readable_xattrs(object).await? {
            Some(context) => {
                context
                    .fs
                    .xattr_names(&context.as_caller(), context.node)
                    .await?
            }
            None => Vec::new(),
        };
        names.sort_unstable();
        Ok(names)
    }

    pub(crate) async fn set_xattr(
        &self,
        object: &Object,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        let context = self.with_changeable_xattr(object, name).await?;
        if value.len() > VALUE_BYTES_MAX {
            return Err(Error::XattrTooLarge);
        }
        let cx = context.as_caller();
        self.apply_change(
            &[object.id],
            context.fs.set_xattr(&cx, context.node, name, value, mode),
        )
        .await
    }

    pub(crate) async fn remove_xattr(&self, object: &Object, name: &[u8]) -> Result<()> {
        let context = self.with_changeable_xattr(object, name).await?;
        let cx = context.as_caller();
        self.apply_change(
            &[object.id],
            context.fs.remove_xattr(&cx, context.node, name),
        )
        .await
    }

    /// Checks that the caller may read the extended attributes of `object`. Returns `None` for the
    /// kinds of file that have none.
    async fn with_readable_xattrs<'a>(
        &'a self,
        object: &'a Object,
    ) -> Result<Option<FileContext<'a>>> {
        if !object.is_real() {
            return Ok(None);
        }
        let context = self.file_context(object)?;
        let file_type = object.attributes.file_type;
        context.check(permission::list).await?;
        Ok(matches!(file_type, FileType::Regular | FileType::Directory).then_some(context))
    }

    async fn with_changeable_xattr<'a>(
        &'a self,
        object: &'a Object,
        name: &[u8],
    ) -> Result<FileContext<'a>> {
        let context = self.file_context(object)?;
        context.ensure_writable()?;
        ensure_name(name)?;
        context.check(permission::change_xattrs).await?;
        Ok(context)
    }
}

fn ensure_name(name: &[u8]) -> Result<()> {
    if name.is_empty() || name.contains(&0) {
        return Err(Error::Invalid);
    }
    if name.len() > NAME_BYTES_MAX {
        return Err(Error::NameTooLong);
    }
    Ok(())
}

/// Linux's `XATTR_NAME_MAX`, less the `user.` that clients leave out.
const NAME_BYTES_MAX: usize = 250;
/// Linux's `XATTR_SIZE_MAX`.
const VALUE_BYTES_MAX: usize = 64 << 10;
