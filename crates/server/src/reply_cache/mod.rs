//! The duplicate-request cache (RFC 1813 §4.5).
//!
//! A client that loses its connection sends its unanswered calls again on a new one. A call that
//! must not run twice then gets its first reply from here. A call is identified by its host, XID
//! and contents, but not by its port, which changes with the connection. The cache keeps only the
//! encoded results, so the transport lays them out afresh for the new call's chunks.

mod eviction;

use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, Hash};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use foldhash::quality::RandomState;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use self::eviction::EvictionQueue;

/// The latest replies of each client, up to a fixed number in all.
pub(crate) struct ReplyCache {
    shards: [Shard; SHARDS],
    replies_per_shard: usize,
    hasher: RandomState,
}

/// Identifies a connection. It decides whose share of the cache a reply counts against, but a
/// duplicate on any connection gets that reply.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub(crate) struct ConnectionId(pub(crate) u64);

/// The result of looking for an earlier copy of a call.
pub(crate) enum CacheLookup<'a> {
    /// The call is new. Run it, and pass its results to [`PendingReply::finish`].
    Miss(PendingReply<'a>),
    /// The original is still running. Look again once it has ended.
    InProgress(Duplicate),
    /// The original finished with these results.
    Hit(Box<[u8]>),
}

/// A call whose original is still running.
pub(crate) struct Duplicate {
    /// Completes when the original has ended.
    pub(crate) ended: oneshot::Receiver<()>,
    /// Whether the original or an earlier duplicate will be answered on the same connection.
    pub(crate) is_redundant: bool,
}

/// The cache entry of a call that is running. If it is dropped unfinished, the entry is removed,
/// and a duplicate may run the call instead.
pub(crate) struct PendingReply<'a> {
    shard: &'a Shard,
    replies_max: usize,
    key: CallKey,
    answer: Option<(Box<[u8]>, ConnectionId, Instant)>,
}

impl ReplyCache {
    pub(crate) fn new(replies_max: usize) -> Self {
        Self {
            shards: Default::default(),
            replies_per_shard: replies_max / SHARDS,
            hasher: RandomState::default(),
        }
    }

    /// Makes the key of a call. `contents` tells it from another that happens to have the same XID.
    pub(crate) fn key(&self, client: IpAddr, xid: u32, contents: impl Hash) -> CallKey {
        CallKey {
            client,
            xid,
            digest: self.hasher.hash_one(contents),
        }
    }

    /// Looks for an earlier copy of the call. If there is none, the call is recorded as running.
    pub(crate) fn begin(
        &self,
        key: CallKey,
        connection: ConnectionId,
        now: Instant,
    ) -> CacheLookup<'_> {
        let shard = &self.shards[key.xid as usize % SHARDS];
        let mut table = shard.lock();
        table.expire(now);
        match table.calls.entry(key) {
            Entry::Vacant(vacant) => {
                vacant.insert(CallState::Running(RunningCall {
                    connection,
                    duplicates: Vec::new(),
                }));
                CacheLookup::Miss(PendingReply {
                    shard,
                    replies_max: self.replies_per_shard,
                    key,
                    answer: None,
                })
            }
            Entry::Occupied(call) => match call.into_mut() {
                CallState::Answered(results) => CacheLookup::Hit(results.clone()),
                CallState::Running(running) => {
                    CacheLookup::InProgress(running.add_duplicate(connection))
                }
            },
        }
    }

    /// Looks for a running call with this XID, whatever its contents.
    pub(crate) fn find_running(
        &self,
        client: IpAddr,
        xid: u32,
        connection: ConnectionId,
    ) -> Option<Duplicate> {
        let mut table = self.shards[xid as usize % SHARDS].lock();
        table.calls.iter_mut().find_map(|(key, call)| match call {
            CallState::Running(running) if (key.client, key.xid) == (client, xid) => {
                Some(running.add_duplicate(connection))
            }
            _ => None,
        })
    }
}

impl PendingReply<'_> {
    /// Keeps `results` for duplicates, for up to [`LIFETIME`] from `now`.
    pub(crate) fn finish(mut self, results: &[u8], connection: ConnectionId, now: Instant) {
        self.answer = Some((results.into(), connection, now));
    }
}

impl Drop for PendingReply<'_> {
    fn drop(&mut self) {
        let mut table = self.shard.lock();
        if let Some((results, connection, now)) = self.answer.take() {
            if table.answered.len() >= self.replies_max
                && let Some(key) = table.answered.pop()
            {
                table.calls.remove(&key);
            }
            table.answered.push(connection, self.key, now);
            table.calls.insert(self.key, CallState::Answered(results));
        } else {
            table.calls.remove(&self.key);
        }
    }
}

/// Identifies a call, and its duplicates.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub(crate) struct CallKey {
    client: IpAddr,
    xid: u32,
    digest: u64,
}

type Shard = Mutex<ShardTable>;

enum CallState {
    Running(RunningCall),
    Answered(Box<[u8]>),
}

struct RunningCall {
    connection: ConnectionId,
    /// Dropping these wakes the duplicates that are waiting.
    duplicates: Vec<(ConnectionId, oneshot::Sender<()>)>,
}

impl RunningCall {
    fn add_duplicate(&mut self, connection: ConnectionId) -> Duplicate {
        self.duplicates.retain(|(_, sender)| !sender.is_closed());
        let mut waiting = self.duplicates.iter().map(|&(other, _)| other);
        let is_redundant =
            self.connection == connection || waiting.any(|other| other == connection);
        let (sender, ended) = oneshot::channel();
        self.duplicates.push((connection, sender));
        Duplicate {
            ended,
            is_redundant,
        }
    }
}

