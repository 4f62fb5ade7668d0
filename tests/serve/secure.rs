//! `secure`: who is refused, and what the banner, the log, the client and the probe say about it.

use std::fs;
use std::io::Write;
use std::process::Output;

use flitfs_rpc::{CallHeader, Credential, Procedure};
use flitfs_test_support::{flitfs, record};
use flitfs_xdr::Encode;
use serde_json::Value;

use crate::home::{Home, Server};
use crate::raw_rpc::{connect, receive};

#[test]
fn a_refusal_is_logged_with_the_caller_and_advice_but_a_null_call_is_not() {
    let home = Home::new();
    let _server = home.serve(&["--secure"]).unwrap();
    let mut stream = connect(home.port("tcp_port"));
    let mut log_after_call = |version, number| {
        let header = CallHeader {
            xid: 1,
            procedure: Procedure {
                program: flitfs_nfs::v3::PROGRAM,
                version,
                number,
            },
            credential: Credential::None,
        };
        let call = header.to_message().into_bytes().unwrap();
        stream.write_all(&record(&call)).unwrap();
        receive(&mut stream);
        home.read("log")
    };
    for version in [2, 3, 4] {
        let log = log_after_call(version, 0);
        assert!(!log.contains("refused 127.0.0.1"), "{log}");
    }
    let log = log_after_call(3, 1);
    assert!(
        log.contains("refused 127.0.0.1") && log.contains("drop --secure"),
        "{log}"
    );
}

#[test]
fn the_banner_says_that_secure_refuses_rdma_unless_that_is_trusted() {
    let home = Home::new();
    let says_so = |options: &[&str]| {
        let _server = home.serve(options).unwrap();
        home.read("log").contains("--secure refuses it")
    };
    assert!(says_so(&["--secure"]));
    assert!(!says_so(&["--secure", "--trust-rdma"]));
}

#[test]
#[ignore = "needs root, to use a privileged port"]
fn no_version_reaches_a_secure_export_over_rdma() {
    for has_insecure in [false, true] {
        let home = Home::new();
        let (_server, path) = serve_secure_export(&home, has_insecure, &[]);
        for version in ["3", "4.1", "4.2"] {
            let line = format!("ls --nfs-version {version}");
            assert_eq!(run(&home, &line, &path).stdout, b"file\n");
            let refused = run(&home, &format!("{line} --transport iwarp"), &path);
            let error = String::from_utf8(refused.stderr).unwrap();
            assert!(error.contains("refuses RDMA to a `secure`"), "{error}");
        }
        let report = run(&home, "probe --json --timeout 30", &path).stdout;
        let report: Value = serde_json::from_slice(&report).unwrap();
        assert_eq!(report["failure"]["cause"], "secure_export", "{report:#}");
        let log = home.read("log");
        assert!(log.contains("secure exports refuse it"), "{log}");
        assert!(log.contains("secure, and RDMA has no privileged"), "{log}");
    }
}

#[test]
#[ignore = "needs root, to use a privileged port"]
fn every_version_reaches_a_secure_export_over_trusted_rdma() {
    let home = Home::new();
    let (_server, path) = serve_secure_export(&home, false, &["--trust-rdma"]);
    for version in ["3", "4.2"] {
        let line = format!("ls --transport iwarp --nfs-version {version}");
        assert_eq!(run(&home, &line, &path).stdout, b"file\n");
    }
}

/// Serves a `secure` export that holds one file, and returns its path too.
fn serve_secure_export(home: &Home, has_insecure: bool, options: &[&str]) -> (Server, String) {
    let top = home.root().display().to_string();
    let mut exports = format!("{top}/secure 127.0.0.1(no_root_squash)\n");
    if has_insecure {
        exports += &format!("{top}/insecure 127.0.0.1(insecure)\n");
    }
    fs::create_dir(format!("{top}/secure")).unwrap();
    fs::create_dir(format!("{top}/insecure")).unwrap();
    fs::write(format!("{top}/secure/file"), "").unwrap();
    fs::write(format!("{top}/exports"), exports).unwrap();
    let server = home.serve(&[&["--exports", "exports"], options].concat());
    (server.unwrap(), format!("{top}/secure"))
}

/// Runs a client command on the server's `path`.
fn run(home: &Home, line: &str, path: &str) -> Output {
    let [tcp, rdma, udp] = home.ports().map(Option::unwrap);
    flitfs!()
        .args(line.split(' '))
        .args([format!("--rdma-port={rdma}"), format!("--udp-port={udp}")])
        .arg(format!("nfs://127.0.0.1:{tcp}{path}"))
        .output()
        .unwrap()
}
