//! `ls`, `du`, `rm`, `cat`, `stat` and `mkdir`, beside coreutils in the exported directory.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::process::{Command, Output};

use serde_json::{Value, json};

use crate::fixture::Fixture;

again_with_version!(v3, "3": ls_prints_what_coreutils_does, du_prints_what_coreutils_does,
    rm_and_mkdir_leave_what_coreutils_does, a_wide_and_deep_tree_is_listed_and_removed);

/// A server with the tree `t`, in which two files have several links.
fn fixture() -> Fixture {
    let fixture = Fixture::new("tcp");
    fixture.put_tree("export/t");
    fixture.put("export/t/.dot/.file", "hidden");
    for (file, link) in [("4097", "twin"), ("many/3/3", "many/3/twin")] {
        let top = fixture.path("export/t");
        fs::hard_link(top.join(file), top.join(link)).unwrap();
    }
    fixture
}

/// Runs coreutils in `dir`, with `@/path` for a path there. Its output gets the server's paths.
fn local(fixture: &Fixture, dir: &str, line: &str) -> Output {
    let top = fixture.path(dir).into_os_string().into_string().unwrap();
    let mut words = line.split(' ').map(|word| word.replace('@', &top));
    let mut command = Command::new(words.next().unwrap());
    command.args(words).env("LC_ALL", "C").env("TZ", "UTC");
    let mut output = command.output().unwrap();
    output.stdout = text(&output.stdout).replace(&top, "").into();
    output
}

/// Keeps bytes that are not UTF-8 apart.
fn text(bytes: &[u8]) -> String {
    bytes.iter().copied().map(char::from).collect()
}

/// The exit status, the number of complaints, and the lines of output.
type Outcome = (bool, usize, Vec<String>);

fn outcomes(fixture: &Fixture, ours: &str, dir: &str, theirs: &str) -> [Outcome; 2] {
    let mut ours = fixture.command(ours).output().unwrap();
    ours.stdout = text(&ours.stdout).into();
    [ours, local(fixture, dir, theirs)].map(|output| {
        let lines = str::from_utf8(&output.stdout).unwrap().lines();
        let lines = lines.filter(|line| !line.starts_with("total "));
        let complaints = text(&output.stderr).lines().count();
        let lines = lines.map(String::from).collect();
        (output.status.success(), complaints, lines)
    })
}

#[test]
fn ls_prints_what_coreutils_does() {
    let fixture = fixture();
    let sizes = [1023, 1024, 1025, 10_137, 10_240, 10_241, 1_047_553, 5 << 30];
    for size in sizes {
        let file = fs::File::create(fixture.path(format!("export/t/many/{size}")));
        file.unwrap().set_len(size).unwrap();
    }
    for options in ["-A", "-a", "-R", "-aR", "-aA", "-l", "-lh", "-lahR"] {
        for operands in [
            "@/t",
            "@/t/many/3/3",
            "@/t/many @/t/link @/t/empty @/t/missing @/t/1 @/t/.dot",
            "@/t/missing @/t/locked",
        ] {
            let ours = format!("ls {options} {operands}");
            let long = if options.contains('l') { " -n" } else { "" };
            let theirs = format!("ls -A --time-style=long-iso{long} {options} {operands}");
            let [ours, theirs] = outcomes(&fixture, &ours, "export", &theirs).map(|mut it| {
                // Beside other operands, coreutils sizes the columns for the directories too.
                let words = |line: &String| Vec::from_iter(line.split_whitespace()).join(" ");
                if operands.contains(' ') {
                    it.2 = it.2.iter().map(words).collect();
                }
                it
            });
            assert_eq!(ours, theirs, "{options} {operands}");
        }
    }
    assert_eq!(fixture.ok("ls @/t/.dot"), ".file\n");
    let top = fixture.ok("ls -la @/");
    let lines = Vec::from_iter(top.lines());
    assert_eq!(lines[0].to_owned() + ".", lines[1]);
    assert!(fixture.ok("ls --help").contains("--human-readable"));
}

