//! Where a copy goes, by the rules of cp(1), and the checks that refuse a copy before it starts.

use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::local::LocalEntry;
use super::permissions::Permissions;
use super::side::Source;
use crate::task::blocking;
use crate::{Cause, Client, Error, FileType, Follow, Metadata, Mode, Result, escape, path};

/// A path on this machine or on a server.
#[derive(Clone, Debug)]
pub struct Location {
    pub(super) client: Option<Client>,
    pub(super) path: PathBuf,
}

impl Location {
    /// A path on this machine.
    pub fn local(path: impl Into<PathBuf>) -> Self {
        Self {
            client: None,
            path: path.into(),
        }
    }

    /// A path in the client's export.
    pub fn remote(client: &Client, path: impl Into<PathBuf>) -> Self {
        Self {
            client: Some(client.clone()),
            path: path.into(),
        }
    }

    /// The permissions of this file or directory, or of what this symlink leads to.
    pub async fn permissions(&self) -> Result<Permissions> {
        let path = &self.path;
        let follow = Follow::Yes;
        match &self.client {
            Some(client) => Permissions::of(&client.entry(path, follow).await?).await,
            None => Permissions::of(&LocalEntry::find(path, follow).await?).await,
        }
    }

    pub(super) fn error(&self, cause: impl Into<Cause>) -> Error {
        match &self.client {
            Some(client) => Error::new(client.url(&self.path), cause),
            None => Error::new(escape(&self.path), cause),
        }
    }

    fn with_path(&self, path: PathBuf) -> Self {
        let client = self.client.clone();
        Self { client, path }
    }

    fn is_on_machine_of(&self, other: &Self) -> bool {
        match (&self.client, &other.client) {
            (Some(ours), Some(theirs)) => ours.has_same_server(theirs),
            (ours, theirs) => ours.is_none() && theirs.is_none(),
        }
    }

