//! Kerberos, with a KDC of the test's own.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use flitfs_test_support::{Checked, Kdc, eventually, read_record, record, wrapped};

use super::relay::Relay;
use super::{assert_contains, holds_data, home};
use crate::home::{EXPORT, Home, Server, own_user};
use crate::raw_rpc::connect;

struct Realm {
    home: Home,
    kdc: Kdc,
    keytab: PathBuf,
    /// The ticket of the user who runs the test.
    ticket: PathBuf,
}

impl Realm {
    fn start() -> Self {
        let kdc = Kdc::start();
        let user = Command::new("id").arg("-un").succeeds();
        Self {
            home: home(),
            keytab: kdc.keytab(&["nfs/localhost"]),
            ticket: kdc.ticket_cache(user.trim(), HOUR),
            kdc,
        }
    }

    fn serve_under(&self, wrapper: &[&str], options: &str) -> Result<Server, String> {
        let mut flitfs = wrapped(wrapper, flitfs_test_support::flitfs_path!());
        flitfs.envs(self.kdc.environment());
        let options = format!("--keytab {} {options}", self.keytab.display());
        self.home
            .serve_with(flitfs, &Vec::from_iter(options.split_whitespace()))
    }

    fn serve(&self, options: &str) -> Server {
        self.serve_under(&[], &format!("--rw --no-root-squash {options}"))
            .unwrap()
    }

    fn client_with(&self, ticket: &Path, port: u16, line: &str) -> Command {
        let mut command = self.home.client_at(port, "me", line);
        command
            .envs(self.kdc.environment())
            .env("KRB5CCNAME", ticket);
        command
    }

    fn client(&self, line: &str) -> Command {
        self.client_with(&self.ticket, self.home.port("tcp_port"), line)
    }
}

#[test]
#[ignore = "needs MIT's KDC"]
fn each_flavor_carries_data_over_tcp_and_rdma() {
    let realm = Realm::start();
    let _server = realm.serve("");
    let [_, rdma, udp] = realm.home.ports().map(Option::unwrap);
    for flavor in ["krb5", "krb5i", "krb5p"] {
        for (transport, version) in [
            ("tcp", "3"),
            ("tcp", "4.2"),
            ("roce", "4.2"),
            ("iwarp", "3"),
        ] {
            let options = format!(
                "--sec {flavor} --transport {transport} --nfs-version {version} --rdma-port {rdma} --udp-port {udp}"
            );
            realm
                .home
                .copies_both_ways(|line| realm.client(line), &options);
        }
    }
    let probe = format!("probe @/data --rdma-port {rdma} --udp-port {udp} --transport iwarp");
    assert_contains(&realm.client(&probe).succeeds(), &["sec=krb5p"]);
}

#[test]
#[ignore = "needs MIT's KDC"]
fn the_principal_decides_who_calls_and_the_client_finds_the_flavor_by_itself() {
    let realm = Realm::start();
    let _server = realm.serve("--sec krb5i --secure");
    let port = realm.home.port("tcp_port");
    let stranger = realm.kdc.ticket_cache("stranger", HOUR);
    let owner = own_user();
    for version in ["", " --nfs-version 4.1"] {
        let read = format!("cat @/secret{version}");
        assert_eq!(realm.client(&read).succeeds(), "secret");
        if owner != "65534:65534" {
            assert_contains(
                &realm.client_with(&stranger, port, &read).fails(),
                &["permission denied"],
            );
        }
        for flavor in ["sys", "krb5", "krb5p"] {
            let said = realm.client(&format!("{read} --sec {flavor}")).fails();
            assert_contains(&said, &["give --sec krb5i"]);
        }
    }
}

#[test]
#[ignore = "needs MIT's KDC"]
fn only_krb5p_hides_the_data() {
    let realm = Realm::start();
    let _server = realm.serve("");
    for (flavor, is_visible) in [("krb5i", true), ("krb5p", false)] {
        let relay = Relay::start(realm.home.port("tcp_port"), |_, _| {});
        let client = |line: &str| realm.client_with(&realm.ticket, relay.port, line);
        realm
            .home
            .copies_both_ways(client, &format!("--sec {flavor}"));
        assert_eq!(holds_data(&relay.records.lock().concat()), is_visible);
    }
}

