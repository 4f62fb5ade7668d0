//! Ending a client, and freeing what it held.
//!
//! A client ends at once, without any I/O. Its recovery record is removed next, and then its state
//! is freed file by file, each export at its own pace. A call that finds some of that state in its
//! way frees that one file itself, and so never waits for another export.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use flitfs_runtime::BoxFuture;
use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt, stream};

use super::locks::FileLocksGuard;
use super::stateids::StateidEntry;
use super::task::ReaperTask;
use super::{Client, Error, Result, State};
use crate::export::FileId;

impl State {
    /// Ends a client whatever its lease says, as when it has restarted. This does not wait.
    pub(crate) fn end_client(&self, client: &Arc<Client>) {
        if client.lease.end() {
            self.begin_release(client);
        }
    }

    /// Starts to free the state of a client whose lease has just been ended.
    pub(super) fn begin_release(&self, client: &Arc<Client>) {
        self.recovery.remove_record(client);
        self.leased.write().remove(&client.id);
        self.ended.write().insert(client.id, client.clone());
        client.protocol.ended(client);
        self.post(ReaperTask::ReleaseClient(client.clone()));
    }

    /// Frees all the state of a client that has ended.
    pub(super) async fn release_client(&self, client: &Client) {
        let mut files: HashSet<FileId> = self.stateids().files_of(client.id).collect();
        files.extend(client.locks.files());
        for_each_file(files, |file| self.release_file(client, file)).await;
        self.ended.write().remove(&client.id);
        _ = client.released.set(());
    }

    /// Frees the state that ended clients still have on `file`. None of their writes to it lands
    /// afterwards.
    pub(super) async fn release_ended(&self, requester: &Client, file: FileId) -> Result {
        let ended: Vec<_> = self.ended.read().values().cloned().collect();
        for client in ended {
            if self.stateids().holds(client.id, &file) {
                self.release_file_for(requester, &client, file).await?;
            }
        }
        Ok(())
    }

    /// Like [`Self::release_file`], but for use within a call of `requester`. Gives up if
    /// `requester` ends too, to avoid a deadlock: the changes that this waits for may then include
    /// this very call, or be waiting for it.
    pub(super) async fn release_file_for(
        &self,
        requester: &Client,
        client: &Client,
        file: FileId,
    ) -> Result {
        tokio::select! {
            biased;
            () = self.recovery.wait_until_removed(requester) => return Err(Error::Expired),
            () = client.changes.wait(&file) => {}
        }
        self.release_file(client, file).await;
        Ok(())
    }

    /// Frees the state that an ended client has on `file`. Several callers may do this at once.
    pub(super) async fn release_file(&self, client: &Client, file: FileId) {
        self.recovery.wait_until_removed(client).await;
        client.changes.wait(&file).await;
        let mut locks = self.locks.acquire(file).await;
        locks.release_client(client.id).await;
        let entries = self.stateids.write().remove_all(client.id, &file);
        release_entries(locks, entries).await;
    }
}

/// Releases the locks and closes the files behind entries that were taken out of the table.
pub(super) async fn release_entries(mut locks: FileLocksGuard<'_>, entries: Vec<StateidEntry>) {
    for owner in entries.iter().filter_map(StateidEntry::lock_owner) {
        locks.release_owner(&owner).await;
    }
    drop(locks);
    for entry in entries {
        entry.close().await;
    }
}

/// Runs `visit` on each file, in such a way that no export waits for another.
pub(super) fn for_each_file<'a, F: Future<Output = ()> + Send + 'a>(
    files: impl IntoIterator<Item = FileId>,
    visit: impl Fn(FileId) -> F + Copy + Send + 'a,
) -> BoxFuture<'a, ()> {
    let mut exports: HashMap<u32, Vec<FileId>> = HashMap::new();
    for file in files {
        exports.entry(file.export()).or_default().push(file);
    }
    let visit_all = |files| stream::iter(files).for_each_concurrent(FILES_AT_ONCE, visit);
    Box::pin(join_all(exports.into_values().map(visit_all)).map(drop))
}

/// How many files of one client are visited at once in each export.
const FILES_AT_ONCE: usize = 32;
