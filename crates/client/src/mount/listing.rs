//! Listing a directory.
//!
//! Each READDIR and LOOKUP runs as a task. A caller may stop polling a stream at any time, and a
//! call that nobody polled would go on holding its slot in an NFSv4 session.

use std::collections::{HashSet, VecDeque};
use std::ffi::OsString;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::{FutureExt, Stream, StreamExt};

use super::Mount;
use crate::cookie::{Cookie, ListingCursor, Page, RawEntry};
use crate::model::{Handle, Node};
use crate::task::Task;
use crate::{Cause, Version, path};

/// The entries of a directory, in the server's order and without `.` and `..`.
///
/// It is a [`Stream`], which holds one reply's worth of entries at a time. After an error it goes
/// on if it can.
///
/// If the directory changes meanwhile, each name that was there throughout still comes once. A
/// server whose cookies do not outlast a change makes the listing start again and skip what it has
/// returned, which takes up to 9 MiB. With such a server, a change is an
/// [error](Cause::is_bad_cookie) after the first 900,000 names, and in a listing that was resumed.
pub struct Listing {
    mount: Mount,
    dir: Handle,
    /// Where the next page starts; `None` after the last.
    cursor: Option<ListingCursor>,
    /// The READDIR that is under way, which returns the cursor after it.
    reading: Option<Task<(ListingCursor, Result<Page, Cause>)>>,
    history: History,
    /// The lookups under way for entries that came without handle or attributes.
    lookups: VecDeque<Task<ListingEntry>>,
    /// The entries of the present page that follow those of `lookups`.
    rest: VecDeque<RawEntry>,
}

/// A name in a directory, its file, and the position after it.
#[derive(Debug)]
#[non_exhaustive]
pub struct ListingEntry {
    /// The name: never empty, `.` or `..`, and without a slash or NUL.
    pub name: OsString,
    /// The file, or why it could not be looked up, as in a directory that may be read but not
    /// searched.
    pub node: Result<Node, Cause>,
    /// A listing from this cookie starts with the next entry.
    pub cookie: Cookie,
}

impl Mount {
    /// Lists `dir` from [`Cookie::START`], or from after the entry that had this cookie.
    ///
    /// No call is made until the listing is polled.
    pub fn read_dir(&self, dir: Handle, from: Cookie) -> Listing {
        // The verifier must be zero with the first cookie (RFC 8881 §18.23.3).
        let is_resumed = from.value != Cookie::START.value;
        let from = if is_resumed { from } else { Cookie::START };
        Listing {
            mount: self.clone(),
            dir,
            cursor: Some(ListingCursor::new(from)),
            reading: None,
            history: History {
                is_incomplete: is_resumed,
                ..History::default()
            },
            lookups: VecDeque::new(),
            rest: VecDeque::new(),
        }
    }
}

impl Listing {
    /// The next entry, or `None` at the end. Dropping the future loses no entry.
    pub async fn next(&mut self) -> Option<Result<ListingEntry, Cause>> {
        StreamExt::next(self).await
    }

    /// Has the listing set [`Node::has_plain_acl`] where that takes no further call, as in NFSv4.
    pub fn ask_for_acls(&mut self) {
        if let Some(cursor) = &mut self.cursor {
            cursor.wants_acls = self.mount.version() != Version::V3;
        }
    }

    /// Whether a READDIR is under way. A listing sends one when it is polled after the last entry of
    /// a reply, so a caller that caches attributes can tell how old they are.
    pub fn is_reading_page(&self) -> bool {
        self.reading.is_some()
    }

    /// Starts to look up the next entries, as far as they need it.
    fn start_lookups(&mut self) {
        let needs_lookup = |entry: &mut RawEntry| entry.node.is_none() && is_valid(entry);
        while self.lookups.len() < LOOKUPS_MAX
            && let Some(RawEntry { name, cookie, .. }) = self.rest.pop_front_if(needs_lookup)
        {
            let mount = self.mount.clone();
            let dir = self.dir;
            self.lookups.push_back(Task::spawn(async move {
                let node = mount.lookup(dir, &name).await;
                ListingEntry { name, node, cookie }
            }));
        }
    }