#[derive(Default)]
struct ShardTable {
    calls: HashMap<CallKey, CallState>,
    answered: EvictionQueue,
    next_expiry: Option<Instant>,
}

impl ShardTable {
    fn expire(&mut self, now: Instant) {
        if self.next_expiry.is_none_or(|next| now >= next) {
            self.next_expiry = Some(now + EXPIRY_INTERVAL);
            self.answered
                .expire(|at| at + LIFETIME < now, |key| _ = self.calls.remove(&key));
        }
    }
}

const SHARDS: usize = 8;
/// How long a reply is kept: twice the time after which Linux gives up on a connection and sends
/// its calls again.
const LIFETIME: Duration = Duration::from_secs(120);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(1);

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    fn key(cache: &ReplyCache, xid: u32) -> CallKey {
        cache.key(Ipv4Addr::LOCALHOST.into(), xid, ())
    }

    fn run(cache: &ReplyCache, xid: u32, now: Instant) -> PendingReply<'_> {
        match cache.begin(key(cache, xid), ConnectionId(0), now) {
            CacheLookup::Miss(pending) => pending,
            _ => panic!("call {xid} was seen before"),
        }
    }

    #[test]
    fn a_duplicate_of_a_running_call_waits_for_its_results() {
        let cache = ReplyCache::new(64);
        let now = Instant::now();
        let pending = run(&cache, 0, now);
        let CacheLookup::InProgress(Duplicate { mut ended, .. }) =
            cache.begin(key(&cache, 0), ConnectionId(0), now)
        else {
            panic!("the call is running");
        };
        assert_eq!(ended.try_recv(), Err(oneshot::error::TryRecvError::Empty));
        pending.finish(b"done", ConnectionId(0), now);
        assert_eq!(ended.try_recv(), Err(oneshot::error::TryRecvError::Closed));
        let lookup = cache.begin(key(&cache, 0), ConnectionId(0), now);
        assert!(matches!(lookup, CacheLookup::Hit(reply) if *reply == *b"done"));
    }

    #[test]
    fn each_connection_needs_only_one_reply_to_a_running_call() {
        let cache = ReplyCache::new(64);
        let now = Instant::now();
        let _pending = run(&cache, 0, now);
        let duplicate = |id| cache.find_running(Ipv4Addr::LOCALHOST.into(), 0, ConnectionId(id));
        let duplicates = [0, 1, 1].map(|id| duplicate(id).unwrap());
        assert_eq!(
            duplicates.map(|duplicate| duplicate.is_redundant),
            [true, false, true]
        );
    }

    #[test]
    fn an_abandoned_call_can_run_again() {
        let cache = ReplyCache::new(64);
        let now = Instant::now();
        drop(run(&cache, 1, now));
        assert!(matches!(
            cache.begin(key(&cache, 1), ConnectionId(0), now),
            CacheLookup::Miss(_)
        ));
    }

    #[test]
    fn replies_expire() {
        let cache = ReplyCache::new(64);
        let now = Instant::now();
        run(&cache, 1, now).finish(b"", ConnectionId(0), now);
        let after = |wait| cache.begin(key(&cache, 1), ConnectionId(0), now + wait);
        assert!(matches!(after(LIFETIME), CacheLookup::Hit(_)));
        assert!(matches!(after(2 * LIFETIME), CacheLookup::Miss(_)));
    }

    #[test]
    fn only_the_latest_replies_are_kept() {
        let cache = ReplyCache::new(64);
        let now = Instant::now();
        (0..1000).for_each(|xid| run(&cache, xid, now).finish(b"", ConnectionId(0), now));
        let is_kept = |&xid: &u32| {
            matches!(
                cache.begin(key(&cache, xid), ConnectionId(0), now),
                CacheLookup::Hit(_)
            )
        };
        assert!((0..1000).filter(is_kept).eq(1000 - 64..1000));
    }

    /// How many of a quiet client's 16 replies survive 1000 other calls. `busy` gives the host and
    /// the connection of each of those.
    fn survivors(busy: impl Fn(u32) -> (Ipv4Addr, ConnectionId)) -> usize {
        let cache = ReplyCache::new(64);
        let now = Instant::now();
        (0..16).for_each(|xid| run(&cache, xid, now).finish(b"", ConnectionId(0), now));
        for xid in 16..1016 {
            let (host, connection) = busy(xid);
            match cache.begin(cache.key(host.into(), xid, ()), ConnectionId(0), now) {
                CacheLookup::Miss(pending) => pending.finish(b"", connection, now),
                _ => panic!("call {xid} was seen before"),
            }
        }
        let kept = cache.shards.iter().map(|shard| shard.lock().calls.len());
        assert_eq!(kept.sum::<usize>(), 64);
        let is_kept = |&xid: &u32| {
            matches!(
                cache.begin(key(&cache, xid), ConnectionId(0), now),
                CacheLookup::Hit(_)
            )
        };
        (0..16).filter(is_kept).count()
    }

    #[test]
    fn a_busy_connection_pushes_out_only_its_own_replies() {
        assert_eq!(survivors(|_| (Ipv4Addr::LOCALHOST, ConnectionId(1))), 16);
    }

    #[test]
    fn a_host_that_connects_anew_for_each_call_pushes_out_only_its_own_replies() {
        let host = Ipv4Addr::new(192, 0, 2, 1);
        assert_eq!(survivors(|xid| (host, ConnectionId(xid.into()))), 16);
    }
}
