//! The header of a DDP segment (RFC 5041 §4).

use bytes::{Buf, BufMut, TryGetError};

use super::cause::TerminateCause;
use crate::work::Key;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct Header {
    /// Whether the segment ends its message.
    pub(super) is_last: bool,
    /// The byte that DDP leaves to RDMAP.
    pub(super) control: u8,
    pub(super) buffer: DdpBuffer,
}

/// Where a segment's payload goes.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum DdpBuffer {
    /// To memory that the receiver advertised.
    Tagged { stag: Key, offset: u64 },
    /// To the next buffer of one of the receiver's queues.
    Untagged {
        /// The word that DDP leaves to RDMAP.
        invalidate: Key,
        queue: u32,
        msn: u32,
        offset: u32,
    },
}

impl Header {
    /// Splits a segment into its header and its payload.
    pub(super) fn parse(mut segment: &[u8]) -> Result<(Self, &[u8]), TerminateCause> {
        let (header, version) = Self::read(&mut segment).map_err(|_| TerminateCause::Malformed)?;
        match header.buffer {
            _ if version == VERSION => Ok((header, segment)),
            DdpBuffer::Tagged { .. } => Err(TerminateCause::TaggedVersion),
            DdpBuffer::Untagged { .. } => Err(TerminateCause::UntaggedVersion),
        }
    }

    fn read(bytes: &mut &[u8]) -> Result<(Self, u8), TryGetError> {
        let flags = bytes.try_get_u8()?;
        let control = bytes.try_get_u8()?;
        let key = Key(bytes.try_get_u32()?);
        let buffer = match flags & TAGGED {
            0 => DdpBuffer::Untagged {
                invalidate: key,
                queue: bytes.try_get_u32()?,
                msn: bytes.try_get_u32()?,
                offset: bytes.try_get_u32()?,
            },
            _ => DdpBuffer::Tagged {
                stag: key,
                offset: bytes.try_get_u64()?,
            },
        };
        let header = Self {
            is_last: flags & LAST != 0,
            control,
            buffer,
        };
        Ok((header, flags & VERSION_MASK))
    }

    /// The header at the start of `segment`, whatever it says, if all of it is there.
    pub(super) fn bytes_in(segment: &[u8]) -> Option<&[u8]> {
        let mut rest = segment;
        Self::read(&mut rest).ok()?;
        Some(&segment[..segment.len() - rest.len()])
    }

    pub(super) fn emit(&self, out: &mut impl BufMut) {
        let flags = VERSION | (LAST * u8::from(self.is_last));
        match self.buffer {
            DdpBuffer::Tagged { stag, offset } => {
                out.put_slice(&[flags | TAGGED, self.control]);
                out.put_u32(stag.0);
                out.put_u64(offset);
            }
            DdpBuffer::Untagged {
                invalidate,
                queue,
                msn,
                offset,
            } => {
                out.put_slice(&[flags, self.control]);
                for word in [invalidate.0, queue, msn, offset] {
                    out.put_u32(word);
                }
            }
        }
    }
}

impl DdpBuffer {
    pub(super) fn header_bytes(&self) -> usize {
        match self {
            Self::Tagged { .. } => 14,
            Self::Untagged { .. } => HEADER_BYTES_MAX,
        }
    }

    /// Moves on by the payload of one segment.
    pub(super) fn advance(&mut self, bytes: u32) {
        match self {
            Self::Tagged { offset, .. } => *offset = offset.wrapping_add(bytes.into()),
            Self::Untagged { offset, .. } => *offset += bytes,
        }
    }
}

pub(super) const HEADER_BYTES_MAX: usize = 18;

const TAGGED: u8 = 0x80;
const LAST: u8 = 0x40;
const VERSION_MASK: u8 = 0x03;
const VERSION: u8 = 1;