    /// Reads the page at `cursor` into `rest`, or else changes the cursor for another try.
    fn poll_page(
        &mut self,
        mut cursor: ListingCursor,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Cause>> {
        let reading = self.reading.get_or_insert_with(|| {
            let mount = self.mount.clone();
            let dir = self.dir;
            Task::spawn(async move {
                let page = either!(mount, mount => mount.read_dir(dir, &mut cursor).await);
                (cursor, page)
            })
        });
        let (mut cursor, page) = ready!(reading.poll_unpin(cx));
        self.reading = None;
        self.cursor = (page.is_ok() && !cursor.is_at_end()).then_some(cursor);
        match page {
            Ok(mut page) => {
                self.history.keep_new(&mut page, &cursor);
                page.retain(|entry| !path::is_dot(entry.name.as_bytes()));
                self.rest = page.into();
            }
            Err(cause) if cause.is_bad_cookie() && self.history.allows_restart() => {
                self.cursor = Some(cursor.rewound());
            }
            // An ACL may be too long for a page, or unreadable.
            Err(cause) if cursor.wants_acls && !cause.is_lasting() => {
                cursor.wants_acls = false;
                self.cursor = Some(cursor);
            }
            Err(cause) => return Poll::Ready(Err(cause)),
        }
        Poll::Ready(Ok(()))
    }
}

impl Stream for Listing {
    type Item = Result<ListingEntry, Cause>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        loop {
            self.start_lookups();
            if let Some(lookup) = self.lookups.front_mut() {
                let entry = ready!(lookup.poll_unpin(cx));
                self.lookups.pop_front();
                let was_removed = |cause: &Cause| cause.kind() == ErrorKind::NotFound;
                if !entry.node.as_ref().is_err_and(was_removed) {
                    return Poll::Ready(Some(Ok(entry)));
                }
            } else if let Some(entry) = self.rest.pop_front() {
                return Poll::Ready(Some(match entry.node {
                    Some(node) if is_valid(&entry) => Ok(ListingEntry {
                        name: entry.name,
                        node: Ok(node),
                        cookie: entry.cookie,
                    }),
                    _ => Err(Cause::BadName(entry.name)),
                }));
            } else if let Some(cursor) = self.cursor {
                ready!(self.poll_page(cursor, cx))?;
            } else {
                return Poll::Ready(None);
            }
        }
    }
}

impl fmt::Debug for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listing")
            .field("dir", &self.dir)
            .finish_non_exhaustive()
    }
}

/// Every name from a server passes this check, so none can lead out of its directory.
fn is_valid(entry: &RawEntry) -> bool {
    let name = entry.name.as_bytes();
    !name.is_empty() && !name.contains(&b'/') && !name.contains(&0)
}

/// The names that a listing has returned, so that it can start again when the server refuses its
/// cookie.
///
/// A server that may refuse a cookie sends a cookie verifier (RFC 1813 §3.3.16). For any other
/// server, nothing is kept.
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
    /// Drops from `page` the names that were returned before. `cursor` is the position after it.
    fn keep_new(&mut self, page: &mut Page, cursor: &ListingCursor) {
        if self.has_restarted {
            page.retain(|entry| !self.seen.contains(&self.hasher.hash_one(&entry.name)));
        }
        if !page.is_empty() {
            self.restarts = 0;
        }
        let may_be_refused = cursor.cookie.verifier != [0; 8] && !cursor.is_at_end();
        self.is_incomplete |= !may_be_refused || self.seen.len() + page.len() > NAMES_KEPT_MAX;
        if !self.is_incomplete {
            let hashes = page.iter().map(|entry| self.hasher.hash_one(&entry.name));
            self.seen.extend(hashes);
        }
    }

    fn allows_restart(&mut self) -> bool {
        self.has_restarted = true;
        self.restarts += 1;
        !self.is_incomplete && self.restarts <= RESTARTS_MAX
    }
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
        let cookie = Cookie {
            value: 1,
            verifier: [1; 8],
        };
        let list = |history: &mut History, first: usize| {
            let entries = (first..first + 10_000).map(|number| RawEntry {
                name: number.to_string().into(),
                cookie,
                node: None,
            });
            let mut page = entries.collect();
            history.keep_new(&mut page, &ListingCursor::new(cookie));
            page.len()
        };
        let mut history = History::default();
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
