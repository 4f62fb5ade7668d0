//! A regular file that is in use: one that is open, still being written back, or delegated.

mod locks;
mod readahead;
mod table;
mod writeback;

use std::ffi::OsString;
use std::ops::Range;
use std::sync::{Arc, Weak};

use bytes::{Bytes, BytesMut};
use flitfs_client::Metadata;
use flitfs_client::mount::{AccessMask, Credential, Delegation, Handle, Mount, OpenFile};
use fuser::INodeNo;
pub(crate) use locks::Locker;
use locks::Locks;
use parking_lot::Mutex;
pub(crate) use readahead::ReadBudget;
use readahead::Readahead;
pub(crate) use table::Files;
use writeback::Writeback;
pub(crate) use writeback::{Failures, Reserved, WriteBudget};

use crate::Result;
use crate::moment::Moment;

pub(crate) struct File {
    pub(crate) handle: Handle,
    /// Held while the file is being opened, or is losing a name.
    pub(crate) open_lock: tokio::sync::Mutex<()>,
    /// Whoever needs both locks takes this one before that of `writeback`.
    pub(crate) state: Mutex<FileState>,
    pub(crate) writeback: Arc<Writeback>,
    pub(crate) locks: Locks,
}

#[derive(Default)]
pub(crate) struct FileState {
    /// How many of the kernel's open files there are, and how many of those can write.
    pub(crate) opens: usize,
    pub(crate) writers: usize,
    pub(crate) silly_name: Option<SillyName>,
    pub(crate) delegated: Option<Delegated>,
    /// An open that the server has not been told of, and when it was made.
    pub(crate) deferred_open: Option<(Weak<OpenFile>, Moment)>,
    /// The latest attributes and when they were asked for. The size allows for later writes.
    attributes: Option<(Metadata, Moment)>,
    server_opens: Vec<ServerOpen>,
    readahead: Readahead,
}

/// The name under which a file that was removed lives on until it is closed.
pub(crate) struct SillyName {
    /// The mount of the user who removed it.
    pub(crate) mount: Mount,
    pub(crate) dir: Handle,
    pub(crate) dir_id: INodeNo,
    pub(crate) name: OsString,
}

/// A read delegation, with what is needed to open the file under it.
pub(crate) struct Delegated {
    pub(crate) delegation: Delegation,
    pub(crate) user: Option<Credential>,
    pub(crate) granted: AccessMask,
    pub(crate) used_at: Moment,
    /// Keeps the file open on the server, so that a recall leaves nothing to open.
    pub(crate) _open: Arc<OpenFile>,
}

/// One user's opens for reading share an open on the server, and so do those for writing.
struct ServerOpen {
    user: Option<Credential>,
    can_write: bool,
    file: Weak<OpenFile>,
}

/// A file's attributes as this mount knows them.
#[derive(Clone, Copy)]
pub(crate) struct Attributes {
    pub(crate) metadata: Metadata,
    pub(crate) asked_at: Moment,
    /// Whether they show all that this mount has done to the file. If not, only the size does.
    pub(crate) is_complete: bool,
}

impl File {
    fn new(handle: Handle) -> Self {
        Self {
            handle,
            open_lock: tokio::sync::Mutex::default(),
            state: Mutex::default(),
            writeback: Arc::default(),
            locks: Locks::default(),
        }
    }

    /// The open on the server that `user` has for this purpose, or else the one that `make` returns.
    pub(crate) fn server_open(
        &self,
        user: &Option<Credential>,
        can_write: bool,
        make: impl FnOnce() -> OpenFile,
    ) -> Arc<OpenFile> {
        let opens = &mut self.state.lock().server_opens;
        opens.retain(|open| open.file.strong_count() > 0);
        let matches = |open: &&ServerOpen| open.user == *user && open.can_write == can_write;
        if let Some(file) = opens.iter().find(matches).and_then(|it| it.file.upgrade()) {
            return file;
        }
        let file = Arc::new(make());
        opens.push(ServerOpen {
            user: user.clone(),
            can_write,
            file: Arc::downgrade(&file),
        });
        file
    }

    /// The latest attributes, given when this mount last changed the file.
    pub(crate) fn attributes(&self, changed_at: Moment) -> Option<Attributes> {
        let (metadata, asked_at) = self.state.lock().attributes?;
        Some(Attributes {
            metadata,
            asked_at,
            is_complete: changed_at <= asked_at && self.writeback.was_sent_by(asked_at),
        })
    }

