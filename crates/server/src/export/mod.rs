//! File systems as clients may see them, whichever version of the protocol they speak.
//!
//! A front end never touches a [`Backend`]. It goes through a [`RequestContext`], whose methods check
//! the call against the export's rules and the file's permissions, and then act on the very node
//! that they checked.
//!
//! The [`ExportTable`] holds the exports, and a [`ExportView`] is what one connection has of it. A [`FileId`]
//! says which export its file was reached through, so each file is judged by that export's rules
//! however many exports one call touches.

mod account;
mod attributes;
mod backend;
mod change;
mod change_attribute;
mod context;
mod crossing;
mod directory;
mod exclusion;
mod extents;
mod file;
mod handle;
mod instance;
mod mount_path;
mod object;
mod open;
mod permission;
mod pseudo;
mod subtree;
mod table;
mod tree;
mod view;
mod wait_tracker;
mod xattrs;

use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;

use flitfs_fs::{Access, CallResources, Error, Pool, Result, Timestamp};
use flitfs_nfs::v3::Handle;
use flitfs_rpc::Credential;

pub(crate) use self::account::Account;
pub(crate) use self::backend::{Backend, Node};
pub(crate) use self::change::Change;
use self::change::ChangeTracker;
use self::change_attribute::ChangeAttributes;
pub(crate) use self::handle::HandleError;
pub(crate) use self::instance::{Closed, Store, StoreSettings, Way};
pub(crate) use self::object::{Entry, FileId, Object};
pub(crate) use self::open::{LockHolder, OpenFile};
pub(crate) use self::table::{ExportTable, Nested, ServedExport, TableError};
pub(crate) use self::view::{ExportView, Port};
use crate::metrics::{Event, Metrics};
use crate::policy::NO_ID;
use crate::refusals::RefusalLog;

/// What all exports share, and a reload keeps.
pub(crate) struct CommonState {
    pub(crate) refusals: RefusalLog,
    pub(crate) metrics: Option<Arc<Metrics>>,
    changes: ChangeTracker,
    change_attributes: ChangeAttributes,
    recalls: Arc<dyn Recalls>,
}

/// Whoever has promised clients that files will not change without their knowing.
pub(crate) trait Recalls: Send + Sync {
    /// Asks those clients to let go, and fails with [`Error::TryLater`] until they have.
    fn before_change(&self, files: &[FileId]) -> Result<()>;
}

impl CommonState {
    pub(crate) fn new(recalls: Arc<dyn Recalls>) -> Self {
        Self {
            refusals: RefusalLog::default(),
            metrics: None,
            changes: ChangeTracker::new(),
            change_attributes: ChangeAttributes::new(),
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
pub(crate) struct RequestContext<'a> {
    pub(crate) shared: &'a CommonState,
    pub(crate) view: &'a ExportView,
    pub(crate) credential: &'a Credential,
    /// The caller's groups, if the server looks them up itself.
    pub(crate) groups: Option<&'a [u32]>,
    pub(crate) protocol: Protocol,
    resources: CallResources<'a>,
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Protocol {
    Mount,
    V3,
    V4,
}

impl<'a> RequestContext<'a> {
    pub(crate) fn new(
        shared: &'a CommonState,
        view: &'a ExportView,
        credential: &'a Credential,
        groups: Option<&'a [u32]>,
        protocol: Protocol,
        pool: &'a Pool,
    ) -> Self {
        Self {
            shared,
            view,
            credential,
            groups,
            protocol,
            resources: CallResources::new(pool),
        }
    }

    pub(crate) fn client(&self) -> IpAddr {
        self.view.client
    }

    /// The caller, after any squashing by the export of `id`.
    pub(crate) fn uid(&self, id: &FileId) -> u32 {
        self.export_context_of(id)
            .map_or(NO_ID, |it| it.caller().uid)
    }

    /// Whether calls on `id` need AUTH_SYS, as `sec=sys` demands. The way to the exports does if any
    /// of them does, since a client keeps the flavor that it mounted with.
    pub(crate) fn needs_credentials(&self, id: &FileId) -> bool {
        let needs = |position| {
            self.view
                .options(position)
                .is_some_and(|it| it.needs_credentials)
        };
        match self.view.table.position(id.export) {
            Some(position) => needs(position),
            None => (0..self.view.table.exports.len()).any(needs),
        }
    }

    pub(crate) fn handle(&self, id: &FileId) -> Handle {
        self.view.table.signer(id.export).sign(&id.file)
    }

    /// The id in a handle that was given out for an export that the caller still has.
    pub(crate) fn verify(&self, handle: &[u8]) -> Result<FileId, HandleError> {
        let (table, export) = (&self.view.table, handle::tag_of(handle));
        if self.view.may_be_awaited(export) {
            return Err(HandleError::Refused(Error::TryLater));
        }
        let file = table.signer(export).verify(handle);
        let file = file.inspect_err(|error| match error {
            HandleError::Foreign => {
                self.log_refusal(format_args!("{error}; {}", table.advice.foreign_handle));
            }
            _ => self.log_refusal(error),
        })?;
        if let Some(position) = table.position(export) {
            self.checked_options(position)
                .map_err(HandleError::Refused)?;
        }
        Ok(FileId { export, file })
    }

    pub(crate) async fn resolve(&self, id: FileId) -> Result<Object> {
        let Some(position) = self.view.table.position(id.export) else {
            return self.pseudo(id.file.to_u64().ok_or(Error::Stale)?);
        };
        let context = self.export_context(position, position)?;
        let found = context.fs.resolve(&context.as_caller(), &id.file).await?;
        context.make_object(id, found, Access::default()).await
    }

    /// Announces a change to a file. Call it before resolving that file.
    pub(crate) fn begin_change(&self, id: &FileId) -> Change<'a> {
        self.shared.changes.begin(self.change_key(id))
    }

    /// Names a file for change tracking. Exports that overlap agree on it, and so see each other's changes.
    fn change_key<'i>(&self, id: &'i FileId) -> (Option<u64>, &'i flitfs_fs::FileId) {
        let table = &self.view.table;
        let id_space = |position: usize| table.exports[position].store.settings.id_space;
        (table.position(id.export).map(id_space), &id.file)
    }

    pub(crate) fn log_refusal(&self, why: impl Display) {
        self.shared.refusals.log(self.client(), why);
    }

    /// Makes a change that the caller is allowed to make, to every file that it touches.
    async fn apply_change<T>(
        &self,
        files: &[FileId],
        change: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.shared.recalls.before_change(files)?;
        let outcome = change.await;
        // Other failures may come half way.
        let did_nothing = matches!(
            outcome,
            Err(Error::TryLater
                | Error::Exists
                | Error::NotFound
                | Error::NotEmpty
                | Error::NoXattr
                | Error::Unsupported)
        );
        if !did_nothing {
            let now = Timestamp::now();
            for id in files {
                self.shared
                    .change_attributes
                    .note_change(self.change_key(id), now);
            }
        }
        outcome
    }
}

/// The largest size or offset of a file. Linux takes anything greater for a negative number.
const OFFSET_MAX: u64 = i64::MAX as u64;

#[cfg(test)]
pub(crate) mod tests;
