//! A RoCEv2 datagram: a transport packet and its ICRC.

use super::wire::WireError;
use super::{Path, icrc};
use crate::ib::packet::{BTH_BYTES, Packet};

/// `segment` is the datagram's place among those that arrived as one.
pub(super) fn parse<'a>(
    path: &Path,
    segment: u16,
    datagram: &'a [u8],
) -> Result<Packet<&'a [u8]>, WireError> {
    let (bytes, icrc) = datagram
        .split_last_chunk()
        .filter(|(bytes, _)| bytes.len() >= BTH_BYTES)
        .ok_or(WireError::Malformed)?;
    if !icrc::verify(path, segment, bytes, u32::from_le_bytes(*icrc)) {
        return Err(WireError::BadIcrc);
    }
    Packet::parse(bytes).ok_or(WireError::Malformed)
}
