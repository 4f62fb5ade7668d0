//! Two Linux kernels talking NFSv3 over Soft-iWARP, without CRCs.

use std::collections::BTreeSet;

use super::*;
use crate::iwarp::ddp::{DdpBuffer, Header};
use crate::iwarp::mpa::{Enhanced, FrameKind, MpaFrame};
use crate::iwarp::negotiation::Rtr;
use crate::iwarp::rdmap::{Msns, Opcode, ReadRequest};
use crate::pcap::ethernet_frames;

/// The MPA frame and the FPDUs that one end sent.
fn direction(kind: FrameKind) -> (MpaFrame, Vec<Vec<u8>>) {
    let mut wire = Vec::new();
    let mut first_sequence = None;
    for frame in ethernet_frames(include_bytes!(
        "../../../../../tests/captures/nfs3-siw.pcap"
    )) {
        let word = |offset: usize| u16::from_be_bytes([frame[offset], frame[offset + 1]]);
        let server_port_at = if kind == FrameKind::Request { 36 } else { 34 };
        if word(12) == 0x0800 && frame[23] == 6 && word(server_port_at) == 20049 {
            let payload = &frame[34 + usize::from(frame[46] >> 4) * 4..14 + usize::from(word(16))];
            let sequence = u32::from_be_bytes(*frame[38..].first_chunk().unwrap());
            // Retransmissions are left out.
            if !payload.is_empty()
                && sequence.wrapping_sub(*first_sequence.get_or_insert(sequence))
                    == wire.len() as u32
            {
                wire.extend(payload);
            }
        }
    }
    let (frame, rest) = wire.split_at(MpaFrame::len(kind, wire.first_chunk().unwrap()).unwrap());
    let parsed = MpaFrame::parse(kind, frame).unwrap();
    let fpdus = split(rest, || 1000);
    assert_eq!(parsed.to_bytes(), frame);
    assert_eq!(fpdus.concat(), rest);
    (parsed, fpdus)
}

#[test]
fn the_mpa_frames_are_read() {
    let request = direction(FrameKind::Request).0;
    let reply = direction(FrameKind::Reply).0;
    let expected = Enhanced {
        ird: 128,
        ord: 0,
        peer_to_peer: None,
    };
    assert_eq!(request.enhanced, Some(expected));
    assert_eq!(
        MpaParams::of_reply(&reply).0,
        MpaParams {
            ord: 0,
            rtr: Some(Rtr::Write),
            ..INITIATOR
        }
    );
    for frame in [request, reply] {
        assert!(frame.revision == 2 && !frame.wants_crc && !frame.wants_markers);
        assert!(frame.private_data.starts_with(&[0xF6, 0xAB, 0x0E, 0x18]));
    }
}

#[test]
fn every_segment_is_read_and_has_the_headers_that_we_would_send() {
    let mut opcodes = BTreeSet::new();
    let mut requested = Vec::new();
    let mut responded = Vec::new();
    for kind in [FrameKind::Request, FrameKind::Reply] {
        let mut msns = Msns::FIRST;
        let mut message_bytes = 0;
        for fpdu in direction(kind).1 {
            let segment = fpdu::parse(&fpdu).0;
            let (header, payload) = Header::parse(segment).unwrap();
            let opcode = Opcode::parse(header.control).unwrap();
            opcodes.insert(opcode as u8);
            let mut emitted = Vec::new();
            header.emit(&mut emitted);
            if opcode == Opcode::ReadRequest {
                let request = ReadRequest::parse(payload).unwrap();
                request.emit(&mut emitted);
                requested.push((request.sink.key, request.sink.len as usize));
            } else {
                emitted.extend(payload);
            }
            assert_eq!(emitted, segment);

            message_bytes += payload.len();
            if header.is_last {
                let len = std::mem::take(&mut message_bytes);
                match header.buffer {
                    DdpBuffer::Untagged { queue, msn, .. } => {
                        assert_eq!((Some(queue), msn), (opcode.queue(), msns.take(queue)));
                    }
                    DdpBuffer::Tagged { stag, .. } if opcode == Opcode::ReadResponse => {
                        responded.push((stag, len))
                    }
                    DdpBuffer::Tagged { .. } => {}
                }
            }
        }
    }
    assert_eq!(Vec::from_iter(opcodes), [0, 1, 2, 3, 4]);
    assert_eq!(requested, responded);
}
