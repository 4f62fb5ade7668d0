//! Making files of every type, and hard links.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bytes::Bytes;

use super::file::OpenFile;
use super::{AccessMask, Mount, Protocol};
use crate::model::{
    ChangeOutcome, Handle, NameInDir, Naming, NewObject, Node, SetAttributes, SpecialFile,
    WriteResult,
};
use crate::v4::LazyOpen;
use crate::{Cause, FileType, Metadata, Mode};

/// How a regular file is made. Each way fails if the name is taken. They differ in what happens if
/// the call [runs twice](super#calls-that-run-twice).
#[derive(Clone, Copy, Debug)]
pub enum Creation<'a> {
    /// A second run fails with "file exists". This suits `O_CREAT` without `O_EXCL`.
    Guarded,
    /// A second run recognizes the file by a verifier, which takes one more call to clear. This
    /// suits `O_EXCL`.
    Exclusive,
    /// The caller has chosen a random name, so a second run takes the file as its own. If all of
    /// the file's contents are given, the same call may write them, as a stable write would.
    Temporary(Option<&'a Bytes>),
}

/// A regular file that was just made.
#[derive(Debug)]
#[non_exhaustive]
pub struct Created {
    /// Its handle and attributes.
    pub node: Node,
    /// The file, which can be read and written whatever its mode.
    pub file: OpenFile,
    /// How many bytes of the contents in [`Creation::Temporary`] it has. The caller writes the
    /// rest.
    pub written: usize,
}

impl Mount {
    /// Makes a regular file, and opens it.
    pub async fn create(
        &self,
        dir: Handle,
        name: &OsStr,
        mode: impl Into<Mode>,
        how: Creation<'_>,
    ) -> Result<Created, Cause> {
        let mode = mode.into();
        let (naming, contents) = match how {
            Creation::Guarded => (Naming::Shared, None),
            Creation::Temporary(contents) => (Naming::Random, contents),
            Creation::Exclusive => {
                let mount = self.clone();
                let name = name.to_owned();
                // Cut short, an exclusive create would leave a file with the wrong mode and times.
                let create = async move {
                    let name = NameInDir::new(dir, &name)?;
                    mount.create_exclusive(name, mode).await
                };
                let connection = self.connection();
                return connection
                    .run_bounded(&connection.exclusive_creates, Box::pin(create))
                    .await;
            }
        };
        let name = NameInDir::new(dir, name)?;
        self.create_guarded(name, mode, contents, naming).await
    }

    /// Makes a directory. Of several clients that make one name, at most one succeeds.
    pub async fn create_dir(
        &self,
        dir: Handle,
        name: &OsStr,
        mode: impl Into<Mode>,
    ) -> Result<Node, Cause> {
        let name = NameInDir::new(dir, name)?;
        let mode = mode.into();
        let outcome = either!(self, mount => mount.create_dir(name, mode).await?);
        Ok(self.new_node(outcome, name, Naming::Shared).await?.0)
    }

    /// Makes a named pipe, a socket or a device. A server usually lets only root make devices.
    pub async fn mknod(
        &self,
        dir: Handle,
        name: &OsStr,
        mode: impl Into<Mode>,
        what: SpecialFile,
    ) -> Result<Node, Cause> {
        let name = NameInDir::new(dir, name)?;
        let mode = mode.into();
        let outcome = either!(self, mount => mount.mknod(name, mode, what).await?);
        Ok(self.new_node(outcome, name, Naming::Shared).await?.0)
    }

    /// Makes a symlink that leads to `target`.
    pub async fn symlink(&self, dir: Handle, name: &OsStr, target: &Path) -> Result<Node, Cause> {
        self.make_symlink(dir, name, target, Naming::Shared).await
    }

    /// Like [`Self::symlink`], for a random name, as with [`Creation::Temporary`].
    pub async fn temporary_symlink(
        &self,
        dir: Handle,
        name: &OsStr,
        target: &Path,
    ) -> Result<Node, Cause> {
        self.make_symlink(dir, name, target, Naming::Random).await
    }

    /// Gives `file` a further name.
    pub async fn hard_link(&self, file: Handle, dir: Handle, name: &OsStr) -> Result<(), Cause> {
        let name = NameInDir::new(dir, name)?;
        let outcome = either!(self, mount => mount.hard_link(file, name).await?);
        outcome.into_created(Naming::Shared)
    }

