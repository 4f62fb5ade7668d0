//! What happens when a request meets a limit, or the server runs short of descriptors.
//!
//! Before the request is refused, courtesy clients are evicted and delegations are recalled.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::courtesy::EvictionReason;
use super::limits::{self, SharedBy};
use super::{Client, Error, Limit, ReclaimLevel, Result, State};

impl State {
    /// Evicts a client to relieve the shortage that `error` reports. On success, the request of
    /// `client` is worth another try. Fails with `error` if that reports no shortage, or if nobody
    /// can be evicted.
    pub(super) async fn relieve_shortage(&self, client: &Client, error: Error) -> Result {
        let evicted = match error {
            Error::Full(limit) => self.evict_for_limit(limit, client.host),
            Error::Export(flitfs_fs::Error::TooManyOpenFiles) => {
                self.evict_for_descriptors(client)?
            }
            _ => None,
        };
        let evicted = evicted.ok_or(error)?;
        if evicted.lease.has_ended() {
            self.recovery.wait_until_removed(&evicted).await;
            // Its state on a stalled export is not waited for. If the retry still finds no room, it
            // evicts the next client.
            _ = tokio::time::timeout(RELEASE_WAIT, evicted.released.wait()).await;
        }
        Ok(())
    }

    /// Like [`Self::relieve_shortage`], but for the first third of a lease, a client for which
    /// there is no descriptor is told to try again. A client that copies many files has many open
    /// at once, and soon closes each. The OPEN does not wait here, because it would hold a slot
    /// that the client may need for that CLOSE.
    pub(super) async fn relieve_shortage_for_open(&self, client: &Client, error: Error) -> Result {
        let relieved = self.relieve_shortage(client, error).await;
        if let Err(Error::Export(flitfs_fs::Error::TooManyOpenFiles)) = relieved {
            let now = self.now();
            let since = *client.refused_since.lock().get_or_insert(now);
            if now < since + self.lease() / 3 {
                return Err(flitfs_fs::Error::TryLater.into());
            }
        }
        relieved
    }

    /// Keeps one client from taking all the descriptors. A reclaim is exempt, as its client was
    /// within its share before the restart.
    pub(super) fn check_descriptor_share(&self, client: &Client) -> Result {
        let is_reclaim = self.recovery.check_reclaim_complete(client).is_err();
        if !is_reclaim && !limits::is_within_descriptor_share(self.descriptors_held(client)) {
            return Err(flitfs_fs::Error::TooManyOpenFiles.into());
        }
        Ok(())
    }

    /// The most descriptors that the back ends keep for `client`: two for each open, and one for
    /// each locked file.
    pub(super) fn descriptors_held(&self, client: &Client) -> usize {
        2 * self.stateids().pins(client.id) + client.locks.file_count()
    }

    /// Evicts a courtesy client whose state counts against a limit that `host` has reached.
    pub(crate) fn evict_for_limit(&self, limit: Limit, host: IpAddr) -> Option<Arc<Client>> {
        self.evict_first(|client| match limit.shared_by {
            SharedBy::AllClients => true,
            SharedBy::ClientsOfOneHost => client.host == host,
            SharedBy::ClientsWithLocks => client.locks.holds_any(),
            SharedBy::OneClient => false,
        })
    }

    /// Frees descriptors for `requester`. Courtesy clients without locks are evicted first. Next,
    /// delegations are recalled, and this fails with [`Error::Delegated`]. Courtesy clients with
    /// locks go last.
    fn evict_for_descriptors(&self, requester: &Client) -> Result<Option<Arc<Client>>> {
        let evicted = self
            .evict_first(|client| !client.locks.holds_any() && self.descriptors_held(client) > 0);
        if evicted.is_none() && self.recall_for_descriptors(requester.id) {
            return Err(Error::Delegated);
        }
        Ok(evicted.or_else(|| self.evict_first(|client| client.locks.holds_any())))
    }

    /// Evicts a courtesy client with delegations if no more can be granted. A client with locks is
    /// never evicted for that.
    pub(super) fn evict_for_delegations(&self) {
        if self.stateids().is_full_of_delegations() {
            let level = |client: &Client| self.stateids().reclaim_level(client.id);
            self.evict_first(|client| level(client) == ReclaimLevel::Delegations);
        }
    }

    /// Notes which clients may be evicted until the next sweep, since only a sweep ends a lease.
    pub(super) fn list_courtesy_clients(&self) {
        let mut clients = self.leased_clients();
        clients.retain(|client| client.lease.is_expired());
        *self.courtesy.write() = clients;
    }

    /// Of the courtesy clients that `matches` accepts, evicts the one with least to lose: those
    /// without locks go first, and among equals the one that has been silent longest. Returns that
    /// client, even if it has escaped eviction by calling just now.
    fn evict_first(&self, matches: impl Fn(&Client) -> bool) -> Option<Arc<Client>> {
        let clients = self.courtesy.read().clone().into_iter();
        let client = clients
            .filter(|client| client.lease.is_expired() && matches(client))
            .max_by_key(|client| (!client.locks.holds_any(), client.lease.silence()))?;
        self.evict(&client, EvictionReason::TableFull);
        Some(client)
    }
}

/// How long a request waits for the files of a client that was evicted to make room for it.
const RELEASE_WAIT: Duration = Duration::from_secs(1);
