//! What surrounds a transport packet in its datagram: all that an endpoint knows of its fabric.

use std::fmt;
use std::net::SocketAddr;

use bytes::Bytes;
use flitfs_capture as capture;

use crate::addr::Path;
use crate::config::Config;
use crate::error::Error;
use crate::ib::Mtu;
use crate::ib::packet::{Format, Packet};
use crate::lid::Lid;
use crate::opa;
use crate::roce::wire::WireError;
use crate::roce::{self, icrc};

/// The fabric whose packets an endpoint's socket carries.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Framing {
    Roce,
    /// Omni-Path, as the port with this LID.
    Opa(Lid),
}

/// The link-level addressing of packets to one peer. RoCE needs none beside IP and UDP.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum LinkAddress {
    Roce,
    Opa(opa::Address),
}

/// Why a datagram is not a packet.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
pub(super) enum FramingError {
    #[error(transparent)]
    Roce(#[from] WireError),
    #[error(transparent)]
    Opa(#[from] opa::LinkError),
}

impl Framing {
    /// The server's UDP port.
    pub(super) fn udp_port(self, config: &Config) -> u16 {
        match self {
            Self::Roce => config.udp_port,
            Self::Opa(_) => config.opa.udp_port,
        }
    }

    /// Whether a peer may be other than flitfs, and so answer only to the standard port.
    pub(super) fn is_standard(self) -> bool {
        self == Self::Roce
    }

    /// The largest path MTU whose packets fit IP packets of `ip_bytes`.
    pub(super) fn mtu_within(self, ip_bytes: usize) -> Option<Mtu> {
        match self {
            Self::Roce => Mtu::within(ip_bytes.saturating_sub(roce::OVERHEAD_BYTES_MAX)),
            Self::Opa(_) => Mtu::within_opa(ip_bytes.saturating_sub(opa::OVERHEAD_BYTES_MAX)),
        }
    }

    /// The byte of a datagram that says where its BTH starts; none if that is at its start.
    pub(super) fn bth_pointer(self) -> Option<usize> {
        match self {
            Self::Roce => None,
            Self::Opa(_) => Some(opa::BTH_POINTER_OFFSET),
        }
    }

    /// The link address of a server that has not answered yet.
    pub(super) fn initial_link_address(self, config: &Config) -> LinkAddress {
        match self {
            Self::Roce => LinkAddress::Roce,
            Self::Opa(lid) => {
                LinkAddress::Opa(opa::Address::permissive(lid, config.opa.global_route))
            }
        }
    }

    /// A datagram's packet, and the link address for a reply. `batch_index` is the datagram's
    /// position in its GRO batch.
    pub(super) fn parse<'a>(
        self,
        path: &Path,
        batch_index: u16,
        datagram: &'a [u8],
    ) -> Result<(LinkAddress, Packet<&'a [u8]>), FramingError> {
        match self {
            Self::Roce => Ok((LinkAddress::Roce, roce::parse(path, batch_index, datagram)?)),
            Self::Opa(lid) => {
                let (back, packet) = opa::parse(lid, datagram)?;
                Ok((LinkAddress::Opa(back), packet))
            }
        }
    }

    /// Records a datagram, if a capture is under way.
    pub(super) fn capture(self, path: &Path, batch_index: u16, datagram: &[u8]) {
        if !capture::is_on() {
            return;
        }
        let packet_9b = match self {
            Self::Roce => None,
            Self::Opa(_) => opa::packet_9b(datagram),
        };
        match packet_9b.filter(|_| capture::is_erf()) {
            Some(packet) => capture::record_9b(packet),
            None => capture::record_udp(path.source, path.destination, batch_index, datagram),
        }
    }

    /// The error for a listener whose UDP address is in use.
    pub(super) fn port_taken(self, addr: SocketAddr) -> Error {
        match self {
            Self::Roce => Error::UdpPortTaken { addr },
            Self::Opa(_) => Error::OpaPortTaken { addr },
        }
    }
}

impl LinkAddress {
    pub(super) fn format(self) -> Format {
        match self {
            Self::Roce => Format::Roce,
            Self::Opa(address) => address.format(),
        }
    }

    /// Whether a packet whose reply address is `sender` is from this peer. If so, any congestion
    /// that it reports is noted.
    pub(super) fn accept_from(&mut self, sender: Self) -> bool {
        match (self, sender) {
            (Self::Opa(address), Self::Opa(sender)) => address.accept_from(sender),
            _ => true,
        }
    }

    /// Writes what precedes the payload. Returns the length of what follows it.
    pub(super) fn emit_headers(&mut self, packet: &Packet<Bytes>, out: &mut Vec<u8>) -> usize {
        match self {
            Self::Roce => {
                packet.emit_headers(Format::Roce, out);
                packet.padding(Format::Roce).len() + icrc::BYTES
            }
            Self::Opa(address) => address.emit_headers(packet, out),
        }
    }

    /// Fills in `trailer`, which is zeroed and as long as `emit_headers` said. `batch_index` is the
    /// datagram's position in its GSO batch.
    pub(super) fn seal(self, path: &Path, batch_index: u16, parts: [&[u8]; 2], trailer: &mut [u8]) {
        let [headers, payload] = parts;
        match self {
            Self::Roce => {
                let (padding, icrc) = trailer.split_at_mut(trailer.len() - icrc::BYTES);
                let value = icrc::compute(path, batch_index, &[headers, payload, padding]);
                icrc.copy_from_slice(&value.to_le_bytes());
            }
            Self::Opa(address) => address.seal(headers, payload, trailer),
        }
    }

    /// The error for a request to a UDP address where nothing listens.
    pub(super) fn refused(self, addr: SocketAddr) -> Error {
        match self {
            Self::Roce => Error::Refused { addr },
            Self::Opa(_) => Error::OpaRefused { addr },
        }
    }
}

impl fmt::Display for LinkAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Roce => f.write_str("RoCE"),
            Self::Opa(address) => write!(f, "Omni-Path ({address})"),
        }
    }
}

/// The longest trailer is Omni-Path's.
pub(super) const TRAILER_BYTES_MAX: usize = opa::TRAILER_BYTES_MAX;
