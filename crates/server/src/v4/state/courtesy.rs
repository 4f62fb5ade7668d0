//! Courtesy clients: those whose lease has run out, and whose state nobody has wanted yet (RFC 8881
//! §8.4.3). One that calls again goes on as if nothing had happened.
//!
//! A courtesy client that is in anybody's way is evicted: it loses its recovery record, and then
//! all its state. The server sees other clients ask, but not a local process that wants a lock. So
//! it keeps such a client's locks only while the back end reports every open of their files, and
//! evicts the client before an open returns.
//!
//! All of this may wait for the disk. It runs under `State::eviction`, so whoever finds that a
//! client has been evicted also finds its state freed.

use std::net::IpAddr;
use std::sync::Arc;

use flitfs_fs::FileSystem;

use super::clients::Client;
use super::ledger::Stake;
use super::locks::FileLocks;
use super::{State, lock, read, write};

/// Why a courtesy client is evicted.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum Eviction {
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
}

impl<F: FileSystem> State<F> {
    /// Takes in a client whose lease has just run out, unless somebody is waiting for its state.
    pub(super) fn begin_courtesy(&self, client: &Client) {
        let _eviction = lock(&self.eviction);
        let is_watched = |file: &Arc<FileLocks>| file.watch_opens(&self.locking);
        if read(&self.holdings).has_recalled(client.id) {
            self.evict_one(client, Eviction::Delegation);
        } else if !self.lock_tables(client).iter().all(is_watched) {
            self.evict_one(client, Eviction::Unwatchable);
        } else if !client.is_gone() {
            self.ledger.settle(client, || self.stake(client));
            let name = client.name.owner.escape_ascii();
            tracing::info!(
                "the lease of client \"{name}\" ran out; it keeps its files until they are wanted"
            );
        }
    }

    /// Undoes [`Self::begin_courtesy`] for a client that has called again.
    pub(super) fn end_courtesy(&self, client: &Client) {
        let _eviction = lock(&self.eviction);
        for file in self.lock_tables(client) {
            file.unwatch_if_needless();
        }
        self.ledger.settle(client, || self.stake(client));
    }

    /// Frees the locks that courtesy clients have on a file, and lets its local opener go on.
    pub(super) fn yield_to_opener(&self, file: &FileLocks) {
        let _eviction = lock(&self.eviction);
        for client in file.courtesy_clients() {
            self.evict_one(&client, Eviction::LocalOpen);
        }
        // A client that has just come back keeps its locks, as any other would.
        file.unwatch();
    }

    /// Evicts the clients that are in a request's way, unless one of them still has its lease and
    /// the request must fail anyway.
    pub(super) fn evict(&self, blockers: &[Arc<Client>], why: Eviction) {
        if !blockers.is_empty() && blockers.iter().all(|client| client.is_courtesy()) {
            let _eviction = lock(&self.eviction);
            for client in blockers {
                self.evict_one(client, why);
            }
        }
    }

    /// Evicts one of the courtesy clients that `matches` takes, and returns whether there was any.
    pub(super) fn evict_for_room(&self, matches: impl Fn(&Client, IpAddr) -> bool) -> bool {
        let client = read(&self.clients).first_to_evict(matches);
        self.evict(client.as_slice(), Eviction::TableFull);
        client.is_some()
    }

    /// Keeps courtesy clients from using up the delegations. No lock is given up for that.
    pub(super) fn make_room_for_delegations(&self) {
        if read(&self.holdings).is_full_of_delegations() {
            self.evict_for_room(|client, _| self.stake(client) == Stake::Delegations);
        }
    }

    fn evict_one(&self, client: &Client, why: Eviction) {
        let removed = write(&self.clients).remove_expired(client.id);
        if removed.is_some() {
            let name = client.name.owner.escape_ascii();
            tracing::warn!(
                "the lease of client \"{name}\" ran out, and {why}; its files are closed"
            );
            self.retire(client);
        }
    }

    fn lock_tables(&self, client: &Client) -> Vec<Arc<FileLocks>> {
        let holdings = read(&self.holdings);
        let files = holdings.locked_files(client.id);
        files.map(|file| holdings.locks(file)).collect()
    }
}
