//! The procedures on single entries of a directory.

use flitfs_fs::{self as fs, Error, FileType, NewFile};
use flitfs_nfs::v3::{
    Attributes, Create, CreateHow, Created, DirOpArgs, Link, Linked, Lookup, LookupOk, MkDir,
    MkNod, Remove, Rename, Renamed, RmDir, SetAttributes, Special, Status, Symlink, Wcc,
};

use super::reply::{OrFailWith, Reply};
use super::{ChangeTarget, V3Handler, convert};
use crate::export::{Entry, Object};
use crate::wire;

impl V3Handler<'_, '_> {
    pub(super) async fn lookup(
        &self,
        Lookup { entry }: Lookup<'_>,
    ) -> Reply<LookupOk, Option<Attributes>> {
        let (dir, dir_attributes) = self.resolve_with_attributes(&entry.dir).await?;
        let entry = self
            .request
            .lookup(&dir, entry.name)
            .await
            .or_fail_with(dir_attributes)?;
        Ok(LookupOk {
            object: self.request.handle(&entry.id),
            attributes: Some(convert::attributes(&entry.attributes)),
            dir_attributes,
        })
    }

    pub(super) async fn create(&self, Create { entry, how }: Create<'_>) -> Reply<Created, Wcc> {
        match how {
            CreateHow::Guarded(attributes) => {
                self.create_entry(entry, NewFile::Regular, attributes).await
            }
            CreateHow::Exclusive(verifier) => {
                self.create_entry(
                    entry,
                    NewFile::Exclusive(verifier),
                    SetAttributes::default(),
                )
                .await
            }
            CreateHow::Unchecked(attributes) => {
                let dir = self.resolve_for_change(&entry.dir).await?;
                let name = entry.name;
                let initial = convert::set_attributes(attributes);
                let made = match self
                    .request
                    .create(&dir.object, name, NewFile::Regular, initial)
                    .await
                {
                    Err(Error::Exists) => {
                        self.reuse_existing(&dir.object, name, attributes.size)
                            .await
                    }
                    made => made,
                };
                self.creation_reply(&dir, made).await
            }
        }
    }

    pub(super) async fn mk_dir(&self, call: MkDir<'_>) -> Reply<Created, Wcc> {
        self.create_entry(call.entry, NewFile::Directory, call.attributes)
            .await
    }

    pub(super) async fn symlink(&self, call: Symlink<'_>) -> Reply<Created, Wcc> {
        let target = call.target.into_bytes().map_err(Error::from)?;
        self.create_entry(call.entry, NewFile::Symlink(&target), call.attributes)
            .await
    }

    pub(super) async fn mk_nod(&self, call: MkNod<'_>) -> Reply<Created, Wcc> {
        let (new, attributes) = match call.what {
            Special::BlockDevice(attributes, device) => {
                (NewFile::BlockDevice(wire::device(device)), attributes)
            }
            Special::CharacterDevice(attributes, device) => {
                (NewFile::CharDevice(wire::device(device)), attributes)
            }
            Special::Socket(attributes) => (NewFile::Socket, attributes),
            Special::Fifo(attributes) => (NewFile::Fifo, attributes),
            Special::Regular | Special::Directory | Special::Symlink => {
                return Err(Status::BADTYPE.into());
            }
        };
        self.create_entry(call.entry, new, attributes).await
    }

    pub(super) async fn remove(&self, Remove { entry }: Remove<'_>) -> Reply<Wcc, Wcc> {
        let dir = self.resolve_for_change(&entry.dir).await?;
        let removed = self.request.remove_file(&dir.object, entry.name).await;
        let wcc = self.wcc(&dir).await;
        removed.map(|()| wcc).or_fail_with(wcc)
    }

    pub(super) async fn rm_dir(&self, RmDir { entry }: RmDir<'_>) -> Reply<Wcc, Wcc> {
        let dir = self.resolve_for_change(&entry.dir).await?;
        let removed = self.request.remove_dir(&dir.object, entry.name).await;
        let wcc = self.wcc(&dir).await;
        removed.map(|()| wcc).or_fail_with(wcc)
    }

    pub(super) async fn rename(&self, Rename { from, to }: Rename<'_>) -> Reply<Renamed, Renamed> {
        let source = self.resolve_for_change(&from.dir).await?;
        let other = if to.dir == from.dir {
            None
        } else {
            Some(self.resolve_for_change(&to.dir).await?)
        };
        let to_dir = &other.as_ref().unwrap_or(&source).object;
        let result = self
            .request
            .rename(&source.object, from.name, to_dir, to.name)
            .await;
        let from_wcc = self.wcc(&source).await;
        let to_wcc = match &other {
            Some(other) => self.wcc(other).await,
            None => from_wcc,
        };
        let renamed = Renamed { from_wcc, to_wcc };
        result.map(|()| renamed).or_fail_with(renamed)
    }

    pub(super) async fn link(&self, Link { file, entry }: Link<'_>) -> Reply<Linked, Linked> {
        let file = self.resolve(&file).await?;
        let dir = self.resolve_for_change(&entry.dir).await?;
        let result = self.request.link(&file, &dir.object, entry.name).await;
        let attributes = self
            .request
            .attributes(&file)
            .await
            .ok()
            .as_ref()
            .map(convert::attributes);
        let dir_wcc = self.wcc(&dir).await;
        let linked = Linked {
            attributes,
            dir_wcc,
        };
        result.map(|()| linked).or_fail_with(linked)
    }

    async fn create_entry(
        &self,
        entry: DirOpArgs<'_>,
        new: NewFile<'_>,
        attributes: SetAttributes,
    ) -> Reply<Created, Wcc> {
        let dir = self.resolve_for_change(&entry.dir).await?;
        let initial = convert::set_attributes(attributes);
        let made = self
            .request
            .create(&dir.object, entry.name, new, initial)
            .await;
        self.creation_reply(&dir, made).await
    }

    async fn creation_reply(
        &self,
        dir: &ChangeTarget<'_>,
        made: fs::Result<Entry>,
    ) -> Reply<Created, Wcc> {
        let dir_wcc = self.wcc(dir).await;
        let entry = made.or_fail_with(dir_wcc)?;
        Ok(Created {
            object: Some(self.request.handle(&entry.id)),
            attributes: Some(convert::attributes(&entry.attributes)),
            dir_wcc,
        })
    }

    /// Answers an UNCHECKED CREATE with the file that already exists. Like open(2), it sets only
    /// the size.
    async fn reuse_existing(
        &self,
        dir: &Object,
        name: &[u8],
        size: Option<u64>,
    ) -> fs::Result<Entry> {
        let mut entry = self
            .request
            .lookup(dir, name)
            .await
            .map_err(|error| match error {
                // The file was removed just now, so the same call will soon succeed.
                Error::NotFound => Error::TryLater,
                error => error,
            })?;
        if entry.attributes.file_type != FileType::Regular {
            return Err(Error::Exists);
        }
        if size.is_some() {
            let _change = self.request.begin_change(&entry.id);
            let file = self.request.resolve(entry.id).await?;
            self.request
                .set_attributes(
                    &file,
                    fs::SetAttributes {
                        size,
                        ..Default::default()
                    },
                )
                .await?;
            // The file has been changed by now, so a failure must not tell the client to retry.
            entry.attributes = self
                .request
                .attributes(&file)
                .await
                .map_err(|_| Error::Io)?;
        }
        Ok(entry)
    }
}
