//! The connection API, and what a provider implements to stand behind it.

use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::task::{Context, Poll};

use bytes::Bytes;
use flitfs_runtime::{Buffer, Pool};

use crate::counters::Counters;
use crate::error::Error;
use crate::work::{Atomic, Completion, Key, Memory, Segment, Work};

/// One end of an RDMA connection.
///
/// Posting only queues, and neither fails nor waits, so the caller bounds what it posts. Work
/// leaves in the order posted, in batches, when the caller next polls for a completion or yields.
/// Completions of one kind come in the order posted, whatever other kinds come between them.
/// Dropping the connection tells the peer, without waiting for an acknowledgement.
///
/// An unreliable connection (see [`Config::unreliable`](crate::Config::unreliable)) carries only
/// Sends and Writes, and each completes at the peer whole or not at all, whatever happened to
/// earlier messages.
///
/// Work that the connection cannot carry ends it, with an error that says so. Only the software
/// RoCE and Omni-Path providers have immediate data and atomics.
pub struct Connection {
    channel: Box<dyn Channel>,
    peer_addr: SocketAddr,
    peer_private_data: Vec<u8>,
    pool: Pool,
}

impl Connection {
    pub(crate) fn new(
        channel: impl Channel + 'static,
        peer_addr: SocketAddr,
        peer_private_data: Vec<u8>,
        pool: Pool,
    ) -> Self {
        Self {
            channel: Box::new(channel),
            peer_addr,
            peer_private_data,
            pool,
        }
    }

    /// What the peer passed when it connected or accepted. Zeros may follow it.
    pub fn peer_private_data(&self) -> &[u8] {
        &self.peer_private_data
    }

