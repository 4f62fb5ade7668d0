//! `flitfs sync --delete`, and all that it must not delete.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;

use flitfs_server::Squash;
use flitfs_server::fs::StateDir;
use rustix::process::{Pid, Signal, kill_process};

use crate::fixture::{DIRECTIONS, Fixture, Mounted, succeed};
use crate::tap::Tap;

const RESUMABLE: &str = ".flitfs-0000000000000001-0000000000000002-0000000000000003-8.sync";

again_with_version!(v3, "3": what_the_source_lacks_is_listed_and_deleted,
    nothing_is_deleted_through_a_symlink, nothing_is_deleted_where_the_source_cannot_be_read,
    a_source_inside_the_destination_is_refused_by_any_route);

#[test]
fn what_the_source_lacks_is_listed_and_deleted() {
    for [from, to, here, there] in DIRECTIONS {
        let fixture = Fixture::new("tcp");
        for name in ["kept", "was-dir", "was-file/new", "skipped.o"] {
            fixture.put(format!("{here}source/{name}"), name);
        }
        for name in [
            "Kept",
            "was-dir/f",
            "was-file",
            "locked/f",
            "part/f",
            "part/x.o",
            "a\nb",
        ] {
            fixture.put(format!("{there}dest/{name}"), "old");
        }
        fixture.set_mode(&format!("{there}dest/locked"), 0o555);
        let line = format!("sync -r --delete --exclude *.o {from}source/ {to}dest");
        let changes = |flag| {
            let lines = fixture.ok(&format!("{line} {flag}"));
            let lines = lines.lines().filter(|&line| line != "attrs  ./");
            let mut lines = Vec::from_iter(lines.map(String::from));
            lines.sort();
            lines.join(", ")
        };
        let expected = "create kept, create was-dir, create was-file/, create was-file/new, \
            delete Kept, delete a\\x0ab, delete locked/, delete locked/f, delete part/f, \
            delete was-dir/, delete was-dir/f, delete was-file";
        let before = fixture.snapshot(&format!("{there}dest"));
        assert_eq!(changes("--dry-run"), expected);
        assert_eq!(fixture.snapshot(&format!("{there}dest")), before);
        assert_eq!(changes("--itemize"), expected);
        assert_eq!(
            fixture.names(&format!("{there}dest")),
            "kept part part/x.o was-dir was-file was-file/new"
        );
        assert_eq!(changes("--itemize"), "");
    }
}

#[test]
fn nothing_is_deleted_through_a_symlink() {
    for [from, to, here, there] in DIRECTIONS {
        let fixture = Fixture::new("tcp");
        fixture.put(format!("{here}source/dir/new"), "new");
        fixture.put(format!("{there}outside/safe"), "safe");
        fs::create_dir_all(fixture.path(format!("{there}dest/gone"))).unwrap();
        for link in ["dir", "link", "gone/link"] {
            let outside = fixture.path(format!("{there}outside"));
            symlink(outside, fixture.path(format!("{there}dest/{link}"))).unwrap();
        }
        fixture.ok(&format!("sync --delete {from}source/ {to}dest"));
        assert_eq!(fixture.names(&format!("{there}dest")), "dir dir/new");
        assert_eq!(fixture.names(&format!("{there}outside")), "safe");
    }
}

#[test]
fn nothing_is_deleted_where_the_source_cannot_be_read() {
    let fixture = Fixture::with("tcp", |builder| builder.squash(Squash::Root));
    for name in [
        "closed/f",
        "unsearchable/f",
        "was-dir",
        "was-file/f",
        "open/f",
    ] {
        fixture.put(format!("export/source/{name}"), "new");
    }
    for name in [
        "closed/old",
        "unsearchable/old",
        "was-dir/old",
        "was-file",
        "open/old",
    ] {
        fixture.put(format!("dest/{name}"), "old");
    }
    fixture.set_mode("export/source/unsearchable", 0o444);
    for name in ["closed", "was-dir", "was-file"] {
        fixture.set_mode(&format!("export/source/{name}"), 0);
    }
    fixture.fails("sync --delete @/source/ dest", "permission denied");
    for name in ["closed", "unsearchable"] {
        fixture.set_mode(&format!("dest/{name}"), 0o700);
    }
    // Even `open/old` stays, since it may have been moved into `closed`.
    assert_eq!(
        fixture.names("dest"),
        "closed closed/old open open/f open/old unsearchable unsearchable/old was-dir was-dir/old \
         was-file"
    );
}

