//! Extensible Record Format (ERF): the only wrapping in which Wireshark takes Omni-Path packets.

use std::time::Duration;

use bytes::BufMut;

/// What a record holds.
#[derive(Clone, Copy)]
pub(super) enum RecordType {
    Ipv4 = 22,
    Ipv6 = 23,
    Opa9B = 29,
}

/// `packet` as a record, cut short if its length does not fit the record's 16-bit field.
pub(super) fn record(kind: RecordType, time: Duration, packet: &[u8]) -> Vec<u8> {
    let kept = &packet[..packet.len().min(PACKET_BYTES_MAX)];
    let mut out = Vec::with_capacity(HEADER_BYTES + kept.len());
    // Seconds, in fixed point.
    out.put_u64_le(((time.as_nanos() << 32) / 1_000_000_000) as u64);
    out.put_slice(&[kind as u8, VARYING_LENGTH]);
    out.put_u16((HEADER_BYTES + kept.len()) as u16);
    // No record was lost.
    out.put_u16(0);
    out.put_u16(packet.len().try_into().unwrap_or(u16::MAX));
    out.put_slice(kept);
    out
}

pub(super) const PACKET_BYTES_MAX: usize = u16::MAX as usize - HEADER_BYTES;
const HEADER_BYTES: usize = 16;
const VARYING_LENGTH: u8 = 0x04;
