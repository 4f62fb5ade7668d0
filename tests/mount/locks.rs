//! Locks, between the processes of one mount and between mounts.

use flitfs_test_support::wait_until;
use rustix::process::Signal;

use crate::harness::{Mount, Python, Server};

/// The ways to lock the whole of `fd` at once, and to wait for that.
const LOCKS: [(&str, &str); 3] = [
    ("lock(fd, F_SETLK, F_WRLCK)", "lock(fd, F_SETLKW, F_WRLCK)"),
    (
        "lock(fd, F_OFD_SETLK, F_WRLCK)",
        "lock(fd, F_OFD_SETLKW, F_WRLCK)",
    ),
    (
        "flock(fd, LOCK_EX | LOCK_NB)",
        "once('flock', fd, LOCK_EX) or None",
    ),
];

#[test]
fn byte_ranges_conflict_as_they_do_locally() {
    on_one_mount_and_on_two(|here, there| {
        let (mut first, mut second) = (opener(here), opener(there));
        first.exec("lock(fd, F_SETLK, F_WRLCK, 10, 10); lock(fd, F_SETLK, F_RDLCK, 100)");
        for (call, result) in [
            ("F_SETLK, F_RDLCK, 19, 1", "EAGAIN"),
            ("F_OFD_SETLK, F_WRLCK, 1 << 62, 1", "EAGAIN"),
            ("F_GETLK, F_RDLCK, 0, 50", "('write', 10, 10)"),
            ("F_GETLK, F_WRLCK, 200, 1", "('read', 100, 0)"),
            ("F_GETLK, F_RDLCK, 200, 1", "None"),
            ("F_SETLK, F_WRLCK, 20, 80", "None"),
            ("F_SETLK, F_RDLCK, 200, 1", "None"),
        ] {
            assert_eq!(second.eval(&format!("lock(fd, {call})")), result, "{call}");
        }
        first.exec("lock(fd, F_SETLK, F_UNLCK, 12, 2)");
        second.exec("lock(fd, F_SETLK, F_WRLCK, 12, 2)");
        assert_eq!(second.eval("lock(fd, F_SETLK, F_WRLCK, 12, 3)"), "EAGAIN");
    });
}

#[test]
fn closing_another_descriptor_releases_only_a_posix_lock() {
    on_one_mount_and_on_two(|here, there| {
        for ((lock, wait), result) in LOCKS.into_iter().zip(["None", "EAGAIN", "EAGAIN"]) {
            let (mut first, mut second) = (opener(here), opener(there));
            first.exec(wait);
            assert_eq!(second.eval(lock), "EAGAIN", "{lock}");
            first.exec("os.close(os.open('file', O_RDONLY)); os.close(os.dup(fd))");
            assert_eq!(second.eval(lock), result, "{lock}");
        }
    });
}

#[test]
fn a_child_that_exits_leaves_its_parents_locks() {
    on_one_mount_and_on_two(|here, there| {
        for (lock, wait) in LOCKS {
            let mut parent = opener(here);
            parent.exec(wait);
            parent.exec("child = os.fork() or os._exit(0); _ = os.waitpid(child, 0)");
            assert_eq!(opener(there).eval(lock), "EAGAIN", "{lock}");
        }
    });
}

#[test]
fn a_waiter_gets_the_lock_when_its_holder_closes_or_is_killed() {
    on_one_mount_and_on_two(|here, there| {
        for (_, wait) in LOCKS {
            let [mut first, mut second, mut third] = [here, there, here].map(opener);
            first.exec(wait);
            second.begin(wait);
            second.wait_until_blocked();
            first.exec("os.close(fd)");
            assert_eq!(second.answer(), "None");
            third.begin(wait);
            third.wait_until_blocked();
            second.signal(Signal::KILL);
            assert_eq!(third.answer(), "None");
        }
    });
}

#[test]
fn a_signal_ends_the_wait_for_a_lock_and_leaves_none() {
    on_one_mount_and_on_two(|here, there| {
        for (lock, wait) in LOCKS {
            let [mut holder, mut waiter, mut victim] = [here, there, there].map(opener);
            holder.exec(wait);
            waiter.exec("catch(SIGALRM)");
            for python in [&mut waiter, &mut victim] {
                python.begin(wait);
                python.wait_until_blocked();
            }
            waiter.signal(Signal::ALARM);
            assert_eq!(waiter.answer(), "EINTR");
            victim.signal(Signal::TERM);
            assert!(!victim.exit_status().success());
            drop(holder);
            let mut next = opener(here);
            wait_until(|| next.eval(lock) == "None");
        }
    });
}

