//! Copying files and trees to, from and between servers.
//!
//! For each of the [`sources`], [`plan`] decides where the copy goes. [`tree`] walks the source,
//! and hands each file to [`leaf`], which looks at what is already in its place, and then to
//! [`file`](mod@file), which moves the data. A sync also asks [`existing`] whether a file can stay,
//! and has [`delete`] remove what the source lacks. All of them are generic over the traits of
//! [`side`], which [`local`] and [`remote`] implement.
//!
//! This module uses only the crate's public API, which `tests/public_api` checks.

mod archive;
mod create;
mod delete;
mod directory;
mod exclude;
mod existing;
mod extents;
mod file;
mod job;
mod leaf;
mod links;
mod local;
mod names;
mod partial;
mod permissions;
mod plan;
mod progress;
mod recorder;
mod remote;
mod rules;
mod side;
mod sources;
mod stream;
mod survey;
mod throttle;
mod times;
mod tree;
mod walk;

use std::io::Read;
use std::num::NonZeroU64;
use std::sync::Arc;

pub use exclude::{Excludes, PatternError};
use flitfs_rpc::PAYLOAD_BYTES_MAX;
use job::{Job, Observers};
pub use permissions::Permissions;
pub use plan::Location;
pub use progress::{Change, ChangeKind, Progress};
use rules::Rules;
use sources::Sources;
use stream::Stream;
use tokio::sync::mpsc;

use crate::{Cause, Client, Error, Mode, Result, task};

/// A copy of a file or tree, with its modes, times and symlinks.
///
/// If the destination is a directory, the source goes into it under its own name, or, if the source
/// ends in `/.`, its contents do. Each file is written under a temporary name, put on stable
/// storage, and only then renamed. No symlink below the destination is followed.
///
/// The copy gives no access to anyone whom its source denies it, so its mode may have fewer bits. A
/// file or directory that is already there keeps its permissions within that limit, except in a
/// sync.
#[must_use = "a transfer does nothing until it is run"]
pub struct Transfer {
    sources: Sources,
    dest: Location,
    rules: Rules,
    observers: Observers,
}

impl Transfer {
    /// Prepares a copy of one file.
    pub fn new(source: Location, dest: Location) -> Self {
        Self::several([source], dest)
    }

    /// Prepares a copy of several files. Unless there is just one, `dest` must be a directory.
    pub fn several(sources: impl IntoIterator<Item = Location>, dest: Location) -> Self {
        Self::of(Sources::Paths(sources.into_iter().collect()), dest)
    }

    /// Prepares to write all that `reader` gives to the file `dest`, which gets `mode` if it is
    /// new. The reader may block.
    pub fn from_reader(reader: impl Read + Send + 'static, mode: Mode, dest: Location) -> Self {
        let reader = Box::new(reader);
        Self::of(Sources::Stream(Stream { reader, mode }), dest)
    }

    fn of(sources: Sources, dest: Location) -> Self {
        Self {
            sources,
            dest,
            rules: Rules::default(),
            observers: Observers::default(),
        }
    }

    /// Prepares to make `dest` hold what `source` holds. By default it deletes nothing.
    ///
    /// A directory's contents go into `dest`, which is made if need be. Files that match in size and
    /// modification time are skipped. A long file that a sync does not finish, however it ends, stays
    /// under its temporary name, and the next sync goes on with it unless its source has changed.
    pub fn sync(source: Location, dest: Location) -> Self {
        let mut sync = Self::new(source, dest).recursive(true);
        sync.rules.is_sync = true;
        sync
    }

    /// Whether directories are copied, and symlinks copied as symlinks.
    pub fn recursive(mut self, recursive: bool) -> Self {
        self.rules.recursive = recursive;
        self
    }

    /// Whether a recursive copy follows the source's symlinks, and copies their targets instead.
    pub fn follow_symlinks(mut self, follow: bool) -> Self {
        self.rules.follow_symlinks = follow;
        self
    }

    /// Whether a file that we may not write is replaced, rather than failing with
    /// [`Cause::WriteProtected`]. A sync always replaces it.
    pub fn force(mut self, force: bool) -> Self {
        self.rules.force = force;
        self
    }

    /// Whether the destination is the copy's own name, as with `cp -T`, and never a directory to
    /// put it in. A symlink at the destination is then replaced rather than followed.
    pub fn exact_dest(mut self, exact: bool) -> Self {
        self.rules.is_dest_exact = exact;
        self
    }