#[test]
#[ignore = "needs MIT's KDC"]
fn a_replayed_call_gets_no_reply_and_has_no_effect() {
    let realm = Realm::start();
    let _server = realm.serve("--metrics 127.0.0.1:0");
    let port = realm.home.port("tcp_port");
    let made = realm.home.path(EXPORT).join("made-once");
    let relay = Relay::start(port, spoil_destroy);
    let mkdir = "mkdir @/made-once --sec krb5 --nfs-version 3";
    realm
        .client_with(&realm.ticket, relay.port, mkdir)
        .succeeds();
    fs::remove_dir(&made).unwrap();

    let records = relay.records.lock();
    let is_mkdir = |message: &&Vec<u8>| message[4..8] == [0; 4] && message[20..24] == [0, 0, 0, 9];
    let mut stream = connect(port);
    stream
        .write_all(&record(records.iter().find(is_mkdir).unwrap()))
        .unwrap();
    assert!(read_record(&stream).is_err());
    assert!(!made.exists());
    realm.home.await_log("repeats a sequence number");
    assert_contains(
        &realm.home.http_get("/metrics"),
        &["flitfs_kerberos_forgeries_total 1"],
    );
}

#[test]
#[ignore = "needs MIT's KDC"]
fn an_altered_call_or_reply_is_not_taken() {
    fn flip_if_long(message: &mut [u8]) {
        if message.len() > 50_000 {
            message[40_000] ^= 1;
        }
    }
    let realm = Realm::start();
    let _server = realm.serve("");
    let port = realm.home.port("tcp_port");
    fs::write(realm.home.path("local"), [1; 60_000]).unwrap();
    let calls = Relay::start(port, |message, is_call| {
        if is_call {
            flip_if_long(message)
        }
    });
    let replies = Relay::start(port, |message, is_call| {
        if !is_call {
            flip_if_long(message)
        }
    });
    // This turns a version 3 LOOKUP into a REMOVE, which has the same arguments.
    let headers = Relay::start(port, |message, is_call| {
        if is_call && message[12..24] == [0, 1, 0x86, 0xa3, 0, 0, 0, 3, 0, 0, 0, 3] {
            message[23] = 12;
        }
    });
    for flavor in ["krb5i", "krb5p"] {
        let run = |relay: &Relay, line| {
            realm
                .client_with(&realm.ticket, relay.port, &format!("{line} --sec {flavor}"))
                .fails()
        };
        run(&calls, "cp local @/up");
        assert!(!realm.home.path(EXPORT).join("up").exists());
        assert_contains(&run(&replies, "cp @/data down"), &["altered on the way"]);
        assert!(!realm.home.path("down").exists());
        run(&headers, "cat @/secret --nfs-version 3");
        assert!(realm.home.path(EXPORT).join("secret").exists());
    }
    realm.home.await_log("altered on the way");
}

#[test]
#[ignore = "needs MIT's KDC"]
fn a_copy_outlives_a_restart_that_loses_its_context() {
    let realm = Realm::start();
    let server = realm.serve("");
    let port = realm.home.port("tcp_port");
    let data = flitfs_test_support::pattern(40 << 20);
    fs::write(realm.home.path(EXPORT).join("long"), &data).unwrap();
    let mut cat = realm
        .client("cat @/long --sec krb5")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    // The full pipe holds the rest of the file back.
    let mut first = [0];
    std::io::Read::read_exact(cat.stdout.as_mut().unwrap(), &mut first).unwrap();
    drop(server);
    let _server = realm
        .home
        .serve_again(port, |port| realm.serve_under(&[], port));
    let rest = cat.wait_with_output().unwrap();
    assert!(rest.status.success() && rest.stdout == data[1..]);
}

