//! The errors of connections and calls.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use flitfs_rdma as rdma;
use flitfs_xdr::{self as xdr, Decode, Encode};

use crate::Refusal;

/// Why a connection or a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A TCP connection could not be made, or broke.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// An RDMA connection could not be made, or broke.
    #[error(transparent)]
    Rdma(#[from] rdma::Error),
    /// The peer closed the connection.
    #[error("the peer closed the connection")]
    Disconnected,
    /// The server answered nothing for too long.
    #[error("no reply from the server in {after:?}{}", in_brackets(cause.as_deref()))]
    TimedOut {
        /// How long we waited.
        after: Duration,
        /// The last error of a connection or of an attempt to connect.
        cause: Option<Arc<Error>>,
    },
    /// The server answers other calls, but has left this one unanswered for very long.
    #[error("the server is alive, but has not finished this call in {after:?}")]
    Unfinished {
        /// How long we waited.
        after: Duration,
    },
    /// The server takes connections, but ends them instead of answering this call.
    #[error("the server drops the connection instead of answering ({0})")]
    Dropped(Arc<Error>),
    /// The server did not run the procedure.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// A TLS handshake failed, or a TLS connection broke.
    #[error("TLS failed: {0}")]
    Tls(#[from] flitfs_tls::Error),
    /// The server answered the request for TLS with a refusal.
    #[error("the server declines TLS")]
    TlsDeclined,
    /// The peer agreed to TLS, but then ended the connection or sent clear text.
    #[error("the peer broke off the TLS handshake")]
    HandshakeAborted,
    /// The peer asks for TLS, with the call that has this XID.
    #[error("the peer asks for TLS")]
    TlsRequested(u32),
    /// Kerberos failed at this end.
    #[error("Kerberos failed: {0}")]
    Kerberos(#[from] flitfs_gss::Error),
    /// The server could not verify our Kerberos ticket.
    #[error("the server does not accept our Kerberos ticket: {0}")]
    TicketRejected(flitfs_gss::Error),
    /// The name service did not say which local user a Kerberos principal is.
    #[error(transparent)]
    UserLookup(io::Error),
    /// The server knows nothing of Kerberos.
    #[error("the server does not offer Kerberos")]
    KerberosDeclined,
    /// A message under Kerberos is not as the peer has sent it.
    #[error("a message fails its Kerberos checksum; it was altered on the way")]
    Altered,
    /// A call under Kerberos has a sequence number that was used before, or is too old to tell.
    #[error("a Kerberos call repeats a sequence number")]
    Replayed,
    /// The server could not use the call's RPC-over-RDMA header.
    #[error(transparent)]
    RpcOverRdma(#[from] RdmaErrorCode),
    /// The peer's message is not valid RPC.
    #[error("the peer's message is not valid RPC: {0}")]
    Malformed(#[from] xdr::Error),
    /// An RPC-over-RDMA Reply does not lie in the chunks that its Call offered, or claims bytes
    /// that were never written to them.
    #[error("the reply does not match the chunks that the call offered, or what was written there")]
    ChunkMismatch,
    /// A message is longer than any that we send or take.
    #[error("a message of {bytes} bytes is over the limit of {max} (is the peer speaking RPC?)")]
    TooLong {
        /// Its length.
        bytes: usize,
        /// The limit.
        max: usize,
    },
    /// The requester had more calls outstanding than it was granted.
    #[error("the peer has more calls outstanding than it has credits")]
    CreditsExceeded,
    /// A file could not supply the bytes that a reply had already announced.
    #[error("a file shrank or could not be read while it was being sent: {0}")]
    FileFailed(io::Error),
    /// The peer stopped in the middle of a call, or takes no replies.
    #[error("the peer stopped in the middle of a call, or takes no replies")]
    Stalled,
    /// The server is stopping.
    #[error("the server is stopping")]
    Stopped,
    /// The service chose to end the connection.
    #[error("the service ended the connection")]
    Evicted,
    /// The service panicked.
    #[error("the service panicked")]
    Panicked,
    /// The client was closed, or its runtime has shut down.
    #[error("the client is closed")]
    Closed,
}

impl Error {
    /// The error behind one that has given a call up, or else this error itself.
    pub fn root_cause(&self) -> &Self {
        match self {
            Self::Dropped(cause)
            | Self::TimedOut {
                cause: Some(cause), ..
            } => cause.root_cause(),
            error => error,
        }
    }
}

/// The code of an RDMA_ERROR (`rpc_rdma_errcode`): why a responder could not take a Call, or
/// deliver its Reply.
#[derive(Clone, Copy, Debug, Decode, Encode, Eq, PartialEq, thiserror::Error)]
#[repr(u32)]
pub enum RdmaErrorCode {
    /// ERR_VERS.
    #[error("the server speaks only RPC-over-RDMA versions {low} to {high}")]
    Version {
        /// The lowest version that the responder speaks.
        low: u32,
        /// The highest version.
        high: u32,
    } = 1,
    /// ERR_CHUNK.
    #[error("the server found the call's RDMA chunks malformed or too small (ERR_CHUNK)")]
    Chunk = 2,
}

fn in_brackets(cause: Option<&Error>) -> String {
    cause.map(|cause| format!(" ({cause})")).unwrap_or_default()
}
