//! Deciding whether a sync can keep a file that is already in place, and correcting its attributes.

use std::cmp::Ordering;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::archive::{self, Present};
use super::job::Job;
use super::permissions::{self, Permissions};
use super::recorder::Recorder;
use super::side::{self, Destination, Inode, Reader, Source};
use crate::mount::SetAttributes;
use crate::task::Tasks;
use crate::{Metadata, Result};

/// What became of an existing file.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Outcome {
    Unchanged,
    /// It has the source's contents, and its attributes were corrected.
    Corrected,
    /// It must be replaced.
    Outdated,
}

/// Whether the regular file `source` needs nothing done to a copy that has its size, time and mode,
/// as far as that shows without a call. The copy has the group `gid` and the ctime `changed`.
///
/// What is known of the ACL without a call is trusted only to leave a mode as it is, never to widen
/// it.
pub(super) fn is_settled(job: &Job, source: &impl Source, gid: u32, changed: SystemTime) -> bool {
    let ours = source.metadata();
    // Setting an ACL changes the ctime. So the ACL is still the one that the copy's mode was made
    // for if the last change was the write that the copy has, or came well before the copy.
    let age = changed.duration_since(ours.changed);
    let has_old_acl = ours.changed == ours.modified || age.is_ok_and(|age| age > CLOCK_SKEW_MAX);
    let is_acl_harmless = permissions::is_private(ours)
        || source.has_plain_acl()
        || !source.is_listed_with_acl() && has_old_acl;
    !job.rules.archive
        && !job.rules.checksum
        && is_acl_harmless
        && ours.mode == Permissions::by_mode(*ours).mode_in_group(gid)
}

/// Whether `existing`, which is in `dir`, is a newer regular file that an update leaves alone.
pub(super) async fn is_newer<D: Destination>(
    job: &Job,
    source: &Metadata,
    dir: &D,
    existing: &Metadata,
) -> Result<bool> {
    Ok(job.rules.update
        && source.is_file()
        && existing.is_file()
        && job.rounding.compare(dir, existing, source).await? == Ordering::Greater)
}

/// Keeps `existing` if it has the contents of `source`, and corrects its attributes.
pub(super) async fn keep_if_current<D: Destination>(
    job: &Arc<Job>,
    source: &impl Source,
    dir: &D,
    existing: &D::Entry,
) -> Result<Outcome> {
    let ours = source.metadata();
    let theirs = existing.metadata();
    if (ours.file_type, ours.size) != (theirs.file_type, theirs.size) {
        return Ok(Outcome::Outdated);
    }
    let has_same_time = job.rounding.compare(dir, theirs, ours).await?.is_eq();
    if ours.is_symlink() {
        let target = async || Result::Ok(existing.target().await?.into_os_string());
        if !has_same_time || source.target().await?.into_os_string() != target().await? {
            return Ok(Outcome::Outdated);
        }
        return correct_symlink(job, ours, dir, existing).await;
    }
    // The existing file is the source itself, reached by another route.
    if has_same_time && (ours.inode, ours.changed) == (theirs.inode, theirs.changed) {
        return Ok(Outcome::Unchanged);
    }
    let is_current = if job.rules.checksum {
        let compared = job.unless_stopped(has_same_contents(job, source, existing));
        compared.await.unwrap_or(Ok(false))?
    } else {
        has_same_time
    };
    if !is_current {
        return Ok(Outcome::Outdated);
    }
    let has_same_mode = has_same_time && theirs.mode == ours.mode;
    if has_same_mode && is_settled(job, source, theirs.gid, theirs.changed) {
        return Ok(Outcome::Unchanged);
    }
    let permissions = Permissions::of(source).await?;
    if has_same_mode && !job.rules.archive && ours.mode == permissions.mode_in_group(theirs.gid) {
        return Ok(Outcome::Unchanged);
    }
    match correct(job, source, &permissions, dir, existing, has_same_time).await {
        Err(error) if !error.cause().is_lasting() => Ok(Outcome::Outdated),
        corrected => corrected,
    }
}

/// In an archive, gives a symlink the owner of its source.
pub(super) async fn correct_symlink<D: Destination>(
    job: &Job,
    source: &Metadata,
    dir: &D,
    link: &D::Entry,
) -> Result<Outcome> {
    let found = link.metadata();
    if job.rules.archive && (found.uid, found.gid) != (source.uid, source.gid) {
        let inode = Recorder::new(dir.inode(link).await?, found, job.rules.is_dry_run);
        archive::set_owner(job, &inode, source).await?;
        if inode.has_changed() {
            return Ok(Outcome::Corrected);
        }
    }
    Ok(Outcome::Unchanged)
}

