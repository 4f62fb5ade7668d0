//! `flitfs rdma`.

use std::io::{BufRead, BufReader, Read};
use std::net::UdpSocket;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use flitfs_rdma::{Completion, Config, Connection, Listener, Provider};
use flitfs_test_support::{KillOnDrop, flitfs};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::fixture::{Fixture, succeed};

#[test]
fn every_operation_is_measured_on_every_kind_of_connection() {
    for transport in ["roce", "iwarp", "opa", "opa --lid 0xC000"] {
        for (service, operation, size) in [
            ("rc", "send", 20_001),
            ("rc", "write", 20_002),
            ("rc", "read", 20_003),
            ("uc", "send", 1),
            ("uc", "write", 20_005),
        ] {
            if (transport, service) == ("iwarp", "uc") {
                continue;
            }
            let figures = measure(&format!(
                "loopback --transport {transport} --service {service} --operation {operation} --size {size}"
            ));
            assert_eq!(
                (&figures["operation"], &figures["size"]),
                (&operation.into(), &size.into())
            );
            assert!(count(&figures, "checked") >= 2, "{figures}");
            assert!(figures["p50_us"].as_f64() > Some(0.0), "{figures}");
            assert_eq!(figures["lost"], 0, "{figures}");
            assert_eq!(figures["drops"].is_null(), transport == "iwarp");
        }
    }
}

#[test]
fn large_transfers_over_9b_go_as_tid_rdma() {
    for (options, has_segments) in [
        ("write", true),
        ("read", true),
        ("write --lid 0xC000", false),
    ] {
        let figures = measure(&format!(
            "loopback --transport opa --depth 2 --operation {options}"
        ));
        assert_eq!(
            count(&figures, "tid_segments") > 0,
            has_segments,
            "{figures}"
        );
    }
}

#[test]
fn uc_does_not_overrun_the_socket() {
    let figures = measure("loopback --service uc --operation send --size 8M --depth 2");
    assert_eq!((count(&figures, "lost"), count(&figures, "drops")), (0, 0));
}

#[test]
fn a_listener_prints_the_command_that_measures_it() {
    for transport in ["roce", "iwarp", "opa"] {
        let listener = Listening::start(transport);
        let line = format!("{} --size 1K --seconds 0.01", listener.command);
        let printed = String::from_utf8(succeed(&mut rdma(&line))).unwrap();
        let start = format!("transport={transport} service=rc operation=write size=1024 ");
        assert!(printed.starts_with(&start), "{printed}");
        assert_eq!(listener.stop(), "");
    }
}

#[test]
fn losses_are_repaired_on_rc_and_reported_on_uc() {
    let listener = Listening::start("opa");
    for (service, operation) in [("rc", "write"), ("uc", "write"), ("uc", "send")] {
        // The first transfer of 5 packets loses one, and the second arrives whole.
        let link = LossyLink::to(&listener, |number| number % 61 == 3);
        let figures = measure(&format!(
            "{} --service {service} --operation {operation} --size 40K --depth 4",
            link.command
        ));
        let (lost, retransmits) = (count(&figures, "lost"), count(&figures, "retransmits"));
        assert_eq!(
            (lost > 0, retransmits > 0),
            (service == "uc", service == "rc")
        );
        assert!(count(&figures, "drops") > 0, "{figures}");
    }
}

#[test]
fn a_run_that_loses_everything_ends_and_fails() {
    let listener = Listening::start("opa");
    let link = LossyLink::to(&listener, |_| true);
    let line = format!("{} --service uc --size 8K --seconds 0.01", link.command);
    let output = rdma(&line).output().unwrap();
    let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    for part in [
        "p50_us=null",
        "mib_per_s=0.0 checked=0",
        "every transfer was lost",
    ] {
        assert!(printed.contains(part), "{printed}");
    }
    assert_eq!(output.status.code(), Some(1));
}

#[tokio::test]
async fn a_transfer_that_arrives_with_wrong_data_is_an_error() {
    let addr = ([127, 0, 0, 1], 0).into();
    let mut listener = Listener::bind(Provider::Iwarp, addr, &Config::default(), &[]).unwrap();
    let port = listener.local_addr().port();
    tokio::spawn(async move {
        let request = listener.accept().await.unwrap();
        let terms = request.private_data().to_vec();
        let mut connection = request.accept(&terms).unwrap();
        // Zeros make a good first report, and bad data.
        while let Ok(completion) = connection.completion().await {
            if let Completion::Received { .. } = completion {
                connection.send(0, vec![0; 28].into(), None);
            }
        }
    });
    let line = format!(
        "connect 127.0.0.1 --transport iwarp --rdma-port {port} --operation send --size 28"
    );
    let check = move || fails(&line, "transfer 0 arrived with wrong data");
    tokio::task::spawn_blocking(check).await.unwrap();
}

