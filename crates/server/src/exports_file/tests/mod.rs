mod reload;

use std::fs;

use tempfile::TempDir;

use super::*;
use crate::policy::HostMatcher;
use crate::policy::tests::FakeResolver;

/// Holds the directories `a`, `a/in` and `b c`. In texts, `~` stands for its path.
struct TestDir(TempDir);

impl TestDir {
    fn new() -> Self {
        let test_dir = Self(TempDir::new().unwrap());
        for dir in ["a/in", "b c", "exports.d"] {
            fs::create_dir_all(test_dir.0.path().join(dir)).unwrap();
        }
        test_dir
    }

    fn prefix(&self) -> String {
        self.0.path().canonicalize().unwrap().display().to_string()
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text.replace('~', &self.prefix())).unwrap();
    }

    fn exports(&self, text: &str) -> Exports {
        self.write("exports", text);
        Exports::read_with(
            &Path::new(&self.prefix()).join("exports"),
            &FakeResolver::default(),
        )
    }

    fn short(&self, text: &str) -> String {
        text.replace(&self.prefix(), "~").replace("~/exports:", "")
    }

    /// The warnings and then the exports, or else the errors.
    fn read(&self, text: &str) -> Result<String, String> {
        let exports = self.exports(text);
        let lines = |diagnostics: &[Diagnostic]| {
            String::from_iter(diagnostics.iter().map(|line| format!("{line}\n")))
        };
        match exports.errors() {
            [] => Ok(self.short(&format!("{}{exports}", lines(exports.warnings())))),
            errors => Err(self.short(&lines(errors))),
        }
    }

    /// Starts with the first text, reloads with each further one, and summarises the result.
    /// `~/a node1(rw)` is a served directory with its rule. `!~/a:23` is an exclusion that keeps
    /// out node2 and node3, of the first three nodes.
    fn served(&self, texts: &[&str]) -> String {
        let files = texts.iter().map(|text| (*self.exports(text).files).clone());
        let files = files.reduce(|previous, next| next.or_previous(&previous));
        let exports = plan(files.unwrap());
        let mut words = Vec::new();
        for ExportedDirectory { paths, rules, .. } in &exports.directories {
            words.push(paths[0].display().to_string());
            let mode = |rule: &Rule| {
                if rule.options.common.writable {
                    "rw"
                } else {
                    "ro"
                }
            };
            words.extend(
                rules
                    .iter()
                    .map(|rule| format!("{}({})", rule.name, mode(rule))),
            );
        }
        for exclusion in &exports.exclusions {
            let node = |number: u8| [192, 0, 2, number].into();
            let is_out = |&number: &u8| {
                HostMatcher::new(node(number), &FakeResolver::default(), &|| false)
                    .is_excluded(exclusion)
            };
            let numbers =
                String::from_iter((1..=3).filter(is_out).map(|number| number.to_string()));
            words.push(format!("!{}:{numbers}", exclusion.path.display()));
        }
        self.short(&words.join(" "))
    }
}

fn plan(files: ParsedFiles) -> Exports {
    Exports::plan(
        Arc::new(files),
        &MountSnapshot::default(),
        &mut find_directories,
    )
}

const FILE: &str = r#"# The cluster. \
~/a  -rw,async  *(ro,sync) @team node?.lab.example(insecure) \
     192.0.2.9/255.255.255.0(no_root_squash) \
     2001:db8::/32 -all_squash node7(anonuid=-2,anongid=100) ::1(crossmnt,fsid=root)  # done

"~/b c" 192.0.2.1(no_subtree_check,sec=sys,fsid=0x10,)
~/b\040c/ 192.0.2.2
"#;

#[test]
fn clients_come_in_nfsds_order_with_nfsds_defaults() {
    let expected = r#""~/a" node7(rw,async,secure,all_squash,anonuid=4294967294,anongid=100)
"~/a" ::1(rw,async,secure,all_squash,crossmnt,fsid=0)
"~/a" 192.0.2.9/255.255.255.0(rw,async,secure,no_root_squash)
"~/a" 2001:db8::/32(rw,async,secure,root_squash)
"~/a" node?.lab.example(rw,async,insecure,root_squash)
"~/a" @team(rw,async,secure,root_squash)
"~/a" *(ro,sync,secure,root_squash)
"~/b c" 192.0.2.1(ro,sync,secure,root_squash,fsid=16)
"~/b c" 192.0.2.2(ro,sync,secure,root_squash)
"#;
    assert_eq!(TestDir::new().read(FILE).unwrap(), expected);
}

