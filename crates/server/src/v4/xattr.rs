//! The operations on extended attributes (RFC 8276).

use flitfs_fs::{FileSystem, XattrMode};
use flitfs_nfs::v4::{
    ChangeInfo, GetXattr, ListXattrs, ListXattrsOk, RemoveXattr, SetXattr, SetXattrHow, Status,
};
use flitfs_xdr::{Encode, Message, padded};

use super::{Compound, Reply};

impl<F: FileSystem> Compound<'_, F> {
    pub(super) fn get_xattr(&mut self, GetXattr(name): GetXattr) -> Reply<Message> {
        Ok(self.actor.xattr(&self.object()?, name)?[..].to_message())
    }

    pub(super) fn set_xattr(&mut self, call: SetXattr) -> Reply<ChangeInfo> {
        let mode = match call.how {
            SetXattrHow::Either => XattrMode::Either,
            SetXattrHow::Create => XattrMode::Create,
            SetXattrHow::Replace => XattrMode::Replace,
        };
        let set = |file: &_| Ok(self.actor.set_xattr(file, call.name, call.value, mode)?);
        Ok(self.change(self.current()?.id, set)?.1)
    }

    pub(super) fn remove_xattr(&mut self, RemoveXattr(name): RemoveXattr) -> Reply<ChangeInfo> {
        let remove = |file: &_| Ok(self.actor.remove_xattr(file, name)?);
        Ok(self.change(self.current()?.id, remove)?.1)
    }

    /// A cookie counts the names before it, in sorted order.
    pub(super) fn list_xattrs(&mut self, call: ListXattrs) -> Reply<Message> {
        let all = self.actor.xattr_names(&self.object()?)?;
        let rest = (usize::try_from(call.cookie).ok())
            .and_then(|start| all.get(start..))
            .ok_or(Status::BAD_COOKIE)?;
        let bytes_max = (call.maxcount as usize).min(self.room());
        let mut bytes = EMPTY_LIST_BYTES;
        let names: Vec<_> = (rest.iter().map(Vec::as_slice))
            .take_while(|name| {
                bytes += 4 + padded(name.len());
                bytes <= bytes_max
            })
            .collect();
        if names.is_empty() && bytes > bytes_max {
            return Err(Status::TOOSMALL.into());
        }
        let list = ListXattrsOk {
            cookie: call.cookie + names.len() as u64,
            eof: names.len() == rest.len(),
            names,
        };
        Ok(list.to_message())
    }
}

/// The cookie, the count of names and `eof`.
const EMPTY_LIST_BYTES: usize = 8 + 4 + 4;
