//! ONC RPC (RFC 5531) over TCP, TLS (RFC 9289), UDP and RDMA (RFC 8166), with Kerberos (RFC 2203).
//!
//! [`client`] makes calls and [`server`] answers them. Neither the caller nor the service needs to
//! know the transport: what they encode as [`Bulk`](flitfs_xdr::Bulk) travels in an RDMA chunk, an
//! iovec or a `sendfile` call, as the connection allows.

pub mod client;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
pub mod rpcrdma;
pub mod server;

mod auth;
mod diagnostics;
mod error;
mod memory_grant;
mod message;
mod principal;
mod reply;
mod rpcsec_gss;
mod tcp;
mod transport;

use std::fmt;

pub use auth::{AuthStatus, Credential, SysCredential};
pub use error::Error;
pub use flitfs_gss as gss;
pub use flitfs_rdma as rdma;
pub use flitfs_tls as tls;
pub use message::{CallHeader, Procedure, Refusal, ReplyHeader};
pub use principal::{Flavor, KerberosUser, Principal, TransportSecurity};
pub use rpcsec_gss::GssService;

/// What carries a connection.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Transport {
    /// Records on a TCP stream.
    Tcp,
    /// Datagrams. Only the server supports them, and not for NFS.
    Udp,
    /// RPC-over-RDMA version 1.
    Rdma(rdma::Provider),
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp => f.pad("tcp"),
            Self::Udp => f.pad("udp"),
            Self::Rdma(provider) => provider.fmt(f),
        }
    }
}

/// The most data that one call or reply should carry.
pub const PAYLOAD_BYTES_MAX: usize = 1 << 20;

/// The longest message that is accepted: a full payload, and room for what surrounds it.
const MESSAGE_BYTES_MAX: usize = PAYLOAD_BYTES_MAX + 12 * 1024;
