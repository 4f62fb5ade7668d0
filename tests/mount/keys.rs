//! Mounts of a server that knows its callers by their keys.

use flitfs_test_support::{Checked, eventually};

use crate::harness::Server;

#[test]
fn a_mount_with_keys_keeps_its_writes_and_locks_across_a_restart() {
    for (version, options) in [
        ("3", ""),
        ("4.2", ""),
        ("4.2", "--transport roce --clear-rdma"),
    ] {
        let mut server = Server::start_with_keys();
        let mount = server.mount(version, options);
        let mut python = mount.python();
        python.exec("import fcntl; file = open('file', 'w'); file.write('before '); file.flush()");
        if version != "3" {
            python.exec("fcntl.lockf(file, fcntl.LOCK_EX)");
        }
        server.restart();
        python.exec("file.write('after'); file.close()");
        assert_eq!(server.run("cat file"), "before after");
    }
}

#[test]
fn a_mount_with_keys_is_not_opened_to_other_users() {
    let server = Server::start_with_keys();
    let dir = tempfile::tempdir().unwrap();
    let url = format!("nfs://127.0.0.1:{}/", server.port("tcp_port"));
    let mut mount = server.flitfs("me");
    let said = mount
        .args(["mount", "--allow-other", &url])
        .arg(dir.path())
        .fails();
    assert!(
        said.contains("key") && said.contains("--allow-other"),
        "{said}"
    );
}

#[test]
fn what_is_written_while_the_key_is_refused_is_kept() {
    let mut server = Server::start_with_keys();
    let own = server.flitfs("me").arg("key").succeeds();
    let mount = server.mount_as("colleague", "4.2", &format!("--server-key {own}"));
    let mut python = mount.python();
    python.exec("import os; file = os.open('file', os.O_WRONLY | os.O_CREAT)");
    python.exec("os.write(file, b'one '); os.fsync(file)");

    let only_own = vec![format!("--allow-key={}", own.trim()), "--clear-rdma".into()];
    let with_colleague = std::mem::replace(&mut server.key_options, only_own);
    server.restart();
    python.begin("os.write(file, b'two'); os.fsync(file)");
    eventually(|| mount.log().contains("is kept until").then_some(()));
    server.key_options = with_colleague;
    server.restart();
    assert_eq!(python.answer(), "None");
    assert_eq!(server.run("cat file"), "one two");
}

#[test]
fn nothing_goes_to_whoever_takes_the_rdma_port_of_a_server_with_keys() {
    let mut server = Server::start_with_keys();
    let mount = server.mount("4.2", "--transport roce --clear-rdma --timeout 3");
    let mut python = mount.python();
    let stranger = server.replace_rdma_by_stranger();
    python.begin("import os; os.mkdir('SECRET')");
    eventually(|| mount.log().contains("not responding").then_some(()));
    drop(stranger);
    assert!(
        !server
            .strangers_capture()
            .windows(6)
            .any(|it| it == b"SECRET")
    );
    server.restart();
    assert_eq!(python.answer(), "None");
}
