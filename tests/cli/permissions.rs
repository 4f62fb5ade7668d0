//! The mode, owner and ACL that a copy gets.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::SystemTime;

use flitfs_server::Squash;
use flitfs_test_support::{pattern, set_acl, stored_acl};

use crate::fixture::{DIRECTIONS, Fixture, TRANSPORTS, succeed};

again_with_version!(v3, "3": an_existing_file_keeps_its_mode_as_with_cp,
    a_write_protected_file_is_replaced_only_by_force_or_by_sync,
    an_acl_of_the_source_narrows_the_mode_of_its_copy,
    a_default_acl_applies_as_to_a_copy_by_cp,
    a_default_acl_lets_in_nobody_whom_the_source_shuts_out,
    an_acl_of_any_length_is_read_over_every_transport);

const BOB: u32 = 4001;
const STAFF: u32 = 5001;

fn put(fixture: &Fixture, name: &str, data: impl AsRef<[u8]>, mode: u32) {
    fixture.put(name, data);
    fixture.set_mode(name, mode);
}

/// Runs another program in the working directory, and returns whether it succeeds.
fn run(fixture: &Fixture, line: &str) -> bool {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap());
    let output = command.args(words).current_dir(fixture.path("")).output();
    output.unwrap().status.success()
}

#[test]
fn an_existing_file_keeps_its_mode_as_with_cp() {
    for [from, to, here, there] in DIRECTIONS {
        let fixture = Fixture::new("tcp");
        let (source, dest) = (format!("{here}source"), format!("{there}dest"));
        for (new, old) in [
            (0o644, 0o600),
            (0o755, 0o640),
            (0o644, 0o775),
            (0o444, 0o666),
        ] {
            put(&fixture, &source, "new", new);
            put(&fixture, &dest, "old", old);
            put(&fixture, "by-cp", "old", old);
            fixture.ok(&format!("cp {from}source {to}dest"));
            assert!(run(&fixture, &format!("cp {source} by-cp")));
            assert_eq!(fixture.get(&dest), "new");
            assert_eq!(
                fixture.mode(&dest),
                fixture.mode("by-cp"),
                "{new:o} onto {old:o}"
            );

            fixture.ok(&format!("sync {from}source {to}dest"));
            assert_eq!(fixture.mode(&dest), new);
        }
    }
}

#[test]
fn an_existing_file_is_closed_to_those_whom_the_source_or_its_own_acl_shuts_out() {
    for [from, to, here, there] in DIRECTIONS {
        let fixture = Fixture::new("tcp");
        let (source, dest) = (format!("{here}source"), format!("{there}dest"));
        for (new, old, result) in [
            (0o600, "u::6,g::4,o::4", 0o600),
            (0o640, "u::6,g::6,o::6", 0o660),
            (0o644, "u::6,u:4001:6,g::0,m::6,o::0", 0o600),
            (0o644, "u::6,u:4001:0,g::4,m::4,o::4", 0o600),
        ] {
            put(&fixture, &source, "new", new);
            fixture.put(&dest, "old");
            set_acl(fixture.path(&dest), "access", old);
            fixture.ok(&format!("cp {from}source {to}dest"));
            assert_eq!(fixture.mode(&dest), result, "{new:o} onto {old}");
        }
    }
}

#[test]
fn an_existing_directory_is_opened_to_nobody_new_except_by_sync() {
    for [from, to, here, there] in DIRECTIONS {
        let fixture = Fixture::new("tcp");
        let (source, dest) = (format!("{here}source/dir"), format!("{there}dest/dir"));
        fixture.put(format!("{source}/new"), "new");
        fixture.put(format!("{dest}/old"), "old");
        for (new, old, result) in [
            (0o755, 0o700, 0o700),
            (0o755, 0o1777, 0o1777),
            (0o700, 0o755, 0o700),
        ] {
            fixture.set_mode(&source, new);
            fixture.set_mode(&dest, old);
            fixture.ok(&format!("cp -r {from}source/dir {to}dest"));
            assert_eq!(fixture.mode(&dest), result, "{new:o} onto {old:o}");
            fixture.ok(&format!("sync {from}source {to}dest"));
            assert_eq!(fixture.mode(&dest), new);
        }
    }
}

