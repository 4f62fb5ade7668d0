//! The calls on a directory's entries.

use std::io::ErrorKind;
use std::iter;
use std::sync::Arc;

use bytes::Bytes;
use flitfs_nfs::v4::{self, Attributes, Bitmap, Claim, CreateHow, CreateKind, Stateid};

use super::attributes::{self, METADATA};
use super::compound::Compound;
use super::lease::open::{LazyOpen, OPEN_BYTES_MAX, OpenOwner};
use super::{Mount, file};
use crate::cookie::{ListingCursor, Page};
use crate::model::{
    ChangeOutcome, Handle, NameInDir, NewObject, Node, SetAttributes, SpecialFile, Stability,
    create_verifier,
};
use crate::{Cause, Device, Mode};

impl Mount {
    pub(crate) async fn read_dir(
        &self,
        dir: Handle,
        cursor: &mut ListingCursor,
    ) -> Result<Page, Cause> {
        let mut len = self.limits.list_bytes;
        let mut wanted = METADATA | Bitmap::FILEHANDLE | Bitmap::RDATTR_ERROR;
        let wants_acls = cursor.wants_acls;
        if wants_acls {
            wanted |= Bitmap::ACL;
            // Even a file without an ACL shows one, which must not leave room for fewer entries.
            len = self.limits.read_bytes.clamp(len, 2 * len);
        }
        let call = Compound::at(dir).then(&v4::ReadDir {
            cookie: cursor.cookie.value,
            verifier: cursor.cookie.verifier,
            dircount: len as u32,
            maxcount: len as u32,
            attributes: wanted,
        });
        let answer = self.call(call.expecting(len)).await?;
        let listing = answer.results()?.take::<v4::ReadDir>()?;
        let entries = listing.entries.0.iter().map(|entry| {
            let found = &entry.attributes;
            let file = found.filehandle.zip(attributes::metadata(found));
            let node = file.map(|(handle, metadata)| Node {
                handle,
                metadata,
                has_plain_acl: wants_acls && attributes::acl(found).is_plain(&metadata),
            });
            (entry.cookie, entry.name, node)
        });
        cursor.advance(entries, listing.verifier, listing.eof)
    }

    /// Looks up a chain of names in one call. It ends early after a symlink, or at any failure.
    pub(crate) async fn lookup_chain(
        &self,
        first: NameInDir<'_>,
        below: &[&[u8]],
    ) -> Result<Vec<Node>, Cause> {
        // Each name takes three operations, after SEQUENCE and PUTFH.
        let room = (self.lease.session().await?.channel.operations_max as usize - 2) / 3;
        let mut call = Compound::at(first.dir);
        for name in iter::once(&first.name).chain(below).take(room) {
            call = call.then(&v4::Lookup(name)).then_getfh_getattr(METADATA);
        }
        let answer = self.call(call).await?;
        let mut results = answer.results()?;
        let mut nodes = vec![results.take_node()?];
        nodes.extend(iter::from_fn(|| results.take_node().ok()).take(below.len()));
        Ok(nodes)
    }

    /// Makes a regular file. Given `contents`, the same call writes and closes the file. Otherwise
    /// it stays open under `open`.
    pub(crate) async fn create(
        &self,
        at: NameInDir<'_>,
        mode: Mode,
        contents: Option<&Bytes>,
        open: &LazyOpen,
    ) -> Result<ChangeOutcome<NewObject>, Cause> {
        let how = CreateHow::Guarded(self.initial_attributes(mode));
        self.open_new(at, how, contents, open).await
    }

    /// Makes a regular file with a verifier, which outlasts a restart of the server as a session's
    /// reply cache does not.
    pub(crate) async fn create_exclusive(
        &self,
        at: NameInDir<'_>,
        mode: Mode,
        open: &LazyOpen,
    ) -> Result<ChangeOutcome<NewObject>, Cause> {
        let attributes = self.initial_attributes(mode);
        if !self.exclusive_settable.contains(attributes.mask()) {
            return Ok(ChangeOutcome {
                result: Err(ErrorKind::Unsupported.into()),
                may_be_second_run: false,
            });
        }
        let how = CreateHow::Exclusive41(create_verifier(), attributes);
        self.open_new(at, how, None, open).await
    }

    pub(crate) async fn create_dir(
        &self,
        at: NameInDir<'_>,
        mode: Mode,
    ) -> Result<ChangeOutcome<NewObject>, Cause> {
        self.create_object(at, CreateKind::Directory, mode).await
    }

    pub(crate) async fn mknod(
        &self,
        at: NameInDir<'_>,
        mode: Mode,
        what: SpecialFile,
    ) -> Result<ChangeOutcome<NewObject>, Cause> {
        let device = |Device { major, minor }| v4::Device { major, minor };
        let kind = match what {
            SpecialFile::Fifo => CreateKind::Fifo,
            SpecialFile::Socket => CreateKind::Socket,
            SpecialFile::BlockDevice(rdev) => CreateKind::BlockDevice(device(rdev)),
            SpecialFile::CharacterDevice(rdev) => CreateKind::CharacterDevice(device(rdev)),
        };
        self.create_object(at, kind, mode).await
    }

