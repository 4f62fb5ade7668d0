//! `--metrics`: what is counted, and how the endpoint treats bad requests.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Write};

use flitfs_nfs::{mount, v3};
use flitfs_test_support::{flitfs, wait_until};

use crate::home::{EXPORT, Home, Server, own_user};
use crate::raw_rpc::{ask, call_record, connect, mount_root, receive};

#[test]
fn the_counters_match_a_known_transfer() {
    for (transport, version) in [
        ("tcp", "3"),
        ("roce", "3"),
        ("iwarp", "4.2"),
        ("tcp", "4.1"),
    ] {
        let server = MetricsServer::start();
        fs::write(server.home.path("up"), vec![7; 3 << 20]).unwrap();
        let options = format!("--transport {transport} --nfs-version {version}");
        assert!(server.run(&format!("cp up @/file {options}")));
        assert!(server.run(&format!("cp @/file down {options}")));
        let before = server.scrape_when_idle(transport);
        assert!(!server.run(&format!("stat @/missing {options}")));
        let all = server.scrape_when_idle(transport);

        let series = |family: &str, name: &str| match version {
            "3" => format!(r#"call{family}{{protocol="nfs3",procedure="{name}"}}"#),
            _ => format!(r#"nfs4_operation{family}{{operation="{name}"}}"#),
        };
        // There is a fourth READ, which checks for more data past the end of the file.
        for (name, count) in [("READ", 4.0), ("WRITE", 3.0)] {
            assert_eq!(all[&series("s_total", name)], count, "{name} {options}");
            assert_eq!(all[&series("_errors_total", name)], 0.0);
            assert_eq!(all[&series("_duration_seconds_count", name)], count);
            assert!(all[&series("_duration_seconds_sum", name)] > 0.0);
        }
        let lookups = series("_errors_total", "LOOKUP");
        // Without MOUNT, the client first looks whether the path leads into an export that
        // demands another flavor, and over RDMA also whether it leads into a `secure` one.
        let count = match (version, transport) {
            ("3", _) => 1.0,
            (_, "tcp") => 2.0,
            _ => 3.0,
        };
        assert_eq!(all[&lookups] - before[&lookups], count, "{options}");

        let of_transport = |name: &str| all[&format!(r#"{name}{{transport="{transport}"}}"#)];
        for name in ["received_bytes_total", "sent_bytes_total"] {
            let headers = of_transport(name) - f64::from(3 << 20);
            assert!((0.0..32768.0).contains(&headers), "{name} {headers}");
        }
        if transport != "tcp" {
            assert_eq!(of_transport("connections_total"), 3.0);
            assert_eq!(
                [
                    of_transport("rdma_credits_granted"),
                    of_transport("rdma_credits_used")
                ],
                [0.0; 2]
            );
        }
    }
}

#[test]
fn calls_are_counted_to_the_byte_and_unknown_ones_add_no_series() {
    let server = MetricsServer::start();
    fs::write(server.home.path(EXPORT).join("file"), "data").unwrap();
    let mut peer = connect(server.home.port("tcp_port"));
    let dir = mount_root(&mut peer);
    let entry = |name| v3::DirOpArgs { dir, name };
    let file = ask::<v3::LookupOk>(
        &mut peer,
        &v3::Lookup {
            entry: entry(b"file"),
        },
    )
    .object;
    let read = call_record(&v3::Read {
        file,
        offset: 0,
        count: 4,
    });
    let remove = call_record(&v3::Remove {
        entry: entry(b"lost"),
    });
    let mut calls = vec![read, remove.clone(), remove, call_record(&mount::Exports)];
    // Calls with an unknown RPC version, program, program version and procedure, in that order.
    for word in 3..7 {
        let mut call = call_record(&v3::Null);
        call[4 * word] = 0x7f;
        calls.push(call);
    }

    let before = server.scrape();
    let mut sent = 0;
    let mut received = 0;
    for call in calls {
        peer.write_all(&call).unwrap();
        sent += call.len() - 4;
        received += receive(&mut peer).len();
    }
    let mut after = server.scrape();
    assert_eq!(after[r#"open_connections{transport="tcp"}"#], 1.0);
    after.retain(|name, _| !name.contains("duration"));
    let mut changes = BTreeMap::from_iter(
        after
            .iter()
            .map(|(name, value)| (&**name, (value - before[name]) as usize))
            .filter(|&(_, change)| change > 0),
    );
    // A busy machine can make the read a miss, or have it start on a worker.
    let reads =
        ["read_cache_hits_total", "read_cache_misses_total"].map(|name| changes.remove(name));
    assert!(matches!(reads, [Some(1) | None, None] | [None, Some(1)]));
    let expected = [
        (r#"calls_total{protocol="nfs3",procedure="READ"}"#, 1),
        (r#"calls_total{protocol="nfs3",procedure="REMOVE"}"#, 2),
        (
            r#"call_errors_total{protocol="nfs3",procedure="REMOVE"}"#,
            2,
        ),
        ("reply_cache_hits_total", 1),
        (r#"calls_total{protocol="mount",procedure="EXPORT"}"#, 1),
        (r#"calls_total{protocol="other",procedure="OTHER"}"#, 3),
        (
            r#"call_errors_total{protocol="other",procedure="OTHER"}"#,
            3,
        ),
        (r#"received_bytes_total{transport="tcp"}"#, sent),
        (r#"sent_bytes_total{transport="tcp"}"#, received),
    ];
    assert_eq!(changes, expected.into());
}

#[test]
fn the_endpoint_refuses_bad_requests_and_outlasts_idle_peers() {
    let server = MetricsServer::start();
    let mut idle = Vec::from_iter((0..40).map(|_| connect(server.home.port("metrics_port"))));
    for (request, status, end) in [
        ("GET /health?from=test HTTP/1.0\n\n", 200, "\r\n\r\nok\n"),
        ("HEAD /metrics HTTP/1.1\r\n\r\n", 200, "\r\n\r\n"),
        ("GET / HTTP/1.1\r\n\r\n", 404, "/health\n"),
        ("POST /metrics HTTP/1.1\r\n\r\nbody", 405, "Allowed\n"),
        ("\x16\x03\x01", 400, "Request\n"),
        (&format!("GET /{}", "a".repeat(9000)), 431, "Large\n"),
        (
            &format!("GET / HTTP/1.1\n{}\n", "a: b\n".repeat(65)),
            431,
            "Large\n",
        ),
    ] {
        let response = server.home.http_request(request);
        assert!(
            response.starts_with(&format!("HTTP/1.1 {status} ")),
            "{response}"
        );
        assert!(response.ends_with(end), "{response}");
    }
    idle[0].set_nonblocking(true).unwrap();
    assert_eq!(idle[0].read(&mut [0]).unwrap(), 0);

    let taken = format!("127.0.0.1:{}", server.home.port("metrics_port"));
    let error = Home::new().serve(&["--metrics", &taken]).unwrap_err();
    assert!(
        error.contains("--metrics") && error.contains("in use"),
        "{error}"
    );
}

/// A writable server with `--metrics`.
struct MetricsServer {
    _server: Server,
    home: Home,
}

impl MetricsServer {
    fn start() -> Self {
        let home = Home::new();
        let owner = own_user();
        let options = [
            "--metrics",
            "127.0.0.1:0",
            "--rw",
            "--all-squash",
            "--squash-to",
            &owner,
        ];
        let _server = home.serve(&options).unwrap();
        Self { _server, home }
    }

    /// Runs a client command, in which `@` stands for the server's URL. Returns whether it
    /// succeeded.
    fn run(&self, line: &str) -> bool {
        let [tcp, rdma, udp] = self.home.ports().map(Option::unwrap);
        let line = line.replace('@', &format!("nfs://127.0.0.1:{tcp}"));
        let mut flitfs = flitfs!();
        flitfs.current_dir(self.home.root()).args(line.split(' '));
        flitfs.args([format!("--rdma-port={rdma}"), format!("--udp-port={udp}")]);
        flitfs.output().unwrap().status.success()
    }

    fn scrape(&self) -> BTreeMap<String, f64> {
        let response = self.home.http_get("/metrics");
        let samples = response
            .lines()
            .filter_map(|line| line.strip_prefix("flitfs_")?.split_once(' '));
        samples
            .map(|(name, value)| (name.to_owned(), value.parse().unwrap()))
            .collect()
    }

    /// Scrapes once the last connection of `transport` has ended.
    fn scrape_when_idle(&self, transport: &str) -> BTreeMap<String, f64> {
        let open = format!(r#"open_connections{{transport="{transport}"}}"#);
        wait_until(|| self.scrape()[&open] == 0.0);
        self.scrape()
    }
}
