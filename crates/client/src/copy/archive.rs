//! Giving a copy the owner, extended attributes and ACL of its source.
//!
//! An owner or group that the destination does not allow is counted, and warned of once. Anything
//! else that cannot be kept is a failure, though the file is still copied.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;

use tracing::warn;

use super::job::Job;
use super::permissions::{self, OWNER_BITS, Permissions, SHARED_BITS};
use super::recorder::Recorder;
use super::side::{Inode, Source};
use crate::acl::{Acl, Grants, StoredAcl};
use crate::mount::SetAttributes;
use crate::{Cause, Error, Metadata, Result, escape};

/// What a copy may have already.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Present {
    Nothing,
    InheritedAcl,
    Anything,
}

/// Gives `copy` the attributes of the regular file or directory `source`, but for its mode and
/// times. Returns the mode that it is to get.
///
/// `grants` yields the grants of the ACL that the copy has now, which count if that ACL stays.
pub(super) async fn apply(
    job: &Job,
    source: &impl Source,
    permissions: &Permissions,
    copy: &Recorder<impl Inode>,
    present: Present,
    grants: impl Future<Output = Result<Grants>>,
) -> Result<u32> {
    let own = &permissions.metadata;
    let original = source.inode().await?;
    let (xattrs, acl) = tokio::join!(
        copy_xattrs(job, &original, copy, present),
        original.stored_acl()
    );
    report(job, copy, "its extended attributes", xattrs)?;
    let acl = report(job, copy, "its ACL", acl)?.unwrap_or_default();

    // Another group must not get rights that were meant for the present one.
    let found = copy.now();
    let common_mode = found.mode & (own.mode | !SHARED_BITS);
    if found.gid != own.gid && common_mode != found.mode {
        permissions::ignore_refusal(copy.set(SetAttributes::mode(common_mode)).await)?;
    }
    set_owner(job, copy, own).await?;

    let has_same_meaning = copy.now().gid == own.gid
        || acl.ignores_group(own.mode)
        || own.mode & SHARED_BITS != 0 && permissions.is_public();
    if !acl.is_empty() {
        let set = if has_same_meaning {
            set_acl(copy, &acl, own, present).await
        } else {
            let why = io::Error::other("it would let in another group than the source's");
            Err(Error::new(copy.subject(), why))
        };
        if report(job, copy, "its ACL", set)?.is_some() {
            check_default_acl(job, copy, &acl).await?;
            if !copy.keeps_acl_mask() {
                let restored = Box::pin(restore_mask(job, copy, &acl, own)).await;
                report(job, copy, "the mask of its ACL", restored)?;
            }
            let now = copy.now();
            // Over NFSv4 these bits are as near as they can get, and a chmod might alter the ACL.
            let shared = if copy.keeps_acl_mask() { own } else { &now }.mode & SHARED_BITS;
            return Ok((own.mode & !SHARED_BITS | shared) & !permissions::unsafe_set_ids(own, &now));
        }
    }
    let cleared = clear_acl(copy, present).await;
    let is_clear = report(job, copy, "its lack of an ACL", cleared)?.is_some();
    if is_clear {
        check_default_acl(job, copy, &StoredAcl::default()).await?;
    }
    let grants = async {
        if is_clear {
            Ok(Acl::default().grants())
        } else {
            grants.await
        }
    };
    permissions::derive_from_source(&job.refusals, copy, &copy.now(), permissions, grants).await
}

/// Gives `copy` the owner and group of `source`, or else just the group, as far as that is allowed.
pub(super) async fn set_owner(
    job: &Job,
    copy: &Recorder<impl Inode>,
    source: &Metadata,
) -> Result<()> {
    let Metadata { uid, gid, .. } = *source;
    let now = permissions::change_owner_or_group(&job.refusals, copy, copy.now(), uid, gid).await?;
    if (now.uid, now.gid) != (uid, gid) {
        job.advance(|progress| progress.owners_lost += 1);
        job.refusals.owner_warning.call_once(|| {
            let (subject, has_uid, has_gid) = (copy.subject(), now.uid, now.gid);
            warn!(
                "{subject}: it belongs to {has_uid}:{has_gid}, since the destination does not let \
                 us give it to {uid}:{gid}; other files may differ too"
            );
        });
    }
    Ok(())
}

async fn set_acl(
    copy: &impl Inode,
    acl: &StoredAcl,
    source: &Metadata,
    present: Present,
) -> Result<()> {
    let is_right = present == Present::Anything && {
        // Entries that only repeat a mode are not stored, so the mode must agree too.
        let found = copy.stored_acl().await?;
        let now = copy.stat().await?;
        found.is_equivalent(acl, source)
            && (copy.keeps_acl_mask() || found.to_nfs4(&now) == acl.to_nfs4(source))
    };
    if !is_right {
        copy.set_acl(acl, source.mode).await?;
    }
    Ok(())
}

