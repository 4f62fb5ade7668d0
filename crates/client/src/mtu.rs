//! Finding an RDMA path that passes short packets and drops full-size ones.
//!
//! RDMA has no path MTU discovery. Where one link has a smaller MTU, a connection is made and short
//! calls are answered, but the first full-size packet is lost again and again, and holds up all
//! that follows it.
//!
//! The path is tested only with calls that Linux makes too, since servers mishandle others. One
//! such call, [`stale_write`], is long and changes nothing, which tests the way to the server. No
//! harmless call is sure to have a long reply. So the [`MtuWatch`] tests the way back with the
//! first long transfers that the user asks for.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use flitfs_nfs::{Request, v3, v4};
use flitfs_rpc::client::{Client, Config, Delivery, Reply, ReplySize};
use flitfs_rpc::rdma::Counters;
use flitfs_rpc::{self as rpc, Credential, Procedure};
use flitfs_xdr::{Encode, Message};
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep};

use crate::model::Stability;

/// Watches the calls on an RDMA connection until full-size packets have passed both ways.
///
/// When a call is longer than any before it and gets no answer, a NULL call is sent behind it. A
/// server that is merely slow answers the NULL call. If that is lost too, while a second connection
/// keeps working, the path is suspected. One connection can get stuck by itself, so the calls are
/// first tried on a new one, if the timeout leaves time for that. If they are lost there too, they
/// move to TCP if that is allowed, and otherwise fail.
pub(crate) struct MtuWatch {
    addr: SocketAddr,
    /// The configuration for the second connection.
    config: Config,
    tcp_fallback: Option<SocketAddr>,
    /// The payload of a full-size packet.
    packet_bytes: usize,
    /// How long a call may go unanswered before the path is suspected.
    wait_max: Duration,
    longest_call: AtomicUsize,
    longest_reply: AtomicUsize,
    /// Limits all calls while one is watched, to leave a credit for the NULL call. It is made when
    /// first needed, by which time the server has granted its credits.
    permits: OnceLock<Semaphore>,
    /// Counts the calls that are under way: each holds a reference.
    calls: Arc<()>,
    /// Counts the watched calls likewise, including those that wait for a permit.
    watched_calls: Arc<()>,
    /// Held by the watched call that tests the path, so that there is only one second connection.
    tester: tokio::sync::Mutex<()>,
    last_answer: Mutex<Instant>,
    /// Whether the next test that fails is to be repeated on a new connection.
    has_second_chance: AtomicBool,
    has_found_mismatch: AtomicBool,
}

/// How long a call is, and how long its reply may be.
#[derive(Clone, Copy)]
struct Lengths {
    call_bytes: usize,
    reply_bytes: usize,
}

impl Lengths {
    fn new(call_bytes: usize, size: &ReplySize) -> Self {
        // Most replies are far shorter than their bound. Only for data and listings is it a good
        // guess.
        let reply_bytes = match size.reduced_bytes() {
            bytes @ PACKET_BYTES_MAX.. => bytes,
            _ => size.bulk_bytes(),
        };
        Self {
            call_bytes,
            reply_bytes,
        }
    }
}

impl MtuWatch {
    pub(crate) fn new(
        rpc: &Client,
        addr: SocketAddr,
        config: Config,
        tcp_fallback: Option<SocketAddr>,
    ) -> Self {
        let path_mtu = rpc.negotiated().and_then(|negotiated| negotiated.path_mtu);
        Self {
            addr,
            tcp_fallback,
            // Omni-Path has larger packets than InfiniBand.
            packet_bytes: PACKET_BYTES_MAX.max(path_mtu.unwrap_or(0)),
            // A test takes five times this, and must end before the call times out.
            wait_max: SILENCE_MAX.min(config.timeout / 8),
            has_second_chance: AtomicBool::new(config.timeout >= 16 * SILENCE_MAX),
            config,
            longest_call: SAFE_BYTES.into(),
            longest_reply: SAFE_BYTES.into(),
            permits: OnceLock::new(),
            calls: Arc::default(),
            watched_calls: Arc::default(),
            tester: tokio::sync::Mutex::default(),
            last_answer: Mutex::new(Instant::now()),
            has_found_mismatch: AtomicBool::new(false),
        }
    }

