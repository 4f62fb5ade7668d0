//! A file system as clients may see it, whichever version of the protocol they speak.
//!
//! A front end never touches the [`FileSystem`]. It goes through an [`Actor`], whose methods check
//! the call against the export's rules and the mode bits, and then act on the very node that they
//! checked.

mod attributes;
mod change;
mod directory;
mod extents;
mod file;
mod generation;
mod handle;
mod identity;
mod open;
mod permission;
mod xattrs;

use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;

use flitfs_fs::{Access, Attributes, Context, Error, FileId, FileSystem, FileType, Result};
use flitfs_nfs::v3::Handle;
use flitfs_rpc::Credential;

pub(crate) use self::change::Change;
use self::change::Changes;
use self::generation::Generations;
pub(crate) use self::handle::HandleError;
use self::handle::Handles;
pub(crate) use self::identity::{Identities, Identity};
pub use self::identity::{Squash, User};
pub(crate) use self::open::{LockHolder, OpenFile};
use crate::refusals::Refusals;

pub(crate) struct Export<F> {
    fs: Arc<F>,
    handles: Handles,
    /// Differs each time that a server starts.
    boot: u64,
    writable: bool,
    identities: Identities,
    changes: Changes,
    generations: Generations,
    recalls: Arc<dyn Recalls>,
}

/// Whoever has promised clients that files will not change without their knowing.
pub(crate) trait Recalls: Send + Sync {
    /// Asks those clients to let go, and fails with [`Error::TryLater`] until they have.
    fn before_change(&self, files: &[FileId]) -> Result<()>;
}

impl<F: FileSystem> Export<F> {
    pub(crate) fn new(
        fs: Arc<F>,
        key: [u8; 16],
        boot: [u8; 8],
        writable: bool,
        identities: Identities,
        recalls: Arc<dyn Recalls>,
    ) -> Self {
        Self {
            handles: Handles::new(key, &fs.root()),
            fs,
            boot: u64::from_ne_bytes(boot),
            writable,
            identities,
            changes: Changes::new(),
            generations: Generations::new(),
            recalls,
        }
    }

    pub(crate) fn squash_user(&self) -> User {
        self.identities.squash_user()
    }

    /// Who a caller counts as here.
    pub(crate) fn identify<'a>(&'a self, credential: &'a Credential) -> Identity<'a> {
        self.identities.identify(credential)
    }

    pub(crate) fn actor<'a>(
        &'a self,
        identity: &'a Identity<'a>,
        client: IpAddr,
        may_block: bool,
        refusals: &'a Refusals,
    ) -> Actor<'a, F> {
        Actor {
            export: self,
            fs: &self.fs,
            cx: Context::new(identity.caller(), may_block),
            is_demoted_root: identity.is_demoted_root,
            client,
            refusals,
        }
    }
}

/// One caller at work on an export, for the length of one call.
pub(crate) struct Actor<'a, F> {
    export: &'a Export<F>,
    fs: &'a F,
    cx: Context<'a>,
    is_demoted_root: bool,
    client: IpAddr,
    refusals: &'a Refusals,
}

impl<'a, F: FileSystem> Actor<'a, F> {
    pub(crate) fn client(&self) -> IpAddr {
        self.client
    }

    /// The caller, after any squashing.
    pub(crate) fn uid(&self) -> u32 {
        self.cx.caller.uid
    }

    pub(crate) fn handle(&self, id: &FileId) -> Handle {
        self.export.handles.seal(id)
    }

    /// The id in a handle that this export gave out.
    pub(crate) fn verify(&self, handle: &[u8]) -> Result<FileId, HandleError> {
        self.export
            .handles
            .open(handle)
            .inspect_err(|error| self.log_refusal(error))
    }

    pub(crate) fn root(&self) -> Result<Object<F>> {
        self.resolve(self.fs.root())
    }

    pub(crate) fn resolve(&self, id: FileId) -> Result<Object<F>> {
        let (node, attributes) = self.fs.resolve(&self.cx, &id)?;
        Ok(Object {
            id,
            node,
            attributes,
            opened: Access::default(),
        })
    }

    /// Announces a change to a file. Call it before resolving that file.
    pub(crate) fn begin_change(&self, id: &FileId) -> Change<'a> {
        self.export.changes.begin(id)
    }

    pub(crate) fn log_refusal(&self, why: impl Display) {
        self.refusals.log(self.client, why);
    }

    /// Makes a change that the caller is allowed to make, to every file that it touches.
    fn changing<T>(&self, files: &[FileId], change: impl FnOnce() -> Result<T>) -> Result<T> {
        self.export.recalls.before_change(files)?;
        let outcome = change();
        // Other failures may come half way.
        let did_nothing = matches!(
            outcome,
            Err(Error::WouldBlock
                | Error::Exists
                | Error::NotFound
                | Error::NotEmpty
                | Error::NoXattr
                | Error::Unsupported)
        );
        if !did_nothing {
            files
                .iter()
                .for_each(|id| self.export.generations.advance(id));
        }
        outcome
    }

    fn ensure_writable(&self) -> Result<()> {
        if !self.export.writable {
            self.log_refusal("the export is read-only; to allow changes, add --rw");
            return Err(Error::ReadOnly);
        }
        Ok(())
    }

    /// Passes a verdict on, and explains the one that surprises people: root being denied.
    fn enforce<T>(&self, verdict: Result<T>) -> Result<T> {
        if verdict.is_err() && self.is_demoted_root {
            let uid = self.cx.caller.uid;
            self.log_refusal(format_args!(
                "root counts as user {uid}, who lacks permission; see --squash-to and --no-root-squash"
            ));
        }
        verdict
    }
}

/// A resolved file.
pub(crate) struct Object<F: FileSystem> {
    pub(crate) id: FileId,
    /// As they were when it was resolved.
    pub(crate) attributes: Attributes,
    node: F::Node,
    /// What an open allows, whatever the mode has become.
    opened: Access,
}

impl<F: FileSystem> Object<F> {
    pub(crate) fn ensure_directory(&self) -> Result<()> {
        match self.attributes.file_type {
            FileType::Directory => Ok(()),
            _ => Err(Error::NotDirectory),
        }
    }

    fn ensure_regular(&self) -> Result<()> {
        match self.attributes.file_type {
            FileType::Regular => Ok(()),
            FileType::Directory => Err(Error::IsDirectory),
            _ => Err(Error::Invalid),
        }
    }
}

/// The largest size or offset of a file. Linux takes anything greater for a negative number.
const OFFSET_MAX: u64 = i64::MAX as u64;

#[cfg(test)]
mod tests;
