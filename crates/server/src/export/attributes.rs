//! Reading and changing a file's attributes and POSIX ACLs.

use flitfs_fs::{
    Access, AclKind, Attributes, Error, FileType, Limits, PosixAcl, Result, SetAttributes, SetTime,
    Timestamp, Usage,
};

use super::{FileId, OFFSET_MAX, Object, RequestContext, permission, pseudo};
use crate::policy::NO_ID;

impl RequestContext<'_> {
    /// Reads the attributes afresh, unlike [`Object::attributes`].
    pub(crate) async fn attributes(&self, object: &Object) -> Result<Attributes> {
        if !object.is_real() {
            return Ok(object.attributes);
        }
        let context = self.file_context(object)?;
        let cx = context.as_caller();
        let mut attributes = context.fs.attributes(&cx, context.node).await?;
        context.fsid_map().await?.apply(&mut attributes);
        Ok(attributes)
    }

    /// NFSv4's change attribute for the file that has `attributes`. The back end's own value is
    /// used if it has one.
    pub(crate) fn change_attribute(&self, id: &FileId, attributes: &Attributes) -> u64 {
        let change_attributes = &self.common.change_attributes;
        let key = self.change_key(id);
        let from_ctime = || change_attributes.get(key, attributes.ctime, Timestamp::now());
        attributes.change.unwrap_or_else(from_ctime)
    }

    /// The answer to ACCESS: what a client should let the caller open `object` for.
    pub(crate) async fn access(&self, object: &Object) -> Result<Access> {
        if !object.is_real() {
            return Ok(pseudo::ACCESS);
        }
        let context = self.file_context(object)?;
        let by_mode = context.evaluate(permission::granted).await?;
        let cx = context.as_caller();
        let by_fs = context.fs.access(&cx, context.node).await?;
        // Writing to a device, FIFO or socket happens on the client, and changes nothing here.
        let is_stored = matches!(
            object.attributes.file_type,
            FileType::Regular | FileType::Directory
        );
        Ok(Access {
            read: by_mode.read && by_fs.read,
            write: by_mode.write && by_fs.write && (context.is_writable || !is_stored),
            execute: by_mode.execute && by_fs.execute,
        })
    }

    /// Like the mode, an ACL is shown to anybody who has the file's handle.
    pub(crate) async fn posix_acl(&self, object: &Object, kind: AclKind) -> Result<PosixAcl> {
        if !object.is_real() || kind == AclKind::Default && object.ensure_directory().is_err() {
            return Ok(PosixAcl::default());
        }
        let context = self.file_context(object)?;
        let cx = context.as_caller();
        context.fs.posix_acl(&cx, context.node, kind).await
    }

    /// An ACL as clients see it. As with Linux nfsd, a file that has no access ACL shows the one
    /// that is equivalent to its mode, even on a file system without ACLs.
    pub(crate) async fn shown_acl(&self, object: &Object, kind: AclKind) -> Result<PosixAcl> {
        let acl = self.posix_acl(object, kind).await?;
        if acl.is_empty() && kind == AclKind::Access {
            return Ok(PosixAcl::from_mode(object.attributes.mode));
        }
        Ok(acl)
    }

    /// Fails unless the caller may set the ACLs of `object`.
    pub(crate) async fn ensure_may_set_acl(&self, object: &Object) -> Result<()> {
        let context = self.file_context(object)?;
        context.ensure_writable()?;
        context.check(permission::change_acl).await
    }

    /// Sets an ACL of `object`, or removes it if `acl` is empty.
    ///
    /// If the file has no access ACL and the new one is equivalent to a mode, the mode is set
    /// instead. That works on every file system.
    pub(crate) async fn set_posix_acl(
        &self,
        object: &Object,
        kind: AclKind,
        acl: &PosixAcl,
    ) -> Result<()> {
        self.ensure_may_set_acl(object).await?;
        let file = &object.attributes;
        if kind == AclKind::Default && file.file_type != FileType::Directory {
            return acl.is_empty().then_some(()).ok_or(Error::AccessDenied);
        }
        let present = self.posix_acl(object, kind).await?;
        // Linux's client sets the inherited ACL on each new file. Setting it again would cost a
        // flush, and clear the set-group-ID bit if the caller is not in the file's group.
        if *acl == present {
            return Ok(());
        }
        if let (AclKind::Access, Some(bits)) = (kind, acl.to_mode())
            && present.is_empty()
        {
            let mode = file.mode & !0o777 | bits;
            let changes = SetAttributes {
                mode: (mode != file.mode).then_some(mode),
                ..SetAttributes::default()
            };
            return self.set_attributes(object, changes).await;
        }
        let context = self.file_context(object)?;
        let cx = context.as_caller();
        self.apply_change(
            &[object.id],
            context.fs.set_posix_acl(&cx, context.node, kind, acl),
        )
        .await
    }

    pub(crate) async fn usage(&self, object: &Object) -> Result<Usage> {
        if !object.is_real() {
            return Ok(Usage::default());
        }
        let context = self.file_context(object)?;
        let cx = context.as_caller();
        context.fs.usage(&cx, context.node).await
    }

    pub(crate) async fn limits(&self, object: &Object) -> Result<Limits> {
        if !object.is_real() {
            return Ok(Limits::default());
        }
        let context = self.file_context(object)?;
        let cx = context.as_caller();
        context.fs.limits(&cx, context.node).await
    }

    pub(crate) async fn set_attributes(
        &self,
        object: &Object,
        changes: SetAttributes,
    ) -> Result<()> {
        let context = self.file_context(object)?;
        context.ensure_writable()?;
        let mut changes = validate(changes)?;
        if changes.size.is_some() {
            object.ensure_regular()?;
        }
        if object.attributes.file_type == FileType::Symlink {
            changes.mode = None;
        }
        if changes == SetAttributes::default() {
            return Ok(());
        }
        let changes = context
            .check(|caller, file| permission::set_attributes(caller, file, object.opened, changes))
            .await?;
        let cx = context.as_caller();
        self.apply_change(
            &[object.id],
            context.fs.set_attributes(&cx, context.node, &changes),
        )
        .await
    }
}

/// Rejects or drops the values to which a system call would give a special meaning, such as a uid
/// of -1.
pub(super) fn validate(changes: SetAttributes) -> Result<SetAttributes> {
    if changes.size.is_some_and(|size| size > OFFSET_MAX) {
        return Err(Error::TooLarge);
    }
    let is_invalid =
        |time| matches!(time, Some(SetTime::To(time)) if time.nanoseconds >= 1_000_000_000);
    if is_invalid(changes.atime) || is_invalid(changes.mtime) {
        return Err(Error::Invalid);
    }
    Ok(SetAttributes {
        mode: changes.mode.map(|mode| mode & 0o7777),
        uid: changes.uid.filter(|&uid| uid != NO_ID),
        gid: changes.gid.filter(|&gid| gid != NO_ID),
        ..changes
    })
}
