//! The Terminate message (RFC 5040 §4.8): its error codes, and the headers that it quotes.

use bytes::{BufMut, Bytes};

use super::cause::TerminateCause;
use super::ddp::Header;
use super::rdmap::ReadRequest;
use crate::error::Status;
use crate::memory::AccessViolation;

impl TerminateCause {
    /// The body of the Terminate, which quotes the headers of the `segment` at fault.
    pub(super) fn body(self, segment: &[u8]) -> Bytes {
        let (kind, code) = self.code();
        let mut body = vec![kind, code, 0, 0];
        // What to quote depends on the kind of error (RFC 5040, figure 10).
        if let Some(header) = Header::bytes_in(segment).filter(|_| !matches!(kind, LOCAL | MPA)) {
            body[2] = HAS_LENGTH | HAS_DDP_HEADER;
            body.put_u16(segment.len() as u16);
            body.put_slice(header);
            if let Self::ReadDenied(_) = self {
                body[2] |= HAS_RDMAP_HEADER;
                body.put_slice(&segment[header.len()..][..ReadRequest::BYTES]);
            }
        }
        body.into()
    }

    /// The layer and error type, then the code (RFC 5040 §4.8, RFC 5041 §7.2, RFC 6581 §8).
    fn code(self) -> (u8, u8) {
        match self {
            Self::Local(_) => (LOCAL, 0x00),
            Self::ReadDenied(AccessViolation::Key) => (PROTECTION, 0x00),
            Self::ReadDenied(AccessViolation::Bounds) => (PROTECTION, 0x01),
            Self::ReadDenied(AccessViolation::Rights) => (PROTECTION, 0x02),
            Self::CannotInvalidate => (PROTECTION, 0x09),
            Self::RdmapVersion => (OPERATION, 0x05),
            Self::Opcode => (OPERATION, 0x06),
            Self::Malformed => (OPERATION, 0xFF),
            // A Write is DDP's to refuse (RFC 5041 §7.1), and DDP has no code for rights.
            Self::WriteDenied(AccessViolation::Key | AccessViolation::Rights)
            | Self::StrayResponse(AccessViolation::Key) => (TAGGED, 0x00),
            Self::WriteDenied(AccessViolation::Bounds) | Self::StrayResponse(_) => (TAGGED, 0x01),
            Self::TaggedVersion => (TAGGED, 0x04),
            Self::Queue => (UNTAGGED, 0x01),
            Self::NoBuffer => (UNTAGGED, 0x02),
            Self::Msn => (UNTAGGED, 0x03),
            Self::Offset => (UNTAGGED, 0x04),
            Self::TooLong => (UNTAGGED, 0x05),
            Self::UntaggedVersion => (UNTAGGED, 0x06),
            Self::Crc => (MPA, 0x02),
            Self::TooLittleIrd => (MPA, 0x06),
            Self::NoMatchingRtr => (MPA, 0x07),
        }
    }
}

/// The status to report for the peer's Terminate. It only chooses the error message, and no
/// behaviour may depend on it: on little-endian hosts, Linux's siw swaps the layer and the error
/// type.
pub(super) fn status(body: &[u8]) -> Status {
    match body.first() {
        Some(&(PROTECTION | TAGGED)) => Status::RemoteAccess,
        Some(&(OPERATION | UNTAGGED)) => Status::RemoteInvalidRequest,
        _ => Status::RemoteOperation,
    }
}

// The layer (RDMAP, DDP, MPA) in the high four bits, and its error type in the low four.
const LOCAL: u8 = 0x00;
const PROTECTION: u8 = 0x01;
const OPERATION: u8 = 0x02;
const TAGGED: u8 = 0x11;
const UNTAGGED: u8 = 0x12;
const MPA: u8 = 0x20;

const HAS_LENGTH: u8 = 0x80;
const HAS_DDP_HEADER: u8 = 0x40;
const HAS_RDMAP_HEADER: u8 = 0x20;
