//! The exports, and the checks that every call passes whichever protocol version it speaks.
//!
//! A front end never touches a [`Backend`]. It calls the methods of a [`RequestContext`], which
//! check the call against the export's options and the file's permissions, and then act on the very
//! node that they checked. A READ, for example, takes three steps:
//!
//! 1. [`RequestContext::verify`] checks the handle's MAC (`handle.rs`) and returns a [`FileId`].
//! 2. [`RequestContext::resolve`] has the back end find that file, and returns an [`Object`].
//! 3. [`RequestContext::read`] (`file.rs`) checks the caller's permission (`permission.rs`) and
//!    reads from the back end (`backend.rs`).
//!
//! The [`ExportTable`] holds all exports, and an [`ExportView`] says which of them one connection
//! may use. Both refer to an export by its *position* in the table. A [`FileId`] names the export
//! through which its file was reached, so each file is checked against the options of its own
//! export, however many exports one call touches.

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
mod path_of;
mod permission;
mod pseudo;
mod security;
mod subtree;
mod table;
mod tree;
mod view;
mod wait_tracker;
mod xattrs;

use std::fmt::Display;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;

use flitfs_fs::{Access, CallResources, Error, Pool, Result, Timestamp};
use flitfs_nfs::v3::Handle;
use flitfs_rpc::Principal;

pub(crate) use self::account::Account;
pub(crate) use self::backend::{Backend, Node};
pub(crate) use self::change::Change;
use self::change::ChangeTracker;
use self::change_attribute::ChangeAttributes;
pub(crate) use self::handle::HandleError;
pub(crate) use self::instance::{BackendInstance, CloseSignal, InstanceSettings, ResolvedPath};
pub(crate) use self::object::{Entry, FileId, Object};
pub(crate) use self::open::{LockHolder, OpenFile};
pub(crate) use self::security::Waiver;
pub(crate) use self::table::{ExportTable, NestedExport, ServedExport, TableError};
pub(crate) use self::view::{ExportView, Port};
use crate::metrics::{Event, Metrics};
use crate::policy::{CallerIds, KeyUsers, NO_ID};
use crate::refusals::RefusalLog;

/// The state that all exports share. It survives a reload.
pub(crate) struct CommonState {
    pub(crate) refusals: RefusalLog,
    pub(crate) metrics: Option<Arc<Metrics>>,
    pub(crate) key_users: Arc<KeyUsers>,
    pub(crate) has_keytab: bool,
    changes: ChangeTracker,
    change_attributes: ChangeAttributes,
    recaller: Arc<dyn DelegationRecaller>,
}

/// Recalls delegations, which promise a client that a file will not change without its knowing.
pub(crate) trait DelegationRecaller: Send + Sync {
    /// Recalls the delegations of `files`, and fails with [`Error::TryLater`] until they are back.
    fn before_change(&self, files: &[FileId]) -> Result<()>;
}

impl CommonState {
    pub(crate) fn new(recaller: Arc<dyn DelegationRecaller>) -> Self {
        Self {
            refusals: RefusalLog::default(),
            metrics: None,
            key_users: Arc::default(),
            has_keytab: false,
            changes: ChangeTracker::new(),
            change_attributes: ChangeAttributes::new(),
            recaller,
        }
    }

    pub(crate) fn count(&self, event: Event) {
        if let Some(metrics) = &self.metrics {
            metrics.count(event);
        }
    }
}

/// The context of one call: who makes it, and which exports their connection may use.
///
/// Its methods are the file operations that the front ends call. Each is in the file of its kind.
pub(crate) struct RequestContext<'a> {
    pub(crate) common: &'a CommonState,
    pub(crate) view: &'a ExportView,
    pub(crate) principal: &'a Principal,
    ids: CallerIds<'a>,
    /// The caller's groups, if the server looks them up itself.
    pub(crate) groups: Option<&'a [u32]>,
    pub(crate) protocol: Protocol,
    /// How many [`Waiver`]s are alive.
    waivers: AtomicU8,
    resources: CallResources<'a>,
}

/// The protocol of a call, and so the front end that serves it. NFSACL counts as NFSv3, and NSM
/// as NLM.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Protocol {
    Listeners,
    Mount,
    Nlm,
    V3,
    V4,
}

impl<'a> RequestContext<'a> {
    pub(crate) fn new(
        common: &'a CommonState,
        view: &'a ExportView,
        principal: &'a Principal,
        groups: Option<&'a [u32]>,
        protocol: Protocol,
        pool: &'a Pool,
    ) -> Self {
        Self {
            common,
            view,
            principal,
            ids: CallerIds::of(principal, &common.key_users),
            groups,
            protocol,
            waivers: AtomicU8::new(0),
            resources: CallResources::new(pool),
        }
    }

    pub(crate) fn client(&self) -> IpAddr {
        self.view.client
    }

    /// The caller's uid, after any squashing by the export of `id`.
    pub(crate) fn uid(&self, id: &FileId) -> u32 {
        self.export_context_of(id)
            .map_or(NO_ID, |context| context.caller().uid)
    }

    /// Makes the file handle for `id`.
    pub(crate) fn handle(&self, id: &FileId) -> Handle {
        self.view.table.signer(id.export).sign(&id.file)
    }

    /// Checks that this server issued `handle` and that the caller may still use its export, and
    /// returns the id in it.
    pub(crate) fn verify(&self, handle: &[u8]) -> Result<FileId, HandleError> {
        let table = &self.view.table;
        let export = handle::tag_of(handle);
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
        let id = FileId { export, file };
        self.check_security(&id).map_err(HandleError::Refused)?;
        Ok(id)
    }

    /// Finds the file that `id` names, and reads its attributes.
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
        self.common.changes.begin(self.change_key(id))
    }

    /// The key under which a file's changes are tracked. Exports that overlap use the same key for
    /// a file, and so see each other's changes.
    fn change_key<'i>(&self, id: &'i FileId) -> (Option<u64>, &'i flitfs_fs::FileId) {
        let table = &self.view.table;
        let id_space = |position: usize| table.exports[position].instance.settings.id_space;
        (table.position(id.export).map(id_space), &id.file)
    }

    pub(crate) fn log_refusal(&self, why: impl Display) {
        self.common.refusals.log(self.client(), why);
    }

    /// Runs `change`, which has passed its permission check and affects `files`. Their delegations
    /// are recalled before it, and their change attributes advance after it.
    async fn apply_change<T>(
        &self,
        files: &[FileId],
        change: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.common.recaller.before_change(files)?;
        let outcome = change.await;
        // These errors mean that nothing changed. Any other may come after a partial change.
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
                self.common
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
