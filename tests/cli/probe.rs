//! `flitfs probe`, and commands on the same faulty paths. The lab has the faults that need root.

mod relayed;

use std::net::{SocketAddr, UdpSocket};
use std::os::unix::fs::MetadataExt;
use std::thread;

use flitfs_client::probe::{Fault, Step};
use flitfs_server::{Provider, Transport};
use flitfs_test_support::pattern;
use serde_json::{Value, json};

use crate::fixture::Fixture;

/// The report of `flitfs probe --json`, whose exit status must agree with it.
struct Report(Value);

impl Report {
    #[track_caller]
    fn of(fixture: &Fixture, arguments: &str) -> Self {
        // Only a test of silence should depend on how busy this machine is.
        let timeout = if arguments.contains("--timeout") {
            ""
        } else {
            " --timeout 30"
        };
        let output = fixture
            .command(&format!("probe --json {arguments}{timeout}"))
            .output()
            .unwrap();
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(
            output.status.code(),
            Some(i32::from(report["works"] != true))
        );
        Self(report)
    }

    fn check(&self, transport: &str, step: &str) -> &Value {
        let mut checks = self.0["checks"].as_array().unwrap().iter();
        checks
            .find(|check| check["transport"] == transport && check["step"] == step)
            .unwrap()
    }

    /// Asserts that RDMA works over both software transports, with these steps alone not passed.
    #[track_caller]
    fn works_except(&self, expected: &[(&str, &str)]) {
        for transport in ["roce", "iwarp"] {
            let checks = self.0["checks"].as_array().unwrap().iter();
            let others = checks
                .filter(|check| check["transport"] == transport && check["status"] != "passed");
            let others: Vec<_> = others
                .map(|check| json!([check["step"], check["status"]]))
                .collect();
            assert_eq!(json!(others), json!(expected), "{:#}", self.0);
        }
        assert_eq!(self.0["transports"], json!(["roce", "iwarp"]));
    }

    /// Asserts the step that failed, its cause, and then the alternatives.
    #[track_caller]
    fn fails(&self, step: &str, causes: &[&str]) {
        let failure = &self.0["failure"];
        let found = json!([failure["step"], failure["cause"], failure["alternatives"]]);
        assert_eq!(found, json!([step, causes[0], causes[1..]]), "{:#}", self.0);
        assert_eq!(self.0["mount_command"], Value::Null);
    }
}

#[test]
fn omni_path_is_probed_when_named_and_draws_no_mount_command() {
    let fixture = Fixture::new("opa");
    fixture.put("export/file", pattern(100_000));
    let report = Report::of(&fixture, "@/ --write");
    assert_eq!(report.0["transports"], json!(["opa"]));
    assert_eq!(report.0["mount_command"], Value::Null);
    assert_eq!(
        report.check("opa", "mtu_to_server")["facts"]["path_mtu"],
        8192
    );
    assert_eq!(report.check("opa", "scratch_file")["status"], "passed");
}

#[test]
fn all_chunks_that_need_no_write_are_tried_and_nothing_changes() {
    let fixture = Fixture::new("auto");
    fixture.put("export/a/b/file", pattern(100_000));
    for n in 0..30 {
        fixture.put(format!("export/{n:0200}"), "");
    }
    let state = || {
        let top = fixture.path("export").metadata().unwrap();
        (fixture.snapshot("export"), top.ctime(), top.ctime_nsec())
    };
    let before = state();
    let report = Report::of(&fixture, "@/");
    report.works_except(&[("read_chunk", "skipped"), ("scratch_file", "skipped")]);
    assert!(state() == before);
    assert_eq!(
        report.check("roce", "credits")["facts"],
        json!({"credits": 64})
    );
    assert_eq!(
        report.check("iwarp", "inline")["facts"],
        json!({"call_bytes": 8192, "reply_bytes": 8192})
    );
    assert_eq!(
        report.check("iwarp", "write_chunk")["facts"]["bytes"],
        32767
    );
    assert_eq!(report.check("verbs", "connection")["status"], "skipped");

    let note = report.0["mount_note"].as_str().unwrap();
    assert!(note.contains("Linux refuses RDMA on loopback"), "{note}");
    let ports = fixture.server.ports();
    let rdma = ports.rdma.unwrap();
    let tcp = ports.tcp;
    let mount =
        format!("proto=rdma,port={rdma},mountproto=tcp,mountport={tcp},nolock 127.0.0.1:/ /mnt\n");
    let text = fixture.ok("probe @/a/b/file --timeout 30 --nfs-version 3");
    assert!(
        text.contains("Verdict: NFS over RDMA works") && text.ends_with(&mount),
        "{text}"
    );
    assert!(text.contains("did not reach the server's lock"), "{text}");
    let mount = format!("sudo mount -t nfs -o vers=4.2,proto=rdma,port={rdma} 127.0.0.1:/ /mnt");
    assert_eq!(report.0["mount_command"], mount);
}

