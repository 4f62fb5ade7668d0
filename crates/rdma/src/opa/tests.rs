use super::*;
use crate::ib::packet::{Aeth, Credits, Position, Service, Syndrome};
use crate::ib::{Psn, Qpn};
use crate::work::{Key, Segment};

const PLAIN: [u32; 2] = [1, 2];
const EXTENDED: [u32; 2] = [0x12_3456, 0xAB_CDEF];
const SEND_ONLY: Operation = Operation::Send(Position::Only, None);

fn lid(number: u32) -> Lid {
    Lid::new(number).unwrap()
}

fn address([local, remote]: [u32; 2], is_global: bool) -> Address {
    Address::new(lid(local), lid(remote), is_global)
}

fn packet(operation: Operation, payload: &[u8]) -> Packet<&[u8]> {
    let psn = Psn::new(0xFF_FFFF).widened() + 0x7000_0001;
    Packet::new(Qpn::new(0x11_2233), psn, operation, payload)
}

fn hello(lids: [u32; 2], is_global: bool) -> Vec<u8> {
    address(lids, is_global).frame(&packet(SEND_ONLY, b"hello"))
}

fn write(position: Position) -> Operation {
    let target = Segment {
        key: Key(1),
        len: 1 << 20,
        addr: 0,
    };
    Operation::Write(position, position.starts().then_some(target), None)
}

/// `datagram` with some bits of its packet flipped, under an ICRC that is right.
fn altered(mut datagram: Vec<u8>, offset: usize, bits: u8) -> Vec<u8> {
    let header_type = header_type_of(datagram.first_chunk().unwrap()).unwrap();
    datagram[PREAMBLE_BYTES + offset] ^= bits;
    let end = datagram.len() - header_type.trailer_bytes();
    let icrc = crc(&[&datagram[..end]]);
    datagram[end..][..ICRC_BYTES].copy_from_slice(&icrc);
    datagram
}

fn link_error(own: u32, datagram: &[u8]) -> Option<LinkError> {
    parse(lid(own), datagram).err()
}

#[test]
fn link_headers_have_these_bytes() {
    let short = Lrh {
        header_type: HeaderType::Opa9B,
        slid: 1,
        dlid: Dlid(2),
        service_channel: 3,
        service_level: 1,
        has_grh: false,
        packet_bytes: 32,
        partition: 0x8001,
        fecn: false,
        becn: false,
    };
    let long = Lrh {
        header_type: HeaderType::Opa16B,
        slid: 0x12_3456,
        dlid: Dlid(0xAB_CDEF),
        service_level: 0,
        packet_bytes: 40,
        ..short
    };
    #[rustfmt::skip]
    let examples: [(_, &[u8]); 2] = [
        (short, &[0x30, 0x12, 0x00, 0x02, 0x00, 0x08, 0x00, 0x01]),
        (long, &[0x56, 0x34, 0x52, 0x00, 0xEF, 0xCD, 0x3B, 0x40,
                 0x09, 0xA1, 0x01, 0x80, 0x00, 0x00, 0x00, 0x00]),
    ];
    for (lrh, expected) in examples {
        let mut bytes = Vec::new();
        lrh.emit(&mut bytes);
        assert_eq!(bytes, expected);
        bytes.extend([0x04, 0, 0x80, 0x01, 0]);
        assert_eq!(Lrh::parse(lrh.header_type, &bytes), Some(lrh));
    }
}

/// The ICRCs are zlib's.
#[test]
fn datagrams_have_these_bytes() {
    #[rustfmt::skip]
    assert_eq!(hello(PLAIN, false), [
        1, 3, 0, 12,
        0x00, 0x02, 0x00, 0x02, 0x00, 0x08, 0x00, 0x01,
        0x04, 0x30, 0xFF, 0xFF, 0x00, 0x11, 0x22, 0x33, 0x71, 0x00, 0x00, 0x00,
        b'h', b'e', b'l', b'l', b'o', 0, 0, 0,
        0x14, 0x86, 0x44, 0x6C,
    ]);
    #[rustfmt::skip]
    assert_eq!(hello(EXTENDED, false), [
        1, 2, 0, 20,
        0x56, 0x34, 0x52, 0x00, 0xEF, 0xCD, 0x0B, 0x40, 0x09, 0xA1, 0xFF, 0xFF, 0, 0, 0, 0,
        0x04, 0x20, 0xFF, 0xFF, 0x00, 0x11, 0x22, 0x33, 0x71, 0x00, 0x00, 0x00,
        b'h', b'e', b'l', b'l', b'o', 0, 0,
        0xA0, 0x5C, 0xCF, 0x02, 0x42,
    ]);
}

