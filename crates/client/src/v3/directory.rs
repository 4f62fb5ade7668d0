//! The calls on a directory's entries.

use std::io::ErrorKind;
use std::sync::atomic::Ordering;

use bytes::Bytes;
use flitfs_nfs::v3;
use flitfs_rpc::client::ReplySize;

use super::{Mount, from_v3_handle, node, to_sattr, to_v3_handle};
use crate::cookie::{ListingCursor, Page};
use crate::model::{
    ChangeOutcome, Handle, NameInDir, NewObject, Node, SetAttributes, SpecialFile, create_verifier,
};
use crate::{Cause, Device, FileType, Mode};

impl Mount {
    pub(crate) async fn read_dir(
        &self,
        dir: Handle,
        cursor: &mut ListingCursor,
    ) -> Result<Page, Cause> {
        let size = ReplySize::new(v3::RESULTS_BYTES_MAX + self.limits.list_bytes);
        let plain = v3::ReadDir {
            dir: to_v3_handle(dir)?,
            cookie: cursor.cookie.value,
            verifier: cursor.cookie.verifier,
            count: self.limits.list_bytes as u32,
        };
        if !self.lacks_readdirplus.load(Ordering::Relaxed) {
            let plus = v3::ReadDirPlus {
                dir: plain.dir,
                cookie: plain.cookie,
                verifier: plain.verifier,
                dir_count: plain.count,
                max_count: plain.count,
            };
            let answer = self.connection.exchange(&plus, size.clone()).await;
            match answer.and_then(|answer| {
                advance(cursor, answer.results::<v3::ReadDirPlus>()?, |plus| {
                    let file = plus.handle.zip(plus.attributes);
                    (plus.entry, file.map(|(handle, found)| node(handle, found)))
                })
            }) {
                Err(cause) if cause.kind() == ErrorKind::Unsupported => {
                    self.lacks_readdirplus.store(true, Ordering::Relaxed);
                }
                page => return page,
            }
        }
        let answer = self.connection.exchange(&plain, size).await?;
        advance(cursor, answer.results::<v3::ReadDir>()?, |entry| {
            (entry, None)
        })
    }

    pub(crate) async fn lookup(&self, at: NameInDir<'_>) -> Result<Node, Cause> {
        let found = self
            .connection
            .call(&v3::Lookup {
                entry: diropargs(at)?,
            })
            .await?;
        match found.attributes {
            Some(attributes) => Ok(node(found.object, attributes)),
            None => {
                let handle = from_v3_handle(found.object);
                Ok(Node::new(handle, self.metadata(handle).await?))
            }
        }
    }

    pub(crate) async fn create(
        &self,
        at: NameInDir<'_>,
        mode: Mode,
    ) -> Result<ChangeOutcome<NewObject>, Cause> {
        let mode = self.mode_to_create(at.dir, mode).await?;
        let arguments = v3::Create {
            entry: diropargs(at)?,
            how: v3::CreateHow::Guarded(to_sattr(SetAttributes::mode(mode))),
        };
        self.connection
            .call_non_idempotent(&arguments, new_object)
            .await
    }

    pub(crate) async fn create_exclusive(
        &self,
        at: NameInDir<'_>,
    ) -> Result<ChangeOutcome<NewObject>, Cause> {
        let arguments = v3::Create {
            entry: diropargs(at)?,
            how: v3::CreateHow::Exclusive(create_verifier()),
        };
        self.connection
            .call_non_idempotent(&arguments, new_object)
            .await
    }

    pub(crate) async fn create_dir(
        &self,
        at: NameInDir<'_>,
        mode: Mode,
    ) -> Result<ChangeOutcome<NewObject>, Cause> {
        let mode = self.mode_to_create(at.dir, mode).await?;
        let arguments = v3::MkDir {
            entry: diropargs(at)?,
            attributes: to_sattr(SetAttributes::mode(mode)),
        };
        self.connection
            .call_non_idempotent(&arguments, new_object)
            .await
    }

