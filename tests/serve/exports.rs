//! `--exports`: checking, starting and reloading.

use std::process::Output;

use super::*;

impl Home {
    /// In `text`, `~` stands for a directory that holds `data/file`.
    fn write_exports(&self, text: &str) {
        fs::create_dir_all(self.0.path().join("data")).unwrap();
        fs::write(self.0.path().join("data/file"), "").unwrap();
        fs::write(
            self.0.path().join("exports"),
            text.replace('~', &self.path()),
        )
        .unwrap();
    }

    fn path(&self) -> String {
        self.0.path().canonicalize().unwrap().display().to_string()
    }

    fn run(&self, line: &str) -> (bool, String, String) {
        let mut flitfs = Command::new(env!("CARGO_BIN_EXE_flitfs"));
        let output = flitfs.current_dir(&self.0).args(line.split(' ')).output();
        let Output {
            status,
            stdout,
            stderr,
        } = output.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap().replace(&self.path(), "~");
        (status.success(), text(stdout), text(stderr))
    }

    fn reload(&self, server: &Server, text: &str, awaited: &str) {
        self.write_exports(text);
        kill_process(Pid::from_child(&server.0), Signal::HUP).unwrap();
        let deadline = Instant::now() + Duration::from_secs(60);
        while !self.read("log").contains(awaited) {
            assert!(Instant::now() < deadline, "{}", self.read("log"));
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

#[test]
fn check_prints_the_exports_or_every_error_and_makes_nothing() {
    let home = Home::new();
    let check = || home.run("serve --exports exports --check --state-dir state");
    home.write_exports("~/data 192.0.2.1 (rw)");
    let (is_good, table, warnings) = check();
    assert!(
        is_good && warnings.starts_with("flitfs: warning: exports:1: "),
        "{warnings}"
    );
    assert!(
        table.ends_with("\"~/data\" *(rw,sync,secure,root_squash)\n"),
        "{table}"
    );

    home.write_exports("~/data *(sec=krb5)\n\n~/lost *\n");
    let (is_good, table, errors) = check();
    let places: Vec<_> = errors.lines().map(|line| &line[..17]).collect();
    assert_eq!(places, ["flitfs: exports:1", "flitfs: exports:3"]);
    assert_eq!((is_good, &*table), (false, ""));
    assert!(
        home.serve(&["--exports", "exports"])
            .unwrap_err()
            .contains("exports:3")
    );
    assert!(!home.0.path().join("state").exists());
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
fn sighup_reloads_a_good_file_and_only_a_good_one() {
    let home = Home::new();
    home.write_exports("~/data localhost(insecure)");
    let server = home.serve(&["--exports", "exports"]).unwrap();
    let banner = home.read("log");
    assert!(
        banner.contains("add --listen") && !banner.contains("rpcbind"),
        "{banner}"
    );
    let (_, commands) = banner.split_once("To use it:\n  flitfs ").unwrap();
    let list = || home.run(commands.lines().next().unwrap());
    assert_eq!(list().1, "file\n");
    let (_, _, second) = home.run("serve --exports exports --state-dir state --port 0");
    assert!(second.contains("another flitfs server"), "{second}");

    home.reload(&server, "\n~/data 192.0.2.1(bogus)", "old exports stay");
    assert!(home.read("log").contains("exports:2: \"bogus\""));
    home.reload(&server, "~/state *", "cannot be the export");
    assert_eq!(list().1, "file\n");
    home.reload(&server, "~/data 192.0.2.1", "reloaded");
    assert!(!list().0);
    assert!(
        home.read("log")
            .contains("refused 127.0.0.1: no export names that host")
    );
}
