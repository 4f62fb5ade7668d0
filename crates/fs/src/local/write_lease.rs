//! Noticing that a local process opens a file, by a write lease.
//!
//! Linux grants one only to a file's sole open file description, and any further open breaks it,
//! even by the same process. So the lease goes on the description that holds the file's locks, the
//! server's other descriptions of the file are closed, and until the lease ends all the server's
//! I/O shares that one. Files stay pinned by their `O_PATH` descriptors, which do not count.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, Weak};

use rustix::fs::OFlags;

use super::durability::Durability;
use super::export::Export;
use super::inode::{Inode, Key, Opened};
use super::watch::Watches;
use crate::lock::lock;
use crate::{FileId, OnBreak, Watch};

/// The write leases of one export, and every place where it may have a file open.
pub(super) struct WriteLeases {
    leased: Arc<LeasedFiles>,
    watches: Arc<Watches>,
    durability: Weak<Durability>,
    export: Weak<Export>,
    /// The inodes of clients' opens, by file and address.
    opens: Mutex<BTreeMap<(Key, usize), Weak<Inode>>>,
}

/// The descriptions that have a write lease.
#[derive(Default)]
pub(super) struct LeasedFiles(Mutex<HashMap<FileId, Opened>>);

/// Ends the sharing of a description when dropped.
struct Sharing {
    leases: Arc<WriteLeases>,
    id: FileId,
    opened: Opened,
}

impl LeasedFiles {
    pub(super) fn get(&self, id: &FileId) -> Option<Opened> {
        lock(&self.0).get(id).cloned()
    }

    /// The description to use in place of opening the file for `access`, if there is one.
    pub(super) fn allowing(&self, id: &FileId, access: OFlags) -> Option<Opened> {
        self.get(id).filter(|opened| opened.allows(access))
    }
}

impl WriteLeases {
    pub(super) fn new(
        leased: Arc<LeasedFiles>,
        watches: Arc<Watches>,
        durability: &Arc<Durability>,
        export: &Arc<Export>,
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
        lock(&self.opens).insert(open_key(inode), Arc::downgrade(inode));
    }

    pub(super) fn remove_open(&self, inode: &Arc<Inode>) {
        lock(&self.opens).remove(&open_key(inode));
    }

    /// Takes a write lease on `opened`, which is a description of the file `id`.
    pub(super) fn take(
        self: &Arc<Self>,
        id: FileId,
        opened: &Opened,
        on_break: OnBreak,
    ) -> Option<Watch> {
        lock(&self.leased.0).insert(id, opened.clone());
        let sharing = Sharing {
            leases: self.clone(),
            id,
            opened: opened.clone(),
        };
        let close_others = || {
            self.close_where(&id, |_| true);
            if let Some(durability) = self.durability.upgrade() {
                durability.flush_if_dirty(&id);
            }
        };
        let file = opened.file.clone();
        let lease = self.watches.add_write_lease(file, close_others, on_break)?;
        // The lease must end first, or an open of our own could break it.
        Some(Watch::new((lease, sharing)))
    }

    /// Closes descriptions of a file. Each is opened again at its next use.
    fn close_where(&self, id: &FileId, condition: impl Fn(&Opened) -> bool) {
        let key = Key::of(id);
        let mut inodes: Vec<_> = lock(&self.opens)
            .range((key, 0)..=(key, usize::MAX))
            .filter_map(|(_, inode)| inode.upgrade())
            .collect();
        let cached = self.export.upgrade().and_then(|it| it.cache.get(key));
        inodes.extend(cached.map(|slot| slot.inode));
        for inode in inodes.iter().filter(|inode| inode.id == *id) {
            let _closed_unlocked = lock(&inode.opened).take_if(|opened| condition(opened));
        }
    }
}

impl Drop for Sharing {
    fn drop(&mut self) {
        lock(&self.leases.leased.0).remove(&self.id);
        // A reader would otherwise keep the file open for writing.
        let is_shared = |opened: &Opened| Arc::ptr_eq(&opened.file, &self.opened.file);
        self.leases.close_where(&self.id, is_shared);
    }
}

fn open_key(inode: &Arc<Inode>) -> (Key, usize) {
    (inode.key, Arc::as_ptr(inode).addr())
}
