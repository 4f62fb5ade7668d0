//! Reading the files again, at a reload or after a failed lookup.

use std::{fs, thread};

use rustix::fs::{CWD, Mode, mkfifoat};

use super::{TestDir, plan};
use crate::Exports;
use crate::policy::tests::{FakeResolver, OfflineResolver};

#[test]
fn at_a_reload_a_host_that_a_malformed_entry_adds_gets_no_other_entrys_options() {
    let test_dir = TestDir::new();
    for (first, next, expected) in [
        (
            "~/a node1",
            "~/a node1 node2(r0)\n~/a *(rw)",
            "~/a node1(ro) *(rw) !~/a:2",
        ),
        (
            "~/a/in node1",
            "~/a/in node2(r0)\n~/a *(rw)",
            "~/a/in node1(ro) ~/a *(rw) !~/a/in:2",
        ),
        // The previous rules already cover the new host.
        ("~/a *(rw)", "~/a *(rw) node2(r0)", "~/a *(rw)"),
        ("~/a 192.0.2.0/24", "~/a node2(r0)", "~/a 192.0.2.0/24(ro)"),
    ] {
        assert_eq!(test_dir.served(&[first, next]), expected, "{next}");
        assert_eq!(test_dir.served(&[first, next, next]), expected, "{next}");
    }
}

#[test]
fn at_a_reload_an_entry_that_does_not_parse_keeps_its_rules() {
    let test_dir = TestDir::new();
    let first = "~/a node1(rw)\n~/a node2(rw)\n\"~/b c\" node3(rw)";
    for (next, expected) in [
        ("~/a node1(r0)\n~/a node2", "~/a node1(rw) node2(ro)"),
        ("~/a node1(r0)", "~/a node1(rw)"),
        ("~/a node[1\n~/a node2", "~/a node1(rw) node2(ro)"),
        ("~/a node1(r0)\n~/a node1(r0)", "~/a node1(rw)"),
        ("\"~/b c node3", "~/b c node3(rw)"),
        ("i~/a node1\n~/a node2", "~/a node1(rw) node2(ro)"),
        (
            "~/a node1\n~/a node2\n~/a node3(r0)",
            "~/a node1(ro) node2(ro) !~/a:3",
        ),
        // This parses, and asks for more than the old rules did.
        ("~/a node1(rw,squash_uids=1)", "!~/a:1"),
        ("\0", "~/a node1(rw) node2(rw) ~/b c node3(rw)"),
    ] {
        assert_eq!(test_dir.served(&[first, next]), expected, "{next}");
        assert_eq!(test_dir.served(&[first, next, next]), expected, "{next}");
    }
}

#[test]
fn the_kept_entries_of_an_unreadable_file_do_not_overtake_those_before_them() {
    let test_dir = TestDir::new();
    test_dir.write("exports.d/wide.exports", "~/a 192.0.0.0/16(rw)");
    let previous = test_dir.exports("~/a 192.0.2.0/24").files;
    test_dir.write("exports.d/wide.exports", "\0");
    let files = test_dir.exports("~/a 192.0.2.0/24").files;
    let exports = plan(files.or_previous(&previous));
    let names = Vec::from_iter(exports.rules().map(|rule| &*rule.name));
    assert_eq!(names, ["192.0.2.0/24", "192.0.0.0/16"]);
}

#[test]
fn a_host_that_can_be_looked_up_later_is_found() {
    let test_dir = TestDir::new();
    test_dir.write("exports", "~/a node1 @team *(rw)");
    let exports = Exports::read_with(&test_dir.0.path().join("exports"), &OfflineResolver);
    assert!(
        exports.files.has_unresolved() && exports.files.look_up_again(&OfflineResolver).is_none()
    );
    let files = exports
        .files
        .look_up_again(&FakeResolver::default())
        .unwrap();
    let exports = plan(files);
    assert_eq!((exports.rules().count(), exports.errors()), (3, &[][..]));
}

#[test]
fn a_slow_file_is_awaited_at_a_start_and_its_late_text_serves_no_later_reload() {
    let [starting, reloading] = [(); 2].map(|()| TestDir::new());
    let [first, second] = [&starting, &reloading].map(|dir| dir.0.path().join("exports"));
    for file in [&first, &second] {
        mkfifoat(CWD, file, Mode::RWXU).unwrap();
    }
    let start = thread::spawn(move || Exports::read(first));
    let given_up = Exports::read_again(&second);
    assert!(given_up.errors()[0].text.contains("does not answer"));

    reloading.write("exports", "~/a 192.0.2.1");
    fs::remove_file(&second).unwrap();
    reloading.write("exports", "~/a 192.0.2.2");
    let mut readings = std::iter::repeat_with(|| Exports::read_again(&second));
    let reloaded = readings
        .find(|exports| exports.errors().is_empty())
        .unwrap();
    assert!(reloaded.to_string().contains("192.0.2.2"), "{reloaded}");

    assert!(!start.is_finished());
    starting.write("exports", "~/a 192.0.2.1");
    assert_eq!(start.join().unwrap().unwrap().paths().len(), 1);
}

#[test]
fn reading_for_a_reload_leaves_the_directories_to_the_server() {
    let test_dir = TestDir::new();
    assert_eq!(test_dir.exports("~/missing 192.0.2.1").errors().len(), 1);
    let again = Exports::read_again(test_dir.0.path().join("exports"));
    assert_eq!(again.errors(), []);
}