#[test]
#[ignore = "needs MIT's KDC"]
fn mount_tells_nothing_of_an_exports_names_to_an_unproved_user() {
    let realm = Realm::start();
    fs::create_dir(realm.home.path(EXPORT).join("dir")).unwrap();
    let _server = realm.serve("");
    let status = |path: &str| {
        let call = flitfs_rpc::CallHeader {
            xid: 1,
            procedure: crate::raw_rpc::procedure::<flitfs_nfs::mount::Mount>(),
            credential: crate::nfs3_client::root_credential(),
        };
        let mut message = flitfs_xdr::Encode::to_message(&call);
        message.put(path.as_bytes());
        let mut stream = connect(realm.home.port("tcp_port"));
        stream
            .write_all(&record(&message.into_bytes().unwrap()))
            .unwrap();
        read_record(&stream).unwrap()[27]
    };
    const ACCES: u8 = 13;
    assert_eq!(
        ["/", "/dir", "/data", "/missing"].map(status),
        [0, ACCES, ACCES, ACCES]
    );
}

#[test]
#[ignore = "needs MIT's KDC and faketime"]
fn each_failure_gets_its_cause_and_its_cure() {
    let realm = Realm::start();
    let list = "ls @/ --sec krb5i";
    let server = realm.home.serve(&[]).unwrap();
    assert_contains(
        &realm.client(list).fails(),
        &["does not offer Kerberos", "--keytab"],
    );
    drop(server);

    let server = realm.serve("");
    let port = realm.home.port("tcp_port");
    let no_ticket = realm
        .client_with(Path::new("/nonexistent"), port, "ls @/")
        .fails();
    assert_contains(&no_ticket, &["No Kerberos credentials", "kinit"]);
    let brief = realm.kdc.ticket_cache("brief", Duration::from_secs(1));
    let expired = eventually(|| {
        let output = realm.client_with(&brief, port, list).output().unwrap();
        Some(String::from_utf8(output.stderr).unwrap()).filter(|_| !output.status.success())
    });
    assert_contains(&expired, &["expired", "kinit"]);
    let mut by_address = realm.client(&format!("ls nfs://127.0.0.1:{port}/ --sec krb5"));
    assert_contains(
        &by_address.fails(),
        &["not found in Kerberos database", "host name"],
    );
    drop(server);

    let library = Command::new("sh")
        .args(["-c", "ls /usr/lib/*/faketime/libfaketimeMT.so.1"])
        .succeeds();
    let preload = format!("LD_PRELOAD={}", library.trim());
    let late = ["env", &preload, "FAKETIME=+20m", "DONT_FAKE_MONOTONIC=1"];
    let _server = realm.serve_under(&late, "").unwrap();
    assert_contains(&realm.client(list).fails(), &["clocks", "NTP"]);
    realm.home.await_log("set the clocks");
    let probe = realm.client("probe @/ --sec krb5i").output().unwrap();
    assert_contains(&String::from_utf8(probe.stdout).unwrap(), &["NTP"]);
}

#[test]
#[ignore = "needs MIT's KDC"]
fn the_server_ends_a_context_with_its_ticket() {
    let realm = Realm::start();
    realm.kdc.set_clock_skew(Duration::from_secs(2));
    let _server = realm.serve("");
    let port = realm.home.port("tcp_port");
    let relay = Relay::start(port, spoil_destroy);
    eventually(|| {
        let ticket = realm.kdc.ticket_cache("brief", Duration::from_secs(3));
        relay.records.lock().clear();
        let listed = realm
            .client_with(&ticket, relay.port, "ls @/ --sec krb5")
            .output();
        listed.unwrap().status.success().then_some(())
    });
    let records = relay.records.lock();
    let is_data =
        |it: &&Vec<u8>| it[4..8] == [0; 4] && it[24..28] == [0, 0, 0, 6] && it[36..40] == [0; 4];
    let call = record(records.iter().find(is_data).unwrap());
    // While the context lasts, this is a replay and gets no reply.
    let denial = eventually(|| {
        let mut stream = connect(port);
        stream.write_all(&call).unwrap();
        read_record(&stream).ok()
    });
    assert_eq!(
        denial[8..],
        [0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 14],
        "RPCSEC_GSS_CTXPROBLEM"
    );
}

/// Changes the handle in a call that would destroy a context, so that the context stays valid.
fn spoil_destroy(message: &mut [u8], is_call: bool) {
    if is_call && message[24..28] == [0, 0, 0, 6] && message[36..40] == [0, 0, 0, 3] {
        message[52] ^= 1;
    }
}

const HOUR: Duration = Duration::from_secs(3600);
