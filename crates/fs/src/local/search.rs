//! Searching for an id that is in neither the cache nor the index.
//!
//! Its file was either moved by a local process or deleted, and only a walk of the whole export
//! tells which. One thread does all walks; calls register the ids they want and wait a little. A
//! call whose wait times out gets "try later", never "stale".
//!
//! Walks are costly, so each leaves a [`WalkResult`]: a Bloom filter of every file that it saw or
//! that was looked up since it began. An id that is not in the filter is stale, with no new walk.
//! The result expires because a file that was moved out may come back. Between walks the thread
//! pauses, which bounds its share of a core however the ids arrive.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::inode::{FileKey, Inode};
use super::volume;
use crate::{Error, FileId, Result};

/// The searches of one export. A mount inside it may hang, so the files of its top volume have a
/// search of their own, which enters no mount.
#[derive(Default)]
pub(super) struct Searches {
    top: Search,
    everywhere: Search,
}

/// How far a walk, or an attempt to follow the index, may go.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Scope {
    /// Within the root's volume, without entering a mount.
    SameMount,
    AllMounts,
}

/// The part of the export that a walk covered completely.
#[derive(Debug)]
pub(super) enum Coverage {
    Everything,
    /// Only the volumes with these ids, as it passed over a mount that hangs.
    Volumes(HashSet<u64>),
}

#[derive(Default)]
pub(super) struct Search {
    state: Mutex<SearchState>,
    changed: Condvar,
}

#[derive(Default)]
struct SearchState {
    wanted: HashMap<FileId, SearchRequest>,
    waiters: usize,
    /// The filter of the walk under way.
    building: Option<BloomFilter>,
    last_walk: Option<WalkResult>,
    /// The files known to be deleted, in two generations: the latest, and those before them.
    deleted: [HashSet<FileKey>; 2],
    walks: u64,
    is_stopped: bool,
}

struct SearchRequest {
    result: Arc<OnceLock<Result<Arc<Inode>>>>,
    /// The number of the first walk that looks for the id from its start.
    first_walk: u64,
}

struct WalkResult {
    /// `None` if the walk did not cover everything.
    seen: Option<BloomFilter>,
    /// Files that were wanted and not found, which may be false positives of the filter.
    missing: HashSet<FileKey>,
    expires: Instant,
}

impl Searches {
    pub(super) fn of(&self, scope: Scope) -> &Search {
        match scope {
            Scope::SameMount => &self.top,
            Scope::AllMounts => &self.everywhere,
        }
    }

    pub(super) fn both(&self) -> impl Iterator<Item = &Search> {
        [&self.top, &self.everywhere].into_iter()
    }
}

impl Search {
    /// Records that a file is in the export, and hands it to whoever waits for it.
    pub(super) fn saw(&self, inode: &Arc<Inode>) {
        let state = &mut *self.state.lock();
        for deleted in &mut state.deleted {
            deleted.remove(&inode.key);
        }
        if let Some(filter) = &mut state.building {
            filter.insert(inode.key);
        }
        if let Some(last_walk) = &mut state.last_walk {
            if let Some(seen) = &mut last_walk.seen {
                seen.insert(inode.key);
            }
            last_walk.missing.remove(&inode.key);
        }
        if let Some(request) = state.wanted.remove(&inode.id) {
            _ = request.result.set(Ok(inode.clone()));
            self.changed.notify_all();
        }
    }

    /// Records that a file has lost its last name.
    pub(super) fn deleted(&self, key: FileKey) {
        let [latest, earlier] = &mut self.state.lock().deleted;
        if latest.len() >= DELETED_MAX {
            *earlier = std::mem::take(latest);
        }
        latest.insert(key);
    }

    pub(super) fn is_known_gone(&self, key: FileKey) -> bool {
        self.state.lock().is_known_gone(key)
    }

    /// Whether to leave `id` to a walk without scanning its last directory: the id is waiting for a
    /// walk already, or so many others are that a scan for each would cost more than the walk.
    pub(super) fn prefers_walk(&self, id: &FileId) -> bool {
        let wanted = &self.state.lock().wanted;
        wanted.len() >= WAITERS_MAX || wanted.contains_key(id)
    }

