//! Trees that hold another export.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use flitfs_server::Exports;
use flitfs_server::fs::SharedState;

use crate::fixture::{Fixture, succeed};

const VERSIONS: [&str; 3] = [" --nfs-version 3", " --nfs-version 4.2", ""];

/// Exports `export`, and `export/tree/inner` to `inner_client`. Also returns the URL of the first.
fn serve(inner_client: &str, prepare_inner: impl FnOnce(PathBuf)) -> (Fixture, String) {
    let mut url = String::new();
    let fixture = Fixture::start("tcp", |builder, dir| {
        let outer = dir.canonicalize().unwrap().join("export");
        let inner = outer.join("tree/inner");
        fs::create_dir_all(&inner).unwrap();
        prepare_inner(inner.clone());
        fs::write(inner.join("file"), "inner").unwrap();
        let (outer, inner) = (outer.display(), inner.display());
        let options = "rw,insecure,no_root_squash";
        let text = format!("{outer} 127.0.0.1({options})\n{inner} {inner_client}({options})\n");
        fs::write(dir.join("exports"), text).unwrap();
        url = format!("@{outer}");
        let exports = Exports::read(dir.join("exports")).unwrap();
        let state = SharedState::open(Some(&dir.join("state"))).unwrap();
        builder.start_exports(&exports, state).unwrap()
    });
    (fixture, url)
}

/// A tmpfs, until this is dropped.
struct Mounted(PathBuf);

impl Mounted {
    fn at(path: PathBuf) -> Self {
        succeed(
            Command::new("mount")
                .args(["-t", "tmpfs", "-o", "mode=755", "inner"])
                .arg(&path),
        );
        Self(path)
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[test]
fn rm_stops_at_an_exported_subdirectory() {
    let (fixture, url) = serve("127.0.0.1", drop);
    for version in VERSIONS {
        fixture.fails(
            &format!("rm -r {url}/tree{version}"),
            "/inner: this is the top of the export",
        );
        assert_eq!(fixture.get("export/tree/inner/file"), "inner");
    }
}

#[test]
#[ignore = "needs root"]
fn a_nested_export_is_copied_from_and_to_but_not_removed() {
    let mut mounted = None;
    let (fixture, url) = serve("127.0.0.1", |inner| mounted = Some(Mounted::at(inner)));
    let _mounted = mounted;
    symlink("tree", fixture.path("export/link")).unwrap();
    for (n, version) in VERSIONS.into_iter().enumerate() {
        for (command, source, copy) in [("cp -r", "tree", "copied"), ("sync", "link", "synced")] {
            fixture.ok(&format!("{command} {url}/{source} {copy}{n}{version}"));
            assert!(fixture.snapshot(&format!("{copy}{n}")) == fixture.snapshot("export/tree"));
        }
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
    let (fixture, url) = serve("192.0.2.1", |inner| mounted = Some(Mounted::at(inner)));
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