    pub(crate) async fn mknod(
        &self,
        at: NameInDir<'_>,
        mode: Mode,
        what: SpecialFile,
    ) -> Result<ChangeOutcome<NewObject>, Cause> {
        let mode = self.mode_to_create(at.dir, mode).await?;
        let attributes = to_sattr(SetAttributes::mode(mode));
        let device = |Device { major, minor }| v3::Device { major, minor };
        let arguments = v3::MkNod {
            entry: diropargs(at)?,
            what: match what {
                SpecialFile::Fifo => v3::Special::Fifo(attributes),
                SpecialFile::Socket => v3::Special::Socket(attributes),
                SpecialFile::BlockDevice(rdev) => {
                    v3::Special::BlockDevice(attributes, device(rdev))
                }
                SpecialFile::CharacterDevice(rdev) => {
                    v3::Special::CharacterDevice(attributes, device(rdev))
                }
            },
        };
        self.connection
            .call_non_idempotent(&arguments, new_object)
            .await
    }

    pub(crate) async fn symlink(
        &self,
        at: NameInDir<'_>,
        to: Bytes,
    ) -> Result<ChangeOutcome<NewObject>, Cause> {
        // illumos demands a mode. go-nfs would give it to the target, and fail if there is none.
        let mode = (!self.is_go_nfs).then_some(0o777);
        let arguments = v3::Symlink {
            entry: diropargs(at)?,
            attributes: v3::SetAttributes {
                mode,
                ..Default::default()
            },
            target: to.into(),
        };
        self.connection
            .call_non_idempotent(&arguments, new_object)
            .await
    }

    pub(crate) async fn hard_link(
        &self,
        file: Handle,
        at: NameInDir<'_>,
    ) -> Result<ChangeOutcome<()>, Cause> {
        let file = to_v3_handle(file)?;
        let entry = diropargs(at)?;
        self.connection
            .call_non_idempotent(&v3::Link { file, entry }, drop)
            .await
    }

    pub(crate) async fn remove(
        &self,
        at: NameInDir<'_>,
        what: FileType,
    ) -> Result<ChangeOutcome<()>, Cause> {
        let entry = diropargs(at)?;
        match what {
            FileType::Directory => {
                self.connection
                    .call_non_idempotent(&v3::RmDir { entry }, drop)
                    .await
            }
            _ => {
                self.connection
                    .call_non_idempotent(&v3::Remove { entry }, drop)
                    .await
            }
        }
    }

    pub(crate) async fn rename(
        &self,
        set_first: Option<(Handle, SetAttributes)>,
        from: NameInDir<'_>,
        to: NameInDir<'_>,
    ) -> Result<ChangeOutcome<()>, Cause> {
        if let Some((file, attributes)) = set_first {
            self.set_attributes(file, attributes).await?;
        }
        let from = diropargs(from)?;
        let to = diropargs(to)?;
        self.connection
            .call_non_idempotent(&v3::Rename { from, to }, drop)
            .await
    }
}

fn advance<'a, E>(
    cursor: &mut ListingCursor,
    listing: v3::Listing<E>,
    parts: impl Fn(E) -> (v3::Entry<'a>, Option<Node>),
) -> Result<Page, Cause> {
    let entries = listing.entries.0.into_iter().map(parts);
    let entries = entries.map(|(entry, node)| (entry.cookie, entry.name, node));
    cursor.advance(entries, listing.verifier, listing.eof)
}

fn new_object(created: v3::Created) -> NewObject {
    let file = created.object.zip(created.attributes);
    NewObject {
        node: file.map(|(handle, attributes)| node(handle, attributes)),
        written: None,
    }
}

fn diropargs(NameInDir { dir, name }: NameInDir<'_>) -> Result<v3::DirOpArgs<'_>, Cause> {
    let dir = to_v3_handle(dir)?;
    Ok(v3::DirOpArgs { dir, name })
}
