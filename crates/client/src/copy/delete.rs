//! Deleting from the destination what the source lacks.
//!
//! A name is deleted only if the destination listed it before anything was copied into its
//! directory, the source's listing was complete and lacked it, and the source does not find it by a
//! lookup either. Each removal takes one name in an open directory, and follows no symlink.
//!
//! Some things are spared, together with the directories that lead to them: excluded files, partial
//! files that a sync can resume, the state directory of a flitfs server, and mount points.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::pin::Pin;
use std::sync::Arc;

use tracing::warn;

use super::directory::DestDir;
use super::job::Job;
use super::names::NameSet;
use super::partial;
use super::permissions::OWNER_BITS;
use super::progress::ChangeKind;
use super::side::{Destination, Reader, Source};
use super::walk::Walk;
use crate::mount::SetAttributes;
use crate::task::{self, Tasks};
use crate::{Metadata, Result};

/// Deletes the entries of `dir` that are among `extraneous`, unless the directory `source` has
/// them. `source_names` is all that its listing gave.
pub(super) async fn extraneous<S: Source, D: Destination>(
    walk: &Arc<Walk<S, D>>,
    source: &S,
    source_names: &NameSet,
    dir: &Arc<DestDir<D>>,
    mut extraneous: NameSet,
) -> Result<()> {
    if extraneous.is_empty() {
        return Ok(());
    }
    let skipped = |why| {
        let error = dir.dir.as_entry().error(ErrorKind::Other.into());
        warn!("{}: nothing is deleted here, since {why}", error.subject());
        Ok(())
    };
    if is_stand_in(source.metadata()) {
        return skipped("the server hides what its source holds, as it does for a mount point");
    }
    if dir.has_found_unlisted_name() {
        return skipped("it has a file under a name that it did not list");
    }
    if extraneous.has(FORMAT_FILE.as_ref()) && is_state_directory(walk, dir).await? {
        return skipped("it is the state directory of a flitfs server");
    }
    // A server may skip entries when others are removed during a listing, so go round again.
    let mut has_progressed = true;
    while has_progressed && !extraneous.is_empty() {
        has_progressed = false;
        let mut listing = dir.dir.as_entry().list().await?;
        let mut removals = Removals::new(&walk.job);
        while let Some(entry) = next::<D>(&walk.job, &mut listing).await {
            let Some(entry) = entry.filter(|entry| extraneous.remove(entry.name())) else {
                continue;
            };
            if is_spared(&walk.job, dir, &entry) {
                continue;
            }
            has_progressed = true;
            // A source that ignores case would find this name under its listed variant.
            let source = (!source_names.has_variant(entry.name())).then(|| source.clone());
            let is_dir = entry.metadata().is_dir();
            let (walk, dir) = (walk.clone(), dir.clone());
            let removal = async move {
                if let Some(source) = source
                    && has_name(&walk.job, &source, &dir, entry.name()).await?
                {
                    return Ok(false);
                }
                remove(walk, dir, entry).await
            };
            removals.start(is_dir, removal).await;
        }
        removals.finish().await;
    }
    Ok(())
}

/// Removes `entry` from `dir`, with all that it holds. Returns false if anything is spared or
/// fails. The future is boxed because it is recursive.
pub(super) fn remove<S: Source, D: Destination>(
    walk: Arc<Walk<S, D>>,
    dir: Arc<DestDir<D>>,
    entry: D::Entry,
) -> Pin<Box<dyn Future<Output = Result<bool>> + Send>> {
    Box::pin(async move {
        let job = &walk.job;
        let name = entry.name();
        let is_dir = entry.metadata().is_dir();
        if is_spared(job, &dir, &entry) || !walk.may_delete().await {
            return Ok(false);
        }
        let removed = if is_dir {
            remove_tree(&walk, &dir, &entry).await
        } else if job.rules.is_dry_run {
            Ok(true)
        } else {
            dir.dir.remove(&entry).await.map(|()| true)
        };
        match removed {
            Ok(true) => {
                job.advance(|progress| progress.deleted += 1);
                dir.itemize(job, ChangeKind::Delete, name, is_dir).await;
                Ok(true)
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(true),
            removed => removed,
        }
    })
}

/// Whether the name and type of `entry` are enough to keep it.
fn is_spared<D: Destination>(job: &Job, dir: &DestDir<D>, entry: &D::Entry) -> bool {
    let (name, file) = (entry.name(), entry.metadata());
    job.rules.excludes.matches(&dir.path, name, file.is_dir())
        || file.is_dir() && name == STATE_DIRECTORY
        || file.is_file() && partial::has_checkpoint(name)
}

async fn remove_tree<S: Source, D: Destination>(
    walk: &Arc<Walk<S, D>>,
    parent: &DestDir<D>,
    entry: &D::Entry,
) -> Result<bool> {
    let skipped = |what| {
        let error = entry.error(ErrorKind::Other.into());
        warn!("{}: is {what}, and is not deleted", error.subject());
        Ok(false)
    };
    let dir = parent.dir.open_dir(entry).await?;
    let dir = dir.cross(&walk.dest_exports).await?;
    let found = *dir.initial_metadata();
    if found.id() != entry.metadata().id()
        || found.device != parent.dir.initial_metadata().device
        || is_stand_in(&found)
        || dir.is_bind_mount().await
    {
        return skipped("a mount point");
    }
    let dir = Arc::new(parent.child(dir, entry.name())?);
    if is_state_directory(walk, &dir).await? {
        return skipped("the state directory of a flitfs server");
    }
    let is_locked = found.mode & OWNER_BITS != OWNER_BITS && !walk.job.rules.is_dry_run;
    if is_locked {
        dir.set_if_ours(SetAttributes::mode(found.mode | OWNER_BITS))
            .await?;
    }
    let removed = empty_and_remove(walk, parent, entry, &dir).await;
    if is_locked && !matches!(removed, Ok(true)) {
        dir.set_if_ours(SetAttributes::mode(found.mode)).await?;
    }
    removed
}

async fn empty_and_remove<S: Source, D: Destination>(
    walk: &Arc<Walk<S, D>>,
    parent: &DestDir<D>,
    entry: &D::Entry,
    dir: &Arc<DestDir<D>>,
) -> Result<bool> {
    let job = &walk.job;
    let mut met = NameSet::default();
    loop {
        let mut listing = dir.dir.as_entry().list().await?;
        let mut removals = Removals::new(job);
        let mut has_progressed = false;
        while let Some(child) = next::<D>(job, &mut listing).await {
            match child {
                Some(child) if met.insert(child.name()) => {
                    has_progressed = true;
                    let is_dir = child.metadata().is_dir();
                    let removal = remove(walk.clone(), dir.clone(), child);
                    removals.start(is_dir, removal).await;
                }
                Some(_) => {}
                None => removals.is_complete = false,
            }
        }
        let is_empty = removals.finish().await && !job.is_stopped();
        if job.rules.is_dry_run {
            return Ok(is_empty);
        }
        if !is_empty {
            return dir.dir.flush().await.map(|()| false);
        }
        match parent.dir.remove_dir(entry).await {
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty && has_progressed => {}
            removed => return removed.map(|()| true),
        }
    }
}

/// The removals that are under way in one directory.
struct Removals<'a> {
    job: &'a Arc<Job>,
    tasks: Tasks<bool>,
    /// Whether all that have ended were successful.
    is_complete: bool,
}