#[test]
fn a_write_protected_file_is_replaced_only_by_force_or_by_sync() {
    for [from, to, here, there] in DIRECTIONS {
        let fixture = Fixture::new("tcp");
        let (source, dest) = (format!("{here}source"), format!("{there}dest"));
        put(&fixture, &source, "new", 0o644);
        put(&fixture, &dest, "old", 0o444);
        put(&fixture, "by-cp", "old", 0o444);
        let line = format!("cp {from}source {to}dest");
        // Root may write any file.
        if run(&fixture, &format!("cp {source} by-cp")) {
            fixture.ok(&line);
        } else {
            fixture.fails(
                &line,
                "dest: is write-protected, and was not replaced; use -f",
            );
        }
        let result = |name| (fixture.get(name), fixture.mode(name));
        assert_eq!(result(&dest), result("by-cp"));

        assert!(run(&fixture, &format!("cp -f {source} by-cp")));
        fixture.ok(&format!("{line} -f"));
        assert_eq!(result(&dest), result("by-cp"));

        fixture.set_mode(&dest, 0o444);
        fixture.put(&source, "newer");
        fixture.ok(&format!("sync {from}source {to}dest"));
        assert_eq!(result(&dest), ("newer".into(), 0o644));
    }
}

#[test]
fn a_read_only_export_is_not_taken_for_a_write_protected_file() {
    let fixture = Fixture::with("tcp", |builder| builder.writable(false));
    fixture.put("export/dest", "old");
    fixture.put("source", "new");
    fixture.fails("cp source @/dest", "the export is read-only");
}

#[test]
fn an_acl_of_the_source_narrows_the_mode_of_its_copy() {
    let cases = [
        ("u::7,u:4001:6,g::0,m::6,o::0", 0o700),
        ("u::7,u:4001:0,g::5,m::5,o::5", 0o700),
        ("u::7,u:4001:7,g::5,m::7,o::5", 0o755),
        ("u::7,g::5,g:5001:0,m::5,o::5", 0o750),
        ("u::7,g::7,g:5001:7,m::5,o::0", 0o750),
    ];
    for [from, to, here, there] in DIRECTIONS {
        let fixture = Fixture::new("tcp");
        for n in 0..cases.len() {
            fixture.put(format!("{here}source/{n}/short"), "short");
            fixture.put(format!("{here}source/{n}/long"), pattern(1 << 20));
        }
        // The second sync finds every file in place, and only its ACL changed.
        fixture.ok(&format!("sync {from}source {to}synced"));
        let names = |n| ["", "/short", "/long"].map(|name| format!("{n}{name}"));
        for (n, (acl, _)) in cases.iter().enumerate() {
            for name in names(n) {
                set_acl(fixture.path(format!("{here}source/{name}")), "access", acl);
            }
        }
        fixture.ok(&format!("sync {from}source {to}synced"));
        fixture.ok(&format!("cp -r {from}source {to}copied"));
        for (n, (acl, mode)) in cases.iter().enumerate() {
            for name in names(n) {
                for dest in ["synced", "copied"] {
                    let copy = format!("{there}{dest}/{name}");
                    assert_eq!(fixture.mode(&copy), *mode, "{copy}: {acl}");
                }
            }
        }
    }
}

#[test]
fn an_acl_of_any_length_is_read_over_every_transport() {
    let readers = String::from_iter((4001..4400).map(|uid| format!("u:{uid}:4,")));
    for transport in TRANSPORTS {
        let fixture = Fixture::new(transport);
        fixture.put("export/file", "data");
        let acl = format!("u::6,{readers}g::4,g:5001:0,m::4,o::4");
        set_acl(fixture.path("export/file"), "access", &acl);
        fixture.ok("cp @/file copy");
        assert_eq!(
            (fixture.get("copy"), fixture.mode("copy")),
            ("data".into(), 0o640)
        );
    }
}

