//! Copying files and trees to, from and between servers.
//!
//! [`plan`] decides where the copy goes. [`tree`] walks the source, and hands each file to
//! [`leaf`], which looks at what is already in its place, and then to [`file`](mod@file), which
//! moves the data. All of them are generic over the traits of [`side`], which [`local`] and
//! [`remote`] implement.
//!
//! This module uses only the crate's public API, which `tests/public_api` checks.

mod create;
mod directory;
mod file;
mod job;
mod leaf;
mod local;
mod names;
mod partial;
mod permissions;
mod plan;
mod remote;
mod side;
mod tree;

use std::sync::Arc;

use flitfs_rpc::PAYLOAD_BYTES_MAX;
pub use job::Progress;
use job::{Job, Observers};
use local::{LocalDir, LocalEntry};
pub use permissions::Permissions;
pub use plan::Location;
use plan::Plan;
use remote::RemoteDir;
use side::Source;

use crate::{Cause, Client, Error, Follow, Result, task};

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
    source: Location,
    dest: Location,
    recursive: bool,
    follow_symlinks: bool,
    is_sync: bool,
    force: bool,
    is_dest_exact: bool,
    observers: Observers,
}

impl Transfer {
    /// Prepares a copy of one file.
    pub fn new(source: Location, dest: Location) -> Self {
        Self {
            source,
            dest,
            recursive: false,
            follow_symlinks: false,
            is_sync: false,
            force: false,
            is_dest_exact: false,
            observers: Observers::default(),
        }
    }

    /// Prepares to make `dest` hold what `source` holds, deleting nothing.
    ///
    /// A directory's contents go into `dest`, which is made if need be. Files that match in size and
    /// modification time are skipped. A long file that a sync does not finish, however it ends, stays
    /// under its temporary name, and the next sync goes on with it unless its source has changed.
    pub fn sync(source: Location, dest: Location) -> Self {
        Self {
            recursive: true,
            is_sync: true,
            ..Self::new(source, dest)
        }
    }

    /// Whether directories are copied, and symlinks copied as symlinks.
    pub fn recursive(mut self, recursive: bool) -> Self {
        self.recursive = recursive;
        self
    }

    /// Whether a recursive copy follows the source's symlinks, and copies their targets instead.
    pub fn follow_symlinks(mut self, follow: bool) -> Self {
        self.follow_symlinks = follow;
        self
    }

    /// Whether a file that we may not write is replaced, rather than failing with
    /// [`Cause::WriteProtected`]. A sync always replaces it.
    pub fn force(mut self, force: bool) -> Self {
        self.force = force;
        self
    }

    /// Whether the destination is the copy's own name, as with `cp -T`, and never a directory to
    /// put it in. A symlink at the destination is then replaced rather than followed.
    pub fn exact_dest(mut self, exact: bool) -> Self {
        self.is_dest_exact = exact;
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
        let follow = if self.recursive && !self.follow_symlinks && !self.is_sync {
            Follow::No
        } else {
            Follow::Yes
        };
        let Location { client, path } = self.source.clone();
        match client {
            Some(client) => self.start(client.entry(&path, follow).await?).await,
            None => self.start(LocalEntry::find(&path, follow).await?).await,
        }
    }

    async fn start(self, source: impl Source) -> Result<Progress> {
        if source.metadata().is_dir() && !self.recursive {
            return Err(source.error(Cause::NotRecursive));
        }
        let Plan { dir, name } = if self.is_dest_exact {
            Plan::exact(&self.source, source.metadata(), &self.dest).await?
        } else {
            Plan::new(&self.source, source.metadata(), &self.dest, self.is_sync).await?
        };
        let from = self.source.client.as_ref();
        let to = self.dest.client.as_ref();
        let piece_bytes = usize::min(
            from.map_or(PAYLOAD_BYTES_MAX, Client::read_bytes_max),
            to.map_or(PAYLOAD_BYTES_MAX, Client::write_bytes_max),
        );
        let pool = to.map(|client| client.mount().pool()).unwrap_or_default();
        let job = Job::new(
            self.follow_symlinks,
            self.is_sync,
            self.force,
            piece_bytes,
            pool,
            self.observers,
        );
        let running = StopOnDrop(Arc::new(job));

        let mut open = Vec::new();
        for client in from.into_iter().chain(to) {
            open.push(client.delay_close().await);
        }
        let job = running.0.clone();
        let copy = tokio::spawn(async move {
            let _open = open;
            match &dir.client {
                Some(to) => {
                    tree::copy(&job, source, RemoteDir::open(to, &dir.path).await?, name).await
                }
                None => tree::copy(&job, source, LocalDir::open(&dir.path).await?, name).await,
            }
        });
        let copied = task::outcome(copy.await).await;
        let (progress, failures) = running.0.outcome()?;
        copied?;
        if failures > 0 {
            return Err(self.source.error(Cause::Incomplete(failures)));
        }
        Ok(progress)
    }
}

struct StopOnDrop(Arc<Job>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.stop();
    }
}
