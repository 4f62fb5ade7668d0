//! Commands and files on the host.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::{FLITFS, PROJECT, User, shell};

/// Runs a command to its end, and fails the test with all that it printed if it ends otherwise
/// than expected.
pub(crate) trait Checked {
    /// Returns standard output.
    fn succeeds(&mut self) -> String;
    /// Returns standard error.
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
fn finish(command: &mut Command, success: bool) -> (String, String) {
    let output = command.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(
        output.status.success() == success,
        "{}\n{stdout}{stderr}",
        output.status
    );
    (stdout, stderr)
}

/// Runs `script` as root in `directory`, and returns its standard output.
#[track_caller]
pub(crate) fn host_script(directory: &Path, script: &str) -> String {
    Command::new("sh")
        .args(["-c", &shell(User::Root, script)])
        .current_dir(directory)
        .env("PROJECT", PROJECT)
        .succeeds()
}

/// Runs `script` as root in an empty directory, with a network, mounts and processes of its own.
#[track_caller]
pub(crate) fn in_namespaces(script: &str) {
    let scratch = TempDir::new().unwrap();
    Command::new("timeout")
        .args("-s KILL 300 unshare --net --pid --mount-proc --kill-child bash -c".split(' '))
        .arg([script!("prelude"), script].concat())
        .envs([("FLITFS", FLITFS), ("PROJECT", PROJECT)])
        .current_dir(&scratch)
        .succeeds();
}

/// Runs `script` as an ordinary user in an empty home with `flitfs` on the path, on what looks
/// like a machine of its own: only loopback exists, and no process outlives the script.
#[track_caller]
pub(crate) fn alone(flitfs: &Path, script: &str) {
    let home = TempDir::new().unwrap();
    let bin = home.path().join("bin");
    fs::create_dir(&bin).unwrap();
    Command::new("install").arg(flitfs).arg(&bin).succeeds();
    give_to_user(home.path());
    Command::new("timeout")
        .args("-s KILL 120 unshare --net --pid --mount-proc --kill-child sh -c".split(' '))
        .arg(format!(
            "ip link set lo up && {}",
            shell(User::Ordinary, script)
        ))
        .current_dir(home.path())
        .env_clear()
        .env("HOME", home.path())
        .env("PATH", format!("{}:/usr/bin:/usr/sbin", bin.display()))
        .succeeds();
}

/// The cargo that built these tests, in the root of the repository.
pub(crate) fn cargo() -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.current_dir(PROJECT);
    command
}

/// Makes the ordinary user the owner of all of `tree`.
pub(crate) fn give_to_user(tree: &Path) {
    let owner = format!("{0}:{0}", User::Ordinary.id());
    Command::new("chown")
        .args(["-hR", &owner])
        .arg(tree)
        .succeeds();
}

/// Writes a file whose bytes depend on its size and repeat nowhere.
pub(crate) fn write_noise(path: &Path, size: usize) {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(size as u64).fill(&mut bytes);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}
