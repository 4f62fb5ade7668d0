//! `--help`, the man pages and the completion scripts.

use std::fs;

use flitfs_test_support::{Checked, flitfs};

#[test]
fn the_help_of_every_command_fits_80_columns() {
    for (command, help) in help_of_every_command() {
        for line in help.lines() {
            assert!(line.chars().count() <= 80, "{command:?}: {line}");
        }
    }
}

#[test]
fn help_shows_a_commands_own_options_before_the_connections() {
    let mut connecting = 0;
    for (command, help) in help_of_every_command() {
        let (own, connection) = help
            .split_once("\nConnection options:\n")
            .unwrap_or((&help, ""));
        let connection = connection.split("\nSecurity options:\n").next().unwrap();
        for option in options(own) {
            assert!(
                !CONNECTION_OPTIONS.contains(&option),
                "{command:?}: {option}"
            );
        }
        for option in options(connection) {
            assert!(
                CONNECTION_OPTIONS.contains(&option) || EITHER.contains(&option),
                "{command:?}: {option}"
            );
        }
        connecting += usize::from(options(connection).any(|option| option == "--transport"));
    }
    assert!(connecting >= 15, "only {connecting} commands connect");
}

#[test]
fn every_command_has_a_man_page_and_completions_with_its_options() {
    let dir = tempfile::tempdir().unwrap();
    output_of(&["man", dir.path().to_str().unwrap()]);
    let script = output_of(&["completions", "bash"]);
    for (command, help) in help_of_every_command() {
        let name = command
            .iter()
            .fold("flitfs".to_owned(), |name, word| name + "-" + word);
        let page = fs::read_to_string(dir.path().join(format!("{name}.1"))).unwrap();
        for option in options(&help) {
            assert!(
                page.contains(&option.replace('-', r"\-")),
                "{name}: {option}"
            );
            assert!(script.contains(option), "{name}: {option}");
        }
    }
}

/// The words of each command, at any depth, and its `--help`.
fn help_of_every_command() -> Vec<(Vec<String>, String)> {
    let mut found = Vec::new();
    let mut pending = vec![Vec::new()];
    while let Some(command) = pending.pop() {
        let help = output_of(&[&command[..], &["--help".to_owned()]].concat());
        let list = help.lines().skip_while(|&line| line != "Commands:").skip(1);
        for line in list.take_while(|line| !line.is_empty()) {
            // A line that continues a description is indented further, and has no name here.
            let name = line[2..].split(' ').next().unwrap();
            if !["", "help"].contains(&name) {
                pending.push([&command[..], &[name.to_owned()]].concat());
            }
        }
        found.push((command, help));
    }
    assert!(
        found
            .iter()
            .any(|(command, _)| command == &["rdma", "connect"])
    );
    found
}

/// The long options that a part of a help text describes.
fn options(help: &str) -> impl Iterator<Item = &str> {
    let entries = help
        .lines()
        .filter(|line| line.starts_with("  -") || line.starts_with("      --"));
    entries.filter_map(|line| line.split([' ', '.']).find(|word| word.starts_with("--")))
}

/// The standard output of a command that must succeed, and that believes its terminal to be wide.
fn output_of(args: &[impl AsRef<std::ffi::OsStr>]) -> String {
    flitfs!().args(args).env("COLUMNS", "200").succeeds()
}

const CONNECTION_OPTIONS: &[&str] = &[
    "--capture",
    "--connections",
    "--gid",
    "--lid",
    "--max-calls",
    "--mount-port",
    "--nfs-version",
    "--no-rpcbind",
    "--opa-port",
    "--port",
    "--rdma-port",
    "--rdma-wait",
    "--rpcbind",
    "--transport",
    "--udp-port",
    "--uid",
    "--xdr-padding",
];
/// `flitfs rdma` has options of its own by these names.
const EITHER: &[&str] = &["--listen", "--timeout"];