#[tokio::test]
async fn a_listener_bounds_its_clients_and_what_they_ask_for() {
    let listener = Listening::start("iwarp");
    let addr = ([127, 0, 0, 1], listener.port()).into();
    let connect = async |size: u32| {
        let terms = [&b"flitfs rdma 1\0"[..], &size.to_be_bytes()].concat();
        Connection::connect(Provider::Iwarp, addr, &Config::default(), &terms).await
    };
    connect((16 << 20) + 1).await.unwrap_err();
    let mut clients = Vec::new();
    for _ in 0..8 {
        clients.push(connect(1).await.unwrap());
    }
    connect(1).await.unwrap_err();
    clients[0].send(0, "?".into(), None);
    while clients[0].completion().await.is_ok() {}
    assert!(listener.stop().contains("refused 127.0.0.1"));
}

#[test]
fn wrong_options_of_flitfs_rdma_are_explained() {
    fails(
        "loopback --service uc --operation read",
        "UC has no RDMA Read",
    );
    fails(
        "loopback --service uc --transport iwarp",
        "iwarp provider has no unreliable",
    );
    fails("loopback --size 17M", "expected 1 byte to 16M");
    fails("loopback --size 0", "expected 1 byte to 16M");
    fails(
        "listen --listen 0.0.0.0 --rdma-port 0 --udp-port 0",
        "--allow",
    );
    let nfs = Fixture::new("roce");
    let (rdma, udp) = (
        nfs.server.ports().rdma.unwrap(),
        nfs.server.ports().udp.unwrap(),
    );
    fails(
        &format!("listen --udp-port {udp}"),
        "choose another with --udp-port",
    );
    fails(
        &format!("connect 127.0.0.1 --rdma-port {rdma} --udp-port {udp}"),
        "is not `flitfs rdma listen`",
    );
}

#[test]
fn a_capture_holds_the_traffic() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let figures = measure(&format!(
        "loopback --size 8K --capture {}",
        file.path().display()
    ));
    assert!(file.as_file().metadata().unwrap().len() > count(&figures, "checked") * 8192);
}

fn rdma(line: &str) -> Command {
    let mut command = flitfs!();
    command.arg("rdma").args(line.split(' '));
    command
}

#[track_caller]
fn measure(line: &str) -> Value {
    let mut command = rdma(line);
    if !line.contains("--seconds") {
        command.args(["--seconds", "0.01"]);
    }
    serde_json::from_slice(&succeed(command.arg("--json"))).unwrap()
}

fn count(figures: &Value, name: &str) -> u64 {
    figures[name].as_u64().unwrap()
}

#[track_caller]
fn fails(line: &str, message: &str) {
    let output = rdma(line).output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(stderr.contains(message), "{line}: {stderr}");
    assert!(!output.status.success() && output.stdout.is_empty());
}

struct Listening {
    process: KillOnDrop,
    /// The command that the listener printed, without its `flitfs rdma`.
    command: String,
}

impl Listening {
    fn start(transport: &str) -> Self {
        let line =
            format!("listen --transport {transport} --rdma-port 0 --udp-port 0 --opa-port 0");
        let mut process =
            KillOnDrop::spawn(rdma(&line).stdout(Stdio::piped()).stderr(Stdio::piped()));
        let printed = BufReader::new(process.stdout.take().unwrap())
            .lines()
            .next();
        let command = printed.unwrap().unwrap().replace("flitfs rdma ", "");
        Self { process, command }
    }

    /// The port of the listener's socket.
    fn port(&self) -> u16 {
        self.command.rsplit(' ').next().unwrap().parse().unwrap()
    }

    /// Returns the listener's log.
    fn stop(mut self) -> String {
        kill_process(Pid::from_child(&self.process), Signal::TERM).unwrap();
        let mut log = String::new();
        self.process
            .stderr
            .take()
            .unwrap()
            .read_to_string(&mut log)
            .unwrap();
        assert!(self.process.wait().unwrap().success(), "{log}");
        log
    }
}

/// A relay for one Omni-Path client. RoCE cannot be relayed, as its checksum covers the ports.
struct LossyLink {
    command: String,
    is_dropped: Arc<AtomicBool>,
}

impl LossyLink {
    /// Loses the full packets for which `lose` says so, given their number.
    fn to(listener: &Listening, lose: fn(usize) -> bool) -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket
            .set_read_timeout(Some(Duration::from_millis(100)))
            .unwrap();
        let (prefix, _) = listener.command.rsplit_once(' ').unwrap();
        let link = Self {
            command: format!("{prefix} {}", socket.local_addr().unwrap().port()),
            is_dropped: Arc::default(),
        };
        let server = ([127, 0, 0, 1], listener.port()).into();
        let is_dropped = link.is_dropped.clone();
        thread::spawn(move || {
            let mut datagram = [0; 9000];
            let mut client = server;
            let mut large = 0;
            while !is_dropped.load(Ordering::Relaxed) {
                let Ok((len, from)) = socket.recv_from(&mut datagram) else {
                    continue;
                };
                let to = if from == server {
                    client
                } else {
                    client = from;
                    server
                };
                large += usize::from(len > 8000);
                if !(len > 8000 && lose(large)) {
                    let _ = socket.send_to(&datagram[..len], to);
                }
            }
        });
        link
    }
}

impl Drop for LossyLink {
    fn drop(&mut self) {
        self.is_dropped.store(true, Ordering::Relaxed);
    }
}
