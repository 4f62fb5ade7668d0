//! Turning a path into a file, name by name.
//!
//! Paths are the server's, so they begin with the export's own path. The server shows nothing above
//! the export, so up there a walk only counts how many of the export's names it has matched. An
//! absolute symlink, or one that goes up and comes back, therefore works if it ends in the export,
//! and is an error otherwise: it never lands on some other file.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::Mount;
use crate::model::{Handle, NameInDir, Node};
use crate::path::{SYMLINKS_MAX, ends_in_slash, is_dot, names};
use crate::{Cause, Mode};

/// Whether a symlink at the very end of a path is followed. Those before the end always are.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Follow {
    /// It is, as by stat(2).
    Yes,
    /// It is not, as by lstat(2).
    No,
}

impl Mount {
    /// The file at `path`, which is the server's own path as in a [`Url`](crate::Url).
    pub async fn resolve(&self, path: &Path, follow: Follow) -> Result<Node, Cause> {
        match self.walk(path, follow).await?.pop() {
            Some(node) => Ok(node),
            None => Ok(Node::new(self.root(), self.metadata(self.root()).await?)),
        }
    }

    /// The directories that lead from the export's top to the file at `path`, and then that file.
    /// The top itself is left out.
    pub async fn walk(&self, path: &Path, follow: Follow) -> Result<Vec<Node>, Cause> {
        Ok(self.walk_or_create(path, follow, None).await?.0)
    }

    /// The path of the same file without symlinks, `.` or `..`.
    pub(crate) async fn canonicalize(&self, path: &Path) -> Result<PathBuf, Cause> {
        Ok(self.walk_or_create(path, Follow::Yes, None).await?.1)
    }

    /// Makes those directories of `path` that are missing, though none that a symlink leads to.
    pub(crate) async fn create_dir_all(&self, path: &Path, mode: Mode) -> Result<(), Cause> {
        let dir = path.join(".");
        self.walk_or_create(&dir, Follow::Yes, Some(mode)).await?;
        Ok(())
    }

    /// Like [`Self::walk`], and with the canonical path. Given a mode, it makes missing
    /// directories.
    async fn walk_or_create(
        &self,
        path: &Path,
        follow: Follow,
        mode_of_missing: Option<Mode>,
    ) -> Result<(Vec<Node>, PathBuf), Cause> {
        let export: Vec<_> = names(self.export()).collect();
        let outside = || Cause::OutsideExport(self.export().into());
        // A stack of the steps that are still to take.
        let mut pending = Vec::new();
        push_steps(&mut pending, path);
        // The steps at the bottom of the stack are the path's own, and the rest come from symlinks.
        let mut own_steps = pending.len();
        // How many names of the export's path the walk has passed.
        let mut matched = 0;
        let mut nodes = Vec::<Node>::new();
        let mut canonical = self.export().to_owned();
        let mut symlinks = 0;
        // The files of the next steps, where one call has looked up several.
        let mut ahead = VecDeque::new();

        while let Some(step) = pending.pop() {
            let mode = mode_of_missing.filter(|_| pending.len() < own_steps);
            own_steps = own_steps.min(pending.len());
            if nodes.last().is_some_and(|node| !node.metadata.is_dir()) {
                return Err(ErrorKind::NotADirectory.into());
            }
            match step.as_slice() {
                b"." => {}
                b".." if nodes.pop().is_some() => _ = canonical.pop(),
                b".." => matched = usize::checked_sub(matched, 1).ok_or_else(outside)?,
                name if matched < export.len() && name == export[matched] => matched += 1,
                _ if matched < export.len() => return Err(outside()),
                name => {
                    let dir = nodes.last().map_or(self.root(), |dir| dir.handle);
                    if ahead.is_empty() {
                        ahead = self.find_or_create(dir, name, &pending, mode).await?.into();
                    }
                    let node = ahead.pop_front().expect("a lookup finds a file or fails");
                    if !node.metadata.is_symlink() || (pending.is_empty() && follow == Follow::No) {
                        nodes.push(node);
                        canonical.push(OsStr::from_bytes(name));
                        continue;
                    }
                    ahead.clear();
                    symlinks += 1;
                    if symlinks > SYMLINKS_MAX {
                        return Err(Cause::SymlinkLoop);
                    }
                    let target = self.read_link(node.handle).await?;
                    if target.is_absolute() {
                        matched = 0;
                        nodes.clear();
                        canonical = self.export().into();
                    }
                    push_steps(&mut pending, &target);
                }
            }
        }
        if matched < export.len() {
            return Err(outside());
        }
        Ok((nodes, canonical))
    }

    /// Looks `name` up, and with it perhaps some of the `pending` steps. Given a mode, it makes a
    /// directory if the name does not exist.
    async fn find_or_create(
        &self,
        dir: Handle,
        name: &[u8],
        pending: &[Vec<u8>],
        mode: Option<Mode>,
    ) -> Result<Vec<Node>, Cause> {
        let below = self.steps_ahead(name, pending);
        let name = OsStr::from_bytes(name);
        let first = NameInDir::new(dir, name)?;
        match (self.lookup_chain(first, &below).await, mode) {
            (Err(cause), Some(mode)) if cause.kind() == ErrorKind::NotFound => {
                match self.create_dir(dir, name, mode).await {
                    // Another client has made it meanwhile.
                    Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
                        self.lookup_chain(first, &below).await
                    }
                    created => Ok(vec![created?]),
                }
            }
            (found, _) => found,
        }
    }

    /// Those of the `pending` steps that can be looked up in the same call as `first`.
    ///
    /// Over RDMA that call must fit inline, as Chimera ignores a call that is all in a Read chunk.
    fn steps_ahead<'p>(&self, first: &[u8], pending: &'p [Vec<u8>]) -> Vec<&'p [u8]> {
        let negotiated = self.connection().rpc.negotiated();
        let call_bytes_max = negotiated.map_or(usize::MAX, |it| it.call_inline_bytes);
        let mut call_bytes = HEADERS_BYTES_MAX + STEP_BYTES_MAX + first.len();
        let steps = pending.iter().rev().map(Vec::as_slice);
        let steps = steps.take_while(|name| {
            call_bytes += STEP_BYTES_MAX + name.len();
            call_bytes <= call_bytes_max && !is_dot(name) && NameInDir::can_send(name)
        });
        steps.take(STEPS_AHEAD_MAX).collect()
    }
}

/// Puts the steps of `path` on a stack. A final slash demands a directory, as `/.` does.
fn push_steps(stack: &mut Vec<Vec<u8>>, path: &Path) {
    if ends_in_slash(path) {
        stack.push(b".".into());
    }
    stack.extend(names(path).rev().map(Vec::from));
}

const STEPS_AHEAD_MAX: usize = 15;
/// The transport and RPC headers of a call, with its SEQUENCE and PUTFH.
const HEADERS_BYTES_MAX: usize = 512;
/// LOOKUP, GETFH and GETATTR, without the name.
const STEP_BYTES_MAX: usize = 36;
