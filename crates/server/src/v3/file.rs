//! The procedures on a file's contents.

use bytes::Bytes;
use flitfs_fs::FileSystem;
use flitfs_nfs::v3::{
    Attributes, Commit, CommitOk, Handle, Read, ReadLink, ReadLinkOk, ReadOk, Stability, Wcc,
    WriteOk,
};

use super::reply::Reply;
use super::{Handler, convert};

impl<F: FileSystem> Handler<'_, '_, F> {
    pub(super) fn read_link(&self, call: ReadLink) -> Reply<ReadLinkOk, Option<Attributes>> {
        self.inspect(&call.symlink, |link, attributes| {
            let target = Bytes::from(self.actor.read_link(link)?).into();
            Ok(ReadLinkOk { attributes, target })
        })
    }

    /// The attributes are not optional here: without them, Linux misplaces data that came by RDMA.
    pub(super) fn read(&self, call: Read) -> Reply<ReadOk, Option<Attributes>> {
        self.inspect(&call.file, |file, attributes| {
            let (data, eof) = self.actor.read(file, call.offset, call.count, &self.call)?;
            Ok(ReadOk {
                attributes,
                count: data.len() as u32,
                eof,
                data,
            })
        })
    }

    pub(super) fn write(
        &self,
        file: &Handle,
        offset: u64,
        data: &[u8],
        stable: Stability,
    ) -> Reply<WriteOk, Wcc> {
        let ((count, verifier), mut wcc) = self.change(file, |file| {
            Ok(self
                .actor
                .write(file, offset, data, convert::stability(stable))?)
        })?;
        // A size that this write does not explain shows a local change too close for ctime to show.
        let end = offset + count as u64;
        let size = wcc.after.map(|after| after.size);
        wcc.before = (wcc.before).filter(|before| size == Some(before.size.max(end)));
        Ok(WriteOk {
            wcc,
            count: count as u32,
            committed: stable,
            verifier,
        })
    }

    /// Commits the whole file, whatever the range.
    pub(super) fn commit(&self, call: Commit) -> Reply<CommitOk, Wcc> {
        // A commit changes nothing, so it must not count as a change that overlaps others.
        let file = self.resolve(&call.file)?;
        let verifier = self.actor.commit(&file)?;
        let after = self
            .actor
            .attributes(&file)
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
