//! Reading and changing the entries of a directory.

use flitfs_fs::{
    Cookie, DirEntry, Error, FileType, Listing, Name, NameError, NewFile, Result, SetAttributes,
};

use super::visit::At;
use super::{Entry, Object, RequestContext, attributes, permission};

impl RequestContext<'_> {
    /// Finds `name`, which may be `.` or `..`.
    pub(crate) async fn lookup(&self, dir: &Object, name: &[u8]) -> Result<Entry> {
        dir.ensure_directory()?;
        let at = self.searchable(dir).await?;
        match (Name::new(name), at) {
            (Ok(name), Some(at)) => at.child(&at.cx(), name, None).await,
            (Ok(name), None) => Box::pin(self.made_up_child(dir, name)).await,
            (Err(NameError::Dot), _) => Ok(dir.entry()),
            (Err(NameError::DotDot), Some(at)) if dir.id.file == at.fs.root() => Ok(self
                .above(&at.export.paths[0])
                .await?
                .unwrap_or(dir.entry())),
            (Err(NameError::DotDot), Some(at)) => {
                at.shown_entry(at.fs.parent(&at.cx(), at.node).await?).await
            }
            (Err(NameError::DotDot), None) => Box::pin(self.made_up_parent(dir)).await,
            (Err(error), _) => Err(bad_name(error)),
        }
    }

    /// Like [`Self::lookup`], for an entry of a listing of `dir`, which may have the answer.
    pub(crate) async fn lookup_listed(&self, dir: &Object, entry: &DirEntry<'_>) -> Result<Entry> {
        match self.searchable(dir).await? {
            Some(at) => at.child(&at.cx(), entry.name, entry.file).await,
            None => Box::pin(self.made_up_child(dir, entry.name)).await,
        }
    }

    /// Checks that the caller may look names up in `dir`. `None` if the server makes it up.
    async fn searchable<'a>(&'a self, dir: &'a Object) -> Result<Option<At<'a>>> {
        if !dir.is_real() {
            return Ok(None);
        }
        let at = self.at(dir)?;
        at.check(permission::search).await?;
        Ok(Some(at))
    }

    /// Checks that the caller may list `dir`, and tells whether they may also look its names up.
    pub(crate) async fn open_directory(&self, dir: &Object) -> Result<bool> {
        dir.ensure_directory()?;
        if !dir.is_real() {
            return Ok(true);
        }
        let at = self.at(dir)?;
        at.check(permission::list).await?;
        Ok(at.judge(permission::search).await?.is_ok())
    }

    /// Adds the entries that follow `after` to `listing`, until that is full.
    pub(crate) async fn read_dir(
        &self,
        dir: &Object,
        after: Cookie,
        listing: &mut Listing,
    ) -> Result<()> {
        self.open_directory(dir).await?;
        if !dir.is_real() {
            self.list_made_up(dir, after, listing);
            return Ok(());
        }
        let at = self.at(dir)?;
        at.fs.read_dir(&at.cx(), at.node, after, listing).await
    }

    pub(crate) async fn create(
        &self,
        dir: &Object,
        name: &[u8],
        new: NewFile<'_>,
        attributes: SetAttributes,
    ) -> Result<Entry> {
        let at = self.at(dir)?;
        at.ensure_writable()?;
        // As on a local disk, a name that is taken is reported ahead of a missing permission.
        let allowed = at.judge(permission::change_entries).await?.is_ok()
            && at.export.store.may_create(at.caller().uid);
        if !allowed && self.lookup(dir, name).await.is_ok() {
            return Err(Error::Exists);
        }
        at.ensure_may_change().await?;
        at.ensure_may_make(new)?;
        let attributes = at.first_attributes(new, attributes)?;
        let name = new_name(name)?;
        at.ensure_may_add(name).await?;
        // This may have to ask the back end, which must not fail the call once the file is made.
        let fsids = at.fsid_map().await?;
        let made = self
            .changing(
                &[dir.id],
                at.fs.create(&at.cx(), at.node, name, new, &attributes),
            )
            .await?;
        Ok(Entry {
            id: at.id(made.id),
            attributes: fsids.apply(made.attributes),
        })
    }

    pub(crate) async fn link(&self, file: &Object, dir: &Object, name: &[u8]) -> Result<()> {
        self.at(dir)?.ensure_may_change().await?;
        if file.ensure_directory().is_ok() {
            return Err(Error::IsDirectory);
        }
        let ([from, to], name) = (self.at_both([file, dir])?, new_name(name)?);
        to.ensure_may_add(name).await?;
        self.changing(
            &[dir.id, file.id],
            to.fs.link(&to.cx(), from.node, to.node, name),
        )
        .await
    }

    pub(crate) async fn remove_file(&self, dir: &Object, name: &[u8]) -> Result<()> {
        let at = self.at(dir)?;
        let (name, file) = at.removable(name).await?;
        let file = file.ok_or(Error::NotFound)?;
        self.changing(
            &[dir.id, file.id],
            at.fs.remove_file(&at.cx(), at.node, name),
        )
        .await
    }

    pub(crate) async fn remove_dir(&self, dir: &Object, name: &[u8]) -> Result<()> {
        let at = self.at(dir)?;
        let (name, _) = at.removable(name).await?;
        self.changing(&[dir.id], at.fs.remove_dir(&at.cx(), at.node, name))
            .await
    }

    pub(crate) async fn rename(
        &self,
        from_dir: &Object,
        from: &[u8],
        to_dir: &Object,
        to: &[u8],
    ) -> Result<()> {
        let [source, target] = self.at_both([from_dir, to_dir])?;
        let (from, moved) = source.removable(from).await?;
        let (to, replaced) = target.removable(to).await?;
        let moved = moved.ok_or(Error::NotFound)?;
        if from_dir.id != to_dir.id && moved.attributes.file_type == FileType::Directory {
            let moved = self.resolve(moved.id).await?;
            self.at(&moved)?.check(permission::reparent).await?;
        }
        let files: &[_] = match replaced {
            // Renaming one hard link to another does nothing.
            Some(replaced) if replaced.id == moved.id => &[],
            Some(replaced) => &[from_dir.id, to_dir.id, moved.id, replaced.id],
            None => &[from_dir.id, to_dir.id, moved.id],
        };
        self.changing(
            files,
            (source.fs).rename(&source.cx(), source.node, from, target.node, to),
        )
        .await
    }
}

/// The checks on a directory that is to change.
impl At<'_> {
    /// Finds what is called `name`, if anything is, and checks that the caller may take it out.
    async fn removable<'n>(&self, name: &'n [u8]) -> Result<(Name<'n>, Option<Entry>)> {
        self.ensure_may_change().await?;
        let name = Name::new(name).map_err(bad_name)?;
        self.ensure_may_move(name).await?;
        let file = match self.fs.lookup(&self.cx(), self.node, name).await {
            Err(Error::NotFound) => return Ok((name, None)),
            file => self.shown_entry(file?).await?,
        };
        self.check(|caller, dir| permission::unlink(caller, dir, &file.attributes))
            .await?;
        Ok((name, Some(file)))
    }

    async fn ensure_may_change(&self) -> Result<()> {
        self.ensure_writable()?;
        self.file.ensure_directory()?;
        self.check(permission::change_entries).await
    }

    fn ensure_may_make(&self, new: NewFile) -> Result<()> {
        let uid = self.caller().uid;
        if !self.export.store.may_create(uid) {
            self.log_refusal(
                format_args!("only a root server can create files for user {uid}"),
                self.options.advice.foreign_owner,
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
