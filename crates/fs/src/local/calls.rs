//! The [`FileSystem`] methods of [`LocalFs`]. Each is answered [from the caches](super::cached) if
//! possible, and otherwise by one [job](super::job). Frequent calls box their jobs, to keep their
//! futures small.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use rustix::fs::{AtFlags, FallocateFlags};

use super::job::Waits::{Often, Seldom};
use super::job::{JobContext, Waits};
use super::node::LocalNode;
use super::pending_flush::SMALL_FILE_BYTES_MAX;
use super::volume::FsType;
use super::{LocalFs, acl, cached, kernel_check, limits, locks, open, resolve};
use crate::file_system::copy;
use crate::name::NameBuf;
use crate::new_file::NewFileBuf;
use crate::{
    Access, AclKind, Attributes, Context, Cookie, Entry, Error, FileId, FileSystem, FileType,
    Limits, Listing, Lock, LockHolder, LockKind, Name, NewFile, OnBreak, OpenFile, PosixAcl,
    Result, Seek, SetAttributes, Stability, Usage, Watch, XattrMode,
};

impl FileSystem for LocalFs {
    type Node = LocalNode;

    fn root(&self) -> FileId {
        self.core.export.root.id
    }

    async fn resolve(&self, cx: &Context<'_>, id: &FileId) -> Result<(LocalNode, Attributes)> {
        let node = match cached::resolve(&self.core, id)? {
            Some(node) => node,
            None => Box::pin(self.resolve_in_job(cx, *id)).await?,
        };
        let attributes = node.attributes;
        Ok((node, attributes))
    }

    async fn attributes(&self, _: &Context<'_>, node: &LocalNode) -> Result<Attributes> {
        resolve::attributes(&self.core.owner_override, &node.inode).await
    }

    async fn lookup(&self, cx: &Context<'_>, dir: &LocalNode, name: Name<'_>) -> Result<Entry> {
        let dir = self.with_cached_access(cx, dir);
        let owned = NameBuf::from(name);
        let waits = Waits::seldom_if(dir.allowed.execute);
        let job = self.read_job(cx, &dir, waits, move |job, dir| {
            job.lookup(dir, owned.as_name())
        });
        match job.await {
            Err(Error::CrossDevice) => Box::pin(self.enter_mount(cx, dir, name.into())).await,
            entry => entry,
        }
    }

