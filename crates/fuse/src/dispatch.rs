//! Taking the kernel's requests, and sending the replies.
//!
//! A request is a future. It is polled once on the thread that read it, so one that needs no call
//! is answered there. One that must wait becomes a task of the runtime, and holds no thread.

use std::ffi::OsStr;
use std::io;
use std::io::IoSlice;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use flitfs_client::{Cause, LockKind};
use fuser::{
    AccessFlags, CopyFileRangeFlags, Errno, FallocateFlags, FileHandle, FileType, FopenFlags,
    Generation, INodeNo, InitFlags, KernelConfig, LockOwner, LockType, Mode, OpenFlags, Owner,
    RenameFlags, ReplyAttr, ReplyCopyFileRange, ReplyCreate, ReplyData, ReplyDirectoryPlus,
    ReplyEmpty, ReplyEntry, ReplyLock, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr,
    Request, RequestId, SecurityContext, SetAttr, Whence, XattrFlags,
};
use tracing::{debug, warn};

use crate::file::Locker;
use crate::interrupt::Interruptible::{ByCtrlC, ByDeath, ByFatalSignal, Never};
use crate::interrupt::{Interrupt, Interruptible, Interrupts};
use crate::operations::{Attr, Entry, FileSystem, ListedEntry, LockRequest, WriteFlags};
use crate::{Result, convert};

pub(crate) struct Dispatcher {
    fs: Arc<FileSystem>,
    runtime: tokio::runtime::Handle,
    interrupts: Arc<Interrupts>,
}

/// Runs `$work`, and answers `$reply` with its error or else as `$answer` does with its `$value`.
macro_rules! answer {
    ($this:ident, $request:ident, $when:expr, $work:expr, $reply:ident, $value:pat => $answer:expr) => {
        $this.run(
            $request,
            $when,
            Interrupt::default(),
            $work,
            move |result| match result {
                Ok($value) => $answer,
                Err(errno) => $reply.error(errno),
            },
        )
    };
}

impl Dispatcher {
    /// Requests that wait run on the runtime that calls this.
    pub(crate) fn new(fs: Arc<FileSystem>) -> Self {
        Self {
            fs,
            runtime: tokio::runtime::Handle::current(),
            interrupts: Arc::default(),
        }
    }

    fn fs(&self) -> Arc<FileSystem> {
        self.fs.clone()
    }

    fn run<T: Send>(
        &self,
        request: &Request,
        when: Interruptible,
        interrupt: Interrupt,
        work: impl Future<Output = Result<T>> + Send + 'static,
        reply: impl FnOnce(Result<T, Errno>) + Send + 'static,
    ) {
        let _runtime = self.runtime.enter();
        let mut work = Box::pin(work);
        if let Poll::Ready(result) = work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return reply(result.map_err(|cause| errno(&self.fs, &cause)));
        }
        let id = request.request_id();
        let pid = request.pid();
        let fs = self.fs();
        let interrupts = self.interrupts.clone();
        interrupts.register(id, interrupt.clone());
        tokio::spawn(async move {
            let result = tokio::select! {
                biased;
                result = work => result.map_err(|cause| errno(&fs, &cause)),
                () = interrupt.give_up(pid, when) => Err(Errno::EINTR),
            };
            reply(result);
            interrupts.unregister(id);
        });
    }

    fn lock(&self, request: &Request, lock: LockRequest, waits: bool, reply: ReplyEmpty) {
        let interrupt = Interrupt::default();
        let work = self.fs().setlk(lock, waits.then(|| interrupt.clone()));
        self.run(
            request,
            ByFatalSignal,
            interrupt,
            work,
            |result| match result {
                Ok(()) => reply.ok(),
                Err(errno) => reply.error(errno),
            },
        );
    }
}

