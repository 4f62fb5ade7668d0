//! Random trees and options, through `flitfs sync` and through rsync.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use fastrand::Rng;
use flitfs_test_support::{set_acl, stored_acl};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, XattrFlags, lgetxattr, setxattr, utimensat};

use crate::fixture::{DIRECTIONS, Fixture};

/// For another user than root, `rsync -A` fails in a directory that is not writable.
#[test]
#[ignore = "needs root and rsync"]
fn sync_leaves_the_tree_that_rsync_does() {
    let fixture = Fixture::new("tcp");
    let seeds = std::env::var("SYNC_SEEDS").unwrap_or("0..40".into());
    let (first, end) = seeds.split_once("..").unwrap();
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let case = Case::new(seed);
        let [from, to, here, there] = DIRECTIONS[seed as usize % 2];
        let source = fixture.path(format!("{here}source{seed}"));
        let dest = fixture.path(format!("{there}dest{seed}"));
        let by_rsync = fixture.path(format!("by-rsync{seed}"));
        case.make(&source, Role::Source);
        case.make(&dest, Role::Destination);
        case.make(&by_rsync, Role::Destination);
        let about = format!("seed {seed}, version {}: {:?}", case.version, case.options);

        let sync = |flag| {
            let operands = format!("{from}source{seed}/ {to}dest{seed}");
            let line = format!("sync {flag} {operands} --nfs-version {}", case.version);
            let output = fixture.command(&line).args(&case.options).output().unwrap();
            let lines = String::from_utf8(output.stdout).unwrap();
            let lines = BTreeSet::from_iter(lines.lines().map(String::from));
            let stderr = String::from_utf8(output.stderr).unwrap();
            (output.status.success(), lines, stderr)
        };
        let before = describe(&dest);
        let (_, planned, _) = sync("--dry-run");
        assert_same(&describe(&dest), &before, &about);
        let (succeeded, done, stderr) = sync("--itemize");
        assert_eq!(planned, done, "{about}");

        let mut rsync = Command::new("rsync");
        rsync.arg(if case.is_archive { "-HAX" } else { "-rlpt" });
        rsync
            .args(&case.options)
            .arg(source.join(""))
            .arg(&by_rsync);
        let rsync = rsync.output().unwrap();
        let about = format!(
            "{about}\n{stderr}{}",
            String::from_utf8_lossy(&rsync.stderr)
        );
        assert_same(&describe(&dest), &describe(&by_rsync), &about);
        assert_eq!(succeeded, rsync.status.success(), "{about}");
        if succeeded {
            assert_eq!(sync("--itemize").1, BTreeSet::new(), "{about}");
        }
    }
}

