//! The procedures on a file's contents.

use bytes::Bytes;
use flitfs_nfs::v3::{
    Attributes, Commit, CommitOk, Handle, Read, ReadLink, ReadLinkOk, ReadOk, Stability, Wcc,
    WriteOk,
};

use super::reply::{OrFailWith, Reply};
use super::{V3Handler, convert};
use crate::wire;

impl V3Handler<'_, '_> {
    pub(super) async fn read_link(&self, call: ReadLink) -> Reply<ReadLinkOk, Option<Attributes>> {
        let (link, attributes) = self.resolve_with_attributes(&call.symlink).await?;
        let target = self.request.read_link(&link).await;
        let target = Bytes::from(target.or_fail_with(attributes)?).into();
        Ok(ReadLinkOk { attributes, target })
    }

    /// The reply always has attributes, although RFC 1813 makes them optional: without them, Linux
    /// misplaces data that came by RDMA.
    pub(super) async fn read(&self, call: Read) -> Reply<ReadOk, Option<Attributes>> {
        let (file, attributes) = self.resolve_with_attributes(&call.file).await?;
        let (data, eof) = self
            .request
            .read(&file, call.offset, call.count, self.call.takes_files)
            .await
            .or_fail_with(attributes)?;
        Ok(ReadOk {
            attributes,
            count: data.len() as u32,
            eof,
            data,
        })
    }

    pub(super) async fn write(
        &self,
        file: Handle,
        offset: u64,
        data: Bytes,
        stable: Stability,
    ) -> Reply<WriteOk, Wcc> {
        let target = self.resolve_for_change(&file).await?;
        let stability = wire::stability(stable);
        let written = self
            .request
            .write(&target.object, offset, data, stability)
            .await;
        let mut wcc = self.wcc(&target).await;
        let (count, verifier) = written.or_fail_with(wcc)?;
        // If this write does not explain the new size, a local process has changed the file too, so
        // close in time that ctime does not show it.
        let end = offset + count as u64;
        let size = wcc.after.map(|after| after.size);
        wcc.before = wcc
            .before
            .filter(|before| size == Some(before.size.max(end)));
        Ok(WriteOk {
            wcc,
            count: count as u32,
            committed: stable,
            verifier,
        })
    }

    /// Commits the whole file, whatever the range.
    pub(super) async fn commit(&self, call: Commit) -> Reply<CommitOk, Wcc> {
        // A commit changes nothing, so it must not count as a change that overlaps others.
        let file = self.resolve(&call.file).await?;
        let verifier = self.request.commit(&file).await?;
        let after = self
            .request
            .attributes(&file)
            .await
            .ok()
            .as_ref()
            .map(convert::attributes);
        Ok(CommitOk {
            wcc: Wcc {
                before: None,
                after,
            },
            verifier,
        })
    }
}
