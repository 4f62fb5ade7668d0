//! Reading and setting a file's ACL.

use bytes::Bytes;
use flitfs_nfs::v4::{self, Bitmap, Owner, Stateid};

use super::compound::Compound;
use super::{Mount, attributes};
use crate::acl::{Acl, StoredAcl};
use crate::model::{Handle, Node};
use crate::{Cause, Metadata};

impl Mount {
    pub(crate) async fn acl(&self, file: Handle) -> Result<Acl, Cause> {
        let call = Compound::at(file).then_getattr(Bitmap::ACL);
        let answer = self.call(call.expecting(ACL_BYTES_MAX)).await?;
        Ok(attributes::acl(&answer.results()?.take::<v4::GetAttr>()?))
    }

    pub(crate) async fn stored_acl(&self, file: &Node) -> Result<StoredAcl, Cause> {
        let call = Compound::at(file.handle).then_getattr(attributes::METADATA | Bitmap::ACL);
        let answer = self.call(call.expecting(ACL_BYTES_MAX)).await?;
        let found = answer.results()?.take::<v4::GetAttr>()?;
        // The mode shows the ACL's mask, so the two must be of the same moment.
        let metadata = attributes::metadata(&found).unwrap_or(file.metadata);
        let mut aces = found.acl.unwrap_or_default();
        for ace in &mut aces {
            ace.who = attributes::id_in(ace).map_or(ace.who, Owner::Id);
        }
        Ok(StoredAcl::from_nfs4(&aces, &metadata))
    }

    pub(crate) async fn set_acl(&self, file: &Node, acl: &StoredAcl) -> Result<(), Cause> {
        let mut aces = acl.to_nfs4(&file.metadata);
        let name_in = |ace| attributes::name_in(ace, self.domain.as_deref()?);
        let names = Vec::from_iter(aces.iter().map(name_in));
        for (ace, name) in aces.iter_mut().zip(&names) {
            ace.who = name.as_deref().map_or(ace.who, Owner::Name);
        }
        let call = Compound::at(file.handle).then(&v4::SetAttr {
            stateid: Stateid::ANONYMOUS,
            attributes: v4::Attributes {
                acl: Some(aces),
                ..v4::Attributes::default()
            },
        });
        self.call(call).await?.check()
    }

    /// Reads a file that is shorter than `len`, its attributes and its ACL, all in one call.
    /// Returns `None` if the server sends less than that, or if a second call would cost little.
    pub(crate) async fn read_with_acl(
        &self,
        file: Handle,
        len: usize,
    ) -> Result<Option<(Bytes, Metadata, Acl)>, Cause> {
        if len > DATA_BYTES_MAX {
            return Ok(None);
        }
        // The ACL comes first, because the flitfs server sends a READ's data without copying it
        // only if nothing but small attributes follows.
        let call = Compound::at(file).then(&v4::GetAttr(Bitmap::ACL));
        let call = call.expecting(ACL_BYTES_MAX).then(&v4::Read {
            stateid: Stateid::ANONYMOUS,
            offset: 0,
            count: len as u32,
        });
        let call = call.expecting_data(len).then_getattr(attributes::METADATA);
        let answer = self.call(call).await?;
        let mut results = answer.results()?;
        let acl = attributes::acl(&results.take::<v4::GetAttr>()?);
        let read = results.take::<v4::Read>()?;
        let data = read.data.into_bytes()?;
        let metadata = results.take_metadata()?;
        Ok(read.eof.then_some((data, metadata, acl)))
    }
}

/// The longest extended attribute of Linux, which is where its servers keep an ACL. Every call that
/// asks for one makes this much room: nfsd sends a reply that lacks a Reply chunk inline however
/// long it is, which breaks the connection each time.
const ACL_BYTES_MAX: usize = 64 << 10;
/// The longest file to read together with its ACL. Over RDMA, such a call takes room for the data
/// twice, in a Write chunk and in the Reply chunk.
const DATA_BYTES_MAX: usize = 256 << 10;
