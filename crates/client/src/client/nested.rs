//! The exports that lie within an export.
//!
//! Version 3 does not lead into them. It shows the directory that each is mounted on, which is
//! usually empty, so only MOUNT's list tells that there is more.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::sync::OnceCell;

use crate::mount::Follow;
use crate::task::within;
use crate::v3::{self, Mountd};
use crate::{Cause, Client, DirEntry, Error, Metadata, Result};

/// Recognizes the exports within an export, for a program that walks a tree and must miss no file.
///
/// NFSv3 does not lead into a nested export, and shows only the directory that it is mounted on.
/// Use one `NestedExports` for each walk, and ask it about the top of the walk first: MOUNT lists
/// paths without symlinks, so the top's path is resolved once, and the others follow from it.
#[derive(Debug)]
pub struct NestedExports {
    /// Whether the walk follows symlinks below its top too.
    follows_symlinks: bool,
    /// The top's path as it was given, and resolved.
    top: OnceCell<(PathBuf, PathBuf)>,
    exports: OnceCell<BTreeSet<PathBuf>>,
}

impl NestedExports {
    /// For a walk that follows symlinks below its top, or for one that does not.
    pub fn new(follows_symlinks: bool) -> Self {
        Self {
            follows_symlinks,
            top: OnceCell::new(),
            exports: OnceCell::new(),
        }
    }