#[test]
fn packets_have_these_sizes() {
    let ack = Operation::Acknowledge(Aeth {
        syndrome: Syndrome::Ack(Credits::NONE),
        msn: 0,
    });
    let middle = Operation::Send(Position::Middle, None);
    // Headers, trailer, the length field and the pad count: for 9B, then for 16B.
    #[rustfmt::skip]
    let examples = [
        (SEND_ONLY, 5, [20, 7, 8, 3], [28, 7, 5, 2]),
        (middle, 4096, [20, 4, 1030, 0], [28, 12, 517, 7]),
        (write(Position::First), 8192, [36, 4, 2058, 0], [44, 12, 1031, 7]),
        (ack, 0, [24, 4, 7, 0], [32, 8, 5, 3]),
    ];
    for (operation, len, short, long) in examples {
        let payload = vec![7; len];
        let measure = |lids| {
            let mut out = Vec::new();
            let trailer = address(lids, false).emit_headers(&packet(operation, &payload), &mut out);
            let bytes = Vec::from_iter(out[PREAMBLE_BYTES..].iter().map(|&b| usize::from(b)));
            let (length, pad) = match lids {
                PLAIN => (bytes[4] << 8 | bytes[5], bytes[9] >> 4),
                _ => (bytes[3] << 4 | bytes[2] >> 4, bytes[17] >> 4),
            };
            [bytes.len(), trailer, length, pad]
        };
        assert_eq!([PLAIN, EXTENDED].map(measure), [short, long]);
    }
}

#[test]
fn every_kind_of_packet_comes_back_with_exactly_its_payload() {
    use Position::{First, Last, Middle, Only};
    let data = Vec::from_iter((0..8192).map(|n| n as u8 | 1));
    let operations = [First, Middle, Last, Only].map(|at| [Operation::Send(at, None), write(at)]);
    for (lids, is_global) in [(PLAIN, false), (PLAIN, true), (EXTENDED, false)] {
        for &operation in operations.as_flattened() {
            for len in (0..=8).chain(8184..=8192) {
                for service in [Service::Reliable, Service::Unreliable] {
                    let sent = Packet {
                        service,
                        ..packet(operation, &data[..len])
                    };
                    let datagram = address(lids, is_global).frame(&sent);
                    let back = address([lids[1], lids[0]], is_global);
                    assert_eq!(parse(lid(lids[1]), &datagram), Ok((back, sent)));
                }
            }
        }
    }
}

#[test]
fn an_extended_lid_at_either_end_means_16b() {
    let format = |lids| address(lids, false).format();
    assert_eq!(format([0xBFFF, 0xBFFF]), Format::Opa9B);
    for lids in [[0xC000, 1], [1, 0xC000], [0xFFFF, 0xEF_FFFF]] {
        assert_eq!(format(lids), Format::Opa16B);
        assert_eq!(link_error(lids[1], &hello(lids, false)), None);
    }
}

#[test]
fn lids_are_decimal_or_hexadecimal_and_never_zero_or_multicast() {
    let read = |text: &str| text.parse().ok().map(Lid::get);
    assert_eq!(
        ["1", "49152", "0xC000", "0xefffff"].map(read),
        [1, 0xC000, 0xC000, 0xEF_FFFF].map(Some)
    );
    assert_eq!(
        ["0", "0xf00000", "", "0x", "-1", "c000"].map(read),
        [None; 6]
    );
    assert_eq!(read(&lid(0xC001).to_string()), Some(0xC001));
}

#[test]
fn a_global_address_gives_9b_a_grh_always_and_16b_only_for_multicast() {
    let group = Dlid::from_9b(0xC001);
    assert_eq!((group, group.to_9b()), (Dlid(0xF0_0001), 0xC001));
    for (local, remote, grh_bytes) in [
        (1, Dlid(2), 40),
        (1, group, 40),
        (0xC000, Dlid(2), 0),
        (0xC000, Dlid::PERMISSIVE, 0),
        (0xC000, group, 40),
    ] {
        let [plain, global] = [false, true].map(|is_global| {
            Address::new(lid(local), remote, is_global).frame(&packet(SEND_ONLY, b"hello"))
        });
        assert_eq!(global.len() - plain.len(), grh_bytes);
        assert_eq!(check_link_layer(&global).unwrap().0.has_grh, grh_bytes > 0);
    }
    #[rustfmt::skip]
    assert_eq!(hello(PLAIN, true)[PREAMBLE_BYTES..][..48], [
        0x00, 0x03, 0x00, 0x02, 0x00, 18, 0x00, 0x01,
        0x60, 0, 0, 0, 0, 24, 0x1B, 64,
        0xFE, 0x80, 0, 0, 0, 0, 0, 0, 0x00, 0x06, 0x6A, 0, 0, 0, 0, 1,
        0xFE, 0x80, 0, 0, 0, 0, 0, 0, 0x00, 0x06, 0x6A, 0, 0, 0, 0, 2,
    ]);
}