    async fn parent(&self, cx: &Context<'_>, dir: &LocalNode) -> Result<Entry> {
        self.read_job(cx, dir, Seldom, |job, dir| job.parent(dir))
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
        // Linux cannot say whether a directory's blocks are cached, so assume that the job waits.
        let job = self.read_job(cx, dir, Often, move |job, dir| job.list(dir, after, empty));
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

    async fn sendfile_source(
        &self,
        cx: &Context<'_>,
        file: &LocalNode,
        offset: u64,
        len: usize,
    ) -> Option<Arc<File>> {
        if file.inode.volume.kind != FsType::Overlay {
            return cached::sendfile_source(cx.caller, file, offset, len);
        }
        let job = self.read_job(cx, file, Seldom, move |job, file| {
            job.load_for_sendfile(file, offset, len)
        });
        Box::pin(job).await.ok()
    }

    async fn read_link(&self, cx: &Context<'_>, link: &LocalNode) -> Result<Vec<u8>> {
        self.read_job(cx, link, Seldom, |job, link| job.read_link(link))
            .await
    }

    async fn access(&self, cx: &Context<'_>, node: &LocalNode) -> Result<Access> {
        let waits = self.waits_for_access_check(cx, node);
        match cached::access(cx.caller, node) {
            Some(access) if waits == Seldom => Ok(access),
            _ => Box::pin(self.read_job(cx, node, waits, |job, node| job.access(node))).await,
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
                self.read_job(cx, node, Seldom, |_, dir| Ok(acl::load_default(&dir.inode)))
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
        self.durable_job(cx, node, Seldom, move |job, node| {
            job.store_acl(node, kind, &acl)
        })
        .await
    }

    fn mount(&self, node: &LocalNode) -> u64 {
        node.inode.volume.mount_point_digest()
    }

    fn volume(id: &FileId) -> u64 {
        super::volume::id_in(id).unwrap_or(0)
    }

    async fn paths(&self, cx: &Context<'_>, node: &LocalNode) -> Result<Vec<PathBuf>> {
        self.read_job(cx, node, Seldom, |job, node| job.known_paths(node))
            .await
    }

    async fn usage(&self, cx: &Context<'_>, node: &LocalNode) -> Result<Usage> {
        self.read_job(cx, node, Seldom, |_, node| limits::usage(&node.inode))
            .await
    }

    async fn limits(&self, cx: &Context<'_>, node: &LocalNode) -> Result<Limits> {
        self.read_job(cx, node, Seldom, |_, node| limits::of(&node.inode))
            .await
    }

    async fn set_attributes(
        &self,
        cx: &Context<'_>,
        node: &LocalNode,
        &set: &SetAttributes,
    ) -> Result<()> {
        let waits = Waits::seldom_if(set.size.is_none());
        self.durable_job(cx, node, waits, move |job, node| {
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
        if file.attributes.size > SMALL_FILE_BYTES_MAX {
            self.change_job(cx, file, Often, |job, file| job.commit_data(file))
                .await
        } else {
            self.durable_job(cx, file, Seldom, |job, file| job.commit_later(file))
                .await
        }
    }

    fn write_epoch(&self) -> u64 {
        self.core.durability.epoch()
    }

    async fn create(
        &self,
        cx: &Context<'_>,
        dir: &LocalNode,
        name: Name<'_>,
        new: NewFile<'_>,
        &set: &SetAttributes,
    ) -> Result<Entry> {
        let name = NameBuf::from(name);
        let new = NewFileBuf::from(new);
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
        let file = file.clone();
        let name = NameBuf::from(name);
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
        let from_dir = from_dir.clone();
        let from = NameBuf::from(from);
        let to = NameBuf::from(to);
        self.give_name(cx, to_dir, move |job, to_dir| {
            job.move_name((&from_dir, from.as_name()), (to_dir, to.as_name()))
        })
        .await
    }

    async fn prepare_open(&self, cx: &Context<'_>, dir: &LocalNode) -> Result<()> {
        let Some(resources) = cx.resources else {
            return Ok(());
        };
        let reserved = match self.core.quota.try_reserve(open::DESCRIPTORS) {
            Some(reserved) => reserved,
            None => {
                self.read_job(cx, dir, Often, |job, dir| {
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
        let is_prepared = cx
            .resources
            .is_some_and(|resources| resources.open.lock().is_some());
        let open_file = move |job: &JobContext, file: &LocalNode| {
            job.open_for_client(file, access, is_prepared)
        };
        let waits = self.waits_for_access_check(cx, file);
        let open = if access.write {
            self.change_job(cx, file, waits, open_file).await?
        } else {
            self.read_job(cx, file, waits, open_file).await?
        };
        // Take the reservation only now, because an open that fails may be tried again with it.
        if let Some(prepared) = cx
            .resources
            .and_then(|resources| resources.open.lock().take())
        {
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
        let job = self.read_job(cx, file, Seldom, move |job, file| {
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
        self.read_job(cx, file, Seldom, move |job, file| {
            locks::test(&*job.any_descriptor(file)?, lock)
        })
        .await
    }

    async fn watch(&self, cx: &Context<'_>, file: &LocalNode, on_break: OnBreak) -> Option<Watch> {
        let inode = &file.inode;
        if inode.file_type != FileType::Regular || !inode.volume.kind.sees_every_change() {
            return None;
        }
        let job = self.read_job(cx, file, Seldom, |job, file| {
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
        let waits = self.waits_for_access_check(cx, file);
        self.read_job(cx, file, waits, move |job, file| {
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
        self.change_job(cx, file, Often, move |job, file| {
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
        self.change_job(cx, file, Often, move |job, file| {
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
            let source = from.0.clone();
            let offsets = (from.1, to.1);
            self.change_job(cx, to.0, Often, move |job, target| {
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
        let source = from.0.clone();
        let offsets = (from.1, to.1);
        self.change_job(cx, to.0, Often, move |job, target| {
            job.clone_data((&source, offsets.0), (target, offsets.1), len)
        })
        .await
    }

    async fn xattr(&self, cx: &Context<'_>, node: &LocalNode, name: &[u8]) -> Result<Vec<u8>> {
        let name = name.to_vec();
        let waits = self.waits_for_access_check(cx, node);
        self.read_job(cx, node, waits, move |job, node| job.xattr(node, &name))
            .await
    }

    async fn xattr_names(&self, cx: &Context<'_>, node: &LocalNode) -> Result<Vec<Vec<u8>>> {
        let waits = self.waits_for_access_check(cx, node);
        self.read_job(cx, node, waits, |job, node| job.xattr_names(node))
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
        let name = name.to_vec();
        let value = value.to_vec();
        self.durable_job(cx, node, Seldom, move |job, node| {
            job.store_xattr(node, &name, &value, mode)
        })
        .await
    }

    async fn remove_xattr(&self, cx: &Context<'_>, node: &LocalNode, name: &[u8]) -> Result<()> {
        let name = name.to_vec();
        self.durable_job(cx, node, Seldom, move |job, node| {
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
        Box::pin(self.read_job(cx, node, Seldom, |_, node| {
            acl::load(&node.inode, node.attributes.ctime)
        }))
        .await
    }

    /// Runs a job that gives a file a name in `dir`, and then writes that name to the index.
    async fn give_name<T: Send + 'static>(
        &self,
        cx: &Context<'_>,
        dir: &LocalNode,
        work: impl FnOnce(&JobContext, &LocalNode) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let outcome = self.durable_job(cx, dir, Seldom, work).await?;
        self.core.export.index.flush_briefly().await;
        Ok(outcome)
    }

    async fn unlink(
        &self,
        cx: &Context<'_>,
        dir: &LocalNode,
        name: NameBuf,
        flags: AtFlags,
    ) -> Result<()> {
        self.durable_job(cx, dir, Seldom, move |job, dir| {
            job.remove_name(dir, name.as_name(), flags)
        })
        .await
    }

    /// A job that [asks the kernel](kernel_check) about access switches identity, so it must run on
    /// a worker thread.
    fn waits_for_access_check(&self, cx: &Context, node: &LocalNode) -> Waits {
        let needs_kernel_check =
            kernel_check::needs_kernel_check(&self.core.credentials, cx.caller, node);
        Waits::seldom_if(!needs_kernel_check)
    }

    pub(super) fn with_cached_access(&self, cx: &Context, node: &LocalNode) -> LocalNode {
        kernel_check::with_cached_access(&self.core.credentials, cx.caller, node)
    }
}
