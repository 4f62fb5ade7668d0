//! Finding an RDMA path that passes short packets and drops full-size ones.
//!
//! RDMA has no path MTU discovery. Where one link has a smaller MTU, a connection is made and short
//! calls are answered, but the first full-size packet is lost again and again, and holds up all that
//! follows it.
//!
//! The path is tested only with calls that Linux makes too, since servers mishandle others. One of
//! them is long and changes nothing: [`stale_write`]. None is sure to have a long reply. So the rest
//! is left to the [`MtuWatch`], which makes a test of the first long calls that the user asks for.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use flitfs_nfs::{Request, v3, v4};
use flitfs_rpc::client::{Client, Config, Delivery, Reply, ReplySize};
use flitfs_rpc::{self as rpc, Credential, Procedure};
use flitfs_xdr::{Encode, Message};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use crate::model::Stability;
use crate::task::lock;

/// Watches the calls on an RDMA connection until full-size packets have passed both ways.
///
/// When a call is longer than any before it and gets no answer, a NULL call is sent behind it. A
/// slow server answers that. If it too is lost, while a second connection keeps working, the path
/// is to blame. The calls then move to TCP if that is allowed, and otherwise fail.
pub(crate) struct MtuWatch {
    addr: SocketAddr,
    /// Of the second connection.
    config: Config,
    tcp_fallback: Option<SocketAddr>,
    longest_call: AtomicUsize,
    longest_reply: AtomicUsize,
    /// Limits the watched calls, to leave a credit for the NULL call.
    permits: Semaphore,
    /// Each call that is under way holds a reference.
    calls: Arc<()>,
    last_answer: Mutex<Instant>,
    has_found_mismatch: AtomicBool,
}

impl MtuWatch {
    pub(crate) fn new(addr: SocketAddr, config: Config, tcp_fallback: Option<SocketAddr>) -> Self {
        Self {
            addr,
            config,
            tcp_fallback,
            longest_call: SAFE_BYTES.into(),
            longest_reply: SAFE_BYTES.into(),
            permits: Semaphore::new(WATCHED_CALLS_MAX),
            calls: Arc::default(),
            last_answer: Mutex::new(Instant::now()),
            has_found_mismatch: AtomicBool::new(false),
        }
    }

    pub(crate) fn is_needed(&self) -> bool {
        let shorter = self
            .longest_call
            .load(Relaxed)
            .min(self.longest_reply.load(Relaxed));
        shorter < FULL_BYTES && !self.has_found_mismatch()
    }

    pub(crate) fn has_found_mismatch(&self) -> bool {
        self.has_found_mismatch.load(Relaxed)
    }

    /// Like [`Client::call`].
    pub(crate) async fn call(
        &self,
        rpc: &Client,
        procedure: Procedure,
        credential: &Credential,
        arguments: Message,
        size: ReplySize,
    ) -> Result<Reply, rpc::Error> {
        // Most replies are far shorter than their bound, which tells only for data and listings.
        let reply_bytes = match size.reduced_bytes() {
            bytes @ PACKET_BYTES_MAX.. => bytes,
            _ => size.bulk_bytes(),
        };
        let is_longest = arguments.len().min(FULL_BYTES) > self.longest_call.load(Relaxed)
            || reply_bytes.min(FULL_BYTES) > self.longest_reply.load(Relaxed);
        let call = async {
            let _counted = self.calls.clone();
            rpc.call(procedure, credential, &arguments, size).await
        };
        let reply = if is_longest {
            self.watch(rpc, call).await
        } else {
            call.await
        };
        if matches!(reply, Ok(_) | Err(rpc::Error::Refused(_))) {
            *lock(&self.last_answer) = Instant::now();
            self.longest_call.fetch_max(arguments.len(), Relaxed);
        }
        if let Some(delivery) = reply.as_ref().ok().and_then(Reply::delivery) {
            let chunk_bytes = delivery.write_chunk_bytes.max(delivery.reply_chunk_bytes);
            let bytes = chunk_bytes.max(delivery.send_bytes);
            self.longest_reply.fetch_max(bytes, Relaxed);
        }
        reply
    }

    async fn watch(
        &self,
        rpc: &Client,
        call: impl Future<Output = Result<Reply, rpc::Error>>,
    ) -> Result<Reply, rpc::Error> {
        let _permit = self.permits.acquire().await;
        // Silence says nothing about this call unless the connection worked just before it.
        if lock(&self.last_answer).elapsed() > SUSPICION {
            ping(rpc).await?;
        }
        let mut call = pin!(call);
        tokio::select! {
            biased;
            reply = &mut call => return reply,
            () = self.await_mismatch(rpc) => {}
        }
        let is_first = !self.has_found_mismatch.swap(true, Relaxed);
        match self.tcp_fallback {
            Some(addr) if is_first => {
                tracing::warn!(
                    "using TCP for {addr}, not the RDMA adapter: full-size packets are lost; \
                     check every link's MTU"
                );
                rpc.switch_to_tcp(addr, &self.config);
            }
            Some(_) => {}
            None => rpc.close().await,
        }
        call.await
    }

    async fn await_mismatch(&self, rpc: &Client) {
        let start = Instant::now();
        loop {
            sleep(SUSPICION).await;
            // Behind too many slow calls, the NULL call would wait for a credit or for the server.
            let calls = Arc::strong_count(&self.calls) - 1;
            if calls >= rpc.credits().min(SERVER_CALLS_MAX) {
                continue;
            }
            tokio::select! {
                biased;
                _ = ping(rpc) => {}
                Ok(()) = self.ping_on_second_connection(start) => return,
            }
        }
    }

    /// Returns once a second connection has worked for so long that the first, which has been
    /// waiting since `start`, would have recovered from an outage.
    async fn ping_on_second_connection(&self, start: Instant) -> Result<(), rpc::Error> {
        sleep(SUSPICION).await;
        let second = Client::connect(self.addr, self.config.clone()).await?;
        let mut works_since = Instant::now();
        // Retransmissions back off by doubling, so recovery can take as long as the outage did.
        while works_since.elapsed() < works_since - start + SUSPICION {
            let before = Instant::now();
            sleep(PING_PAUSE).await;
            ping(&second).await?;
            if before.elapsed() > SUSPICION {
                works_since = Instant::now();
            }
        }
        second.close().await;
        Ok(())
    }
}

/// Calls NULL. A refusal, which has no delivery, is as good an answer as any.
pub(crate) async fn ping(rpc: &Client) -> Result<Option<Delivery>, rpc::Error> {
    let null = Procedure {
        program: v3::PROGRAM,
        version: v3::VERSION,
        number: v3::Null::NUMBER,
    };
    match rpc
        .call(null, &Credential::None, &(), ReplySize::new(0))
        .await
    {
        Ok(reply) => Ok(reply.delivery()),
        Err(rpc::Error::Refused(_)) => Ok(None),
        Err(error) => Err(error),
    }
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
pub(crate) const PACKET_BYTES_MAX: usize = 4096;
/// The payload of a packet that fits any Ethernet.
pub(crate) const SAFE_BYTES: usize = 1024;
/// More than fits any usual link that is too small for full-size packets.
pub(crate) const FULL_BYTES: usize = 3072;
const WATCHED_CALLS_MAX: usize = 16;
/// Our server reads no further call of a connection while this many wait for a disk.
const SERVER_CALLS_MAX: usize = 32;
const SUSPICION: Duration = Duration::from_secs(1);
const PING_PAUSE: Duration = Duration::from_millis(100);
