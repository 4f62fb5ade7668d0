//! `flitfs cp`.

use std::fs;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::sync::mpsc;
use std::thread;

use flitfs_server::fs::{Caller, Context, FileSystem, LockKind, Name};
use flitfs_test_support::{eventually, pattern, wrapped};
use rustix::process::{Pid, Signal, kill_process};

use crate::fixture::{Fixture, TRANSPORTS, open_export};
use crate::tap::Tap;

again_with_version!(v3, "3": a_tree_goes_up_across_and_down_unchanged,
    destinations_follow_the_rules_of_cp, nothing_is_copied_onto_or_into_itself,
    a_symlink_in_a_tree_never_replaces_the_file_that_it_leads_to, symlinks_are_followed_when_asked,
    a_copy_that_a_signal_ends_leaves_no_temporary_file);
again_with_version!(v4_1, "4.1": a_tree_goes_up_across_and_down_unchanged);

#[test]
fn a_tree_goes_up_across_and_down_unchanged() {
    for transport in TRANSPORTS {
        let (here, there) = (Fixture::new(transport), Fixture::new(transport));
        here.put_tree("tree");
        let original = here.snapshot("tree");
        // The second round finds every file in place, read-only directories included.
        for _ in 0..2 {
            here.ok("cp -rf tree @/");
            assert!(here.snapshot("export/tree") == original);
            fs::create_dir_all(here.path("back")).unwrap();
            here.ok("cp -rf @/tree back");
            assert!(here.snapshot("back/tree") == original);
        }
        here.ok("cp -r @/tree @/twin --max-calls 1");
        assert!(here.snapshot("export/twin") == original);
        here.ok("cp -r @/tree spread --connections 3");
        assert!(here.snapshot("spread") == original);
        let far = there.url("/far").into_string().unwrap();
        here.ok(&format!("cp -r @/tree {far} --transport auto"));
        assert!(there.snapshot("export/far") == original);
    }
}

#[test]
fn a_local_source_with_a_lease_on_it_is_waited_for() {
    let fixture = Fixture::new("tcp");
    fixture.put("other/export/file", "data");
    let other_server = open_export(&fixture.path("other"));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    let runtime = runtime.unwrap();
    let holder = runtime.block_on(async {
        let cx = Context::new(Caller::ROOT);
        let resolve = async |id| other_server.resolve(&cx, &id).await.unwrap().0;
        let dir = resolve(other_server.root()).await;
        let name = Name::new("file").unwrap();
        let file = resolve(other_server.lookup(&cx, &dir, name).await.unwrap().id).await;
        let holder = other_server.lock_holder(&cx, &file, LockKind::Exclusive);
        holder.await.unwrap().unwrap()
    });
    let (opened, opens) = mpsc::channel();
    // Another test's child may have the file open for a moment, between `fork` and `exec`.
    let lease = eventually(|| {
        let opened = opened.clone();
        runtime.block_on(holder.watch_opens(Box::new(move || _ = opened.send(()))))
    });
    thread::spawn(move || opens.recv().map(|()| drop(lease)));
    fixture.ok("cp other/export/file @/copy");
    assert_eq!(fixture.get("export/copy"), "data");
}

#[test]
fn eight_clients_share_one_roce_server() {
    let fixture = Fixture::new("roce");
    thread::scope(|scope| {
        for n in 0..8 {
            let fixture = &fixture;
            scope.spawn(move || {
                let data = pattern((3 << 20) + n);
                fixture.put(format!("in{n}"), &data);
                fixture.ok(&format!("cp in{n} @/{n}"));
                fixture.ok(&format!("cp @/{n} out{n}"));
                assert!(fs::read(fixture.path(format!("out{n}"))).unwrap() == data);
            });
        }
    });
}

