//! The global route header (GRH). Our ports have no GUIDs, so their GIDs are of the form that
//! embeds a LID.

use bytes::BufMut;

use super::GRH_BYTES;
use super::lrh::Lrh;

/// The GRH that follows `lrh`.
pub(super) fn of(lrh: &Lrh) -> [u8; GRH_BYTES] {
    let rest_bytes = lrh
        .packet_bytes
        .saturating_sub(lrh.header_type.link_bytes(true));
    let mut grh = [0; GRH_BYTES];
    let mut out = &mut grh[..];
    out.put_u32(VERSION << 28);
    out.put_u16(rest_bytes as u16);
    out.put_slice(&[NEXT_HEADER_BTH, HOP_LIMIT]);
    for lid in [lrh.slid, lrh.dlid.0] {
        out.put_u64(DEFAULT_SUBNET_PREFIX);
        out.put_u64(LID_OUI << 40 | u64::from(lid));
    }
    grh
}

/// Whether `grh` can follow `lrh`, whatever its traffic class, flow label and hop limit.
pub(super) fn fits(grh: &[u8; GRH_BYTES], lrh: &Lrh) -> bool {
    let ours = of(lrh);
    grh[0] >> 4 == ours[0] >> 4 && grh[4..7] == ours[4..7] && grh[8..] == ours[8..]
}

const VERSION: u32 = 6;
const NEXT_HEADER_BTH: u8 = 0x1B;
const HOP_LIMIT: u8 = 64;
const DEFAULT_SUBNET_PREFIX: u64 = 0xFE80 << 48;
/// Marks an interface ID that holds a LID.
const LID_OUI: u64 = 0x00_066A;
