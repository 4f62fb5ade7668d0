//! Copying anything but a directory: deciding whether to keep, replace or refuse the file that
//! already has its name.

use std::sync::Arc;

use super::directory::DestDir;
use super::file;
use super::job::Job;
use super::names::DestName;
use super::partial::Leftovers;
use super::permissions::{self, OWNER_BITS, Permissions};
use super::side::{Destination, Inode, Source};
use crate::mount::SetAttributes;
use crate::{Cause, Metadata, Result};

pub(super) async fn copy<D: Destination>(
    job: &Arc<Job>,
    source: impl Source,
    into: &DestDir<D>,
    name: &DestName,
    leftovers: Leftovers<D::Entry>,
) -> Result<()> {
    let source_metadata = *source.metadata();
    let dir = &into.dir;
    if !source_metadata.is_file() && !source_metadata.is_symlink() {
        return Err(source.error(Cause::Special(source_metadata.file_type)));
    }
    let existing = into.find(name).await?;
    let name = &name.text;
    // The final rename would also replace a device or pipe, on which some program may rely.
    if let Some(other) = &existing
        && !other.metadata().is_file()
        && !other.metadata().is_symlink()
    {
        return Err(other.error(Cause::NotRegular(other.metadata().file_type)));
    }
    if job.is_sync
        && let Some(existing) = &existing
        && keep_if_current(job, &source, dir, existing).await?
    {
        job.advance(|progress| {
            let bytes = if source_metadata.is_file() {
                source_metadata.size
            } else {
                0
            };
            progress.bytes_kept = progress.bytes_kept.saturating_add(bytes);
            progress.files_kept += 1;
        });
        return leftovers.remove(dir).await;
    }
    let replaced = existing.filter(|existing| existing.metadata().is_file());
    if source_metadata.is_file() {
        let replaced = match replaced {
            Some(replaced) if !job.is_sync => {
                Some(permissions_to_keep(job, &source_metadata, dir, &replaced).await?)
            }
            _ => None,
        };
        return file::copy(job, source, into, name, replaced, leftovers).await;
    }
    let target = source.target().await?;
    if let Some(replaced) = replaced {
        check_spares_target(source, replaced.metadata()).await?;
    }
    let temporary = job.temporary_name(name);
    dir.symlink(name, temporary, &target, &source_metadata)
        .await?;
    job.advance(|progress| progress.files += 1);
    leftovers.remove(dir).await
}

/// The permissions that a copy of `source` takes over from the file that it replaces. A rename
/// would replace a write-protected file too, so that is refused here, as cp(1) does.
async fn permissions_to_keep<D: Destination>(
    job: &Job,
    source: &Metadata,
    dir: &D,
    replaced: &D::Entry,
) -> Result<Permissions> {
    let (permissions, may_write) = tokio::join!(Permissions::of(replaced), dir.may_write(replaced));
    let mut permissions = permissions?;
    if !may_write? {
        if !job.force {
            return Err(replaced.error(Cause::WriteProtected));
        }
        let mode = &mut permissions.metadata.mode;
        *mode = *mode & !OWNER_BITS | source.mode & OWNER_BITS;
    }
    Ok(permissions)
}

/// Whether `existing` is already an up-to-date copy of `source`. If so, its mode is corrected.
async fn keep_if_current<D: Destination>(
    job: &Job,
    source: &impl Source,
    dir: &D,
    existing: &D::Entry,
) -> Result<bool> {
    let ours = source.metadata();
    let theirs = existing.metadata();
    let facts = |file: &Metadata| (file.file_type, file.size, file.modified);
    if facts(ours) != facts(theirs) {
        return Ok(false);
    }
    if ours.is_symlink() {
        return Ok(source.target().await?.as_os_str() == existing.target().await?.as_os_str());
    }
    // The existing file is the source itself, reached by another route.
    if (ours.inode, ours.changed) == (theirs.inode, theirs.changed) {
        return Ok(true);
    }
    let is_right = |source: &Permissions| {
        theirs.mode == ours.mode && theirs.mode == source.mode_in_group(theirs.gid)
    };
    // If the listing showed a plain ACL and the mode is right, save the call that reads the ACL. A
    // listing is trusted only to leave a mode as it is, never to widen it.
    if source.has_plain_acl() && is_right(&Permissions::by_mode(*ours)) {
        return Ok(true);
    }
    let source = Permissions::of(source).await?;
    if is_right(&source) {
        return Ok(true);
    }
    match correct_mode(job, &source, dir, existing).await {
        Err(error) if !error.cause().is_lasting() => Ok(false),
        corrected => corrected,
    }
}

/// Gives `file` the mode of a copy of `source`. Returns false if that is refused and too many users
/// can read the file. It may be another user's, and a new copy would then get the right mode.
async fn correct_mode<D: Destination>(
    job: &Job,
    source: &Permissions,
    dir: &D,
    file: &D::Entry,
) -> Result<bool> {
    let found = file.metadata();
    let inode = dir.inode(file).await?;
    let grants = async { Ok(file.acl().await?.grants()) };
    let mode =
        permissions::derive_from_source(&job.refusals, &inode, found, source, grants).await?;
    if mode == found.mode {
        return Ok(true);
    }
    let actual = match inode.set(SetAttributes::mode(mode)).await {
        Err(error) if error.cause().is_refusal() => {
            if permissions::has_more_readers(found.mode, mode) {
                return Ok(false);
            }
            found.mode
        }
        set => set?.map_or(mode, |after| after.mode),
    };
    permissions::warn_of_mode(&job.refusals, &inode, actual, mode);
    Ok(true)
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
