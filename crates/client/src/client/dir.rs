//! Listing a directory.

use std::collections::{HashSet, VecDeque};
use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, RandomState};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::model::{Handle, ListingCursor, Node, Page};
use crate::task::Tasks;
use crate::{Cause, Client, Metadata, Result, path};

/// The entries of a directory, in the server's order and without `.` and `..`.
///
/// It holds one reply's worth of them at a time. If the directory changes meanwhile, each name that
/// was there throughout still comes once. For a server whose positions do not outlast a change,
/// that takes up to 9 MiB, and a change after the first 900,000 names is an error.
pub struct ReadDir {
    client: Client,
    dir: Handle,
    path: PathBuf,
    /// Where the next page starts; `None` after the last.
    cursor: Option<ListingCursor>,
    history: History,
    ready: VecDeque<Result<DirEntry>>,
    /// Names that came without handle or attributes, and the lookups under way for such names.
    bare: Vec<PathBuf>,
    lookups: Tasks<Result<DirEntry>>,
}

impl ReadDir {
    pub(crate) fn new(client: &Client, dir: Handle, path: &Path) -> Self {
        Self {
            client: client.clone(),
            dir,
            path: path.into(),
            cursor: Some(ListingCursor::default()),
            history: History::default(),
            ready: VecDeque::new(),
            bare: Vec::new(),
            lookups: Tasks::new(),
        }
    }

    /// The next entry, or `None` at the end. After an error the listing goes on if it can.
    pub async fn next(&mut self) -> Option<Result<DirEntry>> {
        loop {
            if let Some(entry) = self.ready.pop_front() {
                return Some(entry);
            }
            match self.next_lookup().await {
                // It was removed after it was listed.
                Some(Err(error)) if error.kind() == ErrorKind::NotFound => continue,
                Some(entry) => return Some(entry),
                None => {}
            }
            let mut cursor = self.cursor?;
            let page = self.client.mount().read_dir(self.dir, &mut cursor).await;
            self.cursor = (page.is_ok() && !cursor.is_at_end()).then_some(cursor);
            match page {
                Ok(mut page) => {
                    self.history.keep_new(&mut page, &cursor);
                    page.into_iter().for_each(|listed| self.accept(listed));
                }
                Err(cause) if cause.is_bad_cookie() && self.history.allows_restart() => {
                    self.cursor = Some(cursor.rewound());
                }
                // An ACL may be too long for a page, or not ours to read.
                Err(cause) if cursor.wants_acls && !cause.is_lasting() => {
                    cursor.wants_acls = false;
                    self.cursor = Some(cursor);
                }
                Err(cause) => return Some(Err(self.client.error_at(&self.path)(cause))),
            }
        }
    }

    /// Has the listing bring ACLs, where that takes no further call.
    pub(crate) fn ask_for_acls(&mut self) {
        if let Some(cursor) = &mut self.cursor {
            cursor.wants_acls = self.client.mount().lists_acls();
        }
    }

    pub(crate) fn handle(&self) -> Handle {
        self.dir
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// Every name from a server passes here, so none can lead out of its directory.
    fn accept(&mut self, (name, node): (OsString, Option<Node>)) {
        let bytes = name.as_bytes();
        if path::is_dot(bytes) {
            return;
        }
        if bytes.is_empty() || bytes.contains(&b'/') || bytes.contains(&0) {
            let error = self.client.error_at(&self.path)(Cause::BadName(name));
            return self.ready.push_back(Err(error));
        }
        let (client, path) = (self.client.clone(), self.path.join(name));
        match node {
            Some(node) => self.ready.push_back(Ok(DirEntry { client, path, node })),
            None => self.bare.push(path),
        }
    }

    async fn next_lookup(&mut self) -> Option<Result<DirEntry>> {
        while !self.bare.is_empty() {
            if let Some(entry) = self.lookups.reap(LOOKUPS_MAX).await {
                return Some(entry);
            }
            let (client, dir, path) = (self.client.clone(), self.dir, self.bare.pop()?);
            self.lookups.spawn(async move {
                let node = client.mount().lookup(dir, name_of(&path)).await;
                let node = node.map_err(client.error_at(&path))?;
                Ok(DirEntry { client, path, node })
            });
        }
        self.lookups.next().await
    }
}

/// What a listing has returned, so that it can start again when the server refuses its cookie.
///
/// A server that may do so sends a cookie verifier (RFC 1813 §3.3.16). For any other, nothing is kept.
#[derive(Default)]
struct History {
    hasher: RandomState,
    /// The hashes of the names.
    seen: HashSet<u64>,
    /// Whether a page is missing from `seen`.
    is_incomplete: bool,
    has_restarted: bool,
    /// The restarts since the last new name.
    restarts: u32,
}

impl History {
    /// Takes the names that were returned before out of `page`, which has led to `cursor`.
    fn keep_new(&mut self, page: &mut Page, cursor: &ListingCursor) {
        if self.has_restarted {
            page.retain(|(name, _)| !self.seen.contains(&self.hasher.hash_one(name)));
        }
        if !page.is_empty() {
            self.restarts = 0;
        }
        let may_be_refused = cursor.verifier != [0; 8] && !cursor.is_at_end();
        self.is_incomplete |= !may_be_refused || self.seen.len() + page.len() > NAMES_KEPT_MAX;
        if !self.is_incomplete {
            let hashes = page.iter().map(|(name, _)| self.hasher.hash_one(name));
            self.seen.extend(hashes);
        }
    }

    fn allows_restart(&mut self) -> bool {
        self.has_restarted = true;
        self.restarts += 1;
        !self.is_incomplete && self.restarts <= RESTARTS_MAX
    }
}

/// A name in a directory, and its file.
#[derive(Clone, Debug)]
pub struct DirEntry {
    pub(crate) client: Client,
    pub(crate) path: PathBuf,
    pub(crate) node: Node,
}

impl DirEntry {
    /// The name: never empty, `.` or `..`, and without a slash or NUL.
    pub fn name(&self) -> &OsStr {
        name_of(&self.path)
    }

    /// The directory's path, joined with the name.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The attributes when it was listed; of a symlink, its own.
    pub fn metadata(&self) -> &Metadata {
        &self.node.metadata
    }

    /// The target, if it is a symlink.
    pub async fn read_link(&self) -> Result<PathBuf> {
        let target = self.client.mount().read_link(self.node.handle).await;
        target.map_err(self.client.error_at(&self.path))
    }
}

fn name_of(path: &Path) -> &OsStr {
    path.file_name().unwrap_or_default()
}

const LOOKUPS_MAX: usize = 32;
/// A directory may change too often for a listing to get back to where it was.
const RESTARTS_MAX: u32 = 16;
/// Some servers send a verifier with every listing. This many hashes fit a table of 9 MiB.
const NAMES_KEPT_MAX: usize = 900_000;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_history_of_a_huge_directory_is_bounded_and_repeats_no_name() {
        let (mut history, mut cursor) = (History::default(), ListingCursor::default());
        cursor.verifier = [1; 8];
        let list = |history: &mut History, first: usize| {
            let names = (first..first + 10_000).map(|n| (n.to_string().into(), None));
            let mut page = names.collect();
            history.keep_new(&mut page, &cursor);
            page.len()
        };
        list(&mut history, 0);
        assert!(history.allows_restart());
        for first in (10_000..=NAMES_KEPT_MAX).step_by(10_000) {
            assert_eq!(list(&mut history, first), 10_000);
        }
        assert_eq!(list(&mut history, 0), 0);
        assert!(history.seen.capacity() < 1 << 20);
        assert!(!history.allows_restart());
    }
}
