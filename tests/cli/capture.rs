//! `--capture`. The lab's tests check the files' contents with Wireshark.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use flitfs_test_support::{flitfs, pattern};

use crate::fixture::{Fixture, TRANSPORTS};

/// The number of packets in a capture, the last of which must be whole.
fn count_packets(file: &[u8]) -> usize {
    let mut rest = &file[24..];
    let mut count = 0;
    while let Some(record) = rest.split_off(..16) {
        rest = &rest[u32::from_le_bytes(*record[8..].first_chunk().unwrap()) as usize..];
        count += 1;
    }
    assert!(rest.is_empty());
    count
}

#[test]
fn a_capture_holds_the_data_and_is_for_its_owner_alone() {
    for transport in TRANSPORTS {
        let fixture = Fixture::new(transport);
        fixture.put("export/file", "needle");
        for _ in 0..2 {
            assert_eq!(fixture.ok("cat @/file --capture pcap"), "needle");
            let path = fixture.path("pcap");
            let file = fs::read(&path).unwrap();
            assert!(count_packets(&file) > 10);
            assert!(file.windows(6).any(|bytes| bytes == b"needle"));
            assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
            fs::set_permissions(path, Permissions::from_mode(0o644)).unwrap();
        }
    }
}

#[test]
fn a_capture_overwrites_only_an_earlier_capture() {
    let fixture = Fixture::new("tcp");
    fixture.put("precious", "data");
    fixture.fails("ls @/ --capture precious", "is not a capture");
    assert_eq!(fixture.get("precious"), "data");
    fixture.fails("ls @/ --capture no/where", "cannot capture to");
}

#[test]
fn a_capture_that_cannot_grow_ends_and_the_transfer_goes_on() {
    let fixture = Fixture::new("iwarp");
    fixture.put("export/file", pattern(1 << 20));
    let limited = flitfs!("prlimit", "--fsize=51200");
    let output = fixture
        .command_from(limited, "cat @/file --capture pcap")
        .output()
        .unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.success() && output.stdout == pattern(1 << 20),
        "{stderr}"
    );
    assert_eq!(
        stderr.matches("the capture ends here").count(),
        1,
        "{stderr}"
    );
    assert!(count_packets(&fs::read(fixture.path("pcap")).unwrap()) > 10);
}
