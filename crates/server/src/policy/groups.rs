//! Looks up callers' groups on this machine, like mountd's `manage-gids`. The list in an AUTH_SYS
//! credential holds at most 16.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flitfs_runtime::Workers;
use parking_lot::RwLock;

use super::sys;

/// A cache of the groups of recent callers.
pub(crate) struct ManagedGroups {
    users: RwLock<HashMap<u32, CachedGroups>>,
    workers: Workers,
}

#[derive(Default)]
struct CachedGroups {
    /// The groups, and when they expire.
    groups: Option<(Arc<[u32]>, Instant)>,
    /// Held during a lookup, so that concurrent calls of one user share that lookup.
    looking_up: Arc<tokio::sync::Mutex<()>>,
}

impl ManagedGroups {
    /// Returns the groups of `uid`. An unknown user has none.
    pub(crate) async fn of(&self, uid: u32) -> Arc<[u32]> {
        match self.cached(uid) {
            Some(groups) => groups,
            None => Box::pin(self.look_up(uid)).await,
        }
    }

    /// Empties the cache, for a reload.
    pub(crate) fn forget(&self) {
        self.users.write().clear();
    }

    fn cached(&self, uid: u32) -> Option<Arc<[u32]>> {
        let users = self.users.read();
        let (groups, until) = users.get(&uid)?.groups.as_ref()?;
        (Instant::now() < *until).then(|| groups.clone())
    }

    async fn look_up(&self, uid: u32) -> Arc<[u32]> {
        let looking_up = self.update(uid, |cached| cached.looking_up.clone());
        let _looking_up = looking_up.lock().await;
        if let Some(groups) = self.cached(uid) {
            return groups;
        }
        let found = self.workers.run(move || sys::groups_of(uid)).await;
        self.update(uid, |cached| {
            let (groups, lifetime) = match (found, cached.groups.take()) {
                (Some(groups), _) => (groups.into(), LIFETIME),
                (None, Some((groups, _))) => (groups, RETRY_INTERVAL),
                (None, None) => {
                    tracing::debug!("cannot look up the groups of user {uid}");
                    (Arc::default(), RETRY_INTERVAL)
                }
            };
            // If a reload has emptied the cache meanwhile, the result may be older than that
            // reload, and is not cached.
            if Arc::ptr_eq(&cached.looking_up, &looking_up) {
                cached.groups = Some((groups.clone(), Instant::now() + lifetime));
            }
            groups
        })
    }

    fn update<T>(&self, uid: u32, update: impl FnOnce(&mut CachedGroups) -> T) -> T {
        let mut users = self.users.write();
        if users.len() >= USERS_MAX {
            users.clear();
        }
        update(users.entry(uid).or_default())
    }
}

impl Default for ManagedGroups {
    fn default() -> Self {
        Self {
            users: RwLock::default(),
            workers: Workers::new("flitfs-groups", THREADS_MAX),
        }
    }
}

/// How long groups are cached, as in mountd.
const LIFETIME: Duration = Duration::from_secs(30 * 60);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
const USERS_MAX: usize = 16 * 1024;
const THREADS_MAX: usize = 32;
