//! The mode, owner and group of a copy.
//!
//! A copy opens its contents to nobody whom the source shuts out. It does not get the source's ACL
//! and may not get its group, so the source's mode can mean something else on the copy. It
//! therefore keeps only those bits for the group and for others that the source gives to everybody
//! whom they reach. The group bits also reach each user and group in the copy's own ACL, which it
//! may have inherited from its directory.
//!
//! Unless the job is a sync, what is already at the destination keeps its permissions, as with
//! cp(1), but for those who may not read the source.

use tracing::{debug, warn};

use super::job::Job;
use super::side::{self, Inode, Source};
use crate::acl::{ALL, Acl, EXECUTE, READ, Users};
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

    /// The group and other bits that give nobody more than this file does, on a file of the group
    /// `gid` whose ACL has entries for `named`.
    fn limit(&self, gid: u32, named: &[Users]) -> u32 {
        let rights = |users| self.acl.rights(&self.metadata, users);
        let group = rights(Users::Group(gid));
        let group = named.iter().fold(group, |all, &it| all & rights(it));
        group << 3 | rights(Users::OutsideGroup(gid))
    }

    /// Like [`Self::limit`], but with no limit on those who can already see all that it holds.
    fn limit_for_existing(&self, gid: u32, named: &[Users]) -> u32 {
        let needed = if self.metadata.is_dir() {
            READ | EXECUTE
        } else {
            READ
        };
        let lift = |rights: u32| {
            if rights & needed == needed {
                ALL
            } else {
                rights
            }
        };
        let limit = self.limit(gid, named);
        lift(limit >> 3) << 3 | lift(limit & ALL)
    }
}

/// Where the permissions of a copy come from.
#[derive(Clone, Copy)]
pub(super) struct Template<'a> {
    pub(super) source: &'a Permissions,
    /// The file that it replaces, if that one's permissions are to be kept.
    pub(super) replaced: Option<&'a Permissions>,
}

impl<'a> Template<'a> {
    /// For a copy that keeps nothing of what was in its place.
    pub(super) fn new(source: &'a Permissions) -> Self {
        Self {
            source,
            replaced: None,
        }
    }

    /// Gives `copy`, whose attributes are `found`, the right owner and group as far as it may, and
    /// returns the mode for it. `named` yields those in its ACL, and is awaited only if they matter.
    pub(super) async fn prepare(
        self,
        job: &Job,
        copy: &impl Inode,
        found: &Metadata,
        named: impl Future<Output = Result<Vec<Users>>>,
    ) -> Result<u32> {
        let (uid, gid) = self.owners(found);
        let mut now = change_owner(job, copy, *found, uid, gid).await?;
        if uid != now.uid && gid != now.gid {
            now = change_owner(job, copy, now, now.uid, gid).await?;
        }
        let mut mode = self.mode(now.gid, &[]);
        if mode != self.mode(now.gid, &[Users::Unknown]) {
            mode = self.mode(now.gid, &named.await?);
        }
        if self.replaced.is_none() && mode != self.source.metadata.mode {
            debug!(
                "{}: mode {mode:o} keeps out those whom its source does",
                copy.subject()
            );
        }
        let source = &self.source.metadata;
        Ok(mode & !unsafe_set_ids(source, found) & !unsafe_set_ids(source, &now))
    }

    /// The mode of a copy that has the group `gid`, and ACL entries for `named`.
    pub(super) fn mode(self, gid: u32, named: &[Users]) -> u32 {
        let source = self.source.metadata.mode;
        let Some(replaced) = self.replaced else {
            return source & (!SHARED_BITS | self.source.limit(gid, named));
        };
        let limit = replaced.limit(gid, named) & self.source.limit_for_existing(gid, named);
        replaced.metadata.mode & (source & SPECIAL_BITS | OWNER_BITS | limit)
    }

    /// The owner and group that a copy should have, given those that it was `found` with.
    fn owners(self, found: &Metadata) -> (u32, u32) {
        let Permissions { metadata, acl } = self.source;
        if let Some(replaced) = self.replaced {
            let Metadata { uid, gid, .. } = replaced.metadata;
            let may_read = acl.rights(metadata, Users::User(uid)) & READ != 0;
            return (if may_read { uid } else { found.uid }, gid);
        }
        // A server must not get to choose the group that a program runs as.
        let runs_as_group = metadata.is_file() && metadata.mode & SET_GID != 0;
        let group_matters = self.mode(metadata.gid, &[]) != self.mode(found.gid, &[]);
        if group_matters && !runs_as_group {
            (found.uid, metadata.gid)
        } else {
            (found.uid, found.gid)
        }
    }
}

/// The mode that an existing directory keeps when it receives the contents of `source`.
pub(super) fn existing_directory_mode(
    source: &Permissions,
    dir: &Metadata,
    named: &[Users],
) -> u32 {
    let mode = dir.mode & (!SHARED_BITS | source.limit_for_existing(dir.gid, named));
    // Linux ignores an ACL whose mask is empty, and would let in as others those whom it denies.
    if mode != dir.mode && mode & GROUP_BITS == 0 && !named.is_empty() {
        return mode & !SHARED_BITS;
    }
    mode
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
const SET_GID: u32 = 0o2000;
const SPECIAL_BITS: u32 = 0o7000;
pub(super) const OWNER_BITS: u32 = 0o700;
const GROUP_BITS: u32 = 0o070;
/// The bits for the group and for others.
pub(super) const SHARED_BITS: u32 = 0o077;
