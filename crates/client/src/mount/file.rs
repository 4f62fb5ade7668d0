//! Opening, reading and writing a regular file.

use std::fmt;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;

use super::access::{Access, Rights};
use super::{Mount, Protocol};
use crate::acl::Acl;
use crate::model::{Handle, Node, ReadRequest, SetAttributes, Stability, Verifier, WriteResult};
use crate::v4::{self, LazyOpen, OpenRef};
use crate::{Cause, Metadata, Version};

/// A regular file that is open. Clones share it, and any number of calls may run at once.
///
/// Its calls carry the credential of the [`Mount`] that opened it. Over NFSv4, OPEN is sent when a
/// call first needs it. When the last clone and the last [`LockOwner`](super::LockOwner) are
/// dropped, the file is closed and its locks are released, in the background.
///
/// An open file that is removed may turn stale at once, as NFSv3 has no opens.
///
/// For close-to-open consistency, [`commit`](Self::commit) at each close, and at each open drop any
/// cached data unless [`Metadata::change`] is as it was when the data was read.
#[derive(Clone)]
pub struct OpenFile(Arc<OpenFileInner>);

struct OpenFileInner {
    mount: Mount,
    handle: Handle,
    is_new: bool,
    open: LazyOpen,
    rights: Rights,
    uncommitted: Mutex<Uncommitted>,
}

/// The unstable writes since the last commit. The server changes its write verifier whenever it may
/// have lost such writes (RFC 1813 §3.3.7).
#[derive(Clone, Copy, Default)]
struct Uncommitted {
    /// The verifier of the first of the writes.
    verifier: Option<Verifier>,
    /// Whether a later write got another verifier.
    mixed: bool,
    /// How many unstable writes there have ever been, for a commit to tell whether any overlapped
    /// it.
    count: u64,
}

/// The reply to a COMMIT, which has yet to be compared with the file's writes.
pub(crate) struct CommitReply {
    /// The writes that were uncommitted when the call was made.
    before: Uncommitted,
    /// The server's verifier, or `None` if no call was needed.
    verifier: Option<Verifier>,
}

impl Mount {
    /// Opens a regular file, or fails if `access` is not allowed.
    ///
    /// The file can then be read and written as far as its mode allowed, even beyond `access`.
    pub async fn open(&self, file: &Node, access: Access) -> Result<OpenFile, Cause> {
        if !file.metadata.is_file() {
            return Err(Cause::NotRegular(file.metadata.file_type));
        }
        let rights = Rights::require(self, file, access).await?;
        Ok(OpenFile::existing(self, file.handle, rights))
    }

    /// Like [`Self::open`], but takes no call: a read or write that is not allowed fails when made.
    pub fn open_deferred(&self, file: &Node) -> OpenFile {
        OpenFile::existing(self, file.handle, Rights::of(file))
    }

    /// Like [`Self::open_deferred`], but leaves all checks to the server, which lets a file's owner
    /// read and write whatever the mode says.
    pub fn open_unchecked(&self, file: Handle) -> OpenFile {
        OpenFile::existing(self, file, Rights::all())
    }
}

impl OpenFile {
    fn existing(mount: &Mount, handle: Handle, rights: Rights) -> Self {
        Self(Arc::new(OpenFileInner {
            mount: mount.clone(),
            handle,
            is_new: false,
            open: LazyOpen::default(),
            rights,
            uncommitted: Mutex::default(),
        }))
    }

    pub(super) fn created(mount: &Mount, handle: Handle, open: LazyOpen) -> Self {
        Self(Arc::new(OpenFileInner {
            mount: mount.clone(),
            handle,
            is_new: true,
            open,
            rights: Rights::all(),
            uncommitted: Mutex::default(),
        }))
    }

    /// The mount that opened the file.
    pub fn mount(&self) -> &Mount {
        &self.0.mount
    }

    /// The file's handle.
    pub fn handle(&self) -> Handle {
        self.0.handle
    }