#[test]
fn destinations_follow_the_rules_of_cp() {
    // Each case runs as an upload, and then as a download.
    for (from, to, landed) in [("", "@/", "export/"), ("@/", "", "")] {
        let fixture = Fixture::new("tcp");
        for top in ["", "export/"] {
            fixture.put(format!("{top}src/f"), "data");
            fixture.put(format!("{top}dir/old"), "old");
            symlink("dir", fixture.path(format!("{top}link"))).unwrap();
        }
        for (flags, source, dest, result) in [
            ("", "src/f", "new", "new"),
            ("", "src/f", "dir", "dir/f"),
            ("", "src/f", "dir/old", "dir/old"),
            (" -r", "src", "a", "a/f"),
            (" -r", "src", "a", "a/src/f"),
            (" -r", "src/", "b/", "b/f"),
            (" -r", "src/", "link", "dir/src/f"),
            (" -r", "src/.", "c", "c/f"),
            (" -r", "src/.", "c/..", "f"),
        ] {
            fixture.ok(&format!("cp{flags} {from}{source} {to}{dest}"));
            assert_eq!(fixture.get(&format!("{landed}{result}")), "data");
        }
        for (flags, source, dest, message) in [
            ("", "src", "d", "use -r"),
            ("", "src/f", "d/", "not a directory"),
            ("", "src/f", "d/f", "o such file"),
            ("", "missing", "d", "missing: "),
            (" -r", "src", "new", "ot a directory"),
        ] {
            fixture.fails(&format!("cp{flags} {from}{source} {to}{dest}"), message);
            assert!(!fixture.path(format!("{landed}d")).exists());
        }
    }
}

#[test]
fn a_destination_symlink_that_cannot_be_followed_is_kept() {
    let fixture = Fixture::new("tcp");
    fixture.put("export/f", "data");
    for (link, target, dest, message) in [
        ("export/out", "..", "@/out", "leads out of the export"),
        ("export/gone", "missing", "@/gone", "leads nowhere"),
        ("gone", "missing", "gone", "leads nowhere"),
    ] {
        symlink(target, fixture.path(link)).unwrap();
        fixture.fails(&format!("cp @/f {dest}"), message);
        assert!(fixture.path(link).is_symlink());
    }
    fixture.fails("mv @/f @/out", "leads out of the export");
    assert!(fixture.path("export/out").is_symlink());
    fixture.ok("cp -r gone @/gone");
}

#[test]
fn a_directory_that_only_receives_contents_keeps_its_mode() {
    let fixture = Fixture::new("tcp");
    fixture.put("export/src/f", "data");
    fixture.put("shared/old", "old");
    fs::set_permissions(fixture.path("shared"), fs::Permissions::from_mode(0o1777)).unwrap();
    fixture.ok("cp -r @/src/. shared");
    let mode = fixture
        .path("shared")
        .metadata()
        .unwrap()
        .permissions()
        .mode();
    assert_eq!(mode & 0o7777, 0o1777);
}

#[test]
fn nothing_is_copied_onto_or_into_itself() {
    let fixture = Fixture::new("tcp");
    fixture.put("export/dir/sub/f", "data");
    symlink("dir/sub", fixture.path("export/link")).unwrap();
    symlink("dir/sub/f", fixture.path("export/to-f")).unwrap();
    let before = fixture.snapshot("export");
    fixture.fails("cp @/dir/sub/f @/link", "onto itself");
    fixture.fails("cp -r @/to-f @/dir/sub/f", "onto itself");
    fixture.fails("cp -r @/dir @/", "onto itself");
    fixture.fails("cp -r @/dir @/link", "into itself");
    fixture.fails("cp -r @/ @/dir/new", "into itself");
    // The served directory is the same tree by another route.
    fixture.fails("cp -r export/dir @/", "onto itself");
    fixture.fails("cp -r @/dir export", "onto itself");
    assert!(fixture.snapshot("export") == before);
    fixture.fails("cp -r export/. @/", "onto itself");
    fixture.fails("cp -r export/dir @/dir/sub/up", "into itself");
    fixture.fails("cp -r @/dir export/dir/sub/down", "into itself");
}

#[test]
fn a_symlink_in_a_tree_never_replaces_the_file_that_it_leads_to() {
    let fixture = Fixture::new("tcp");
    fixture.put("export/real/f", "only copy");
    fixture.put("export/farm/other", "data");
    symlink("../real/f", fixture.path("export/farm/f")).unwrap();
    for (from, to) in [("@", "@"), ("export", "@"), ("@", "export")] {
        let line = format!("cp -r {from}/farm/. {to}/real");
        fixture.fails(&line, "/f: cannot copy a file onto itself");
        assert_eq!(fixture.get("export/real/f"), "only copy");
    }
    fixture.put("elsewhere/f", "old");
    fixture.ok("cp -r @/farm/. elsewhere");
    assert!(fixture.path("elsewhere/f").is_symlink());
}