#[test]
fn a_default_acl_applies_as_to_a_copy_by_cp() {
    let defaults = [
        "u::7,u:4001:7,g::5,m::7,o::5",
        // An entry that grants less than the group's or others' must not narrow those two.
        "u::7,u:4001:5,u:4002:0,g::7,g:5001:7,g:5002:0,m::7,o::5",
    ];
    for ([from, to, here, there], default) in DIRECTIONS
        .into_iter()
        .flat_map(|it| defaults.map(|acl| (it, acl)))
    {
        let fixture = Fixture::new("tcp");
        let (source, dest) = (format!("{here}source"), format!("{there}dest"));
        let files = [("private", 0o600), ("public", 0o644), ("shared", 0o664)];
        for (name, mode) in files {
            put(&fixture, &format!("{source}/{name}"), "", mode);
        }
        for top in [&dest, "by-cp"] {
            fs::create_dir(fixture.path(top)).unwrap();
            set_acl(fixture.path(top), "default", default);
        }
        assert!(run(&fixture, &format!("cp -r {source}/. by-cp")));
        // The second copy replaces the files of the first.
        for command in ["cp -r", "cp -r", "sync"] {
            fixture.ok(&format!("{command} {from}source/. {to}dest"));
            for (name, _) in files {
                let acl = |top: &str| stored_acl(fixture.path(top).join(name), "access").unwrap();
                assert_eq!(acl(dest.as_str()), acl("by-cp"), "{command}: {name}");
            }
        }
    }
}

#[test]
fn a_default_acl_lets_in_nobody_whom_the_source_shuts_out() {
    for [from, to, here, there] in DIRECTIONS {
        let fixture = Fixture::new("tcp");
        put(&fixture, &format!("{here}source/dir/group"), "", 0o640);
        put(&fixture, &format!("{here}source/dir/public"), "", 0o664);
        fixture.put(format!("{here}source/dir/bob"), "");
        set_acl(
            fixture.path(format!("{here}source/dir/bob")),
            "access",
            "u::6,u:4001:6,g::6,m::6,o::0",
        );
        fixture.set_mode(&format!("{here}source/dir"), 0o750);
        let dest = format!("{there}dest");
        fs::create_dir(fixture.path(&dest)).unwrap();
        set_acl(
            fixture.path(&dest),
            "default",
            "u::7,u:4001:7,g::7,m::7,o::5",
        );
        for command in ["cp -r", "sync"] {
            fixture.ok(&format!("{command} {from}source/. {to}dest"));
            let modes = ["", "/group", "/public", "/bob"]
                .map(|name| fixture.mode(&format!("{dest}/dir{name}")));
            assert_eq!(modes, [0o700, 0o600, 0o664, 0o660], "{command}");
        }
    }
}

