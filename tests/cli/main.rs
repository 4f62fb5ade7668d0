//! The client's commands, as a user runs them.

/// Runs these tests again in a module of this name, with this `--nfs-version`.
macro_rules! again_with_version {
    ($module:ident, $version:literal: $($test:ident),+) => {
        mod $module {$(
            #[test]
            fn $test() {
                crate::fixture::NAMED_VERSION.set(Some($version));
                super::$test();
            }
        )+}
    };
}

mod against_rsync;
mod archive;
mod call_counts;
mod capture;
mod coreutils;
mod cp;
mod delete;
mod delete_with_mounts;
mod file_size_limit;
mod fixture;
mod help;
mod nested_exports;
mod odd_destinations;
mod opa;
mod operands;
mod permissions;
mod probe;
mod progress;
mod rdma;
mod suspension;
mod sync;
mod tap;

use std::ffi::OsStr;
use std::fs;
use std::io::Read;
use std::net::TcpListener;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;

use fixture::{Fixture, TRANSPORTS, succeed};
use flitfs_server::Squash;
use flitfs_server::{Provider, Transport};
use flitfs_test_support::pattern;
use rustix::pty::{self, OpenptFlags};

again_with_version!(v3, "3": files_are_listed_and_described, a_url_means_exactly_the_name_in_it,
    cat_streams_and_stops_quietly_at_a_closed_pipe, directories_are_made_moved_and_removed,
    failures_name_their_cause_and_give_advice);
again_with_version!(v4_1, "4.1": files_are_listed_and_described,
    directories_are_made_moved_and_removed, failures_name_their_cause_and_give_advice);

#[test]
fn files_are_listed_and_described() {
    for transport in TRANSPORTS {
        let fixture = Fixture::new(transport);
        fixture.put_tree("export/t");
        assert_eq!(fixture.ok("ls @/t/many/7"), "27\n47\n67\n7\n");
        assert_eq!(fixture.ok("ls @/t/up"), "t\n");
        assert_eq!(fixture.ok("ls @/t/1"), "/t/1\n");
        let long = fixture.ok("ls -l @/t/locked/inner");
        assert!(long.starts_with("-r--r--r-- 1 "), "{long}");
        assert!(long.ends_with(" 9 2001-09-09 01:46 file\n"), "{long}");
        assert!(fixture.ok("ls -l @/t/link").ends_with(" /t/link -> 1\n"));

        let stat = fixture.ok("stat -L @/t/link");
        assert!(
            stat.contains("mode:     4751 (-rwsr-x--x)\nsize:     1\n"),
            "{stat}"
        );
        assert!(stat.contains("modified: 2001-09-09 01:46:40.123456789 +0000\n"));
        assert!(fixture.ok("stat @/t/link").contains("target:   1\n"));

        let local = rustix::fs::statvfs(fixture.path("export")).unwrap();
        let total = local.f_blocks * local.f_frsize;
        assert!(fixture.ok("df @/t").contains(&format!(" {total} ")));
    }
}

#[test]
fn a_url_means_exactly_the_name_in_it() {
    let fixture = Fixture::new("tcp");
    let name = OsStr::from_bytes(b"/a%20b #?\x1b\xff");
    fixture.put(
        fixture
            .path("export")
            .join(OsStr::from_bytes(&name.as_bytes()[1..])),
        "odd",
    );
    assert_eq!(
        succeed(fixture.command("cat").arg(fixture.url(name))),
        b"odd"
    );
    assert_eq!(
        succeed(&mut fixture.command("ls @/")),
        b"a%20b #?\x1b\xff\n"
    );
    fixture.put("export/c d", "plain");
    fixture.fails("rm @/c%20d", "/c%20d: no such file");
    fixture.fails("cat @/\x1b[2J", r"/\x1b[2J: no such file");
}

#[test]
fn a_terminal_gets_escaped_names_and_a_progress_bar() {
    let fixture = Fixture::new("tcp");
    fixture.put("export/\x1b]0;x\x07", "data");
    let shown = |line| {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let screen = pty::openpt(flags).unwrap();
        pty::unlockpt(&screen).unwrap();
        let terminal = pty::ioctl_tiocgptpeer(&screen, flags).unwrap();
        let mut command = fixture.command(line);
        command
            .env("TERM", "xterm")
            .stdout(terminal.try_clone().unwrap());
        assert!(command.stderr(terminal).status().unwrap().success());
        drop(command);
        let mut text = Vec::new();
        // A terminal that nobody has open any more ends with an error.
        fs::File::from(screen).read_to_end(&mut text).unwrap_err();
        String::from_utf8(text).unwrap()
    };
    assert_eq!(shown("ls @/"), "\\x1b]0;x\\x07\r\n");
    assert!(shown("cp -r @/ a").contains("copied 1 file, 4 B, in "));
    assert_eq!(shown("cp -rq @/ b"), "");
}

#[test]
fn cat_streams_and_stops_quietly_at_a_closed_pipe() {
    for transport in TRANSPORTS {
        let fixture = Fixture::new(transport);
        let data = pattern((3 << 20) + 1);
        fixture.put("export/f", &data);
        assert!(succeed(&mut fixture.command("cat @/f")) == data);

        let mut child = fixture.command("cat @/f").spawn().unwrap();
        child.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        let output = child.wait_with_output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty());
    }
}

