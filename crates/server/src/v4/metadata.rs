//! The operations on the current file's attributes.

use flitfs_fs::FileType;
use flitfs_nfs::v3;
use flitfs_nfs::v4::{
    Access, AccessOk, Attributes, Bitmap, GetAttr, NVerify, SetAttr, Status, Verify,
};

use super::{Compound, OpReply, convert};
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
        let changes = convert::set_attributes(&call.attributes)?;
        let _change = self.request.begin_change(&filehandle.id);
        let file = match changes.size {
            Some(_) => {
                self.resolve_for_io(filehandle, call.stateid, IoKind::Write)
                    .await?
            }
            None => self.resolve_current().await?,
        };
        self.request.set_attributes(&file, changes).await?;
        Ok(call.attributes.mask())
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

const XATTR_READING: u32 = Access::XATTR_READ | Access::XATTR_LIST;
