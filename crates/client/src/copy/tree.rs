//! Copying a tree.
//!
//! Each directory and each file is a task. A directory's task lists the directory, starts a task
//! for each child, and waits for them. Only then does it set the mode and times: creating the
//! children would change the times, and the mode might forbid it.
//!
//! A directory's task waits for a permit before it starts a file. It cannot wait for a permit for a
//! subdirectory, since its own ancestors may hold them all. If none is free, it waits for that
//! subdirectory to be copied before it goes on.
//!
//! No task is ever cancelled. When the job stops, each task cleans up and returns by itself.

use std::ffi::{OsStr, OsString};
use std::iter;
use std::pin::Pin;
use std::sync::Arc;

use super::directory::DestDir;
use super::job::Job;
use super::leaf;
use super::names::{DestName, SourceNames};
use super::partial::LeftoverIndex;
use super::permissions::{OWNER_BITS, Permissions};
use super::side::{self, Destination, Source, TempFile};
use crate::mount::SetAttributes;
use crate::path::DEPTH_MAX;
use crate::task::{self, Tasks};
use crate::{Cause, Result};

/// Copies `source`, whatever it is, to `name` in `dir`. With no name, its contents go into `dir`.
pub(super) async fn copy<S: Source, D: Destination>(
    job: &Arc<Job>,
    source: S,
    mut dir: D,
    name: Option<OsString>,
) -> Result<()> {
    if source.metadata().is_dir() {
        dir = dir.cross(&job.dest_exports).await?;
    }
    let into = Arc::new(DestDir::new(dir));
    match name.map(DestName::from) {
        Some(name) if source.metadata().is_dir() => {
            directory(job.clone(), source, into.clone(), name, None).await?;
        }
        Some(name) => {
            let leftovers = into.find_leftovers(job).await?.take(&name.text);
            leaf::copy(job, source, &into, &name, leftovers).await?;
        }
        None => contents(job, cross(job, source).await?, &into).await?,
    }
    into.dir.flush().await
}

/// Copies the contents of `source` into an existing directory, which keeps its own mode.
async fn contents<S: Source, D: Destination>(
    job: &Arc<Job>,
    source: S,
    into: &Arc<DestDir<D>>,
) -> Result<()> {
    let listing = source.list().await?;
    let found = into.dir.initial_metadata().mode;
    check_distinct(&source, &into.dir, Cause::OntoItself).await?;
    // A destination that has the source's mode is taken to be the result of an earlier sync. It is
    // made writable for now, and gets the source's times afterwards.
    let was_synced = job.is_sync && into.has_mode_of(&source).await?;
    if was_synced && found | OWNER_BITS != found {
        into.set_if_ours(SetAttributes::mode(found | OWNER_BITS))
            .await?;
    }
    let level = TreeLevel::new(&source, into.clone(), None);
    level.fill::<S>(job, listing).await;
    if was_synced {
        let mode = found & !OWNER_BITS | source.metadata().mode & OWNER_BITS;
        let settings = side::settings(Some(mode), source.metadata());
        into.set_if_ours(settings).await?;
    }
    Ok(())
}

/// Crosses into the export that covers a directory, if any, and reports the exports below it that
/// the walk cannot reach.
async fn cross<S: Source>(job: &Job, dir: S) -> Result<S> {
    let dir = dir.cross(&job.source_exports).await?;
    for hidden in dir.hidden_exports(&job.source_exports).await? {
        job.record(Err(hidden));
    }
    Ok(dir)
}

/// A directory that is being copied.
struct TreeLevel<D> {
    source_id: (u64, u64),
    copy: Arc<DestDir<D>>,
    parent: Option<Arc<Self>>,
}

/// Copies the directory `source` to `name` in `into`. The future is boxed because it is recursive.
fn directory<S: Source, D: Destination>(
    job: Arc<Job>,
    source: S,
    into: Arc<DestDir<D>>,
    name: DestName,
    parent: Option<Arc<TreeLevel<D>>>,
) -> Pin<Box<dyn Future<Output = Result<()>> + Send>> {
    Box::pin(async move {
        let source = cross(&job, source).await?;
        if let Some(parent) = &parent {
            parent.check_descent(&source).await?;
        }
        let listing = source.list().await?;
        let permissions = Permissions::of(&source).await?;
        let copy = Arc::new(into.open_or_create_dir(&job, &name).await?);
        // Refuse a copy onto the source before the mode is changed. The listing would also meet
        // this copy's temporary files, and could copy one onto another.
        if let Err(error) = check_distinct(&source, &copy.dir, Cause::OntoItself).await {
            // The check has changed the directory's times, so restore them.
            copy.set_if_ours(side::settings(None, source.metadata()))
                .await?;
            return Err(error);
        }
        let mode = copy.prepare(&job, &permissions).await?;
        if job.is_sync && parent.is_none() {
            // Set the mode now, in case this sync is killed: the next sync will find that the top
            // directory exists, and will not change its mode.
            copy.set_if_ours(SetAttributes::mode(mode | OWNER_BITS))
                .await?;
        }
        let level = TreeLevel::new(&source, copy, parent);
        level.fill::<S>(&job, listing).await;
        // Finish even if the job has stopped, since `prepare` may have made the directory writable.
        level.copy.finish(&job, mode, source.metadata()).await
    })
}

