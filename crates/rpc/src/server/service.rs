//! What a server runs.

use std::net::SocketAddr;
use std::sync::Arc;

use flitfs_rdma::{Origin, Pool};
use flitfs_xdr::{self as xdr, Decoder, Message};

use super::{Backchannel, Traffic};
use crate::{Credential, Procedure, Refusal, Transport};

/// A set of RPC programs.
///
/// A call first runs on its connection's event loop, where it must not wait for a disk. If it
/// would, it answers [`Fault::WouldBlock`] and runs again on a worker thread. A kind of call that
/// proves slow without saying so is moved to workers too, until it proves quick again.
pub trait Service: Send + Sync + 'static {
    /// What the service remembers about a connection.
    type Session: Send + Sync + 'static;

    /// Decides on a new connection; `None` ends it. This runs on a worker thread.
    fn admit(&self, peer: &Peer) -> Option<Self::Session>;

    /// Completes when a connection is to end although its peer has not left. By default, never.
    fn dismissal(&self, _: &Self::Session) -> impl Future<Output = ()> + Send {
        std::future::pending()
    }

    /// Sorts calls into kinds that are likely to be slow together. By default, by procedure.
    fn kind(&self, procedure: Procedure, _arguments: Decoder<'_>) -> u32 {
        procedure.number
    }

    /// Where to count connections and their bytes. By default they are not counted.
    fn traffic(&self) -> Option<Arc<Traffic>> {
        None
    }

    /// Runs a procedure and appends its results. After a fault they are discarded.
    fn call(
        &self,
        session: &Self::Session,
        call: Call<'_>,
        results: &mut Message,
    ) -> Result<(), Fault>;
}

/// The other end of a connection.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Peer {
    /// What carries the connection.
    pub transport: Transport,
    /// Where it comes from. An IPv4 address is never in its IPv6-mapped form.
    pub addr: SocketAddr,
    /// The sockets under it.
    pub origin: Origin,
}

/// One call to a [`Service`].
#[derive(Debug)]
pub struct Call<'a> {
    /// The same in a retransmission.
    pub xid: u32,
    /// What is called.
    pub procedure: Procedure,
    /// What carried the call.
    pub transport: Transport,
    /// Who claims to call.
    pub credential: &'a Credential,
    /// The arguments, in one piece however they travelled.
    pub arguments: Decoder<'a>,
    /// The length of the whole call, with its RPC header.
    pub message_bytes: usize,
    /// False on an event loop.
    pub may_block: bool,
    /// Whether the results may hold [`Bulk::File`](xdr::Bulk::File), for bytes that are cached.
    pub takes_files: bool,
    /// Where to take buffers for bulk results.
    pub pool: &'a Pool,
    /// How to call the client back on this connection.
    pub backchannel: &'a Backchannel,
}

/// Why a call has no results.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Fault {
    /// The call has had no effect, and is to run again where it may block.
    WouldBlock,
    /// The caller is told this.
    Refused(Refusal),
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<xdr::Error> for Fault {
    fn from(_: xdr::Error) -> Self {
        Refusal::GarbageArguments.into()
    }
}
