//! Omni-Path's framing: 9B and 16B link packets, each in a UDP datagram.
//!
//! ```text
//! 9B:   preamble | LRH (8)  | GRH? | BTH and extensions | payload | pad 0-3 | ICRC
//! 16B:  preamble | LRH (16) | GRH? | BTH and extensions | payload | pad 0-7 | ICRC | tail byte
//! ```
//!
//! The headers are those of Linux's hfi1 driver. What an adapter does in hardware is our own
//! convention: the preamble says which header follows, as a real link does outside the packet, and
//! the ICRC is a CRC-32 of all that precedes it. No subnet manager tells a client its server's LID,
//! so the client sends its request to the permissive LID, and learns the real one from the answer.
//!
//! The trailer is taken off here and in [`Packet::parse`], so every length check of the transport
//! sees the payload alone.

mod dlid;
mod grh;
mod lrh;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::LazyLock;

use crc32fast::Hasher;

use self::dlid::Dlid;
use self::lrh::{HeaderType, Lrh};
use crate::ib::packet::{DEFAULT_PARTITION, Format, Operation, Packet, is_our_partition};
use crate::lid::Lid;

/// The link-level addressing of packets from a local port to a remote one.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Address {
    local: Lid,
    remote: Dlid,
    is_global: bool,
    /// A packet from the remote port met congestion (FECN), which our next packet must report
    /// (BECN).
    owes_becn: bool,
}

/// Why a datagram is dropped.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub(crate) enum LinkError {
    #[error("it is not an Omni-Path packet of a known kind")]
    Malformed,
    #[error("it is not as long as its link header says")]
    Length,
    #[error("its ICRC is wrong")]
    Icrc,
    #[error("its tail byte does not repeat its pad count")]
    Tail,
    #[error("it is of another partition")]
    Partition,
    #[error("its source LID is not that of a port")]
    Slid,
    #[error("it is for another LID")]
    Dlid,
    #[error("its header type does not follow from its LIDs")]
    HeaderType,
    #[error("its GRH disagrees with its link header")]
    Grh,
}

impl Address {
    /// `is_global` says whether the address has a global route.
    pub(crate) fn new(local: Lid, remote: impl Into<Dlid>, is_global: bool) -> Self {
        Self {
            local,
            remote: remote.into(),
            is_global,
            owes_becn: false,
        }
    }

    /// The address of a port whose LID is not known yet. Only connection management may use it.
    pub(crate) fn permissive(local: Lid, is_global: bool) -> Self {
        Self::new(local, Dlid::PERMISSIVE, is_global)
    }

    pub(crate) fn format(self) -> Format {
        self.header_type().format()
    }

    /// Whether a connection with this address accepts a packet whose reply address is `sender`. If
    /// so, a FECN on the packet is noted.
    pub(crate) fn accept_from(&mut self, sender: Self) -> bool {
        let is_peer = sender.remote == self.remote && (sender.is_global || !self.has_grh());
        self.owes_becn |= is_peer && sender.owes_becn;
        is_peer
    }

    /// Writes what precedes the payload. Returns the length of what follows it.
    pub(crate) fn emit_headers(
        &mut self,
        packet: &Packet<impl AsRef<[u8]>>,
        out: &mut Vec<u8>,
    ) -> usize {
        let header_type = self.header_type();
        let has_grh = self.has_grh();
        let trailer_bytes = packet.padding(self.format()).len() + header_type.trailer_bytes();
        let transport_bytes = packet.header_bytes() + packet.payload.as_ref().len() + trailer_bytes;
        let link_bytes = header_type.link_bytes(has_grh);
        let lrh = Lrh {
            header_type,
            slid: self.local.get(),
            dlid: self.remote,
            service_channel: match self.remote {
                Dlid::PERMISSIVE => MANAGEMENT_CHANNEL,
                _ => 0,
            },
            service_level: 0,
            has_grh,
            packet_bytes: link_bytes + transport_bytes,
            partition: DEFAULT_PARTITION,
            fecn: false,
            becn: std::mem::take(&mut self.owes_becn),
        };
        out.extend(preamble(header_type, has_grh));
        lrh.emit(out);
        if has_grh {
            out.extend(grh::of(&lrh));
        }
        let bth = out.len();
        packet.emit_headers(self.format(), out);
        lrh.mark_bth(&mut out[bth..]);
        trailer_bytes
    }

    /// Fills in `trailer`, which is zeroed and as long as `emit_headers` said.
    pub(crate) fn seal(self, headers: &[u8], payload: &[u8], trailer: &mut [u8]) {
        let pad = trailer.len() - self.header_type().trailer_bytes();
        let (padding, rest) = trailer.split_at_mut(pad);
        let (icrc, tail) = rest.split_at_mut(ICRC_BYTES);
        icrc.copy_from_slice(&crc(&[headers, payload, padding]));
        tail.fill(TAIL_MARK | pad as u8);
    }

    /// The whole datagram.
    #[cfg(test)]
    pub(crate) fn frame(mut self, packet: &Packet<impl AsRef<[u8]>>) -> Vec<u8> {
        let mut headers = Vec::new();
        let payload = packet.payload.as_ref();
        let mut trailer = vec![0; self.emit_headers(packet, &mut headers)];
        self.seal(&headers, payload, &mut trailer);
        [&headers, payload, &trailer].concat()
    }

    fn header_type(self) -> HeaderType {
        HeaderType::between(self.local, self.remote)
    }

