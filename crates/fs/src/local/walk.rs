//! Visiting every file of the export while it changes.
//!
//! A pass misses a file only if the file, or a directory above it, moves from a part not yet
//! visited to a part that was. That changes the ctime of the directory it left before the pass is
//! done with it. So a pass that meets no directory changed since its start has missed nothing, and
//! any other is repeated.
//!
//! A busy export never allows such a pass. But a file that keeps moving is in a directory that
//! keeps changing, so after a few passes the walk rereads only those directories, for many rounds.
//! To be missed, a file must move at just the wrong moment of every pass and every round.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use flitfs_runtime::descriptors;
use rustix::io::Errno;

use super::export::LocalExport;
use super::inode::{FileKey, Found, Inode};
use super::probes::Probes;
use super::search::{Coverage, Scope};
use super::{fd, volume};
use crate::{Error, FileId, Name, Result, Timestamp};

/// Reports every file in `scope` to the index and the search, except those on mounts that hang.
/// Fails if it may have stopped early.
pub(super) fn walk(export: &LocalExport, scope: Scope, probes: &mut Probes) -> Result<Coverage> {
    let _descriptors = descriptors().charge(PINNED_DEPTH + UNPINNED_DESCRIPTORS);
    let now = Timestamp::now_coarse();
    let mut walk = Walk {
        export,
        scope,
        probes,
        mounts: HashMap::new(),
        volumes: HashSet::new(),
        start: now,
        pass_start: now,
        is_unchanged: true,
        entered: HashSet::new(),
        busy: HashSet::new(),
        visits: 0,
    };
    for _ in 0..PASSES_MAX {
        if walk.run_pass(|walk| walk.descend(export.root.clone()))? {
            return Ok(walk.coverage());
        }
    }
    let visits_max = walk.visits + walk.visits.max(ROUND_VISITS_MIN);
    for _ in 0..ROUNDS_MAX {
        if walk.run_pass(Walk::revisit_busy)? || walk.visits > visits_max {
            break;
        }
    }
    Ok(walk.coverage())
}

struct Walk<'a> {
    export: &'a LocalExport,
    scope: Scope,
    probes: &'a mut Probes,
    /// The mount points that it has met, and whether each answered.
    mounts: HashMap<u64, bool>,
    /// The ids of the volumes that it has entered.
    volumes: HashSet<u64>,
    start: Timestamp,
    /// When this pass or round began, and whether it has met no change since.
    pass_start: Timestamp,
    is_unchanged: bool,
    entered: HashSet<FileKey>,
    /// Directories that have changed since the start.
    busy: HashSet<FileId>,
    visits: u64,
}

/// A directory on the way down to where the walk is.
struct Frame {
    id: FileId,
    /// Only the deepest few are pinned, so that depth costs no descriptors.
    dir: Option<Arc<Inode>>,
    subdirectories: Vec<Vec<u8>>,
}

