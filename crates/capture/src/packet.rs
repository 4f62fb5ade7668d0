//! The pcap format, and the IP, UDP and TCP headers that a socket does not show.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use bytes::BufMut;
use flitfs_runtime::to_ipv6;

use super::erf;

pub(super) fn file_header(is_erf: bool) -> Vec<u8> {
    let mut out = Vec::new();
    out.put_u32_le(MAGIC);
    // Version 2.4, and two fields that are no longer used.
    out.put_u16_le(2);
    out.put_u16_le(4);
    out.put_u64_le(0);
    out.put_u32_le(SNAPSHOT_BYTES);
    out.put_u32_le(if is_erf { LINKTYPE_ERF } else { LINKTYPE_RAW });
    out
}

/// The pcap record of `packet`. `time` counts from the Unix epoch.
pub(super) fn record(time: Duration, packet: &[u8]) -> Vec<u8> {
    let len = packet.len() as u32;
    let header = [time.as_secs() as u32, time.subsec_micros(), len, len];
    [header.map(u32::to_le_bytes).as_flattened(), packet].concat()
}

pub(super) fn udp(
    source: SocketAddr,
    destination: SocketAddr,
    ip_id: u16,
    payload: &[u8],
) -> Vec<u8> {
    let mut header = ports(source, destination);
    header.put_u16((UDP_HEADER_BYTES + payload.len()) as u16);
    header.put_u16(0);
    ip([source.ip(), destination.ip()], ip_id, UDP, header, payload)
}

#[derive(Clone, Copy)]
pub(super) struct TcpHeader {
    pub(super) sequence: u32,
    pub(super) acknowledged: u32,
    pub(super) flags: u8,
}

pub(super) fn tcp(
    source: SocketAddr,
    destination: SocketAddr,
    tcp: TcpHeader,
    payload: &[u8],
) -> Vec<u8> {
    let mut header = ports(source, destination);
    header.put_u32(tcp.sequence);
    header.put_u32(tcp.acknowledged);
    header.put_slice(&[(TCP_HEADER_BYTES as u8 / 4) << 4, tcp.flags]);
    // The window, then the checksum and the urgent pointer.
    header.put_u16(u16::MAX);
    header.put_u32(0);
    ip([source.ip(), destination.ip()], 0, TCP, header, payload)
}

fn ports(source: SocketAddr, destination: SocketAddr) -> Vec<u8> {
    [source, destination]
        .map(|addr| addr.port().to_be_bytes())
        .concat()
}

struct Protocol {
    number: u8,
    checksum_offset: usize,
}

/// Fills in the checksum of `header`, and puts an IP header before it.
fn ip(
    ends: [IpAddr; 2],
    id: u16,
    protocol: Protocol,
    mut header: Vec<u8>,
    payload: &[u8],
) -> Vec<u8> {
    let len = (header.len() + payload.len()) as u16;
    let mut out = Vec::new();
    let addresses = if let [IpAddr::V4(source), IpAddr::V4(destination)] = ends {
        let addresses = [source.octets(), destination.octets()].concat();
        out.put_slice(&[0x45, 0]);
        out.put_u16(len.saturating_add(IPV4_HEADER_BYTES as u16));
        out.put_u16(id);
        out.put_u16(DONT_FRAGMENT);
        out.put_slice(&[HOP_LIMIT, protocol.number]);
        out.put_u16(checksum(&[&out, &addresses]));
        addresses
    } else {
        out.put_u32(6 << 28);
        out.put_u16(len);
        out.put_slice(&[protocol.number, HOP_LIMIT]);
        ends.map(|ip| to_ipv6(ip).octets()).concat()
    };
    let sum = checksum(&[
        &addresses,
        &[0, protocol.number],
        &len.to_be_bytes(),
        &header,
        payload,
    ]);
    // To UDP, zero would mean that there is no checksum (RFC 768).
    let sum = if sum == 0 && protocol.number == UDP.number {
        !0
    } else {
        sum
    };
    (&mut header[protocol.checksum_offset..]).put_u16(sum);
    [&out, &addresses, &header, payload].concat()
}

/// The Internet checksum (RFC 1071). Only the last part may have an odd length.
fn checksum(parts: &[&[u8]]) -> u16 {
    let mut sum = 0;
    for part in parts {
        let (words, odd) = part.as_chunks();
        sum += words
            .iter()
            .map(|&word| u64::from(u16::from_be_bytes(word)))
            .sum::<u64>();
        sum += odd.first().map_or(0, |&byte| u64::from(byte) << 8);
    }
    while sum > u16::MAX.into() {
        sum = (sum >> 16) + (sum & 0xFFFF);
    }
    !(sum as u16)
}

pub(super) const FIN: u8 = 0x01;
pub(super) const SYN: u8 = 0x02;
pub(super) const PUSH: u8 = 0x08;
pub(super) const ACK: u8 = 0x10;
pub(super) const TCP_PAYLOAD_BYTES_MAX: usize =
    erf::PACKET_BYTES_MAX - IPV6_HEADER_BYTES - TCP_HEADER_BYTES;

const MAGIC: u32 = 0xA1B2_C3D4;
const SNAPSHOT_BYTES: u32 = 1 << 18;
/// Each packet starts with its IPv4 or IPv6 header.
const LINKTYPE_RAW: u32 = 101;
/// Each packet starts with an ERF header, which says what follows.
const LINKTYPE_ERF: u32 = 197;

const TCP: Protocol = Protocol {
    number: 6,
    checksum_offset: 16,
};
const UDP: Protocol = Protocol {
    number: 17,
    checksum_offset: 6,
};
const IPV4_HEADER_BYTES: usize = 20;
const IPV6_HEADER_BYTES: usize = 40;
const TCP_HEADER_BYTES: usize = 20;
const UDP_HEADER_BYTES: usize = 8;
const DONT_FRAGMENT: u16 = 0x4000;
const HOP_LIMIT: u8 = 64;

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use pcap_file::pcap::PcapReader;

    use super::*;

    #[test]
    fn a_datagram_gets_the_headers_that_linux_gave_it() {
        let file = include_bytes!("../../../tests/captures/nfs3-rxe.pcap");
        let packets = PcapReader::new(&file[..]).unwrap().into_iter();
        let frame = packets
            .map(|packet| packet.unwrap().into_data())
            .find(|frame| frame[12..14] == [8, 0] && frame[36..38] == 4791_u16.to_be_bytes())
            .unwrap();
        let real = &frame[14..];
        let word = |offset: usize| u16::from_be_bytes([real[offset], real[offset + 1]]);
        let ip = |offset: usize| Ipv4Addr::from(*real[offset..].first_chunk::<4>().unwrap());
        let source = SocketAddr::from((ip(12), word(20)));
        let destination = SocketAddr::from((ip(16), word(22)));
        let ours = udp(source, destination, word(4), &real[28..]);
        // Linux leaves out the UDP checksum.
        assert_eq!((&ours[..26], &ours[28..]), (&real[..26], &real[28..]));
    }
}
