//! Listing a directory.

use std::collections::VecDeque;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::model::{Cursor, Handle, Node};
use crate::task::Tasks;
use crate::{Cause, Client, Metadata, Result, path};

/// The entries of a directory, in the server's order and without `.` and `..`.
///
/// It holds one reply's worth of them at a time.
pub struct ReadDir {
    client: Client,
    dir: Handle,
    path: PathBuf,
    /// Where the next page starts; `None` after the last.
    cursor: Option<Cursor>,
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
            cursor: Some(Cursor::default()),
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
                Ok(page) => page.into_iter().for_each(|listed| self.accept(listed)),
                Err(cause) => return Some(Err(self.client.at(&self.path)(cause))),
            }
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
            let error = self.client.at(&self.path)(Cause::BadName(name));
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
                let node = node.map_err(client.at(&path))?;
                Ok(DirEntry { client, path, node })
            });
        }
        self.lookups.next().await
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
        target.map_err(self.client.at(&self.path))
    }
}

fn name_of(path: &Path) -> &OsStr {
    path.file_name().unwrap_or_default()
}

const LOOKUPS_MAX: usize = 32;
