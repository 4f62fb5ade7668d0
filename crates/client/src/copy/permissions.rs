//! The mode, owner and group of a copy.
//!
//! A copy gives no access to anyone whom the source denies it. The copy may not get the source's
//! ACL or its group, and may inherit an ACL from its directory. So the source's mode can
//! mean something else on the copy, and is narrowed twice: first to what it grants without the
//! source's ACL, and then so that users who cannot read the source gain nothing. A file that
//! everybody can read thus keeps its mode, with the group and ACL that its directory gives it.
//!
//! Except in a sync, a file that is already at the destination keeps its permissions, as with
//! cp(1). Only users who cannot read the source lose theirs.

use std::collections::HashSet;
use std::sync::Once;

use parking_lot::Mutex;
use rustix::process::{getegid, geteuid, getgroups};
use tracing::{debug, warn};

use super::side::{self, Inode, Source};
use crate::acl::{ALL, Acl, EXECUTE, Grant, Grants, READ, Users};
use crate::mount::SetAttributes;
use crate::{Metadata, Result};

/// All that decides who may use a file: its mode, owner, group and ACL.
#[derive(Clone, Debug)]
pub struct Permissions {
    pub(super) metadata: Metadata,
    pub(super) acl: Acl,
}

impl Permissions {
    pub(super) async fn of(file: &impl Source) -> Result<Self> {
        Self::with_metadata(file, *file.metadata()).await
    }

    pub(super) async fn with_metadata(file: &impl Source, metadata: Metadata) -> Result<Self> {
        if is_private(&metadata) {
            return Ok(Self::by_mode(metadata));
        }
        let acl = file.acl().await?;
        Ok(Self { metadata, acl })
    }

    /// The permissions of a file that has no ACL.
    pub(super) fn by_mode(metadata: Metadata) -> Self {
        let acl = Acl::default();
        Self { metadata, acl }
    }

    /// The widest mode that gives nobody more than this file does, without its ACL.
    pub(super) fn plain_mode(&self) -> u32 {
        let gid = self.metadata.gid;
        self.mode_on(gid, &[Grant::all(Users::Group(gid))])
    }

    /// The mode of a new copy that has the group `gid` and no ACL.
    pub(super) fn mode_in_group(&self, gid: u32) -> u32 {
        self.mode_under(gid, &[Grant::all(Users::Group(gid))])
    }

    /// The mode that a new copy can have whatever its group and ACL turn out to be.
    pub(super) fn mode_anywhere(&self) -> u32 {
        self.mode_under(Metadata::UNKNOWN_ID, &[Grant::ANYBODY])
    }

    /// Whether everybody can read the file, so that it puts no limit on the mode of a copy.
    pub(super) fn is_public(&self) -> bool {
        !self.limit(Metadata::UNKNOWN_ID, &[Grant::ANYBODY]) == 0
    }

    /// Like [`Self::mode_anywhere`], for a copy that takes the place of `replaced`.
    pub(super) fn mode_anywhere_over(&self, replaced: &Self) -> u32 {
        let gid = Metadata::UNKNOWN_ID;
        let grants = &[Grant::ANYBODY];
        replaced.mode_on(gid, grants) & self.limit(gid, grants)
    }

    /// The mode of a new copy of the group `gid`, whose group bits are the mask of `grants`.
    pub(super) fn mode_under(&self, gid: u32, grants: &[Grant]) -> u32 {
        self.plain_mode() & self.limit(gid, grants)
    }

    /// The widest mode that gives nobody more than this file does, on a file of the group `gid`
    /// whose group bits are the mask of `grants`.
    fn mode_on(&self, gid: u32, grants: &[Grant]) -> u32 {
        let named = grants.iter().map(|grant| grant.users).collect();
        let rights = |users| self.acl.rights_of_rest(&self.metadata, users, &named);
        self.metadata.mode & widest_mode(gid, grants, rights)
    }

    /// The mode bits allowed on a file that holds this file's contents, has the group `gid`, and
    /// whose group bits are the mask of `grants`. Users who cannot read this file get no more
    /// rights than they have on it. Users who can read it are not limited.
    fn limit(&self, gid: u32, grants: &[Grant]) -> u32 {
        let needed = if self.metadata.is_dir() {
            READ | EXECUTE
        } else {
            READ
        };
        let allowed = |users| match self.acl.rights(&self.metadata, users) {
            rights if rights & needed == needed => ALL,
            rights => rights,
        };
        widest_mode(gid, grants, allowed)
    }
}

/// All the mode bits that give no users more than they are `allowed`, on a file of the group `gid`
/// whose group bits are the mask of `grants`.
fn widest_mode(gid: u32, grants: &[Grant], allowed: impl Fn(Users) -> u32) -> u32 {
    let harmless = |grant: &Grant| allowed(grant.users) | !grant.rights;
    let mask = grants.iter().fold(ALL, |mask, it| mask & harmless(it));
    !SHARED_BITS | mask << 3 | allowed(Users::OutsideGroup(gid))
}

