//! FPDUs, markers, and how both lie in the TCP stream.

use super::*;
use crate::work::{Memory, Segment};

const MARKED: MpaParams = MpaParams {
    sends_markers: true,
    ..INITIATOR
};

#[test]
fn a_send_is_framed_with_padding_and_a_crc() {
    let wire = hex("0017 4143 00000000 00000000 00000001 00000000 68656c6c6f 000000 b990b10c");
    let mut a = stream(INITIATOR);
    let mut b = stream(RESPONDER);
    send(&mut a, "hello");
    assert_eq!(output(&mut a), wire);
    input(&mut b, &wire);
    assert_eq!(received(&mut b), ["hello"]);
}

#[test]
fn the_first_fpdu_is_that_of_rfc_5044_figure_5() {
    let mut a = stream(MARKED);
    send(&mut a, vec![0; 24]);
    let header = hex("00000000 002a 4143 00000000 00000000 00000001 00000000");
    assert_eq!(
        output(&mut a),
        [header, vec![0; 24], hex("52239983")].concat()
    );
}

#[test]
fn a_marker_inside_an_fpdu_is_that_of_rfc_5044_figure_6() {
    let mut a = stream(MARKED);
    send(&mut a, vec![0; 464]);
    send(&mut a, vec![0; 24]);
    let header = hex("002a 4143 00000000 00000000 00000002 00000000 00000014");
    assert_eq!(
        output(&mut a)[0x1EC..],
        [header, vec![0; 24], hex("84925898")].concat()
    );
}

#[test]
fn every_marker_points_to_its_fpdu_and_counts_in_its_crc() {
    let mut a = stream(MARKED);
    let mut b = stream(RESPONDER);
    let messages = Vec::from_iter((488..560).chain([0, 4096]).map(pattern));
    messages.iter().for_each(|data| send(&mut a, data.clone()));
    let mut position = 0;
    let mut places = [false; 3];
    let mut arrived = Vec::new();
    for fpdu in batches(&mut a, 1448).concat() {
        let (covered, crc) = fpdu.split_last_chunk().unwrap();
        assert_eq!(crc32c::crc32c(covered).to_le_bytes(), *crc);
        assert!(fpdu.len() <= 1448);
        let length_at = if position % 512 == 0 { 4 } else { 0 };
        let mut plain = Vec::new();
        for (at, word) in (0_usize..).step_by(4).zip(fpdu.as_chunks().0) {
            if (position + at) % 512 == 0 {
                assert_eq!(
                    u32::from_be_bytes(*word) as usize,
                    at.saturating_sub(length_at)
                );
                places[usize::from(at > 0) + usize::from(at == fpdu.len() - 8)] = true;
            } else {
                plain.extend(word);
            }
        }
        position += fpdu.len();
        input(&mut b, &frame(fpdu::parse(&plain).0));
        arrived.extend(received(&mut b));
    }
    assert_eq!(arrived, messages);
    assert_eq!(
        places, [true; 3],
        "before an FPDU, inside it, and before its CRC"
    );
}

#[test]
fn no_fpdu_crosses_the_end_of_a_tcp_segment() {
    for mss in [140, 536, 1448, 8948, 65_532] {
        let mut a = stream(INITIATOR);
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..50 {
            let to = Segment {
                len: u32::MAX,
                ..Segment::EMPTY
            };
            a.post(Work::Write {
                data: pattern(rng.usize(..70_000)),
                to,
            });
            send(&mut a, pattern(rng.usize(..2000)));
        }
        for batch in batches(&mut a, mss) {
            batch.iter().fold(0, |start, fpdu| {
                assert_eq!(start / mss, (start + fpdu.len() - 1) / mss);
                start + fpdu.len()
            });
        }
    }
}

