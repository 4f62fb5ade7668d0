//! How `flitfs serve` starts, what it says, and how it stops.

mod budgets;
mod exports;
mod handles;
mod home;
mod isolation;
mod limits;
mod metrics;
mod notify;
mod scale;
mod secure;
mod state;

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};

use flitfs_test_support::flitfs;
use rustix::process::{Pid, Signal, kill_process};

use crate::home::{EXPORT, Home, Server};

#[test]
fn the_ready_file_holds_the_bound_ports_and_goes_with_the_server() {
    for signal in [Signal::TERM, Signal::INT, Signal::HUP] {
        let home = Home::new();
        // The tests themselves may be running under nohup.
        let flitfs = flitfs!("env", "--default-signal");
        let mut server = home.serve_with(flitfs, &[]).unwrap();
        let [tcp, rdma, udp] = home.ports().map(Option::unwrap);
        let expected = format!("{{\"tcp_port\":{tcp},\"rdma_port\":{rdma},\"udp_port\":{udp}}}\n");
        assert_eq!(home.read("ready"), expected);
        TcpStream::connect(("localhost", tcp)).unwrap();
        assert!(UdpSocket::bind(("127.0.0.1", udp)).is_err());

        kill_process(Pid::from_child(&server.0), signal).unwrap();
        assert!(server.0.wait().unwrap().success());
        assert!(!home.0.path().join("ready").exists());
    }
}

#[test]
fn the_banner_says_what_is_served_and_how_to_reach_it() {
    let home = Home::new();
    let _server = home.serve(&[]).unwrap();
    let [tcp, rdma, udp] = home.ports().map(Option::unwrap);
    let banner = home.read("log");
    for expected in [
        r#"the\u{1b}export" as /, read-only"#,
        "add --rw",
        &format!("iWARP port {rdma}, RoCE port {rdma} (UDP {udp}), TCP port {tcp}"),
        &format!("flitfs ls nfs://127.0.0.1:{tcp}/ --rdma-port {rdma} --udp-port {udp}\n"),
        &format!("proto=tcp,port={tcp},mountproto=tcp,mountport={tcp},nolock 127.0.0.1:/ /mnt\n"),
    ] {
        assert!(banner.contains(expected), "no {expected:?} in {banner}");
    }
    assert!(!banner.contains("proto=rdma"), "{banner}");
}

#[test]
fn omni_path_is_served_when_named_and_the_printed_command_reaches_it() {
    let home = Home::new();
    let error = home.serve(&["--lid", "5"]).unwrap_err();
    assert!(error.contains("need opa in --transport"), "{error}");

    let options = ["--transport", "opa", "--opa-port", "0", "--lid", "49152"];
    let _server = home.serve(&options).unwrap();
    let ready: serde_json::Value = serde_json::from_str(&home.read("ready")).unwrap();
    let port = ready["opa_port"].to_string();
    let banner = home.read("log");
    assert!(
        banner.contains(&format!("(UDP {port}, LID 0xc000)")),
        "{banner}"
    );
    let (_, command) = banner.split_once("To use it:\n  flitfs ").unwrap();
    let mut ls = flitfs!();
    let output = ls.args(command.split_whitespace()).output().unwrap();
    assert!(output.status.success(), "{output:?}");

    let second = Home::new().serve(&["--transport", "opa", "--opa-port", &port]);
    assert!(second.unwrap_err().contains("another with --opa-port"));
}

#[test]
fn too_little_memory_is_refused_with_the_least_that_works() {
    let home = Home::new();
    let error = home.serve(&["--memory", "256K"]).unwrap_err();
    assert!(error.contains("at least 16 MiB; raise --memory"), "{error}");
    let _server = home.serve(&["--memory", "16M"]).unwrap();
}

#[test]
fn allowing_hosts_comes_with_a_warning() {
    let home = Home::new();
    let _server = home.serve(&["--rw", "--allow", "127.0.0.9/24"]).unwrap();
    let banner = home.read("log");
    assert!(banner.contains("everyone on 127.0.0.0/24"), "{banner}");
    assert!(banner.contains("can claim any user ID"), "{banner}");
    assert!(!banner.contains("cannot connect"), "{banner}");
}