#[test]
fn json_has_every_name_without_loss_and_no_control_character() {
    let fixture = Fixture::new("tcp");
    let controls = "\u{e9}\"\\\n\x1b\x7f\u{9b}\u{202e}";
    fixture.put(format!("export/d/{controls}"), "data");
    fixture.set_mode(&format!("export/d/{controls}"), 0o640);
    let odd = OsStr::from_bytes(b"\xff");
    symlink(odd, fixture.path("export/d").join(odd)).unwrap();

    let printed = fixture.ok("ls -R --json @/");
    assert!(printed.contains("\u{e9}\\\"\\\\\\n\\u001b\\u007f\\u009b\\u202e"));
    let files: Vec<Value> = serde_json::from_str(&printed).unwrap();
    let [dir, file, link] = &files[..] else {
        panic!("{printed}");
    };
    let fields = |it: &Value| json!([it["path"], it["name"], it["type"], it["target"]]);
    assert_eq!(fields(dir), json!(["/d", "d", "directory", null]));
    let path = format!("/d/{controls}");
    assert_eq!(fields(file), json!([path, controls, "file", null]));
    assert_eq!(fields(link), json!([b"/d/\xff", [255], "symlink", [255]]));

    let local = fixture.path(format!("export{path}")).metadata().unwrap();
    let numbers = json!([file["size"], file["mode"], file["uid"], file["inode"]]);
    assert_eq!(numbers, json!([4, 0o640, local.uid(), local.ino()]));
    let modified: jiff::Timestamp = file["modified"].as_str().unwrap().parse().unwrap();
    assert_eq!(local.modified().unwrap(), modified.into());

    let missing = fixture.command("ls --json @/missing").output().unwrap();
    assert_eq!(
        (missing.status.code(), &*missing.stdout),
        (Some(1), &b"[]\n"[..])
    );
}

#[test]
fn du_prints_what_coreutils_does() {
    let fixture = fixture();
    // Until it is flushed, the space that a file takes may change.
    assert!(
        local(&fixture, "export", "find @/t -type f -exec sync {} +")
            .status
            .success()
    );
    for line in [
        "du @/t",
        "du -h @/t/",
        "du -s @/t",
        "du -d 1 @/t",
        "du -sh @/t/many @/t/missing @/t/up @/t/4097 @/t/twin",
        "du @/t/many/3 @/t/many/5/5 @/t/many",
        "du -d 1 @/t @/t/many @/t/1 @/t",
    ] {
        let [ours, theirs] = outcomes(&fixture, line, "export", line).map(|mut it| {
            // coreutils goes through a directory in the file system's order.
            it.2.sort();
            it
        });
        assert_eq!(ours, theirs, "{line}");
    }
    let order = fixture.ok("du @/t/locked");
    let paths = Vec::from_iter(order.lines().map(|line| line.split_once('\t').unwrap().1));
    assert_eq!(paths, ["/t/locked/inner", "/t/locked"]);

    // Before version 9.2, coreutils also counts the sizes of directories, so it is given none.
    let files = "find @/t ! -type d -exec du --apparent-size --total {} +";
    let total = String::from_utf8(local(&fixture, "export", files).stdout).unwrap();
    let total = total.lines().last().unwrap().replace("total", "/t\n");
    assert_eq!(fixture.ok("du -s --apparent-size @/t"), total);
}

