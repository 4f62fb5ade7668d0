//! Names and attributes that the kernel cannot cache for us.
//!
//! The kernel has one cache of names for everybody, and does not ask whether a user may search a
//! directory before it finds a name there. So with `allow_other` it caches none, and this does, for
//! each user. Nor can the kernel be given a listing that it has not asked for.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::time::Duration;

use flitfs_client::mount::{Credential, Node};
use fuser::INodeNo;
use parking_lot::Mutex;

use crate::moment::Moment;

#[derive(Default)]
pub(crate) struct NameCache(Mutex<Names>);

#[derive(Default)]
struct Names {
    by_name: HashMap<(INodeNo, OsString), Vec<CachedName>>,
    /// How many have been put in since it was last empty.
    insertions: usize,
    inserted_at: Moment,
}

/// The file that the server showed a user under some name.
#[derive(Clone)]
pub(crate) struct CachedName {
    /// The user, unless the mount has only one.
    pub(crate) user: Option<Credential>,
    pub(crate) node: Node,
    pub(crate) asked_at: Moment,
}

impl NameCache {
    pub(crate) fn get(
        &self,
        user: &Option<Credential>,
        dir: INodeNo,
        name: &OsStr,
    ) -> Option<CachedName> {
        let names = self.0.lock();
        let users = names.by_name.get(&(dir, name.to_owned()))?;
        users.iter().find(|cached| cached.user == *user).cloned()
    }

    pub(crate) fn insert(&self, dir: INodeNo, name: &OsStr, new: CachedName) {
        let mut names = self.0.lock();
        if names.insertions == NAMES_MAX {
            *names = Names::default();
        }
        names.insertions += 1;
        names.inserted_at = Moment::now();
        let users = names.by_name.entry((dir, name.to_owned())).or_default();
        users.retain(|cached| cached.user != new.user);
        users.reserve_exact(1);
        users.push(new);
    }

    pub(crate) fn clear(&self) {
        *self.0.lock() = Names::default();
    }

    /// Gives the memory back once every name has expired.
    pub(crate) fn clean_up(&self, cache_time: Duration) {
        if self.0.lock().inserted_at.elapsed() > cache_time {
            self.clear();
        }
    }
}

/// This many names of usual length take about 30 MiB.
pub(crate) const NAMES_MAX: usize = 65_536;
