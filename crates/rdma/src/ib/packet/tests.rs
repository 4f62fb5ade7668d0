use super::*;

#[rustfmt::skip]
    const WRITE_ONLY: [u8; 36] = [
        0x0A, 0x30, 0xFF, 0xFF, 0, 0x12, 0x34, 0x56, 0x80, 0xAB, 0xCD, 0xEF,
        0, 0, 0, 1, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0, 5,
        b'h', b'e', b'l', b'l', b'o', 0, 0, 0,
    ];

#[test]
fn a_padded_write_has_these_bytes() {
    let target = Segment {
        key: Key(3),
        len: 5,
        addr: 0x1_0000_0002,
    };
    let operation = Operation::Write(Position::Only, Some(target), None);
    let packet = Packet {
        ack_request: true,
        ..Packet::new(
            Qpn::new(0x12_3456),
            Psn::new(0xAB_CDEF),
            operation,
            &b"hello"[..],
        )
    };
    let mut bytes = Vec::new();
    packet.emit(Format::Roce, &mut bytes);
    assert_eq!(bytes, WRITE_ONLY);
    assert_eq!(Packet::parse(&WRITE_ONLY, Format::Roce), Some(packet));
}

#[test]
fn short_headers_and_foreign_versions_and_partitions_are_refused() {
    for len in 0..31 {
        assert_eq!(
            Packet::parse(&WRITE_ONLY[..len], Format::Roce),
            None,
            "{len} bytes"
        );
    }
    for (index, byte) in [
        (0, 0x81),
        (0, 0x2C),
        (0, 0x37),
        (0, 0xE0),
        (1, 0x31),
        (3, 0x01),
    ] {
        let mut bytes = WRITE_ONLY;
        bytes[index] = byte;
        assert_eq!(Packet::parse(&bytes, Format::Roce), None);
    }
}

#[test]
fn whatever_parses_is_emitted_with_the_same_meaning() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (format, count) in [
        (Format::Roce, 37),
        (Format::Opa9B, 45),
        (Format::Opa16B, 37),
    ] {
        let mut opcodes = std::collections::BTreeSet::new();
        for _ in 0..30_000 {
            let mut bytes = vec![rng.u8(..), rng.u8(..) & 0xF0, 0xFF, 0xFF];
            bytes.extend((0..rng.usize(..80)).map(|_| rng.u8(..)));
            if let Some(packet) = Packet::parse(&bytes, format) {
                let mut again = Vec::new();
                packet.emit(format, &mut again);
                assert_eq!(Packet::parse(&again, format), Some(packet));
                assert_eq!(again[0], bytes[0]);
                let unpadded = packet.header_bytes() + packet.payload.len();
                assert_eq!(again.len(), unpadded + packet.padding(format).len());
                opcodes.insert(bytes[0]);
            }
        }
        assert_eq!(opcodes.len(), count, "{format:?}");
    }
}

#[test]
fn a_16b_packet_is_padded_to_whole_flits_even_when_full() {
    let pad = |operation, len| {
        Packet::new(Qpn::new(2), Psn::new(0), operation, vec![0; len])
            .padding(Format::Opa16B)
            .len()
    };
    assert_eq!(pad(Operation::Send(Position::Only, None), 5), 2);
    assert_eq!(pad(Operation::Send(Position::Middle, None), 4096), 7);
    assert_eq!(
        pad(
            Operation::Write(Position::First, Some(Segment::EMPTY), None),
            8192
        ),
        7
    );
    assert_eq!(
        pad(
            Operation::Send(Position::Last, Some(SendExtension::Immediate(0))),
            8192
        ),
        3
    );
}

#[test]
fn tid_headers_have_their_fields_at_hfi1s_offsets() {
    let aeth = Aeth {
        syndrome: Syndrome::SequenceError,
        msn: 7,
    };
    let psn = Psn::wide(0x7123_4567);
    let qp = Qpn::new(0x80_1800);
    let start = FlowStart { qp, psn };
    let reth = Segment {
        key: Key(3),
        len: 4,
        addr: 0x1_0000_0002,
    };
    let ack = TidKind::Ack {
        aeth,
        last_good: Psn::wide(9),
        segment: psn,
        flow_qp: qp,
    };
    // The offset is in units of 64 bytes for data, and else of 4.
    let fine = [0x00, 0x08];
    let coarse = [0x80, 0x80];
    for (kind, opcode, offset, words) in [
        (TidKind::WriteRequest(reth), 0xE0, fine, [1, 2, 3, 4, 0, 0]),
        (
            TidKind::WriteResponse(aeth, start),
            0xE1,
            fine,
            [0x6000_0007, 0, 0, 0, 0x7123_4567, 0x80_1800],
        ),
        (TidKind::WriteData { is_last: false }, 0xE2, coarse, [0; 6]),
        (TidKind::WriteData { is_last: true }, 0xE3, coarse, [0; 6]),
        (
            TidKind::ReadRequest(reth, start),
            0xE4,
            fine,
            [1, 2, 3, 4, 0x7123_4567, 0x80_1800],
        ),
        (
            TidKind::ReadResponse(aeth, psn),
            0xE5,
            coarse,
            [0x6000_0007, 0, 0, 0, 0, 0x7123_4567],
        ),
        (TidKind::Resync, 0xE6, fine, [0; 6]),
        (
            ack,
            0xE7,
            fine,
            [0x6000_0007, 0, 0, 9, 0x7123_4567, 0x80_1800],
        ),
    ] {
        let kdeth = Kdeth {
            tid: 0x805,
            offset: 8192,
            suppress: true,
            job_key: 32,
        };
        let operation = Operation::Tid(Tid { qp, kdeth, kind });
        let packet = Packet::new(Qpn::new(0xAB_CDEF), Psn::wide(5), operation, &[][..]);
        let mut expected = vec![opcode, 0, 0xFF, 0xFF, 0, 0x80, 0x18, 0, 0, 0, 0, 5];
        expected.extend([offset[0], offset[1], 0x05, 0x68, 32, 0, 0, 0]);
        expected.extend(
            words
                .into_iter()
                .chain([0xAB_CDEF])
                .flat_map(u32::to_be_bytes),
        );
        let mut bytes = Vec::new();
        packet.emit(Format::Opa9B, &mut bytes);
        assert_eq!(bytes, expected);
        assert_eq!(Packet::parse(&bytes, Format::Opa9B), Some(packet));
    }
}

#[test]
fn timer_and_credit_codes_follow_the_tables() {
    let micros = |code| RnrTimer(code).duration().as_micros();
    assert_eq!(
        [0, 1, 5, 16, 25, 31].map(micros),
        [655_360, 10, 60, 2560, 61_440, 491_520]
    );
    let rounded = |count| Credits::within(count).count().unwrap();
    assert_eq!(
        [0, 1, 5, 13, 100, 1 << 20].map(rounded),
        [0, 1, 4, 12, 96, 32_768]
    );
}
