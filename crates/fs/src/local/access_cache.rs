//! What an inode remembers for permission checks: its [POSIX ACL](super::acl), and the recent
//! results of [asking the kernel](super::kernel_check).

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::{Access as Mode, OFlags};

use crate::{Caller, PosixAcl, Timestamp};

/// A file's access ACL, and the ctime at which it was read.
#[derive(Default)]
pub(super) struct CachedAcl(Mutex<Option<(Timestamp, Arc<PosixAcl>)>>);

/// The recent results of the kernel's checks on one file, the oldest first.
#[derive(Default)]
pub(super) struct AccessCache(Mutex<Vec<CachedAccess>>);

struct CachedAccess {
    uid: u32,
    gid: u32,
    groups: Box<[u32]>,
    fact: AccessFact,
    since: Instant,
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum AccessFact {
    /// The result of a check. It is valid while the file keeps `ctime`, which a new ACL changes.
    Checked {
        query: AccessQuery,
        ctime: Timestamp,
        is_allowed: bool,
    },
    /// The caller made the file, and so had it open for reading and writing.
    Created,
    /// The caller passed the check for writing, and has been writing without a pause since.
    Writing,
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum AccessQuery {
    Access(Mode),
    Open(OFlags),
}

impl CachedAcl {
    /// The access ACL, if it was read while the file had this `ctime`.
    pub(super) fn get(&self, ctime: Timestamp) -> Option<Arc<PosixAcl>> {
        let (read_at, acl) = self.0.lock().clone()?;
        (read_at == ctime).then_some(acl)
    }

    pub(super) fn set(&self, ctime: Timestamp, acl: Arc<PosixAcl>) {
        *self.0.lock() = Some((ctime, acl));
    }
}

impl AccessCache {
    /// Takes over the results from an earlier inode of the same file.
    pub(super) fn take_over(&self, earlier: &Self) {
        let answers = std::mem::take(&mut *earlier.0.lock());
        *self.0.lock() = answers;
    }

    pub(super) fn has(&self, caller: Caller, fact: AccessFact) -> bool {
        let is_it = |it: &CachedAccess| it.is(caller, fact) && it.since.elapsed() < ANSWER_LIFETIME;
        self.0.lock().iter().any(is_it)
    }

    pub(super) fn insert(&self, caller: Caller, fact: AccessFact) {
        let mut answers = self.0.lock();
        answers.retain(|it| !it.is(caller, fact));
        if answers.len() == ANSWERS_MAX {
            answers.remove(0);
        }
        answers.push(CachedAccess {
            uid: caller.uid,
            gid: caller.gid,
            groups: caller.groups.into(),
            fact,
            since: Instant::now(),
        });
    }
}

impl CachedAccess {
    fn is(&self, caller: Caller, fact: AccessFact) -> bool {
        (self.fact, self.uid, self.gid, &*self.groups)
            == (fact, caller.uid, caller.gid, caller.groups)
    }
}

/// How long a change of permissions that leaves the ctime alone may go unnoticed. A pause of this
/// length also ends a run of writes.
const ANSWER_LIFETIME: Duration = Duration::from_secs(1);
const ANSWERS_MAX: usize = 32;
