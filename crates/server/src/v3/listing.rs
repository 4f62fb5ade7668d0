//! READDIR and READDIRPLUS.
//!
//! The back end's cookies stay valid while a directory changes, so the cookie verifier is always
//! zero. Each entry is encoded before it is counted, which makes the byte budget exact.

use std::ops::ControlFlow;

use flitfs_fs::{Cookie, FileSystem};
use flitfs_nfs::v3::{Attributes, Entry, EntryPlus, Handle, Listing, ReadDir, ReadDirPlus, Status};
use flitfs_xdr::{Encode, List, Message, padded};

use super::reply::Reply;
use super::{Handler, convert};
use crate::export::Object;

/// The longest listing, whatever a client asks for.
pub(crate) const BYTES_MAX: u32 = 128 * 1024;

type Listed = Reply<Listing<Message>, Option<Attributes>>;

impl<F: FileSystem> Handler<'_, '_, F> {
    pub(super) fn read_dir(&self, call: ReadDir) -> Listed {
        self.list(
            &call.dir,
            call.cookie,
            Page::new(call.count, 0),
            |_, entry| entry.to_message(),
        )
    }

    pub(super) fn read_dir_plus(&self, call: ReadDirPlus) -> Listed {
        let page = Page::new(call.max_count, call.dir_count);
        self.list(&call.dir, call.cookie, page, |dir, mut entry| {
            // An entry that cannot be looked up is still listed; the client's LOOKUP learns why.
            let found = dir.and_then(|dir| self.actor.lookup(dir, entry.name).ok());
            let attributes = found.map(|found| convert::attributes(&found.attributes));
            entry.fileid = attributes.map_or(entry.fileid, |attributes| attributes.fileid);
            let handle = found.map(|found| self.actor.handle(&found.id));
            EntryPlus {
                entry,
                attributes,
                handle,
            }
            .to_message()
        })
    }

    /// Fills `page`. `encode` is given the directory if the caller may look names up in it.
    fn list(
        &self,
        dir: &Handle,
        after: u64,
        mut page: Page,
        encode: impl Fn(Option<&Object<F>>, Entry) -> Message,
    ) -> Listed {
        self.inspect(dir, |dir, dir_attributes| {
            let searchable = self.actor.open_directory(dir)?.then_some(dir);
            let mut add = |entry: Entry| page.add(entry.name, encode(searchable, entry));
            let dots = DOTS.into_iter().filter(|&(cookie, _)| cookie > after);
            let mut flow = { dots }.try_for_each(|(cookie, name)| {
                let found = searchable.and_then(|dir| self.actor.lookup(dir, name).ok());
                let fileid = found.map_or(dir.attributes.fileid, |found| found.attributes.fileid);
                add(Entry {
                    fileid,
                    name,
                    cookie,
                })
            });
            if flow.is_continue() {
                let after = if after < Cookie::MIN.0 {
                    Cookie::START
                } else {
                    Cookie(after)
                };
                flow = self.actor.read_dir(dir, after, &mut |entry| {
                    add(Entry {
                        fileid: entry.fileid,
                        name: entry.name.as_bytes(),
                        cookie: entry.cookie.0,
                    })
                })?;
            }
            let eof = flow.is_continue();
            if page.entries.is_empty() && (!eof || page.bytes > page.bytes_max) {
                return Err(Status::TOOSMALL.into());
            }
            Ok(Listing {
                dir_attributes,
                verifier: [0; 8],
                entries: List(page.entries),
                eof,
            })
        })
    }
}

/// The entries of one reply, and the room that they have.
struct Page {
    entries: Vec<Message>,
    /// The length of the encoded results.
    bytes: usize,
    bytes_max: usize,
    /// The part of that which READDIR would have taken for the entries.
    dir_bytes: usize,
    dir_bytes_max: usize,
}

impl Page {
    /// A `dir_count` of 0 sets no limit.
    fn new(count: u32, dir_count: u32) -> Self {
        Self {
            entries: Vec::new(),
            bytes: EMPTY_BYTES,
            bytes_max: count.min(BYTES_MAX) as usize,
            dir_bytes: 0,
            dir_bytes_max: if dir_count == 0 {
                usize::MAX
            } else {
                dir_count as usize
            },
        }
    }

    fn add(&mut self, name: &[u8], entry: Message) -> ControlFlow<()> {
        // A word before each entry says that it follows.
        self.bytes += 4 + entry.len();
        self.dir_bytes += ENTRY_BYTES_MIN + padded(name.len());
        // No buffer depends on `dir_count`, so it need not keep the first entry out.
        let is_enough = self.dir_bytes > self.dir_bytes_max && !self.entries.is_empty();
        if self.bytes > self.bytes_max || is_enough {
            return ControlFlow::Break(());
        }
        self.entries.push(entry);
        ControlFlow::Continue(())
    }
}

/// The two entries that the back end leaves out, with their cookies.
const DOTS: [(u64, &[u8]); 2] = [(1, b"."), (2, b"..")];
/// Status, the directory's attributes, verifier, the end of the list and `eof`.
const EMPTY_BYTES: usize = 4 + (4 + Attributes::BYTES) + 8 + 4 + 4;
/// File number, length of the name, and cookie.
const ENTRY_BYTES_MIN: usize = 8 + 4 + 8;
