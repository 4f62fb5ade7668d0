//! `flitfs sync`.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::PathBuf;

use flitfs_test_support::pattern;
use rustix::process::{Pid, Signal, kill_process};

use crate::fixture::Fixture;
use crate::tap::Tap;

again_with_version!(v3, "3": only_what_differs_is_copied_and_nothing_is_deleted,
    a_killed_sync_resumes_from_its_last_checkpoint);

/// The command, and where its source and destination are.
const DIRECTIONS: [(&str, &str, &str); 2] = [
    ("sync src @/dest", "src", "export/dest"),
    ("sync @/src dest", "export/src", "dest"),
];
const MIB: usize = 1 << 20;
/// Four segments, each with a checkpoint.
const BIG_BYTES: usize = 32 * MIB;

/// A file in which every page is different, and which is quick to make.
fn put_big(fixture: &Fixture, source: &str) -> File {
    let mut data = pattern(4096).repeat(BIG_BYTES / 4096);
    for (page, number) in data.chunks_mut(4096).zip(0u32..) {
        page[..4].copy_from_slice(&number.to_be_bytes());
    }
    fixture.put(format!("{source}/big"), data);
    File::options()
        .write(true)
        .open(fixture.path(source).join("big"))
        .unwrap()
}

/// Ends a sync after 18 MiB, and returns its partial file.
fn interrupt(fixture: &Fixture, line: &str, dest: &str, signal: Signal) -> PathBuf {
    let tap = Tap::new(fixture);
    let mut child = tap.hold(&mut tap.command(line), 18 * MIB);
    kill_process(Pid::from_child(&child), signal).unwrap();
    if signal != Signal::KILL {
        tap.open();
    }
    assert!(!child.wait().unwrap().success());
    let left = fixture.path(dest).read_dir().unwrap();
    let left: Vec<_> = left.map(|entry| entry.unwrap().path()).collect();
    assert!(
        left.len() == 1 && left[0].extension().unwrap() == "sync",
        "{left:?}"
    );
    left[0].clone()
}

#[test]
fn only_what_differs_is_copied_and_nothing_is_deleted() {
    for (line, source, dest) in DIRECTIONS {
        let fixture = Fixture::new("tcp");
        let (from, to) = (fixture.path(source), fixture.path(dest));
        let inode = |name: &str| to.join(name).symlink_metadata().unwrap().ino();
        fixture.put_tree(source);
        fixture.ok(line);
        assert!(fixture.snapshot(dest) == fixture.snapshot(source));

        let untouched = ["1048576", "4097", "link"];
        let before = untouched.map(inode);
        fs::write(from.join("many/1/1"), "2").unwrap();
        fs::write(from.join("new"), "new").unwrap();
        fs::set_permissions(from.join("4097"), Permissions::from_mode(0o600)).unwrap();
        let longer = File::options().write(true).open(from.join("0")).unwrap();
        let then = longer.metadata().unwrap().modified().unwrap();
        longer.set_len(9).unwrap();
        longer.set_modified(then).unwrap();
        fs::remove_file(from.join("up")).unwrap();
        symlink("./", from.join("up")).unwrap();
        assert!(Tap::new(&fixture).measure(line) < MIB / 2);
        assert!(fixture.snapshot(dest) == fixture.snapshot(source));
        assert_eq!(untouched.map(inode), before);

        fs::remove_file(from.join("new")).unwrap();
        fixture.ok(line);
        assert!(to.join("new").exists());
    }
}

#[test]
fn a_destination_keeps_a_mode_of_its_own() {
    let fixture = Fixture::new("tcp");
    let set_mode =
        |name, mode| fs::set_permissions(fixture.path(name), Permissions::from_mode(mode));
    let mode = |name| fixture.path(name).metadata().unwrap().mode() & 0o7777;
    fixture.put("private/old", "old");
    set_mode("private", 0o700).unwrap();
    symlink("src", fixture.path("export/link")).unwrap();
    // The second sync must add to the read-only directory that the first made.
    for name in ["first", "second"] {
        fixture.put(format!("export/src/{name}"), name);
        set_mode("export/src", 0o555).unwrap();
        fixture.ok("sync @/link private");
        fixture.ok("sync @/src made");
        assert_eq!((mode("private"), mode("made")), (0o700, 0o555));
        set_mode("export/src", 0o755).unwrap();
    }
    assert_eq!((fixture.count("private"), fixture.count("made")), (3, 2));
    fixture.ok("sync @/src/first private/old");
    assert_eq!(fixture.get("private/old"), "first");
    fixture.fails("sync @/src export/src", "onto itself");
    fixture.fails("sync @/ @/src/inner", "into itself");
}

