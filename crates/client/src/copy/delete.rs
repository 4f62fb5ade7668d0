//! Deleting from the destination what the source lacks.
//!
//! A name is deleted only if the destination listed it before anything was copied into its
//! directory, the source's listing was complete and lacked it, and the source does not find it by a
//! lookup either. Nothing is deleted once any part of the source has proved unreadable. Each removal
//! takes one name in an open directory, and follows no symlink.
//!
//! Some things are spared, together with the directories that lead to them: excluded files, partial
//! files that a sync can resume, the state directory of a flitfs server, and mount points.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;

use tracing::warn;

use super::directory::DestDir;
use super::job::Job;
use super::names::NameSet;
use super::partial;
use super::permissions::OWNER_BITS;
use super::progress::ChangeKind;
use super::side::{self, Destination, Reader, Source};
use super::walk::Walk;
use crate::Result;
use crate::mount::SetAttributes;
use crate::task::{self, Tasks};

/// What has become of a file that was to be deleted.
enum Removal {
    Gone,
    /// It stays for the sake of this URL or path, which is its own or lies below it.
    Spared(String),
    /// It stays because of a failure that has been reported, or because the job has stopped.
    Failed,
}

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
    if side::is_stand_in(source.metadata()) {
        return Ok(());
    }
    if dir.has_found_unlisted_name() {
        warn!(
            "{}: nothing is deleted here, since it has a file under a name that it did not list",
            dir.dir.as_entry().subject()
        );
        return Ok(());
    }
    // A server may skip entries when others are removed during a listing, so go round again.
    let mut has_progressed = true;
    while has_progressed && !extraneous.is_empty() {
        has_progressed = false;
        let mut listing = dir.dir.as_entry().list().await?;
        let mut removals = Removals::new(&walk.job);
        while let Some(entry) = next::<D>(&walk.job, &mut listing).await {
            let entry = match entry {
                Ok(entry) => entry,
                Err(error) => {
                    walk.job.record(Err(error));
                    continue;
                }
            };
            if !extraneous.remove(entry.name()) || is_spared(&walk.job, dir, &entry) {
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
                    return Ok(Removal::Spared(entry.subject()));
                }
                remove(walk, dir, entry).await
            };
            removals.start(is_dir, removal).await;
        }
        removals.finish().await;
    }
    Ok(())
}

/// Fails if `dir`, in which a listing has found `names`, is the state directory of a server. A sync
/// that deletes must not touch any of it.
pub(super) async fn check_not_state_directory<S, D: Destination>(
    walk: &Walk<S, D>,
    dir: &DestDir<D>,
    names: &NameSet,
) -> Result<()> {
    if names.has(FORMAT_FILE.as_ref()) && Box::pin(is_state_directory(walk, dir)).await? {
        let why =
            "is the state directory of a flitfs server, so nothing is copied or deleted there";
        return Err(dir.dir.as_entry().error(io::Error::other(why).into()));
    }
    Ok(())
}

/// Removes `entry` from `dir`, for a file of another type to take its name. Returns whether it is
/// gone, or fails if something in it is spared.
pub(super) async fn make_way<S: Source, D: Destination>(
    walk: &Arc<Walk<S, D>>,
    dir: &Arc<DestDir<D>>,
    entry: &D::Entry,
) -> Result<bool> {
    match remove(walk.clone(), dir.clone(), entry.clone()).await? {
        Removal::Gone => Ok(true),
        Removal::Failed => Ok(false),
        Removal::Spared(subject) => {
            let why = format!("cannot be replaced, since {subject} is not to be deleted");
            Err(entry.error(io::Error::new(ErrorKind::AlreadyExists, why).into()))
        }
    }
}

/// Removes `entry` from `dir`, with all that it holds. The future is boxed because it is recursive.
fn remove<S: Source, D: Destination>(
    walk: Arc<Walk<S, D>>,
    dir: Arc<DestDir<D>>,
    entry: D::Entry,
) -> Pin<Box<dyn Future<Output = Result<Removal>> + Send>> {
    Box::pin(async move {
        let job = &walk.job;
        let name = entry.name();
        let is_dir = entry.metadata().is_dir();
        if is_spared(job, &dir, &entry) {
            let subject = entry.subject();
            if is_resumable(&entry) {
                warn!(
                    "{subject}: is a partial file of an earlier sync, and keeps its directory from \
                     being deleted; remove it unless a sync is still to resume it"
                );
            }
            return Ok(Removal::Spared(subject));
        }
        if !walk.may_delete(&entry).await {
            return Ok(Removal::Failed);
        }
        let removed = if is_dir {
            Box::pin(remove_tree(&walk, &dir, &entry)).await
        } else if job.rules.is_dry_run {
            Ok(Removal::Gone)
        } else {
            dir.dir.remove(&entry).await.map(|()| Removal::Gone)
        };
        match removed {
            Ok(Removal::Gone) => {
                job.advance(|progress| progress.deleted += 1);
                dir.itemize(job, ChangeKind::Delete, name, is_dir).await;
                Ok(Removal::Gone)
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Removal::Gone),
            removed => removed,
        }
    })
}

/// Whether the name and type of `entry` are enough to keep it.
fn is_spared<D: Destination>(job: &Job, dir: &DestDir<D>, entry: &D::Entry) -> bool {
    let (name, file) = (entry.name(), entry.metadata());
    job.rules.excludes.matches(&dir.path, name, file.is_dir())
        || file.is_dir() && name == STATE_DIRECTORY
        || is_resumable(entry)
}

