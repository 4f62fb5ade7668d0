//! Spreads calls over several connections to one server.
//!
//! A call goes to the connection with the fewest calls under way. Each connection reconnects and
//! retransmits by itself, which keeps the XID and source port that a server's reply cache goes by.
//! Only if one stays down while another works do its calls move.
//!
//! In NFSv4 all connections carry the same session. The client asks for no state protection, so a
//! SEQUENCE binds its connection to the fore channel (RFC 8881 §2.10.3.1). The backchannel is on
//! the first connection alone.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use flitfs_rpc::client::{Client, Reply, ReplySize};
use flitfs_rpc::{self as rpc, Credential, Procedure};
use flitfs_xdr::Message;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tracing::debug;

use crate::mtu::{self, MtuWatch};

pub(crate) struct ConnectionSet {
    members: Vec<Arc<Member>>,
    /// One for each call that may be in flight, on all connections together.
    permits: Semaphore,
    /// How often a waiting call looks whether its connection is down.
    check_interval: Duration,
    runtime: Handle,
}

/// One connection of a set.
pub(crate) struct Member {
    pub(crate) rpc: Client,
    pub(crate) mtu_watch: Option<Arc<MtuWatch>>,
    calls: AtomicUsize,
}

/// Counts as a call on a connection for as long as it lives.
struct CountedCall(Arc<Member>);

impl ConnectionSet {
    pub(crate) fn new(
        members: impl IntoIterator<Item = Member>,
        calls_max: Option<NonZeroUsize>,
        timeout: Duration,
    ) -> Self {
        let calls_max = calls_max.map_or(usize::MAX, NonZeroUsize::get);
        Self {
            members: members.into_iter().map(Arc::new).collect(),
            permits: Semaphore::new(calls_max.min(Semaphore::MAX_PERMITS)),
            check_interval: (timeout / CHECKS_PER_TIMEOUT).clamp(INTERVAL_MIN, INTERVAL_MAX),
            runtime: Handle::current(),
        }
    }

    pub(crate) fn members(&self) -> &[Arc<Member>] {
        &self.members
    }

    /// Like [`Client::call`].
    pub(crate) async fn call(
        &self,
        procedure: Procedure,
        credential: &Credential,
        arguments: Message,
        size: ReplySize,
    ) -> Result<Reply, rpc::Error> {
        let _permit = self.permits.acquire().await;
        let mut member = self.least_busy();
        let mut has_moved = false;
        loop {
            let _counted = CountedCall::new(member);
            let watch = member.mtu_watch.as_deref();
            let call = mtu::call(
                &member.rpc,
                watch,
                procedure,
                credential,
                &arguments,
                size.clone(),
            );
            tokio::select! {
                biased;
                reply = call => {
                    return reply.map(|reply| if has_moved { reply.retransmitted() } else { reply });
                }
                other = self.replacement(member) => member = other,
            }
            debug!("moving a call to another connection");
            has_moved = true;
        }
    }

    /// The connection for the next call. Among equals it is the first, so that a caller who makes
    /// one call at a time keeps only one thread awake, and the backchannel's connection in use.
    fn least_busy(&self) -> &Arc<Member> {
        let load =
            |member: &&Arc<Member>| (member.rpc.is_server_away(), member.calls.load(Relaxed));
        let chosen = self
            .members
            .iter()
            .min_by_key(load)
            .expect("a set is not empty");
        // A connection is made again only for a call, so one that is passed over gets a NULL call.
        for member in &self.members {
            if load(&member) == (true, 0) && !Arc::ptr_eq(member, chosen) {
                let counted = CountedCall::new(member);
                let ping = async move { drop(mtu::ping(&counted.0.rpc).await) };
                // Even a hard client's NULL call must end, as it keeps the connection alive.
                self.runtime
                    .spawn(async { timeout(PING_TIMEOUT, ping).await });
            }
        }
        chosen
    }

    /// Returns another connection, once that has worked for a while and `member` is still down.
    async fn replacement(&self, member: &Member) -> &Arc<Member> {
        loop {
            sleep(self.check_interval).await;
            if !member.rpc.is_server_away() {
                continue;
            }
            let other = self.least_busy();
            if !other.rpc.is_server_away() && mtu::ping(&other.rpc).await.is_ok() {
                sleep(self.check_interval).await;
                if member.rpc.is_server_away() {
                    return other;
                }
            }
        }
    }
}

impl Member {
    pub(crate) fn new(rpc: Client, mtu_watch: Option<Arc<MtuWatch>>) -> Self {
        Self {
            rpc,
            mtu_watch,
            calls: AtomicUsize::new(0),
        }
    }
}

impl CountedCall {
    fn new(member: &Arc<Member>) -> Self {
        member.calls.fetch_add(1, Relaxed);
        Self(member.clone())
    }
}

impl Drop for CountedCall {
    fn drop(&mut self) {
        self.0.calls.fetch_sub(1, Relaxed);
    }
}

/// A silent connection counts as down after two thirds of the timeout, which leaves time for two
/// checks before its calls fail.
const CHECKS_PER_TIMEOUT: u32 = 24;
const PING_TIMEOUT: Duration = Duration::from_secs(30);
const INTERVAL_MIN: Duration = Duration::from_millis(10);
const INTERVAL_MAX: Duration = Duration::from_millis(2500);
