//! Finds the paths of the files that clients hold, without waiting for a stalled file system.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::export::{ExportTable, FileId};
use crate::state::State;

/// Returns the path of each of `files` that has one, relative to its export.
///
/// A back end's calls must be polled to their end. So each export's are made by a task, which is
/// left behind if it stalls.
pub(super) async fn find(
    table: &ExportTable,
    state: &Arc<State>,
    files: HashSet<FileId>,
) -> HashMap<FileId, PathBuf> {
    let mut exports: HashMap<usize, Vec<FileId>> = HashMap::new();
    for file in files {
        if let Some(position) = table.position(file.export()) {
            exports.entry(position).or_default().push(file);
        }
    }
    let (sender, mut found) = mpsc::unbounded_channel();
    for (position, files) in exports {
        let instance = table.exports[position].instance.clone();
        let (state, sender) = (state.clone(), sender.clone());
        tokio::spawn(async move {
            let find_one = async |file| {
                if !sender.is_closed() {
                    let open = state.stateids().any_open_file(&file);
                    _ = sender.send((file, instance.path_of(file, open.as_deref()).await));
                }
            };
            stream::iter(files)
                .for_each_concurrent(FILES_AT_ONCE, find_one)
                .await;
        });
    }
    drop(sender);
    let mut paths = HashMap::new();
    while let Ok(Some((file, path))) = timeout(SILENCE_MAX, found.recv()).await {
        paths.extend(path.map(|path| (file, path)));
    }
    paths
}

const FILES_AT_ONCE: usize = 8;
/// How long to wait for the next path before the rest are given up.
const SILENCE_MAX: Duration = Duration::from_secs(2);
