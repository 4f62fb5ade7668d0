//! Reading and changing the entries of a directory.

use std::ops::ControlFlow;

use flitfs_fs::{
    Cookie, Entry, Error, FileSystem, Name, NameError, NewFile, Result, SetAttributes, Visitor,
};

use super::{Actor, Object, attributes, permission};

impl<F: FileSystem> Actor<'_, F> {
    /// Finds `name`, which may be `.` or `..`.
    pub(crate) fn lookup(&self, dir: &Object<F>, name: &[u8]) -> Result<Entry> {
        dir.ensure_directory()?;
        self.enforce(permission::search(&self.cx.caller, &dir.attributes))?;
        match Name::new(name) {
            Err(NameError::Dot) => Ok(Entry {
                id: dir.id,
                attributes: dir.attributes,
            }),
            Err(NameError::DotDot) => self.fs.parent(&self.cx, &dir.node),
            name => self.fs.lookup(&self.cx, &dir.node, name.map_err(bad_name)?),
        }
    }

    /// Whether `object` is the top of another file system than the directory above it.
    pub(crate) fn is_mount_point(&self, object: &Object<F>) -> Result<bool> {
        if object.ensure_directory().is_err() {
            return Ok(false);
        }
        let parent = self.fs.parent(&self.cx, &object.node)?;
        Ok(parent.attributes.fsid != object.attributes.fsid)
    }

    /// Checks that the caller may list `dir`, and tells whether they may also look its names up.
    pub(crate) fn open_directory(&self, dir: &Object<F>) -> Result<bool> {
        dir.ensure_directory()?;
        self.enforce(permission::list(&self.cx.caller, &dir.attributes))?;
        Ok(permission::search(&self.cx.caller, &dir.attributes).is_ok())
    }

    pub(crate) fn read_dir(
        &self,
        dir: &Object<F>,
        after: Cookie,
        visit: &mut Visitor,
    ) -> Result<ControlFlow<()>> {
        self.open_directory(dir)?;
        self.fs.read_dir(&self.cx, &dir.node, after, visit)
    }

    pub(crate) fn create(
        &self,
        dir: &Object<F>,
        name: &[u8],
        new: NewFile,
        attributes: SetAttributes,
    ) -> Result<Entry> {
        self.ensure_writable()?;
        // As on a local disk, a name that is taken is reported ahead of a missing permission.
        let allowed = permission::change_entries(&self.cx.caller, &dir.attributes).is_ok()
            && self.export.identities.may_create(self.cx.caller.uid);
        if !allowed && self.lookup(dir, name).is_ok() {
            return Err(Error::Exists);
        }
        self.ensure_may_change(dir)?;
        self.ensure_may_make(new)?;
        let attributes = self.first_attributes(new, attributes)?;
        let name = new_name(name)?;
        self.changing(&[dir.id], || {
            self.fs.create(&self.cx, &dir.node, name, new, &attributes)
        })
    }

    pub(crate) fn link(&self, file: &Object<F>, dir: &Object<F>, name: &[u8]) -> Result<()> {
        self.ensure_may_change(dir)?;
        if file.ensure_directory().is_ok() {
            return Err(Error::IsDirectory);
        }
        let name = new_name(name)?;
        self.changing(&[dir.id, file.id], || {
            self.fs.link(&self.cx, &file.node, &dir.node, name)
        })
    }

    pub(crate) fn remove_file(&self, dir: &Object<F>, name: &[u8]) -> Result<()> {
        let (name, file) = self.removable(dir, name)?;
        let file = file.ok_or(Error::NotFound)?;
        self.changing(&[dir.id, file.id], || {
            self.fs.remove_file(&self.cx, &dir.node, name)
        })
    }

    pub(crate) fn remove_dir(&self, dir: &Object<F>, name: &[u8]) -> Result<()> {
        let (name, _) = self.removable(dir, name)?;
        self.changing(&[dir.id], || self.fs.remove_dir(&self.cx, &dir.node, name))
    }

    pub(crate) fn rename(
        &self,
        from_dir: &Object<F>,
        from: &[u8],
        to_dir: &Object<F>,
        to: &[u8],
    ) -> Result<()> {
        let (from, moved) = self.removable(from_dir, from)?;
        let (to, replaced) = self.removable(to_dir, to)?;
        let moved = moved.ok_or(Error::NotFound)?;
        if from_dir.id != to_dir.id {
            self.enforce(permission::reparent(&self.cx.caller, &moved.attributes))?;
        }
        let files: &[_] = match replaced {
            // Renaming one hard link to another does nothing.
            Some(replaced) if replaced.id == moved.id => &[],
            Some(replaced) => &[from_dir.id, to_dir.id, moved.id, replaced.id],
            None => &[from_dir.id, to_dir.id, moved.id],
        };
        self.changing(files, || {
            self.fs
                .rename(&self.cx, &from_dir.node, from, &to_dir.node, to)
        })
    }

    /// Finds what is called `name`, if anything is, and checks that the caller may take it out of `dir`.
    fn removable<'n>(&self, dir: &Object<F>, name: &'n [u8]) -> Result<(Name<'n>, Option<Entry>)> {
        self.ensure_may_change(dir)?;
        let (caller, name) = (&self.cx.caller, Name::new(name).map_err(bad_name)?);
        let file = match self.fs.lookup(&self.cx, &dir.node, name) {
            Err(Error::NotFound) => return Ok((name, None)),
            file => file?,
        };
        self.enforce(permission::unlink(
            caller,
            &dir.attributes,
            &file.attributes,
        ))?;
        Ok((name, Some(file)))
    }

    fn ensure_may_change(&self, dir: &Object<F>) -> Result<()> {
        self.ensure_writable()?;
        dir.ensure_directory()?;
        self.enforce(permission::change_entries(&self.cx.caller, &dir.attributes))
    }

    fn ensure_may_make(&self, new: NewFile) -> Result<()> {
        let uid = self.cx.caller.uid;
        if !self.export.identities.may_create(uid) {
            self.log_refusal(format_args!(
                "only a root server can create files for user {uid}; \
                 to make every caller the serving user, add --all-squash"
            ));
            return Err(Error::AccessDenied);
        }
        match new {
            NewFile::BlockDevice(_) | NewFile::CharDevice(_) => {
                self.enforce(permission::make_device(&self.cx.caller))
            }
            NewFile::Symlink(target) if target.len() > TARGET_BYTES_MAX => Err(Error::NameTooLong),
            NewFile::Symlink(target) if target.is_empty() || target.contains(&0) => {
                Err(Error::Invalid)
            }
            _ => Ok(()),
        }
    }

    /// Drops what the caller may not choose for a new file, or what makes no sense for its type.
    fn first_attributes(&self, new: NewFile, asked: SetAttributes) -> Result<SetAttributes> {
        let mut first = attributes::validate(asked)?;
        if self.cx.caller.uid != 0 {
            (first.uid, first.gid) = (None, None);
        }
        first.size = first
            .size
            .filter(|&size| size != 0 && new == NewFile::Regular);
        // With no mode given, the file stays private until the client sets one.
        first.mode = match new {
            NewFile::Symlink(_) => None,
            NewFile::Directory => first.mode.or(Some(0o700)),
            _ => first.mode.or(Some(0o600)),
        };
        Ok(first)
    }
}

fn new_name(name: &[u8]) -> Result<Name<'_>> {
    Name::new(name).map_err(|error| match error {
        NameError::Dot | NameError::DotDot => Error::Exists,
        error => bad_name(error),
    })
}

/// RFC 1813 §3.2.
fn bad_name(error: NameError) -> Error {
    match error {
        NameError::TooLong => Error::NameTooLong,
        NameError::Dot | NameError::DotDot => Error::Invalid,
        NameError::Empty | NameError::SlashOrNul => Error::AccessDenied,
    }
}

/// Linux's `PATH_MAX`, less the final NUL.
const TARGET_BYTES_MAX: usize = 4095;
