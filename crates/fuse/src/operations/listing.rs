//! Listing a directory, with the attributes of its files.
//!
//! Each listing is read from the server, so it shows what other clients have done. The kernel's
//! offset of an entry is its position in the listing, where `.` and `..` come first. An open
//! directory keeps the server's cookie for each position, so that seekdir(3) can go back to it.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::sync::Arc;

use flitfs_client::Cause;
use flitfs_client::mount::{AccessMask, Cookie, Handle, Listing, ListingEntry};
use fuser::{FileHandle, FileType, INodeNo};
use futures_util::FutureExt;
use tracing::warn;

use super::{Caller, Entry, FileSystem};
use crate::moment::Moment;
use crate::{Result, convert};

pub(super) struct OpenDirectory {
    caller: Caller,
    id: INodeNo,
    handle: Handle,
    cursor: Arc<tokio::sync::Mutex<Cursor>>,
}

/// The entries of a directory that are at hand for one request.
pub(crate) struct Page {
    dir: Arc<OpenDirectory>,
    cursor: tokio::sync::OwnedMutexGuard<Cursor>,
    offset: u64,
}

/// What the kernel is told of one name.
pub(crate) enum ListedEntry {
    /// As for a lookup.
    WithAttributes(Entry),
    /// Only the inode number and the type.
    Bare(INodeNo, FileType),
}

#[derive(Default)]
struct Cursor {
    listing: Option<Listing>,
    /// When the listing's next page was asked for, or a little before.
    asked_at: Moment,
    is_at_end: bool,
    /// The cookie after each entry so far, and the latest verifier.
    cookies: Vec<u64>,
    verifier: [u8; 8],
    /// The last of those entries. The kernel may ask again for some that it has been given.
    entries: VecDeque<(ListingEntry, Moment)>,
}

impl FileSystem {
    pub(crate) async fn opendir(
        self: Arc<Self>,
        caller: Caller,
        id: INodeNo,
    ) -> Result<FileHandle> {
        // This call also finds out whether another client has replaced the directory. The kernel
        // looks a stale name up again for an open, but not for a listing.
        self.require(&caller, id, AccessMask::READ).await?;
        Ok(self.directories.insert(OpenDirectory {
            caller,
            id,
            handle: self.handle(id)?,
            cursor: Arc::default(),
        }))
    }

    pub(crate) fn releasedir(&self, fh: FileHandle) {
        self.directories.remove(fh);
    }

    /// Gets the entries from `offset` on ready for [`Self::list`].
    pub(crate) async fn readdirplus(self: Arc<Self>, fh: FileHandle, offset: u64) -> Result<Page> {
        let dir = self.directories.get(fh)?;
        let mut cursor = dir.cursor.clone().lock_owned().await;
        if offset == 0 {
            *cursor = Cursor::default();
            self.silly_removals.wait().await;
        }
        cursor
            .seek(&dir, offset.saturating_sub(DOTS) as usize)
            .await?;
        if cursor.is_at_end && cursor.entries.is_empty() {
            self.listed.note_listing(dir.id, cursor.cookies.len());
        }
        Ok(Page {
            dir,
            cursor,
            offset,
        })
    }

    /// Gives `add` each entry with the offset of the next, until `add` says that one did not fit.
    pub(crate) fn list(&self, page: Page, mut add: impl FnMut(u64, &OsStr, &ListedEntry) -> bool) {
        let Page {
            dir,
            cursor,
            offset,
        } = page;
        let dots = (1..).zip([".", ".."].into_iter().zip(self.dots(dir.id)));
        for (next, (name, number)) in dots.skip(offset as usize) {
            if !add(
                next,
                name.as_ref(),
                &ListedEntry::Bare(number, FileType::Directory),
            ) {
                return;
            }
        }
        for (next, (entry, asked_at)) in (offset.max(DOTS) + 1..).zip(&cursor.entries) {
            let listed = self.listed_entry(&dir, entry, *asked_at);
            let fits = add(next, &entry.name, &listed);
            match listed {
                ListedEntry::WithAttributes(entry) if fits => self.note_listed(entry.attr.attr.ino),
                ListedEntry::WithAttributes(entry) => self.forget(entry.attr.attr.ino, 1),
                ListedEntry::Bare(..) => {}
            }
            if !fits {
                return;
            }
        }
    }

