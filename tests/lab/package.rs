//! The Debian package and what it holds, judged by dpkg, systemd and Prometheus's own tools.

use std::process::Command;

use crate::harness::{Checked, FLITFS, PROJECT};

lab_tests! {
    fn the_package_serves_as_its_unit_says() {
        let scratch = tempfile::tempdir().unwrap();
        Command::new("timeout")
            .args("-s KILL 300 unshare --net --pid --mount-proc --kill-child bash -c".split(' '))
            .arg([script!("prelude"), script!("package")].concat())
            .envs([("FLITFS", FLITFS), ("PROJECT", PROJECT)])
            .current_dir(&scratch)
            .succeeds();
    }
}
