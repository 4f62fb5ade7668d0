//! A new user's first minutes. What is installed is the last commit, not the work tree.

use std::path::Path;

use crate::harness::{Checked, PROJECT, alone, cargo};

lab_tests! {
    fn an_installed_flitfs_runs_the_first_example() {
        // This is the only release build of a test run. Its dependencies are kept for the next, but
        // not our own crates: cargo would take another commit's for fresh.
        let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join("install");
        let target = root.join("target");
        cargo().args(["clean", "--release", "--workspace", "--target-dir"]).arg(&target).succeeds();
        cargo()
            .args(["install", "--locked", "--force", "--git", &format!("file://{PROJECT}"), "flitfs"])
            .arg("--root")
            .arg(&root)
            .arg("--target-dir")
            .arg(&target)
            .succeeds();
        let mut blocks = include_str!("../../README.md").split("```sh\n");
        let example = blocks.find(|block| block.contains("flitfs serve")).unwrap();
        let (example, _) = example.split_once("```").unwrap();
        let check = r#"same "$(<listed)" file; same "$(<file)" hello"#;
        alone(&root.join("bin/flitfs"), &format!("{{\n{example}}} >listed\n{check}"));
    }
}
