//! Making files and changing their attributes.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::fs::{
    AtFlags, CWD, Gid, Mode, OFlags, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT, Uid,
};
use rustix::io::Errno;

use super::inode::{Inode, OpenDescription};
use super::job::JobContext;
use super::node::LocalNode;
use super::pending_flush::PendingFlush;
use super::search::Scope;
use super::{acl, fd, retry};
use crate::attributes::{SET_GID, SET_UID};
use crate::{Entry, Error, FileType, Name, NewFile, Result, SetAttributes, SetTime};

impl JobContext<'_> {
    pub(super) fn create_file(
        &self,
        dir: &LocalNode,
        name: Name,
        new: NewFile,
        set: &SetAttributes,
    ) -> Result<Entry> {
        self.ensure_changeable(dir)?;
        ensure_valid(set)?;
        let (mode, mut rest) = new.initial_attributes(self.caller, set)?;
        if self.export.boundary.is_reserved(&dir.inode, name) {
            return Err(Error::AccessDenied);
        }
        let flush = PendingFlush::directory(&dir.inode)?;
        let made = {
            // Pinning the new file will take a descriptor. Check now that one is free, since an
            // embedding program may have used them all.
            let _spare = dir.inode.as_fd().try_clone_to_owned()?;
            let _caller = self.act_as_caller()?;
            match new {
                // If `O_TMPFILE` fails, fall back to a plain create, which every file system
                // supports and which gives the right error for the caller.
                NewFile::Exclusive(_) => make_with_times(&dir.inode, name, mode, &rest)
                    .inspect(|_| (rest.atime, rest.mtime) = (None, None))
                    .or_else(|_| make(&dir.inode, name, new, mode)),
                _ => make(&dir.inode, name, new, mode),
            }
        };
        let opened = match made {
            Ok(file) => file.map(|file| OpenDescription::from((file, OFlags::RDWR))),
            Err(Errno::EXIST) => return self.repeated_create(&dir.inode, name, new),
            Err(errno) => return Err(errno.into()),
        };
        let mut node = retry::finish(|| self.adopt(&dir.inode, name, opened.clone()))?;

        // A local process may have swapped another file in, which is not the caller's to change.
        let is_ours = node.attributes.file_type == new.file_type()
            && node.attributes.uid == self.credentials.acting_uid(self.caller);
        let is_unmasked = is_ours && retry::finish(|| unmask(&dir.inode, &mut node, mode))?;
        // `mkdir` ignores the set-ID bits, and `chown` clears them.
        let set_ids = mode & (SET_UID | SET_GID);
        if set_ids != 0 && (node.inode.is_directory() || rest.uid.or(rest.gid).is_some()) {
            rest.mode = Some(node.attributes.mode | set_ids);
        }
        let has_rest = rest != SetAttributes::default();
        if has_rest
            && node.attributes.file_type == new.file_type()
            && let Err(error) = retry::finish(|| self.apply(&node, &rest))
        {
            // A regular file is known to be the one just made, whoever owns it, because it was
            // found through its descriptor.
            if (is_ours || opened.is_some())
                && self.undo_create(&dir.inode, name, &node.inode).is_ok()
            {
                self.flush_later(flush);
            }
            return Err(error);
        }

        self.flush_later(flush);
        // A symlink or special file cannot be opened, and so is costly to flush. Unless it was
        // changed after its creation, the directory's flush has committed it.
        if matches!(new.file_type(), FileType::Regular | FileType::Directory)
            || is_unmasked
            || has_rest
        {
            self.flush_later(PendingFlush::attributes(&node.inode));
        }
        if opened.is_some() {
            self.note_creator(&node);
        }
        retry::finish(|| Ok(node.inode.entry(&fd::stat(&*node.inode)?)))
    }

    pub(super) fn change_attributes(&self, node: &LocalNode, set: &SetAttributes) -> Result<()> {
        ensure_valid(set)?;
        if *set == SetAttributes::default() {
            return Ok(());
        }
        self.apply(node, set)?;
        self.flush_later(PendingFlush::attributes(&node.inode));
        let mut node = node.clone();
        node.attributes.mode = set.mode.unwrap_or(node.attributes.mode);
        node.close_if_executable();
        Ok(())
    }

    /// Pins, indexes and caches the file that was just made as `name`. `opened` is its descriptor,
    /// if it is a regular file.
    fn adopt(&self, dir: &Inode, name: Name, opened: Option<OpenDescription>) -> Result<LocalNode> {
        let Some(opened) = opened else {
            return self
                .export
                .lookup(dir, name, Scope::SameMount)
                .map(LocalNode::from);
        };
        let pinned = fd::reopen(&*opened.file, OFlags::PATH)?.into();
        let (inode, stat) = self.export.admit(pinned, dir, name)?;
        self.export.saw(&inode, dir, name);
        let inode = self.export.cache.insert(inode);
        // Keep the descriptor that created the file: it can write whatever the mode is.
        inode.keep_open(opened);
        Ok((inode, stat).into())
    }

    /// Removes a file that was just made as `name`, unless somebody has replaced or filled it.
    fn undo_create(&self, dir: &Inode, name: Name, file: &Inode) -> Result<()> {
        let found = retry::finish(|| self.export.open_child(dir, name, Scope::SameMount))?;
        let (named, stat) = &found;
        if named.id != file.id || file.file_type == FileType::Regular && stat.stx_size > 0 {
            return Err(Error::Exists);
        }
        let mut flags = AtFlags::empty();
        flags.set(AtFlags::REMOVEDIR, file.is_directory());
        {
            let _caller = self.act_as_caller()?;
            rustix::fs::unlinkat(dir, name.as_bytes(), flags)?;
        }
        self.lost_name(found, dir, name);
        Ok(())
    }

    fn repeated_create(&self, dir: &Arc<Inode>, name: Name, new: NewFile) -> Result<Entry> {
        if !matches!(new, NewFile::Exclusive(_)) {
            return Err(Error::Exists);
        }
        let (inode, stat) = match self.export.lookup(dir, name, Scope::SameMount) {
            Err(Error::CrossDevice) => return Err(Error::Exists),
            found => found?,
        };
        let entry = inode.entry(&stat);
        if !new.made(&entry.attributes) {
            return Err(Error::Exists);
        }
        // The server may have been killed before it flushed the first time.
        self.flush_later(PendingFlush::attributes(&inode));
        self.flush_later(PendingFlush::attributes(dir));
        Ok(entry)
    }

    /// The order matters: a new owner or size clears set-ID bits, and a new size moves the mtime.
    fn apply(&self, node: &LocalNode, set: &SetAttributes) -> Result<()> {
        let inode = &*node.inode;
        if set.size.is_none() && [set.atime, set.mtime].contains(&Some(SetTime::Now)) {
            self.ensure_acl(node, acl::WRITE)?;
        }
        let resize = match set.size {
            Some(size) => Some((self.writer(node)?, size)),
            None => None,
        };
        // Symlinks have no mode of their own.
        let mode = set.mode.filter(|_| inode.file_type != FileType::Symlink);
        // A resize sets the mtime itself, which a writer who is not the owner could not do.
        let mtime = set
            .mtime
            .filter(|&mtime| mtime != SetTime::Now || resize.is_none());

        let _caller = self.act_as_caller()?;
        let mut steps = retry::Steps::default();
        if set.uid.or(set.gid).is_some() {
            let uid = set.uid.map(Uid::from_raw);
            let gid = set.gid.map(Gid::from_raw);
            steps.run(|| rustix::fs::chownat(inode, c"", uid, gid, AtFlags::EMPTY_PATH))?;
        }
        if let Some((file, size)) = &resize {
            steps.run(|| file.set_len(*size))?;
        }
        if let Some(mode) = mode {
            steps.run(|| {
                let _mode_lock = self.owner_override.lock_mode(inode);
                fd::chmod(inode, mode & 0o7777)
            })?;
        }
        if set.atime.or(mtime).is_some() {
            let path = fd::proc_path(inode);
            let times = timestamps(set.atime, mtime);
            steps.run(|| rustix::fs::utimensat(CWD, &path, &times, AtFlags::empty()))?;
        }
        Ok(())
    }
}

