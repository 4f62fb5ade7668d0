//! How `flitfs serve` starts, what its banner and ready file say, and why it refuses to start.

use std::fs;
use std::net::{TcpListener, TcpStream, UdpSocket};

use flitfs_test_support::{Checked, flitfs};
use rustix::process::Signal;

use crate::home::{EXPORT, Home};

#[test]
fn the_ready_file_holds_the_bound_ports_and_is_removed_at_the_stop() {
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

        server.signal(signal);
        assert!(server.wait().success());
        assert!(!home.path("ready").exists());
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
        "clients find the lock service only through rpcbind (see --rpcbind)",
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
    let port = home.port("opa_port").to_string();
    let banner = home.read("log");
    assert!(
        banner.contains(&format!("(UDP {port}, LID 0xc000)")),
        "{banner}"
    );
    let (_, command) = banner.split_once("To use it:\n  flitfs ").unwrap();
    flitfs!().args(command.split_whitespace()).succeeds();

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
fn a_host_can_be_allowed_by_name() {
    let home = Home::new();
    let _server = home.serve(&["--allow", "localhost"]).unwrap();
    let banner = home.read("log");
    assert!(banner.contains("everyone on localhost\n"), "{banner}");
    assert!(!banner.contains("cannot connect"), "{banner}");
}

#[test]
fn the_banner_warns_of_allowed_hosts_that_reach_no_listening_address() {
    let home = Home::new();
    let exports = format!("{:?} 198.51.100.0/24 127.0.0.1", home.path("data"));
    fs::create_dir(home.path("data")).unwrap();
    fs::write(home.path("exports"), exports).unwrap();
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
fn a_local_client_that_hangs_up_at_once_is_not_logged_as_refused() {
    let home = Home::new();
    let server = home.serve(&[]).unwrap();
    let tcp = home.port("tcp_port");
    server.signal(Signal::STOP);
    drop(TcpStream::connect(("127.0.0.1", tcp)).unwrap());
    server.signal(Signal::CONT);
    // Connections are accepted in order, so once `ls` is served, the server has seen the first.
    let url = format!("nfs://127.0.0.1:{tcp}/");
    flitfs!()
        .args(["ls", "--transport", "tcp", &url])
        .succeeds();
    server.stop();
    let log = home.read("log");
    assert!(!log.contains("refused"), "{log}");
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
    assert!(banner.contains("Note: cannot serve iwarp"), "{banner}");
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
        (
            &["--allow", "192.0.2"],
            "expected a host name, an IP address",
        ),
        (&["--squash-to", "1000"], "such as 1000:1000"),
        (&["--all-squash", "--no-root-squash"], "cannot be used with"),
    ] {
        let error = home.serve(options).unwrap_err();
        assert!(error.contains(advice), "{error}");
    }
    fs::remove_dir(home.path(EXPORT)).unwrap();
    assert!(home.serve(&[]).unwrap_err().contains("No such file"));
    fs::write(home.path(EXPORT), "").unwrap();
    assert!(
        home.serve(&[])
            .unwrap_err()
            .to_lowercase()
            .contains("not a directory")
    );
}