    /// Finds a file, or proves it stale, by a walk if need be.
    pub(super) fn find(&self, id: &FileId) -> Result<Arc<Inode>> {
        let mut state = self.state.lock();
        if state.is_known_gone(FileKey::of(id)) {
            return Err(Error::Stale);
        }
        if state.wanted.len() >= WANTED_MAX {
            return Err(Error::TryLater);
        }
        let request = SearchRequest {
            result: Arc::default(),
            first_walk: state.walks + 1,
        };
        let result = state.wanted.entry(*id).or_insert(request).result.clone();
        self.changed.notify_all();
        if state.waiters < WAITERS_MAX {
            state.waiters += 1;
            self.changed
                .wait_while_for(&mut state, |_| result.get().is_none(), CALL_WAIT_MAX);
            state.waiters -= 1;
        }
        result.get().cloned().unwrap_or(Err(Error::TryLater))
    }

    /// The searching thread. `walk` must call [`Self::saw`] for every file that it covers.
    pub(super) fn run(&self, mut walk: impl FnMut() -> Result<Coverage>) {
        while self.begin() {
            let start = Instant::now();
            let outcome = walk();
            let duration = start.elapsed();
            tracing::debug!(?duration, ?outcome, "searched the export");
            self.state.lock().conclude(outcome.ok(), duration);
            self.changed.notify_all();
            if !self.pause(duration * PAUSE_FACTOR) {
                return;
            }
        }
    }

    /// Frees the last walk's result if it has expired.
    pub(super) fn sweep(&self) {
        let has_expired = |last_walk: &mut WalkResult| last_walk.expires < Instant::now();
        let _expired = self.state.lock().last_walk.take_if(has_expired);
    }

    /// Sleeps, and returns `false` as soon as the file system is closing.
    fn pause(&self, time: Duration) -> bool {
        let mut state = self.state.lock();
        self.changed
            .wait_while_for(&mut state, |state| !state.is_stopped, time);
        !state.is_stopped
    }

    pub(super) fn stop(&self) {
        self.state.lock().is_stopped = true;
        self.changed.notify_all();
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.state.lock().is_stopped
    }

    pub(super) fn walks(&self) -> u64 {
        self.state.lock().walks
    }

    /// Waits for work, and returns `false` if the file system is closing instead.
    fn begin(&self) -> bool {
        let is_idle = |state: &mut SearchState| state.wanted.is_empty() && !state.is_stopped;
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, is_idle);
        state.building = Some(BloomFilter::new());
        state.walks += 1;
        !state.is_stopped
    }
}

impl SearchState {
    fn is_known_gone(&self, key: FileKey) -> bool {
        let is_unseen = |seen: &BloomFilter| !seen.may_contain(key);
        let is_absent = |last_walk: &WalkResult| {
            (last_walk.seen.as_ref().is_some_and(is_unseen) || last_walk.missing.contains(&key))
                && last_walk.expires > Instant::now()
        };
        self.deleted.iter().any(|deleted| deleted.contains(&key))
            || self.last_walk.as_ref().is_some_and(is_absent)
    }

    /// `coverage` is `None` if the walk failed.
    fn conclude(&mut self, coverage: Option<Coverage>, took: Duration) {
        let is_covered = |id: &FileId| coverage.as_ref().is_some_and(|it| it.includes(id));
        for (_, request) in self.wanted.extract_if(|id, _| !is_covered(id)) {
            _ = request.result.set(Err(Error::TryLater));
        }
        let Some((seen, coverage)) = self.building.take().zip(coverage) else {
            return;
        };
        // An id that was requested after the walk began may have been passed already. If the filter
        // has it, it stays wanted for the next walk.
        let is_missing = |id: &FileId, request: &mut SearchRequest| {
            request.first_walk <= self.walks || !seen.may_contain(FileKey::of(id))
        };
        let mut missing = HashSet::new();
        for (id, request) in self.wanted.extract_if(is_missing) {
            _ = request.result.set(Err(Error::Stale));
            missing.insert(FileKey::of(&id));
        }
        self.last_walk = Some(WalkResult {
            seen: matches!(coverage, Coverage::Everything).then_some(seen),
            missing,
            expires: Instant::now() + RESULT_LIFETIME_MIN.max(took * RESULT_LIFETIME_FACTOR),
        });
    }
}

