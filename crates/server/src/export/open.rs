//! What a client holds on a file between calls: opens, byte-range locks and watches.

use flitfs_fs::{Access, ByteRange, Error, FileId, FileSystem, Lock, Result, Watch};

use super::{Actor, Object, permission};

/// A file that was opened, and stays usable for that access until this is dropped.
pub(crate) struct OpenFile<F: FileSystem> {
    id: FileId,
    access: Access,
    /// `None` if the back end holds nothing.
    held: Option<Box<dyn flitfs_fs::OpenFile<F::Node>>>,
}

/// Makes one owner's locks on one file hold against local processes, until it is dropped.
#[derive(Default)]
pub(crate) struct LockHolder(Option<Box<dyn flitfs_fs::LockHolder>>);

impl<F: FileSystem> Actor<'_, F> {
    /// With `owner_override` the file's owner gets in whatever its mode: that is for a file that the
    /// caller has just made, or had open before.
    pub(crate) fn open(
        &self,
        file: &Object<F>,
        access: Access,
        owner_override: bool,
    ) -> Result<OpenFile<F>> {
        file.ensure_regular()?;
        if access.write {
            self.ensure_writable()?;
        }
        let caller = &self.cx.caller;
        self.enforce(permission::open(
            caller,
            &file.attributes,
            access,
            owner_override,
        ))?;
        Ok(OpenFile {
            id: file.id,
            access,
            held: self.fs.open(&self.cx, &file.node, access)?,
        })
    }

    /// The file behind `open`. The caller gets the open's access, so must be its opener.
    pub(crate) fn resolve_open(&self, open: &OpenFile<F>) -> Result<Object<F>> {
        self.resolve_granting(open, open.access)
    }

    /// The file behind `open`, for anybody: it may have lost its names, but its mode still counts.
    pub(crate) fn resolve_through(&self, open: &OpenFile<F>) -> Result<Object<F>> {
        self.resolve_granting(open, Access::default())
    }

    fn resolve_granting(&self, open: &OpenFile<F>, opened: Access) -> Result<Object<F>> {
        let (node, attributes) = match &open.held {
            Some(held) => held.resolve(&self.cx, opened)?,
            None => self.fs.resolve(&self.cx, &open.id)?,
        };
        Ok(Object {
            id: open.id,
            attributes,
            node,
            opened,
        })
    }

    /// Takes `lock`, or returns one that is in the way. `held` is what `holder` has so far.
    pub(crate) fn lock(
        &self,
        open: &OpenFile<F>,
        holder: &mut LockHolder,
        lock: Lock,
        held: impl IntoIterator<Item = Lock>,
    ) -> Result<Option<Lock>> {
        if !holder.0.as_ref().is_some_and(|it| it.can_hold(lock.kind)) {
            let file = self.resolve_open(open)?;
            let Some(new) = self.fs.lock_holder(&self.cx, &file.node, lock.kind)? else {
                return Ok(None);
            };
            // The old holder lets go only afterwards, so nobody can slip in between.
            for old in held {
                if new.lock(old)?.is_some() {
                    return Err(Error::AccessDenied);
                }
            }
            holder.0 = Some(new);
        }
        holder.0.as_ref().map_or(Ok(None), |it| it.lock(lock))
    }

    /// A lock that is in the way of `lock`, other than those of `holder`.
    pub(crate) fn test_lock(
        &self,
        file: &Object<F>,
        holder: Option<&LockHolder>,
        lock: Lock,
    ) -> Result<Option<Lock>> {
        if let Some(LockHolder(Some(holder))) = holder {
            return holder.test(lock);
        }
        self.ensure_may_read(file).or_else(|error| {
            permission::write(&self.cx.caller, &file.attributes).map_err(|_| error)
        })?;
        self.fs.test_lock(&self.cx, &file.node, lock)
    }

    /// Promises to call `on_break` when `file` next changes, if every change can be seen.
    pub(crate) fn watch(
        &self,
        file: &Object<F>,
        on_break: impl FnOnce() + Send + 'static,
    ) -> Option<Watch> {
        file.ensure_regular().ok()?;
        self.fs.watch(&self.cx, &file.node, Box::new(on_break))
    }
}

impl<F: FileSystem> OpenFile<F> {
    /// Whether the file stays usable without a name.
    pub(crate) fn is_held(&self) -> bool {
        self.held.is_some()
    }
}

impl LockHolder {
    pub(crate) fn unlock(&self, range: ByteRange) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), |it| it.unlock(range))
    }
}
