//! File operations give on a mount what they give in a local directory.

use flitfs_test_support::Checked;

use crate::harness::{Server, python};

#[test]
fn operations_on_v3_give_what_they_give_locally() {
    operations_match("3", "", &["v4_", "v42_"]);
}

#[test]
fn operations_on_v4_1_give_what_they_give_locally() {
    operations_match("4.1", "", &["v42_"]);
}

#[test]
fn operations_on_v4_2_give_what_they_give_locally() {
    operations_match("4.2", "", &[]);
}

#[test]
fn operations_without_a_cache_give_what_they_give_locally() {
    operations_match("4.2", "--cache-seconds 0", &[]);
}

/// The cases whose names begin with one of `skipped` are not run.
pub(crate) fn operations_match(version: &str, options: &str, skipped: &[&str]) {
    let server = Server::start();
    let mount = server.mount(version, options);
    let local = tempfile::tempdir().unwrap();
    let [expected, seen] = [local.path(), &mount.dir()].map(|dir| {
        let mut operations = python(dir, include_str!("scripts/operations.py"));
        operations.args(skipped).succeeds()
    });
    assert!(expected.contains("\nmappings 1 "), "{expected}");
    let differences: Vec<_> = expected
        .lines()
        .zip(seen.lines())
        .filter(|(expected, seen)| expected != seen)
        .collect();
    assert!(differences.is_empty(), "local, mounted: {differences:#?}");
    assert_eq!(seen, expected);
}
