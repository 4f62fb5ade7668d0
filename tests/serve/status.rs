//! `flitfs status`.

use std::ffi::OsStr;
use std::fs::Permissions;
use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::{fs, thread};

use flitfs_client::LockKind::{Exclusive, Shared};
use flitfs_client::{Cause, Client, Options, Transport, Url, Version};
use flitfs_test_support::{Checked, flitfs, flitfs_path, until, wrapped};
use rustix::process::Uid;
use serde_json::json;

use crate::home::{EXPORT, Home, Server, own_user};

fn serve(home: &Home) -> Server {
    home.serve(&["--rw", "--all-squash", "--squash-to", &own_user()])
        .unwrap()
}

async fn connect(home: &Home, version: Version, transport: Transport) -> Client {
    let mut options = Options::default();
    options.transport = Some(transport);
    options.nfs_version = Some(version);
    options.rdma_port = home.port("rdma_port");
    let url = Url::parse(format!("nfs://127.0.0.1:{}/", home.port("tcp_port"))).unwrap();
    Client::connect(&url, &options).await.unwrap()
}

/// The start of the name of the socket of a server in `home`.
fn socket_prefix(home: &Home) -> String {
    let state = home.path("state").metadata().unwrap();
    format!("flitfs-status/{}:{}/", state.dev(), state.ino())
}

/// A socket that has the name of a server in `home`.
fn bind_like_a_server(home: &Home, nonce: u64) -> UnixListener {
    let name = format!("{}{nonce}", socket_prefix(home));
    UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap()
}

/// Gives one answer to every request. It must end before its home does, because another test's
/// state directory may then get the same inode.
struct FakeServer(UnixListener);

impl FakeServer {
    fn start(listener: UnixListener, answer: &'static str) -> Self {
        let accepting = listener.try_clone().unwrap();
        thread::spawn(move || {
            for mut stream in accepting.incoming().map_while(Result::ok) {
                _ = stream.read_to_end(&mut Vec::new());
                _ = stream.write_all(answer.as_bytes());
            }
        });
        Self(listener)
    }
}

impl Drop for FakeServer {
    fn drop(&mut self) {
        rustix::net::shutdown(&self.0, rustix::net::Shutdown::Both).unwrap();
    }
}

#[tokio::test]
async fn each_client_is_shown_with_its_version_its_transport_and_what_it_holds() {
    let home = Home::new();
    let server = serve(&home);
    assert!(home.status().succeeds().ends_with("\nNo clients\n"));
    let _v3 = connect(&home, Version::V3, Transport::Iwarp).await;
    let v4 = connect(&home, Version::V4_1, Transport::Tcp).await;
    v4.create_dir("/dir", 0o755).await.unwrap();
    let odd = OsStr::from_bytes(b"/dir/\x1b\xff");
    let locked = v4.create_new("/locked", 0o644).await.unwrap();
    locked.lock(..10, Exclusive).await.unwrap();
    locked.lock(20.., Shared).await.unwrap();
    let _odd = v4.create_new(odd, 0o644).await.unwrap();
    let _removed = v4.create_new("/removed", 0o644).await.unwrap();
    let export = home.path(EXPORT);
    fs::rename(export.join("locked"), export.join("moved")).unwrap();
    fs::remove_file(export.join("removed")).unwrap();

    let status = home.status_json();
    assert_eq!(status["pid"], server.pid().as_raw_pid());
    assert_eq!(status["directory"], export.to_str().unwrap());
    assert_eq!(status["lock_service"], "no-rpcbind");
    let [v3, v4] = &status["clients"].as_array().unwrap()[..] else {
        panic!("{status}");
    };
    let expected = json!({
        "id": null, "address": "127.0.0.1", "name": null, "version": "3", "transports": ["iwarp"],
        "expired": false, "opens": [], "locks": [], "delegations": [],
        "security": ["none"], "principal": null,
    });
    assert_eq!(*v3, expected);
    assert_eq!(
        (&v4["version"], &v4["transports"]),
        (&json!("4.1"), &json!(["tcp"]))
    );
    let opens = v4["opens"].as_array().unwrap();
    let paths = Vec::from_iter(opens.iter().map(|open| open["path"].clone()));
    assert_eq!(paths, [json!(null), json!(odd.as_bytes()), json!("/moved")]);
    let locks = json!([
        { "export": "/", "path": "/moved", "type": "write", "first": 0, "last": 9 },
        { "export": "/", "path": "/moved", "type": "read", "first": 20, "last": null },
    ]);
    assert_eq!(v4["locks"], locks);

    let text = home.status().succeeds();
    for expected in [
        r#"the\u{1b}export" as /"#,
        "\nClient 127.0.0.1, NFSv3 over iwarp\n",
        "\nClient 127.0.0.1, NFSv4.1 over tcp\n",
        "  open:       a removed or stalled file in / (",
        "  lock:       /moved (write, bytes 0 to 9)\n  lock:       /moved (read, from byte 20)\n",
        r"/dir/\x1b\xff (",
    ] {
        assert!(text.contains(expected), "no {expected:?} in {text}");
    }
}