    /// The address that the peer's packets come from.
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer_addr
    }

    /// Where to take buffers for this connection.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Whether the connection is reliable (RC) rather than unreliable (UC).
    pub fn is_reliable(&self) -> bool {
        self.channel.is_reliable()
    }

    /// This end's counters, if the provider builds the packets itself.
    pub fn counters(&self) -> Option<Counters> {
        self.channel.counters()
    }

    /// Whether the peer's Send can invalidate a key of ours.
    pub fn supports_remote_invalidation(&self) -> bool {
        self.is_reliable() && self.channel.supports_remote_invalidation()
    }

    /// The payload of a full packet, if the provider makes the packets itself.
    pub fn path_mtu(&self) -> Option<usize> {
        self.channel.path_mtu()
    }

    /// Sends a message, optionally invalidating one of the peer's keys. Ends in
    /// [`Completion::Sent`].
    pub fn send(&mut self, id: u64, data: Bytes, invalidate: Option<Key>) {
        self.channel.post(Work::Send {
            id,
            data,
            invalidate,
        });
    }

    /// Sends a message that arrives as [`Completion::ReceivedImmediate`]. Ends in
    /// [`Completion::Sent`].
    pub fn send_with_immediate(&mut self, id: u64, data: Bytes, immediate: u32) {
        self.channel.post(Work::SendImmediate {
            id,
            data,
            immediate,
        });
    }

    /// Writes `data` at the start of `to`, which must be at least as long.
    ///
    /// There is no completion, but the data is in place before any later Send is received.
    pub fn write(&mut self, data: Bytes, to: Segment) {
        self.channel.post(Work::Write { data, to });
    }

    /// Like [`Self::write`], but the peer gets [`Completion::Written`], which counts towards its
    /// [`Config::receive_depth`](crate::Config::receive_depth). Ends in [`Completion::Sent`].
    pub fn write_with_immediate(&mut self, id: u64, data: Bytes, to: Segment, immediate: u32) {
        self.channel.post(Work::WriteImmediate {
            id,
            data,
            to,
            immediate,
        });
    }

    /// Replaces the 64-bit number at the start of `target` with `swap`, if it equals `compare`.
    /// Its address must be a multiple of 8. Ends in [`Completion::Atomic`].
    pub fn compare_and_swap(&mut self, id: u64, target: Segment, compare: u64, swap: u64) {
        let atomic = Atomic::CompareSwap { compare, swap };
        self.channel.post(Work::Atomic { id, target, atomic });
    }

    /// Adds to the 64-bit number at the start of `target`, which wraps. Its address must be a
    /// multiple of 8. Ends in [`Completion::Atomic`].
    pub fn fetch_and_add(&mut self, id: u64, target: Segment, addend: u64) {
        let atomic = Atomic::FetchAdd(addend);
        self.channel.post(Work::Atomic { id, target, atomic });
    }

    /// Reads each segment to its offset in `into`. Ends in one [`Completion::Read`].
    pub fn read(&mut self, id: u64, into: Buffer, parts: Vec<(usize, Segment)>) {
        self.channel.post(Work::Read { id, into, parts });
    }

    /// How many bytes of unfinished Sends and Writes keep the link busy. More than that only waits
    /// in the queue, and drops out of the processor's cache before they are sent.
    pub fn pipeline_bytes(&self) -> usize {
        self.channel.pipeline_bytes()
    }

    /// Whether another [`Config::expose_bytes`](crate::Config::expose_bytes) are sure to fit under
    /// the locked-memory limit.
    ///
    /// If not, they will once the regions that are exposed now have been revoked.
    pub fn can_expose(&self) -> bool {
        self.channel.can_expose()
    }

    /// Lets the peer read `data`, from when it receives our next Send until the region is revoked.
    pub fn expose_readable(&mut self, data: Bytes) -> Result<Segment, Error> {
        self.channel.expose(Memory::Readable(data))
    }

    /// Lets the peer write to `buffer`, from when it receives our next Send until it is revoked.
    pub fn expose_writable(&mut self, buffer: Buffer) -> Result<Segment, Error> {
        self.channel.expose(Memory::Writable(buffer))
    }

    /// Like [`Self::expose_writable`], for `len` bytes of [`Self::pool`]. A software provider takes
    /// the buffer only when the peer starts to write, so that waiting regions cost no memory.
    pub fn expose_deferred(&mut self, len: usize) -> Result<Segment, Error> {
        self.channel
            .expose(Memory::Deferred(self.pool().clone(), len))
    }

    /// Lets the peer use atomics on the numbers in `buffer`, which are in this host's byte order,
    /// until the region is revoked. Atomics reveal the buffer's contents to the peer, so fill all
    /// of it first.
    pub fn expose_atomic(&mut self, buffer: Buffer) -> Result<Segment, Error> {
        self.channel.expose(Memory::Atomic(buffer))
    }

    /// Takes a region back, whether or not the peer invalidated it. Ends in
    /// [`Completion::Revoked`].
    pub fn revoke(&mut self, id: u64, key: Key) {
        self.channel.post(Work::Revoke { id, key });
    }

    /// Polls for the next completion. An error ends the connection, and is reported after every
    /// successful completion.
    pub fn poll_completion(&mut self, cx: &mut Context<'_>) -> Poll<Result<Completion, Error>> {
        self.channel.poll_completion(cx)
    }

    /// Waits for the next completion. Cancelling the wait loses nothing.
    pub async fn completion(&mut self) -> Result<Completion, Error> {
        poll_fn(|cx| self.poll_completion(cx)).await
    }

    /// Finishes posted work and disconnects, waiting only briefly for the peer.
    pub async fn close(mut self) {
        poll_fn(|cx| self.channel.poll_close(cx)).await;
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Connection({})", self.peer_addr)
    }
}

/// A provider's side of a [`Connection`].
pub(crate) trait Channel: Send + Sync {
    fn supports_remote_invalidation(&self) -> bool;
    fn is_reliable(&self) -> bool {
        true
    }
    fn counters(&self) -> Option<Counters> {
        None
    }
    fn path_mtu(&self) -> Option<usize> {
        None
    }
    fn pipeline_bytes(&self) -> usize {
        // 160 µs at 200 Gb/s.
        4 << 20
    }
    fn post(&mut self, work: Work);
    fn expose(&mut self, memory: Memory) -> Result<Segment, Error>;
    fn can_expose(&self) -> bool {
        true
    }
    fn poll_completion(&mut self, cx: &mut Context<'_>) -> Poll<Result<Completion, Error>>;
    fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<()>;
}