    pub(crate) async fn symlink(
        &self,
        at: NameInDir<'_>,
        to: Bytes,
    ) -> Result<ChangeOutcome<NewObject>, Cause> {
        self.create_object(at, CreateKind::Symlink(to.into()), 0o777.into())
            .await
    }

    pub(crate) async fn hard_link(
        &self,
        file: Handle,
        at: NameInDir<'_>,
    ) -> Result<ChangeOutcome<()>, Cause> {
        let call = Compound::at(file)
            .then(&v4::SaveFh)
            .then(&v4::PutFh(at.dir));
        let answer = self.call(call.then_once(&v4::Link(at.name))).await?;
        Ok(answer.outcome(answer.check()))
    }

    pub(crate) async fn remove(&self, at: NameInDir<'_>) -> Result<ChangeOutcome<()>, Cause> {
        let call = Compound::at(at.dir).then_once(&v4::Remove(at.name));
        let answer = self.call(call).await?;
        Ok(answer.outcome(answer.check()))
    }

    pub(crate) async fn rename(
        &self,
        set_first: Option<(Handle, SetAttributes)>,
        from: NameInDir<'_>,
        to: NameInDir<'_>,
    ) -> Result<ChangeOutcome<()>, Cause> {
        let call = match set_first {
            Some((file, new)) => Compound::at(file).then(&self.to_set(new).operation()),
            None => Compound::new(),
        };
        let call = call.then(&v4::PutFh(from.dir)).then(&v4::SaveFh);
        let call = call.then(&v4::PutFh(to.dir)).then_once(&v4::Rename {
            from: from.name,
            to: to.name,
        });
        let answer = self.call(call).await?;
        Ok(answer.outcome(answer.check()))
    }

    /// The attributes of a new file. The umask is sent apart if possible, so that the server can
    /// ignore it below a default ACL (RFC 8275).
    fn initial_attributes(&self, mode: Mode) -> Attributes<'static> {
        if mode.umask == 0 || !self.supported.contains(Bitmap::MODE_UMASK) {
            return attributes::to_wire(SetAttributes::mode(mode.masked()));
        }
        Attributes {
            mode_umask: Some(v4::ModeUmask {
                mode: mode.bits,
                umask: mode.umask,
            }),
            ..Attributes::default()
        }
    }

    async fn open_new(
        &self,
        at: NameInDir<'_>,
        how: CreateHow<'static>,
        contents: Option<&Bytes>,
        open: &LazyOpen,
    ) -> Result<ChangeOutcome<NewObject>, Cause> {
        let owner = self.open_owner(open).clone();
        let dir = at.dir;
        let name = at.name.to_vec();
        let contents = contents.cloned();
        self.lease
            .change_state(async move {
                let name = &name;
                owner.create(NameInDir { dir, name }, how, contents).await
            })
            .await
    }

    async fn create_object(
        &self,
        at: NameInDir<'_>,
        kind: CreateKind,
        mode: Mode,
    ) -> Result<ChangeOutcome<NewObject>, Cause> {
        let call = Compound::at(at.dir).then_once(&v4::Create {
            kind,
            name: at.name,
            attributes: self.initial_attributes(mode),
        });
        let answer = self.call(call.then_getfh_getattr(METADATA)).await?;
        let mut results = answer.results()?;
        let made = results.take::<v4::Create>().map(|_| NewObject {
            node: results.take_node().ok(),
            written: None,
        });
        Ok(answer.outcome(made))
    }
}

impl OpenOwner {
    /// Sends OPEN to create a file. Once that has succeeded, a failure of a later operation is no
    /// error: the caller sees what is missing from the result, and does it in a further call.
    async fn create(
        self: &Arc<Self>,
        at: NameInDir<'_>,
        how: CreateHow<'_>,
        contents: Option<Bytes>,
    ) -> Result<ChangeOutcome<NewObject>, Cause> {
        let _guard = self.operation_lock.lock().await;
        let access = v4::Open::BOTH;
        let stateid = Stateid::CURRENT;
        let open = v4::Open {
            create: Some(how),
            ..self.open_arguments(access, Claim::Null(at.name))
        };
        let call = self.compound_at(at.dir).then_once(&open);
        let mut call = call.expecting(OPEN_BYTES_MAX).then_getfh_getattr(METADATA);
        let data = contents.as_ref().filter(|data| !data.is_empty());
        if let Some(data) = data {
            call = call.then(&file::write(stateid, 0, data, Stability::Stable));
        }
        if contents.is_some() {
            call = call.then(&v4::Close { seqid: 0, stateid });
        }

        let answer = self.lease.call(call).await?;
        let mut results = answer.results()?;
        let made = results.take::<v4::Open>().and_then(|opened| {
            let handle = results.take::<v4::GetFh>()?;
            if contents.is_none() || answer.status.is_some() {
                self.record_open(answer.epoch, handle, access, &opened);
                self.decline_delegation(answer.epoch, handle, &opened);
            }
            let metadata = results.take_metadata().ok();
            let written = data.and_then(|data| {
                let written = file::written(results.take::<v4::Write>().ok()?);
                written.checked(data.len()).ok()
            });
            Ok(NewObject {
                node: metadata.map(|metadata| Node::new(handle, metadata)),
                written,
            })
        });
        Ok(answer.outcome(made))
    }
}
