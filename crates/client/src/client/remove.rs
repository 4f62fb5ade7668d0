//! Removing a tree.
//!
//! Each directory and each file is a task. A directory's task lists the directory, starts a task for
//! each child, waits for them, and removes the directory. It cannot wait for a permit for a
//! subdirectory, since its own ancestors may hold them all. If none is free, it waits for that
//! subdirectory to be removed before it goes on.

use std::ffi::{OsStr, OsString};
use std::future;
use std::io::ErrorKind;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use futures_util::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::nested;
use crate::mount::{Handle, Node};
use crate::path::DEPTH_MAX;
use crate::task::{Task, Tasks};
use crate::{Cause, Client, DirEntry, Error, Result};

/// What the tasks of one removal share.
struct Removal {
    walkers: Arc<Semaphore>,
    /// A permit for each call that removes a name.
    calls: Arc<Semaphore>,
    has_failed: AtomicBool,
    failure: mpsc::Sender<Error>,
}

/// A directory that is to be removed.
struct Level {
    parent: Handle,
    name: OsString,
    dir: DirEntry,
    depth: usize,
    /// Whether it is on another file system than its parent, and may be the top of an export.
    is_mount: bool,
}

/// Removes `dir`, which is `name` in `parent` and is known to the user as `path`.
pub(super) async fn tree(
    client: &Client,
    parent: Handle,
    name: &OsStr,
    dir: Node,
    path: &Path,
) -> Result<()> {
    if let Some(export) = nested::find_within(client, path).await? {
        return Err(client.error_at(&export)(Cause::ExportRoot));
    }
    if remove_if_empty(client, parent, name, &dir, path).await? {
        return Ok(());
    }
    let (failure, mut failures) = mpsc::channel(1);
    let removal = Arc::new(Removal {
        walkers: Arc::new(Semaphore::new(WALKERS_MAX)),
        calls: Arc::new(Semaphore::new(CALLS_MAX)),
        has_failed: AtomicBool::new(false),
        failure,
    });
    let top = Level {
        parent,
        name: name.into(),
        dir: DirEntry::new(client, path, dir),
        depth: 1,
        is_mount: false,
    };
    // The calls under way end first, so that nothing changes after a failure has been returned.
    let failed = async {
        let error = failures.recv().await.expect("`removal` has a sender");
        _ = removal.calls.acquire_many(CALLS_MAX as u32).await;
        error
    };
    tokio::select! {
        biased;
        error = failed => Err(error),
        removed = removal.clone().directory(top) => removed,
    }
}

