//! Finding the URL's path over NFSv4, which has one tree for all exports and no MOUNT service.
//!
//! A server shows each client only the part of the tree that it may use. So an export that is not
//! for this client looks just like one that does not exist.

use std::io::ErrorKind;
use std::path::Path;

use super::diagnose;
use super::remedy::Remedy;
use super::report::{Aborted, Check, Checklist, Fact, Fault, Step};
use super::target::{Location, Target};
use crate::diagnostics::{check_security, within};
use crate::mount::{Cookie, Mount};
use crate::{Cause, escape};

impl Target {
    /// Makes the steps that follow [`Step::Mountd`] over NFSv4.
    pub(super) async fn find_in_tree(&mut self, checklist: &mut Checklist) -> Result<(), Aborted> {
        checklist.push(Step::Rpcbind.skipped(NEEDLESS));
        checklist.push(Step::Address.skipped("version 4 has no list of mounts to tell it"));

        let root = self.tcp.mount_v4(self.probe.options.nfs_version, None);
        let root = within(self.probe.disk_timeout(), root).await;
        let mount = root.map_err(|cause| checklist.abort(self.refused_root(cause)))?;
        self.mount = Some(mount.clone());

        let path = self.probe.url.path();
        let found = async {
            within(self.probe.disk_timeout(), check_security(&mount, path)).await?;
            self.resolve(&mount, path).await
        };
        let node = match found.await {
            Ok(node) => node,
            Err(cause) => return Err(self.explain_lookup(&mount, cause, checklist).await),
        };
        let dir = path.parent().filter(|_| !node.metadata.is_dir());
        let dir = dir.unwrap_or(path);
        let version = mount.version();
        checklist
            .push(Step::Export.passed(format_args!("version {version} reaches {}", escape(dir))));
        checklist.push(self.found_path(&node));
        self.location = Some(Location::Tree(dir.into()));
        Ok(())
    }

    /// The check for a server that does not give us the root of its tree.
    fn refused_root(&self, cause: Cause) -> Check {
        let summary = match cause {
            Cause::NotAdmitted { .. } => "the server refuses even to make a session",
            Cause::Denied(_) => "the server refuses us the root of its exports",
            _ if cause.kind() == ErrorKind::NotFound => "the server shows us no exports at all",
            _ => return diagnose::call(Step::Export, cause),
        };
        let addr = self.route.map(|route| route.source.ip());
        let problem = Fault::ClientNotAllowed.remedy(Remedy::AllowClient { addr });
        match cause {
            Cause::NotAdmitted { privileged: false } => {
                Step::Export.failed(summary, problem.or(Fault::UnprivilegedPort))
            }
            _ => Step::Export.failed(summary, problem),
        }
    }

    /// Records why the URL's path could not be looked up.
    async fn explain_lookup(
        &self,
        mount: &Mount,
        cause: Cause,
        checklist: &mut Checklist,
    ) -> Aborted {
        if matches!(
            cause,
            Cause::NeedsPrivilegedPort | Cause::WrongSecurity { .. }
        ) {
            return checklist.abort(diagnose::call(Step::Export, cause));
        }
        let path = self.probe.url.path();
        if cause.kind() == ErrorKind::NotFound
            && let Ok(Some(shown)) =
                within(self.probe.disk_timeout(), self.exports_near(mount, path)).await
        {
            let summary = format!(
                "{} is not exported to us; the server shows {}",
                escape(path),
                shown.join(", ")
            );
            let problem = Fault::NoSuchExport.remedy(Remedy::UseExportedPath);
            let check = Step::Export.failed(summary, problem.or(Fault::ClientNotAllowed));
            return checklist.abort(check.with("exports", Fact::Names(shown)));
        }
        let version = mount.version();
        checklist.push(Step::Export.passed(format_args!("version {version} reaches the server")));
        checklist.abort(self.bad_path(Step::Path, cause))
    }

    /// The first few entries of the last directory that exists on the way to `path`. Returns `None`
    /// if that surely lies inside an export: one that only leads to exports is never empty, and
    /// holds no regular file.
    async fn exports_near(&self, mount: &Mount, path: &Path) -> Result<Option<Vec<String>>, Cause> {
        for dir in path.ancestors().skip(1) {
            let Ok(node) = self.resolve(mount, dir).await else {
                continue;
            };
            let mut shown = Vec::new();
            let mut listing = mount.read_dir(node.handle, Cookie::START);
            while shown.len() < ENTRIES_MAX
                && let Some(entry) = listing.next().await.transpose()?
            {
                if entry.node.is_ok_and(|node| node.metadata.is_file()) {
                    return Ok(None);
                }
                shown.push(escape(&dir.join(entry.name)).to_string());
            }
            shown.sort_unstable();
            return Ok(Some(shown).filter(|shown| !shown.is_empty()));
        }
        Ok(None)
    }
}

pub(super) const NEEDLESS: &str = "not needed for version 4";
const ENTRIES_MAX: usize = 16;
