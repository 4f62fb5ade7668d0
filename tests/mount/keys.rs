//! Mounts of a server that knows its callers by their keys.

use flitfs_test_support::Checked;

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
        python.exec("fcntl.lockf(file, fcntl.LOCK_EX)");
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
    let mut mount = server.flitfs(&[]);
    let said = mount
        .args(["mount", "--allow-other", &url])
        .arg(dir.path())
        .fails();
    assert!(
        said.contains("key") && said.contains("--allow-other"),
        "{said}"
    );
}