#[test]
fn appends_under_a_lock_lose_nothing() {
    let append = "
fd = os.open('log', O_CREAT | O_RDWR | O_APPEND)
for _ in range(50):
    lock(fd, F_SETLKW, F_WRLCK)
    os.write(fd, b'%d\\n' % os.pread(fd, 9999, 0).count(b'\\n'))
    lock(fd, F_SETLK, F_UNLCK)";
    on_one_mount_and_on_two(|here, there| {
        let mut writers = [here, there, here, there].map(Mount::python);
        writers.iter_mut().for_each(|it| it.begin(append));
        for writer in &mut writers {
            assert_eq!(writer.answer(), "None");
        }
        here.run("diff log <(seq 0 199)");
    });
}

#[test]
fn what_is_stored_in_a_mapping_under_a_lock_reaches_the_next_holder() {
    on_one_mount_and_on_two(|here, there| {
        here.run("truncate -s 1 file");
        let mut pythons = [here, there].map(opener);
        for python in &mut pythons {
            python.exec("mapped = mmap(fd, 1)");
        }
        // Turning the lock into a shared one lets others read, just as unlocking does.
        for (round, weaker) in (1..).zip(["F_UNLCK", "F_RDLCK", "F_UNLCK", "F_RDLCK"]) {
            let [writer, reader] = &mut pythons;
            writer.exec("lock(fd, F_SETLKW, F_WRLCK); mapped[0] += 1");
            writer.exec(&format!("lock(fd, F_SETLK, {weaker})"));
            let seen = reader.eval("lock(fd, F_SETLKW, F_RDLCK); mapped[0]");
            assert_eq!(seen, round.to_string());
            writer.exec("lock(fd, F_SETLK, F_UNLCK)");
            pythons.reverse();
        }
    });
}

#[test]
fn a_lock_outlasts_a_restart_of_the_server() {
    let mut server = Server::start();
    let mounts = [(); 2].map(|()| server.mount("4.2", ""));
    let [mut holder, mut other] = [&mounts[0], &mounts[1]].map(opener);
    holder.exec("flock(fd, LOCK_EX)");
    server.restart();
    holder.exec("os.write(fd, b'x'); os.fsync(fd)");
    assert_eq!(other.eval("flock(fd, LOCK_SH | LOCK_NB)"), "EAGAIN");
    holder.exec("flock(fd, LOCK_UN)");
    other.exec("flock(fd, LOCK_SH | LOCK_NB)");
}

#[test]
fn a_program_that_has_lost_its_lock_cannot_truncate_the_file() {
    let server = Server::start();
    let mount = server.mount("4.2", "");
    let mut holder = opener(&mount);
    holder.exec("flock(fd, LOCK_EX)");
    let flitfs = env!("CARGO_BIN_EXE_flitfs");
    server.run(&format!(
        "'{flitfs}' status --state-dir ../state --evict 127.0.0.1"
    ));
    server.run("printf theirs >file");
    assert_eq!(holder.eval("os.write(fd, b't'); os.fsync(fd)"), "EIO");
    assert_eq!(holder.eval("os.ftruncate(fd, 0)"), "EIO");
    server.run("grep -x theirs file");
    // Unlocking tells of the loss once more, and makes the file usable again.
    assert_eq!(holder.eval("flock(fd, LOCK_UN)"), "EIO");
    holder.exec("os.ftruncate(fd, 0)");
}

#[test]
fn a_lock_on_v3_fails_at_once() {
    let server = Server::start();
    let mount = server.mount("3", "");
    let mut python = opener(&mount);
    for (lock, wait) in LOCKS {
        assert_eq!([lock, wait].map(|it| python.eval(it)), ["ENOLCK"; 2]);
    }
    python.exec("os.close(fd)");
}

fn on_one_mount_and_on_two(test: impl Fn(&Mount, &Mount)) {
    for other_version in [None, Some("4.1")] {
        let server = Server::start();
        let here = server.mount("4.2", "");
        let there = other_version.map(|version| server.mount(version, ""));
        test(&here, there.as_ref().unwrap_or(&here));
    }
}

/// A process that has `file` open as `fd`.
fn opener(mount: &Mount) -> Python {
    let mut python = mount.python();
    python.exec("fd = os.open('file', O_CREAT | O_RDWR)");
    python
}
