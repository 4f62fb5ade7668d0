//! What the tasks that copy one source share.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use tokio::sync::OnceCell;

use super::exclude::Excludes;
use super::job::Job;
use super::links::HardLinks;
use super::side::{self, Destination, Source};
use super::survey::{Survey, Surveyed};
use crate::{Cause, Metadata, NestedExports, Result};

pub(super) struct Walk<S, D: Destination> {
    pub(super) job: Arc<Job>,
    pub(super) links: Arc<HardLinks<D::Link>>,
    pub(super) source_exports: NestedExports,
    pub(super) dest_exports: NestedExports,
    /// The top directory of the source, and its copy.
    pub(super) tops: OnceLock<(S, D::Entry)>,
    are_apart: OnceCell<bool>,
}

impl<S: Source, D: Destination> Walk<S, D> {
    pub(super) fn new(job: Arc<Job>, links: Arc<HardLinks<D::Link>>) -> Arc<Self> {
        Arc::new(Self {
            source_exports: NestedExports::new(job.rules.follow_symlinks),
            dest_exports: NestedExports::new(false),
            tops: OnceLock::new(),
            are_apart: OnceCell::new(),
            job,
            links,
        })
    }

    /// Whether anything may be deleted. If not, the job has stopped.
    ///
    /// Neither tree may lie within the other, or a deletion could hit the source. Their paths do
    /// not show that if one of them is reached through a server or a bind mount. So before the
    /// first deletion, each tree is searched for the other.
    pub(super) async fn may_delete(&self) -> bool {
        let check = || async {
            match self.job.unless_stopped(self.check_apart()).await {
                Ok(Ok(())) => return true,
                Ok(Err(error)) => self.job.fail(error),
                Err(_) => {}
            }
            false
        };
        *self.are_apart.get_or_init(check).await && !self.job.is_stopped()
    }

    async fn check_apart(&self) -> Result<()> {
        let (source, dest) = self.tops.get().expect("only a tree has deletions");
        let rules = &self.job.rules;
        let identity = |file: &Metadata| (file.inode, file.changed);
        let mut followed = HashSet::new();
        let top = PathBuf::new;
        let mut survey = Survey::new(
            source.clone(),
            top(),
            &rules.excludes,
            rules.follow_symlinks,
        );
        while let Some(found) = next(&mut survey).await? {
            if side::is_same_file(&found.entry, dest).await? {
                return Err(source.error(Cause::IntoItself));
            }
            if found.is_followed {
                followed.insert(identity(found.entry.metadata()));
            }
        }
        let mut survey = Survey::new(dest.clone(), top(), &Excludes::default(), false);
        while let Some(Surveyed { entry, .. }) = next(&mut survey).await? {
            if followed.contains(&identity(entry.metadata())) {
                return Err(entry.error(Cause::SourceInDestination));
            }
            if side::is_same_file(&entry, source).await? {
                return Err(source.error(Cause::SourceInDestination));
            }
        }
        Ok(())
    }
}

/// Passes over what cannot be read, where nothing is deleted either.
async fn next<S: Source>(survey: &mut Survey<S>) -> Result<Option<Surveyed<S>>> {
    loop {
        match survey.next().await.transpose() {
            Err(error) if !error.cause().is_lasting() => {}
            found => return found,
        }
    }
}
