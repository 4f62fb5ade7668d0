//! Courtesy clients (RFC 8881 §8.4.3). A client whose lease has run out keeps its state until
//! somebody else wants it. If it calls again before that, it goes on as if nothing had happened.
//!
//! A courtesy client that is in anybody's way is evicted: it loses its recovery record, and then
//! all its state. The server sees the requests of other clients, but cannot see a local process ask
//! for a lock. So a courtesy client keeps its locks only while the back end reports every local
//! open of the locked files, and it is evicted before such an open returns.

use std::sync::Arc;

use super::release::for_each_file;
use super::{Client, Result, State};
use crate::export::FileId;

/// Why a courtesy client is evicted.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum EvictionReason {
    #[error("another client wants its lock")]
    Lock,
    #[error("its open collides with another client's use of the file")]
    Share,
    #[error("a file that is delegated to it is being changed")]
    Delegation,
    #[error("somebody opens a file that it has locked")]
    LocalOpen,
    #[error("a local process may have a file open that it has locked")]
    Unwatchable,
    #[error("other clients need the room")]
    TableFull,
    #[error("it has been silent for a day")]
    Abandoned,
}

impl State {
    /// Makes a courtesy client of one whose lease has just run out, or evicts it if somebody is
    /// already waiting for its state.
    pub(super) async fn begin_courtesy(&self, client: &Arc<Client>) {
        if self.stateids().has_recalled(client.id) && self.evict(client, EvictionReason::Delegation)
        {
            return;
        }
        let name = client.name.owner.escape_ascii();
        tracing::info!(
            "the lease of client \"{name}\" ran out; it keeps its files until they are wanted"
        );
        drop(self.recovery.sync_record(client));
        let watch = |file| async move {
            let is_watched = self.locks.acquire(file).await.watch_opens().await;
            if !is_watched {
                self.evict(client, EvictionReason::Unwatchable);
            }
        };
        for_each_file(client.locks.files(), watch).await;
    }

    /// Undoes [`Self::begin_courtesy`] for a client that has called again.
    pub(super) async fn end_courtesy(&self, client: &Arc<Client>) {
        drop(self.recovery.sync_record(client));
        let unwatch = |file| async move { self.locks.acquire(file).await.unwatch_if_needless() };
        for_each_file(client.locks.files(), unwatch).await;
    }

    /// Evicts the courtesy clients that have locked `file`, and then lets the local process that is
    /// opening it go on.
    pub(super) async fn evict_for_local_open(&self, file: FileId) {
        loop {
            let mut locks = self.locks.acquire(file).await;
            let clients = locks.courtesy_clients();
            if clients.is_empty() {
                // A client that has just called again keeps its locks, like any client with a
                // lease.
                return locks.unwatch();
            }
            drop(locks);
            for client in clients {
                if self.evict(&client, EvictionReason::LocalOpen) {
                    self.release_file(&client, file).await;
                }
            }
        }
    }

    /// Evicts the `blockers` of a request, and frees their state on `file`. If any of them still
    /// has its lease, none is evicted, because the request must fail anyway.
    pub(super) async fn evict_blockers(
        &self,
        requester: &Client,
        file: FileId,
        blockers: &[Arc<Client>],
        why: EvictionReason,
    ) -> Result {
        if blockers.iter().all(|client| client.lease.may_be_evicted()) {
            for client in blockers {
                if self.evict(client, why) {
                    self.release_file_for(requester, client, file).await?;
                }
            }
        }
        Ok(())
    }

    /// Ends a client if its lease has run out. Returns whether it has ended, now or before.
    pub(super) fn evict(&self, client: &Arc<Client>, why: EvictionReason) -> bool {
        if client.lease.end_if_expired() {
            let name = client.name.owner.escape_ascii();
            tracing::warn!(
                "the lease of client \"{name}\" ran out, and {why}; its files are closed"
            );
            self.begin_release(client);
        }
        client.lease.has_ended()
    }
}
