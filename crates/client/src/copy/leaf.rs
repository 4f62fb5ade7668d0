//! Copying anything but a directory: deciding whether to keep, replace or refuse the file that
//! already has its name.

use std::ffi::OsStr;
use std::sync::Arc;

use super::directory::DestDir;
use super::existing::{self, Outcome};
use super::job::Job;
use super::links::FirstCopy;
use super::names::DestName;
use super::partial::Leftovers;
use super::permissions::{OWNER_BITS, Permissions};
use super::progress::{self, ChangeKind};
use super::side::{Destination, Reader, Source};
use super::walk::Walk;
use super::{archive, delete, file};
use crate::{Cause, Metadata, Result};

pub(super) async fn copy<S: Source, D: Destination>(
    walk: &Arc<Walk<S, D>>,
    source: S,
    into: &Arc<DestDir<D>>,
    name: &DestName,
    leftovers: Leftovers<D::Entry>,
) -> Result<()> {
    let job = &walk.job;
    let own = *source.metadata();
    if !own.is_file() && !own.is_symlink() {
        return Err(source.error(Cause::Special(own.file_type)));
    }
    let mut existing = into.find(name).await?;
    // The final rename would also replace a device or pipe, on which some program may rely.
    let is_other = |it: &mut D::Entry| !it.metadata().is_file() && !it.metadata().is_symlink();
    if let Some(other) = existing.take_if(is_other)
        && !Box::pin(make_way(walk, &source, into, &other)).await?
    {
        return Err(other.error(Cause::NotRegular(other.metadata().file_type)));
    }
    if let Some(existing) = &existing
        && existing::is_newer(job, &own, &into.dir, existing.metadata()).await?
    {
        job.advance(|progress| progress.add_kept(&own));
        return Ok(());
    }
    let leaf = Leaf {
        job,
        into,
        name: &name.text,
        existing,
    };
    if job.rules.archive && own.links > 1 {
        Box::pin(leaf.link_or_copy(walk, source, leftovers)).await
    } else {
        leaf.keep_or_copy(source, leftovers).await.map(drop)
    }
}

/// In a sync that deletes, removes the file of another type that is where `source` is to go.
/// Returns whether it is gone.
async fn make_way<S: Source, D: Destination>(
    walk: &Arc<Walk<S, D>>,
    source: &S,
    into: &Arc<DestDir<D>>,
    other: &D::Entry,
) -> Result<bool> {
    if !walk.job.rules.delete || walk.tops.get().is_none() {
        return Ok(false);
    }
    // Nothing is deleted for the sake of a file that cannot be read.
    if source.metadata().is_file() {
        let reader = source.open().await?;
        reader.read_piece(0, 1, &walk.job.pool).await?;
    }
    delete::make_way(walk, into, other).await
}

/// A name in the destination, and the regular file or symlink that has it now.
struct Leaf<'a, D: Destination> {
    job: &'a Arc<Job>,
    into: &'a DestDir<D>,
    name: &'a OsStr,
    existing: Option<D::Entry>,
}

/// What has the name in the end.
#[derive(Eq, PartialEq)]
enum Placed {
    Existing,
    New,
    /// The job has stopped.
    Nothing,
}

