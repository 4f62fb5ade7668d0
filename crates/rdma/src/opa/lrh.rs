//! The local route header (LRH), in its two layouts.

use std::fmt;

use bytes::BufMut;

use super::dlid::Dlid;
use super::{GRH_BYTES, ICRC_BYTES};
use crate::ib::packet::Format;
use crate::lid::Lid;

/// The layout of an LRH. The discriminant is its L2 type.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum HeaderType {
    Opa9B = 3,
    Opa16B = 2,
}

impl HeaderType {
    pub(super) fn between(source: Lid, destination: Dlid) -> Self {
        if source.is_extended() || destination.is_extended() {
            Self::Opa16B
        } else {
            Self::Opa9B
        }
    }

    pub(super) fn format(self) -> Format {
        match self {
            Self::Opa9B => Format::Opa9B,
            Self::Opa16B => Format::Opa16B,
        }
    }

    /// The number of bytes from the start of the LRH to the BTH.
    pub(super) fn link_bytes(self, has_grh: bool) -> usize {
        let lrh_bytes = match self {
            Self::Opa9B => 8,
            Self::Opa16B => 16,
        };
        lrh_bytes + usize::from(has_grh) * GRH_BYTES
    }

    /// The number of bytes that follow the padding.
    pub(super) const fn trailer_bytes(self) -> usize {
        match self {
            Self::Opa9B => ICRC_BYTES,
            Self::Opa16B => ICRC_BYTES + 1,
        }
    }
}

impl fmt::Display for HeaderType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Opa9B => "9B",
            Self::Opa16B => "16B",
        })
    }
}

/// The link's fields. 9B keeps the last three in the BTH.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct Lrh {
    pub(super) header_type: HeaderType,
    pub(super) slid: u32,
    pub(super) dlid: Dlid,
    /// 9B has room for four of its five bits.
    pub(super) service_channel: u8,
    /// 16B does not send it.
    pub(super) service_level: u8,
    pub(super) has_grh: bool,
    /// From the LRH through the trailer.
    pub(super) packet_bytes: usize,
    pub(super) partition: u16,
    pub(super) fecn: bool,
    pub(super) becn: bool,
}

impl Lrh {
    /// `None` if `packet` is cut short, or has no BTH.
    pub(super) fn parse(header_type: HeaderType, packet: &[u8]) -> Option<Self> {
        match header_type {
            HeaderType::Opa9B => Self::parse_9b(packet),
            HeaderType::Opa16B => Self::parse_16b(packet),
        }
    }

    pub(super) fn emit(&self, out: &mut Vec<u8>) {
        match self.header_type {
            HeaderType::Opa9B => self.emit_9b(out),
            HeaderType::Opa16B => self.emit_16b(out),
        }
    }

    /// Writes the fields that this header type keeps in the BTH.
    pub(super) fn mark_bth(&self, bth: &mut [u8]) {
        bth[2..4].copy_from_slice(&self.partition.to_be_bytes());
        if self.header_type == HeaderType::Opa9B {
            bth[4] |= u8::from(self.fecn) << 7 | u8::from(self.becn) << 6;
        }
    }

    fn parse_9b(packet: &[u8]) -> Option<Self> {
        let fields = packet.as_chunks().0.first_chunk()?;
        let [first, dlid, words, slid] = fields.map(u16::from_be_bytes);
        let has_grh = match first & VERSION_AND_NEXT_HEADER {
            NEXT_HEADER_BTH => false,
            NEXT_HEADER_GRH => true,
            _ => return None,
        };
        let bth: &[u8; 5] = packet
            .get(HeaderType::Opa9B.link_bytes(has_grh)..)?
            .first_chunk()?;
        Some(Self {
            header_type: HeaderType::Opa9B,
            slid: Dlid::from_9b(slid).0,
            dlid: Dlid::from_9b(dlid),
            service_channel: (first >> 12) as u8,
            service_level: (first >> 4 & 0xF) as u8,
            has_grh,
            packet_bytes: usize::from(words & 0xFFF) * WORD_BYTES,
            partition: u16::from_be_bytes([bth[2], bth[3]]),
            fecn: bth[4] >> 7 == 1,
            becn: bth[4] >> 6 & 1 == 1,
        })
    }

    fn emit_9b(&self, out: &mut Vec<u8>) {
        let channel = self.service_channel & 0xF;
        let level = self.service_level;
        let next_header = if self.has_grh {
            NEXT_HEADER_GRH
        } else {
            NEXT_HEADER_BTH
        };
        out.put_u16(u16::from(channel) << 12 | u16::from(level) << 4 | next_header);
        out.put_u16(self.dlid.to_9b());
        out.put_u16((self.packet_bytes / WORD_BYTES) as u16);
        out.put_u16(self.slid as u16);
    }

    fn parse_16b(packet: &[u8]) -> Option<Self> {
        let words = packet.as_chunks().0.first_chunk()?;
        let [source, destination, upper, _entropy] = words.map(u32::from_le_bytes);
        let has_grh = match upper & 0xFF {
            _ if destination >> 29 & 3 != HeaderType::Opa16B as u32 => return None,
            L4_BTH => false,
            L4_GRH => true,
            _ => return None,
        };
        Some(Self {
            header_type: HeaderType::Opa16B,
            slid: source & LID_LOW | (upper >> 8 & 0xF) << 20,
            dlid: Dlid(destination & LID_LOW | (upper >> 12 & 0xF) << 20),
            service_channel: (destination >> 20 & 0x1F) as u8,
            service_level: 0,
            has_grh,
            packet_bytes: (source >> 20 & 0x7FF) as usize * FLIT_BYTES,
            partition: (upper >> 16) as u16,
            fecn: destination >> 28 & 1 == 1,
            becn: source >> 31 == 1,
        })
    }

    fn emit_16b(&self, out: &mut Vec<u8>) {
        let (slid, Dlid(dlid)) = (self.slid, self.dlid);
        let flits = (self.packet_bytes / FLIT_BYTES) as u32;
        let channel = u32::from(self.service_channel);
        let l2 = self.header_type as u32;
        let l4 = if self.has_grh { L4_GRH } else { L4_BTH };
        out.put_u32_le(slid & LID_LOW | flits << 20 | u32::from(self.becn) << 31);
        out.put_u32_le(dlid & LID_LOW | channel << 20 | u32::from(self.fecn) << 28 | l2 << 29);
        out.put_u32_le(l4 | slid >> 20 << 8 | dlid >> 20 << 12 | u32::from(self.partition) << 16);
        // Entropy and age.
        out.put_u32_le(0);
    }
}

const WORD_BYTES: usize = 4;
const FLIT_BYTES: usize = 8;
/// The version is 0.
const VERSION_AND_NEXT_HEADER: u16 = 0x0F03;
const NEXT_HEADER_BTH: u16 = 2;
const NEXT_HEADER_GRH: u16 = 3;
const L4_BTH: u32 = 0x09;
const L4_GRH: u32 = 0x0A;
/// The part of a LID that 16B keeps in one piece.
const LID_LOW: u32 = 0xF_FFFF;
