//! What a client holds on a file between calls: opens, byte-range locks and watches.

use flitfs_fs::{Access, ByteRange, Error, Lock, LockKind, Result, Watch};

use super::{FileId, Node, Object, RequestContext, permission};

/// An open file. The access that it was opened for stays granted until this is dropped.
pub(crate) struct OpenFile {
    pub(crate) id: FileId,
    access: Access,
    /// The back end's open file, or `None` if the back end keeps no open files.
    pub(super) held: Option<Box<dyn flitfs_fs::OpenFile<Node>>>,
}

/// Holds the clients' locks on one file in the back end, so that local processes see them. Dropping
/// it releases them.
#[derive(Default)]
pub(crate) struct LockHolder(Option<Box<dyn flitfs_fs::LockHolder>>);

impl RequestContext<'_> {
    /// Reserves what [`Self::open`] will need for a file that is about to be created in `dir`.
    pub(crate) async fn prepare_open(&self, dir: &Object) -> Result<()> {
        let context = self.file_context(dir)?;
        let cx = context.as_caller();
        context.fs.prepare_open(&cx, context.node).await
    }

    /// Opens `file` for `access`. With `owner_override`, the file's owner may open it whatever its
    /// mode. That is for a file that the caller has just created, or had open before.
    pub(crate) async fn open(
        &self,
        file: &Object,
        access: Access,
        owner_override: bool,
    ) -> Result<OpenFile> {
        file.ensure_regular()?;
        let context = self.file_context(file)?;
        if access.write {
            context.ensure_writable()?;
        }
        context
            .check(|caller, file| permission::open(caller, file, access, owner_override))
            .await?;
        let cx = context.as_caller();
        Ok(OpenFile {
            id: file.id,
            access,
            held: context.fs.open(&cx, context.node, access).await?,
        })
    }

    /// Opens `file` for a lock that comes without an open of its own. Its owner may lock it
    /// whatever its mode, because the client may have had it open since before a `chmod`.
    pub(crate) async fn open_for_lock(&self, file: &Object, kind: LockKind) -> Result<OpenFile> {
        let access = Access {
            read: kind == LockKind::Shared,
            write: kind == LockKind::Exclusive,
            execute: false,
        };
        self.open(file, access, true).await
    }

    /// Resolves the file of `open`, and grants the open's access. The caller must therefore be the
    /// user who opened it.
    pub(crate) async fn resolve_open(&self, open: &OpenFile) -> Result<Object> {
        self.resolve_granting(open, open.access).await
    }

    /// Resolves the file of `open` for any caller. This works even if the file has been unlinked,
    /// but grants no access beyond what its mode allows.
    pub(crate) async fn resolve_through(&self, open: &OpenFile) -> Result<Object> {
        self.resolve_granting(open, Access::default()).await
    }

    async fn resolve_granting(&self, open: &OpenFile, opened: Access) -> Result<Object> {
        let context = self.export_context_of(&open.id)?;
        let found = match &open.held {
            Some(held) => {
                context
                    .fs
                    .track(&&open.id.file, held.resolve(&context.as_caller(), opened))
                    .await?
            }
            None => {
                context
                    .fs
                    .resolve(&context.as_caller(), &open.id.file)
                    .await?
            }
        };
        context.make_object(open.id, found, opened).await
    }

    /// Takes `lock`, or returns a lock that conflicts with it. `held` lists the locks that `holder`
    /// has so far, in case they must move to a holder that can take this kind of lock.
    pub(crate) async fn lock(
        &self,
        open: &OpenFile,
        holder: &mut LockHolder,
        lock: Lock,
        held: impl IntoIterator<Item = Lock, IntoIter: Send> + Send,
    ) -> Result<Option<Lock>> {
        if !holder
            .0
            .as_ref()
            .is_some_and(|current| current.can_hold(lock.kind))
        {
            let file = self.resolve_open(open).await?;
            let context = self.file_context(&file)?;
            let cx = context.as_caller();
            let Some(new) = context.fs.lock_holder(&cx, context.node, lock.kind).await? else {
                return Ok(None);
            };
            // The old holder is closed only after the new one has its locks, so that no local
            // process can take them in between.
            for old in held {
                if new.lock(old).await?.is_some() {
                    return Err(Error::AccessDenied);
                }
            }
            LockHolder(holder.0.replace(new)).close().await;
        }
        match &holder.0 {
            Some(holder) => holder.lock(lock).await,
            None => Ok(None),
        }
    }

    /// Returns a lock that conflicts with `lock`, ignoring those of `holder`.
    pub(crate) async fn test_lock(
        &self,
        file: &Object,
        holder: Option<&LockHolder>,
        lock: Lock,
    ) -> Result<Option<Lock>> {
        if let Some(LockHolder(Some(holder))) = holder {
            return holder.test(lock).await;
        }
        let context = self.file_context(file)?;
        if context.evaluate(permission::write).await?.is_err() {
            self.readable(file).await?;
        }
        let cx = context.as_caller();
        context.fs.test_lock(&cx, context.node, lock).await
    }

    /// Arranges for `on_break` to be called when `file` next changes. Returns `None` if the back
    /// end cannot see every change.
    pub(crate) async fn watch(
        &self,
        file: &Object,
        on_break: impl FnOnce() + Send + 'static,
    ) -> Option<Watch> {
        file.ensure_regular().ok()?;
        let context = self.file_context(file).ok()?;
        let cx = context.as_caller();
        context
            .fs
            .watch(&cx, context.node, Box::new(on_break))
            .await
    }
}

impl OpenFile {
    /// Whether the back end holds the file open, so that it stays usable after it is unlinked.
    pub(crate) fn is_held(&self) -> bool {
        self.held.is_some()
    }

    /// Like dropping it, but completes only once the back end has closed the file.
    pub(crate) async fn close(self) {
        if let Some(held) = self.held {
            held.close().await;
        }
    }
}

impl LockHolder {
    /// Arranges for `on_open` to be called when a local process opens the file. Returns `None` if
    /// that cannot be promised, as when one has it open already.
    pub(crate) async fn watch_opens(
        &self,
        on_open: impl FnOnce() + Send + 'static,
    ) -> Option<Watch> {
        match &self.0 {
            Some(holder) => holder.watch_opens(Box::new(on_open)).await,
            // The back end says that nobody else takes locks.
            None => Some(Watch::new(())),
        }
    }

    /// Makes the holder's exclusive lock on `range` a shared one.
    pub(crate) async fn downgrade(&self, range: ByteRange) -> Result<()> {
        let kind = LockKind::Shared;
        if let Some(holder) = &self.0 {
            holder.lock(Lock { range, kind }).await?;
        }
        Ok(())
    }

    pub(crate) async fn unlock(&self, range: ByteRange) -> Result<()> {
        match &self.0 {
            Some(holder) => holder.unlock(range).await,
            None => Ok(()),
        }
    }

    /// Releases all the holder's locks.
    pub(crate) async fn close(self) {
        if let Some(holder) = self.0 {
            holder.close().await;
        }
    }
}
