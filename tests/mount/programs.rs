//! Real programs on a mount, while the server is killed and started again under them.

use std::thread;

use flitfs_test_support::wait_until;

use crate::harness::{Mount, Server};

/// Makes a test for each of the two transports.
macro_rules! over_tcp_and_roce {
    ($($name:ident: $test:expr;)+) => {$(
        mod $name {
            use super::*;

            #[test]
            fn over_tcp() { $test("--transport tcp") }

            #[test]
            fn over_roce() { $test("--transport roce") }
        }
    )+};
}

over_tcp_and_roce! {
    fsx_passes_on_v3: |transport| fsx_passes("3", transport, "");
    fsx_passes_on_v4_2: |transport| fsx_passes("4.2", transport, "-f \"$PROJECT/lab/fsx.toml\"");
    git_clones_commits_and_checks: git_clones_commits_and_checks;
    a_c_program_is_built: a_c_program_is_built;
    sqlite_writers_on_two_mounts_lose_no_row: sqlite_writers_on_two_mounts_lose_no_row;
}

fn fsx_passes(version: &str, transport: &str, options: &str) {
    let mut server = Server::start();
    let mount = server.mount(version, transport);
    let fsx = format!("fsx -N 10000 -S 1 -P .. {options} file");
    let reports = through_a_restart(&mut server, ("WRITE", 500), &[(&mount, &fsx)]);
    assert!(
        reports.contains("All operations completed A-OK"),
        "{reports}"
    );
}

fn git_clones_commits_and_checks(transport: &str) {
    for version in ["3", "4.2"] {
        let mut server = Server::start();
        let mount = server.mount(version, transport);
        let git = include_str!("scripts/git.sh");
        through_a_restart(&mut server, ("LINK", 30), &[(&mount, git)]);
        server.run("git -C clone fsck --strict; same \"$(git -C clone status --porcelain)\" ''");
    }
}

fn a_c_program_is_built(transport: &str) {
    for version in ["3", "4.2"] {
        let mut server = Server::start();
        let mount = server.mount(version, transport);
        let build = include_str!("scripts/build.sh");
        through_a_restart(&mut server, ("WRITE", 50), &[(&mount, build)]);
        assert_eq!(server.run("build/main"), "310");
    }
}

fn sqlite_writers_on_two_mounts_lose_no_row(transport: &str) {
    let mut server = Server::start();
    let mounts = ["4.1", "4.2"].map(|version| server.mount(version, transport));
    mounts[0].run("sqlite3 db 'create table rows (number, padding)'");
    // Each row is numbered by a count, so a writer that misses another's row repeats a number.
    let writer = "for _ in {1..60}; do
          echo 'begin immediate; insert into rows select count(*), randomblob(3000) from rows; commit;'
        done | sqlite3 -bail -cmd '.timeout 200000' db";
    let writers = [0, 0, 1, 1].map(|index| (&mounts[index], writer));
    through_a_restart(&mut server, ("REMOVE", 40), &writers);
    let check = "sqlite3 db 'pragma integrity_check; select count(distinct number) from rows'";
    assert_eq!(server.run(check), "ok\n240\n");
}

/// Runs `scripts` at the same time, and returns what they printed. The server is killed and started
/// again once it has had so many calls of one kind.
fn through_a_restart(
    server: &mut Server,
    (call, count): (&str, u64),
    scripts: &[(&Mount, &str)],
) -> String {
    thread::scope(|scope| {
        let spawn = |&(mount, script)| scope.spawn(move || Mount::run(mount, script));
        let running: Vec<_> = scripts.iter().map(spawn).collect();
        wait_until(|| server.count(call) >= count || running.iter().all(|it| it.is_finished()));
        server.restart();
        let printed = running.into_iter().map(|it| it.join().unwrap()).collect();
        assert!(server.calls() > 0, "all had ended before the restart");
        printed
    })
}