    /// The inode numbers of a directory and of its parent.
    fn dots(&self, dir: INodeNo) -> [INodeNo; 2] {
        let mut inodes = self.inodes.lock();
        let parent = inodes
            .get(dir)
            .ok()
            .and_then(|it| Some(it.location.as_ref()?.parent));
        [dir, parent.unwrap_or(dir)].map(|id| inodes.number_of(id))
    }

    fn listed_entry(
        &self,
        dir: &OpenDirectory,
        entry: &ListingEntry,
        asked_at: Moment,
    ) -> ListedEntry {
        // A directory that may be read but not searched shows only names.
        let Ok(node) = &entry.node else {
            return ListedEntry::Bare(UNKNOWN_NUMBER, FileType::RegularFile);
        };
        let (number, is_outdated) = {
            let inodes = self.inodes.lock();
            let has_changed = |id| inodes.has_changed_since(id, asked_at);
            let is_outdated = has_changed(dir.id) || inodes.find(node).is_some_and(has_changed);
            (INodeNo(inodes.number(&node.metadata)), is_outdated)
        };
        let bare = ListedEntry::Bare(number, convert::file_type(node.metadata.file_type));
        if is_outdated || self.time_left(asked_at).is_zero() {
            return bare;
        }
        self.cache_name(&dir.caller, dir.id, &entry.name, *node, asked_at);
        match self.entry(dir.id, &entry.name, node, asked_at) {
            Ok(entry) if entry.attr.attr.ino == number => ListedEntry::WithAttributes(entry),
            // The listing would show a displaced file's node ID as its number.
            Ok(entry) => {
                self.forget(entry.attr.attr.ino, 1);
                bare
            }
            Err(_) => bare,
        }
    }
}

impl Cursor {
    /// Makes the entry at `index` the front of `entries`, which is left empty if there is none.
    async fn seek(&mut self, dir: &OpenDirectory, index: usize) -> Result<()> {
        if index < self.cookies.len() - self.entries.len() {
            self.cookies.truncate(index);
            self.entries.clear();
            self.listing = None;
            self.is_at_end = false;
        }
        loop {
            let passed = self
                .entries
                .len()
                .saturating_sub(self.cookies.len().saturating_sub(index));
            self.entries.drain(..passed);
            if !self.entries.is_empty() || self.is_at_end {
                return Ok(());
            }
            self.read_page(dir).await?;
        }
    }

    /// Waits for the next entry, takes all that came with it, and so starts the READDIR after that.
    async fn read_page(&mut self, dir: &OpenDirectory) -> Result<()> {
        let listing = self.listing.get_or_insert_with(|| {
            self.asked_at = Moment::now();
            let cookie = Cookie {
                value: self.cookies.last().copied().unwrap_or(Cookie::START.value),
                verifier: self.verifier,
            };
            dir.caller.mount.read_dir(dir.handle, cookie)
        });
        let mut next = listing.next().await;
        let asked_at = self.asked_at;
        loop {
            match next {
                Some(Ok(entry)) if entry.name.len() <= convert::NAME_BYTES_MAX as usize => {
                    self.cookies.push(entry.cookie.value);
                    self.verifier = entry.cookie.verifier;
                    self.entries.push_back((entry, asked_at));
                }
                Some(Ok(entry)) => warn!("{}; it is left out", Cause::BadName(entry.name)),
                Some(Err(cause @ Cause::BadName(_))) => warn!("{cause}; it is left out"),
                // The next request goes on from the last cookie, and meets the error if it lasts.
                Some(Err(cause)) => {
                    self.listing = None;
                    return if self.entries.is_empty() {
                        Err(cause)
                    } else {
                        Ok(())
                    };
                }
                None => {
                    self.is_at_end = true;
                    return Ok(());
                }
            }
            if self.entries.len() == BUFFERED_ENTRIES_MAX {
                return Ok(());
            }
            let now = Moment::now();
            let Some(ready) = listing.next().now_or_never() else {
                // The listing has just sent a READDIR, unless it is waiting for lookups.
                if listing.is_reading_page() {
                    self.asked_at = now;
                }
                return Ok(());
            };
            next = ready;
        }
    }
}

/// The entries `.` and `..`.
const DOTS: u64 = 2;
const UNKNOWN_NUMBER: INodeNo = INodeNo(u32::MAX as u64);
const BUFFERED_ENTRIES_MAX: usize = 4096;
