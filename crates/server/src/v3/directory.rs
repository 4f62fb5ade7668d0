//! The procedures on single entries of a directory.

use flitfs_fs::{self as fs, Error, FileSystem, FileType, NewFile};
use flitfs_nfs::v3::{
    Attributes, Create, CreateHow, Created, Link, Linked, Lookup, LookupOk, MkDir, MkNod, Place,
    Remove, Rename, Renamed, RmDir, SetAttributes, Special, Status, Symlink, Wcc,
};

use super::reply::{self, Reply};
use super::{Handler, convert};
use crate::export::{Entry, Object};

impl<F: FileSystem> Handler<'_, '_, F> {
    pub(super) fn lookup(&self, Lookup { place }: Lookup) -> Reply<LookupOk, Option<Attributes>> {
        self.inspect(&place.dir, |dir, dir_attributes| {
            let entry = self.actor.lookup(dir, place.name)?;
            Ok(LookupOk {
                object: self.actor.handle(&entry.id),
                attributes: Some(convert::attributes(&entry.attributes)),
                dir_attributes,
            })
        })
    }

    pub(super) fn create(&self, Create { place, how }: Create) -> Reply<Created, Wcc> {
        match how {
            CreateHow::Guarded(attributes) => self.make(place, NewFile::Regular, attributes),
            CreateHow::Exclusive(verifier) => self.make(
                place,
                NewFile::Exclusive(verifier),
                SetAttributes::default(),
            ),
            CreateHow::Unchecked(attributes) => self.created(place, |dir| {
                let first = convert::set_attributes(attributes);
                match self.actor.create(dir, place.name, NewFile::Regular, first) {
                    Err(Error::Exists) => self.reuse(dir, place.name, attributes.size),
                    result => result,
                }
            }),
        }
    }

    pub(super) fn mk_dir(&self, call: MkDir) -> Reply<Created, Wcc> {
        self.make(call.place, NewFile::Directory, call.attributes)
    }

    pub(super) fn symlink(&self, call: Symlink) -> Reply<Created, Wcc> {
        let target = call.target.into_bytes().map_err(Error::from)?;
        self.make(call.place, NewFile::Symlink(&target), call.attributes)
    }

    pub(super) fn mk_nod(&self, call: MkNod) -> Reply<Created, Wcc> {
        let (new, attributes) = match call.what {
            Special::BlockDevice(attributes, device) => {
                (NewFile::BlockDevice(convert::device(device)), attributes)
            }
            Special::CharacterDevice(attributes, device) => {
                (NewFile::CharDevice(convert::device(device)), attributes)
            }
            Special::Socket(attributes) => (NewFile::Socket, attributes),
            Special::Fifo(attributes) => (NewFile::Fifo, attributes),
            Special::Regular | Special::Directory | Special::Symlink => {
                return Err(Status::BADTYPE.into());
            }
        };
        self.make(call.place, new, attributes)
    }

    pub(super) fn remove(&self, Remove { place }: Remove) -> Reply<Wcc, Wcc> {
        Ok(self
            .change(&place.dir, |dir| {
                Ok(self.actor.remove_file(dir, place.name)?)
            })?
            .1)
    }

    pub(super) fn rm_dir(&self, RmDir { place }: RmDir) -> Reply<Wcc, Wcc> {
        Ok(self
            .change(&place.dir, |dir| {
                Ok(self.actor.remove_dir(dir, place.name)?)
            })?
            .1)
    }

    pub(super) fn rename(&self, Rename { from, to }: Rename) -> Reply<Renamed, Renamed> {
        let source = self.target(&from.dir)?;
        let other = (to.dir != from.dir)
            .then(|| self.target(&to.dir))
            .transpose()?;
        let to_dir = &other.as_ref().unwrap_or(&source).object;
        let result = self
            .actor
            .rename(&source.object, from.name, to_dir, to.name);
        let from_wcc = self.wcc(&source);
        let to_wcc = other.map_or(from_wcc, |other| self.wcc(&other));
        Ok(reply::with_body(result, Renamed { from_wcc, to_wcc })?.1)
    }

    pub(super) fn link(&self, Link { file, place }: Link) -> Reply<Linked, Linked> {
        let (file, dir) = (self.resolve(&file)?, self.target(&place.dir)?);
        let result = self.actor.link(&file, &dir.object, place.name);
        let attributes = self
            .actor
            .attributes(&file)
            .ok()
            .as_ref()
            .map(convert::attributes);
        Ok(reply::with_body(
            result,
            Linked {
                attributes,
                dir_wcc: self.wcc(&dir),
            },
        )?
        .1)
    }

    fn make(&self, place: Place, new: NewFile, attributes: SetAttributes) -> Reply<Created, Wcc> {
        self.created(place, |dir| {
            self.actor
                .create(dir, place.name, new, convert::set_attributes(attributes))
        })
    }

    fn created(
        &self,
        place: Place,
        create: impl FnOnce(&Object<F>) -> fs::Result<Entry>,
    ) -> Reply<Created, Wcc> {
        let (entry, dir_wcc) = self.change(&place.dir, |dir| Ok(create(dir)?))?;
        Ok(Created {
            object: Some(self.actor.handle(&entry.id)),
            attributes: Some(convert::attributes(&entry.attributes)),
            dir_wcc,
        })
    }

    /// Takes an existing file for an unchecked CREATE. Like `open`, this sets only its size.
    fn reuse(&self, dir: &Object<F>, name: &[u8], size: Option<u64>) -> fs::Result<Entry> {
        let mut entry = self.actor.lookup(dir, name).map_err(|error| match error {
            // It was removed just now, so the same call will soon succeed.
            Error::NotFound => Error::TryLater,
            error => error,
        })?;
        if entry.attributes.file_type != FileType::Regular {
            return Err(Error::Exists);
        }
        if size.is_some() {
            let _change = self.actor.begin_change(&entry.id);
            let file = self.actor.resolve(entry.id)?;
            self.actor.set_attributes(
                &file,
                fs::SetAttributes {
                    size,
                    ..Default::default()
                },
            )?;
            entry.attributes = self.actor.attributes(&file)?;
        }
        Ok(entry)
    }
}
