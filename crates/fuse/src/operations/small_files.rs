//! Reading a small file along with its first open, or even before that.
//!
//! A program such as tar opens the files of a directory in the order of its listing. Once it is seen
//! to do so, the next few are read ahead. Each open still asks the server for the attributes, but no
//! longer waits for the server to find the file and read it.

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;
use flitfs_client::Metadata;
use flitfs_client::mount::{AccessMask, OpenFile};
use fuser::INodeNo;
use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::{Caller, FileSystem};
use crate::Result;
use crate::inodes::{Inode, LastSeen, Pages, may_change_unnoticed};

/// The order of the small files in recent listings, and how far a program has followed it.
#[derive(Default)]
pub(super) struct ListingOrder(Mutex<Order>);

#[derive(Default)]
struct Order {
    successors: HashMap<INodeNo, INodeNo>,
    last_listed: Option<INodeNo>,
    /// The file that follows the one that was opened last.
    expected: Option<INodeNo>,
    /// How many opens in a row were of the expected file.
    hits: usize,
    /// The reads of the files from `expected` on.
    reads: VecDeque<(INodeNo, JoinHandle<Option<Contents>>)>,
}

/// All of a file's data, and the attributes that go with it.
pub(super) struct Contents {
    pub(super) data: Bytes,
    pub(super) metadata: Metadata,
}

impl FileSystem {
    /// Takes note that the kernel has been given this file as the next of a listing.
    pub(super) fn note_listed(&self, id: INodeNo) {
        if !self
            .inodes
            .lock()
            .get(id)
            .is_ok_and(|it| is_unread_small_file(it))
        {
            return;
        }
        let mut order = self.listing_order.0.lock();
        if order.successors.len() == SUCCESSORS_MAX {
            order.successors.clear();
        }
        if let Some(previous) = order.last_listed.replace(id) {
            order.successors.insert(previous, id);
        }
    }

    /// The contents of a file as they are now, if it is small, was never open, and has not changed
    /// since it was last seen. This also checks that the caller may read it.
    pub(super) async fn read_small_file(
        &self,
        caller: &Caller,
        id: INodeNo,
        file: &OpenFile,
    ) -> Result<Option<Contents>> {
        let last_seen = match self.inodes.lock().get(id)? {
            inode if is_unread_small_file(inode) => inode.last_seen,
            _ => return Ok(None),
        };
        let Some(read_ahead) = self.follow_order(caller, id) else {
            return read_whole(file, last_seen).await;
        };
        let check = caller
            .mount
            .access_with_metadata(file.handle(), AccessMask::READ);
        let (granted, metadata) = check.await?;
        let contents = read_ahead.await.ok().flatten();
        let contents =
            contents.filter(|it| it.metadata.change == metadata.change && !granted.is_empty());
        Ok(contents.map(|it| Contents { metadata, ..it }))
    }

    /// Takes note of an open, and reads further ahead if it was expected. Returns the read of the
    /// file itself, if there is one.
    fn follow_order(&self, caller: &Caller, id: INodeNo) -> Option<JoinHandle<Option<Contents>>> {
        let mut order = self.listing_order.0.lock();
        if order.expected == Some(id) {
            order.hits += 1;
        } else {
            order.hits = 0;
            order.reads.drain(..).for_each(|(_, read)| read.abort());
        }
        order.expected = order.successors.remove(&id);
        let own = order.reads.pop_front().map(|(_, read)| read);
        // Several calls at once are cheaper for both ends than one at a time.
        let window = FILES_AHEAD_MAX.min(order.hits / 2);
        if order.reads.len() > window / 2 {
            return own;
        }
        while order.reads.len() < window
            && let Some(next) = order.first_unread()
            && let Ok(inode) = self.inodes.lock().get(next)
            && is_unread_small_file(inode)
        {
            let file = caller.mount.open_unchecked(inode.handle());
            let last_seen = inode.last_seen;
            let read = tokio::spawn(async move {
                let contents = read_whole(&file, last_seen).await.ok()?;
                contents.filter(|it| !may_change_unnoticed(&it.metadata))
            });
            order.reads.push_back((next, read));
        }
        own
    }
}

impl Order {
    fn first_unread(&self) -> Option<INodeNo> {
        match self.reads.back() {
            Some((last, _)) => self.successors.get(last).copied(),
            None => self.expected,
        }
    }
}

/// A server lets whoever may execute a file read it, so READ is no check unless all may read.
fn is_unread_small_file(inode: &Inode) -> bool {
    let file = &inode.last_seen;
    inode.pages == Pages::Empty
        && file.is_regular()
        && file.size <= SMALL_FILE_BYTES_MAX
        && file.is_readable_by_all()
}

/// Returns `None` if the file has changed. The attributes are from after the read, so the data could
/// then be older than they are.
async fn read_whole(file: &OpenFile, last_seen: LastSeen) -> Result<Option<Contents>> {
    let len = last_seen.size.max(1) as usize;
    let (data, metadata) = file.read_with_metadata(0, len).await?;
    let is_whole = metadata.change == last_seen.change && metadata.size == data.len() as u64;
    Ok(is_whole.then_some(Contents { data, metadata }))
}

const SMALL_FILE_BYTES_MAX: u32 = 256 << 10;
const FILES_AHEAD_MAX: usize = 32;
const SUCCESSORS_MAX: usize = 100_000;
