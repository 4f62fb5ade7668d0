//! Copying a tree.
//!
//! Each directory and each file is a task. A directory's task lists it, starts its children, waits
//! for them, and only then sets its mode and times, which their arrival would have spoilt or been
//! barred by. It waits for room before it starts a file. For a subdirectory it cannot, since all
//! the room may be held by its ancestors; if there is none it lends its own, and waits for that
//! child before it goes on.
//!
//! No task is ever cancelled. When the job stops, each winds up by itself.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::iter;
use std::pin::Pin;
use std::sync::Arc;

use super::file;
use super::job::Job;
use super::side::{Destination, Draft, Source};
use crate::path::DEPTH_MAX;
use crate::task::{self, Tasks};
use crate::{Cause, FileType, Result};

/// Copies `source`, whatever it is, to `name` in `dir`. With no name, its contents go into `dir`.
pub(super) async fn copy<S: Source, D: Destination>(
    job: &Arc<Job>,
    source: S,
    dir: D,
    name: Option<OsString>,
) -> Result<()> {
    match name {
        Some(name) if source.found().is_dir() => {
            directory(job.clone(), source, dir.clone(), name, None).await?;
        }
        Some(name) => leaf(job, source, &dir, &name).await?,
        None => {
            let listing = source.list().await?;
            let level = Level::new(&source, dir.clone(), None);
            level.fill(job, &source, listing).await;
        }
    }
    dir.finish(None).await
}

/// A directory that is being copied.
struct Level<D> {
    source_id: (u64, u64),
    copy: D,
    parent: Option<Arc<Self>>,
}

/// Boxed, because it starts itself.
fn directory<S: Source, D: Destination>(
    job: Arc<Job>,
    source: S,
    into: D,
    name: OsString,
    parent: Option<Arc<Level<D>>>,
) -> Pin<Box<dyn Future<Output = Result<()>> + Send>> {
    Box::pin(async move {
        if let Some(parent) = &parent {
            parent.check_descent(&source).await?;
        }
        let listing = source.list().await?;
        let level = Level::new(&source, into.enter(&name).await?, parent);
        level.fill(&job, &source, listing).await;
        // Also when the job has stopped, for a directory that existed may have been opened up.
        level.copy.finish(Some(source.found())).await
    })
}

impl<D: Destination> Level<D> {
    fn new(source: &impl Source, copy: D, parent: Option<Arc<Self>>) -> Arc<Self> {
        Arc::new(Self {
            source_id: source.found().id(),
            copy,
            parent,
        })
    }

    async fn fill<S: Source>(
        self: &Arc<Self>,
        job: &Arc<Job>,
        source: &S,
        mut listing: S::Listing,
    ) {
        // The listing would meet our own temporary files, and a copy of one could take its place.
        if let Err(error) = check_distinct(source, &self.copy, Cause::OntoItself).await {
            return job.record(Err(error));
        }
        let mut children = Tasks::new();
        while let Ok(Some(child)) = job.unless_stopped(next::<S>(job, &mut listing)).await {
            match child {
                Ok(child) => self.start(job, child, &mut children).await,
                Err(error) => job.record(Err(error)),
            }
            while children.reap(usize::MAX).await.is_some() {}
        }
        drop(listing);
        while children.next().await.is_some() {}
    }

    async fn start(self: &Arc<Self>, job: &Arc<Job>, child: impl Source, children: &mut Tasks<()>) {
        let (job, dir, name) = (job.clone(), self.copy.clone(), child.name().to_owned());
        if !child.found().is_dir() {
            let room = job.reserve_file().await;
            return children.spawn(async move {
                job.record(leaf(&job, child, &dir, &name).await);
                drop(room);
            });
        }
        let walk = directory(job.clone(), child, dir, name, Some(self.clone()));
        match job.try_reserve_walker() {
            Some(room) => children.spawn(async move {
                job.record(walk.await);
                drop(room);
            }),
            // A task of its own all the same, so that the stack does not grow with the depth.
            None => job.record(task::outcome(tokio::spawn(walk).await).await),
        }
    }

    /// Refuses to go down into `child` if the walk would never end.
    async fn check_descent(&self, child: &impl Source) -> Result<()> {
        let mut top = self;
        let levels = iter::successors(Some(self), |level| level.parent.as_deref());
        for (depth, level) in (1..).zip(levels) {
            if level.source_id == child.found().id() {
                return Err(child.error(Cause::DirectoryLoop));
            }
            if depth == DEPTH_MAX {
                return Err(child.error(Cause::TooDeep));
            }
            top = level;
        }
        check_distinct(child, &top.copy, Cause::IntoItself).await
    }
}

/// Fails with `cause` if `source` is the directory `copy`.
///
/// The two sides may be one file system by two routes, as when a server exports a local directory.
/// Then only the inode number carries over. A snapshot shares that and the ctime too, so we change
/// the one directory and see whether the other follows.
async fn check_distinct(source: &impl Source, copy: &impl Destination, cause: Cause) -> Result<()> {
    if source.found().inode != copy.opened().inode {
        return Ok(());
    }
    let (draft, _) = copy.draft(OsStr::new(""), None).await?;
    draft.discard().await?;
    let before = copy.stat().await?.changed;
    let changed = source.stat().await?.changed;
    match (before..=copy.stat().await?.changed).contains(&changed) {
        true => Err(source.error(cause)),
        false => Ok(()),
    }
}

async fn next<S: Source>(job: &Job, listing: &mut S::Listing) -> Option<Result<S>> {
    Some(match S::next(listing).await? {
        Ok(link) if link.found().is_symlink() && job.follow_symlinks => link.follow().await,
        entry => entry,
    })
}

/// Copies anything but a directory.
async fn leaf(
    job: &Arc<Job>,
    source: impl Source,
    dir: &impl Destination,
    name: &OsStr,
) -> Result<()> {
    match source.found().file_type {
        FileType::Regular => file::copy(job, source, dir, name).await,
        FileType::Symlink => {
            let (target, link) = (source.target().await?, *source.found());
            check_spares_target(source, dir, name).await?;
            dir.symlink(name, &target, &link).await?;
            job.advance(|progress| progress.files += 1);
            Ok(())
        }
        special => Err(source.error(Cause::Special(special))),
    }
}

/// Refuses to put `link` in the place of the file that it leads to, which would leave neither.
/// The inode number alone decides, since the two sides may be two routes to that file.
async fn check_spares_target(
    link: impl Source,
    dir: &impl Destination,
    name: &OsStr,
) -> Result<()> {
    let replaced = match dir.look_up(name).await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        Ok(replaced) if replaced.is_symlink() => return Ok(()),
        replaced => replaced?,
    };
    match link.follow().await {
        Ok(target) if target.found().inode == replaced.inode => {
            Err(target.error(Cause::OntoItself))
        }
        Err(error) if error.cause().is_lasting() => Err(error),
        _ => Ok(()),
    }
}
