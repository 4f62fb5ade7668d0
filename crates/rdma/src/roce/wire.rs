//! Reading captured RoCEv2 traffic.

use std::net::SocketAddr;

use crate::addr::Path;
use crate::ib::packet::{Operation, SendExtension};
use crate::work::{Key, Segment};

/// One packet of a connection, or of connection management.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub struct Packet<'a> {
    /// The opcode in the base transport header.
    pub opcode: u8,
    /// The destination queue pair; 1 for connection management.
    pub dest_qp: u32,
    /// The packet sequence number.
    pub psn: u32,
    /// The RETH of an RDMA Read request, or of the first packet of an RDMA Write.
    pub reth: Option<Segment>,
    /// The key that a Send with Invalidate names in its last packet.
    pub invalidate: Option<Key>,
    /// What follows the headers, without padding.
    pub payload: &'a [u8],
}

/// Why a datagram is not a packet.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum WireError {
    /// It was damaged, or its addresses were rewritten.
    #[error("the packet's ICRC is wrong")]
    BadIcrc,
    /// It is cut short, or has an unknown version, partition or opcode.
    #[error("not a packet of a connection or of connection management")]
    Malformed,
}

/// Checks and parses the payload of one UDP datagram. The ICRC covers both addresses.
pub fn parse(
    source: SocketAddr,
    destination: SocketAddr,
    datagram: &[u8],
) -> Result<Packet<'_>, WireError> {
    let packet = super::parse(
        &Path {
            source,
            destination,
        },
        0,
        datagram,
    )?;
    let (reth, invalidate) = match packet.operation {
        Operation::Send(_, Some(SendExtension::Invalidate(key))) => (None, Some(key)),
        Operation::Write(_, target, _) => (target, None),
        Operation::ReadRequest(source) => (Some(source), None),
        _ => (None, None),
    };
    Ok(Packet {
        opcode: packet.opcode(),
        dest_qp: packet.dest_qp.value(),
        psn: packet.psn.value(),
        reth,
        invalidate,
        payload: packet.payload,
    })
}