#[tokio::test]
async fn an_evicted_client_loses_its_lock_and_no_other_client_does() {
    let home = Home::new();
    let _server = serve(&home);
    let evicted = connect(&home, Version::V4_2, Transport::Tcp).await;
    let lost = evicted.create_new("/lost", 0o644).await.unwrap();
    lost.lock(.., Exclusive).await.unwrap();
    let id = home.status_json()["clients"][0]["id"].clone();
    let other = connect(&home, Version::V4_2, Transport::Tcp).await;
    let kept = other.create_new("/kept", 0o644).await.unwrap();
    kept.lock(.., Exclusive).await.unwrap();

    let evict = |target: &str| home.status().args(["--evict", target]).output().unwrap();
    let refused = evict("0123456789ab");
    assert!(!refused.status.success());
    assert!(String::from_utf8_lossy(&refused.stderr).contains("has the ID or address"));
    assert!(evict(id.as_str().unwrap()).status.success());
    assert!(home.read("log").contains("is evicted by the administrator"));
    let wanted = other.open("/lost").await.unwrap();
    assert!(wanted.try_lock(.., Shared).await.unwrap());
    let error = lost.write_at(0, "late").await.unwrap_err();
    assert!(matches!(error.cause(), Cause::LockLost), "{error}");
    kept.write_at(0, "data").await.unwrap();

    assert!(evict("127.0.0.1").status.success());
    assert!(kept.write_at(0, "late").await.is_err());
}

#[tokio::test]
async fn exports_that_are_left_out_are_shown_with_the_cause_until_they_are_served() {
    let home = Home::new();
    let (present, absent) = (home.path("present"), home.path("absent"));
    fs::create_dir(&present).unwrap();
    let exports = format!("{present:?} 127.0.0.1(rw)\n{absent:?} 127.0.0.1(ro)\n");
    fs::write(home.path("exports"), exports).unwrap();
    fs::create_dir(home.path("exports.d")).unwrap();
    std::os::unix::fs::symlink("more.exports", home.path("exports.d/more.exports")).unwrap();
    let _server = home.serve(&["--exports", "exports"]).unwrap();
    let status = home.status_json();
    let served = json!([{
        "path": present, "clients": ["127.0.0.1(rw,sync,secure,root_squash)"], "stalled": false,
    }]);
    assert_eq!(status["exports"], served);
    assert_eq!(status["exports_file"], json!(home.path("exports")));
    assert_eq!(status["left_out"][0]["path"], json!(absent));
    let cause = status["left_out"][0]["causes"][0].as_str().unwrap();
    assert!(cause.starts_with("exports:2: cannot export"), "{cause}");
    assert!(
        status["errors"][0]
            .as_str()
            .unwrap()
            .contains("more.exports"),
        "{status}"
    );
    assert!(home.status().succeeds().contains(cause));

    fs::create_dir(&absent).unwrap();
    until(async || home.status_json()["left_out"] == json!([])).await;
}

#[test]
fn without_a_server_the_error_says_so() {
    let home = Home::new();
    serve(&home).stop();
    let output = home.status().output().unwrap();
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success() && error.contains("no flitfs server runs"),
        "{error}"
    );
}

#[test]
fn a_server_is_found_without_naming_its_state_directory() {
    let home = Home::new();
    let server = serve(&home);
    // Other tests' servers come and go meanwhile, so the command itself may fail.
    let output = flitfs!().arg("status").output().unwrap();
    let expected = format!("Process {} serves", server.pid().as_raw_pid());
    assert!(String::from_utf8_lossy(&output.stdout).contains(&expected));
}