/// What the destination of a copy has refused so far.
pub(super) struct Refusals {
    /// These changes of owner are not tried again.
    chowns: Mutex<HashSet<Chown>>,
    /// Each kind of attribute that is not kept is warned of once.
    mode_warning: Once,
    times_warning: Once,
    pub(super) owner_warning: Once,
    pub(super) xattrs_warning: Once,
}

impl Default for Refusals {
    fn default() -> Self {
        Self {
            chowns: Mutex::default(),
            mode_warning: Once::new(),
            times_warning: Once::new(),
            owner_warning: Once::new(),
            xattrs_warning: Once::new(),
        }
    }
}

/// A file's owner, and the owner and group that it was to get.
type Chown = (u32, Option<u32>, Option<u32>);

/// Returns the mode for a `copy` that takes its permissions from `source` alone, and whose current
/// attributes are `found`. The copy is first given the source's group, if its mode would otherwise
/// be narrower.
///
/// `grants` yields the grants of the copy's ACL. Here and below, it is awaited only if they matter.
pub(super) async fn derive_from_source(
    refusals: &Refusals,
    copy: &impl Inode,
    found: &Metadata,
    source: &Permissions,
    grants: impl Future<Output = Result<Grants>>,
) -> Result<u32> {
    let own = &source.metadata;
    let mut now = *found;
    // A server must not get to choose the group that a program runs as.
    let runs_as_group = own.is_file() && own.mode & SET_GID != 0;
    if !runs_as_group && source.mode_in_group(own.gid) != source.mode_in_group(found.gid) {
        now = change_owner(refusals, copy, now, now.uid, own.gid).await?;
    }
    let mut mode = source.mode_under(now.gid, &[Grant::ANYBODY]);
    if mode != source.mode_in_group(now.gid) {
        mode = source.mode_under(now.gid, &grants.await?.in_group(now.gid));
    }
    if mode != own.mode {
        let subject = copy.subject();
        debug!("{subject}: mode {mode:o} keeps out those whom its source does");
    }
    Ok(mode & !unsafe_set_ids(own, found) & !unsafe_set_ids(own, &now))
}

/// Gives `copy`, whose attributes are `found`, the owner and group of the file that it replaces as
/// far as it may, and returns the mode that lets in nobody whom that file or the source shuts out.
pub(super) async fn derive_from_replaced(
    refusals: &Refusals,
    copy: &impl Inode,
    found: &Metadata,
    source: &Permissions,
    replaced: &Permissions,
    grants: impl Future<Output = Result<Grants>>,
) -> Result<u32> {
    let own = &source.metadata;
    let Metadata { uid, gid, .. } = replaced.metadata;
    let may_read = source.acl.rights(own, Users::User(uid)) & READ != 0;
    let uid = if may_read { uid } else { found.uid };
    let now = change_owner_or_group(refusals, copy, *found, uid, gid).await?;
    let special = own.mode & !unsafe_set_ids(own, found) & !unsafe_set_ids(own, &now);
    let kept = replaced.metadata.mode & (special | !SPECIAL_BITS);
    let mode_under =
        |grants: &[Grant]| kept & replaced.mode_on(now.gid, grants) & source.limit(now.gid, grants);
    let under_any_acl = mode_under(&[Grant::ANYBODY]);
    if under_any_acl == kept {
        return Ok(kept);
    }
    let mode = mode_under(&grants.await?.in_group(now.gid));
    // Linux ignores an ACL whose mask is empty, so the inherited entries would keep nobody out.
    if mode & GROUP_BITS == 0 {
        return Ok(under_any_acl);
    }
    Ok(mode)
}

/// The mode that an existing directory keeps when it receives the contents of `source`.
pub(super) async fn narrow_directory(
    dir: &Metadata,
    source: &Permissions,
    grants: impl Future<Output = Result<Grants>>,
) -> Result<u32> {
    if dir.mode & !source.limit(dir.gid, &[Grant::ANYBODY]) == 0 {
        return Ok(dir.mode);
    }
    let mode = dir.mode & source.limit(dir.gid, &grants.await?.in_group(dir.gid));
    // Linux ignores an ACL whose mask is empty, and would let in as others those whom it denies.
    if mode != dir.mode && mode & GROUP_BITS == 0 {
        return Ok(mode & !SHARED_BITS);
    }
    Ok(mode)
}

/// The final mode of a directory that cp has `made`, and that is to get `mode`. As with cp(1), it
/// keeps a set-group-ID bit that it has inherited. If a chmod would clear that bit, it goes without
/// the bits that the umask took from it.
pub(super) fn with_inherited_set_gid(mode: u32, made: &Metadata) -> u32 {
    let mode = mode | made.mode & SET_GID;
    if made.mode & SET_GID != 0 && made.mode & !mode == 0 && !is_own_group(made.gid) {
        return made.mode;
    }
    mode
}

