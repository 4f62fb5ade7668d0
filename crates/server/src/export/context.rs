//! A request's context within one export, and on one file.
//!
//! A [`RequestContext`] knows only who the caller is. An [`ExportContext`] adds one export:
//! its back end, its options for this client, and who the caller is after squashing. A
//! [`FileContext`] adds one resolved file, on which it runs the permission checks.

use std::fmt;
use std::ops::Deref;

use flitfs_fs::{self as fs, Attributes, Caller, Context, Error, Result};

use super::object::ObjectKind;
use super::{
    Backend, BackendInstance, Entry, FileId, Node, Object, RequestContext, ServedExport, permission,
};
use crate::policy::{Identity, Options};

/// A request within one export.
pub(super) struct ExportContext<'a> {
    pub(super) request: &'a RequestContext<'a>,
    /// The export's position in the table.
    pub(super) position: usize,
    pub(super) export: &'a ServedExport,
    pub(super) fs: &'a Backend,
    /// The export's own options, which say what belongs to it and which fsid it has.
    pub(super) own_options: &'a Options,
    /// The options of the governing export, which say what is allowed. They differ from
    /// `own_options` only on a mount that is an export itself.
    pub(super) options: &'a Options,
    /// Whether those options let the caller's flavor change files.
    pub(super) is_writable: bool,
    identity: Identity<'a>,
}

/// Translates a back end's fsids into those that clients see.
pub(super) struct FsidMap<'a> {
    instance: &'a BackendInstance,
    /// The back end's fsid of the export's top file system, and the one that `fsid=` gives it.
    fsid_override: Option<(u64, u64)>,
}

impl FsidMap<'_> {
    pub(super) fn apply(&self, attributes: &mut Attributes) {
        attributes.fsid = match self.fsid_override {
            Some((top, configured)) if attributes.fsid == top => configured,
            _ => self.instance.client_fsid(attributes.fsid),
        };
    }
}

/// A request on one file of a back end.
pub(super) struct FileContext<'a> {
    export_context: ExportContext<'a>,
    pub(super) file: &'a Object,
    pub(super) node: &'a Node,
}

impl RequestContext<'_> {
    /// The context for a call on `file`. A synthetic directory has no back end, so it fails with
    /// [`Error::ReadOnly`].
    pub(super) fn file_context<'a>(&'a self, file: &'a Object) -> Result<FileContext<'a>> {
        let ObjectKind::Real {
            ref node,
            export,
            governing_export,
        } = file.kind
        else {
            return Err(Error::ReadOnly);
        };
        let export_context = self.export_context(export, governing_export)?;
        Ok(FileContext {
            export_context,
            file,
            node,
        })
    }

    /// The contexts for a call on two files, which must be in the same export.
    pub(super) fn file_contexts<'a>(
        &'a self,
        files: [&'a Object; 2],
    ) -> Result<[FileContext<'a>; 2]> {
        let [first, second] = files;
        if first.id.export != second.id.export {
            return Err(Error::CrossDevice);
        }
        Ok([self.file_context(first)?, self.file_context(second)?])
    }

    /// The context for the export through which `id` was reached.
    pub(super) fn export_context_of(&self, id: &FileId) -> Result<ExportContext<'_>> {
        let position = self.view.table.position(id.export).ok_or(Error::Stale)?;
        self.export_context(position, position)
    }

    /// The context for the export at `position`, with the permissions that the export at
    /// `governing_export` gives.
    pub(super) fn export_context(
        &self,
        position: usize,
        governing_export: usize,
    ) -> Result<ExportContext<'_>> {
        let export = &self.view.table.exports[position];
        let (options, flavor_options) = self.checked_options(governing_export)?;
        Ok(ExportContext {
            request: self,
            position,
            export,
            fs: &export.instance.fs,
            own_options: self.view.options(position).ok_or(Error::Stale)?,
            options,
            is_writable: flavor_options.writable,
            identity: options
                .squash_rules
                .identify(flavor_options.squash, self.ids, self.groups),
        })
    }
}

