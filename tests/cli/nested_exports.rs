//! Trees that hold another export.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use flitfs_server::Exports;
use flitfs_server::fs::SharedState;

use crate::fixture::{Fixture, Mounted};

const VERSIONS: [&str; 3] = [" --nfs-version 3", " --nfs-version 4.2", ""];
const ADMITTED: &str = "127.0.0.1(rw,insecure,no_root_squash)";

/// Exports `export`, and `export/tree/inner` to `inner_client`. Also returns the URL of the first.
fn serve(inner_client: &str, prepare_inner: impl FnOnce(PathBuf)) -> (Fixture, String) {
    serve_all(&["tree/inner".into()], inner_client, |outer| {
        let inner = outer.join("tree/inner");
        fs::create_dir_all(&inner).unwrap();
        prepare_inner(inner);
    })
}

/// Like [`serve`], for any directories in `export`, each of which gets a `file`. `prepare` is given
/// `export` before they are made.
fn serve_all(
    inner: &[String],
    inner_client: &str,
    prepare: impl FnOnce(&Path),
) -> (Fixture, String) {
    let mut url = String::new();
    let fixture = Fixture::start("tcp", |builder, dir| {
        let outer = dir.canonicalize().unwrap().join("export");
        prepare(&outer);
        let mut text = format!("{} {ADMITTED}\n", outer.display());
        for inner in inner.iter().map(|inner| outer.join(inner)) {
            fs::create_dir_all(&inner).unwrap();
            fs::write(inner.join("file"), "inner").unwrap();
            text += &format!("{} {inner_client}\n", inner.display());
        }
        fs::write(dir.join("exports"), text).unwrap();
        url = format!("@{}", outer.display());
        let exports = Exports::read(dir.join("exports")).unwrap();
        let state = SharedState::open(Some(&dir.join("state"))).unwrap();
        let builder = builder.metrics(true);
        builder.start_exports(&exports, state).unwrap()
    });
    (fixture, url)
}

#[test]
fn rm_stops_at_an_exported_subdirectory() {
    let (fixture, url) = serve(ADMITTED, drop);
    fixture.put("export/tree/outer", "outer");
    symlink(".", fixture.path("export/link")).unwrap();
    for version in VERSIONS {
        for tree in ["tree", "link/tree", "tree/../tree"] {
            fixture.fails(
                &format!("rm -r {url}/{tree}{version}"),
                "/inner: this is the top of the export",
            );
        }
        assert_eq!(fixture.get("export/tree/inner/file"), "inner");
        assert_eq!(fixture.get("export/tree/outer"), "outer");
    }
}

#[test]
#[ignore = "needs root"]
fn a_nested_export_is_copied_from_and_to_but_not_removed() {
    let mut mounted = None;
    let (fixture, url) = serve(ADMITTED, |inner| mounted = Some(Mounted::at(inner)));
    let _mounted = mounted;
    symlink("tree", fixture.path("export/link")).unwrap();
    for (n, version) in VERSIONS.into_iter().enumerate() {
        for (command, source, copy) in [("cp -r", "tree", "copied"), ("sync", "link", "synced")] {
            fixture.ok(&format!("{command} {url}/{source} {copy}{n}{version}"));
            assert!(fixture.snapshot(&format!("{copy}{n}")) == fixture.snapshot("export/tree"));
        }
        let listed = fixture.ok(&format!("ls -R {url}/link{version}"));
        assert!(listed.contains("/link/inner:\n") && listed.ends_with("\nfile\n"));
        fixture.put(format!("up/inner/{n}"), "up");
        fixture.ok(&format!("sync up {url}/tree{version}"));
        assert_eq!(fixture.get(&format!("export/tree/inner/{n}")), "up");

        fixture.fails(
            &format!("rm -r {url}/tree{version}"),
            "/inner: this is the top of the export",
        );
        assert_eq!(fixture.get("export/tree/inner/file"), "inner");
    }
}

#[test]
#[ignore = "needs root"]
fn a_nested_export_that_is_closed_to_us_is_reported() {
    let mut mounted = None;
    let (fixture, url) = serve("192.0.2.1(rw,insecure)", |inner| {
        mounted = Some(Mounted::at(inner))
    });
    let _mounted = mounted;
    fixture.put("export/tree/outer", "outer");
    for (n, version) in [" --nfs-version 3", ""].into_iter().enumerate() {
        fixture.fails(
            &format!("cp -r {url}/tree {n}{version}"),
            "/tree/inner: the server refuses",
        );
        assert_eq!(fixture.get(&format!("{n}/outer")), "outer");
    }
}

