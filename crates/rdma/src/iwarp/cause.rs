//! The faults for which we end a stream. [`terminate`](super::terminate) encodes them.

use crate::error::Status;
use crate::memory::AccessViolation;

/// Why we end a stream.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum TerminateCause {
    /// Our own caller posted work that cannot be done.
    Local(Status),
    ReadDenied(AccessViolation),
    WriteDenied(AccessViolation),
    CannotInvalidate,
    /// A Read Response that is not the next part of the oldest Read.
    StrayResponse(AccessViolation),
    RdmapVersion,
    Opcode,
    /// A segment too short for its headers, or a Read Request of the wrong length.
    Malformed,
    TaggedVersion,
    UntaggedVersion,
    Queue,
    /// More Read Requests than our IRD.
    NoBuffer,
    Msn,
    Offset,
    TooLong,
    Crc,
    TooLittleIrd,
    NoMatchingRtr,
}

impl TerminateCause {
    /// The status to report to our own caller.
    pub(super) fn status(self) -> Status {
        match self {
            Self::Local(status) => status,
            Self::ReadDenied(_) | Self::WriteDenied(_) | Self::CannotInvalidate => {
                Status::LocalAccess
            }
            Self::StrayResponse(_) => Status::BadResponse,
            Self::TooLong => Status::ReceiveTooLong,
            Self::Crc => Status::BadCrc,
            _ => Status::InvalidRequest,
        }
    }
}
