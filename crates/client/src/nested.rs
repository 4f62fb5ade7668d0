//! The exports that lie within an export.
//!
//! Version 3 does not lead into them. It shows the directory that each is mounted on, which is
//! usually empty, so only MOUNT's list tells that there is more.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::sync::Mutex;

use crate::dial::Dialer;
use crate::link::Link;
use crate::path::Follow;
use crate::task::{Tasks, within};
use crate::v3::{self, Mountd};
use crate::{Cause, Client, DirEntry, Metadata, ReadDir, Result};

/// Recognizes nested exports during one walk. It goes by inode numbers, since a path may have
/// symlinks in it.
#[derive(Default)]
pub(crate) struct NestedExports {
    /// By the URL of the outer export.
    found: Mutex<HashMap<String, PathsById>>,
}

type PathsById = HashMap<(u64, u64), PathBuf>;

impl NestedExports {
    /// The path of the export that begins at `dir`, if it is one below that of `client`.
    pub(crate) async fn at(&self, client: &Client, dir: &Metadata) -> Result<Option<PathBuf>> {
        let outer = client.url(client.export()).to_string();
        let mut found = self.found.lock().await;
        if !found.contains_key(&outer) {
            found.insert(outer.clone(), locate(client).await?);
        }
        Ok(found[&outer].get(&dir.id()).cloned())
    }

    /// The top of the export that covers `dir`, if there is one that lookups do not lead into.
    /// It fails if that export is closed to us.
    pub(crate) async fn cross(&self, dir: &DirEntry) -> Result<Option<DirEntry>> {
        if skipped_mountd(&dir.client) {
            return Ok(None);
        }
        let Some(path) = self.at(&dir.client, dir.metadata()).await? else {
            return Ok(None);
        };
        if dir.client.mount().crosses_exports() {
            return check_admitted(dir, &path).await.map(|()| None);
        }
        let client = match dir.client.connect_also(&dir.client.url(&path)).await {
            Ok(client) => client,
            // An ordinary subdirectory may be exported to other hosts, and yet be ours to use.
            Err(error) if has_entries(dir).await => {
                tracing::warn!("{error}; using what the outer export has there");
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        let node = client.directory(&path).await?;
        Ok(Some(DirEntry { client, path, node }))
    }
}

/// The paths of the exports below that of `client`, as far as MOUNT tells.
async fn listed(client: &Client) -> Vec<PathBuf> {
    if !skipped_mountd(client) {
        return client.mount().inner().into();
    }
    let listed = within(MOUNT_TIMEOUT, ask_mountd(client)).await;
    listed.unwrap_or_default()
}

/// With version 4 named, MOUNT has not been asked yet, and need not be there.
fn skipped_mountd(client: &Client) -> bool {
    client.mount().crosses_exports() && client.options().nfs_version.is_some()
}

async fn ask_mountd(client: &Client) -> Result<Vec<PathBuf>, Cause> {
    let (dialer, link) = reach(client).await?;
    let listed = Mountd::find(&dialer, &link).await?.exports().await?;
    Ok(listed.into_iter().map(|export| export.path).collect())
}

/// Looks the nested exports up. One that cannot be reached so will not be met in a walk either.
async fn locate(client: &Client) -> Result<PathsById> {
    let (mut found, mut lookups) = (HashMap::new(), Tasks::new());
    for paths in listed(client).await.chunks(LOOKUPS_MAX) {
        for path in paths {
            let (client, path) = (client.clone(), path.clone());
            lookups.spawn(async move { (client.resolve(&path, Follow::Yes).await, path) });
        }
        while let Some((dir, path)) = lookups.next().await {
            match dir {
                Ok(dir) => {
                    found.insert(dir.metadata.id(), path);
                }
                Err(error) if error.cause().is_lasting() => return Err(error),
                Err(_) => {}
            }
        }
    }
    Ok(found)
}

/// Version 4 may show an export that is closed to us as an empty directory.
async fn check_admitted(dir: &DirEntry, export: &Path) -> Result<()> {
    if has_entries(dir).await {
        return Ok(());
    }
    let mount = async {
        let (dialer, link) = reach(&dir.client).await?;
        v3::mount(&dialer, &link, export).await
    };
    match within(MOUNT_TIMEOUT, mount).await {
        Err(cause @ Cause::ExportRefused { .. }) => Err(dir.client.at(export)(cause)),
        _ => Ok(()),
    }
}

/// A TCP connection to the server, whatever carries the client's own calls.
async fn reach(client: &Client) -> Result<(Dialer, Link), Cause> {
    Dialer::reach(
        &client.url(client.export()),
        client.options(),
        MOUNT_TIMEOUT,
    )
    .await
}

async fn has_entries(dir: &DirEntry) -> bool {
    let mut entries = ReadDir::new(&dir.client, dir.node.handle, &dir.path);
    matches!(entries.next().await, Some(Ok(_)))
}

const LOOKUPS_MAX: usize = 32;
const MOUNT_TIMEOUT: Duration = Duration::from_secs(3);