#[test]
fn no_tcp_segment_ends_inside_a_trailer_whatever_the_mss() {
    let to = Segment {
        len: u32::MAX,
        ..Segment::EMPTY
    };
    let data = pattern(30_000);
    // 1398 goes with VXLAN's MTU of 1450.
    for mss in [141, 1397, 1398, 1399] {
        // After 20 full FPDUs, the cut has drifted as far as the trailer of a short one.
        let full = 20 * (mss / 4 * 4 - 20);
        for len in full..full + 60 {
            let mut a = stream(INITIATOR);
            let data = data.slice(..len);
            a.post(Work::Write { data, to });
            send(&mut a, "after");
            for batch in batches(&mut a, mss) {
                batch.iter().fold(0, |start, fpdu| {
                    let trailer = start + 2 + unframe(fpdu).len();
                    let end = start + fpdu.len();
                    assert_eq!(trailer / mss, (end - 1) / mss, "MSS {mss}, {len} bytes");
                    end
                });
            }
        }
    }
}

#[test]
fn no_segment_is_longer_than_mpa_allows() {
    for mss in [65_464, 65_483, 1 << 20] {
        let mut a = stream(INITIATOR);
        send(&mut a, pattern(200_000));
        let fpdus = batches(&mut a, mss).concat();
        let longest = fpdus.iter().map(|fpdu| unframe(fpdu).len()).max();
        assert_eq!(longest, Some(64_768));
    }
}

#[test]
fn messages_survive_any_segment_size_and_any_splitting() {
    let mut rng = fastrand::Rng::with_seed(4);
    for (mss, piece_max, len) in [
        (1, 1, 3001),
        (1398, 7, 9001),
        (9000, 5000, 700_001),
        (1 << 20, 1 << 19, 3 << 20),
    ] {
        let mut a = stream(INITIATOR);
        let mut b = stream(RESPONDER);
        let pool = Pool::default();
        let mut carry = |from: &mut Stream, to: &mut Stream| {
            let wire = batches(from, mss).concat().concat();
            for fpdu in split(&wire, || rng.usize(1..=piece_max)) {
                to.handle_fpdu(&fpdu);
            }
        };
        let to = b.expose(Memory::Writable(pool.take(len))).unwrap();
        let from = b.expose(Memory::Readable(pattern(len))).unwrap();
        a.post(Work::Write {
            data: pattern(len),
            to,
        });
        send(&mut a, pattern(4096));
        a.post(Work::Read {
            id: 5,
            into: pool.take(len),
            parts: vec![(0, from)],
        });
        carry(&mut a, &mut b);
        carry(&mut b, &mut a);

        assert_eq!(received(&mut b), [pattern(4096)]);
        b.post(Work::Revoke { id: 0, key: to.key });
        let written = b.poll_completion();
        assert!(
            matches!(written, Some(Completion::Revoked { buffer: Some(b), .. }) if *b == pattern(len))
        );
        assert!(matches!(
            a.poll_completion(),
            Some(Completion::Sent { id: 1 })
        ));
        let read = a.poll_completion();
        assert!(
            matches!(read, Some(Completion::Read { id: 5, buffer }) if *buffer == pattern(len))
        );
    }
}

#[test]
fn the_longest_fpdu_is_taken_wherever_it_starts() {
    let longest = frame(&pattern(65_535));
    let short = frame(&pattern(8182));
    for count in 0..30 {
        let mut fpdus = vec![short.clone(); count];
        fpdus.extend(vec![longest.clone(); 4]);
        assert!(split(&fpdus.concat(), || usize::MAX) == fpdus);
    }
}

#[test]
fn reads_keep_within_the_ord_and_hold_up_later_work() {
    let mut a = stream(INITIATOR);
    let mut b = stream(RESPONDER);
    let from = b.expose(Memory::Readable(pattern(1))).unwrap();
    let into = Pool::default().take(3);
    let parts = vec![(0, from), (1, from), (2, from)];
    a.post(Work::Read { id: 1, into, parts });
    send(&mut a, "after");
    let first = batches(&mut a, 1448).concat();
    assert_eq!(first.len(), INITIATOR.ord.into());
    input(&mut b, &first.concat());
    input(&mut a, &output(&mut b));
    input(&mut b, &output(&mut a));
    assert_eq!(received(&mut b), ["after"]);
}