    fn is_needed(&self) -> bool {
        self.is_untested(Lengths {
            call_bytes: usize::MAX,
            reply_bytes: usize::MAX,
        })
    }

    pub(crate) fn has_found_mismatch(&self) -> bool {
        self.has_found_mismatch.load(Relaxed)
    }

    pub(crate) fn may_use_tcp(&self) -> bool {
        self.tcp_fallback.is_some()
    }

    /// Like [`Client::call`].
    async fn call(
        &self,
        rpc: &Client,
        procedure: Procedure,
        credential: &Credential,
        arguments: Message,
        size: ReplySize,
    ) -> Result<Reply, rpc::Error> {
        let lengths = Lengths::new(arguments.len(), &size);
        let watched = self
            .is_untested(lengths)
            .then(|| self.watched_calls.clone());
        let _permit = self.permit(rpc).await;
        let call = async {
            let _counted = self.calls.clone();
            rpc.call(procedure, credential, &arguments, size).await
        };
        let reply = if watched.is_some() {
            self.watch(rpc, lengths, call).await
        } else {
            call.await
        };
        if matches!(reply, Ok(_) | Err(rpc::Error::Refused(_))) {
            *self.last_answer.lock() = Instant::now();
            self.longest_call.fetch_max(arguments.len(), Relaxed);
        }
        if let Some(delivery) = reply.as_ref().ok().and_then(Reply::delivery) {
            let chunk_bytes = delivery.write_chunk_bytes.max(delivery.reply_chunk_bytes);
            let bytes = chunk_bytes.max(delivery.send_bytes);
            self.longest_reply.fetch_max(bytes, Relaxed);
        }
        reply
    }

    /// Takes note that a call has run `count` times, and each time lost its reply with the
    /// connection.
    ///
    /// The loss of a packet can break the connection before our test is over. An NFSv4 server then
    /// answers the retransmission with a short error, so the call is never silent for long enough.
    pub(crate) async fn note_lost_replies(&self, rpc: &Client, size: &ReplySize, count: u32) {
        if count >= LOST_REPLIES_MAX && self.is_untested(Lengths::new(0, size)) {
            self.give_up(rpc).await;
        }
    }

    /// Whether a call may take longer packets than have passed so far.
    fn is_untested(&self, lengths: Lengths) -> bool {
        let exceeds = |bytes: usize, longest: &AtomicUsize| {
            bytes.min(self.packet_bytes) > longest.load(Relaxed)
        };
        !self.has_found_mismatch()
            && (exceeds(lengths.call_bytes, &self.longest_call)
                || exceeds(lengths.reply_bytes, &self.longest_reply))
    }