#[test]
#[ignore = "needs rsync"]
fn each_pattern_excludes_what_it_does_for_rsync() {
    let fixture = Fixture::new("tcp");
    for path in NAMES
        .iter()
        .flat_map(|name| DIRECTORIES.map(|it| format!("{it}/{name}")))
    {
        fixture.put(format!("source/{path}"), "");
        fixture.put(format!("source/sub/d/{path}"), "");
    }
    fixture.put("source/a.o", "");
    for pattern in PATTERNS {
        let exclude = format!("--exclude={pattern}");
        let ours = fixture
            .command("sync -n source @/dest")
            .arg(&exclude)
            .output();
        let mut rsync = Command::new("rsync");
        rsync.args([
            "-rn8",
            "--out-format=create %n",
            &exclude,
            "source/",
            "dest",
        ]);
        let theirs = rsync.current_dir(fixture.path("")).output();
        let [ours, theirs] = [ours, theirs].map(|output| {
            let lines = String::from_utf8(output.unwrap().stdout).unwrap();
            let lines = lines.lines().filter(|line| line.starts_with("create "));
            BTreeSet::from_iter(lines.map(|line| line.replace(r"\\", r"\")))
        });
        let differences = Vec::from_iter(ours.symmetric_difference(&theirs));
        assert!(
            differences.is_empty() && !ours.is_empty(),
            "{pattern}: {differences:?}"
        );
    }
}

const DIRECTORIES: [&str; 3] = ["d", "D", "sub"];
const NAMES: [&str; 10] = [
    "a", "A", "a.o", "ab", "b.", "{a,b}", "[a]", "x-y", "\u{e9}", r"a\b",
];
#[rustfmt::skip]
const PATTERNS: [&str; 40] = [
    "a", "/a.o", "*.o", "d/", "a/", "/d", "d/a", "/d/a", "d/*", "/*/a", "*/a", "sub/*/d", "**/a.o",
    "/**/a.o", "d/**", "/sub/**/a", "sub/**/a", "s**b", "**b", "d**", "d/***", "/sub/***", "?", "??",
    "a*", "*.", "b.", "[a-b]", "[!a]", "d[!a]a", "[[:upper:]]", "[]a[]*", "x[+-]y", r"\[a]", "{a,b}",
    r"a\b", r"a\\*", "\u{e9}", "- ab", "*/",
];

struct Case {
    seed: u64,
    version: &'static str,
    options: Vec<String>,
    is_archive: bool,
    has_hard_links: bool,
    /// Whether a name may be a directory's on one side and a file's on the other.
    mixes_types: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Source,
    Destination,
}

impl Case {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let flags = ["--archive", "--delete", "--checksum", "--update"];
        let flags = Vec::from_iter(flags.into_iter().filter(|_| rng.bool()));
        let has = |flag| flags.contains(&flag);
        let mut patterns = Vec::from_iter((0..rng.u8(..3)).map(|_| rng.choice(PATTERNS).unwrap()));
        if rng.u8(..4) == 0 {
            patterns.insert(0, "+ a*");
        }
        // To make way for a file, rsync deletes even a directory that such a pattern protects.
        let has_directory_pattern = patterns
            .iter()
            .any(|it| it.ends_with('/') || it.ends_with("***"));
        let excludes = patterns.iter().map(|it| format!("--exclude={it}"));
        Self {
            seed,
            version: rng.choice(["3", "4.2"]).unwrap(),
            is_archive: has("--archive"),
            // Which of a file's names rsync skips as newer depends on their order.
            has_hard_links: !has("--update"),
            mixes_types: has("--delete") && !has_directory_pattern,
            options: flags
                .iter()
                .map(|&flag| flag.into())
                .chain(excludes)
                .collect(),
        }
    }

    /// Makes one of the two trees. Their few names, sizes and times often agree.
    fn make(&self, top: &Path, role: Role) {
        let mut rng = Rng::with_seed(self.seed << 8 | role as u64);
        self.make_directory(top, role, 0, &mut rng, &mut None);
        // Otherwise, unlike with rsync, the top directory may keep a mode of its own.
        if !self.is_archive {
            fs::set_permissions(top, Permissions::from_mode(0o755)).unwrap();
        }
    }

    fn make_directory(
        &self,
        dir: &Path,
        role: Role,
        depth: u8,
        rng: &mut Rng,
        linked: &mut Option<PathBuf>,
    ) {
        fs::create_dir(dir).unwrap();
        for name in DIRECTORIES.into_iter().chain(NAMES) {
            let path = dir.join(name);
            let is_dir = DIRECTORIES.contains(&name) != (self.mixes_types && rng.u8(..6) == 0);
            if rng.u8(..3) == 0 || is_dir && depth == 2 {
                continue;
            } else if is_dir {
                self.make_directory(&path, role, depth + 1, rng, linked);
            } else if rng.u8(..6) == 0 {
                symlink(rng.choice(["a", "d", "../gone"]).unwrap(), &path).unwrap();
                self.set_attributes(&path, rng);
            } else if role == Role::Source && self.has_hard_links && rng.u8(..8) == 0 {
                match linked {
                    Some(first) => fs::hard_link(first, &path).unwrap(),
                    None => {
                        fs::write(&path, "linked").unwrap();
                        self.set_attributes(linked.insert(path), rng);
                    }
                }
            } else {
                fs::write(&path, rng.choice(["", "x", "y", "xy"]).unwrap()).unwrap();
                self.set_attributes(&path, rng);
            }
        }
        self.set_attributes(dir, rng);
    }

    fn set_attributes(&self, path: &Path, rng: &mut Rng) {
        let file = path.symlink_metadata().unwrap();
        if self.is_archive {
            lchown(path, rng.choice([0, 4001]), rng.choice([0, 5001])).unwrap();
        }
        if !file.is_symlink() {
            if self.is_archive && self.version != "3" {
                for name in XATTRS {
                    if let Some(value) = rng.choice([None, None, Some("1"), Some("")]).unwrap() {
                        setxattr(path, name, value.as_bytes(), XattrFlags::empty()).unwrap();
                    }
                }
            }
            let modes = if file.is_dir() {
                [0o755, 0o750, 0o700, 0o555, 0o2775]
            } else {
                [0o644, 0o644, 0o600, 0o444, 0o755]
            };
            fs::set_permissions(path, Permissions::from_mode(rng.choice(modes).unwrap())).unwrap();
            for kind in ["access", "default"] {
                if self.is_archive && rng.u8(..4) == 0 && (kind == "access" || file.is_dir()) {
                    set_acl(path, kind, rng.choice(ACLS).unwrap());
                }
            }
        }
        let time = Timespec {
            tv_sec: OLD + rng.i64(0..3) * 10,
            tv_nsec: 0,
        };
        let times = Timestamps {
            last_access: time,
            last_modification: time,
        };
        utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).unwrap();
    }
}

const OLD: i64 = 1_000_000_000;
const XATTRS: [&str; 2] = ["user.one", "user.two"];
const ACLS: [&str; 3] = [
    "u::7,u:4002:6,g::0,m::6,o::0",
    "u::7,u:4002:0,g::5,m::5,o::5",
    "u::7,g::5,g:5002:7,m::7,o::0",
];

/// All that is compared of each file in a tree.
fn describe(top: &Path) -> BTreeMap<PathBuf, String> {
    let mut paths = BTreeSet::from([PathBuf::new()]);
    let mut first_names = BTreeMap::new();
    let mut found = BTreeMap::new();
    while let Some(name) = paths.pop_first() {
        let path = top.join(&name);
        let file = path.symlink_metadata().unwrap();
        let mut text = format!("{:o} {}:{}", file.mode(), file.uid(), file.gid());
        // A directory that was partly deleted has the time of that deletion.
        text += &format!(" at {}", file.mtime().min(OLD + 100));
        if file.is_symlink() {
            text += &format!(" to {:?}", path.read_link().unwrap());
        } else {
            if file.is_dir() {
                let entries = path.read_dir().unwrap();
                paths.extend(entries.map(|entry| name.join(entry.unwrap().file_name())));
            } else {
                let first_name = first_names.entry(file.ino()).or_insert(name.clone());
                text += &format!(
                    " {:?} as {first_name:?}",
                    fs::read_to_string(&path).unwrap()
                );
            }
            let acls = ["access", "default"].map(|kind| stored_acl(&path, kind));
            let xattrs = XATTRS.map(|name| lgetxattr(&path, name, &mut [0; 8]).ok());
            text += &format!(" {acls:?} {xattrs:?}");
        }
        found.insert(name, text);
    }
    found
}

#[track_caller]
fn assert_same(ours: &BTreeMap<PathBuf, String>, right: &BTreeMap<PathBuf, String>, about: &str) {
    for path in ours.keys().chain(right.keys()) {
        assert_eq!(ours.get(path), right.get(path), "{path:?}, {about}");
    }
}