#[test]
fn a_connection_accepts_only_its_peers_lid_and_on_9b_requires_its_grh() {
    let accepts = |ours, is_global, theirs: [u32; 2], has_grh| {
        let (sender, _) = parse(lid(theirs[1]), &hello(theirs, has_grh)).unwrap();
        address(ours, is_global).accept_from(sender)
    };
    assert!(accepts([2, 1], false, [1, 2], false));
    assert!(!accepts([2, 1], false, [3, 2], false));
    assert!(accepts([2, 1], false, [1, 2], true));
    assert!(accepts([2, 1], true, [1, 2], true));
    assert!(!accepts([2, 1], true, [1, 2], false));
    assert!(accepts([2, 0xC000], true, [0xC000, 2], false));
}

#[test]
fn fecn_is_answered_with_one_becn() {
    // The byte and bit of FECN, then of BECN: in 9B's BTH, and in 16B's LRH.
    for (lids, fecn, becn) in [
        (PLAIN, (12, 0x80), (12, 0x40)),
        (EXTENDED, (7, 0x10), (3, 0x80)),
    ] {
        let marked = altered(hello(lids, false), fecn.0, fecn.1);
        let mut back = address([lids[1], lids[0]], false);
        assert!(back.accept_from(parse(lid(lids[1]), &marked).unwrap().0));
        let [mut first, second] = [(); 2].map(|()| {
            let mut headers = Vec::new();
            back.emit_headers(&packet(SEND_ONLY, b""), &mut headers);
            headers.split_off(PREAMBLE_BYTES)
        });
        assert_eq!(first[becn.0] & becn.1, becn.1);
        first[becn.0] ^= becn.1;
        assert_eq!(first, second);
    }
}

#[test]
fn only_management_on_its_own_channel_may_name_the_permissive_lid() {
    for (local, channel_offset) in [(2, 0), (0xC000, 6)] {
        let frame =
            |operation| Address::permissive(lid(local), false).frame(&packet(operation, b""));
        let request = frame(Operation::Management);
        for own in [1, 0xD000] {
            assert_eq!(
                parse(lid(own), &request).unwrap().0,
                address([own, local], false)
            );
        }
        assert_eq!(link_error(1, &frame(SEND_ONLY)), Some(LinkError::Dlid));
        assert_eq!(
            link_error(1, &altered(request, channel_offset, 0x10)),
            Some(LinkError::Dlid)
        );
    }
}

#[test]
fn each_wrong_link_field_gives_its_own_error() {
    for (lids, is_global, offset, bits, expected) in [
        (PLAIN, false, 0, 0x01, Some(LinkError::Malformed)),
        (PLAIN, false, 3, 0x01, Some(LinkError::Dlid)),
        (PLAIN, false, 5, 0x01, Some(LinkError::Length)),
        (PLAIN, false, 7, 0x01, Some(LinkError::Slid)),
        (PLAIN, false, 6, 0xC0, Some(LinkError::Slid)),
        (PLAIN, false, 11, 0x01, Some(LinkError::Partition)),
        (PLAIN, true, 13, 0x04, Some(LinkError::Grh)),
        (PLAIN, true, 47, 0x01, Some(LinkError::Grh)),
        (PLAIN, true, 15, 0x01, None),
        (EXTENDED, false, 2, 0x10, Some(LinkError::Length)),
        (EXTENDED, false, 7, 0x20, Some(LinkError::Malformed)),
        (EXTENDED, false, 8, 0x01, Some(LinkError::Malformed)),
        (EXTENDED, false, 9, 0x50, Some(LinkError::Dlid)),
        (EXTENDED, false, 10, 0x01, Some(LinkError::Partition)),
        // The BTH's copy of the P_Key is not read.
        (EXTENDED, false, 19, 0x01, None),
        (EXTENDED, false, 17, 0x10, Some(LinkError::Tail)),
        (EXTENDED, false, 39, 0x40, Some(LinkError::Tail)),
        ([0xC001, 2], false, 1, 0xC0, Some(LinkError::HeaderType)),
    ] {
        let datagram = altered(hello(lids, is_global), offset, bits);
        assert_eq!(
            link_error(lids[1], &datagram),
            expected,
            "{lids:?} at {offset}"
        );
    }
}

#[test]
fn no_damaged_or_shortened_datagram_passes() {
    for (lids, is_global) in [(PLAIN, false), (PLAIN, true), (EXTENDED, false)] {
        let datagram = hello(lids, is_global);
        for index in 0..datagram.len() {
            assert!(link_error(lids[1], &datagram[..index]).is_some());
            for bit in 0..8 {
                let mut damaged = datagram.clone();
                damaged[index] ^= 1 << bit;
                assert!(
                    link_error(lids[1], &damaged).is_some(),
                    "byte {index}, bit {bit}"
                );
            }
        }
    }
}
