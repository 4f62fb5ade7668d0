//! File system test suites, run by Linux over RoCE against a root server.

use std::fs;
use std::path::Path;

use crate::harness::{Lab, Link, Mount, Mounter, PROJECT, Server, User};

lab_tests! {
    // Linux nfsd passes 380 and 367. Far fewer would mean that the suite skipped its cases.
    fn pjdfstest_fails_nothing_that_nfsd_passes_over_v3() {
        pjdfstest_fails_nothing_that_nfsd_passes(|server| server.mount(""), |lab| Mount::nfsd(lab), 370);
    }

    fn pjdfstest_fails_nothing_that_nfsd_passes_over_v4() {
        pjdfstest_fails_nothing_that_nfsd_passes(|server| server.mount_with("vers=4.2"), |lab| Mount::nfsd_with(lab, "vers=4.2"), 360);
    }

    fn pjdfstest_fails_nothing_that_nfsd_passes_over_v4_0() {
        pjdfstest_fails_nothing_that_nfsd_passes(|server| server.mount_with("vers=4.0"), |lab| Mount::nfsd_with(lab, "vers=4.0"), 360);
    }

    fn fsx_passes_over_v3() { fsx_passes(|server| server.mount(""), "") }
    fn fsx_passes_over_v4_0() { fsx_passes(|server| server.mount_with("vers=4.0"), "") }
    fn fsx_passes_over_v4() { fsx_passes(|server| server.mount_with("vers=4.2"), "-f /share/fsx.toml") }
}

fn pjdfstest_fails_nothing_that_nfsd_passes(
    ours: Mounter,
    nfsd: fn(&Lab) -> Mount<'_>,
    passes_min: usize,
) {
    let lab = lab_with("pjdfstest");
    let server = Server::start(&lab, User::Root);
    let report = pjdfstest(&ours(&server), &[]);
    let failed = cases(&report, "FAILED");
    assert!(
        report.contains(&format!("Summary: {} failed", failed.len())),
        "{report}"
    );
    if !failed.is_empty() {
        let nfsd_report = pjdfstest(&nfsd(&lab), &failed);
        let mut ours_alone = failed;
        ours_alone.retain(|case| !cases(&nfsd_report, "FAILED").contains(case));
        assert!(
            ours_alone.is_empty(),
            "{report}\nnfsd passes {ours_alone:#?}"
        );
    }
    assert!(cases(&report, "ok").len() >= passes_min, "{report}");
}

fn fsx_passes(mount: Mounter, options: &str) {
    let lab = lab_with("fsx");
    let server = Server::start(&lab, User::Root);
    let fsx = format!("fsx -N 10000 -S 1 -P /tmp {options} file");
    let report = mount(&server).run(User::Root, &fsx);
    assert!(report.contains("All operations completed A-OK"), "{report}");
}

/// A guest that has `tool`, and its settings in `/share`.
fn lab_with(tool: &str) -> Lab {
    let lab = Lab::take(Link::ROCE);
    lab.install_tool(tool);
    let settings = format!("{tool}.toml");
    let source = Path::new(PROJECT).join("lab").join(&settings);
    fs::copy(source, lab.share().join(settings)).unwrap();
    lab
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
