//! The codec against literal bytes.

use bytes::Bytes;
use flitfs_xdr::{Bulk, Decode, Decoder, Encode, Error, List, Part};

#[derive(Debug, Decode, Encode, PartialEq)]
struct Record<'a, T> {
    name: &'a [u8],
    shape: Shape,
    tag: [u8; 2],
    next: Option<T>,
}

#[derive(Debug, Decode, Encode, PartialEq)]
#[repr(u32)]
enum Shape {
    Point = 0,
    Line(i64) = 7,
}

#[derive(Debug, Decode, Encode, PartialEq)]
struct Two(Bulk, Bulk, u32);

fn two() -> Two {
    Two(Bytes::from("abcde").into(), Bytes::from("f").into(), 9)
}

const RECORD: &[u8] = b"\0\0\0\x01x\0\0\0\
    \0\0\0\x07\xff\xff\xff\xff\xff\xff\xff\xfe\
    ab\0\0\
    \0\0\0\x01\0\0\0\x01\0\0\0\x05\0\0\0\0";

#[test]
fn derived_types_have_the_wire_form_of_the_rfc() {
    let record = Record {
        name: b"x",
        shape: Shape::Line(-2),
        tag: *b"ab",
        next: Some(List(vec![5u32])),
    };
    assert_eq!(record.to_message().into_bytes().unwrap(), RECORD);
    assert_eq!(Decoder::new(&RECORD.into()).decode(), Ok(record));
}

#[test]
fn every_truncation_is_an_error() {
    for len in 0..RECORD.len() {
        let bytes = Bytes::from(&RECORD[..len]);
        assert_eq!(
            Decoder::new(&bytes).decode::<Record<List<u32>>>(),
            Err(Error::Truncated)
        );
    }
}

#[test]
fn undefined_values_and_wild_lengths_are_errors() {
    let bytes = Bytes::from(vec![0xff; 8]);
    let decoder = || Decoder::new(&bytes);
    assert_eq!(
        decoder().decode::<Shape>(),
        Err(Error::Discriminant {
            name: "Shape",
            value: u32::MAX
        })
    );
    assert!(matches!(
        decoder().decode::<bool>(),
        Err(Error::Discriminant { .. })
    ));
    assert_eq!(decoder().decode::<Vec<()>>(), Err(Error::Truncated));
    assert_eq!(decoder().decode::<Bulk>(), Err(Error::Truncated));
    assert!(matches!(
        decoder().opaque(64),
        Err(Error::TooLong { max: 64, .. })
    ));
}

#[test]
fn bulk_items_stay_out_of_line_also_when_spliced() {
    let two = two();
    let mut message = 1u32.to_message();
    message.put(&two.to_message());
    assert_eq!(message.len(), 28);
    assert_eq!(
        message.parts().collect::<Vec<_>>(),
        [
            Part::Encoded(&[0, 0, 0, 1, 0, 0, 0, 5]),
            Part::Bulk(&two.0),
            Part::Encoded(&[0, 0, 0, 1]),
            Part::Bulk(&two.1),
            Part::Encoded(&[0, 0, 0, 9]),
        ]
    );
    let flat = message.into_bytes().unwrap().slice(4..);
    assert_eq!(Decoder::new(&flat).decode(), Ok(two));
}

#[test]
fn placed_items_are_cut_to_their_length_words_and_the_rest_is_inline() {
    let stream = Bytes::from(&b"\0\0\0\x05\0\0\0\x01f\0\0\0\0\0\0\x09"[..]);
    let decode = |placed: &'static str| Decoder::with_placed(&stream, &[placed.into()]).decode();
    assert_eq!(decode("abcde"), Ok(two()));
    assert_eq!(decode("abcde..."), Ok(two()));
    assert_eq!(decode("abcd"), Err(Error::Truncated));
}

#[test]
fn a_message_is_patched_copied_and_cut_at_a_mark() {
    let bulk = |bytes| Bulk::from(Bytes::from_static(bytes));
    let head = bulk(b"head").to_message();
    let mut message = head.clone();
    let mark = message.position();
    message.put(&0u32).put(&bulk(b"tail"));
    message.patch(mark, 7);
    let tail = message.since(mark).into_bytes().unwrap();
    assert_eq!(*tail, *b"\0\0\0\x07\0\0\0\x04tail");
    message.truncate(mark);
    assert_eq!(message, head);
}
