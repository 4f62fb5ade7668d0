//! Child processes: the `flitfs` command, other programs, and the test program itself.

use std::ffi::OsStr;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::{env, fs, thread};

/// The path of the `flitfs` command.
///
/// This is a macro because cargo gives the path only to the tests of the command's own package.
#[macro_export]
macro_rules! flitfs_path {
    () => {
        env!("CARGO_BIN_EXE_flitfs")
    };
}

/// A [`Command`] that runs `flitfs`, under a wrapper if one is given:
/// `flitfs!("prlimit", "--nofile=1024")`.
#[macro_export]
macro_rules! flitfs {
    ($($wrapper:expr),*) => {
        $crate::wrapped(&[$($wrapper),*], $crate::flitfs_path!())
    };
}

/// A command that consists of the words of `wrapper`, which may be none, and then `program`.
pub fn wrapped(wrapper: &[&str], program: impl AsRef<OsStr>) -> Command {
    let mut words = wrapper.iter().map(OsStr::new).chain([program.as_ref()]);
    let mut command = Command::new(words.next().unwrap());
    command.args(words);
    command
}

/// Runs a command to its end. An unexpected exit status fails the test, with the command's output.
pub trait Checked {
    /// Expects success, and returns standard output.
    fn succeeds(&mut self) -> String;
    /// Expects failure, and returns standard error.
    fn fails(&mut self) -> String;
}

impl Checked for Command {
    #[track_caller]
    fn succeeds(&mut self) -> String {
        finish(self, true).0
    }

    #[track_caller]
    fn fails(&mut self) -> String {
        finish(self, false).1
    }
}

#[track_caller]
fn finish(command: &mut Command, expects_success: bool) -> (String, String) {
    let output = command.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(
        output.status.success() == expects_success,
        "{}\n{stdout}{stderr}",
        output.status
    );
    (stdout, stderr)
}

/// A child process that does not outlive its test.
#[derive(Debug)]
pub struct KillOnDrop(Child);

impl KillOnDrop {
    /// Starts `command`.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }

    /// Sends SIGKILL, unless the process has ended, and waits for its end.
    pub fn kill_and_wait(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Deref for KillOnDrop {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.0
    }
}

impl DerefMut for KillOnDrop {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.0
    }
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.kill_and_wait();
    }
}

/// Gives the current test a process of its own, under a `wrapper` such as `unshare` or `prlimit`.
///
/// In that process this returns true, and the test goes on. In the first process it runs the test
/// again, asserts that it passed there, and returns false.
#[must_use]
#[track_caller]
pub fn is_rerun_under(wrapper: &[&str]) -> bool {
    const MARKER: &str = "FLITFS_TEST_RERUN";

    if env::var_os(MARKER).is_some() {
        return true;
    }
    let thread = thread::current();
    let report = wrapped(wrapper, env::current_exe().unwrap())
        .args(["--include-ignored", "--exact", thread.name().unwrap()])
        .env(MARKER, "1")
        .succeeds();
    assert!(report.contains("ok. 1 passed"), "{report}");
    false
}

/// The path of each file that this process has open.
pub fn open_files() -> impl Iterator<Item = PathBuf> {
    let links = fs::read_dir("/proc/self/fd").unwrap().flatten();
    links.filter_map(|link| link.path().read_link().ok())
}
