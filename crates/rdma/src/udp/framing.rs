//! What surrounds a transport packet in its datagram: all that an endpoint knows of its fabric.

use bytes::Bytes;

use crate::addr::Path;
use crate::config::Config;
use crate::ib::Mtu;
use crate::ib::packet::{Format, Packet};
use crate::roce::wire::WireError;
use crate::roce::{self, icrc};

/// What an endpoint's socket speaks.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Framing {
    Roce,
}

/// How packets to one peer are framed.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Link {
    Roce,
}

impl Framing {
    /// The server's UDP port.
    pub(super) fn udp_port(self, config: &Config) -> u16 {
        match self {
            Self::Roce => config.udp_port,
        }
    }

    /// The largest path MTU whose packets fit IP packets of `ip_bytes`.
    pub(super) fn mtu_within(self, ip_bytes: usize) -> Option<Mtu> {
        match self {
            Self::Roce => Mtu::within(ip_bytes.saturating_sub(roce::OVERHEAD_BYTES_MAX)),
        }
    }

    /// The link to a server that has not answered yet.
    pub(super) fn first_link(self) -> Link {
        match self {
            Self::Roce => Link::Roce,
        }
    }

    /// A datagram's packet, and the link back to its sender. `segment` is the datagram's place
    /// among those that arrived as one.
    pub(super) fn parse<'a>(
        self,
        path: &Path,
        segment: u16,
        datagram: &'a [u8],
    ) -> Result<(Link, Packet<&'a [u8]>), WireError> {
        match self {
            Self::Roce => Ok((Link::Roce, roce::parse(path, segment, datagram)?)),
        }
    }
}

impl Link {
    /// Writes what precedes the payload. Returns the length of what follows it.
    pub(super) fn emit_headers(self, packet: &Packet<Bytes>, out: &mut Vec<u8>) -> usize {
        match self {
            Self::Roce => {
                packet.emit_headers(Format::Roce, out);
                packet.padding(Format::Roce).len() + icrc::BYTES
            }
        }
    }

    /// Fills in `trailer`, which is zeroed and as long as `emit_headers` said. `segment` is the
    /// datagram's place among those that leave as one.
    pub(super) fn seal(self, path: &Path, segment: u16, parts: [&[u8]; 2], trailer: &mut [u8]) {
        let [headers, payload] = parts;
        match self {
            Self::Roce => {
                let (padding, icrc) = trailer.split_at_mut(trailer.len() - icrc::BYTES);
                let value = icrc::compute(path, segment, &[headers, payload, padding]);
                icrc.copy_from_slice(&value.to_le_bytes());
            }
        }
    }
}

pub(super) const TRAILER_BYTES_MAX: usize = 3 + icrc::BYTES;
