//! A server that admits only holders of a key.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Stdio;

use flitfs_nfs::v3;
use flitfs_rpc::client::{Client, ReplySize};
use flitfs_rpc::{AuthStatus, Error, Refusal, Transport};
use flitfs_test_support::{Checked, flitfs_path, read_record, record, wait_until, wrapped};
use rustix::process::geteuid;

use super::{assert_contains, holds_data, home};
use crate::home::{EXPORT, Home, own_user};
use crate::nfs3_client::{Nfs3Client, root_credential};
use crate::raw_rpc::{connect, procedure};

/// The options of a server on loopback for `me` and `colleague`.
fn with_colleague(home: &Home) -> String {
    format!("--rw --allow-key {}=4321:4321", home.key_of("colleague"))
}

#[test]
fn a_key_is_made_once_however_many_processes_start_together() {
    let home = Home::new();
    let start = |_| {
        home.as_user("me")
            .arg("key")
            .stdout(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let printed = [(); 8]
        .map(start)
        .map(|it| it.wait_with_output().unwrap().stdout);
    let word = format!("{}\n", home.key_of("me"));
    assert!(printed.iter().all(|it| it == word.as_bytes()));
    assert!(!word.contains(['=', ' ']));

    let directory = home.path("me/flitfs");
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    assert_eq!(directory.metadata().unwrap().mode() & 0o777, 0o700);
    assert_eq!(
        directory.join("key").metadata().unwrap().mode() & 0o777,
        0o600
    );
}

#[test]
fn a_key_that_others_can_read_or_that_is_damaged_is_refused_and_left_alone() {
    let home = Home::new();
    home.key_of("me");
    let file = home.path("me/flitfs/key");
    fs::set_permissions(&file, PermissionsExt::from_mode(0o640)).unwrap();
    assert_contains(
        &home.as_user("me").arg("key").fails(),
        &["flitfs/key", "must be 0600"],
    );
    fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
    fs::write(&file, "damaged").unwrap();
    assert_contains(
        &home.as_user("me").arg("key").fails(),
        &["not an Ed25519 private key"],
    );
    assert_eq!(fs::read(file).unwrap(), b"damaged");
}

#[test]
#[ignore = "needs a network namespace"]
fn listening_without_allow_admits_the_serving_users_key_and_no_other() {
    // The server binds an address that is not loopback's, so it needs a network of its own.
    let unshare = ["unshare", "--map-root-user", "--net"];
    if !flitfs_test_support::is_rerun_under(&unshare) {
        return;
    }
    let setup = "ip link set lo up && ip address add 192.0.2.1/32 dev lo";
    wrapped(&["sh", "-c"], setup).succeeds();
    let home = home();
    let _server = home.serve_as("me", "--listen 192.0.2.1").unwrap();
    assert_eq!(home.ports()[1..], [None, None]);

    let banner = home.read("log");
    let commands = banner
        .lines()
        .filter_map(|line| line.strip_prefix("  flitfs ls"));
    let [own, colleague] = Vec::from_iter(commands).try_into().unwrap();
    let list = |user, words: &str| {
        let mut command = home.as_user(user);
        command.arg("ls").args(words.split_whitespace());
        command
    };
    assert_eq!(list("me", own).succeeds(), "data\nsecret\n");
    assert_contains(
        &list("other", colleague).fails(),
        &["does not admit our key"],
    );
}

#[test]
fn the_serving_user_needs_no_option_in_any_version() {
    let home = home();
    let _server = home.serve_as("me", &with_colleague(&home)).unwrap();
    for options in ["--nfs-version 3", "--nfs-version 4.1", "--connections 3"] {
        home.copies_both_ways(|line| home.client("me", line), options);
    }
    assert_eq!(home.client("me", "cat @/secret").succeeds(), "secret");
}

#[test]
fn a_colleague_is_one_user_whatever_their_calls_claim() {
    let home = home();
    let options = format!(
        "{} --allow-key {}",
        with_colleague(&home),
        home.key_of("guest")
    );
    let _server = home.serve_as("me", &options).unwrap();
    let mine = home.key_of("me");

    let unknown = home.client("colleague", "ls @/").fails();
    assert_contains(
        &unknown,
        &["neither ours nor known", &format!("--server-key {mine}")],
    );
    home.client("colleague", &format!("ls @/ --server-key {mine}"))
        .succeeds();
    for version in ["3", "4.2"] {
        for uid in [0, geteuid().as_raw()] {
            let line = format!("cat @/secret --nfs-version {version} --uid {uid}");
            assert_contains(
                &home.client("colleague", &line).fails(),
                &["permission denied"],
            );
        }
    }
    if geteuid().is_root() {
        for (user, uid) in [("colleague", 4321), ("guest", 65534), ("me", 0)] {
            let line = format!("mkdir @/{user} --uid 1 --server-key {mine}");
            home.client(user, &line).succeeds();
            assert_eq!(home.path(EXPORT).join(user).metadata().unwrap().uid(), uid);
        }
    }
}

#[test]
fn another_key_gets_nothing_and_both_ends_say_how_to_let_it_in() {
    let home = home();
    let options = format!("{} --metrics 127.0.0.1:0", with_colleague(&home));
    let _server = home.serve_as("me", &options).unwrap();
    let cure = format!("--allow-key {}", home.key_of("stranger"));
    let trust = format!("--server-key {}", home.key_of("me"));
    assert_contains(
        &home
            .client("stranger", &format!("cat @/data {trust}"))
            .fails(),
        &[&cure],
    );
    home.await_log(&cure);

    let probe = home.client("stranger", "probe @/ --json").output().unwrap();
    let report: serde_json::Value = serde_json::from_slice(&probe.stdout).unwrap();
    assert_eq!(report["failure"]["cause"], "key");
    assert_contains(report["failure"]["cure"].as_str().unwrap(), &[&cure]);
    assert!(
        !home
            .http_get("/metrics")
            .contains("flitfs_key_refusals_total 0")
    );
}

#[test]
fn allow_narrows_the_hosts_of_keys_and_admits_nobody_by_itself() {
    let home = home();
    let options = format!("{} --allow 127.0.0.0/8", with_colleague(&home));
    let _server = home.serve_as("me", &options).unwrap();
    home.client("me", "ls @/").succeeds();
    assert_contains(
        &home.client("stranger", "ls @/").fails(),
        &["neither ours nor known"],
    );

    let exports = format!("{:?} 192.0.2.0/24(insecure)", home.path("elsewhere"));
    fs::create_dir(home.path("elsewhere")).unwrap();
    fs::write(home.path("exports"), exports).unwrap();
    drop(_server);
    let options = format!("--exports exports --allow-key {}", home.key_of("colleague"));
    let _server = home.serve_as("me", &options).unwrap();
    let line = format!("ls @{}", home.path("elsewhere").display());
    assert_contains(&home.client("me", &line).fails(), &["the server refuses"]);
}

#[tokio::test]
async fn a_stolen_handle_is_of_no_use_on_a_clear_connection_or_with_another_key() {
    let home = home();
    let _server = home.serve_as("me", &with_colleague(&home)).unwrap();
    let own = Nfs3Client(home.connect_as("me").await);
    let file = own.lookup(own.mount("/").await.unwrap(), "secret").await;
    assert_eq!(own.read(file).await.unwrap(), "secret");

    let (addr, config) = home.endpoint(Transport::Tcp);
    let clear = Client::connect(addr, config).await.unwrap();
    let read = v3::Read {
        file,
        offset: 0,
        count: 100,
    };
    for client in [clear, home.connect_as("stranger").await] {
        for credential in [root_credential(), flitfs_rpc::Credential::None] {
            let call = client.call(
                procedure::<v3::Read>(),
                &credential,
                &read,
                ReplySize::new(512),
            );
            let refusal = Refusal::Auth(AuthStatus::TOO_WEAK);
            assert!(matches!(call.await, Err(Error::Refused(it)) if it == refusal));
        }
    }
    let colleague = Nfs3Client(home.connect_as("colleague").await);
    assert_eq!(colleague.read(file).await, Err(v3::Status::ACCES));
}

#[test]
fn a_known_server_that_declines_tls_or_shows_another_key_is_not_used() {
    let home = home();
    let server = home.serve_as("me", &with_colleague(&home)).unwrap();
    home.client("me", "ls @/").succeeds();
    let port = home.port("tcp_port");
    let file = home.keys_of("me").known_server_path("localhost", port);
    drop(server);

    let options = format!("--allow-key {}={}", home.key_of("me"), own_user());
    let other = home.serve_again(port, |port| {
        home.serve_as("other", &format!("{options} {port}"))
    });
    let said = home.client("me", "ls @/").fails();
    let shown = home.key_of("other").to_string();
    assert_contains(&said, &[file.to_str().unwrap(), "now shows", &shown]);
    drop(other);

    let clear = home.serve_again(port, |port| {
        home.serve_as("me", &format!("{port} --metrics 127.0.0.1:0"))
    });
    assert_contains(&home.client("me", "ls @/").fails(), &["shows none", "rm "]);
    let named = format!("ls @/ --server-key {shown}");
    assert_contains(&home.client("new", &named).fails(), &["declines TLS"]);
    let metrics = home.http_get("/metrics");
    let mut calls = metrics
        .lines()
        .filter(|it| it.starts_with("flitfs_calls_total"));
    assert!(calls.all(|line| line.ends_with(" 0")), "{metrics}");
    drop(clear);

    // Only the user can put another key in the place of a known one.
    let _other = home.serve_again(port, |port| {
        home.serve_as("other", &format!("{options} {port}"))
    });
    home.client("me", &named).succeeds();
    assert_eq!(fs::read_to_string(file).unwrap(), format!("{shown}\n"));
    let newer = format!("ls @/ --server-key {}", home.key_of("new"));
    assert_contains(&home.client("me", &newer).fails(), &[&shown]);
}

#[test]
fn no_capture_of_a_keyed_copy_holds_the_file_or_its_name() {
    let home = home();
    let server = home.serve_as("me", "--capture clear.pcap").unwrap();
    home.client("new", "cp @/data down").succeeds();
    server.stop();
    assert!(holds_data(&fs::read(home.path("clear.pcap")).unwrap()));

    let options = format!("{} --capture server.pcap", with_colleague(&home));
    let server = home.serve_as("me", &options).unwrap();
    home.client("me", "cp @/data first --capture client.pcap")
        .succeeds();
    server.stop();
    for name in ["server.pcap", "client.pcap"] {
        let capture = fs::read(home.path(name)).unwrap();
        assert!(capture.len() > super::DATA_BYTES && !holds_data(&capture));
        // A longer text than the name itself, which chance would put somewhere.
        assert!(!capture.windows(8).any(|it| it == b"\0\0\0\x04data"));
    }
}

#[test]
fn a_key_stays_hidden_behind_a_symlink_and_when_its_directory_is_replaced() {
    let home = home();
    let config = format!("{EXPORT}/.config");
    home.key_of(&config);
    let keys = home.keys_of(&config).path().to_owned();
    let dotfile = home.path(EXPORT).join("dotfile");
    fs::rename(keys.join("key"), &dotfile).unwrap();
    std::os::unix::fs::symlink(dotfile, keys.join("key")).unwrap();
    let _server = home.serve_as(&config, "--rw --no-root-squash").unwrap();
    home.client("me", "cat @/dotfile").fails();

    fs::rename(&keys, home.path("old-keys")).unwrap();
    home.client("me", "mkdir @/.config/flitfs").fails();
    home.key_of(&config);
    home.client("me", "cat @/.config/flitfs/key").fails();
    home.client("me", "mkdir @/flitfs").succeeds();
}

#[test]
fn an_export_of_the_home_directory_hides_the_key_even_if_that_is_made_later() {
    let home = home();
    let config = format!("{EXPORT}/.config");
    let _server = home.serve_as(&config, "--rw --no-root-squash").unwrap();
    home.key_of(&config);
    assert_eq!(home.client("me", "ls @/.config").succeeds(), "");
    fs::write(home.path("planted"), "").unwrap();
    for line in [
        "cat @/.config/flitfs/key",
        "cp planted @/.config/flitfs/key",
        "mv @/.config/flitfs @/open",
        "mv @/.config @/moved",
        "rm -r @/.config/flitfs",
    ] {
        for version in ["3", "4.2"] {
            home.client("me", &format!("{line} --nfs-version {version}"))
                .fails();
        }
    }
    assert!(
        home.path(&config)
            .join("flitfs/key")
            .metadata()
            .unwrap()
            .len()
            > 0
    );
}

/// Asks for TLS, and then sends nothing.
fn begin_handshake(port: u16) -> TcpStream {
    let words = [1u32, 0, 2, 100_003, 4, 0, 7, 0, 0, 0].map(u32::to_be_bytes);
    let mut stream = connect(port);
    stream.write_all(&record(words.as_flattened())).unwrap();
    assert!(
        read_record(&stream)
            .unwrap()
            .windows(8)
            .any(|it| it == b"STARTTLS")
    );
    stream
}

#[test]
fn unfinished_handshakes_are_bounded_in_number_and_time_and_keep_nobody_out() {
    let home = home();
    // Connections get a quarter of these descriptors, and handshakes a quarter of those.
    let mut flitfs = wrapped(&["prlimit", "--nofile=1024"], flitfs_path!());
    flitfs.env("XDG_CONFIG_HOME", home.path("me"));
    let options = with_colleague(&home);
    let _server = home
        .serve_with(flitfs, &Vec::from_iter(options.split(' ')))
        .unwrap();

    let streams = Vec::from_iter((0..300).map(|_| begin_handshake(home.port("tcp_port"))));
    assert_eq!(home.client("me", "cat @/secret").succeeds(), "secret");
    let is_open = |&stream: &&TcpStream| {
        stream.set_nonblocking(true).unwrap();
        stream
            .peek(&mut [0])
            .is_err_and(|it| it.kind() == std::io::ErrorKind::WouldBlock)
    };
    assert!(streams.iter().filter(is_open).count() <= 64);
    wait_until(|| streams.iter().filter(is_open).count() == 0);
}

#[test]
fn options_that_contradict_keys_are_refused() {
    let home = home();
    let key = home.key_of("colleague");
    for (options, cause) in [
        (
            format!("--allow-key {key} --transport roce,tcp"),
            "--clear-rdma",
        ),
        (
            format!("--allow-key {key}=1:1 --allow-key {key}=2:2"),
            "only once",
        ),
        (format!("--allow-key {key}x"), "not a public key"),
        (
            format!("--allow-key {key} --clear-rdma --capture c"),
            "session's ID",
        ),
        ("--clear-rdma".into(), "--allow-key"),
    ] {
        assert_contains(&home.serve_as("me", &options).unwrap_err(), &[cause]);
    }
}