/// Whether this process is in the group `gid`, or may act as if it were.
pub(super) fn is_own_group(gid: u32) -> bool {
    let groups = getgroups().unwrap_or_default().into_iter();
    geteuid().is_root() || groups.chain([getegid()]).any(|own| own.as_raw() == gid)
}

/// Like [`change_owner`], but if the owner is refused, the group alone is tried.
pub(super) async fn change_owner_or_group(
    refusals: &Refusals,
    file: &impl Inode,
    found: Metadata,
    uid: u32,
    gid: u32,
) -> Result<Metadata> {
    let now = change_owner(refusals, file, found, uid, gid).await?;
    if uid != now.uid && gid != now.gid {
        return change_owner(refusals, file, now, now.uid, gid).await;
    }
    Ok(now)
}

/// Tries to change the owner and group of a file, and returns its attributes after that.
async fn change_owner(
    refusals: &Refusals,
    file: &impl Inode,
    found: Metadata,
    uid: u32,
    gid: u32,
) -> Result<Metadata> {
    let change = |from, to| (from != to && to != Metadata::UNKNOWN_ID).then_some(to);
    let uid = change(found.uid, uid);
    let gid = change(found.gid, gid);
    let attempt = (found.uid, uid, gid);
    if uid.or(gid).is_none() || refusals.chowns.lock().contains(&attempt) {
        return Ok(found);
    }
    let owners = SetAttributes {
        uid,
        gid,
        ..SetAttributes::default()
    };
    match file.set(owners).await {
        // Some file systems report success and change nothing.
        Ok(Some(after)) => Ok(after),
        Ok(None) => file.stat().await,
        Err(error) if error.cause().is_lasting() => Err(error),
        Err(error) => {
            debug!("cannot change the owner or group: {error}");
            refusals.chowns.lock().insert(attempt);
            Ok(found)
        }
    }
}

/// Sets `mode` and the times of `source` as far as the file system allows, and warns of what it
/// does not. `ignored` is the file's [`ignored_mode`].
pub(super) async fn apply(
    refusals: &Refusals,
    file: &impl Inode,
    mode: u32,
    source: &Metadata,
    ignored: Option<u32>,
) -> Result<()> {
    let actual = match file.set(side::settings(Some(mode), source)).await {
        Err(error) if error.cause().is_refusal() => {
            ignore_refusal(file.set(SetAttributes::mode(mode)).await)?;
            apply_times(refusals, file, source).await?;
            file.stat().await?.mode
        }
        set => set?.map(|after| after.mode).or(ignored).unwrap_or(mode),
    };
    warn_of_mode(refusals, file, actual, mode);
    Ok(())
}

pub(super) async fn apply_times(
    refusals: &Refusals,
    file: &impl Inode,
    source: &Metadata,
) -> Result<()> {
    match file.set(side::settings(None, source)).await {
        Err(error) if error.cause().is_refusal() => {
            refusals.times_warning.call_once(|| {
                let subject = file.subject();
                warn!("{subject}: the destination refuses to set its times, and other files' may differ too");
            });
            Ok(())
        }
        set => set.map(drop),
    }
}

/// The actual mode of a file that was created for its owner alone, if the file system ignored that
/// request.
pub(super) fn ignored_mode(made: &Metadata) -> Option<u32> {
    (!is_private(made)).then_some(made.mode)
}

/// Warns of every file that more users can read than should, but only of the first file with any
/// other wrong mode.
pub(super) fn warn_of_mode(refusals: &Refusals, file: &impl Inode, actual: u32, wanted: u32) {
    let problem = || {
        let subject = file.subject();
        format!("{subject}: the destination gives it mode {actual:o} instead of {wanted:o}")
    };
    if has_more_readers(actual, wanted) {
        warn!("{}, so more users may be able to read it", problem());
    } else if (actual ^ wanted) & !SPECIAL_BITS != 0 {
        refusals
            .mode_warning
            .call_once(|| warn!("{}, and other files may differ too", problem()));
    }
}

pub(super) fn has_more_readers(actual: u32, wanted: u32) -> bool {
    actual & !wanted & (READ << 3 | READ) != 0
}

/// Treats a file system's refusal to set an attribute as success.
pub(super) fn ignore_refusal<T>(result: Result<T>) -> Result<()> {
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
pub(super) fn unsafe_set_ids(source: &Metadata, copy: &Metadata) -> u32 {
    let unless_same = |bit, source_id, copy_id| {
        let differs = source_id != copy_id || source_id == Metadata::UNKNOWN_ID;
        if source.is_file() && differs { bit } else { 0 }
    };
    unless_same(SET_UID, source.uid, copy.uid) | unless_same(SET_GID, source.gid, copy.gid)
}

const SET_UID: u32 = 0o4000;
pub(super) const SET_GID: u32 = 0o2000;
pub(super) const SPECIAL_BITS: u32 = 0o7000;
pub(super) const OWNER_BITS: u32 = 0o700;
const GROUP_BITS: u32 = 0o070;
/// The bits for the group and for others.
pub(super) const SHARED_BITS: u32 = 0o077;
