//! The mode, owner and group of a copy.
//!
//! A new copy gets its source's mode. As with cp(1) and rsync, its group and any inherited ACL are
//! those of the directory that it is put in. It does not get the source's ACL, so the mode loses
//! the bits that would let in somebody whom that ACL shuts out.
//!
//! Unless the job is a sync, what is already at the destination keeps its permissions, as with
//! cp(1), except that a class of users who may not read the source gets no more than it has there.

use tracing::{debug, warn};

use super::job::Job;
use super::side::{self, Inode, Source};
use crate::acl::{ALL, Acl, EXECUTE, Grant, READ, Users};
use crate::metadata::UNKNOWN_ID;
use crate::model::Settings;
use crate::{Metadata, Result};

/// All that decides who may use a file.
#[derive(Clone)]
pub(super) struct Permissions {
    pub(super) metadata: Metadata,
    pub(super) acl: Acl,
}

impl Permissions {
    pub(super) async fn of(file: &impl Source) -> Result<Self> {
        Self::with_metadata(file, *file.found()).await
    }

    pub(super) async fn with_metadata(file: &impl Source, metadata: Metadata) -> Result<Self> {
        if is_private(&metadata) {
            return Ok(Self::by_mode(metadata));
        }
        let acl = file.acl().await?;
        Ok(Self { metadata, acl })
    }

    /// Those of a file that has no ACL.
    pub(super) fn by_mode(metadata: Metadata) -> Self {
        let acl = Acl::default();
        Self { metadata, acl }
    }

    /// The widest mode that gives nobody more than this file does, without its ACL.
    pub(super) fn plain_mode(&self) -> u32 {
        let gid = self.metadata.gid;
        self.mode_on(gid, &[Grant::all(Users::Group(gid))])
    }

    /// The mode of a new copy of this file that has the owner and group of `copy`.
    pub(super) fn mode_for(&self, copy: &Metadata) -> u32 {
        self.plain_mode() & !unsafe_set_ids(&self.metadata, copy)
    }

    /// The mode that an existing directory keeps when it receives the contents of this one.
    pub(super) fn mode_for_existing(&self, dir: &Metadata) -> u32 {
        let mode = dir.mode & (!SHARED_BITS | self.limit_for_existing());
        // Linux ignores an ACL whose mask is empty, and would let in as others those whom it denies.
        if mode != dir.mode && mode & GROUP_BITS == 0 {
            return mode & !SHARED_BITS;
        }
        mode
    }

    /// The widest mode that gives nobody more than this file does, on a file of the group `gid`
    /// whose group bits are the mask of `grants`.
    fn mode_on(&self, gid: u32, grants: &[Grant]) -> u32 {
        let named = grants.iter().map(|grant| grant.users).collect();
        let rights = |users| self.acl.rights_of_rest(&self.metadata, users, &named);
        let harmless = |grant: &Grant| rights(grant.users) | !grant.rights;
        let mask = grants.iter().fold(ALL, |mask, it| mask & harmless(it));
        self.metadata.mode & (!SHARED_BITS | mask << 3 | rights(Users::OutsideGroup(gid)))
    }

    /// The bits for the group and for others that an existing file may keep when it gets these
    /// contents. A class that can already see them has no limit.
    fn limit_for_existing(&self) -> u32 {
        let needed = if self.metadata.is_dir() {
            READ | EXECUTE
        } else {
            READ
        };
        let mode = self.plain_mode();
        let shifts = [3, 0]
            .into_iter()
            .filter(|it| mode >> it & needed == needed);
        shifts.fold(mode & SHARED_BITS, |limit, shift| limit | ALL << shift)
    }
}

/// Gives `copy`, whose attributes are `found`, the owner and group of the file that it replaces as
/// far as it may, and returns the mode that lets in nobody whom that file shut out.
///
/// `dir_acl` yields the ACL of its directory, and is awaited only if it matters.
pub(super) async fn take_over<'a>(
    job: &Job,
    copy: &impl Inode,
    found: &Metadata,
    source: &Permissions,
    replaced: &Permissions,
    dir_acl: impl Future<Output = Result<&'a Acl>>,
) -> Result<u32> {
    let Metadata { uid, gid, .. } = replaced.metadata;
    let may_read = source.acl.rights(&source.metadata, Users::User(uid)) & READ != 0;
    let uid = if may_read { uid } else { found.uid };
    let mut now = change_owner(job, copy, *found, uid, gid).await?;
    if uid != now.uid && gid != now.gid {
        now = change_owner(job, copy, now, now.uid, gid).await?;
    }
    let special = source.mode_for(found) & source.mode_for(&now) & SPECIAL_BITS;
    let limit = special | OWNER_BITS | source.limit_for_existing();
    let under_any_acl = replaced.mode_on(now.gid, &[Grant::all(Users::Unknown)]) & limit;
    if under_any_acl == replaced.metadata.mode & limit {
        return Ok(under_any_acl);
    }
    let mode = replaced.mode_on(now.gid, &dir_acl.await?.inherited(now.gid)) & limit;
    // Linux ignores an ACL whose mask is empty, so the inherited entries would keep nobody out.
    Ok(if mode & GROUP_BITS == 0 {
        under_any_acl
    } else {
        mode
    })
}

