//! `--transport opa`, beyond what is tried on every transport.

use std::fs;
use std::net::UdpSocket;

use flitfs_server::Lid;
use flitfs_test_support::pattern;

use crate::fixture::Fixture;

fn server_with_lid(lid: u32) -> Fixture {
    Fixture::with("opa", |builder| builder.lid(Lid::new(lid).unwrap()))
}

/// What a command that must succeed says of its connection, with `-v`.
fn summary(fixture: &Fixture, line: &str) -> String {
    let output = fixture.command(&format!("{line} -v")).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{stderr}");
    let found = stderr
        .lines()
        .find(|line| line.contains("closed Omni-Path"));
    found.unwrap_or_else(|| panic!("{stderr}")).to_owned()
}

#[test]
fn a_tree_goes_both_ways_with_the_header_that_the_lids_call_for() {
    for (server, client, link) in [
        (0xBFFF, "7", "9B from LID 0x7 to LID 0xbfff"),
        (0xC000, "7", "16B from LID 0x7 to LID 0xc000"),
        (1, "0xabcdef", "16B from LID 0xabcdef to LID 0x1"),
    ] {
        let fixture = server_with_lid(server);
        fixture.put_tree("tree");
        for copy in ["tree @/", "@/tree back"] {
            let stderr = summary(&fixture, &format!("cp -r {copy} --lid {client}"));
            assert!(
                stderr.contains(link) && stderr.contains("MTU 8192"),
                "{stderr}"
            );
        }
        let original = fixture.snapshot("tree");
        assert!(fixture.snapshot("export/tree") == original);
        assert!(fixture.snapshot("back") == original);
    }
}

#[test]
fn wrong_omni_path_options_are_explained() {
    let fixture = Fixture::new("opa");
    fixture.fails("ls @/ --transport roce --lid 5", "need --transport opa");
    let output = fixture.command("ls @/ --lid 0xf00000").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("expected a LID"));

    // A connected socket refuses everyone else, and keeps its port from other tests.
    let closed = UdpSocket::bind("127.0.0.1:0").unwrap();
    closed.connect(closed.local_addr().unwrap()).unwrap();
    let port = closed.local_addr().unwrap().port();
    fixture.fails(
        &format!("ls @/ --transport opa --opa-port {port}"),
        "start flitfs serve with --transport opa",
    );
}

#[test]
fn transfers_of_a_mebibyte_go_as_tid_rdma_on_9b_alone() {
    let fixture = Fixture::new("opa");
    let data = pattern(3 << 20);
    fixture.put("file", &data);
    // The server reads what is written to it, and writes what is read, in segments of 256 KiB.
    for (line, writes, reads) in [
        ("cp file @/9b", 0, 12),
        ("cp @/9b 9b", 12, 0),
        ("cp file @/16b --lid 0xc000", 0, 0),
        ("cp @/16b 16b --lid 0xc000", 0, 0),
    ] {
        let stderr = summary(&fixture, line);
        let expected = format!(" {writes} TID RDMA WRITE segments, {reads} TID RDMA READ");
        assert!(stderr.contains(&expected), "{line}: {stderr}");
    }
    for name in ["9b", "16b"] {
        assert!(fs::read(fixture.path(name)).unwrap() == data);
    }
}
