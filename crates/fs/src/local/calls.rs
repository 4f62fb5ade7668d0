//! Each call: answered [from the caches](super::cached) if it can be, and otherwise by one
//! [job](super::blocking). Frequent calls box their jobs, to keep their futures small.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use rustix::fs::{AtFlags, FallocateFlags};

use super::blocking::Waits::{Often, Seldom};
use super::blocking::{Blocking, Waits};
use super::node::LocalNode;
use super::volume::Kind;
use super::{LocalFs, acl, cached, kernel_check, limits, locks, open, resolve};
use crate::name::NameBuf;
use crate::new_file::NewFileBuf;
use crate::{
    Access, AclKind, Attributes, Context, Cookie, Entry, Error, FileId, FileSystem, FileType,
    Limits, Listing, Lock, LockHolder, LockKind, Name, NewFile, OnBreak, OpenFile, PosixAcl,
    Result, Seek, SetAttributes, Stability, Usage, Watch, XattrMode, copy,
};

impl FileSystem for LocalFs {
    type Node = LocalNode;

    fn root(&self) -> FileId {
        self.inner.export.root.id
    }

    async fn resolve(&self, cx: &Context<'_>, id: &FileId) -> Result<(LocalNode, Attributes)> {
        let node = match cached::resolve(&self.inner, id)? {
            Some(node) => node,
            None => Box::pin(self.resolve_in_job(cx, *id)).await?,
        };
        let attributes = node.attributes;
        Ok((node, attributes))
    }

    async fn attributes(&self, _: &Context<'_>, node: &LocalNode) -> Result<Attributes> {
        resolve::attributes(&self.inner.widening, &node.inode).await
    }

    async fn lookup(&self, cx: &Context<'_>, dir: &LocalNode, name: Name<'_>) -> Result<Entry> {
        let (dir, owned) = (self.with_answers(cx, dir), NameBuf::from(name));
        let waits = Waits::seldom_if(dir.allowed.execute);
        let job = self.inspect(cx, &dir, waits, move |job, dir| {
            job.lookup(dir, owned.as_name())
        });
        match job.await {
            Err(Error::CrossDevice) => Box::pin(self.enter_mount(cx, dir, name.into())).await,
            entry => entry,
        }
    }

    async fn parent(&self, cx: &Context<'_>, dir: &LocalNode) -> Result<Entry> {
        self.inspect(cx, dir, Seldom, |job, dir| job.parent(dir))
            .await
    }

    async fn read_dir(
        &self,
        cx: &Context<'_>,
        dir: &LocalNode,
        after: Cookie,
        listing: &mut Listing,
    ) -> Result<()> {
        let empty = listing.clone();
        // Nothing tells whether a directory's blocks are cached.
        let job = self.inspect(cx, dir, Often, move |job, dir| job.list(dir, after, empty));
        *listing = job.await?;
        Ok(())
    }

    async fn read(
        &self,
        cx: &Context<'_>,
        file: &LocalNode,
        offset: u64,
        len: usize,
    ) -> Result<Bytes> {
        self.read_range(cx, file, offset, len).await
    }

    async fn lend(
        &self,
        cx: &Context<'_>,
        file: &LocalNode,
        offset: u64,
        len: usize,
    ) -> Option<Arc<File>> {
        if file.inode.volume.kind != Kind::Overlay {
            return cached::lend(cx.caller, file, offset, len);
        }
        let job = self.inspect(cx, file, Seldom, move |job, file| {
            job.load(file, offset, len)
        });
        Box::pin(job).await.ok()
    }

    async fn read_link(&self, cx: &Context<'_>, link: &LocalNode) -> Result<Vec<u8>> {
        self.inspect(cx, link, Seldom, |job, link| job.read_link(link))
            .await
    }

    async fn access(&self, cx: &Context<'_>, node: &LocalNode) -> Result<Access> {
        let waits = self.unless_asking(cx, node);
        match cached::access(cx.caller, node) {
            Some(access) if waits == Seldom => Ok(access),
            _ => Box::pin(self.inspect(cx, node, waits, |job, node| job.access(node))).await,
        }
    }