    /// Waits for a permit if any call is being watched.
    async fn permit(&self, rpc: &Client) -> Option<SemaphorePermit<'_>> {
        if Arc::strong_count(&self.watched_calls) == 1 {
            return None;
        }
        let permits = || Semaphore::new(rpc.credits().saturating_sub(1).clamp(1, PERMITS_MAX));
        self.permits.get_or_init(permits).acquire().await.ok()
    }

    async fn watch(
        &self,
        rpc: &Client,
        lengths: Lengths,
        call: impl Future<Output = Result<Reply, rpc::Error>>,
    ) -> Result<Reply, rpc::Error> {
        // Silence says nothing about this call unless the connection worked just before it.
        if self.last_answer.lock().elapsed() > self.wait_max {
            ping(rpc).await?;
        }
        let mut call = pin!(call);
        tokio::select! {
            biased;
            reply = &mut call => reply,
            () = self.test_path(rpc, lengths) => call.await,
        }
    }

    /// Returns when other calls have shown that packets of these lengths pass, or RDMA is given up.
    async fn test_path(&self, rpc: &Client, lengths: Lengths) {
        let _tester = self.tester.lock().await;
        while self.is_untested(lengths) {
            if !self.is_blocked(rpc).await || !self.is_untested(lengths) {
                continue;
            }
            if self.has_second_chance.swap(false, Relaxed) {
                rpc.reconnect().await;
            } else {
                self.give_up(rpc).await;
            }
        }
    }

    /// Whether the connection answers nothing, not even a NULL call, while a second one works.
    async fn is_blocked(&self, rpc: &Client) -> bool {
        let start = Instant::now();
        sleep(self.wait_max).await;
        let before = self.counters(rpc).await;
        if !self.has_room_for_ping(rpc) {
            return false;
        }
        let last_answer = *self.last_answer.lock();
        let is_silent = tokio::select! {
            biased;
            () = ping_behind_calls(rpc, self.wait_max / 2) => false,
            Ok(()) = self.ping_on_second_connection(start) => *self.last_answer.lock() == last_answer,
        };
        // The connection may have been replaced meanwhile, by one that has no credits yet.
        is_silent && self.has_room_for_ping(rpc) && !self.is_cut_off(rpc, before).await
    }

    /// The connection's counters. If they show that a full-size packet has arrived, the way back is
    /// known to be good, however long a lossy link takes to complete a reply.
    async fn counters(&self, rpc: &Client) -> Option<Counters> {
        let counters = rpc.counters().await?;
        let path_mtu = rpc.negotiated().and_then(|negotiated| negotiated.path_mtu);
        if path_mtu.is_some_and(|bytes| counters.longest_payload_received >= bytes) {
            self.longest_reply.fetch_max(self.packet_bytes, Relaxed);
        }
        Some(counters)
    }

    /// Behind too many slow calls, a NULL call would wait for a credit or for the server.
    fn has_room_for_ping(&self, rpc: &Client) -> bool {
        let calls = Arc::strong_count(&self.calls) - 1;
        calls < rpc.credits().min(SERVER_CALLS_MAX)
    }

    /// Whether not even the NULL call was acknowledged, as when a firewall has forgotten this one
    /// connection. The transport will notice that and connect again.
    async fn is_cut_off(&self, rpc: &Client, before: Option<Counters>) -> bool {
        // A long Send that is lost holds up the acknowledgements too.
        let sends_pass = self.longest_call.load(Relaxed) > SAFE_BYTES;
        let counters = before.zip(self.counters(rpc).await);
        sends_pass
            && counters.is_some_and(|(before, after)| {
                [0, before.packets_received].contains(&after.packets_received)
            })
    }

    /// Returns once a second connection has worked for so long that the first, which has been
    /// waiting since `start`, would have had an answer in spite of an outage or a slow link.
    async fn ping_on_second_connection(&self, start: Instant) -> Result<(), rpc::Error> {
        sleep(self.wait_max).await;
        let second = Client::connect(self.addr, self.config.clone()).await?;
        let mut works_since = Instant::now();
        let mut round_trips = Vec::new();
        loop {
            let before = Instant::now();
            sleep(self.wait_max / 10).await;
            let sent = Instant::now();
            ping(&second).await?;
            if before.elapsed() > self.wait_max {
                works_since = Instant::now();
                round_trips = Vec::new();
                continue;
            }
            round_trips.push(sent.elapsed());
            round_trips.sort();
            // Retransmissions back off by doubling, so recovery can take as long as the outage did.
            let recovery = works_since - start + self.wait_max;
            // However slow the link is, it carries a packet in each round trip.
            let round_trip = round_trips[round_trips.len() / 2];
            let transfer = round_trip * (rpc::PAYLOAD_BYTES_MAX / PACKET_BYTES_MAX) as u32;
            if works_since.elapsed() >= recovery.max(transfer) {
                second.close().await;
                return Ok(());
            }
        }
    }

    async fn give_up(&self, rpc: &Client) {
        if self.has_found_mismatch.swap(true, Relaxed) {
            return;
        }
        let Some(addr) = self.tcp_fallback else {
            return rpc.close().await;
        };
        tracing::warn!(
            "using TCP for {addr}, not the RDMA adapter: full-size packets are lost; \
             check every link's MTU"
        );
        rpc.switch_to_tcp(addr, &self.config);
    }
}