    fn has_grh(self) -> bool {
        self.is_global && (self.header_type() == HeaderType::Opa9B || self.remote.is_multicast())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header_type = self.header_type();
        let Self { local, remote, .. } = self;
        write!(f, "{header_type} from LID {local} to LID {remote}")
    }
}

/// The packet in a datagram that came to the port with LID `own`, and the address for a reply to
/// its sender.
pub(crate) fn parse(own: Lid, datagram: &[u8]) -> Result<(Address, Packet<&[u8]>), LinkError> {
    let (lrh, transport) = check_link_layer(datagram)?;
    let packet = Packet::parse(transport, lrh.header_type.format()).ok_or(LinkError::Malformed)?;
    let sender = Lid::new(lrh.slid).ok_or(LinkError::Slid)?;
    let is_for_anyone = lrh.dlid == Dlid::PERMISSIVE
        && lrh.service_channel == MANAGEMENT_CHANNEL
        && packet.operation == Operation::Management;
    if lrh.dlid != own.into() && !is_for_anyone {
        return Err(LinkError::Dlid);
    }
    if lrh.header_type != HeaderType::between(sender, lrh.dlid) {
        return Err(LinkError::HeaderType);
    }
    let back = Address {
        owes_becn: lrh.fecn,
        ..Address::new(own, sender, lrh.has_grh)
    };
    Ok((back, packet))
}

/// Checks the link layer. Returns its header, and the packet from its BTH through its padding.
fn check_link_layer(datagram: &[u8]) -> Result<(Lrh, &[u8]), LinkError> {
    let (found, packet) = datagram.split_first_chunk().ok_or(LinkError::Malformed)?;
    let header_type = header_type_of(found).ok_or(LinkError::Malformed)?;
    let lrh = Lrh::parse(header_type, packet).ok_or(LinkError::Malformed)?;
    if *found != preamble(header_type, lrh.has_grh) {
        return Err(LinkError::Malformed);
    }
    if lrh.packet_bytes != packet.len() {
        return Err(LinkError::Length);
    }
    // An LRH is longer than a trailer.
    let (covered, trailer) = datagram.split_at(datagram.len() - header_type.trailer_bytes());
    let (icrc, tail) = trailer.split_at(ICRC_BYTES);
    if icrc != crc(&[covered]) {
        return Err(LinkError::Icrc);
    }
    let (link, transport) = covered[PREAMBLE_BYTES..]
        .split_at_checked(header_type.link_bytes(lrh.has_grh))
        .filter(|(_, transport)| transport.len() > PAD_COUNT_OFFSET)
        .ok_or(LinkError::Malformed)?;
    if let [tail] = *tail
        && tail != TAIL_MARK | transport[PAD_COUNT_OFFSET] >> 4 & 7
    {
        return Err(LinkError::Tail);
    }
    if lrh.has_grh && !link.last_chunk().is_some_and(|grh| grh::fits(grh, &lrh)) {
        return Err(LinkError::Grh);
    }
    if !is_our_partition(lrh.partition) {
        return Err(LinkError::Partition);
    }
    Ok((lrh, transport))
}

/// What a 9B datagram would be on a real link, from its LRH through its ICRC. The packet is not
/// validated.
pub(crate) fn packet_9b(datagram: &[u8]) -> Option<&[u8]> {
    let (preamble, packet) = datagram.split_first_chunk()?;
    (header_type_of(preamble)? == HeaderType::Opa9B).then_some(packet)
}

/// A version, the L2 type, a spare byte, and where in the datagram the BTH starts. The last lets
/// the kernel steer a packet without reading its link header.
fn preamble(header_type: HeaderType, has_grh: bool) -> [u8; PREAMBLE_BYTES] {
    let bth = PREAMBLE_BYTES + header_type.link_bytes(has_grh);
    [PREAMBLE_VERSION, header_type as u8, 0, bth as u8]
}

fn header_type_of(preamble: &[u8; PREAMBLE_BYTES]) -> Option<HeaderType> {
    [HeaderType::Opa9B, HeaderType::Opa16B]
        .into_iter()
        .find(|&header_type| preamble.starts_with(&[PREAMBLE_VERSION, header_type as u8]))
}

fn crc(parts: &[&[u8]]) -> [u8; ICRC_BYTES] {
    // Making a hasher probes the processor; cloning one does not.
    static EMPTY: LazyLock<Hasher> = LazyLock::new(Hasher::new);
    let mut hasher = EMPTY.clone();
    parts.iter().for_each(|part| hasher.update(part));
    hasher.finalize().to_le_bytes()
}

/// The byte of a datagram that says where its BTH starts.
pub(crate) const BTH_POINTER_OFFSET: usize = 3;
/// IPv6 and UDP (48), the preamble, a 9B LRH with a GRH (48), a TID RDMA packet's headers (48)
/// and the ICRC.
pub(crate) const OVERHEAD_BYTES_MAX: usize = 48 + PREAMBLE_BYTES + 48 + 48 + ICRC_BYTES;
pub(crate) const TRAILER_BYTES_MAX: usize = 7 + HeaderType::Opa16B.trailer_bytes();

const PREAMBLE_BYTES: usize = 4;
const PREAMBLE_VERSION: u8 = 1;
const GRH_BYTES: usize = 40;
const ICRC_BYTES: usize = 4;
/// The byte of the BTH that holds the pad count.
const PAD_COUNT_OFFSET: usize = 1;
const TAIL_MARK: u8 = 0x40;
/// The only service channel on which the permissive LID is allowed.
const MANAGEMENT_CHANNEL: u8 = 15;
