//! The system calls that rustix has no safe form of.

#![allow(unsafe_code)]

use std::fs::File;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::ioctl::{Getter, Setter, Updater, ioctl, opcode};
use rustix::thread::Pid;

/// The kernel's `struct file_handle`, with room for the largest one.
#[repr(C)]
pub(super) struct KernelHandle {
    len: u32,
    pub(super) kind: i32,
    bytes: [u8; HANDLE_BYTES_MAX],
}

impl KernelHandle {
    /// Panics if `bytes` is longer than any handle.
    pub(super) fn new(kind: i32, bytes: &[u8]) -> Self {
        let mut handle = Self {
            len: bytes.len() as u32,
            kind,
            bytes: [0; HANDLE_BYTES_MAX],
        };
        handle.bytes[..bytes.len()].copy_from_slice(bytes);
        handle
    }

    /// `name_to_handle_at` of the file behind `fd`.
    pub(super) fn of(fd: BorrowedFd, flags: i32) -> Result<Self> {
        let mut handle = Self::new(0, &[0; HANDLE_BYTES_MAX]);
        let mut mount_id = 0i32;
        // SAFETY: the path is a C string, `handle` has the room that its `len` claims, and
        // `mount_id` is the `int` that the kernel writes.
        checked(unsafe {
            libc::syscall(
                libc::SYS_name_to_handle_at,
                fd.as_raw_fd(),
                c"".as_ptr(),
                &raw mut handle,
                &raw mut mount_id,
                flags | libc::AT_EMPTY_PATH,
            )
        })?;
        Ok(handle)
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len as usize]
    }

    /// `open_by_handle_at` with `O_PATH`, on the mount of `mount_fd`.
    pub(super) fn open(&self, mount_fd: BorrowedFd) -> Result<OwnedFd> {
        // SAFETY: the kernel only reads `self`, which holds at least `len` bytes.
        let fd = checked(unsafe {
            libc::syscall(
                libc::SYS_open_by_handle_at,
                mount_fd.as_raw_fd(),
                &raw const *self,
                libc::O_PATH | libc::O_CLOEXEC,
            )
        })?;
        // SAFETY: the call succeeded, so this is a new descriptor that nothing else owns.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }
}

/// The UUID of the XFS file system that holds `fd`.
pub(super) fn xfs_uuid(fd: impl AsFd) -> Result<Vec<u8>> {
    Ok(xfs_geometry(fd)?[64..80].to_vec())
}

/// Whether the flags of the XFS file system that holds `file` have `XFS_FSOP_GEOM_FLAGS_DIRV2CI`.
pub(super) fn xfs_ignores_case(file: &File) -> bool {
    xfs_geometry(file).is_ok_and(|geometry| {
        let (words, _) = geometry.as_chunks();
        u32::from_ne_bytes(words[23]) & 1 << 12 != 0
    })
}

/// `XFS_IOC_FSGEOMETRY_V4`.
fn xfs_geometry(fd: impl AsFd) -> Result<[u8; 112]> {
    type Geometry = [u8; 112];
    // SAFETY: the opcode carries the size of the buffer, and any bytes make a byte array.
    unsafe {
        let getter = Getter::<{ opcode::read::<Geometry>(b'X', 124) }, Geometry>::new();
        ioctl(fd, getter)
    }
}

/// Calls `FS_IOC_FIEMAP` for the byte at `offset`. Only the error is of interest.
pub(super) fn fiemap(file: &File, offset: u64) -> Result<()> {
    type Fiemap<'a> = Updater<'a, { opcode::read_write::<[u64; 4]>(b'f', 11) }, [u64; 4]>;
    let mut request = [offset, 1, 0, 0];
    // SAFETY: `struct fiemap` is a start, a length and four 32-bit numbers. Its `fm_extent_count`
    // is zero, so the kernel writes nothing after it.
    unsafe { ioctl(file, Fiemap::new(&mut request)) }
}

/// The UUID of the file system that holds `fd`, preceded by its length, from `FS_IOC_GETFSUUID`.
pub(super) fn uuid(fd: impl AsFd) -> Result<Vec<u8>> {
    type Uuid = [u8; 17];
    // SAFETY: the opcode carries the size of the buffer, and any bytes make a byte array.
    let uuid = unsafe { ioctl(fd, Getter::<{ opcode::read::<Uuid>(0x15, 0) }, Uuid>::new())? };
    Ok(uuid.to_vec())
}

/// Commits the running transaction of the btrfs file system that holds `fd`, and waits for it, by
/// `BTRFS_IOC_START_SYNC` and `BTRFS_IOC_WAIT_SYNC`.
pub(super) fn btrfs_commit(fd: impl AsFd) -> Result<()> {
    type Start = Getter<{ opcode::read::<u64>(0x94, 24) }, u64>;
    type Wait = Setter<{ opcode::write::<u64>(0x94, 22) }, u64>;
    // SAFETY: the first call writes a transaction's 64-bit number, and the second reads one.
    unsafe {
        let transaction = ioctl(&fd, Start::new())?;
        ioctl(&fd, Wait::new(transaction))
    }
}

