//! READDIR and READDIRPLUS.
//!
//! The back end's cookies stay valid while a directory changes, so the cookie verifier is always
//! zero. Each entry is encoded before it is counted, which makes the byte budget exact.

use flitfs_fs::{self as fs, Cookie};
use flitfs_nfs::v3::{Attributes, Entry, EntryPlus, Handle, Listing, ReadDir, ReadDirPlus, Status};
use flitfs_xdr::{Encode, List, Message, padded};

use super::reply::{FailureCause, OrFailWith, Reply};
use super::{V3Handler, convert};
use crate::export::{self, Object};
use crate::wire::LISTING_BYTES_MAX;

type Listed = Reply<Listing<Message>, Option<Attributes>>;

impl V3Handler<'_, '_> {
    pub(super) async fn read_dir(&self, call: ReadDir) -> Listed {
        self.list(&call.dir, call.cookie, Page::new(call.count, 0))
            .await
    }

    pub(super) async fn read_dir_plus(&self, call: ReadDirPlus) -> Listed {
        let page = Page {
            is_plus: true,
            ..Page::new(call.max_count, call.dir_count)
        };
        self.list(&call.dir, call.cookie, page).await
    }

    async fn list(&self, dir: &Handle, after: u64, mut page: Page) -> Listed {
        let (dir, dir_attributes) = self.resolve_with_attributes(dir).await?;
        let eof = self.fill(&mut page, &dir, after).await;
        let eof = eof.or_fail_with(dir_attributes)?;
        Ok(Listing {
            dir_attributes,
            verifier: [0; 8],
            entries: List(page.entries),
            eof,
        })
    }

    /// Fills `page` with the entries that follow the cookie `after`, and returns whether it reaches
    /// the end of the directory.
    async fn fill(&self, page: &mut Page, dir: &Object, after: u64) -> Result<bool, FailureCause> {
        let is_searchable = self.request.open_directory(dir).await?;
        for (cookie, name) in DOTS {
            if cookie > after {
                let found = self.request.lookup(dir, name).await;
                let fileid = dir.attributes.fileid;
                self.add(
                    page,
                    Entry {
                        fileid,
                        name,
                        cookie,
                    },
                    found.ok(),
                );
            }
        }

        let after = if after < Cookie::MIN.0 {
            Cookie::START
        } else {
            Cookie(after)
        };
        let wants_attributes = page.is_plus && is_searchable;
        let mut entry_bytes = 4 + ENTRY_BYTES_MIN;
        if wants_attributes {
            let handle = self.request.handle(&dir.id);
            entry_bytes += (4 + Attributes::BYTES) + (8 + padded(handle.as_bytes().len()));
        }
        let room = page.bytes_max.saturating_sub(page.bytes);
        let mut listing = fs::Listing::new(room, entry_bytes, wants_attributes);
        self.request.read_dir(dir, after, &mut listing).await?;
        for listed in listing.iter() {
            if page.is_full {
                break;
            }
            // An entry that cannot be looked up is still listed; the client's LOOKUP learns why.
            // As with Linux nfsd, a mount point is not entered: its file system may hang.
            let mut found = None;
            if wants_attributes && !listed.is_mount_point {
                found = self.request.lookup_listed(dir, &listed).await.ok();
            }
            let entry = Entry {
                fileid: listed.fileid,
                name: listed.name.as_bytes(),
                cookie: listed.cookie.0,
            };
            self.add(page, entry, found);
        }

        let eof = !page.is_full && !listing.is_full();
        if page.entries.is_empty() && (!eof || page.bytes > page.bytes_max) {
            return Err(Status::TOOSMALL.into());
        }
        Ok(eof)
    }

    fn add(&self, page: &mut Page, mut entry: Entry, found: Option<export::Entry>) {
        entry.fileid = found.map_or(entry.fileid, |found| found.attributes.fileid);
        let name = entry.name;
        if page.is_plus {
            let entry = EntryPlus {
                entry,
                attributes: found.map(|found| convert::attributes(&found.attributes)),
                handle: found.map(|found| self.request.handle(&found.id)),
            };
            page.add(name, entry.to_message());
        } else {
            page.add(name, entry.to_message());
        }
    }
}

/// The encoded entries of one reply, and the limits on their size.
struct Page {
    is_plus: bool,
    /// Whether an entry has been left out.
    is_full: bool,
    entries: Vec<Message>,
    /// The length of the encoded results.
    bytes: usize,
    bytes_max: usize,
    /// The bytes of the entries without attributes and handles, which READDIRPLUS's `dircount`
    /// limits.
    dir_bytes: usize,
    dir_bytes_max: usize,
}

impl Page {
    /// A `dir_count` of 0 sets no limit.
    fn new(count: u32, dir_count: u32) -> Self {
        Self {
            is_plus: false,
            is_full: false,
            entries: Vec::new(),
            bytes: EMPTY_BYTES,
            bytes_max: count.min(LISTING_BYTES_MAX) as usize,
            dir_bytes: 0,
            dir_bytes_max: if dir_count == 0 {
                usize::MAX
            } else {
                dir_count as usize
            },
        }
    }

    fn add(&mut self, name: &[u8], entry: Message) {
        // A word before each entry says that it follows.
        self.bytes += 4 + entry.len();
        self.dir_bytes += ENTRY_BYTES_MIN + padded(name.len());
        // The client sizes no buffer by `dir_count`, so the first entry may exceed it.
        let is_enough = self.dir_bytes > self.dir_bytes_max && !self.entries.is_empty();
        self.is_full |= self.bytes > self.bytes_max || is_enough;
        if !self.is_full {
            self.entries.push(entry);
        }
    }
}

/// The two entries that the back end leaves out, with their cookies.
const DOTS: [(u64, &[u8]); 2] = [(1, b"."), (2, b"..")];
/// The size of results without entries: the status, the directory's attributes, the verifier, the
/// end of the list and `eof`.
const EMPTY_BYTES: usize = 4 + (4 + Attributes::BYTES) + 8 + 4 + 4;
/// The size of an entry without its name: the fileid, the length of the name, and the cookie.
const ENTRY_BYTES_MIN: usize = 8 + 4 + 8;
