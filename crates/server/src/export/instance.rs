//! An open back end, which is the part of an export that survives a reload.
//!
//! An instance lasts until the last table that refers to it is dropped. That may happen at the end
//! of a call, on an event loop. Closing a back end can wait for its disk, so it is left to another
//! thread.

use std::convert::Infallible;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bytes::Bytes;
use flitfs_fs::{
    self as fs, Attributes, Caller, Context, Cookie, Error, FileSystem, Listing, Name, Result,
};
use flitfs_runtime::Workers;
use parking_lot::{Condvar, Mutex};

use super::Backend;
use super::handle::HandleSigner;
use crate::policy::User;
use crate::random::random;

/// A back end from when it is opened until it is closed, with the signer of its handles.
pub(crate) struct BackendInstance {
    pub(super) fs: Backend,
    pub(super) signer: HandleSigner,
    /// A random number that differs each time that the back end is opened. The write verifier is
    /// made from it.
    pub(crate) id: u64,
    pub(crate) settings: InstanceSettings,
    top_fsid: OnceLock<u64>,
    /// The threads that close the back end. With `None`, the thread that drops the instance does.
    closers: Option<Workers>,
    closed: Arc<CloseSignal>,
}

#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) struct InstanceSettings {
    /// The key that signs handles.
    pub(crate) key: [u8; 16],
    /// Whether the back end can create files that belong to any caller.
    pub(crate) acts_as_caller: bool,
    /// Two instances that have the same number here use the same id for the same file.
    pub(crate) id_space: u64,
    /// XORed into each fsid that clients see, because several back ends may all use fsid 0.
    pub(crate) fsid_mask: u64,
}

/// Lets a thread wait until an instance's back end has been closed.
#[derive(Default)]
pub(crate) struct CloseSignal {
    is_closed: Mutex<bool>,
    changed: Condvar,
}

/// The result of following a relative path down from the top of an export.
#[derive(Clone, Default, Eq, PartialEq)]
pub(crate) struct ResolvedPath {
    /// The directories in which the path's components were found, starting with the top.
    pub(super) dirs: Vec<fs::FileId>,
    /// The [mount](FileSystem::mount) at whose top the path ends, if any.
    pub(super) mount: Option<u64>,
}

impl BackendInstance {
    pub(crate) fn new(
        fs: Backend,
        settings: InstanceSettings,
        closers: Option<Workers>,
    ) -> io::Result<Self> {
        Ok(Self::with_id(
            fs,
            settings,
            closers,
            u64::from_ne_bytes(random()?),
        ))
    }

    fn with_id(fs: Backend, settings: InstanceSettings, closers: Option<Workers>, id: u64) -> Self {
        Self {
            signer: HandleSigner::new(settings.key, &fs.root()),
            fs,
            id,
            settings,
            top_fsid: OnceLock::new(),
            closers,
            closed: Arc::default(),
        }
    }

    /// An instance that accepts the same handles, but tells every caller to try again later.
    pub(super) fn placeholder(&self) -> Self {
        Self::with_id(self.placeholder_backend(), self.settings, None, self.id)
    }

    pub(crate) fn closed(&self) -> Arc<CloseSignal> {
        self.closed.clone()
    }

    /// See [`Backend::stall`].
    pub(crate) fn stall(&self) -> Option<Duration> {
        self.fs.stall()
    }

    /// Whether a file that `uid` creates would be theirs to use.
    pub(super) fn may_create(&self, uid: u32) -> bool {
        self.settings.acts_as_caller || uid == 0 || uid == User::current().uid
    }

    /// The fsid that clients see for the back end's `fsid`, unless `fsid=` replaces it.
    pub(super) fn client_fsid(&self, fsid: u64) -> u64 {
        fsid ^ self.settings.fsid_mask
    }

    /// The back end's fsid of the top directory.
    pub(super) async fn top_fsid(&self, cx: &Context<'_>) -> Result<u64> {
        if let Some(&fsid) = self.top_fsid.get() {
            return Ok(fsid);
        }
        let (_, top) = self.fs.resolve(cx, &self.fs.root()).await?;
        Ok(*self.top_fsid.get_or_init(|| top.fsid))
    }

    /// Follows the relative `path` for as far as it exists and can be searched.
    pub(crate) async fn resolve_path(&self, path: &Path) -> Result<ResolvedPath> {
        let cx = Context::new(Caller::ROOT);
        let mut resolved = ResolvedPath::default();
        let fs = self.fs.untracked();
        let mut id = fs.root();
        let (mut dir, _) = fs.resolve(&cx, &id).await?;
        for name in path {
            let name = Name::new(name.as_bytes()).map_err(|_| Error::Invalid)?;
            let child = match fs.lookup(&cx, &dir, name).await {
                Err(Error::NotFound | Error::NotDirectory | Error::AccessDenied) => {
                    return Ok(ResolvedPath {
                        mount: None,
                        ..resolved
                    });
                }
                found => found?.id,
            };
            let (node, _) = fs.resolve(&cx, &child).await?;
            resolved.dirs.push(id);
            resolved.mount = Some(fs.mount(&node)).filter(|&mount| mount != fs.mount(&dir));
            id = child;
            dir = node;
        }
        Ok(resolved)
    }

    fn placeholder_backend(&self) -> Backend {
        Backend::new(Arc::new(PlaceholderFs(self.fs.root())))
    }
}

impl Drop for BackendInstance {
    fn drop(&mut self) {
        let placeholder = self.placeholder_backend();
        let closed = self.closed();
        let fs = std::mem::replace(&mut self.fs, placeholder);
        let close = move || {
            drop(fs);
            *closed.is_closed.lock() = true;
            closed.changed.notify_all();
        };
        match &self.closers {
            Some(closers) => drop(closers.run(close)),
            None => close(),
        }
    }
}

impl CloseSignal {
    /// Waits until the back end is closed, or until `deadline`. Returns whether it is closed.
    pub(crate) fn wait_until(&self, deadline: Instant) -> bool {
        let mut is_closed = self.is_closed.lock();
        let is_open = |is_closed: &mut bool| !*is_closed;
        self.changed
            .wait_while_until(&mut is_closed, is_open, deadline);
        *is_closed
    }
}

/// Stands in for a back end that is closed. It keeps only the top directory's id, and fails every
/// call with [`Error::TryLater`].
struct PlaceholderFs(fs::FileId);

impl FileSystem for PlaceholderFs {
    type Node = Infallible;

    fn root(&self) -> fs::FileId {
        self.0
    }

    async fn resolve(&self, _: &Context<'_>, _: &fs::FileId) -> Result<(Infallible, Attributes)> {
        Err(Error::TryLater)
    }

    async fn attributes(&self, _: &Context<'_>, node: &Infallible) -> Result<Attributes> {
        match *node {}
    }

    async fn lookup(&self, _: &Context<'_>, dir: &Infallible, _: Name<'_>) -> Result<fs::Entry> {
        match *dir {}
    }

    async fn parent(&self, _: &Context<'_>, dir: &Infallible) -> Result<fs::Entry> {
        match *dir {}
    }

    async fn read_dir(
        &self,
        _: &Context<'_>,
        dir: &Infallible,
        _: Cookie,
        _: &mut Listing,
    ) -> Result<()> {
        match *dir {}
    }

    async fn read(&self, _: &Context<'_>, file: &Infallible, _: u64, _: usize) -> Result<Bytes> {
        match *file {}
    }
}
