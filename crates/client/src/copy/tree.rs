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

use super::job::Job;
use super::leaf;
use super::partial::Survey;
use super::side::{self, Destination, Draft, OPEN_DIRECTORY_MODE, Source};
use crate::path::DEPTH_MAX;
use crate::task::{self, Tasks};
use crate::{Cause, Metadata, Result};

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
        Some(name) => {
            let leftovers = survey(job, &dir).await?.take(&name);
            leaf::copy(job, source, &dir, &name, leftovers).await?;
        }
        None => {
            let listing = source.list().await?;
            let level = Level::new(&source, dir.clone(), None);
            // With the source's mode, it is as an earlier sync would have left it.
            let is_twin =
                job.is_sync && opened_up(dir.opened()).mode == opened_up(source.found()).mode;
            if is_twin && opened_up(dir.opened()) != *dir.opened() {
                finish_if_ours(&dir, &opened_up(dir.opened())).await?;
            }
            level.fill(job, &source, listing).await;
            if is_twin {
                finish_if_ours(&dir, source.found()).await?;
            }
        }
    }
    dir.finish(None).await
}

/// The attributes of a directory once its owner can write in it.
fn opened_up(dir: &Metadata) -> Metadata {
    let mode = dir.mode | OPEN_DIRECTORY_MODE;
    Metadata { mode, ..*dir }
}

async fn finish_if_ours(dir: &impl Destination, source: &Metadata) -> Result<()> {
    match dir.finish(Some(source)).await {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
        finished => finished,
    }
}

/// What earlier syncs have left in `dir`, if that matters.
async fn survey<D: Destination>(job: &Job, dir: &D) -> Result<Survey<D::Entry>> {
    if !job.is_sync || dir.is_new() {
        return Ok(Survey::default());
    }
    let survey = job.unless_stopped(Survey::of(dir.itself())).await;
    survey.unwrap_or_else(|_| Ok(Survey::default()))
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
        if job.is_sync && level.parent.is_none() {
            // Should we be killed, the next sync will not give an existing destination another mode.
            level.copy.finish(Some(&opened_up(source.found()))).await?;
        }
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
        let mut survey = match survey(job, &self.copy).await {
            Ok(survey) => survey,
            Err(error) => return job.record(Err(error)),
        };
        let mut children = Tasks::new();
        while let Ok(Some(child)) = job.unless_stopped(next::<S>(job, &mut listing)).await {
            match child {
                Ok(child) => self.start(job, child, &mut survey, &mut children).await,
                Err(error) => job.record(Err(error)),
            }
            while children.reap(usize::MAX).await.is_some() {}
        }
        drop(listing);
        while children.next().await.is_some() {}
    }

    async fn start(
        self: &Arc<Self>,
        job: &Arc<Job>,
        child: impl Source,
        survey: &mut Survey<D::Entry>,
        children: &mut Tasks<()>,
    ) {
        let (job, dir, name) = (job.clone(), self.copy.clone(), child.name().to_owned());
        if !child.found().is_dir() {
            let (room, leftovers) = (job.reserve_file().await, survey.take(&name));
            return children.spawn(async move {
                job.record(leaf::copy(&job, child, &dir, &name, leftovers).await);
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
    let (draft, _) = copy
        .draft(OsStr::new(""), side::temporary_name(), None)
        .await?;
    draft.discard().await?;
    let copy = copy.itself();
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
