//! The operations on extended attributes (RFC 8276).

use flitfs_fs::XattrMode;
use flitfs_nfs::v4::{
    ChangeInfo, GetXattr, ListXattrs, ListXattrsOk, RemoveXattr, SetXattr, SetXattrHow, Status,
};
use flitfs_xdr::{Encode, Message, padded};

use super::{Compound, OpReply};

impl Compound<'_> {
    pub(super) async fn get_xattr(&mut self, GetXattr(name): GetXattr<'_>) -> OpReply<Message> {
        Ok(self
            .request
            .xattr(&self.resolve_current().await?, name)
            .await?[..]
            .to_message())
    }

    pub(super) async fn set_xattr(&mut self, call: SetXattr<'_>) -> OpReply<ChangeInfo> {
        let mode = match call.how {
            SetXattrHow::Either => XattrMode::Either,
            SetXattrHow::Create => XattrMode::Create,
            SetXattrHow::Replace => XattrMode::Replace,
        };
        let file = self.begin_change(self.current()?.id).await?;
        self.request
            .set_xattr(&file.object, call.name, call.value, mode)
            .await?;
        Ok(self.end_change(file).await)
    }

    pub(super) async fn remove_xattr(
        &mut self,
        RemoveXattr(name): RemoveXattr<'_>,
    ) -> OpReply<ChangeInfo> {
        let file = self.begin_change(self.current()?.id).await?;
        self.request.remove_xattr(&file.object, name).await?;
        Ok(self.end_change(file).await)
    }

    /// A cookie is the number of names already listed, in sorted order.
    pub(super) async fn list_xattrs(&mut self, call: ListXattrs) -> OpReply<Message> {
        let all = self
            .request
            .xattr_names(&self.resolve_current().await?)
            .await?;
        let rest = usize::try_from(call.cookie)
            .ok()
            .and_then(|start| all.get(start..))
            .ok_or(Status::BAD_COOKIE)?;
        let bytes_max = (call.maxcount as usize).min(self.reply_room());
        let mut bytes = EMPTY_LIST_BYTES;
        let names: Vec<_> = rest
            .iter()
            .map(Vec::as_slice)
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