#[test]
fn a_source_inside_the_destination_is_refused_by_any_route() {
    let fixture = Fixture::new("tcp");
    fixture.put("export/top/a/source/f", "only copy");
    fixture.put("export/top/other", "other");
    symlink("top/a/source", fixture.path("export/link")).unwrap();
    fs::create_dir(fixture.path("links")).unwrap();
    symlink("../export/top/a", fixture.path("links/followed")).unwrap();
    for operands in [
        "@/top/a/source/ @/top",
        "@/link/ @/top",
        "export/link/ @/top",
        "@/top/a/source/ export/top",
        // No path on the server leads up to this destination.
        "@/top/a/source/ .",
        "-L links/ @/top",
    ] {
        for flag in ["--dry-run", "--quiet"] {
            let mut sync = fixture.command(&format!("sync --delete {flag} {operands}"));
            let output = sync.output().unwrap();
            let stderr = String::from_utf8(output.stderr).unwrap();
            assert!(
                stderr.contains("lies inside the destination"),
                "{operands}: {stderr}"
            );
            assert_eq!(output.status.code(), Some(1));
            assert_eq!(fixture.get("export/top/a/source/f"), "only copy");
            assert_eq!(fixture.get("export/top/other"), "other");
        }
    }
}

#[test]
fn a_source_inside_the_destination_is_not_overwritten() {
    let fixture = Fixture::new("tcp");
    fixture.put("export/f", "outer");
    fixture.put("export/export/f", "inner");
    for line in ["sync --delete @/ .", "sync @/ .", "cp -r @/. ."] {
        fixture.fails(line, "lies inside the destination");
        assert_eq!(fixture.get("export/f"), "outer");
    }
}

#[test]
fn operands_that_mean_a_subdirectory_to_rsync_are_refused() {
    for [from, to, here, there] in DIRECTIONS {
        let fixture = Fixture::new("tcp");
        fixture.put(format!("{here}photos/f"), "data");
        fixture.put(format!("{there}backup/taxes"), "only copy");
        let line = format!("sync -a -a --delete {from}photos {to}backup/");
        for spelling in ["backup/photos  to update", "backup/  to delete"] {
            fixture.fails(&line, spelling);
        }
        assert_eq!(fixture.names(&format!("{there}backup")), "taxes");
        fs::create_dir(fixture.path(format!("{there}empty"))).unwrap();
        for dest in ["empty", "backup/photos", "backup/photos/"] {
            fixture.ok(&format!("sync --delete {from}photos {to}{dest}"));
        }
        fixture.ok(&format!("sync --delete {from}photos/. {to}backup"));
        assert_eq!(fixture.names(&format!("{there}backup")), "f");
    }
}

#[test]
fn an_excluded_entry_need_not_be_readable_or_named_in_utf8() {
    for [from, to, here, there] in DIRECTIONS {
        let fixture = Fixture::new("tcp");
        let source = fixture.path(format!("{here}source"));
        for name in [b"a\xff", b"a\xfe"] {
            fixture.put(source.join(OsStr::from_bytes(name)), "data");
        }
        symlink("nowhere", source.join("dangling")).unwrap();
        fixture.put(format!("{there}dest/gone"), "old");
        let line = format!("sync -L --delete --exclude dangling {from}source/ {to}dest");
        succeed(
            fixture
                .command(&line)
                .arg(OsStr::from_bytes(b"--exclude=*\xff")),
        );
        let dest = fixture.path(format!("{there}dest"));
        assert!(dest.join(OsStr::from_bytes(b"a\xfe")).exists());
        assert_eq!(fixture.count(&format!("{there}dest")), 1);
    }
}

#[test]
fn an_excluded_entry_that_cannot_be_looked_up_is_no_failure() {
    let fixture = Fixture::with("tcp", |builder| builder.squash(Squash::Root));
    fixture.put("export/source/unsearchable/x.o", "data");
    fixture.set_mode("export/source/unsearchable", 0o444);
    fixture.put("dest/gone", "old");
    fixture.ok("sync --delete --exclude *.o @/source/ dest");
    assert_eq!(fixture.names("dest"), "unsearchable");
}

