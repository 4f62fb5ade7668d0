//! The exports that are in force. A reload makes a new table.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use flitfs_fs::{self as fs, Caller, Context, Error, FileSystem, Name, Result, Timestamp};

use super::handle::{Handles, Tag};
use super::tree::Tree;
use crate::builder::random;
use crate::policy::{Exclusion, Rule, Source, User};

pub(crate) struct Table<F> {
    /// In the order of their tags.
    pub(crate) exports: Vec<Export<F>>,
    pub(crate) exclusions: Vec<Exclusion>,
    /// The paths that `mountpoint` options name. Each had a mount when the table was planned.
    pub(crate) mount_points: HashSet<PathBuf>,
    pub(crate) source: Source,
    /// See [`Self::interim`].
    pub(crate) is_interim: bool,
    pub(super) tree: Tree,
    /// The positions of the exports that have `fsid=0` for some client, in the order of their paths.
    pub(super) roots: Vec<usize>,
    /// For each export.
    pub(super) nests: Vec<Nest>,
    /// The handles of the pseudo file system.
    pub(super) pseudo: Handles,
    /// When the pseudo file system last changed.
    pub(super) made: Timestamp,
}

pub(crate) struct Export<F> {
    /// The canonical path, then others that lead there through symlinks.
    pub(crate) paths: Vec<PathBuf>,
    /// In the order in which they are tried.
    pub(crate) rules: Vec<Rule>,
    pub(crate) store: Arc<Store<F>>,
}

/// The part of an export that outlives a reload.
pub(crate) struct Store<F> {
    pub(super) fs: Arc<F>,
    pub(super) handles: Handles,
    /// Differs each time that the back end is opened.
    pub(super) boot: u64,
    /// The owner of every new file, where the back end cannot act as the caller.
    sole_creator: Option<u32>,
    top_fsid: OnceLock<u64>,
}

/// Why one export cannot be put in a table.
#[derive(Debug)]
pub(crate) struct TableError {
    pub(crate) path: PathBuf,
    pub(crate) error: io::Error,
}

/// Where other exports lie inside one.
#[derive(Default)]
pub(super) struct Nest {
    /// Its directories that lead to them, with their numbers in the tree.
    pub(super) ways: HashMap<fs::FileId, u64>,
    /// Its [mounts](FileSystem::mount) that are exports themselves, with their positions.
    pub(super) mounts: HashMap<u64, usize>,
}

impl<F: FileSystem> Table<F> {
    /// This may wait for the disk, if one export lies inside another.
    pub(crate) fn new(
        mut exports: Vec<Export<F>>,
        key: [u8; 16],
        source: Source,
    ) -> Result<Self, TableError> {
        exports.sort_by_key(Export::tag);
        let pseudo = Handles::new(key, &fs::FileId::new(PSEUDO_ROOT).expect("it is short"));
        let mut tags = vec![pseudo.tag()];
        for export in &exports {
            if tags.first() == Some(&export.tag()) || tags.last() == Some(&export.tag()) {
                return Err(export.failed(io::Error::other(
                    "its handles look like another export's; give it a new key",
                )));
            }
            tags.push(export.tag());
        }
        let tree = Tree::new(exports.iter().map(|export| &export.paths[..]));
        let nest = |export: &Export<F>| {
            let (fs, mut nest) = (&*export.store.fs, Nest::default());
            let explored = nest.explore(fs, fs.root(), &tree, Tree::number(&export.paths[0]));
            explored.map_err(|error| export.failed(io::Error::other(error)))?;
            Ok(nest)
        };
        let is_root = |rule: &Rule| rule.options.fsid == Some(0);
        let mut roots: Vec<usize> = (0..exports.len()).collect();
        roots.retain(|&position| exports[position].rules.iter().any(is_root));
        roots.sort_by_key(|&position| &exports[position].paths[0]);
        Ok(Self {
            roots,
            nests: exports
                .iter()
                .map(nest)
                .collect::<Result<_, TableError>>()?,
            exports,
            exclusions: Vec::new(),
            mount_points: HashSet::new(),
            source,
            is_interim: false,
            tree,
            pseudo,
            made: Timestamp::now(),
        })
    }

    /// A table without exports, for which no handle is valid.
    pub(crate) fn empty(source: Source) -> Self {
        Self::new(Vec::new(), [0; 16], source).expect("only an export can fail")
    }

    /// A table that makes calls wait for the next one, so that back ends can be closed and opened
    /// again without any handle going stale.
    pub(crate) fn interim() -> Self {
        Self {
            is_interim: true,
            ..Self::empty(Source::File)
        }
    }

    pub(super) fn position(&self, tag: Tag) -> Option<usize> {
        self.exports.binary_search_by_key(&tag, Export::tag).ok()
    }

    pub(super) fn handles(&self, tag: Tag) -> &Handles {
        let of_export = |position: usize| &self.exports[position].store.handles;
        self.position(tag).map_or(&self.pseudo, of_export)
    }
}

impl<F> Export<F> {
    pub(super) fn tag(&self) -> Tag {
        self.store.handles.tag()
    }

    fn failed(&self, error: io::Error) -> TableError {
        let path = self.paths[0].clone();
        TableError { path, error }
    }
}

impl<F: FileSystem> Store<F> {
    pub(crate) fn new(fs: Arc<F>, key: [u8; 16], acts_as_caller: bool) -> io::Result<Self> {
        Ok(Self {
            handles: Handles::new(key, &fs.root()),
            fs,
            boot: u64::from_ne_bytes(random()?),
            sole_creator: (!acts_as_caller).then(|| User::current().uid),
            top_fsid: OnceLock::new(),
        })
    }

    pub(crate) fn fs(&self) -> &F {
        &self.fs
    }

    /// Whether a file that `uid` creates would be theirs to use.
    pub(super) fn may_create(&self, uid: u32) -> bool {
        self.sole_creator.is_none_or(|it| uid == it || uid == 0)
    }

    /// The file system that holds the top directory.
    pub(super) fn top_fsid(&self, cx: &Context) -> Result<u64> {
        if let Some(&fsid) = self.top_fsid.get() {
            return Ok(fsid);
        }
        let (_, top) = self.fs.resolve(cx, &self.fs.root())?;
        Ok(*self.top_fsid.get_or_init(|| top.fsid))
    }
}

impl Nest {
    /// Follows the tree down from the branch `number`, which is the directory `id` of `fs`.
    fn explore<F: FileSystem>(
        &mut self,
        fs: &F,
        id: fs::FileId,
        tree: &Tree,
        number: u64,
    ) -> Result<()> {
        let (uid, gid, groups) = (0, 0, &[]);
        let cx = Context::new(Caller { uid, gid, groups }, true);
        for branch in tree.children(number) {
            let name = Name::new(branch.name().as_bytes()).map_err(|_| Error::Invalid)?;
            let (dir, _) = fs.resolve(&cx, &id)?;
            let child = match fs.lookup(&cx, &dir, name) {
                Err(Error::NotFound | Error::NotDirectory | Error::AccessDenied) => continue,
                found => found?.id,
            };
            self.ways.insert(id, number);
            let mount = fs.mount(&fs.resolve(&cx, &child)?.0);
            if let Some(export) = branch.export.filter(|_| mount != fs.mount(&dir)) {
                self.mounts.insert(mount, export);
            }
            self.explore(fs, child, tree, branch.number)?;
        }
        Ok(())
    }
}

/// What the handles of the pseudo file system are signed with in place of a top directory's id.
const PSEUDO_ROOT: &[u8] = b"pseudo file system";
