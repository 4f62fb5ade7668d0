//! A mount that several users share, or that they may not.

use crate::beside_local::operations_match;
use crate::harness::{Mount, Python, Server};

const SHARED: &str = "--allow-other --cache-seconds 1000";

#[test]
#[ignore = "needs root"]
fn pjdfstest_fails_nothing() {
    let server = Server::start();
    let mount = server.mount("4.2", "--allow-other");
    let report = mount.run("pjdfstest -c \"$PROJECT/lab/pjdfstest.toml\" -p \"$PWD\" || true");
    assert!(report.contains("Summary: 0 failed"), "{report}");
    // Far fewer would mean that the suite skipped its cases.
    let passed = report.lines().filter(|line| line.ends_with(" ok"));
    assert!(passed.count() >= 370, "{report}");
}

#[test]
#[ignore = "needs root"]
fn operations_on_a_shared_mount_give_what_they_give_locally() {
    operations_match("4.2", "--allow-other", &[]);
}

#[test]
#[ignore = "needs root"]
fn other_users_are_kept_out_of_a_private_mount() {
    let server = Server::start();
    server.run("chmod 777 .; echo public >file");
    let mount = server.mount("4.2", "");
    mount.run("cat file");
    let mut other = user(&mount, 1001, &[]);
    for call in [
        "open('file')",
        "os.stat('file')",
        "os.listdir()",
        "os.mkdir('d')",
    ] {
        assert_eq!(other.eval(call), "EACCES", "{call}");
    }
}

#[test]
#[ignore = "needs root"]
fn what_one_user_has_cached_stays_closed_to_another() {
    let server = Server::start();
    server.run(
        "mkdir -p closed/inner; echo secret | tee closed/inner/file private; ln -s x closed/link
        echo secret | tee denied; setfacl -m u:1002:- denied
        chmod 700 closed; chmod 600 private; chown -R 1001 closed private denied; sleep 0.1",
    );
    for version in ["3", "4.2"] {
        let mount = server.mount(version, SHARED);
        let [mut owner, mut other] = [1001, 1002].map(|id| user(&mount, id, &[]));
        for call in [
            "Path('closed/inner/file').read_text()",
            "Path('private').read_text()",
            "Path('denied').read_text()",
            "os.listdir('closed')",
            "os.stat('closed/inner/file')",
            "os.readlink('closed/link')",
            "os.listdir('closed/inner')",
            "os.close(os.open('private', O_WRONLY))",
        ] {
            // Later opens are made under a delegation.
            owner.exec(&format!("for _ in range(3): {call}"));
            assert_eq!(other.eval(call), "EACCES", "{call} on {version}");
        }
        assert_eq!(owner.eval("os.stat('closed/absent')"), "ENOENT");
        assert_eq!(other.eval("os.stat('closed/absent')"), "EACCES");
    }
}

#[test]
#[ignore = "needs root"]
fn closing_a_directory_shuts_out_a_user_who_has_been_in_it() {
    let server = Server::start();
    server.run("mkdir dir; touch dir/file");
    let mount = server.mount("4.2", SHARED);
    let mut other = user(&mount, 1001, &[]);
    other.exec("open('dir/file').close()");
    mount.run("chmod 700 dir");
    assert_eq!(other.eval("open('dir/file')"), "EACCES");
}

#[test]
#[ignore = "needs root"]
fn each_call_carries_its_callers_user_and_groups() {
    let server = Server::start();
    server.run("install -d -m 770 -g 2000 team");
    for version in ["3", "4.2"] {
        let mount = server.mount(version, SHARED);
        let mut member = user(&mount, 1001, &[1999, 2000]);
        member.exec("_ = Path('team/file').write_text('x')");
        assert_eq!(user(&mount, 1001, &[]).eval("open('team/file')"), "EACCES");
        let made = server.run("stat -c '%u %g %s' team/file; rm team/file");
        assert_eq!(made, "1001 1001 1\n");
    }
}

#[test]
#[ignore = "needs root"]
fn a_cached_name_does_not_bring_back_attributes_from_before_an_open() {
    let server = Server::start();
    server.run("touch file");
    let mount = server.mount("3", SHARED);
    assert_eq!(mount.run("stat -c %s file"), "0\n");
    server.run("echo grown >file");
    assert_eq!(mount.run("cat file; stat -c %s file"), "grown\n6\n");
}

/// A process in the mount, whose user and group are both `id`.
fn user(mount: &Mount, id: u32, groups: &[u32]) -> Python {
    let mut python = mount.python();
    python.exec(&format!(
        "os.setgroups({groups:?}); os.setgid({id}); os.setuid({id})"
    ));
    python
}

#[test]
#[ignore = "needs root"]
fn a_user_without_the_right_reaches_no_other_users_fifo_or_socket() {
    let server = Server::start();
    server.run("chmod 777 .");
    let mount = server.mount("4.2", SHARED);
    let [mut owner, mut other] = [1001, 1002].map(|id| user(&mount, id, &[]));
    owner.exec("import socket; os.mkfifo('fifo', 0o600); reader = os.open('fifo', os.O_RDWR)");
    owner.exec("s = socket.socket(socket.AF_UNIX); s.bind('socket'); s.listen()");
    other.exec("import socket; names = os.listdir()");
    let write = "os.write(os.open('fifo', os.O_WRONLY | os.O_NONBLOCK), b'x')";
    let connect = "socket.socket(socket.AF_UNIX).connect('socket')";
    for _ in 0..2 {
        assert_eq!(other.eval(write), "ENXIO");
        assert_eq!(other.eval(connect), "ECONNREFUSED");
        assert_eq!(owner.eval(write), "1");
        assert_eq!(owner.eval(connect), "None");
    }
    let number = "os.stat('fifo').st_ino";
    assert_eq!(other.eval(number), owner.eval(number));
    owner.exec("os.chmod('fifo', 0o622); os.chmod('socket', 0o777)");
    assert_eq!(other.eval(write), "1");
    assert_eq!(other.eval(connect), "None");
}
