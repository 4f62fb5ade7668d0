//! The 36-byte header that follows the BTH of every TID RDMA packet.

use bytes::{Buf, BufMut};

use super::{Aeth, emit_reth, parse_reth};
use crate::ib::{Psn, Qpn};
use crate::work::Segment;

/// A TID RDMA opcode with its header.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Tid {
    /// What stands in the BTH in place of the queue pair: the KDETH QP, or for data the flow QP.
    pub(crate) qp: Qpn,
    pub(crate) kdeth: Kdeth,
    pub(crate) kind: TidKind,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum TidKind {
    WriteRequest(Segment),
    /// Its payload is a TID list.
    WriteResponse(Aeth, FlowStart),
    /// `is_last` marks the last packet of the whole request, not of a segment.
    WriteData {
        is_last: bool,
    },
    /// Its payload is a TID list.
    ReadRequest(Segment, FlowStart),
    /// The BTH holds a flow PSN, so the packet's ordinary PSN is here.
    ReadResponse(Aeth, Psn),
    Resync,
    Ack {
        aeth: Aeth,
        /// In answer to a RESYNC, the flow PSN before the first that is missing.
        last_good: Psn,
        /// The ordinary PSN of the segment.
        segment: Psn,
        flow_qp: Qpn,
    },
}

/// Where a segment's data packets go, and the flow PSN of the first.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct FlowStart {
    pub(crate) qp: Qpn,
    pub(crate) psn: Psn,
}

/// The two little-endian words by which an adapter places a payload.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) struct Kdeth {
    /// A TID entry's control bits (11-10) and index (9-0).
    pub(crate) tid: u16,
    /// In bytes, from the start of that entry.
    pub(crate) offset: u32,
    /// An adapter need not show the header to software.
    pub(crate) suppress: bool,
    pub(crate) job_key: u16,
}

impl Tid {
    /// Parses the header. `qp` is the number in the BTH. Also returns the ordinary destination
    /// queue pair.
    pub(super) fn parse(opcode: u8, qp: Qpn, bytes: &mut &[u8]) -> Option<(Self, Qpn)> {
        let header = bytes.split_off(..HEADER_BYTES)?;
        let word = |offset: usize| (&header[offset..]).get_u32();
        let aeth = || Aeth::parse(&mut &header[8..]);
        let reth = || parse_reth(&mut &header[8..]);
        let start = FlowStart {
            psn: Psn::wide(word(24)),
            qp: Qpn::new(word(28)),
        };
        let kind = match opcode {
            0xE0 => TidKind::WriteRequest(reth()?),
            0xE1 => TidKind::WriteResponse(aeth()?, start),
            0xE2 => TidKind::WriteData { is_last: false },
            0xE3 => TidKind::WriteData { is_last: true },
            0xE4 => TidKind::ReadRequest(reth()?, start),
            0xE5 => TidKind::ReadResponse(aeth()?, Psn::wide(word(28))),
            0xE6 => TidKind::Resync,
            0xE7 => TidKind::Ack {
                aeth: aeth()?,
                last_good: Psn::wide(word(20)),
                segment: start.psn,
                flow_qp: start.qp,
            },
            _ => return None,
        };
        let kdeth = Kdeth::parse(header)?;
        Some((Self { qp, kdeth, kind }, Qpn::new(word(32))))
    }

    /// Writes all but the last word, which is the ordinary queue pair.
    pub(super) fn emit(self, out: &mut impl BufMut) {
        let is_data = matches!(
            self.kind,
            TidKind::WriteData { .. } | TidKind::ReadResponse(..)
        );
        self.kdeth.emit(is_data, out);
        // `front` is bytes 8 to 23 of the header, and `back` is bytes 24 to 31.
        let mut front = [0; 16];
        let back = match self.kind {
            TidKind::WriteData { .. } | TidKind::Resync => [0, 0],
            TidKind::WriteRequest(target) => {
                emit_reth(target, &mut &mut front[..]);
                [0, 0]
            }
            TidKind::ReadRequest(source, start) => {
                emit_reth(source, &mut &mut front[..]);
                [start.psn.value(), start.qp.value()]
            }
            TidKind::WriteResponse(aeth, start) => {
                aeth.emit(&mut &mut front[..]);
                [start.psn.value(), start.qp.value()]
            }
            TidKind::ReadResponse(aeth, psn) => {
                aeth.emit(&mut &mut front[..]);
                [0, psn.value()]
            }
            TidKind::Ack {
                aeth,
                last_good,
                segment,
                flow_qp,
            } => {
                aeth.emit(&mut &mut front[..]);
                (&mut front[12..]).put_u32(last_good.value());
                [segment.value(), flow_qp.value()]
            }
        };
        out.put_slice(&front);
        back.into_iter().for_each(|word| out.put_u32(word));
    }
}

impl TidKind {
    pub(super) fn opcode(self) -> u8 {
        match self {
            Self::WriteRequest(_) => 0xE0,
            Self::WriteResponse(..) => 0xE1,
            Self::WriteData { is_last: false } => 0xE2,
            Self::WriteData { is_last: true } => 0xE3,
            Self::ReadRequest(..) => 0xE4,
            Self::ReadResponse(..) => 0xE5,
            Self::Resync => 0xE6,
            Self::Ack { .. } => 0xE7,
        }
    }

    pub(super) fn is_response(self) -> bool {
        matches!(
            self,
            Self::WriteResponse(..) | Self::ReadResponse(..) | Self::Ack { .. }
        )
    }
}

impl Kdeth {
    fn parse(mut header: &[u8]) -> Option<Self> {
        let word = header.get_u32_le();
        let job_key = header.get_u16_le();
        let unit = if word & COARSE == 0 {
            FINE_BYTES
        } else {
            COARSE_BYTES
        };
        (word >> 30 == VERSION).then_some(Self {
            tid: (word >> 16) as u16 & 0xFFF,
            offset: word % COARSE * unit,
            suppress: word & SUPPRESS != 0,
            job_key,
        })
    }

    /// The header CRC, which only an adapter knows how to make, stays zero.
    fn emit(self, is_data: bool, out: &mut impl BufMut) {
        let prefers_coarse = is_data && self.offset.is_multiple_of(COARSE_BYTES);
        let offset = if prefers_coarse || self.offset / FINE_BYTES >= COARSE {
            COARSE | (self.offset / COARSE_BYTES)
        } else {
            self.offset / FINE_BYTES
        };
        let suppress = if self.suppress { SUPPRESS } else { 0 };
        out.put_u32_le(VERSION << 30 | suppress | u32::from(self.tid) << 16 | offset);
        out.put_u32_le(self.job_key.into());
    }
}

pub(super) const HEADER_BYTES: usize = 36;
const VERSION: u32 = 1;
const SUPPRESS: u32 = 1 << 29;
/// Chooses the unit of the offset, which has the bits below it.
const COARSE: u32 = 1 << 15;
const COARSE_BYTES: u32 = 64;
const FINE_BYTES: u32 = 4;
