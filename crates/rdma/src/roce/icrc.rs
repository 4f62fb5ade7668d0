//! The invariant CRC: a CRC-32 of the IP, UDP and transport headers and the payload, with the
//! fields that routers may change set to ones.
//!
//! It covers IPv4's identification field, which a UDP socket can neither set nor see. On sending,
//! Linux makes it predictable: an unconnected socket that forbids fragmentation numbers the
//! segments of each call from 0. On receiving, the CRC's linearity lets us recover the field. The
//! difference between the received CRC and ours is the difference between the two headers, shifted
//! through the rest of the packet; shifted back, it must lie wholly within that field. That spends
//! 16 of the 32 bits. IPv6 has no such field and keeps them all.

use std::net::IpAddr;
use std::sync::LazyLock;

use bytes::BufMut;
use crc32fast::Hasher;
use flitfs_runtime::to_ipv6;

use crate::addr::Path;
use crate::ib::packet::BTH_BYTES;

pub(crate) const BYTES: usize = 4;

/// The ICRC of a packet, given in parts from its BTH through its padding.
pub(crate) fn compute(path: &Path, ip_id: u16, parts: &[&[u8]]) -> u32 {
    let (bth, rest) = parts[0].split_at(BTH_BYTES);
    let len: usize = parts.iter().map(|part| part.len()).sum();
    let udp_len = (UDP_HEADER_BYTES + len + BYTES) as u16;
    let mut headers = [0; 8 + 40 + UDP_HEADER_BYTES + BTH_BYTES];
    let mut out = &mut headers[..];
    // These stand for InfiniBand's local route header.
    out.put_u64(!0);
    match (path.source.ip(), path.destination.ip()) {
        (IpAddr::V4(source), IpAddr::V4(destination)) => {
            out.put_slice(&[0x45, !0]);
            out.put_u16(udp_len.wrapping_add(IPV4_HEADER_BYTES as u16));
            out.put_u16(ip_id);
            out.put_u16(DONT_FRAGMENT);
            out.put_slice(&[!0, PROTOCOL_UDP, !0, !0]);
            out.put_slice(&source.octets());
            out.put_slice(&destination.octets());
        }
        (source, destination) => {
            out.put_u32(0x6FFF_FFFF);
            out.put_u16(udp_len);
            out.put_slice(&[PROTOCOL_UDP, !0]);
            out.put_slice(&to_ipv6(source).octets());
            out.put_slice(&to_ipv6(destination).octets());
        }
    }
    out.put_u16(path.source.port());
    out.put_u16(path.destination.port());
    out.put_u16(udp_len);
    out.put_u16(!0);
    out.put_slice(&bth[..4]);
    out.put_u8(!0);
    out.put_slice(&bth[5..]);
    let unused = out.len();

    // Making a hasher probes the processor; cloning one does not.
    static EMPTY: LazyLock<Hasher> = LazyLock::new(Hasher::new);
    let mut hasher = EMPTY.clone();
    hasher.update(&headers[..headers.len() - unused]);
    for part in [rest]
        .iter()
        .chain(&parts[1..])
        .filter(|part| !part.is_empty())
    {
        hasher.update(part);
    }
    hasher.finalize()
}

/// Whether `icrc` is right for `packet` under some IPv4 identification. The check is quicker if
/// that is `likely_id`.
pub(crate) fn verify(path: &Path, likely_id: u16, packet: &[u8], icrc: u32) -> bool {
    let difference = compute(path, likely_id, &[packet]) ^ icrc;
    // From the identification, 4 bytes into the IP header, to the end of the padding.
    let distance = IPV4_HEADER_BYTES - 4 + UDP_HEADER_BYTES + packet.len();
    difference == 0 || (path.source.is_ipv4() && shift_back(difference, distance) >> 16 == 0)
}

/// Undoes what `bytes` zero bytes do to a CRC register.
fn shift_back(register: u32, bytes: usize) -> u32 {
    let factors = BACK_BY_POWER_OF_TWO
        .iter()
        .enumerate()
        .filter(|(bit, _)| bytes >> bit & 1 == 1);
    factors.fold(register, |register, (_, &factor)| {
        multiply(register, factor)
    })
}

/// Entry `n` is x^(-8 × 2^n), modulo the CRC's polynomial.
const BACK_BY_POWER_OF_TWO: [u32; 17] = {
    // The polynomial is x × q + 1, so q is the inverse of x.
    let inverse = POLYNOMIAL << 1 | 1;
    let mut table = [square(square(square(inverse))); 17];
    let mut n = 1;
    while n < table.len() {
        table[n] = square(table[n - 1]);
        n += 1;
    }
    table
};

const fn square(a: u32) -> u32 {
    multiply(a, a)
}

/// Multiplies modulo the CRC's polynomial. The top bit is the coefficient of x^0.
const fn multiply(mut a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    while a != 0 {
        product ^= b * (a >> 31);
        b = (b >> 1) ^ (POLYNOMIAL * (b & 1));
        a <<= 1;
    }
    product
}

const POLYNOMIAL: u32 = 0xEDB8_8320;
const IPV4_HEADER_BYTES: usize = 20;
const UDP_HEADER_BYTES: usize = 8;
const DONT_FRAGMENT: u16 = 0x4000;
const PROTOCOL_UDP: u8 = 17;

#[cfg(test)]
mod tests {
    use super::*;

    fn path(source: &str, destination: &str) -> Path {
        Path {
            source: source.parse().unwrap(),
            destination: destination.parse().unwrap(),
        }
    }

    /// A congestion notification from a ConnectX-4 Lx, as published in Scapy's tests.
    #[test]
    fn agrees_with_a_hardware_adapter() {
        let path = path("10.0.17.1:0", "10.0.18.1:4791");
        let mut packet = [0; 28];
        packet[..8].copy_from_slice(&[0x81, 0, 0xFF, 0xFF, 0x40, 0, 0x01, 0x18]);
        let icrc = u32::from_le_bytes([0x82, 0xFD, 0x00, 0x2A]);
        assert_eq!(compute(&path, 0x718C, &[&packet]), icrc);
        assert!(verify(&path, 0, &packet, icrc));
    }

    #[test]
    fn any_identification_passes_and_damage_does_not() {
        let mut rng = fastrand::Rng::with_seed(2);
        for path in [
            path("10.0.0.1:50000", "10.0.0.2:4791"),
            path("[fd00::1]:50000", "[fd00::2]:4791"),
        ] {
            for _ in 0..200 {
                let mut packet = vec![0; rng.usize(BTH_BYTES..4200)];
                rng.fill(&mut packet);
                let icrc = compute(&path, rng.u16(..), &[&packet]);
                assert!(verify(&path, 0, &packet, icrc));
                assert!(!verify(&path.reversed(), 0, &packet, icrc));
                // Switches may set the congestion bits in byte 4.
                packet[4] ^= 0xC0;
                assert!(verify(&path, 0, &packet, icrc));
                let index = rng.usize(5..packet.len());
                packet[index] ^= 1 << rng.u8(..8);
                assert!(!verify(&path, 0, &packet, icrc));
            }
        }
    }
}
