//! Several sources, standard input and output, and missing parents.

use std::fs::{self, File};

use flitfs_test_support::pattern;

use crate::fixture::{DIRECTIONS, Fixture, succeed};

#[test]
fn several_sources_go_into_one_directory() {
    for [from, to, here, there] in DIRECTIONS {
        let fixture = Fixture::new("tcp");
        for name in ["one/f", "one/dir/a", "two/f", "two/dir/b", "g"] {
            fixture.put(format!("{here}{name}"), name);
        }
        let cp = |sources: &str, dest| {
            let sources = sources.split(' ').map(|source| format!("{from}{source} "));
            format!("cp -r {}{to}{dest}", String::from_iter(sources))
        };
        fixture.put(format!("{there}dest/old"), "old");
        fixture.fails(&cp("g one/f", "dest/old"), "ot a directory");
        fixture.fails(&cp("g one/f", "missing"), "o such file");
        fixture.ok(&cp("g one/dir two/dir", "dest"));
        fixture.fails(&cp("gone one/f two/f", "dest"), "incomplete: 2 failed");
        assert_eq!(
            fixture.names(&format!("{there}dest")),
            "dir dir/a dir/b f g old"
        );
        assert_eq!(fixture.get(&format!("{there}dest/f")), "one/f");
    }
}

#[test]
fn a_dash_is_standard_input_or_output() {
    let fixture = Fixture::new("tcp");
    for len in [0, 1 << 20, (3 << 20) + 1] {
        fixture.put("input", pattern(len));
        let input = File::open(fixture.path("input")).unwrap();
        succeed(fixture.command("cp - @/file").stdin(input));
        assert!(succeed(&mut fixture.command("cp @/file @/file -")) == pattern(len).repeat(2));
        // A new file has the mode that a shell gives it, and keeps any other.
        assert_eq!(fixture.mode("export/file"), fixture.mode("input"));
        for name in ["input", "export/file"] {
            fixture.set_mode(name, 0o640);
        }
    }
    fixture.fails("cp - @/", "is a directory");
    fixture.fails("cp - input @/", "must be the only SOURCE");
    let unreadable = File::open(fixture.path("export")).unwrap();
    let output = fixture.command("cp - @/file").stdin(unreadable).output();
    assert_eq!(output.unwrap().status.code(), Some(1));
    assert_eq!(fixture.names("export"), "file");
    assert!(fs::read(fixture.path("export/file")).unwrap() == pattern((3 << 20) + 1));
    assert!(!fixture.path("-").exists());
}

#[test]
fn a_sync_makes_missing_parents() {
    for [from, to, here, there] in DIRECTIONS {
        let fixture = Fixture::new("tcp");
        fixture.put(format!("{here}source/f"), "data");
        fixture.fails(&format!("sync {from}gone {to}new/dest"), "o such file");
        let planned = fixture.ok(&format!("sync -n {from}source {to}new/a/tree"));
        assert_eq!(planned, "create ./\ncreate f\n");
        assert!(!fixture.path(format!("{there}new")).exists());
        for (source, dest) in [
            ("source", "a/tree"),
            ("source/f", "b/g"),
            ("source/f", "c/"),
        ] {
            fixture.ok(&format!("sync --bwlimit 10M {from}{source} {to}new/{dest}"));
        }
        assert_eq!(
            fixture.names(&format!("{there}new")),
            "a a/tree a/tree/f b b/g c c/f"
        );
    }
}

#[test]
fn a_refused_sync_makes_no_parents() {
    let fixture = Fixture::new("tcp");
    fixture.put("export/p/f", "data");
    fixture.fails("sync @/p @/p/n/e/w", "into itself");
    assert_eq!(fixture.names("export/p"), "f");
}

#[test]
fn a_server_that_cannot_create_another_users_file_is_named_as_the_cause() {
    let fixture = Fixture::with("tcp", |builder| builder.acts_as_caller(false));
    fixture.put("source", "data");
    for version in ["3", "4.2"] {
        let options = format!("--uid 4001 --gid 4001 --nfs-version {version}");
        for command in ["cp source", "mkdir"] {
            fixture.set_mode("export", 0o777);
            fixture.fails(
                &format!("{command} @/new {options}"),
                "by the server's setup",
            );
            fixture.set_mode("export", 0o755);
            fixture.fails(
                &format!("{command} @/new {options}"),
                "check the owner and mode",
            );
        }
    }
}
