//! Commands that are printed for the user to run.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use flitfs_server::{Flavor, XprtSec};

/// The arguments of the mount(8) command for an export.
pub(crate) struct Mount<'a> {
    /// In brackets if it is an IPv6 address.
    pub(crate) host: &'a str,
    pub(crate) export: &'a Path,
    /// `rdma` or `tcp`.
    pub(crate) netid: &'a str,
    pub(crate) port: u16,
    pub(crate) version: Version,
    pub(crate) flavor: Flavor,
    pub(crate) xprtsec: XprtSec,
}

#[derive(Clone, Copy)]
pub(crate) enum Version {
    V3 {
        mount_port: u16,
        /// Whether the client can find a lock service. If not, its locks would wait for ever.
        has_locks: bool,
    },
    V4 {
        minor: u32,
    },
}

impl Mount<'_> {
    pub(crate) fn command(&self) -> String {
        let Self { netid, port, .. } = self;
        let six = if self.host.starts_with('[') { "6" } else { "" };
        let source = [
            self.host.as_bytes(),
            b":",
            self.export.as_os_str().as_bytes(),
        ];
        let path = format!("proto={netid}{six},port={port}");
        let mut options = match self.version {
            Version::V3 {
                mount_port,
                has_locks,
            } => {
                let nolock = if has_locks { "" } else { ",nolock" };
                format!("vers=3,{path},mountproto=tcp{six},mountport={mount_port}{nolock}")
            }
            Version::V4 { minor } => format!("vers=4.{minor},{path}"),
        };
        if self.flavor != Flavor::Sys {
            options += &format!(",sec={}", self.flavor);
        }
        if self.xprtsec != XprtSec::None {
            options += &format!(",xprtsec={}", self.xprtsec.name());
        }
        format!(
            "sudo mount -t nfs -o {options} {} /mnt",
            quote(source.concat())
        )
    }
}

/// Quotes `word` so that a shell takes it literally, and escapes what a terminal would interpret.
pub(crate) fn quote(word: impl AsRef<[u8]>) -> String {
    let word = word.as_ref();
    let text = word.escape_ascii();
    if word
        .iter()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-./:_".contains(byte))
    {
        text.to_string()
    } else if word.iter().all(|byte| (b' '..=b'~').contains(byte)) {
        format!("'{}'", String::from_utf8_lossy(word).replace('\'', r"'\''"))
    } else {
        format!("$'{text}'")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_spaces_and_control_characters_stay_text() {
        assert_eq!(quote("it's $x"), r"'it'\''s $x'");
        assert_eq!(quote(b"\x1b[2J'\\\n\xff"), r"$'\x1b[2J\'\\\n\xff'");
    }
}
