//! What a server runs.

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::sync::Arc;

use flitfs_rdma::Origin;
use flitfs_runtime::Pool;
use flitfs_xdr::{Decoder, Message};

use super::{Authenticator, Backchannel, Traffic};
use crate::{
    Error, MESSAGE_BYTES_MAX, Principal, Procedure, Refusal, Transport, TransportSecurity,
};

/// The RPC programs of a port, and who may call them.
///
/// Every method runs on an event loop, and must not block it. A call is polled as soon as it has
/// arrived and has its memory. From then on it is driven to its end, even if its connection goes,
/// unless the server is dropped.
pub trait Service: Send + Sync + 'static {
    /// What the service remembers about a connection.
    type Session: Send + Sync + 'static;

    /// What a row of [`programs`](Self::programs) tells [`call`](Self::call).
    type Handler: Copy + Send + Sync;

    /// What is served. The server itself refuses any other program or version.
    fn programs(&self) -> &[Program<Self::Handler>];

    /// How callers may prove who they are. By default they cannot.
    fn authenticator(&self) -> &Authenticator {
        static NONE: Authenticator = Authenticator {
            tls: None,
            kerberos: None,
        };
        &NONE
    }

    /// Learns why a peer's handshake, ticket or checksum was not accepted.
    fn authentication_failed(&self, _: &Peer, _: &Error) {}

    /// Decides on a new connection, or on a datagram. `None` ends or drops it. A connection that
    /// changes to TLS is admitted a second time, as a new one.
    fn admit(&self, peer: &Peer) -> impl Future<Output = Option<Self::Session>> + Send;

    /// Whether the sender of a datagram may get a reply that is longer than its call. Anybody can
    /// forge a source address, so by default nobody may.
    fn is_known_host(&self, _: &Self::Session) -> impl Future<Output = bool> + Send {
        async { false }
    }

    /// Runs a procedure and appends its results. After a refusal they are discarded.
    fn call(
        &self,
        session: &Self::Session,
        handler: Self::Handler,
        call: Call<'_>,
        results: &mut Message,
    ) -> impl Future<Output = Result<(), Refusal>> + Send;

    /// Learns of a call that the server refused because it is not in [`programs`](Self::programs).
    fn unserved(&self, _: &Self::Session, _: Procedure, _: Refusal) {}

    /// Estimates what a call will need, before its memory is reserved. The arguments of a long call
    /// may be cut short.
    fn demand(
        &self,
        _: &Self::Session,
        _: Self::Handler,
        _: Procedure,
        _arguments: Decoder<'_>,
    ) -> Demand {
        Demand::UNKNOWN
    }

    /// Whether an account that a [`Demand`] names exists. Accounts that do not exist all count as
    /// `None`, so that a peer cannot make accounts up.
    fn has_account(&self, _: u64) -> bool {
        false
    }

    /// Whether an account's running calls have stopped finishing. Calls that wait for the memory or
    /// slots that those hold [must then be retried later](Call::must_retry_later).
    fn is_stalled(&self, _account: u64) -> bool {
        false
    }

    /// Returns a guard, which the server holds while a connection's calls are not read, or wait to
    /// begin.
    fn pause(&self, _: &Self::Session) -> Option<Box<dyn Send>> {
        None
    }

    /// Completes when a connection is to end although its peer has not left. By default, never.
    fn evicted(&self, _: &Self::Session) -> impl Future<Output = ()> + Send {
        std::future::pending()
    }

    /// For a service that anybody may reach: how many connections each of its listeners keeps.
    ///
    /// A new connection evicts the oldest. These connections do not count against the server's
    /// [`Limits`](super::Limits), so their calls should be short, and a server that stops does not
    /// wait for them.
    fn connections_max(&self) -> Option<NonZeroUsize> {
        None
    }

    /// Where to count connections and their bytes. By default they are not counted.
    fn traffic(&self) -> Option<Arc<Traffic>> {
        None
    }
}

/// A row of a service's table. A program may have several, for different versions.
#[derive(Clone, Debug)]
pub struct Program<H> {
    /// The program, such as 100003 for NFS.
    pub number: u32,
    /// The versions that this row serves.
    pub versions: RangeInclusive<u32>,
    /// Whether it is served on a transport.
    pub transports: fn(Transport) -> bool,
    /// What the service is told with each call.
    pub handler: H,
}

/// What a call needs besides the memory that it arrives in.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Demand {
    /// Calls that can stall together, such as those on one file system, share an account. However
    /// long they wait, they leave memory, credits and slots for the other accounts.
    pub account: Option<u64>,
    /// The most that the results can take.
    pub reply_bytes: usize,
}

impl Demand {
    /// The demand of a call that names no account and has results of a few words.
    pub const SMALL: Self = Self {
        account: None,
        reply_bytes: 512,
    };

    /// The demand of a call about which nothing is known.
    pub const UNKNOWN: Self = Self {
        account: None,
        reply_bytes: MESSAGE_BYTES_MAX,
    };
}

/// The other end of a connection, or the sender of a datagram.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Peer {
    /// What carries the connection.
    pub transport: Transport,
    /// Where it comes from. An IPv4 address is never in its IPv6-mapped form.
    pub addr: SocketAddr,
    /// The sockets that carry the connection.
    pub origin: Origin,
    /// How the connection is protected.
    pub security: TransportSecurity,
}

/// One call to a [`Service`].
#[derive(Debug)]
pub struct Call<'a> {
    /// The transaction ID, which a retransmission repeats.
    pub xid: u32,
    /// What is called.
    pub procedure: Procedure,
    /// What carried the call.
    pub transport: Transport,
    /// Who calls.
    pub principal: &'a Principal,
    /// The arguments, in one piece however they travelled.
    pub arguments: Decoder<'a>,
    /// The length of the whole call, with its RPC header.
    pub message_bytes: usize,
    /// Whether the results may hold [`Bulk::File`](flitfs_xdr::Bulk::File), for bytes that are
    /// cached.
    pub takes_files: bool,
    /// Whether the service must do nothing, and tell the client to try again. The arguments may
    /// then be cut short. This is set only for calls of an account that [is
    /// stalled](Service::is_stalled).
    pub must_retry_later: bool,
    /// Where to take buffers for bulk results.
    pub pool: &'a Pool,
    /// How to call the client back on this connection.
    pub backchannel: &'a Backchannel,
}

impl Call<'_> {
    /// Whether the reply to an earlier transmission on this connection would do for this one too.
    /// Over RDMA each holds a credit, and under Kerberos each has a sequence number of its own.
    pub fn can_share_reply(&self) -> bool {
        !matches!(self.transport, Transport::Rdma(_))
            && !matches!(self.principal, Principal::Kerberos(..))
    }
}
