//! Commands and files on the host.

use std::fs;
use std::path::Path;
use std::process::Command;

use flitfs_test_support::{Checked, pattern};
use tempfile::TempDir;

use super::{FLITFS, PROJECT, User, shell};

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
pub(crate) fn on_loopback_as_user(flitfs: &Path, script: &str) {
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

/// Writes a file that holds [`pattern`], and the directories above it.
pub(crate) fn write_pattern(path: &Path, size: usize) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, pattern(size)).unwrap();
}