impl Coverage {
    fn includes(&self, id: &FileId) -> bool {
        match self {
            Self::Everything => true,
            Self::Volumes(volumes) => volume::id_in(id).is_some_and(|it| volumes.contains(&it)),
        }
    }
}

/// The keys that a walk has seen. Each false positive costs a walk: their rate is one in ten
/// million with a million keys in the filter, and one in twenty with ten million.
struct BloomFilter(Vec<u64>);

impl BloomFilter {
    fn new() -> Self {
        Self(vec![0; 1 << FILTER_WORDS_LOG2])
    }

    fn insert(&mut self, key: FileKey) {
        Self::bits(key).for_each(|(word, bit)| self.0[word] |= bit);
    }

    fn may_contain(&self, key: FileKey) -> bool {
        Self::bits(key).all(|(word, bit)| self.0[word] & bit != 0)
    }

    /// A key is a hash already, so its two halves serve for double hashing.
    fn bits(FileKey(key): FileKey) -> impl Iterator<Item = (usize, u64)> {
        (0..FILTER_PROBES).map(move |probe| {
            let hash = key.wrapping_add(key.rotate_left(32).wrapping_mul(probe));
            let number = hash >> (64 - 6 - FILTER_WORDS_LOG2);
            ((number / 64) as usize, 1 << (number % 64))
        })
    }
}

/// 8 MiB.
const FILTER_WORDS_LOG2: u32 = 20;
const FILTER_PROBES: u64 = 7;

/// How long a call holds its worker thread for a walk, and how many may at once.
const CALL_WAIT_MAX: Duration = Duration::from_secs(2);
const WAITERS_MAX: usize = 8;

const WANTED_MAX: usize = 4096;
const DELETED_MAX: usize = 1 << 16;

/// The pause after a walk, as a multiple of the walk's duration.
const PAUSE_FACTOR: u32 = 2;

/// The lifetime of a walk's result, as a multiple of the walk's duration. If the walk outlasted
/// [`CALL_WAIT_MAX`], its result outlasts the five seconds after which Linux repeats the call.
const RESULT_LIFETIME_FACTOR: u32 = 50;
const RESULT_LIFETIME_MIN: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_filter_of_a_million_files_has_no_false_positive_among_many_deleted_ones() {
        let mut filter = BloomFilter::new();
        let mut rng = fastrand::Rng::with_seed(1);
        let mut again = rng.clone();
        (0..1_000_000).for_each(|_| filter.insert(FileKey(rng.u64(..))));
        assert!((0..1000).all(|_| filter.may_contain(FileKey(again.u64(..)))));
        assert!(!(0..200_000).any(|_| filter.may_contain(FileKey(rng.u64(..)))));
    }

    #[test]
    fn a_file_that_is_asked_for_again_during_the_walk_that_saw_it_is_not_stale() {
        let dir = tempfile::tempdir().unwrap();
        let inode = Arc::new(Inode::root(dir.path()).unwrap());
        let search = Search::default();
        // With no room to wait, a call registers its request and returns, as if it had timed out.
        search.state.lock().waiters = WAITERS_MAX;
        let ask = || search.find(&inode.id).err();

        assert!(!search.prefers_walk(&inode.id));
        assert_eq!(ask(), Some(Error::TryLater));
        assert!(search.prefers_walk(&inode.id));
        assert!(search.begin());
        search.saw(&inode);
        assert_eq!(ask(), Some(Error::TryLater));
        search
            .state
            .lock()
            .conclude(Some(Coverage::Everything), Duration::from_secs(1));
        assert_eq!(ask(), Some(Error::TryLater));

        assert!(search.begin());
        search
            .state
            .lock()
            .conclude(Some(Coverage::Everything), Duration::from_secs(1));
        assert_eq!(ask(), Some(Error::Stale));
    }
}