    async fn acl(&self, cx: &Context<'_>, node: &LocalNode) -> Result<Option<Access>> {
        let acl = self.access_acl(cx, node).await?;
        Ok((!acl.is_empty()).then(|| acl::access(&acl, &node.attributes, cx.caller)))
    }

    async fn posix_acl(
        &self,
        cx: &Context<'_>,
        node: &LocalNode,
        kind: AclKind,
    ) -> Result<PosixAcl> {
        match kind {
            AclKind::Access => self.access_acl(cx, node).await.map(Arc::unwrap_or_clone),
            AclKind::Default => {
                self.inspect(cx, node, Seldom, |_, dir| Ok(acl::load_default(&dir.inode)))
                    .await
            }
        }
    }

    async fn set_posix_acl(
        &self,
        cx: &Context<'_>,
        node: &LocalNode,
        kind: AclKind,
        acl: &PosixAcl,
    ) -> Result<()> {
        let acl = acl.clone();
        self.change(cx, node, Often, move |job, node| {
            job.store_acl(node, kind, &acl)
        })
        .await
    }

    fn mount(&self, node: &LocalNode) -> u64 {
        node.inode.volume.mount_place()
    }

    fn volume(id: &FileId) -> u64 {
        super::volume::id_in(id).unwrap_or(0)
    }

    async fn paths(&self, cx: &Context<'_>, node: &LocalNode) -> Result<Vec<PathBuf>> {
        self.inspect(cx, node, Seldom, |job, node| job.known_paths(node))
            .await
    }

    async fn usage(&self, cx: &Context<'_>, node: &LocalNode) -> Result<Usage> {
        self.inspect(cx, node, Seldom, |_, node| limits::usage(&node.inode))
            .await
    }

    async fn limits(&self, cx: &Context<'_>, node: &LocalNode) -> Result<Limits> {
        self.inspect(cx, node, Seldom, |_, node| limits::of(&node.inode))
            .await
    }

    async fn set_attributes(
        &self,
        cx: &Context<'_>,
        node: &LocalNode,
        &set: &SetAttributes,
    ) -> Result<()> {
        self.change(cx, node, Often, move |job, node| {
            job.change_attributes(node, &set)
        })
        .await
    }

    async fn write(
        &self,
        cx: &Context<'_>,
        file: &LocalNode,
        offset: u64,
        data: Bytes,
        stability: Stability,
    ) -> Result<usize> {
        self.write_range(cx, file, offset, data, stability).await
    }

    async fn commit(&self, cx: &Context<'_>, file: &LocalNode) -> Result<()> {
        self.change(cx, file, Often, |job, file| job.commit_data(file))
            .await
    }

    fn write_epoch(&self) -> u64 {
        self.inner.durability.epoch()
    }

    async fn create(
        &self,
        cx: &Context<'_>,
        dir: &LocalNode,
        name: Name<'_>,
        new: NewFile<'_>,
        &set: &SetAttributes,
    ) -> Result<Entry> {
        let (name, new) = (NameBuf::from(name), NewFileBuf::from(new));
        self.give_name(cx, dir, move |job, dir| {
            job.create_file(dir, name.as_name(), new.as_new_file(), &set)
        })
        .await
    }

    async fn link(
        &self,
        cx: &Context<'_>,
        file: &LocalNode,
        dir: &LocalNode,
        name: Name<'_>,
    ) -> Result<()> {
        file.ensure_may_exchange_with(dir)?;
        let (file, name) = (file.clone(), NameBuf::from(name));
        self.give_name(cx, dir, move |job, dir| {
            job.add_name(&file, dir, name.as_name())
        })
        .await
    }

    async fn remove_file(&self, cx: &Context<'_>, dir: &LocalNode, name: Name<'_>) -> Result<()> {
        self.unlink(cx, dir, name.into(), AtFlags::empty()).await
    }

    async fn remove_dir(&self, cx: &Context<'_>, dir: &LocalNode, name: Name<'_>) -> Result<()> {
        self.unlink(cx, dir, name.into(), AtFlags::REMOVEDIR).await
    }

