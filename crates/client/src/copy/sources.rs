//! Finding each source of a copy, and starting its walk.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tracing::warn;

use super::job::Job;
use super::links::HardLinks;
use super::local::{LocalDir, LocalEntry};
use super::names::{DestName, NameSet};
use super::plan::{Location, Plan};
use super::remote::RemoteDir;
use super::side::{Destination, Source};
use super::stream::{self, Stream};
use super::survey::Survey;
use super::tree;
use super::walk::{Pass, Walk};
use crate::task::{Task, Tasks};
use crate::{Cause, Follow, Result, path};

/// What is copied.
pub(super) enum Sources {
    Paths(Vec<Location>),
    Stream(Stream),
}

pub(super) async fn copy(job: Arc<Job>, sources: Sources, dest: Location) -> Result<()> {
    match dest.client {
        Some(_) => copy_to::<RemoteDir>(job, sources, dest).await,
        None => copy_to::<LocalDir>(job, sources, dest).await,
    }
}

/// A [`Destination`] that can be opened by its location.
trait OpenDir: Destination {
    fn open_at(dir: &Location) -> impl Future<Output = Result<Self>> + Send;
}

impl OpenDir for RemoteDir {
    async fn open_at(dir: &Location) -> Result<Self> {
        Self::open(dir.client.as_ref().expect("it is remote"), &dir.path).await
    }
}

impl OpenDir for LocalDir {
    async fn open_at(dir: &Location) -> Result<Self> {
        Self::open(&dir.path).await
    }
}

async fn copy_to<D: OpenDir>(job: Arc<Job>, sources: Sources, dest: Location) -> Result<()> {
    let sources = match sources {
        Sources::Paths(sources) => sources,
        Sources::Stream(stream) => {
            let Ok(planned) = job.unless_stopped(Plan::for_stream(&dest)).await else {
                return Ok(());
            };
            let (dir, name) = planned?;
            return Box::pin(stream::copy(&job, stream, D::open_at(&dir).await?, name)).await;
        }
    };
    let counts = job.rules.counts_ahead;
    let _counting = counts.then(|| Task::spawn(count(job.clone(), sources.clone())));
    let links = Arc::new(HardLinks::default());
    let start = |source, earlier| SourceCopy::<D> {
        job: job.clone(),
        links: links.clone(),
        source,
        dest: dest.clone(),
        earlier,
    };
    if let [source] = &sources[..] {
        return start(source.clone(), Earlier::Unrelated).run().await;
    }
    match job.unless_stopped(D::open_at(&dest)).await {
        Ok(opened) => drop(opened?),
        Err(_) => return Ok(()),
    }
    let mut names = NameSet::default();
    let mut copies = Tasks::new();
    for source in sources {
        let name = path::split(&source.path).map(|(_, name)| name);
        let earlier = match name {
            Some(name) if names.has(name) => Earlier::SameName,
            Some(name) if names.add(name).follows_variant => Earlier::Variant,
            _ => Earlier::Unrelated,
        };
        // Sources that may write to the same names take turns.
        let runs_alone = name.is_none() || earlier != Earlier::Unrelated;
        let running_max = if runs_alone { 1 } else { SOURCES_MAX };
        while copies.reap(running_max).await.is_some() {}
        let (job, copy) = (job.clone(), start(source, earlier));
        copies.spawn(async move { job.record(copy.run().await) });
        while runs_alone && copies.next().await.is_some() {}
    }
    while copies.next().await.is_some() {}
    Ok(())
}

/// The copy of one source.
struct SourceCopy<D: Destination> {
    job: Arc<Job>,
    links: Arc<HardLinks<D::Link>>,
    source: Location,
    dest: Location,
    earlier: Earlier,
}

/// How the names of the earlier sources relate to this one's.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Earlier {
    Unrelated,
    Variant,
    SameName,
}

impl<D: OpenDir> SourceCopy<D> {
    /// Deletions wait for the copies in their directory. So if those fill the destination, the
    /// deletions are made in a pass of their own, and the copy starts again.
    async fn run(mut self) -> Result<()> {
        let job = self.job.clone();
        match self.run_pass(Pass::Copy).await {
            Err(error) if job.rules.delete && error.cause().is_lasting() => job.fail(error),
            Ok(()) if job.rules.delete => {}
            copied => return copied,
        }
        let Some(full) = job.resume_if_full() else {
            return Ok(());
        };
        let deleted = self.run_pass(Pass::Delete).await;
        if !job.has_deleted() {
            return Err(full);
        }
        if deleted.is_err() || job.is_stopped() {
            return deleted;
        }
        warn!("{full}; trying again, now that what the source lacks is deleted");
        job.count_afresh();
        self.links = Arc::default();
        self.run_pass(Pass::Copy).await
    }

