//! The exports that are in force. A reload makes a new table.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use flitfs_fs::{self as fs, Timestamp};

use super::handle::{ExportTag, HandleSigner};
use super::instance::{BackendInstance, ResolvedPath};
use super::tree::ExportTree;
use crate::policy::{Advice, Exclusion, Rule};

/// All the exports of a server, with what is derived from their paths. Other types refer to an
/// export by its position in [`Self::exports`].
#[derive(Clone)]
pub(crate) struct ExportTable {
    /// The exports, sorted by tag.
    pub(crate) exports: Vec<ServedExport>,
    /// The directories that were meant to be exports, but are left out for some or all clients.
    pub(crate) exclusions: Vec<Exclusion>,
    /// The errors of the exports file that concern none of those.
    pub(crate) errors: Vec<String>,
    /// The paths that `mountpoint` options name. Each had a mount when the table was planned.
    pub(crate) mount_points: HashSet<PathBuf>,
    /// Whether a host without any export may run `showmount`.
    pub(crate) lists_exports_to_all: bool,
    pub(crate) advice: &'static Advice,
    pub(super) tree: ExportTree,
    /// The positions of the exports that have `fsid=0` for some client, sorted by path.
    pub(super) roots: Vec<usize>,
    /// For each export, where other exports lie inside it.
    pub(super) inner_exports: Vec<InnerExports>,
    /// The positions of the nested exports whose path from an outer export could not be resolved.
    /// The outer export cannot tell where their options begin to apply, so it keeps its clients out
    /// of them.
    pub(super) unresolved: Vec<usize>,
    /// The tags of all exports that the server has had, and of the pseudo file system.
    pub(super) known_tags: HashSet<ExportTag>,
    /// The tags of the exports that are [reopening](Self::reopening).
    reopening: Vec<ExportTag>,
    /// Signs the handles of the pseudo file system.
    pub(super) pseudo_signer: Arc<HandleSigner>,
    /// When the pseudo file system last changed.
    pub(super) pseudo_mtime: Timestamp,
}

/// One export in a table.
#[derive(Clone)]
pub(crate) struct ServedExport {
    /// The canonical path, then others that lead there through symlinks.
    pub(crate) paths: Vec<PathBuf>,
    /// Whether the canonical path is the export's path on this machine, which symlinks use.
    pub(crate) has_real_path: bool,
    /// The rules that name its clients, in the order in which they are tried.
    pub(crate) rules: Vec<Rule>,
    pub(crate) instance: Arc<BackendInstance>,
}

/// The export at `path` cannot be put in a table, because its tag equals that of `other`.
#[derive(Debug, thiserror::Error)]
#[error("its handles look like those of {other:?}; give it a new key")]
pub(crate) struct TableError {
    pub(crate) path: PathBuf,
    other: PathBuf,
}

/// Where other exports lie inside one.
#[derive(Clone, Default)]
pub(super) struct InnerExports {
    /// The outer export's directories that lead to inner ones, with their numbers in the tree.
    pub(super) ancestors: HashMap<fs::FileId, u64>,
    /// The outer export's [mounts](fs::FileSystem::mount) that are exports themselves, with their
    /// positions.
    pub(super) mounts: HashMap<u64, usize>,
}

/// An export that lies inside another, by one of its paths.
pub(crate) struct NestedExport {
    /// The position of the outer export.
    pub(crate) outer: usize,
    inner: usize,
    /// The inner export's path, relative to the top of the outer one.
    pub(crate) path: PathBuf,
}