#[test]
fn a_new_directory_keeps_the_set_group_id_bit_that_it_inherits_as_with_cp() {
    for [from, to, here, there] in DIRECTIONS {
        let fixture = Fixture::new("tcp");
        fixture.put(format!("{here}source/dir/file"), "data");
        fixture.set_mode(&format!("{here}source/dir"), 0o750);
        let shared = format!("{there}shared");
        fs::create_dir(fixture.path(&shared)).unwrap();
        fixture.set_mode(&shared, 0o2775);
        fixture.ok(&format!("cp -r {from}source {to}shared/copy"));
        assert!(run(
            &fixture,
            &format!("cp -r --preserve=mode {here}source {shared}/by-cp")
        ));
        let modes = ["copy", "by-cp"].map(|top| fixture.mode(&format!("{shared}/{top}/dir")));
        assert_eq!(modes, [0o2750; 2]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_user_outside_the_group_keeps_an_inherited_set_group_id_bit_too() {
    let fixture = Fixture::with("tcp", |builder| {
        builder.allow(std::net::IpAddr::from([127, 0, 0, 1]))
    });
    fixture.set_mode("", 0o755);
    // Bob may not be able to reach the build directory.
    // A copy by this process could still be open in another test's child, and so be busy.
    succeed(
        Command::new("cp")
            .arg(flitfs_test_support::flitfs_path!())
            .arg(fixture.path("flitfs")),
    );
    for [from, to, here, there] in DIRECTIONS {
        fixture.put(format!("{here}source/dir/file"), "data");
        let shared = format!("{there}shared");
        fs::create_dir(fixture.path(&shared)).unwrap();
        chown(fixture.path(&shared), None, Some(STAFF)).unwrap();
        fixture.set_mode(&shared, 0o2777);
        let mut as_bob = Command::new(fixture.path("flitfs"));
        as_bob.uid(BOB).gid(BOB);
        let line = format!("cp -r {from}source {to}shared/copy");
        succeed(&mut fixture.command_from(as_bob, &line));
        for dir in ["copy", "copy/dir"] {
            assert_eq!(fixture.mode(&format!("{shared}/{dir}")), 0o2755, "{line}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn an_existing_file_keeps_its_owner_and_group_as_with_cp() {
    for [from, to, here, there] in DIRECTIONS {
        let fixture = Fixture::new("tcp");
        let (source, dest) = (format!("{here}source"), format!("{there}dest"));
        put(&fixture, &source, "new", 0o644);
        for name in [&dest, "by-cp"] {
            put(&fixture, name, "old", 0o640);
            chown(fixture.path(name), Some(BOB), Some(STAFF)).unwrap();
        }
        let result = |name| {
            let file = fixture.path(name).metadata().unwrap();
            (file.uid(), file.gid(), fixture.mode(name))
        };
        fixture.ok(&format!("cp {from}source {to}dest"));
        assert!(run(&fixture, &format!("cp {source} by-cp")));
        assert_eq!(result(&dest), result("by-cp"));

        fixture.set_mode(&source, 0o600);
        fixture.ok(&format!("cp {from}source {to}dest"));
        assert_eq!(result(&dest), (0, STAFF, 0o600));
    }
}

#[test]
#[ignore = "needs root and rsync"]
fn a_copy_of_a_public_file_gets_its_mode_and_the_directorys_group_as_with_rsync() {
    for squash in [Squash::None, Squash::Root] {
        let fixture = Fixture::with("tcp", |builder| builder.squash(squash));
        chown(fixture.path("export"), None, Some(STAFF)).unwrap();
        fixture.set_mode("export", 0o2777);
        put(&fixture, "source", "data", 0o664);
        assert!(run(&fixture, "rsync -pt source export/by-rsync"));
        let result = |name: &str| {
            let file = fixture.path("export").join(name).metadata().unwrap();
            (file.gid(), file.mode())
        };
        for command in ["cp", "sync"] {
            fixture.ok(&format!("{command} source @/{command}"));
            assert_eq!(result(command), result("by-rsync"), "{command}");
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_copy_of_a_file_for_one_group_gets_that_group_or_else_loses_the_groups_rights() {
    for (squash, gid, mode) in [(Squash::None, STAFF, 0o660), (Squash::Root, 65534, 0o600)] {
        let fixture = Fixture::with("tcp", |builder| builder.squash(squash));
        fixture.set_mode("export", 0o777);
        fixture.put("source", "data");
        chown(fixture.path("source"), None, Some(STAFF)).unwrap();
        fixture.set_mode("source", 0o660);
        for line in ["cp source @/copy", "sync source @/copy"] {
            fixture.ok(line);
            let group = fixture.path("export/copy").metadata().unwrap().gid();
            assert_eq!((group, fixture.mode("export/copy")), (gid, mode), "{line}");
        }
    }
}

#[test]
#[ignore = "needs rsync"]
fn sync_leaves_the_modes_and_contents_that_rsync_does() {
    for [from, to, here, there] in DIRECTIONS {
        let fixture = Fixture::new("tcp");
        let (source, dest) = (format!("{here}source"), format!("{there}dest"));
        let modes = [0o400, 0o444, 0o600, 0o640, 0o666, 0o755];
        for (new, old) in modes.iter().flat_map(|&new| modes.map(|old| (new, old))) {
            put(&fixture, &format!("{source}/{new:o}/{old:o}"), "newer", new);
            for top in [&dest, "by-rsync"] {
                put(&fixture, &format!("{top}/{new:o}/{old:o}"), "old", old);
                fixture.set_mode(&format!("{top}/{new:o}"), 0o700);
            }
        }
        // Some versions of rsync leave a directory's time alone if it is right to the second.
        for dir in modes
            .map(|new| format!("{new:o}"))
            .into_iter()
            .chain([".".into()])
        {
            let dir = File::open(fixture.path(&source).join(dir)).unwrap();
            dir.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
        fixture.ok(&format!("sync {from}source {to}dest"));
        assert!(run(&fixture, &format!("rsync -rpt {source}/ by-rsync")));
        assert_eq!(fixture.snapshot(&dest), fixture.snapshot("by-rsync"));
    }
}

/// The kernel is asked who may read each file, for users in every combination of the groups.
#[test]
#[ignore = "needs root"]
fn no_user_can_read_a_copy_who_could_not_read_its_source_and_the_file_that_it_replaced() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut acl = || {
        let mut rights = || random.choice([0, 4, 6, 6]).unwrap();
        let [group, mask, other] = [rights(), rights(), rights()];
        let mut entry = |who| {
            let rights = random.choice([0, 4, 6]).unwrap();
            let entry = random.bool().then(|| format!("{who}:{rights},"));
            entry.unwrap_or_default()
        };
        let (user, named) = (entry("u:4001"), entry("g:5001") + &entry("g:5002"));
        format!("u::7,{user}g::{group},{named}m::{mask},o::{other}")
    };
    for ([from, to, here, there], version) in DIRECTIONS
        .into_iter()
        .flat_map(|it| [(it, "3"), (it, "4.2")])
    {
        let fixture = Fixture::new("tcp");
        let names = Vec::from_iter((0..FILES).map(|n| format!("{}/{n}", n % 8)));
        for (n, name) in names.iter().enumerate() {
            for (top, gid) in [
                (format!("{here}source"), n % 3),
                (format!("{there}old"), n % 2),
            ] {
                let file = format!("{top}/{name}");
                fixture.put(&file, name);
                chown(fixture.path(&file), None, Some(STAFF + gid as u32)).unwrap();
                set_acl(fixture.path(&file), "access", &acl());
            }
        }
        for n in 0..8 {
            for top in ["old", "new"] {
                let dir = format!("{there}{top}/{n}");
                fs::create_dir_all(fixture.path(&dir)).unwrap();
                if n % 2 == 0 {
                    set_acl(fixture.path(&dir), "default", &acl());
                }
            }
        }
        let [source, old] =
            [format!("{here}source"), format!("{there}old")].map(|top| readers(&fixture, &top));
        fixture.ok(&format!(
            "cp -r {from}source/. {to}old --nfs-version {version}"
        ));
        fixture.ok(&format!(
            "sync {from}source {to}new --nfs-version {version}"
        ));
        let [replaced, new] = ["old", "new"].map(|top| readers(&fixture, &format!("{there}{top}")));
        assert!(!replaced.is_empty() && new.len() > source.len() / 4);
        for pair in &new {
            assert!(source.contains(pair), "{pair}");
        }
        for pair in &replaced {
            assert!(source.contains(pair) && old.contains(pair), "{pair}");
        }
    }
}

const FILES: usize = 64;

/// Each user and the files below `top` that they can read, in pairs.
fn readers(fixture: &Fixture, top: &str) -> Vec<String> {
    let mut pairs = Vec::new();
    for uid in [BOB, BOB + 1] {
        for membership in 0..8 {
            let groups = (0..3).filter(|bit| membership >> bit & 1 != 0);
            let groups = String::from_iter(groups.map(|bit| format!(",{}", STAFF + bit)));
            let user = format!("--reuid={uid} --regid=6000 --groups=6000{groups}");
            let mut find = Command::new("setpriv");
            find.args(user.split(' '))
                .args("find . -type f -readable".split(' '));
            let files = String::from_utf8(succeed(find.current_dir(fixture.path(top)))).unwrap();
            pairs.extend(files.lines().map(|file| format!("{user}: {file}")));
        }
    }
    pairs
}