    /// The top of the export that covers `dir`, if there is one that lookups do not lead into.
    /// It fails if that export refuses this client.
    pub async fn cross(&self, dir: &DirEntry) -> Result<Option<DirEntry>> {
        let Some((path, exports)) = self.locate(dir).await? else {
            return Ok(None);
        };
        if !exports.contains(&path) || path == dir.client.export() {
            return Ok(None);
        }
        if dir.client.mount().crosses_exports() {
            return check_admitted(dir, &path).await.map(|()| None);
        }
        let client = match dir.client.connect_also(&dir.client.url(&path)).await {
            Ok(client) => client,
            // An ordinary subdirectory may be exported to other hosts, and yet be open to this one
            // through the outer export.
            Err(error) if has_entries(dir).await => {
                tracing::warn!("{error}; using what the outer export has there");
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        let node = client.directory(&path).await?;
        // A subdirectory is used under the outer export's rules, as in version 4 or a mount.
        if is_same_directory(dir, &node.metadata).await? {
            return Ok(None);
        }
        Ok(Some(DirEntry { client, path, node }))
    }

    /// An error for each export that is open to this client and lies below `dir`, but under none of
    /// its entries. That happens in version 3 when a disk is mounted on `dir`, and only a directory
    /// on the disk is exported.
    pub async fn hidden_below(&self, dir: &DirEntry) -> Result<Vec<Error>> {
        let client = &dir.client;
        let mut hidden = Vec::new();
        if client.mount().crosses_exports() {
            return Ok(hidden);
        }
        let Some((path, exports)) = self.locate(dir).await? else {
            return Ok(hidden);
        };
        let after = exports.range::<Path, _>((Bound::Excluded(&*path), Bound::Unbounded));
        let below = after.map_while(|it| Some((it.strip_prefix(&path).ok()?.iter().next()?, it)));
        for same_entry in Vec::from_iter(below).chunk_by(|(a, _), (b, _)| a == b) {
            let entry = client
                .mount()
                .lookup(dir.node.handle, same_entry[0].0)
                .await;
            if !entry.is_err_and(|cause| cause.kind() == ErrorKind::NotFound) {
                continue;
            }
            for (_, export) in same_entry {
                // A server may list an export whose directory is gone.
                if try_mount(client, export).await.is_ok() {
                    hidden.push(client.error_at(export)(Cause::HiddenExport));
                }
            }
        }
        Ok(hidden)
    }

    /// The resolved path of `dir` and those of the nested exports, unless there are none.
    async fn locate(&self, dir: &DirEntry) -> Result<Option<(PathBuf, &BTreeSet<PathBuf>)>> {
        let client = &dir.client;
        let path = &dir.path;
        let listed = || async { client.mount().nested_exports().iter().cloned().collect() };
        let exports = self.exports.get_or_init(listed).await;
        if exports.is_empty() {
            return Ok(None);
        }
        if self.follows_symlinks {
            return Ok(Some((canonical(client, path).await?, exports)));
        }
        let top = || async { Result::Ok((path.clone(), canonical(client, path).await?)) };
        let (given, resolved) = self.top.get_or_try_init(top).await?;
        // Past the top of another export, the walk has gone on with that export's own path.
        let below_top = path.strip_prefix(given);
        let path =
            below_top.map_or_else(|_| path.clone(), |it| resolved.iter().chain(it).collect());
        Ok(Some((path, exports)))
    }
}

/// The path of an export that is, or lies in, the directory at `path`, if MOUNT tells of one.
pub(super) async fn find_within(client: &Client, path: &Path) -> Result<Option<PathBuf>> {
    let exports = listed(client).await;
    if exports.iter().all(|export| export == client.export()) {
        return Ok(None);
    }
    let top = canonical(client, path).await?;
    for export in exports.iter().filter(|it| it.starts_with(&top)) {
        match client.resolve(export, Follow::No).await {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) if error.cause().is_lasting() => return Err(error),
            _ => return Ok(Some(export.clone())),
        }
    }
    Ok(None)
}

async fn canonical(client: &Client, path: &Path) -> Result<PathBuf> {
    let resolved = client.mount().canonicalize(path).await;
    resolved.map_err(client.error_at(path))
}

/// The paths of the exports below that of `client`, as far as MOUNT tells.
async fn listed(client: &Client) -> &[PathBuf] {
    if !client.mount().crosses_exports() || client.options().nfs_version.is_none() {
        return client.mount().nested_exports();
    }
    // With version 4 named, MOUNT has not been asked yet, and need not be there.
    let ask = || async {
        let listed = within(MOUNT_TIMEOUT, ask_mountd(client)).await;
        listed.unwrap_or_default()
    };
    client.0.late_exports.get_or_init(ask).await
}

async fn ask_mountd(client: &Client) -> Result<Vec<PathBuf>, Cause> {
    let (dialer, connection) = client.0.server.connect_tcp().await?;
    let listed = Mountd::find(dialer, &connection).await?.exports().await?;
    Ok(listed.into_iter().map(|export| export.path).collect())
}

/// Version 4 may show an export that refuses this client as an empty directory.
async fn check_admitted(dir: &DirEntry, export: &Path) -> Result<()> {
    if has_entries(dir).await {
        return Ok(());
    }
    match try_mount(&dir.client, export).await {
        Err(cause @ Cause::ExportRefused { .. }) => Err(dir.client.error_at(export)(cause)),
        _ => Ok(()),
    }
}

async fn try_mount(client: &Client, export: &Path) -> Result<(), Cause> {
    let mount = async {
        let (dialer, connection) = client.0.server.connect_tcp().await?;
        v3::mount(dialer, &connection, export).await
    };
    within(MOUNT_TIMEOUT, mount).await.map(drop)
}

/// Whether `other`, which was read after `dir` was found, describes the same directory. Two exports
/// may give one file system different device numbers, so the ctime decides.
async fn is_same_directory(dir: &DirEntry, other: &Metadata) -> Result<bool> {
    let before = dir.metadata();
    if other.inode != before.inode {
        return Ok(false);
    }
    let after = dir.client.mount().metadata(dir.node.handle).await;
    let after = after.map_err(dir.client.error_at(&dir.path))?;
    Ok((before.changed..=after.changed).contains(&other.changed))
}

async fn has_entries(dir: &DirEntry) -> bool {
    matches!(dir.read_dir().next().await, Some(Ok(_)))
}

const MOUNT_TIMEOUT: Duration = Duration::from_secs(3);
