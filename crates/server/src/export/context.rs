//! A caller inside one export: who they count as there, and what its rules allow them.

use std::ops::Deref;

use flitfs_fs::{self as fs, Attributes, Caller, Context, Error, Result};
use flitfs_rpc::Credential;

use super::object::ObjectKind;
use super::{
    Backend, Entry, FileId, Node, Object, Port, Protocol, RequestContext, ServedExport, Store,
    permission,
};
use crate::policy::{Identity, Options};

pub(super) struct ExportContext<'a> {
    pub(super) request: &'a RequestContext<'a>,
    pub(super) position: usize,
    pub(super) export: &'a ServedExport,
    pub(super) fs: &'a Backend,
    /// The export's own options, which say what belongs to it and under which fsid.
    pub(super) own_options: &'a Options,
    /// The options that say what is allowed.
    pub(super) options: &'a Options,
    identity: Identity<'a>,
}

/// Turns a back end's fsids into those that clients are told.
pub(super) struct FsidMap<'a> {
    store: &'a Store,
    /// The fsid of the export's top file system, and the one that `fsid=` gives it.
    fsid_override: Option<(u64, u64)>,
}

impl FsidMap<'_> {
    pub(super) fn apply(&self, mut attributes: Attributes) -> Attributes {
        attributes.fsid = match self.fsid_override {
            Some((top, configured)) if attributes.fsid == top => configured,
            _ => self.store.client_fsid(attributes.fsid),
        };
        attributes
    }
}

/// A visit to one file.
pub(super) struct FileContext<'a> {
    export_context: ExportContext<'a>,
    pub(super) file: &'a Object,
    pub(super) node: &'a Node,
}

impl RequestContext<'_> {
    /// A directory that the server makes up fails with [`Error::ReadOnly`].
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

    /// For a call on two files, which must be in one export.
    pub(super) fn file_contexts<'a>(
        &'a self,
        files: [&'a Object; 2],
    ) -> Result<[FileContext<'a>; 2]> {
        match files[0].id.export == files[1].id.export {
            true => Ok([self.file_context(files[0])?, self.file_context(files[1])?]),
            false => Err(Error::CrossDevice),
        }
    }

    pub(super) fn export_context_of(&self, id: &FileId) -> Result<ExportContext<'_>> {
        let position = self.view.table.position(id.export).ok_or(Error::Stale)?;
        self.export_context(position, position)
    }

    /// Enters the export at `position`, under the rules of that at `governing_export`.
    pub(super) fn export_context(
        &self,
        position: usize,
        governing_export: usize,
    ) -> Result<ExportContext<'_>> {
        let (export, options) = (
            &self.view.table.exports[position],
            self.checked_options(governing_export)?,
        );
        Ok(ExportContext {
            request: self,
            position,
            export,
            fs: &export.store.fs,
            own_options: self.view.options(position).ok_or(Error::Stale)?,
            options,
            identity: options.identities.identify(self.credential, self.groups),
        })
    }

    /// The caller's terms for an export, or the error that Linux nfsd refuses it with.
    pub(super) fn checked_options(&self, position: usize) -> Result<&Options> {
        let refuse = |why: &str, error| {
            let path = &self.view.table.exports[position].paths[0];
            self.log_refusal(format_args!("{path:?} {why}"));
            Err(error)
        };
        let Some(options) = self.view.options(position) else {
            return refuse("is not exported to that host", Error::Stale);
        };
        if !self.view.satisfies_secure(options) {
            let why = match self.view.port {
                Port::Rdma => &format!(
                    "is secure, and RDMA has no privileged ports; {}",
                    options.advice.rdma_to_secure_export
                ),
                _ => {
                    "is secure, and the source port is not privileged; \
                     run the client as root, or export it as insecure"
                }
            };
            return refuse(why, Error::NotPermitted);
        }
        if *self.credential == Credential::None
            && options.needs_credentials
            && self.protocol != Protocol::Mount
        {
            return refuse("needs AUTH_SYS; mount with sec=sys", Error::AccessDenied);
        }
        Ok(options)
    }
}

impl ExportContext<'_> {
    pub(super) fn caller(&self) -> Caller<'_> {
        self.identity.caller()
    }

    pub(super) fn as_caller(&self) -> Context<'_> {
        Context::new(self.caller()).with_resources(&self.request.resources)
    }

    /// For what the server looks up on its own behalf, whatever the caller may do.
    pub(super) fn as_server(&self) -> Context<'_> {
        Context::new(Caller::ROOT).with_resources(&self.request.resources)
    }

    pub(super) fn id(&self, file: fs::FileId) -> FileId {
        let export = self.export.tag();
        FileId { export, file }
    }

    pub(super) async fn map_entry(&self, found: fs::Entry) -> Result<Entry> {
        Ok(Entry {
            id: self.id(found.id),
            attributes: self.map_attributes(found.attributes).await?,
        })
    }

    /// Attributes as clients are told them.
    pub(super) async fn map_attributes(&self, attributes: Attributes) -> Result<Attributes> {
        Ok(self.fsid_map().await?.apply(attributes))
    }

    pub(super) async fn fsid_map(&self) -> Result<FsidMap<'_>> {
        let store = &*self.export.store;
        let fsid_override = match self.own_options.fsid {
            Some(configured) => Some((store.top_fsid(&self.as_caller()).await?, configured)),
            None => None,
        };
        Ok(FsidMap {
            store,
            fsid_override,
        })
    }

    pub(super) fn ensure_writable(&self) -> Result<()> {
        if !self.options.writable {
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

    /// Passes a verdict on, and explains the one that surprises people: root being denied.
    pub(super) fn explain_denial<T>(&self, outcome: Result<T>) -> Result<T> {
        if outcome.is_err() && self.identity.is_demoted_root {
            let uid = self.caller().uid;
            self.log_refusal(
                format_args!("root counts as user {uid}, who lacks permission"),
                self.options.advice.root_squashed,
            );
        }
        outcome
    }

    /// Names the export, unless it is `/`, as a directory that is served alone is.
    pub(super) fn log_refusal(&self, why: impl std::fmt::Display, advice: &str) {
        let (request, path) = (self.request, &self.export.paths[0]);
        if self.export.paths[0].parent().is_some() {
            request.log_refusal(format_args!("{path:?}: {why}; {advice}"));
        } else {
            request.log_refusal(format_args!("{why}; {advice}"));
        }
    }
}

impl FileContext<'_> {
    /// Runs one of the checks of [`permission`] on the file.
    pub(super) async fn check<T>(
        &self,
        check: impl FnOnce(&Caller, &Attributes) -> Result<T>,
    ) -> Result<T> {
        self.explain_denial(self.evaluate(check).await?)
    }

    /// The same for a question, to which no is no refusal.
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
