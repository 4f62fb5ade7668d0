//! What a server holds on a file between calls: opens, byte-range locks and watches.

use flitfs_runtime::BoxFuture;

use crate::{Access, Attributes, Context, Result};

/// A regular file that stays usable, whatever becomes of its mode and names, until this is dropped.
pub trait OpenFile<Node>: Send + Sync {
    /// The file and its present attributes, as from [`resolve`](crate::FileSystem::resolve).
    /// `granted` was checked for this caller when the file was opened, and is not checked again.
    fn resolve<'a>(
        &'a self,
        cx: &'a Context<'a>,
        granted: Access,
    ) -> BoxFuture<'a, Result<(Node, Attributes)>>;

    /// Like dropping `self`, but completes only once the file has been closed.
    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async {})
    }
}

/// The byte-range locks that clients have on one file, merged. Dropping it releases them all.
pub trait LockHolder: Send + Sync {
    /// Whether it can take locks of this kind. If not, the server moves its locks to a new holder.
    fn can_hold(&self, kind: LockKind) -> bool;

    /// Takes `lock`, replacing the holder's own locks in that range, or returns a conflicting lock.
    fn lock(&self, lock: Lock) -> BoxFuture<'_, Result<Option<Lock>>>;

    /// Releases the holder's locks in `range`.
    fn unlock(&self, range: ByteRange) -> BoxFuture<'_, Result<()>>;

    /// Returns another program's lock that conflicts with `lock`, if there is any.
    fn test(&self, lock: Lock) -> BoxFuture<'_, Result<Option<Lock>>>;

    /// Promises to call `on_open` when anybody but the server opens the file, and to hold that open
    /// back until the watch is dropped. `None` if another program has the file open, or if opens
    /// cannot be detected. A holder that can take only shared locks need not count opens for
    /// reading.
    ///
    /// Without a watch, a client loses its locks on the file as soon as its lease runs out.
    fn watch_opens(&self, _on_open: OnBreak) -> BoxFuture<'_, Option<Watch>> {
        Box::pin(async { None })
    }

    /// Like dropping `self`, but completes only once the file has been closed.
    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async {})
    }
}

/// An advisory lock, as `fcntl(2)` has them.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Lock {
    /// The bytes that it covers.
    pub range: ByteRange,
    /// Whether it is shared or exclusive.
    pub kind: LockKind,
}

/// One or more bytes of a file, which may lie past its end.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct ByteRange {
    /// The offset of the first byte.
    pub first: u64,
    /// The offset of the last byte. `u64::MAX` means the end of the file, however far it grows.
    pub last: u64,
}

/// The type of a lock.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum LockKind {
    /// A read lock, which conflicts only with exclusive locks.
    Shared,
    /// A write lock, which conflicts with all other locks.
    Exclusive,
}

/// A subscription to the next change to a file. Dropping it cancels the subscription.
#[must_use]
pub struct Watch {
    _guard: Box<dyn Send + Sync>,
}

impl Watch {
    /// A watch that ends by dropping `guard`.
    pub fn new(guard: impl Send + Sync + 'static) -> Self {
        Self {
            _guard: Box::new(guard),
        }
    }
}

/// Called when a watched file has changed or is about to. It may run on any thread, even inside the
/// call that makes the change, so it should do no more than wake a task or thread.
pub type OnBreak = Box<dyn FnOnce() + Send>;