    /// Whether `other` is a clone of this file, and so the same open.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn is_new(&self) -> bool {
        self.0.is_new
    }

    /// The file's present attributes.
    pub async fn metadata(&self) -> Result<Metadata, Cause> {
        self.mount().metadata(self.handle()).await
    }

    /// Reads `len` bytes from `offset`. It returns fewer only at the end of the file.
    pub async fn read(&self, offset: u64, len: usize) -> Result<Bytes, Cause> {
        Ok(self.read_all(offset, len, ReadRequest::Data).await?.0)
    }

    /// Like [`Self::read`], and with the attributes after the read, which seldom take a further
    /// call.
    pub async fn read_with_metadata(
        &self,
        offset: u64,
        len: usize,
    ) -> Result<(Bytes, Metadata), Cause> {
        let request = ReadRequest::DataAndMetadata;
        match self.read_all(offset, len, request).await? {
            (data, Some(metadata)) => Ok((data, metadata)),
            (data, None) => Ok((data, self.metadata().await?)),
        }
    }

    /// Like [`Self::read_with_metadata`] from the start of the file, and with its ACL. For a short
    /// file, NFSv4 brings all three in one call.
    pub async fn read_with_acl(&self, len: usize) -> Result<(Bytes, Metadata, Acl), Cause> {
        self.check(Access::Read).await?;
        if let Protocol::V4(mount) = &*self.mount().0 {
            match mount.read_with_acl(self.handle(), len).await {
                Ok(Some(all)) => return Ok(all),
                Err(cause) if cause.kind() == ErrorKind::TimedOut => return Err(cause),
                // The ACL alone may be unreadable. Any other failure recurs in the calls below.
                Ok(None) | Err(_) => {}
            }
        }
        let acl = self.mount().acl_of(self.handle(), false);
        let ((data, metadata), acl) = tokio::try_join!(self.read_with_metadata(0, len), acl)?;
        Ok((data, metadata, acl))
    }

    /// Writes all of `data` at `offset`.
    pub async fn write(
        &self,
        mut offset: u64,
        mut data: Bytes,
        stability: Stability,
    ) -> Result<(), Cause> {
        self.check(Access::Write).await?;
        let mount = self.mount();
        while !data.is_empty() {
            let written = mount.write_once(self.open_ref(), offset, &data, stability);
            let count = self.record_write(written.await?);
            offset = offset.saturating_add(count as u64);
            data = data.slice(count..);
        }
        Ok(())
    }

    /// Puts every finished write on stable storage. It takes no call if all are there already.
    ///
    /// After [`Cause::WritesLost`], all that was written since the last success must be written
    /// again: the client keeps no copy.
    pub async fn commit(&self) -> Result<(), Cause> {
        self.finish_commit(self.send_commit().await?)
    }

    /// Sends one WRITE, for the start of `data`. This and [`Self::commit_once`] are for a caller that
    /// keeps its data until it is safe, and compares the verifiers itself. [`Self::commit`] knows
    /// nothing of such a write.
    pub async fn write_once(
        &self,
        offset: u64,
        data: &Bytes,
        stability: Stability,
    ) -> Result<WriteResult, Cause> {
        self.check(Access::Write).await?;
        let written = self
            .mount()
            .write_once(self.open_ref(), offset, data, stability);
        written.await
    }

    /// Sends COMMIT. The finished writes that got the same verifier are then on stable storage, and
    /// any others must be sent again.
    pub async fn commit_once(&self) -> Result<Verifier, Cause> {
        either!(self.mount(), mount => mount.commit(self.handle()).await)
    }

    /// Cuts the file off at `size` bytes, or fills it up to there with zeros.
    pub async fn set_len(&self, size: u64) -> Result<(), Cause> {
        let to = SetAttributes {
            size: Some(size),
            ..SetAttributes::default()
        };
        self.set_attributes(to).await.map(drop)
    }

    /// [`Mount::set_attributes`] for a change to the data. Like a write, it needs the right to
    /// write and fails if a lock has been lost.
    pub async fn set_attributes(&self, to: SetAttributes) -> Result<Option<Metadata>, Cause> {
        self.check(Access::Write).await?;
        self.0.open.check_locks()?;
        let after = self.mount().set_attributes(self.handle(), to).await?;
        self.0.open.confirm_locks().await?;
        Ok(after)
    }

    /// The first run of data at or after `offset`, if there is any. It may reach past the file's
    /// end. Unless the mount [finds holes](Mount::finds_holes), all of a file counts as data.
    pub async fn next_data(&self, offset: u64) -> Result<Option<Range<u64>>, Cause> {
        match &*self.mount().0 {
            Protocol::V4(mount) if self.mount().finds_holes() => {
                mount.next_data(self.open_ref(), offset).await
            }
            _ => Ok(Some(offset..u64::MAX)),
        }
    }

    /// Reserves space for `range`, and extends the file to its end.
    ///
    /// Before NFSv4.2, and where the server cannot do it, this fails with `EOPNOTSUPP`.
    pub async fn allocate(&self, range: Range<u64>) -> Result<(), Cause> {
        let mount = self.check_space_change(&range).await?;
        mount.allocate(self.open_ref(), range).await
    }

    /// Makes `range` a hole, and leaves the size as it is. It fails as [`Self::allocate`] does.
    pub async fn deallocate(&self, range: Range<u64>) -> Result<(), Cause> {
        let mount = self.check_space_change(&range).await?;
        mount.deallocate(self.open_ref(), range).await
    }

    /// Has the server copy the start of the range `from` of `source` to the offset `to` in this
    /// file, as by an unstable write. Returns how many bytes it copied.
    ///
    /// That is none if the server declines, or unless both files are of one NFSv4.2 client.
    pub async fn copy_range(&self, source: &Self, from: Range<u64>, to: u64) -> Result<u64, Cause> {
        source.check(Access::Read).await?;
        self.check(Access::Write).await?;
        let (Protocol::V4(mount), Protocol::V4(source_mount)) =
            (&*self.mount().0, &*source.mount().0)
        else {
            return Ok(0);
        };
        let lease = &mount.lease;
        // To COPY, a count of 0 would mean all the rest of the file.
        if from.is_empty() || lease.version() < Version::V4_2 || !lease.is(&source_mount.lease) {
            return Ok(0);
        }
        let copied = mount.copy(self.open_ref(), to, source_mount, source.open_ref(), from);
        Ok(copied.await?.map_or(0, |it| self.record_write(it) as u64))
    }

    pub(super) fn open_ref(&self) -> OpenRef<'_> {
        OpenRef {
            handle: &self.0.handle,
            open: &self.0.open,
        }
    }

    /// Records whether a write needs a commit. Returns its count of bytes.
    pub(super) fn record_write(&self, written: WriteResult) -> usize {
        if let Some(verifier) = written.uncommitted {
            let mut uncommitted = self.0.uncommitted.lock();
            uncommitted.mixed |= *uncommitted.verifier.get_or_insert(verifier) != verifier;
            uncommitted.count += 1;
        }
        written.count
    }

    pub(super) async fn commit_writes(&self) -> Result<(), Cause> {
        self.record_commit(self.send_commit().await?)
    }

    /// The first half of [`Self::commit`]. It records nothing, so if its reply is dropped, the next
    /// commit still finds any lost writes.
    pub(crate) async fn send_commit(&self) -> Result<CommitReply, Cause> {
        let before = *self.0.uncommitted.lock();
        let verifier = match before.verifier {
            Some(_) => Some(either!(self.mount(), mount => mount.commit(self.handle()).await?)),
            None => None,
        };
        Ok(CommitReply { before, verifier })
    }

    /// The second half of [`Self::commit`].
    pub(crate) fn finish_commit(&self, reply: CommitReply) -> Result<(), Cause> {
        self.record_commit(reply)?;
        self.0.open.check_locks()
    }

    fn record_commit(&self, CommitReply { before, verifier }: CommitReply) -> Result<(), Cause> {
        let mut now = self.0.uncommitted.lock();
        if now.count == before.count {
            now.verifier = None;
            now.mixed = false;
        }
        if before.mixed || before.verifier != verifier {
            return Err(Cause::WritesLost);
        }
        Ok(())
    }

    /// Calls READ until it has `len` bytes or the file ends. The attributes are the last reply's.
    async fn read_all(
        &self,
        offset: u64,
        len: usize,
        request: ReadRequest,
    ) -> Result<(Bytes, Option<Metadata>), Cause> {
        self.check(Access::Read).await?;
        let mount = self.mount();
        let mut joined = BytesMut::new();
        loop {
            let at = offset.saturating_add(joined.len() as u64);
            let rest = len - joined.len();
            let read = mount.read_once(self.open_ref(), at, rest, request).await?;
            let is_last = read.eof || read.data.len() == rest;
            if is_last && joined.is_empty() {
                return Ok((read.data, read.metadata));
            }
            joined.extend_from_slice(&read.data);
            if is_last {
                return Ok((joined.freeze(), read.metadata));
            }
        }
    }

    /// The mount that can allocate or deallocate `range`, or why there is none.
    async fn check_space_change(&self, range: &Range<u64>) -> Result<&v4::Mount, Cause> {
        if range.is_empty() {
            return Err(io::Error::new(ErrorKind::InvalidInput, "the range is empty").into());
        }
        self.check(Access::Write).await?;
        match &*self.mount().0 {
            Protocol::V4(mount) if mount.lease.version() >= Version::V4_2 => Ok(mount),
            _ => Err(rustix::io::Errno::OPNOTSUPP.into()),
        }
    }

    /// Does the part of the permission check that a server leaves to its clients.
    async fn check(&self, access: Access) -> Result<(), Cause> {
        let rights = &self.0.rights;
        rights.check(self.mount(), self.handle(), access).await
    }
}

impl fmt::Debug for OpenFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OpenFile")
            .field("mount", self.mount())
            .field("handle", &self.0.handle)
            .finish_non_exhaustive()
    }
}
