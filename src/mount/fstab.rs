//! The command lines of mount(8), and `-o`, in terms of the ordinary command line.
//!
//! For the type `fuse.flitfs`, mount.fuse3 runs `flitfs URL DIR -o OPTIONS`. For the type `flitfs`,
//! mount(8) runs `mount.flitfs URL DIR [-sfnv] -o OPTIONS`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use clap::error::ErrorKind;
use clap::{Command, Error};
use flitfs_client::escape;

/// Turns mount(8)'s command lines into `flitfs mount`, and adds a long option for each word of `-o`
/// that stands for one. Any other command line stays as it is.
pub(crate) fn expand(
    mut words: Vec<OsString>,
    cli: fn() -> Command,
) -> Result<Vec<OsString>, Error> {
    let program = words.first().map(Path::new).and_then(Path::file_name);
    let is_helper = program.is_some_and(|name| name == "mount.flitfs");
    let is_sloppy = is_helper && words.iter().any(|word| word == "-s");
    if is_helper && words.iter().any(|word| word == "-f") {
        // `mount --fake` wants everything but the mount.
        std::process::exit(0);
    } else if is_helper {
        words.retain(|word| word != "-s" && word != "-n");
    }
    if is_helper
        || words
            .get(1)
            .is_some_and(|word| word.as_bytes().starts_with(b"nfs://"))
    {
        words.insert(1, "mount".into());
    }
    let Some(at) = words.iter().position(|word| word == "mount") else {
        return Ok(words);
    };
    let mut cli = cli();
    let matches = cli.try_get_matches_from_mut(&words)?;
    let Some(matches) = matches.subcommand_matches("mount") else {
        return Ok(words);
    };
    let command = cli.find_subcommand_mut("mount").expect("it was matched");
    if !matches.contains_id("command") && words.last().is_some_and(|word| word == "--") {
        // A job whose command expands to nothing must not succeed and leave a mount behind.
        let message = "a command is required after '--'";
        return Err(command.error(ErrorKind::MissingRequiredArgument, message));
    }
    let mut added = Vec::new();
    for option in matches.get_many::<OsString>("options").unwrap_or_default() {
        match long_option(command, option) {
            Some(word) => added.push(word),
            None if is_sloppy || is_generic(option) => {}
            None => {
                let message = format!("unknown mount option '{}'", escape(option));
                return Err(command.error(ErrorKind::UnknownArgument, message));
            }
        }
    }
    words.splice(at + 1..at + 1, added);
    Ok(words)
}

/// The long option of `command` that `NAME` or `NAME=VALUE` stands for.
fn long_option(command: &Command, option: &OsStr) -> Option<OsString> {
    let (name, value) = split(option);
    let name = match name {
        "vers" | "nfsvers" => "nfs-version".to_owned(),
        "nconnect" | "max_conns" => "connections".to_owned(),
        "help" => return None,
        _ => name.replace('_', "-"),
    };
    let mut args = command.get_arguments();
    let arg = args.find(|arg| arg.get_long() == Some(&name))?;
    let mut word = OsString::from(format!("--{name}"));
    word.push(value);
    if value.is_empty() && arg.get_action().takes_values() {
        // Without this, the option would take the next word of the command line as its value.
        word.push("=");
    }
    Some(word)
}

fn is_generic(option: &OsStr) -> bool {
    let (name, value) = split(option);
    name.starts_with("x-")
        || name.starts_with("X-")
        || ["user", "comment"].contains(&name)
        || (value.is_empty() && GENERIC.contains(&name))
        || option.is_empty()
}

/// An option's name, and the rest from its `=` on.
fn split(option: &OsStr) -> (&str, &OsStr) {
    let bytes = option.as_bytes();
    let equals = bytes.iter().position(|&byte| byte == b'=');
    let (name, value) = bytes.split_at(equals.unwrap_or(bytes.len()));
    (
        str::from_utf8(name).unwrap_or_default(),
        OsStr::from_bytes(value),
    )
}

#[rustfmt::skip]
const GENERIC: &[&str] = &[
    // `Args` reads these.
    "ro", "rw", "exec", "noexec", "sync", "async",
    // These are for mount(8) and systemd.
    "defaults", "auto", "noauto", "nofail", "_netdev", "users", "nouser", "owner", "noowner",
    "group", "nogroup", "silent", "loud",
    // The mount is always `nosuid,nodev,dirsync,hard`, and has sshfs's `reconnect`. mount.fuse3 adds
    // `suid,dev` by itself.
    "suid", "nosuid", "dev", "nodev", "dirsync", "hard", "reconnect",
    // The server keeps the times, so these have no effect on any NFS mount.
    "atime", "noatime", "diratime", "nodiratime", "relatime", "norelatime", "strictatime",
    "nostrictatime", "lazytime", "nolazytime", "iversion", "noiversion",
];
