//! Walking a tree only to look at it, several directories at a time.

use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;

use tokio::sync::{Semaphore, mpsc};

use super::exclude::Excludes;
use super::side::Source;
use crate::path::DEPTH_MAX;
use crate::task::{Task, Tasks};
use crate::{Cause, NestedExports, Result};

/// Everything below a directory, each directory before its entries. The walk ends when this is
/// dropped.
pub(super) struct Survey<S> {
    found: mpsc::Receiver<Result<Surveyed<S>>>,
    task: Option<Task<()>>,
}

pub(super) struct Surveyed<S> {
    pub(super) entry: S,
    pub(super) path: PathBuf,
    /// Whether a symlink led to it.
    pub(super) is_followed: bool,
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
        let task = Some(Task::spawn(surveyor.directory(dir, path, Vec::new())));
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
        let dir = dir.cross(&self.exports).await?;
        if ancestors.contains(&dir.metadata().id()) {
            return Err(dir.error(Cause::DirectoryLoop));
        }
        if ancestors.len() == DEPTH_MAX {
            return Err(dir.error(Cause::TooDeep));
        }
        ancestors.push(dir.metadata().id());
        let mut listing = dir.list().await?;
        let mut walks = Tasks::new();
        while let Some(entry) = S::next(&mut listing).await {
            let (entry, is_followed) = match entry {
                Ok(link) if link.metadata().is_symlink() && self.follows_symlinks => {
                    (link.follow().await, true)
                }
                entry => (entry, false),
            };
            let entry = match entry {
                Ok(entry) => entry,
                Err(error) => {
                    _ = self.found.send(Err(error)).await;
                    continue;
                }
            };
            let is_dir = entry.metadata().is_dir();
            if self.excludes.matches(&path, entry.name(), is_dir) {
                continue;
            }
            let path = path.join(entry.name());
            let walk = is_dir.then(|| {
                let this = self.clone();
                this.directory(entry.clone(), path.clone(), ancestors.clone())
            });
            let found = Surveyed {
                entry,
                path,
                is_followed,
            };
            _ = self.found.send(Ok(found)).await;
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
}

const QUEUED_MAX: usize = 256;
const WALKERS_MAX: usize = 16;