/// Returns the descriptor of a regular file. `O_EXCL` never opens what exists, nor follows a link.
fn make(dir: &Inode, name: Name, new: NewFile, mode: u32) -> Result<Option<File>, Errno> {
    use rustix::fs::FileType as Type;
    let name = name.as_bytes();
    let mode = Mode::from_raw_mode(mode);
    let device = rustix::fs::makedev(new.device().major, new.device().minor);
    let make_node = |file_type| rustix::fs::mknodat(dir, name, file_type, mode, device);
    match new {
        NewFile::Regular | NewFile::Exclusive(_) => {
            let flags = OFlags::CREATE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
            return Ok(Some(rustix::fs::openat(dir, name, flags, mode)?.into()));
        }
        NewFile::Directory => rustix::fs::mkdirat(dir, name, mode)?,
        NewFile::Symlink(target) => rustix::fs::symlinkat(target, dir, name)?,
        // The system call takes 32 bits, and would make some other device.
        _ if device > u32::MAX.into() => return Err(Errno::INVAL),
        NewFile::BlockDevice(_) => make_node(Type::BlockDevice)?,
        NewFile::CharDevice(_) => make_node(Type::CharacterDevice)?,
        NewFile::Socket => make_node(Type::Socket)?,
        NewFile::Fifo => make_node(Type::Fifo)?,
    }
    Ok(None)
}

