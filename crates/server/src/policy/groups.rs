//! Callers' groups as this machine knows them, in place of the 16 at most that a call carries.

use std::collections::HashMap;
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use super::sys;

/// The groups of the users who called lately.
#[derive(Default)]
pub(crate) struct ManagedGroups(RwLock<HashMap<u32, Known>>);

/// Groups, and until when they hold.
type Known = (Arc<[u32]>, Instant);

impl ManagedGroups {
    /// `None` if they must be looked up and the thread may not wait. An unknown user has none.
    pub(crate) fn of(&self, uid: u32, may_block: bool) -> Option<Arc<[u32]>> {
        let users = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let known = users.get(&uid).cloned();
        drop(users);
        let known = match known {
            Some((groups, until)) if Instant::now() < until => return Some(groups),
            _ if !may_block => return None,
            known => known,
        };
        let (groups, lifetime) = match (sys::groups_of(uid), known) {
            (Some(groups), _) => (groups.into(), LIFETIME),
            (None, Some((groups, _))) => (groups, RETRY_INTERVAL),
            (None, None) => {
                tracing::debug!("cannot look up the groups of user {uid}");
                (Arc::default(), RETRY_INTERVAL)
            }
        };
        let mut users = self.0.write().unwrap_or_else(PoisonError::into_inner);
        if users.len() >= USERS_MAX {
            users.clear();
        }
        users.insert(uid, (groups.clone(), Instant::now() + lifetime));
        Some(groups)
    }

    pub(crate) fn forget(&self) {
        let mut users = self.0.write().unwrap_or_else(PoisonError::into_inner);
        users.clear();
    }
}

/// The same as mountd's.
const LIFETIME: Duration = Duration::from_secs(30 * 60);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
const USERS_MAX: usize = 16 * 1024;