#[test]
fn symlinks_are_followed_when_asked() {
    let fixture = Fixture::new("tcp");
    fixture.put("src/dir/f", "data");
    symlink("dir", fixture.path("src/to-dir")).unwrap();
    symlink("dir/f", fixture.path("src/to-f")).unwrap();
    fixture.ok("cp -r src @/kept");
    fixture.ok("cp -rL src @/up");
    fixture.ok("cp -rL @/kept down");
    fixture.ok("cp @/kept/to-f single");
    for file in [
        "export/up/to-f",
        "export/up/to-dir/f",
        "down/to-f",
        "down/to-dir/f",
        "single",
    ] {
        let path = fixture.path(file);
        assert!(!path.is_symlink() && !path.parent().unwrap().is_symlink());
        assert_eq!(fixture.get(file), "data");
    }
    symlink("..", fixture.path("src/dir/loop")).unwrap();
    fixture.fails("cp -rL src @/looped", "contains itself");
}

#[test]
fn special_files_are_neither_skipped_in_silence_nor_replaced() {
    let fixture = Fixture::new("tcp");
    fixture.put("src/f", "data");
    let _socket = UnixListener::bind(fixture.path("src/socket")).unwrap();
    fixture.fails(
        "cp -r src @/",
        "src/socket: is a socket, and was not copied",
    );
    assert_eq!(fixture.get("export/src/f"), "data");
    fixture.fails("cp @/src/f src/socket", "is a socket, not a regular file");
    fixture.put("export/src/socket", "data");
    let _other = UnixListener::bind(fixture.path("export/src/link")).unwrap();
    symlink("f", fixture.path("src/link")).unwrap();
    for command in ["cp -r", "sync"] {
        for (operands, in_the_way) in [
            ("@/src/. src", "src/socket"),
            ("src/. @/src", "export/src/link"),
        ] {
            fixture.fails(
                &format!("{command} {operands}"),
                "is a socket, not a regular file",
            );
            let left = fixture.path(in_the_way).symlink_metadata().unwrap();
            assert!(left.file_type().is_socket());
        }
    }
    symlink("/proc/self/exe", fixture.path("magic")).unwrap();
    fixture.fails("cp @/src/f magic", "not a regular file");
}

#[test]
fn a_copy_that_a_signal_ends_leaves_no_temporary_file() {
    let fixture = Fixture::new("tcp");
    let tap = Tap::new(&fixture);
    fixture.put("export/big", vec![1; 48 << 20]);
    for (line, dest, signal) in [
        ("cp export/big @/up", "export/up", Signal::INT),
        ("cp @/big down", "down", Signal::TERM),
        ("cp @/big hung-up", "hung-up", Signal::HUP),
    ] {
        fs::create_dir(fixture.path(dest)).unwrap();
        let mut child = tap.hold(&mut tap.command(line), 2 << 20);
        assert_eq!(fixture.count(dest), 1);
        assert!(!fixture.path(dest).join("big").exists());
        kill_process(Pid::from_child(&child), signal).unwrap();
        tap.open();
        assert_eq!(child.wait().unwrap().signal(), Some(signal.as_raw()));
        assert_eq!(fixture.count(dest), 0);
    }
}

#[test]
fn a_hangup_is_ignored_under_nohup() {
    let fixture = Fixture::new("tcp");
    let tap = Tap::new(&fixture);
    fixture.put("export/big", vec![1; 8 << 20]);
    let cp = tap.command("cp @/big down");
    let mut nohup = wrapped(&["nohup"], cp.get_program());
    nohup.args(cp.get_args());
    nohup.current_dir(fixture.path("")).stdout(Stdio::null());
    let mut child = tap.hold(&mut nohup, 2 << 20);
    kill_process(Pid::from_child(&child), Signal::HUP).unwrap();
    tap.open();
    assert!(child.wait().unwrap().success());
    assert_eq!(fixture.get("down").len(), 8 << 20);
}
