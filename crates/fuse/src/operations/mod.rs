//! What each of the kernel's requests does. The methods are in the file of their kind.

mod attributes;
mod create;
mod io;
mod listing;
mod locks;
mod lookup;
mod open;
mod relist;
mod remove;
mod small_files;
mod xattr;

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use flitfs_client::mount::{Credential, Handle, Mount, Node, OpenFile};
use fuser::{FileAttr, FileHandle, INodeNo, Notifier};
pub(crate) use io::WriteFlags;
pub(crate) use listing::ListedEntry;
pub(crate) use locks::LockRequest;
use parking_lot::Mutex;
use rustix::io::Errno;
use tracing::debug;

use crate::file::{File, Files, ReadBudget, WriteBudget};
use crate::inodes::Inodes;
use crate::names::NameCache;
use crate::owners::Owners;
use crate::pending::Pending;
use crate::process::ProcessStatus;
use crate::{Options, Result};

/// All that one mount keeps.
pub(crate) struct FileSystem {
    mount: Mount,
    options: Options,
    /// The way to the kernel's caches. It is set before the first request.
    pub(crate) notifier: OnceLock<Notifier>,
    inodes: Mutex<Inodes>,
    owners: Owners,
    names: NameCache,
    listed: relist::ListedDirectories,
    listing_order: small_files::ListingOrder,
    files: Files,
    opens: OpenTable<Open>,
    directories: OpenTable<listing::OpenDirectory>,
    read_budget: ReadBudget,
    write_budget: WriteBudget,
    /// What is left to do for the files that the kernel has released.
    releases: Pending,
    /// The part of that which removes silly names.
    silly_removals: Pending,
    /// Why data was first lost without a write(2) or fsync(2) that told of it.
    unsaved: OnceLock<Errno>,
}

/// Who makes a request.
#[derive(Clone)]
pub(crate) struct Caller {
    /// Makes calls as that user.
    mount: Mount,
    /// The user, unless the mount has only one.
    user: Option<Credential>,
}

/// One of the kernel's open regular files.
struct Open {
    id: INodeNo,
    file: Arc<File>,
    server_open: Arc<OpenFile>,
    can_write: bool,
    reported: Mutex<io::ReportedFailures>,
}

/// The open files or directories, by the numbers that the kernel has for them.
struct OpenTable<T> {
    by_fh: Mutex<HashMap<FileHandle, Arc<T>>>,
    next_fh: AtomicU64,
}

/// A file's attributes, and for how long the kernel may cache them.
pub(crate) struct Attr {
    pub(crate) attr: FileAttr,
    pub(crate) ttl: Duration,
}

/// What a name leads to, and for how long the kernel may cache that. `attr.ino` is the node ID.
pub(crate) struct Entry {
    pub(crate) attr: Attr,
    pub(crate) ttl: Duration,
}

impl FileSystem {
    pub(crate) fn new(mount: Mount, root: &Node, options: Options) -> Arc<Self> {
        let fs = Arc::new(Self {
            mount,
            owners: Owners::new(options.shown_owner),
            options,
            notifier: OnceLock::new(),
            inodes: Mutex::new(Inodes::new(root)),
            names: NameCache::default(),
            listed: relist::ListedDirectories::default(),
            listing_order: small_files::ListingOrder::default(),
            files: Files::default(),
            opens: OpenTable::new(),
            directories: OpenTable::new(),
            read_budget: ReadBudget::new(),
            write_budget: WriteBudget::new(),
            releases: Pending::default(),
            silly_removals: Pending::default(),
            unsaved: OnceLock::new(),
        });
        let weak = Arc::downgrade(&fs);
        tokio::spawn(async move {
            while weak.upgrade().map(|fs| fs.clean_up()).is_some() {
                tokio::time::sleep(Files::CLEAN_UP_INTERVAL).await;
            }
        });
        fs
    }