    /// Whether hard links, owners, extended attributes and ACLs are kept too. An owner that the
    /// destination does not allow is counted in [`Progress::owners_lost`]. Anything else that is
    /// lost is a failure, [`Cause::NotKept`].
    pub fn archive(mut self, archive: bool) -> Self {
        self.rules.archive = archive;
        self
    }

    /// Leaves out the files that match, and keeps a sync from deleting them.
    pub fn exclude(mut self, excludes: Excludes) -> Self {
        self.rules.excludes = excludes;
        self
    }

    /// Whether a sync deletes what the source lacks, and replaces a directory by a file or the
    /// reverse. Any other copy ignores this.
    pub fn delete(mut self, delete: bool) -> Self {
        self.rules.delete = delete && self.rules.is_sync;
        self
    }

    /// Whether a sync compares the contents of files that match in size, and not their times.
    pub fn checksum(mut self, checksum: bool) -> Self {
        self.rules.checksum = checksum;
        self
    }

    /// Whether a regular file that is newer than its source is left alone.
    pub fn update(mut self, update: bool) -> Self {
        self.rules.update = update;
        self
    }

    /// Whether the copy changes nothing, and only counts and [itemizes](Self::itemize) what it
    /// would do.
    pub fn dry_run(mut self, dry_run: bool) -> Self {
        self.rules.is_dry_run = dry_run;
        self
    }

    /// Makes the directories above the destination, as far as they are missing. On this machine,
    /// `umask` must be that of the process.
    pub fn create_parents(mut self, umask: u32) -> Self {
        self.rules.parents_umask = Some(umask);
        self
    }

    /// Limits the rate at which the contents of files are moved. Zero means no limit.
    pub fn bytes_per_second_max(mut self, limit: u64) -> Self {
        self.rules.bytes_per_second_max = NonZeroU64::new(limit);
        self
    }

    /// Whether the source is walked a second time while it is being copied, for the totals of
    /// [`Progress`].
    pub fn count_ahead(mut self, count: bool) -> Self {
        self.rules.counts_ahead = count;
        self
    }

    /// Sends each change to `changes`. The copy waits while the channel is full, and goes on if it
    /// is closed.
    pub fn itemize(mut self, changes: mpsc::Sender<Change>) -> Self {
        self.observers.changes = Some(changes);
        self
    }

    /// Calls `observer` whenever the copy advances. It should return quickly.
    pub fn on_progress(mut self, observer: impl FnMut(Progress) + Send + 'static) -> Self {
        self.observers.progress = Some(Box::new(observer));
        self
    }

    /// Goes on when a file in a tree fails, and passes the error to `observer`. The copy then ends
    /// with [`Cause::Incomplete`]. A lost server or a full disk still ends it at once.
    pub fn keep_going(mut self, observer: impl FnMut(Error) + Send + 'static) -> Self {
        self.observers.failure = Some(Box::new(observer));
        self
    }

    /// Makes the copy. On success, all of it is on stable storage.
    ///
    /// Dropping the future stops the copy. Its temporary files, but for those that a sync can
    /// resume, are then removed in the background, which [`Client::close`] waits for.
    pub async fn run(self) -> Result<Progress> {
        let paths = match &self.sources {
            Sources::Paths(paths) => &paths[..],
            Sources::Stream(_) if self.rules.is_dry_run => return Ok(Progress::default()),
            Sources::Stream(_) => &[],
        };
        let from = Vec::from_iter(paths.iter().flat_map(|path| &path.client));
        let to = self.dest.client.as_ref();
        let limits = from.iter().map(|client| client.read_bytes_max());
        let limits = limits.chain(to.map(Client::write_bytes_max));
        let piece_bytes = limits.fold(PAYLOAD_BYTES_MAX, usize::min);
        let pool = to.map(|client| client.mount().pool()).unwrap_or_default();
        let job = Job::new(self.rules, piece_bytes, pool, self.observers);
        let running = StopOnDrop(Arc::new(job));

        let mut open = Vec::new();
        for client in from.into_iter().chain(to) {
            open.push(client.delay_close().await);
        }
        let subject = match paths {
            [source] => source.clone(),
            _ => self.dest.clone(),
        };
        let copy = Box::pin(sources::copy(running.0.clone(), self.sources, self.dest));
        let copy = tokio::spawn(async move {
            let _open = open;
            copy.await
        });
        let copied = task::outcome(copy.await).await;
        let (progress, failures) = running.0.outcome()?;
        copied?;
        if failures > 0 {
            return Err(subject.error(Cause::Incomplete(failures)));
        }
        Ok(progress)
    }
}

struct StopOnDrop(Arc<Job>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}