    /// The attributes, or `None` if there is nothing at the path, or at the end of its symlink.
    async fn find(&self, follow: Follow) -> Result<Option<Metadata>> {
        let found = match &self.client {
            Some(client) => client
                .entry(&self.path, follow)
                .await
                .map(|it| *it.metadata()),
            None => LocalEntry::find(&self.path, follow)
                .await
                .map(|e| *e.metadata()),
        };
        match found {
            Ok(metadata) => Ok(Some(metadata)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The file that a copy of `source` to this path would replace. A symlink here is followed,
    /// unless it dangles or `source` is a symlink too.
    async fn existing_for(&self, source: &Metadata) -> Result<Option<Metadata>> {
        match self.find(Follow::No).await? {
            Some(link) if link.is_symlink() && !source.is_symlink() => {
                Ok(self.find(Follow::Yes).await.ok().flatten().or(Some(link)))
            }
            found => Ok(found),
        }
    }

    async fn is_symlink(&self) -> Result<bool> {
        Ok(self.find(Follow::No).await?.is_some_and(|m| m.is_symlink()))
    }

    /// The attributes of this directory and of its ancestors, as far as they can be seen.
    async fn ancestry(&self) -> Result<Vec<Metadata>> {
        if let Some(client) = &self.client {
            let top = client.metadata(client.export()).await?;
            let below = client.mount().walk(&self.path, Follow::Yes).await;
            let below = below.map_err(client.error_at(&self.path))?;
            let below = below.iter().rev().map(|node| node.metadata);
            return Ok(below.chain([top]).collect());
        }
        let path = self.path.clone();
        let found = blocking(move || {
            let path = path.canonicalize()?;
            let visible = path.ancestors().flat_map(Path::metadata);
            visible
                .map(|dir| Metadata::try_from(&dir))
                .collect::<io::Result<_>>()
        });
        found.await.map_err(|error| self.error(error))
    }

    /// Fails if the path of this directory shows that it lies below the directory `dest`.
    pub(super) async fn check_not_within(&self, dest: &Self) -> Result<()> {
        let Some(top) = dest.find(Follow::Yes).await? else {
            return Ok(());
        };
        let is_on_one_machine = self.is_on_machine_of(dest);
        let is_dest = |dir: &Metadata| {
            dir.inode == top.inode
                && (is_on_one_machine && dir.device == top.device || dir.changed == top.changed)
        };
        if self.ancestry().await?.iter().skip(1).any(is_dest) {
            return Err(self.error(Cause::SourceInDestination));
        }
        Ok(())
    }

    /// Fails if this file, which has the attributes `own`, would hold the directory `missing` once
    /// that is made.
    pub(super) async fn check_not_above(&self, own: &Metadata, missing: &Self) -> Result<()> {
        if !own.is_dir() || !self.is_on_machine_of(missing) {
            return Ok(());
        }
        for path in Path::new(".").join(&missing.path).ancestors() {
            match missing.with_path(path.into()).ancestry().await {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Ok(above) if above.iter().any(|dir| dir.id() == own.id()) => {
                    return Err(self.error(Cause::IntoItself));
                }
                // Any other failure recurs when the directory is made.
                _ => break,
            }
        }
        Ok(())
    }

    /// The directory that must be made before a sync can copy `source` here, if there is one.
    pub(super) async fn missing_parent(&self, source: &Metadata) -> Result<Option<Self>> {
        let parent = match path::split(&self.path) {
            Some((parent, _)) if source.is_dir() || !path::ends_in_slash(&self.path) => parent,
            _ => self.path.components().collect(),
        };
        let parent = self.with_path(parent);
        match parent.find(Follow::No).await {
            Ok(None) => Ok(Some(parent)),
            Err(error) if error.cause().is_lasting() => Err(error),
            // The top of an export has no parent. Any other failure recurs in the copy.
            _ => Ok(None),
        }
    }

    /// Makes this directory and those above it, as `mkdir -p` does.
    pub(super) async fn create_dir_all(&self, umask: u32) -> Result<()> {
        if let Some(client) = &self.client {
            return client
                .create_dir_all(&self.path, Mode::new(0o777, umask))
                .await;
        }
        let path = Path::new(".").join(&self.path);
        let made = blocking(move || {
            let missing = path.ancestors().take_while(|dir| !dir.exists()).count();
            fs::create_dir_all(&path)?;
            for parent in path.ancestors().skip(1).take(missing) {
                match fs::File::open(parent) {
                    // A drop box cannot be opened to flush it.
                    Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
                    parent => parent?.sync_all()?,
                }
            }
            io::Result::Ok(())
        });
        made.await.map_err(|error| self.error(error))
    }

    /// Whether this is a link such as `/dev/stdout`, which stands for an open file.
    async fn is_descriptor_link(&self) -> bool {
        let path = self.path.clone();
        let is_link = move || path.read_link().is_ok_and(|to| to.starts_with("/proc"));
        self.client.is_none() && blocking(is_link).await
    }
}

/// The directory that receives a copy, and its name there. With no name, the source is a directory
/// whose contents go straight in.
pub(super) struct Plan {
    pub(super) dir: Location,
    pub(super) name: Option<OsString>,
}

impl Plan {
    /// Plans a copy by the rules of cp(1). A sync must write to the same place every time, so it
    /// copies a directory's contents into `dest`, and never the directory itself.
    pub(super) async fn new(
        source: &Location,
        source_metadata: &Metadata,
        dest: &Location,
        is_sync: bool,
    ) -> Result<Self> {
        let plan = match dest.find(Follow::Yes).await? {
            Some(existing) if existing.is_dir() => Self {
                dir: dest.clone(),
                name: path::split(&source.path)
                    .filter(|_| !(is_sync && source_metadata.is_dir()))
                    .map(|(_, name)| name.into()),
            },
            // The symlink may be meant to lead to a directory, say on a disk that is not mounted.
            None if !source_metadata.is_symlink() && dest.is_symlink().await? => {
                return Err(dest.error(Cause::DanglingSymlink));
            }
            _ if path::ends_in_slash(&dest.path) && !source_metadata.is_dir() => {
                return Err(dest.error(ErrorKind::NotADirectory));
            }
            _ => Self::named(dest)?,
        };
        plan.check(source, source_metadata).await?;
        Ok(plan)
    }

    /// Plans to give the copy the name `dest`. An existing file there is treated like any file in a
    /// tree that is being copied.
    pub(super) async fn exact(
        source: &Location,
        source_metadata: &Metadata,
        dest: &Location,
    ) -> Result<Self> {
        let plan = Self::named(dest)?;
        if source.is_on_machine_of(dest) {
            plan.check_distinct(
                source,
                source_metadata,
                dest.existing_for(source_metadata).await?,
            )
            .await?;
        }
        Ok(plan)
    }

    /// The directory and the name for the copy of a stream, which has no name of its own.
    pub(super) async fn for_stream(dest: &Location) -> Result<(Location, OsString)> {
        match dest.find(Follow::Yes).await? {
            Some(other) if !other.is_file() => {
                return Err(dest.error(Cause::NotRegular(other.file_type)));
            }
            None if dest.is_symlink().await? => return Err(dest.error(Cause::DanglingSymlink)),
            _ if path::ends_in_slash(&dest.path) => {
                return Err(dest.error(ErrorKind::NotADirectory));
            }
            _ => {}
        }
        let Self { dir, name } = Self::named(dest)?;
        Ok((dir, name.unwrap_or_default()))
    }

    pub(super) fn named(dest: &Location) -> Result<Self> {
        let missing = || dest.error(rustix::io::Errno::NOENT);
        let (parent, name) = path::split(&dest.path).ok_or_else(missing)?;
        Ok(Self {
            dir: dest.with_path(parent),
            name: Some(name.into()),
        })
    }

    async fn check_distinct(
        &self,
        source: &Location,
        source_metadata: &Metadata,
        existing: Option<Metadata>,
    ) -> Result<()> {
        if existing.is_some_and(|existing| existing.id() == source_metadata.id()) {
            return Err(source.error(Cause::OntoItself));
        }
        let is_source = |dir: &Metadata| dir.id() == source_metadata.id();
        if source_metadata.is_dir() && self.dir.ancestry().await?.iter().any(is_source) {
            return Err(source.error(Cause::IntoItself));
        }
        Ok(())
    }

    async fn check(&self, source: &Location, source_metadata: &Metadata) -> Result<()> {
        let name = self.name.as_deref().map_or(Path::new("."), Path::new);
        let target = self.dir.with_path(self.dir.path.join(name));
        let existing = target.existing_for(source_metadata).await?;
        if source.is_on_machine_of(&target) {
            self.check_distinct(source, source_metadata, existing)
                .await?;
        }
        // A rename would replace `/dev/null` itself, where the user means to write to it.
        match existing {
            _ if source_metadata.is_dir() => Ok(()),
            Some(other) if !other.is_file() && !other.is_symlink() => {
                Err(target.error(Cause::NotRegular(other.file_type)))
            }
            Some(_) if target.is_descriptor_link().await => {
                Err(target.error(Cause::NotRegular(FileType::Symlink)))
            }
            _ => Ok(()),
        }
    }
}