#[test]
fn an_empty_export_needs_write_for_long_transfers() {
    let untried = [
        "mtu_from_server",
        "reply_chunk",
        "read_chunk",
        "write_chunk",
    ];
    let with = |last| [untried.map(|step| (step, "skipped")).as_slice(), &[last]].concat();
    let fixture = Fixture::new("auto");
    Report::of(&fixture, "@/").works_except(&with(("scratch_file", "skipped")));
    Report::of(&fixture, "@/ --write").works_except(&[("reply_chunk", "skipped")]);
    assert_eq!(fixture.count("export"), 0);

    let read_only = Fixture::with("auto", |builder| builder.writable(false));
    Report::of(&read_only, "@/ --write").works_except(&with(("scratch_file", "warning")));
}

#[test]
fn version_4_tries_every_chunk_without_mount() {
    let fixture = Fixture::new("auto");
    fixture.put("export/dir/file", pattern(100_000));
    for n in 0..40 {
        fixture.put(format!("export/dir/{n:0200}"), "");
    }
    let report = Report::of(&fixture, "@/dir/file --write --nfs-version 4.1");
    report.works_except(&[]);
    assert_eq!(fixture.count("export/dir"), 41);
    let port = fixture.server.ports().rdma.unwrap();
    let mount = format!("sudo mount -t nfs -o vers=4.1,proto=rdma,port={port} 127.0.0.1:/dir /mnt");
    assert_eq!(report.0["mount_command"], mount);
    Report::of(&fixture, "@/dir/missing --nfs-version 4.2").fails("path", &["no_such_export"]);
}

#[test]
fn a_server_without_tcp_is_probed_over_rdma() {
    let rdma = [Provider::Roce, Provider::Iwarp].map(Transport::Rdma);
    let fixture = Fixture::with("auto", |builder| builder.transports(rdma));
    Report::of(&fixture, "@/ --write").works_except(&[("reply_chunk", "skipped")]);
    Report::of(&fixture, "@/missing").fails("position_zero_chunk", &["no_such_export"]);
}

#[test]
fn a_missing_path_is_named_as_text() {
    let fixture = Fixture::new("auto");
    let report = Report::of(&fixture, "@/\x1b[2J");
    report.fails("path", &["no_such_export"]);
    assert_eq!(report.check("roce", "mtu_to_server")["status"], "passed");
    assert_eq!(report.check("roce", "read_chunk")["status"], "skipped");
    let text = fixture
        .command("probe @/\x1b[2J --timeout 30")
        .output()
        .unwrap()
        .stdout;
    assert!(!text.contains(&0x1b) && String::from_utf8(text).unwrap().contains(r"/\x1b[2J"));
}

#[test]
fn a_wrong_port_is_certain_only_if_the_right_one_is_found() {
    // Without iWARP, an RDMA port is only a number within the server's own UDP port.
    for (port, causes) in [
        (20049, &["wrong_port"][..]),
        (7, &["no_rdma_listener", "wrong_port"]),
    ] {
        let transports = [Transport::Tcp, Transport::Rdma(Provider::Roce)];
        let fixture = Fixture::with("roce", |builder| {
            builder.transports(transports).rdma_port(port)
        });
        Report::of(&fixture, "@/ --rdma-port 1").fails("connection", causes);
    }
}

#[test]
fn another_servers_port_is_not_taken_for_this_ones() {
    let (fixture, other) = (Fixture::new("auto"), Fixture::new("auto"));
    let ports = other.server.ports();
    let line = format!(
        "@/ --rdma-port {} --udp-port {}",
        ports.rdma.unwrap(),
        ports.udp.unwrap()
    );
    for line in [format!("{line} --nfs-version 4.2"), line] {
        Report::of(&fixture, &line).fails("same_server", &["other_server"]);
    }
}

#[test]
fn a_silent_udp_port_is_reported_as_filtered() {
    let fixture = Fixture::new("roce");
    let silent = UdpSocket::bind("127.0.0.1:0").unwrap();
    let port = silent.local_addr().unwrap().port();
    Report::of(&fixture, &format!("@/ --udp-port {port} --timeout 2"))
        .fails("connection", &["udp_filtered"]);
}

#[test]
fn nat_in_front_of_a_flitfs_server_is_reported() {
    let fixture = Fixture::new("roce");
    let proxy = UdpSocket::bind("127.0.0.1:0").unwrap();
    let server = SocketAddr::from(([127, 0, 0, 1], fixture.server.ports().udp.unwrap()));
    let port = proxy.local_addr().unwrap().port();
    thread::spawn(move || {
        let mut datagram = [0; 512];
        let mut client = server;
        while let Ok((len, from)) = proxy.recv_from(&mut datagram) {
            client = if from == server { client } else { from };
            let _ = proxy.send_to(
                &datagram[..len],
                if from == server { client } else { server },
            );
        }
    });
    Report::of(&fixture, &format!("@/ --udp-port {port}")).fails("connection", &["nat"]);
}

#[test]
fn the_manual_lists_every_step_and_cause() {
    let manual = include_str!("../../docs/reference/probe.md");
    let steps = Step::ALL.iter().map(|step| step.name());
    for name in steps.chain(Fault::ALL.iter().map(|fault| fault.name())) {
        assert!(manual.contains(&format!("`{name}`")), "{name}");
    }
}
