//! The operations that change a directory.

use flitfs_fs::{AclKind, Error, FileSystem, NewFile};
use flitfs_nfs::v4::{
    Attributes, ChangeInfo, Create, CreateKind, CreateOk, Link, Remove, Rename, RenameOk, Status,
};

use super::{Compound, Reply, convert};
use crate::export::{Entry, FileId, Object};
use crate::v3::device;

impl<F: FileSystem> Compound<'_, F> {
    pub(super) fn create(&mut self, call: Create) -> Reply<CreateOk> {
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
        let (entry, change) =
            self.change(dir, |dir| self.make(dir, name, new, &call.attributes))?;
        self.current = Some(entry.into());
        let set = convert::applied(&call.attributes, &entry.attributes);
        Ok(CreateOk { change, set })
    }

    /// Makes a file for CREATE or OPEN. Below a default ACL the umask does not count (RFC 8275).
    pub(super) fn make(
        &self,
        dir: &Object<F>,
        name: &[u8],
        new: NewFile,
        asked: &Attributes,
    ) -> Reply<Entry> {
        self.ensure_supported(asked)?;
        let mut first = convert::set_attributes(asked)?;
        if let Some(given) = asked.mode_umask
            && given.mode & given.umask != 0
            && self.actor.posix_acl(dir, AclKind::Default)?.is_empty()
        {
            first.mode = Some(given.mode & !given.umask);
        }
        Ok(self.actor.create(dir, name, new, first)?)
    }

    pub(super) fn link(&mut self, Link(name): Link) -> Reply<ChangeInfo> {
        let (file, dir) = (self.saved()?.id, self.current()?.id);
        let (file, name) = (self.resolve(file)?, convert::name(name)?);
        let ((), change) = self.change(dir, |dir| Ok(self.actor.link(&file, dir, name)?))?;
        Ok(change)
    }

    pub(super) fn remove(&mut self, Remove(name): Remove) -> Reply<ChangeInfo> {
        let (dir, name) = (self.current()?.id, convert::name(name)?);
        self.v4.state.check_may_unlink()?;
        let ((), change) = self.change(dir, |dir| match self.actor.remove_file(dir, name) {
            Err(Error::IsDirectory) => Ok(self.actor.remove_dir(dir, name)?),
            result => Ok(result?),
        })?;
        Ok(change)
    }

    pub(super) fn rename(&mut self, call: Rename) -> Reply<RenameOk> {
        let (from_id, to_id) = (self.saved()?.id, self.current()?.id);
        let (old, new) = (convert::name(call.from)?, convert::name(call.to)?);
        self.v4.state.check_may_unlink()?;
        let rename = |from: &_, to: &_| Ok(self.actor.rename(from, old, to, new)?);
        let (to, from) = self.change(from_id, |from| match from_id == to_id {
            true => rename(from, from).map(|()| None),
            false => Ok(Some(self.change(to_id, |to| rename(from, to))?.1)),
        })?;
        let to = to.unwrap_or(from);
        Ok(RenameOk { from, to })
    }

    /// Changes a file, and reports its change attribute on either side.
    pub(super) fn change<T>(
        &self,
        id: FileId,
        act: impl FnOnce(&Object<F>) -> Reply<T>,
    ) -> Reply<(T, ChangeInfo)> {
        let change = self.actor.begin_change(&id);
        let object = self.resolve(id)?;
        let before = self.actor.change_attribute(&id, &object.attributes);
        let results = act(&object)?;
        // The change is made, so it must be reported even if the file can no longer be seen.
        let now = self.actor.attributes(&object).ok();
        let after = (self.actor).change_attribute(&id, &now.unwrap_or(object.attributes));
        let atomic = now.is_some_and(|now| change.is_alone(now.ctime));
        let info = ChangeInfo {
            atomic,
            before,
            after,
        };
        Ok((results, info))
    }
}
