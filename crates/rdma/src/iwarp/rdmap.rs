//! RDMAP's control byte and its Read Request (RFC 5040 §4).

use bytes::{Buf, BufMut};

use super::cause::TerminateCause;
use crate::work::{Key, Segment};

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Opcode {
    Write = 0,
    ReadRequest = 1,
    ReadResponse = 2,
    Send = 3,
    SendWithInvalidate = 4,
    Terminate = 7,
}

impl Opcode {
    pub(super) fn parse(control: u8) -> Result<Self, TerminateCause> {
        if control >> VERSION_SHIFT != VERSION {
            return Err(TerminateCause::RdmapVersion);
        }
        Ok(match control & 0x0F {
            0 => Self::Write,
            1 => Self::ReadRequest,
            2 => Self::ReadResponse,
            // The second opcode of each pair adds Solicited Event, which changes nothing here:
            // every Send wakes our caller.
            3 | 5 => Self::Send,
            4 | 6 => Self::SendWithInvalidate,
            7 => Self::Terminate,
            _ => return Err(TerminateCause::Opcode),
        })
    }

    pub(super) fn control(self) -> u8 {
        VERSION << VERSION_SHIFT | self as u8
    }

    /// The untagged queue that carries the message; none for a tagged one.
    pub(super) fn queue(self) -> Option<u32> {
        match self {
            Self::Write | Self::ReadResponse => None,
            Self::Send | Self::SendWithInvalidate => Some(0),
            Self::ReadRequest => Some(1),
            Self::Terminate => Some(2),
        }
    }
}

/// The next message sequence number of each untagged queue, in one direction (RFC 5041 §4.3).
pub(super) struct Msns([u32; 3]);

impl Msns {
    pub(super) const FIRST: Self = Self([1; _]);

    pub(super) fn peek(&self, queue: u32) -> Option<u32> {
        self.0.get(queue as usize).copied()
    }

    pub(super) fn take(&mut self, queue: u32) -> u32 {
        let next = &mut self.0[queue as usize];
        std::mem::replace(next, next.wrapping_add(1))
    }
}

/// Asks for the bytes of `source` to be sent to `sink`, which is as long.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct ReadRequest {
    pub(super) sink: Segment,
    pub(super) source: Segment,
}

impl ReadRequest {
    pub(super) const BYTES: usize = 28;

    pub(super) fn parse(mut body: &[u8]) -> Option<Self> {
        if body.len() != Self::BYTES {
            return None;
        }
        let key = Key(body.get_u32());
        let addr = body.get_u64();
        let len = body.get_u32();
        let sink = Segment { key, len, addr };
        let key = Key(body.get_u32());
        let addr = body.get_u64();
        let source = Segment { key, len, addr };
        Some(Self { sink, source })
    }

    pub(super) fn emit(&self, out: &mut impl BufMut) {
        out.put_u32(self.sink.key.0);
        out.put_u64(self.sink.addr);
        out.put_u32(self.source.len);
        out.put_u32(self.source.key.0);
        out.put_u64(self.source.addr);
    }
}

const VERSION: u8 = 1;
const VERSION_SHIFT: u8 = 6;
