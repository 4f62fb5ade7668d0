//! Reading and changing the entries of a directory.

use std::ops::ControlFlow;

use flitfs_fs::{
    Cookie, Error, FileSystem, FileType, Name, NameError, NewFile, Result, SetAttributes, Visitor,
};

use super::visit::At;
use super::{Actor, Entry, Object, attributes, permission};

impl<F: FileSystem> Actor<'_, F> {
    /// Finds `name`, which may be `.` or `..`.
    pub(crate) fn lookup(&self, dir: &Object<F>, name: &[u8]) -> Result<Entry> {
        dir.ensure_directory()?;
        let at = dir.is_real().then(|| self.at(dir)).transpose()?;
        (at.iter()).try_for_each(|at| at.check(permission::search))?;
        match (Name::new(name), at) {
            (Ok(name), Some(at)) => at.child(&at.cx(), name),
            (Ok(name), None) => self.made_up_child(dir, name),
            (Err(NameError::Dot), _) => Ok(dir.entry()),
            (Err(NameError::DotDot), Some(at)) if dir.id.file == at.fs.root() => {
                Ok(self.above(&at.export.paths[0])?.unwrap_or(dir.entry()))
            }
            (Err(NameError::DotDot), Some(at)) => at.entry(at.fs.parent(&at.cx(), at.node)?),
            (Err(NameError::DotDot), None) => self.made_up_parent(dir),
            (Err(error), _) => Err(bad_name(error)),
        }
    }

    /// Checks that the caller may list `dir`, and tells whether they may also look its names up.
    pub(crate) fn open_directory(&self, dir: &Object<F>) -> Result<bool> {
        dir.ensure_directory()?;
        if !dir.is_real() {
            return Ok(true);
        }
        let at = self.at(dir)?;
        at.check(permission::list)?;
        Ok(at.judge(permission::search)?.is_ok())
    }

    pub(crate) fn read_dir(
        &self,
        dir: &Object<F>,
        after: Cookie,
        visit: &mut Visitor,
    ) -> Result<ControlFlow<()>> {
        self.open_directory(dir)?;
        match dir.is_real() {
            true => (self.at(dir)).and_then(|at| at.fs.read_dir(&at.cx(), at.node, after, visit)),
            false => Ok(self.list_made_up(dir, after, visit)),
        }
    }

    pub(crate) fn create(
        &self,
        dir: &Object<F>,
        name: &[u8],
        new: NewFile,
        attributes: SetAttributes,
    ) -> Result<Entry> {
        let at = self.at(dir)?;
        at.ensure_writable()?;
        // As on a local disk, a name that is taken is reported ahead of a missing permission.
        let allowed = at.judge(permission::change_entries)?.is_ok()
            && at.export.store.may_create(at.caller().uid);
        if !allowed && self.lookup(dir, name).is_ok() {
            return Err(Error::Exists);
        }
        at.ensure_may_change()?;
        at.ensure_may_make(new)?;
        let attributes = at.first_attributes(new, attributes)?;
        let name = new_name(name)?;
        at.ensure_may_add(name)?;
        at.entry(self.changing(&[dir.id], || {
            at.fs.create(&at.cx(), at.node, name, new, &attributes)
        })?)
    }

    pub(crate) fn link(&self, file: &Object<F>, dir: &Object<F>, name: &[u8]) -> Result<()> {
        self.at(dir)?.ensure_may_change()?;
        if file.ensure_directory().is_ok() {
            return Err(Error::IsDirectory);
        }
        let ([from, to], name) = (self.at_both([file, dir])?, new_name(name)?);
        to.ensure_may_add(name)?;
        self.changing(&[dir.id, file.id], || {
            to.fs.link(&to.cx(), from.node, to.node, name)
        })
    }

    pub(crate) fn remove_file(&self, dir: &Object<F>, name: &[u8]) -> Result<()> {
        let at = self.at(dir)?;
        let (name, file) = at.removable(name)?;
        let file = file.ok_or(Error::NotFound)?;
        self.changing(&[dir.id, file.id], || {
            at.fs.remove_file(&at.cx(), at.node, name)
        })
    }

    pub(crate) fn remove_dir(&self, dir: &Object<F>, name: &[u8]) -> Result<()> {
        let at = self.at(dir)?;
        let (name, _) = at.removable(name)?;
        self.changing(&[dir.id], || at.fs.remove_dir(&at.cx(), at.node, name))
    }

    pub(crate) fn rename(
        &self,
        from_dir: &Object<F>,
        from: &[u8],
        to_dir: &Object<F>,
        to: &[u8],
    ) -> Result<()> {
        let [source, target] = self.at_both([from_dir, to_dir])?;
        let (from, moved) = source.removable(from)?;
        let (to, replaced) = target.removable(to)?;
        let moved = moved.ok_or(Error::NotFound)?;
        if from_dir.id != to_dir.id && moved.attributes.file_type == FileType::Directory {
            self.at(&self.resolve(moved.id)?)?
                .check(permission::reparent)?;
        }
        let files: &[_] = match replaced {
            // Renaming one hard link to another does nothing.
            Some(replaced) if replaced.id == moved.id => &[],
            Some(replaced) => &[from_dir.id, to_dir.id, moved.id, replaced.id],
            None => &[from_dir.id, to_dir.id, moved.id],
        };
        self.changing(files, || {
            (source.fs).rename(&source.cx(), source.node, from, target.node, to)
        })
    }
}

/// The checks on a directory that is to change.
impl<F: FileSystem> At<'_, F> {
    /// Finds what is called `name`, if anything is, and checks that the caller may take it out.
    fn removable<'n>(&self, name: &'n [u8]) -> Result<(Name<'n>, Option<Entry>)> {
        self.ensure_may_change()?;
        let name = Name::new(name).map_err(bad_name)?;
        self.ensure_may_move(name)?;
        let file = match self.fs.lookup(&self.cx(), self.node, name) {
            Err(Error::NotFound) => return Ok((name, None)),
            file => self.entry(file?)?,
        };
        self.check(|caller, dir| permission::unlink(caller, dir, &file.attributes))?;
        Ok((name, Some(file)))
    }

    fn ensure_may_change(&self) -> Result<()> {
        self.ensure_writable()?;
        self.file.ensure_directory()?;
        self.check(permission::change_entries)
    }

    fn ensure_may_make(&self, new: NewFile) -> Result<()> {
        let uid = self.caller().uid;
        if !self.export.store.may_create(uid) {
            self.log_refusal(
                format_args!("only a root server can create files for user {uid}"),
                [
                    "to make every caller the serving user, add --all-squash",
                    "to make every caller the serving user, say all_squash, anonuid and anongid",
                ],
            );
            return Err(Error::AccessDenied);
        }
        match new {
            NewFile::BlockDevice(_) | NewFile::CharDevice(_) => {
                self.enforce(permission::make_device(&self.caller()))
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
        if self.caller().uid != 0 {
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