impl<D: Destination> TreeLevel<D> {
    fn new(source: &impl Source, copy: Arc<DestDir<D>>, parent: Option<Arc<Self>>) -> Arc<Self> {
        Arc::new(Self {
            source_id: source.metadata().id(),
            copy,
            parent,
        })
    }

    async fn fill<S: Source>(self: &Arc<Self>, job: &Arc<Job>, mut listing: S::Listing) {
        let mut leftover_index = match self.copy.find_leftovers(job).await {
            Ok(leftover_index) => leftover_index,
            Err(error) => return job.record(Err(error)),
        };
        if job.is_sync && !self.copy.dir.is_new() {
            S::ask_for_acls(&mut listing);
        }
        let mut children = Tasks::new();
        let mut names = SourceNames::default();
        while let Ok(Some(child)) = job.unless_stopped(next::<S>(job, &mut listing)).await {
            match child {
                Ok(child) => {
                    let name = names.add(child.name());
                    // A collision with an earlier variant of the name shows only once that variant
                    // is in place, so wait for the running copies.
                    while name.follows_variant && children.next().await.is_some() {}
                    self.start(job, child, name, &mut leftover_index, &mut children)
                        .await;
                }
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
        name: DestName,
        leftover_index: &mut LeftoverIndex<D::Entry>,
        children: &mut Tasks<()>,
    ) {
        let job = job.clone();
        let dir = self.copy.clone();
        if !child.metadata().is_dir() {
            let permit = job.reserve_file().await;
            let leftovers = leftover_index.take(&name.text);
            return children.spawn(async move {
                job.record(leaf::copy(&job, child, &dir, &name, leftovers).await);
                drop(permit);
            });
        }
        let walk = directory(job.clone(), child, dir, name, Some(self.clone()));
        match job.try_reserve_walker() {
            Some(permit) => children.spawn(async move {
                job.record(walk.await);
                drop(permit);
            }),
            // Wait for the walk, but still spawn it, so that the stack does not grow with the
            // depth.
            None => job.record(task::outcome(tokio::spawn(walk).await).await),
        }
    }

    /// Refuses to go down into `child` if the walk would never end.
    async fn check_descent(&self, child: &impl Source) -> Result<()> {
        let mut top = self;
        let levels = iter::successors(Some(self), |level| level.parent.as_deref());
        for (depth, level) in (1..).zip(levels) {
            if level.source_id == child.metadata().id() {
                return Err(child.error(Cause::DirectoryLoop));
            }
            if depth == DEPTH_MAX {
                return Err(child.error(Cause::TooDeep));
            }
            top = level;
        }
        check_distinct(child, &top.copy.dir, Cause::IntoItself).await
    }
}

/// Fails with `cause` if `source` is the directory `copy`.
///
/// The two sides may be one file system reached by two routes, as when a server exports a local
/// directory. Then only the inode numbers are equal. A snapshot has the same inode number and ctime
/// too, so this changes `copy`, and checks whether the ctime of `source` changes with it.
async fn check_distinct(source: &impl Source, copy: &impl Destination, cause: Cause) -> Result<()> {
    if source.metadata().inode != copy.initial_metadata().inode {
        return Ok(());
    }
    let (temp_file, _) = copy
        .create_temp_file(OsStr::new(""), side::temporary_name(), None)
        .await?;
    temp_file.discard().await?;
    let copy = copy.as_entry();
    let before = copy.stat().await?.changed;
    let changed = source.stat().await?.changed;
    if (before..=copy.stat().await?.changed).contains(&changed) {
        Err(source.error(cause))
    } else {
        Ok(())
    }
}

async fn next<S: Source>(job: &Job, listing: &mut S::Listing) -> Option<Result<S>> {
    Some(match S::next(listing).await? {
        Ok(link) if link.metadata().is_symlink() && job.follow_symlinks => link.follow().await,
        entry => entry,
    })
}