#[test]
fn what_keeps_a_directory_from_being_deleted_is_named() {
    let fixture = Fixture::new("tcp");
    fixture.put("source/f", "data");
    fixture.put(format!("export/dest/gone/{RESUMABLE}"), "old");
    let line = "sync --delete --exclude *.o source/ @/dest";
    assert!(fixture.warnings(line).contains(RESUMABLE));
    fixture.put("source/was-dir", "data");
    fixture.put("export/dest/was-dir/sub/x.o", "old");
    fixture.fails(line, "/was-dir/sub/x.o is not to be deleted");
}

#[test]
fn nothing_is_deleted_from_a_destination_inside_the_source() {
    let fixture = Fixture::new("tcp");
    fixture.put("export/top/dir/f", "data");
    fixture.put("export/top/dest/dir/own", "only copy");
    for operands in ["export/top/ @/top/dest", "@/top/ export/top/dest"] {
        fixture.fails(&format!("sync --delete {operands}"), "into itself");
        assert_eq!(fixture.get("export/top/dest/dir/own"), "only copy");
    }
}

#[test]
fn partial_files_and_state_directories_are_spared() {
    let fixture = Fixture::new("tcp");
    fixture.put("export/source/both/format", "data");
    for name in [
        RESUMABLE,
        ".flitfs-01-02.sync",
        ".flitfs/key",
        "gone/f",
        "plain/format",
    ] {
        fixture.put(format!("dest/{name}"), "old");
    }
    for state in ["dest/gone/state", "dest/both"] {
        StateDir::open(&fixture.path("export"), Some(&fixture.path(state)), false).unwrap();
    }
    let before = fixture.snapshot("dest/both");
    let output = fixture
        .command("sync --delete @/source/ dest")
        .output()
        .unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(stderr.matches("the state directory").count(), 2, "{stderr}");
    assert_eq!(output.status.code(), Some(1));
    assert_eq!(fixture.snapshot("dest/both"), before);
    for name in [RESUMABLE, ".flitfs/key", "gone/state/key"] {
        assert!(fixture.path("dest").join(name).exists(), "{name}");
    }
    assert_eq!((fixture.count("dest"), fixture.count("dest/gone")), (4, 1));
}

#[test]
#[ignore = "needs root"]
fn nothing_is_deleted_below_a_mount_point_that_the_source_lacks() {
    for [from, to, here, there] in DIRECTIONS {
        let fixture = Fixture::new("tcp");
        fixture.put(format!("{here}source/f"), "data");
        fixture.put(format!("{there}dest/disk/covered"), "");
        let _disk = Mounted::at(fixture.path(format!("{there}dest/disk")));
        fixture.put(format!("{there}dest/disk/safe"), "safe");
        let stderr = fixture.warnings(&format!("sync --delete {from}source/ {to}dest"));
        assert!(stderr.contains("/disk: is a mount point"), "{stderr}");
        assert_eq!(fixture.names(&format!("{there}dest")), "disk disk/safe f");
    }
    let fixture = Fixture::new("tcp");
    fixture.put("export/source/f", "data");
    fixture.put("outside/safe", "safe");
    fixture.put("dest/bound/covered", "");
    let _bound = Mounted::bind(&fixture.path("outside"), fixture.path("dest/bound"));
    assert!(
        fixture
            .warnings("sync --delete @/source/ dest")
            .contains("mount point")
    );
    assert_eq!(fixture.get("outside/safe"), "safe");
}

#[test]
fn an_interrupted_run_loses_nothing_that_the_source_has() {
    for ([from, to, here, there], signal) in DIRECTIONS.into_iter().zip([Signal::INT, Signal::KILL])
    {
        let fixture = Fixture::new("tcp");
        let names = Vec::from_iter((0..1500).map(|n| n.to_string()));
        for name in &names {
            fixture.put(format!("{here}source/{name}"), [b'n'; 2000]);
            fixture.put(format!("{there}dest/{name}"), "old");
        }
        let tap = Tap::new(&fixture);
        let line = format!("sync --delete {from}source/ {to}dest");
        let child = tap.hold(&mut tap.command(&line), 1 << 20);
        kill_process(Pid::from_child(&child), signal).unwrap();
        tap.open();
        let stderr = String::from_utf8(child.wait_with_output().unwrap().stderr).unwrap();
        assert_eq!(
            stderr.contains("again to resume"),
            signal == Signal::INT,
            "{stderr}"
        );
        for name in &names {
            let len = fixture.get(&format!("{there}dest/{name}")).len();
            assert!([3, 2000].contains(&len), "{name}");
        }
    }
}