#[test]
fn rm_and_mkdir_leave_what_coreutils_does() {
    let fixture = Fixture::new("tcp");
    for top in ["export", "local"] {
        for name in ["a", "b", "c", "d/e/f", "kept/f"] {
            fixture.put(format!("{top}/{name}"), name);
        }
        symlink("../kept", fixture.path(format!("{top}/d/link"))).unwrap();
    }
    for line in [
        "mkdir @/m @/m/n @/a @/x/y @/o",
        "mkdir -p @/x/y @/a/b @/m",
        "rm @/a @/missing @/d @/b",
        "rm -f",
        "rm -f @/missing @/missing/below @/c/below @/c",
        "rm -f @/d",
        "rm -r @/missing @/m",
        "rm -rf @/missing @/d @/d/e @/x",
    ] {
        let [ours, theirs] = outcomes(&fixture, line, "local", line);
        assert_eq!(ours, theirs, "{line}");
        let [ours, theirs] = ["export", "local"].map(|top| fixture.snapshot(top).into_keys());
        assert!(ours.eq(theirs), "{line}");
    }
    assert_eq!(fixture.get("export/kept/f"), "kept/f");
}

#[test]
fn cat_and_stat_go_on_after_a_failure() {
    let fixture = Fixture::new("tcp");
    fixture.put("export/a", "first\n");
    fixture.put("export/d/b", "second\n");
    let line = "cat @/a @/missing @/d @/d/b @/a";
    let [ours, theirs] = outcomes(&fixture, line, "export", line);
    assert_eq!(ours, theirs);

    let operands = "@/a @/missing @/d/b";
    let theirs = format!("stat --printf=path:%n\\nsize:%s\\n {operands}");
    let [mut ours, theirs] = outcomes(&fixture, &format!("stat {operands}"), "export", &theirs);
    ours.2
        .retain(|line| line.starts_with("path:") || line.starts_with("size:"));
    ours.2.iter_mut().for_each(|line| line.retain(|c| c != ' '));
    assert_eq!(ours, theirs);
}

#[test]
fn operands_may_be_on_several_servers() {
    let (here, there) = (Fixture::new("tcp"), Fixture::new("tcp"));
    here.put("export/f", "here ");
    there.put("export/f", "there ");
    let far = there.url("/f").into_string().unwrap();
    assert_eq!(here.ok(&format!("cat @/f {far} @/f")), "here there here ");
}

/// It has more directories than are listed ahead, or removed at once.
#[test]
fn a_wide_and_deep_tree_is_listed_and_removed() {
    let fixture = Fixture::new("tcp");
    for n in 0..150 {
        fixture.put(format!("export/t/{n}/below/file"), "data");
    }
    fixture.put(format!("export/t/{}file", "0/".repeat(100)), "deep");
    let [ours, theirs] = outcomes(&fixture, "ls -R @/t", "export", "ls -R @/t");
    assert_eq!(ours, theirs);
    fixture.ok("rm -r @/t");
    assert_eq!(fixture.count("export"), 0);
}

#[test]
fn a_closed_directory_is_reported_and_the_rest_is_listed() {
    let fixture = Fixture::new("tcp");
    fixture.put("export/t/closed/file", "data");
    fixture.put("export/t/open/file", "data");
    for (dir, mode) in [
        ("", 0o755),
        ("t", 0o755),
        ("t/open", 0o755),
        ("t/closed", 0o700),
    ] {
        fixture.set_mode(&format!("export/{dir}"), mode);
    }
    for (command, last) in [("ls -R", "/t/open:\nfile\n"), ("du", "\t/t\n")] {
        let line = format!("{command} @/t --uid 54321 --gid 54321");
        let output = fixture.command(&line).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(text(&output.stderr).contains("/t/closed: permission denied"));
        assert!(text(&output.stdout).ends_with(last), "{output:?}");
    }
    fixture.fails(
        "rm -rf @/t/open --uid 54321 --gid 54321",
        "permission denied",
    );
}

#[test]
fn two_removals_of_one_tree_both_succeed() {
    let fixture = Fixture::new("tcp");
    for n in 0..100 {
        fixture.put(format!("export/tree/{}/{}/file", n / 10, n % 10), "");
    }
    let removals = [(); 2].map(|()| fixture.command("rm -rf -f @/tree").spawn().unwrap());
    for mut removal in removals {
        assert!(removal.wait().unwrap().success());
    }
    assert_eq!(fixture.names("export"), "");
}