/// Fails if a write-back error has yet to be reported to `file`, as `fsync` would, but writes
/// nothing. `sync_file_range` makes that check after its wait, which for one byte far into the file
/// is no wait at all.
pub(super) fn take_write_back_error(file: &File) -> std::io::Result<()> {
    let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE;
    // SAFETY: the call takes only numbers.
    checked(unsafe { libc::sync_file_range(file.as_raw_fd(), 1 << 40, 1, flags) })?;
    Ok(())
}

/// Makes a range of one file share the storage of a range of another, by `FICLONERANGE`.
pub(super) fn clone_range(from: (&File, u64), to: (&File, u64), len: u64) -> Result<()> {
    type CloneRange = Setter<{ opcode::write::<[u64; 4]>(0x94, 13) }, [u64; 4]>;
    let range = [from.0.as_raw_fd() as u64, from.1, len, to.1];
    // SAFETY: the kernel only reads `struct file_clone_range`, which is these four 64-bit numbers.
    unsafe { ioctl(to.0, CloneRange::new(range)) }
}

#[derive(Clone, Copy)]
#[repr(i32)]
pub(super) enum LockCommand {
    Get = libc::F_OFD_GETLK,
    Set = libc::F_OFD_SETLK,
}

/// Calls `fcntl` with the type, start and length of a `struct flock`, and returns them as the
/// kernel left them.
pub(super) fn lock(
    file: &File,
    command: LockCommand,
    (lock_type, start, len): (i32, u64, u64),
) -> Result<(i32, u64, u64)> {
    let mut lock = libc::flock {
        l_type: lock_type as _,
        l_whence: libc::SEEK_SET as _,
        l_start: start as _,
        l_len: len as _,
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to a `struct flock`, which they may write.
    checked(unsafe { libc::fcntl(file.as_raw_fd(), command as i32, &raw mut lock) })?;
    Ok((lock.l_type.into(), lock.l_start as u64, lock.l_len as u64))
}

#[derive(Clone, Copy, Eq, PartialEq)]
#[repr(i32)]
pub(super) enum LeaseKind {
    Read = libc::F_RDLCK,
    Write = libc::F_WRLCK,
}

/// Takes a lease whose break sends `signal` to `thread` alone.
pub(super) fn take_lease(file: &File, kind: LeaseKind, thread: Pid, signal: i32) -> Result<()> {
    let fd = file.as_raw_fd();
    let owner = [F_OWNER_TID, thread.as_raw_pid()];
    // SAFETY: the first command reads a `struct f_owner_ex`, which is two `int`s, and the others
    // take an `int`.
    unsafe {
        // Set the owner first: `F_SETLEASE` directs the signal at the whole process unless the
        // description has an owner already.
        checked(libc::fcntl(fd, F_SETOWN_EX, &raw const owner))?;
        checked(libc::fcntl(fd, F_SETSIG, signal))?;
        checked(libc::fcntl(fd, libc::F_SETLEASE, kind as i32)).map(drop)
    }
}

/// Whether `file` still has its lease. This is false as soon as a break of the lease has begun.
pub(super) fn has_lease(file: &File, kind: LeaseKind) -> bool {
    // SAFETY: the command takes no argument.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETLEASE) == kind as i32 }
}

pub(super) fn end_lease(file: &File) {
    // SAFETY: the command takes an `int`.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_UNLCK) };
}

/// Blocks `signal` on this thread, and returns the signalfd from which the thread can read it.
pub(super) fn divert_signal(signal: i32) -> Result<OwnedFd> {
    let mut set = MaybeUninit::uninit();
    let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
    // SAFETY: `sigemptyset` fills the set before the others read it, and a `signalfd` that
    // succeeds returns a new descriptor that nothing else owns.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        checked(libc::sigaddset(set.as_mut_ptr(), signal))?;
        match libc::pthread_sigmask(libc::SIG_BLOCK, set.as_ptr(), std::ptr::null_mut()) {
            0 => {
                checked(libc::signalfd(-1, set.as_ptr(), flags)).map(|fd| OwnedFd::from_raw_fd(fd))
            }
            errno => Err(Errno::from_raw_os_error(errno)),
        }
    }
}

fn checked(result: impl Into<libc::c_long>) -> Result<i32> {
    let result = result.into();
    match result {
        -1 => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        _ => Ok(result as i32),
    }
}

/// Linux's `XATTR_SIZE_MAX` and `XATTR_LIST_MAX`.
pub(super) const XATTR_BYTES_MAX: usize = 64 << 10;
/// `MAX_HANDLE_SZ`.
const HANDLE_BYTES_MAX: usize = 128;

// From `<asm-generic/fcntl.h>`; the libc crate lacks them.
const F_SETSIG: i32 = 10;
const F_SETOWN_EX: i32 = 15;
const F_OWNER_TID: i32 = 0;
