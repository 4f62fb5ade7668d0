//! Taking paths apart, without any call.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// What lies between the slashes. Unlike [`Path::components`], this keeps each `.`.
pub(crate) fn names(path: &Path) -> impl DoubleEndedIterator<Item = &[u8]> {
    let parts = path.as_os_str().as_bytes().split(|&byte| byte == b'/');
    parts.filter(|name| !name.is_empty())
}

/// The directory part and the final name, unless the path ends in `.` or `..` or has no names.
pub(crate) fn split(path: &Path) -> Option<(PathBuf, &OsStr)> {
    let name = names(path).next_back().filter(|name| !is_dot(name))?;
    let parent = path.parent().filter(|parent| *parent != Path::new(""));
    let parent = parent.unwrap_or(Path::new("."));
    Some((parent.into(), OsStr::from_bytes(name)))
}

pub(crate) fn is_dot(name: &[u8]) -> bool {
    matches!(name, b"." | b"..")
}

pub(crate) fn ends_in_slash(path: &Path) -> bool {
    path.as_os_str().as_bytes().ends_with(b"/")
}

/// The most symlinks that one path may lead through, as in Linux.
pub(crate) const SYMLINKS_MAX: u32 = 40;

/// The deepest tree that is walked. `PATH_MAX` has no room for more levels.
pub(crate) const DEPTH_MAX: usize = 2048;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_real_name_is_split_off() {
        let parts = |path| split(Path::new(path));
        assert_eq!(parts("/a/b//"), Some(("/a".into(), OsStr::new("b"))));
        assert_eq!(parts("/a"), Some(("/".into(), OsStr::new("a"))));
        assert_eq!(parts("a"), Some((".".into(), OsStr::new("a"))));
        for nameless in ["", "/", ".", "a/.", "a/./", "a/.."] {
            assert_eq!(parts(nameless), None, "{nameless}");
        }
    }
}
