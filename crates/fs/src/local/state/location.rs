//! Where the state goes when the user does not say.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::process::geteuid;

use super::StateError;
use super::files::{KEY, KeyedDir, PrivateDir};
use super::origin::Origin;
use crate::FileId;
use crate::digest::digest;
use crate::local::fd;
use crate::local::inode::Inode;
use crate::local::volume::FsType;

/// The name of a state directory at the top of its export.
pub(in crate::local) const EXPORT_STATE_NAME: &str = ".flitfs";

/// The directory that holds a subdirectory for each export.
pub(super) fn home() -> Option<PathBuf> {
    if geteuid().is_root() {
        return Some("/var/lib/flitfs".into());
    }
    flitfs_runtime::state_dir()
}

pub(super) fn choose(
    export: &Path,
    home: Option<&Path>,
    writable: bool,
) -> Result<Option<KeyedDir>, StateError> {
    let root = pin_export(export)?;
    let Some(home) = home else {
        return open_first(export, &root, None, writable);
    };
    // Exports with equal ids must not share a key, or the handles of one would work on the other.
    let origin = origin_of(&root, export)?;
    let usual = home.join(name_at_home(&root.id));
    let link = usual.join(ORIGIN);
    let apart = digest(&[root.id.as_bytes(), &origin.to_bytes()]);
    let apart = home.join(format!("{apart:032x}"));
    if !apart.join(KEY).exists() && !origin.is_taken(&link) {
        let opened = open_first(export, &root, Some(usual.clone()), writable)?;
        let is_usual = opened.as_ref().is_some_and(|(it, ..)| it.path == usual);
        if !is_usual || origin.claim(&link) {
            return Ok(opened);
        }
    }
    open_first(export, &root, Some(apart), writable)
}

/// Opens the state in `at_home` or at the top of the export, whichever is the better of those that
/// can be used.
fn open_first(
    export: &Path,
    root: &Inode,
    at_home: Option<PathBuf>,
    writable: bool,
) -> Result<Option<KeyedDir>, StateError> {
    let in_export = Some(export.join(EXPORT_STATE_NAME)).filter(|path| !is_foreign(path));

    // A key that exists is never passed over: clients may hold handles signed with it.
    let has_key = |path: &&PathBuf| path.join(KEY).exists();
    if let Some(path) = in_export.iter().chain(&at_home).find(has_key) {
        return PrivateDir::open(path).map(Some);
    }
    let in_container = CONTAINER_MARKS.iter().any(|mark| Path::new(mark).exists());
    let home = at_home.as_deref().and_then(Path::parent);
    let prefers_export = home.is_some_and(|home| vanishes_before(home, root, in_container));
    let mut candidates = [at_home, in_export.filter(|_| writable)];
    if prefers_export {
        candidates.reverse();
    }
    let mut failure = StateError::Unusable {
        path: export.join(EXPORT_STATE_NAME),
        error: std::io::Error::other("it is not this user's directory"),
    };
    for path in candidates.iter().flatten() {
        match PrivateDir::open(path) {
            Err(error @ StateError::Unusable { .. }) => failure = error,
            opened => return opened.map(Some),
        }
    }
    if writable { Err(failure) } else { Ok(None) }
}

pub(super) fn pin_export(export: &Path) -> Result<Inode, StateError> {
    Inode::root(export).map_err(|error| StateError::Export {
        path: export.to_owned(),
        error,
    })
}

pub(super) fn origin_of(root: &Inode, export: &Path) -> Result<Origin, StateError> {
    Origin::of(root).map_err(|errno| StateError::Export {
        path: export.to_owned(),
        error: errno.into(),
    })
}

/// The name of an export's state directory at home. It comes from the export's id rather than its
/// path, so that the state is found wherever the export is mounted.
pub(super) fn name_at_home(root: &FileId) -> String {
    format!("{:032x}", digest(&[root.as_bytes()]))
}

/// Whether `path` is something that another user could have planted, along with a key.
fn is_foreign(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|it| !it.is_dir() || it.uid() != geteuid().as_raw())
}

/// Whether `home` is in memory or in a container's own layer, while the export is elsewhere.
pub(super) fn vanishes_before(home: &Path, export: &Inode, in_container: bool) -> bool {
    let Some(existing) = home.ancestors().find_map(|it| super::pin(&it.join("."))) else {
        return false;
    };
    let mount = |file: BorrowedFd| fd::stat(file).map(|stat| stat.stx_mnt_id);
    let is_beside_home = |file: BorrowedFd| mount(file) == mount(existing.as_fd());
    // A container's layer may also be on btrfs, ZFS or FUSE.
    let is_layer =
        in_container && super::pin(Path::new("/")).is_some_and(|top| is_beside_home(top.as_fd()));
    let kind = rustix::fs::fstatfs(&existing).map(|fs| FsType::from_magic(fs.f_type as u32));
    (is_layer || matches!(kind, Ok(FsType::Overlay | FsType::Tmpfs)))
        && !is_beside_home(export.as_fd())
}

/// The symlink that says which file system a state directory at home belongs to.
const ORIGIN: &str = "origin";

/// The files that Docker and Podman put in each container.
const CONTAINER_MARKS: [&str; 2] = ["/.dockerenv", "/run/.containerenv"];