#[test]
#[ignore = "needs root"]
fn an_export_on_a_disk_that_is_not_exported_is_copied_or_reported() {
    let mut mounted = None;
    let (fixture, url) = serve_all(&["tree/disk/share".into()], ADMITTED, |outer| {
        fs::create_dir_all(outer.join("tree/disk")).unwrap();
        mounted = Some(Mounted::at(outer.join("tree/disk")));
    });
    let _mounted = mounted;
    fixture.put("export/tree/outer", "outer");
    let stderr = fixture.warnings(&format!("cp -r {url}/tree 4"));
    assert!(stderr.contains("/disk: the server hides"), "{stderr}");
    assert_eq!(fixture.get("4/disk/share/file"), "inner");
    for (command, source) in [("cp -r", "tree"), ("sync", "tree"), ("sync", "tree/disk")] {
        fixture.fails(
            &format!("{command} {url}/{source} 3 --nfs-version 3"),
            "/tree/disk/share: is an export that version 3 does not show",
        );
        assert_eq!(fixture.get("3/outer"), "outer");
    }
}

#[test]
#[ignore = "needs root"]
fn a_symlink_that_is_followed_leads_into_a_nested_export() {
    let mut mounted = None;
    let (fixture, url) = serve(ADMITTED, |inner| mounted = Some(Mounted::at(inner)));
    let _mounted = mounted;
    fs::create_dir(fixture.path("export/links")).unwrap();
    symlink("../tree", fixture.path("export/links/above")).unwrap();
    symlink("above/inner", fixture.path("export/links/top")).unwrap();
    fixture.ok(&format!("cp -rL {url}/links copy --nfs-version 3"));
    assert_eq!(fixture.get("copy/above/inner/file"), "inner");
    assert_eq!(fixture.get("copy/top/file"), "inner");

    fixture.put("up/inner/new", "up");
    fixture.ok(&format!("sync up {url}/links/above --nfs-version 3"));
    assert_eq!(fixture.get("export/tree/inner/new"), "up");
}

#[test]
#[ignore = "needs root"]
fn the_copy_of_what_lies_below_a_skipped_mount_or_export_is_not_deleted() {
    // The disk is an export that refuses us, holds an export, or is not exported at all.
    for (exports, client) in [
        (&["tree/disk".into()][..], "192.0.2.1(rw,insecure)"),
        (&["tree/disk/share".into()], ADMITTED),
        (&[], ADMITTED),
    ] {
        let mut mounted = None;
        let (fixture, url) = serve_all(exports, client, |outer| {
            fs::create_dir_all(outer.join("tree/disk")).unwrap();
            mounted = Some(Mounted::at(outer.join("tree/disk")));
        });
        let _mounted = mounted;
        fixture.put("export/tree/disk/data", "data");
        for version in VERSIONS {
            fixture.put("copy/disk/data", "data");
            fixture.put("copy/gone", "gone");
            let mut sync = fixture.command(&format!("sync --delete {url}/tree/ copy{version}"));
            let stderr = String::from_utf8(sync.output().unwrap().stderr).unwrap();
            assert!(stderr.contains("/disk"), "{exports:?}{version}: {stderr}");
            assert_eq!(fixture.get("copy/disk/data"), "data");
            let is_unreadable = stderr.contains("the server refuses");
            assert_eq!(fixture.path("copy/gone").exists(), is_unreadable);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn the_copy_of_a_mount_that_is_not_exported_keeps_its_attributes() {
    let mut mounted = None;
    let (fixture, url) = serve_all(&[], ADMITTED, |outer| {
        fs::create_dir_all(outer.join("tree/disk")).unwrap();
        mounted = Some(Mounted::at(outer.join("tree/disk")));
    });
    let _mounted = mounted;
    fixture.put("copy/disk/f", "data");
    fixture.set_mode("copy/disk", 0o700);
    let before = fixture.snapshot("copy/disk");
    for options in ["--nfs-version 3 --delete", "--nfs-version 4.2 -a", "-r"] {
        let stderr = fixture.warnings(&format!("sync {options} {url}/tree/ copy"));
        assert!(stderr.contains("/disk: the server hides"), "{stderr}");
        assert_eq!(fixture.snapshot("copy/disk"), before);
    }
}

#[test]
fn an_exported_subdirectory_is_used_under_the_rules_of_the_outer_export() {
    let (fixture, url) = serve("127.0.0.1(ro,insecure)", drop);
    for (n, version) in VERSIONS.into_iter().enumerate() {
        fixture.put(format!("up/inner/{n}"), "up");
        fixture.ok(&format!("sync up {url}/tree{version}"));
        assert_eq!(fixture.get(&format!("export/tree/inner/{n}")), "up");
    }
}

#[test]
fn exports_outside_a_tree_cost_no_calls() {
    const EXPORTS: u64 = 50;
    let homes = Vec::from_iter((0..EXPORTS).map(|n| format!("home{n}")));
    let (fixture, url) = serve_all(&homes, ADMITTED, |_| {});
    fixture.put("tree/file", "data");
    let metrics = fixture.server.metrics().unwrap();
    let calls = || -> u64 { metrics.calls().map(|(_, _, timing)| timing.count()).sum() };
    for version in VERSIONS {
        for line in [
            format!("cp -r tree {url}{version}"),
            format!("sync {url}/tree back{version}"),
            format!("rm -r {url}/tree{version}"),
        ] {
            let before = calls();
            fixture.ok(&line);
            assert!(calls() - before < EXPORTS, "{line}: {}", calls() - before);
        }
    }
}
