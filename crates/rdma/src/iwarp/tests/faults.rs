//! Each reason for a Terminate, and the bytes that it draws.

use super::*;
use crate::error::Status;
use crate::work::{Key, Memory};

/// A responder that exposes eight readable and eight writable bytes, with their STags in hex.
fn exposing() -> (Stream, String, String) {
    let mut b = stream(RESPONDER);
    let mut expose = |memory| format!("{:08x}", b.expose(memory).unwrap().key.0);
    let readable = expose(Memory::Readable(pattern(8)));
    let writable = expose(Memory::Writable(Pool::default().take(8)));
    (b, readable, writable)
}

/// Checks that all that `stream` sends is a Terminate, and returns its body.
fn terminate_from(stream: &mut Stream) -> Vec<u8> {
    let wire = output(stream);
    let header = hex("4147 00000000 00000002 00000001 00000000");
    unframe(&wire).strip_prefix(&*header).unwrap().to_vec()
}

const BASE: &str = "0000000100000000";
const READ: &str = "4141 00000000 00000001 00000001 00000000 00000009 0000000000000000";

#[test]
fn a_faulty_segment_is_quoted_in_a_terminate_that_names_the_fault() {
    use Status::{BadResponse, InvalidRequest as Invalid, LocalAccess as Access, ReceiveTooLong};
    let long = "00".repeat(4097);
    #[rustfmt::skip]
    let cases = [
        // The segment, in which R and W stand for STags; the code; how much is quoted.
        (format!("{READ} 00000001 00000000 {BASE}"), "0100", 46, Access),
        (format!("{READ} 00000009 R {BASE}"), "0101", 46, Access),
        (format!("{READ} 00000002 R ffffffffffffffff"), "0101", 46, Access),
        (format!("{READ} 00000001 W {BASE}"), "0102", 46, Access),
        ("4144 00000000 00000000 00000001 00000000".into(), "0109", 18, Access),
        ("4183 00000000 00000000 00000001 00000000".into(), "0205", 18, Invalid),
        ("4148 00000000 00000000 00000001 00000000".into(), "0206", 18, Invalid),
        ("4143 00000000 00000001 00000001 00000000".into(), "0206", 18, Invalid),
        ("4140 00000000 00000000 00000001 00000000".into(), "0206", 18, Invalid),
        (format!("c143 W {BASE}"), "0206", 14, Invalid),
        (READ.into(), "02ff", 18, Invalid),
        ("4143 00000000".into(), "02ff", 0, Invalid),
        (String::new(), "02ff", 0, Invalid),
        (format!("c140 00000000 {BASE} 00"), "1100", 14, Access),
        (format!("c140 R {BASE} 00"), "1100", 14, Access),
        (format!("c142 W {BASE} 00"), "1100", 14, BadResponse),
        ("c140 W 0000000100000008 00".into(), "1101", 14, Access),
        ("c140 W 00000000ffffffff 00".into(), "1101", 14, Access),
        (format!("c240 W {BASE} 00"), "1104", 14, Invalid),
        ("4143 00000000 00000003 00000001 00000000".into(), "1201", 18, Invalid),
        ("4143 00000000 00000000 00000002 00000000".into(), "1203", 18, Invalid),
        ("4143 00000000 00000000 00000001 00000004".into(), "1204", 18, Invalid),
        (format!("4143 00000000 00000000 00000001 00000000 {long}"), "1205", 18, ReceiveTooLong),
        ("4043 00000000 00000000 00000001 00000000".into(), "1206", 18, Invalid),
    ];
    for (text, code, quoted, status) in cases {
        let (mut b, readable, writable) = exposing();
        let segment = hex(&text.replace('R', &readable).replace('W', &writable));
        send(&mut b, "never sent");
        input(&mut b, &frame(&segment));
        let flags = match quoted {
            0 => "0000".to_owned(),
            46 => format!("e000 {:04x}", segment.len()),
            _ => format!("c000 {:04x}", segment.len()),
        };
        let expected = [&hex(code), &hex(&flags), &segment[..quoted]].concat();
        assert_eq!(terminate_from(&mut b), expected, "{text:.100}");
        assert_eq!(b.error(), Some(status), "{text:.100}");
        assert!(!b.has_completions());
    }
}

#[test]
fn a_damaged_fpdu_is_not_placed_and_nothing_after_it_is_delivered() {
    let (mut b, _, writable) = exposing();
    let mut wire = frame(&hex(&format!("c140 {writable} {BASE} ffffffff")));
    wire[17] ^= 1;
    wire.extend(frame(&hex("4143 00000000 00000000 00000001 00000000")));
    input(&mut b, &wire);
    assert_eq!(terminate_from(&mut b), hex("2002 0000"));
    assert_eq!(b.error(), Some(Status::BadCrc));
    let key = Key(u32::from_str_radix(&writable, 16).unwrap());
    b.post(Work::Revoke { id: 0, key });
    assert!(
        matches!(b.poll_completion(), Some(Completion::Revoked { buffer: Some(b), .. }) if b.is_empty())
    );
}