fn is_resumable(entry: &impl Source) -> bool {
    entry.metadata().is_file() && partial::has_checkpoint(entry.name())
}

async fn remove_tree<S: Source, D: Destination>(
    walk: &Arc<Walk<S, D>>,
    parent: &DestDir<D>,
    entry: &D::Entry,
) -> Result<Removal> {
    let skipped = |what| {
        warn!("{}: is {what}, and is not deleted", entry.subject());
        Ok(Removal::Spared(entry.subject()))
    };
    let dir = parent.dir.open_dir(entry).await?;
    let dir = dir.cross(&walk.dest_exports).await?;
    let found = *dir.initial_metadata();
    if found.id() != entry.metadata().id()
        || found.device != parent.dir.initial_metadata().device
        || side::is_stand_in(&found)
        || entry.is_bind_mount().await
    {
        return skipped("a mount point");
    }
    let dir = Arc::new(parent.child(dir, entry.name())?);
    let is_locked = found.mode & OWNER_BITS != OWNER_BITS && !walk.job.rules.is_dry_run;
    if is_locked {
        dir.set_if_ours(SetAttributes::mode(found.mode | OWNER_BITS))
            .await?;
    }
    if is_locked && dir.was_unlistable() {
        walk.search_unlocked(&dir).await;
    }
    let removed = match is_state_directory(walk, &dir).await {
        Ok(true) => skipped("the state directory of a flitfs server"),
        Ok(false) => empty_and_remove(walk, parent, entry, &dir).await,
        Err(error) => Err(error),
    };
    if is_locked && !matches!(removed, Ok(Removal::Gone)) {
        dir.set_if_ours(SetAttributes::mode(found.mode)).await?;
    }
    removed
}

async fn empty_and_remove<S: Source, D: Destination>(
    walk: &Arc<Walk<S, D>>,
    parent: &DestDir<D>,
    entry: &D::Entry,
    dir: &Arc<DestDir<D>>,
) -> Result<Removal> {
    let job = &walk.job;
    let mut met = NameSet::default();
    loop {
        let mut listing = dir.dir.as_entry().list().await?;
        let mut removals = Removals::new(job);
        let mut has_progressed = false;
        while let Some(child) = next::<D>(job, &mut listing).await {
            match child {
                Ok(child) if met.insert(child.name()) => {
                    has_progressed = true;
                    let is_dir = child.metadata().is_dir();
                    let removal = remove(walk.clone(), dir.clone(), child);
                    removals.start(is_dir, removal).await;
                }
                Ok(_) => {}
                Err(error) => {
                    job.record(Err(error));
                    removals.note(Removal::Failed);
                }
            }
        }
        let contents = match removals.finish().await {
            Removal::Gone if job.is_stopped() => Removal::Failed,
            contents => contents,
        };
        if job.rules.is_dry_run {
            return Ok(contents);
        }
        if !matches!(contents, Removal::Gone) {
            return dir.dir.flush().await.map(|()| contents);
        }
        match parent.dir.remove_dir(entry).await {
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty && has_progressed => {}
            removed => return removed.map(|()| Removal::Gone),
        }
    }
}

/// The removals that are under way in one directory.
struct Removals<'a> {
    job: &'a Arc<Job>,
    tasks: Tasks<Removal>,
    /// The outcome of the first that has left its file, if any has.
    outcome: Removal,
}

impl<'a> Removals<'a> {
    fn new(job: &'a Arc<Job>) -> Self {
        Self {
            job,
            tasks: Tasks::new(),
            outcome: Removal::Gone,
        }
    }

    /// Runs `removal` beside the others if it can. It never waits for a permit: its caller may be
    /// the copy of a file that takes a directory's place, and such copies may hold them all.
    async fn start(
        &mut self,
        is_dir: bool,
        removal: impl Future<Output = Result<Removal>> + Send + 'static,
    ) {
        let job = self.job.clone();
        let permit = if is_dir {
            job.try_reserve_walker()
        } else {
            job.try_reserve_removal()
        };
        let has_permit = permit.is_some();
        let removal = async move {
            let outcome = removal.await.unwrap_or_else(|error| {
                job.record(Err(error));
                Removal::Failed
            });
            drop(permit);
            outcome
        };
        if has_permit {
            self.tasks.spawn(removal);
        } else {
            self.note(task::outcome(tokio::spawn(removal).await).await);
        }
        while let Some(outcome) = self.tasks.reap(usize::MAX).await {
            self.note(outcome);
        }
    }

    fn note(&mut self, outcome: Removal) {
        if matches!(self.outcome, Removal::Gone) {
            self.outcome = outcome;
        }
    }

    async fn finish(mut self) -> Removal {
        while let Some(outcome) = self.tasks.next().await {
            self.note(outcome);
        }
        self.outcome
    }
}

/// The next entry that is still there. The listing ends when the job stops.
async fn next<D: Destination>(
    job: &Job,
    listing: &mut <D::Entry as Source>::Listing,
) -> Option<Result<D::Entry>> {
    loop {
        match job.next_unless_stopped(D::Entry::next(listing)).await? {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            entry => return Some(entry),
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