    async fn make_symlink(
        &self,
        dir: Handle,
        name: &OsStr,
        target: &Path,
        naming: Naming,
    ) -> Result<Node, Cause> {
        let name = NameInDir::new(dir, name)?;
        let target = Bytes::copy_from_slice(target.as_os_str().as_bytes());
        let outcome = either!(self, mount => mount.symlink(name, target).await?);
        Ok(self.new_node(outcome, name, naming).await?.0)
    }

    async fn create_guarded(
        &self,
        name: NameInDir<'_>,
        mode: Mode,
        contents: Option<&Bytes>,
        naming: Naming,
    ) -> Result<Created, Cause> {
        let open = LazyOpen::default();
        let outcome = match &*self.0 {
            Protocol::V3(mount) => mount.create(name, mode).await?,
            Protocol::V4(mount) => {
                let contents = contents.filter(|data| data.len() <= mount.limits.write_bytes);
                mount.create(name, mode, contents, &open).await?
            }
        };
        let (node, written) = self.new_node(outcome, name, naming).await?;
        let file = OpenFile::created(self, node.handle, open);
        Ok(Created {
            node,
            written: written.map_or(0, |written| file.record_write(written)),
            file,
        })
    }

    /// The server keeps the verifier in the file's times until SETATTR replaces them. In NFSv3 the
    /// file has no mode until then either (RFC 1813 §3.3.8, RFC 8881 §18.16.3).
    async fn create_exclusive(&self, name: NameInDir<'_>, mode: Mode) -> Result<Created, Cause> {
        let open = LazyOpen::default();
        let (mode_to_set, outcome) = match &*self.0 {
            Protocol::V3(mount) => (
                Some(mount.final_mode(name.dir, mode).await?),
                mount.create_exclusive(name).await?,
            ),
            Protocol::V4(mount) => (None, mount.create_exclusive(name, mode, &open).await?),
        };
        let handle = match self.new_node(outcome, name, Naming::Shared).await {
            Err(cause) if cause.kind() == ErrorKind::Unsupported => {
                return self.create_guarded(name, mode, None, Naming::Shared).await;
            }
            created => created?.0.handle,
        };
        let metadata = self.replace_verifier(handle, mode_to_set).await;
        if metadata.is_err() && self.check_alive().is_ok() {
            // The caller is told that it has no lock file, and so would never remove this one.
            let _ = self.remove(name, FileType::Regular).await;
        }
        Ok(Created {
            node: Node::new(handle, metadata?),
            file: OpenFile::created(self, handle, open),
            written: 0,
        })
    }

    async fn replace_verifier(&self, file: Handle, mode: Option<u32>) -> Result<Metadata, Cause> {
        let times = SetAttributes::server_time();
        let mode_and_times = SetAttributes { mode, ..times };
        let after = match self.set_attributes(file, mode_and_times).await {
            // Some file systems refuse chmod, and have given the file the permissions that they
            // want.
            Err(cause) if cause.is_refusal() && mode.is_some() => {
                self.set_attributes(file, times).await?
            }
            set => set?,
        };
        match after {
            Some(metadata) => Ok(metadata),
            None => self.metadata(file).await,
        }
    }

    /// Whether the permissions of `dir` let this user make files in it.
    async fn may_add_to(&self, dir: Handle) -> bool {
        let needed = AccessMask::EXTEND | AccessMask::LOOKUP;
        // Boxed, since the call is rare and would enlarge the future of every creation.
        let granted = Box::pin(self.access(dir, needed)).await;
        granted.is_ok_and(|granted| granted == needed)
    }

    /// The file that a call has made, which is looked up if the reply does not describe it.
    async fn new_node(
        &self,
        outcome: ChangeOutcome<NewObject>,
        name: NameInDir<'_>,
        naming: Naming,
    ) -> Result<(Node, Option<WriteResult>), Cause> {
        let NewObject { node, written } = match outcome.into_created(naming) {
            Err(Cause::Denied(uid)) if self.may_add_to(name.dir).await => {
                return Err(Cause::CreationRefused(uid));
            }
            created => created?,
        };
        match node {
            Some(node) => Ok((node, written)),
            None => Ok((self.lookup_chain(name, &[]).await?[0], written)),
        }
    }
}
