//! `--exports`: checking, starting and reloading.

use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use flitfs_test_support::{flitfs, wait_until};
use rustix::process::Signal;

use crate::home::{Home, Server};

#[test]
fn check_prints_the_exports_or_every_error_and_makes_nothing() {
    let home = Home::new();
    let check = || home.run("serve --exports exports --check --state-dir state");
    home.write_exports("~/data 192.0.2.1 (rw)");
    let (succeeded, table, warnings) = check();
    assert!(
        succeeded && warnings.starts_with("flitfs: warning: exports:1: "),
        "{warnings}"
    );
    assert!(
        table.ends_with("\"~/data\" *(rw,sync,secure,root_squash)\n"),
        "{table}"
    );

    home.write_exports("~/data *(sec=des) ::1\n\n~/lost *\n");
    let (succeeded, table, errors) = check();
    let errors = errors.lines().filter(|line| !line.contains("warning"));
    let places: Vec<_> = errors.map(|line| &line[..17]).collect();
    assert_eq!(places, ["flitfs: exports:1", "flitfs: exports:3"]);
    assert_eq!(
        (succeeded, &*table),
        (false, "\"~/data\" ::1(ro,sync,secure,root_squash)\n")
    );
    assert!(!home.path("state").exists());
}

#[test]
fn a_bad_entry_is_logged_and_counted_until_its_directory_appears() {
    let home = Home::new();
    home.write_exports("~/late localhost(insecure)\n~/data localhost(insecure)");
    let _server = home
        .serve(&["--exports", "exports", "--metrics", "127.0.0.1:0"])
        .unwrap();
    let log = home.read("log");
    assert!(
        log.contains("exports:1: cannot export") && log.contains("left out: "),
        "{log}"
    );
    assert_eq!(home.list("data").unwrap(), "file\n");
    assert_eq!(home.list("late"), None);
    assert_eq!(home.export_gauges(), ["served 1", "left_out 1", "errors 1"]);

    // Whoever can make the directory must not be able to choose what is exported.
    std::os::unix::fs::symlink("data", home.path("late")).unwrap();
    // The server looks for the directory once a second, and gives no sign when it refuses it.
    thread::sleep(Duration::from_millis(1200));
    assert_eq!(home.list("late"), None);
    fs::remove_file(home.path("late")).unwrap();
    fs::create_dir(home.path("late")).unwrap();
    home.await_log("is no longer left out");
    assert_eq!(home.list("late").unwrap(), "");
    assert_eq!(home.export_gauges(), ["served 2", "left_out 0", "errors 0"]);
}

#[test]
fn the_state_of_a_replaced_directory_is_unlocked_and_kept_for_its_return() {
    let home = Home::new();
    home.write_exports("~/data localhost(insecure)");
    let server = home.serve(&["--exports", "exports"]).unwrap();
    let states = || {
        let entries = fs::read_dir(home.path("state")).unwrap();
        let paths = entries.map(|entry| entry.unwrap().path());
        Vec::from_iter(paths.filter(|path| path.join("key").exists()))
    };
    let is_unused = |state: &Path| fs::File::open(state).unwrap().try_lock().is_ok();
    let [first] = &states()[..] else {
        panic!("one export has one state directory");
    };
    let key = fs::read(first.join("key")).unwrap();
    assert!(!is_unused(first));

    fs::rename(home.path("data"), home.path("old")).unwrap();
    home.reload(&server, "~/data localhost(insecure)", ": 1 export");
    wait_until(|| is_unused(first));
    assert_eq!(states().len(), 2);

    fs::rename(home.path("data"), home.path("new")).unwrap();
    fs::rename(home.path("old"), home.path("data")).unwrap();
    drop(server);
    let _server = home.serve(&["--exports", "exports"]).unwrap();
    assert!(!is_unused(first));
    assert_eq!(fs::read(first.join("key")).unwrap(), key);
}

#[test]
fn a_directory_that_can_never_be_served_is_logged_with_its_cause_alone() {
    let home = Home::new();
    home.write_exports("/proc localhost");
    let _server = home.serve(&["--exports", "exports"]).unwrap();
    let log = home.read("log");
    // The server tries again every second, so any other line would fill the log.
    assert!(log.contains("procfs") && !log.contains("WARN"), "{log}");
}