#[test]
fn a_killed_sync_resumes_from_its_last_checkpoint() {
    for (line, source, dest) in DIRECTIONS {
        let fixture = Fixture::new("tcp");
        put_big(&fixture, source);
        let partial = interrupt(&fixture, line, dest, Signal::KILL);
        // A power cut might leave garbage like this past the checkpoint.
        let partial = File::options().write(true).open(partial).unwrap();
        partial
            .write_all_at(&vec![0xee; 4 * MIB], 16 << 20)
            .unwrap();

        let moved = Tap::new(&fixture).measure(line);
        assert!((16 * MIB..16 * MIB + MIB / 8).contains(&moved), "{moved}");
        assert!(fixture.snapshot(dest) == fixture.snapshot(source));
    }
}

#[test]
fn a_source_that_has_changed_is_copied_afresh() {
    for (line, source, dest) in DIRECTIONS {
        let fixture = Fixture::new("tcp");
        let big = put_big(&fixture, source);
        interrupt(&fixture, line, dest, Signal::INT);
        // Only the ctime shows the change.
        let then = big.metadata().unwrap().modified().unwrap();
        big.write_all_at(b"changed", 0).unwrap();
        big.set_modified(then).unwrap();
        fixture.ok(line);
        assert!(fixture.snapshot(dest) == fixture.snapshot(source));
    }
}

#[test]
fn a_partial_file_that_was_tampered_with_is_not_trusted() {
    let (line, source, dest) = DIRECTIONS[1];
    let fixture = Fixture::new("tcp");
    put_big(&fixture, source);
    let partial = interrupt(&fixture, line, dest, Signal::KILL);
    let (other, copy) = (fixture.path("other"), fixture.path("dest/big"));
    File::create(&other).unwrap().set_len(20 << 20).unwrap();
    let cut_short = || fs::write(&partial, "short");
    let linked = || fs::hard_link(&other, &partial);
    let symlinked = || symlink(&other, &partial);
    for tamper in [&cut_short as &dyn Fn() -> _, &linked, &symlinked] {
        tamper().unwrap();
        fixture.ok(line);
        assert!(fixture.snapshot(dest) == fixture.snapshot(source));
        assert_eq!(other.metadata().unwrap().len(), 20 << 20);
        fs::remove_file(&copy).unwrap();
    }
}

#[test]
fn a_sync_takes_over_from_one_that_is_still_running() {
    let (line, source, dest) = DIRECTIONS[1];
    let fixture = Fixture::new("tcp");
    put_big(&fixture, source);
    let tap = Tap::new(&fixture);
    let mut first = tap.hold(&mut tap.command(line), 2 * MIB);
    fixture.ok(line);
    tap.open();
    assert_eq!(first.wait().unwrap().code(), Some(1));
    assert!(fixture.snapshot(dest) == fixture.snapshot(source));
}

#[tokio::test]
async fn progress_advances_while_a_file_is_compared() {
    use flitfs_client::{Location, Transfer};

    const LEN: usize = 3 << 20;
    let dir = tempfile::tempdir().unwrap();
    let [source, copy] = ["source", "copy"].map(|name| {
        fs::write(dir.path().join(name), pattern(LEN)).unwrap();
        Location::local(dir.path().join(name))
    });
    let (sender, seen) = std::sync::mpsc::channel();
    let sync = Transfer::sync(source, copy).checksum(true);
    let sync = sync.on_progress(move |progress| _ = sender.send(progress.bytes_kept));
    assert_eq!(sync.run().await.unwrap().bytes_kept, LEN as u64);
    assert!(seen.try_iter().any(|kept| (1..LEN as u64).contains(&kept)));
}