    pub(crate) fn caller(&self, request: &fuser::Request) -> Caller {
        let user = self.options.allow_other.then(|| {
            let groups = ProcessStatus::read(request.pid()).map(|status| status.groups());
            let uid = request.uid().unwrap_or(NOBODY);
            let gid = request.gid().unwrap_or(NOBODY);
            Credential::new(uid, gid, &groups.unwrap_or_default())
        });
        let mount = match &user {
            Some(user) => self.mount.with_credential(user.clone()),
            None => self.mount.clone(),
        };
        Caller { mount, user }
    }

    /// Forgets the cached names, since the server has called a file stale. The kernel then looks its
    /// path up again.
    pub(crate) fn note_stale_file(&self) {
        self.names.clear();
    }

    /// Saves all that was written, also to files that are still open or mapped, and removes the silly
    /// names. Fails if data was ever lost of which no write(2) or fsync(2) told.
    pub(crate) async fn finish(&self) -> Result<()> {
        for open in self.opens.all().into_iter().filter(|open| open.can_write) {
            self.drop_pages(open.id).await;
            open.file.writeback.commit().await;
            self.note_unsaved(&open);
        }
        for file in self.files.all() {
            let silly_name = file.state.lock().silly_name.take();
            self.remove_silly_name(silly_name).await;
        }
        self.releases.wait().await;
        self.unsaved
            .get()
            .map_or(Ok(()), |&errno| Err(errno.into()))
    }

    fn clean_up(&self) {
        self.files.clean_up();
        self.names.clean_up(self.options.cache_time);
    }

    fn handle(&self, id: INodeNo) -> Result<Handle> {
        Ok(self.inodes.lock().get(id)?.handle())
    }

    /// Makes a call that changes the files `ids`, or may have even though it failed.
    async fn change<T>(&self, ids: &[INodeNo], call: impl Future<Output = T>) -> T {
        let result = call.await;
        let mut inodes = self.inodes.lock();
        ids.iter().for_each(|&id| inodes.note_change(id));
        result
    }

    /// Has the kernel drop its cached attributes and data of a file, after writing back the pages
    /// that were changed through a mapping.
    async fn drop_pages(&self, id: INodeNo) {
        self.notify(move |kernel| kernel.inval_inode(id, 0, 0))
            .await;
    }

    /// Sends a notification from a thread of its own, as the kernel may first wait for requests.
    async fn notify(&self, send: impl FnOnce(&Notifier) -> std::io::Result<()> + Send + 'static) {
        let notifier = self.notifier().clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || send(&notifier)).await {
            debug!("the kernel refuses a notification: {error}");
        }
    }

    fn notifier(&self) -> &Notifier {
        self.notifier.get().expect("the session has set it")
    }
}

impl<T> OpenTable<T> {
    fn new() -> Self {
        Self {
            by_fh: Mutex::default(),
            next_fh: AtomicU64::default(),
        }
    }

    fn insert(&self, open: T) -> FileHandle {
        let fh = FileHandle(self.next_fh.fetch_add(1, Ordering::Relaxed));
        self.by_fh.lock().insert(fh, Arc::new(open));
        fh
    }

    fn get(&self, fh: FileHandle) -> Result<Arc<T>> {
        Ok(self.by_fh.lock().get(&fh).cloned().ok_or(Errno::BADF)?)
    }

    fn remove(&self, fh: FileHandle) -> Option<Arc<T>> {
        self.by_fh.lock().remove(&fh)
    }

    fn all(&self) -> Vec<Arc<T>> {
        self.by_fh.lock().values().cloned().collect()
    }
}

/// Does `work` to its end, even if the request is given up.
async fn run_to_completion<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> T {
    tokio::spawn(work).await.expect("the task does not panic")
}

fn is_errno(cause: &flitfs_client::Cause, errno: Errno) -> bool {
    cause.errno() == errno.raw_os_error()
}

const NOBODY: u32 = 65_534;