impl<D: Destination> Leaf<'_, D> {
    async fn keep_or_copy(
        &self,
        source: impl Source,
        leftovers: Leftovers<D::Entry>,
    ) -> Result<Placed> {
        let Self {
            job, into, name, ..
        } = *self;
        let own = *source.metadata();
        if job.rules.is_sync
            && let Some(existing) = &self.existing
        {
            let outcome = Box::pin(existing::keep_if_current(job, &source, &into.dir, existing));
            let outcome = outcome.await?;
            if outcome == Outcome::Corrected {
                into.itemize(job, ChangeKind::Attributes, name, false).await;
            }
            if outcome != Outcome::Outdated {
                job.advance(|progress| progress.add_kept(&own));
                leftovers.remove(&into.dir).await?;
                return Ok(Placed::Existing);
            }
        }
        let replaced = self.check_replaceable(&source).await?;
        if job.is_stopped() {
            return Ok(Placed::Nothing);
        } else if job.rules.is_dry_run {
            job.advance(|progress| progress.add_planned(&own));
        } else if own.is_symlink() {
            Box::pin(self.copy_symlink(&source)).await?;
            leftovers.remove(&into.dir).await?;
        } else if !file::copy(job, source, into, name, replaced, leftovers).await? {
            return Ok(Placed::Nothing);
        }
        self.itemize().await;
        Ok(Placed::New)
    }

    /// Makes the name a hard link to the first copy of `source`, or else makes that first copy.
    async fn link_or_copy<S: Source>(
        &self,
        walk: &Walk<S, D>,
        source: S,
        leftovers: Leftovers<D::Entry>,
    ) -> Result<()> {
        let job = self.job;
        let dir = &self.into.dir;
        let own = *source.metadata();
        let mut first = walk.links.lock(&own, job.rules.follow_symlinks).await;
        if let Some(first) = &*first {
            match self.link(&source, first).await {
                Ok(()) => return leftovers.remove(dir).await,
                Err(error) if error.cause().is_lasting() => return Err(error),
                Err(error) => {
                    // A file that cannot be copied either is reported for that alone.
                    self.keep_or_copy(source, leftovers).await?;
                    let subject = error.subject().to_owned();
                    return Err(archive::not_kept(subject, "its hard link", error));
                }
            }
        }
        let in_place = |copy: &D::Entry| FirstCopy::InPlace(copy.metadata().id(), D::link_to(copy));
        *first = match self.keep_or_copy(source, leftovers).await? {
            Placed::Existing => self.existing.as_ref().map(in_place),
            Placed::New if job.rules.is_dry_run => Some(FirstCopy::Planned),
            Placed::New => Some(in_place(&dir.look_up(self.name).await?)),
            Placed::Nothing => None,
        };
        Ok(())
    }

    async fn link(&self, source: &impl Source, first: &FirstCopy<D::Link>) -> Result<()> {
        let job = self.job;
        let own = source.metadata();
        let existing = self.existing.as_ref().map(|it| it.metadata().id());
        if matches!(first, FirstCopy::InPlace(id, _) if existing == Some(*id)) {
            job.advance(|progress| progress.add_kept(own));
            return Ok(());
        }
        self.check_replaceable(source).await?;
        if let FirstCopy::InPlace(_, link) = first
            && !job.rules.is_dry_run
        {
            let temporary = job.temporary_name(self.name);
            self.into.dir.hard_link(link, self.name, temporary).await?;
        }
        job.advance(|progress| {
            progress.bytes_kept = progress
                .bytes_kept
                .saturating_add(progress::data_bytes(own));
            progress.files += 1;
        });
        self.itemize().await;
        Ok(())
    }

    async fn copy_symlink(&self, source: &impl Source) -> Result<()> {
        let Self {
            job, into, name, ..
        } = *self;
        let own = source.metadata();
        let target = source.target().await?;
        let temporary = job.temporary_name(name);
        into.dir.symlink(name, temporary, &target, own).await?;
        if job.rules.archive {
            let link = into.dir.look_up(name).await?;
            existing::correct_symlink(job, own, &into.dir, &link).await?;
        }
        job.advance(|progress| progress.files += 1);
        Ok(())
    }

    /// Fails if `source` must not replace the existing file. Returns the permissions that its copy
    /// takes over from that file, if any.
    async fn check_replaceable(&self, source: &impl Source) -> Result<Option<Permissions>> {
        let rules = &self.job.rules;
        let Some(replaced) = self.existing.as_ref().filter(|it| it.metadata().is_file()) else {
            return Ok(None);
        };
        if source.metadata().is_symlink() {
            Box::pin(check_spares_target(source.clone(), replaced.metadata())).await?;
        } else if !rules.is_sync {
            let mode = source.metadata().mode;
            let kept = permissions_to_keep(self.job, mode, &self.into.dir, replaced);
            return Ok(Some(Box::pin(kept).await?).filter(|_| !rules.archive));
        }
        Ok(None)
    }

    async fn itemize(&self) {
        let kind = match self.existing {
            Some(_) => ChangeKind::Update,
            None => ChangeKind::Create,
        };
        self.into.itemize(self.job, kind, self.name, false).await;
    }
}

/// The permissions that a copy of a file with this `mode` takes over from the file that it
/// replaces. A rename would replace a write-protected file too, so that is refused here, as cp(1)
/// does.
pub(super) async fn permissions_to_keep<D: Destination>(
    job: &Job,
    mode: u32,
    dir: &D,
    replaced: &D::Entry,
) -> Result<Permissions> {
    let (permissions, may_write) = tokio::join!(Permissions::of(replaced), dir.may_write(replaced));
    let mut permissions = permissions?;
    if !may_write? {
        if !job.rules.force {
            return Err(replaced.error(Cause::WriteProtected));
        }
        let kept = &mut permissions.metadata.mode;
        *kept = *kept & !OWNER_BITS | mode & OWNER_BITS;
    }
    Ok(permissions)
}

/// Refuses to replace a file with a symlink to that same file, which would lose the data. Only
/// inode numbers are compared, since the two sides may reach one file system by two routes.
async fn check_spares_target(link: impl Source, replaced: &Metadata) -> Result<()> {
    match link.follow().await {
        Ok(target) if target.metadata().inode == replaced.inode => {
            Err(target.error(Cause::OntoItself))
        }
        Err(error) if error.cause().is_lasting() => Err(error),
        _ => Ok(()),
    }
}
