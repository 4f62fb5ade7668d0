//! Keeps a retransmitted COMPOUND from making its changes twice, with a [`ReplyCache`] as in NFSv3.
//!
//! The operations that have a sequence number go through it too. Their owner remembers only their
//! own results, and the operations around them may fail the second time: a GETATTR does, once CLOSE
//! has let go of a removed file.

use std::time::Instant;

use flitfs_nfs::v4::{CompoundResults, NfsStat, Opcode, Status};
use flitfs_rpc::Refusal;
use flitfs_xdr::{Encode, Message};

use crate::metrics::Event;
use crate::reply_cache::{CacheLookup, CallKey, ConnectionId, Duplicate, ReplyCache};
use crate::state::PrincipalId;
use crate::v4::{Compound, demand};

pub(super) struct ReplyCaches {
    /// The replies to calls whose only change is WRITE. A stream of those would evict all other
    /// replies at once.
    writes: ReplyCache,
    changes: ReplyCache,
}

impl ReplyCaches {
    pub(super) fn new() -> Self {
        Self {
            writes: ReplyCache::new(REPLIES_MAX),
            changes: ReplyCache::new(REPLIES_MAX),
        }
    }
}

impl<'a> Compound<'a> {
    /// Runs an NFSv4.0 call, unless it repeats one that has tried to change something.
    pub(in crate::v4) async fn run_once(
        &mut self,
        tag: &[u8],
        connection: ConnectionId,
    ) -> Result<(), Refusal> {
        if self.call.must_retry_later {
            self.await_same_xid(connection).await?;
        }
        let Some((cache, key)) = self.cache_key() else {
            self.run_all(tag).await;
            return Ok(());
        };
        let pending = loop {
            match cache.begin(key, connection, Instant::now()) {
                CacheLookup::Miss(pending) => break pending,
                CacheLookup::InProgress(duplicate) => self.await_original(duplicate).await?,
                CacheLookup::Hit(results) => {
                    self.request.common.count(Event::ReplyCacheHit);
                    self.out.put_fixed(&results);
                    return Ok(());
                }
            }
        };
        let start = self.out.position();
        self.run_all(tag).await;
        if self.must_cache_reply {
            let results = cacheable(self.out.since(start));
            pending.finish(results.reduced(), connection, Instant::now());
        }
        Ok(())
    }

    /// Where the reply to this call is kept, if the call may change anything.
    fn cache_key(&self) -> Option<(&'a ReplyCache, CallKey)> {
        let replies = &self.v4.minor0.replies;
        let opcodes = demand::opcodes(self.arguments.clone(), self.count);
        let mut changes = opcodes.filter(|&opcode| must_run_once(opcode)).peekable();
        changes.peek()?;
        let cache = if changes.all(|opcode| opcode == Opcode::WRITE) {
            &replies.writes
        } else {
            &replies.changes
        };
        let arguments = self.call.arguments.rest();
        let sample = &arguments[..arguments.len().min(SAMPLE_BYTES)];
        let contents = (PrincipalId::of(self.call.principal), sample);
        let key = cache.key(self.request.client(), self.call.xid, contents);
        Some((cache, key))
    }

    /// Too little of a call for a stalled export may have arrived to compute its key. So it waits
    /// for any running call with its XID, which the client's next try must not overtake.
    async fn await_same_xid(&self, connection: ConnectionId) -> Result<(), Refusal> {
        let replies = &self.v4.minor0.replies;
        let host = self.request.client();
        for cache in [&replies.writes, &replies.changes] {
            while let Some(duplicate) = cache.find_running(host, self.call.xid, connection) {
                self.await_original(duplicate).await?;
            }
        }
        Ok(())
    }

    /// Drops the call if it needs no reply of its own, or if its connection ends first.
    async fn await_original(&self, duplicate: Duplicate) -> Result<(), Refusal> {
        if duplicate.is_redundant && self.call.can_share_reply() {
            return Err(Refusal::Dropped);
        }
        tokio::select! {
            biased;
            _ = duplicate.ended => Ok(()),
            () = self.call.backchannel.closed() => Err(Refusal::Dropped),
        }
    }
}

/// Whether running the operation twice could do harm, or give another result.
pub(super) fn must_run_once(opcode: Opcode) -> bool {
    matches!(
        opcode,
        Opcode::CREATE
            | Opcode::LINK
            | Opcode::REMOVE
            | Opcode::RENAME
            | Opcode::SETATTR
            | Opcode::WRITE
            | Opcode::SETCLIENTID
            | Opcode::OPEN
            | Opcode::OPEN_CONFIRM
            | Opcode::OPEN_DOWNGRADE
            | Opcode::CLOSE
            | Opcode::LOCK
            | Opcode::LOCKU
    )
}

/// What a retransmission is told. If the `results` are too long to keep, or have data from a READ
/// or READLINK, that is `RESOURCE`.
fn cacheable(results: Message) -> Message {
    if results.len() <= RESULTS_BYTES_MAX && results.bulks().next().is_none() {
        return results;
    }
    let failure = CompoundResults {
        status: NfsStat(Err(Status::RESOURCE)),
        tag: &[],
        count: 0,
    };
    failure.to_message()
}

/// The most replies in each cache. A full cache of Linux's takes about 8 MiB, and none can take
/// more than 36 MiB.
const REPLIES_MAX: usize = 16 * 1024;
const RESULTS_BYTES_MAX: usize = 2048;
/// How much of a call helps to tell it from another with the same XID.
const SAMPLE_BYTES: usize = 4096;