/// Gives `file` the attributes of a copy of `source`. If that is refused, the file may be another
/// user's. It then counts as outdated if its time is wrong or too many users can read it, since a
/// new copy would be right.
async fn correct<D: Destination>(
    job: &Job,
    source: &impl Source,
    permissions: &Permissions,
    dir: &D,
    file: &D::Entry,
    has_same_time: bool,
) -> Result<Outcome> {
    let found = file.metadata();
    let inode = Recorder::new(dir.inode(file).await?, found, job.rules.is_dry_run);
    let grants = async { Ok(file.acl().await?.grants()) };
    let mode = if job.rules.archive {
        archive::apply(job, source, permissions, &inode, Present::Anything, grants).await?
    } else {
        permissions::derive_from_source(&job.refusals, &inode, found, permissions, grants).await?
    };
    let new_mode = Some(mode).filter(|&mode| mode != inode.now().mode);
    // Setting the times also puts the other changes on stable storage.
    let settings = if !has_same_time || inode.has_changed() {
        side::settings(new_mode, source.metadata())
    } else if new_mode.is_some() {
        SetAttributes::mode(mode)
    } else {
        return Ok(Outcome::Unchanged);
    };
    match inode.set(settings).await {
        Err(error) if error.cause().is_refusal() => {
            if !has_same_time || permissions::has_more_readers(inode.now().mode, mode) {
                return Ok(Outcome::Outdated);
            }
        }
        set => drop(set?),
    }
    permissions::warn_of_mode(&job.refusals, &inode, inode.now().mode, mode);
    Ok(if !has_same_time || inode.has_changed() {
        Outcome::Corrected
    } else {
        Outcome::Unchanged
    })
}

/// Reads both files, which have the same size, up to their first difference. NFS has no call for a
/// checksum. A copy that cannot be read counts as different.
async fn has_same_contents(
    job: &Arc<Job>,
    source: &impl Source,
    copy: &impl Source,
) -> Result<bool> {
    let differs_unless_lasting = |error: crate::Error| {
        if error.cause().is_lasting() {
            Err(error)
        } else {
            Ok(false)
        }
    };
    let ours = source.open().await?;
    let theirs = match copy.open().await {
        Ok(theirs) => theirs,
        Err(error) => return differs_unless_lasting(error),
    };
    let size = source.metadata().size;
    let mut pieces = Tasks::<Result<bool>>::new();
    let mut compared = Compared { job, bytes: 0 };
    for offset in (0..size).step_by(job.piece_bytes) {
        let len = (size - offset).min(job.piece_bytes as u64) as usize;
        let permit = job.reserve_bytes(2 * len).await;
        job.throttle(len).await;
        while let Some(is_same) = pieces.reap(usize::MAX).await {
            if !is_same? {
                return Ok(false);
            }
        }
        compared.add(len as u64);
        let (job, ours, theirs) = (job.clone(), ours.clone(), theirs.clone());
        pieces.spawn(async move {
            let _permit = permit;
            let (ours, theirs) = tokio::join!(
                ours.read_piece(offset, len, &job.pool),
                theirs.read_piece(offset, len, &job.pool)
            );
            let ours = ours?.0;
            theirs.map_or_else(differs_unless_lasting, |(theirs, _)| Ok(ours == theirs))
        });
    }
    while let Some(is_same) = pieces.next().await {
        if !is_same? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Bytes that count as kept while their file is being compared. Afterwards the file is counted as a
/// whole, as kept or as copied.
struct Compared<'a> {
    job: &'a Job,
    bytes: u64,
}

impl Compared<'_> {
    fn add(&mut self, len: u64) {
        self.bytes += len;
        self.job
            .advance(|progress| progress.bytes_kept = progress.bytes_kept.saturating_add(len));
    }
}

impl Drop for Compared<'_> {
    fn drop(&mut self) {
        self.job
            .advance(|progress| progress.bytes_kept -= self.bytes);
    }
}

/// How far the clocks of two machines are taken to differ at most, as Kerberos takes them to.
const CLOCK_SKEW_MAX: Duration = Duration::from_secs(5 * 60);