#[test]
fn one_read_more_than_the_ird_is_refused() {
    let (mut b, readable, _) = exposing();
    for msn in 1..=129 {
        assert_eq!(b.error(), None);
        let header = format!("4141 00000000 00000001 {msn:08x} 00000000");
        let request = format!("{header} 00000009 {BASE} 00000001 {readable} {BASE}");
        input(&mut b, &frame(&hex(&request)));
    }
    assert_eq!(terminate_from(&mut b)[..2], hex("1202"));
}

#[test]
fn a_region_revoked_under_a_read_is_not_sent() {
    let (mut b, readable, _) = exposing();
    input(
        &mut b,
        &frame(&hex(&format!("{READ} 00000008 {readable} {BASE}"))),
    );
    let key = Key(u32::from_str_radix(&readable, 16).unwrap());
    b.post(Work::Revoke { id: 0, key });
    assert_eq!(terminate_from(&mut b), hex("0100 0000"));
}

#[test]
fn a_response_must_be_exactly_what_was_asked_for() {
    for (response, code) in [
        ("c142 00000000 0000000000000002 aabbccdd", "1100"),
        ("c142 S 0000000000000000 aabbccdd", "1101"),
        ("c142 S 0000000000000002 aabbcc", "1101"),
        ("8142 S 0000000000000002 aabbccddee", "1101"),
        ("c140 S 0000000000000002 aabbccdd", "1100"),
    ] {
        let mut a = stream(INITIATOR);
        let from = stream(RESPONDER)
            .expose(Memory::Readable(pattern(4)))
            .unwrap();
        let into = Pool::default().take(8);
        let parts = vec![(2, from)];
        a.post(Work::Read { id: 1, into, parts });
        let sink = u32::from_be_bytes(*output(&mut a)[20..].first_chunk().unwrap());
        input(
            &mut a,
            &frame(&hex(&response.replace('S', &format!("{sink:08x}")))),
        );
        assert_eq!(terminate_from(&mut a)[..2], hex(code), "{response}");
        assert!(!a.has_completions());
    }
}

#[test]
fn a_read_to_a_peer_with_an_ird_of_zero_is_a_local_error() {
    let mut a = stream(MpaParams {
        ord: 0,
        ..INITIATOR
    });
    let into = Pool::default().take(0);
    let parts = Vec::new();
    a.post(Work::Read { id: 1, into, parts });
    assert_eq!(terminate_from(&mut a), hex("0000 0000"));
    assert_eq!(a.error(), Some(Status::ReadsNotOffered));
}

#[test]
fn a_terminate_ends_the_stream_and_is_not_answered() {
    for (body, status) in [
        ("1100 0000", Status::RemoteAccess),
        ("1205 0000", Status::RemoteInvalidRequest),
        ("2002 0000", Status::RemoteOperation),
        ("", Status::RemoteOperation),
    ] {
        let mut a = stream(INITIATOR);
        send(&mut a, "never sent");
        input(
            &mut a,
            &frame(&hex(&format!(
                "4147 00000000 00000002 00000001 00000000 {body}"
            ))),
        );
        assert_eq!((a.error(), output(&mut a)), (Some(status), Vec::new()));
    }
}

#[test]
fn a_solicited_send_is_a_send() {
    let (mut b, _, writable) = exposing();
    input(
        &mut b,
        &frame(&hex("4145 00000000 00000000 00000001 00000000 61")),
    );
    input(
        &mut b,
        &frame(&hex(&format!(
            "4146 {writable} 00000000 00000002 00000000 62"
        ))),
    );
    assert!(matches!(
        b.poll_completion(),
        Some(Completion::Received {
            invalidated: None,
            ..
        })
    ));
    assert!(matches!(
        b.poll_completion(),
        Some(Completion::Received {
            invalidated: Some(_),
            ..
        })
    ));
}

#[test]
fn a_mangled_segment_is_carried_out_or_terminates() {
    let mut rng = fastrand::Rng::with_seed(5);
    for _ in 0..3000 {
        let (mut b, readable, writable) = exposing();
        let valid = [
            format!("{READ} 00000008 {readable} {BASE}"),
            format!("c140 {writable} {BASE} 00112233"),
            format!("0144 {writable} 00000000 00000001 00000000 00112233"),
        ];
        let mut segment = hex(rng.choice(&valid).unwrap());
        let index = rng.usize(..segment.len());
        segment[index] = rng.u8(..);
        segment.truncate(rng.usize(..4 * segment.len()));
        input(&mut b, &frame(&segment));
        if b.error().is_some() && b.wants_to_send() {
            assert!(terminate_from(&mut b).len() >= 4);
        }
        input(&mut stream(INITIATOR), &output(&mut b));
    }
}