#[test]
fn directories_are_made_moved_and_removed() {
    let fixture = Fixture::new("roce");
    fixture.fails("mkdir @/a/b", "/a: no such file");
    fixture.ok("mkdir -p @/a/b");
    fixture.ok("mkdir -p @/a/b");
    fixture.fails("mkdir @/a", "exists");
    fixture.put("export/f", "data");
    fixture.ok("mv @/f @/g");
    fixture.ok("mv @/g @/a/b");
    symlink("a/b/g", fixture.path("export/link")).unwrap();
    fixture.fails("mv @/link @/a/b/g", "would replace");
    fs::hard_link(fixture.path("export/a/b/g"), fixture.path("export/a/twin")).unwrap();
    fixture.fails("mv @/a/twin @/a/b/g", "the same file");
    fixture.fails("mv @/a/b/g @/missing/", "not a directory");
    assert_eq!(fixture.get("export/a/b/g"), "data");

    fixture.put("export/kept/f", "data");
    symlink("../kept", fixture.path("export/a/link")).unwrap();
    fixture.fails("mv @/a @/a/b", "into itself");
    fixture.fails("rm @/a", "use -r");
    fixture.fails("rm -r @/", "top of the export");
    fixture.ok("rm -r @/a");
    fixture.ok("rm @/link");
    assert_eq!(
        (fixture.count("export"), fixture.count("export/kept")),
        (1, 1)
    );
}

#[test]
fn mv_stays_within_one_export() {
    let (here, there) = (Fixture::new("tcp"), Fixture::new("tcp"));
    here.put("export/f", "data");
    let far = there.url("/g").into_string().unwrap();
    here.fails(&format!("mv @/f {far}"), "not in the same export");
    assert_eq!(here.get("export/f"), "data");
}

#[test]
fn verbose_says_which_transport_was_chosen() {
    let roce = [Transport::Rdma(Provider::Roce)];
    for (fixture, chosen, why) in [
        (Fixture::new("auto"), "over tcp", "TCP is faster"),
        (
            Fixture::with("auto", |builder| builder.transports(roce)),
            "over roce",
            "not using tcp",
        ),
    ] {
        let line = "ls -v @/ --rdma-wait 30";
        let output = fixture.command(line).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.status.success() && stderr.contains(chosen),
            "{stderr}"
        );
        assert!(stderr.contains(why), "{stderr}");
    }
}

#[test]
fn failures_name_their_cause_and_give_advice() {
    let fixture = Fixture::with("roce", |builder| builder.writable(false));
    fixture.put("f", "data");
    fixture.fails("cp f @/", "/f: the export is read-only");
    fixture.fails("mkdir @/d", "--rw");
    fixture.fails("cat @/", "is a directory");
    fixture.fails("ls @/ --rdma-port 1", "nothing listens on that RDMA port");
    fixture.fails("ls @/ --rdma-port 1", "--transport tcp");
    fixture.fails("cp f g", "neither SOURCE nor DEST is a URL");

    // The client's end of a connection keeps its port from others, and takes no connections.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let held = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let closed = held.local_addr().unwrap();
    fixture.fails(&format!("ls nfs://{closed}/"), "Connection refused");
    fixture.fails(&format!("ls nfs://{closed}/"), "check that the server runs");

    let fixture = Fixture::with("tcp", |builder| builder.squash(Squash::Root));
    fixture.put("export/f", "data");
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o600);
    fs::set_permissions(fixture.path("export/f"), private).unwrap();
    fixture.fails(
        "cat @/f --uid 54321 --gid 54321",
        "permission denied to uid 54321",
    );
}

#[test]
fn bench_runs_every_workload_and_destroys_nothing_unasked() {
    let fixture = Fixture::new("roce");
    for workload in ["read-1m", "write-1m", "read-4k", "write-4k", "getattr"] {
        let line = format!("bench @/ --workload {workload} --seconds 0.05 --size 2M --depth 2");
        let json = fixture.ok(&format!("{line} --json"));
        assert!(
            json.contains(r#""transport": "roce", "nfs_version": "4.2""#),
            "{json}"
        );
        for key in ["ops_per_s", "mib_per_s", "p50_us", "p99_us"] {
            let (_, rest) = json.split_once(&format!("\"{key}\": ")).unwrap();
            rest.split(',').next().unwrap().parse::<f64>().unwrap();
        }
        assert_eq!(fixture.count("export"), 0);
    }
    let old = "x".repeat(4096);
    fixture.put("export/f", &old);
    fixture.fails("bench @/f --workload read-1m", "at least 1048576 bytes");
    fixture.fails("bench @/f --workload write-4k", "--overwrite");
    assert_eq!(fixture.get("export/f"), old);
    fixture.ok("bench @/f --workload write-4k --overwrite --seconds 0.05");
    assert!(fs::read(fixture.path("export/f")).unwrap() != old.as_bytes());
}