    async fn rename(
        &self,
        cx: &Context<'_>,
        from_dir: &LocalNode,
        from: Name<'_>,
        to_dir: &LocalNode,
        to: Name<'_>,
    ) -> Result<()> {
        from_dir.ensure_may_exchange_with(to_dir)?;
        let (from_dir, from, to) = (from_dir.clone(), NameBuf::from(from), NameBuf::from(to));
        self.give_name(cx, to_dir, move |job, to_dir| {
            job.move_name((&from_dir, from.as_name()), (to_dir, to.as_name()))
        })
        .await
    }

    async fn prepare_open(&self, cx: &Context<'_>, dir: &LocalNode) -> Result<()> {
        let Some(resources) = cx.resources else {
            return Ok(());
        };
        let reserved = match self.inner.quota.try_reserve(open::DESCRIPTORS) {
            Some(reserved) => reserved,
            None => {
                self.inspect(cx, dir, Often, |job, dir| {
                    job.reserve(dir, open::DESCRIPTORS)
                })
                .await?
            }
        };
        *resources.open.lock() = Some(reserved);
        Ok(())
    }

    async fn open(
        &self,
        cx: &Context<'_>,
        file: &LocalNode,
        access: Access,
    ) -> Result<Option<Box<dyn OpenFile<LocalNode>>>> {
        let is_prepared = cx.resources.is_some_and(|it| it.open.lock().is_some());
        let hold = move |job: &Blocking, file: &LocalNode| job.hold(file, access, is_prepared);
        let waits = self.unless_asking(cx, file);
        let open = if access.write {
            self.change(cx, file, waits, hold).await?
        } else {
            self.inspect(cx, file, waits, hold).await?
        };
        // Not before now, since an open that fails may be tried again.
        if let Some(prepared) = cx.resources.and_then(|it| it.open.lock().take()) {
            open.keep(prepared);
        }
        Ok(Some(Box::new(open)))
    }

    async fn lock_holder(
        &self,
        cx: &Context<'_>,
        file: &LocalNode,
        kind: LockKind,
    ) -> Result<Option<Box<dyn LockHolder>>> {
        let job = self.inspect(cx, file, Seldom, move |job, file| {
            job.lock_holder(file, kind)
        });
        Ok(Some(Box::new(job.await?)))
    }

    async fn test_lock(
        &self,
        cx: &Context<'_>,
        file: &LocalNode,
        lock: Lock,
    ) -> Result<Option<Lock>> {
        self.inspect(cx, file, Seldom, move |job, file| {
            locks::test(&*job.any_descriptor(file)?, lock)
        })
        .await
    }

    async fn watch(&self, cx: &Context<'_>, file: &LocalNode, on_break: OnBreak) -> Option<Watch> {
        let inode = &file.inode;
        if inode.file_type != FileType::Regular || !inode.volume.kind.sees_every_change() {
            return None;
        }
        let job = self.inspect(cx, file, Seldom, |job, file| {
            Ok(job.watch_file(file, on_break))
        });
        job.await.ok()?
    }

    async fn seek(
        &self,
        cx: &Context<'_>,
        file: &LocalNode,
        offset: u64,
        what: Seek,
    ) -> Result<Option<u64>> {
        let waits = self.unless_asking(cx, file);
        self.inspect(cx, file, waits, move |job, file| {
            job.seek_data(file, offset, what)
        })
        .await
    }

    async fn allocate(
        &self,
        cx: &Context<'_>,
        file: &LocalNode,
        offset: u64,
        len: u64,
    ) -> Result<()> {
        let flags = FallocateFlags::empty();
        self.change(cx, file, Often, move |job, file| {
            job.fallocate(file, flags, offset, len)
        })
        .await
    }