#[test]
fn a_client_that_no_listening_address_serves_is_said_to_be_shut_out() {
    let home = Home::new();
    let exports = format!("{:?} 198.51.100.0/24 127.0.0.1", home.0.path().join("data"));
    fs::create_dir(home.0.path().join("data")).unwrap();
    fs::write(home.0.path().join("exports"), exports).unwrap();
    for options in [["--allow", "198.51.100.9/24"], ["--exports", "exports"]] {
        let _server = home.serve(&options).unwrap();
        let banner = home.read("log");
        let warning = "\n198.51.100.0/24 cannot connect to any address that the server listens on; \
                       add --listen";
        assert!(banner.contains(warning), "{banner}");
        assert!(!banner.contains("everyone on"), "{banner}");
    }
}

#[test]
fn a_local_client_that_hangs_up_at_once_is_no_reason_to_advise_allowing_everyone() {
    let home = Home::new();
    let mut server = home.serve(&[]).unwrap();
    let [tcp, ..] = home.ports().map(Option::unwrap);
    let signal = |signal| kill_process(Pid::from_child(&server.0), signal).unwrap();
    signal(Signal::STOP);
    drop(TcpStream::connect(("127.0.0.1", tcp)).unwrap());
    signal(Signal::CONT);
    // Connections are taken in order, so this waits for the first.
    let mut ls = flitfs!();
    ls.args([
        "ls",
        "--transport",
        "tcp",
        &format!("nfs://127.0.0.1:{tcp}/"),
    ]);
    assert!(ls.output().unwrap().status.success());
    signal(Signal::TERM);
    server.0.wait().unwrap();
    assert!(
        !home.read("log").contains("refused"),
        "{}",
        home.read("log")
    );
}

#[test]
fn a_new_key_is_announced_once() {
    let home = Home::new();
    let announces = || {
        let _server = home.serve(&[]).unwrap();
        home.read("log").contains("new key")
    };
    assert_eq!([announces(), announces()], [true, false]);
}

#[test]
fn a_taken_udp_port_is_fatal_only_if_roce_was_named() {
    let home = Home::new();
    let taken = UdpSocket::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let error = home
        .serve(&["--udp-port", &port, "--transport", "roce,tcp"])
        .unwrap_err();
    assert!(
        error.contains("is taken") && error.contains("--udp-port"),
        "{error}"
    );

    let _server = home.serve(&["--udp-port", &port]).unwrap();
    assert!(
        home.read("log")
            .contains(&format!("UDP port {port} is taken"))
    );
    assert!(matches!(home.ports(), [Some(_), Some(_), None]));
}

#[test]
fn a_taken_rdma_port_is_fatal_only_if_iwarp_was_named() {
    let home = Home::new();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let error = home
        .serve(&["--rdma-port", &port, "--transport", "iwarp"])
        .unwrap_err();
    assert!(error.contains("choose another with --rdma-port"), "{error}");

    let _server = home.serve(&["--rdma-port", &port]).unwrap();
    let banner = home.read("log");
    assert!(banner.contains("but cannot serve iwarp"), "{banner}");
    assert!(
        banner.contains(&format!("RoCE port {port}")) && !banner.contains("iWARP port"),
        "{banner}"
    );
}

#[test]
fn a_server_that_cannot_start_says_why_and_gives_advice() {
    let home = Home::new();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    for (options, advice) in [
        (&["--port", &port][..], "choose another with --port"),
        (&["--listen", "0.0.0.0"], "with --allow"),
        (&["--allow", "example"], "expected an IP address"),
        (&["--squash-to", "1000"], "such as 1000:1000"),
        (&["--all-squash", "--no-root-squash"], "cannot be used with"),
    ] {
        let error = home.serve(options).unwrap_err();
        assert!(error.contains(advice), "{error}");
    }
    fs::remove_dir(home.0.path().join(EXPORT)).unwrap();
    assert!(home.serve(&[]).unwrap_err().contains("No such file"));
    fs::write(home.0.path().join(EXPORT), "").unwrap();
    assert!(
        home.serve(&[])
            .unwrap_err()
            .to_lowercase()
            .contains("not a directory")
    );
}
