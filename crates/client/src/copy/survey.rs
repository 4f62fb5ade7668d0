//! Walking a tree only to look at it, several directories at a time.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;

use tokio::sync::{Semaphore, mpsc};

use super::exclude::Excludes;
use super::side::Source;
use crate::path::DEPTH_MAX;
use crate::task::{Task, Tasks};
use crate::{Cause, Error, NestedExports, Result};

/// Everything below a directory, each directory before its entries. The walk ends when this is
/// dropped.
pub(super) struct Survey<S> {
    found: mpsc::Receiver<Result<Surveyed<S>>>,
    task: Option<Task<()>>,
}

pub(super) struct Surveyed<S> {
    pub(super) entry: S,
    pub(super) path: PathBuf,
    /// Whether a symlink led to it, or it is the top of another file system or export.
    pub(super) is_root: bool,
}

/// An entry of a directory, under the rules of a copy.
pub(super) enum Listed<S> {
    Included { entry: S, is_followed: bool },
    Excluded(OsString),
    Failed(Error),
}

impl<S: Source> Listed<S> {
    /// The next entry of the directory whose path for `excludes` is `dir`.
    pub(super) async fn next(
        listing: &mut S::Listing,
        dir: &Path,
        excludes: &Excludes,
        follows_symlinks: bool,
    ) -> Option<Self> {
        let (found, is_followed, name) = match S::next(listing).await? {
            Ok(link) if link.metadata().is_symlink() && follows_symlinks => {
                let name = link.name().to_owned();
                (Box::pin(link.follow()).await, true, Some(name))
            }
            Ok(entry) => (Ok(entry), false, None),
            Err(error) => (Err(error), false, S::failed_name(listing).map(Into::into)),
        };
        Some(match (found, name) {
            (Ok(entry), _) if excludes.matches(dir, entry.name(), entry.metadata().is_dir()) => {
                Self::Excluded(entry.name().into())
            }
            (Ok(entry), _) => Self::Included { entry, is_followed },
            // Its type is unknown, so as in rsync, a pattern for either type excludes it.
            (Err(error), Some(name))
                if !error.cause().is_lasting()
                    && (excludes.matches(dir, &name, false)
                        || excludes.matches(dir, &name, true)) =>
            {
                Self::Excluded(name)
            }
            (Err(error), _) => Self::Failed(error),
        })
    }
}

struct Surveyor<S> {
    found: mpsc::Sender<Result<Surveyed<S>>>,
    excludes: Excludes,
    follows_symlinks: bool,
    exports: NestedExports,
    walkers: Arc<Semaphore>,
}

impl<S: Source> Survey<S> {
    /// Starts to walk `dir`, whose path for `excludes` is `path`.
    pub(super) fn new(dir: S, path: PathBuf, excludes: &Excludes, follows_symlinks: bool) -> Self {
        let (sender, found) = mpsc::channel(QUEUED_MAX);
        let surveyor = Arc::new(Surveyor {
            found: sender,
            excludes: excludes.clone(),
            follows_symlinks,
            exports: NestedExports::new(follows_symlinks),
            walkers: Arc::new(Semaphore::new(WALKERS_MAX)),
        });
        let task = Some(Task::spawn(async move {
            match dir.cross(&surveyor.exports).await {
                Ok(dir) => surveyor.directory(dir, path, Vec::new()).await,
                Err(error) => _ = surveyor.found.send(Err(error)).await,
            }
        }));
        Self { found, task }
    }

    /// The next file or failure, or `None` at the end.
    pub(super) async fn next(&mut self) -> Option<Result<Surveyed<S>>> {
        let found = self.found.recv().await;
        if found.is_none() {
            // A walk that has panicked must not pass for complete.
            self.task.take()?.await;
        }
        found
    }
}

impl<S: Source> Surveyor<S> {
    /// The future is boxed because it is recursive.
    fn directory(
        self: Arc<Self>,
        dir: S,
        path: PathBuf,
        ancestors: Vec<(u64, u64)>,
    ) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(async move {
            if let Err(error) = self.list(dir, path, ancestors).await {
                _ = self.found.send(Err(error)).await;
            }
        })
    }

    async fn list(
        self: &Arc<Self>,
        dir: S,
        path: PathBuf,
        mut ancestors: Vec<(u64, u64)>,
    ) -> Result<()> {
        if ancestors.contains(&dir.metadata().id()) {
            return Err(dir.error(Cause::DirectoryLoop));
        }
        if ancestors.len() == DEPTH_MAX {
            return Err(dir.error(Cause::TooDeep));
        }
        ancestors.push(dir.metadata().id());
        let mut listing = dir.list().await?;
        let mut walks = Tasks::new();
        let (excludes, follows) = (&self.excludes, self.follows_symlinks);
        while let Some(listed) = Listed::<S>::next(&mut listing, &path, excludes, follows).await {
            let found = match listed {
                Listed::Included { entry, is_followed } => {
                    self.survey(&dir, &path, entry, is_followed).await
                }
                Listed::Excluded(_) => continue,
                Listed::Failed(error) => Err(error),
            };
            let below = found
                .as_ref()
                .ok()
                .filter(|it| it.entry.metadata().is_dir());
            let walk = below.map(|below| {
                let this = self.clone();
                this.directory(below.entry.clone(), below.path.clone(), ancestors.clone())
            });
            _ = self.found.send(found).await;
            let Some(walk) = walk else { continue };
            match self.walkers.clone().try_acquire_owned() {
                Ok(permit) => walks.spawn(async move {
                    walk.await;
                    drop(permit);
                }),
                Err(_) => Task::spawn(walk).await,
            }
            while walks.reap(usize::MAX).await.is_some() {}
        }
        while walks.next().await.is_some() {}
        Ok(())
    }

    /// Describes an entry of `dir`, or the export that covers it.
    async fn survey(
        &self,
        dir: &S,
        dir_path: &Path,
        mut entry: S,
        is_followed: bool,
    ) -> Result<Surveyed<S>> {
        let path = dir_path.join(entry.name());
        let listed = *entry.metadata();
        let mut is_root = is_followed;
        if listed.is_dir() {
            entry = entry.cross(&self.exports).await?;
            is_root |=
                listed.device != dir.metadata().device || listed.id() != entry.metadata().id();
        }
        Ok(Surveyed {
            entry,
            path,
            is_root,
        })
    }
}

const QUEUED_MAX: usize = 256;
const WALKERS_MAX: usize = 16;