impl ExportContext<'_> {
    /// Who the caller is in this export, after any squashing.
    pub(super) fn caller(&self) -> Caller<'_> {
        self.identity.caller()
    }

    /// The back end's context for acting with the caller's identity.
    pub(super) fn as_caller(&self) -> Context<'_> {
        Context::new(self.caller()).with_resources(&self.request.resources)
    }

    /// The back end's context for what the server looks up on its own behalf, whatever the caller
    /// may do.
    pub(super) fn as_server(&self) -> Context<'_> {
        Context::new(Caller::ROOT).with_resources(&self.request.resources)
    }

    /// The id of the back end's `file` as it is reached through this export.
    pub(super) fn id(&self, file: fs::FileId) -> FileId {
        let export = self.export.tag();
        FileId { export, file }
    }

    /// Translates one of the back end's entries into what clients see.
    pub(super) async fn map_entry(&self, mut found: fs::Entry) -> Result<Entry> {
        self.fsid_map().await?.apply(&mut found.attributes);
        Ok(Entry {
            id: self.id(found.id),
            attributes: found.attributes,
        })
    }

    pub(super) async fn fsid_map(&self) -> Result<FsidMap<'_>> {
        let instance = &*self.export.instance;
        let fsid_override = match self.own_options.fsid {
            Some(configured) => Some((instance.top_fsid(&self.as_caller()).await?, configured)),
            None => None,
        };
        Ok(FsidMap {
            instance,
            fsid_override,
        })
    }

    pub(super) fn ensure_writable(&self) -> Result<()> {
        if !self.is_writable {
            self.log_refusal("the export is read-only", self.options.advice.read_only);
            return Err(Error::ReadOnly);
        }
        Ok(())
    }

    /// Runs one of the checks of [`permission`] on `node`, with what its ACL adds to its mode.
    pub(super) async fn evaluate_on<T>(
        &self,
        node: &Node,
        file: &Attributes,
        check: impl FnOnce(&Caller, &Attributes) -> T,
    ) -> Result<T> {
        let caller = self.caller();
        if permission::acl_could_add(&caller, file)
            && let Some(access) = self.fs.acl(&self.as_caller(), node).await?
        {
            return Ok(check(&caller, &permission::under_acl(file, access)));
        }
        Ok(check(&caller, file))
    }

    /// Returns the `outcome` of a permission check, and logs the one denial that surprises people:
    /// that of a squashed root.
    pub(super) fn explain_denial<T>(&self, outcome: Result<T>) -> Result<T> {
        if outcome.is_err() && self.identity.is_squashed_root {
            let uid = self.caller().uid;
            self.log_refusal(
                format_args!("root counts as user {uid}, who lacks permission"),
                self.options.advice.root_squashed,
            );
        }
        outcome
    }

    /// Logs a refusal and the advice on it. The line names the export, unless its path is `/`, as
    /// it is for a directory that is served alone.
    pub(super) fn log_refusal(&self, why: impl fmt::Display, advice: &str) {
        let request = self.request;
        let path = &self.export.paths[0];
        if path.parent().is_some() {
            request.log_refusal(format_args!("{path:?}: {why}; {advice}"));
        } else {
            request.log_refusal(format_args!("{why}; {advice}"));
        }
    }
}

impl FileContext<'_> {
    /// Runs one of the checks of [`permission`] on the file, and fails if it denies the call.
    pub(super) async fn check<T>(
        &self,
        check: impl FnOnce(&Caller, &Attributes) -> Result<T>,
    ) -> Result<T> {
        self.explain_denial(self.evaluate(check).await?)
    }

    /// Like [`Self::check`], but for a question such as ACCESS: a denial is an answer, so it is
    /// returned and not logged.
    pub(super) async fn evaluate<T>(
        &self,
        check: impl FnOnce(&Caller, &Attributes) -> T,
    ) -> Result<T> {
        self.evaluate_on(self.node, &self.file.attributes, check)
            .await
    }
}

impl<'a> Deref for FileContext<'a> {
    type Target = ExportContext<'a>;

    fn deref(&self) -> &Self::Target {
        &self.export_context
    }
}
