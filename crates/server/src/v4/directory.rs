//! The operations that change a directory.

use flitfs_fs::{self as fs, AclKind, Error, NewFile};
use flitfs_nfs::v4::{
    Attributes, Bitmap, ChangeInfo, Create, CreateKind, CreateOk, Link, Remove, Rename, RenameOk,
    Status,
};

use super::{Compound, OpReply, convert, metadata};
use crate::export::{Change, Entry, FileId, Object};
use crate::wire::device;

impl<'a> Compound<'a> {
    pub(super) async fn create(&mut self, call: Create<'_>) -> OpReply<CreateOk> {
        let dir = self.current()?.id;
        let target;
        let new = match call.kind {
            CreateKind::Directory => NewFile::Directory,
            CreateKind::BlockDevice(number) => NewFile::BlockDevice(device(number)),
            CreateKind::CharacterDevice(number) => NewFile::CharDevice(device(number)),
            CreateKind::Socket => NewFile::Socket,
            CreateKind::Fifo => NewFile::Fifo,
            CreateKind::Symlink(bulk) => {
                target = bulk.into_bytes().map_err(Error::from)?;
                NewFile::Symlink(&target)
            }
            CreateKind::Regular | CreateKind::AttributeDirectory | CreateKind::NamedAttribute => {
                return Err(Status::BADTYPE.into());
            }
        };
        let name = convert::name(call.name)?;
        let dir = self.begin_change(dir).await?;
        let NewEntry {
            id,
            attributes,
            set,
        } = self
            .create_entry(&dir.object, name, new, &call.attributes)
            .await?;
        let change = self.end_change(dir).await;
        self.current = Some(Entry { id, attributes }.into());
        Ok(CreateOk { change, set })
    }

    /// Creates a file for CREATE or OPEN. In a directory with a default ACL, the umask is ignored
    /// (RFC 8275).
    pub(super) async fn create_entry(
        &self,
        dir: &Object,
        name: &[u8],
        new: NewFile<'_>,
        asked: &Attributes<'_>,
    ) -> OpReply<NewEntry> {
        self.ensure_supported(asked)?;
        let asked = metadata::with_ids(asked.clone()).await?;
        let mut first = convert::set_attributes(&asked)?;
        let acls = self.acls_to_store(&asked, dir, new.file_type()).await?;
        if let Some(acls) = &acls {
            // The file is private until it has its ACL. This mode also masks an inherited ACL.
            first.mode = Some(first.mode.unwrap_or(0) & !0o777 | acls.owner_bits());
        } else if let Some(given) = asked.mode_umask
            && given.mode & given.umask != 0
            && self
                .request
                .posix_acl(dir, AclKind::Default)
                .await?
                .is_empty()
        {
            first.mode = Some(given.mode & !given.umask);
        }
        let Entry { id, mut attributes } = self.request.create(dir, name, new, first).await?;
        let mut set = convert::applied(&asked, &attributes);
        if let Some(acls) = acls.filter(|_| set.contains(Bitmap::ACL)) {
            // The file exists, so the call must succeed. The client sees what is left to set.
            if self.store_acls(id, &acls).await.is_err() {
                set = set - (Bitmap::ACL | Bitmap::MODE | Bitmap::MODE_UMASK);
            }
            attributes = self
                .resolve(id)
                .await
                .map_or(attributes, |it| it.attributes);
        }
        Ok(NewEntry {
            id,
            attributes,
            set,
        })
    }

    pub(super) async fn link(&mut self, Link(name): Link<'_>) -> OpReply<ChangeInfo> {
        let file = self.saved()?.id;
        let dir = self.current()?.id;
        let file = self.resolve(file).await?;
        let name = convert::name(name)?;
        let dir = self.begin_change(dir).await?;
        self.request.link(&file, &dir.object, name).await?;
        Ok(self.end_change(dir).await)
    }

    pub(super) async fn remove(&mut self, Remove(name): Remove<'_>) -> OpReply<ChangeInfo> {
        let dir = self.current()?.id;
        let name = convert::name(name)?;
        self.check_may_unlink().await?;
        let dir = self.begin_change(dir).await?;
        match self.request.remove_file(&dir.object, name).await {
            Err(Error::IsDirectory) => self.request.remove_dir(&dir.object, name).await?,
            removed => removed?,
        }
        Ok(self.end_change(dir).await)
    }

    pub(super) async fn rename(&mut self, call: Rename<'_>) -> OpReply<RenameOk> {
        let from_id = self.saved()?.id;
        let to_id = self.current()?.id;
        let old = convert::name(call.from)?;
        let new = convert::name(call.to)?;
        self.check_may_unlink().await?;
        let from = self.begin_change(from_id).await?;
        let to = if from_id == to_id {
            None
        } else {
            Some(self.begin_change(to_id).await?)
        };
        let to_dir = &to.as_ref().unwrap_or(&from).object;
        self.request.rename(&from.object, old, to_dir, new).await?;
        let from = self.end_change(from).await;
        let to = match to {
            Some(to) => self.end_change(to).await,
            None => from,
        };
        Ok(RenameOk { from, to })
    }

    /// Resolves a file that is about to be changed.
    pub(super) async fn begin_change(&self, id: FileId) -> OpReply<PendingChange<'a>> {
        let change = self.request.begin_change(&id);
        let object = self.resolve(id).await?;
        let before = self.request.change_attribute(&id, &object.attributes);
        Ok(PendingChange {
            object,
            change,
            before,
        })
    }

    /// Reports the file's change attribute on either side of the change.
    pub(super) async fn end_change(&self, pending: PendingChange<'a>) -> ChangeInfo {
        let PendingChange {
            object,
            change,
            before,
        } = pending;
        // The change is made, so it must be reported even if the file can no longer be seen.
        let now = self.request.attributes(&object).await.ok();
        let attributes = now.unwrap_or(object.attributes);
        ChangeInfo {
            atomic: now.is_some_and(|now| change.is_alone(now.ctime)),
            before,
            after: self.request.change_attribute(&object.id, &attributes),
        }
    }
}

/// A file that has just been created.
pub(super) struct NewEntry {
    pub(super) id: FileId,
    pub(super) attributes: fs::Attributes,
    /// Which of the attributes that were asked for it was given.
    pub(super) set: Bitmap,
}

/// A file that is being changed.
pub(super) struct PendingChange<'a> {
    pub(super) object: Object,
    change: Change<'a>,
    /// The file's change attribute before the change.
    before: u64,
}
