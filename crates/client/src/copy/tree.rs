//! Copying a tree.
//!
//! Each directory and each file is a task. A directory's task lists the directory, starts a task
//! for each child, and waits for them. Then it deletes what the source lacks, if it is to. Only
//! then does it set the mode and times: creating the children would change the times, and the mode
//! might forbid it.
//!
//! A directory's task waits for a permit before it starts a file. It cannot wait for a permit for a
//! subdirectory, since its own ancestors may hold them all. If none is free, it waits for that
//! subdirectory to be copied before it goes on.
//!
//! No task is ever cancelled. When the job stops, each task cleans up and returns by itself.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::iter;
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;

use tracing::warn;

use super::directory::{DestDir, DestListing};
use super::job::Job;
use super::names::{DestName, NameSet};
use super::permissions::{OWNER_BITS, Permissions};
use super::progress::ChangeKind;
use super::side::{self, Destination, Source};
use super::survey::{Listed, Survey};
use super::walk::{Pass, Walk, check_distinct};
use super::{delete, existing, leaf};
use crate::mount::SetAttributes;
use crate::path::DEPTH_MAX;
use crate::task::{self, Tasks};
use crate::{Cause, Result};

/// Copies `source`, whatever it is, to `name` in `dir`. With no name, its contents go into `dir`.
pub(super) async fn copy<S: Source, D: Destination>(
    walk: Arc<Walk<S, D>>,
    source: S,
    mut dir: D,
    name: Option<DestName>,
) -> Result<()> {
    let job = &walk.job;
    if source.metadata().is_dir() {
        dir = dir.cross(&walk.dest_exports).await?;
    }
    let into = Arc::new(DestDir::new(dir, PathBuf::new()));
    match name {
        Some(_) if walk.pass == Pass::Delete => {}
        Some(name) if source.metadata().is_dir() => {
            directory(walk.clone(), source, into.clone(), name, None).await?;
        }
        Some(name) => {
            let leftovers = into.list(job).await?.leftovers.take(&name.text);
            Box::pin(leaf::copy(&walk, source, &into, &name, leftovers)).await?;
        }
        None => {
            let source = SourceDir::open(&walk, source, None).await?;
            Box::pin(contents(&walk, source, &into)).await?;
        }
    }
    if job.rules.is_dry_run {
        return Ok(());
    }
    into.dir.flush().await
}

/// In a dry run, reports all that would be made for `source` at `path`, where there is nothing yet.
pub(super) async fn plan_new(job: &Job, source: impl Source, path: PathBuf) {
    plan_one(job, &source, &path).await;
    if !source.metadata().is_dir() {
        return;
    }
    let mut survey = Survey::new(source, path, &job.rules.excludes, job.rules.follow_symlinks);
    while let Some(found) = job.next_unless_stopped(survey.next()).await {
        match found {
            Ok(found) => plan_one(job, &found.entry, &found.path).await,
            Err(error) => job.record(Err(error)),
        }
    }
}

async fn plan_one(job: &Job, source: &impl Source, path: &Path) {
    let own = source.metadata();
    if own.is_file() || own.is_symlink() {
        job.advance(|progress| progress.add_planned(own));
    } else if !own.is_dir() {
        return job.record(Err(source.error(Cause::Special(own.file_type))));
    }
    job.itemize(ChangeKind::Create, || path.into(), own.is_dir())
        .await;
}

/// Copies the contents of `source` into an existing directory. That keeps its own mode, except in
/// an archive.
async fn contents<S: Source, D: Destination>(
    walk: &Arc<Walk<S, D>>,
    source: SourceDir<S>,
    into: &Arc<DestDir<D>>,
) -> Result<()> {
    let job = &walk.job;
    let own = *source.entry.metadata();
    let found = into.dir.initial_metadata().mode;
    check_distinct(job, &source.entry, &into.dir, Cause::OntoItself).await?;
    if job.rules.archive || side::is_stand_in(&own) {
        let permissions = Permissions::of(&source.entry).await?;
        return fill_as_copy(walk, source, &permissions, into.clone(), None).await;
    }
    let level = TreeLevel::new(walk, &source.entry, into.clone(), None);
    let listing = level.list_early(walk).await?;
    // A destination that has the source's mode is taken to be the result of an earlier sync. It is
    // made writable for now, and gets the source's times afterwards.
    let was_synced = job.rules.is_sync && into.has_mode_of(&source.entry).await?;
    let mode = found & !OWNER_BITS | own.mode & OWNER_BITS;
    if was_synced && (mode != found || !into.has_time_of(job, &own).await?) {
        job.itemize(ChangeKind::Attributes, PathBuf::new, true)
            .await;
    }
    let is_ours_to_set = was_synced && !job.rules.is_dry_run;
    if is_ours_to_set && found | OWNER_BITS != found {
        into.set_if_ours(SetAttributes::mode(found | OWNER_BITS))
            .await?;
    }
    level.fill(walk, source, listing).await;
    if is_ours_to_set {
        let mode = Some(mode).filter(|&mode| mode != found | OWNER_BITS);
        into.set_if_ours(side::settings(mode, &own)).await?;
    }
    Ok(())
}

