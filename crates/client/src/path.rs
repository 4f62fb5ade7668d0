//! Turning a path into a file, name by name.
//!
//! Paths are the server's, so they begin with the export's own path. The server lets us see
//! nothing above the export; there a walk just keeps count of the export's names that it has
//! matched. So an absolute symlink, or one that goes up and comes back, works if it ends in the
//! export, and is an error otherwise: it never lands on some other file.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::model::{Handle, NameInDir, Node};
use crate::mount::Mount;
use crate::{Cause, Mode};

/// Whether a symlink at the very end of a path is followed.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Follow {
    Yes,
    No,
}

/// The file at `path`.
pub(crate) async fn resolve(mount: &Mount, path: &Path, follow: Follow) -> Result<Node, Cause> {
    match descend(mount, path, follow).await?.pop() {
        Some(node) => Ok(node),
        None => mount.node(mount.root()).await,
    }
}

/// The files from below the export's top down to `path`; none for the top itself.
pub(crate) async fn descend(
    mount: &Mount,
    path: &Path,
    follow: Follow,
) -> Result<Vec<Node>, Cause> {
    Ok(walk(mount, path, follow, None).await?.0)
}

/// The path of the same file without symlinks, `.` or `..`.
pub(crate) async fn canonical(mount: &Mount, path: &Path) -> Result<PathBuf, Cause> {
    Ok(walk(mount, path, Follow::Yes, None).await?.1)
}

/// Makes those directories of `path` that are missing, though none that a symlink leads to.
pub(crate) async fn make_dirs(mount: &Mount, path: &Path, mode: Mode) -> Result<(), Cause> {
    let made = walk(mount, &path.join("."), Follow::Yes, Some(mode)).await;
    made.map(drop)
}

/// Returns the files from below the export's top down to `path`, and the path that their names make.
async fn walk(
    mount: &Mount,
    path: &Path,
    follow: Follow,
    mode_of_missing: Option<Mode>,
) -> Result<(Vec<Node>, PathBuf), Cause> {
    let export: Vec<_> = names(mount.export()).collect();
    let outside = || Cause::OutsideExport(mount.export().into());
    let mut pending = Vec::new();
    push_steps(&mut pending, path);
    let (mut matched, mut nodes, mut links) = (0, Vec::<Node>::new(), 0);
    let mut reached = mount.export().to_owned();
    // The steps at the bottom of the stack are the path's own, and the rest come from symlinks.
    let mut own_steps = pending.len();
    // The files of the next steps, where one call has led through several.
    let mut ahead = VecDeque::new();

    while let Some(step) = pending.pop() {
        let mode = mode_of_missing.filter(|_| pending.len() < own_steps);
        own_steps = own_steps.min(pending.len());
        if nodes.last().is_some_and(|node| !node.metadata.is_dir()) {
            return Err(ErrorKind::NotADirectory.into());
        }
        match step.as_slice() {
            b"." => {}
            b".." if nodes.pop().is_some() => _ = reached.pop(),
            b".." => matched = usize::checked_sub(matched, 1).ok_or_else(outside)?,
            name if matched < export.len() && name == export[matched] => matched += 1,
            _ if matched < export.len() => return Err(outside()),
            name => {
                let dir = nodes.last().map_or(mount.root(), |dir| dir.handle);
                if ahead.is_empty() {
                    ahead = find_or_make(mount, dir, name, &pending, mode).await?.into();
                }
                let node = ahead.pop_front().expect("a lookup finds a file or fails");
                if !node.metadata.is_symlink() || (pending.is_empty() && follow == Follow::No) {
                    nodes.push(node);
                    reached.push(OsStr::from_bytes(name));
                    continue;
                }
                ahead.clear();
                links += 1;
                if links > SYMLINKS_MAX {
                    return Err(Cause::SymlinkLoop);
                }
                let target = mount.read_link(node.handle).await?;
                if target.is_absolute() {
                    (matched, nodes, reached) = (0, Vec::new(), mount.export().into());
                }
                push_steps(&mut pending, &target);
            }
        }
    }
    if matched < export.len() {
        return Err(outside());
    }
    Ok((nodes, reached))
}

/// Looks `name` up, and with it perhaps some of the `pending` steps. Given a mode, it makes a
/// directory if there is nothing.
async fn find_or_make(
    mount: &Mount,
    dir: Handle,
    name: &[u8],
    pending: &[Vec<u8>],
    mode: Option<Mode>,
) -> Result<Vec<Node>, Cause> {
    let below = steps_ahead(mount, name, pending);
    let name = OsStr::from_bytes(name);
    let place = NameInDir::new(dir, name)?;
    match (mount.descend(place, &below).await, mode) {
        (Err(cause), Some(mode)) if cause.kind() == ErrorKind::NotFound => {
            match mount.create_dir(dir, name, mode).await {
                // Someone else was quicker.
                Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
                    mount.descend(place, &below).await
                }
                made => Ok(vec![made?]),
            }
        }
        (found, _) => found,
    }
}

/// Those of the `pending` steps that can be looked up in the same call as `first`.
///
/// Over RDMA that call must fit inline, as Chimera ignores one that is all in a Read chunk.
fn steps_ahead<'p>(mount: &Mount, first: &[u8], pending: &'p [Vec<u8>]) -> Vec<&'p [u8]> {
    let negotiated = mount.connection().rpc.negotiated();
    let call_bytes_max = negotiated.map_or(usize::MAX, |negotiated| negotiated.call_inline_bytes);
    let mut call_bytes = HEADERS_BYTES_MAX + STEP_BYTES_MAX + first.len();
    let steps = pending.iter().rev().map(Vec::as_slice);
    let steps = steps.take_while(|name| {
        call_bytes += STEP_BYTES_MAX + name.len();
        call_bytes <= call_bytes_max && !is_dot(name) && NameInDir::can_send(name)
    });
    steps.take(STEPS_AHEAD_MAX).collect()
}

/// Puts the steps of `path` on a stack. A final slash demands a directory, as `/.` does.
fn push_steps(stack: &mut Vec<Vec<u8>>, path: &Path) {
    if ends_in_slash(path) {
        stack.push(b".".into());
    }
    stack.extend(names(path).rev().map(Vec::from));
}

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

const STEPS_AHEAD_MAX: usize = 15;
/// The transport and RPC headers of a call, with its SEQUENCE and PUTFH.
const HEADERS_BYTES_MAX: usize = 512;
/// LOOKUP, GETFH and GETATTR, without the name.
const STEP_BYTES_MAX: usize = 36;

/// As in Linux.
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