impl<'a> Removals<'a> {
    fn new(job: &'a Arc<Job>) -> Self {
        Self {
            job,
            tasks: Tasks::new(),
            is_complete: true,
        }
    }

    /// Runs `removal` beside the others if it can. It never waits for a permit: its caller may be
    /// the copy of a file that takes a directory's place, and such copies may hold them all.
    async fn start(
        &mut self,
        is_dir: bool,
        removal: impl Future<Output = Result<bool>> + Send + 'static,
    ) {
        let job = self.job.clone();
        let permit = if is_dir {
            job.try_reserve_walker()
        } else {
            job.try_reserve_removal()
        };
        let has_permit = permit.is_some();
        let removal = async move {
            let removed = removal.await;
            let is_removed = matches!(removed, Ok(true));
            job.record(removed.map(drop));
            drop(permit);
            is_removed
        };
        if has_permit {
            self.tasks.spawn(removal);
        } else {
            self.is_complete &= task::outcome(tokio::spawn(removal).await).await;
        }
        while let Some(is_removed) = self.tasks.reap(usize::MAX).await {
            self.is_complete &= is_removed;
        }
    }

    async fn finish(mut self) -> bool {
        while let Some(is_removed) = self.tasks.next().await {
            self.is_complete &= is_removed;
        }
        self.is_complete
    }
}

/// The next entry, which is `None` if it cannot be read. The listing ends when the job stops.
async fn next<D: Destination>(
    job: &Job,
    listing: &mut <D::Entry as Source>::Listing,
) -> Option<Option<D::Entry>> {
    loop {
        match job.unless_stopped(D::Entry::next(listing)).await.ok()?? {
            Ok(entry) => return Some(Some(entry)),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => {
                job.record(Err(error));
                return Some(None);
            }
        }
    }
}

/// Whether `source` has a file that belongs in `dir` under `name`. A listing may miss a file that
/// is renamed meanwhile.
async fn has_name<D: Destination>(
    job: &Job,
    source: &impl Source,
    dir: &DestDir<D>,
    name: &OsStr,
) -> Result<bool> {
    use ErrorKind::{InvalidFilename, NotFound};
    match source.child(name).await {
        Ok(found) => {
            let is_dir = found.metadata().is_dir();
            Ok(!job.rules.excludes.matches(&dir.path, name, is_dir))
        }
        Err(error) if matches!(error.kind(), NotFound | InvalidFilename) => Ok(false),
        Err(error) => Err(error),
    }
}

/// Whether this is a directory that a flitfs server makes up, in place of a mount point that it
/// does not export or on the way to an export.
fn is_stand_in(dir: &Metadata) -> bool {
    (dir.mode, dir.links, dir.size) == (0o555, 2, 0)
        && dir.modified == dir.changed
        && dir.accessed == dir.changed
}

async fn is_state_directory<S, D: Destination>(
    walk: &Walk<S, D>,
    dir: &DestDir<D>,
) -> Result<bool> {
    let start = async {
        let format = dir.dir.look_up(FORMAT_FILE.as_ref()).await?;
        if !format.metadata().is_file() {
            return Result::<_>::Ok(false);
        }
        let reader = format.open().await?;
        let start = reader.read_piece(0, FORMAT_START.len(), &walk.job.pool);
        Ok(start.await?.0 == FORMAT_START)
    };
    match start.await {
        Err(error) if !error.cause().is_lasting() => Ok(false),
        is_state => is_state,
    }
}

/// The name of a state directory at the top of an export. A server hides it from its clients.
const STATE_DIRECTORY: &str = ".flitfs";
/// The file that marks a state directory of any name, and how it starts.
const FORMAT_FILE: &str = "format";
const FORMAT_START: &[u8] = b"flitfs state ";
