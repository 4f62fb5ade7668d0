//! Runs a test that is written for the shell.
//!
//! The test program itself opens no file on a mount. The children of its other threads would hold
//! that file for a moment, and so keep the mount busy.

use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;
use std::{env, iter};

use flitfs_test_support::{TIMEOUT, flitfs_path, wrapped};

/// Runs `script` after `prelude.sh`, in a new home directory. Any command that fails fails the test.
#[track_caller]
pub(super) fn run(script: &str) {
    run_under(&[], script);
}

/// Runs `script` twice: with fusermount3, and as on a machine that has none. Root needs none, and
/// so does the same both times.
#[track_caller]
pub(super) fn run_with_and_without_helper(script: &str) {
    run(script);
    run(&format!("export FUSERMOUNT_PATH=/nonexistent\n{script}"));
}

/// Runs `script` in a mount namespace of its own, with a server that admits every local user.
#[track_caller]
pub(super) fn run_as_root(script: &str) {
    run_under(
        &["env", "ALLOW=--allow=127.0.0.1", "unshare", "--mount"],
        script,
    );
}

#[track_caller]
fn run_under(wrapper: &[&str], script: &str) {
    let home = tempfile::tempdir().unwrap();
    let trace = tempfile::NamedTempFile::new().unwrap();
    let output = File::options().append(true).open(&trace).unwrap();
    let programs = Path::new(flitfs_path!()).parent().unwrap().to_owned();
    let path = env::var_os("PATH").unwrap();
    let path = env::join_paths(iter::once(programs).chain(env::split_paths(&path))).unwrap();

    let status = wrapped(wrapper, "timeout")
        .args([
            "--kill-after=5",
            &TIMEOUT.as_secs().to_string(),
            "bash",
            "-c",
        ])
        .arg(format!("{}\n{script}", include_str!("prelude.sh")))
        .current_dir(&home)
        .env("HOME", home.path())
        .env("PATH", path)
        .env_remove("XDG_STATE_HOME")
        .stdin(Stdio::null())
        .stdout(output.try_clone().unwrap())
        .stderr(output)
        .status()
        .unwrap();
    let trace = String::from_utf8_lossy(&fs::read(&trace).unwrap()).into_owned();
    let mut lines = Vec::from_iter(trace.lines());
    lines.drain(..lines.len().saturating_sub(TRACE_LINES_MAX));
    assert!(status.success(), "{status}\n{}", lines.join("\n"));
}

#[test]
#[should_panic = "same a b"]
fn a_command_that_fails_fails_its_script() {
    run("same a b; true");
}

const TRACE_LINES_MAX: usize = 40;
