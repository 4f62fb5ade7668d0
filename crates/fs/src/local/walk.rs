//! Visiting every file of the export while it changes.
//!
//! A pass misses a file only if the file, or a directory above it, moves from a part not yet
//! visited to a part that was. That changes the ctime of the directory it left before the pass is
//! done with it. So a pass that meets no directory changed since its start has missed nothing, and
//! any other is repeated. A busy export is never that still; there, a file must move during each of
//! several passes to be missed.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::export::Export;
use super::fd;
use super::inode::Inode;
use crate::{Error, FileId, Name, Result, Timestamp};

/// A directory on the way from the root to where the pass is.
struct Frame {
    /// Only the deepest few are pinned, so that depth costs no descriptors.
    dir: Option<Arc<Inode>>,
    id: FileId,
    subdirectories: Vec<Vec<u8>>,
}

/// Shows every file to the index and the search. Fails if it may have stopped short.
pub(super) fn walk(export: &Export) -> Result<()> {
    let start = Instant::now();
    for passes in 1..=PASSES_MAX {
        let is_still = pass(export)?;
        if is_still || (passes >= PASSES_MIN && start.elapsed() > REPEAT_TIME_MAX) {
            break;
        }
        // Let the clock move past the last change.
        export.search.rest(CLOCK_TICK_MAX);
    }
    Ok(())
}

/// Returns whether the export kept still.
fn pass(export: &Export) -> Result<bool> {
    let start = Timestamp::now_coarse();
    let mut is_still = true;
    let mut stack = vec![enter(export, export.root.clone())?];
    while let Some(frame) = stack.last_mut() {
        let dir = frame.dir.clone().expect("the deepest frame is pinned");
        if let Some(name) = frame.subdirectories.pop() {
            let name = Name::new(&name).expect("it was listed");
            if let Some(child) = visit(export, &dir, name)?.filter(|child| child.is_directory()) {
                stack.push(enter(export, child)?);
                if let Some(shallow) = stack.iter_mut().rev().nth(PINNED_DEPTH) {
                    shallow.dir = None;
                }
            }
            continue;
        }
        if let Ok(stat) = fd::stat(&*dir) {
            is_still &= !(start..=Timestamp::now()).contains(&fd::timestamp(stat.stx_ctime));
        }
        stack.pop();
        if let Some(frame) = stack.last_mut().filter(|frame| frame.dir.is_none()) {
            frame.dir = Some(climb(export, &dir, frame)?);
        }
    }
    Ok(is_still)
}

fn climb(export: &Export, from: &Inode, to: &Frame) -> Result<Arc<Inode>> {
    match export.open_parent(from) {
        Ok((parent, _)) if parent.id == to.id => Ok(parent),
        // `from` has moved, or may not be searched.
        _ => export.find_known(&to.id).ok_or(Error::TryLater),
    }
}

/// Visits the entries of `dir`.
fn enter(export: &Export, dir: Arc<Inode>) -> Result<Frame> {
    let mut subdirectories = Vec::new();
    let scanned = fd::scan(&*dir, 0, |name, _| match visit(export, &dir, name) {
        Ok(child) => {
            if child.is_some_and(|child| child.is_directory()) {
                subdirectories.push(name.as_bytes().to_vec());
            }
            ControlFlow::Continue(())
        }
        Err(error) => ControlFlow::Break(error),
    });
    match scanned {
        Ok(ControlFlow::Break(error)) => Err(error),
        Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => Err(Error::TryLater),
        // What cannot be listed will not be listed by trying again.
        _ => Ok(Frame {
            id: dir.id,
            dir: Some(dir),
            subdirectories,
        }),
    }
}

fn visit(export: &Export, dir: &Inode, name: Name) -> Result<Option<Arc<Inode>>> {
    if export.search.is_stopped() {
        return Err(Error::TryLater);
    }
    export.index.flush_if_behind();
    match export.open_child(dir, name, true) {
        Ok((child, _)) => {
            export.saw(&child, dir, name);
            Ok(Some(child))
        }
        Err(Error::TryLater) => Err(Error::TryLater),
        Err(_) => Ok(None),
    }
}

const CLOCK_TICK_MAX: Duration = Duration::from_millis(10);
const PINNED_DEPTH: usize = 32;

/// An export that does not keep still gets at least the first number of passes, and more, up to the
/// second, for as long as they are quick.
const PASSES_MIN: u32 = 3;
const PASSES_MAX: u32 = 16;
const REPEAT_TIME_MAX: Duration = Duration::from_millis(300);