/// A directory of the source, whose listing has been started.
struct SourceDir<S: Source> {
    entry: S,
    listing: S::Listing,
    /// Whether everything that it holds has been seen so far.
    is_complete: bool,
}

impl<S: Source> SourceDir<S> {
    /// Crosses into the export that covers `dir`, if any, and reports the exports below it that the
    /// walk cannot reach.
    async fn open<D: Destination>(
        walk: &Walk<S, D>,
        dir: S,
        parent: Option<&TreeLevel<D>>,
    ) -> Result<Self> {
        let note = |error: &_| walk.note_listing_failure(error);
        let entry = dir.cross(&walk.source_exports).await.inspect_err(note)?;
        let hidden = entry.hidden_exports(&walk.source_exports).await?;
        let is_complete = hidden.is_empty();
        for error in hidden {
            walk.job.record(Err(error));
        }
        if side::is_stand_in(entry.metadata()) {
            warn!(
                "{}: the server hides what this holds, as it does for a mount point that it does \
                 not export; what is hidden is neither copied nor deleted",
                entry.subject()
            );
        }
        if let Some(parent) = parent {
            parent.check_descent(&walk.job, &entry).await?;
        }
        Ok(Self {
            listing: entry.list().await.inspect_err(note)?,
            entry,
            is_complete,
        })
    }
}

/// A directory that is being copied.
struct TreeLevel<D> {
    source_id: (u64, u64),
    copy: Arc<DestDir<D>>,
    parent: Option<Arc<Self>>,
}

/// Copies the directory `source` to `name` in `into`. The future is boxed because it is recursive.
fn directory<S: Source, D: Destination>(
    walk: Arc<Walk<S, D>>,
    source: S,
    into: Arc<DestDir<D>>,
    name: DestName,
    parent: Option<Arc<TreeLevel<D>>>,
) -> Pin<Box<dyn Future<Output = Result<()>> + Send>> {
    Box::pin(async move {
        let job = &walk.job;
        let source = SourceDir::open(&walk, source, parent.as_deref()).await?;
        let (permissions, existing) =
            tokio::join!(Permissions::of(&source.entry), into.find(&name));
        let (permissions, mut existing) = (permissions?, existing?);
        if walk.pass == Pass::Delete && !existing.as_ref().is_some_and(|it| it.metadata().is_dir())
        {
            return Ok(());
        }
        if let Some(other) = existing.take_if(|it| !it.metadata().is_dir())
            && (parent.is_none() || !make_way(&walk, &source.entry, &into, &other).await?)
        {
            return Err(other.error(ErrorKind::NotADirectory.into()));
        }
        let path = match parent {
            Some(_) => into.path.join(&name.text),
            None => PathBuf::new(),
        };
        if existing.is_none() && job.rules.is_dry_run {
            plan_new(job, source.entry, path).await;
            return Ok(());
        }
        let exports = &walk.dest_exports;
        let copy = into.open_or_create_dir(job, exports, &name, existing.as_ref(), &permissions);
        let copy = Arc::new(DestDir::new(copy.await?, path));
        // Refuse a copy onto the source before the mode is changed. The listing would also meet
        // this copy's temporary files, and could copy one onto another.
        let checked = async {
            check_distinct(job, &source.entry, &copy.dir, Cause::OntoItself).await?;
            walk.check_not_source(&copy.dir).await
        };
        if let Err(error) = checked.await {
            if !job.rules.is_dry_run {
                // The check has changed the directory's times, so restore them.
                copy.set_if_ours(side::settings(None, copy.dir.initial_metadata()))
                    .await?;
            }
            if job.rules.delete && matches!(error.cause(), Cause::SourceInDestination) {
                job.fail(error);
                return Ok(());
            }
            return Err(error);
        }
        fill_as_copy(&walk, source, &permissions, copy, parent).await
    })
}

