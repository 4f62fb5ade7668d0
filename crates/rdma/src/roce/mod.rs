//! RoCEv2's framing: a datagram is a transport packet and its ICRC.

pub(crate) mod icrc;
#[cfg(test)]
mod tests;
pub mod wire;

use self::wire::WireError;
use crate::addr::Path;
use crate::ib::packet::{BTH_BYTES, Format, Packet};

/// Checks and parses a datagram. `batch_index` is its position in its GRO batch, which is also its
/// most likely IPv4 identification.
pub(crate) fn parse<'a>(
    path: &Path,
    batch_index: u16,
    datagram: &'a [u8],
) -> Result<Packet<&'a [u8]>, WireError> {
    let (bytes, icrc) = datagram
        .split_last_chunk()
        .filter(|(bytes, _)| bytes.len() >= BTH_BYTES)
        .ok_or(WireError::Malformed)?;
    if !icrc::verify(path, batch_index, bytes, u32::from_le_bytes(*icrc)) {
        return Err(WireError::BadIcrc);
    }
    Packet::parse(bytes, Format::Roce).ok_or(WireError::Malformed)
}

/// The packet in a datagram, whatever its ICRC says.
pub(crate) fn parse_unchecked(datagram: &[u8]) -> Option<Packet<&[u8]>> {
    let (bytes, _) = datagram.split_last_chunk::<{ icrc::BYTES }>()?;
    Packet::parse(bytes, Format::Roce)
}

/// What Linux sets aside for headers, IP's included, when it picks a path MTU.
pub(crate) const OVERHEAD_BYTES_MAX: usize = 96;
