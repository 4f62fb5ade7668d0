//! Listing a directory by its path.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::{Stream, StreamExt};

use crate::mount::{Cookie, Handle, Listing, ListingEntry, Node};
use crate::{Cause, Client, Error, Metadata, Result};

/// The entries of a directory, in the server's order and without `.` and `..`.
///
/// It is a [`Stream`]: a [`Listing`] whose entries and errors have paths.
#[derive(Debug)]
pub struct ReadDir {
    client: Client,
    path: PathBuf,
    listing: Listing,
    failed_name: Option<OsString>,
}

impl ReadDir {
    pub(super) fn new(client: &Client, dir: Handle, path: &Path) -> Self {
        Self {
            client: client.clone(),
            path: path.into(),
            listing: client.mount().read_dir(dir, Cookie::START),
            failed_name: None,
        }
    }

    /// The next entry, or `None` at the end. After an error the listing goes on if it can.
    pub async fn next(&mut self) -> Option<Result<DirEntry>> {
        StreamExt::next(self).await
    }

    /// See [`Listing::ask_for_acls`].
    pub fn ask_for_acls(&mut self) {
        self.listing.ask_for_acls();
    }

    /// The name of the entry that the last call of [`Self::next`] failed for, if it failed for
    /// just that entry.
    pub fn failed_name(&self) -> Option<&OsStr> {
        self.failed_name.as_deref()
    }

    fn with_path(&mut self, listed: Result<ListingEntry, Cause>) -> Result<DirEntry> {
        self.failed_name = None;
        let entry = listed.map_err(self.client.error_at(&self.path))?;
        let path = self.path.join(&entry.name);
        self.failed_name = entry.node.is_err().then_some(entry.name);
        let node = entry.node.map_err(self.client.error_at(&path))?;
        Ok(DirEntry::new(&self.client, path, node))
    }
}

impl Stream for ReadDir {
    type Item = Result<DirEntry>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let listed = ready!(self.listing.poll_next_unpin(cx));
        Poll::Ready(listed.map(|listed| self.with_path(listed)))
    }
}

/// A file, and the path at which it was found.
#[derive(Clone, Debug)]
pub struct DirEntry {
    pub(super) client: Client,
    pub(super) path: PathBuf,
    pub(super) node: Node,
}

impl DirEntry {
    /// The entry for a file that the client's [`Mount`](crate::mount::Mount) has found at `path`.
    pub fn new(client: &Client, path: impl Into<PathBuf>, node: Node) -> Self {
        Self {
            client: client.clone(),
            path: path.into(),
            node,
        }
    }

    /// The last name of the path. From a listing it is never empty, `.` or `..`, and has no slash
    /// or NUL.
    pub fn name(&self) -> &OsStr {
        self.path.file_name().unwrap_or_default()
    }

    /// The path. From a listing it is the directory's path, joined with the name.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The attributes when the file was found. Those of a symlink are its own.
    pub fn metadata(&self) -> &Metadata {
        &self.node.metadata
    }

    /// The file's handle and attributes.
    pub fn node(&self) -> &Node {
        &self.node
    }

    /// The client for the export that holds the file.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// The target, if the file is a symlink.
    pub async fn read_link(&self) -> Result<PathBuf> {
        let target = self.client.mount().read_link(self.node.handle).await;
        target.map_err(|cause| self.error(cause))
    }

    /// Lists the file, if it is a directory, without resolving its path again.
    pub fn read_dir(&self) -> ReadDir {
        ReadDir::new(&self.client, self.node.handle, &self.path)
    }

    /// An error that names this file's URL.
    pub fn error(&self, cause: Cause) -> Error {
        self.client.error_at(&self.path)(cause)
    }
}
