//! The drop-in that the package's generator gives `flitfs.service`.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// Orders the service after every mount unit that could hold one of `paths`.
///
/// systemd ignores `After=` for a unit that does not exist. `RequiresMountsFor=` is not used,
/// because one disk that fails to mount would then stop all the exports.
pub(super) fn order_after_mounts(paths: &[PathBuf]) -> String {
    let mount_points = paths.iter().flat_map(|path| path.ancestors());
    let units: BTreeSet<String> = mount_points.filter_map(mount_unit).collect();
    let lines = units.iter().map(|unit| format!("After={unit}\n"));
    format!("[Unit]\n{}", String::from_iter(lines))
}

/// The name of the mount unit for `path`, escaped as systemd.unit(5) says. The root directory is
/// always mounted, and gets `None`.
fn mount_unit(path: &Path) -> Option<String> {
    let bytes = path.as_os_str().as_bytes().strip_prefix(b"/")?;
    let escape = |(position, &byte): (usize, &u8)| match byte {
        b'/' => "-".to_owned(),
        b'.' if position > 0 => ".".to_owned(),
        b':' | b'_' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => char::from(byte).to_string(),
        _ => format!("\\x{byte:02x}"),
    };
    let name = String::from_iter(bytes.iter().enumerate().map(escape)) + ".mount";
    (!bytes.is_empty() && name.len() <= UNIT_NAME_BYTES_MAX).then_some(name)
}

const UNIT_NAME_BYTES_MAX: usize = 255;
