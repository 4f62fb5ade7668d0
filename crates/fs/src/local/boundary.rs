//! Which files lie inside the export, and which of them are the server's own state, which clients
//! must not touch.

use std::ffi::OsString;
use std::io::Result;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{AtFlags, Statx, StatxFlags};

use super::fd;
use super::inode::Inode;
use super::state::{EXPORT_STATE_NAME, StateDir};
use crate::Name;

pub(super) struct Boundary {
    /// Files that clients may not reach.
    hidden: Vec<ProtectedFile>,
    /// The directories and symlinks on the paths to the hidden files. Clients may not move or
    /// remove them.
    immovable: Vec<ProtectedFile>,
    /// The parent and the name of the key directory, which its user may replace at any time.
    key_directory: Option<(ProtectedFile, OsString)>,
}

/// A file that is recognised by its device and inode numbers. The descriptor keeps the kernel from
/// changing or reusing them.
struct ProtectedFile {
    fd: OwnedFd,
    numbers: ((u32, u32), u64),
    is_in_export: bool,
}

impl Boundary {
    pub(super) fn new(root: &Inode, state: &StateDir) -> Result<Self> {
        let root_path = fd::current_path(root)?;
        let protect = |fd: OwnedFd| {
            Ok(ProtectedFile {
                numbers: numbers(&fd::stat(&fd)?),
                is_in_export: beneath(&fd::current_path(&fd)?, &root_path).is_some(),
                fd,
            })
        };
        let protect_all = |fds: Vec<OwnedFd>| fds.into_iter().map(protect).collect::<Result<_>>();
        Ok(Self {
            hidden: protect_all(state.secrets()?)?,
            // Those outside the export are kept too, since a bind mount may show them inside it.
            immovable: protect_all(state.paths_to_secrets())?,
            key_directory: match state.key_directory_entry() {
                Some((parent, name)) => Some((protect(parent)?, name)),
                None => None,
            },
        })
    }

    /// How many descriptors the boundary holds.
    pub(super) fn descriptors(&self) -> usize {
        self.hidden.len() + self.immovable.len() + usize::from(self.key_directory.is_some())
    }

    /// Whether `file` is reachable from `root` right now, by the kernel's path of it.
    ///
    /// `None` if that is unknown: the path is too long, or names a deleted hard link.
    pub(super) fn contains(&self, root: &Inode, file: impl AsFd) -> Option<bool> {
        let path = fd::current_path(file).ok()?;
        let root_path = fd::current_path(root).ok()?;
        if path.ends_with(b" (deleted)") {
            return None;
        }
        let is_under = |hidden: &ProtectedFile| {
            fd::current_path(&hidden.fd).map_or(true, |hidden| beneath(&path, &hidden).is_some())
        };
        Some(beneath(&path, &root_path).is_some_and(|relative| {
            let mut names = relative.split(|&byte| byte == b'/');
            !names.any(|name| name == EXPORT_STATE_NAME.as_bytes())
                && !self.hidden_in_export().any(is_under)
        }))
    }

    /// Whether `name` in `dir` is that of a state directory or of the key directory. Clients may not
    /// use the name even where no such directory exists, or a client could plant a key of its own.
    pub(super) fn is_reserved(&self, dir: &Inode, name: Name) -> bool {
        // Some file systems fold case.
        let is_named = |reserved| name.as_bytes().eq_ignore_ascii_case(reserved);
        is_named(EXPORT_STATE_NAME.as_bytes())
            || self
                .key_directory
                .as_ref()
                .is_some_and(|(parent, own_name)| {
                    is_named(own_name.as_encoded_bytes())
                        && fd::stat(dir).is_ok_and(|stat| numbers(&stat) == parent.numbers)
                })
    }

    pub(super) fn is_hidden(&self, stat: &Statx) -> bool {
        self.hidden.iter().any(|it| it.numbers == numbers(stat))
    }

    pub(super) fn is_immovable(&self, stat: &Statx) -> bool {
        self.immovable.iter().any(|it| it.numbers == numbers(stat))
    }

    /// Whether a listing of `dir` must leave `name` out.
    pub(super) fn hides_entry(&self, dir: &Inode, name: Name, may_be_directory: bool) -> bool {
        // The entry may be the root of a mount that hangs, so that file system must not be asked.
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
        self.is_reserved(dir, name)
            || may_be_directory
                && self.hidden_in_export().next().is_some()
                && rustix::fs::statx(dir, name.as_bytes(), flags, StatxFlags::INO)
                    .is_ok_and(|stat| self.is_hidden(&stat))
    }

    fn hidden_in_export(&self) -> impl Iterator<Item = &ProtectedFile> {
        self.hidden.iter().filter(|file| file.is_in_export)
    }
}

fn numbers(stat: &Statx) -> ((u32, u32), u64) {
    (fd::device(stat), stat.stx_ino)
}

/// The rest of `path`, if it is strictly beneath `dir`. A file whose location the kernel does not
/// know has the path `/`, and so is beneath nothing.
fn beneath<'a>(path: &'a [u8], dir: &[u8]) -> Option<&'a [u8]> {
    let dir = dir.strip_suffix(b"/").unwrap_or(dir);
    let rest = path.strip_prefix(dir)?.strip_prefix(b"/")?;
    (!rest.is_empty()).then_some(rest)
}