/// Tries to change the owner and group of a file, and returns its attributes after that.
async fn change_owner(
    job: &Job,
    file: &impl Inode,
    found: Metadata,
    uid: u32,
    gid: u32,
) -> Result<Metadata> {
    let change = |from, to| (from != to && to != UNKNOWN_ID).then_some(to);
    let (uid, gid) = (change(found.uid, uid), change(found.gid, gid));
    let attempt = (found.uid, uid, gid);
    if uid.or(gid).is_none() || job.refused_chowns().contains(&attempt) {
        return Ok(found);
    }
    let owners = Settings {
        uid,
        gid,
        ..Settings::default()
    };
    match file.set(owners).await {
        // Some file systems report success and change nothing.
        Ok(Some(after)) => Ok(after),
        Ok(None) => file.stat().await,
        Err(error) if error.cause().is_lasting() => Err(error),
        Err(error) => {
            debug!("cannot change the owner or group: {error}");
            job.refused_chowns().insert(attempt);
            Ok(found)
        }
    }
}

/// Sets a mode and times as far as the file system takes them, and warns of what it does not.
/// `ignored` is the mode that the file got in place of the one it was made with, if so.
pub(super) async fn apply(
    job: &Job,
    file: &impl Inode,
    mode: u32,
    source: &Metadata,
    ignored: Option<u32>,
) -> Result<()> {
    let actual = match file.set(side::settings(Some(mode), source)).await {
        Err(error) if error.cause().is_refusal() => {
            or_refused(file.set(Settings::mode(mode)).await)?;
            apply_times(job, file, source).await?;
            file.stat().await?.mode
        }
        set => set?.map(|after| after.mode).or(ignored).unwrap_or(mode),
    };
    warn_of_mode(job, file, actual, mode);
    Ok(())
}

async fn apply_times(job: &Job, file: &impl Inode, source: &Metadata) -> Result<()> {
    match file.set(side::settings(None, source)).await {
        Err(error) if error.cause().is_refusal() => {
            job.times_warning.call_once(|| {
                let subject = file.subject();
                warn!("{subject}: the destination refuses to set its times, and other files' may differ too");
            });
            Ok(())
        }
        set => set.map(drop),
    }
}

/// The mode of a file that was made for its owner alone, if the file system did not heed that.
pub(super) fn ignored_mode(made: &Metadata) -> Option<u32> {
    (!is_private(made)).then_some(made.mode)
}

/// Names each file that more users can read than should, and the first with any other wrong mode.
pub(super) fn warn_of_mode(job: &Job, file: &impl Inode, actual: u32, wanted: u32) {
    let problem = || {
        let subject = file.subject();
        format!("{subject}: the destination gives it mode {actual:o} instead of {wanted:o}")
    };
    if has_more_readers(actual, wanted) {
        warn!("{}, so more users may be able to read it", problem());
    } else if (actual ^ wanted) & !SPECIAL_BITS != 0 {
        job.mode_warning
            .call_once(|| warn!("{}, and other files may differ too", problem()));
    }
}

pub(super) fn has_more_readers(actual: u32, wanted: u32) -> bool {
    actual & !wanted & (READ << 3 | READ) != 0
}

/// Takes a refusal for success.
pub(super) fn or_refused<T>(result: Result<T>) -> Result<()> {
    match result {
        Err(error) if error.cause().is_refusal() => Ok(()),
        result => result.map(drop),
    }
}

/// Whether the mode lets nobody in but the owner.
pub(super) fn is_private(file: &Metadata) -> bool {
    file.mode & SHARED_BITS == 0
}

/// The set-ID bits that would make a copy of a program run as somebody else than its source does.
fn unsafe_set_ids(source: &Metadata, copy: &Metadata) -> u32 {
    let unless_same = |bit, source_id, copy_id| {
        let differs = source_id != copy_id || source_id == UNKNOWN_ID;
        if source.is_file() && differs { bit } else { 0 }
    };
    unless_same(SET_UID, source.uid, copy.uid) | unless_same(SET_GID, source.gid, copy.gid)
}

const SET_UID: u32 = 0o4000;
pub(super) const SET_GID: u32 = 0o2000;
const SPECIAL_BITS: u32 = 0o7000;
pub(super) const OWNER_BITS: u32 = 0o700;
const GROUP_BITS: u32 = 0o070;
/// The bits for the group and for others.
pub(super) const SHARED_BITS: u32 = 0o077;
