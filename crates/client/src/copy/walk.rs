//! What the tasks that copy one source share, and the checks that keep them from harming it.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use tokio::sync::OnceCell;
use tracing::warn;

use super::directory::DestDir;
use super::job::Job;
use super::links::HardLinks;
use super::side::{self, Destination, Source, TempFile};
use super::survey::{Survey, Surveyed};
use crate::{Cause, Error, NestedExports, Result};

pub(super) struct Walk<S, D: Destination> {
    pub(super) job: Arc<Job>,
    pub(super) pass: Pass,
    pub(super) links: Arc<HardLinks<D::Link>>,
    pub(super) source_exports: NestedExports,
    pub(super) dest_exports: NestedExports,
    /// The top directory of the source, and its copy.
    pub(super) tops: OnceLock<(S, D::Entry)>,
    /// `None` if the search for them did not end well, so that nothing may be deleted.
    roots: OnceCell<Option<SourceRoots<S>>>,
    has_unreadable_source: AtomicBool,
}

/// What a walk does.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Pass {
    Copy,
    /// It only deletes what the source lacks, to make room.
    Delete,
}

impl<S: Source, D: Destination> Walk<S, D> {
    pub(super) fn new(job: Arc<Job>, pass: Pass, links: Arc<HardLinks<D::Link>>) -> Arc<Self> {
        Arc::new(Self {
            source_exports: NestedExports::new(job.rules.follow_symlinks),
            dest_exports: NestedExports::new(false),
            tops: OnceLock::new(),
            roots: OnceCell::new(),
            has_unreadable_source: AtomicBool::new(false),
            job,
            pass,
            links,
        })
    }

    /// Takes note of a failure to list the source. Any file that the source seems to lack may have
    /// been moved to where it cannot be seen, so nothing is deleted from now on.
    pub(super) fn note_listing_failure(&self, error: &Error) {
        let hides_nothing =
            error.kind() == ErrorKind::NotFound || matches!(error.cause(), Cause::DirectoryLoop);
        if self.job.rules.delete
            && !hides_nothing
            && !self.has_unreadable_source.swap(true, Ordering::Relaxed)
            && !error.cause().is_lasting()
        {
            let subject = error.subject();
            warn!("{subject}: since this cannot be read, nothing more is deleted anywhere");
        }
    }

    /// Whether `entry` of the destination may be deleted. If not, the reason has been reported.
    pub(super) async fn may_delete(&self, entry: &D::Entry) -> bool {
        let Some(roots) = self.roots().await else {
            return false;
        };
        self.stop_on_failure(roots.check(entry)).await.is_some()
    }

    /// Searches a directory of the destination for the source, now that its mode lets it be
    /// listed. The job stops if the source is found.
    pub(super) async fn search_unlocked(&self, dir: &DestDir<D>) {
        if let Some(roots) = self.roots().await {
            let search = self.search(roots, dir.dir.as_entry(), dir.path.clone());
            self.stop_on_failure(search).await;
        }
    }

    /// Fails if `dir`, which the copy is about to change, is the top of the source.
    pub(super) async fn check_not_source(&self, dir: &D) -> Result<()> {
        match self.tops.get() {
            Some((top, _)) if !dir.is_new() => {
                check_distinct(&self.job, top, dir, Cause::SourceInDestination).await
            }
            _ => Ok(()),
        }
    }

    /// The roots of the source, if anything may be deleted.
    ///
    /// Neither tree may lie within the other, or a deletion could hit the source. Their paths do
    /// not show that if one of them is reached through a server or a bind mount. So before the
    /// first deletion, each tree is searched for the other.
    async fn roots(&self) -> Option<&SourceRoots<S>> {
        let is_allowed =
            || !self.job.is_stopped() && !self.has_unreadable_source.load(Ordering::Relaxed);
        if !is_allowed() {
            return None;
        }
        let roots = self
            .roots
            .get_or_init(|| self.stop_on_failure(self.search_both()));
        roots.await.as_ref().filter(|_| is_allowed())
    }

