//! Finding Unix sockets by their abstract names (unix(7)).

use std::{fs, io};

/// The name of each such socket in this network namespace. An accepted connection is listed under
/// the name of its listener.
pub(crate) fn names() -> io::Result<Vec<String>> {
    let table = fs::read("/proc/net/unix")?;
    let names = String::from_utf8_lossy(&table)
        .lines()
        .filter_map(|row| row.split_ascii_whitespace().nth(7)?.strip_prefix('@'))
        .map(str::to_owned)
        .collect();
    Ok(names)
}
