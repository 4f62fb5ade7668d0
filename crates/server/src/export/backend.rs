//! Erases the type of a [`FileSystem`], so that one server can export several kinds.
//!
//! `FileSystem` has an associated node type and returns unboxed futures, so it cannot be a trait
//! object. The `methods!` table at the end of this file generates a trait that can, [`Erased`], and
//! the matching methods of [`Backend`]. Those also track each call that has to wait, so that a
//! stalled volume is noticed.

use std::any::Any;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use flitfs_fs::{
    Access, AclKind, Attributes, BoxFuture, Context, Cookie, Entry, FileId, FileSystem, Limits,
    Listing, Lock, LockHolder, LockKind, Name, NewFile, OnBreak, OpenFile, PosixAcl, Result, Seek,
    SetAttributes, Stability, Usage, Watch, XattrMode,
};
use flitfs_runtime::pin_in_place;

use super::wait_tracker::{TrackedCall, WaitTracker};

/// A [`FileSystem`] of any type, with the same methods. None of them does anything before its
/// future is polled.
#[derive(Clone)]
pub(crate) struct Backend {
    fs: Arc<dyn Erased>,
    volume_of: fn(&FileId) -> u64,
    top_volume: u64,
    /// One tracker for each [bucket](Self::bucket).
    trackers: Arc<[WaitTracker]>,
}

/// A [`FileSystem::Node`] of any type. It must be passed only to the back end that made it.
pub(crate) struct Node {
    inner: Box<dyn Any + Send + Sync>,
    volume: u64,
}

impl Backend {
    pub(crate) fn new<F: FileSystem>(fs: Arc<F>) -> Self {
        Self {
            volume_of: F::volume,
            top_volume: F::volume(&FileSystem::root(&*fs)),
            fs,
            trackers: new_trackers(),
        }
    }

    /// The same file system for the server's own work, whose waits must not count as a
    /// [stall](Self::stall).
    pub(super) fn untracked(&self) -> Self {
        Self {
            trackers: new_trackers(),
            ..self.clone()
        }
    }

    /// A lower bound on the longest wait of any call, or `None` if no call has been waiting since
    /// the previous sample.
    pub(crate) fn stall(&self) -> Option<Duration> {
        self.trackers
            .iter()
            .filter_map(WaitTracker::longest_wait)
            .max()
    }

    /// The hash bucket of the [volume](FileSystem::volume) that `file` is on. The top directory's
    /// volume has bucket 0 to itself. The number of buckets is fixed, so that neither mounts nor
    /// forged ids take up memory.
    pub(super) fn bucket(&self, file: &impl OnVolume) -> u8 {
        let volume = file.volume(self);
        if volume == self.top_volume {
            0
        } else {
            1 + (volume % u64::from(BUCKETS - 1)) as u8
        }
    }

    /// See [`WaitTracker::is_stuck`].
    pub(super) fn is_stuck(&self, bucket: u8) -> bool {
        self.trackers[usize::from(bucket)].is_stuck()
    }

    /// Wraps `call`, so that any wait counts against the volume of `file`.
    pub(super) fn track<'a, T>(
        &'a self,
        file: &impl OnVolume,
        call: BoxFuture<'a, T>,
    ) -> TrackedCall<'a, T> {
        self.trackers[usize::from(self.bucket(file))].track(call)
    }

    pub(crate) fn root(&self) -> FileId {
        self.fs.root()
    }

    pub(crate) fn mount(&self, node: &Node) -> u64 {
        self.fs.mount(node)
    }

    pub(super) fn write_epoch(&self) -> u64 {
        self.fs.write_epoch()
    }
}

fn new_trackers() -> Arc<[WaitTracker]> {
    (0..BUCKETS).map(|_| WaitTracker::default()).collect()
}

/// An argument that names a file, and so tells which volume a call is on.
pub(super) trait OnVolume {
    fn volume(&self, fs: &Backend) -> u64;
}

impl OnVolume for &FileId {
    fn volume(&self, fs: &Backend) -> u64 {
        (fs.volume_of)(self)
    }
}

impl OnVolume for &Node {
    fn volume(&self, _: &Backend) -> u64 {
        self.volume
    }
}

