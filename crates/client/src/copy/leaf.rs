//! Copying anything but a directory, with regard to what is in its place.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::sync::Arc;

use super::file;
use super::job::Job;
use super::partial::Leftovers;
use super::side::{self, Destination, Source};
use crate::{Cause, Metadata, Result};

pub(super) async fn copy<D: Destination>(
    job: &Arc<Job>,
    source: impl Source,
    dir: &D,
    name: &OsStr,
    leftovers: Leftovers<D::Entry>,
) -> Result<()> {
    let what = *source.found();
    if !what.is_file() && !what.is_symlink() {
        return Err(source.error(Cause::Special(what.file_type)));
    }
    let existing = find_replaceable(dir, name).await?;
    if job.is_sync
        && let Some(existing) = &existing
        && keep(&source, dir, existing).await?
    {
        job.advance(|progress| {
            let bytes = if what.is_file() { what.size } else { 0 };
            progress.bytes_kept = progress.bytes_kept.saturating_add(bytes);
            progress.files_kept += 1;
        });
        return leftovers.remove(dir).await;
    }
    if what.is_file() {
        return file::copy(job, source, dir, name, leftovers).await;
    }
    let target = source.target().await?;
    if let Some(replaced) = existing.filter(|existing| existing.found().is_file()) {
        check_spares_target(source, replaced.found()).await?;
    }
    let temporary = job.temporary_name(name);
    dir.symlink(name, temporary, &target, &what).await?;
    job.advance(|progress| progress.files += 1);
    leftovers.remove(dir).await
}

/// What has the name. A rename would replace a device or pipe too, which some program relies on.
async fn find_replaceable<D: Destination>(dir: &D, name: &OsStr) -> Result<Option<D::Entry>> {
    if dir.is_new() {
        return Ok(None);
    }
    match dir.look_up(name).await {
        Ok(entry) if entry.found().is_file() || entry.found().is_symlink() => Ok(Some(entry)),
        Ok(entry) => Err(entry.error(Cause::NotRegular(entry.found().file_type))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

/// Whether `existing` can stand as the copy of `source`. If so, it is given the right mode.
async fn keep<D: Destination>(source: &impl Source, dir: &D, existing: &D::Entry) -> Result<bool> {
    let (ours, theirs) = (source.found(), existing.found());
    let facts = |file: &Metadata| (file.file_type, file.size, file.modified);
    if facts(ours) != facts(theirs) {
        return Ok(false);
    }
    if ours.is_symlink() {
        return Ok(source.target().await?.as_os_str() == existing.target().await?.as_os_str());
    }
    let mode = side::mode_for(ours, theirs);
    // It may be the source itself, by another route.
    if theirs.mode == mode || theirs.mode == ours.mode {
        return Ok(true);
    }
    match dir.set_mode(existing, mode).await {
        Err(error) if error.cause().is_lasting() => Err(error),
        set => Ok(set.is_ok()),
    }
}

/// Refuses to put `link` in the place of the file that it leads to, which would leave neither.
/// The inode number alone decides, since the two sides may be two routes to that file.
async fn check_spares_target(link: impl Source, replaced: &Metadata) -> Result<()> {
    match link.follow().await {
        Ok(target) if target.found().inode == replaced.inode => {
            Err(target.error(Cause::OntoItself))
        }
        Err(error) if error.cause().is_lasting() => Err(error),
        _ => Ok(()),
    }
}
