//! File system test suites, run by Linux over RoCE against a root server.

use std::fs;
use std::path::Path;

use crate::harness::{Lab, Link, Mount, PROJECT, Server, User};

/// Linux nfsd passes 380. Far fewer would mean that the suite skipped its cases.
const PJDFSTEST_PASSES_MIN: usize = 370;

lab_tests! {
    fn pjdfstest_fails_nothing_that_nfsd_passes() {
        let lab = Lab::take(Link::ROCE);
        lab.install_tool("pjdfstest");
        let config = Path::new(PROJECT).join("lab/pjdfstest.toml");
        fs::copy(config, lab.share().join("pjdfstest.toml")).unwrap();
        let server = Server::start(&lab, User::Root);

        let report = pjdfstest(&server.mount(""), &[]);
        let failed = cases(&report, "FAILED");
        assert!(report.contains(&format!("Summary: {} failed", failed.len())), "{report}");
        if !failed.is_empty() {
            let nfsd_report = pjdfstest(&Mount::nfsd(&lab), &failed);
            let mut ours_alone = failed;
            ours_alone.retain(|case| !cases(&nfsd_report, "FAILED").contains(case));
            assert!(ours_alone.is_empty(), "{report}\nnfsd passes {ours_alone:#?}");
        }
        assert!(cases(&report, "ok").len() >= PJDFSTEST_PASSES_MIN, "{report}");
    }

    fn fsx_passes() {
        let lab = Lab::take(Link::ROCE);
        lab.install_tool("fsx");
        let server = Server::start(&lab, User::Root);
        let report = server.mount("").run(User::Root, "fsx -N 10000 -S 1 -P /tmp file");
        assert!(report.contains("All operations completed A-OK"), "{report}");
    }
}

/// Runs the cases named, or all if none is, and returns the report whatever it says.
fn pjdfstest(mount: &Mount<'_>, only: &[&str]) -> String {
    let only = only.join(" ");
    mount.run(
        User::Root,
        &format!("pjdfstest -c /share/pjdfstest.toml -p /mnt {only} || true"),
    )
}

fn cases<'a>(report: &'a str, outcome: &str) -> Vec<&'a str> {
    report
        .lines()
        .filter(|line| !line.starts_with(char::is_whitespace))
        .filter_map(|line| Some(line.strip_suffix(outcome)?.trim_end()))
        .collect()
}