    async fn run_pass(&self, pass: Pass) -> Result<()> {
        let follow = follow(&self.job);
        let path = &self.source.path;
        match &self.source.client {
            Some(client) => self.run_from(pass, client.entry(path, follow)).await,
            None => self.run_from(pass, LocalEntry::find(path, follow)).await,
        }
    }

    async fn run_from<S: Source>(
        &self,
        pass: Pass,
        source: impl Future<Output = Result<S>>,
    ) -> Result<()> {
        let job = &self.job;
        let planned = async {
            let source = source.await?;
            Result::Ok((self.plan(&source).await?, source))
        };
        let Ok(planned) = job.unless_stopped(planned).await else {
            return Ok(());
        };
        let (Some((dir, name)), source) = planned? else {
            return Ok(());
        };
        let walk = Walk::new(job.clone(), pass, self.links.clone());
        Box::pin(tree::copy(walk, source, dir, name)).await
    }

    /// The directory that receives `source`, and its name there, unless nothing is left to do.
    async fn plan(&self, source: &impl Source) -> Result<Option<(D, Option<DestName>)>> {
        let rules = &self.job.rules;
        let own = source.metadata();
        if own.is_dir() && !rules.recursive {
            return Err(source.error(Cause::NotRecursive));
        }
        let own_name = path::split(&self.source.path).map(|(_, name)| name);
        let own_name = own_name.filter(|_| !own.is_dir()).unwrap_or_default();
        if !own.is_dir() && self.earlier == Earlier::SameName {
            return Err(source.error(Cause::SameName));
        }
        if !own.is_dir() && rules.excludes.matches(Path::new(""), own_name, false) {
            return Ok(None);
        }
        if let Some(umask) = rules.parents_umask
            && let Some(parent) = self.dest.missing_parent(own).await?
        {
            self.source.check_not_above(own, &parent).await?;
            if rules.is_dry_run {
                let is_named = !own.is_dir() && !path::ends_in_slash(&self.dest.path);
                let new_name = self.dest.path.file_name().filter(|_| is_named);
                let path = new_name.unwrap_or(own_name).into();
                tree::plan_new(&self.job, source.clone(), path).await;
                return Ok(None);
            }
            parent.create_dir_all(umask).await?;
        }
        let Plan { dir, name } = if rules.is_dest_exact {
            Plan::exact(&self.source, own, &self.dest).await?
        } else {
            Plan::new(&self.source, own, &self.dest, rules.is_sync).await?
        };
        if rules.delete && name.is_none() {
            self.source.check_not_within(&dir).await?;
        }
        let dir = D::open_at(&dir).await?;
        let name = name.map(|text| DestName {
            text,
            follows_variant: self.earlier == Earlier::Variant,
        });
        Ok(Some((dir, name)))
    }
}

/// Whether a source that is itself a symlink is followed.
fn follow(job: &Job) -> Follow {
    let rules = &job.rules;
    if rules.recursive && !rules.follow_symlinks && !rules.is_sync {
        Follow::No
    } else {
        Follow::Yes
    }
}

/// Adds up the sources. What cannot be read is left for the copy to report.
async fn count(job: Arc<Job>, sources: Vec<Location>) {
    tokio::time::sleep(COUNT_DELAY).await;
    let follow = follow(&job);
    for Location { client, path } in sources {
        match client {
            Some(client) => count_source(&job, client.entry(&path, follow).await).await,
            None => count_source(&job, LocalEntry::find(&path, follow).await).await,
        }
    }
    job.advance(|progress| progress.is_total_known = true);
}

async fn count_source(job: &Job, source: Result<impl Source>) {
    let Ok(source) = source else { return };
    let rules = &job.rules;
    if !source.metadata().is_dir() {
        job.advance(|progress| progress.add_to_total(source.metadata()));
    } else if rules.recursive {
        let mut survey = Survey::new(
            source,
            PathBuf::new(),
            &rules.excludes,
            rules.follow_symlinks,
        );
        while let Some(found) = survey.next().await {
            if let Ok(found) = found
                && !found.entry.metadata().is_dir()
            {
                job.advance(|progress| progress.add_to_total(found.entry.metadata()));
            }
        }
    }
}

/// The most sources that are copied at once.
const SOURCES_MAX: usize = 32;
/// A copy that ends sooner than this is spared the second listing of its source.
const COUNT_DELAY: Duration = Duration::from_millis(300);