#[test]
#[ignore = "needs root, to become a second user"]
fn only_root_and_the_serving_user_are_answered() {
    let home = Home::new();
    let _server = home.serve_confined();
    let status = home.status().succeeds();
    assert!(status.starts_with("A server of user 65534 says:\nProcess "));
    assert_eq!(home.status_json()["uid"], 65534);
    let as_user = |uid: u32| {
        let mut command = wrapped(&["setpriv", &format!("--reuid={uid}")], flitfs_path!());
        command.args(home.status().get_args()).output().unwrap()
    };
    assert!(as_user(65534).status.success());
    let error = String::from_utf8(as_user(1000).stderr).unwrap();
    assert!(
        error.contains("runs as user 65534, and answers only"),
        "{error}"
    );

    // The server does not rely on the command's check.
    let prefix = socket_prefix(&home);
    let table = fs::read_to_string("/proc/net/unix").unwrap();
    let name = table.split(['@', '\n']).find(|it| it.starts_with(&prefix));
    let address = SocketAddr::from_abstract_name(name.unwrap()).unwrap();
    let answer_bytes = |uid| {
        let ask = || {
            rustix::thread::set_thread_uid(Uid::from_raw(uid)).unwrap();
            let mut stream = UnixStream::connect_addr(&address).unwrap();
            _ = stream.write_all(b"text");
            _ = stream.shutdown(std::net::Shutdown::Write);
            stream.read(&mut [0; 8]).unwrap_or(0)
        };
        thread::scope(|scope| scope.spawn(ask).join().unwrap())
    };
    assert_eq!([65534, 1000].map(answer_bytes), [8, 0]);
}

#[test]
fn a_server_that_answers_nonsense_does_not_hide_the_others() {
    let home = Home::new();
    let server = serve(&home);
    let _fake = FakeServer::start(bind_like_a_server(&home, 1), "\x1b[2J\n");
    assert!(home.status().succeeds().contains("\\u001b[2J\n"));
    let output = home.status().arg("--json").output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && error.contains("makes no sense"));
    let status: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(status["servers"][0]["pid"], server.pid().as_raw_pid());
}

#[tokio::test]
async fn a_socket_that_takes_no_more_connections_is_reported_and_not_waited_for() {
    let home = Home::new();
    fs::create_dir(home.path("state")).unwrap();
    let listener = bind_like_a_server(&home, 1);
    rustix::net::listen(&listener, 0).unwrap();
    // This fills the queue, unless another test's command has done so already.
    let name = format!("\0{}1", socket_prefix(&home));
    let _queued = tokio::net::UnixStream::connect(name).await;
    let error = home.status().fails();
    assert!(error.contains("cannot connect to a server"), "{error}");
}

#[tokio::test]
async fn json_escapes_the_control_characters_that_it_could_leave_as_they_are() {
    let home = Home::new();
    let _server = serve(&home);
    let client = connect(&home, Version::V4_2, Transport::Tcp).await;
    let _file = client.create_new("/\u{9b}\x7f", 0o644).await.unwrap();
    let json = home.status().arg("--json").succeeds();
    assert!(json.contains(r#""path": "/\u009b\u007f""#), "{json}");
}

#[test]
#[ignore = "needs root, to become a second user"]
fn another_users_socket_cannot_pass_for_the_server_of_a_state_directory() {
    let home = Home::new();
    let server = serve(&home);
    let bind = || {
        rustix::thread::set_thread_uid(Uid::from_raw(1000)).unwrap();
        bind_like_a_server(&home, 1)
    };
    fs::set_permissions(home.root(), Permissions::from_mode(0o755)).unwrap();
    let _fake = FakeServer::start(
        thread::scope(|scope| scope.spawn(bind).join().unwrap()),
        "1",
    );
    assert_eq!(home.status_json()["pid"], server.pid().as_raw_pid());
    let error = home.status().args(["--evict", "127.0.0.1"]).fails();
    assert!(error.contains("no client that can hold"), "{error}");
    server.stop();
    assert_eq!(home.status().succeeds(), "A server of user 1000 says:\n1");
}