    async fn search_both(&self) -> Result<SourceRoots<S>> {
        let (source, dest) = self.tops.get().expect("only a tree has deletions");
        let rules = &self.job.rules;
        let mut roots = SourceRoots {
            directories: vec![source.clone()],
            others: HashSet::new(),
        };
        let top = PathBuf::new;
        let mut survey = Survey::new(
            source.clone(),
            top(),
            &rules.excludes,
            rules.follow_symlinks,
        );
        while let Some(found) = survey.next().await {
            let Surveyed { entry, is_root, .. } = match found {
                Ok(found) => found,
                Err(error) if error.cause().is_lasting() => return Err(error),
                Err(error) => {
                    self.note_listing_failure(&error);
                    continue;
                }
            };
            if side::is_same_file(&entry, dest).await? {
                return Err(source.error(Cause::IntoItself));
            }
            if is_root || entry.metadata().is_dir() && entry.is_bind_mount().await {
                roots.add(entry);
            }
        }
        self.search(&roots, dest.clone(), top()).await?;
        Ok(roots)
    }

    /// Fails if one of `roots` lies below `dir`. It passes over what is excluded or cannot be read,
    /// where nothing is deleted either.
    async fn search(&self, roots: &SourceRoots<S>, dir: D::Entry, path: PathBuf) -> Result<()> {
        let mut survey = Survey::new(dir, path, &self.job.rules.excludes, false);
        while let Some(found) = survey.next().await {
            match found {
                Ok(found) => roots.check(&found.entry).await?,
                Err(error) if error.cause().is_lasting() => return Err(error),
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// What `work` gives, or `None` if the job has stopped, which a failure makes it do.
    async fn stop_on_failure<T>(&self, work: impl Future<Output = Result<T>>) -> Option<T> {
        let done = self.job.unless_stopped(work).await.ok()?;
        done.map_err(|error| self.job.fail(error)).ok()
    }
}

/// The files that the rest of the source hangs from: its top, the roots of the mounts and exports
/// in it, and what its symlinks lead to if they are followed. If any of the source lies inside the
/// destination, one of these does.
struct SourceRoots<S> {
    /// Directories that are recognized even if the copy has changed them since. Each may keep a
    /// descriptor open.
    directories: Vec<S>,
    /// The inode number and ctime of each of the rest.
    others: HashSet<(u64, SystemTime)>,
}

impl<S: Source> SourceRoots<S> {
    fn add(&mut self, root: S) {
        let file = root.metadata();
        if file.is_dir() && self.directories.len() < ROOT_DIRECTORIES_MAX {
            self.directories.push(root);
        } else {
            self.others.insert((file.inode, file.changed));
        }
    }

    /// Fails if `entry` of the destination is one of the roots.
    async fn check(&self, entry: &impl Source) -> Result<()> {
        let file = entry.metadata();
        if self.others.contains(&(file.inode, file.changed)) {
            return Err(entry.error(Cause::SourceInDestination));
        }
        let is_like = |root: &&S| root.metadata().inode == file.inode;
        for root in Vec::from_iter(self.directories.iter().filter(is_like)) {
            if side::is_same_file(entry, root).await? {
                return Err(root.error(Cause::SourceInDestination));
            }
        }
        Ok(())
    }
}

/// Fails with `cause` if `source` is the directory `copy`.
///
/// A snapshot has the same inode number and ctime too. So unless this is a dry run, it changes
/// `copy`, and checks whether the ctime of `source` changes with it.
pub(super) async fn check_distinct(
    job: &Job,
    source: &impl Source,
    copy: &impl Destination,
    cause: Cause,
) -> Result<()> {
    if source.metadata().inode != copy.initial_metadata().inode {
        return Ok(());
    }
    let is_same = async {
        let entry = copy.as_entry();
        if !side::is_same_file(source, &entry).await? {
            return Result::<_>::Ok(false);
        }
        if !job.rules.is_dry_run {
            let (temp_file, _) = copy
                .create_temp_file(OsStr::new(""), side::temporary_name(), None)
                .await?;
            temp_file.discard().await?;
        }
        side::is_same_file(source, &entry).await
    };
    if Box::pin(is_same).await? {
        Err(source.error(cause))
    } else {
        Ok(())
    }
}

const ROOT_DIRECTORIES_MAX: usize = 64;
