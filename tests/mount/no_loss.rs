//! Data reaches the server or its writer hears why not, and calls outlast the server's absence.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::thread::sleep;
use std::time::Duration;

use flitfs_server::Squash;
use flitfs_server::fs::MemoryFs;
use flitfs_test_support::wait_until;
use rustix::process::Signal;

use crate::harness::{Mount, Python, Server, VERSIONS};

#[test]
fn a_full_disk_fails_close_and_fsync() {
    for version in VERSIONS {
        let builder = flitfs_server::Server::builder().any_ports().writable(true);
        let disk = MemoryFs::with_capacity(100_000).into();
        let server = builder.squash(Squash::None).start(disk).unwrap();
        let mount = Mount::new(server.ports().tcp, version, "--uid 0");
        a_long_write_fails_with(&mount, "ENOSPC");
    }
}

#[test]
fn a_file_that_is_too_long_fails_close_and_fsync() {
    let server = Server::start_under(&["prlimit", "--fsize=100000"]);
    for version in VERSIONS {
        a_long_write_fails_with(&server.mount(version, ""), "EFBIG");
    }
}

fn a_long_write_fails_with(mount: &Mount, errno: &str) {
    let mut python = mount.python();
    let open = "fd = os.open('file', O_CREAT | O_TRUNC | O_RDWR)";
    // This is one request to the mount, so the write itself cannot know of the failure.
    let write = "_ = os.pwrite(fd, b'x' * 120_000, 0)";
    for end in ["os.close(fd)", "os.fsync(fd)", "os.fdatasync(fd)"] {
        python.exec(&format!("{open}; {write}"));
        assert_eq!(python.eval(end), errno, "{end}");
        wait_until(|| python.eval("len(Path('file').read_bytes()) <= 100_000") == "True");
    }

    // Neither does a failure get lost at the close of a copy, nor does it outlast its report.
    python.exec(&format!("{open}; {write}"));
    assert_eq!(python.eval("os.close(os.dup(fd))"), errno);
    assert_eq!(python.eval("os.fsync(fd)"), errno);
    python.exec("os.ftruncate(fd, 0); os.write(fd, b'fits'); os.fsync(fd); os.close(fd)");

    python.exec("fd = os.open('file', O_WRONLY | O_SYNC)");
    assert_eq!(python.eval(write), errno);
}

#[test]
fn writes_that_the_server_has_lost_are_sent_again() {
    for version in VERSIONS {
        let mut server = Server::start();
        let mount = server.mount(version, "");
        let file = server.export().join("file");
        let mut python = mount.python();
        python.exec("fd = os.open('file', O_CREAT | O_RDWR)");
        // The mount commits by itself after a while. If that came first, nothing could be lost.
        wait_until(|| {
            python.exec("os.ftruncate(fd, 0); os.pwrite(fd, b'safe', 0); os.fsync(fd)");
            let commits = server.count("COMMIT");
            python.exec("_ = os.pwrite(fd, b'a' * 3_000_000, 2)");
            python.exec("os.pwrite(fd, b'later', 1000); _ = os.fstat(fd)");
            assert_eq!(fs::metadata(&file).unwrap().len(), 3_000_002);
            server.count("COMMIT") == commits
        });
        server.kill();
        let written = fs::read(&file).unwrap();
        fs::write(&file, "safe").unwrap();
        server.restart();

        python.exec("os.posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED)");
        assert_eq!(python.eval("os.pread(fd, 7, 999)"), "b'alatera'");
        assert_eq!(python.eval("os.fstat(fd).st_size"), "3000002");
        python.exec("os.close(fd)");
        assert!(fs::read(&file).unwrap() == written, "on {version}");
    }
}

#[test]
fn a_removed_open_file_outlasts_a_restart_and_then_goes() {
    for version in ["3", "4.2"] {
        let mut server = Server::start();
        let mount = server.mount(version, "");
        let mut python = mount.python();
        python.exec("fd = os.open('file', O_CREAT | O_RDWR); os.unlink('file')");
        python.exec("os.write(fd, b'kept'); os.fsync(fd)");
        server.restart();
        python.exec("os.posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED)");
        assert_eq!(python.eval("os.pread(fd, 9, 0)"), "b'kept'");
        python.exec("os.close(fd)");
        wait_until(|| server.run("ls -A").is_empty());
    }
}

/// Calls that need the server, given a file that is open as `fd` and has unsent data.
const CALLS: [&str; 5] = [
    "once('access', b'.', R_OK)",
    "once('mkdir', b'%d' % os.getpid(), 0o777)",
    "once('fsync', fd)",
    "once('close', fd)",
    "once('ftruncate', fd, 1)",
];

/// Starts each of [`CALLS`] in a process of its own, after killing the server.
fn block_on_absent_server(server: &mut Server, mount: &Mount) -> [Python; 5] {
    let mut pythons = CALLS.map(|_| mount.python());
    for (index, python) in pythons.iter_mut().enumerate() {
        // The kernel lets only one process at a time change a directory.
        python.exec(&format!("os.mkdir('{index}'); os.chdir('{index}')"));
        python.exec("catch(SIGALRM, SIGCHLD); fd = os.open('file', O_CREAT | O_RDWR)");
    }
    server.kill();
    for (python, call) in pythons.iter_mut().zip(CALLS) {
        python.begin(&format!("os.write(fd, b'data'); {call}"));
        python.wait_until_blocked();
    }
    pythons
}

#[test]
fn calls_wait_for_the_server_through_signals_that_are_caught() {
    for version in ["3", "4.2"] {
        let mut server = Server::start();
        let mount = server.mount(version, "--cache-seconds 1000");
        let mut pythons = block_on_absent_server(&mut server, &mount);
        for signal in [Signal::ALARM, Signal::CHILD, Signal::WINCH] {
            pythons.iter().for_each(|python| python.signal(signal));
        }
        // The mount looks at a waiting process's signals twice a second.
        sleep(Duration::from_millis(1200));
        server.restart();
        for (python, call) in pythons.iter_mut().zip(CALLS) {
            assert_eq!(python.answer(), "0", "{call} on {version}");
        }
        assert_eq!(server.run("cat {2,3,4}/file"), "datadatad");
    }
}

#[test]
fn a_fatal_signal_ends_a_waiting_process_and_its_data_is_still_saved() {
    for (version, signal) in [("3", Signal::KILL), ("4.2", Signal::TERM)] {
        let mut server = Server::start();
        let mount = server.mount(version, "--cache-seconds 1000");
        let mut pythons = block_on_absent_server(&mut server, &mount);
        // The kernel tells the mount only of a request's first signal.
        for signal in [Signal::ALARM, signal] {
            pythons.iter().for_each(|python| python.signal(signal));
        }
        for python in &mut pythons {
            assert_eq!(python.exit_status().signal(), Some(signal.as_raw()));
        }
        server.restart();
        wait_until(|| server.run("cat {0,1,2,3}/file") == "data".repeat(4));
    }
}

#[test]
fn ctrl_c_ends_a_wait_for_a_name_even_if_it_is_caught() {
    let mut server = Server::start();
    let mount = server.mount("4.2", "");
    let mut python = mount.python();
    python.exec("catch(SIGINT)");
    server.kill();
    python.begin("once('access', b'name', R_OK)");
    python.wait_until_blocked();
    python.signal(Signal::INT);
    assert_eq!(python.answer(), "EINTR");
}
