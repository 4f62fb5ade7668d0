//! A new user's first minutes. What is installed is the last commit, not the work tree.

use std::path::Path;

use crate::harness::{Checked, PROJECT, alone, cargo};

lab_tests! {
    fn an_installed_flitfs_runs_the_first_example() {
        // This is the only release build of a test run, and it is kept for the next.
        let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("install");
        cargo()
            .args(["install", "--locked", "--force", "--git", &format!("file://{PROJECT}")])
            .arg("--root")
            .arg(&root)
            .env("CARGO_TARGET_DIR", root.join("target"))
            .succeeds();
        alone(&root.join("bin/flitfs"), script!("first-example"));
    }
}