/// Makes a regular file that has its times before it has a name. An exclusive create keeps its
/// verifier there, and if a crash left the file without the verifier, the client's retry would
/// fail.
fn make_with_times(
    dir: &Inode,
    name: Name,
    mode: u32,
    set: &SetAttributes,
) -> Result<Option<File>, Errno> {
    let unnamed = fd::make_unnamed(dir, mode)?;
    rustix::fs::futimens(&unnamed, &timestamps(set.atime, set.mtime))?;
    fd::link(&unnamed, dir, name)?;
    // Reopen the file by its name: the kernel's path and inotify go on treating the `O_TMPFILE`
    // descriptor as that of a deleted file.
    let reopen = || {
        let pinned = fd::pin(dir, name.as_bytes()).ok()?;
        let numbers = |stat| (fd::device(&stat), stat.stx_ino);
        let is_same = numbers(fd::stat(&pinned).ok()?) == numbers(fd::stat(&unnamed).ok()?);
        is_same.then(|| fd::reopen(&pinned, OFlags::RDWR).ok())?
    };
    Ok(Some(reopen().unwrap_or(unnamed)))
}

/// Gives a new file the bits of `mode` that the umask took, and returns whether there were any.
/// Those that a default ACL took stay off, as they do for a local process.
fn unmask(dir: &Inode, node: &mut LocalNode, mode: u32) -> Result<bool> {
    let missing = mode & 0o777 & !node.attributes.mode;
    if missing == 0 || !acl::load_default(dir).is_empty() {
        return Ok(false);
    }
    fd::chmod(&*node.inode, node.attributes.mode | missing)?;
    node.attributes.mode |= missing;
    Ok(true)
}

/// Refuses the values that the kernel would take as "no change" or "now", or as negative.
fn ensure_valid(set: &SetAttributes) -> Result<()> {
    let is_bad = |time| matches!(time, Some(SetTime::To(at)) if at.nanoseconds >= 1_000_000_000);
    if [set.uid, set.gid].contains(&Some(u32::MAX)) || is_bad(set.atime) || is_bad(set.mtime) {
        Err(Error::Invalid)
    } else if set.size > Some(i64::MAX as u64) {
        Err(Error::TooLarge)
    } else {
        Ok(())
    }
}

fn timestamps(atime: Option<SetTime>, mtime: Option<SetTime>) -> Timestamps {
    Timestamps {
        last_access: timespec(atime),
        last_modification: timespec(mtime),
    }
}

fn timespec(time: Option<SetTime>) -> Timespec {
    let (tv_sec, tv_nsec) = match time {
        None => (0, UTIME_OMIT),
        Some(SetTime::Now) => (0, UTIME_NOW),
        Some(SetTime::To(time)) => (time.seconds, time.nanoseconds.into()),
    };
    Timespec { tv_sec, tv_nsec }
}
