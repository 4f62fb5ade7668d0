//! What a client holds on a file between calls: opens, byte-range locks and watches.

use flitfs_fs::{Access, ByteRange, Error, FileSystem, Lock, Result, Watch};

use super::{Actor, FileId, Object, permission};

/// A file that was opened, and stays usable for that access until this is dropped.
pub(crate) struct OpenFile<F: FileSystem> {
    pub(crate) id: FileId,
    access: Access,
    /// `None` if the back end holds nothing.
    held: Option<Box<dyn flitfs_fs::OpenFile<F::Node>>>,
}

/// Makes the locks on one file hold against local processes, until it is dropped.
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
        let at = self.at(file)?;
        if access.write {
            at.ensure_writable()?;
        }
        at.check(|caller, file| permission::open(caller, file, access, owner_override))?;
        Ok(OpenFile {
            id: file.id,
            access,
            held: at.fs.open(&at.cx(), at.node, access)?,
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
        let visit = self.visit_for(&open.id)?;
        let found = match &open.held {
            Some(held) => held.resolve(&visit.cx(), opened)?,
            None => visit.fs.resolve(&visit.cx(), &open.id.file)?,
        };
        visit.admit(open.id, found, opened)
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
            let at = self.at(&file)?;
            let Some(new) = at.fs.lock_holder(&at.cx(), at.node, lock.kind)? else {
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
        let at = self.at(file)?;
        if at.judge(permission::write)?.is_err() {
            self.readable(file)?;
        }
        at.fs.test_lock(&at.cx(), at.node, lock)
    }

    /// Promises to call `on_break` when `file` next changes, if every change can be seen.
    pub(crate) fn watch(
        &self,
        file: &Object<F>,
        on_break: impl FnOnce() + Send + 'static,
    ) -> Option<Watch> {
        file.ensure_regular().ok()?;
        let at = self.at(file).ok()?;
        at.fs.watch(&at.cx(), at.node, Box::new(on_break))
    }
}

impl<F: FileSystem> OpenFile<F> {
    /// Whether the file stays usable without a name.
    pub(crate) fn is_held(&self) -> bool {
        self.held.is_some()
    }
}

impl LockHolder {
    /// Promises to call `on_open` when a local process opens the file, if none has it open.
    pub(crate) fn watch_opens(&self, on_open: impl FnOnce() + Send + 'static) -> Option<Watch> {
        match &self.0 {
            Some(holder) => holder.watch_opens(Box::new(on_open)),
            // The back end says that nobody else takes locks.
            None => Some(Watch::new(())),
        }
    }

    pub(crate) fn unlock(&self, range: ByteRange) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), |it| it.unlock(range))
    }
}
