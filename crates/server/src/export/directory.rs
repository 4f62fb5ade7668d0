//! Reading and changing the entries of a directory.

use flitfs_fs::{
    Cookie, DirEntry, Error, FileType, Listing, Name, NameError, NewFile, Result, SetAttributes,
};

use super::context::FileContext;
use super::{Entry, Object, RequestContext, attributes, permission};

impl RequestContext<'_> {
    /// Finds `name`, which may be `.` or `..`.
    pub(crate) async fn lookup(&self, dir: &Object, name: &[u8]) -> Result<Entry> {
        dir.ensure_directory()?;
        let context = self.searchable(dir).await?;
        match (Name::new(name), context) {
            (Ok(name), Some(context)) => context.child(&context.as_caller(), name, None).await,
            (Ok(name), None) => Box::pin(self.synthetic_child(dir, name)).await,
            (Err(NameError::Dot), _) => Ok(dir.entry()),
            (Err(NameError::DotDot), Some(context)) if dir.id.file == context.fs.root() => Ok(self
                .v4_parent(&context.export.paths[0])
                .await?
                .unwrap_or(dir.entry())),
            (Err(NameError::DotDot), Some(context)) => {
                context
                    .map_entry(
                        context
                            .fs
                            .parent(&context.as_caller(), context.node)
                            .await?,
                    )
                    .await
            }
            (Err(NameError::DotDot), None) => Box::pin(self.synthetic_parent(dir)).await,
            (Err(error), _) => Err(bad_name(error)),
        }
    }

    /// Like [`Self::lookup`], for an entry of a listing of `dir`. If the entry already carries the
    /// file's id and attributes, the back end is not asked again.
    pub(crate) async fn lookup_listed(&self, dir: &Object, entry: &DirEntry<'_>) -> Result<Entry> {
        match self.searchable(dir).await? {
            Some(context) => {
                context
                    .child(&context.as_caller(), entry.name, entry.file)
                    .await
            }
            None => Box::pin(self.synthetic_child(dir, entry.name)).await,
        }
    }

    /// Checks that the caller may look names up in `dir`. Returns `None` for a synthetic directory.
    async fn searchable<'a>(&'a self, dir: &'a Object) -> Result<Option<FileContext<'a>>> {
        if !dir.is_real() {
            return Ok(None);
        }
        let context = self.file_context(dir)?;
        context.check(permission::search).await?;
        Ok(Some(context))
    }

    /// Checks that the caller may list `dir`, and returns whether they may also look its names up.
    pub(crate) async fn open_directory(&self, dir: &Object) -> Result<bool> {
        dir.ensure_directory()?;
        if !dir.is_real() {
            return Ok(true);
        }
        let context = self.file_context(dir)?;
        context.check(permission::list).await?;
        Ok(context.evaluate(permission::search).await?.is_ok())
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
            self.list_synthetic(dir, after, listing);
            return Ok(());
        }
        let context = self.file_context(dir)?;
        let cx = context.as_caller();
        context.fs.read_dir(&cx, context.node, after, listing).await
    }

    pub(crate) async fn create(
        &self,
        dir: &Object,
        name: &[u8],
        new: NewFile<'_>,
        attributes: SetAttributes,
    ) -> Result<Entry> {
        let context = self.file_context(dir)?;
        // `open` with `O_CREAT` succeeds on a read-only export if the file is there already.
        if !context.is_writable
            && matches!(new, NewFile::Regular)
            && self.lookup(dir, name).await.is_ok()
        {
            return Err(Error::Exists);
        }
        context.ensure_writable()?;
        // As on a local disk, a name that is taken is reported ahead of a missing permission.
        let allowed = context.evaluate(permission::change_entries).await?.is_ok()
            && context.export.instance.may_create(context.caller().uid);
        if !allowed && self.lookup(dir, name).await.is_ok() {
            return Err(Error::Exists);
        }
        context.ensure_may_change().await?;
        context.ensure_may_create(new)?;
        let attributes = context.initial_attributes(new, attributes)?;
        let name = new_name(name)?;
        context.ensure_may_add(name).await?;
        // Getting the map may need the back end and so may fail. That must not happen once the file
        // has been created.
        let fsids = context.fsid_map().await?;
        let cx = context.as_caller();
        let mut made = self
            .apply_change(
                &[dir.id],
                context.fs.create(&cx, context.node, name, new, &attributes),
            )
            .await?;
        fsids.apply(&mut made.attributes);
        Ok(Entry {
            id: context.id(made.id),
            attributes: made.attributes,
        })
    }

    pub(crate) async fn link(&self, file: &Object, dir: &Object, name: &[u8]) -> Result<()> {
        self.file_context(dir)?.ensure_may_change().await?;
        if file.ensure_directory().is_ok() {
            return Err(Error::IsDirectory);
        }
        let [from, to] = self.file_contexts([file, dir])?;
        let name = new_name(name)?;
        to.ensure_may_add(name).await?;
        self.apply_change(
            &[dir.id, file.id],
            to.fs.link(&to.as_caller(), from.node, to.node, name),
        )
        .await
    }

    pub(crate) async fn remove_file(&self, dir: &Object, name: &[u8]) -> Result<()> {
        let context = self.file_context(dir)?;
        let (name, file) = context.removable(name).await?;
        let file = file.ok_or(Error::NotFound)?;
        let cx = context.as_caller();
        self.apply_change(
            &[dir.id, file.id],
            context.fs.remove_file(&cx, context.node, name),
        )
        .await
    }

    pub(crate) async fn remove_dir(&self, dir: &Object, name: &[u8]) -> Result<()> {
        let context = self.file_context(dir)?;
        let (name, _) = context.removable(name).await?;
        let cx = context.as_caller();
        self.apply_change(&[dir.id], context.fs.remove_dir(&cx, context.node, name))
            .await
    }

    pub(crate) async fn rename(
        &self,
        from_dir: &Object,
        from: &[u8],
        to_dir: &Object,
        to: &[u8],
    ) -> Result<()> {
        let [source, target] = self.file_contexts([from_dir, to_dir])?;
        let (from, moved) = source.removable(from).await?;
        let (to, replaced) = target.removable(to).await?;
        let moved = moved.ok_or(Error::NotFound)?;
        if from_dir.id != to_dir.id && moved.attributes.file_type == FileType::Directory {
            let moved = self.resolve(moved.id).await?;
            self.file_context(&moved)?
                .check(permission::reparent)
                .await?;
        }
        let files: &[_] = match replaced {
            // Renaming one hard link to another does nothing.
            Some(replaced) if replaced.id == moved.id => &[],
            Some(replaced) => &[from_dir.id, to_dir.id, moved.id, replaced.id],
            None => &[from_dir.id, to_dir.id, moved.id],
        };
        self.apply_change(
            files,
            source
                .fs
                .rename(&source.as_caller(), source.node, from, target.node, to),
        )
        .await
    }
}

