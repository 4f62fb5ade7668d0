//! A caller inside one export: who they count as there, and what its rules allow them.

use std::ops::Deref;

use flitfs_fs::{self as fs, Attributes, Caller, Context, Error, Result};
use flitfs_rpc::Credential;

use super::object::Body;
use super::{
    Backend, Entry, FileId, Node, Object, Port, Protocol, RequestContext, ServedExport, Store,
    permission,
};
use crate::policy::{Identity, Options};

pub(super) struct Visit<'a> {
    pub(super) request: &'a RequestContext<'a>,
    pub(super) position: usize,
    pub(super) export: &'a ServedExport,
    pub(super) fs: &'a Backend,
    /// The export's own options, which say what belongs to it and under which fsid.
    pub(super) layout: &'a Options,
    /// The options that say what is allowed.
    pub(super) options: &'a Options,
    identity: Identity<'a>,
}

/// Turns a back end's fsids into those that clients are told.
pub(super) struct FsidMap<'a> {
    store: &'a Store,
    /// The fsid of the export's top file system, and the one that `fsid=` gives it.
    renamed: Option<(u64, u64)>,
}

impl FsidMap<'_> {
    pub(super) fn apply(&self, mut attributes: Attributes) -> Attributes {
        attributes.fsid = match self.renamed {
            Some((top, shown)) if attributes.fsid == top => shown,
            _ => self.store.shown_fsid(attributes.fsid),
        };
        attributes
    }
}

/// A visit to one file.
pub(super) struct At<'a> {
    visit: Visit<'a>,
    pub(super) file: &'a Object,
    pub(super) node: &'a Node,
}

impl RequestContext<'_> {
    /// A directory that the server makes up fails with [`Error::ReadOnly`].
    pub(super) fn at<'a>(&'a self, file: &'a Object) -> Result<At<'a>> {
        let Body::Real {
            ref node,
            export,
            ruler,
        } = file.body
        else {
            return Err(Error::ReadOnly);
        };
        let visit = self.visit(export, ruler)?;
        Ok(At { visit, file, node })
    }

    /// For a call on two files, which must be in one export.
    pub(super) fn at_both<'a>(&'a self, files: [&'a Object; 2]) -> Result<[At<'a>; 2]> {
        match files[0].id.export == files[1].id.export {
            true => Ok([self.at(files[0])?, self.at(files[1])?]),
            false => Err(Error::CrossDevice),
        }
    }

    pub(super) fn visit_for(&self, id: &FileId) -> Result<Visit<'_>> {
        let position = self.view.table.position(id.export).ok_or(Error::Stale)?;
        self.visit(position, position)
    }

    /// Enters the export at `position`, under the rules of that at `ruler`.
    pub(super) fn visit(&self, position: usize, ruler: usize) -> Result<Visit<'_>> {
        let (export, options) = (&self.view.table.exports[position], self.options(ruler)?);
        Ok(Visit {
            request: self,
            position,
            export,
            fs: &export.store.fs,
            layout: self.view.options(position).ok_or(Error::Stale)?,
            options,
            identity: options.identities.identify(self.credential, self.groups),
        })
    }

    /// The caller's terms for an export, or the error that Linux nfsd refuses it with.
    pub(super) fn options(&self, position: usize) -> Result<&Options> {
        let refuse = |why: &str, error| {
            let path = &self.view.table.exports[position].paths[0];
            self.log_refusal(format_args!("{path:?} {why}"));
            Err(error)
        };
        let Some(options) = self.view.options(position) else {
            return refuse("is not exported to that host", Error::Stale);
        };
        if !self.view.meets(options) {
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

impl Visit<'_> {
    pub(super) fn caller(&self) -> Caller<'_> {
        self.identity.caller()
    }

    pub(super) fn cx(&self) -> Context<'_> {
        Context::new(self.caller()).with_resources(&self.request.resources)
    }

    /// For what the server looks up on its own behalf, whatever the caller may do.
    pub(super) fn server_cx(&self) -> Context<'_> {
        Context::new(Caller::ROOT).with_resources(&self.request.resources)
    }

    pub(super) fn id(&self, file: fs::FileId) -> FileId {
        let export = self.export.tag();
        FileId { export, file }
    }

    pub(super) async fn shown_entry(&self, found: fs::Entry) -> Result<Entry> {
        Ok(Entry {
            id: self.id(found.id),
            attributes: self.shown(found.attributes).await?,
        })
    }

    /// Attributes as clients are told them.
    pub(super) async fn shown(&self, attributes: Attributes) -> Result<Attributes> {
        Ok(self.fsid_map().await?.apply(attributes))
    }

    pub(super) async fn fsid_map(&self) -> Result<FsidMap<'_>> {
        let store = &*self.export.store;
        let renamed = match self.layout.fsid {
            Some(shown) => Some((store.top_fsid(&self.cx()).await?, shown)),
            None => None,
        };
        Ok(FsidMap { store, renamed })
    }

    pub(super) fn ensure_writable(&self) -> Result<()> {
        if !self.options.writable {
            self.log_refusal("the export is read-only", self.options.advice.read_only);
            return Err(Error::ReadOnly);
        }
        Ok(())
    }

    /// Runs one of the checks of [`permission`] on `node`, with what its ACL adds to its mode.
    pub(super) async fn judge_node<T>(
        &self,
        node: &Node,
        file: &Attributes,
        judge: impl FnOnce(&Caller, &Attributes) -> T,
    ) -> Result<T> {
        let caller = self.caller();
        if permission::acl_could_add(&caller, file)
            && let Some(access) = self.fs.acl(&self.cx(), node).await?
        {
            return Ok(judge(&caller, &permission::under_acl(file, access)));
        }
        Ok(judge(&caller, file))
    }

    /// Passes a verdict on, and explains the one that surprises people: root being denied.
    pub(super) fn enforce<T>(&self, verdict: Result<T>) -> Result<T> {
        if verdict.is_err() && self.identity.is_demoted_root {
            let uid = self.caller().uid;
            self.log_refusal(
                format_args!("root counts as user {uid}, who lacks permission"),
                self.options.advice.root_squashed,
            );
        }
        verdict
    }

    /// Names the export, unless it is `/`, as a directory that is served alone is.
    pub(super) fn log_refusal(&self, why: impl std::fmt::Display, cure: &str) {
        let (request, path) = (self.request, &self.export.paths[0]);
        if self.export.paths[0].parent().is_some() {
            request.log_refusal(format_args!("{path:?}: {why}; {cure}"));
        } else {
            request.log_refusal(format_args!("{why}; {cure}"));
        }
    }
}

impl At<'_> {
    /// Runs one of the checks of [`permission`] on the file.
    pub(super) async fn check<T>(
        &self,
        check: impl FnOnce(&Caller, &Attributes) -> Result<T>,
    ) -> Result<T> {
        self.enforce(self.judge(check).await?)
    }

    /// The same for a question, to which no is no refusal.
    pub(super) async fn judge<T>(
        &self,
        judge: impl FnOnce(&Caller, &Attributes) -> T,
    ) -> Result<T> {
        self.judge_node(self.node, &self.file.attributes, judge)
            .await
    }
}

impl<'a> Deref for At<'a> {
    type Target = Visit<'a>;

    fn deref(&self) -> &Self::Target {
        &self.visit
    }
}
