//! The parts of NFSv4's wire form that are not derived, against literal words.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use flitfs_nfs::v4::{Attributes, Bitmap, FileType, ModeUmask, Owner, Time};
use flitfs_xdr::{Decoder, Encode};

fn words(words: &[u32]) -> Bytes {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

#[test]
fn attributes_follow_their_bitmap_in_its_order_behind_their_length() {
    let attributes = Attributes {
        kind: Some(FileType::Directory),
        size: Some(7),
        mode: Some(0o755),
        owner: Some(Owner::Id(1000)),
        xattr_support: Some(true),
        ..Default::default()
    };
    let owner = u32::from_be_bytes(*b"1000");
    let wire = words(&[3, 0x12, 0x12, 0x4_0000, 28, 2, 0, 7, 0o755, 4, owner, 1]);
    assert_eq!(attributes.to_message().reduced(), wire);
    assert_eq!(Decoder::new(&wire).decode(), Ok(attributes));
}

#[test]
fn mode_umask_is_attribute_81_with_the_mode_first() {
    let attributes = Attributes {
        mode_umask: Some(ModeUmask {
            mode: 0o666,
            umask: 0o022,
        }),
        ..Default::default()
    };
    let wire = words(&[3, 0, 0, 0x2_0000, 8, 0o666, 0o022]);
    assert_eq!(attributes.to_message().reduced(), wire);
    assert_eq!(Decoder::new(&wire).decode(), Ok(attributes));
}

#[test]
fn an_unknown_attribute_hides_the_later_ones_but_not_what_follows_them() {
    // Size, `archive` and mode.
    let wire = words(&[2, 0x4010, 0x2, 16, 0, 7, 0, 0o644, 99]);
    let mut decoder = Decoder::new(&wire);
    let expected = Attributes {
        size: Some(7),
        unread: Bitmap::bit(14) | Bitmap::MODE,
        ..Default::default()
    };
    assert_eq!(decoder.decode(), Ok(expected));
    assert_eq!(decoder.decode(), Ok(99u32));
}

#[test]
fn a_bitmap_of_any_length_is_read_and_its_far_bits_are_not_lost() {
    let decode = |wire: &[u32]| Decoder::new(&words(wire)).decode::<Bitmap>();
    assert_eq!(decode(&[0]), Ok(Bitmap::EMPTY));
    assert_eq!(decode(&[6, 0x10, 0, 0, 0, 0, 0]), Ok(Bitmap::SIZE));
    let far = decode(&[5, 0, 0, 0, 0, 0x10]).unwrap();
    assert!(!far.is_empty() && !far.intersects(Bitmap::KNOWN));
    assert!(decode(&[u32::MAX, 1]).is_err());
}

#[test]
fn only_a_plain_decimal_number_is_an_id() {
    for (text, id) in [
        ("0", Some(0)),
        ("4294967295", Some(u32::MAX)),
        ("4294967296", None),
        ("01", None),
        ("+1", None),
        ("1@example.com", None),
        ("", None),
    ] {
        let owner = id.map_or(Owner::Name(text.as_bytes()), Owner::Id);
        let wire = text.as_bytes().to_message().into_bytes().unwrap();
        assert_eq!(Decoder::new(&wire).decode(), Ok(owner));
        assert_eq!(owner.to_message().reduced(), wire);
    }
}

#[test]
fn a_time_before_1970_has_its_seconds_rounded_down() {
    let system = SystemTime::UNIX_EPOCH - Duration::from_millis(500);
    let time = |nanoseconds| Time {
        seconds: -1,
        nanoseconds,
    };
    assert_eq!(Time::from(system), time(500_000_000));
    assert_eq!(time(500_000_000).to_system(), Some(system));
    assert_eq!(time(1_000_000_000).to_system(), None);
}
