//! File systems as clients may see them, whichever version of the protocol they speak.
//!
//! A front end never touches a [`FileSystem`]. It goes through an [`Actor`], whose methods check
//! the call against the export's rules and the file's permissions, and then act on the very node
//! that they checked.
//!
//! The [`Table`] holds the exports, and a [`View`] is what one connection has of it. A [`FileId`]
//! says which export its file was reached through, so each file is judged by that export's rules
//! however many exports one call touches.

mod attributes;
mod change;
mod crossing;
mod directory;
mod exclusion;
mod extents;
mod file;
mod generation;
mod handle;
mod mount_path;
mod object;
mod open;
mod permission;
mod pseudo;
mod subtree;
mod table;
mod tree;
mod view;
mod visit;
mod xattrs;

use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;

use flitfs_fs::{Access, Error, FileSystem, Result, Timestamp};
use flitfs_nfs::v3::Handle;
use flitfs_rpc::Credential;

pub(crate) use self::change::Change;
use self::change::Changes;
use self::generation::Generations;
pub(crate) use self::handle::HandleError;
pub(crate) use self::object::{Entry, FileId, Object};
pub(crate) use self::open::{LockHolder, OpenFile};
pub(crate) use self::table::{Export, Store, Table, TableError};
pub(crate) use self::view::{Port, View};
use crate::metrics::{Event, Metrics};
use crate::policy::{NO_ID, Source};
use crate::refusals::Refusals;

/// What all exports share, and a reload keeps.
///
/// Changes are counted by the back end's id alone, so that exports which overlap see each other's.
pub(crate) struct Shared {
    pub(crate) refusals: Refusals,
    pub(crate) metrics: Option<Arc<Metrics>>,
    changes: Changes,
    generations: Generations,
    recalls: Arc<dyn Recalls>,
}

/// Whoever has promised clients that files will not change without their knowing.
pub(crate) trait Recalls: Send + Sync {
    /// Asks those clients to let go, and fails with [`Error::TryLater`] until they have.
    fn before_change(&self, files: &[FileId]) -> Result<()>;
}

impl Shared {
    pub(crate) fn new(recalls: Arc<dyn Recalls>) -> Self {
        Self {
            refusals: Refusals::default(),
            metrics: None,
            changes: Changes::new(),
            generations: Generations::new(),
            recalls,
        }
    }

    pub(crate) fn count(&self, event: Event) {
        if let Some(metrics) = &self.metrics {
            metrics.count(event);
        }
    }
}

/// One caller at work, for the length of one call.
pub(crate) struct Actor<'a, F> {
    pub(crate) shared: &'a Shared,
    pub(crate) view: &'a View<F>,
    pub(crate) credential: &'a Credential,
    /// The caller's groups, if the server looks them up itself.
    pub(crate) groups: Option<&'a [u32]>,
    pub(crate) protocol: Protocol,
    pub(crate) may_block: bool,
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Protocol {
    Mount,
    V3,
    V4,
}

impl<'a, F: FileSystem> Actor<'a, F> {
    pub(crate) fn client(&self) -> IpAddr {
        self.view.client
    }

    /// The caller, after any squashing by the export of `id`.
    pub(crate) fn uid(&self, id: &FileId) -> u32 {
        self.visit_for(id).map_or(NO_ID, |it| it.caller().uid)
    }

    /// Whether calls need AUTH_SYS, as `sec=sys` demands.
    pub(crate) fn needs_credentials(&self) -> bool {
        self.view.table.source == Source::File
    }

    pub(crate) fn handle(&self, id: &FileId) -> Handle {
        self.view.table.handles(id.export).seal(&id.file)
    }

    /// The id in a handle that was given out for an export that the caller still has.
    pub(crate) fn verify(&self, handle: &[u8]) -> Result<FileId, HandleError> {
        let (table, export) = (&self.view.table, handle::tag_of(handle));
        let file = table.handles(export).open(handle);
        let file = file.inspect_err(|error| self.log_refusal(error))?;
        if let Some(position) = table.position(export) {
            self.options(position).map_err(HandleError::Refused)?;
        }
        Ok(FileId { export, file })
    }

    pub(crate) fn resolve(&self, id: FileId) -> Result<Object<F>> {
        let Some(position) = self.view.table.position(id.export) else {
            return self.pseudo(id.file.to_u64().ok_or(Error::Stale)?);
        };
        let visit = self.visit(position, position)?;
        let found = visit.fs.resolve(&visit.cx(), &id.file)?;
        visit.admit(id, found, Access::default())
    }

    /// Announces a change to a file. Call it before resolving that file.
    pub(crate) fn begin_change(&self, id: &FileId) -> Change<'a> {
        self.shared.changes.begin(&id.file)
    }

    pub(crate) fn log_refusal(&self, why: impl Display) {
        self.shared.refusals.log(self.client(), why);
    }

    /// Makes a change that the caller is allowed to make, to every file that it touches.
    fn changing<T>(&self, files: &[FileId], change: impl FnOnce() -> Result<T>) -> Result<T> {
        self.shared.recalls.before_change(files)?;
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
            let now = Timestamp::now();
            for id in files {
                self.shared.generations.advance(&id.file, now);
            }
        }
        outcome
    }
}

/// The largest size or offset of a file. Linux takes anything greater for a negative number.
const OFFSET_MAX: u64 = i64::MAX as u64;

#[cfg(test)]
mod tests;