/// The checks on a directory that is to change.
impl FileContext<'_> {
    /// Looks `name` up, and checks that the caller may remove or replace the file, if there is one.
    async fn removable<'n>(&self, name: &'n [u8]) -> Result<(Name<'n>, Option<Entry>)> {
        self.ensure_may_change().await?;
        let name = Name::new(name).map_err(bad_name)?;
        self.ensure_may_move(name).await?;
        let file = match self.fs.lookup(&self.as_caller(), self.node, name).await {
            Err(Error::NotFound) => return Ok((name, None)),
            file => self.map_entry(file?).await?,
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

    fn ensure_may_create(&self, new: NewFile) -> Result<()> {
        let uid = self.caller().uid;
        if !self.export.instance.may_create(uid) {
            self.log_refusal(
                format_args!("only a root server can create files for user {uid}"),
                self.options.advice.foreign_owner,
            );
            return Err(Error::AccessDenied);
        }
        match new {
            NewFile::BlockDevice(_) | NewFile::CharDevice(_) => {
                self.explain_denial(permission::make_device(&self.caller()))
            }
            NewFile::Symlink(target) if target.len() > TARGET_BYTES_MAX => Err(Error::NameTooLong),
            NewFile::Symlink(target) if target.is_empty() || target.contains(&0) => {
                Err(Error::Invalid)
            }
            _ => Ok(()),
        }
    }

    /// Drops what the caller may not choose for a new file, or what makes no sense for its type.
    fn initial_attributes(&self, new: NewFile, asked: SetAttributes) -> Result<SetAttributes> {
        let mut initial = attributes::validate(asked)?;
        if self.caller().uid != 0 {
            initial.uid = None;
            initial.gid = None;
        }
        initial.size = initial
            .size
            .filter(|&size| size != 0 && new == NewFile::Regular);
        // With no mode given, the file stays private until the client sets one.
        initial.mode = match new {
            NewFile::Symlink(_) => None,
            NewFile::Directory => initial.mode.or(Some(0o700)),
            _ => initial.mode.or(Some(0o600)),
        };
        Ok(initial)
    }
}

fn new_name(name: &[u8]) -> Result<Name<'_>> {
    Name::new(name).map_err(|error| match error {
        NameError::Dot | NameError::DotDot => Error::Exists,
        error => bad_name(error),
    })
}

/// The error for a name that is not valid (RFC 1813 §3.2).
fn bad_name(error: NameError) -> Error {
    match error {
        NameError::TooLong => Error::NameTooLong,
        NameError::Dot | NameError::DotDot => Error::Invalid,
        NameError::Empty | NameError::SlashOrNul => Error::AccessDenied,
    }
}

/// Linux's `PATH_MAX`, less the final NUL.
const TARGET_BYTES_MAX: usize = 4095;
