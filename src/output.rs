//! Standard output, and how attributes are shown there.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::mem;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::LazyLock;
use std::time::SystemTime;

use anyhow::Context;
use flitfs_client::{FileType, Metadata, escape};
use serde_json::Value;

/// The reader of standard output has closed it, as head(1) does. The command then ends
/// successfully.
#[derive(Debug, thiserror::Error)]
#[error("standard output was closed")]
pub(crate) struct Closed;

/// Writes to standard output on another thread, so that a slow reader does not block the event
/// loop.
pub(crate) async fn write(data: impl AsRef<[u8]> + Send + 'static) -> anyhow::Result<()> {
    // `io::Stdout` is line-buffered, and would search all the data for line ends.
    let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    match tokio::task::spawn_blocking(move || stdout.write_all(data.as_ref())).await? {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(Closed.into()),
        written => written.context("cannot write to standard output"),
    }
}

/// Gathers short lines into few [`write`]s.
#[derive(Default)]
pub(crate) struct Buffer(Vec<u8>);

impl Buffer {
    pub(crate) async fn write(&mut self, text: &[u8]) -> anyhow::Result<()> {
        self.0.extend(text);
        if self.0.len() >= BUFFER_BYTES {
            self.flush().await?;
        }
        Ok(())
    }

    /// Flushes if somebody is watching. Call this before waiting for the server.
    pub(crate) async fn show(&mut self) -> anyhow::Result<()> {
        if *IS_TERMINAL {
            self.flush().await?;
        }
        Ok(())
    }

    pub(crate) async fn flush(&mut self) -> anyhow::Result<()> {
        write(mem::take(&mut self.0)).await
    }
}

/// Like [`write`], for a command that has no runtime.
pub(crate) fn print(text: String) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    runtime.block_on(write(text))
}

/// One line of `key=value` pairs, or a JSON object. The values are JSON already.
pub(crate) fn record(fields: &[(&str, String)], json: bool) -> String {
    let show = |(key, value): &(&str, String)| {
        if json {
            format!("\"{key}\": {value}")
        } else {
            format!("{key}={}", value.trim_matches('"'))
        }
    };
    let fields = Vec::from_iter(fields.iter().map(show));
    if json {
        format!("{{{}}}\n", fields.join(", "))
    } else {
        fields.join(" ") + "\n"
    }
}

/// A file name for standard output: escaped for a terminal, and otherwise byte for byte.
pub(crate) fn name(name: impl AsRef<OsStr>) -> Vec<u8> {
    if *IS_TERMINAL {
        escape(&name).to_string().into()
    } else {
        name.as_ref().as_bytes().into()
    }
}

/// A file name for JSON: a string, or the array of its bytes if the name is not UTF-8.
pub(crate) fn json_name(name: impl AsRef<OsStr>) -> Value {
    let name = name.as_ref();
    name.to_str()
        .map_or_else(|| name.as_bytes().into(), Value::from)
}

/// `value` on one line. JSON lets some control characters stand in a string, and those are escaped
/// too, for a terminal's sake.
pub(crate) fn json(value: &Value) -> String {
    let is_text = |c: char| {
        escape(&*c.encode_utf8(&mut [0; 4]))
            .to_string()
            .starts_with(c)
    };
    let mut text = String::new();
    for c in value.to_string().chars() {
        if (' '..='~').contains(&c) || is_text(c) {
            text.push(c);
        } else {
            for unit in c.encode_utf16(&mut [0; 2]) {
                text += &format!("\\u{unit:04x}");
            }
        }
    }
    text
}

/// A size as `ls -h` and `du -h` show it: in powers of 1024, rounded up, and with a decimal below
/// 10.
pub(crate) fn human_size(bytes: u64) -> String {
    let mut unit = 1;
    for suffix in ["", "K", "M", "G", "T", "P", "E"] {
        let tenths = (u128::from(bytes) * 10).div_ceil(unit);
        let whole = tenths.div_ceil(10);
        if tenths < 100 && unit > 1 {
            return format!("{}.{}{suffix}", tenths / 10, tenths % 10);
        } else if whole < 1024 {
            return format!("{whole}{suffix}");
        }
        unit <<= 10;
    }
    unreachable!("64 bits hold at most 16E")
}

/// A time in the local zone, in a strftime(3) format.
pub(crate) fn time(time: SystemTime, format: &str) -> String {
    let zoned = jiff::Zoned::try_from(time);
    zoned.map_or_else(|_| "?".into(), |zoned| zoned.strftime(format).to_string())
}

/// The type and mode, as in `drwxr-xr-x`.
pub(crate) fn mode(metadata: &Metadata) -> String {
    let mut text = String::from(match metadata.file_type {
        FileType::Regular => '-',
        FileType::Directory => 'd',
        FileType::Symlink => 'l',
        FileType::BlockDevice => 'b',
        FileType::CharacterDevice => 'c',
        FileType::Socket => 's',
        FileType::Fifo => 'p',
    });
    let has = |bit: u32| metadata.mode & bit != 0;
    for (shift, special, letter) in [(6, 0o4000, 's'), (3, 0o2000, 's'), (0, 0o1000, 't')] {
        text.push(if has(4 << shift) { 'r' } else { '-' });
        text.push(if has(2 << shift) { 'w' } else { '-' });
        text.push(match (has(1 << shift), has(special)) {
            (true, true) => letter,
            (false, true) => letter.to_ascii_uppercase(),
            (true, false) => 'x',
            (false, false) => '-',
        });
    }
    text
}

static IS_TERMINAL: LazyLock<bool> = LazyLock::new(|| io::stdout().is_terminal());

const BUFFER_BYTES: usize = 64 << 10;