/// NFSv4 carries only the rights that a mask lets through, and a server makes their union the mask
/// and the mode's group bits. A chmod widens that mask again, if the server has POSIX ACLs.
async fn restore_mask(
    job: &Job,
    copy: &Recorder<impl Inode>,
    acl: &StoredAcl,
    source: &Metadata,
) -> Result<()> {
    let lost = || {
        let why = io::Error::other("NFS version 4 does not carry it, as version 3 does");
        Err(Error::new(copy.subject(), why))
    };
    let found = copy.now().mode;
    let mode = found & !SHARED_BITS | source.mode & SHARED_BITS;
    // A dry run does not know what mode the ACL would have led to.
    let is_known = !job.rules.is_dry_run;
    if mode != found && acl.has_named_entries() {
        copy.set(SetAttributes::mode(mode)).await?;
        if is_known && copy.stored_acl().await?.to_nfs4(&copy.now()) != acl.to_nfs4(source) {
            copy.set_acl(acl, source.mode).await?;
            return lost();
        }
    } else if mode != found && is_known && acl.to_posix(mode).is_some() {
        return lost();
    }
    if acl.needs_its_masks() {
        lost()
    } else {
        Ok(())
    }
}

/// Removes any ACL. Until its mode is set, the file is then for its owner alone.
async fn clear_acl(copy: &impl Inode, present: Present) -> Result<()> {
    if present != Present::Nothing && !copy.stored_acl().await?.is_empty() {
        let mode = copy.stat().await?.mode & OWNER_BITS;
        copy.set_acl(&StoredAcl::default(), mode).await?;
    }
    Ok(())
}

/// Reports a default ACL that `copy` still has after it was given `acl`, which has none. Over NFSv4,
/// nfsd removes no default ACL.
async fn check_default_acl(job: &Job, copy: &Recorder<impl Inode>, acl: &StoredAcl) -> Result<()> {
    let may_have_stayed = copy.now().is_dir()
        && copy.has_changed()
        && !copy.keeps_acl_mask()
        && !acl.is_inheritable()
        && !job.rules.is_dry_run;
    if may_have_stayed && copy.stored_acl().await?.is_inheritable() {
        let why = io::Error::other("the server does not remove one over NFS version 4");
        let why = Error::new(copy.subject(), why);
        job.record(Err(not_kept(
            copy.subject(),
            "its lack of a default ACL",
            why,
        )));
    }
    Ok(())
}

/// Copies the attributes one by one, since each may be 64 KiB long.
async fn copy_xattrs(
    job: &Job,
    source: &impl Inode,
    copy: &Recorder<impl Inode>,
    present: Present,
) -> Result<()> {
    let names = match source.xattr_names().await {
        // What the copy has is left alone, since the source may have the same.
        Err(error) if matches!(error.cause(), Cause::NoXattrs) => {
            let warning = || warn!("{error}; any that the source has are not copied");
            job.refusals.xattrs_warning.call_once(warning);
            return Ok(());
        }
        names => names?,
    };
    let old_names = match present {
        Present::Anything => or_none(copy.xattr_names().await)?,
        _ => Vec::new(),
    };
    let is_gone = |name: &&OsString| name.as_bytes().starts_with(b"user.") && !names.contains(name);
    for name in old_names.iter().filter(is_gone) {
        set_xattr(copy, name, None).await?;
    }
    for name in names.iter().filter(|name| belongs_to_file(name)) {
        let copied = async {
            let value = source.xattr(name).await?;
            if old_names.contains(name) && copy.xattr(name).await? == value {
                return Ok(());
            }
            set_xattr(copy, name, Some(value)).await
        };
        let copied = copied.await;
        let what = format!("its extended attribute {}", escape(name));
        report(job, copy, &what, copied)?;
    }
    Ok(())
}

async fn set_xattr(
    copy: &Recorder<impl Inode>,
    name: &OsStr,
    value: Option<Vec<u8>>,
) -> Result<()> {
    // Even the owner needs the right to write. The caller sets the final mode afterwards.
    let mode = copy.now().mode;
    if mode & OWNER_WRITE == 0 {
        copy.set(SetAttributes::mode(mode | OWNER_WRITE)).await?;
    }
    copy.set_xattr(name, value).await
}

/// ACLs are copied by other means, and the destination gives each file its own SELinux label.
fn belongs_to_file(name: &OsStr) -> bool {
    !name.as_bytes().starts_with(b"system.") && name != "security.selinux"
}

fn or_none(names: Result<Vec<OsString>>) -> Result<Vec<OsString>> {
    match names {
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(Vec::new()),
        names => names,
    }
}

/// Records that `copy` lacks `what` if `result` is a failure, unless that ends the whole copy.
fn report<T>(job: &Job, copy: &impl Inode, what: &str, result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if !error.cause().is_lasting() => {
            job.record(Err(not_kept(copy.subject(), what, error)));
            Ok(None)
        }
        result => result.map(Some),
    }
}

pub(super) fn not_kept(subject: impl std::fmt::Display, what: &str, why: Error) -> Error {
    Error::new(
        subject,
        Cause::NotKept(what.into(), why.into_cause().into()),
    )
}

const OWNER_WRITE: u32 = 0o200;
