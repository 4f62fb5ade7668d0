//! A program of flitfs's own, by which a server that admits by keys tells where it takes RDMA.
//!
//! RDMA has no TLS, so a client cannot check who answers on a port, and any user of the server's host
//! could have taken one. It therefore asks over TLS before it sends anything there.

use flitfs_xdr::{Decode, Encode};

use crate::request::requests;

/// The RPC program number, from the range for local use (RFC 5531 §8.3).
pub const PROGRAM: u32 = 0x2066_6c74;
/// The only version.
pub const VERSION: u32 = 1;

requests! { VERSION;
    0: Null => ();
    1: List => Vec<Listener<'r>>;
}

/// NULL does nothing.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Null;

/// Lists the listeners at which an RDMA connection may join a session.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct List;

/// One kind of RDMA that the server takes.
#[derive(Clone, Copy, Debug, Decode, Encode, PartialEq)]
pub struct Listener<'a> {
    /// `verbs`, `roce`, `iwarp` or `opa`.
    pub provider: &'a [u8],
    /// The RDMA service port.
    pub port: u32,
    /// The UDP port, for a provider that has one.
    pub udp_port: Option<u32>,
}
