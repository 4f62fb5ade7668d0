//! RPC-over-RDMA version 1 (RFC 8166, RFC 8167, RFC 8797).
//!
//! Each RPC message travels behind a [`Header`] in one RDMA Send. What does not fit the Send's
//! inline threshold lies in the requester's memory, in chunks that the header lists, and the
//! responder moves it: it pulls Read chunks into the Call, and pushes the Reply into Write chunks
//! and the Reply chunk. So only the requester ever exposes memory.
//!
//! The header is public for tools that read captures.

mod assembly;
mod credits;
mod header;
mod negotiation;
mod placement;
mod requester;
mod responder;
mod reverse;
#[cfg(test)]
mod tests;

pub(crate) use credits::CreditPool;
pub use header::{Body, Chunk, ChunkLists, Header, HeaderError, ReadSegment};
pub use negotiation::Padding;
pub(crate) use negotiation::private_data;
pub(crate) use requester::RdmaRequester;
pub(crate) use responder::RdmaResponder;

pub use crate::diagnostics::{Delivery, Layout, Negotiated};
pub use crate::error::RdmaErrorCode;