impl OnVolume for (&Node, u64) {
    fn volume(&self, _: &Backend) -> u64 {
        self.0.volume
    }
}

impl Node {
    /// The node as the file system `F` knows it.
    fn of<F: FileSystem>(&self) -> &F::Node {
        self.inner
            .downcast_ref()
            .expect("a node stays in its export")
    }
}

fn erase<N: Any + Send + Sync>(
    (node, attributes): (N, Attributes),
    volume: u64,
) -> (Node, Attributes) {
    let inner = Box::new(node);
    (Node { inner, volume }, attributes)
}

/// An open file that resolves to a [`Node`] instead of its back end's own node type.
struct ErasedOpen<N> {
    inner: Box<dyn OpenFile<N>>,
    volume: u64,
}

fn erase_open<N: Any + Send + Sync>(
    inner: Box<dyn OpenFile<N>>,
    volume: u64,
) -> Box<dyn OpenFile<Node>> {
    Box::new(ErasedOpen { inner, volume })
}

impl<N: Any + Send + Sync> OpenFile<Node> for ErasedOpen<N> {
    fn resolve<'a>(
        &'a self,
        cx: &'a Context<'a>,
        granted: Access,
    ) -> BoxFuture<'a, Result<(Node, Attributes)>> {
        Box::pin(async move { Ok(erase(self.inner.resolve(cx, granted).await?, self.volume)) })
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        self.inner.close()
    }
}

macro_rules! first {
    ($first:ident $(, $other:ident)*) => {
        $first
    };
}

/// Generates a method of [`Backend`] and of [`Erased`] for each asynchronous method of
/// [`FileSystem`].
///
/// A row gives the parameters that follow the context, and the result. After `=` come the arguments
/// to pass to the file system `F`, and optionally a conversion of its result. The first parameter
/// decides which volume the call is tracked on.
macro_rules! methods {
    ($(
        $name:ident($($parameter:ident: $type:ty),*) -> $result:ty
            = ($($argument:expr),*) $(.map($map:expr))?;
    )*) => {
        /// A [`FileSystem`] that can be a trait object.
        trait Erased: Send + Sync {
            fn root(&self) -> FileId;
            fn mount(&self, node: &Node) -> u64;
            fn write_epoch(&self) -> u64;
            $(fn $name<'a>(&'a self, cx: &'a Context<'a>, $($parameter: $type),*)
                -> BoxFuture<'a, $result>;)*
        }

        impl<F: FileSystem> Erased for F {
            fn root(&self) -> FileId {
                FileSystem::root(self)
            }

            fn mount(&self, node: &Node) -> u64 {
                FileSystem::mount(self, node.of::<F>())
            }

            fn write_epoch(&self) -> u64 {
                FileSystem::write_epoch(self)
            }

            $(fn $name<'a>(&'a self, cx: &'a Context<'a>, $($parameter: $type),*)
                -> BoxFuture<'a, $result>
            {
                pin_in_place(|| async move {
                    FileSystem::$name(self, cx, $($argument),*).await $(.map($map))?
                })
            })*
        }

        impl Backend {
            $(pub(crate) fn $name<'a>(&'a self, cx: &'a Context<'a>, $($parameter: $type),*)
                -> TrackedCall<'a, $result>
            {
                self.track(&first!($($parameter),*), self.fs.$name(cx, $($parameter),*))
            })*
        }
    };
}

