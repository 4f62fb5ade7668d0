//! The operations on the current file's attributes.

use flitfs_fs::FileType;
use flitfs_nfs::v3;
use flitfs_nfs::v4::{
    Access, AccessOk, Attributes, Bitmap, GetAttr, NVerify, SetAttr, Status, Verify,
};

use super::{Compound, Reply, convert};
use crate::state::Io;

impl Compound<'_> {
    pub(super) async fn get_attr(&mut self, GetAttr(mask): GetAttr) -> Reply<Attributes<'static>> {
        let place = self.current()?;
        match &place.attributes {
            Some(file) => self.describe(&place.id, file, mask).await,
            None => {
                let file = self.object().await?.attributes;
                self.describe(&place.id, &file, mask).await
            }
        }
    }

    pub(super) async fn set_attr(&mut self, call: SetAttr<'_>) -> Reply<Bitmap> {
        let place = self.current()?;
        self.ensure_supported(&call.attributes)?;
        // `mode_umask` has a meaning only for a new file (RFC 8275).
        if call.attributes.mode_umask.is_some() {
            return Err(Status::INVAL.into());
        }
        let changes = convert::set_attributes(&call.attributes)?;
        let _change = self.request.begin_change(&place.id);
        let file = match changes.size {
            Some(_) => self.regular_file(place, call.stateid, Io::Write).await?,
            None => self.object().await?,
        };
        self.request.set_attributes(&file, changes).await?;
        Ok(call.attributes.mask())
    }

    pub(super) async fn verify(&mut self, Verify(expected): Verify<'_>) -> Reply {
        if !self.has(&expected).await? {
            return Err(Status::NOT_SAME.into());
        }
        Ok(())
    }

    pub(super) async fn nverify(&mut self, NVerify(expected): NVerify<'_>) -> Reply {
        if self.has(&expected).await? {
            return Err(Status::SAME.into());
        }
        Ok(())
    }

    async fn has(&mut self, expected: &Attributes<'_>) -> Reply<bool> {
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

    pub(super) async fn access(&mut self, Access(asked): Access) -> Reply<AccessOk> {
        let object = self.object().await?;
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