    /// Records attributes from the server, and returns them corrected by what is known here.
    pub(crate) fn update(&self, mut new: Attributes) -> Attributes {
        let mut state = self.state.lock();
        new.is_complete &= self.writeback.was_sent_by(new.asked_at);
        if let Some((old, old_asked_at)) = state.attributes {
            if new.asked_at < old_asked_at {
                new.metadata = old;
                return new;
            }
            if !new.is_complete {
                new.metadata.size = old.size;
            }
            if new.metadata.change != old.change {
                state.readahead.clear();
            }
        }
        // To the programs that have the file open, its silly name is no name.
        if state.silly_name.is_some() {
            new.metadata.links = new.metadata.links.saturating_sub(1);
        }
        // A server that has restarted may have lost the writes that made the file longer.
        new.metadata.size = new.metadata.size.max(self.writeback.end());
        state.attributes = Some((new.metadata, new.asked_at));
        new
    }

    pub(crate) fn size(&self) -> u64 {
        self.state.lock().size()
    }

    /// Records that the server has changed the data for us, and that the file reaches to `end`.
    pub(crate) fn note_server_write(&self, end: u64) {
        self.state.lock().note_write(end);
    }

    pub(crate) fn drop_readahead(&self) {
        self.state.lock().readahead.clear();
    }

    /// Writes at `offset`, or at the end of the file if that is `None`.
    pub(crate) fn write(&self, through: &OpenFile, offset: Option<u64>, data: Reserved) {
        let mut state = self.state.lock();
        let offset = offset.unwrap_or(state.size());
        state.note_write(offset + data.len() as u64);
        self.writeback.push(through, offset, data);
    }

    /// Reads `range`, in pieces. Only the end of the file makes the result shorter. Without a
    /// `budget`, nothing is read ahead.
    pub(crate) async fn read(
        &self,
        through: &OpenFile,
        range: Range<u64>,
        budget: Option<&ReadBudget>,
    ) -> Result<Vec<Bytes>> {
        let prefetched = {
            let mut state = self.state.lock();
            let size = state.size();
            let budget = budget.filter(|_| self.writeback.end() == 0);
            budget.and_then(|budget| state.readahead.read(through, range.clone(), size, budget))
        };
        if let Some(prefetched) = prefetched
            && let Some(pieces) = prefetched.data().await
        {
            return Ok(pieces);
        }
        // The log is looked at first. What has left it by then is on the server.
        let written_end = self.writeback.end().clamp(range.start, range.end);
        let written = self.writeback.within(&range);
        let len = (range.end - range.start) as usize;
        let read = through.read(range.start, len).await?;
        let ends = written.iter().map(|(at, data)| at + data.len() as u64);
        let len_min = (ends.fold(written_end, u64::max) - range.start) as usize;
        if written.is_empty() && read.len() >= len_min {
            return Ok(vec![read]);
        }
        let mut merged = BytesMut::from(&read[..]);
        merged.resize(read.len().max(len_min), 0);
        for (offset, data) in written {
            merged[(offset - range.start) as usize..][..data.len()].copy_from_slice(&data);
        }
        Ok(vec![merged.freeze()])
    }

    pub(crate) fn is_delegated(&self) -> bool {
        let delegated = &self.state.lock().delegated;
        delegated.as_ref().is_some_and(|it| it.delegation.is_held())
    }

    /// Gets the file ready for a change that must come after all writes so far.
    pub(crate) async fn prepare_change(&self) {
        self.return_delegation().await;
        self.writeback.commit().await;
    }

    /// Returns any delegation. A change of our own would otherwise have to wait for its recall.
    pub(crate) async fn return_delegation(&self) {
        let delegated = self.state.lock().delegated.take();
        if let Some(delegated) = delegated {
            delegated.delegation.give_back().await;
        }
    }
}

impl FileState {
    fn size(&self) -> u64 {
        self.attributes.map_or(0, |(metadata, _)| metadata.size)
    }

    fn note_write(&mut self, end: u64) {
        self.readahead.clear();
        if let Some((metadata, _)) = &mut self.attributes {
            metadata.size = metadata.size.max(end);
        }
    }
}