impl Removal {
    /// The future is boxed because it is recursive.
    fn directory(self: Arc<Self>, level: Level) -> BoxFuture<'static, Result<()>> {
        Box::pin(async move {
            let Level {
                parent, name, dir, ..
            } = &level;
            let client = dir.client();
            if level.is_mount
                && remove_if_empty(client, *parent, name, dir.node(), dir.path()).await?
            {
                return Ok(());
            }
            if level.depth > DEPTH_MAX {
                return Err(dir.error(Cause::TooDeep));
            }
            // Some servers skip entries when those before them go away during a listing, so it may
            // take several passes.
            loop {
                let has_progressed = self.empty(&level).await?;
                let _permit = self.permit().await;
                match client.mount().remove_dir(*parent, name).await {
                    // Not every server has the right error for a directory that is not empty:
                    // rclone says NFS3ERR_IO.
                    Err(cause) if has_progressed && !cause.is_lasting() => {}
                    removed => return removed.map_err(|cause| dir.error(cause)),
                }
            }
        })
    }

    /// Removes what one listing of the directory shows, and returns whether that was anything.
    async fn empty(self: &Arc<Self>, level: &Level) -> Result<bool> {
        let mut entries = level.dir.read_dir();
        let mut children = Tasks::new();
        let mut has_begun = false;
        let mut has_progressed = false;
        while let Some(entry) = entries.next().await {
            match entry {
                Ok(entry) => has_progressed |= self.start(level, entry, &mut children).await,
                // Removing entries may have made the cookies invalid. Any other error recurs in the
                // next pass.
                Err(error) if has_begun && !error.cause().is_lasting() => {}
                Err(error) => return Err(error),
            }
            has_begun = true;
            while let Some(is_removed) = children.reap(usize::MAX).await {
                has_progressed |= is_removed;
            }
        }
        while let Some(is_removed) = children.next().await {
            has_progressed |= is_removed;
        }
        Ok(has_progressed)
    }

    /// Starts to remove `entry`, and returns whether it has been removed already.
    async fn start(
        self: &Arc<Self>,
        level: &Level,
        entry: DirEntry,
        children: &mut Tasks<bool>,
    ) -> bool {
        let this = self.clone();
        let parent = level.dir.node().handle;
        if !entry.metadata().is_dir() {
            let permit = self.permit().await;
            children.spawn(async move {
                let removed = entry.client.mount().remove_file(parent, entry.name()).await;
                drop(permit);
                this.check(removed.map_err(|cause| entry.error(cause)))
                    .await
            });
            return false;
        }
        let below = Level {
            parent,
            name: entry.name().into(),
            depth: level.depth + 1,
            is_mount: entry.metadata().device != level.dir.metadata().device,
            dir: entry,
        };
        let permit = self.walkers.clone().try_acquire_owned();
        let is_concurrent = permit.is_ok();
        let walk = async move {
            let _permit = permit;
            this.check(this.clone().directory(below).await).await
        };
        if is_concurrent {
            children.spawn(walk);
            return false;
        }
        // Wait for the walk, but still spawn it, so that the stack does not grow with the depth.
        Task::spawn(walk).await
    }

    /// After a failure this never returns, and [`tree`] cancels the caller.
    async fn permit(&self) -> OwnedSemaphorePermit {
        let permit = self.calls.clone().acquire_owned().await;
        if self.has_failed.load(Relaxed) {
            drop(permit);
            return future::pending().await;
        }
        permit.expect("the semaphore is never closed")
    }

    /// Whether a child was removed by us, and not by somebody else. A failure ends the whole
    /// removal.
    async fn check(&self, removed: Result<()>) -> bool {
        match removed {
            Ok(()) => true,
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle
                ) =>
            {
                false
            }
            Err(error) => {
                self.has_failed.store(true, Relaxed);
                _ = self.failure.try_send(error);
                future::pending().await
            }
        }
    }
}

/// Tries to remove `dir` before emptying it, and returns whether that worked. This protects the top
/// of an export that MOUNT does not list, into which version 4 leads unnoticed, as does version 3
/// with `crossmnt`: the removal must fail for no other reason than that `dir` is not empty.
async fn remove_if_empty(
    client: &Client,
    parent: Handle,
    name: &OsStr,
    dir: &Node,
    path: &Path,
) -> Result<bool> {
    let mount = client.mount();
    if !mount.crosses_exports() {
        let parent = mount
            .metadata(parent)
            .await
            .map_err(client.error_at(path))?;
        if parent.device == dir.metadata.device {
            return Ok(false);
        }
    }
    let cause = match mount.remove_dir(parent, name).await {
        Ok(()) => return Ok(true),
        Err(cause) if cause.kind() == ErrorKind::DirectoryNotEmpty => return Ok(false),
        Err(cause) if mount.check_alive().is_err() => cause,
        Err(cause) => match mount.metadata(parent).await {
            Ok(parent) if parent.device != dir.metadata.device => Cause::ExportRoot,
            _ => cause,
        },
    };
    Err(client.error_at(path)(cause))
}

/// A directory takes a listing and two removals in turn, so it takes this many to fill a session.
const WALKERS_MAX: usize = 64;
const CALLS_MAX: usize = 64;