impl ExportTable {
    /// Makes a table of `exports`.
    ///
    /// Each [nested](Self::nested) export must then be passed to [`Self::set_resolved_path`].
    pub(crate) fn new(
        mut exports: Vec<ServedExport>,
        key: [u8; 16],
        advice: &'static Advice,
    ) -> Result<Self, TableError> {
        exports.sort_by_key(ServedExport::tag);
        let pseudo_signer =
            HandleSigner::new(key, &fs::FileId::new(PSEUDO_ROOT).expect("it is short"));
        let mut owners = HashMap::from([(pseudo_signer.tag(), Path::new("/"))]);
        for export in &exports {
            if let Some(other) = owners.insert(export.tag(), &export.paths[0]) {
                let path = export.paths[0].clone();
                let other = other.to_owned();
                return Err(TableError { path, other });
            }
        }
        let known_tags = owners.into_keys().collect();
        let is_root = |rule: &Rule| rule.options.fsid == Some(0);
        let mut roots: Vec<usize> = (0..exports.len()).collect();
        roots.retain(|&position| exports[position].rules.iter().any(is_root));
        roots.sort_by_key(|&position| &exports[position].paths[0]);
        Ok(Self {
            tree: ExportTree::new(exports.iter().map(|export| &export.paths[..])),
            roots,
            inner_exports: vec![InnerExports::default(); exports.len()],
            exports,
            exclusions: Vec::new(),
            errors: Vec::new(),
            mount_points: HashSet::new(),
            lists_exports_to_all: false,
            advice,
            unresolved: Vec::new(),
            known_tags,
            reopening: Vec::new(),
            pseudo_signer: Arc::new(pseudo_signer),
            pseudo_mtime: Timestamp::now(),
        })
    }

    /// A table without exports, for which no handle is valid.
    pub(crate) fn empty(advice: &'static Advice) -> Self {
        Self::new(Vec::new(), [0; 16], advice).expect("only an export can fail")
    }

    /// Remembers the tags of the table that this one replaces, so that a handle of a withdrawn
    /// export is known to be stale.
    pub(crate) fn inherit_tags(&mut self, earlier: &Self) {
        self.known_tags.extend(&earlier.known_tags);
    }

    /// Lists every pair of an export and an export around it.
    pub(crate) fn nested(&self) -> Vec<NestedExport> {
        let mut nested = Vec::new();
        for (inner, export) in self.exports.iter().enumerate() {
            for path in &export.paths {
                nested.extend(path.ancestors().skip(1).filter_map(|above| {
                    let outer = self.tree.find(above)?.export?;
                    let path = path.strip_prefix(&self.exports[outer].paths[0]).ok()?;
                    let path = path.to_owned();
                    Some(NestedExport { outer, inner, path })
                }));
            }
        }
        nested
    }

    /// Records how the outer export reaches a nested one, or with `None` that this is not known.
    pub(crate) fn set_resolved_path(
        &mut self,
        nested: &NestedExport,
        resolved: Option<&ResolvedPath>,
    ) {
        let Some(resolved) = resolved else {
            self.unresolved.push(nested.inner);
            return;
        };
        let inner = &mut self.inner_exports[nested.outer];
        let mut dir = self.exports[nested.outer].paths[0].clone();
        for (&id, name) in resolved.dirs.iter().zip(&nested.path) {
            inner.ancestors.insert(id, ExportTree::number(&dir));
            dir.push(name);
        }
        inner
            .mounts
            .extend(resolved.mount.map(|mount| (mount, nested.inner)));
    }

    /// A copy of the table without the back ends of the exports at `paths`, so that those can be
    /// closed and opened again without any handle going stale. Calls on them wait for the next
    /// table.
    pub(crate) fn reopening(&self, paths: &[&Path]) -> Self {
        let mut table = self.clone();
        for export in &mut table.exports {
            if paths.contains(&&*export.paths[0]) {
                export.instance = Arc::new(export.instance.placeholder());
                table.reopening.push(export.tag());
            }
        }
        table
    }

    /// Whether the export with `tag`, or with `None` any export, is [reopening](Self::reopening).
    pub(crate) fn is_reopening(&self, tag: Option<ExportTag>) -> bool {
        let mut tags = self.reopening.iter();
        tags.any(|&other| tag.is_none_or(|tag| tag == other))
    }

    pub(crate) fn position(&self, tag: ExportTag) -> Option<usize> {
        self.exports
            .binary_search_by_key(&tag, ServedExport::tag)
            .ok()
    }

    /// The signer for handles with `tag`. An unknown tag gets that of the pseudo file system, for
    /// which the handle then fails its MAC check.
    pub(super) fn signer(&self, tag: ExportTag) -> &HandleSigner {
        let of_export = |position: usize| &self.exports[position].instance.signer;
        self.position(tag).map_or(&self.pseudo_signer, of_export)
    }
}

impl ServedExport {
    pub(crate) fn tag(&self) -> ExportTag {
        self.instance.signer.tag()
    }
}

/// Takes the place of a top directory's id when handles of the pseudo file system are signed.
const PSEUDO_ROOT: &[u8] = b"pseudo file system";
