//! The names that each user has lately looked up, for a mount that all users share.
//!
//! The kernel has one cache of names for everybody, and does not ask whether a user may search a
//! directory before it finds a name there. So with `allow_other` it caches none, and this does.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};

use flitfs_client::mount::{Credential, Node};
use fuser::INodeNo;
use parking_lot::Mutex;

use crate::moment::Moment;

#[derive(Default)]
pub(crate) struct NameCache(Mutex<HashMap<(INodeNo, OsString), Vec<CachedName>>>);

struct CachedName {
    user: Credential,
    node: Node,
    asked_at: Moment,
}

impl NameCache {
    /// The file that the server showed `user` under this name, and when that was asked.
    pub(crate) fn get(
        &self,
        user: &Credential,
        dir: INodeNo,
        name: &OsStr,
    ) -> Option<(Node, Moment)> {
        let names = self.0.lock();
        let users = names.get(&(dir, name.to_owned()))?;
        let cached = users.iter().find(|cached| cached.user == *user)?;
        Some((cached.node, cached.asked_at))
    }

    pub(crate) fn insert(
        &self,
        user: &Credential,
        dir: INodeNo,
        name: &OsStr,
        node: Node,
        asked_at: Moment,
    ) {
        let mut names = self.0.lock();
        if names.len() == NAMES_MAX {
            names.clear();
        }
        let users = names.entry((dir, name.to_owned())).or_default();
        users.retain(|cached| cached.user != *user);
        users.truncate(USERS_PER_NAME_MAX - 1);
        users.reserve_exact(1);
        let user = user.clone();
        let cached = CachedName {
            user,
            node,
            asked_at,
        };
        users.insert(0, cached);
    }

    pub(crate) fn clear(&self) {
        self.0.lock().clear();
    }
}

// Together these keep the cache under 32 MiB.
const NAMES_MAX: usize = 16_384;
const USERS_PER_NAME_MAX: usize = 4;
