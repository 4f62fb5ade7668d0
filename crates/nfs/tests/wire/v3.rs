//! Literal words, as RFC 1813 and RFC 1833 lay them out.

use flitfs_nfs::Outcome;
use flitfs_nfs::rpcbind::UniversalAddress;
use flitfs_nfs::v3::{self, Handle, Status};
use flitfs_xdr::{Decoder, Encode, Error};

fn words(value: &impl Encode) -> Vec<u32> {
    let bytes = value.to_message().into_bytes().unwrap();
    bytes
        .as_chunks()
        .0
        .iter()
        .copied()
        .map(u32::from_be_bytes)
        .collect()
}

#[test]
fn an_exclusive_create_is_handle_name_mode_and_verifier() {
    let entry = v3::DirOpArgs {
        dir: Handle::new(&[1, 2, 3, 4, 5]).unwrap(),
        name: b"a",
    };
    let create = v3::Create {
        entry,
        how: v3::CreateHow::Exclusive([0, 0, 0, 8, 0, 0, 0, 9]),
    };
    assert_eq!(
        words(&create),
        [5, 0x0102_0304, 0x0500_0000, 1, 0x6100_0000, 2, 8, 9]
    );
}

#[test]
fn the_longest_results_have_the_stated_length() {
    let bytes = 1u32.to_be_bytes().repeat(21).into();
    let file: v3::Attributes = Decoder::new(&bytes).decode().unwrap();
    let before = Some(v3::WccAttributes {
        size: 0,
        mtime: file.mtime,
        ctime: file.ctime,
    });
    let created: v3::Results<v3::Create> = Outcome::Ok(v3::Created {
        object: Handle::new(&[0; 64]),
        attributes: Some(file),
        dir_wcc: v3::Wcc {
            before,
            after: Some(file),
        },
    });
    assert_eq!(file.to_message().len(), v3::Attributes::BYTES);
    assert_eq!(created.to_message().len(), v3::RESULTS_BYTES_MAX);
}

#[test]
fn a_handle_over_64_bytes_is_refused() {
    let bytes = [0u8; 65].as_slice().to_message().into_bytes().unwrap();
    assert_eq!(
        Decoder::new(&bytes).decode::<Handle>(),
        Err(Error::TooLong { len: 65, max: 64 })
    );
}

#[test]
fn an_unknown_status_survives_with_its_failure_body() {
    let bytes = (&[0, 0, 0, 99, 0, 0, 0, 0][..]).into();
    let results: v3::Results<v3::Read> = Decoder::new(&bytes).decode().unwrap();
    assert_eq!(words(&results), [99, 0]);
    assert_eq!(
        results.into_result().unwrap_err().to_string(),
        "unknown NFS error 99"
    );
    assert_eq!(
        Status::new(30).unwrap().to_string(),
        "read-only file system"
    );
}

#[test]
fn a_universal_address_ends_in_its_port() {
    let port = |text: &str| UniversalAddress(text.as_bytes()).port();
    assert_eq!(
        [port("192.0.2.1.8.1"), port("::.78.80")],
        [Some(2049), Some(20048)]
    );
    assert_eq!([port(""), port("::1.256.1"), port("8")], [None; 3]);
}