impl Walk<'_> {
    fn coverage(self) -> Coverage {
        if self.mounts.values().all(|&answered| answered) {
            Coverage::Everything
        } else {
            Coverage::Volumes(self.volumes)
        }
    }

    /// Runs a pass or a round, and returns whether no directory that it covered has changed since
    /// it began.
    fn run_pass(&mut self, run: impl FnOnce(&mut Self) -> Result<()>) -> Result<bool> {
        self.pass_start = Timestamp::now_coarse();
        self.is_unchanged = true;
        run(self)?;
        Ok(self.is_unchanged)
    }

    /// Visits all that is beneath `top`.
    fn descend(&mut self, top: Arc<Inode>) -> Result<()> {
        let mut stack = vec![self.enter(top)?];
        while let Some(frame) = stack.last_mut() {
            let dir = frame.dir.clone().expect("the deepest frame is pinned");
            let Some(name) = frame.subdirectories.pop() else {
                self.leave(&dir);
                stack.pop();
                if let Some(frame) = stack.last_mut().filter(|frame| frame.dir.is_none()) {
                    frame.dir = Some(self.climb(&dir, &frame.id)?);
                }
                continue;
            };
            let child = self.visit(&dir, Name::new(&name).expect("it was listed"))?;
            if let Some(child) = child.filter(|child| child.is_directory()) {
                stack.push(self.enter(child)?);
                if let Some(shallow) = stack.iter_mut().rev().nth(PINNED_DEPTH) {
                    shallow.dir = None;
                }
            }
        }
        Ok(())
    }

    /// Visits the entries of the busy directories, and all that is beneath any new one.
    fn revisit_busy(&mut self) -> Result<()> {
        for id in self.busy.clone() {
            let Some(dir) = self.export.find_known(&id) else {
                // The directory was deleted, or it has moved and another round may find it.
                self.is_unchanged = false;
                continue;
            };
            self.scan(&dir, |walk, _, subdirectory| {
                if walk.entered.contains(&subdirectory.key) {
                    Ok(())
                } else {
                    walk.descend(subdirectory)
                }
            })?;
            self.leave(&dir);
        }
        Ok(())
    }

    fn enter(&mut self, dir: Arc<Inode>) -> Result<Frame> {
        self.entered.insert(dir.key);
        let mut subdirectories = Vec::new();
        self.scan(&dir, |_, name, _| {
            subdirectories.push(name.as_bytes().to_vec());
            Ok(())
        })?;
        Ok(Frame {
            id: dir.id,
            dir: Some(dir),
            subdirectories,
        })
    }

    fn leave(&mut self, dir: &Inode) {
        let Ok(stat) = fd::stat(dir) else { return };
        let changed_since =
            |time| (time..=Timestamp::now()).contains(&fd::timestamp(stat.stx_ctime));
        self.is_unchanged &= !changed_since(self.pass_start);
        if changed_since(self.start) && self.busy.len() < BUSY_MAX {
            self.busy.insert(dir.id);
        }
    }

    fn climb(&self, from: &Inode, to: &FileId) -> Result<Arc<Inode>> {
        match self.export.open_parent(from) {
            Ok((parent, _)) if parent.id == *to => Ok(parent),
            // `from` has moved, or may not be searched.
            _ => self.export.find_known(to).ok_or(Error::TryLater),
        }
    }

    /// Visits the entries of `dir`, and passes on those that are directories.
    fn scan(
        &mut self,
        dir: &Inode,
        mut on_subdirectory: impl FnMut(&mut Self, Name, Arc<Inode>) -> Result<()>,
    ) -> Result<()> {
        let scanned = fd::scan(dir, 0, |name, _| {
            let visited = self.visit(dir, name).and_then(|child| match child {
                Some(child) if child.is_directory() => on_subdirectory(self, name, child),
                _ => Ok(()),
            });
            visited.map_or_else(ControlFlow::Break, ControlFlow::Continue)
        });
        match scanned {
            Ok(ControlFlow::Break(error)) => Err(error),
            Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => Err(Error::TryLater),
            // Any other error would recur, so the directory is skipped.
            _ => Ok(()),
        }
    }

    fn visit(&mut self, dir: &Inode, name: Name) -> Result<Option<Arc<Inode>>> {
        if self.export.searches.of(self.scope).is_stopped() {
            return Err(Error::TryLater);
        }
        self.visits += 1;
        self.export.index.throttle();
        let found = match self.export.open_child(dir, name, Scope::SameMount) {
            Err(Error::CrossDevice) if self.scope == Scope::AllMounts => self.cross(dir, name),
            found => found,
        };
        match found {
            Ok((child, _)) => {
                self.volumes.insert(child.volume.id);
                self.export.saw(&child, dir, name);
                Ok(Some(child))
            }
            Err(Error::TryLater) => Err(Error::TryLater),
            Err(_) => Ok(None),
        }
    }

    /// Pins the top of the mount at `name`. A mount that hangs gives [`Error::CrossDevice`] for the
    /// rest of the walk, since a volume must be in every pass or in none.
    fn cross(&mut self, dir: &Inode, name: Name) -> Result<Found> {
        let point_digest = volume::mount_point_digest(&dir.id, name.as_bytes());
        let has_hung = self.mounts.get(&point_digest) == Some(&false);
        let answers = !has_hung && self.probes.answers(&self.export.queues, dir, name)?;
        match (self.mounts.insert(point_digest, answers), answers) {
            (_, true) => self.export.open_child(dir, name, Scope::AllMounts),
            (Some(true), false) => Err(Error::TryLater),
            (_, false) => Err(Error::CrossDevice),
        }
    }
}

const PINNED_DEPTH: usize = 8;
/// The directory that is being read, an entry of it, and its parent.
const UNPINNED_DESCRIPTORS: usize = 4;
const PASSES_MAX: u32 = 3;
const ROUNDS_MAX: u32 = 64;
const BUSY_MAX: usize = 1024;

/// The rounds may visit as many entries as the passes did, and at least this many.
const ROUND_VISITS_MIN: u64 = 100_000;