#[test]
fn line_endings_tabs_and_a_byte_order_mark_make_no_difference() {
    let test_dir = TestDir::new();
    let tabs = FILE.replace("  ", "\t").replace(") ", ")\t");
    for saved in [
        FILE.replace('\n', "\r\n"),
        FILE.replace('\n', "\r"),
        FILE.replace('\n', " \t\n"),
        format!("\u{feff}{FILE}"),
        FILE.trim_end().into(),
        format!("\u{feff}{}", tabs.replace('\n', "\r\n").trim_end()),
        tabs,
    ] {
        assert_eq!(test_dir.read(&saved), test_dir.read(FILE), "{saved:?}");
    }
}

#[test]
fn what_cannot_be_honoured_is_an_error_at_its_line() {
    let test_dir = TestDir::new();
    for (entry, expected) in [
        ("*(sec=sys:des)", "not a security flavor"),
        ("gss/krb5(rw)", "Kerberos"),
        ("*(xprtsec=tls:ssl)", "none of none, tls and mtls"),
        ("*(squash_uids=0-15)", "cannot be honoured"),
        ("*(refer=/a@b)", "cannot be honoured"),
        ("*(readonly)", "\"readonly\" is not an export option"),
        ("*(rw,,sync)", "is not an export option"),
        ("*(rw,\u{1b}[2J)", r#""\u{1b}[2J" is no"#),
        ("-bogus *", "is not an export option"),
        ("*(rw, sync)", "has no spaces"),
        ("*(anonuid=www)", "numeric ID"),
        ("*(anongid=-1)", "numeric ID"),
        ("*(fsid=12ab)", "needs a number"),
        ("192.0.2.*(rw)", "192.0.2.0/24"),
        ("192.0.2.256", "is not an address"),
        ("192.0.2.0/33", "is not a network"),
        ("192.0.2.0/255.0.255.0", "is not a network"),
        ("[::1]", "is not an address"),
        ("node[1", "is not an address"),
        ("node1,node2", "is not an address"),
        ("node1\u{a0}(rw)", "is not an address"),
        ("\"node1", "quote is not closed"),
        ("node1(rw) node1(ro)", "other options at 3"),
        ("gone(ro) *(rw)", "could get more"),
        ("@lost(ro) *(rw)", "could get more"),
    ] {
        let error = test_dir
            .read(&format!("# \r\n~/a \\\r\n {entry}\r\n"))
            .unwrap_err();
        assert!(
            error.starts_with("3: ") && error.contains(expected),
            "{entry}: {error}"
        );
    }
}

#[test]
fn only_what_cannot_be_served_is_left_out_and_its_hosts_get_nothing_wider() {
    let test_dir = TestDir::new();
    for (text, expected) in [
        ("~/lost *\n~/a *", "~/a *(ro) !~/lost:123"),
        ("~/a node1(bogus) node2 *(rw)", "~/a node2(ro) *(rw) !~/a:1"),
        ("~/a node1(sec=des) *(rw)", "~/a *(rw) !~/a:1"),
        ("~/a node1(ro, sync) *(rw)", "~/a *(rw) !~/a:1"),
        ("~/a node1(mp) *(rw)", "~/a *(rw) !~/a:1"),
        ("~/a *(bogus) node2", "~/a node2(ro) !~/a:13"),
        ("~/a node1 -bogus node2 -ro node3", "~/a node1(ro) !~/a:23"),
        ("~/a node1(rw) node1(ro) *(rw)", "~/a *(rw) !~/a:1"),
        ("~/a gss/krb5 *(rw)", "~/a *(rw) !~/a:"),
        // The client's hosts are unknown, so any host could be one of them.
        ("~/a gone(ro) node2(rw) *(rw)", "~/a node2(rw) !~/a:13"),
        ("~/a 192.0.2.*(ro) @team(rw) *", "~/a *(ro) !~/a:12"),
        (
            "~/a *(rw)\n~/a/in gone node2",
            "~/a *(rw) ~/a/in node2(ro) !~/a/in:13",
        ),
        ("~/a gone(rw) *", "~/a *(ro) !~/a:"),
        // A backslash, a slash or a quote is missing.
        ("~/a *(rw)\n  node1(ro)", "~/a *(rw) !~/a:1"),
        ("~/a\n  node1(rw)", "!~/a:1"),
        ("~/a *\nflitfs/lost *(rw)", "~/a *(ro) !/flitfs/lost:123"),
        ("\"~/b c node1\n~/a *", "~/a *(ro) !~/b c:"),
        ("~/a *(rw)\n  gone node1(ro)", "!~/a:123"),
        ("~/a *(rw)\ni~/a node1(ro)", "~/a *(rw) !~/a:1"),
        // A line that was meant as a comment does not affect the entry above it.
        ("~/a *(rw)\nScratch space", "~/a *(rw) !/Scratch:"),
        // There is one backslash too many.
        ("~/a node1 \\\n~/a/in node2(rw)", "~/a node1(ro) !~/a/in:2"),
        ("~/a node1 \\\n/tmp node2(rw)", "~/a node1(ro) !~/a:2"),
        ("~/a ~/a/in node2(rw)", "!~/a:123 !~/a/in:2"),
        // A space or a parenthesis is missing.
        ("~/a node1(ro),node2(ro) *(rw)", "~/a *(rw) !~/a:12"),
        ("~/a node1(ro),node2 *(rw)", "~/a *(rw) !~/a:12"),
        ("~/a node1 * sec=krb5p", "~/a node1(ro) !~/a:23"),
        ("~/a -rw node1ro) *", "!~/a:123"),
        // A netgroup counts only after hosts and networks.
        (
            "~/a @lost 192.0.2.2/32(rw) *(rw)",
            "~/a 192.0.2.2/32(rw) !~/a:13",
        ),
        ("~/a *(rw)\n~/a/in @lost", "~/a *(rw) !~/a/in:123"),
        ("~/a @lost(rw) *", "~/a *(ro) !~/a:"),
    ] {
        assert_eq!(test_dir.served(&[text]), expected, "{text}");
    }
}

#[test]
fn no_typo_that_breaks_an_entry_lets_its_hosts_write() {
    const WIDER: &str = "~/a *(rw)\n~/a/in 192.0.2.0/24(rw)\n~/a/in ";
    const CLIENTS: &str = "node1(ro,sync) \\\n  -rw node2(ro) node3(ro)\n";
    let test_dir = TestDir::new();
    let resolver = FakeResolver::default();
    let inner = Path::new(&test_dir.prefix()).join("a/in");
    for position in 0..CLIENTS.len() {
        let (before, after) = CLIENTS.split_at(position);
        let inserted = " \n\"\\(),-/=;".chars().map(|key| format!("{key}{after}"));
        for after in inserted.chain([after[1..].to_owned()]) {
            let text = format!("{WIDER}{before}{after}");
            let exports = test_dir.exports(&text);
            if !exports.files.entries.iter().any(|entry| entry.is_malformed) {
                continue;
            }
            for number in 1..=3 {
                let mut host = HostMatcher::new([192, 0, 2, number].into(), &resolver, &|| false);
                let mut exclusions = exports.exclusions.iter();
                let is_out = exclusions
                    .any(|exclusion| exclusion.path == inner && host.is_excluded(exclusion));
                let mut own = exports
                    .directories
                    .iter()
                    .filter(|dir| dir.paths[0] == inner);
                let rule =
                    own.find_map(|dir| Some(&dir.rules[host.match_rules(&dir.rules).ok()??]));
                let only_reads = rule.is_some_and(|rule| !rule.options.common.writable);
                assert!(is_out || only_reads, "node{number} can write with\n{text}");
            }
        }
    }
}

#[test]
fn a_root_of_nfsv4_stays_the_root_however_its_entry_is_broken() {
    let test_dir = TestDir::new();
    for text in ["~/a *(ro, fsid=0)", "~/a -fsid=0\n *", "~/a *(ro) fsid=0"] {
        assert!(test_dir.exports(text).exclusions[0].is_root, "{text}");
    }
}

#[test]
fn reading_only_the_paths_enters_no_other_mount() {
    let test_dir = TestDir::new();
    // `/proc/self` is a symlink, on a mount of its own.
    test_dir.write("exports", "/proc/self/a *(bogus)\n  node1");
    test_dir.write("exports.d/b.exports", "\"/flitfs/b c\" \\\r\n node1");
    let mut paths = Exports::read_paths(test_dir.0.path().join("exports"));
    paths.dedup();
    assert_eq!(paths, ["/proc/self/a", "/flitfs/b c"].map(Path::new));
}

#[test]
fn every_bad_path_is_reported() {
    let error = TestDir::new()
        .read("~/lost *\n~/a 192.0.2.0/24\n  node1(rw)\n~/exports *\n")
        .unwrap_err();
    let expected = [
        "1: cannot export \"~/lost\": No such file",
        "3: \"node1(rw)\" is not an absolute path",
        "4: cannot export \"~/exports\": not a directory",
    ];
    assert_eq!(error.lines().count(), expected.len(), "{error}");
    assert!(
        error
            .lines()
            .zip(expected)
            .all(|(line, start)| line.starts_with(start)),
        "{error}"
    );
}

#[test]
fn a_symlink_that_clients_could_have_made_is_not_followed() {
    let test_dir = TestDir::new();
    std::os::unix::fs::symlink("../../b c", test_dir.0.path().join("a/in/link")).unwrap();
    assert!(test_dir.read("~/a *(ro)\n~/a/in/link *").is_ok());
    let error = test_dir.read("~/a *(rw)\n~/a/in/link *").unwrap_err();
    assert!(error.starts_with("2: clients could have made"), "{error}");
    // The directory that such a symlink points to keeps its own export.
    std::os::unix::fs::symlink("a/in/link", test_dir.0.path().join("own")).unwrap();
    assert_eq!(
        test_dir.served(&["~/a *(rw)\n~/own *(rw)\n\"~/b c\" node1"]),
        "~/a *(rw) ~/b c node1(ro) !~/a/in/link:123"
    );
}

#[test]
fn a_binary_huge_or_missing_file_is_refused() {
    assert!(
        TestDir::new()
            .read("/\0a\0")
            .unwrap_err()
            .contains("UTF-16")
    );
    let error = |path| Exports::read(path).unwrap_err().to_string();
    assert!(error("/dev/zero").contains("longer than 16 MiB"));
    assert!(error("/no/such").starts_with("/no/such: cannot read it"));
}

#[test]
fn surprising_entries_work_as_in_nfsd_with_a_warning() {
    let test_dir = TestDir::new();
    for (text, warning, last) in [
        (
            "~/a node1 (rw)",
            "for every host",
            "*(rw,sync,secure,root_squash)",
        ),
        ("~/a", "to every host", "*(ro,sync,secure,root_squash)"),
        (
            "~/a gone(rw) *",
            "is left out",
            "*(ro,sync,secure,root_squash)",
        ),
        (
            "~/a/in *(rw)\n~/a *",
            "not a mount point",
            "*(ro,sync,secure,root_squash)",
        ),
        ("~/a *(mp)", "nothing is mounted", "\"~/a\""),
        (
            "~/a *(insecure_locks)",
            "a lock always needs permission",
            "*(ro,sync,secure,root_squash)",
        ),
        (
            "~/a *(pnfs)",
            "has no effect",
            "*(ro,sync,secure,root_squash)",
        ),
    ] {
        let read = test_dir.read(text).unwrap();
        let first = read.lines().next().unwrap();
        assert!(
            first.starts_with("1: ") && first.contains(warning),
            "{read}"
        );
        assert!(read.trim_end().ends_with(last), "{read}");
    }
}

/// Each expectation is what nfsd of Linux 6.12 makes of the options.
#[test]
fn options_hold_for_the_flavors_before_them_and_carry_on_to_later_ones() {
    let test_dir = TestDir::new();
    let read = |entry: &str| test_dir.read(&format!("~/a {entry}")).unwrap();
    for (entry, expected) in [
        (
            "*(sec=krb5p,rw,sec=sys)",
            "*(rw,sync,secure,root_squash,sec=krb5p:sys)",
        ),
        (
            "*(sec=krb5p,sec=sys,rw)",
            "*(rw,sync,secure,root_squash,sec=krb5p,ro,sec=sys,rw)",
        ),
        (
            "*(sec=krb5:sys,rw,sec=sys,ro)",
            "*(ro,sync,secure,root_squash,sec=krb5,rw,sec=sys,ro)",
        ),
        (
            "-sec=krb5,rw *(sec=sys,ro)",
            "*(ro,sync,secure,root_squash,sec=krb5,rw,sec=sys,ro)",
        ),
        (
            "*(sec=unix:krb5:sys)",
            "*(ro,sync,secure,root_squash,sec=sys:krb5)",
        ),
        (
            "*(xprtsec=tls,xprtsec=mtls)",
            "*(ro,sync,secure,root_squash,xprtsec=tls:mtls)",
        ),
    ] {
        assert_eq!(read(entry), format!("\"~/a\" {expected}\n"));
        assert_eq!(read(expected), read(entry));
    }
}

#[test]
fn extra_files_follow_in_the_order_of_their_numbers() {
    let test_dir = TestDir::new();
    for (name, host) in [
        ("10.exports", 3),
        ("9.exports", 2),
        (".1.exports", 4),
        ("1.old", 5),
    ] {
        test_dir.write(&format!("exports.d/{name}"), &format!("~/a node{host}"));
    }
    let read = test_dir.read("~/a node1").unwrap();
    let hosts: Vec<_> = read.lines().map(|line| &line[6..11]).collect();
    assert_eq!(hosts, ["node1", "node2", "node3"]);
    test_dir.write("exports.d/9.exports", "\n~/a *(x)");
    assert!(
        test_dir
            .read("")
            .unwrap_err()
            .starts_with("~/exports.d/9.exports:2: ")
    );
}

#[test]
fn no_corruption_of_an_exports_file_causes_a_panic() {
    let test_dir = TestDir::new();
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let mut text: Vec<char> = FILE.chars().collect();
        for _ in 0..4 {
            let at = rng.usize(..text.len());
            text[at] = rng
                .choice("\\\"()#-,=/@*[]\n\r 0é".chars().collect::<Vec<_>>())
                .unwrap();
        }
        let (Ok(said) | Err(said)) = test_dir.read(&String::from_iter(text));
        assert!(!said.is_empty());
    }
}
