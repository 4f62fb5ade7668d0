//! Removing a tree.

use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::path::Path;

use super::nested;
use crate::mount::{Handle, Node};
use crate::path::DEPTH_MAX;
use crate::task::Tasks;
use crate::{Cause, Client, ReadDir, Result};

/// A directory that is being emptied.
struct Level {
    parent: Handle,
    name: OsString,
    device: u64,
    entries: ReadDir,
    /// Whether this pass over the directory has met anything.
    progressed: bool,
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
    let level = |parent, name: &OsStr, dir: Node, path: &Path| Level {
        parent,
        name: name.into(),
        device: dir.metadata.device,
        entries: ReadDir::new(client, dir.handle, path),
        progressed: false,
    };
    let mut levels = vec![level(parent, name, dir, path)];
    let mut removals = Tasks::<Result<()>>::new();

    while let Some(top) = levels.last_mut() {
        let dir = top.entries.handle();
        match top.entries.next().await {
            Some(Ok(entry)) if entry.metadata().is_dir() => {
                top.progressed = true;
                if entry.metadata().device != top.device
                    && remove_if_empty(client, dir, entry.name(), &entry.node, entry.path()).await?
                {
                    continue;
                }
                if levels.len() == DEPTH_MAX {
                    return Err(client.error_at(entry.path())(Cause::TooDeep));
                }
                levels.push(level(dir, entry.name(), entry.node, entry.path()));
            }
            Some(Ok(entry)) => {
                top.progressed = true;
                removals.reap(REMOVALS_MAX).await.transpose()?;
                removals.spawn(async move {
                    let removed = entry.client.mount().remove_file(dir, entry.name()).await;
                    removed.map_err(entry.client.error_at(entry.path()))
                });
            }
            // Removing entries may have made the cookies invalid. Any other error recurs in the
            // next pass.
            Some(Err(error)) if top.progressed && !error.cause().is_lasting() => {}
            Some(Err(error)) => return Err(error),
            None => {
                while removals.next().await.transpose()?.is_some() {}
                if top.finish(client).await? {
                    levels.pop();
                }
            }
        }
    }
    Ok(())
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

impl Level {
    /// Removes the directory and returns true, or else starts another pass: some servers skip
    /// entries when those before them go away during a listing.
    async fn finish(&mut self, client: &Client) -> Result<bool> {
        let dir = self.entries.handle();
        let path = self.entries.path();
        match client.mount().remove_dir(self.parent, &self.name).await {
            // Not every server has the right error for a directory that is not empty: rclone says
            // NFS3ERR_IO.
            Err(cause) if self.progressed && !cause.is_lasting() => {
                self.entries = ReadDir::new(client, dir, path);
                self.progressed = false;
                Ok(false)
            }
            removed => removed.map(|()| true).map_err(client.error_at(path)),
        }
    }
}

const REMOVALS_MAX: usize = 32;
