//! A caller inside one export: who they count as there, and what its rules allow them.

use std::ops::Deref;

use flitfs_fs::{self as fs, Attributes, Caller, Context, Error, FileSystem, Result};
use flitfs_rpc::Credential;

use super::object::Body;
use super::{Actor, Entry, Export, FileId, Object, Port, Protocol, permission};
use crate::policy::{Identity, Options, Source};

pub(super) struct Visit<'a, F> {
    pub(super) actor: &'a Actor<'a, F>,
    pub(super) position: usize,
    pub(super) export: &'a Export<F>,
    pub(super) fs: &'a F,
    /// The export's own options, which say what belongs to it and under which fsid.
    pub(super) layout: &'a Options,
    /// The options that say what is allowed.
    pub(super) options: &'a Options,
    identity: Identity<'a>,
}

/// A visit to one file.
pub(super) struct At<'a, F: FileSystem> {
    visit: Visit<'a, F>,
    pub(super) file: &'a Object<F>,
    pub(super) node: &'a F::Node,
}

impl<F: FileSystem> Actor<'_, F> {
    /// A directory that the server makes up fails with [`Error::ReadOnly`].
    pub(super) fn at<'a>(&'a self, file: &'a Object<F>) -> Result<At<'a, F>> {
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
    pub(super) fn at_both<'a>(&'a self, files: [&'a Object<F>; 2]) -> Result<[At<'a, F>; 2]> {
        match files[0].id.export == files[1].id.export {
            true => Ok([self.at(files[0])?, self.at(files[1])?]),
            false => Err(Error::CrossDevice),
        }
    }

    pub(super) fn visit_for(&self, id: &FileId) -> Result<Visit<'_, F>> {
        let position = self.view.table.position(id.export).ok_or(Error::Stale)?;
        self.visit(position, position)
    }

    /// Enters the export at `position`, under the rules of that at `ruler`.
    pub(super) fn visit(&self, position: usize, ruler: usize) -> Result<Visit<'_, F>> {
        let (export, options) = (&self.view.table.exports[position], self.options(ruler)?);
        Ok(Visit {
            actor: self,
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
                Port::Rdma => {
                    "is secure, and RDMA has no privileged ports; \
                     mount over TCP, export it as insecure, or add --trust-rdma"
                }
                _ => {
                    "is secure, and the source port is not privileged; \
                     run the client as root, or export it as insecure"
                }
            };
            return refuse(why, Error::NotPermitted);
        }
        if *self.credential == Credential::None
            && self.needs_credentials()
            && self.protocol != Protocol::Mount
        {
            return refuse("needs AUTH_SYS; mount with sec=sys", Error::AccessDenied);
        }
        Ok(options)
    }
}

impl<F: FileSystem> Visit<'_, F> {
    pub(super) fn caller(&self) -> Caller<'_> {
        self.identity.caller()
    }

    pub(super) fn cx(&self) -> Context<'_> {
        Context::new(self.caller(), self.actor.may_block)
    }

    /// For what the server looks up on its own behalf, whatever the caller may do.
    pub(super) fn server_cx(&self) -> Context<'static> {
        let (uid, gid, groups) = (0, 0, &[]);
        Context::new(Caller { uid, gid, groups }, self.actor.may_block)
    }

    pub(super) fn id(&self, file: fs::FileId) -> FileId {
        let export = self.export.tag();
        FileId { export, file }
    }

    pub(super) fn entry(&self, found: fs::Entry) -> Result<Entry> {
        Ok(Entry {
            id: self.id(found.id),
            attributes: self.shown(found.attributes)?,
        })
    }

    /// Attributes as clients are told them.
    pub(super) fn shown(&self, mut attributes: Attributes) -> Result<Attributes> {
        if let Some(fsid) = self.layout.fsid
            && attributes.fsid == self.export.store.top_fsid(&self.cx())?
        {
            attributes.fsid = fsid;
        }
        Ok(attributes)
    }

    pub(super) fn ensure_writable(&self) -> Result<()> {
        if !self.options.writable {
            self.log_refusal(
                "the export is read-only",
                ["to allow changes, add --rw", "to allow changes, say rw"],
            );
            return Err(Error::ReadOnly);
        }
        Ok(())
    }

    /// Runs one of the checks of [`permission`] on `node`, with what its ACL adds to its mode.
    pub(super) fn judge_node<T>(
        &self,
        node: &F::Node,
        file: &Attributes,
        judge: impl FnOnce(&Caller, &Attributes) -> T,
    ) -> Result<T> {
        let caller = self.caller();
        if permission::acl_could_add(&caller, file)
            && let Some(access) = self.fs.acl(&self.cx(), node)?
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
                [
                    "see --squash-to and --no-root-squash",
                    "see anonuid and no_root_squash",
                ],
            );
        }
        verdict
    }

    /// Takes the cure in terms of the command line, and in those of an exports file.
    pub(super) fn log_refusal(&self, why: impl std::fmt::Display, [flags, file]: [&str; 2]) {
        let (actor, path) = (self.actor, &self.export.paths[0]);
        match actor.view.table.source {
            Source::Builder => actor.log_refusal(format_args!("{why}; {flags}")),
            Source::File => actor.log_refusal(format_args!("{path:?}: {why}; {file}")),
        }
    }
}

impl<F: FileSystem> At<'_, F> {
    /// Runs one of the checks of [`permission`] on the file.
    pub(super) fn check<T>(
        &self,
        check: impl FnOnce(&Caller, &Attributes) -> Result<T>,
    ) -> Result<T> {
        self.enforce(self.judge(check)?)
    }

    /// The same for a question, to which no is no refusal.
    pub(super) fn judge<T>(&self, judge: impl FnOnce(&Caller, &Attributes) -> T) -> Result<T> {
        self.judge_node(self.node, &self.file.attributes, judge)
    }
}

impl<'a, F: FileSystem> Deref for At<'a, F> {
    type Target = Visit<'a, F>;

    fn deref(&self) -> &Self::Target {
        &self.visit
    }
}
