//! The system calls that rustix has no safe form of.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::{Errno, Result};
use rustix::ioctl::{Getter, Setter, ioctl, opcode};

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

    /// `open_by_handle_at` with `O_PATH`, on the mount of `anchor`.
    pub(super) fn open(&self, anchor: BorrowedFd) -> Result<OwnedFd> {
        // SAFETY: the kernel only reads `self`, which holds at least `len` bytes.
        let fd = checked(unsafe {
            libc::syscall(
                libc::SYS_open_by_handle_at,
                anchor.as_raw_fd(),
                &raw const *self,
                libc::O_PATH | libc::O_CLOEXEC,
            )
        })?;
        // SAFETY: the call succeeded, so this is a new descriptor that nothing else owns.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }
}

/// The UUID of the XFS file system that holds `fd`, by `XFS_IOC_FSGEOMETRY_V4`.
pub(super) fn xfs_uuid(fd: impl AsFd) -> Result<Vec<u8>> {
    type Geometry = [u8; 112];
    // SAFETY: the opcode carries the size of the buffer, and any bytes make a byte array.
    let geometry = unsafe {
        let getter = Getter::<{ opcode::read::<Geometry>(b'X', 124) }, Geometry>::new();
        ioctl(fd, getter)?
    };
    Ok(geometry[64..80].to_vec())
}

/// The UUID of the file system that holds `fd`, after its length, by `FS_IOC_GETFSUUID`.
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

fn checked(result: libc::c_long) -> Result<i32> {
    match result {
        -1 => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        _ => Ok(result as i32),
    }
}

/// `MAX_HANDLE_SZ`.
const HANDLE_BYTES_MAX: usize = 128;