methods! {
    resolve(id: &'a FileId) -> Result<(Node, Attributes)>
        = (id).map(|found| erase(found, F::volume(id)));
    attributes(node: &'a Node) -> Result<Attributes> = (node.of::<F>());
    lookup(dir: &'a Node, name: Name<'a>) -> Result<Entry> = (dir.of::<F>(), name);
    parent(dir: &'a Node) -> Result<Entry> = (dir.of::<F>());
    read_dir(dir: &'a Node, after: Cookie, listing: &'a mut Listing) -> Result<()>
        = (dir.of::<F>(), after, listing);
    read(file: &'a Node, offset: u64, len: usize) -> Result<Bytes> = (file.of::<F>(), offset, len);
    sendfile_source(file: &'a Node, offset: u64, len: usize) -> Option<Arc<File>>
        = (file.of::<F>(), offset, len);
    read_link(link: &'a Node) -> Result<Vec<u8>> = (link.of::<F>());
    access(node: &'a Node) -> Result<Access> = (node.of::<F>());
    acl(node: &'a Node) -> Result<Option<Access>> = (node.of::<F>());
    posix_acl(node: &'a Node, kind: AclKind) -> Result<PosixAcl> = (node.of::<F>(), kind);
    set_posix_acl(node: &'a Node, kind: AclKind, acl: &'a PosixAcl) -> Result<()>
        = (node.of::<F>(), kind, acl);
    paths(node: &'a Node) -> Result<Vec<PathBuf>> = (node.of::<F>());
    usage(node: &'a Node) -> Result<Usage> = (node.of::<F>());
    limits(node: &'a Node) -> Result<Limits> = (node.of::<F>());
    set_attributes(node: &'a Node, set: &'a SetAttributes) -> Result<()> = (node.of::<F>(), set);
    write(file: &'a Node, offset: u64, data: Bytes, stability: Stability) -> Result<usize>
        = (file.of::<F>(), offset, data, stability);
    commit(file: &'a Node) -> Result<()> = (file.of::<F>());
    create(dir: &'a Node, name: Name<'a>, new: NewFile<'a>, set: &'a SetAttributes) -> Result<Entry>
        = (dir.of::<F>(), name, new, set);
    link(file: &'a Node, dir: &'a Node, name: Name<'a>) -> Result<()>
        = (file.of::<F>(), dir.of::<F>(), name);
    remove_file(dir: &'a Node, name: Name<'a>) -> Result<()> = (dir.of::<F>(), name);
    remove_dir(dir: &'a Node, name: Name<'a>) -> Result<()> = (dir.of::<F>(), name);
    rename(from_dir: &'a Node, from: Name<'a>, to_dir: &'a Node, to: Name<'a>) -> Result<()>
        = (from_dir.of::<F>(), from, to_dir.of::<F>(), to);
    prepare_open(dir: &'a Node) -> Result<()> = (dir.of::<F>());
    open(file: &'a Node, access: Access) -> Result<Option<Box<dyn OpenFile<Node>>>>
        = (file.of::<F>(), access).map(|open| open.map(|open| erase_open(open, file.volume)));
    lock_holder(file: &'a Node, kind: LockKind) -> Result<Option<Box<dyn LockHolder>>>
        = (file.of::<F>(), kind);
    test_lock(file: &'a Node, lock: Lock) -> Result<Option<Lock>> = (file.of::<F>(), lock);
    watch(file: &'a Node, on_break: OnBreak) -> Option<Watch> = (file.of::<F>(), on_break);
    seek(file: &'a Node, offset: u64, what: Seek) -> Result<Option<u64>>
        = (file.of::<F>(), offset, what);
    allocate(file: &'a Node, offset: u64, len: u64) -> Result<()> = (file.of::<F>(), offset, len);
    deallocate(file: &'a Node, offset: u64, len: u64) -> Result<()> = (file.of::<F>(), offset, len);
    copy(from: (&'a Node, u64), to: (&'a Node, u64), len: u64) -> Result<u64>
        = ((from.0.of::<F>(), from.1), (to.0.of::<F>(), to.1), len);
    clone_range(from: (&'a Node, u64), to: (&'a Node, u64), len: u64) -> Result<()>
        = ((from.0.of::<F>(), from.1), (to.0.of::<F>(), to.1), len);
    xattr(node: &'a Node, name: &'a [u8]) -> Result<Vec<u8>> = (node.of::<F>(), name);
    xattr_names(node: &'a Node) -> Result<Vec<Vec<u8>>> = (node.of::<F>());
    set_xattr(node: &'a Node, name: &'a [u8], value: &'a [u8], mode: XattrMode) -> Result<()>
        = (node.of::<F>(), name, value, mode);
    remove_xattr(node: &'a Node, name: &'a [u8]) -> Result<()> = (node.of::<F>(), name);
}

const BUCKETS: u8 = 64;