/// Like [`Client::call`], under the connection's watch for as long as that is needed.
pub(crate) async fn call(
    rpc: &Client,
    watch: Option<&MtuWatch>,
    procedure: Procedure,
    credential: &Credential,
    arguments: &(impl Encode + Sync),
    size: ReplySize,
) -> Result<Reply, rpc::Error> {
    match watch {
        Some(watch) if watch.is_needed() => {
            let arguments = arguments.to_message();
            let call = watch.call(rpc, procedure, credential, arguments, size);
            call.boxed().await
        }
        _ => rpc.call(procedure, credential, arguments, size).await,
    }
}

/// Calls NULL. A refusal, which has no delivery, is as good an answer as any.
pub(crate) async fn ping(rpc: &Client) -> Result<Option<Delivery>, rpc::Error> {
    match null(rpc).await {
        Ok(reply) => Ok(reply.delivery()),
        Err(rpc::Error::Refused(_)) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Returns when a NULL call has ended that was sent at least `pause` after any repeated calls.
pub(crate) async fn ping_behind_calls(rpc: &Client, pause: Duration) {
    // After a reconnect all calls are sent at once, and a short reply may overtake a long one.
    while null(rpc).await.is_ok_and(|reply| reply.was_retransmitted()) {
        sleep(pause).await;
    }
}

async fn null(rpc: &Client) -> Result<Reply, rpc::Error> {
    let null = Procedure {
        program: v3::PROGRAM,
        version: v3::VERSION,
        number: v3::Null::NUMBER,
    };
    rpc.call(null, &Credential::None, &(), ReplySize::new(0))
        .await
}

/// The arguments, `len` bytes long, of an NFSv4.1 WRITE in a session that does not exist.
///
/// Linux sends the same to a server that has restarted. The server stops at SEQUENCE, or sooner if
/// it lacks that version. The call must fit inline: Chimera frees a Read chunk too early when it
/// does not get to the WRITE.
pub(crate) fn stale_write(len: usize) -> Message {
    let sequence = v4::Sequence {
        session: fastrand::u128(..).to_be_bytes(),
        sequence: 1,
        slot: 0,
        highest_slot: 0,
        cache_this: false,
    };
    let file = v4::Handle::new(&[0; 16]).expect("a handle may be that long");
    let write = |data: Bytes| v4::Write {
        stateid: v4::Stateid::ANONYMOUS,
        offset: 0,
        stable: Stability::Unstable.into(),
        data: data.into(),
    };
    let mut call = Message::new();
    call.put(&v4::Compound {
        tag: b"",
        minor_version: 1,
        count: 3,
    });
    call.put(&v4::Opcode::SEQUENCE).put(&sequence);
    call.put(&v4::Opcode::PUTFH).put(&v4::PutFh(file));
    call.put(&v4::Opcode::WRITE);
    let data_bytes = len - call.len() - write(Bytes::new()).to_message().len();
    call.put(&write(vec![0; data_bytes].into()));
    call
}

/// InfiniBand's largest MTU.
pub const PACKET_BYTES_MAX: usize = 4096;
/// The payload of a packet that fits any Ethernet.
pub(crate) const SAFE_BYTES: usize = 1024;
/// Half of [`SERVER_CALLS_MAX`], because calls that began before a watched call hold no permit.
const PERMITS_MAX: usize = 16;
/// A server may read no further call of a connection while this many wait for a disk.
const SERVER_CALLS_MAX: usize = 32;
const LOST_REPLIES_MAX: u32 = 3;
const SILENCE_MAX: Duration = Duration::from_secs(1);
