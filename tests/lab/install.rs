//! A new user's first minutes. What is installed is the last commit, not the work tree.

use std::path::Path;

use crate::harness::{Checked, PROJECT, cargo, host_script, on_loopback_as_user};

lab_tests! {
    fn an_installed_flitfs_runs_the_first_example() {
        let temporary = Path::new(env!("CARGO_TARGET_TMPDIR"));
        let root = temporary.join("install");
        // Unless the commit is named, cargo takes what it built from another for fresh.
        let commit = host_script(Path::new(PROJECT), "git rev-parse HEAD");
        cargo()
            .args(["install", "--debug", "--locked", "--force", "--jobs", "1", "flitfs"])
            .args(["--git", &format!("file://{PROJECT}"), "--rev", commit.trim()])
            .arg("--root")
            .arg(&root)
            // It shares the tests' dependencies, but must not replace the command that they run.
            .env("CARGO_BUILD_BUILD_DIR", temporary.parent().unwrap())
            .env("CARGO_TARGET_DIR", root.join("target"))
            .succeeds();
        let mut blocks = include_str!("../../README.md").split("```sh\n");
        let example = blocks.find(|block| block.contains("flitfs serve")).unwrap();
        let (example, _) = example.split_once("```").unwrap();
        let check = r#"same "$(<listed)" file; same "$(<file)" hello"#;
        on_loopback_as_user(&root.join("bin/flitfs"), &format!("{{\n{example}}} >listed\n{check}"));
    }
}
