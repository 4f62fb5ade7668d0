//! The kernel's table of mounts, as proc_pid_mountinfo(5) describes it.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::io::{Errno, Result};

/// One mount.
#[derive(Debug)]
pub(super) struct MountInfo {
    id: u64,
    parent: u64,
    pub(super) point: PathBuf,
    pub(super) fs_type: Vec<u8>,
    /// The options of the superblock, not of this mount of it.
    options: Vec<Vec<u8>>,
}

impl MountInfo {
    pub(super) fn all() -> Result<Vec<Self>> {
        let table = read_table()?;
        let lines = table.split(|&byte| byte == b'\n');
        Ok(lines.filter_map(Self::parse).collect())
    }

    /// The mount whose `stx_mnt_id` is `id`. `None` if it is detached, or if its top lies outside
    /// this process's root.
    pub(super) fn find(id: u64) -> Result<Option<Self>> {
        let table = read_table()?;
        let start = format!("{id} ");
        let mut lines = table.split(|&byte| byte == b'\n');
        let line = lines.find(|line| line.starts_with(start.as_bytes()));
        Ok(line.and_then(Self::parse))
    }

    /// What follows `name=` in the options, or nothing if the option has no value.
    pub(super) fn option(&self, name: &str) -> Option<&[u8]> {
        self.options
            .iter()
            .find_map(|option| match option.strip_prefix(name.as_bytes())? {
                [b'=', value @ ..] | value @ [] => Some(value),
                _ => None,
            })
    }

    /// Whether this is a FUSE mount that the kernel lets only its owner into.
    pub(super) fn is_private(&self) -> bool {
        self.fs_type.starts_with(b"fuse")
            && self.option("user_id").is_some()
            && self.option("allow_other").is_none()
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.split(|&byte| byte == b' ');
        let mut number = || str::from_utf8(fields.next()?).ok()?.parse().ok();
        let id = number()?;
        let parent = number()?;
        let point = OsString::from_vec(unescape(fields.nth(2)?)).into();
        fields.find(|&field| field == b"-")?;
        let fs_type = unescape(fields.next()?);
        let options = fields.nth(1)?.split(|&byte| byte == b',');
        Some(Self {
            id,
            parent,
            point,
            fs_type,
            options: options.map(unescape).collect(),
        })
    }
}

/// Whether another mount lies over `path`, which is in the mount `id`, or over the way to it.
/// `None` if `table` lacks that mount.
pub(super) fn is_covered(table: &[MountInfo], id: u64, path: &Path) -> Option<bool> {
    let find = |id| table.iter().find(|mount| mount.id == id);
    let outwards = std::iter::successors(Some(find(id)?), |mount| {
        find(mount.parent).filter(|parent| parent.id != mount.id)
    });
    let mut path = path;
    let mut inner = None;
    // A table that changed while it was read could have a loop.
    for mount in outwards.take(table.len()) {
        // A mount over `/` does not change the root of a running process.
        let mut rivals = table.iter().filter(|other| {
            other.parent == mount.id && Some(other.id) != inner && other.point.parent().is_some()
        });
        if rivals.any(|other| path.starts_with(&other.point)) {
            return Some(true);
        }
        path = &mount.point;
        inner = Some(mount.id);
    }
    Some(false)
}

fn read_table() -> Result<Vec<u8>> {
    std::fs::read("/proc/thread-self/mountinfo")
        .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
}

/// The kernel writes a byte that would end a field as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    loop {
        let (byte, rest) = match field {
            [] => return bytes,
            [
                b'\\',
                a @ b'0'..=b'3',
                b @ b'0'..=b'7',
                c @ b'0'..=b'7',
                rest @ ..,
            ] => ((a & 7) << 6 | (b & 7) << 3 | c & 7, rest),
            [byte, rest @ ..] => (*byte, rest),
        };
        bytes.push(byte);
        field = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_is_covered_only_by_a_mount_on_the_way_to_it() {
        let is_covered_by = |rival: &str| {
            let lines =
                ["1 1 0:1 / /", "2 1 0:2 / /a/b", rival].map(|it| format!("{it} rw - t s rw"));
            let table = lines.map(|line| MountInfo::parse(line.as_bytes()).unwrap());
            assert_eq!(is_covered(&table, 9, Path::new("/")), None);
            is_covered(&table, 2, Path::new("/a/b/c/d")).unwrap()
        };
        for over in ["3 1 0:3 / /a", "3 2 0:3 / /a/b", "3 2 0:3 / /a/b/c/d"] {
            assert!(is_covered_by(over), "{over}");
        }
        for beside in ["3 1 0:3 / /", "3 1 0:3 / /a/b/c", "3 2 0:3 / /a/b/c/d/e"] {
            assert!(!is_covered_by(beside), "{beside}");
        }
    }

    #[test]
    fn a_mount_is_private_by_its_options_whatever_its_names_say() {
        let parse = |line: &str| MountInfo::parse(line.as_bytes()).unwrap();
        let sshfs = parse(
            r"61 29 0:52 / /home/a\040b rw shared:7 - fuse.sshfs x,allow_other rw,user_id=7,group_id=7",
        );
        assert_eq!(sshfs.point, Path::new("/home/a b"));
        assert_eq!(sshfs.option("user_id"), Some(&b"7"[..]));
        assert!(sshfs.is_private());
        assert!(parse("1 0 8:1 / /a rw - fuseblk  rw,user_id=0,group_id=0").is_private());
        for shared in [
            "1 0 0:9 / /a rw - fuse a rw,user_id=0,group_id=0,allow_other",
            "1 0 0:9 / /a rw - virtiofs a rw",
            "1 0 0:9 / /a rw - fusectl fusectl rw",
        ] {
            assert!(!parse(shared).is_private());
        }
    }
}
