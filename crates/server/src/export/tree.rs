//! The paths of all exports, as one tree. The pseudo file system is a view of it.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use flitfs_fs::Cookie;
use siphasher::sip::SipHasher24;

/// The nodes of the tree, keyed by their [numbers](PathNode::number).
#[derive(Clone)]
pub(super) struct ExportTree(HashMap<u64, PathNode>);

/// An export, or a directory above one.
#[derive(Clone)]
pub(super) struct PathNode {
    /// A hash of the path alone, so that no reload changes it. It is the id, the fileid and the
    /// cookie of a pseudo directory.
    pub(super) number: u64,
    pub(super) path: PathBuf,
    /// The position in the table of the export at this path, if there is one.
    pub(super) export: Option<usize>,
    children: BTreeSet<u64>,
}

impl ExportTree {
    /// Builds the tree from the paths of each export. They must be absolute, and without `.`, `..`
    /// or spare slashes.
    pub(super) fn new<'a>(exports: impl Iterator<Item = &'a [PathBuf]>) -> Self {
        let mut tree = Self(HashMap::new());
        for (position, paths) in exports.enumerate() {
            for path in paths {
                tree.get_or_insert(path).export = Some(position);
                for (child, parent) in path.ancestors().zip(path.ancestors().skip(1)) {
                    tree.get_or_insert(parent)
                        .children
                        .insert(Self::number(child));
                }
            }
        }
        tree
    }

    pub(super) fn number(path: &Path) -> u64 {
        let hash = SipHasher24::new().hash(path.as_os_str().as_bytes());
        (hash >> 1).max(Cookie::MIN.0)
    }

    pub(super) fn get(&self, number: u64) -> Option<&PathNode> {
        self.0.get(&number)
    }

    pub(super) fn find(&self, path: &Path) -> Option<&PathNode> {
        self.get(Self::number(path))
            .filter(|node| node.path == path)
    }

    pub(super) fn child(&self, number: u64, name: &[u8]) -> Option<&PathNode> {
        self.find(&self.get(number)?.path.join(OsStr::from_bytes(name)))
    }

    /// The children of the node `number`, in the order of their own numbers.
    pub(super) fn children(&self, number: u64) -> impl Iterator<Item = &PathNode> {
        let numbers = self.get(number).into_iter().flat_map(|node| &node.children);
        numbers.map(|number| &self.0[number])
    }

    fn get_or_insert(&mut self, path: &Path) -> &mut PathNode {
        let number = Self::number(path);
        self.0.entry(number).or_insert_with(|| PathNode {
            number,
            path: path.to_owned(),
            export: None,
            children: BTreeSet::new(),
        })
    }
}

impl PathNode {
    pub(super) fn name(&self) -> &OsStr {
        self.path.file_name().unwrap_or_default()
    }
}