/// In a sync that deletes, removes the file that is where the directory `source` is to go. Returns
/// whether it is gone.
async fn make_way<S: Source, D: Destination>(
    walk: &Arc<Walk<S, D>>,
    source: &S,
    into: &Arc<DestDir<D>>,
    other: &D::Entry,
) -> Result<bool> {
    if !walk.job.rules.delete {
        return Ok(false);
    }
    // Nothing is deleted for the sake of a directory that cannot be read.
    let first = S::next(&mut source.list().await?).await.transpose();
    first.inspect_err(|error| walk.note_listing_failure(error))?;
    delete::make_way(walk, into, other).await
}

/// Gives `copy` the contents and the attributes of `source`.
async fn fill_as_copy<S: Source, D: Destination>(
    walk: &Arc<Walk<S, D>>,
    source: SourceDir<S>,
    permissions: &Permissions,
    copy: Arc<DestDir<D>>,
    parent: Option<Arc<TreeLevel<D>>>,
) -> Result<()> {
    let job = &walk.job;
    let own = *source.entry.metadata();
    let is_top = parent.is_none();
    let level = TreeLevel::new(walk, &source.entry, copy.clone(), parent);
    let listing = level.list_early(walk).await?;
    if side::is_stand_in(&own) && !copy.dir.is_new() {
        // The attributes of a stand-in are made up, so the copy keeps those that it has.
        let mode = copy.dir.initial_metadata().mode;
        let is_locked = mode & OWNER_BITS != OWNER_BITS && !job.rules.is_dry_run;
        if is_locked {
            copy.set_if_ours(SetAttributes::mode(mode | OWNER_BITS))
                .await?;
        }
        level.fill(walk, source, listing).await;
        if is_locked {
            copy.set_if_ours(SetAttributes::mode(mode)).await?;
        }
        return copy.dir.flush().await;
    }
    let mut prepared = Box::pin(copy.prepare(job, &source.entry, permissions)).await?;
    let path = || copy.path.clone();
    if copy.dir.is_new() {
        job.itemize(ChangeKind::Create, path, true).await;
    } else if !prepared.was_right {
        job.itemize(ChangeKind::Attributes, path, true).await;
    }
    if job.rules.is_sync && is_top && !job.rules.is_dry_run {
        // Set the mode now, in case this sync is killed: the next sync will find that the top
        // directory exists, and will not change its mode.
        copy.open_up(&mut prepared).await?;
    }
    level.fill(walk, source, listing).await;
    // Finish even if the job has stopped, since `prepare` may have made the directory writable.
    copy.finish(job, &prepared, &own).await
}

impl<D: Destination> TreeLevel<D> {
    fn new<S: Source>(
        walk: &Walk<S, D>,
        source: &S,
        copy: Arc<DestDir<D>>,
        parent: Option<Arc<Self>>,
    ) -> Arc<Self> {
        walk.tops
            .get_or_init(|| (source.clone(), copy.dir.as_entry()));
        Arc::new(Self {
            source_id: source.metadata().id(),
            copy,
            parent,
        })
    }

    /// In a sync that deletes, lists the copy before its attributes are changed, if its mode allows
    /// that. It may turn out to be a directory that must be left alone.
    async fn list_early<S: Source>(
        &self,
        walk: &Walk<S, D>,
    ) -> Result<Option<DestListing<D::Entry>>> {
        if !walk.job.rules.delete || self.copy.was_unlistable() {
            return Ok(None);
        }
        self.list(walk).await.map(Some)
    }

    async fn list<S: Source>(&self, walk: &Walk<S, D>) -> Result<DestListing<D::Entry>> {
        if walk.job.rules.delete && self.copy.was_unlistable() {
            Box::pin(walk.search_unlocked(&self.copy)).await;
        }
        let found = self.copy.list(&walk.job).await?;
        delete::check_not_state_directory(walk, &self.copy, &found.extraneous).await?;
        Ok(found)
    }

