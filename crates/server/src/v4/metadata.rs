//! The operations on the current file's attributes.

use flitfs_fs::FileType;
use flitfs_nfs::v3;
use flitfs_nfs::v4::{
    Access, AccessOk, Ace, Attributes, Bitmap, GetAttr, NVerify, Owner, SetAttr, Status, Verify,
};

use super::{Compound, OpReply, acl, convert};
use crate::policy::{self, IdKind, MapError, NO_ID};
use crate::state::IoKind;

impl Compound<'_> {
    pub(super) async fn get_attr(
        &mut self,
        GetAttr(mask): GetAttr,
    ) -> OpReply<Attributes<'static>> {
        let filehandle = self.current()?;
        match &filehandle.attributes {
            Some(file) => self.describe(&filehandle.id, file, mask).await,
            None => {
                let file = self.resolve_current().await?.attributes;
                self.describe(&filehandle.id, &file, mask).await
            }
        }
    }

    pub(super) async fn set_attr(&mut self, call: SetAttr<'_>) -> OpReply<Bitmap> {
        let filehandle = self.current()?;
        self.ensure_supported(&call.attributes)?;
        // `mode_umask` has a meaning only for a new file (RFC 8275).
        if call.attributes.mode_umask.is_some() {
            return Err(Status::INVAL.into());
        }
        let asked = with_ids(call.attributes).await?;
        let changes = convert::set_attributes(&asked)?;
        let _change = self.request.begin_change(&filehandle.id);
        let file = match changes.size {
            Some(_) => {
                self.resolve_for_io(filehandle, call.stateid, IoKind::Write)
                    .await?
            }
            None => self.resolve_current().await?,
        };
        let file_type = file.attributes.file_type;
        match self.acls_to_store(&asked, &file, file_type).await? {
            Some(acls) => self.set_with_acls(&file, changes, &acls).await?,
            None => self.request.set_attributes(&file, changes).await?,
        }
        Ok(asked.mask() - convert::IGNORED)
    }

    pub(super) async fn verify(&mut self, Verify(expected): Verify<'_>) -> OpReply {
        if !self.attributes_match(&expected).await? {
            return Err(Status::NOT_SAME.into());
        }
        Ok(())
    }

    pub(super) async fn nverify(&mut self, NVerify(expected): NVerify<'_>) -> OpReply {
        if self.attributes_match(&expected).await? {
            return Err(Status::SAME.into());
        }
        Ok(())
    }

    async fn attributes_match(&mut self, expected: &Attributes<'_>) -> OpReply<bool> {
        self.current()?;
        self.ensure_supported(expected)?;
        if expected.rdattr_error.is_some() {
            return Err(Status::INVAL.into());
        }
        if expected.acl.is_some() {
            self.ensure_has_acls(&self.resolve_current().await?).await?;
        }
        Ok(self.get_attr(GetAttr(expected.mask())).await? == *expected)
    }

    pub(super) fn ensure_supported(&self, given: &Attributes) -> Result<(), Status> {
        let mask = given.mask() | given.unread;
        if !self.supported_attributes().contains(mask) {
            return Err(Status::ATTRNOTSUPP);
        }
        Ok(())
    }

    pub(super) async fn access(&mut self, Access(asked): Access) -> OpReply<AccessOk> {
        let object = self.resolve_current().await?;
        let file_type = object.attributes.file_type;
        let mut access = crate::wire::rights(file_type, self.request.access(&object).await?);
        let mut supported = v3::Access::READ | v3::Access::MODIFY | v3::Access::EXTEND;
        supported |= match file_type {
            FileType::Directory => v3::Access::LOOKUP | v3::Access::DELETE,
            _ => v3::Access::EXECUTE,
        };
        if self.minor_version >= 2 && asked & (XATTR_READING | Access::XATTR_WRITE) != 0 {
            let may = self.request.xattr_access(&object).await?;
            supported |= XATTR_READING | Access::XATTR_WRITE;
            if may.read {
                access |= XATTR_READING;
            }
            if may.write {
                access |= Access::XATTR_WRITE;
            }
        }
        self.current_mut()?.attributes = Some(object.attributes);
        Ok(AccessOk {
            supported: asked & supported,
            access: asked & access,
        })
    }
}

/// Replaces each name of a user or group in `asked` with its ID.
pub(super) async fn with_ids(mut asked: Attributes<'_>) -> OpReply<Attributes<'_>> {
    if asked.acl.as_ref().map_or(0, Vec::len) > acl::ACES_MAX {
        return Err(Status::FBIG.into());
    }
    let aces = asked.acl.iter_mut().flatten();
    let named = aces.filter(|ace| ![Ace::OWNER, Ace::GROUP, Ace::EVERYONE].contains(&ace.who));
    let mut principals = Vec::from_iter(named.map(|ace| match ace.flags & Ace::IDENTIFIER_GROUP {
        0 => (IdKind::User, &mut ace.who),
        _ => (IdKind::Group, &mut ace.who),
    }));
    principals.extend(asked.owner.as_mut().map(|it| (IdKind::User, it)));
    principals.extend(asked.owner_group.as_mut().map(|it| (IdKind::Group, it)));
    let mut names = Vec::new();
    for (kind, principal) in &principals {
        match **principal {
            Owner::Id(NO_ID) => return Err(Status::BADOWNER.into()),
            Owner::Id(_) => {}
            Owner::Name([]) => return Err(Status::INVAL.into()),
            Owner::Name(name) => names.push((*kind, name)),
        }
    }
    if names.is_empty() {
        return Ok(asked);
    }
    let ids = match Box::pin(policy::ids_of(&names)).await {
        Ok(ids) if !ids.contains(&NO_ID) => ids,
        Ok(_) | Err(MapError::Unknown) => return Err(Status::BADOWNER.into()),
        Err(MapError::Slow) => return Err(Status::DELAY.into()),
    };
    principals.retain(|(_, principal)| matches!(principal, Owner::Name(_)));
    for ((_, principal), id) in principals.into_iter().zip(ids) {
        *principal = Owner::Id(id);
    }
    Ok(asked)
}

const XATTR_READING: u32 = Access::XATTR_READ | Access::XATTR_LIST;