#[rustfmt::skip] // It would give each of up to ten arguments a line.
impl fuser::Filesystem for Dispatcher {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let refused = |flags| io::Error::other(format!("the kernel's FUSE lacks {flags:?}"));
        config.add_capabilities(REQUIRED).map_err(refused)?;
        config.add_capabilities(WANTED & config.capabilities()).map_err(refused)?;
        _ = config.set_max_write(convert::REQUEST_BYTES_MAX);
        _ = config.set_max_background(BACKGROUND_REQUESTS_MAX);
        Ok(())
    }

    fn interrupt(&self, _: &Request, id: RequestId) -> Result<(), Errno> {
        self.interrupts.deliver(id);
        Ok(())
    }

    fn lookup(&self, req: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let work = self.fs().lookup(self.fs.caller(req), dir, name.into());
        answer!(self, req, ByCtrlC, work, reply, entry => reply_entry(reply, &entry));
    }

    fn forget(&self, _: &Request, id: INodeNo, lookups: u64) {
        self.fs.forget(id, lookups);
    }

    fn getattr(&self, req: &Request, id: INodeNo, fh: Option<FileHandle>, reply: ReplyAttr) {
        let work = self.fs().getattr(self.fs.caller(req), id, fh);
        let when = if fh.is_some() { ByFatalSignal } else { ByCtrlC };
        answer!(self, req, when, work, reply, Attr { attr, ttl } => reply.attr(&ttl, &attr));
    }

    fn setattr(
        &self, req: &Request, id: INodeNo, changes: SetAttr, fh: Option<FileHandle>, _: bool,
        reply: ReplyAttr,
    ) {
        let work = self.fs().setattr(self.fs.caller(req), id, fh, convert::set_attributes(changes));
        answer!(self, req, ByCtrlC, work, reply, Attr { attr, ttl } => reply.attr(&ttl, &attr));
    }

    fn access(&self, req: &Request, id: INodeNo, flags: AccessFlags, reply: ReplyEmpty) {
        let work = self.fs().access(self.fs.caller(req), id, flags);
        answer!(self, req, ByCtrlC, work, reply, () => reply.ok());
    }

    fn readlink(&self, req: &Request, id: INodeNo, reply: ReplyData) {
        let work = self.fs().readlink(self.fs.caller(req), id);
        answer!(self, req, ByCtrlC, work, reply, path => reply.data(path.as_os_str().as_bytes()));
    }

    fn statfs(&self, req: &Request, id: INodeNo, reply: ReplyStatfs) {
        let work = self.fs().statfs(self.fs.caller(req), id);
        answer!(self, req, ByCtrlC, work, reply, usage => reply_usage(reply, &usage));
    }

    fn create(
        &self, req: &Request, dir: INodeNo, name: &OsStr, mode: Mode, umask: Mode, flags: OpenFlags,
        _: bool, _: Owner, _: &[SecurityContext<'_>], reply: ReplyCreate,
    ) {
        let mode = convert::mode(mode, umask);
        let flags = convert::open_flags(flags);
        let work = self.fs().create(self.fs.caller(req), dir, name.into(), mode, flags);
        answer!(self, req, ByCtrlC, work, reply, (Entry { attr, ttl }, fh) => {
            reply.created_with_ttls(&attr.ttl, &ttl, &attr.attr, GENERATION, fh, OPEN_FLAGS)
        });
    }

    fn mknod(
        &self, req: &Request, dir: INodeNo, name: &OsStr, kind: FileType, mode: Mode, umask: Mode,
        rdev: u32, _: Owner, _: &[SecurityContext<'_>], reply: ReplyEntry,
    ) {
        let mode = convert::mode(mode, umask);
        let special = convert::special_file(kind, rdev);
        let work = self.fs().mknod(self.fs.caller(req), dir, name.into(), mode, special);
        answer!(self, req, ByCtrlC, work, reply, entry => reply_entry(reply, &entry));
    }

    fn mkdir(
        &self, req: &Request, dir: INodeNo, name: &OsStr, mode: Mode, umask: Mode, _: Owner,
        _: &[SecurityContext<'_>], reply: ReplyEntry,
    ) {
        let mode = convert::mode(mode, umask);
        let work = self.fs().mkdir(self.fs.caller(req), dir, name.into(), mode);
        answer!(self, req, ByCtrlC, work, reply, entry => reply_entry(reply, &entry));
    }

    fn symlink(
        &self, req: &Request, dir: INodeNo, name: &OsStr, target: &Path, _: Owner,
        _: &[SecurityContext<'_>], reply: ReplyEntry,
    ) {
        let work = self.fs().symlink(self.fs.caller(req), dir, name.into(), target.into());
        answer!(self, req, ByCtrlC, work, reply, entry => reply_entry(reply, &entry));
    }

    fn link(&self, req: &Request, id: INodeNo, dir: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let work = self.fs().link(self.fs.caller(req), id, dir, name.into());
        answer!(self, req, ByCtrlC, work, reply, entry => reply_entry(reply, &entry));
    }

    fn unlink(&self, req: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let work = self.fs().unlink(self.fs.caller(req), dir, name.into());
        answer!(self, req, ByCtrlC, work, reply, () => reply.ok());
    }

    fn rmdir(&self, req: &Request, dir: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let work = self.fs().rmdir(self.fs.caller(req), dir, name.into());
        answer!(self, req, ByCtrlC, work, reply, () => reply.ok());
    }

    fn rename(
        &self, req: &Request, dir: INodeNo, name: &OsStr, new_dir: INodeNo, new_name: &OsStr,
        flags: RenameFlags, _: Option<Owner>, reply: ReplyEmpty,
    ) {
        // NFS has no way to exchange two names, or to keep a target that exists.
        if !flags.is_empty() {
            return reply.error(Errno::EINVAL);
        }
        let to = (new_dir, new_name.into());
        let work = self.fs().rename(self.fs.caller(req), (dir, name.into()), to);
        answer!(self, req, ByCtrlC, work, reply, () => reply.ok());
    }

    fn open(&self, req: &Request, id: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let work = self.fs().open(self.fs.caller(req), id, convert::open_flags(flags));
        answer!(self, req, ByCtrlC, work, reply, fh => reply.opened(fh, OPEN_FLAGS));
    }

    fn read(
        &self, req: &Request, _: INodeNo, fh: FileHandle, offset: u64, len: u32, flags: OpenFlags,
        _: Option<LockOwner>, reply: ReplyData,
    ) {
        let work = self.fs().read(fh, offset, len, convert::open_flags(flags));
        answer!(self, req, ByFatalSignal, work, reply, pieces => {
            let pieces: Vec<_> = pieces.iter().map(|piece| IoSlice::new(piece)).collect();
            reply.data_vectored(&pieces)
        });
    }

    fn write(
        &self, req: &Request, _: INodeNo, fh: FileHandle, offset: u64, data: &[u8],
        write_flags: fuser::WriteFlags, open_flags: OpenFlags, _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let flags = WriteFlags {
            open_flags: convert::open_flags(open_flags),
            is_writeback: write_flags.contains(fuser::WriteFlags::FUSE_WRITE_CACHE),
        };
        let len = data.len() as u32;
        let work = self.fs().write(fh, offset, self.fs.copy_of(data), flags);
        let when = if flags.is_writeback { Never } else { ByFatalSignal };
        answer!(self, req, when, work, reply, () => reply.written(len));
    }

    fn flush(&self, req: &Request, _: INodeNo, fh: FileHandle, owner: LockOwner, reply: ReplyEmpty) {
        answer!(self, req, ByDeath, self.fs().flush(fh, owner), reply, () => reply.ok());
    }

    fn fsync(&self, req: &Request, _: INodeNo, fh: FileHandle, _: bool, reply: ReplyEmpty) {
        answer!(self, req, ByFatalSignal, self.fs().fsync(fh), reply, () => reply.ok());
    }

    fn release(
        &self, _: &Request, _: INodeNo, fh: FileHandle, _: OpenFlags, _: Option<LockOwner>, _: bool,
        reply: ReplyEmpty,
    ) {
        let _runtime = self.runtime.enter();
        self.fs().release(fh);
        reply.ok();
    }

    fn fallocate(
        &self, req: &Request, _: INodeNo, fh: FileHandle, offset: u64, len: u64,
        mode: FallocateFlags, reply: ReplyEmpty,
    ) {
        let work = self.fs().fallocate(fh, offset, len, mode);
        answer!(self, req, ByFatalSignal, work, reply, () => reply.ok());
    }

    fn lseek(
        &self, req: &Request, _: INodeNo, fh: FileHandle, offset: u64, whence: Whence,
        reply: ReplyLseek,
    ) {
        let work = self.fs().lseek(fh, offset, whence);
        answer!(self, req, ByFatalSignal, work, reply, offset => reply.offset(offset));
    }

    fn copy_file_range(
        &self, req: &Request, _: INodeNo, source: FileHandle, from: u64, _: INodeNo,
        destination: FileHandle, to: u64, len: u64, _: CopyFileRangeFlags,
        reply: ReplyCopyFileRange,
    ) {
        let work = self.fs().copy_file_range((source, from), (destination, to), len);
        answer!(self, req, ByFatalSignal, work, reply, copied => reply.copied(copied));
    }

    fn getlk(
        &self, req: &Request, _: INodeNo, fh: FileHandle, owner: LockOwner, first: u64, last: u64,
        lock_type: LockType, reply: ReplyLock,
    ) {
        let range = convert::lock_range(first, last);
        let lock = LockRequest { fh, locker: Locker::Fcntl(owner.0), range, lock_type };
        answer!(self, req, ByFatalSignal, self.fs().getlk(lock), reply, conflict => match conflict {
            Some(conflict) => {
                let (first, last) = convert::lock_bounds(&conflict.range);
                let lock_type = match conflict.kind {
                    LockKind::Shared => LockType::Read,
                    LockKind::Exclusive => LockType::Write,
                };
                reply.locked(first, last, lock_type, 0)
            }
            None => reply.locked(first, last, LockType::Unlock, 0),
        });
    }

    fn setlk(
        &self, req: &Request, _: INodeNo, fh: FileHandle, owner: LockOwner, first: u64, last: u64,
        lock_type: LockType, _: u32, waits: bool, reply: ReplyEmpty,
    ) {
        let range = convert::lock_range(first, last);
        let lock = LockRequest { fh, locker: Locker::Fcntl(owner.0), range, lock_type };
        self.lock(req, lock, waits, reply);
    }

    fn flock(
        &self, req: &Request, _: INodeNo, fh: FileHandle, owner: LockOwner, lock_type: LockType,
        _: u32, waits: bool, reply: ReplyEmpty,
    ) {
        let lock = LockRequest { fh, locker: Locker::Flock(owner.0), range: 0..u64::MAX, lock_type };
        self.lock(req, lock, waits, reply);
    }

    fn opendir(&self, req: &Request, id: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let work = self.fs().opendir(self.fs.caller(req), id);
        answer!(self, req, ByCtrlC, work, reply, fh => reply.opened(fh, FopenFlags::empty()));
    }

    fn readdirplus(
        &self, req: &Request, _: INodeNo, fh: FileHandle, offset: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        let fs = self.fs();
        let work = self.fs().readdirplus(fh, offset);
        answer!(self, req, ByCtrlC, work, reply, page => {
            fs.list(page, |next, name, listed| !match listed {
                ListedEntry::WithAttributes(Entry { attr, ttl }) => {
                    reply.add_with_ttls(next, name, &attr.ttl, ttl, &attr.attr, GENERATION)
                }
                &ListedEntry::Bare(number, kind) => reply.add_without_attr(number, next, kind, name),
            });
            reply.ok()
        });
    }

    fn releasedir(&self, _: &Request, _: INodeNo, fh: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.fs.releasedir(fh);
        reply.ok();
    }

    /// A server has saved a change to a directory by the time it answers.
    fn fsyncdir(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply.ok();
    }

    fn getxattr(&self, req: &Request, id: INodeNo, name: &OsStr, room: u32, reply: ReplyXattr) {
        let work = self.fs().getxattr(self.fs.caller(req), id, name.into());
        answer!(self, req, ByCtrlC, work, reply, value => reply_xattr(reply, room, &value));
    }

    fn listxattr(&self, req: &Request, id: INodeNo, room: u32, reply: ReplyXattr) {
        let work = self.fs().listxattr(self.fs.caller(req), id);
        answer!(self, req, ByCtrlC, work, reply, names => reply_xattr(reply, room, &names));
    }

    fn setxattr(
        &self, req: &Request, id: INodeNo, name: &OsStr, value: &[u8], flags: XattrFlags, _: u32,
        _: bool, reply: ReplyEmpty,
    ) {
        let work = self.fs().setxattr(self.fs.caller(req), id, name.into(), value.into(), flags);
        answer!(self, req, ByCtrlC, work, reply, () => reply.ok());
    }

    fn removexattr(&self, req: &Request, id: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let work = self.fs().removexattr(self.fs.caller(req), id, name.into());
        answer!(self, req, ByCtrlC, work, reply, () => reply.ok());
    }
}

fn errno(fs: &FileSystem, cause: &Cause) -> Errno {
    let errno = Errno::from_i32(cause.errno());
    if errno == Errno::ESTALE {
        fs.note_stale_file();
    }
    // EIO tells a program nothing of the cause.
    if errno == Errno::EIO {
        warn!("a request fails: {cause}");
    } else {
        debug!("a request fails: {cause}");
    }
    errno
}

fn reply_entry(reply: ReplyEntry, entry: &Entry) {
    reply.entry_with_ttls(&entry.attr.ttl, &entry.ttl, &entry.attr.attr, GENERATION);
}

fn reply_usage(reply: ReplyStatfs, usage: &flitfs_client::Usage) {
    let block_bytes = convert::PAGE_BYTES;
    let blocks = |bytes: u64| bytes / u64::from(block_bytes);
    reply.statfs(
        blocks(usage.bytes.total),
        blocks(usage.bytes.free),
        blocks(usage.bytes.available),
        usage.files.total,
        usage.files.available,
        block_bytes,
        convert::NAME_BYTES_MAX,
        block_bytes,
    );
}

/// With no `room`, the caller asks only for the length.
fn reply_xattr(reply: ReplyXattr, room: u32, data: &[u8]) {
    match u32::try_from(data.len()) {
        Ok(len) if room == 0 => reply.size(len),
        Ok(len) if len <= room => reply.data(data),
        _ => reply.error(Errno::ERANGE),
    }
}

/// Linux 3.9 has all of these. `FUSE_WRITEBACK_CACHE` is not asked for, because the kernel would then
/// ignore the size and mtime that the server reports.
const REQUIRED: InitFlags = InitFlags::FUSE_POSIX_LOCKS
    .union(InitFlags::FUSE_FLOCK_LOCKS)
    .union(InitFlags::FUSE_DO_READDIRPLUS)
    // The server ignores the umask in a directory that has a default ACL.
    .union(InitFlags::FUSE_DONT_MASK)
    // A read then checks the attributes once they have expired.
    .union(InitFlags::FUSE_AUTO_INVAL_DATA);

const WANTED: InitFlags = InitFlags::FUSE_PARALLEL_DIROPS
    .union(InitFlags::FUSE_CACHE_SYMLINKS)
    // The server clears the set-ID bits of a file that is changed.
    .union(InitFlags::FUSE_HANDLE_KILLPRIV)
    .union(InitFlags::FUSE_HANDLE_KILLPRIV_V2);

/// Outdated pages have been dropped by the time that an open is answered.
const OPEN_FLAGS: FopenFlags = FopenFlags::FOPEN_KEEP_CACHE;
/// A node ID is given to another file only once the kernel has forgotten it.
const GENERATION: Generation = Generation(0);
/// The kernel's read-ahead and writeback. Each request can hold 1 MiB here.
const BACKGROUND_REQUESTS_MAX: u16 = 64;