    /// Copies the entries of `source`, and then deletes what it lacks. `listing` is the result of
    /// [`Self::list_early`].
    async fn fill<S: Source>(
        self: &Arc<Self>,
        walk: &Arc<Walk<S, D>>,
        mut source: SourceDir<S>,
        listing: Option<DestListing<D::Entry>>,
    ) {
        let job = &walk.job;
        let found = match listing {
            Some(found) => Ok(found),
            None => self.list(walk).await,
        };
        let mut found = match found {
            Ok(found) => found,
            Err(error) => return job.record(Err(error)),
        };
        if job.rules.is_sync && !job.rules.archive && !self.copy.dir.is_new() {
            S::ask_for_acls(&mut source.listing);
        }
        let mut children = Tasks::new();
        let mut names = NameSet::default();
        let (excludes, follows) = (&job.rules.excludes, job.rules.follow_symlinks);
        loop {
            let next = Listed::<S>::next(&mut source.listing, &self.copy.path, excludes, follows);
            let child = match job.next_unless_stopped(next).await {
                Some(Listed::Included { entry, .. }) => entry,
                Some(Listed::Excluded(name)) => {
                    self.spare(&mut found.extraneous, &name, true).await;
                    continue;
                }
                Some(Listed::Failed(error)) => {
                    source.is_complete = false;
                    walk.note_listing_failure(&error);
                    job.record(Err(error));
                    continue;
                }
                None => break,
            };
            self.spare(&mut found.extraneous, child.name(), false).await;
            let name = names.add(child.name());
            // A collision with an earlier variant of the name shows only once that variant is in
            // place, so wait for the running copies.
            while name.follows_variant && children.next().await.is_some() {}
            self.start(walk, child, name, &mut found, &mut children)
                .await;
            while children.reap(usize::MAX).await.is_some() {}
        }
        drop(source.listing);
        let extraneous = found.into_extraneous();
        if extraneous.is_empty() {
            names = NameSet::default();
        }
        while children.next().await.is_some() {}
        if source.is_complete && !job.is_stopped() {
            let deleted = delete::extraneous(walk, &source.entry, &names, &self.copy, extraneous);
            job.record(deleted.await);
        }
    }

    /// Takes the source's `name` out of those to delete, and its variants too if the destination
    /// may take them for the same name.
    async fn spare(&self, extraneous: &mut NameSet, name: &OsStr, is_excluded: bool) {
        if extraneous.is_empty() {
            return;
        }
        if extraneous.has(name) {
            // A pattern for directories may exclude the source's file and not the destination's.
            if !is_excluded {
                extraneous.remove(name);
            }
        } else if extraneous.has_variant(name) {
            let found = self.copy.dir.look_up(name).await;
            if !found.is_err_and(|error| error.kind() == ErrorKind::NotFound) {
                extraneous.remove_variants(name);
            }
        }
    }

    async fn start<S: Source>(
        self: &Arc<Self>,
        walk: &Arc<Walk<S, D>>,
        child: S,
        name: DestName,
        found: &mut DestListing<D::Entry>,
        children: &mut Tasks<()>,
    ) {
        let job = &walk.job;
        let own = *child.metadata();
        if !own.is_dir() && walk.pass == Pass::Delete {
            // The lookup shows whether the destination has the file under a name that it did not
            // list, which must not be deleted.
            if found.find_like(&name.text, &own).is_none() {
                job.record(Box::pin(self.copy.find(&name)).await.map(drop));
            }
            return;
        }
        if !own.is_dir() {
            let leftovers = found.leftovers.take(&name.text);
            if !name.follows_variant
                && leftovers.is_empty()
                && let Some((gid, changed)) = found.find_like(&name.text, &own)
                && existing::is_settled(job, &child, gid, changed)
            {
                return job.advance(|progress| progress.add_kept(&own));
            }
            let permit = job.reserve_file(own.size).await;
            let (walk, dir) = (walk.clone(), self.copy.clone());
            return children.spawn(async move {
                // The future is long, and spawning would copy it several times.
                let copied = Box::pin(leaf::copy(&walk, child, &dir, &name, leftovers)).await;
                walk.job.record(copied);
                drop(permit);
            });
        }
        let job = job.clone();
        let dir = self.copy.clone();
        let copy = directory(walk.clone(), child, dir, name, Some(self.clone()));
        match job.try_reserve_walker() {
            Some(permit) => children.spawn(async move {
                job.record(copy.await);
                drop(permit);
            }),
            // Wait for the copy, but still spawn it, so that the stack does not grow with the
            // depth.
            None => job.record(task::outcome(tokio::spawn(copy).await).await),
        }
    }

    /// Refuses to go down into `child` if the walk would never end.
    async fn check_descent(&self, job: &Job, child: &impl Source) -> Result<()> {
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
        check_distinct(job, child, &top.copy.dir, Cause::IntoItself).await
    }
}