#[test]
fn an_export_of_the_state_directory_is_left_out_with_advice() {
    let home = Home::new();
    fs::create_dir(home.path("state")).unwrap();
    home.write_exports("~/state localhost\n~/data localhost");
    let _server = home.serve(&["--exports", "exports"]).unwrap();
    let log = home.read("log");
    let advised = "cannot be the export itself; name another with --state-dir";
    assert!(log.contains(advised), "{log}");
}

#[test]
fn options_that_the_file_would_overrule_are_refused() {
    let home = Home::new();
    home.write_exports("~/data *");
    for option in [
        "--rw",
        "--secure",
        "--allow=192.0.2.1",
        "--all-squash",
        "data",
    ] {
        let error = home.serve(&["--exports", "exports", option]).unwrap_err();
        assert!(error.contains("cannot be used with"), "{error}");
    }
}

#[test]
fn sighup_reloads_the_good_entries_and_keeps_the_rules_of_the_others() {
    let home = Home::new();
    home.write_exports("~/data localhost(insecure)");
    let server = home.serve(&["--exports", "exports"]).unwrap();
    let banner = home.read("log");
    let (notes, commands) = banner.split_once("To use it:\n  flitfs ").unwrap();
    assert!(
        notes.contains("add --listen") && !notes.contains("rpcbind"),
        "{banner}"
    );
    let list = || home.run(commands.lines().next().unwrap());
    assert_eq!(list().1, "file\n");
    let (_, _, second) = home.run("serve --exports exports --state-dir state --port 0");
    assert!(second.contains("another flitfs server"), "{second}");

    let text = "~/data/.. localhost(insecure)\n~/data 192.0.2.1(bogus)\n~/state *";
    home.reload(&server, text, "but for the errors above: 2 exports");
    let log = home.read("log");
    for expected in [
        "exports:2: \"bogus\"",
        "exports:2: its previous rules",
        "cannot be the export",
    ] {
        assert!(log.contains(expected), "no {expected:?} in {log}");
    }
    assert_eq!(list().1, "file\n");
    assert!(home.list("").unwrap().contains("ready\n"));
    home.reload(&server, "~/data 192.0.2.1", ": 1 export");
    assert!(!list().0);
    assert!(
        home.read("log")
            .contains("refused 127.0.0.1: no export names that host")
    );
}

impl Home {
    /// Writes the exports file, and makes `data/file`. In `text`, `~` stands for this directory.
    fn write_exports(&self, text: &str) {
        fs::create_dir_all(self.path("data")).unwrap();
        fs::write(self.path("data/file"), "").unwrap();
        let text = text.replace('~', self.root().to_str().unwrap());
        fs::write(self.path("exports"), text).unwrap();
    }

    /// Runs `flitfs` with the words of `line`. Returns whether it succeeded, its output and its
    /// errors, with `~` in place of this directory.
    fn run(&self, line: &str) -> (bool, String, String) {
        let output = flitfs!()
            .current_dir(self.root())
            .args(line.split(' '))
            .output()
            .unwrap();
        let root = self.root().to_str().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap().replace(root, "~");
        (
            output.status.success(),
            text(output.stdout),
            text(output.stderr),
        )
    }

    /// Has the server load `text` as its exports, and waits until it has logged `awaited`.
    fn reload(&self, server: &Server, text: &str, awaited: &str) {
        self.write_exports(text);
        server.signal(Signal::HUP);
        self.await_log(awaited);
    }

    pub(crate) fn await_log(&self, awaited: &str) {
        wait_until(|| self.read("log").contains(awaited));
    }

    /// What `flitfs ls` prints for `dir`, or `None` if it fails.
    fn list(&self, dir: &str) -> Option<String> {
        let url = format!(
            "nfs://127.0.0.1:{}{}/{dir}",
            self.port("tcp_port"),
            self.root().display()
        );
        let (succeeded, names, _) = self.run(&format!("ls --transport tcp {url}"));
        succeeded.then_some(names)
    }

    fn export_gauges(&self) -> Vec<String> {
        let page = self.http_get("/metrics");
        let gauges = page
            .lines()
            .filter_map(|line| line.strip_prefix("flitfs_exports_"));
        gauges.map(str::to_owned).collect()
    }
}
