//! What a client holds on a file between calls: opens, byte-range locks and watches.

use flitfs_fs::{Access, ByteRange, Error, Lock, Result, Watch};

use super::{FileId, Node, Object, RequestContext, permission};

/// A file that was opened, and stays usable for that access until this is dropped.
pub(crate) struct OpenFile {
    pub(crate) id: FileId,
    access: Access,
    /// `None` if the back end holds nothing.
    held: Option<Box<dyn flitfs_fs::OpenFile<Node>>>,
}

/// Makes the locks on one file hold against local processes, until it is dropped.
#[derive(Default)]
pub(crate) struct LockHolder(Option<Box<dyn flitfs_fs::LockHolder>>);

impl RequestContext<'_> {
    /// Takes what [`Self::open`] will need for a file that is about to be made in `dir`.
    pub(crate) async fn prepare_open(&self, dir: &Object) -> Result<()> {
        let context = self.file_context(dir)?;
        context
            .fs
            .prepare_open(&context.as_caller(), context.node)
            .await
    }

    /// With `owner_override` the file's owner gets in whatever its mode: that is for a file that the
    /// caller has just made, or had open before.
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
        Ok(OpenFile {
            id: file.id,
            access,
            held: context
                .fs
                .open(&context.as_caller(), context.node, access)
                .await?,
        })
    }

    /// The file behind `open`. The caller gets the open's access, so must be its opener.
    pub(crate) async fn resolve_open(&self, open: &OpenFile) -> Result<Object> {
        self.resolve_granting(open, open.access).await
    }

    /// The file behind `open`, for anybody: it may have lost its names, but its mode still counts.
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

    /// Takes `lock`, or returns one that is in the way. `held` is what `holder` has so far.
    pub(crate) async fn lock(
        &self,
        open: &OpenFile,
        holder: &mut LockHolder,
        lock: Lock,
        held: impl IntoIterator<Item = Lock, IntoIter: Send> + Send,
    ) -> Result<Option<Lock>> {
        if !holder.0.as_ref().is_some_and(|it| it.can_hold(lock.kind)) {
            let file = self.resolve_open(open).await?;
            let context = self.file_context(&file)?;
            let Some(new) = context
                .fs
                .lock_holder(&context.as_caller(), context.node, lock.kind)
                .await?
            else {
                return Ok(None);
            };
            // The old holder lets go only afterwards, so nobody can slip in between.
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

    /// A lock that is in the way of `lock`, other than those of `holder`.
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
        context
            .fs
            .test_lock(&context.as_caller(), context.node, lock)
            .await
    }

    /// Promises to call `on_break` when `file` next changes, if every change can be seen.
    pub(crate) async fn watch(
        &self,
        file: &Object,
        on_break: impl FnOnce() + Send + 'static,
    ) -> Option<Watch> {
        file.ensure_regular().ok()?;
        let context = self.file_context(file).ok()?;
        context
            .fs
            .watch(&context.as_caller(), context.node, Box::new(on_break))
            .await
    }
}

impl OpenFile {
    /// Whether the file stays usable without a name.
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
    /// Promises to call `on_open` when a local process opens the file, if none has it open.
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

    pub(crate) async fn unlock(&self, range: ByteRange) -> Result<()> {
        match &self.0 {
            Some(holder) => holder.unlock(range).await,
            None => Ok(()),
        }
    }

    /// Releases all its locks.
    pub(crate) async fn close(self) {
        if let Some(holder) = self.0 {
            holder.close().await;
        }
    }
}
