//! Using a kernel lease to notice when a local process opens a file that clients have locked, and
//! so might want the locks.
//!
//! Linux grants a write lease only to a file's sole open file description, and any further open
//! breaks it, even by the same process. So the lease goes on the description that holds the file's
//! locks, the server's other descriptions of the file are closed, and until the lease ends all the
//! server's I/O shares that one. Files stay pinned by their `O_PATH` descriptors, which do not
//! count.
//!
//! A description that can only read holds only shared locks, which no other reader can conflict
//! with. It takes a read lease, which leaves room for readers and for delegations.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::fs::OFlags;

use super::disk::Disk;
use super::durability::Durability;
use super::export::LocalExport;
use super::inode::{FileKey, Inode, OpenDescription};
use super::leased_files::LeasedFiles;
use super::sys::LeaseKind;
use super::watch::Watches;
use crate::{FileId, OnBreak, Watch};

/// The leases on the locked files of one export. It also refers to each table in which the export
/// may have a file open, to close those descriptions before it takes a lease.
pub(super) struct LockLeases {
    leased: Arc<LeasedFiles>,
    watches: Arc<Watches>,
    durability: Weak<Durability>,
    export: Weak<LocalExport>,
    /// The inodes of clients' opens, by file and address.
    opens: Mutex<BTreeMap<(FileKey, usize), Weak<Inode>>>,
}

/// Ends the sharing of a description when dropped.
struct SharingGuard {
    leases: Arc<LockLeases>,
    id: FileId,
    opened: OpenDescription,
}

impl LockLeases {
    pub(super) fn new(
        leased: Arc<LeasedFiles>,
        watches: Arc<Watches>,
        durability: &Arc<Durability>,
        export: &Arc<LocalExport>,
    ) -> Self {
        Self {
            leased,
            watches,
            durability: Arc::downgrade(durability),
            export: Arc::downgrade(export),
            opens: Mutex::default(),
        }
    }

    pub(super) fn add_open(&self, inode: &Arc<Inode>) {
        self.opens
            .lock()
            .insert(open_key(inode), Arc::downgrade(inode));
    }

    pub(super) fn remove_open(&self, inode: &Arc<Inode>) {
        self.opens.lock().remove(&open_key(inode));
    }

    /// Takes a lease on `opened`, which is a description of the file `id`.
    pub(super) fn take(
        self: &Arc<Self>,
        id: FileId,
        disk: &Disk,
        opened: &OpenDescription,
        on_break: OnBreak,
    ) -> Option<Watch> {
        self.leased.insert(id, opened.clone());
        let sharing = SharingGuard {
            leases: self.clone(),
            id,
            opened: opened.clone(),
        };
        let kind = match opened.access {
            OFlags::RDONLY => LeaseKind::Read,
            _ => LeaseKind::Write,
        };
        let file = opened.file.clone();
        let close_others = || self.close_others(&id, opened);
        let lease = self.watches.add_lease(file, kind, close_others, on_break)?;
        // The lease must end first, or an open of our own could break it.
        Some(Watch::new((lease, sharing, disk.deferred(opened.clone()))))
    }

    /// Closes the descriptions of a file other than `kept`, once the calls that use them have
    /// ended.
    fn close_others(&self, id: &FileId, kept: &OpenDescription) {
        let mut others = self.detach(id, |opened| !Arc::ptr_eq(&opened.file, &kept.file));
        let deadline = Instant::now() + CALLS_WAIT_MAX;
        loop {
            // An unstable write keeps its description open until it is flushed.
            if let Some(durability) = self.durability.upgrade() {
                durability.flush_if_dirty(id);
            }
            others.retain(|opened| Arc::strong_count(&opened.file) > 1);
            if others.is_empty() || Instant::now() > deadline {
                return;
            }
            std::thread::sleep(CALLS_POLL);
        }
    }

    /// Removes the matching descriptions of a file from its inodes. Each inode reopens the file at
    /// its next use.
    fn detach(
        &self,
        id: &FileId,
        condition: impl Fn(&OpenDescription) -> bool,
    ) -> Vec<OpenDescription> {
        let key = FileKey::of(id);
        let mut inodes: Vec<_> = self
            .opens
            .lock()
            .range((key, 0)..=(key, usize::MAX))
            .filter_map(|(_, inode)| inode.upgrade())
            .collect();
        let cached = self.export.upgrade().and_then(|it| it.cache.get(key));
        inodes.extend(cached.map(|slot| slot.inode));
        inodes
            .iter()
            .filter(|inode| inode.id == *id)
            .filter_map(|inode| inode.opened().take_if(|opened| condition(opened)))
            .collect()
    }
}

impl Drop for SharingGuard {
    fn drop(&mut self) {
        self.leases.leased.remove(&self.id);
        // Inodes that only read must not keep the shared description, which is open for writing.
        let is_shared = |opened: &OpenDescription| Arc::ptr_eq(&opened.file, &self.opened.file);
        drop(self.leases.detach(&self.id, is_shared));
    }
}

fn open_key(inode: &Arc<Inode>) -> (FileKey, usize) {
    (inode.key, Arc::as_ptr(inode).addr())
}

const CALLS_WAIT_MAX: Duration = Duration::from_secs(2);
const CALLS_POLL: Duration = Duration::from_millis(1);