    async fn deallocate(
        &self,
        cx: &Context<'_>,
        file: &LocalNode,
        offset: u64,
        len: u64,
    ) -> Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        self.change(cx, file, Often, move |job, file| {
            job.fallocate(file, flags, offset, len)
        })
        .await
    }

    async fn copy(
        &self,
        cx: &Context<'_>,
        from: (&LocalNode, u64),
        to: (&LocalNode, u64),
        len: u64,
    ) -> Result<u64> {
        let in_kernel = async {
            from.0.ensure_may_exchange_with(to.0)?;
            let (source, offsets) = (from.0.clone(), (from.1, to.1));
            self.change(cx, to.0, Often, move |job, target| {
                job.copy_data((&source, offsets.0), (target, offsets.1), len)
            })
            .await
        };
        match in_kernel.await {
            Err(Error::CrossDevice | Error::Unsupported) => {
                copy::through_memory(self, cx, from, to, len).await
            }
            copied => copied,
        }
    }

    async fn clone_range(
        &self,
        cx: &Context<'_>,
        from: (&LocalNode, u64),
        to: (&LocalNode, u64),
        len: u64,
    ) -> Result<()> {
        from.0.ensure_may_exchange_with(to.0)?;
        let (source, offsets) = (from.0.clone(), (from.1, to.1));
        self.change(cx, to.0, Often, move |job, target| {
            job.clone_data((&source, offsets.0), (target, offsets.1), len)
        })
        .await
    }

    async fn xattr(&self, cx: &Context<'_>, node: &LocalNode, name: &[u8]) -> Result<Vec<u8>> {
        let (name, waits) = (name.to_vec(), self.unless_asking(cx, node));
        self.inspect(cx, node, waits, move |job, node| job.xattr(node, &name))
            .await
    }

    async fn xattr_names(&self, cx: &Context<'_>, node: &LocalNode) -> Result<Vec<Vec<u8>>> {
        let waits = self.unless_asking(cx, node);
        self.inspect(cx, node, waits, |job, node| job.xattr_names(node))
            .await
    }

    async fn set_xattr(
        &self,
        cx: &Context<'_>,
        node: &LocalNode,
        name: &[u8],
        value: &[u8],
        mode: XattrMode,
    ) -> Result<()> {
        let (name, value) = (name.to_vec(), value.to_vec());
        self.change(cx, node, Often, move |job, node| {
            job.store_xattr(node, &name, &value, mode)
        })
        .await
    }

    async fn remove_xattr(&self, cx: &Context<'_>, node: &LocalNode, name: &[u8]) -> Result<()> {
        let name = name.to_vec();
        self.change(cx, node, Often, move |job, node| {
            job.erase_xattr(node, &name)
        })
        .await
    }
}

impl LocalFs {
    async fn access_acl(&self, cx: &Context<'_>, node: &LocalNode) -> Result<Arc<PosixAcl>> {
        if let Some(acl) = cached::access_acl(node) {
            return Ok(acl);
        }
        Box::pin(self.inspect(cx, node, Seldom, |_, node| {
            acl::load(&node.inode, node.attributes.ctime)
        }))
        .await
    }

    /// Runs a job that gives a file a name in `dir`.
    async fn give_name<T: Send + 'static>(
        &self,
        cx: &Context<'_>,
        dir: &LocalNode,
        work: impl FnOnce(&Blocking, &LocalNode) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let outcome = self.change(cx, dir, Often, work).await?;
        self.inner.export.index.flush_briefly().await;
        Ok(outcome)
    }

    async fn unlink(
        &self,
        cx: &Context<'_>,
        dir: &LocalNode,
        name: NameBuf,
        flags: AtFlags,
    ) -> Result<()> {
        self.change(cx, dir, Often, move |job, dir| {
            job.remove_name(dir, name.as_name(), flags)
        })
        .await
    }

    /// A job that may [ask the kernel](kernel_check) as the caller needs a thread of its own.
    fn unless_asking(&self, cx: &Context, node: &LocalNode) -> Waits {
        let must_ask = kernel_check::must_ask(&self.inner.credentials, cx.caller, node);
        Waits::seldom_if(!must_ask)
    }

    pub(super) fn with_answers(&self, cx: &Context, node: &LocalNode) -> LocalNode {
        kernel_check::with_answers(&self.inner.credentials, cx.caller, node)
    }
}
